"""Sync access to the database of an async saver, for a ledger that may be called on its event loop.

It uses connections of its own, which take the `search_path` and the role of the saver's.
"""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import psycopg
from psycopg.pq import TransactionStatus

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store import postgres
from langgraph_evidence.store.loop import running_loop

_SETTINGS = "SELECT current_setting('role'), current_setting('search_path')"
# Only what differs is set, because behind a pooler a setting would pass to other clients.
_FOLLOW = "SELECT set_config(%s, %s, false) WHERE current_setting(%s) <> %s"


class _Address(NamedTuple):
    dsn: str
    password: str | None
    role: str
    search_path: str


def _ask_idle(conn: postgres.AsyncConnection) -> _Address:
    """Ask through libpq, which needs no event loop."""
    raw, pipelined = conn.pgconn, conn.pgconn.pipeline_status
    if raw.transaction_status != TransactionStatus.IDLE:
        raise EvidenceError("the saver's connection is closed, or in use by something else")
    if pipelined:
        raw.exit_pipeline_mode()
    result = raw.exec_(_SETTINGS.encode())
    if pipelined:
        raw.enter_pipeline_mode()
    if not result.ntuples:
        raise psycopg.OperationalError(result.get_error_message())
    role, path = (bytes(result.get_value(0, n) or b"").decode(conn.info.encoding) for n in (0, 1))
    return _Address(conn.info.dsn, conn.info.password or None, role, path)


async def _ask_pool(pool: Any) -> _Address:
    """One more connection as the pool would make it: fresh credentials, and its `configure`."""
    conn = await pool._connect()
    try:
        return _ask_idle(conn)
    finally:
        conn.pgconn.finish()


class Beside:
    def __init__(self, conn: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._conn, self._loop = conn, loop
        self._known: _Address | None = None

    def learn(self) -> None:
        """Call before the saver uses a single connection, which may not be idle again for long."""
        if self._known is None and self._conn.pgconn.transaction_status == TransactionStatus.IDLE:
            self._known = _ask_idle(self._conn)

    async def _ask_on_loop(self) -> _Address:
        return self._known or _ask_idle(self._conn)

    def _find(self) -> _Address:
        if not isinstance(self._conn, psycopg.AsyncConnection):
            with ThreadPoolExecutor(1) as elsewhere:
                return elsewhere.submit(asyncio.run, _ask_pool(self._conn)).result()
        if self._known is None and self._loop.is_running() and running_loop() is not self._loop:
            return asyncio.run_coroutine_threadsafe(self._ask_on_loop(), self._loop).result()
        return self._known or _ask_idle(self._conn)

    def connect(self) -> postgres.Connection:
        address = self._find()
        conn = postgres.connect(address.dsn, password=address.password)
        for setting in (("role", address.role), ("search_path", address.search_path)):
            conn.execute(_FOLLOW, setting * 2)
        return conn
