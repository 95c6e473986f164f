"""An export's record in the tables of a log, so that every reader works on it unchanged.

The tables are in a SQLite database without a name: it stays in memory while it is small, no other
process can open it, and it is gone when this one ends, even by a crash.
"""

from __future__ import annotations

import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from langgraph_evidence.approval.case import Case, Entry
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import sha256
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import schema
from langgraph_evidence.store.backend import Database
from langgraph_evidence.store.backends import sqlite
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op, T, marks

WITHHELD_AS = ("secret", "personal", "quotes")
"""A stand-in has one of these in the place of its salt."""
UNSTORABLE = (sqlite3.IntegrityError, sqlite3.ProgrammingError, sqlite3.DataError)
"""What `Tables` raises for a line that stands twice, or that has a wrong type."""
# Of LangGraph's tables, readers ask only for a thread's newest checkpoint.
_CHECKPOINTS = "CREATE TABLE checkpoints (thread_id PRIMARY KEY, checkpoint_ns, checkpoint_id)"


class ReadOnly(EvidenceError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"{folder} is an export, which can only be read; nothing was changed. To write, "
            "name the database that it was made from"
        )


class WithStandIns(Cipher):
    """An export is never encrypted, and may hold stand-ins."""

    def stands_in(self, value: Value) -> bool:
        return value.salt in WITHHELD_AS


class Tables:
    """Fills the tables of a new log."""

    def __init__(self, conn: sqlite3.Connection) -> None:
        self._conn = conn
        for statement in (*schema.statements("sqlite"), _CHECKPOINTS):
            conn.execute(statement)

    def _insert(self, table: str, columns: str, lines: Iterable[Sequence[object]]) -> None:
        insert = f"INSERT INTO {table} ({columns}) VALUES {marks(columns.split(','))}"
        self._conn.executemany(insert, lines)

    def name(self, format: int, log: str) -> None:
        self._conn.execute("UPDATE evidence_meta SET format = ?, log = ?", (format, log))

    def add_policy(self, text: str) -> None:
        self._insert("evidence_policies", "digest, body", [(sha256(text), text)])

    def add_seal(self, number: int, line: str, leaves: Iterable[str]) -> None:
        self._insert("evidence_seals", "number, seal, leaves", [(number, line, "\n".join(leaves))])

    def add_row(self, row: Row) -> None:
        line = row.thread, row.seq, row.kind, row.time, row.node, row.request, row.body
        self._insert("evidence_rows", "thread_id, seq, kind, time, node, request, body", [line])

    def add_values(self, thread: str, values: Iterable[Value]) -> None:
        lines = ((thread, *value) for value in values)
        self._insert("evidence_values", "thread_id, digest, salt, body", lines)

    def add_thread(self, thread: str, newest_checkpoint: str, cases: Iterable[Case]) -> None:
        """What a writer keeps beside the rows. Only gates need the secret and the fingerprints."""
        self._insert("evidence_threads", "thread_id, secret", [(thread, "")])
        newest = thread, "", newest_checkpoint
        self._insert("checkpoints", "thread_id, checkpoint_ns, checkpoint_id", [newest])
        entries = ((*case.entry(), "") for case in cases)
        self._insert("evidence_requests", ", ".join([*Entry._fields, "fingerprint"]), entries)


class Loaded(Database):
    """It is filled when it is first read, and refuses every write. Readers take turns."""

    def __init__(self, folder: Path, fill: Callable[[Tables], None]) -> None:
        super().__init__(sqlite.SQLITE)
        self._folder, self._fill, self._turn = folder, fill, threading.RLock()

    @cached_property
    def _conn(self) -> sqlite3.Connection:
        conn = sqlite3.connect("", check_same_thread=False)
        close = weakref.finalize(self, conn.close)
        try:
            conn.execute("PRAGMA journal_mode = OFF")
            self._fill(Tables(conn))
            conn.commit()
        except BaseException as error:
            close()
            if isinstance(error, sqlite3.OperationalError):
                why = f"reading an export needs a temporary file ({error})"
                raise EvidenceError(f"{why}; set TMPDIR to a folder with room") from error
            raise
        conn.execute("PRAGMA query_only = ON")
        return conn

    def run(self, op: Op[T], thread: str | None = None) -> T:
        with self._turn:
            try:
                return sqlite.run(self._conn, op)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_READONLY:
                    raise ReadOnly(self._folder) from error
                raise
