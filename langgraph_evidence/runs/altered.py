"""Comparing a checkpoint that has been loaded with the log, before anything is built on it.

`verify` sees an edit to LangGraph's tables only while it is there. The row that is written here
stays after the edit is undone, trimmed or rebuilt away.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import orjson

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.channels import DELTA_COUNTERS
from langgraph_evidence.record.checkpoint import CheckpointView
from langgraph_evidence.record.decode import references
from langgraph_evidence.record.encode import Encoder, pack, render
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.state import LoggedCheckpoint, Projection, TableBlob, TableCheckpoint
from langgraph_evidence.runs import state_rows
from langgraph_evidence.runs.head import Head
from langgraph_evidence.store import read
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify.report import MALFORMED
from langgraph_evidence.verify.tables import same_checkpoint


class Origin(NamedTuple):
    """A checkpoint that was loaded."""

    ns: str
    id: str
    root: str
    """The checkpoint of the root graph from which the run or the update began."""


def note(txn: Txn, origin: Origin, head: Head | None, run: str | None = None) -> Op[None]:
    """Append a row unless the checkpoint and the writes after it are as the log has them."""
    try:
        found = yield from _differences(txn, origin, head)
    except (EvidenceError, *MALFORMED):  # The log is damaged, so it vouches for nothing.
        found = {"altered": True}
    if found:
        txn.append("adopted", run=run, ns=origin.ns or None, checkpoint=origin.id, **found)


def _differences(txn: Txn, origin: Origin, head: Head | None) -> Op[dict[str, Json]]:
    key = origin[:2]
    if (found := (yield from txn.query(txn.tables.checkpoint(*key)))) is None:
        return {}  # It has been deleted since.
    item, blobs, writes = found
    rows, end, span = list[Row](), txn.seq, 32
    logged, agree = Projection(read.Values().exact), False
    # Backwards, and past the checkpoint's own row if need be: its writes can be saved before it.
    while end > 0 and not (agree and key in logged.checkpoints):
        rows[:0] = yield from read.about_checkpoint(txn.thread, origin.id, end - span, end)
        logged = yield from _projected(txn, rows, key)
        agree = all(w[:4] in logged.writes and logged.write(w[:4]) == w for w in writes)
        end, span = end - span, span * 4
    if (saved := logged.checkpoints.get(key)) is None:
        return {} if (yield from _is_older_than_log(txn, origin)) else {"altered": True}
    # A `DeltaChannel` is put together from the checkpoints before this one, and their writes.
    deltas = DELTA_COUNTERS in (item.metadata or {})
    agree &= item.parent == saved.parent or not (item.parent or deltas)
    missing = len(logged.writes) > len(writes)
    if missing and (writes or deltas or item.id == (yield from txn.tables.latest(item.ns))):
        agree = False
    if agree:
        document = yield from _document(txn, item.ns, saved.data)
        named = [blob for blob in blobs if blob.channel in document["blobs"]]
        others = [blob for blob in blobs if blob.channel not in document["blobs"]]
        others = [blob for blob in others if not _adds_nothing(blob, item)]
        agree = yield from _has_content(txn, saved, document, item, named)
        agree = agree and (not others or (yield from _logged_earlier(txn, others)))
        if agree and head:
            head.loaded(item, named, saved.data)
    flags = {"altered": not agree, "trimmed": missing and not writes}
    return {name: True for name in flags if flags[name]}


def _projected(txn: Txn, rows: Sequence[Row], key: tuple[str, str]) -> Op[Projection]:
    """What these rows put into the tables at one checkpoint, with the values of its writes."""
    logged = Projection(read.Values().exact)
    for row in rows:
        is_other = isinstance(row, kinds.Stored) and (row.ns, row.checkpoint) != key
        if not (is_other or row.request):
            logged.apply(row)
    digests = {write.data["$ref"] for write in logged.writes.values()}
    logged.values = (yield from read.values(txn.cipher, txn.thread, digests)).exact
    return logged


def _is_older_than_log(txn: Txn, origin: Origin) -> Op[bool]:
    """Adoption logs all that the thread then needs, so only time travel loads anything older."""
    logged = Projection(read.Values().exact)
    for row in (yield from read.all_rows(txn.thread, ["adopted", "deleted", "hold", "erased"])):
        logged.apply(row)
    return max(origin.id, origin.root) < logged.horizon


def _document(txn: Txn, ns: str, data: Json) -> Op[Json]:
    """The outermost level of what a checkpoint's row refers to."""
    if (text := txn.encoder.recall(ns, data["$ref"])) is not None:
        return orjson.loads(text)
    return (yield from read.values(txn.cipher, txn.thread, data.values(), _patched)).exact.top(data)


def _logged_earlier(txn: Txn, blobs: Sequence[TableBlob]) -> Op[bool]:
    """In release 0.1.0, a row did not name the blob of a key that the graph had dropped."""
    logged = Projection((yield from read.sound_values(txn.cipher, txn.thread)).exact)
    for row in (yield from read.all_rows(txn.thread, ["checkpoint"])):
        logged.apply(row)
    known = logged.blobs()
    return all(b[:3] in known and logged.values.typed(known[b[:3]][1]) == b.value for b in blobs)


def _has_content(
    txn: Txn,
    saved: LoggedCheckpoint,
    logged: Json,
    item: TableCheckpoint,
    blobs: Sequence[TableBlob],
) -> Op[bool]:
    if not saved.counters and _sorted(_encoded(txn.encoder, item, blobs)) == _sorted(logged):
        yield from txn.skip_stored_values()
        return True  # Without reading the values, and the next save need not encode them again.
    # Equal content has other digests after an erasure, or when other keys are personal.
    txn.drop_encoded()
    values = yield from read.values(txn.cipher, txn.thread, references(_sorted(logged)))
    view = CheckpointView(values.exact, logged)
    typed = {name: (at, values.exact.typed(node)) for name, (at, node) in view.blobs().items()}
    metadata = saved.as_pruned(view.metadata())
    same = same_checkpoint(item, item._replace(checkpoint=view.stored(), metadata=metadata))
    return same and typed == {blob.channel: (blob.version, blob.value) for blob in blobs}


def _adds_nothing(blob: TableBlob, item: TableCheckpoint) -> bool:
    """Whether it is empty, or repeats the checkpoint's own text for `history="log"` to use."""
    assert isinstance(item.checkpoint, dict)
    text = item.checkpoint["channel_values"].get(blob.channel)
    repeats = isinstance(text, str) and blob.value == ("msgpack", pack(text))
    return repeats or blob.value.type == "empty"


def _patched(body: str) -> list[str]:
    """The value that this one is a patch to, if any."""
    return references(body)[:1] if body.startswith('{"$patch"') else []


def _encoded(encoder: Encoder, item: TableCheckpoint, blobs: Sequence[TableBlob]) -> Json:
    document = state_rows.document(encoder, item)
    if isinstance(item.checkpoint, dict):
        document["blobs"] = {blob.channel: state_rows.blob_text(encoder, blob) for blob in blobs}
    return orjson.loads(render(document))


def _sorted(document: Json) -> str:
    """Postgres gives the keys of JSON back in an order of its own."""
    return orjson.dumps(document, option=orjson.OPT_SORT_KEYS).decode()
