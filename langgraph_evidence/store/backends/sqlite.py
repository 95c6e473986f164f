"""SQLite: its backend and its drivers."""

from __future__ import annotations

import asyncio
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store.backend import Backend, Database, Layout, OnLoop, run_on_new_loop
from langgraph_evidence.store.backends import sqlite_file, sqlite_lock
from langgraph_evidence.store.ops import COMMIT, Op, Sql, T, ask, column

# The driver knows these three by their identity.
_LOCK, _VACUUM, _ALIVE = Sql("BEGIN IMMEDIATE"), Sql("VACUUM"), Sql("-- alive until the op ends")


class Sqlite(Backend):
    name = "sqlite"
    label = "{where}"
    layout = Layout(("checkpoints", "writes"), write_value="value")
    begin_snapshot = "BEGIN"
    ddl = {  # noqa: RUF012
        "id": "TEXT",
        "clustered": " WITHOUT ROWID",
        # With these columns in the index, a search that finds nothing never touches the table.
        "searched": ", name, rule, verdict, status, approvers",
        "with_content": ", digest, body",
    }
    table_query = index_query = "SELECT 1 FROM sqlite_master WHERE name = ?"
    position = "instr"
    like_any_case = like_ascii_case = "LIKE"
    field_number = """CAST(ltrim(substr(body, instr(body, '],') + 2), '"') AS REAL)"""
    before_erasing = (Sql("PRAGMA secure_delete = ON"),)
    long_write = (_ALIVE,)
    copies = "the SQLite file or its WAL"
    error = sqlite3.OperationalError

    def accepts(self, where: str) -> bool:
        return "://" not in where and "password=" not in where

    def open(self, where: str, check: Op[None]) -> Database:
        db = _open_file(where)
        try:
            db.run(check)
        except sqlite3.DatabaseError as error:
            raise EvidenceError(f"cannot read {where} as a SQLite database: {error}") from error
        return db

    def lock(self, name: str) -> list[Sql]:
        return [_LOCK]

    def damage(self, parts: Mapping[str, str]) -> Op[list[str]]:
        found = []
        for name, statement in parts.items():
            # Statements of PRAGMA, because a table can pose as its function. And what
            # sqlite_master says of a part's name and type need not be what SQLite has loaded.
            is_table = statement.startswith("CREATE TABLE")
            if not (yield from ask(f"PRAGMA {'table' if is_table else 'index'}_info({name})")):
                continue
            defined = yield from column("SELECT sql FROM sqlite_master WHERE name = ?", name)
            if [str(each).encode().split() for each in defined] != [statement.encode().split()]:
                found.append(f"{name} is not defined as setup() creates it")
            # Readers go through indexes, and a file's index can hold what its table does not.
            # `quick_check` does not compare the two.
            checked = (yield from column(f"PRAGMA integrity_check({name})")) if is_table else []
            found += [fault for fault in checked if fault != "ok"]
        # A walk along the threads' ids would never come to one that is a number.
        hidden = "SELECT 1 FROM evidence_rows WHERE typeof(thread_id) != 'text' LIMIT 1"
        return found + ["a thread's id is not text"] * len((yield from column(hidden)))

    def guards(self, refused: Mapping[str, Sequence[str]]) -> list[str]:
        def refuse(table: str, name: str, event: str, condition: str = "") -> str:
            return (
                f"CREATE TRIGGER {table}_no_{name} BEFORE {event} ON {table} {condition}"
                f"BEGIN SELECT RAISE(ABORT, '{table} is append-only'); END"
            )

        # INSERT OR REPLACE deletes a row without firing a delete trigger.
        taken = "SELECT 1 FROM evidence_rows WHERE thread_id = NEW.thread_id AND seq = NEW.seq"
        return [
            *(refuse(table, event.lower(), event) for table in refused for event in refused[table]),
            refuse("evidence_rows", "replace", "INSERT", f"WHEN EXISTS ({taken}) "),
        ]

    def file(self) -> Op[str]:
        return str((yield from ask("PRAGMA database_list"))[0][2])

    def allow_deleting_rows(self) -> tuple[Sql, Sql]:
        guard, _ = self.guards({"evidence_rows": ["DELETE"]})
        return Sql("DROP TRIGGER IF EXISTS evidence_rows_no_delete"), Sql(guard)

    def restore_langgraph_tables(self, db: Database) -> None:
        from langgraph.checkpoint.sqlite import SqliteSaver

        with closing(sqlite3.connect(":memory:")) as model:
            SqliteSaver(model).setup()
            parts = model.execute(
                "SELECT name, sql FROM sqlite_master WHERE sql NOT NULL"
            ).fetchall()

        def create() -> Op[None]:
            yield [_LOCK]
            for name, statement in parts:
                if not (yield from ask(self.table_query, name)):
                    yield [Sql(statement)]
            yield [COMMIT]

        db.run(create())

    def return_space(self) -> Op[None]:
        return self.clear_copies()

    def clear_copies(self) -> Op[None]:
        # Pages that were freed or split long ago still hold old rows, and so does the WAL.
        yield [_VACUUM, _ALIVE]
        ((usual,),) = yield from ask("PRAGMA busy_timeout")
        yield from ask(f"PRAGMA busy_timeout = {self.busy_milliseconds}")
        # SQLite does not wait for a checkpoint that another connection is making.
        deadline = time.monotonic() + self.busy_milliseconds / 1000
        while (busy := (yield from ask("PRAGMA wal_checkpoint(TRUNCATE)"))[0][0]) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.05)
        yield from ask(f"PRAGMA busy_timeout = {usual}")
        if busy:
            raise self.error("another connection is in a transaction")


