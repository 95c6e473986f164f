"""What LangGraph's tables hold, and what a thread's rows say that they should hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.channels import DELTA_COUNTERS
from langgraph_evidence.record.checkpoint import CheckpointView
from langgraph_evidence.record.decode import Exact
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.rows import Row

EVERYTHING = "~"
"""A horizon beyond every checkpoint id."""
NewMap: TypeAlias = Callable[[], MutableMapping[Any, Any]]
"""Makes an empty mapping: `dict`, or for a large thread one that is kept out of memory."""


class TableCheckpoint(NamedTuple):
    ns: str
    id: str
    parent: str | None
    checkpoint: Typed | dict[str, Json]
    """SQLite stores the serializer's bytes. Postgres stores JSON, and larger values as blobs."""
    metadata: Json


class TableBlob(NamedTuple):
    ns: str
    channel: str
    version: str
    value: Typed


class TableWrite(NamedTuple):
    ns: str
    checkpoint: str
    task: str
    idx: int
    path: str
    channel: str
    value: Typed


TableItem: TypeAlias = TableCheckpoint | TableBlob | TableWrite


class LoggedCheckpoint(NamedTuple):
    seq: int
    parent: str | None
    data: Json
    counters: tuple[str, ...] = ()
    """Each `DeltaChannel` for which `prune` has put a counter at zero into the metadata."""

    def as_pruned(self, metadata: Json) -> Json:
        """The metadata as the table has it, given the metadata that was logged."""
        if not self.counters:
            return metadata
        zeros = {channel: [0, 0] for channel in self.counters}
        return {**metadata, DELTA_COUNTERS: {**zeros, **metadata.get(DELTA_COUNTERS, {})}}


class LoggedWrite(NamedTuple):
    seq: int
    path: str
    channel: str
    data: Json
    position: int


@dataclass
class Projection:
    """What one thread's rows put into LangGraph's tables, with the values still unread."""

    values: Exact
    checkpoints: MutableMapping[tuple[str, str], LoggedCheckpoint] = field(init=False)
    writes: MutableMapping[tuple[str, str, str, int], LoggedWrite] = field(init=False)
    pruned: MutableMapping[tuple[str, str], tuple[LoggedCheckpoint, int]] = field(init=False)
    """The checkpoints that `prune` removed, each with the row that says so."""
    horizon: str = ""
    """Checkpoints with a smaller id are from before the thread was adopted."""
    began: str = ""
    """The newest checkpoint with which the thread started empty."""
    new_map: NewMap = dict

    def __post_init__(self) -> None:
        self.checkpoints, self.writes, self.pruned = self.new_map(), self.new_map(), self.new_map()

    def apply(self, row: Row) -> None:
        match row:
            case kinds.TaskWrites():
                for position, (idx, channel) in enumerate(row.writes):
                    key = (row.ns, row.checkpoint, row.task, idx)
                    if (old := self.writes.get(key)) is None or row.conflict is not None:
                        path = old.path if old and row.conflict == "update" else row.path
                        self.writes[key] = LoggedWrite(row.seq, path, channel, row.data, position)
            case kinds.Checkpoint():
                logged = LoggedCheckpoint(row.seq, row.parent, row.data)
                self.checkpoints[row.ns, row.checkpoint] = logged
                if not (row.ns or row.parent):
                    self.began = max(self.began, row.checkpoint)
            case kinds.Adopted() if row.trimmed:
                for key in [key for key in self.writes if key[:2] == (row.ns, row.checkpoint)]:
                    del self.writes[key]
            case kinds.Adopted() if row.horizon is not None:
                self.horizon = row.horizon
            case kinds.Upkeep() if row.unrecorded and row.seq == 1:
                self.horizon = EVERYTHING  # The thread was held or erased before any adoption.
            case kinds.Deleted():
                self.checkpoints, self.writes, self.horizon = self.new_map(), self.new_map(), ""
                self.pruned = self.new_map()
            case kinds.Pruned():
                parents = {(ns, kept): parent for ns, kept, parent in row.kept}
                written = {(ns, kept) for ns, kept in row.kept_writes}
                checkpoints, self.checkpoints = self.checkpoints, self.new_map()
                writes, self.writes = self.writes, self.new_map()
                self.checkpoints.update(
                    (key, logged._replace(parent=parents[key]))
                    for key, logged in checkpoints.items()
                    if key in parents
                )
                gone = (item for item in checkpoints.items() if item[0] not in parents)
                self.pruned.update((key, (logged, row.seq)) for key, logged in gone)
                self.writes.update(item for item in writes.items() if item[0][:2] in written)
                for ns, id, channel in row.counters:
                    if kept := self.checkpoints.get((ns, id)):
                        self.checkpoints[ns, id] = kept._replace(counters=(*kept.counters, channel))

    def unrecorded(self, ns: str, checkpoint: str) -> bool:
        return checkpoint < self.horizon and (ns, checkpoint) not in self.checkpoints

    def view(self, key: tuple[str, str]) -> CheckpointView[Exact]:
        return CheckpointView(self.values, self.checkpoints[key].data)

    def checkpoint(self, key: tuple[str, str]) -> TableCheckpoint:
        logged, view = self.checkpoints[key], self.view(key)
        metadata = logged.as_pruned(view.metadata())
        return TableCheckpoint(*key, logged.parent, view.stored(), metadata)

    def write(self, key: tuple[str, str, str, int]) -> TableWrite:
        logged = self.writes[key]
        value = self.values.typed(self.values.top(logged.data)[logged.position])
        return TableWrite(*key, logged.path, logged.channel, value)

    def blobs(self) -> Mapping[tuple[str, str, str], tuple[int, Json]]:
        """Each blob with the row that first stored it: Postgres never replaces one."""
        found = self.new_map()
        for key in self.checkpoints:
            self.add_blobs(key, found)
        self.add_left_snapshots(found)
        return found

    def add_left_snapshots(self, found: MutableMapping[Any, Any]) -> None:
        """Add the blobs that only a pruned checkpoint's row names.

        `prune` leaves one if a later checkpoint has the channel at the same version. That one's row
        need not name a text that it holds itself, nor in release 0.1.0 a `DeltaChannel`'s snapshot
        or a dropped key. A checkpoint from after the prune may have lost its blob to it.
        """
        wanted = self.new_map()
        for key in self.checkpoints if self.pruned else ():
            view = self.view(key)
            sure = {*view.delta_counters(), *view.held_inline()}
            for channel, version in view.blob_versions().items():
                if (blob := (key[0], channel, str(version))) not in found:
                    since = 0 if channel in sure else self.checkpoints[key].seq
                    wanted[blob] = min(since, wanted.get(blob, since))
        for (ns, _), (logged, pruned_at) in self.pruned.items() if wanted else ():
            for channel, (at, node) in CheckpointView(self.values, logged.data).blobs().items():
                blob = ns, channel, at
                if blob in wanted and wanted[blob] < pruned_at and blob not in found:
                    found[blob] = (logged.seq, node)

    def add_blobs(self, key: tuple[str, str], found: MutableMapping[Any, Any]) -> None:
        seq, _, data, _ = self.checkpoints[key]
        for channel, (version, node) in CheckpointView(self.values, data).blobs().items():
            if (key[0], channel, version) not in found:
                found[key[0], channel, version] = (seq, node)

    def versions(self) -> Iterator[tuple[tuple[str, str, str], int]]:
        """Every blob that Postgres would look for when it loads a logged checkpoint."""
        for key, logged in self.checkpoints.items():
            for channel, version in self.view(key).blob_versions().items():
                yield (key[0], channel, str(version)), logged.seq
