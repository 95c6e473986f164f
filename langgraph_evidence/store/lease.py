"""One gated run per thread: a lease that lapses with its process.

The lease is a column, so it holds no connection and works behind a transaction pooler. Its holder
renews it. It lapses at once if its holder was a process on this host that has died.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.store.backend import Database
from langgraph_evidence.store.log import Txn, thread_lock
from langgraph_evidence.store.ops import COMMIT, Op, Sql

SECONDS = 30.0
_SET = "UPDATE evidence_threads SET lease = ?, lease_until = ? WHERE thread_id = ?"
_logger = logging.getLogger("langgraph_evidence")
_held: dict[str, tuple[Database, str]] = {}
_abandoned: dict[str, tuple[Database, str, float]] = {}
"""Leases whose release could not be written, each with the time at which it lapses anyway."""
_renewing: set[int] = set()
"""The databases with a renewing thread. Each has its own, so one that hangs delays no other."""
_guard = threading.Lock()


def _reset_after_fork() -> None:
    global _guard
    _guard = threading.Lock()
    for inherited in (_held, _abandoned, _renewing):
        inherited.clear()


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


def token(run: str) -> str:
    return f"{_HOST} {os.getpid()} {run}"


def _alive(holder: str) -> bool:
    host, pid, _ = holder.split(" ")
    if not host or host != _HOST:
        return True
    if int(pid) == os.getpid():
        return holder in _held
    try:
        os.kill(int(pid), 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][:1] != "Z"
    except ProcessLookupError:
        return False
    except OSError:
        return True


def _until() -> str:
    return timestamp(datetime.now(UTC) + timedelta(seconds=SECONDS))


def in_force(txn: Txn) -> bool:
    return txn.lease is not None and txn.lease_until > txn.now and _alive(txn.lease)


def take(txn: Txn, holder: str, db: Database) -> bool:
    if txn.lease != holder:
        if in_force(txn):
            return False
        txn.lease, txn.lease_until = holder, _until()
        txn.execute(Sql(_SET, (holder, txn.lease_until, txn.thread)))
    with _guard:
        _held[holder] = (db, txn.thread)
        if id(db) not in _renewing:
            _renewing.add(id(db))
            threading.Thread(target=_renew, args=[db], name="evidence-leases", daemon=True).start()
    return True


def release(txn: Txn, holder: str) -> None:
    if txn.lease == holder:
        txn.lease = None
        txn.execute(Sql(_SET, (None, None, txn.thread)))
    txn.on_commit.append(lambda: _drop(holder))


def _drop(holder: str) -> None:
    with _guard:
        _held.pop(holder, None)


def forget(holder: str) -> None:
    """Stop renewing. If the release did not commit, it is tried again in the background."""
    with _guard:
        if held := _held.pop(holder, None):
            _abandoned[holder] = (*held, time.monotonic() + SECONDS)


def _change(db: Database, thread: str, holder: str, renew: bool) -> bool:
    def op() -> Op[None]:
        new = (holder, _until()) if renew else (None, None)
        change = Sql(f"{_SET} AND lease = ?", (*new, thread, holder))
        yield [*db.backend.lock(thread_lock(thread)), change, COMMIT]

    try:
        db.run(op(), thread)
    except Exception as error:
        # A run whose lease was taken meanwhile finds out at its next write, and stops.
        if renew:
            _logger.warning("could not renew a lease: %s", type(error).__name__)
        return False
    return True


def _renew(db: Database) -> None:
    """Renew the leases that are held through `db`, and release those that were abandoned."""
    due = time.monotonic() + SECONDS / 4
    while True:
        time.sleep(SECONDS / 60)
        with _guard:
            held = {holder: lease for holder, lease in _held.items() if lease[0] is db}
            abandoned = {holder: lease for holder, lease in _abandoned.items() if lease[0] is db}
            if not (held or abandoned):
                _renewing.discard(id(db))
                return
        if time.monotonic() > due:
            due = time.monotonic() + SECONDS / 4
            for holder, (_, thread) in held.items():
                if holder in _held:
                    _change(db, thread, holder, renew=True)
        for holder, (_, thread, lapses) in abandoned.items():
            if time.monotonic() > lapses or _change(db, thread, holder, renew=False):
                with _guard:
                    del _abandoned[holder]
