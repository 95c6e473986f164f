"""Drivers for Postgres. Each batch is one pipeline, so one round trip."""

from __future__ import annotations

import asyncio
import re
import selectors
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import lru_cache, partial
from typing import Any

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row, tuple_row

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store import erase, schema
from langgraph_evidence.store.backends.loop import OnLoop
from langgraph_evidence.store.log import lock
from langgraph_evidence.store.ops import COMMIT, Dialect, Moved, Op, Sql, T, ask

Connection = psycopg.Connection[Any]
AsyncConnection = psycopg.AsyncConnection[Any]


@lru_cache(512)
def _placeholders(text: str) -> str:
    return text.replace("%", "%%").replace("?", "%s")


def _start(conn: Connection | AsyncConnection, sql: Sql) -> tuple[Any, Any]:
    """A cursor, and the result of starting `sql` on it: to be awaited on an async connection."""
    rows: Any = dict_row if sql.stock else tuple_row
    cursor = conn.cursor(binary=True, row_factory=rows)
    text: Any = sql.text if sql.stock else _placeholders(sql.text)
    if sql.many:
        return cursor, cursor.executemany(text, sql.params)
    return cursor, cursor.execute(text, sql.params, prepare=False if sql.once else None)


def _parts(conn: Connection | AsyncConnection, batch: Sequence[Sql]) -> list[Sequence[Sql]]:
    """Where a pooler may be, COMMIT travels alone.

    psycopg ends a pipeline with a Flush after its Sync. Arriving after the commit, that makes
    PgBouncer give this client a server connection, which it then holds while idle.
    """
    pooled = conn.prepare_threshold is None and len(batch) > 1 and batch[-1] is COMMIT
    return [batch[:-1], batch[-1:]] if pooled else [batch]


def _pipeline(conn: Connection | AsyncConnection, batch: Sequence[Sql]) -> Any:
    alone = len(batch) == 1 and not (batch[0].many or conn.pgconn.pipeline_status)
    return nullcontext() if alone else conn.pipeline()


def check(conn: Connection | AsyncConnection) -> None:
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
        cause = error.diag.message_primary
        raise EvidenceError(f"{cause}; use a role that may (see docs/production.md)") from error
    except (errors.DuplicatePreparedStatement, errors.InvalidSqlStatementName) as error:
        raise EvidenceError(
            f"{error.diag.message_primary}; behind a pooler such as PgBouncer, connect with "
            "prepare_threshold=None (for a pool: in its kwargs)"
        ) from error


def run(conn: Connection, op: Op[T]) -> T:
    check(conn)
    try:
        batch = next(op)
        while True:
            for part in _parts(conn, batch):
                with explained(), _pipeline(conn, part):
                    for sql in part:
                        cursor, _ = _start(conn, sql)
            batch = op.send(cursor.fetchall() if cursor.description else [])
    except StopIteration as stop:
        result: T = stop.value
        return result
    except BaseException:
        with suppress(psycopg.Error):  # A lost connection has rolled back already.
            conn.rollback()
        raise


async def arun(conn: AsyncConnection, op: Op[T]) -> T:
    check(conn)
    try:
        batch = next(op)
        while True:
            for part in _parts(conn, batch):
                with explained():
                    async with _pipeline(conn, part):
                        for sql in part:
                            cursor, started = _start(conn, sql)
                            await started
            batch = op.send(await cursor.fetchall() if cursor.description else [])
    except StopIteration as stop:
        result: T = stop.value
        return result
    except BaseException:
        with suppress(psycopg.Error):
            await conn.rollback()
        raise


