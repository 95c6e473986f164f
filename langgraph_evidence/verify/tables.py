"""Holding the stock tables against what the log says they hold, and restoring them from it."""

from __future__ import annotations

import json
from collections import Counter
from decimal import Decimal

from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.state import Projection, StockBlob, StockCheckpoint, StockWrite
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.stock import Stock
from langgraph_evidence.verify.report import Broken


def _normal(item: StockCheckpoint) -> object:
    if isinstance(item.checkpoint, Typed):
        return item.parent, item.checkpoint, json.dumps(item.metadata)

    # JSONB keeps neither the order of keys nor how a number was spelt.
    def number(text: str) -> Json:
        return (Decimal(text),)

    text = json.dumps([item.checkpoint, item.metadata])
    return item.parent, json.loads(text, parse_int=number, parse_float=number)


def compare(stock: Stock, logged: Projection, counts: Counter[str]) -> Op[None]:
    """Raises `Broken` for the earliest row that the stock tables contradict."""
    faults: list[tuple[int | None, str]] = []
    checkpoints, blobs = dict(logged.checkpoints), dict(logged.blobs())
    writes = {key: item for key, item in logged.writes.items() if not logged.unrecorded(*key[:2])}
    extra_blobs = set()

    def checkpoint(item: StockCheckpoint) -> None:
        if logged.unrecorded(item.ns, item.id):
            counts["unrecorded checkpoints"] += 1
        elif (known := checkpoints.pop((item.ns, item.id), None)) is None:
            faults.append(
                (None, f"the stock tables have checkpoint {item.id}, and the log has not")
            )
        elif _normal(item) != _normal(logged.checkpoint((item.ns, item.id))):
            faults.append((known.seq, f"checkpoint {item.id} differs in the stock tables"))

    def write(item: StockWrite) -> None:
        key = (item.ns, item.checkpoint, item.task, item.idx)
        what = f"a write to {item.channel!r} after checkpoint {item.checkpoint}"
        if logged.unrecorded(item.ns, item.checkpoint):
            return
        if (known := writes.pop(key, None)) is None:
            faults.append((None, f"the stock tables have {what}, and the log has not"))
        elif item != logged.write(key):
            faults.append((known.seq, f"{what} differs in the stock tables"))

    def blob(item: StockBlob) -> None:
        if (known := blobs.pop((item.ns, item.channel, item.version), None)) is None:
            if item.value.type != "empty":
                extra_blobs.add((item.ns, item.channel, item.version))
        elif item.value != logged.values.typed(known[1]):
            faults.append((known[0], f"the value of {item.channel!r} differs in the stock tables"))

    yield from stock.checkpoints(checkpoint)
    yield from stock.writes(write)
    yield from stock.blobs(blob)
    counts["checkpoints"] += len(logged.checkpoints)
    gone = [known[0] for left in (checkpoints, writes, blobs) for known in left.values()]
    faults += [(seq, "what it recorded is missing from the stock tables") for seq in gone]
    if extra_blobs:  # One that no logged checkpoint would load belongs to an unrecorded one.
        faults += [
            (seq, f"the stock tables have a value of {key[1]!r}, and the log has not")
            for key, seq in logged.versions()
            if key in extra_blobs
        ]
    if faults:
        seq, message = min(faults, key=lambda fault: (fault[0] is None, fault[0] or 0))
        raise Broken(seq, message)


def restore(txn: Txn, logged: Projection) -> Op[None]:
    """Make the stock tables what the log says, leaving what is older than the log."""
    stock = txn.tables
    blobs = logged.blobs()
    if logged.horizon:
        keys = (yield from txn.query(stock.keys())) + (yield from txn.query(stock.written_to()))
        for ns, checkpoint in {tuple(key[:2]) for key in keys}:
            if not logged.unrecorded(ns, checkpoint):
                txn.execute(*stock.delete(ns, checkpoint))
        txn.execute(*(stock.delete_blob(*key) for key in dict(logged.versions()) | dict(blobs)))
    else:
        txn.execute(*stock.delete_all())
    for key in logged.checkpoints:
        yield [*txn.take(), stock.insert(logged.checkpoint(key))]
    for write in logged.writes:
        if not logged.unrecorded(*write[:2]):
            yield [*txn.take(), stock.insert(logged.write(write))]
    for blob, (_, node) in blobs.items():
        yield [*txn.take(), stock.insert(StockBlob(*blob, logged.values.typed(node)))]
