"""All that differs between databases, as one interface. No other file asks which database it has.

To add a database, subclass `Backend` and `Database` under `backends/`, list the backend in
`backends/__init__.py`, and write its savers under `checkpoint/`. The shared SQL is written as for
SQLite, so a driver may have to translate `?` and drop `INDEXED BY` hints.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from langgraph_evidence.errors import EvidenceError, GateError
from langgraph_evidence.store.ops import COMMIT, Op, Sql, T


class Database(ABC):
    """A driver: runs ops on one database. Ops that name the same thread take turns."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @abstractmethod
    def run(self, op: Op[T], thread: str | None = None) -> T: ...

    async def arun(self, op: Op[T], thread: str | None = None) -> T:
        return self.run(op, thread)


class OnLoop(Database):
    """An async driver: an op runs on the saver's event loop, and is never cancelled."""

    def __init__(self, backend: Backend, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(backend)
        self.loop = loop
        self._tasks: set[asyncio.Task[Any]] = set()

    @abstractmethod
    async def _run(self, op: Op[T], thread: str | None) -> T: ...

    def run(self, op: Op[T], thread: str | None = None) -> T:
        if running_loop() is self.loop:
            raise GateError(
                "a sync call would block the event loop of this async saver; in async code use "
                "agated_interrupt, aresume or aresume_ready, or put @gated on an async function"
            )
        if self.loop.is_closed():
            raise EvidenceError("the event loop of this async saver has been closed")
        return asyncio.run_coroutine_threadsafe(self._run(op, thread), self.loop).result()

    async def arun(self, op: Op[T], thread: str | None = None) -> T:
        if running_loop() is not self.loop:
            elsewhere = asyncio.run_coroutine_threadsafe(self.arun(op, thread), self.loop)
            return await asyncio.wrap_future(elsewhere)
        # Shielded: a cancelled caller must not leave the connection inside a transaction.
        task = self.loop.create_task(self._run(op, thread))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def run_on_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """In another thread, because this one may be running an event loop already."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, coroutine).result()


class Layout(NamedTuple):
    """How LangGraph's saver for a database stores a thread."""

    tables: tuple[str, ...]
    """The table of checkpoints, that of task writes, and any table of blobs."""
    write_value: str
    """The column that holds the value of a task's write."""
    json_type: str | None = None
    """If a checkpoint is stored as JSON, with its larger values as blobs: the column's type."""


class Backend(ABC):
    name: str
    label: str
    """Names the database at `{where}` in a message, unless that could show a password."""
    layout: Layout
    begin_snapshot: str
    """Begins a transaction that reads one unchanging state of the database."""
    ddl: Mapping[str, str]
    """Fills the placeholders in the evidence tables of `schema.py`."""
    table_query: str
    """Finds a row if there is a table with the given name."""
    index_query: str
    """The same for an index."""
    position: str
    """The function that says where its second text starts in its first."""
    like_any_case: str
    """The operator that is LIKE, and ignores the case of ASCII letters."""
    like_ascii_case: str
    """As `like_any_case`, but sure to leave other letters alone, and so quicker."""
    field_number: str
    """The number in the `body` of a field, also in quotes. Otherwise NULL, or any number."""
    before_erasing: Sequence[Sql] = ()
    """Runs in an erasure's transaction, before values are deleted."""
    long_write: Sequence[Sql] = ()
    """Runs at the start of a transaction that may take minutes, so that writers wait for it."""
    copies: str
    """Names, for a message, where the database keeps copies of deleted data."""
    busy_milliseconds = 3000
    """How long `clear_copies` waits for other connections."""
    has_single_statement = False
    """Whether `single_statement` is implemented, which allows optimistic writes."""

    @abstractmethod
    def accepts(self, where: str) -> bool:
        """Whether this path or URL is for this backend."""

    @abstractmethod
    def open(self, where: str, check: Op[None]) -> Database:
        """Open a database that exists, and run `check` on it. Creates nothing."""

    @property
    @abstractmethod
    def error(self) -> type[Exception]:
        """What the driver raises when the database is busy or out of reach."""

    @abstractmethod
    def lock(self, name: str) -> list[Sql]:
        """Begin a transaction that no other with this name overlaps."""

    def share(self, name: str) -> list[Sql]:
        """Within a transaction, keep anyone from taking this lock. Others may share it."""
        return []

    def take(self, names: Sequence[str]) -> Op[None]:
        """Take further locks in this order. Needless where `lock` admits only one writer."""
        yield from ()

    def setup(self, *steps: Op[None]) -> Op[None]:
        """Run DDL as one worker at a time, in one transaction."""
        yield self.lock("setup")
        for step in steps:
            yield from step
        yield [COMMIT]

    def unsampled(self, table: str, columns: Sequence[str]) -> list[str]:
        """DDL that keeps the database from copying these columns to where no erasure reaches."""
        return []

    def single_statement(self, inserts: Sequence[Sql], lock: str, last_row: str) -> Sql | None:
        """One statement that takes the lock and runs `inserts`, or None if they do not fit in one.

        The last insert has the new rows. Unless they follow `last_row`, the driver raises `Moved`.
        """
        return None

    def damage(self, parts: Mapping[str, str]) -> Op[list[str]]:
        """What the database's own check finds wrong with the evidence tables and their indexes.

        `parts` has the statement that creates each of those, by its name.
        """
        yield from ()
        return []

    @abstractmethod
    def guards(self, refused: Mapping[str, Sequence[str]]) -> list[str]:
        """DDL that makes each table refuse these kinds of statement."""

    @abstractmethod
    def allow_deleting_rows(self) -> tuple[Sql, Sql]:
        """Lifts the guard of `evidence_rows`, and puts it back. Run both in one transaction."""

    def file(self) -> Op[str]:
        """The absolute path of the database, if it is a file."""
        yield from ()
        return ""

    def may_delete_rows(self) -> Op[bool]:
        """Whether this connection has the right to lift that guard."""
        yield from ()
        return True

    @abstractmethod
    def restore_langgraph_tables(self, db: Database) -> None:
        """Create those of LangGraph's tables that were dropped, with LangGraph's own DDL."""

    @abstractmethod
    def return_space(self) -> Op[None]:
        """Give free space back to the system. If it cannot, raises an `error` that says why."""

    @abstractmethod
    def clear_copies(self) -> Op[None]:
        """Clear the `copies`. If some are left, raises an `error` that says why."""
