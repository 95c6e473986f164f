"""Resuming threads in this process, each with the graph that asked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langgraph_evidence.approval.case import Case
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.gate import waking
from langgraph_evidence.gate.call import find_writer, writer_of
from langgraph_evidence.gate.owner import Candidate
from langgraph_evidence.runs.plan import Plan, Wait
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.store import schema
from langgraph_evidence.store.backend import OnLoop
from langgraph_evidence.worker.threads import NOT_RESUMED


def writer_in(graph: object) -> Writer | None:
    """That of the graph's evidence saver, which need not have a policy yet."""
    return find_writer(getattr(graph, "checkpointer", None))


def is_async(graph: object) -> bool:
    return (writer := writer_in(graph)) is not None and isinstance(writer.session.db, OnLoop)


class Graphs:
    def __init__(self, graphs: Sequence[Any], options_for: waking.OptionsFor | None) -> None:
        writers = [writer for writer in map(writer_in, graphs) if writer]
        if not graphs or len(writers) < len(graphs):
            raise EvidenceError(
                "give the worker one or more compiled graphs, each with an evidence saver as its "
                "checkpointer"
            )
        self.writer = writers[0]
        self.holders: Sequence[Any] = [graph.checkpointer for graph in graphs]
        self._candidates = [Candidate.of(graph) for graph in dict.fromkeys(graphs)]
        self._options = waking.Options(keywords={"durability": "sync"}, options_for=options_for)

    def check(self) -> Plan[None]:
        yield Wait(lambda: None, self._require_async_savers)
        logs = set()
        for saver in self.holders:
            logs.add((yield from writer_of(saver).ask(schema.log_id())))
        if len(logs) > 1:
            raise EvidenceError("these graphs use different databases; run a worker for each")
        if len({saver.policy for saver in self.holders}) > 1:
            raise EvidenceError("these graphs have different policies; one database takes one")

    async def _require_async_savers(self) -> None:
        if not all(is_async(each.graph) for each in self._candidates):
            raise EvidenceError(
                "an async worker needs async savers; for a graph with a sync saver, run another "
                "worker, with run() or run_once()"
            )

    def resume(self, cases: Sequence[Case]) -> Plan[Any]:
        graph = yield from waking.owner_of(self.writer, cases[0], self._candidates)
        if graph is None:
            return NOT_RESUMED
        return (yield from waking.wake(graph, writer_of(graph.checkpointer), cases, self._options))
