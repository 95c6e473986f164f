"""`Ledger`, the public way to the record, and `FrontLedger`, which adds what our own fronts need.

Each method only hands its work to another room.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self

from langgraph_evidence.approval.case import Case, Entry
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Request
from langgraph_evidence.approval.roster import THREAD, Enrol, Revoke
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.export import archive, archive_check, folder, reading
from langgraph_evidence.history import (
    approvers,
    backtest,
    decisions,
    diff,
    find,
    grid,
    handoff,
    lineage,
    lookup,
    model_call,
    policies,
    queues,
    reconcile,
    state,
    steps,
)
from langgraph_evidence.history.contract import Contract, Given, given
from langgraph_evidence.history.prices import Prices, recorded_cost
from langgraph_evidence.privacy import erase, holds
from langgraph_evidence.privacy.selection import Erasure, Selection
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.render import approvers as people
from langgraph_evidence.render import (
    explanation,
    found_text,
    log,
    policy_history,
    reconciliation,
    results,
    statuses,
)
from langgraph_evidence.render.backtest import sections as backtest_sections
from langgraph_evidence.render.decisions import sections as decision_sections
from langgraph_evidence.render.display import Document, Listing
from langgraph_evidence.render.grid import sections as grid_sections
from langgraph_evidence.render.lineage import sections as why_sections
from langgraph_evidence.requests import cancelling, due, enrolling, inbox, listing
from langgraph_evidence.store import archive as archived
from langgraph_evidence.store import roster, schema, search
from langgraph_evidence.store.ops import Op, T
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify import compact, rebuild, seals
from langgraph_evidence.verify.report import Report

P = ParamSpec("P")


class Ledger:
    """The record of a database, with no graph at hand. Safe to share between threads."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @classmethod
    def open(
        cls, path_or_url: str | os.PathLike[str], policy: Policy | None = None, serde: Any = None
    ) -> Self:
        """Open an existing log. With `policy`, only its keys are trusted; `serde` decrypts.

        A SQLite file in a read-only folder can be read, with all that its WAL holds. So can an
        export's folder, which takes no writes.
        """
        if os.path.isdir(os.path.expanduser(path_or_url)):
            return cls(reading.open_export(path_or_url, policy))
        return cls(Session.open(path_or_url, policy, serde))

    def rows(self, thread: str | None = None) -> Iterator[Row]:
        """The rows of a thread in order, or those of every thread."""
        for each in self._session.threads() if thread is None else [str(thread)]:
            yield from self._session.rows(each)

    def pending(
        self,
        thread: str | None = None,
        *,
        role: str | None = None,
        approver: str | None = None,
        graph: str | None = None,
        scope: Mapping[str, object] | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[dict[str, Json]]:
        """The payloads that wait for a signature, oldest first, `review` items included.

        `role` keeps those that the role may sign by now, and `approver` those that this person can
        still sign. `scope` keeps those with all of its keys and values. With `limit` it returns a
        page; for the next, pass the last request's id as `after`.
        """
        session, only = (
            self._session,
            listing.Filter(_optional_id(thread), role, approver, graph, scope),
        )
        size = None if limit is None else lookup.page_size(limit)
        last = None if after is None else session.read(lookup.request(after))
        found = session.read(listing.pending(session.log, session.policy, only, last, size))
        edited = {case.id for case, _ in found if case.loose}
        return _requests([payload for _, payload in found], edited)

    def ready(self, thread: str | None = None) -> list[dict[str, Json]]:
        """The payloads that are decided, and whose threads have not been resumed yet."""
        session = self._session
        found = session.read(inbox.ready(session.cipher, session.policy, _optional_id(thread)))
        return _requests(found, None)

    def attention(self) -> list[dict[str, Json]]:
        """The requests that are stuck, oldest first, each with request, thread, why and message.

        `why` is `in_doubt`, `expired`, `failing` or `stranded`.
        """
        found = self._session.read(due.attention(self._session.log, self._session.policy))
        return Listing(found, results.attention)

    def submit(self, receipt: Json) -> dict[str, Json]:
        """File a receipt and return its request's payload, or record and raise a refusal."""
        thread = self._session.read(inbox.locate(receipt))
        result = self._session.write(thread, lambda txn: inbox.submit(txn, receipt))
        if isinstance(result, Exception):
            raise result
        return result

    def cancel(self, request_id: str, *, actor: str, reason: str) -> dict[str, Json]:
        """End a request that has not run, and return its payload. A unique prefix will do.

        When its thread is resumed, the node gets the verdict `cancelled`. Nobody signs for this,
        and the record says so.
        """
        entry = self._session.read(lookup.request(request_id))
        cancel = partial(cancelling.cancel, request=entry.id, actor=actor, reason=reason)
        return self._session.write(entry.thread_id, cancel)

    def approvers(self) -> list[dict[str, Json]]:
        """Everyone in the policy or enrolled under it. See docs/reference/enrolment.md."""
        return Listing(self._session.read(approvers.listed(self._session.policy)), people.sections)

    def enrol(
        self, approver: str, key: str, *, roles: str | Collection[str] = (), name: str | None = None
    ) -> dict[str, Json]:
        """Ask to enrol the line of a public SSH key or a passkey. An admin signs the payload."""
        wanted = [roles] if isinstance(roles, str) else roles
        ask = partial(enrolling.enrol, approver=approver, key=key, roles=wanted, name=name)
        return self._session.write(THREAD, ask)

    def revoke(self, approver: str, key: str | None = None) -> dict[str, Json]:
        """Ask to revoke all of a person's keys, or just this one. An admin signs the payload."""
        ask = partial(enrolling.revoke, approver=approver, key=key)
        return self._session.write(THREAD, ask)

    def explain(self, request_id: str) -> dict[str, Json]:
        """The five answers about a request, and what happened. A unique prefix of its id will do.

        `THREAD@ROW`, as `find` gives it, names a model call instead. docs/reference/reading.md
        gives both shapes, under "Explain a decision" and "Find a text".
        """
        if "@" in str(request_id):
            call = self._session.read(model_call.explained(self._session.cipher, request_id))
            return Document(call, found_text.model_call)
        found = self._session.read(lookup.explanation(self._session, request_id))
        return Document(found, explanation.sections)

    def decisions(
        self,
        *,
        thread: str | None = None,
        name: str | None = None,
        rule: str | None = None,
        approver: str | None = None,
        verdict: str | None = None,
        status: str | None = None,
        since: times.When | None = None,
        until: times.When | None = None,
        search: str | None = None,
        where: str | Sequence[str] = (),
        containing: str | None = None,
        outcome: str | None = None,
        signed_by: str | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> list[dict[str, Json]]:
        """A page of requests, newest first. For the next, pass the last `request` as `after`.

        `where` has conditions on the action's fields, such as `amount>500`, and `containing` is a
        text in any of them. `search` matches the start of an id, or part of a thread, name, rule
        or approver. docs/reference/reading.md gives the shape, under "Find a decision".
        """
        query = decisions.Query.checked(
            thread=thread,
            name=name,
            rule=rule,
            approver=approver,
            verdict=verdict,
            status=status,
            since=since,
            until=until,
            search=search,
            where=where,
            containing=containing,
            outcome=outcome,
            signed_by=signed_by,
        )
        found = self._session.read(decisions.page(self._session, query, after, limit))
        return Listing(found, decision_sections)

    def find(
        self, text: str, *, whole_words: bool = False, thread: str | None = None
    ) -> list[dict[str, Json]]:
        """Every thread and place where a text stands, in any letter case, with the words round it.

        Each has thread, seq, time, node, request, place, text, and what to give to `explain`.
        """
        found = find.places(self._session, text, whole_words, _optional_id(thread))
        return Listing(found, found_text.places)

    def reconcile(
        self,
        file: str | os.PathLike[str],
        *,
        on: str | Sequence[str] | Mapping[str, str],
        name: str | None = None,
        since: times.When | None = None,
        until: times.When | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8",
    ) -> dict[str, Json]:
        """Compare a CSV file of payments with the actions that passed a gate, both ways.

        `on` names the fields to match, like `order,amount` or `order=Reference,amount`. `ok` is
        false if there is a difference. See docs/reference/reconciling.md.
        """
        span = times.span(since, until)
        found = reconcile.reconcile(self._session, file, on, name, span, decimal, encoding)
        return Document(found, reconciliation.sections)

    def policies(self) -> list[dict[str, Json]]:
        """Each logged policy with when it was in force. See docs/reference/history.md."""
        return Listing(policies.listed(self._session), policy_history.listing)

    def policy_at(self, at: times.When) -> dict[str, Json]:
        """The policy in force at a time, or the one whose digest starts like this."""
        return Document(policies.at(self._session, at), policy_history.one)

    def policy_diff(self, before: times.When, after: times.When) -> dict[str, Json]:
        """What changed between two policies, each named as for `policy_at`."""
        return Document(policies.diff(self._session, before, after), policy_history.diff)

    def threads(self, *, after: str | None = None, limit: int = 50) -> list[dict[str, Json]]:
        """A page of threads by id, each with thread, rows, first, last, waiting and archived."""
        found = self._session.read(lookup.threads(self._session, after, limit))
        return Listing(found, results.threads)

    def log(
        self,
        thread: str | None = None,
        *,
        kinds: Collection[str] = (),
        node: str | None = None,
        request: str | None = None,
        branch: int | None = None,
        since: times.When | None = None,
        until: times.When | None = None,
        last: int | None = None,
    ) -> list[dict[str, Json]]:
        """Rows in words, each with seq, time, kind, node, request, branch, forks_from and text.

        With no thread it is a register: the rows of these `kinds` in all threads, each with thread.
        """
        found = log.log(
            self._session, _optional_id(thread), kinds, node, request, branch, since, until, last
        )
        return Listing(found, log.sections)

    def state_at(self, thread: str, at: state.Point = None) -> dict[str, Json]:
        """The state at a row's number, a checkpoint's id or a time; by default, the latest.

        Its `config` is what `graph.get_state` or a fork takes. docs/reference/reading.md gives the
        shape, under "Travel back".
        """
        found = self._session.read(state.state_at(self._session.cipher, str(thread), at))
        return Document(found, results.state)

    def diff(self, thread: str, before: state.Point, after: state.Point = None) -> dict[str, Json]:
        """What changed in the state between two points, each as for `state_at`."""
        found = diff.between(self.state_at(thread, before), self.state_at(thread, after))
        return Document(found, results.diff)

    def why(self, thread: str, key: str, *, contract: Given | None = None) -> dict[str, Json]:
        """Each version of a state key, and what is stale. See docs/reference/reading.md."""
        declared = None if contract is None else given(contract)
        with steps.of_thread(self._session, str(thread)) as found:
            return Document(lineage.why(found, key, declared), why_sections)

    def grid(
        self, *, contract: Given | None = None, after: str | None = None, limit: int = 50
    ) -> dict[str, Json]:
        """A page of threads, each with a cell for each stage. See docs/reference/reading.md."""
        declared = None if contract is None else given(contract)
        found = grid.page(self._session, declared, after, limit, statuses.cell_detail)
        return Document(found, grid_sections)

    def handoffs(self, thread: str, contract: Given) -> list[dict[str, Json]]:
        """Each finished task as an envelope, in the shape of `docs/schemas/handoff.json`."""
        declared = given(contract)
        with steps.of_thread(self._session, str(thread)) as found:
            return [one.model_dump(mode="json") for one in handoff.all_of(found, declared)]

    def cost(
        self,
        prices: str | os.PathLike[str],
        thread: str | None = None,
        *,
        since: times.When | None = None,
        until: times.When | None = None,
    ) -> dict[str, Json]:
        """Recorded tokens by model, at the prices in a TOML file. An unknown `cost` is None."""
        thread = _optional_id(thread)
        listed = Prices.from_file(prices)
        found = recorded_cost(self._session, listed, thread, *times.span(since, until))
        return Document(found, results.cost)

    def backtest(
        self,
        policy: Policy | seals.File,
        *,
        since: times.When | None = None,
        until: times.When | None = None,
    ) -> dict[str, Json]:
        """What a policy, or its file, would have done with the recorded actions. Nothing runs.

        With `since`, tool calls that met no gate count too. See docs/reference/backtest.md.
        """
        found = backtest.backtest(self._session, policy, *times.span(since, until))
        return Document(found, backtest_sections)

    def erase(
        self,
        *,
        thread: str | None = None,
        containing: str | None = None,
        before: times.When | None = None,
        personal: bool = False,
        whole_words: bool = False,
        reason: str,
        actor: str | None = None,
        preview: bool = False,
    ) -> Erasure:
        """Erase whole threads or, with `containing` or `personal`, texts in them, for good.

        Each selector narrows the others; `before` takes threads that were last active before then.
        The result is false if a thread is blocked. For a named `thread`, that raises instead.
        A damaged thread is erased too, and listed in `unverified`.
        """
        selection = Selection.checked(
            thread, containing, before, personal, reason, whole_words, actor
        )
        return erase.erase_all(self._session.writable(), selection, preview)

    def hold(self, thread: str, *, reason: str, actor: str | None = None) -> None:
        """Put a thread under a legal hold: nothing in it can be erased until `unhold`."""
        holds.change(self._session.writable(), str(thread), "hold", reason, actor)

    def unhold(self, thread: str, *, reason: str, actor: str | None = None) -> None:
        """Lift a legal hold."""
        holds.change(self._session.writable(), str(thread), "unhold", reason, actor)

    def holds(self) -> list[dict[str, Json]]:
        """The legal holds in force, each with thread, time, reason and actor."""
        return self._session.read(holds.listed(self._session.cipher))

    def verify(
        self,
        thread: str | None = None,
        *,
        seal: seals.File | Sequence[seals.File] | None = None,
        seal_key: seals.File | None = None,
        timestamp_ca: seals.File | None = None,
        policies: Policy | seals.File | Sequence[Policy | seals.File] = (),
        archives: seals.File | Sequence[seals.File] = (),
        progress: folder.Progress | None = None,
    ) -> Report:
        """Check chains, values and signatures, and compare LangGraph's tables with the log.

        `seal` is one seal file or several. If given, `seal_key` is the public key that must have
        signed them, and `timestamp_ca` the root certificate of the authority that stamped them.
        `policies`, or their files, count together with the one that the ledger was opened with.
        Archived threads are checked only if their folders are among the `archives`.
        A large log is checked on every core. `progress` is called with the rows done and the total.
        """
        thread = _optional_id(thread)
        given = [policies] if isinstance(policies, Policy | str | os.PathLike) else policies
        own = [self._session.policy] if self._session.policy else []
        if isinstance(session := self._session, reading.ExportSession):
            if archives:
                raise EvidenceError("archives are checked against a database, and not an export")
            return reading.verify(session, thread, [*own, *given], seal, seal_key, timestamp_ca)
        trusted = own + [one if isinstance(one, Policy) else Policy.from_file(one) for one in given]
        folders = partial(archive_check.check_all, self._session, archives, thread, trusted)
        opened = archive_check.opened(archives)
        return seals.verify_all(
            self._session, thread, trusted, seal, seal_key, timestamp_ca, folders, progress, opened
        )

    def seal(
        self, key: seals.File, out: seals.File, *, timestamp: str | None = None
    ) -> dict[str, Json]:
        """Sign the newest row of every thread into the new file `out`, and return the statement.

        `key` is the path of an OpenSSH key, and `timestamp` the URL of an RFC 3161 authority.
        It raises if the log has lost or changed a row that its last seal names.
        """
        return seals.make(self._session.writable(), key, out, timestamp)

    def export(
        self,
        out: seals.File,
        *,
        threads: str | Collection[str] | None = None,
        since: times.When | None = None,
        until: times.When | None = None,
        names: str | Collection[str] | None = None,
        containing: str | None = None,
        whole_words: bool = False,
        redact: bool = False,
        progress: folder.Progress | None = None,
    ) -> Report:
        """Write the new folder `out`, which can be read and checked without this package.

        A period selects the threads with a row in it, whole, and `containing` those that hold a
        text. `names` keeps the requests of these gates. `redact` withholds personal fields.
        `progress` is called with the work done and the total. The folder is then checked, and the
        report has what that found.
        """
        span = times.span(since, until)
        scope = folder.Scope.checked(threads, *span, names, containing, whole_words)
        return folder.write(self._session, out, scope, redact, progress)

    def archive(
        self,
        out: seals.File,
        *,
        before: times.When,
        in_clear: bool = False,
        preview: bool = False,
        progress: folder.Progress | None = None,
    ) -> archive.Archive:
        """Move finished threads that were last active before then to the new folder `out`.

        The folder is an export, and is checked before anything is removed. After an interruption,
        give the same folder again. Threads that are encrypted or hold a secret go only if they may
        be written `in_clear`. The result is false if a thread is blocked.
        """
        return archive.run(self._session.writable(), before, out, in_clear, preview, progress)

    def rebuild(self, thread: str | None = None) -> Report:
        """Restore LangGraph's tables from the log. A thread whose log is broken is left alone."""
        return rebuild.rebuild_all(self._session.writable(), _optional_id(thread))

    def compact(self, thread: str | None = None) -> Report:
        """Drop from LangGraph's tables the history that the log is checked to hold."""
        return compact.compact_all(self._session.writable(), _optional_id(thread))

    def count_limits(self) -> None:
        """Count earlier passes for the limits of this ledger's policy, before a gate has to."""
        rebuild.count_limits(self._session.writable())


class FrontLedger(Ledger):
    """The only way from the console, the command line and the demo to a database. Not public."""

    def with_policy(self, policy: Policy | None) -> FrontLedger:
        return FrontLedger(replace(self._session, policy=policy))

    def with_enrolled(self, policy: Policy) -> Policy:
        """The policy with the people who were enrolled or revoked under it."""
        return self.read(roster.current(policy)) if policy.enrolment else policy

    def changes_about(self, approver: str) -> list[tuple[Case, Enrol | Revoke]]:
        return self.read(enrolling.about(approver, ("waiting", "used", "withdrawn")))

    def read(self, query: Op[T]) -> T:
        """Run one of `history`'s queries on one snapshot."""
        return self._session.read(query)

    def using(self, work: Callable[Concatenate[Session, P], T], *a: P.args, **k: P.kwargs) -> T:
        """Call a function of `history` that takes the session first."""
        return work(self._session, *a, **k)

    def require_thread(self, thread: str | None) -> None:
        """Raise if a thread is named and the log lacks it."""
        if thread is not None:
            self.read(search.existing(thread))

    def archived_threads(self) -> int:
        return self.read(archived.count())

    def stream_decisions(self, after: str | None, **filters: Any) -> Iterator[dict[str, Json]]:
        """The items of `decisions`, from all its pages."""
        return decisions.every(self._session, decisions.Query.checked(**filters), after)

    def stream_log(self, thread: str | None, **filters: Any) -> Iterator[dict[str, Json]]:
        """The items of `log`, without holding a long thread in memory."""
        return log.log(self._session, thread, **filters)

    def stale(self, thread: str, contract: Contract) -> list[dict[str, Json]]:
        with steps.of_thread(self._session, thread) as found:
            return lineage.stale(found, contract)

    def waiting_payload(self, prefix: str) -> dict[str, Json]:
        return self.read(queues.waiting(self._session, prefix))

    def unknown_names(self, role: str | None, approver: str | None) -> list[str]:
        return self.read(queues.unknown(self._session, role, approver))

    def try_receipt(self, receipt: Json) -> None:
        """Raise the refusal that `submit` would, and record nothing."""
        self.read(inbox.try_receipt(self._session.log, self._session.policy, receipt))

    def shown_request(self, entry: Entry) -> queues.Shown:
        return self.read(queues.shown(self._session, entry))

    def requests_by_id(self, thread: str, ids: Iterable[str]) -> dict[str, Request]:
        return self.read(queues.by_id(self._session, thread, ids))

    @staticmethod
    def schema_statements(database: str) -> Sequence[str]:
        return schema.statements(database)


def _requests(found: list[dict[str, Json]], edited: set[str] | None) -> list[dict[str, Json]]:
    payloads = [Document(one, partial(results.request, edited=edited)) for one in found]
    return Listing(payloads, partial(results.requests, edited=edited))


def _optional_id(thread: object) -> str | None:
    """Callers may pass a UUID or a number as a thread's id, as LangGraph lets them."""
    return None if thread is None else str(thread)
