"""The Postgres savers. They need the extra `postgres`."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from typing import Any, Self
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointTuple
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from psycopg import AsyncConnection, AsyncPipeline, BaseConnection, Connection, Pipeline
from psycopg.adapt import PyFormat, Transformer
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from langgraph_evidence import compat
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.checkpoint.base import AsyncRecording, SyncRecording
from langgraph_evidence.checkpoint.intercept_sql import Apart, Intercepted
from langgraph_evidence.checkpoint.recorder import Recorder
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds, pointers
from langgraph_evidence.runs import serialising
from langgraph_evidence.runs.plan import Plan, adrive, drive
from langgraph_evidence.store import collector, schema
from langgraph_evidence.store.backends.postgres import POSTGRES, check_encoding, driver
from langgraph_evidence.store.backends.postgres.reader import AsyncReader, Reader
from langgraph_evidence.store.backends.postgres.sync_access import SyncAccess
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op, Sql

__all__ = ["AsyncEvidencePostgresSaver", "EvidencePostgresSaver"]

_CONNECT: dict[str, Any] = {"autocommit": True, "prepare_threshold": None, "row_factory": dict_row}
_locks: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
"""One for each connection: whatever shares it must stay out of our transactions."""


def _setup(migrations: Sequence[str], policy: Policy | None) -> Op[None]:
    if not (yield from schema.exists(POSTGRES)):
        yield from check_encoding()
    tables = schema.create(POSTGRES, limits=bool(policy and policy.measures))
    yield from POSTGRES.setup(tables, POSTGRES.migrate(migrations))


def _share_lock(saver: Any) -> None:
    if isinstance(saver.conn, BaseConnection):
        saver.lock = _locks.setdefault(saver.conn, saver.lock)


def _take_turns(saver: Any, config: RunnableConfig) -> None:
    """If the graph's store is on the saver's own connection, have it use the saver's lock.

    Otherwise its statements would land inside our transactions, and both would wait for ever.
    """
    store = getattr(config["configurable"].get(compat.RUNTIME), "store", None)
    conn = getattr(store, "conn", None)
    if store is None or conn is not saver.conn or not isinstance(conn, BaseConnection):
        return
    if getattr(store, "pipe", None):
        raise EvidenceError(
            "the store and the saver share a connection in pipeline mode, and cannot take turns; "
            "give the store a connection of its own, or give both a pool"
        )
    store.lock = saver.lock


class _Intercepted(Intercepted, PostgresSaver):
    def json(self, stored: Jsonb) -> Any:
        text = bytes(Transformer().get_dumper(stored, PyFormat.TEXT).dump(stored) or b"")
        stored.dumps = lambda _: text
        return json.loads(text)

    def set_apart(
        self, checkpoint: Checkpoint, new_versions: ChannelVersions
    ) -> tuple[Checkpoint, ChannelVersions]:
        """LangGraph's saver would keep a channel's text in the checkpoint's own JSON."""
        if not serialising.is_stock(self._dumper):  # `altered` could not tell it from tampering.
            return checkpoint, new_versions
        values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
        long = {
            name: Apart(text)
            for name, text in values.items()
            if type(text) is str and len(text) > pointers.LARGE and name in versions
        }
        # Its blob is sent again even if it is not new: the other mode has stored none.
        blobs = {**new_versions, **{name: versions[name] for name in long}}
        return {**checkpoint, "channel_values": values | long}, blobs


class EvidencePostgresSaver(SyncRecording, compat.OwnCursor, PostgresSaver):
    """`PostgresSaver` with a decision log. With no `policy` it records, and gates are errors."""

    _intercepted = _Intercepted

    def __init__(
        self,
        conn: Any,
        pipe: Pipeline | None = None,
        serde: SerializerProtocol | None = None,
        *,
        policy: Policy | None = None,
        capture: bool = True,
        erase_on_delete: bool = False,
        scope: Sequence[str] = (),
        history: str = "tables",
    ) -> None:
        compat.check_postgres_savers()
        super().__init__(conn, pipe, serde)
        _share_lock(self)
        self._db = driver.Driver(POSTGRES, self._connection)
        self._record_to(self._db, self._db, policy, capture, erase_on_delete, scope, history)

    @classmethod
    @contextmanager
    def from_conn_string(
        cls, conn_string: str, *, pipeline: bool = False, **options: Any
    ) -> Iterator[Self]:
        """`options` are the constructor's, such as `policy=`."""
        with ExitStack() as while_closing, Connection.connect(conn_string, **_CONNECT) as conn:
            driver.run(conn, driver.prepare_if_direct(conn))
            with conn.pipeline() if pipeline else nullcontext() as pipe:
                saver = cls(conn, pipe, **options)
                try:
                    yield saver
                finally:
                    collector.finish()
                    # Closing commits, which must not happen in the middle of a write.
                    while_closing.enter_context(collector.holding(saver.lock))

    @contextmanager
    def _connection(self) -> Iterator[driver.Connection]:
        """On a pool, callers do not share a lock, as they do in LangGraph's saver."""
        if isinstance(self.conn, Connection):
            with collector.holding(self.lock):
                try:
                    yield self.conn
                finally:
                    if self.pipe:
                        self.pipe.sync()
        else:
            with self.conn.connection() as conn:
                yield conn

    @contextmanager
    def _own_cursor(self) -> Iterator[Any]:
        yield Reader(self._connection)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        _take_turns(self, config)
        return super().get_tuple(config)

    def setup(self) -> None:
        """Create or update LangGraph's tables and the evidence tables. Safe from many workers."""
        self._db.run(_setup(self.MIGRATIONS, self.policy))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        drive(_prune(self._evidence, thread_ids, strategy))


