"""Why a state key has its value, and which results are older than what they were made from.

    thread, key
    versions    [version], oldest first. A write that leaves the value as it was is none
    stale       [stale] that concern the key, or null without a contract
    unproven    paths, if there is any such text

A version has

    number, seq, time
    status          `current`, `superseded`, or `abandoned`: on a branch that the thread has left
    replaces        the number of the version before it on its own branch, or null
    superseded_by   the number of the version that took its place, or null
    reason          new_input, computed, recomputed, rework, manual_update or fork
    nodes, actor    the nodes that wrote it; who edited, gave the input or asked for the rework
    words           that person's reason
    form, value     `whole`; `added`, the items that a list gained; or `written`, a list of writes
                    that only the application's reducer can make a value of

A stale entry has node (to run again), outputs, inputs (those that are newer, or stale themselves),
seq (the node's last row), irreversible and text.
"""

from __future__ import annotations

from langgraph_evidence.approval.policy_place import quote, suggest
from langgraph_evidence.approval.show import listed, visible
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.contract import Contract, Node, Thing
from langgraph_evidence.history.steps import Step, Trail
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.channels import START
from langgraph_evidence.record.decode import Legible, tag_of
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Unproven, separate


def why(trail: Trail, key: str, contract: Contract | None) -> dict[str, Json]:
    steps = [step for step in trail.steps if key in step.changed]
    if not steps:
        changes = (change for step in trail.steps for change in step.changed.items())
        known = {name for name, node in changes if not isinstance(node, Unproven)}
        hint = suggest(key, known) if known else "it has no state on record"
        raise EvidenceError(f"thread {trail.thread!r} never set {quote(key)}; {hint}")
    live, step = set(), trail.head
    while step:
        live.add(step)
        step = step.parent
    versions: dict[Step, dict[str, Json]] = {}
    causes, last_child = _causes(trail), dict[int | None, dict[str, Json]]()
    for number, step in enumerate(steps, 1):
        older = step.parent and step.parent.since.get(key)
        replaces = versions[older]["number"] if older else None
        version = versions[step] = {"number": number, "seq": step.row.seq, "time": step.row.time}
        version |= {"status": "current" if step in live else "abandoned", "replaces": replaces}
        version |= {"superseded_by": None, **_reason(trail, step, key, causes[step])}
        version |= _value(trail.values, step, older, key)
        if older and (step in live or older not in live):
            versions[older]["superseded_by"] = number
            versions[older]["status"] = "superseded" if older in live else "abandoned"
        if sibling := last_child.get(replaces):  # Two versions of one origin: this is the fork's.
            sibling["superseded_by"] = sibling["superseded_by"] or number
            if version["reason"] in ("computed", "recomputed", "rework"):
                version["reason"] = "fork"
        last_child[replaces] = version
    found = None if contract is None else stale(trail, contract)
    found = found and [item for item in found if key in (*item["outputs"], *item["inputs"])]
    told = {"thread": trail.thread, "key": key, "versions": [*versions.values()], "stale": found}
    return separate(told)


def _causes(trail: Trail) -> dict[Step, tuple[int, tuple[int, Row] | None]]:
    """For each step: how deep the last input or edit lies, and the last receipt that sent back."""
    found: dict[Step, tuple[int, tuple[int, Row] | None]] = {}
    for step in trail.steps:
        outside, sent_back = found[step.parent] if step.parent else (0, None)
        if step.of(START) or (step.how == "edit" and step.changed):
            outside = step.depth
        for case in (case for task in step.tasks for case in task.cases):
            if case.stopped and case.receipts:
                sent_back = (step.depth, case.receipts[-1])
        found[step] = (outside, sent_back)
    return found


