"""Noticing that a thread is no longer the one that a writer read: it was erased, or went back."""

from __future__ import annotations

from langgraph_evidence.approval.case import OPEN
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.requests import inbox
from langgraph_evidence.store import read, requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op


class Continuity:
    def __init__(self) -> None:
        self.line: read.ThreadLine | None = None
        """The thread's line, from before its checkpoint was read."""
        self.went_back = False
        """Whether the database has lost rows that this writer committed, as in a failover."""
        self._last: tuple[int, str] | None = None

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

    def has_attempt(self, txn: Txn, run: str, request: str, attempt: int) -> Op[bool]:
        """Whether the log still has what a gate decided. If not, this records that in its place."""
        if not self.went_back:
            return True
        case = yield from txn.query(requests.case(txn.thread, request))
        gates = [*case.passes, case.stopped] if case else []
        if case and case.attempt >= attempt and any(row and row.run == run for row in gates):
            return True
        lost = "the database went back in time, and lost what a gate had decided"
        message = f"{lost} on request {request}; its action may have run"
        inbox.refuse(txn, None, ReceiptRefused("in_doubt", message), run=run)
        if case and case.status in OPEN:  # Otherwise its signature would let the action run again.
            inbox.note(txn, case, "withdrawn", why=f"{lost}; its action may have run")
        return False