SQLITE = Sqlite()


def run(conn: sqlite3.Connection, op: Op[T]) -> T:
    if conn.in_transaction:  # The application's own work, which LangGraph's saver commits too.
        conn.commit()
    with closing(conn.cursor()) as cursor, ExitStack() as until_the_end:
        cursor.row_factory = None
        try:
            batch = next(op)
            while True:
                for sql in batch:
                    if sql is _LOCK or sql is _VACUUM:
                        sqlite_lock.take(cursor, sql.text, long=sql is _VACUUM)
                    elif sql is _ALIVE:
                        until_the_end.enter_context(sqlite_lock.alive(sqlite_lock.file_of(conn)))
                    else:
                        (cursor.executemany if sql.many else cursor.execute)(sql.text, sql.params)
                batch = op.send(_fetch(cursor, batch[-1]))
        except StopIteration as stop:
            result: T = stop.value
            return result
        except BaseException as error:
            conn.rollback()
            if isinstance(error, sqlite3.OperationalError) and "no such table" in str(error):
                raise EvidenceError(f"{error}; run setup() on an evidence saver") from error
            if isinstance(error, sqlite3.OperationalError) and "no such index" in str(error):
                advice = "create it again; `langgraph-evidence schema sqlite` prints how"
                raise EvidenceError(f"{error}; {advice}") from error
            raise


def _fetch(cursor: sqlite3.Cursor, sql: Sql) -> list[Any]:
    """Text that is no longer UTF-8 comes with escapes, so that it fails a check like any damage."""
    try:
        return cursor.fetchall()
    except sqlite3.OperationalError as error:
        if not (str(error).startswith("Could not decode") and sql.text.lstrip()[:6] == "SELECT"):
            raise
    conn, usual = cursor.connection, cursor.connection.text_factory
    conn.text_factory = lambda data: data.decode(errors="backslashreplace")
    try:
        return cursor.execute(sql.text, sql.params).fetchall()
    finally:
        conn.text_factory = usual


class Driver(Database):
    """Runs each op on a connection that `connect` lends for the duration."""

    def __init__(self, connect: Callable[[], AbstractContextManager[sqlite3.Connection]]) -> None:
        super().__init__(SQLITE)
        self.connect = connect

    def run(self, op: Op[T], thread: str | None = None) -> T:
        with self.connect() as conn:
            return run(conn, op)


def _open_file(path: str) -> Driver:
    file = Path(path).expanduser()
    if not file.is_file():
        raise EvidenceError(f"there is no database at {file}; check the path")
    return Driver(partial(sqlite_file.connect, file.resolve()))


class AsyncDriver(OnLoop):
    """Runs a whole op in aiosqlite's own thread: one hop, and never half a transaction."""

    def __init__(
        self,
        conn: Any,
        lock: asyncio.Lock,
        loop: asyncio.AbstractEventLoop,
        setup: Callable[[], Any],
    ) -> None:
        super().__init__(SQLITE, loop)
        self.conn, self.lock, self._setup = conn, lock, setup

    async def run_unlocked(self, op: Op[T]) -> T:
        result: T = await self.conn._execute(run, self.conn._conn, op)
        return result

    async def _run(self, op: Op[T], thread: str | None) -> T:
        await self._setup()
        async with self.lock:
            return await self.run_unlocked(op)


class SyncAccess(Database):
    """Sync access to an async saver's database that never waits for the saver's event loop."""

    def __init__(self, saver: AsyncDriver) -> None:
        super().__init__(SQLITE)
        self._saver = saver
        self._file: str | None = None

    def run(self, op: Op[T], thread: str | None = None) -> T:
        if self._file is None:
            conn = self._saver.conn
            self._file = run_on_new_loop(conn._execute(sqlite_lock.file_of, conn._conn))
        if self._file:
            return _open_file(self._file).run(op)
        # A database in memory has no second connection.
        return run_on_new_loop(self._saver.run_unlocked(op))
