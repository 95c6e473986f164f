"""Why a state key has its value, and which results are older than what they were made from.

docs/reference/reading.md gives the shape of the result, under "Lineage and the grid as data".
"""

from __future__ import annotations

from typing import NamedTuple

from langgraph_evidence.approval.policy_place import quote, suggest
from langgraph_evidence.approval.show import listed, visible
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.contract import Contract, Node, Thing
from langgraph_evidence.history.steps import Step, StepTree
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.channels import START
from langgraph_evidence.record.decode import Legible, tag_of
from langgraph_evidence.record.encode import LONG_LIST
from langgraph_evidence.record.unproven import Unproven, separate


class _Cause(NamedTuple):
    """What happened on a step's branch that could make a node run again."""

    input_depth: int = 0
    """The depth of the last input or manual edit."""
    rejection_depth: int = -1
    rejection: kinds.Receipt | None = None
    """The last receipt that stopped a gate."""


def why(tree: StepTree, key: str, contract: Contract | None) -> dict[str, Json]:
    """A write that leaves the value as it was makes no version."""
    steps = [step for step in tree.steps if key in step.changed]
    if not steps:
        changes = (change for step in tree.steps for change in step.changed.items())
        known = {name for name, node in changes if not isinstance(node, Unproven)}
        hint = suggest(key, known) if known else "it has no state on record"
        raise EvidenceError(f"thread {tree.thread!r} never set {quote(key)}; {hint}")
    current = tree.current
    versions: dict[Step, dict[str, Json]] = {}
    causes, last_child = _causes(tree), dict[int | None, dict[str, Json]]()
    for number, step in enumerate(steps, 1):
        older = step.parent and step.parent.last_change.get(key)
        replaces = versions[older]["number"] if older else None
        version = versions[step] = {"number": number, "seq": step.row.seq, "time": step.row.time}
        version |= {"status": "current" if step in current else "abandoned", "replaces": replaces}
        version |= {"superseded_by": None, **_reason(tree, step, key, causes[step])}
        version |= _value(tree.values, step, older, key)
        if older and (step in current or older not in current):
            versions[older]["superseded_by"] = number
            versions[older]["status"] = "superseded" if older in current else "abandoned"
        if sibling := last_child.get(replaces):  # Both replace one version, so this is a fork.
            sibling["superseded_by"] = sibling["superseded_by"] or number
            if version["reason"] in ("computed", "recomputed", "rework"):
                version["reason"] = "fork"
        last_child[replaces] = version
    found = None if contract is None else stale(tree, contract)
    found = found and [item for item in found if key in (*item["outputs"], *item["inputs"])]
    lineage = {"thread": tree.thread, "key": key, "versions": [*versions.values()], "stale": found}
    return separate(lineage)


def _causes(tree: StepTree) -> dict[Step, _Cause]:
    found: dict[Step, _Cause] = {}
    for step in tree.steps:
        cause = found[step.parent] if step.parent else _Cause()
        if step.of(START) or (step.how == "edit" and step.changed):
            cause = cause._replace(input_depth=step.depth)
        for case in (case for task in step.tasks for case in task.cases):
            if case.stopped and case.receipts:
                cause = cause._replace(rejection_depth=step.depth, rejection=case.receipts[-1])
        found[step] = cause
    return found


def _reason(tree: StepTree, step: Step, key: str, cause: _Cause) -> dict[str, Json]:
    nodes = [task.node for task in step.tasks if key in dict(task.writes)]
    nodes = sorted(set(nodes or [task.node for task in step.tasks if task.id is None]))
    run = tree.runs.get(step.row.run or "")
    by: kinds.Checkpoint | kinds.Run | kinds.Receipt | None = None
    if step.how == "edit":
        by = step.checkpoint if step.row is step.checkpoint else run
        reason = "fork" if by is step.checkpoint and step.checkpoint.fork else "manual_update"
    elif step.how != "tasks" or step.parent is None or not nodes:
        reason, nodes = "unrecorded", []
    elif nodes == [START]:
        reason, nodes, by = "new_input", [], run
    else:
        earlier = max(step.parent.ran[n].depth if n in step.parent.ran else -1 for n in nodes)
        reason = "recomputed" if earlier <= cause.input_depth else "rework"
        if key not in step.parent.last_change:
            reason = "computed"
        elif 0 <= earlier <= cause.rejection_depth < step.depth:
            reason, by = "rework", cause.rejection
    actor = by.approver if isinstance(by, kinds.Receipt) else tree.values.read(by and by.actor)
    words = tree.values.read(by and by.reason)
    doubted = {task.node for task in step.tasks if task.unproven}
    named = [Unproven(node) if node in doubted else node for node in nodes]
    return {"reason": reason, "nodes": named, "actor": actor, "words": words}