def _reason(
    trail: Trail, step: Step, key: str, cause: tuple[int, tuple[int, Row] | None]
) -> dict[str, Json]:
    nodes = [task.node for task in step.tasks if key in dict(task.writes)]
    nodes = sorted(set(nodes or [task.node for task in step.tasks if task.id is None]))
    run, by = trail.runs.get(step.row.fields.get("run")), None
    if step.how == "edit":
        reason = "fork" if "fork" in step.row.fields else "manual_update"
        by = step.row if step.row.kind == "checkpoint" else run
    elif step.how != "tasks" or step.parent is None or not nodes:
        reason, nodes = "unrecorded", []
    elif nodes == [START]:
        reason, nodes, by = "new_input", [], run
    else:
        outside, sent_back = cause
        earlier = max(step.parent.ran[n].depth if n in step.parent.ran else -1 for n in nodes)
        reason = "recomputed" if earlier <= outside else "rework"
        if key not in step.parent.since:
            reason = "computed"
        elif sent_back and 0 <= earlier <= sent_back[0] < step.depth:
            reason, by = "rework", sent_back[1]
    who = by.fields if by else {}
    actor = who.get("approver") or trail.values.read(who.get("actor"))
    words = trail.values.read(who.get("reason"))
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


def _added(values: Legible, old: Json, link: Json) -> list[Json]:
    """What a long list gained at its end. The items of its last link may since have been moved."""
    top = values.top(old)
    shared, tail = top["$join"] if tag_of(top) == "$join" else (old, [])
    links = []
    while tag_of(top := values.top(link)) == "$join":
        link, items = top["$join"]
        links.append(items)
        if link in (old, shared):
            items = [item for items in reversed(links) for item in items]
            kept: list[Json] = [] if link == old else tail
            return items[len(kept) :] if items[: len(kept)] == kept else []
    return []


def stale(trail: Trail, contract: Contract) -> list[dict[str, Json]]:
    """The nodes whose results rest on something that has changed since, in the order they ran."""
    if (head := trail.head) is None or not trail.of_graph(contract.graph):
        return []
    ran = sorted(
        (name for name in head.ran if name in contract.nodes), key=lambda n: head.ran[n].depth
    )
    newest: dict[Thing, Step] = {("state", key): step for key, step in head.since.items()}
    for name in ran:  # The log cannot see into a store or a file, only that their maker ran.
        made = contract.nodes[name].produces.each()
        newest |= {thing: head.ran[name] for thing in made if thing[0] != "state"}
    found, tainted = [], set[Thing]()
    for name in ran:
        node, step = contract.nodes[name], head.ran[name]
        if all(task.stopped for task in step.of(name)):
            continue
        inputs = [thing for thing in node.requires.each() if thing not in node.produces.each()]
        newer = [thing for thing in inputs if thing in newest and _missed(step, newest[thing])]
        depth = max((newest[thing].depth for thing in newer), default=0)
        behind = [thing for thing in inputs if thing in tainted and thing not in newer]
        # An output that was set by hand since, with its input or after it, is not older than it.
        outputs = [
            thing
            for thing in node.produces.each()
            if (at := newest.get(thing, step)).depth <= step.depth or (newer and at.depth < depth)
        ]
        if (newer or behind) and (outputs or node.gate or not node.produces.each()):
            tainted.update(outputs)
            found.append(_entry(name, node, step, outputs, newer, behind))
    return found


def _missed(run: Step, change: Step) -> bool:
    """A node does not see what another writes in the same step."""
    return change.depth > run.depth or (change is run and run.how == "tasks")


def _entry(
    name: str, node: Node, step: Step, outputs: list[Thing], newer: list[Thing], behind: list[Thing]
) -> dict[str, Json]:
    made, changed, old = ([name for _, name in things] for things in (outputs, newer, behind))
    title = node.label or name
    if changed:
        text = f"{listed(changed)} changed after {title} ran"
    else:
        text = f"{title} used {listed(old)}, which {'is' if len(old) == 1 else 'are'} stale"
    text += f", so {listed(made)} {'is' if len(made) == 1 else 'are'} stale" if made else ""
    advice = f"{title} cannot be undone: check what it did" if node.gate else f"run {title} again"
    return {
        "node": name,
        "outputs": made,
        "inputs": changed + old,
        "seq": step.of(name)[-1].row.seq,
        "irreversible": node.gate is not None,
        "text": visible(f"{text}; {advice}."),
    }
