"""Resuming threads in this process, each with the graph that asked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langgraph_evidence.approval.case import Case
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.gate import waking
from langgraph_evidence.gate.call import writer_of
from langgraph_evidence.gate.owner import Candidate
from langgraph_evidence.runs.plan import Plan
from langgraph_evidence.store import schema
from langgraph_evidence.worker.threads import NOT_RESUMED


class Graphs:
    def __init__(self, graphs: Sequence[Any], options_for: waking.OptionsFor | None) -> None:
        self._candidates = [Candidate.of(graph) for graph in dict.fromkeys(graphs)]
        self._options = waking.Options(options_for=options_for)
        self.writers = [writer_of(graph.checkpointer) for graph in graphs]

    def check(self) -> Plan[None]:
        logs = set()
        for writer in self.writers:
            logs.add((yield from writer.ask(schema.log_id())))
        if len(logs) > 1:
            raise EvidenceError("these graphs use different databases; run a worker for each")

    def resume(self, cases: Sequence[Case]) -> Plan[Any]:
        graph = yield from waking.owner_of(self.writers[0], cases[0], self._candidates)
        if graph is None:
            return NOT_RESUMED
        return (yield from waking.wake(graph, writer_of(graph.checkpointer), cases, self._options))
