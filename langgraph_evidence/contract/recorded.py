"""Recorded runs against a contract, on every branch: what ran on a fork has still happened."""

from __future__ import annotations

from collections.abc import Iterator

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy_place import quote
from langgraph_evidence.contract.findings import Findings
from langgraph_evidence.contract.paths import Paths, Shape
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import handoff, steps
from langgraph_evidence.history.contract import Contract, Node
from langgraph_evidence.history.steps import Step, StepTree, Task
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.record.channels import START, is_internal, root_task
from langgraph_evidence.record.rows import Row


def check_ledger(ledger: Ledger, contract: Contract, found: Findings) -> int:
    """Returns the number of threads that were checked."""
    session = ledger._session
    paths, checked = Paths(Shape.of(contract), contract), 0
    for thread in session.threads():
        try:
            with steps.of_thread(session, thread) as tree:
                if not tree.of_graph(contract.graph):
                    continue
                _check_thread(tree, contract, paths, found)
        except EvidenceError as error:
            found.problems.append(f"thread {thread!r} cannot be checked: {error}")
        checked += 1
    if not checked:
        found.unknown.append("how the graph ran: the log has no thread of it")
    return checked


def _check_thread(tree: StepTree, contract: Contract, paths: Paths, found: Findings) -> None:
    problems = [*_task_problems(tree, contract), *_gate_problems(tree, contract, paths)]
    problems += _rule_problems(tree, contract)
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


def _gate_problems(tree: StepTree, contract: Contract, paths: Paths) -> Iterator[tuple[Row, str]]:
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
            if task.node in gated:
                yield from _unguarded(task, gated[task.node], earlier, spent)
            for name in gated.keys() & paths.before.get(task.node, set()):
                if name not in step.ran:
                    yield task.row, _bypassed(f"{task.node} ran though {name} had not", gated[name])
        if step.how == "edit" and step.parent:
            new = set(step.next) - set(step.parent.next)
            for name in sorted(gated.keys() & set(step.parent.next) - set(step.next)):
                if new <= set(gated[name].next):
                    yield step.row, _bypassed(f"update_state skipped {name}", gated[name])


def _rule_problems(tree: StepTree, contract: Contract) -> Iterator[tuple[Row, str]]:
    """This goes by the requests, because an action has run even if its task never finished."""
    gated = {name: node for name, node in contract.nodes.items() if node.gate}
    for task_name, cases in tree.cases.items():
        for case in (case for case in cases if case.passes):
            holder, rule = root_task(task_name)[0], case.header.rule
            own = [node for node in gated.values() if node.gate == case.header.name]
            own = [gated[holder]] if holder in gated and gated[holder] in own else own
            if any(node.weaker(rule.band) and rule.name not in node.except_rules for node in own):
                by = f"the {rule.band} rule {quote(rule.name or '')}"
                yield case.passes[0], f"{holder} was let through unsigned, by {by}"
            for lack in sorted({lack for node in own for lack in node.lacks(rule)}):
                yield case.passes[0], f"{holder} was let through under a weaker rule: {lack}"


def _bypassed(how: str, node: Node) -> str:
    return f"{how}, so the thread went round the gate {quote(node.gate or '')}"


def _unguarded(
    task: Task, node: Node, earlier: dict[str, tuple[Step, Case]], spent: set[str]
) -> Iterator[tuple[Row, str]]:
    """A task's gate must be in the task or earlier on its branch, and one pass covers one task."""
    gate = node.gate or ""
    if own := [case for case in task.cases if case.header.name == gate and case.used]:
        spent.update(case.id for case in own)
        return
    step, case = earlier.get(gate, (None, None))
    if step is None or case is None or not case.passes or case.id in spent:
        yield task.row, f"{task.node} ran without its gate {quote(gate)}"
        return
    spent.add(case.id)
    for key in node.requires.state:
        if (change := task.started_from.last_change.get(key)) and change.depth > step.depth:
            yield task.row, f"{task.node} ran, but {key} changed after {quote(gate)} passed"
