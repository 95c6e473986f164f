"""Comparing LangGraph's tables with what the log says they hold, and restoring them from it.

A team's own job may trim the tables. What is missing is a problem only if the thread needs it to go
on, or if a checkpoint that is left now reads differently.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, cast

from langgraph_evidence.record import pointers
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.checkpoint import is_legible
from langgraph_evidence.record.decode import MissingValue
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.state import (
    Projection,
    TableBlob,
    TableCheckpoint,
    TableItem,
    TableWrite,
)
from langgraph_evidence.store.langgraph_tables import DamagedTables, LangGraphTables
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify.report import Broken


def same_checkpoint(item: TableCheckpoint, logged: TableCheckpoint) -> bool:
    """Whether the two have the same content. Their parents may differ."""
    if isinstance(item.checkpoint, Typed) and repr(item.metadata) == repr(logged.metadata):
        return item.checkpoint == logged.checkpoint  # The usual case, and far quicker.
    return _comparable(item) == _comparable(logged)


def _comparable(item: TableCheckpoint) -> object:
    if isinstance(item.checkpoint, Typed):
        return item.checkpoint, json.dumps(item.metadata)

    # JSONB keeps neither the order of keys nor how a number was spelt.
    def number(text: str) -> Json:
        return (Decimal(text),)

    text = json.dumps([item.checkpoint, item.metadata])
    return json.loads(text, parse_int=number, parse_float=number)


def compare(
    tables: LangGraphTables, logged: Projection, counts: Counter[str], idle: bool
) -> Op[None]:
    """Raises `Broken` for the earliest row that LangGraph's tables contradict.

    Only an `idle` thread, in which no gate waits, may be gone from them altogether.
    """
    found = _Comparison(logged, counts, tables.has_blobs)
    yield from tables.checkpoints(found.checkpoint)
    yield from tables.writes(found.write)
    yield from tables.blobs(found.blob)
    counts["checkpoints"] += len(logged.checkpoints)
    trimmed = found.missing(idle)
    # An extra blob that no logged checkpoint would load belongs to an unrecorded checkpoint.
    for key, seq in logged.versions() if found.extra_blobs else ():
        if key in found.extra_blobs:
            found.unlogged(f"a value of {key[1]!r}", seq)
    if found.earliest:
        raise found.earliest
    counts.update(trimmed)


class _Comparison:
    """Is shown each row of the tables, and can then tell what is `missing`."""

    def __init__(self, logged: Projection, counts: Counter[str], has_blobs: bool) -> None:
        self.logged, self.counts = logged, counts
        self.logged_blobs = logged.blobs() if has_blobs else {}
        self.earliest: Broken | None = None
        # The keys that the tables have.
        self.checkpoints, self.writes = logged.new_map(), logged.new_map()
        self.blobs, self.extra_blobs = logged.new_map(), logged.new_map()
        self.cut_off = logged.new_map()
        """The checkpoints whose parent's id was set to null."""

    def fault(self, seq: int | None, message: str) -> None:
        old = self.earliest
        if old is None or (seq is not None and (old.seq is None or seq < old.seq)):
            self.earliest = Broken(seq, message)

    def unlogged(self, what: str, seq: int | None = None) -> None:
        self.fault(seq, f"LangGraph's tables have {what}, and the log has not")

    def differs(self, what: str, seq: int) -> None:
        self.fault(seq, f"{what} differs in LangGraph's tables")

    def lost(self, seq: int, why: str) -> None:
        self.fault(seq, f"what it recorded is missing from LangGraph's tables, and {why}")

    def _filled(self, item: pointers.Item) -> pointers.Item:
        try:
            return pointers.filled(item, self.logged.values)
        except (pointers.DamagedPointer, MissingValue):
            return item  # As it stands, it differs from the log.

    def checkpoint(self, item: TableCheckpoint) -> None:
        self.checkpoints[key := (item.ns, item.id)] = None
        if self.logged.unrecorded(*key):
            self.counts["unrecorded checkpoints"] += 1
        elif (known := self.logged.checkpoints.get(key)) is None:
            self.unlogged(f"checkpoint {item.id}")
        elif item.parent not in (known.parent, None) or not same_checkpoint(
            self._filled(item), self.logged.checkpoint(key)
        ):
            self.differs(f"checkpoint {item.id}", known.seq)
        elif item.parent != known.parent:
            self.cut_off[key] = known

    def write(self, item: TableWrite) -> None:
        self.writes[key := (item.ns, item.checkpoint, item.task, item.idx)] = None
        what = f"a write to {item.channel!r} after checkpoint {item.checkpoint}"
        if self.logged.unrecorded(item.ns, item.checkpoint):
            return
        if (known := self.logged.writes.get(key)) is None:
            self.unlogged(what)
        elif self._filled(item) != self.logged.write(key):
            self.differs(what, known.seq)

    def blob(self, item: TableBlob) -> None:
        if (known := self.logged_blobs.get(key := (item.ns, item.channel, item.version))) is None:
            if item.value.type != "empty":
                self.extra_blobs[key] = None
            return
        self.blobs[key] = None
        if self._filled(item).value != self.logged.values.typed(known[1]):
            self.differs(f"the value of {item.channel!r}", known[0])

    def missing(self, idle: bool) -> Counter[str]:
        """Notes a fault for what must not be missing, and counts the rest."""
        logged, trimmed = self.logged, Counter[str]()
        whole = idle and not (self.checkpoints or self.writes)
        needed = set() if whole else set(_needed(logged))
        trimmed["trimmed threads"] += whole and bool(logged.checkpoints)
        for key in logged.checkpoints:
            if key in self.checkpoints:
                self._check_blobs(key)
            elif key in needed:
                self.lost(logged.checkpoints[key].seq, "the thread needs it to go on")
            else:
                trimmed["trimmed checkpoints"] += 1
        written_to = logged.new_map()
        for write in logged.writes:
            if write in self.writes or logged.unrecorded(*(key := write[:2])):
                continue
            if not written_to:
                written_to.update((left[:2], None) for left in self.writes)
            if key in needed:
                self.lost(logged.writes[write].seq, "the thread needs it to go on")
            elif key in self.checkpoints and key in written_to:
                self.lost(logged.writes[write].seq, "other writes of its checkpoint are left")
            else:
                trimmed["trimmed writes"] += 1
        for (ns, id), known in self.cut_off.items():
            if (ns, known.parent) in self.checkpoints:
                self.differs(f"checkpoint {id}", known.seq)
        return trimmed

    def _check_blobs(self, key: tuple[str, str]) -> None:
        if len(self.blobs) == len(self.logged_blobs):
            return
        for channel, (version, _) in self.logged.view(key).blobs().items():
            if (blob := (key[0], channel, version)) not in self.blobs:
                self.lost(self.logged_blobs[blob][0], f"checkpoint {key[1]} still uses it")


