"""Where to start replays, to cover all that a graph ran in a period.

A thread is left out only if it is clearly another graph's. One that may or may not be this graph's
is refused: replaying it could run this graph's tools on another's input.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langgraph_evidence.approval.show import listed
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.gate.owner import Candidate
from langgraph_evidence.history import lookup
from langgraph_evidence.history.branches import root_checkpoints
from langgraph_evidence.history.events import Rows
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.record.decode import references
from langgraph_evidence.record.rows import Row
from langgraph_evidence.requests.due import UNNAMED
from langgraph_evidence.store import read, search
from langgraph_evidence.store.cipher import NeedsKey
from langgraph_evidence.store.session import Session

_DOUBT = (
    "its graph had no name, and may be another or this one before a change: {}. Choose the threads "
    "to replay (threads=, or --only), and name your graphs with compile(name=...)"
)


class Start(NamedTuple):
    """The checkpoint of an input, or the first after a manual edit."""

    time: str
    thread: str
    row: int
    is_input: bool


@dataclass
class Found:
    starts: list[Start] = field(default_factory=list)
    """Oldest first."""
    requests: dict[tuple[str, str], int] = field(default_factory=dict)
    """The row of each request that the replays have to cover, by its thread and id."""
    model_calls: list[tuple[str, int]] = field(default_factory=list)
    """The thread and row of each one that no replay can make again."""
    writes: list[tuple[str, int, set[str]]] = field(default_factory=list)
    """The same for each write, with its keys."""
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    refused: list[tuple[str, str]] = field(default_factory=list)
    """Threads, each with why."""


def find(
    session: Session,
    graph: Any,
    since: str | None,
    until: str | None,
    chosen: Collection[str] | None,
) -> Found:
    """With no graph, or in the `chosen` threads, the runs of every graph count."""
    ours, found = Candidate.of(graph) if graph and chosen is None else None, Found()
    threads = session.read(search.threads_between(since, until)) if chosen is None else chosen
    for thread in sorted({*map(str, threads)}):
        try:
            with lookup.readable(thread):
                if not (rows := list(session.rows(thread))):
                    raise EvidenceError("no thread has this id")
                period = [row for row in rows if (since or "") <= row.time <= (until or "~")]
                if why := _add(found, session, rows, period, ours, graph is not None):
                    found.left_out[why].append(thread)
        except NeedsKey:
            raise
        except EvidenceError as error:
            found.refused.append((thread, str(error)))
    found.starts.sort()
    return found


def _add(
    found: Found,
    session: Session,
    rows: Sequence[Row],
    period: Sequence[Row],
    ours: Candidate | None,
    runs_code: bool,
) -> str | None:
    """Add what a thread ran in the `period`, or say why it is left out."""
    every = Rows(rows)
    runs: dict[str | None, kinds.Run] = {run.run: run for run in every.of_kind(kinds.Run)}
    if any(isinstance(row, kinds.Request) and row.run not in runs for row in period):
        raise EvidenceError("one of its requests belongs to no run on record; run verify")
    if not (period := [row for row in period if row.run in runs]):
        return "idle"
    erased = max((r.seq for r in every.of_kind(kinds.Erased) if r.scope == "thread"), default=0)
    if not (period := [row for row in period if row.seq > erased]):
        return "erased"
    if ours:
        names = {runs[row.run].graph for row in period}
        own: set[str | None] = set() if ours.name == UNNAMED else {ours.name}
        if names & {None, UNNAMED} and _is_alike(session, rows, ours):
            own |= {None, UNNAMED}
        if not (period := [row for row in period if runs[row.run].graph in own]):
            return "other_graph"
    starts, skipped = _stretches(rows, period, runs)
    requests = {
        (row.thread, row.request): row.seq
        for row in period
        if isinstance(row, kinds.Request) and not _was_replaced(every.requests[row.request])
    }
    found.starts += starts
    found.requests |= requests
    for row in period if runs_code else ():
        if isinstance(row, kinds.Model) and (row.run, _task_id(row)) in skipped:
            found.model_calls.append((row.thread, row.seq))
        elif isinstance(row, kinds.Write) and (row.run, row.task) in skipped:
            keys = {key for _, key in row.writes if row.task != channels.NULL_TASK}
            found.writes.append((row.thread, row.seq, keys))
    return None if starts or requests or skipped else "idle"


def _task_id(row: kinds.Model) -> str | None:
    return channels.root_task(row.task or "")[1]


def _was_replaced(rows: Sequence[Row]) -> bool:
    """Then the request that took its place is the one to compare."""
    seen = {row.kind for row in rows}
    return "replaced" in seen and not seen & {"pass", "stopped"}


def _stretches(
    rows: Sequence[Row], period: Sequence[Row], runs: dict[str | None, kinds.Run]
) -> tuple[set[Start], set[tuple[str | None, str]]]:
    """The start of each stretch that ran in the period, and the run and id of each task in none.

    A `Command` that edits saves no checkpoint until the step that it edited has run.
    """
    edited = {
        row.checkpoint: runs[row.run].seq  # A task's writes can be saved before the edit's.
        for row in reversed(rows)
        if isinstance(row, kinds.TaskWrites) and row.task == channels.NULL_TASK and not row.ns
        if row.run in runs and runs[row.run].edits
    }
    start_of: dict[str | None, Start] = {}
    first: dict[str | None, str] = {}
    for row in root_checkpoints(rows):
        run = runs.get(row.run)
        opens = run and first.setdefault(row.run, row.checkpoint) == row.checkpoint
        is_input = bool(run and opens and run.given == "input")
        after_edit = row.source == "update" or row.parent in edited or (run and opens and run.edits)
        own = Start(row.time, row.thread, row.seq, is_input)
        start_of[row.checkpoint] = own if is_input or after_edit else start_of.get(row.parent, own)
    starts, skipped = set[Start](), set[tuple[str | None, str]]()
    for each in period:
        if isinstance(each, kinds.Run) and each.given == "input" and each.run in first:
            starts.add(start_of[first[each.run]])
        elif isinstance(each, kinds.TaskWrites) and not (each.ns or each.adopted):
            if each.seq >= edited.get(each.checkpoint, read.END):
                skipped.add((each.run, each.task))
            elif each.checkpoint in start_of and each.task != channels.NULL_TASK:
                starts.add(start_of[each.checkpoint])
    return starts, skipped


def _is_alike(session: Session, rows: Sequence[Row], ours: Candidate) -> bool:
    """Whether a thread of an unnamed graph is taken for this graph's. Raises if in doubt."""
    nodes, keys, own = set[str](), set[str](), {*ours.shape.nodes}
    for row in rows:
        if isinstance(row, kinds.Checkpoint) and not row.ns:
            nodes.update(node for node in row.next if not channels.is_internal(node))
        elif isinstance(row, kinds.Write) and not row.ns:
            keys.update(key for _, key in row.writes if channels.is_state_key(key))
    if nodes and keys and nodes.isdisjoint(own) and keys.isdisjoint(ours.graph.channels):
        return False
    if lost := nodes - own:
        raise EvidenceError(_DOUBT.format(f"this graph has no node {listed(sorted(lost), 'or')}"))
    if keys and keys.isdisjoint(ours.graph.channels):
        raise EvidenceError(_DOUBT.format("this graph has none of its state keys"))
    if doubt := next(_other_tools(session, Rows(rows), {*ours.shape.tools}), None):
        raise EvidenceError(_DOUBT.format(doubt))
    return True


