"""Connecting to a SQLite file by its path, also in a folder that cannot be written to."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from langgraph_evidence.errors import EvidenceError

_NO_ACCESS = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
_FIRST_READ = "PRAGMA schema_version"


@contextmanager
def connect(file: Path) -> Iterator[sqlite3.Connection]:
    try:
        with _connect(file) as conn:
            yield conn
    except sqlite3.OperationalError as error:
        if _code(error) != sqlite3.SQLITE_READONLY:
            raise
        raise EvidenceError(
            f"cannot write to {file}: the file or its folder is read-only; nothing was changed"
        ) from error


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


@contextmanager
def _connect(file: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True, timeout=30)) as conn:
        try:
            conn.execute(_FIRST_READ).fetchall()
        except sqlite3.OperationalError as error:
            if _code(error) not in _NO_ACCESS:
                raise
            if Path(f"{file}-journal").exists():
                raise EvidenceError(
                    f"{file} holds half a transaction, which only a writer can undo; copy it and "
                    "its -journal file to a folder that you can write to"
                ) from error
        else:
            yield conn
            return
    with _without_locks(file) as conn:
        yield conn


@contextmanager
def _without_locks(file: Path) -> Iterator[sqlite3.Connection]:
    """For when SQLite cannot create the files that readers and writers in WAL mode share.

    Someone with more rights could write meanwhile, so what was read counts only if nobody has.
    """
    wal = Path(f"{file}-wal")
    before = _stamps(file, wal)
    # `immutable` ignores a WAL. In exclusive mode, SQLite reads one and keeps its index in memory.
    how = "vfs=unix-none" if wal in before else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro&{how}", uri=True)) as conn:
            conn.execute("PRAGMA locking_mode = EXCLUSIVE")
            yield conn
    finally:
        if _stamps(*before) != before:
            raise EvidenceError(
                f"{file} changed while it was read from a read-only folder; try again"
            )


def _stamps(*paths: Path) -> dict[Path, tuple[int, int, int]]:
    found = {path: path.stat() for path in paths if path.exists()}
    return {path: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for path, stat in found.items()}
