"""The SQL of archiving: finding old threads, and replacing a thread by its `archived` row."""

from __future__ import annotations

from collections.abc import Sequence

from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import limits
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.langgraph_tables import missing_tables
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op, Sql, ask, column, marks

NOT_ACTIVITY = ("erased", "hold", "unhold", "deleted", "withdrawn", "notified")
"""Such a row does not make a thread newer."""
SECRET = "archived"
"""Stands for the secret of an archived thread. A run reads that anyway, and so knows to look."""


class Changed(Exception):
    """The thread is no longer what was checked. Its transaction is rolled back."""


def idle_threads(before: str) -> Op[list[str]]:
    """The threads that were last active before this time, by columns that no hash covers."""
    active = f"max(CASE WHEN kind NOT IN {marks(NOT_ACTIVITY)} THEN time END)"
    return column(
        f"SELECT thread_id FROM evidence_rows GROUP BY thread_id HAVING min(seq) <= 1 "
        f"AND coalesce({active}, min(time)) < ? ORDER BY thread_id",
        *NOT_ACTIVITY,
        before,
    )


def refuse(thread: str) -> Op[None]:
    """Raise if the thread is archived."""
    if row := (yield from row_of(thread)):
        raise kinds.IsArchived(row)


def archived() -> Op[list[kinds.Archived]]:
    """The `archived` row of every thread that has one."""
    query = "SELECT thread_id, seq, body FROM evidence_rows WHERE kind = 'archived' ORDER BY 1"
    found = (Row(thread, seq, str(body)) for thread, seq, body in (yield from ask(query)))
    return [row for row in found if type(row) is kinds.Archived]


def count() -> Op[int]:
    """About how many threads are archived, for a hint. It reads no row."""
    [(found,)] = yield from ask("SELECT count(*) FROM evidence_threads WHERE secret = ?", SECRET)
    return int(found)


def row_of(thread: str) -> Op[kinds.Archived | None]:
    """The thread's `archived` row, if it has one and none before it."""
    query = "SELECT seq, body FROM evidence_rows WHERE thread_id = ? ORDER BY seq LIMIT 1"
    first = (Row(thread, seq, str(body)) for seq, body in (yield from ask(query, thread)))
    return next((row for row in first if type(row) is kinds.Archived), None)


def has_encrypted_values(thread: str) -> Op[bool]:
    query = "SELECT 1 FROM evidence_values WHERE thread_id = ? AND salt = '' LIMIT 1"
    return bool((yield from ask(query, thread)))


def sizes(backend: Backend, thread: str) -> Op[list[int]]:
    """The number of the thread's lines in each of `_tables`."""
    counts = [f"(SELECT count(*) FROM {t} WHERE thread_id = ?)" for t in _tables(backend)]
    return [*(yield from ask(f"SELECT {', '.join(counts)}", *[thread] * len(counts)))[0]]


def is_alone(backend: Backend, thread: str) -> Op[bool]:
    """Whether one row is all that there is of the thread."""
    if (yield from limits.registered(backend)) and (yield from limits.of_thread(thread)):
        return False
    return (
        bool((yield from missing_tables(backend))) or sum((yield from sizes(backend, thread))) == 1
    )


def _tables(backend: Backend) -> tuple[str, ...]:
    return "evidence_rows", "evidence_values", "evidence_requests", *backend.layout.tables


def replace(txn: Txn, expected: Sequence[int], **fields: Json) -> Op[None]:
    """Remove the thread, and leave its `archived` row. The caller holds the lock `COUNTING`.

    LangGraph's own saver takes no lock, so what is deleted is counted against the `expected` sizes.
    """
    thread, (lift, restore) = txn.thread, txn.backend.allow_deleting_rows()
    if (yield from txn.query(limits.registered(txn.backend))):
        yield from limits.remove(txn.backend, (yield from limits.of_thread(thread)))
    yield [*txn.take(), lift]
    for table, size in zip(_tables(txn.backend), expected, strict=True):
        delete = f"DELETE FROM {table} WHERE thread_id = ? RETURNING 1"
        if len((yield [Sql(delete, (thread,), once=True)])) != size:
            raise Changed
    # The line stays, so that `verify` notices if the `archived` row is removed too.
    line = "UPDATE evidence_threads SET secret = ?, askers = NULL, lease = NULL WHERE thread_id = ?"
    yield [restore, Sql(line, (SECRET, thread))]
    txn.append(kinds.Archived.KIND, **fields)
