"""LangGraph's own tables. What is read is decrypted, and what is written is encrypted again."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from langgraph_evidence.record import pointers
from langgraph_evidence.record.channels import DELTA_COUNTERS
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.state import TableBlob, TableCheckpoint, TableItem, TableWrite
from langgraph_evidence.store import read
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.cipher import Cipher, NeedsKey
from langgraph_evidence.store.ops import Op, Sql, ask, column, marks
from langgraph_evidence.store.pages import Pages

RAW_JSON = "raw json"
"""The type of a column of JSON that is handled as bytes."""
_KEY = "thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"
_BLOB_KEY = "thread_id = ? AND checkpoint_ns = ? AND channel = ? AND version = ?"
_DOCUMENTS = ("checkpoint", "metadata")
_BLOBS_OF = """
SELECT b.channel, b.version, b.type, b.blob
FROM checkpoints c, jsonb_each_text(c.checkpoint -> 'channel_versions') v, LATERAL (
    SELECT * FROM checkpoint_blobs WHERE thread_id = c.thread_id
    AND checkpoint_ns = c.checkpoint_ns AND channel = v.key AND version = v.value LIMIT 1
) b
WHERE c.thread_id = ? AND c.checkpoint_ns = ? AND c.checkpoint_id = ?
"""
_ZERO_COUNTERS = f"""
SELECT checkpoint_ns, checkpoint_id, counter.key
FROM checkpoints, jsonb_each(metadata -> '{DELTA_COUNTERS}') counter
WHERE thread_id = ? AND jsonb_typeof(metadata -> '{DELTA_COUNTERS}') = 'object'
AND counter.value = '[0, 0]'
"""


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
        self._writes, self.has_blobs = self._tables[1], bool(self._json)
        self._texts = [f"{name}::text" if self._json else name for name in _DOCUMENTS]

    def _reveal(self, kind: str, data: Any) -> Typed:
        return self.cipher.reveal_typed(kind, data)

    def _parse(self, text: Any) -> Any:
        return text and json.loads(text)

    def _scan(
        self,
        table: str,
        key: Sequence[str],
        rest: str,
        size: str,
        floor: str | None,
        visit: Callable[..., Any],
    ) -> Op[None]:
        """Call `visit` with each row's columns, a page at a time. It may return an op."""
        source, params = f"{table} WHERE thread_id = ?", [self.thread]
        if floor is not None:
            source, params = f"{source} AND checkpoint_id >= ?", [*params, floor]
        pages = Pages(source, params, key, rest, size)
        while page := (yield from pages.next()):
            for found in page:
                yield from visit(*found) or ()

    def _checkpoint(self, ns: str, id: str, parent: str | None, *rest: Any) -> TableCheckpoint:
        kind, data, metadata = rest
        stored = self._parse(data) if self._json else self._reveal(kind, data)
        return TableCheckpoint(ns, id, parent, stored, self._parse(metadata))

    def _write(self, *found: Any) -> TableWrite:
        return TableWrite._make((*found[:6], self._reveal(*found[6:])))

    def _blob(self, ns: str, channel: str, version: str, kind: str, data: Any) -> TableBlob:
        return TableBlob(ns, channel, version, self._reveal(kind, data))

    def checkpoints(self, visit: Callable[[TableCheckpoint], Any], floor: str = "") -> Op[None]:
        rest = "parent_checkpoint_id, type, {}, {}".format(*self._texts)
        size = "coalesce(length({}), 0) + coalesce(length({}), 0)".format(*self._texts)
        key = ("checkpoint_ns", "checkpoint_id")
        return self._scan(
            "checkpoints", key, rest, size, floor, lambda *row: visit(self._checkpoint(*row))
        )

    def writes(self, visit: Callable[[TableWrite], Any], floor: str = "") -> Op[None]:
        key = ("checkpoint_ns", "checkpoint_id", "task_id", "idx")
        rest, size = f"task_path, channel, type, {self._data}", f"length({self._data})"
        return self._scan(
            self._writes, key, rest, size, floor, lambda *row: visit(self._write(*row))
        )

    def blobs(self, visit: Callable[[TableBlob], Any]) -> Op[None]:
        if self._json:
            key, rest, size = ("checkpoint_ns", "channel", "version"), "type, blob", "length(blob)"
            yield from self._scan(
                "checkpoint_blobs", key, rest, size, None, lambda *row: visit(self._blob(*row))
            )

    def checkpoint(
        self, ns: str, id: str
    ) -> Op[tuple[TableCheckpoint, list[TableBlob], list[TableWrite]] | None]:
        """One checkpoint, with all that a saver would load with it, and no pointer."""
        key, columns = (
            (self.thread, ns, id),
            ", ".join(("parent_checkpoint_id, type", *self._texts)),
        )
        if not (found := (yield from ask(f"SELECT {columns} FROM checkpoints WHERE {_KEY}", *key))):
            return None
        item, blobs = self._checkpoint(ns, id, *found[0]), []
        if self._json:
            blobs = [self._blob(ns, *row) for row in (yield from ask(_BLOBS_OF, *key))]
        columns = f"task_id, idx, task_path, channel, type, {self._data}"
        writes = yield from ask(f"SELECT {columns} FROM {self._writes} WHERE {_KEY}", *key)
        item, *rest = yield from self.filled(
            [item, *blobs, *(self._write(ns, id, *w) for w in writes)]
        )
        return item, rest[: len(blobs)], rest[len(blobs) :]

    def filled(self, items: Sequence[TableItem]) -> Op[list[Any]]:
        """These rows, with what the log holds in place of their pointers."""
        digests = [pointers.digest_of(one) for item in items if (one := pointers.held_by(item))]
        values = yield from read.values(self.cipher, self.thread, digests)
        return [pointers.filled(item, values.exact) for item in items]

    def blob(self, ns: str, channel: str, version: str) -> Op[Typed | None]:
        query = f"SELECT type, blob FROM checkpoint_blobs WHERE {_BLOB_KEY}"
        found = yield from ask(query, self.thread, ns, channel, version)
        blobs = yield from self.filled([self._blob(ns, channel, version, *row) for row in found])
        return blobs[0].value if blobs else None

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

    def zero_counters(self) -> Op[set[tuple[str, str, str]]]:
        """Postgres only: the namespace, checkpoint and `DeltaChannel` of each counter at zero."""
        return {tuple(found) for found in (yield from ask(_ZERO_COUNTERS, self.thread))}

    def channels_written(
        self, namespaces: Sequence[str], checkpoint: str, task: str
    ) -> Op[set[str]]:
        found = yield from column(
            f"SELECT channel FROM {self._writes} WHERE thread_id = ? AND checkpoint_id = ? "
            f"AND task_id = ? AND checkpoint_ns IN {marks(namespaces)}",
            *(self.thread, checkpoint, task, *namespaces),
        )
        return set(found)

    def extent(self) -> Op[list[Any]]:
        """The newest checkpoint's id and each table's number of rows. A new row changes it."""
        counts = (f"(SELECT count(*) FROM {t} WHERE thread_id = ?)" for t in self._tables)
        query = f"SELECT max(checkpoint_id), {', '.join(counts)} FROM checkpoints"
        return ask(f"{query} WHERE thread_id = ?", *[self.thread] * (len(self._tables) + 1))

    def size(self) -> Op[int]:
        """Roughly the bytes of content."""
        columns = (self._texts[0], self._data, "blob")
        total = 0
        for table, data in zip(self._tables, columns, strict=False):
            query = f"SELECT sum(length({data})) FROM {table} WHERE thread_id = ?"
            total += (yield from column(query, self.thread))[0] or 0
        return total

    def delete_all(self) -> list[Sql]:
        return [Sql(f"DELETE FROM {t} WHERE thread_id = ?", (self.thread,)) for t in self._tables]

    def delete(self, ns: str, checkpoint: str) -> list[Sql]:
        """Remove a checkpoint and its writes."""
        key = (self.thread, ns, checkpoint)
        return [Sql(f"DELETE FROM {t} WHERE {_KEY}", key) for t in ("checkpoints", self._writes)]

    def delete_blob(self, ns: str, channel: str, version: str) -> Sql:
        key = (self.thread, ns, channel, version)
        return Sql(f"DELETE FROM checkpoint_blobs WHERE {_BLOB_KEY}", key)

    def insert(self, item: TableItem) -> Sql:
        table, key, rest = self._place(item)
        content = self._content(item)
        columns = key | rest | content
        slots = ", ".join(map(self._slot, columns))
        return Sql(
            f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({slots})", [*columns.values()]
        )

    def update(self, item: TableItem) -> Sql:
        """Replace a row's content, if the row is still there. Its other columns stay."""
        (table, key, _), content = self._place(item), self._content(item)
        changes = ", ".join(f"{name} = {self._slot(name)}" for name in content)
        params = [*content.values(), *key.values()]
        return Sql(f"UPDATE {table} SET {changes} WHERE {_all_equal(key)}", params)

    def point(self, item: TableItem, pointer: Typed) -> Sql:
        """Put a pointer in place of a row's content, if that is large. Only `item`'s key counts."""
        return self._swap(
            item, pointer, "length({}) > ? AND type <> ?", pointers.LARGE, pointer.type
        )

    def fill(self, item: TableItem, pointer: Typed) -> Sql:
        """Put `item`'s content into its row, if the row still holds this pointer."""
        content = pointers.content(item)
        assert content is not None
        return self._swap(item, self._hide(content), "type = ? AND {} = ?", *pointer)

    def _swap(self, item: TableItem, new: Typed, condition: str, *params: object) -> Sql:
        table, key, _ = self._place(item)
        data = "checkpoint" if isinstance(item, TableCheckpoint) else self._data
        where = f"{_all_equal(key)} AND {condition.format(data)}"
        update = f"UPDATE {table} SET type = ?, {data} = ? WHERE {where}"
        return Sql(update, [*new, *key.values(), *params])

    def remove(self, item: TableItem) -> Sql:
        table, key, _ = self._place(item)
        return Sql(f"DELETE FROM {table} WHERE {_all_equal(key)}", [*key.values()])

    def _place(self, item: TableItem) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """A row's table, the columns of its key, and its other columns that are not content."""
        key: dict[str, Any] = {"thread_id": self.thread, "checkpoint_ns": item.ns}
        if isinstance(item, TableBlob):
            return "checkpoint_blobs", key | {"channel": item.channel, "version": item.version}, {}
        if isinstance(item, TableWrite):
            key |= {"checkpoint_id": item.checkpoint, "task_id": item.task, "idx": item.idx}
            return self._writes, key, {"task_path": item.path, "channel": item.channel}
        key["checkpoint_id"] = item.id
        return "checkpoints", key, {"parent_checkpoint_id": item.parent}

    def _content(self, item: TableItem) -> dict[str, Any]:
        if not isinstance(item, TableCheckpoint):
            return dict(zip(("type", self._data), self._hide(item.value), strict=True))
        metadata = _dumped(item.metadata)
        if self._json or not isinstance(item.checkpoint, Typed):
            return {"checkpoint": _dumped(item.checkpoint).decode(), "metadata": metadata.decode()}
        kind, data = self._hide(item.checkpoint)
        return {"type": kind, "checkpoint": data, "metadata": metadata}

    def _hide(self, value: Typed) -> Typed:
        as_stored = "+" in value.type or value.type == pointers.IN_LOG
        return value if as_stored else self.cipher.hide_typed(value)

    def _slot(self, name: str) -> str:
        return f"?::{self._json}" if self._json and name in _DOCUMENTS else "?"


class DamagedTables(LangGraphTables):
    """Reads rows that may be damaged. What cannot be decrypted or parsed is given as its bytes."""

    decrypted = undecrypted = 0

    def _reveal(self, kind: str, data: Any) -> Typed:
        raw = Typed(str(kind), _as_bytes(data))
        try:
            found = super()._reveal(*raw)
        except NeedsKey:
            self.undecrypted += 1
            return raw
        self.decrypted += found.type != raw.type
        return found

    def _parse(self, text: Any) -> Any:
        try:
            return super()._parse(text) if text else None
        except (ValueError, TypeError, RecursionError):
            return Typed(RAW_JSON, _as_bytes(text))


def _as_bytes(data: Any) -> bytes:
    return str(data).encode() if isinstance(data, str | int | float) else bytes(data or b"")


def _dumped(part: Any) -> bytes:
    return part.data if isinstance(part, Typed) else json.dumps(part, ensure_ascii=False).encode()


def _all_equal(columns: Iterable[str]) -> str:
    return " AND ".join(f"{name} = ?" for name in columns)
