"""Drivers for Postgres. Each batch is one pipeline, so one round trip."""

from __future__ import annotations

import asyncio
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row, tuple_row

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store import collector
from langgraph_evidence.store.backend import Backend, Database, OnLoop
from langgraph_evidence.store.backends.postgres import locks
from langgraph_evidence.store.ops import COMMIT, Moved, Op, Sql, T, ask

Connection = psycopg.Connection[Any]
AsyncConnection = psycopg.AsyncConnection[Any]
_ROLLBACK = list[Sql]()
"""Stands for the connection's own `rollback`, which also resets a pipeline."""
_LOCKED = (
    "another session has held this thread's lock for too long, so nothing was written. It is a "
    "long erasure or rebuild, or a stalled client of another role; pg_locks names it"
)
_strict: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()


@lru_cache(512)
def _translated(text: str) -> str:
    return re.sub(r" INDEXED BY \w+", "", text).replace("%", "%%").replace("?", "%s")


def _start(conn: Connection | AsyncConnection, sql: Sql) -> tuple[Any, Any]:
    """A cursor, and the result of starting `sql` on it: to be awaited on an async connection."""
    rows: Any = dict_row if sql.native else tuple_row
    cursor = conn.cursor(binary=True, row_factory=rows)
    text: Any = sql.text if sql.native else _translated(sql.text)
    if sql.many:
        return cursor, cursor.executemany(text, sql.params)
    return cursor, cursor.execute(text, sql.params, prepare=False if sql.once else None)


def _parts(conn: Connection | AsyncConnection, batch: Sequence[Sql]) -> list[Sequence[Sql]]:
    """Split a batch so that, where there may be a pooler, COMMIT is sent by itself.

    psycopg ends a pipeline with a Flush after its Sync. Arriving after the commit, that makes
    PgBouncer give this client a server connection, which it then holds while idle.
    """
    pooled = conn.prepare_threshold is None and len(batch) > 1 and batch[-1] is COMMIT
    return [batch[:-1], batch[-1:]] if pooled else [batch]


def _pipeline(conn: Connection | AsyncConnection, batch: Sequence[Sql]) -> Any:
    alone = len(batch) == 1 and not (batch[0].many or conn.pgconn.pipeline_status)
    return nullcontext() if alone else conn.pipeline()


def check_usable(conn: Connection | AsyncConnection) -> None:
    if not conn.autocommit:
        raise EvidenceError(
            "this Postgres connection has autocommit off, so nothing would ever be committed; "
            "connect with autocommit=True (for a pool: kwargs={'autocommit': True})"
        )
    if conn.info.transaction_status == TransactionStatus.INTRANS:
        raise EvidenceError(
            "this Postgres connection is inside a transaction, which the saver would commit; "
            "give the saver a connection or a pool of its own"
        )


@contextmanager
def explained() -> Iterator[None]:
    """Turn the errors that a user can put right into ours, with advice."""
    try:
        yield
    except errors.UndefinedTable as error:
        cause = error.diag.message_primary
        raise EvidenceError(f"{cause}; run setup() on an evidence saver first") from error
    except (errors.UniqueViolation, errors.NotNullViolation) as error:
        if (error.diag.table_name or "").startswith("evidence_rows"):
            raise Moved from error
        raise
    except errors.InsufficientPrivilege as error:
        advice = "use a role that may (see docs/reference/production.md)"
        raise EvidenceError(f"{error.diag.message_primary}; {advice}") from error
    except (errors.DuplicatePreparedStatement, errors.InvalidSqlStatementName) as error:
        raise EvidenceError(
            f"{error.diag.message_primary}; behind a pooler such as PgBouncer, connect with "
            "prepare_threshold=None (for a pool: in its kwargs)"
        ) from error


def _adapted(conn: Connection | AsyncConnection, op: Op[T], since: float) -> Op[T]:
    """`op` as this connection must run it. An error from a batch is thrown in here."""
    try:
        batch = next(op)
        while True:
            if batch and batch[0].alone and (yield from _is_strict(conn)):
                batch = [locks.BEGIN, *batch, COMMIT]
            elif batch and batch[-1].text == locks.SNAPSHOT:
                batch = [*batch, locks.allow_idling()]
            batch = op.send((yield from _waiting(conn, batch, since)))
    except StopIteration as stop:
        result: T = stop.value
        return result


