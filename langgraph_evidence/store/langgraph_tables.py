"""LangGraph's own tables. What is read is decrypted, and what is written is encrypted again."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.state import TableBlob, TableCheckpoint, TableWrite
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op, Sql, ask, column, marks

_PAGE = 100
_KEY = "thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"
_BLOB_KEY = "thread_id = ? AND checkpoint_ns = ? AND channel = ? AND version = ?"


def missing_tables(backend: Backend) -> Op[list[str]]:
    missing = []
    for table in backend.layout.tables:
        if not (yield from ask(backend.table_query, table)):
            missing.append(table)
    return missing


def has_thread(backend: Backend, thread: str, encrypted: bool = False) -> Op[bool]:
    """Whether the tables hold anything of this thread, or anything that is `encrypted`."""
    only = "AND type LIKE '%+%'" if encrypted else ""
    for table in backend.layout.tables:
        if (yield from ask(f"SELECT 1 FROM {table} WHERE thread_id = ? {only} LIMIT 1", thread)):
            return True
    return False


class LangGraphTables:
    """One thread in LangGraph's tables. Get it from `Log.tables` or `Txn.tables`."""

    def __init__(self, backend: Backend, cipher: Cipher, thread: str) -> None:
        self.cipher, self.thread = cipher, thread
        self._tables, self._data, self._json = backend.layout
        self._writes = self._tables[1]

    def _scan(
        self,
        table: str,
        key: Sequence[str],
        rest: str,
        floor: str | None,
        visit: Callable[..., Any],
    ) -> Op[None]:
        """Call `visit` with each row's columns, a page at a time. It may return an op."""
        order = ", ".join(key)
        query, params = f"SELECT {order}, {rest} FROM {table} WHERE thread_id = ?", [self.thread]
        if floor is not None:
            query, params = f"{query} AND checkpoint_id >= ?", [*params, floor]
        last: Sequence[Any] = ()
        while True:
            after = f"AND ({order}) > {marks(last)}" if last else ""
            page = yield from ask(f"{query} {after} ORDER BY {order} LIMIT {_PAGE}", *params, *last)
            for found in page:
                yield from visit(*found) or ()
            if len(page) < _PAGE:
                return
            last = page[-1][: len(key)]

    def checkpoints(self, visit: Callable[[TableCheckpoint], Any], floor: str = "") -> Op[None]:
        def parse(ns: str, id: str, parent: str | None, kind: str, data: Any, metadata: Any) -> Any:
            stored = json.loads(data) if self._json else self.cipher.reveal_typed(kind, data)
            return visit(TableCheckpoint(ns, id, parent, stored, metadata and json.loads(metadata)))

        rest = "checkpoint::text, metadata::text" if self._json else "checkpoint, metadata"
        key = ("checkpoint_ns", "checkpoint_id")
        return self._scan("checkpoints", key, f"parent_checkpoint_id, type, {rest}", floor, parse)

    def writes(self, visit: Callable[[TableWrite], Any], floor: str = "") -> Op[None]:
        def parse(*found: Any) -> Any:
            return visit(TableWrite._make((*found[:6], self.cipher.reveal_typed(*found[6:]))))

        key = ("checkpoint_ns", "checkpoint_id", "task_id", "idx")
        return self._scan(
            self._writes, key, f"task_path, channel, type, {self._data}", floor, parse
        )

    def blobs(self, visit: Callable[[TableBlob], Any]) -> Op[None]:
        def parse(ns: str, channel: str, version: str, kind: str, data: bytes | None) -> Any:
            return visit(TableBlob(ns, channel, version, self.cipher.reveal_typed(kind, data)))

        if self._json:
            key = ("checkpoint_ns", "channel", "version")
            yield from self._scan("checkpoint_blobs", key, "type, blob", None, parse)

    def blob(self, ns: str, channel: str, version: str) -> Op[Typed | None]:
        query = f"SELECT type, blob FROM checkpoint_blobs WHERE {_BLOB_KEY}"
        found = yield from ask(query, self.thread, ns, channel, version)
        return self.cipher.reveal_typed(*found[0]) if found else None

    def latest(self, ns: str = "") -> Op[str]:
        """The id of the newest checkpoint. Empty if there is none."""
        query = (
            "SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = ? AND checkpoint_ns = ?"
        )
        return str((yield from ask(query, self.thread, ns))[0][0] or "")

    def keys(self) -> Op[list[Any]]:
        """The namespace, id and parent of each checkpoint."""
        columns = "checkpoint_ns, checkpoint_id, parent_checkpoint_id"
        return ask(f"SELECT {columns} FROM checkpoints WHERE thread_id = ?", self.thread)

    def written_to(self) -> Op[list[Any]]:
        """The namespace and id of each checkpoint that has writes."""
        query = f"SELECT DISTINCT checkpoint_ns, checkpoint_id FROM {self._writes}"
        return ask(f"{query} WHERE thread_id = ?", self.thread)

    def channels_written(
        self, namespaces: Sequence[str], checkpoint: str, task: str
    ) -> Op[set[str]]:
        found = yield from column(
            f"SELECT channel FROM {self._writes} WHERE thread_id = ? AND checkpoint_id = ? "
            f"AND task_id = ? AND checkpoint_ns IN {marks(namespaces)}",
            *(self.thread, checkpoint, task, *namespaces),
        )
        return set(found)

    def delete_all(self) -> list[Sql]:
        return [Sql(f"DELETE FROM {t} WHERE thread_id = ?", (self.thread,)) for t in self._tables]

    def delete(self, ns: str, checkpoint: str) -> list[Sql]:
        """Remove a checkpoint and its writes."""
        key = (self.thread, ns, checkpoint)
        return [Sql(f"DELETE FROM {t} WHERE {_KEY}", key) for t in ("checkpoints", self._writes)]

    def delete_blob(self, ns: str, channel: str, version: str) -> Sql:
        key = (self.thread, ns, channel, version)
        return Sql(f"DELETE FROM checkpoint_blobs WHERE {_BLOB_KEY}", key)

    def insert(self, item: TableCheckpoint | TableBlob | TableWrite) -> Sql:
        if isinstance(item, TableBlob):
            table, columns = "checkpoint_blobs", "channel, version, type, blob"
        elif isinstance(item, TableWrite):
            table = self._writes
            columns = f"checkpoint_id, task_id, idx, task_path, channel, type, {self._data}"
        else:
            return self._insert_checkpoint(item)
        params = (self.thread, *item[:-1], *self.cipher.hide_typed(item.value))
        into = f"{table} (thread_id, checkpoint_ns, {columns})"
        return Sql(f"INSERT INTO {into} VALUES {marks(params)}", params)

    def _insert_checkpoint(self, item: TableCheckpoint) -> Sql:
        metadata = json.dumps(item.metadata, ensure_ascii=False)
        stored: tuple[Any, ...]
        if isinstance(item.checkpoint, Typed):
            slots, stored = "?, ?", (*self.cipher.hide_typed(item.checkpoint), metadata.encode())
        else:
            slots = f"?::{self._json}, ?::{self._json}"
            stored = (None, json.dumps(item.checkpoint), metadata)
        return Sql(
            "INSERT INTO checkpoints (thread_id, checkpoint_ns, checkpoint_id, "
            f"parent_checkpoint_id, type, checkpoint, metadata) VALUES (?, ?, ?, ?, ?, {slots})",
            (self.thread, *item[:3], *stored),
        )
