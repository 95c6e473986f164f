"""Where a thread went round a gate, by `update_state(as_node=)` or `Command(goto=)`.

A request that was left behind shows it. A contract also shows it where no request had opened.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from langgraph_evidence.approval.case import Case
from langgraph_evidence.history.contract import Contract, Node
from langgraph_evidence.history.paths import Paths
from langgraph_evidence.history.steps import Step, StepTree
from langgraph_evidence.history.tool_calls import ToolCalls
from langgraph_evidence.record import kinds
from langgraph_evidence.record.channels import START, root_task
from langgraph_evidence.record.rows import Row

How = Literal["update_state", "goto", "order"]
"""`order` is a node that ran although a gated one, which must precede it, had not."""


class Bypass(NamedTuple):
    how: How
    step: Step
    row: Row
    node: str
    gate: str
    tool: str | None = None
    case: Case | None = None
    instead: str | None = None
    """For `order`, the node that ran."""

    @property
    def stage(self) -> str:
        return self.tool or self.node


def left_requests(tree: StepTree, calls: ToolCalls) -> Iterator[Bypass]:
    """The requests that an edit went past, although their gate had let nothing through."""
    edits = [(step, step.parent) for step in tree.steps if step.how == "edit" and step.parent]
    at: defaultdict[str, list[Case]] = defaultdict(list)
    for case in (case for cases in tree.cases.values() for case in cases if not case.passes):
        if not isinstance(case.closed, kinds.Replaced):
            for checkpoint in {case.opened.checkpoints[""], case.checkpoints[""]}:
                at[checkpoint].append(case)
    tools = {case.id: call.tool for call in (calls.all if edits else ()) for case in call.cases}
    for step, parent in edits:
        is_command = step.row is not step.checkpoint
        new = set(step.next) - set(parent.next)
        for case in at[parent.checkpoint.checkpoint]:
            node, tool = root_task(case.task)[0], tools.get(case.id)
            # A fork goes back to before the gate said no.
            was_open = not case.stopped or case.stopped.seq > step.row.seq or step.checkpoint.fork
            moved = bool(new) if is_command else node not in step.next
            past = moved and (tool or not _goes_back(parent, new))
            if case.opened.seq < step.row.seq and was_open and past:
                how: How = "goto" if is_command else "update_state"
                yield Bypass(how, step, step.row, node, case.header.name, tool, case)


def _goes_back(step: Step, nodes: set[str]) -> bool:
    """Whether all these nodes have run since the last input, and so lead to the gate again."""
    since = step.ran[START].depth if START in step.ran else 0
    return bool(nodes) and all(n in step.ran and step.ran[n].depth >= since for n in nodes)


def declared(
    tree: StepTree, calls: ToolCalls, contract: Contract, paths: Paths
) -> Iterator[Bypass]:
    """The ways round the gates that a contract names, on every branch."""
    gated = {name: node for name, node in contract.nodes.items() if node.each_gate()}
    seen = set()
    for one in left_requests(tree, calls):
        if one.tool and one.node in gated and one.gate in gated[one.node].each_gate():
            seen.add((one.step, one.gate))
            yield one
    for step in tree.steps:
        for task in step.tasks if not step.row.adopted else ():
            for name in gated.keys() & paths.before.get(task.node, set()):
                if name not in step.ran and (gate := gated[name].gate):
                    yield Bypass("order", step, task.row, name, gate, instead=task.node)
        if step.how == "edit" and step.parent:
            new = set(step.next) - set(step.parent.next)
            for name in sorted(gated.keys() & set(step.parent.next) - set(step.next)):
                if new <= set(gated[name].next):
                    for gate, tool in _due_gates(gated[name], calls.due(step.parent, name)):
                        if (step, gate) not in seen:
                            yield Bypass("update_state", step, step.row, name, gate, tool)


def _due_gates(node: Node, due: list[tuple[str, str]] | None) -> list[tuple[str, str | None]]:
    """Each gate that the node was about to meet, and its tool. `due` are the node's tool calls."""
    if due is None:
        return [(gate, None) for gate in node.each_gate()]
    guarded = {name: gate.tools for name, gate in node.gates.items()}
    tools = dict.fromkeys(tool for _, tool in due)
    return [(g, tool) for g in node.each_gate() for tool in tools if tool in guarded.get(g, [g])]