class _Turns:
    """A lock per thread in this process, so that waiting for a thread takes no connection."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._guard = make, threading.Lock()
        self._locks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def __call__(self, thread: str | None) -> Any:
        if thread is None:
            return nullcontext()
        with self._guard:
            return self._locks.setdefault(thread, self._make())


class Connected:
    """Runs ops on a connection that `connect` lends for the duration."""

    dialect: Dialect = "postgres"

    def __init__(self, connect: Callable[[], AbstractContextManager[Connection]]) -> None:
        self.connect, self._turn = connect, _Turns(threading.Lock)
        self.close_idle: Callable[[], None] = lambda: None

    def run(self, op: Op[T], thread: str | None = None) -> T:
        with self._turn(thread), self.connect() as conn:
            return run(conn, op)

    async def arun(self, op: Op[T], thread: str | None = None) -> T:
        return self.run(op, thread)


class AsyncConnected(OnLoop):
    dialect: Dialect = "postgres"

    def __init__(
        self,
        connect: Callable[[], AbstractAsyncContextManager[AsyncConnection]],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        super().__init__(loop)
        self.connect, self._turn = connect, _Turns(asyncio.Lock)

    def busy(self, thread: str) -> bool:
        return bool(self._turn(thread).locked())

    async def _run(self, op: Op[T], thread: str | None) -> T:
        async with self._turn(thread), self.connect() as conn:
            return await arun(conn, op)


def open_url(url: str) -> Connected:
    return own(lambda: connect(url))


def own(make: Callable[[], Connection]) -> Connected:
    """Connections of our own: made when needed, kept while they work, closed with the result."""
    idle: list[Connection] = []

    def take() -> Connection:
        with suppress(IndexError):
            while _hung_up(conn := idle.pop()):
                conn.close()
            return conn
        return make()

    @contextmanager
    def lend() -> Iterator[Connection]:
        conn = take()
        try:
            yield conn
        finally:
            if conn.info.transaction_status != TransactionStatus.IDLE or len(idle) >= 4:
                conn.close()
            else:
                idle.append(conn)

    db = Connected(lend)
    db.close_idle = partial(_close, idle)
    weakref.finalize(db, db.close_idle)
    return db


def _hung_up(conn: Connection) -> bool:
    """A server says nothing to an idle connection, except when it ends it."""
    with selectors.DefaultSelector() as selector:
        selector.register(conn, selectors.EVENT_READ)
        return bool(selector.select(0))


def _close(connections: list[Connection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


def connect(url: str, password: str | None = None) -> Connection:
    # Parsing errors quote the URL, and a password with a stray @ or / ends up in another part.
    try:
        parts = psycopg.conninfo.conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        parts = None
    if (
        parts is None
        or any("@" in str(parts.get(key, "")) for key in ("host", "dbname"))
        or not re.fullmatch(r"[\d,]*", str(parts.get("port", "")))
    ):
        raise EvidenceError(
            "the Postgres URL cannot be read; percent-encode special characters in the password"
        )
    try:
        return psycopg.connect(url, password=password, autocommit=True, prepare_threshold=None)
    except psycopg.Error as error:
        raise EvidenceError(f"cannot connect to Postgres: {str(error).strip()}") from None


def prepare_if_direct(conn: Connection | AsyncConnection) -> Op[None]:
    """Prepare every statement, as the stock saver does, unless a pooler is in between."""
    # A pooler makes up the process id that it gives its clients.
    if (yield from ask("SELECT pg_backend_pid()")) == [(conn.info.backend_pid,)]:
        conn.prepare_threshold = 0


def setup(migrations: Sequence[str], redo: bool = False) -> Op[None]:
    """Bring the stock tables up to date and create ours, as one worker at a time.

    `redo` runs every stock migration again, for tables that were dropped.

    Everything happens in one transaction, whose lock also holds behind a pooler. So the stock
    indexes are not built CONCURRENTLY, which would deadlock with workers that wait for the lock.
    """
    # After an ALTER, psycopg drops its prepared statements. In a pipeline it does so late, and
    # takes with them the ones that it has prepared meanwhile.
    op = _setup(migrations, redo)
    with suppress(StopIteration):
        batch = next(op)
        while True:
            batch = op.send((yield [sql._replace(once=True) for sql in batch]))


def _setup(migrations: Sequence[str], redo: bool) -> Op[None]:
    yield lock("postgres", "setup")
    yield from schema.create("postgres")
    if not (yield from schema.has_table("postgres", "checkpoint_migrations")):
        yield [Sql(migrations[0])]
    ((done,),) = yield from ask("SELECT coalesce(max(v), -1) FROM checkpoint_migrations")
    for version in range(0 if redo else done + 1, len(migrations)):
        record = Sql(
            "INSERT INTO checkpoint_migrations VALUES (?) ON CONFLICT DO NOTHING", (version,)
        )
        yield [Sql(migrations[version].replace(" CONCURRENTLY", "")), record]
    yield from erase.stop_sampling()
    yield [COMMIT]
