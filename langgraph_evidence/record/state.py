"""The stock tables as a projection of the log: what goes in, and what the rows say is there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import Exact
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.rows import Row

EVERYTHING = "~"
"""A horizon beyond every checkpoint id."""


class StockCheckpoint(NamedTuple):
    ns: str
    id: str
    parent: str | None
    checkpoint: Typed | dict[str, Json]
    """SQLite stores the serializer's bytes. Postgres stores JSON, and larger values as blobs."""
    metadata: Json


class StockBlob(NamedTuple):
    ns: str
    channel: str
    version: str
    value: Typed


class StockWrite(NamedTuple):
    ns: str
    checkpoint: str
    task: str
    idx: int
    path: str
    channel: str
    value: Typed


class LoggedCheckpoint(NamedTuple):
    seq: int
    parent: str | None
    data: Json


class LoggedWrite(NamedTuple):
    seq: int
    path: str
    channel: str
    data: Json
    position: int


@dataclass
class Projection:
    """What one thread's rows put into the stock tables, with the values still unread."""

    values: Exact
    checkpoints: dict[tuple[str, str], LoggedCheckpoint] = field(default_factory=dict)
    writes: dict[tuple[str, str, str, int], LoggedWrite] = field(default_factory=dict)
    horizon: str = ""
    """Checkpoints with a smaller id are from before the thread was adopted."""

    def apply(self, row: Row) -> None:
        fields = row.fields
        ns = fields.get("ns", "")
        if "writes" in fields:
            for position, (idx, channel) in enumerate(fields["writes"]):
                key = (ns, fields["checkpoint"], fields["task"], idx)
                old, conflict = self.writes.get(key), fields.get("conflict")
                if old is None or conflict is not None:
                    path = old.path if old and conflict == "update" else fields.get("path", "")
                    self.writes[key] = LoggedWrite(row.seq, path, channel, fields["data"], position)
        elif row.kind == "checkpoint":
            logged = LoggedCheckpoint(row.seq, fields.get("parent"), fields["data"])
            self.checkpoints[ns, fields["checkpoint"]] = logged
        elif row.kind == "adopted":
            self.horizon = fields.get("horizon", self.horizon)
        elif fields.get("unrecorded") and row.seq == 1:  # Held or erased before any adoption.
            self.horizon = EVERYTHING
        elif row.kind == "deleted":
            self.checkpoints, self.writes, self.horizon = {}, {}, ""
        elif row.kind == "pruned":
            parents = {(ns, kept): parent for ns, kept, parent in fields["kept"]}
            written = {(ns, kept) for ns, kept in fields["kept_writes"]}
            self.checkpoints = {
                key: logged._replace(parent=parents[key])
                for key, logged in self.checkpoints.items()
                if key in parents
            }
            self.writes = {key: item for key, item in self.writes.items() if key[:2] in written}

    def unrecorded(self, ns: str, checkpoint: str) -> bool:
        return checkpoint < self.horizon and (ns, checkpoint) not in self.checkpoints

    def checkpoint(self, key: tuple[str, str]) -> StockCheckpoint:
        logged = self.checkpoints[key]
        document = self.values.top(logged.data)
        read = self.values.read if "blobs" in document else self.values.typed
        metadata = self.values.read(document["metadata"])
        return StockCheckpoint(*key, logged.parent, read(document["checkpoint"]), metadata)

    def write(self, key: tuple[str, str, str, int]) -> StockWrite:
        logged = self.writes[key]
        value = self.values.typed(self.values.top(logged.data)[logged.position])
        return StockWrite(*key, logged.path, logged.channel, value)

    def blobs(self) -> Mapping[tuple[str, str, str], tuple[int, Json]]:
        """Each blob with the row that first stored it: Postgres never replaces one."""
        found: dict[tuple[str, str, str], tuple[int, Json]] = {}
        for (ns, _), logged in self.checkpoints.items():
            for channel, (version, node) in self.values.top(logged.data).get("blobs", {}).items():
                found.setdefault((ns, channel, version), (logged.seq, node))
        return found

    def versions(self) -> Iterator[tuple[tuple[str, str, str], int]]:
        """Every blob that Postgres would look for when it loads a logged checkpoint."""
        for (ns, _), logged in self.checkpoints.items():
            document = self.values.top(logged.data)
            if "blobs" in document:
                for channel, version in document["checkpoint"]["channel_versions"].items():
                    yield (ns, channel, str(version)), logged.seq
