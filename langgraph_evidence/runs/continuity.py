"""Noticing that a thread is no longer the one that a writer read: it was erased, or went back."""

from __future__ import annotations

from langgraph_evidence.approval.case import OPEN
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record import kinds
from langgraph_evidence.requests import inbox
from langgraph_evidence.store import read, requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

_LOST = "the database went back in time, and lost the pass"


class Continuity:
    def __init__(self, thread: str) -> None:
        self.thread = thread
        self.line: read.ThreadLine | None = None
        """The thread's line, from before its checkpoint was read."""
        self.went_back = False
        """Whether the database has lost rows that this writer committed, as in a failover."""
        self._last: tuple[int, str] | None = None
        self._passes: list[kinds.Pass] = []

    def was_erased(self, txn: Txn) -> Op[bool]:
        """Every erasure replaces the thread's secret, so the same secret means no erasure.

        The secret also changes when it is first made or encrypted, so the count has the last word.
        """
        if self.line is not None and self.line.secret != txn.secret:
            now = yield from txn.query(read.thread_line(txn.thread))
            if now.erasures != self.line.erasures:
                return True
            self.line = now
        return False

    def lost_rows(self, txn: Txn) -> Op[bool]:
        """Whether rows have gone since the last `wrote`."""
        if self._last is None or self._last == (txn.seq, txn.head):
            return False
        row = yield from txn.query(read.row(txn.thread, self._last[0]))
        self.went_back |= (lost := row is None or row.hash != self._last[1])
        return lost

    def wrote(self, txn: Txn) -> None:
        """Call when `txn` has committed."""
        self._last = txn.seq, txn.head
        self._passes += [row for _, row in txn.appended if isinstance(row, kinds.Pass)]

    def report_lost_passes(self, txn: Txn) -> Op[None]:
        """For each of this writer's passes that the log has lost, record that it may have run."""
        kept = []
        for passed in self._passes:
            case = yield from txn.query(requests.case(txn.thread, str(passed.request)))
            if case and any(row.hash == passed.hash for row in case.passes):
                kept.append(passed)
                continue
            message = f"{_LOST} of request {passed.request}; its action may have run"
            inbox.refuse(txn, None, ReceiptRefused("in_doubt", message), run=passed.run)
            if case and case.status in OPEN:  # Or its signature would let the action run again.
                inbox.note(txn, case, "withdrawn", why=f"{_LOST}; its action may have run")
        txn.on_commit.insert(0, lambda: setattr(self, "_passes", kept))

    def has_attempt(self, txn: Txn, run: str, request: str, attempt: int) -> Op[bool]:
        """Whether the log still has the row with which a gate of this run answered."""
        if not self.went_back:
            return True
        case = yield from txn.query(requests.case(txn.thread, request))
        answers = [*case.passes[attempt - 1 : attempt], case.stopped] if case else []
        return any(row and row.run == run for row in answers)
