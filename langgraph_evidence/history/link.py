"""Tying a request to the model call that proposed it, and to the tool calls that it let run.

A tool call's id is the tie, but some providers number their calls from zero in every reply. Where
an id repeats, the graph that made the call, the tool's name and its arguments tell the calls apart.
If they do not, the link says so. `verify/standalone.py` repeats these rules for an export.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from langgraph_evidence.approval.case import Case
from langgraph_evidence.history.branches import BranchTree, Outline, root_checkpoints
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import MISSING, SECRET, tag_of
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Marking, holds, wholly

R = TypeVar("R", bound=Row)


@dataclass
class Candidates:
    """The replies that may have led to a request, oldest first, as far as the rows alone tell."""

    link: str
    replies: list[kinds.Model] = field(default_factory=list)
    repeats: bool = False
    """Another call may have the same id, so the id alone does not tie the request to a reply."""


class Link(NamedTuple):
    link: str
    model: kinds.Model | None = None
    proposed: Json = None


def candidates(case: Case, earlier: Sequence[Row]) -> Candidates:
    """`earlier` are the runs, checkpoints, calls and requests before the request, in order."""
    rows, call = _on_branch(case.opened, earlier), case.opened.call
    runs = [row for row in rows if isinstance(row, kinds.Run)]
    last_input = max((run.seq for run in runs if run.given == "input"), default=0)
    uncaptured = max((run.seq for run in runs if not run.capture), default=0)
    nothing = Candidates("capture_off" if uncaptured and uncaptured >= last_input else "none")
    if not call:
        # A reply from before a run without capture may not be the last reply.
        replies = [row for row in rows if isinstance(row, kinds.Model) and row.reply]
        last = [row for row in replies if row.seq > max(last_input, uncaptured)][-1:]
        return Candidates("inferred", last) if last else nothing
    if uncaptured >= last_input:
        rows = [row for row in rows if row.seq >= last_input]
    found = _replies_with(call, tasks_of(case), rows, last_input)
    if not found.replies:
        return nothing
    # A later run without capture can have had a reply with the same id.
    found.repeats |= found.replies[-1].seq < uncaptured
    graph = case.opened.task[: case.opened.task.rfind("|") + 1]
    own = [row for row in found.replies if (row.task or "").startswith(graph)]
    found.replies = own or found.replies
    return found


def _on_branch(request: kinds.Request, rows: Sequence[Row]) -> list[Row]:
    """Without the rows of the branches that were left on the way to the request."""
    saved = root_checkpoints(rows)
    tree = BranchTree[kinds.Checkpoint | Outline](saved)
    # Under durability="exit" a fork saves nothing until its run ends, but the run names its start.
    if all(row.run != request.run for row in saved):
        for row in rows:
            if isinstance(row, kinds.Run) and row.run == request.run and row.forks:
                tree.add(Outline(row.seq, "", row.forks, row.run))
    left = list(tree.abandoned())
    return [
        row for row in rows if not any(row.seq in span and row.run != run for span, run in left)
    ]


def _replies_with(call: str, tasks: set[str], rows: Sequence[Row], last_input: int) -> Candidates:
    """The replies with this id, less those that were dealt with before their node replied again."""
    found, proposals = Candidates("recorded"), 0
    replied, superseded, forked = set[str](), set[str](), False
    for row in reversed(rows):
        match row:
            case kinds.Checkpoint() if row.ns:
                # After a fork inside a subgraph, the later reply may be the abandoned one.
                forked |= row.fork or row.source == "fork"
            case kinds.Tool() | kinds.Request() if row.call == call:
                if row.seq < last_input:
                    break
                superseded |= set() if forked else replied
                found.repeats |= row.kind == "tool" and row.task not in tasks
            case kinds.Model() if row.reply and call in row.tool_calls:
                proposals += row.tool_calls.count(call)
                if (node := (row.task or "").rpartition(":")[0]) not in superseded:
                    replied.add(node)
                    found.replies.insert(0, row)
    found.repeats |= proposals > 1
    return found


def tasks_of(case: Case) -> set[str]:
    return {row.task for row in case.rows if isinstance(row, kinds.Request | kinds.Bound)}


def model_call(case: Case, found: Candidates, action: Json, values: Marking) -> Link:
    if not found.replies:
        return Link(found.link)
    call = case.opened.call
    pairs = [(row, one) for row in found.replies for one in _proposals(row, call, values) or [None]]
    if found.repeats:
        # Unproven text cannot take a call out of a reply. The row says how many it had.
        proven = Counter(row.seq for row, one in pairs if one and not holds(one["id"]))
        pairs += [
            (row, None) for row in found.replies if proven[row.seq] < row.tool_calls.count(call)
        ]
        pairs = _matching(pairs, case.header.name, action)
    if len({row.seq for row, _ in pairs}) != 1:
        return Link("ambiguous")
    model, proposed = pairs[0]
    return Link(found.link, model, proposed if all(one == proposed for _, one in pairs) else None)


def _proposals(model: kinds.Model, call: str | None, values: Marking) -> list[Json]:
    others = values.read(model.others)
    replies = [values.read(model.reply), *(others if isinstance(others, list) else ())]
    listed = (reply.get("tool_calls") for reply in replies if call and isinstance(reply, dict))
    calls = [one for each in listed if isinstance(each, list) for one in each]
    return [one for one in calls if isinstance(one, dict) and one.get("id") == call]


def tool_calls(
    case: Case, rows: list[kinds.Tool], link: Link, action: Json, values: Marking
) -> list[kinds.Tool]:
    """Of the tool calls with the request's task and id, those that can be the request's own."""
    twice = link.model and link.model.tool_calls.count(case.opened.call) > 1
    if not (twice or link.link == "ambiguous" or len(rows) > len(case.passes)):
        return rows
    pairs = [(row, {"name": row.name, "args": values.read(row.args)}) for row in rows]
    return [row for row, _ in _matching(pairs, case.header.name, action)]


def _matching(pairs: list[tuple[R, Json]], name: str, action: Json) -> list[tuple[R, Json]]:
    """The calls that agree with the gate's name and action.

    A gate can be named differently from its tool, so the name counts only if some call has it.
    """

    def part(call: Json, key: str) -> Json:
        return call.get(key) if call else MISSING

    fitting = pairs
    if any(type(own := part(call, "name")) is str and own == name for _, call in pairs):
        fitting = [(row, call) for row, call in pairs if not _differ(part(call, "name"), name)]
    fitting = [(row, call) for row, call in fitting if not _differ(part(call, "args"), action)]
    # What is not proven fits anything, so it must not be the reason why only one call is left.
    compared = [action, *(call or MISSING for _, call in fitting)]
    return pairs if holds(compared) or ERASED in str(compared) or MISSING in compared else fitting


def _is_unsure(value: Json) -> bool:
    """One unproven item can stand for several, and so shift the rest of its list."""
    return any(map(wholly, value)) if isinstance(value, list) else wholly(value)


def _differ(one: Json, other: Json) -> bool:
    """Only shared keys are compared, because a default or a gate inside the tool adds keys.

    What is not proven never differs. Otherwise an erasure could choose the link.
    """
    if any(_is_unsure(side) or side in (ERASED, MISSING, SECRET) for side in (one, other)):
        return False
    if tag_of(one) == "$int":  # An action holds a large integer as its digits.
        one = one["$int"]
    if isinstance(one, dict) and isinstance(other, dict):
        return any(_differ(one[key], other[key]) for key in one.keys() & other.keys())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) != len(other) or any(map(_differ, one, other))
    return bool(one != other) and str(one) != str(other)  # Validation turns "5" into 5.
