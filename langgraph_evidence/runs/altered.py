"""Comparing a checkpoint that has been loaded with the log, before anything is built on it.

`verify` sees an edit to LangGraph's tables only while it is there. The row that is written here
stays after the edit is undone, trimmed or rebuilt away.
"""

from __future__ import annotations

from collections.abc import Sequence

import orjson

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.checkpoint import CheckpointView
from langgraph_evidence.record.decode import references
from langgraph_evidence.record.encode import Encoder, render
from langgraph_evidence.record.state import Projection, TableBlob, TableCheckpoint, TableWrite
from langgraph_evidence.runs import state_rows
from langgraph_evidence.store import read
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify.report import MALFORMED
from langgraph_evidence.verify.tables import same_checkpoint


def note(txn: Txn, ns: str, id: str, run: str | None = None) -> Op[None]:
    """Append a row if the log does not account for this checkpoint, or for the writes after it."""
    try:
        same = yield from _is_logged(txn, ns, id)
    except (EvidenceError, *MALFORMED):  # The log is damaged, so it vouches for nothing.
        same = False
    if not same:
        txn.append("adopted", run=run, ns=ns or None, checkpoint=id, altered=True)


def _is_logged(txn: Txn, ns: str, id: str) -> Op[bool]:
    found = yield from txn.query(txn.tables.checkpoint(ns, id))
    if found is None:  # It has been deleted since.
        return True
    item, blobs, writes = found
    saved, unmatched, missing = None, {_content(write) for write in writes}, False
    present, end, span = {(write.task, write.idx) for write in writes}, txn.seq, 32
    # Backwards, and past the checkpoint's own row if need be: its writes can be saved before it.
    while end > 0 and (saved is None or unmatched):
        rows = yield from read.naming_checkpoint(txn.thread, id, end - span, end)
        for row in reversed(rows):
            if not isinstance(row, kinds.Stored) or (row.ns, row.checkpoint) != (ns, id):
                continue
            if isinstance(row, kinds.Checkpoint):
                saved = saved or row
            elif isinstance(row, kinds.TaskWrites):
                missing |= not present.issuperset((row.task, idx) for idx, _ in row.writes)
                unmatched -= (yield from _written_by(txn, row)) if unmatched else set()
        end, span = end - span, span * 4
    if saved is None:
        return (yield from _is_older_than_log(txn, ns, id))
    # Only the writes of an old checkpoint may be trimmed, and only all of them.
    if unmatched or (missing and (writes or id == (yield from txn.tables.latest(ns)))):
        return False
    return (yield from _has_content(txn, saved, item, blobs))


def _content(write: TableWrite) -> tuple[object, ...]:
    return write.task, write.idx, write.channel, write.value


def _written_by(txn: Txn, row: kinds.TaskWrites) -> Op[set[tuple[object, ...]]]:
    logged = Projection((yield from read.values_of(txn.cipher, [row])).exact)
    logged.apply(row)
    return {_content(logged.write(key)) for key in logged.writes}


def _is_older_than_log(txn: Txn, ns: str, id: str) -> Op[bool]:
    logged = Projection(read.Values().exact)
    for row in (yield from read.all_rows(txn.thread, ["adopted", "deleted", "hold", "erased"])):
        logged.apply(row)
    return logged.unrecorded(ns, id)


def _has_content(
    txn: Txn, saved: kinds.Checkpoint, item: TableCheckpoint, blobs: Sequence[TableBlob]
) -> Op[bool]:
    if (text := txn.encoder.recall(item.ns, saved.data["$ref"])) is not None:
        logged = orjson.loads(text)
    else:
        chain = yield from read.values(txn.cipher, txn.thread, saved.data.values(), _patched)
        logged = chain.exact.top(saved.data)
    # The log need not name a blob that is empty.
    blobs = [b for b in blobs if b.value.type != "empty" or b.channel in logged["blobs"]]
    if _sorted(_encoded(txn.encoder, item, blobs)) == _sorted(logged):
        return True  # Without reading the values, and the next save need not encode them again.
    # Equal content has other digests after an erasure, or when other keys are personal.
    txn.drop_encoded()
    values = yield from read.values(txn.cipher, txn.thread, references(_sorted(logged)))
    view = CheckpointView(values.exact, logged)
    typed = {name: (at, values.exact.typed(node)) for name, (at, node) in view.blobs().items()}
    same = same_checkpoint(item, item._replace(checkpoint=view.stored(), metadata=view.metadata()))
    return same and typed == {blob.channel: (blob.version, blob.value) for blob in blobs}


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
