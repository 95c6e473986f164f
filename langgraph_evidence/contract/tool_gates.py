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
from langgraph_evidence.record import kinds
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
        self._known: set[str | None] = set()
        self._fully_seen: set[str] = set()
        """The nodes that ran in a thread whose record says which tools there were."""
        for name, node in contract.nodes.items():
            self._guarded.update({(name, g): set(one.tools) for g, one in node.gates.items()})

    def add(self, calls: ToolCalls, excused: Container[tuple[str, str | None]]) -> None:
        """`excused` are the tasks that a gate covers as a whole, by node and by id or run."""
        tree = calls.tree
        self._known |= {*calls.offered, *(call.tool for call in calls.all)}
        captured = all(run.capture for run in tree.runs.values())
        if captured and (calls.offered or not tree.rows.of_kind(kinds.Model)):
            self._fully_seen |= {task.node for task in tree.tasks}
        for call in (call for call in calls.all if call.node in self._nodes):
            node = self._nodes[call.node]
            if root_task(call.task) in excused or (call.node, call.row.run) in excused:
                continue
            if not (node.gates or calls.runs_tools(call.node) or call.row.kind == "write"):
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
        for name, declared in self._nodes.items():
            named = {tool for gate in declared.gates.values() for tool in gate.tools}
            for tool in sorted(named - self._known) if name in self._fully_seen else ():
                found.unknown.append(
                    f"whether {name} has a tool {quote(tool)}: none was offered or called"
                )
        for (node, gate), misses in self._misses.items():
            guarded = self._guarded[node, gate]
            if self._nodes[node].gate and gate in self._known:
                guarded.add(gate)
            for miss in misses:
                # If no tool is known to have this gate, any that met no gate may have lost it.
                if not (miss.tool in {None, *guarded} if guarded else not miss.met_another):
                    continue
                where = f"thread {miss.thread!r}, row {miss.seq}"
                what = f"the tool {quote(miss.tool)}" if miss.tool else "a tool"
                says = f"{node} ran {what} without its gate {quote(gate)}"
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
