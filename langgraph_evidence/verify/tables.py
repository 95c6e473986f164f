"""Comparing LangGraph's tables with what the log says they hold, and restoring them from it."""

from __future__ import annotations

import json
from collections import Counter
from decimal import Decimal

from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.state import Projection, TableBlob, TableCheckpoint, TableWrite
from langgraph_evidence.store.langgraph_tables import LangGraphTables
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify.report import Broken


def _comparable(item: TableCheckpoint) -> object:
    if isinstance(item.checkpoint, Typed):
        return item.parent, item.checkpoint, json.dumps(item.metadata)

    # JSONB keeps neither the order of keys nor how a number was spelt.
    def number(text: str) -> Json:
        return (Decimal(text),)

    text = json.dumps([item.checkpoint, item.metadata])
    return item.parent, json.loads(text, parse_int=number, parse_float=number)


def compare(tables: LangGraphTables, logged: Projection, counts: Counter[str]) -> Op[None]:
    """Raises `Broken` for the earliest row that LangGraph's tables contradict."""
    faults: list[tuple[int | None, str]] = []
    checkpoints, blobs = dict(logged.checkpoints), dict(logged.blobs())
    writes = {key: item for key, item in logged.writes.items() if not logged.unrecorded(*key[:2])}
    extra_blobs = set()

    def unlogged(what: str, seq: int | None = None) -> None:
        faults.append((seq, f"LangGraph's tables have {what}, and the log has not"))

    def differs(what: str, seq: int) -> None:
        faults.append((seq, f"{what} differs in LangGraph's tables"))

    def checkpoint(item: TableCheckpoint) -> None:
        if logged.unrecorded(item.ns, item.id):
            counts["unrecorded checkpoints"] += 1
        elif (known := checkpoints.pop((item.ns, item.id), None)) is None:
            unlogged(f"checkpoint {item.id}")
        elif _comparable(item) != _comparable(logged.checkpoint((item.ns, item.id))):
            differs(f"checkpoint {item.id}", known.seq)

    def write(item: TableWrite) -> None:
        key = (item.ns, item.checkpoint, item.task, item.idx)
        what = f"a write to {item.channel!r} after checkpoint {item.checkpoint}"
        if logged.unrecorded(item.ns, item.checkpoint):
            return
        if (known := writes.pop(key, None)) is None:
            unlogged(what)
        elif item != logged.write(key):
            differs(what, known.seq)

    def blob(item: TableBlob) -> None:
        if (known := blobs.pop((item.ns, item.channel, item.version), None)) is None:
            if item.value.type != "empty":
                extra_blobs.add((item.ns, item.channel, item.version))
        elif item.value != logged.values.typed(known[1]):
            differs(f"the value of {item.channel!r}", known[0])

    yield from tables.checkpoints(checkpoint)
    yield from tables.writes(write)
    yield from tables.blobs(blob)
    counts["checkpoints"] += len(logged.checkpoints)
    gone = [known[0] for left in (checkpoints, writes, blobs) for known in left.values()]
    faults += [(seq, "what it recorded is missing from LangGraph's tables") for seq in gone]
    # An extra blob that no logged checkpoint would load belongs to an unrecorded checkpoint.
    for key, seq in logged.versions() if extra_blobs else ():
        if key in extra_blobs:
            unlogged(f"a value of {key[1]!r}", seq)
    if faults:
        raise Broken(*min(faults, key=lambda fault: (fault[0] is None, fault[0] or 0)))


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
    for write in logged.writes:
        if not logged.unrecorded(*write[:2]):
            yield [*txn.take(), tables.insert(logged.write(write))]
    for blob, (_, node) in blobs.items():
        yield [*txn.take(), tables.insert(TableBlob(*blob, logged.values.typed(node)))]