def _is_strict(conn: Connection | AsyncConnection) -> Op[bool]:
    """Above READ COMMITTED, writes to different threads would fail each other."""
    if conn not in _strict:
        found = yield from ask("SELECT current_setting('default_transaction_isolation')")
        _strict[conn] = found != [("read committed",)]
    return _strict[conn]


def _waiting(
    conn: Connection | AsyncConnection, batch: Sequence[Sql], since: float
) -> Op[list[Any]]:
    """Run a batch. If it begins a transaction and its lock stays taken, see to the holder."""
    evict = locks.eviction(batch)
    while True:
        try:
            for part in _parts(conn, batch):
                rows = yield part
            return rows
        except errors.LockNotAvailable as error:
            if evict is None:
                raise
            late = error if locks.is_late(since) else None
        yield _ROLLBACK
        evicted = []
        with suppress(EvidenceError):  # This role may not end that session.
            evicted = yield [evict]
        if late and not evicted:
            raise errors.LockNotAvailable(_LOCKED) from late


def run(conn: Connection, op: Op[T], since: float | None = None) -> T:
    """`since` is when the caller began to wait for its turn."""
    check_usable(conn)
    op = _adapted(conn, op, since or time.monotonic())
    try:
        batch = next(op)
        while True:
            try:
                if batch is _ROLLBACK:
                    conn.rollback()
                rows = _execute(conn, batch) if batch else []
            except Exception as error:
                batch = op.throw(error)
            else:
                batch = op.send(rows)
    except StopIteration as stop:
        result: T = stop.value
        return result
    except BaseException:
        with suppress(psycopg.Error):  # A lost connection has rolled back already.
            conn.rollback()
        raise


def _execute(conn: Connection, batch: Sequence[Sql]) -> Any:
    with explained(), _pipeline(conn, batch):
        for sql in batch:
            cursor, _ = _start(conn, sql)
    return cursor.fetchall() if cursor.description else []


async def arun(conn: AsyncConnection, op: Op[T], since: float | None = None) -> T:
    check_usable(conn)
    op = _adapted(conn, op, since or time.monotonic())
    try:
        batch = next(op)
        while True:
            try:
                if batch is _ROLLBACK:
                    await conn.rollback()
                rows = await _aexecute(conn, batch) if batch else []
            except Exception as error:
                batch = op.throw(error)
            else:
                batch = op.send(rows)
    except StopIteration as stop:
        result: T = stop.value
        return result
    except BaseException:
        with suppress(psycopg.Error):
            await conn.rollback()
        raise


async def _aexecute(conn: AsyncConnection, batch: Sequence[Sql]) -> Any:
    with explained():
        async with _pipeline(conn, batch):
            for sql in batch:
                cursor, started = _start(conn, sql)
                await started
    return await cursor.fetchall() if cursor.description else []


class _ThreadLocks:
    """A lock in this process for each of the log's threads, so that waiting takes no connection."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._guard = make, threading.Lock()
        self._locks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def __call__(self, thread: str | None) -> Any:
        if thread is None:
            return nullcontext()
        with collector.holding(self._guard):
            return self._locks.setdefault(thread, self._make())


class Driver(Database):
    """Runs each op on a connection that `connect` lends for the duration."""

    def __init__(
        self, backend: Backend, connect: Callable[[], AbstractContextManager[Connection]]
    ) -> None:
        super().__init__(backend)
        self.connect, self._lock = connect, _ThreadLocks(threading.Lock)

    def run(self, op: Op[T], thread: str | None = None) -> T:
        since = time.monotonic()
        turn = nullcontext() if thread is None else collector.holding(self._lock(thread))
        with turn, self.connect() as conn:
            return run(conn, op, since)


class AsyncDriver(OnLoop):
    def __init__(
        self,
        backend: Backend,
        connect: Callable[[], AbstractAsyncContextManager[AsyncConnection]],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        super().__init__(backend, loop)
        self.connect, self._lock = connect, _ThreadLocks(asyncio.Lock)

    def busy(self, thread: str) -> bool:
        return bool(self._lock(thread).locked())

    async def _run(self, op: Op[T], thread: str | None) -> T:
        since = time.monotonic()
        async with self._lock(thread), self.connect() as conn:
            return await arun(conn, op, since)


def prepare_if_direct(conn: Connection | AsyncConnection) -> Op[None]:
    """Prepare every statement, as LangGraph's saver does, unless a pooler is in between."""
    # A pooler makes up the process id that it gives its clients.
    if (yield from ask("SELECT pg_backend_pid()")) == [(conn.info.backend_pid,)]:
        conn.prepare_threshold = 0
