"""One gated run per thread: a lease that lasts while its run works.

The lease is a column, so it holds no connection and works behind a transaction pooler. It lapses
unless it is renewed, and at once if its holder was a process on this host that has died. A stream
that nobody reads any more never ends, so a run that does nothing is not renewed either.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.store import collector
from langgraph_evidence.store.backend import Database
from langgraph_evidence.store.log import Txn, thread_lock
from langgraph_evidence.store.ops import COMMIT, Op, Sql, ask

SECONDS = 30.0
_QUIET_SECONDS, _GRACE_SECONDS = 0.2, 1.0
_LET_GO = timestamp(datetime.fromtimestamp(0, UTC))
_SET = "UPDATE evidence_threads SET lease = ?, lease_until = ? WHERE thread_id = ?"
_HOLDER = "SELECT lease FROM evidence_threads WHERE thread_id = ?"
_logger = logging.getLogger("langgraph_evidence")
_held: dict[str, Lease] = {}
_renewing: set[int] = set()
"""The databases with a renewing thread. Each has its own, so one that hangs delays no other."""
_guard = threading.Lock()


def _reset_after_fork() -> None:
    global _guard
    _guard = threading.Lock()
    _held.clear()
    _renewing.clear()


if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def _host() -> str:
    """Identifies this boot and namespace, in which a process id is unique. Empty if unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""


_HOST = _host()


def _alive(holder: str) -> bool:
    host, pid, _ = holder.split(" ")
    if not host or host != _HOST:
        return True
    if int(pid) == os.getpid():
        return (lease := _held.get(holder)) is not None and not lease.is_let_go()
    try:
        os.kill(int(pid), 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][:1] != "Z"
    except ProcessLookupError:
        return False
    except OSError:
        return True


def _after(share: float) -> str:
    """The time when this share of a lease's term has passed."""
    return timestamp(datetime.now(UTC) + timedelta(seconds=SECONDS * share))


def in_force(txn: Txn, since: str | None = None) -> bool:
    """Whether the thread's lease lasts beyond `since`, by default now."""
    return txn.lease is not None and txn.lease_until > (since or txn.now) and _alive(txn.lease)


def is_held(thread: str) -> Op[bool]:
    """Like `in_force`, without the thread's lock."""
    found = yield from ask(f"{_HOLDER} AND lease_until > ?", thread, timestamp())
    return any(holder and _alive(holder) for (holder,) in found)


