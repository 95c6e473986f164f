"""Deleting values, and clearing the copies of them that a database keeps for itself."""

from __future__ import annotations

import sqlite3
from typing import NamedTuple

from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import COMMIT, Dialect, Op, Sql, ask
from langgraph_evidence.store.stock import TABLES

BUSY_MILLISECONDS = 3000
_SAMPLED = """
SELECT c.relname::text, a.attname::text, format_type(a.atttypid, a.atttypmod),
    pg_has_role(c.relowner, 'USAGE'), a.attstattarget IS NOT DISTINCT FROM 0,
    EXISTS (SELECT 1 FROM pg_stats s
            WHERE (s.schemaname, s.tablename, s.attname) = (n.nspname, c.relname, a.attname))
FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid IN (to_regclass('checkpoints'), to_regclass('checkpoint_writes'),
                to_regclass('checkpoint_blobs'))
    AND a.attname IN ('checkpoint', 'metadata', 'blob')
"""


def in_stock(dialect: Dialect, thread: str, encrypted: bool = False) -> Op[bool]:
    only = "AND type LIKE '%+%'" if encrypted else ""
    for table in TABLES[dialect]:
        if (yield from ask(f"SELECT 1 FROM {table} WHERE thread_id = ? {only} LIMIT 1", thread)):
            return True
    return False


def knows(dialect: Dialect, thread: str) -> Op[bool]:
    return (yield from is_recorded(thread)) or (yield from in_stock(dialect, thread))


def is_recorded(thread: str) -> Op[bool]:
    """Whether the log has ever been written to for this thread, even if its rows are gone."""
    return bool((yield from ask("SELECT 1 FROM evidence_threads WHERE thread_id = ?", thread)))


def holds() -> Op[list[tuple[str, int]]]:
    """The thread and the number of each hold that is in force."""
    return ask(
        "SELECT thread_id, max(seq) FROM evidence_rows WHERE kind IN ('hold', 'unhold') "
        "GROUP BY thread_id HAVING max(seq) = max(CASE WHEN kind = 'hold' THEN seq END) "
        "ORDER BY thread_id"
    )


class Generation(NamedTuple):
    """An erasure changes both. The secret also changes when it is first made or encrypted."""

    erasures: int = 0
    secret: str | None = None


def generation(thread: str) -> Op[Generation]:
    query = "SELECT erasures, secret FROM evidence_threads WHERE thread_id = ?"
    return Generation(*next(iter((yield from ask(query, thread))), ()))


def delete_values(txn: Txn, digests: list[str]) -> None:
    if txn.dialect == "sqlite":
        txn.execute(Sql("PRAGMA secure_delete = ON"))
    delete = "DELETE FROM evidence_values WHERE thread_id = ? AND digest = ?"
    count = "UPDATE evidence_threads SET erasures = erasures + 1 WHERE thread_id = ?"
    txn.execute(Sql(delete, [(txn.thread, digest) for digest in digests], many=True))
    txn.execute(Sql(count, (txn.thread,)))


def clear_copies(dialect: Dialect) -> Op[str | None]:
    """Returns what could not be cleared, or raises one of `errors`."""
    if dialect == "postgres":
        wait = f"SET LOCAL lock_timeout = {BUSY_MILLISECONDS}"
        yield [Sql("BEGIN", once=True), Sql(wait, once=True)]
        left = yield from stop_sampling(forget=True)
        yield [COMMIT._replace(once=True)]
        return uncleared(dialect, f"this role does not own {left[0]}") if left else None
    # Pages that were freed or split long ago still hold old rows, and so does the WAL.
    yield from ask("VACUUM")
    ((usual,),) = yield from ask("PRAGMA busy_timeout")
    yield from ask(f"PRAGMA busy_timeout = {BUSY_MILLISECONDS}")
    ((busy, _, _),) = yield from ask("PRAGMA wal_checkpoint(TRUNCATE)")
    yield from ask(f"PRAGMA busy_timeout = {usual}")
    return uncleared(dialect, "another connection is in a transaction") if busy else None


def errors(dialect: Dialect) -> type[Exception]:
    if dialect == "sqlite":
        return sqlite3.OperationalError
    from psycopg import Error

    return Error


def uncleared(dialect: Dialect, why: object) -> str:
    where = "the SQLite file or its WAL" if dialect == "sqlite" else "pg_statistic"
    return f"{where} may still hold erased data ({why}); put that right and erase again"


def stop_sampling(forget: bool = False) -> Op[list[str]]:
    """Keep ANALYZE from copying LangGraph's content. Returns the tables that still have samples.

    To `forget` samples that were taken already, the table is locked for an instant.
    """
    left = []
    for table, column, kind, owned, stopped, sampled in (yield [Sql(_SAMPLED, once=True)]):
        alter = f"ALTER TABLE {table} ALTER {column}"
        if owned and not stopped:
            yield [Sql(f"{alter} SET STATISTICS 0", once=True)]
        if sampled and owned and forget:  # Giving a column its own type drops only its samples.
            yield [Sql(f"{alter} TYPE {kind}", once=True)]
        elif sampled:
            left.append(table)
    return left
