"""Recorded runs against a contract, on every branch: what ran on a fork has still happened."""

from __future__ import annotations

from collections.abc import Iterator

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy_place import quote
from langgraph_evidence.contract.findings import Findings
from langgraph_evidence.contract.tool_gates import ToolGates
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import bypasses, handoff, steps
from langgraph_evidence.history.contract import Contract, Node
from langgraph_evidence.history.paths import Paths, Shape
from langgraph_evidence.history.steps import Step, StepTree, Task
from langgraph_evidence.history.tool_calls import ToolCalls
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.record.channels import START, is_internal, root_task
from langgraph_evidence.record.rows import Row


def check_ledger(ledger: Ledger, contract: Contract, found: Findings) -> int:
    """Returns the number of threads that were checked."""
    session = ledger._session
    paths, tool_gates, checked = Paths(Shape.of(contract), contract), ToolGates(contract), 0
    for thread in session.threads():
        try:
            with steps.of_thread(session, thread) as tree:
                if not tree.of_graph(contract.graph):
                    continue
                _check_thread(tree, contract, paths, tool_gates, found)
        except EvidenceError as error:
            found.problems.append(f"thread {thread!r} cannot be checked: {error}")
        checked += 1
    tool_gates.report(found)
    if not checked:
        found.unknown.append("how the graph ran: the log has no thread of it")
    return checked


def _check_thread(
    tree: StepTree, contract: Contract, paths: Paths, tool_gates: ToolGates, found: Findings
) -> None:
    calls, excused = ToolCalls(tree, contract), set[tuple[str, str]]()
    problems = [*_task_problems(tree, contract), *_gate_problems(tree, contract, calls, excused)]
    problems += [*_bypass_problems(tree, contract, calls, paths), *_rule_problems(tree, contract)]
    tool_gates.add(calls, excused)
    for row, message in sorted(problems, key=lambda problem: problem[0].seq):
        found.problems.append(f"thread {tree.thread!r}, row {row.seq}: {message}")
    if gap := next(filter(_unsaved, tree.steps), None):
        found.unknown.append(
            f"thread {tree.thread!r}, row {gap.row.seq}: the steps before it were not saved one by "
            'one (durability="exit", or older than the log), so not all could be checked'
        )


def _unsaved(step: Step) -> bool:
    return step.how == "unrecorded" or any(task.id is None for task in step.tasks)


def _task_problems(tree: StepTree, contract: Contract) -> Iterator[tuple[Row, str]]:
    for task in tree.tasks:
        name, node = task.node, contract.nodes.get(task.node)
        targets = handoff.targets(tree, task) or ()
        if name == START:
            for target in (each for each in targets if each not in list(contract.start)):
                yield task.row, f"{target} ran at the start, which the contract does not allow"
        elif node is not None:
            handed = handoff.of(tree, task, node)
            for target in (each for each in targets if each not in list(node.next)):
                yield task.row, f"{name} led to {target}, which the contract does not allow"
            for item in (item for item in handed.required if item.present is False):
                yield task.row, f"{name} ran without {item.name}"
            for item in (item for item in handed.produced if item.present is False):
                if not task.stopped:
                    yield task.row, f"{name} finished without producing {item.name}"
        elif not is_internal(name):
            yield task.row, f"{task.shown} ran, and the contract has no such node"


def _gate_problems(
    tree: StepTree, contract: Contract, calls: ToolCalls, excused: set[tuple[str, str]]
) -> Iterator[tuple[Row, str]]:
    """A task that runs tool calls is left to `ToolGates`. If a gate that is not a tool's own
    covers the whole task, the task's node and id are added to `excused`."""
    gated = {name: node for name, node in contract.nodes.items() if node.gate}
    spent: set[str] = set()
    passed: dict[Step | None, dict[str, tuple[Step, Case]]] = {None: {}}
    for step in tree.steps:
        earlier = passed[step.parent]
        cases = [case for task in step.tasks for case in task.cases if case.used]
        passed[step] = earlier | {case.header.name: (step, case) for case in cases}
        if step.how == "unrecorded":  # It stands for many steps, whose order is not known.
            earlier = passed[step]
        for task in step.tasks if not step.row.adopted else ():
            if (node := gated.get(task.node)) is None:
                continue
            at, case = _gate_of(task, node, earlier, spent)
            if case is None:
                if not calls.made_by(task):
                    yield task.row, f"{task.node} ran without its gate {quote(node.gate or '')}"
                continue
            if at or not case.opened.call:
                excused.add((task.node, task.id or task.row.run or ""))
            for key in node.requires.state if at else ():
                change = task.started_from.last_change.get(key)
                if at and change and change.depth > at.depth:
                    gate = quote(case.header.name)
                    yield task.row, f"{task.node} ran, but {key} changed after {gate} passed"


def _gate_of(
    task: Task, node: Node, earlier: dict[str, tuple[Step, Case]], spent: set[str]
) -> tuple[Step | None, Case | None]:
    """A task's gate must be in the task or earlier on its branch, and one pass covers one task.

    The step is given only for a gate that is earlier.
    """
    if own := [case for case in task.cases if case.header.name == node.gate and case.used]:
        spent.update(case.id for case in own)
        return None, own[0]
    step, case = earlier.get(node.gate or "", (None, None))
    if case is None or not case.passes or case.id in spent:
        return None, None
    spent.add(case.id)
    return step, case


def _bypass_problems(
    tree: StepTree, contract: Contract, calls: ToolCalls, paths: Paths
) -> Iterator[tuple[Row, str]]:
    for one in bypasses.declared(tree, calls, contract, paths):
        how = {
            "update_state": f"update_state skipped {one.stage}",
            "goto": f"Command(goto=) left {one.stage} waiting",
            "order": f"{one.instead} ran though {one.stage} had not",
        }
        yield one.row, f"{how[one.how]}, so the thread went round the gate {quote(one.gate)}"


def _rule_problems(tree: StepTree, contract: Contract) -> Iterator[tuple[Row, str]]:
    """This goes by the requests, because an action has run even if its task never finished."""
    gates = {name: node.each_gate() for name, node in contract.nodes.items()}
    for task_name, cases in tree.cases.items():
        for case in (case for case in cases if case.passes):
            holder, gate, rule = root_task(task_name)[0], case.header.name, case.header.rule
            declared = {name: each[gate] for name, each in gates.items() if gate in each}
            own = [declared[holder]] if holder in declared else list(declared.values())
            if case.opened.call:
                holder = f"{gate} in {holder}"
            if any(one.weaker(rule.band) and rule.name not in one.except_rules for one in own):
                by = f"the {rule.band} rule {quote(rule.name or '')}"
                yield case.passes[0], f"{holder} was let through unsigned, by {by}"
            for lack in sorted({lack for one in own for lack in one.lacks(rule)}):
                yield case.passes[0], f"{holder} was let through under a weaker rule: {lack}"
