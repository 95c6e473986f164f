"""Erasure: for each thread, one transaction that removes values and says so in a row.

The work is planned on a snapshot, and carried out under the thread's lock if nothing was added
meanwhile. Damage never stops it: the row then says that the thread did not verify.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice

import orjson

from langgraph_evidence.approval.case import ANSWERABLE, Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.privacy import holds, matches, transaction
from langgraph_evidence.privacy import plan as erase_plan
from langgraph_evidence.privacy.contents import DAMAGE, Contents
from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.selection import Blocked, Erased, Erasure, Selection
from langgraph_evidence.privacy.table_rows import TableRows
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import ERASED, canonical, salted, timestamp
from langgraph_evidence.record.encode import Encoder, Value
from langgraph_evidence.record.kinds import IsArchived
from langgraph_evidence.requests import inbox, index, shares
from langgraph_evidence.store import archive, erase, gate_rows, lease, pages, read, roster
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.cipher import NeedsKey
from langgraph_evidence.store.langgraph_tables import (
    DamagedTables,
    LangGraphTables,
    has_thread,
    missing_tables,
)
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.scratch import maps_for
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify.database import Verification, threads_without_rows
from langgraph_evidence.verify.one_thread import blaming
from langgraph_evidence.verify.report import Broken, Problem, some

VALUES_PER_ROW = 10_000
"""A larger erasure takes several rows, so that no reader has to hold a huge one."""
_TRIES_WITHOUT_LOCK = 2
_DIGEST = re.compile("[0-9a-f]{64}")


@dataclass
class _Plan:
    """What to do to one thread, and what to report of it."""

    contents: Contents
    tables: TableRows
    version: object
    result: Erasure = field(default_factory=Erasure)
    removals: erase_plan.Removals = field(default_factory=erase_plan.Removals)
    withdrawn: list[Case] = field(default_factory=list)
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    """Salts derive from the thread's secret, so the old one could confirm a guess at a text."""
    listed: MutableMapping[str, str | None] = field(default_factory=dict)
    """What the `erased` rows list: each value's digest, with its remainder's."""
    approvers: frozenset[str] = frozenset()
    askers: list[str] | None = None
    """The new list of askers, if it changes."""


class _Outdated(Exception):
    """The thread was written to after the erasure was planned."""


def erase_all(session: Session, selection: Selection, preview: bool) -> Erasure:
    if missing := session.read(missing_tables(session.db.backend)):
        raise EvidenceError(f"table {missing[0]} is missing; run rebuild first")
    if selection.thread is None:
        unrecorded = threads_without_rows(
            session, (*session.db.backend.layout.tables, "evidence_values")
        )
        threads: Iterable[str] = chain(session.threads(), unrecorded)
    else:
        session.read(holds.require_thread(session.log, selection.thread))
        if row := session.read(archive.row_of(selection.thread)):
            raise EvidenceError(
                f"thread {row.thread!r} is archived, and no erasure reaches an archive; see to the "
                f"folder with the fingerprint {row.archive[:12]}, as docs/reference/archive.md says"
            )
        threads = [selection.thread]
    logged = [session.read(roster.current(p)) for p in session.read(read.readable_policies())]
    selection = replace(selection, approvers=frozenset(id for p in logged for id in p.approvers))
    # Every thread is planned first, so that a missing key stops the erasure before it begins.
    result, chosen, last = Erasure(), [], None
    for thread in threads:
        plan = session.read(_plan(session.log, session.policy, selection, thread))
        if preview or not plan.result.threads:
            result.add(plan.result)
        else:
            chosen.append(thread)
            last = plan
    if not preview:
        for thread in chosen:
            try:
                _erase(session, selection, result, thread, last if thread == chosen[-1] else None)
            except IsArchived:
                result.blocked.append(Problem(thread, None, "its last row says it is archived"))
        if result.blocked and selection.thread is not None:
            raise Blocked(result)
        with noting_uncleared(session.db.backend, result):
            session.db.run(session.db.backend.clear_copies())
    result.matches, result.spared = matches.merged(result.matches), matches.merged(result.spared)
    result.stays = selection.what_stays() if result.threads else []
    if selection.personal and not any(p and p.personal for p in (session.policy, *logged)):
        result.remaining[""] = ["no policy names a personal key, so no field counts as personal"]
    if selection.thread is None and (gone := session.read(archive.archived())):
        folders = some(sorted({str(row.fields.get("archive"))[:12] for row in gone}))
        result.remaining.setdefault("", []).append(
            f"{len(gone):,} archived thread(s) were not searched: no erasure reaches an archive. "
            f"See to the folders with the fingerprints {folders}"
        )
    if selection.containing is not None:
        finder = Finder.of(selection.containing, selection.whole_words)
        if count := sum(map(finder.finds, session.read(read.policies()).values())):
            held = f"{count} logged version(s) of the policy hold the text"
            result.remaining.setdefault("", []).append(held)
        asked = (row.fields.get("change") for row in session.rows(THREAD, ["request"]))
        if count := sum(finder.finds(canonical(change)) for change in asked if change):
            held = f"{count} request(s) to enrol or revoke an approver hold the text"
            result.remaining.setdefault("", []).append(held)
    return result


