"""Pruning on Postgres: the statements of LangGraph's saver, and a row that says what they kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langgraph_evidence.checkpoint.recorder import Recorder
from langgraph_evidence.compat import Pruning
from langgraph_evidence.runs.plan import Plan
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op, Sql


def prune(recorder: Recorder, threads: Sequence[str], strategy: str) -> Plan[None]:
    if isinstance(threads, str):
        raise TypeError("thread_ids is one string; pass a list of thread ids")
    pruning = Pruning()
    if strategy not in pruning.strategies:
        raise ValueError(f"Unknown prune strategy: {strategy!r}")
    threads = [str(thread) for thread in threads]
    if strategy == "delete":
        yield from recorder.delete(threads)
    elif threads:
        yield from recorder.writer.ask(_run(pruning.refuse_delta_threads(threads)))
        for thread in threads:
            yield from recorder.writer.write(thread, _prune_thread)


def _prune_thread(txn: Txn) -> Op[None]:
    yield from txn.query(_run(Pruning().keep_latest(txn.thread)))
    kept, written = (yield from txn.tables.keys()), (yield from txn.tables.written_to())
    txn.append("pruned", kept=kept, kept_writes=written)


def _run(statements: Any) -> Op[None]:
    """Turn one of LangGraph's generators of statements into an op."""
    rows, snapshot = None, Pruning().snapshot
    while True:
        try:
            text, params, _ = statements.send(rows)
        except StopIteration:
            return
        # LangGraph's saver takes a snapshot to keep writers out. The thread's lock does that here.
        skipped = text == snapshot
        rows = [] if skipped else (yield [Sql(text, params, native=True, once=True)])
