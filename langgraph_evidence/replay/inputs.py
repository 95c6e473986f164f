"""The inputs that a graph was given in a period, among those of every graph on its database."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.gate.owner import Candidate
from langgraph_evidence.history import lookup
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.rows import Row
from langgraph_evidence.requests.due import UNNAMED
from langgraph_evidence.store import search
from langgraph_evidence.store.session import Session

_KINDS = ("run", "checkpoint", "request", "tool", "erased")


class Found(NamedTuple):
    inputs: list[tuple[str, int]]
    """Each one's thread and row, oldest first."""
    left_out: Counter[str]
    unreadable: list[tuple[str, str]]
    """Threads, each with why."""


def find(session: Session, graph: Any, since: str | None, until: str | None) -> Found:
    """With no graph, the inputs of all."""
    ours, found = None if graph is None else Candidate.of(graph), Found([], Counter(), [])
    firsts: list[Row] = []
    for thread in sorted(session.read(search.threads_between(since, until))):
        try:
            with lookup.readable(thread):
                own = _of_thread(list(session.rows(thread, _KINDS)), ours, since, until)
        except EvidenceError as error:
            found.unreadable.append((thread, str(error)))
            continue
        if isinstance(own, str):
            found.left_out[own] += 1
        else:
            firsts += own
    found.inputs.extend((row.thread, row.seq) for row in sorted(firsts, key=lambda row: row.time))
    return found


def _of_thread(
    rows: Sequence[Row], ours: Candidate | None, since: str | None, until: str | None
) -> list[Row] | str:
    """The first checkpoint that each run with new input saved, or why there is none to replay."""
    saved: dict[str | None, Row] = {}
    erased = 0
    for row in rows:
        if isinstance(row, kinds.Checkpoint) and not row.ns:
            saved.setdefault(row.run, row)
        elif isinstance(row, kinds.Erased) and row.scope == "thread":
            erased = row.seq
    runs = [row for row in rows if isinstance(row, kinds.Run) and row.given == "input"]
    runs = [run for run in runs if run.run in saved and (since or "") <= run.time <= (until or "~")]
    if not runs:
        return "no_input"
    if ours:
        alike = _is_alike(rows, ours)
        unnamed = (None, UNNAMED)
        runs = [r for r in runs if (alike if r.graph in unnamed else r.graph == ours.name)]
    if not runs:
        return "other_graph"
    return [saved[run.run] for run in runs if run.seq > erased] or "erased"


def _is_alike(rows: Sequence[Row], ours: Candidate) -> bool:
    """For a graph without a name: whether this one has the nodes and the tools of the thread."""
    nodes, tools = set[str](), set[str | None]()
    for row in rows:
        if isinstance(row, kinds.Checkpoint) and not row.ns:
            nodes.update(node for node in row.next if not channels.is_internal(node))
        elif isinstance(row, kinds.Tool):
            tools.add(row.name)
        elif isinstance(row, kinds.Request) and row.shape:
            tools.update(row.shape["tools"])
    other_tools = tools and ours.shape.tools and tools.isdisjoint(ours.shape.tools)
    return nodes <= {*ours.shape.nodes} and not other_tools
