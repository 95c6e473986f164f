"""A database and its log together: what every part of the ledger works through."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read, schema
from langgraph_evidence.store.backend import Backend, Database
from langgraph_evidence.store.backends import BACKENDS
from langgraph_evidence.store.cipher import Cipher, serde_from_environment
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op, T

_THREADS_PER_QUERY = 100


@dataclass
class Session:
    db: Database
    log: Log
    policy: Policy | None
    where: str | None = field(default=None, kw_only=True, repr=False)
    """The path or URL that it was opened with, unless it was also given a key."""

    @classmethod
    def open(cls, where: str | os.PathLike[str], policy: Policy | None, serde: Any) -> Session:
        where = os.fspath(where)
        backend = next((each for each in BACKENDS.values() if each.accepts(where)), None)
        if backend is None:
            raise EvidenceError("give the path of a SQLite file, or a postgresql:// URL")
        log = Log(backend, Cipher(serde, encrypts=False))
        session = cls(backend.open(where, log.read(_require_log(backend, where))), log, policy)
        if serde is None:
            session.where = where
            try:
                log.cipher = Cipher(serde_from_environment(), encrypts=False)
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

    def writable(self) -> Session:
        """This session, for work that will write. An export's raises."""
        return self

    def address(self) -> str | None:
        """With which another process can open this log, and read it just as this one does."""
        if self.cipher.active and self.where is None:
            return None
        return self.read(self.db.backend.file()) or self.where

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

    def rows_everywhere(self, kinds: Sequence[str]) -> Iterator[Row]:
        """The rows of these kinds in all threads, in no particular order."""
        threads = self.threads()
        while batch := list(islice(threads, _THREADS_PER_QUERY)):
            yield from self.read(read.in_threads(batch, kinds))


def _require_log(backend: Backend, where: str) -> Op[None]:
    if not (yield from schema.exists(backend)):
        name = backend.label.format(where=where)
        raise EvidenceError(f"{name} has no evidence log; run setup() on an evidence saver")
