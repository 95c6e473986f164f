"""One gated run per thread: a lease that lapses with its process.

It is a column, so it holds no connection and works behind a transaction pooler. Its holder renews
it. Where the holder can be seen to be dead, on the same host, it lapses at once.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.store.log import Txn, lock
from langgraph_evidence.store.ops import COMMIT, Database, Op, Sql

SECONDS = 30.0
_SET = "UPDATE evidence_threads SET lease = ?, lease_until = ? WHERE thread_id = ?"
_logger = logging.getLogger("langgraph_evidence")
_held: dict[str, tuple[Database, str]] = {}
_renewing: set[int] = set()
_guard = threading.Lock()
if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_held.clear)


def _host() -> str:
    """Names the processes whose ids mean the same as ours. Empty where that is not known."""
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
        if os.getpid() not in _renewing:
            _renewing.add(os.getpid())
            threading.Thread(target=_renew_all, name="evidence-leases", daemon=True).start()
    return True


def release(txn: Txn, holder: str) -> None:
    if txn.lease == holder:
        txn.execute(Sql(_SET, (None, None, txn.thread)))


def forget(holder: str) -> None:
    """Stop renewing, whether or not the release could be written."""
    with _guard:
        _held.pop(holder, None)


def _renew(db: Database, thread: str, holder: str) -> Op[None]:
    renewal = Sql(f"{_SET} AND lease = ?", (holder, _until(), thread, holder))
    yield [*lock(db.dialect, f"thread {thread}"), renewal, COMMIT]


def _renew_all() -> None:
    while True:
        time.sleep(SECONDS / 4)
        with _guard:
            if not (held := dict(_held)):
                _renewing.discard(os.getpid())
                return
        for holder, (db, thread) in held.items():
            try:
                if holder in _held:
                    db.run(_renew(db, thread, holder), thread)
            except Exception as error:
                # A run whose lease was taken meanwhile finds out at its next write, and stops.
                _logger.warning("could not renew a lease: %s", type(error).__name__)
