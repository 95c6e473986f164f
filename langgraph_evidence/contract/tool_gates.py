"""Recorded tool calls against the gates that a contract names for their node.

A node's `gates` say which tools they guard. Its plain `gate` does not, so that is learnt from the
whole log: the tool of that name, and any that has met the gate. The report therefore comes last.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from langgraph_evidence.approval.policy_place import quote
from langgraph_evidence.contract.findings import Findings
from langgraph_evidence.history.contract import Contract
from langgraph_evidence.history.tool_calls import ToolCall, ToolCalls
from langgraph_evidence.record.channels import root_task


class _Miss(NamedTuple):
    """A call that did not meet one of its node's gates, which may or may not guard its tool."""

    thread: str
    seq: int
    tool: str | None
    began: bool | None
    met_another: bool


class ToolGates:
    def __init__(self, contract: Contract) -> None:
        self._nodes = contract.nodes
        self._guarded: defaultdict[tuple[str, str], set[str | None]] = defaultdict(set)
        """By node and gate."""
        self._misses: defaultdict[tuple[str, str], list[_Miss]] = defaultdict(list)
        for name, node in contract.nodes.items():
            self._guarded.update({(name, g): set(one.tools) for g, one in node.gates.items()})

    def add(self, calls: ToolCalls, excused: Container[tuple[str, str | None]]) -> None:
        """`excused` are the tasks that a gate covers as a whole, by node and by id or run."""
        known = {*calls.offered, *(call.tool for call in calls.all)}
        for name, node in self._nodes.items():
            if node.gate and node.gate in known:
                self._guarded[name, node.gate].add(node.gate)
        for call in (call for call in calls.all if call.node in self._nodes):
            node = self._nodes[call.node]
            if root_task(call.task) in excused or (call.node, call.row.run) in excused:
                continue
            if not (node.gates or calls.runs_tools(call.node)):
                continue
            for gate in node.each_gate():
                if _met(call, gate):
                    self._guarded[call.node, gate] |= {call.tool} if node.gate else set()
                elif call.began is not False:
                    miss = _Miss(
                        call.row.thread, call.row.seq, call.tool, call.began, bool(call.cases)
                    )
                    self._misses[call.node, gate].append(miss)

    def report(self, found: Findings) -> None:
        for (node, gate), misses in self._misses.items():
            guarded = self._guarded[node, gate]
            for miss in misses:
                # If no tool is known to have this gate, any that met no gate may have lost it.
                if not (miss.tool in {None, *guarded} if guarded else not miss.met_another):
                    continue
                where = f"thread {miss.thread!r}, row {miss.seq}"
                tool = f"the tool {quote(miss.tool)}" if miss.tool else "a tool"
                says = f"{node} ran {tool} without its gate {quote(gate)}"
                if not guarded:
                    says += "; if that gate is another tool's, name the tool under `gates`"
                if miss.began:
                    found.problems.append(f"{where}: {says}")
                else:
                    found.unknown.append(f"{where}: whether {says}")


def _met(call: ToolCall, gate: str) -> bool:
    """Whether the gate had its say before the call ended, or the call has not got past it."""
    own = [c for c in call.cases if c.header.name == gate and c.opened.seq <= call.row.seq]
    return any(case.used or call.failed or call.began is False for case in own)
