"""How a saver, its runs and its gates reach the database, as plans."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.runs import replaying
from langgraph_evidence.runs.plan import Plan, Wait, drive, setting
from langgraph_evidence.runs.state_rows import adopt
from langgraph_evidence.store import collector, metrics, read
from langgraph_evidence.store.backend import Database, OnLoop, running_loop
from langgraph_evidence.store.lease import Lease
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op, T
from langgraph_evidence.store.session import Session

Work: TypeAlias = Callable[[Txn], Op[T]]
"""What to do in a transaction."""
Rows: TypeAlias = Callable[[Txn], Op[None] | None]
"""Appends rows to a transaction. It is an op only if it must read first."""
_in_background = ContextVar("evidence_background", default=False)


def as_work(*appenders: Rows) -> Work[None]:
    def work(txn: Txn) -> Op[None]:
        for append in appenders:
            yield from append(txn) or ()

    return work


def _in_newest_format(work: Work[T], txn: Txn) -> Op[T]:
    txn.use_newest_format()
    return work(txn)


@dataclass(frozen=True)
class Writer:
    """Shared by a saver and the shallow copies that LangGraph makes of it."""

    session: Session
    capture: bool
    """Whether model and tool calls are recorded."""
    background: Database
    """For our own threads, whose work the application cannot wait for before it closes."""
    scope: tuple[str, ...]
    """The keys of a run's `configurable` or `context` that go into its requests."""
    history_in_log: bool = False
    """Whether LangGraph's tables get pointers into the log in place of large content."""
    open_runs: set[Lease] = field(default_factory=set)
    """The lease of each run that has not written its last row."""

    async def let_runs_end(self) -> None:
        """Before closing: after a `break`, the event loop closes the stream in a later turn."""
        start = time.monotonic()
        while time.monotonic() < start + collector.FINISH_SECONDS and not all(
            lease.is_quiet(start) for lease in self.open_runs.copy()
        ):
            await asyncio.sleep(0.005)

    def later(self, plan: Plan[None]) -> None:
        """Have another thread carry out a plan. This is safe in a finaliser."""

        def job() -> None:
            with setting(_in_background, True):
                drive(plan)

        collector.later(job)

    def ask(self, op: Op[T], thread: str | None = None) -> Plan[T]:
        if replaying.current.get():
            raise EvidenceError("a replay may not use a live evidence saver; nothing was written")
        db = self.background if _in_background.get() else self.session.db
        result: T = yield Wait.method(db, "run", op, thread)
        return result

    def commit(self, thread: str, work: Work[T], optimistic: bool = False) -> Plan[T]:
        """One transaction with nothing in it but `work`."""
        session = self.session
        if self.history_in_log:
            work = partial(_in_newest_format, work)
        return self.ask(session.log.write(thread, session.policy, work, optimistic), thread)

    def write(self, thread: str, work: Work[T]) -> Plan[T]:
        """One transaction outside any run. It first logs the state that the log is missing."""

        def whole(txn: Txn) -> Op[T]:
            yield from adopt(txn)
            return (yield from work(txn))

        with metrics.writing():
            return (yield from self.commit(thread, whole))

    def loop_here(self) -> asyncio.AbstractEventLoop | None:
        """An async saver's event loop, if the caller is running on it and so must not block."""
        db = self.session.db
        return db.loop if isinstance(db, OnLoop) and db.loop is running_loop() else None

    def loop_has_stopped(self) -> bool:
        return isinstance(self.session.db, OnLoop) and not self.session.db.loop.is_running()


class Backlog:
    """The rows that wait for a run's next transaction. Any thread may add to them."""

    def __init__(self, first: Rows) -> None:
        self.waiting = deque([first])
        self.has_committed = False
        self._unconfirmed: tuple[int, str, list[Rows]] | None = None
        """Rows whose commit is not known to have happened, after the last one's number and hash."""

    def flush(self, txn: Txn) -> Op[None]:
        """Write the waiting rows exactly once, even if the answer to an earlier commit was lost."""
        if unconfirmed := self._unconfirmed:
            seq, expected, batch = unconfirmed
            row = (yield from txn.query(read.row(txn.thread, seq))) if seq else None
            if row is None or row.hash != expected:
                self.waiting.extendleft(reversed(batch))
            self._unconfirmed = None
        if self.waiting:
            batch = [self.waiting.popleft() for _ in range(len(self.waiting))]
            self._unconfirmed = (0, "", batch)
            yield from as_work(*batch)(txn)
            self._unconfirmed = (txn.seq, txn.head, batch)
            txn.on_commit.append(partial(self._confirm, batch))

    def _confirm(self, batch: list[Rows]) -> None:
        self.has_committed = True
        # On a pool, the next transaction may have put its own rows there by now.
        if (unconfirmed := self._unconfirmed) and unconfirmed[2] is batch:
            self._unconfirmed = None