def _value(values: Legible, step: Step, older: Step | None, key: str) -> dict[str, Json]:
    node = step.changed[key]
    if key not in step.values:
        return {"form": "written", "value": values.read(node)}
    # Each version of a growing list in full would take quadratic time and space.
    added = _added(values, older.values.get(key), node) if older else []
    return {"form": "added" if added else "whole", "value": values.read(added or node)}


def _added(values: Legible, old: Json, new: Json) -> list[Json]:
    """The items that a long list gained at its end, or none if it changed in any other way.

    Mostly the two share all but their last items, and then the rest need not be opened.
    """
    before, after = values.top(old), values.top(new)
    is_cut = tag_of(after) == "$join"
    if not (is_cut or (type(after) is list and len(after) > LONG_LIST and any(map(tag_of, after)))):
        return []
    if is_cut and tag_of(before) == "$join" and before["$join"][0] == after["$join"][0]:
        kept, items = before["$join"][1], after["$join"][1]
    else:
        kept, items = values.items(before) or None, values.items(after) or []
    return items[len(kept) :] if kept is not None and items[: len(kept)] == kept else []


def stale(tree: StepTree, contract: Contract) -> list[dict[str, Json]]:
    """The nodes whose results rest on something that has changed since, in the order they ran."""
    if (head := tree.head) is None or not tree.of_graph(contract.graph):
        return []
    ran = sorted(
        (name for name in head.ran if name in contract.nodes), key=lambda n: head.ran[n].depth
    )
    newest: dict[Thing, Step] = {("state", key): step for key, step in head.last_change.items()}
    for name in ran:  # Of a store or a file, the log shows only that the node producing it ran.
        made = contract.nodes[name].produces.each()
        newest |= {thing: head.ran[name] for thing in made if thing[0] != "state"}
    found, outdated = [], set[Thing]()
    for name in ran:
        node, step = contract.nodes[name], head.ran[name]
        if all(task.stopped for task in step.of(name)):
            continue
        inputs = [thing for thing in node.requires.each() if thing not in node.produces.each()]
        newer = [thing for thing in inputs if thing in newest and _missed(step, newest[thing])]
        depth = max((newest[thing].depth for thing in newer), default=0)
        behind = [thing for thing in inputs if thing in outdated and thing not in newer]
        # An output is not stale if someone has set it by hand, with or after the changed input.
        outputs = [
            thing
            for thing in node.produces.each()
            if (at := newest.get(thing, step)).depth <= step.depth or (newer and at.depth < depth)
        ]
        if (newer or behind) and (outputs or node.each_gate() or not node.produces.each()):
            outdated.update(outputs)
            found.append(_stale_entry(name, node, step, outputs, newer, behind))
    return found


def _missed(run: Step, change: Step) -> bool:
    """Whether a node ran without seeing a change. Nodes of one step miss each other's writes."""
    return change.depth > run.depth or (change is run and run.how == "tasks")


def _stale_entry(
    name: str, node: Node, step: Step, outputs: list[Thing], newer: list[Thing], behind: list[Thing]
) -> dict[str, Json]:
    made, changed, old = ([name for _, name in things] for things in (outputs, newer, behind))
    title = node.label or name
    if changed:
        text = f"{listed(changed)} changed after {title} ran"
    else:
        text = f"{title} used {listed(old)}, which {'is' if len(old) == 1 else 'are'} stale"
    text += f", so {listed(made)} {'is' if len(made) == 1 else 'are'} stale" if made else ""
    gated = bool(node.each_gate())
    advice = f"{title} cannot be undone: check what it did" if gated else f"run {title} again"
    return {
        "node": name,
        "outputs": made,
        "inputs": changed + old,
        "seq": step.of(name)[-1].row.seq,
        "irreversible": gated,
        "text": visible(f"{text}; {advice}."),
    }
