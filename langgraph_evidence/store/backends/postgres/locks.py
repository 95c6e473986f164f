"""A thread's lock on Postgres, and what becomes of a worker that stalls while it holds one."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence

from langgraph_evidence.store import lease
from langgraph_evidence.store.ops import Op, Sql, ask

BEGIN = Sql("BEGIN ISOLATION LEVEL READ COMMITTED")
"""At this level the next statement sees what the last holder of the lock committed."""
SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"

# The settings last for this transaction. It encodes values between its statements, so a short
# limit on idling would refuse a large state. The second `lock_timeout` is for rows and tables.
_TAKE = """
SELECT set_config('lock_timeout', ?, true), pg_advisory_xact_lock(?::bigint),
    set_config('lock_timeout', ?, true), set_config('idle_in_transaction_session_timeout', ?, true)
"""
# No setting of the server ends a session whose client stalled in the middle of a pipeline.
_EVICT = """
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND database = datid AND datname = current_database()
    AND objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = ?::bigint
    AND wait_event_type = 'Client' AND state_change < clock_timestamp() - ?::interval
"""


def key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"evidence {name}".encode()).digest()[:8], signed=True)


def take(name: str) -> list[Sql]:
    return [BEGIN, Sql(_TAKE, (_terms(1 / 6), key(name), _terms(1), _terms(20)))]


def share(name: str) -> Sql:
    return Sql("SELECT pg_advisory_xact_lock_shared(?::bigint)", (key(name),))


def take_more(names: Sequence[str]) -> Op[None]:
    """A wait that times out ends the transaction, so a stalled holder is evicted beforehand."""
    for number in map(key, names):
        if (yield from ask("SELECT pg_try_advisory_xact_lock(?::bigint)", number)) != [(True,)]:
            wait = Sql("SELECT pg_advisory_xact_lock(?::bigint)", (number,))
            yield [Sql(_EVICT, (number, _terms(1)), once=True), wait]


def allow_idling() -> Sql:
    """A reader also works between its statements, as when it checks a page of rows."""
    name = "'idle_in_transaction_session_timeout'"
    text = f"SELECT set_config({name}, ?, true) WHERE current_setting({name}) <> '0'"
    return Sql(text, (_terms(20),))


def eviction(batch: Sequence[Sql]) -> Sql | None:
    """For a batch that takes a lock: what ends the holder's session, if that has stalled."""
    if len(batch) < 2 or batch[1].text != _TAKE:
        return None
    return Sql(_EVICT, (batch[1].params[1], _terms(1)), once=True)


def is_late(since: float) -> bool:
    """Whether to give up. A holder that had stalled when the wait began is evicted before this."""
    return time.monotonic() > since + lease.SECONDS * 7 / 6


def _terms(count: float) -> str:
    return f"{lease.SECONDS * count * 1000:.0f}ms"