@contextmanager
def noting_uncleared(backend: Backend, result: Erasure) -> Iterator[None]:
    """Wraps `clear_copies`. The erasure has committed by then, so a failure is only reported."""
    try:
        yield
    except backend.error as why:
        advice = "put that right and erase again"
        result.uncleared = f"{backend.copies} may still hold erased data ({why}); {advice}"


def _erase(
    session: Session, selection: Selection, result: Erasure, thread: str, plan: _Plan | None
) -> None:
    log, policy = session.log, session.policy
    for _ in range(_TRIES_WITHOUT_LOCK):
        plan = plan or session.read(_plan(log, policy, selection, thread))
        with suppress(_Outdated):
            write = erase_thread(log, policy, selection, result, thread, plan)
            return session.db.run(write, thread)
        plan = None
    session.db.run(erase_thread(log, policy, selection, result, thread), thread)


def erase_thread(
    log: Log,
    policy: Policy | None,
    selection: Selection,
    result: Erasure,
    thread: str,
    plan: _Plan | None = None,
) -> Op[None]:
    """One transaction, which adds to `result`. Without a `plan`, it makes one under the lock."""
    return transaction.write(log, thread, policy, partial(_work, log, selection, result, plan))


def _work(
    log: Log, selection: Selection, result: Erasure, plan: _Plan | None, txn: Txn
) -> Op[None]:
    if plan is None:
        plan = yield from _plan(log, txn.policy, selection, txn.thread)
    elif plan.version != (yield from erase.version(log, txn.thread)):
        raise _Outdated
    found = plan.result
    if found.threads and _is_at_gate(txn, selection):
        why = "a run is at a gate in it; erase again when the run has ended"
        found = Erasure(blocked=[Problem(txn.thread, None, why)])
    elif found.threads:
        yield from _carry_out(log, txn, selection, plan)
    if not txn.seq:
        txn.take()  # Write nothing: a secret without rows looks as if the rows were removed.
    txn.on_commit.append(lambda: result.add(found))


def _is_at_gate(txn: Txn, selection: Selection) -> bool:
    with suppress(*DAMAGE):  # No run holds a lease that cannot be read.
        return lease.in_force(txn, selection.began)
    return False


