"""Finding the parts of a stored checkpoint, without reading the values in them."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import Legible
from langgraph_evidence.record.rows import Row

COUNTERS = "counters_since_delta_snapshot"
"""The key in LangGraph's metadata that names each `DeltaChannel` between snapshots."""
_NO_BLOB = {"$opaque": ["empty", ""]}


def part_of(values: Legible, node: Json, *keys: str) -> Json:
    """A part of a value, still unread. Where the way ends in a marker or in bytes, that."""
    for key in keys:
        node = values.top(node)
        if not isinstance(node, dict) or "$opaque" in node:
            return node
        node = dict(members_of(values, node)).get(key)
    return node


def members_of(values: Legible, node: dict[str, Json]) -> Iterable[tuple[str, Json]]:
    return node.items() if "$map" not in node else values.read(node).items()


def channels_of(values: Legible, saved: Row) -> Json:
    """Each channel's value, still unread. Postgres keeps all but the smallest as blobs."""
    inline = values.top(part_of(values, saved.fields["data"], "checkpoint", "channel_values"))
    if not isinstance(inline, dict):
        return inline
    blobs = values.top(part_of(values, saved.fields["data"], "blobs"))
    stored = [(n, values.top(blob)) for n, blob in blobs.items()] if isinstance(blobs, dict) else []
    return dict(members_of(values, inline)) | {
        name: node for name, (_, node) in stored if values.top(node) != _NO_BLOB
    }
