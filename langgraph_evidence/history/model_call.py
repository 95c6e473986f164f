"""One model call, whether or not it led to a gate: a model that declines a customer meets none."""

from __future__ import annotations

import re

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.history.events import event
from langgraph_evidence.history.explain import REACH
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import holds, separate
from langgraph_evidence.store import gate_rows, read, search
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op


def explained(cipher: Cipher, named: str) -> Op[dict[str, Json]]:
    """`named` is a thread's id or a unique prefix, `@`, and the number of a row."""
    prefix, _, seq = named.rpartition("@")
    if not re.fullmatch(r"[0-9]{1,15}", seq := seq.strip()):
        raise EvidenceError("name a model call as THREAD@ROW; `find` and `log` give the row")
    thread = yield from lookup.thread(prefix)
    if (call := (yield from read.row(thread, int(seq)))) is None:
        raise EvidenceError(f"thread {thread!r} has no row {seq}; `log` lists its rows")
    with lookup.readable(thread):
        if call.kind != "model":
            raise (yield from _no_call(call))
        run = yield from gate_rows.run_of(call)
        values = (yield from read.values_of(cipher, [call, *run])).marking
        later = yield from search.after(thread, "request", call.seq, REACH)
        following = yield from search.after(thread, "model", call.seq, 1)
        ids, end = call.fields.get("tool_calls", ()), following[0].seq if following else read.END
        found = {
            "thread": thread,
            "seq": call.seq,
            "run": event(run[0], values) if run else None,
            "model": event(call, values),
            "requests": [
                each.request for each in later if each.fields.get("call") in ids and each.seq < end
            ],
            "next": following[0].seq if following else None,
        }
        return separate(found) if holds(found) else found | {"unproven": []}


def _no_call(row: Row) -> Op[EvidenceError]:
    earlier = yield from search.before(row.thread, "model", row.seq, 1)
    later = yield from search.after(row.thread, "model", row.seq, 1)
    rows = " or ".join(f"row {each.seq}" for each in (*earlier, *later))
    advice = f"try {rows}" if rows else "the thread has none on record"
    return EvidenceError(f"row {row.seq} of thread {row.thread!r} is no model call; {advice}")
