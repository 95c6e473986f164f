"""The one view of a logged checkpoint: where each of its parts is kept.

A `checkpoint` row refers to a document with LangGraph's `checkpoint` and `metadata`. On Postgres
it also has `blobs`: the larger channel values, each with its version. A part that is "unread"
still has its references, so it is cheap to compare however large its value is.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.channels import DELTA_COUNTERS, START
from langgraph_evidence.record.decode import Exact, Reader
from langgraph_evidence.record.encode import Typed

R_co = TypeVar("R_co", bound=Reader, covariant=True)
Deserialize = Callable[[Typed], Any]
_EMPTY_BLOB = {"$opaque": ["empty", ""]}


@dataclass
class CheckpointView(Generic[R_co]):
    values: R_co
    data: Json
    """The `data` of a `checkpoint` row."""

    # For showing a checkpoint. These accept one that is erased, or whose serializer is not legible.

    def channels(self) -> Json:
        """Each channel's value, unread. If they cannot be told apart, a marker or the bytes."""
        top = self.values.top
        if not isinstance(inline := top(self._part("checkpoint", "channel_values")), dict):
            return inline
        blobs = top(self._part("blobs"))
        pairs = {name: top(blob) for name, blob in blobs.items()} if isinstance(blobs, dict) else {}
        return self._members(inline) | {
            name: node for name, (_, node) in pairs.items() if top(node) != _EMPTY_BLOB
        }

    def names_its_channels(self) -> bool:
        """Whether the parts that list the channels can be read."""
        inline, blobs = self._part("checkpoint", "channel_values"), self._part("blobs") or {}
        return is_legible(self.values.top(inline)) and is_legible(self.values.top(blobs))

    def held_inline(self) -> list[str]:
        """The channels whose values are in the checkpoint itself, and not in blobs."""
        inline = self.values.top(self._part("checkpoint", "channel_values"))
        return [*self._members(inline)] if is_legible(inline) else []

    def versions(self) -> dict[str, Json]:
        return self._mapping("checkpoint", "channel_versions")

    def versions_seen(self) -> dict[str, Json]:
        """By node. A node's entry changes each time that it runs."""
        return self._mapping("checkpoint", "versions_seen")

    def delta_counters(self) -> dict[str, Json]:
        """Has an entry for each `DeltaChannel` that is between two snapshots."""
        return self._mapping("metadata", DELTA_COUNTERS)

    def parents(self) -> Json:
        """For a subgraph's checkpoint, the checkpoint of each graph around it, by namespace."""
        return self.values.read(self._part("metadata", "parents"))

    def _mapping(self, *keys: str) -> dict[str, Json]:
        found = self.values.read(self._part(*keys))
        return found if is_legible(found) else {}

    def _part(self, *keys: str) -> Json:
        """The part at these keys, unread, or the marker or the bytes that are met on the way."""
        node = self.data
        for key in keys:
            if not is_legible(node := self.values.top(node)):
                return node
            node = self._members(node).get(key)
        return node

    def _members(self, node: dict[str, Json]) -> dict[str, Json]:
        return dict(self.values.read(node).items()) if "$map" in node else node

    # For restoring a checkpoint. These raise unless the document is as the log writes it.

    def stored(self: CheckpointView[Exact]) -> Typed | dict[str, Json]:
        """The checkpoint as LangGraph's table holds it: bytes on SQLite, and JSON on Postgres."""
        document = self.values.top(self.data)
        read = self.values.read if "blobs" in document else self.values.typed
        return read(document["checkpoint"])

    def metadata(self) -> Json:
        return self.values.read(self.values.top(self.data)["metadata"])

    def blobs(self) -> dict[str, tuple[str, Json]]:
        """The version and the unread value of each channel that Postgres keeps as a blob."""
        blobs = self.values.top(self.data).get("blobs", {})
        return {channel: (version, node) for channel, (version, node) in blobs.items()}

    def blob_versions(self) -> dict[str, Json]:
        """The version of each channel for which Postgres would look for a blob."""
        document = self.values.top(self.data)
        return document["checkpoint"]["channel_versions"] if "blobs" in document else {}

    def load(self: CheckpointView[Exact], deserialize: Deserialize) -> Any:
        """The checkpoint as a saver's `get` would return it."""
        if isinstance(checkpoint := self.stored(), Typed):
            return deserialize(checkpoint)
        blobs = {name: self.values.typed(node) for name, (_, node) in self.blobs().items()}
        loaded = {name: deserialize(blob) for name, blob in blobs.items() if blob.type != "empty"}
        return {**checkpoint, "channel_values": checkpoint["channel_values"] | loaded}

    def load_input(self: CheckpointView[Exact], deserialize: Deserialize) -> Any:
        """What the graph was invoked with, if this checkpoint holds that."""
        return self.load(deserialize)["channel_values"].get(START)


def is_legible(node: Json) -> bool:
    """Whether this is a mapping with named members, and not a marker or a serializer's bytes."""
    return isinstance(node, dict) and "$opaque" not in node


def written_value(values: Reader, data: Json, position: int) -> Json:
    """One of a task's writes, unread. If they were erased together, the marker."""
    writes = values.top(data)
    return writes[position] if isinstance(writes, list) else writes
