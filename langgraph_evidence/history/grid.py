"""Threads down, stages across: where each thread stands, on its current branch.

    stages      [{node, label}]: the contract's nodes or, without one, those that this page met
    threads     [{thread, cells, stale}]. `cells` is by node, and `stale` is as in `lineage`
    unreadable  [{thread, why}]: damaged threads, or those whose key is not at hand
    after       what to pass for the next page, or null
    unproven    if there are any, the paths of the statuses that rest on an erasure's remainder

A cell is {status, detail, seq, request}. `seq` is the row that shows it best. `status` is done,
waiting, rejected, failed, stale, not_reached or, in all of a thread's cells, deleted.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.show import listed, visible
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lineage, lookup, steps
from langgraph_evidence.history.contract import Contract
from langgraph_evidence.history.steps import Step, Trail
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Unproven, marked, separate
from langgraph_evidence.render.blocks import Block, Section, Table, legend
from langgraph_evidence.render.rows import VERDICTS
from langgraph_evidence.store import read
from langgraph_evidence.store.session import Session

Cell = dict[str, Json]


def page(
    session: Session, contract: Contract | None, after: str | None, limit: int
) -> dict[str, Json]:
    """A page looks at `limit` threads, and leaves out those of other graphs."""
    size, names = lookup.page_size(limit), list[str]()
    while len(names) <= size and (
        more := session.read(read.threads(names[-1] if names else after))
    ):
        names += more
    threads: list[dict[str, Json]] = []
    unreadable, blank = [], {}
    for name in names[:size]:
        try:
            with steps.opened(session, name) as found:
                if found.of_graph(contract.graph if contract else None):
                    stale = lineage.stale(found, contract) if contract else []
                    status = "deleted" if found.deleted else "not_reached"
                    blank[name] = _cell(status, "", found.deleted)
                    threads.append({"thread": name, "cells": _cells(found, stale), "stale": stale})
        except EvidenceError as error:
            unreadable.append({"thread": name, "why": str(error)})
    labels = {name: node.label for name, node in contract.nodes.items()} if contract else {}
    stages = _in_order([labels, *(thread["cells"] for thread in threads)])
    for thread in threads:
        thread["cells"] = {n: thread["cells"].get(n) or {**blank[thread["thread"]]} for n in stages}
    grid = {
        "stages": [{"node": node, "label": labels.get(node) or node} for node in stages],
        "threads": threads,
        "unreadable": unreadable,
        "after": names[size - 1] if len(names) > size else None,
    }
    return separate(grid)


def _in_order(courses: Iterable[Iterable[str]]) -> list[str]:
    """Each node once. A new one goes before those that followed it where it was met."""
    stages: list[str] = []
    for course in courses:
        place = len(stages)
        for node in reversed([*course]):
            if node not in stages:
                stages.insert(place, node)
            place = min(place, stages.index(node))
    return stages


def _cell(status: str, detail: str = "", row: Row | None = None) -> Cell:
    request = row and row.request
    return {"status": status, "detail": detail, "seq": row and row.seq, "request": request}


def _cells(found: Trail, stale: list[dict[str, Json]]) -> dict[str, Cell]:
    if (head := found.head) is None:
        return {}
    cells = {node: _finished(step, node) for node, step in head.ran.items()}
    for item in stale:
        cells[item["node"]] |= {
            "status": "stale",
            "detail": f"used an outdated {listed(item['inputs'])}",
        }
    for node, step in head.ran.items():
        if all(task.unproven for task in step.of(node)):
            cells[node]["status"] = Unproven(cells[node]["status"])
    cells |= {node: _cell("failed", "", row) for node, row in _handled(found, head)}
    rows = found.on[head.checkpoint.fields["checkpoint"]]
    done = {task.id for task in head.tasks} if head.row is not head.checkpoint else set()
    for node in head.next:
        own = [row for row in rows if row.node == node and row.kind in ("error", "pause")]
        left = list(
            {row.fields["task"]: row for row in own if row.fields["task"] not in done}.values()
        )
        if left or not (done and head.of(node)):
            cells[node] = _unfinished(found, head, node, left)
    return {node: cell for node, cell in cells.items() if not node.startswith("__")}


def _handled(found: Trail, head: Step) -> Iterator[tuple[str, Row]]:
    """A failure that an error handler took over leaves a row, and no task that finished."""
    step = head.parent
    while step:
        rows = found.on[step.row.fields["checkpoint"]] if step.row is step.checkpoint else []
        for row in rows:
            if row.kind == "error" and row.node and row.node in step.next:
                last = head.ran.get(row.node)
                if last is None or last.depth <= step.depth:
                    yield row.node, row
        step = step.parent


def _finished(step: Step, node: str) -> Cell:
    tasks = step.of(node)
    for case in (case for task in tasks if task.stopped for case in task.cases):
        if case.stopped:
            return _rejected(case, case.stopped)
    for case in (case for task in tasks for case in task.cases):
        if case.status == "review":
            return _cell("done", "to be reviewed", case.opened)
        if case.decision and case.verdict != "approve" and case.passes:
            return _cell("done", f"then {VERDICTS[str(case.verdict)]} in review", case.decision)
    return _cell("done", "", tasks[-1].row)


def _rejected(case: Case, row: Row) -> Cell:
    by = listed(case.approvers) if case.approvers else "the policy"
    return _cell("rejected", f"{VERDICTS[case.verdict or 'reject']} by {by}", row)


def _unfinished(found: Trail, head: Step, node: str, rows: list[Row]) -> Cell:
    for row in rows:
        if row.kind == "error":
            return _cell("failed", "", row)
    here = head.checkpoint.fields["checkpoint"]
    cases = [
        case
        for task, own in found.cases.items()
        if task.rpartition(":")[0] == node
        for case in own
        if case.checkpoints.get("") == here
    ]
    for case in cases:
        if case.status == "waiting":
            who = f"for {listed(case.header.rule.roles, 'or')} to sign"
            late = case.expired(timestamp())
            return _cell("waiting", "the request expired" if late else who, case.opened)
    for case in cases:
        if case.status == "decided" and case.decision:
            if case.verdict != "approve":
                return _rejected(case, case.decision)
            return _cell("waiting", "approved, not yet run", case.decision)
    end = found.last_end
    if end and end.seq > head.row.seq and end.fields["ended"] == "failed" and not rows:
        return _cell("failed", "the run failed before it finished", end)
    return _cell("waiting", "for an answer" if rows else "up next", rows[0] if rows else head.row)


def sections(found: dict[str, Json]) -> list[Section]:
    found = marked(found)
    columns = ["thread", *(visible(stage["label"]) for stage in found["stages"])]
    rows = [
        [
            visible(one["thread"]),
            *(str(c["status"]).replace("_", " ") for c in one["cells"].values()),
        ]
        for one in found["threads"]
    ]
    stale: list[Block] = [
        f"{visible(one['thread'])}: {item['text']}"
        for one in found["threads"]
        for item in one["stale"]
    ]
    unreadable: list[Block] = [
        f"{visible(one['thread'])}: {one['why']}" for one in found["unreadable"]
    ]
    notes = [Section("Stale", stale), Section("Cannot be read", unreadable)]
    table = Section(
        "Grid", [Table(columns, rows) if rows else "No threads to show.", *legend(found)]
    )
    return [table, *(note for note in notes if note.blocks)]
