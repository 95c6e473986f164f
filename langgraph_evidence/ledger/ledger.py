"""`Ledger`: the public face of the record. Each method's work is in a module of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.ledger import audit, diff, inbox, lookup, state, times
from langgraph_evidence.ledger.report import Report
from langgraph_evidence.ledger.session import Session
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read


class Ledger:
    """The record of a database, with no graph at hand. Safe to share between threads."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @classmethod
    def open(
        cls, path_or_url: str | os.PathLike[str], policy: Policy | None = None, serde: Any = None
    ) -> Ledger:
        """Open an existing log. With `policy`, only its keys are trusted; `serde` decrypts."""
        return cls(Session.open(path_or_url, policy, serde))

    def rows(self, thread: str | None = None) -> Iterator[Row]:
        """The rows of a thread in order, or those of every thread."""
        for each in self._session.threads() if thread is None else [str(thread)]:
            page = self._session.read(read.rows(each))
            while page:
                yield from page
                page = self._session.read(read.rows(each, page[-1].seq))

    def pending(self, thread: str | None = None) -> list[dict[str, Json]]:
        """The payloads that wait for a signature, oldest first, `review` items included."""
        return self._payloads(("waiting", "review"), thread)

    def ready(self, thread: str | None = None) -> list[dict[str, Json]]:
        """The payloads that are decided, and whose threads have not been resumed yet."""
        return self._payloads(("decided",), thread)

    def _payloads(self, statuses: tuple[str, ...], thread: str | None) -> list[dict[str, Json]]:
        session, thread = self._session, None if thread is None else str(thread)
        return session.read(inbox.payloads(session.cipher, session.policy, statuses, thread))

    def submit(self, receipt: Json) -> dict[str, Json]:
        """File a receipt and return its request's payload, or record and raise a refusal."""
        thread = self._session.read(inbox.locate(receipt))
        result = self._session.write(thread, lambda txn: inbox.submit(txn, receipt))
        if isinstance(result, Exception):
            raise result
        return result

    def explain(self, request_id: str) -> dict[str, Json]:
        """The five answers about a request, and what happened. A unique prefix of its id will do.

        `ledger/explain.py` gives the shape.
        """
        return self._session.read(lookup.explanation(self._session.cipher, request_id))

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
        after: str | None = None,
        limit: int = 50,
    ) -> list[dict[str, Json]]:
        """A page of requests, newest first. For the next, pass the last `request` as `after`.

        Each has request, thread, seq, time, name, rule, band, status, verdict, approvers, decided
        and expires. `search` matches the start of an id, or part of a thread, name, rule or
        approver.
        """
        equal = {"thread_id": thread, "name": name, "rule": rule}
        equal |= {"verdict": verdict, "status": status}
        found = lookup.decisions(equal, approver, search, (since, until), after, limit)
        return self._session.read(found)

    def threads(self, *, after: str | None = None, limit: int = 50) -> list[dict[str, Json]]:
        """A page of threads by id, each with thread, rows, first, last and waiting."""
        return self._session.read(lookup.threads(after, limit))

    def state_at(self, thread: str, at: state.Point = None) -> dict[str, Json]:
        """The state at a row's number, a checkpoint's id or a time; by default, the latest.

        Its `config` is what `graph.get_state` or a fork takes. `ledger/state.py` gives the shape.
        """
        return self._session.read(state.state_at(self._session.cipher, str(thread), at))

    def diff(self, thread: str, before: state.Point, after: state.Point = None) -> dict[str, Json]:
        """What changed in the state between two points, each as for `state_at`."""
        return diff.between(self.state_at(thread, before), self.state_at(thread, after))

    def verify(self, thread: str | None = None) -> Report:
        """Check chains, values and signatures, and compare the stock tables with the log."""
        return audit.verify_all(self._session, None if thread is None else str(thread))

    def rebuild(self, thread: str | None = None) -> Report:
        """Restore the stock tables from the log. A thread whose log is broken is left alone."""
        return audit.rebuild_all(self._session, None if thread is None else str(thread))
