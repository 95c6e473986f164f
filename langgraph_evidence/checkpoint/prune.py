"""Pruning on Postgres: the stock saver's own statements, and a row that says what they kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langgraph.checkpoint.postgres import base

from langgraph_evidence.checkpoint.recorder import Recorder
from langgraph_evidence.compat import private
from langgraph_evidence.runs.plan import Plan
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op, Sql


def prune(recorder: Recorder, threads: Sequence[str], strategy: str) -> Plan[None]:
    if isinstance(threads, str):
        raise TypeError("thread_ids is one string; pass a list of thread ids")
    for name in ("PRUNE_STRATEGIES", "PRUNE_SNAPSHOT_SQL", "_refuse_delta_threads", "_keep_latest"):
        private(base, name)
    if strategy not in base.PRUNE_STRATEGIES:
        raise ValueError(f"Unknown prune strategy: {strategy!r}")
    threads = [str(thread) for thread in threads]
    if strategy == "delete":
        yield from recorder.delete(threads)
    elif threads:
        yield from recorder.ask(_run(base._refuse_delta_threads(threads)))
        for thread in threads:
            yield from recorder.write(thread, None, _keep_latest)


def _keep_latest(txn: Txn) -> Op[None]:
    stock = txn.tables
    yield from txn.query(_run(base._keep_latest(txn.thread)))
    kept, written = (yield from stock.keys()), (yield from stock.written_to())
    txn.append("pruned", kept=kept, kept_writes=written)


def _run(statements: Any) -> Op[None]:
    rows = None
    while True:
        try:
            text, params, _ = statements.send(rows)
        except StopIteration:
            return
        # The thread's lock keeps writers out, which is what the stock saver wants a snapshot for.
        skipped = text == base.PRUNE_SNAPSHOT_SQL
        rows = [] if skipped else (yield [Sql(text, params, stock=True, once=True)])
