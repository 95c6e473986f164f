"""With `history="log"`, keeping the root graph's newest checkpoint whole in LangGraph's tables.

A run saves pointers. When it ends, its last checkpoint is filled in, so that the next run starts
without reading the log, and the checkpoint that it began with becomes a pointer. After a crash the
newest checkpoint is a pointer too, which is only slower to read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from langgraph_evidence.record import pointers
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.state import TableBlob, TableCheckpoint
from langgraph_evidence.store.log import Txn

_Part = tuple[TableCheckpoint | TableBlob, Typed]
"""A large row of a checkpoint, and the pointer to its content."""


class Head:
    def __init__(self) -> None:
        self._first: list[_Part] = []
        self._last: dict[str | None, _Part] = {}
        """By channel on Postgres. SQLite has the whole checkpoint in one row."""
        self._newest: TableCheckpoint | None = None

    def loaded(self, item: TableCheckpoint, blobs: Sequence[TableBlob], data: Json) -> None:
        """Call only for a checkpoint that agrees with the log, where `data` refers to it."""
        if not item.ns:
            self._first = [
                (_bare(part), pointer) for _, (part, pointer) in _large(item, blobs, data)
            ]

    def saved(self, item: TableCheckpoint, blobs: Sequence[TableBlob], data: Json) -> None:
        """`blobs` are those that came with it."""
        if not item.ns:
            self._newest = item
            for slot, part in _large(item, blobs, data):
                # Postgres keeps the first blob of a version, and so its pointer.
                if slot not in self._last or not self._is_newest(self._last[slot][0]):
                    self._last[slot] = part

    def move(self, txn: Txn) -> None:
        if self._newest is None:
            return
        first, last, tables = self._first, self._last.values(), txn.tables
        txn.execute(*(tables.point(*part) for part in first if not self._is_newest(part[0])))
        txn.execute(*(tables.fill(*part) for part in last if self._is_newest(part[0])))

    def _is_newest(self, part: TableCheckpoint | TableBlob) -> bool:
        assert self._newest is not None
        if isinstance(part, TableCheckpoint):
            return part.id == self._newest.id
        document = self._newest.checkpoint
        assert isinstance(document, dict)
        return str(document["channel_versions"].get(part.channel)) == part.version


def _large(
    item: TableCheckpoint, blobs: Sequence[TableBlob], data: Json
) -> Iterator[tuple[str | None, _Part]]:
    if pointers.is_large(item):
        yield None, (item, pointers.to_checkpoint(data))
    for blob in filter(pointers.is_large, blobs):
        yield blob.channel, (blob, pointers.to_blob(data, blob.channel))


def _bare(part: TableCheckpoint | TableBlob) -> TableCheckpoint | TableBlob:
    """Without its content, which may be erased later."""
    if isinstance(part, TableBlob):
        return part._replace(value=Typed("null", b""))
    return part._replace(checkpoint={}, metadata=None)
