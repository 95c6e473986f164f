"""The SQLite savers."""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import Any, Self

import aiosqlite
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from langgraph_evidence import compat
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.checkpoint.base import AsyncRecording, SyncRecording
from langgraph_evidence.checkpoint.intercept_sql import Intercepted
from langgraph_evidence.store import collector, schema
from langgraph_evidence.store.backends import sqlite, sqlite_file, sqlite_lock

__all__ = ["AsyncEvidenceSqliteSaver", "EvidenceSqliteSaver"]


class _Intercepted(Intercepted, SqliteSaver):
    pass


class EvidenceSqliteSaver(SyncRecording, SqliteSaver):
    """`SqliteSaver` with a decision log. Without a `policy` it records, and a gate is an error."""

    _intercepted = _Intercepted

    def __init__(
        self,
        conn: sqlite3.Connection,
        *,
        serde: SerializerProtocol | None = None,
        policy: Policy | None = None,
        capture: bool = True,
        erase_on_delete: bool = False,
        scope: Sequence[str] = (),
        history: str = "tables",
    ) -> None:
        compat.check_sqlite_saver()
        super().__init__(conn, serde=serde)
        # Closing cannot wait for `self.lock`: a half-read `list()` holds that for good.
        self._in_use = threading.Lock()
        self._file = ""
        db, background = sqlite.Driver(self._connection), sqlite.Driver(self._spare_connection)
        self._record_to(db, db, policy, capture, erase_on_delete, scope, history, background)

    @classmethod
    @contextmanager
    def from_conn_string(cls, conn_string: str, **options: Any) -> Iterator[Self]:
        """`options` are the constructor's, such as `policy=`."""
        with closing(sqlite3.connect(conn_string, check_same_thread=False)) as conn:
            saver = cls(conn, **options)
            try:
                yield saver
            finally:
                collector.finish()
                with saver._in_use:
                    conn.close()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with collector.holding(self.lock), self._in_use:
            self.setup()
            yield self.conn

    def _spare_connection(self) -> AbstractContextManager[sqlite3.Connection]:
        """For background threads: closing a connection in mid-statement crashes the interpreter.

        A database in memory has no second connection.
        """
        return sqlite_file.connect(Path(self._file)) if self._file else self._connection()

    def setup(self) -> None:
        if not self.is_setup:
            sqlite.run(self.conn, schema.setup(sqlite.SQLITE))
            self._file = sqlite_lock.file_of(self.conn)
            super().setup()


class AsyncEvidenceSqliteSaver(AsyncRecording, AsyncSqliteSaver):
    """`AsyncSqliteSaver` with a decision log."""

    _intercepted = _Intercepted

    def __init__(
        self,
        conn: aiosqlite.Connection,
        *,
        serde: SerializerProtocol | None = None,
        policy: Policy | None = None,
        capture: bool = True,
        erase_on_delete: bool = False,
        scope: Sequence[str] = (),
        history: str = "tables",
    ) -> None:
        compat.check_sqlite_saver()
        super().__init__(conn, serde=serde)
        self._db = sqlite.AsyncDriver(conn, self.lock, self.loop, self.setup)
        self._record_to(
            self._db, sqlite.SyncAccess(self._db), policy, capture, erase_on_delete, scope, history
        )

    @classmethod
    @asynccontextmanager
    async def from_conn_string(cls, conn_string: str, **options: Any) -> AsyncIterator[Self]:
        """`options` are the constructor's, such as `policy=`."""
        async with aiosqlite.connect(conn_string) as conn:
            saver = cls(conn, **options)
            try:
                yield saver
            finally:
                await saver._evidence.writer.let_runs_end()

    async def setup(self) -> None:
        if not self.is_setup:
            async with self.lock:
                await compat.connect_sqlite(self.conn)
                await self._db.run_unlocked(schema.setup(sqlite.SQLITE))
            await super().setup()
