"""Threads down, stages across: where each thread stands, on its current branch.

docs/reference/reading.md gives the shape of the result, under "Lineage and the grid as data".
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from langgraph_evidence.approval import roster
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import bypasses, cells, lineage, lookup, steps, threads
from langgraph_evidence.history.cells import NOT_REACHED, Cell, Detail
from langgraph_evidence.history.contract import Contract
from langgraph_evidence.history.paths import Paths, Shape
from langgraph_evidence.history.scopes import Sight
from langgraph_evidence.history.steps import StepTree
from langgraph_evidence.history.tool_calls import TOOLS, ToolCalls, is_agent
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import Unproven, holds, separate
from langgraph_evidence.store import archive, read, search
from langgraph_evidence.store.session import Session


class _Line(NamedTuple):
    thread: str
    cells: dict[str, Cell]
    blank: Cell
    """Its cell at any other stage."""
    stale: list[dict[str, Json]]
    tools: set[str]
    routine: set[str]
    """The nodes that say nothing that the tools do not, such as an agent's finished model call."""


def page(
    session: Session,
    contract: Contract | None,
    after: str | None,
    limit: int,
    in_words: Callable[[Detail], str],
    sight: Sight | None = None,
) -> dict[str, Json]:
    """A page has `limit` threads of the contract's graph. It has an `after` only if more follow."""
    size, names, left_out, more = lookup.page_size(limit), list[str](), 0, False
    archived = 0
    for name in _threads(session, after, sight):
        if session.read(archive.row_of(name)):
            archived += len(names) < size
        elif contract and contract.graph and not _of_graph(session, name, contract.graph):
            left_out += len(names) < size
        elif more := len(names) == size:
            break
        else:
            names.append(name)
    paths = Paths(Shape.of(contract), contract) if contract else None
    lines, unreadable = [], []
    for name in names:
        try:
            with steps.of_thread(session, name) as tree:
                line = _line(tree, contract, paths)
                for cell in line.cells.values():  # Only this meets a verdict that has no words.
                    _as_json(cell, in_words)
                lines.append(line)
        except EvidenceError as error:
            unreadable.append({"thread": name, "why": str(error)})
    stages = _stages(lines, contract)
    listed = [
        {
            "thread": line.thread,
            "cells": {n: _as_json(line.cells.get(n, line.blank), in_words) for n in stages},
            "stale": line.stale,
            "deleted": line.blank.status == "deleted",
        }
        for line in lines
    ]
    grid = {
        "stages": [{"node": node, "label": label} for node, label in stages.items()],
        "threads": listed,
        "unreadable": unreadable,
        "left_out": left_out,
        "archived": archived,
        "after": names[-1] if more else None,
    }
    return separate(grid)


def _threads(session: Session, after: str | None, sight: Sight | None) -> Iterator[str]:
    if not search.storable(after):
        raise EvidenceError(f"{after!r} is not valid text, so no thread has that id")
    seen = threads.Seen(session, sight)
    while names := session.read(read.threads(after)):
        yield from seen.among(name for name in names if name != roster.THREAD)  # It has no steps.
        after = names[-1]


def _of_graph(session: Session, thread: str, graph: str) -> bool:
    """This reads only the thread's runs. One that cannot be read stays, to be listed as such."""
    try:
        with lookup.readable(thread):
            rows = session.read(read.all_rows(thread, [kinds.Run.KIND]))
            return steps.of_graph([row for row in rows if isinstance(row, kinds.Run)], graph)
    except EvidenceError:
        return True


def _as_json(cell: Cell, in_words: Callable[[Detail], str]) -> dict[str, Json]:
    return {
        "status": cell.status,
        "detail": in_words(cell.detail) if cell.detail else "",
        "seq": cell.row and cell.row.seq,
        "request": cell.row and cell.row.request,
        "notes": list(cell.notes),
    }


def _line(tree: StepTree, contract: Contract | None, paths: Paths | None) -> _Line:
    if tree.deleted:
        return _Line(tree.thread, {}, Cell("deleted", tree.deleted), [], set(), set())
    stale, calls = lineage.stale(tree, contract) if contract else [], ToolCalls(tree, contract)
    nodes = cells.of_nodes(tree, stale)
    tools = {node: cells.of_tools(calls, node, nodes.get(node)) for node in sorted(calls.nodes)}
    found: dict[str, Cell] = {}
    for node in {**nodes, **tools}:  # A node's tools stand just before it.
        found |= tools.get(node, {})
        found.setdefault(node, nodes.get(node, NOT_REACHED))
    own = [call for call in calls.all if call.node in tools] if tools else []
    tool_of = {case.id: call.tool for call in own for case in call.cases if call.tool}
    ways = [*bypasses.left_requests(tree, calls)]
    if contract and paths:
        told = {one.stage for one in ways}
        declared = bypasses.declared(tree, calls, contract, paths)
        ways += {w.stage: w for w in reversed([*declared]) if w.stage not in told}.values()
    cells.add_bypasses(tree, found, ((w.stage if w.node in tools else w.node, w) for w in ways))
    cells.add_passes(tree, found, tool_of)
    named = found.keys() - {*nodes, *tools}
    routine = {n for n in nodes if calls.of_agent and _is_routine(found[n])} - tools.keys()
    routine |= {node for node, its in tools.items() if _tools_tell(found[node], its.values())}
    return _Line(tree.thread, found, NOT_REACHED, stale, named if tools else set(), routine)


def _is_routine(cell: Cell) -> bool:
    return cell.status == "done" and not (cell.detail or cell.notes)


def _tools_tell(node: Cell, tools: Iterable[Cell]) -> bool:
    """Whether a node's tools can stand for it: if it is stuck or stale, one of them shows so."""
    told = {"waiting" if cell.status == "in_doubt" else str(cell.status) for cell in tools}
    return not node.notes and str(node.status) in {"done", "rejected", "not_reached", *told}


def _stages(lines: list[_Line], contract: Contract | None) -> dict[str, str | Unproven]:
    """Each column's heading, by its node or tool."""
    labels, routine = dict[str, str | None](), set[str]()
    for name, node in contract.nodes.items() if contract else ():
        for gate in node.gates.values():
            for tool in gate.tools:
                labels[tool] = gate.label if len(gate.tools) == 1 else None
        labels[name] = node.label
        of_agent = contract and is_agent(contract.nodes)
        if node.gates or (of_agent and (name == TOOLS or not (node.label or node.gate))):
            routine.add(name)
    stages = _in_order([labels, *(line.cells for line in lines)])
    if any(line.tools for line in lines) or labels.keys() - (contract.nodes if contract else ()):
        wanted = labels.keys() - routine
        wanted = wanted.union(*(line.cells.keys() - line.routine for line in lines))
        stages = [stage for stage in stages if stage in wanted]
    # A stage that only unproven text names may be made up.
    proven = {n for line in lines for n, cell in line.cells.items() if not holds(cell.status)}
    return {n: labels.get(n) or (n if n in (*labels, *proven) else Unproven(n)) for n in stages}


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
