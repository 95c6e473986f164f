"""One thread's line of the grid: a cell for each node or tool, as of its current branch.

What a status would hide, such as a payment on another branch, is a note on the cell.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.outcome import outcome_of
from langgraph_evidence.history import decisions
from langgraph_evidence.history.bypasses import Bypass
from langgraph_evidence.history.link import tasks_of
from langgraph_evidence.history.steps import Step, StepTree
from langgraph_evidence.history.tool_calls import ToolCall, ToolCalls
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Unproven, marked
from langgraph_evidence.requests.description import roles_now

_AFTER_A_PASS = {"ran": "done", "failed": "failed", "in_doubt": "in_doubt"}


class Detail(NamedTuple):
    """Why a cell has its status. `render.statuses` has the words for each code."""

    code: str
    names: Sequence[str] = ()
    verdict: str | None = None


class Cell(NamedTuple):
    status: str | Unproven
    row: Row | None = None
    detail: Detail | None = None
    notes: Sequence[dict[str, Json]] = ()


NOT_REACHED = Cell("not_reached")


def of_nodes(tree: StepTree, stale: list[dict[str, Json]]) -> dict[str, Cell]:
    if (head := tree.head) is None:
        return {}
    cells = {node: _finished(step, node) for node, step in head.ran.items()}
    for item in stale:
        node = item["node"]
        cells[node] = Cell("stale", cells[node].row, Detail("outdated", item["inputs"]))
    for node, step in head.ran.items():
        if all(task.unproven for task in step.of(node)):
            cells[node] = cells[node]._replace(status=Unproven(cells[node].status))
    cells |= {node: Cell("failed", row) for node, row in _handled_errors(tree, head)}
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


def _finished(step: Step, node: str) -> Cell:
    tasks = step.of(node)
    for case in (case for task in tasks if task.stopped for case in task.cases):
        if case.stopped:
            return _rejected(case, case.stopped)
    cases = [case for task in tasks for case in task.cases]
    return _with_caveat(cases) or Cell("done", tasks[-1].row)


def _with_caveat(cases: Iterable[Case]) -> Cell | None:
    """The cell of a stage that is done, if one of its requests leaves more to say."""
    for case in cases:
        if case.status == "review":
            return Cell("done", case.opened, Detail("unreviewed"))
        if case.decision and case.verdict != "approve" and case.passes:
            return Cell("done", case.decision, Detail("objected", verdict=case.verdict))
        if case.header.rule.observed:
            return Cell("done", case.opened, Detail("observed"))
    return None


def _rejected(case: Case, row: Row) -> Cell:
    return Cell("rejected", row, Detail("stopped", case.approvers, case.verdict or "reject"))


def _unfinished(tree: StepTree, head: Step, node: str, stops: Sequence[Row]) -> Cell:
    """The cell of a node that is due. `stops` has the last error or pause of each of its tasks."""
    for row in stops:
        if isinstance(row, kinds.Error):
            return Cell("failed", row)
    cases = [
        case
        for task, own in tree.cases.items()
        if channels.root_task(task)[0] == node
        for case in own
        if case.checkpoints.get("") == head.checkpoint.checkpoint
    ]
    if cell := _undecided(cases):
        return cell
    if stops:
        return Cell("waiting", stops[0], Detail("paused"))
    end = tree.last_end
    if end and end.seq > head.row.seq and end.ended == "failed":
        return Cell("failed", end, Detail("run_failed"))
    return Cell("waiting", head.row, Detail("next"))


def _undecided(cases: Sequence[Case]) -> Cell | None:
    """The cell of a gate that is paused on one of these requests."""
    now = timestamp()
    for case in cases:
        if case.status == "waiting":
            code = "expired" if case.expired(now) else "unsigned"
            return Cell("waiting", case.opened, Detail(code, roles_now(case.header, case.also)))
    for case in cases:
        if case.status == "decided" and (answer := case.cancelled or case.decision):
            if case.verdict != "approve":
                return _rejected(case, answer)
            code = "too_late" if case.expired(now) else "approved"
            return Cell("waiting", answer, Detail(code))
    return None


def of_tools(calls: ToolCalls, node: str, own: Cell | None) -> dict[str, Cell]:
    """A cell for each tool of a node whose own cell is `own`.

    It shows a call that waits or, if none does, the last one.
    """
    tree, cells = calls.tree, dict.fromkeys(calls.offered if calls.of_agent else (), NOT_REACHED)
    made = [c for c in calls.all if c.node == node and tree.on_branch(c.row, c.task)]
    for call in made:
        waits = cells.get(call.tool or "", NOT_REACHED).status == "waiting"
        if call.tool and not waits and (cell := _of_call(call)):
            cells[call.tool] = cell
    if own and tree.head and node in tree.head.next and own.status != "done":
        past = {task.id for step in tree.current - {tree.head} for task in step.tasks}
        begun = {(c.id, c.tool): c for c in made if channels.root_task(c.task)[1] not in past}
        # The node's cell speaks for the calls that have left no row, unless it is about a request.
        due = Cell("waiting", tree.head.row, Detail("next")) if own.row and own.row.request else own
        for id, tool in calls.due(tree.head, node) or ():
            if (under_way := begun.get((id, tool))) is None:
                cells[tool] = due
            elif any(case.ended == "paused" and not case.result for case in under_way.cases[-1:]):
                cells[tool] = own  # It was let through, and waits for something inside it.
    return cells


def _of_call(call: ToolCall) -> Cell | None:
    """None for a call that the thread left before it ran."""
    if cell := _undecided(call.cases):
        return cell
    if not call.cases:
        unknown_tool = call.began is None and not isinstance(call.row, kinds.Tool)
        return None if unknown_tool else Cell("failed" if call.failed else "done", call.row)
    if (case := next((case for case in reversed(call.cases) if case.used), None)) is None:
        return Cell("failed", call.row) if call.failed else None
    if case.stopped and not case.passes:
        return _rejected(case, case.stopped)
    status = "failed" if call.failed else _AFTER_A_PASS[outcome_of(case, timestamp())]
    return (status == "done" and _with_caveat([case])) or Cell(status, case.passes[-1])


def add_passes(tree: StepTree, cells: dict[str, Cell], tools: dict[str, str]) -> None:
    """Note each action that was let through and that its cell does not show.

    `tools` has the stage of each request, by id, that does not stand under its node.
    """
    now = timestamp()
    passed = [case for cases in tree.cases.values() for case in cases if case.passes]
    for case in sorted(passed, key=lambda case: case.passes[0].seq):
        stage, row = tools.get(case.id) or channels.root_task(case.task)[0], case.passes[-1]
        cell, status = cells.get(stage, NOT_REACHED), _AFTER_A_PASS[outcome_of(case, now)]
        if not all(tree.on_branch(row, task) for task in tasks_of(case)):
            cells[stage] = _noted(cell, "other_branch", row, _note(tree, "other_branch", row, case))
        elif cell.status != status and (cell.status, status) != ("stale", "done"):
            cells[stage] = _noted(cell, status, row, _note(tree, "earlier", row, case))


def add_bypasses(
    tree: StepTree, cells: dict[str, Cell], found: Iterable[tuple[str, Bypass]]
) -> None:
    """Note each way round a gate at its stage. It is the status if nothing has happened since."""
    for stage, one in found:
        cell = cells.get(stage, NOT_REACHED)
        note = _note(tree, "bypassed", one.row, one.case) | {"name": one.gate, "how": one.how}
        older = cell.status != "waiting" and cell.row and cell.row.seq < one.row.seq
        if one.step in tree.current and older:
            cell = NOT_REACHED._replace(notes=cell.notes)
        cells[stage] = _noted(cell, "bypassed", one.row, note)


def _noted(cell: Cell, status: str, row: Row, note: dict[str, Json]) -> Cell:
    """The cell with one more note. One that was not reached gets this status and row."""
    if cell.row is None:
        cell = cell._replace(status=status, row=row)
    return cell._replace(notes=[*cell.notes, note])


def _note(tree: StepTree, what: str, row: Row, case: Case | None) -> dict[str, Json]:
    item = marked(decisions.described(case, tree.marking, timestamp())[0]) if case else {}
    about = {key: item.get(key) for key in ("request", "name", "action", "outcome", "key")}
    return {"what": what, "seq": row.seq, **about}
