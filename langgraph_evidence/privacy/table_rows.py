"""Erasing in LangGraph's tables: rows are changed where they stand, and none is ever added.

A row that agrees with the log gets what the log has after the erasure. Any other row, whether from
before recording began or damaged, is encoded as values that are never stored, so that an erasure
can treat it just like the log. A pointer into the log stays: it leads to what the erasure leaves.
"""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from typing import NamedTuple

import orjson

from langgraph_evidence.privacy.contents import DAMAGE, Contents
from langgraph_evidence.privacy.walker import Role, Use
from langgraph_evidence.record import pointers
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.encode import Encoder, Tree, Typed
from langgraph_evidence.record.state import (
    EVERYTHING,
    Projection,
    TableBlob,
    TableCheckpoint,
    TableItem,
    TableWrite,
)
from langgraph_evidence.store import pages
from langgraph_evidence.store.langgraph_tables import RAW_JSON, LangGraphTables
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify.tables import same_checkpoint

_NOTHING = Typed("null", b"")


class _Seen(NamedTuple):
    item: TableItem
    """Without its content."""
    checksum: bytes
    digest: str | None
    """The value that holds the content. None if the log has it."""


class TableRows:
    def __init__(self, contents: Contents) -> None:
        self._contents, new_map = contents, contents.new_map
        horizon = "" if contents.bodies else EVERYTHING
        self._logged = Projection(contents.values.exact, horizon=horizon, new_map=new_map)
        self._has_blobs, self._blobs = False, new_map()
        self._encoder = Encoder(secrets.token_bytes(32), frozenset())
        self._seen: MutableMapping[int, _Seen] = new_map()
        self._changed: MutableMapping[int, _Seen] = new_map()
        self.unlogged: MutableMapping[str, None] = new_map()
        """The values that `load` added to the contents, for the rows that the log lacks."""

    def load(self, tables: LangGraphTables) -> Op[None]:
        for row in self._contents.rows():
            with suppress(*DAMAGE):
                self._logged.apply(row)
        self._has_blobs = tables.has_blobs
        self._find_blobs()
        yield from tables.checkpoints(self._add)
        yield from tables.writes(self._add)
        yield from tables.blobs(self._add)

    def _find_blobs(self) -> None:
        self._blobs = self._contents.new_map()
        for key in self._logged.checkpoints if self._has_blobs else ():
            with suppress(*DAMAGE):
                self._logged.add_blobs(key, self._blobs)
        with suppress(*DAMAGE):
            self._logged.add_left_snapshots(self._blobs)

    def _add(self, item: TableItem) -> None:
        if (pointer := pointers.held_by(item)) and not isinstance(item, TableCheckpoint):
            return
        logged = self._as_logged(item)
        digest = None if logged else self._encode(item)
        bare: TableItem
        if isinstance(item, TableCheckpoint):
            form = _NOTHING if isinstance(item.checkpoint, Typed) else dict[str, Json]()
            bare = item._replace(checkpoint=pointer or form, metadata=None)
        else:
            bare = item._replace(value=_NOTHING)
        # JSONB reorders keys, so take the checksum of what the log has, if it has the row.
        self._seen[len(self._seen)] = _Seen(bare, _checksum(logged or item), digest)

    def _from_log(self, item: TableItem) -> TableItem:
        if isinstance(item, TableCheckpoint):
            logged = self._logged.checkpoint(item[:2])
            return logged._replace(checkpoint=pointers.held_by(item) or logged.checkpoint)
        if isinstance(item, TableWrite):
            return self._logged.write(item[:4])
        return TableBlob(*item[:3], self._logged.values.typed(self._blobs[item[:3]][1]))

    def _as_logged(self, item: TableItem) -> TableItem | None:
        """The log's copy of a row, if the two agree."""
        with suppress(*DAMAGE):
            logged = self._from_log(item)
            if isinstance(item, TableCheckpoint) and isinstance(logged, TableCheckpoint):
                return logged if same_checkpoint(item, logged) else None
            return logged if item == logged else None
        return None

    def _encode(self, item: TableItem) -> str:
        if self._encoder.weight > 4 * pages.BYTES:
            self._encoder = Encoder(self._encoder.secret, frozenset())
        encoder = self._encoder
        if isinstance(item, TableCheckpoint):
            document = {"checkpoint": self._tree(item.checkpoint, envelope=True)}
            text = encoder.revise(item.ns, document | {"metadata": self._tree(item.metadata)})
        else:
            text = encoder.store(f"[{encoder.typed(item.value)}]")
        while encoder.new:
            self._contents.values.add(value := encoder.new.pop())
            self.unlogged[value.digest] = None
        return str(orjson.loads(text)["$ref"])

    def _tree(self, part: Json, envelope: bool = False) -> Tree:
        if isinstance(part, Typed):
            return self._encoder.checkpoint(part)
        try:
            return self._encoder.checkpoint(part) if envelope else self._encoder.tree(part)
        except Exception:  # JSON that no value can hold is searched as bytes.
            return self._encoder.typed(Typed(RAW_JSON, json.dumps(part).encode()))

    def uses(self, keys: frozenset[str]) -> Iterator[tuple[str, Use]]:
        for item, _, digest in self._seen.values() if self.unlogged else ():
            if digest and isinstance(item, TableCheckpoint):
                yield digest, Use(Role.CHECKPOINT)
            elif digest and not isinstance(item, TableCheckpoint):
                yield digest, Use(Role.WRITES, (0,) if item.channel in keys else ())

    def find_changes(self) -> None:
        """Call it once the contents' values are as the erasure leaves them."""
        self._find_blobs()
        for number, seen in self._seen.items():
            if (new := self._now(seen)) is None or _checksum(new) != seen.checksum:
                self._changed[number] = seen

    def _now(self, seen: _Seen) -> TableItem | None:
        """None if too little is left of a damaged value to make the row from."""
        item, values = seen.item, self._logged.values
        with suppress(*DAMAGE):
            if seen.digest is None:
                return self._from_log(item)
            node = values.top({"$ref": seen.digest})
            if not isinstance(item, TableCheckpoint):
                return item._replace(value=values.typed(node[0]))
            read = values.typed if isinstance(item.checkpoint, Typed) else values.read
            metadata = values.read(node["metadata"])
            return item._replace(checkpoint=read(node["checkpoint"]), metadata=metadata)
        return None

    def rewrite(self, txn: Txn) -> Op[None]:
        for seen in self._changed.values():
            new = self._now(seen)
            yield [*txn.take(), txn.tables.update(new) if new else txn.tables.remove(seen.item)]


def _checksum(item: TableItem) -> bytes:
    checksum = hashlib.sha256()
    for part in item[3:] if isinstance(item, TableCheckpoint) else [item.value]:
        checksum.update(part.data if isinstance(part, Typed) else json.dumps(part).encode())
    return checksum.digest()