class AsyncEvidencePostgresSaver(
    AsyncRecording, compat.OwnCursor, compat.LoadsOnLoop, AsyncPostgresSaver
):
    """`AsyncPostgresSaver` with a decision log."""

    _intercepted = _Intercepted

    def __init__(
        self,
        conn: Any,
        pipe: AsyncPipeline | None = None,
        serde: SerializerProtocol | None = None,
        *,
        policy: Policy | None = None,
        capture: bool = True,
        erase_on_delete: bool = False,
        scope: Sequence[str] = (),
        history: str = "tables",
    ) -> None:
        compat.check_postgres_savers()
        super().__init__(conn, pipe, serde)
        _share_lock(self)
        self._db = driver.AsyncDriver(POSTGRES, self._connection, self.loop)
        self._sync_access = SyncAccess(conn, self._db)
        self._record_to(
            self._db, self._sync_access, policy, capture, erase_on_delete, scope, history
        )

    @classmethod
    @asynccontextmanager
    async def from_conn_string(
        cls, conn_string: str, *, pipeline: bool = False, **options: Any
    ) -> AsyncIterator[Self]:
        """`options` are the constructor's, such as `policy=`."""
        connecting = AsyncConnection.connect(conn_string, **_CONNECT)
        async with AsyncExitStack() as while_closing, await connecting as conn:
            await driver.arun(conn, driver.prepare_if_direct(conn))
            async with conn.pipeline() if pipeline else nullcontext() as pipe:
                saver = cls(conn, pipe, **options)
                try:
                    yield saver
                finally:
                    await saver._evidence.writer.let_runs_end()
                    saver._sync_access.close()
                    await while_closing.enter_async_context(saver.lock)  # As in the sync saver.

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[driver.AsyncConnection]:
        if isinstance(self.conn, AsyncConnection):
            async with self.lock:
                try:
                    await self._sync_access.learn_address()
                    yield self.conn
                finally:
                    if self.pipe:
                        await self.pipe.sync()
        else:
            async with self.conn.connection() as conn:
                yield conn

    @asynccontextmanager
    async def _own_cursor(self) -> AsyncIterator[Any]:
        yield AsyncReader(self._connection)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        _take_turns(self, config)
        return await super().aget_tuple(config)

    async def setup(self) -> None:
        """Create or update LangGraph's tables and the evidence tables. Safe from many workers."""
        await self._db.arun(_setup(self.MIGRATIONS, self.policy))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await adrive(_prune(self._evidence, thread_ids, strategy))


def _prune(recorder: Recorder, threads: Sequence[str], strategy: str) -> Plan[None]:
    """Runs the statements of LangGraph's saver, and adds a row that says what they kept."""
    if isinstance(threads, str):
        raise TypeError("thread_ids is one string; pass a list of thread ids")
    pruning = compat.Pruning()
    if strategy not in pruning.strategies:
        raise ValueError(f"Unknown prune strategy: {strategy!r}")
    threads = [str(thread) for thread in threads]
    if strategy == "delete":
        yield from recorder.delete(threads)
    elif threads:
        if pruning.refuse_delta_threads:
            yield from recorder.writer.ask(_as_op(pruning.refuse_delta_threads(threads)))
        for thread in threads:
            with suppress(kinds.IsArchived):  # It has left LangGraph's tables already.
                yield from recorder.writer.write(thread, _prune_thread)


def _prune_thread(txn: Txn) -> Op[None]:
    before = yield from txn.query(txn.tables.zero_counters())
    yield from _as_op(compat.Pruning().keep_latest(txn.thread))
    kept, written = (yield from txn.tables.keys()), (yield from txn.tables.written_to())
    if counters := sorted((yield from txn.tables.zero_counters()) - before):
        txn.use_newest_format()  # Release 0.1.0 would take the new counters for tampering.
    txn.append("pruned", kept=kept, kept_writes=written, counters=counters or None)


def _as_op(statements: Any) -> Op[None]:
    """Turn one of LangGraph's generators of statements into an op."""
    rows, pruning = None, compat.Pruning()
    while True:
        try:
            text, params, _ = statements.send(rows)
        except StopIteration:
            return
        pruning.check(text)
        # LangGraph's saver takes a snapshot to keep writers out. The thread's lock does that here.
        skipped = text == pruning.snapshot
        rows = [] if skipped else (yield [Sql(text, params, native=True, once=True)])
