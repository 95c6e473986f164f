"""Waiting for SQLite's one write lock: for as long as its holder is alive, and no longer.

A long transaction touches the database file every second. A process that is stopped does not, so a
writer gives up once the file and its WAL have not changed for `PATIENCE` seconds.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

PATIENCE, LONGEST = 30.0, 3600.0
"""The seconds that a writer waits without a sign of life, and with one."""
BEAT = 1.0
_ATTEMPT_MILLISECONDS = 100  # Well under a beat, so that one who only waits gives no sign of life.
_RECENTLY = 5.0
_given_up: dict[str, tuple[float, float]] = {}
"""By file: when a wait began, and when it last failed. Writers that queued behind that one, and
those that clean up after it, count its wait as their own."""


def take(cursor: sqlite3.Cursor, statement: str, long: bool = False) -> None:
    """Run a statement that begins by taking the lock. A `long` one shows that it is alive."""
    since = time.time()
    if _given_up:
        began, failed = _given_up.pop(file := file_of(cursor.connection), (since, 0.0))
        if since - failed < _RECENTLY:
            return _wait(cursor, statement, long, file, began)
    if not long:
        try:
            cursor.execute(statement)
            return None
        except sqlite3.OperationalError as error:
            if not _is_busy(error):
                raise
    return _wait(cursor, statement, long, file_of(cursor.connection), since)


def _wait(cursor: sqlite3.Cursor, statement: str, long: bool, file: str, since: float) -> None:
    [(usual,)] = cursor.execute("PRAGMA busy_timeout").fetchall()
    cursor.execute(f"PRAGMA busy_timeout = {_ATTEMPT_MILLISECONDS}")
    try:
        while True:
            try:
                with alive(file) if long else nullcontext():
                    cursor.execute(statement)
                return
            except sqlite3.OperationalError as error:
                if not _is_busy(error):
                    raise
                if why := _reason_to_give_up(file, since):
                    _given_up[file] = (since, time.time())
                    error.args = (f"database is locked: another connection to {file} {why}",)
                    raise
                time.sleep(0.01)  # SQLite does not always wait before it says that it is busy.
    finally:
        cursor.execute(f"PRAGMA busy_timeout = {usual}").fetchall()


def _is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _reason_to_give_up(file: str, since: float) -> str | None:
    now, last_sign = time.time(), since
    for path in (file, f"{file}-wal"):
        with suppress(OSError):
            if (changed := os.stat(path).st_mtime) < now + BEAT:  # A future date shows nothing.
                last_sign = max(last_sign, changed)
    if now - last_sign >= PATIENCE:
        return (
            f"has held the write lock for {now - last_sign:.0f} s with no sign of life. Its "
            "process may be stopped inside a transaction: end it, or let it go on"
        )
    if now - since >= LONGEST:
        return f"has kept it busy for {now - since:.0f} s. Try again when that work has ended"
    return None


def file_of(conn: sqlite3.Connection) -> str:
    """Empty for a database in memory."""
    cursor = conn.cursor()
    cursor.row_factory = None
    return str(cursor.execute("PRAGMA database_list").fetchall()[0][2])


@contextmanager
def alive(file: str) -> Iterator[None]:
    """While the block runs, tells waiting writers that the lock's holder is at work."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(BEAT):
            with suppress(OSError):  # Writers then wait as they would for any transaction.
                os.utime(file)  # It opens no descriptor, whose closing would drop SQLite's locks.

    threading.Thread(target=beat, name="evidence-alive", daemon=True).start()
    try:
        yield
    finally:
        done.set()
