"""Pointers: what LangGraph's tables hold in place of content that is to be read from the log.

A pointer has a type that no serializer knows, and bytes that are neither msgpack, text nor a
pickle. So a saver that cannot follow it raises an error, and never goes on from other state.
"""

from __future__ import annotations

from typing import TypeVar

import orjson

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import Exact
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.state import TableBlob, TableCheckpoint, TableItem, TableWrite

IN_LOG = "in the evidence log"
LARGE = 1024
"""Content of up to this many bytes stays in LangGraph's tables."""
_MARK = b"\xc1"
Item = TypeVar("Item", TableCheckpoint, TableBlob, TableWrite, TableItem)


class DamagedPointer(EvidenceError):
    def __init__(self) -> None:
        super().__init__("LangGraph's tables point to nothing in the log; run verify, and rebuild")


def to_checkpoint(data: Json) -> Typed:
    """`data` is the reference that a row has under that name."""
    return _pointer(data, "checkpoint")


def to_blob(data: Json, channel: str) -> Typed:
    return _pointer(data, "blobs", channel, 1)


def to_write(data: Json, position: int) -> Typed:
    return _pointer(data, position)


def _pointer(data: Json, *path: str | int) -> Typed:
    return Typed(IN_LOG, _MARK + orjson.dumps([data["$ref"], *path]))


def _parse(pointer: Typed) -> tuple[str, list[Json]]:
    try:
        digest, *path = orjson.loads(pointer.data[len(_MARK) :])
    except (ValueError, TypeError):
        raise DamagedPointer from None
    return str(digest), path


def digest_of(pointer: Typed) -> str:
    """The value at which reading begins."""
    return _parse(pointer)[0]


def follow(pointer: Typed, values: Exact) -> Typed:
    digest, path = _parse(pointer)
    node: Json = {"$ref": digest}
    try:
        for key in path:
            node = values.top(node)[key]
    except (LookupError, TypeError):
        raise DamagedPointer from None
    return values.typed(node)


def content(item: TableItem) -> Typed | None:
    """None for a checkpoint on Postgres, which is JSON and has its larger values in blobs."""
    found = item.checkpoint if isinstance(item, TableCheckpoint) else item.value
    return found if isinstance(found, Typed) else None


def held_by(item: TableItem) -> Typed | None:
    """The pointer that a table's row holds, if it holds one."""
    return found if (found := content(item)) and found.type == IN_LOG else None


def is_large(item: TableItem) -> bool:
    return (found := content(item)) is not None and len(found.data) > LARGE


def filled(item: Item, values: Exact) -> Item:
    """A table's row, with its content in place of a pointer."""
    if (pointer := held_by(item)) is None:
        return item
    if isinstance(item, TableCheckpoint):
        return item._replace(checkpoint=follow(pointer, values))
    return item._replace(value=follow(pointer, values))
