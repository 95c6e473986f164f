"""Threads down, stages across: where each thread stands, on its current branch.

docs/reference/reading.md gives the shape of the result, under "Lineage and the grid as data".
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from langgraph_evidence.approval.case import Case
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lineage, lookup, steps
from langgraph_evidence.history.contract import Contract
from langgraph_evidence.history.steps import Step, StepTree
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Unproven, holds, separate
from langgraph_evidence.requests.description import roles_now
from langgraph_evidence.store import read
from langgraph_evidence.store.session import Session


class Detail(NamedTuple):
    """Why a cell has its status. `render.statuses` has the words for each code."""

    code: str
    names: Sequence[str] = ()
    verdict: str | None = None


class _Cell(NamedTuple):
    status: str | Unproven
    row: Row | None
    detail: Detail | None = None

    def as_json(self, in_words: Callable[[Detail], str]) -> dict[str, Json]:
        return {
            "status": self.status,
            "detail": in_words(self.detail) if self.detail else "",
            "seq": self.row and self.row.seq,
            "request": self.row and self.row.request,
        }


def page(
    session: Session,
    contract: Contract | None,
    after: str | None,
    limit: int,
    in_words: Callable[[Detail], str],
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
            with steps.of_thread(session, name) as tree:
                if tree.of_graph(contract.graph if contract else None):
                    stale = lineage.stale(tree, contract) if contract else []
                    status = "deleted" if tree.deleted else "not_reached"
                    blank[name] = _Cell(status, tree.deleted).as_json(in_words)
                    cells = {n: cell.as_json(in_words) for n, cell in _cells(tree, stale).items()}
                    threads.append({"thread": name, "cells": cells, "stale": stale})
        except EvidenceError as error:
            unreadable.append({"thread": name, "why": str(error)})
    labels = {name: node.label for name, node in contract.nodes.items()} if contract else {}
    stages = _in_order([labels, *(thread["cells"] for thread in threads)])
    # A stage that only unproven text names may be made up.
    proven = {n for thread in threads for n, cell in thread["cells"].items() if not holds(cell)}
    shown = {n: labels.get(n) or (n if n in (*labels, *proven) else Unproven(n)) for n in stages}
    for thread in threads:
        thread["cells"] = {n: thread["cells"].get(n) or {**blank[thread["thread"]]} for n in stages}
    grid = {
        "stages": [{"node": node, "label": shown[node]} for node in stages],
        "threads": threads,
        "unreadable": unreadable,
        "after": names[size - 1] if len(names) > size else None,
    }
    return separate(grid)


def _in_order(node_lists: Iterable[Iterable[str]]) -> list[str]:
    """Merge lists of nodes. A new node goes before those that follow it in its own list."""
    stages: list[str] = []
    for nodes in node_lists:
        place = len(stages)
        for node in reversed([*nodes]):
            if node not in stages:
                stages.insert(place, node)
            place = min(place, stages.index(node))
    return stages


def _cells(tree: StepTree, stale: list[dict[str, Json]]) -> dict[str, _Cell]:
    if (head := tree.head) is None:
        return {}
    cells = {node: _finished(step, node) for node, step in head.ran.items()}
    for item in stale:
        node = item["node"]
        cells[node] = _Cell("stale", cells[node].row, Detail("outdated", item["inputs"]))
    for node, step in head.ran.items():
        if all(task.unproven for task in step.of(node)):
            cells[node] = cells[node]._replace(status=Unproven(cells[node].status))
    cells |= {node: _Cell("failed", row) for node, row in _handled_errors(tree, head)}
    done = {task.id for task in head.tasks} if head.row is not head.checkpoint else set()
    for node in head.next:
        stops = {
            row.task: row
            for row in tree.rows_at[head.checkpoint.checkpoint]
            if isinstance(row, kinds.Error | kinds.Pause)
            if row.node == node and row.task not in done
        }
        if stops or not (done and head.of(node)):
            cells[node] = _unfinished(tree, head, node, list(stops.values()))
    return {node: cell for node, cell in cells.items() if not channels.is_internal(node)}


def _handled_errors(tree: StepTree, head: Step) -> Iterator[tuple[str, Row]]:
    """A failure that an error handler took over leaves a row, and no task that finished."""
    step = head.parent
    while step:
        for row in tree.rows_at[step.checkpoint.checkpoint] if step.row is step.checkpoint else []:
            if isinstance(row, kinds.Error) and row.node and row.node in step.next:
                last = head.ran.get(row.node)
                if last is None or last.depth <= step.depth:
                    yield row.node, row
        step = step.parent


def _finished(step: Step, node: str) -> _Cell:
    tasks = step.of(node)
    for case in (case for task in tasks if task.stopped for case in task.cases):
        if case.stopped:
            return _rejected(case, case.stopped)
    for case in (case for task in tasks for case in task.cases):
        if case.status == "review":
            return _Cell("done", case.opened, Detail("unreviewed"))
        if case.decision and case.verdict != "approve" and case.passes:
            return _Cell("done", case.decision, Detail("objected", verdict=case.verdict))
        if case.header.rule.observed:
            return _Cell("done", case.opened, Detail("observed"))
    return _Cell("done", tasks[-1].row)


def _rejected(case: Case, row: Row) -> _Cell:
    return _Cell("rejected", row, Detail("stopped", case.approvers, case.verdict or "reject"))


def _unfinished(tree: StepTree, head: Step, node: str, stops: Sequence[Row]) -> _Cell:
    """The cell of a node that is due. `stops` has the last error or pause of each of its tasks."""
    for row in stops:
        if isinstance(row, kinds.Error):
            return _Cell("failed", row)
    cases = [
        case
        for task, own in tree.cases.items()
        if channels.root_task(task)[0] == node
        for case in own
        if case.checkpoints.get("") == head.checkpoint.checkpoint
    ]
    now = timestamp()
    for case in cases:
        if case.status == "waiting":
            code = "expired" if case.expired(now) else "unsigned"
            return _Cell("waiting", case.opened, Detail(code, roles_now(case.header, case.also)))
    for case in cases:
        if case.status == "decided" and (answer := case.cancelled or case.decision):
            if case.verdict != "approve":
                return _rejected(case, answer)
            code = "too_late" if case.expired(now) else "approved"
            return _Cell("waiting", answer, Detail(code))
    if stops:
        return _Cell("waiting", stops[0], Detail("paused"))
    end = tree.last_end
    if end and end.seq > head.row.seq and end.ended == "failed":
        return _Cell("failed", end, Detail("run_failed"))
    return _Cell("waiting", head.row, Detail("next"))