def _other_tools(session: Session, rows: Rows, own: set[str]) -> Iterator[str]:
    """All agents have the same nodes and state, so only their tools tell them apart."""
    models, uncaptured = (
        rows.of_kind(kinds.Model),
        not all(r.capture for r in rows.of_kind(kinds.Run)),
    )
    if not own or not (models or uncaptured):
        return
    had = {name for row in rows.of_kind(kinds.Request) if row.shape for name in row.shape["tools"]}
    # Leave out the calls of a node's own code, which have no id, and those of a nested agent.
    calls = (row for row in rows.of_kind(kinds.Tool) if row.call and "|" not in (row.task or ""))
    if lost := (had | {row.name or "" for row in calls}) - own:
        yield f"this graph has no tool {listed(sorted(lost), 'or')}"
    offers = {canonical(row.tools): row.tools for row in models}
    digests = references(canonical([*offers.values()]))
    values = session.read(read.values(session.cipher, rows.of_kind(kinds.Run)[0].thread, digests))
    names = {key: {*_tool_names(values.legible.read(offer))} for key, offer in offers.items()}
    had.update(*names.values())
    outer = (names[canonical(row.tools)] for row in models if "|" not in (row.task or ""))
    if more := set[str]().union(*outer) - own:
        yield f"its model was offered {listed(sorted(more))}, which this graph lacks"
    if new := own - had:
        yield f"its model is not known to have been offered {listed(sorted(new), 'or')}"


def _tool_names(offer: object) -> Iterator[str]:
    """Providers put a tool's name at different depths, but never among its parameters."""
    if isinstance(offer, dict) and isinstance(offer.get("name"), str):
        yield offer["name"]
    elif isinstance(offer, dict | list):
        for part in offer.values() if isinstance(offer, dict) else offer:
            yield from _tool_names(part)
