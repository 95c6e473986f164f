"""Looking for a text in every table and file of a database, without the code that erases."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import psycopg

from tests.support.backend import TIMEOUT, sql

EMAIL = "ada.byron@example.com"


def tables(db):
    if "://" in db:
        query = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    else:
        query = "SELECT name FROM sqlite_master WHERE type = 'table'"
    return [name for (name,) in sql(db, query)]


def dump(db):
    """All that each table holds, as bytes."""
    with closing(
        psycopg.connect(db, autocommit=True) if "://" in db else sqlite3.connect(db, TIMEOUT)
    ) as conn:
        return {
            table: b"\n".join(sorted(map(_bytes, conn.execute(f"SELECT * FROM {table}"))))
            for table in tables(db)
        }


def _bytes(row):
    return b" ".join(cell if isinstance(cell, bytes) else str(cell).encode() for cell in row)


def places(db, *texts):
    """The tables and files in which any of the texts stands, in any ASCII case."""
    found = dump(db)
    if "://" not in db:
        found |= {path.name: read(path) for path in Path(db).parent.glob(f"{Path(db).name}*")}
    sought = [text.encode().lower() for text in texts]
    return sorted(name for name, data in found.items() if any(t in data.lower() for t in sought))


def read(path):
    # Closing any descriptor of a file drops this process's POSIX locks on it, SQLite's included.
    return subprocess.run(["cat", path], capture_output=True, check=True).stdout


def litter(db, text):
    """Leave the text in free pages, as a SQLite without secure_delete does."""
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript(
            "PRAGMA secure_delete = OFF; CREATE TABLE litter (text);"
            f"INSERT INTO litter VALUES ('{text * 9000}'); DROP TABLE litter;"
        )
