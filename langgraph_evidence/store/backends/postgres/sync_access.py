"""Sync access to the database of an async saver, for a ledger that may be called on its event loop.

It uses connections of its own, which take the role and the `search_path` of the saver's.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import psycopg
from psycopg.pq import TransactionStatus

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store.backend import run_on_new_loop, running_loop
from langgraph_evidence.store.backends.postgres import driver, pool
from langgraph_evidence.store.ops import Op, T, ask

_SETTINGS = "SELECT current_setting('role'), current_setting('search_path')"
# Only what differs is set, because behind a pooler a setting would pass to other clients.
_SET_IF_DIFFERENT = "SELECT set_config(%s, %s, false) WHERE current_setting(%s) <> %s"


class _Address(NamedTuple):
    dsn: str
    password: str | None
    role: str
    search_path: str

    @classmethod
    def of(cls, conn: driver.AsyncConnection, role: str, search_path: str) -> _Address:
        return cls(conn.info.dsn, conn.info.password or None, role, search_path)

    def connect(self) -> driver.Connection:
        conn = pool.connect(self.dsn, self.password)
        for setting in (("role", self.role), ("search_path", self.search_path)):
            conn.execute(_SET_IF_DIFFERENT, setting * 2)
        return conn


def _address_of_idle(conn: driver.AsyncConnection) -> _Address:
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


async def _address_of_pool(savers_pool: Any) -> _Address:
    """Make one more connection as the pool would: with fresh credentials and its `configure`."""
    conn = await savers_pool._connect()
    try:
        return _address_of_idle(conn)
    finally:
        conn.pgconn.finish()


def _connect_like(savers_pool: Any) -> driver.Connection:
    return run_on_new_loop(_address_of_pool(savers_pool)).connect()


class SyncAccess(driver.Driver):
    def __init__(self, conn: Any, saver: driver.AsyncDriver) -> None:
        self._conn, self._saver = conn, saver
        self._address: _Address | None = None
        """Stays None if the saver has a pool, which is asked anew for each connection."""
        self._pool: pool.LedgerPool | None = None
        super().__init__(saver.backend, self._borrow)

    async def learn_address(self) -> None:
        """Call before the saver uses its single connection, which may then be busy for long."""
        if self._address is None:
            (settings,) = await driver.arun(self._conn, ask(_SETTINGS))
            self._address = _Address.of(self._conn, *settings)

    def _borrow(self) -> AbstractContextManager[driver.Connection]:
        if self._pool is None and self._address:
            self._pool = pool.shared(self._address, self._address.connect)
        elif self._pool is None:
            self._pool = pool.shared(self._conn, partial(_connect_like, self._conn))
        return self._pool.connection()

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def run(self, op: Op[T], thread: str | None = None) -> T:
        on_loop = running_loop() is self._saver.loop
        if on_loop and thread is not None and self._saver.busy(thread):
            raise EvidenceError(
                f"the saver is writing to thread {thread!r} on this event loop, and waiting for "
                "it here would never end; nothing was written. Use asyncio.to_thread for this call"
            )
        # Not when connecting: the pool's worker cannot know whether this caller blocks the loop.
        if self._address is None and isinstance(self._conn, psycopg.AsyncConnection):
            if self._saver.loop.is_running() and not on_loop:
                self._saver.run(ask("SELECT 1"))  # The saver calls `learn_address` on first use.
            self._address = self._address or _address_of_idle(self._conn)
        return super().run(op, thread)
