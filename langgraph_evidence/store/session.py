"""A database and its log together: what every part of the ledger works through."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read, schema
from langgraph_evidence.store.backends import sqlite
from langgraph_evidence.store.cipher import Cipher, serde_from_environment
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Database, Op, T


@dataclass
class Session:
    db: Database
    log: Log
    policy: Policy | None

    @classmethod
    def open(cls, where: str | os.PathLike[str], policy: Policy | None, serde: Any) -> Session:
        where = os.fspath(where)
        db: Database
        if where.startswith(("postgres://", "postgresql://")):
            try:
                from langgraph_evidence.store.backends import postgres
            except ImportError as error:
                raise EvidenceError(
                    "Postgres needs the extra langgraph-evidence[postgres]"
                ) from error
            db, where = postgres.open_url(where), "this Postgres database"
        elif "://" in where or "password=" in where:
            raise EvidenceError("give the path of a SQLite file, or a postgresql:// URL")
        else:
            db = sqlite.open_file(where)
        session = cls(db, Log(db.dialect, Cipher(serde, encrypts=False)), policy)
        try:
            exists = session.read(schema.exists(db.dialect))
        except sqlite3.DatabaseError as error:
            raise EvidenceError(f"cannot read {where} as a SQLite database: {error}") from error
        if not exists:
            raise EvidenceError(f"{where} has no evidence log; run setup() on an evidence saver")
        if serde is None:
            try:
                session.log.cipher = Cipher(serde_from_environment(), encrypts=False)
            except EvidenceError:
                if session.read(read.any_encrypted()):  # Otherwise the key is another program's.
                    raise
        return session

    @property
    def cipher(self) -> Cipher:
        return self.log.cipher

    def read(self, op: Op[T]) -> T:
        """Run `op` on one snapshot."""
        return self.db.run(self.log.read(op))

    def write(self, thread: str, work: Callable[[Txn], Op[T]]) -> T:
        """Run `work` in one transaction under the thread's lock."""
        return self.db.run(self.log.write(thread, self.policy, work), thread)

    def threads(self) -> Iterator[str]:
        page = self.read(read.threads())
        while page:
            yield from page
            page = self.read(read.threads(page[-1])) if len(page) == read.PAGE else []

    def rows(self, thread: str, kinds: Sequence[str] = ()) -> Iterator[Row]:
        """A thread's rows in order. Only a page is in memory, and each is a snapshot of its own."""
        page = self.read(read.rows(thread, 0, kinds))
        while page:
            yield from page
            more = len(page) == read.PAGE
            page = self.read(read.rows(thread, page[-1].seq, kinds)) if more else []

    def create_stock_tables(self) -> None:
        """With the stock saver's own DDL."""
        if isinstance(self.db, sqlite.Connected):
            from langgraph.checkpoint.sqlite import SqliteSaver

            with self.db.connect() as conn:
                SqliteSaver(conn).setup()
        elif self.db.dialect == "postgres":
            from langgraph.checkpoint.postgres import PostgresSaver

            from langgraph_evidence.store.backends import postgres

            self.db.run(postgres.setup(PostgresSaver.MIGRATIONS, redo=True))
