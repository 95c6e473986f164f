"""The rows that repeat what LangGraph's tables hold: checkpoints and the writes of tasks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import groupby

import orjson

from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import SAFE_INTEGER, Json
from langgraph_evidence.record.encode import Encoder, Tree
from langgraph_evidence.record.state import TableBlob, TableCheckpoint, TableWrite
from langgraph_evidence.requests import askers
from langgraph_evidence.store import read
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op


def step_of(metadata: Json) -> int | None:
    step = metadata.get("step") if isinstance(metadata, dict) else None
    return step if type(step) is int and abs(step) <= SAFE_INTEGER else None


def add_checkpoint(
    txn: Txn,
    item: TableCheckpoint,
    blobs: Sequence[TableBlob],
    with_blobs: Collection[str] | None,
    **fields: Json,
) -> Op[kinds.Checkpoint]:
    """`blobs` are its new blobs. `with_blobs` names every channel that has one, if known."""
    tree = document(txn.encoder, item)
    if isinstance(item.checkpoint, dict):
        tree["blobs"] = yield from _blobs(txn, item.ns, item.checkpoint, blobs, with_blobs)
    source = item.metadata.get("source") if isinstance(item.metadata, dict) else None
    row = txn.append(
        "checkpoint",
        item.ns or None,
        ns=item.ns or None,
        checkpoint=item.id,
        parent=item.parent,
        source=source if source in channels.SOURCES else None,
        step=step_of(item.metadata),
        data=orjson.Fragment(txn.encoder.revise(item.ns, tree)),
        **fields,
    )
    assert isinstance(row, kinds.Checkpoint)
    return row


def document(encoder: Encoder, item: TableCheckpoint) -> dict[str, Tree]:
    """What a checkpoint's row refers to, less the blobs."""
    checkpoint = encoder.checkpoint(item.checkpoint)
    return {"checkpoint": checkpoint, "metadata": encoder.tree(item.metadata)}


def blob_text(encoder: Encoder, blob: TableBlob) -> str:
    return f"[{encoder.text(blob.version, flat=True)},{encoder.typed(blob.value, blob.channel)}]"


def _blobs(
    txn: Txn,
    ns: str,
    checkpoint: dict[str, Json],
    new: Sequence[TableBlob],
    with_blobs: Collection[str] | None,
) -> Op[dict[str, Tree]]:
    """Postgres stores a blob once per version. A row names all its blobs, to be readable alone."""
    encoder = txn.encoder
    known = encoder.previous[ns][1].get("blobs", {}) if ns in encoder.previous else {}
    assert isinstance(known, dict)
    fresh = {blob.channel: blob for blob in new}
    versions = {channel: str(v) for channel, v in checkpoint.get("channel_versions", {}).items()}
    if with_blobs is None:
        with_blobs = versions
    elif ns not in encoder.previous:  # Each costs a query, so later rows take these over.
        with_blobs = {*with_blobs, *channels.without_value(checkpoint)}
    found: dict[str, Tree] = {}
    for channel, version in (versions | {blob.channel: blob.version for blob in new}).items():
        if channel in fresh:
            found[channel] = blob_text(encoder, fresh[channel])
        elif str(known.get(channel)).startswith(f"[{encoder.text(version, flat=True)},"):
            found[channel] = known[channel]
        elif channel in with_blobs and (
            value := (yield from txn.query(txn.tables.blob(ns, channel, version)))
        ):
            found[channel] = blob_text(encoder, TableBlob(ns, channel, version, value))
    return found


def add_writes(
    txn: Txn, writes: Sequence[TableWrite], conflict: str | None, node: str | None, **fields: Json
) -> kinds.TaskWrites:
    """One task's writes. The kind says whether it produced, failed, paused or was answered."""
    first, written = writes[0], {write.channel for write in writes}
    if channels.ERROR in written or channels.INTERRUPT in written:
        kind = "error" if channels.ERROR in written else "pause"
    else:
        kind = "answer" if written == {channels.RESUME} else "write"
    texts = [txn.encoder.typed(write.value, write.channel) for write in writes]
    row = txn.append(
        kind,
        node or channels.node_of(first.path),
        ns=first.ns or None,
        checkpoint=first.checkpoint,
        task=first.task,
        path=first.path or None,
        writes=[[write.idx, write.channel] for write in writes],
        conflict=conflict,
        # Only a plain interrupt() keeps answers with its task. A gate takes receipts by id.
        unsigned=(channels.RESUME in written and first.task != channels.NULL_TASK) or None,
        data=txn.refer(f"[{','.join(texts)}]"),
        **fields,
    )
    assert isinstance(row, kinds.TaskWrites)
    return row


def rolled_back_to(txn: Txn) -> Op[str | None]:
    """The checkpoint at which the thread stands, if someone has deleted the newer ones."""
    last = (yield from txn.query(read.last_root_checkpoint(txn.thread))) if txn.seq else None
    if not isinstance(last, kinds.Checkpoint) or "checkpoint" not in last.fields:
        return None
    latest = yield from txn.query(txn.tables.latest())
    return latest if "" < latest < last.checkpoint else None


def adopt(txn: Txn) -> Op[None]:
    """Log the state that LangGraph's own saver left in this thread, if the log does not have it."""
    if (latest := (yield from txn.query(txn.tables.latest()))) in ("", txn.root):
        return
    last = (yield from read.last_root_checkpoint(txn.thread)) if txn.seq else None
    logged = last is not None and "checkpoint" in last.fields  # A `deleted` row names none.
    if logged and isinstance(last, kinds.Checkpoint) and (floor := last.checkpoint):
        if latest <= floor or (yield from read.checkpoint_seq(txn.thread, latest)) is not None:
            return
        txn.append("adopted", checkpoint=latest)
    else:
        floor = yield from _floor(txn, latest)
        txn.append("adopted", checkpoint=latest, horizon=floor)

    def add(item: TableCheckpoint) -> Op[None]:
        # LangGraph keeps a run's `actor` in the metadata. In doubt, the last one has asked.
        named = item.id == latest and isinstance(item.metadata, dict) and item.metadata.get("actor")
        actor = str(named) if named else None
        [item] = yield from txn.query(txn.tables.filled([item]))
        yield from add_checkpoint(txn, item, (), None, adopted=True, actor=txn.value(actor))
        yield from askers.add(txn, actor)

    yield from txn.tables.checkpoints(add, floor)
    writes: list[TableWrite] = []
    yield from txn.tables.writes(writes.append, floor)
    writes = yield from txn.query(txn.tables.filled(writes))
    for _, group in groupby(writes, lambda write: (*write[:3], write.path)):
        add_writes(txn, list(group), "replace", None, adopted=True)


def _floor(txn: Txn, latest: str) -> Op[str]:
    """The oldest checkpoint that the thread's present state depends on."""
    heads = {"": latest}
    for ns, checkpoint, _ in (yield from txn.tables.keys()):
        if ":" not in ns:  # The root graph, or a subgraph that keeps its state between calls.
            heads[ns] = max(checkpoint, heads.get(ns, ""))
    floor = min(heads.values())
    recent: list[Json] = []
    yield from txn.tables.checkpoints(lambda item: recent.append(item.metadata or {}), floor)
    # A DeltaChannel's value is its writes since the last snapshot, wherever that is.
    return "" if any(channels.DELTA_COUNTERS in metadata for metadata in recent) else floor