def _plan(log: Log, policy: Policy | None, selection: Selection, thread: str) -> Op[_Plan]:
    """Its result says what goes, what stays and why. There is work to do if that has `threads`."""
    tables = DamagedTables(log.backend, log.cipher, thread)
    besides = 0 if selection.whole else (yield from tables.size())
    contents = Contents(thread, (yield from maps_for(thread, besides)))
    plan = _Plan(contents, TableRows(contents), (yield from erase.version(log, thread)))
    result = plan.result
    if (yield from archive.row_of(thread)):
        return plan
    try:
        yield from contents.load_rows()
        with blaming(None):
            if (
                selection.before
                and (yield from _last_activity(contents, tables)) >= selection.before
            ):
                return plan
        yield from _survey(log, policy, selection, plan, tables)
    except (Broken, NeedsKey) as error:
        if isinstance(error, NeedsKey) and not log.cipher.active:
            raise
        result.blocked.append(Problem(thread, None, f"it cannot be read: {error}"))
        return plan
    left, now = plan.removals.left, timestamp()
    result.spared = plan.removals.spared
    if remaining := erase_plan.in_rows(plan.removals.finder, contents) + plan.removals.remaining:
        result.remaining[thread] = remaining
    if not (left or (selection.whole and (yield from has_thread(log.backend, thread)))):
        return plan
    pending = [case for case in contents.cases.values() if case.status in ANSWERABLE]
    if selection.before and any(
        case.status == "decided" or not case.expired(now) for case in pending
    ):
        result.kept.append(Problem(thread, None, "a request is pending"))
    elif (hold := (yield from holds.in_force(thread))) is not None:
        skipped = result.kept if selection.before and selection.thread is None else result.blocked
        skipped.append(Problem(thread, hold, "it is under a legal hold"))
    else:
        contents.values.exact.forget()
        result.unverified = yield from _problems(log, contents)
        touched = (case for case in pending if any(d in left for d in case.all_fields))
        # A cancellation or an expiry still has to reach its node. Withdrawing would undo it.
        plan.withdrawn = [c for c in touched if selection.whole or not c.ending_at(now)]
        older = sum(digest in left for digest in plan.tables.unlogged)
        withdrawn = tuple(case.id for case in plan.withdrawn)
        result.threads.append(Erased(thread, selection.whole, len(left) - older, older, withdrawn))
        result.matches = plan.removals.found
        yield from _scrub_askers(plan)
        _apply(plan)
    return plan


def _survey(
    log: Log, policy: Policy | None, selection: Selection, plan: _Plan, tables: DamagedTables
) -> Op[None]:
    contents = plan.contents
    yield from holds.is_encrypted(log, tables.thread)  # Raises if a key is needed.
    yield from contents.load_values(log.cipher)
    if selection.whole:
        plan.removals = erase_plan.everything(contents)
        return
    yield from plan.tables.load(tables)
    if tables.undecrypted and not tables.decrypted:
        contents.require_key(log.cipher)
    policies = yield from _policies(policy, contents)
    keys = frozenset(key for p in policies for key in p.personal) if selection.personal else None
    plan.approvers = approvers = selection.approvers.union(*(p.approvers for p in policies))
    plan.removals = erase_plan.texts(contents, plan.tables, selection, keys, approvers)
    if count := len(contents.undecrypted) + tables.undecrypted:
        plan.removals.remaining.append(
            f"{count} value(s) cannot be decrypted with this key, and may hold the text; erase "
            "again with their key, or erase the whole thread"
        )


def _policies(given: Policy | None, contents: Contents) -> Op[list[Policy]]:
    """The given policy and the thread's. If the thread's are not known, all that are logged."""
    found = []
    for digest in contents.policies:
        with suppress(*DAMAGE):
            found.append((yield from roster.logged(digest)))
    if not found or len(found) < len(contents.policies):
        found += yield from read.readable_policies()
    return [given, *found] if given else found


def _last_activity(contents: Contents, tables: LangGraphTables) -> Op[str]:
    """LangGraph's own saver may have written to the thread since its last row."""
    if not (latest := (yield from tables.latest())) or contents.has_checkpoint(latest):
        return contents.last_activity
    if (made := times.of_checkpoint(latest)) is None:
        raise EvidenceError("its newest checkpoint has no row, and its id does not tell its age")
    return max(contents.last_activity, made)


def _problems(log: Log, contents: Contents) -> Op[list[Problem]]:
    """The thread's first problem, if it has one. The erasure may rewrite the evidence of it."""
    verification, thread = Verification(log), contents.thread
    problems = verification.report.problems
    try:
        if (yield from erase.is_recorded(thread)):
            yield from verification.thread(thread)
    except DAMAGE as error:
        problems.append(Problem(thread, None, f"it cannot be checked: {error}"))
    for finding in verification.report.findings:  # Only the actions' fields show this one.
        if not problems and finding.code == "passed_after_rejection":
            problems.append(Problem(thread, None, finding.message))
    if not problems and (contents.changed or contents.undecrypted or contents.secret_is_damaged):
        problems.append(Problem(thread, None, "a value or its secret was changed"))
    return problems


