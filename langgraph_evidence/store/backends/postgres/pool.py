"""The connections that a ledger opens for itself.

psycopg_pool keeps a few between calls. It connects in the background, and hides the error from
whoever waits. So a caller that gets no working connection from the pool connects by itself.
"""

from __future__ import annotations

import atexit
import logging
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, cast

import psycopg
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store import collector
from langgraph_evidence.store.backends.postgres.driver import Connection

SIZE = 4
_WAIT_SECONDS = 2.0
_NAME = "evidence-ledger"

# The caller is told why a connection failed. The pool would also print that on stderr.
logging.getLogger("psycopg.pool").addFilter(lambda record: _NAME not in record.getMessage())


def connect(url: str, password: str | None = None) -> Connection:
    # Parsing errors quote the URL, and a password with a stray @ or / ends up in another part.
    try:
        parts = psycopg.conninfo.conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        parts = None
    if (
        parts is None
        or ("://" in url and any("@" in str(parts.get(key, "")) for key in ("host", "dbname")))
        or not re.fullmatch(r"[\d,]*", str(parts.get("port", "")))
    ):
        raise EvidenceError(
            "the Postgres address cannot be read; in a URL, percent-encode special characters in "
            "the password"
        )
    try:
        # In any other encoding, stored text would read as changed.
        return psycopg.connect(
            url, password=password, autocommit=True, prepare_threshold=None, client_encoding="utf8"
        )
    except psycopg.Error as error:
        raise EvidenceError(f"cannot connect to Postgres: {str(error).strip()}") from None


class LedgerPool:
    """Lends connections. It starts on first use, and closes when nothing refers to it any more."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self.connect = connect
        self._places, self._guard = threading.Semaphore(SIZE), threading.Lock()
        self._open: _OpenPool | None = None

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        with ExitStack() as stack:
            yield self._borrow(stack) or stack.enter_context(closing(self.connect()))

    def _borrow(self, stack: ExitStack) -> Connection | None:
        # Never queue for a connection: its holder may be waiting for this caller's event loop.
        if not self._places.acquire(blocking=False):
            return None
        stack.callback(self._places.release)
        try:
            with self._guard:
                if self._open is None or self._open.pool.closed or self._open.pid != os.getpid():
                    self._open = _OpenPool(self)
                opened = self._open
            conn = opened.pool.getconn(_WAIT_SECONDS)
            stack.callback(opened.give_back, conn)
            # Not passed as `check=`: the pool would sleep for seconds between dead connections.
            ConnectionPool.check_connection(conn)
        except (psycopg.Error, RuntimeError):  # No thread can start while the interpreter exits.
            return None
        return conn

    def close(self) -> None:
        """Close the idle connections. A later use opens new ones."""
        if self._open:
            self._open.close()


_shared: weakref.WeakValueDictionary[object, LedgerPool] = weakref.WeakValueDictionary()


def shared(key: object, connect: Callable[[], Connection]) -> LedgerPool:
    """One pool for all that connect alike, or a saver for each request would leave one open."""
    return _shared.setdefault(key, LedgerPool(connect))


class _OpenPool:
    """A psycopg pool, from its first use until a connection fails or its owner goes away."""

    def __init__(self, owner: LedgerPool) -> None:
        self._owner, self.pid = weakref.ref(owner), os.getpid()
        self.pool: ConnectionPool[Connection] = ConnectionPool(
            connection_class=cast(Any, self),
            name=_NAME,
            min_size=0,
            max_size=SIZE,
            num_workers=1,
            open=True,
        )
        collector.start()
        self._close_soon = weakref.finalize(owner, collector.later, self.close)
        self._close_soon.atexit = False
        atexit.register(self.close)

    def connect(self, conninfo: str) -> Connection:
        """Called by the pool's worker. Closing the pool wakes whoever waits for a connection."""
        try:
            return cast(LedgerPool, self._owner()).connect()
        except Exception:
            self._close_soon()
            raise

    def give_back(self, conn: Connection) -> None:
        if conn.info.transaction_status != TransactionStatus.IDLE:
            self.close()  # Whatever broke this connection has probably broken the idle ones too.
        self.pool.putconn(conn)

    def close(self) -> None:
        if self.pid == os.getpid():  # After a fork, its sockets are the parent's.
            self.pool.close(timeout=0)
        self._close_soon.detach()
        atexit.unregister(self.close)
