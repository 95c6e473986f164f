"""Drivers for SQLite."""

from __future__ import annotations

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store.backends.loop import OnLoop
from langgraph_evidence.store.ops import Dialect, Op, T, ask


def run(conn: sqlite3.Connection, op: Op[T]) -> T:
    if conn.in_transaction:  # The application's own work, which the stock saver commits too.
        conn.commit()
    with closing(conn.cursor()) as cursor:
        cursor.row_factory = None
        try:
            batch = next(op)
            while True:
                for sql in batch:
                    (cursor.executemany if sql.many else cursor.execute)(sql.text, sql.params)
                batch = op.send(cursor.fetchall())
        except StopIteration as stop:
            result: T = stop.value
            return result
        except BaseException as error:
            conn.rollback()
            if isinstance(error, sqlite3.OperationalError) and "no such table" in str(error):
                raise EvidenceError(f"{error}; run setup() on an evidence saver") from error
            raise


class Connected:
    """Runs ops on a connection that `connect` lends for the duration."""

    dialect: Dialect = "sqlite"

    def __init__(self, connect: Callable[[], AbstractContextManager[sqlite3.Connection]]) -> None:
        self.connect = connect

    def run(self, op: Op[T], thread: str | None = None) -> T:
        with self.connect() as conn:
            return run(conn, op)

    async def arun(self, op: Op[T], thread: str | None = None) -> T:
        return self.run(op)


def open_file(path: str | Path) -> Connected:
    """An existing database, with a new connection for each op. Creates nothing."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise EvidenceError(f"there is no database at {file}; check the path")
    uri = f"{file.resolve().as_uri()}?mode=rw"
    return Connected(lambda: closing(sqlite3.connect(uri, uri=True, timeout=30)))


class AsyncSqlite(OnLoop):
    """Runs a whole op in aiosqlite's own thread: one hop, and never half a transaction."""

    dialect: Dialect = "sqlite"

    def __init__(self, conn: Any, lock: asyncio.Lock, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.conn, self.lock = conn, lock

    async def in_thread(self, op: Op[T]) -> T:
        result: T = await self.conn._execute(run, self.conn._conn, op)
        return result

    async def _run(self, op: Op[T], thread: str | None) -> T:
        async with self.lock:
            return await self.in_thread(op)


class BesideAsync:
    """Sync access to an async saver's database that never waits for its event loop."""

    dialect: Dialect = "sqlite"

    def __init__(self, inner: AsyncSqlite) -> None:
        self._inner = inner
        self._file: str | None = None

    def _borrow(self, op: Op[T]) -> T:
        with ThreadPoolExecutor(1) as elsewhere:
            return elsewhere.submit(asyncio.run, self._inner.in_thread(op)).result()

    def run(self, op: Op[T], thread: str | None = None) -> T:
        if self._file is None:
            self._file = self._borrow(ask("PRAGMA database_list"))[0][2]
        # A database in memory has no second connection.
        return open_file(self._file).run(op) if self._file else self._borrow(op)

    async def arun(self, op: Op[T], thread: str | None = None) -> T:
        return self.run(op)
