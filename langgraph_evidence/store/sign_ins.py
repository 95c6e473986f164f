"""The table of a console's sign-ins. It is no part of the record, and no gate or check reads it."""

from __future__ import annotations

import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from langgraph_evidence.store.backend import Database
from langgraph_evidence.store.backends import sqlite
from langgraph_evidence.store.ops import COMMIT, Op, Sql, ask, column

CREATE = """CREATE TABLE evidence_sign_ins (
    id TEXT PRIMARY KEY,
    host TEXT NOT NULL,
    person TEXT NOT NULL,
    proof TEXT NOT NULL,
    expires BIGINT NOT NULL
)"""
"""Beside the sign-ins it holds, with no host and no person, the challenges that were answered and
the secret that marks a challenge as ours."""
_SELECT = "SELECT id, host, person, proof, expires FROM evidence_sign_ins"
_INSERT = "INSERT INTO evidence_sign_ins VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_DELETE_EXPIRED = "DELETE FROM evidence_sign_ins WHERE expires <= ?"
_LOCK, _SECRET, _NEVER = "sign-ins", "secret", 2**62
_POSTGRES_REFUSALS = ("42501", "25006")  # The role may not, or the transaction is read-only.


class SignIn(NamedTuple):
    id: str
    """A hash of the browser's token, so that reading the table signs nobody in."""
    host: str
    person: str
    proof: str
    """What vouched for the person: a passkey, or a provider."""
    expires: int


@dataclass(frozen=True)
class Table:
    db: Database
    secret: bytes

    @classmethod
    def prepare(cls, db: Database) -> Table:
        """Create the table if it is missing. This uses every right that the table needs later."""

        def create() -> Op[None]:
            if not (yield from ask(db.backend.table_query, "evidence_sign_ins")):
                yield [Sql(CREATE)]
            secret = SignIn(_SECRET, "", "", secrets.token_hex(32), _NEVER)
            yield [Sql(_DELETE_EXPIRED, (int(time.time()),)), Sql(_INSERT, secret)]

        db.run(db.backend.setup(create()))
        [secret] = db.run(column("SELECT proof FROM evidence_sign_ins WHERE id = ?", _SECRET))
        return cls(db, secret.encode())

    def get(self, id: str) -> SignIn | None:
        found = self.db.run(ask(f"{_SELECT} WHERE id = ?", id))
        return SignIn(*found[0]) if found else None

    def at(self, host: str) -> list[SignIn]:
        return [SignIn(*row) for row in self.db.run(ask(f"{_SELECT} WHERE host = ?", host))]

    def add(self, new: SignIn, challenge: str) -> bool:
        """Add a sign-in, unless this challenge has been answered before."""

        def add() -> Op[bool]:
            yield self.db.backend.lock(_LOCK)
            answered = yield from ask(f"{_SELECT} WHERE id = ?", challenge)
            if not answered:
                # The challenge is remembered long after its end, in case machines' clocks differ.
                used = SignIn(challenge, "", "", "", new.expires)
                tidy = Sql(_DELETE_EXPIRED, (int(time.time()),))
                yield [tidy, Sql(_INSERT, used), Sql(_INSERT, new)]
            yield [COMMIT]
            return not answered

        return self.db.run(add())

    def remove(self, ids: Sequence[str]) -> None:
        def remove() -> Op[None]:
            yield self.db.backend.lock(_LOCK)
            yield [*(Sql("DELETE FROM evidence_sign_ins WHERE id = ?", (i,)) for i in ids), COMMIT]

        if ids:
            self.db.run(remove())


def exists(db: Database) -> bool:
    return bool(db.run(ask(db.backend.table_query, "evidence_sign_ins")))


def is_refusal(error: BaseException) -> bool:
    """Whether the database will not take this write, as opposed to being busy or out of reach."""
    cause = error.__cause__ or error
    read_only = getattr(cause, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_READONLY
    return read_only or getattr(cause, "sqlstate", None) in _POSTGRES_REFUSALS


def in_file(path: str) -> Table:
    return Table.prepare(sqlite.SQLITE.open(path, sqlite.SQLITE.setup()))


def in_memory() -> Table:
    conn, lock = sqlite3.connect(":memory:", check_same_thread=False), threading.Lock()

    @contextmanager
    def connect() -> Iterator[sqlite3.Connection]:
        with lock:
            yield conn

    return Table.prepare(sqlite.Driver(connect))
