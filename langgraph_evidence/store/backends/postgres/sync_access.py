"""Sync access to the database of an async saver, for a ledger that may be called on its event loop.

It uses connections of its own, which take the role and the `search_path` of the saver's.
"""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import psycopg
from psycopg.pq import TransactionStatus

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store.backends import postgres
from langgraph_evidence.store.backends.loop import running_loop
from langgraph_evidence.store.ops import Dialect, Op, T, ask

_SETTINGS = "SELECT current_setting('role'), current_setting('search_path')"
# Only what differs is set, because behind a pooler a setting would pass to other clients.
_FOLLOW = "SELECT set_config(%s, %s, false) WHERE current_setting(%s) <> %s"


class _Address(NamedTuple):
    dsn: str
    password: str | None
    role: str
    search_path: str

    @classmethod
    def of(cls, conn: postgres.AsyncConnection, role: str, search_path: str) -> _Address:
        return cls(conn.info.dsn, conn.info.password or None, role, search_path)

    def connect(self) -> postgres.Connection:
        conn = postgres.connect(self.dsn, self.password)
        for setting in (("role", self.role), ("search_path", self.search_path)):
            conn.execute(_FOLLOW, setting * 2)
        return conn


def _ask_idle(conn: postgres.AsyncConnection) -> _Address:
    """Ask through libpq, which needs no event loop."""
    raw, pipelined = conn.pgconn, conn.pgconn.pipeline_status
    if raw.transaction_status != TransactionStatus.IDLE or conn.lock.locked():
        raise EvidenceError("the saver's connection is closed or busy; use asyncio.to_thread")
    if pipelined:
        raw.exit_pipeline_mode()
    result = raw.exec_(_SETTINGS.encode())
    if pipelined:
        raw.enter_pipeline_mode()
    if not result.ntuples:
        raise psycopg.OperationalError(result.get_error_message())
    found = (bytes(result.get_value(0, n) or b"").decode(conn.info.encoding) for n in (0, 1))
    return _Address.of(conn, *found)


async def _ask_pool(pool: Any) -> _Address:
    """One more connection as the pool would make it: fresh credentials, and its `configure`."""
    conn = await pool._connect()
    try:
        return _ask_idle(conn)
    finally:
        conn.pgconn.finish()


class Beside:
    dialect: Dialect = "postgres"

    def __init__(self, conn: Any, saver: postgres.AsyncConnected) -> None:
        self._conn, self._saver = conn, saver
        self._known: _Address | None = None
        self._own = postgres.own(lambda: self._address().connect())

    async def learn(self) -> None:
        """For a single connection, before the saver uses it: it may not be idle again for long."""
        if self._known is None:
            (settings,) = await postgres.arun(self._conn, ask(_SETTINGS))
            self._known = _Address.of(self._conn, *settings)

    def close_idle(self) -> None:
        self._own.close_idle()

    def _address(self) -> _Address:
        if not isinstance(self._conn, psycopg.AsyncConnection):
            with ThreadPoolExecutor(1) as elsewhere:
                return elsewhere.submit(asyncio.run, _ask_pool(self._conn)).result()
        loop = self._saver.loop
        if self._known is None and loop.is_running() and running_loop() is not loop:
            self._saver.run(ask("SELECT 1"))  # The saver learns on its first use.
        return self._known or _ask_idle(self._conn)

    def run(self, op: Op[T], thread: str | None = None) -> T:
        if running_loop() is self._saver.loop and thread is not None and self._saver.busy(thread):
            raise EvidenceError(
                f"the saver is writing to thread {thread!r} on this event loop, and waiting for "
                "it here would never end; nothing was written. Use asyncio.to_thread for this call"
            )
        return self._own.run(op, thread)

    async def arun(self, op: Op[T], thread: str | None = None) -> T:
        return self.run(op, thread)