def _needed(logged: Projection) -> Iterator[tuple[str, str]]:
    """The checkpoints that LangGraph reads, with their writes, when the thread goes on."""
    newest: dict[str, str] = {}
    for ns, id in logged.checkpoints:
        newest[ns] = max(id, newest.get(ns, ""))  # Ids sort by time.
    for ns, id in newest.items():
        parts = ns.split("|")
        # A task's further subgraphs are numbered, as in `node:id|1`. Its first is not around them.
        depths = [depth for depth, part in enumerate(parts) if not (depth and part.isdigit())]
        around = (newest.get("|".join(parts[:depth]), "") for depth in depths)
        # A task's subgraph is over once a graph around it has taken a step. A subgraph with no
        # task's id in its namespace keeps its state, until the thread starts empty again.
        if id >= (max(around) if ":" in ns else logged.began):
            yield from _with_deltas(logged, (ns, id))


def _with_deltas(logged: Projection, key: tuple[str, str]) -> Iterator[tuple[str, str]]:
    """A checkpoint, and its ancestors back to the last snapshot of each `DeltaChannel`."""
    view = logged.view(key)
    pending = view.delta_counters().keys() & view.versions().keys()
    while True:
        yield key
        if pending and is_legible(stored := logged.view(key).channels()):
            pending -= stored.keys()
        parent = (key[0], logged.checkpoints[key].parent or "")
        if not pending or parent >= key or parent not in logged.checkpoints:
            return
        key = parent


def went_on_without(txn: Txn, logged: Projection) -> Op[bool]:
    """Whether the tables have what another saver would leave: more rows, or newer answers."""
    tables, more = DamagedTables(txn.backend, txn.cipher, txn.thread), set[tuple[str, str]]()

    def visit(item: TableWrite) -> None:
        replaceable = item.idx < 0 and not pointers.held_by(item)
        if (key := item[:4]) not in logged.writes or (replaceable and item != logged.write(key)):
            more.add(key[:2])

    yield from txn.query(tables.writes(visit))
    more |= {
        (ns, id) for ns, id, _ in (yield from tables.keys()) if (ns, id) not in logged.checkpoints
    }
    return not all(logged.unrecorded(*key) for key in more)


def replace_pointers(txn: Txn, logged: Projection) -> Op[int]:
    """Only puts content in the place of pointers. Returns how many it has followed."""
    tables, done = DamagedTables(txn.backend, txn.cipher, txn.thread), Counter[str]()

    def visit(item: TableItem) -> Op[None]:
        with suppress(pointers.DamagedPointer, MissingValue):
            if pointers.held_by(item):
                yield [tables.update(pointers.filled(cast(Any, item), logged.values))]
                done["pointers"] += 1

    for scan in (tables.checkpoints, tables.writes, tables.blobs):
        yield from txn.query(scan(visit))
    return done["pointers"]


def restore(txn: Txn, logged: Projection) -> Op[None]:
    """Rewrites LangGraph's tables from the log. What is older than the log stays."""
    tables = txn.tables
    blobs = logged.blobs()
    if logged.horizon:
        keys = (yield from txn.query(tables.keys())) + (yield from txn.query(tables.written_to()))
        for ns, checkpoint in {tuple(key[:2]) for key in keys}:
            if not logged.unrecorded(ns, checkpoint):
                txn.execute(*tables.delete(ns, checkpoint))
        txn.execute(*(tables.delete_blob(*key) for key in dict(logged.versions()) | dict(blobs)))
    else:
        txn.execute(*tables.delete_all())
    for key in logged.checkpoints:
        yield [*txn.take(), tables.insert(logged.checkpoint(key))]
    for write, known in logged.writes.items():
        if logged.unrecorded(*write[:2]):  # The row that is there stays, unless it is a pointer.
            pointer = pointers.to_write(known.data, known.position)
            yield [*txn.take(), tables.fill(logged.write(write), pointer)]
        else:
            yield [*txn.take(), tables.insert(logged.write(write))]
    for blob, (_, node) in blobs.items():
        yield [*txn.take(), tables.insert(TableBlob(*blob, logged.values.typed(node)))]