def _scrub_askers(plan: _Plan) -> Op[None]:
    """Keeps the ids of approvers, who must stay barred from signing. The policy has them anyway."""
    digest = (yield from read.thread_line(plan.contents.thread)).askers
    if digest in plan.removals.left:
        plan.askers = []
        with suppress(*DAMAGE):
            plan.askers = [
                actor if actor in plan.approvers else plan.removals.finder.replace(actor)
                for actor in [*plan.contents.values.exact.top({"$ref": digest})]
            ]


def _apply(plan: _Plan) -> None:
    """Erases in the plan's own copy of the values, and finds the table rows that this changes."""
    old, encoder = plan.contents.values, Encoder(plan.secret, frozenset())
    plan.listed = plan.contents.new_map()
    for digest, body in plan.removals.left.items():
        old.bodies.pop(digest, None)
        # In a damaged thread, a value can be listed already, or have any text for its digest.
        if digest in old.erased or not _DIGEST.fullmatch(str(digest)):
            continue
        if body:
            old.add(remainder := Value(salted(salt := encoder.mac(body), body), salt, body))
        old.erased[digest] = remainder.digest if body else None
        if digest not in plan.tables.unlogged:
            plan.listed[digest] = old.erased[digest]
    old.exact.forget()
    plan.tables.find_changes()
    old.exact.forget()


def _carry_out(log: Log, txn: Txn, selection: Selection, plan: _Plan) -> Op[None]:
    contents = plan.contents
    yield from holds.match_encryption(log, txn)
    if contents.key_fits:
        txn.cipher = txn.cipher.encrypting()
    txn.set_secret(plan.secret)
    erase.begin(txn)
    if selection.whole:
        txn.set_askers(None)
    elif plan.askers is not None:
        txn.set_askers(txn.encoder.digest(txn.encoder.text(plan.askers, flat=True)))
    gone = (digest for digest in plan.removals.left if digest not in plan.tables.unlogged)
    while digests := list(islice(gone, pages.ROWS)):
        erase.delete_values(txn, digests)
        yield txn.take()
    yield from _record(txn, selection, plan)
    for case in plan.withdrawn:
        inbox.note(txn, case, "withdrawn", why=gate_rows.ERASURE)
    if selection.whole:
        txn.execute(*txn.tables.delete_all())
        txn.append("deleted")
    else:
        yield from plan.tables.rewrite(txn)
    if not plan.result.unverified:
        rows = (row for case in contents.cases.values() for row in case.rows)
        index.reindex(txn, rows, contents.values)
    else:
        _set_fingerprints(txn, contents)
    yield from shares.drop_erased(txn, contents.cases, contents.values.bodies)


def _set_fingerprints(txn: Txn, contents: Contents) -> None:
    # An index made from damaged rows could list a used request as ready. Only the fingerprints
    # change, since they derive from the secret.
    erase.set_fingerprint(txn, ERASED)
    for request, case in contents.cases.items():
        with suppress(*DAMAGE):
            erase.set_fingerprint(txn, index.mark(txn.encoder, case, contents.values), request)


def _record(txn: Txn, selection: Selection, plan: _Plan) -> Op[None]:
    """Stores the remainders, and appends the `erased` rows."""
    values, pairs, waiting = plan.contents.values, iter(plan.listed.items()), 0
    reason, actor = (
        text and txn.refer(orjson.dumps(plan.removals.finder.replace(text)).decode())
        for text in (selection.reason, selection.actor)
    )
    problem = next(iter(plan.result.unverified), None)
    for _ in range(0, len(plan.listed) or 1, VALUES_PER_ROW):
        listed = list(islice(pairs, VALUES_PER_ROW))
        for remainder in {remainder for _, remainder in listed if remainder}:
            txn.salted(value := Value(remainder, values.salts[remainder], values.bodies[remainder]))
            if (waiting := waiting + len(value.body)) > pages.BYTES:
                waiting = 0
                yield txn.take()
        txn.append(
            "erased",
            values=[[digest, remainder and {"$ref": remainder}] for digest, remainder in listed],
            reason=reason,
            actor=actor,
            scope="thread" if selection.whole else "personal" if selection.personal else "text",
            before=selection.before,
            unrecorded=not txn.seq or None,
            unverified=problem and True,
            blamed=problem and problem.seq,
        )
        problem = None  # The first row says it for all.
        yield txn.take()