class Lease:
    """One run's claim on its thread. `db` is for the thread that renews it."""

    def __init__(self, db: Database, thread: str, run: str) -> None:
        self.db, self.thread, self.token = db, thread, f"{_HOST} {os.getpid()} {run}"
        self.taken = False
        self.closed = False
        """The run is ending, so a gate that its cancellation left running must not take it."""
        self.paused = False
        """The run has paused, and all that it did is saved."""
        self._until = ""  # As far as it is known to be ours.
        self._work: set[object] = set()
        self._worked = self._renewed = time.monotonic()
        self._abandoned: float | None = None
        self._lapsed = "", 0.0, 0.0  # Another run's term, and when it was first and last seen.
        self._changing: threading.Thread | None = None

    def begins(self, work: object) -> None:
        self._work.add(work)

    def ends(self, work: object) -> None:
        self._worked = time.monotonic()
        self._work.discard(work)

    @contextmanager
    def working(self) -> Iterator[None]:
        self.begins(work := object())
        try:
            yield
        finally:
            self.ends(work)

    def is_let_go(self) -> bool:
        return self._abandoned is not None or (self.paused and self.is_quiet())

    def is_quiet(self, since: float = 0.0) -> bool:
        """Whether the run has done nothing for a moment, counted from `since` at the earliest."""
        return not self._work and time.monotonic() > max(self._worked, since) + _QUIET_SECONDS

    def is_in_doubt(self) -> bool:
        """Whether another run may have taken it. The margin is for that run's clock."""
        return self.taken and (self.paused or self._until < _after(1 / 4))

    def is_lost(self, txn: Txn) -> bool:
        if lost := self.taken and txn.lease != self.token:
            self._until = ""
        return lost

    def take(self, txn: Txn) -> bool:
        """Take the lease, or make sure of it. False if another run has it."""
        if txn.lease != self.token and (in_force(txn) or self._may_yet_be_renewed(txn)):
            return False
        if txn.lease != self.token or txn.lease_until < _after(1 / 2):
            txn.lease, txn.lease_until = self.token, _after(1)
            txn.execute(Sql(_SET, (self.token, txn.lease_until, self.thread)))

        def taken() -> None:
            self.taken, self.paused, self._until = True, False, txn.lease_until

        txn.on_commit.append(taken)
        with collector.holding(_guard):
            _held[self.token] = self
            if id(self.db) not in _renewing:
                _renewing.add(id(self.db))
                threading.Thread(None, _keep, "evidence-leases", [self.db], daemon=True).start()
        return True

    def _may_yet_be_renewed(self, txn: Txn) -> bool:
        """A lease also lapses while an outage, or an erasure on SQLite, keeps its holder out.

        So it is taken over only once this run has seen it lapsed for a moment, in quick tries.
        """
        if not in_force(txn, _LET_GO):
            return False
        now, (seen, first, last) = time.monotonic(), self._lapsed
        if seen != txn.lease_until or now > last + _GRACE_SECONDS:
            first = now
        self._lapsed = txn.lease_until, first, now
        return now < first + min(_GRACE_SECONDS, SECONDS / 30)

    def release(self, txn: Txn) -> None:
        if txn.lease == self.token:
            txn.lease = None
            txn.execute(Sql(_SET, (None, None, self.thread)))
        txn.on_commit.append(lambda: _held.pop(self.token, None))

    def abandon(self) -> None:
        """Stop renewing. If no release commits, it is made in the background. Takes no lock."""
        self.closed, self._abandoned = True, self._abandoned or time.monotonic()

    def keep(self) -> None:
        """Each change has a thread, so that one which waits for a lock delays no other lease."""
        if not (self._changing and self._changing.is_alive()) and (change := self._due()):
            self._changing = threading.Thread(target=change, name="evidence-lease", daemon=True)
            self._changing.start()
            self._changing.join(SECONDS / 300)

    def _due(self) -> Callable[[], object] | None:
        now = time.monotonic()
        if self._abandoned is not None:
            lapsed = now > self._abandoned + SECONDS
            return lambda: (lapsed or self._change(None)) and _held.pop(self.token, None)
        if self.is_let_go():  # The name stays, so that the run can tell if another came between.
            return partial(self._change, lambda: _LET_GO) if self._until > _LET_GO else None
        if now > self._renewed + SECONDS / 4 and (self._work or self._worked > self._renewed):
            return partial(self._renew, now)
        return None

    def _renew(self, now: float) -> None:
        if self._change(lambda: _after(1)):  # Otherwise it is tried again at the next turn.
            self._renewed = now

    def _change(self, term: Callable[[], str] | None) -> bool:
        """Set the end of the term, or with None release it, unless another run has taken it."""

        def op() -> Op[str]:
            yield self.db.backend.lock(thread_lock(self.thread))
            until = term and term()  # Only now, because the wait for the lock may have been long.
            new = (until and self.token, until, self.thread, self.token)
            holder = yield [Sql(f"{_SET} AND lease = ?", new), Sql(_HOLDER, (self.thread,))]
            yield [COMMIT]
            return (until or "") if holder == [(self.token,)] else ""

        try:
            self._until = self.db.run(op(), self.thread)
        except Exception as error:
            if term:  # The run checks its lease before its next node, and at its next write.
                _logger.warning("could not renew a lease: %s", type(error).__name__)
            return False
        return True


def _keep(db: Database) -> None:
    """Look after the leases that are held through `db`, for as long as there are any."""
    while True:
        time.sleep(SECONDS / 60)
        with _guard:
            leases = [lease for lease in _held.copy().values() if lease.db is db]
            if not leases:
                _renewing.discard(id(db))
                return
        for lease in leases:
            if lease.token in _held:
                lease.keep()
