"""Tying a request to the model call that proposed it, and to the tool calls that it let run.

A tool call's id is the tie, but some providers number their calls from zero in every reply. Where
an id repeats, the graph that made the call, the tool's name and its arguments tell the calls apart.
If they do not, the link says so. `export/verify.py` has the same rules, for `decisions.jsonl`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from langgraph_evidence.approval.case import Case
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import MISSING, SECRET, tag_of
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Marking, Unproven, plain


@dataclass
class Candidates:
    """The replies that may have led to a request, oldest first, as far as the rows alone tell."""

    link: str
    replies: list[Row] = field(default_factory=list)
    repeats: bool = False
    """The id is not this call's alone."""


class Link(NamedTuple):
    link: str
    model: Row | None = None
    proposed: Json = None


def candidates(case: Case, earlier: Sequence[Row]) -> Candidates:
    """`earlier` are the runs, checkpoints, calls and requests before the request, in order."""
    left, call = list(_abandoned(case, earlier)), case.opened.fields.get("call")
    rows = [
        row
        for row in earlier
        if not any(row.seq in span and row.fields.get("run") != run for span, run in left)
    ]
    runs = [row for row in rows if row.kind == "run"]
    turn = max((row.seq for row in runs if row.fields["given"] == "input"), default=0)
    off = max((row.seq for row in runs if row.fields.get("capture") is False), default=0)
    nothing = Candidates("capture_off" if off and off >= turn else "none")
    if not call:
        # A reply from before a run without capture may not be the last.
        last = [row for row in rows if "reply" in row.fields and row.seq > max(turn, off)][-1:]
        return Candidates("inferred", last) if last else nothing
    found = _holding(case, call, [row for row in rows if not row.seq < turn <= off], turn)
    if not found.replies:
        return nothing
    # So may a reply that holds the id: the run without capture can have had one of its own.
    found.repeats |= found.replies[-1].seq < off
    graph = (task := case.opened.fields["task"])[: task.rfind("|") + 1]
    own = [row for row in found.replies if row.fields.get("task", "").startswith(graph)]
    found.replies = own or found.replies
    return found


def _holding(case: Case, call: str, rows: Sequence[Row], turn: int) -> Candidates:
    """The replies with this id, less those that were dealt with before their node replied again."""
    found, held, tasks = Candidates("recorded"), 0, tasks_of(case)
    replied, superseded, forked = set[str](), set[str](), False
    for row in reversed(rows):
        if (
            "ns" in row.fields
        ):  # Across a fork inside a subgraph, the later reply may be the dead one.
            forked |= "fork" in row.fields or row.fields.get("source") == "fork"
        elif row.fields.get("call") == call:  # A tool's row or a request: the id was put to use.
            if row.seq < turn:
                break
            superseded |= set() if forked else replied
            found.repeats |= row.kind == "tool" and row.fields.get("task") not in tasks
        elif "reply" in row.fields and (times := row.fields.get("tool_calls", []).count(call)):
            held += times
            if (node := row.fields.get("task", "").rpartition(":")[0]) not in superseded:
                replied.add(node)
                found.replies.insert(0, row)
    found.repeats |= held > 1
    return found


def tasks_of(case: Case) -> set[str]:
    return {row.fields["task"] for row in case.rows if "task" in row.fields}


class _Saved(NamedTuple):
    seq: int
    id: str | None
    parent: str | None
    run: str | None


def _abandoned(case: Case, rows: Sequence[Row]) -> Iterator[tuple[range, str | None]]:
    """The stretches of rows that a fork left behind, each with the run that forked."""
    saved = [
        _Saved(row.seq, *map(row.fields.get, ("checkpoint", "parent", "run")))
        for row in rows
        if row.kind == "checkpoint" and "ns" not in row.fields
    ]
    # Under durability="exit" a fork saves nothing until its run ends, if that ever does.
    if all(one.run != case.opened.fields["run"] for one in saved):
        for row in rows:
            start = row.fields.get("forks") if row.kind == "run" else None
            if row.fields.get("run") == case.opened.fields["run"] and start:
                saved.append(_Saved(row.seq, None, start, row.fields["run"]))
    later, skipped = None, False
    for one in reversed(saved):
        if later and one.id == later.id:
            later = one  # Saved twice.
        elif later and one.id != later.parent:
            skipped = True
        else:
            if later and skipped:
                yield range(one.seq + 1, later.seq), later.run
            later, skipped = one, False
    if later and skipped:
        yield range(later.seq), later.run


def model_call(case: Case, found: Candidates, action: Json, values: Marking) -> Link:
    if not found.replies:
        return Link(found.link)
    call = case.opened.fields.get("call")
    pairs = [(row, one) for row in found.replies for one in _proposals(row, call, values) or [None]]
    if found.repeats:
        pairs = _matching(pairs, case.header.name, action)
    if len({row.seq for row, _ in pairs}) != 1:
        return Link("ambiguous")
    model, proposed = pairs[0]
    return Link(found.link, model, proposed if all(one == proposed for _, one in pairs) else None)


def _proposals(model: Row, call: str | None, values: Marking) -> list[Json]:
    others = values.read(model.fields.get("others"))
    replies = [values.read(model.fields["reply"]), *(others if isinstance(others, list) else ())]
    listed = (reply.get("tool_calls") for reply in replies if call and isinstance(reply, dict))
    calls = [one for each in listed if isinstance(each, list) for one in each]
    return [one for one in calls if isinstance(one, dict) and one.get("id") == call]


def tool_calls(case: Case, rows: list[Row], link: Link, action: Json, values: Marking) -> list[Row]:
    """Of the rows with the request's task and id, those that can be its own."""
    call = case.opened.fields.get("call")
    twice = link.model and link.model.fields.get("tool_calls", []).count(call) > 1
    if not (twice or link.link == "ambiguous" or len(rows) > len(case.passes)):
        return rows
    pairs = [
        (row, {"name": row.fields.get("name"), "args": values.read(row.fields.get("args"))})
        for row in rows
    ]
    return [row for row, _ in _matching(pairs, case.header.name, action)]


def _matching(pairs: list[tuple[Row, Json]], name: str, action: Json) -> list[tuple[Row, Json]]:
    """A gate can have another name than its tool, so a name only counts if some call has it."""

    def part(call: Json, key: str) -> Json:
        return call.get(key) if call else MISSING

    if any(plain(part(call, "name")) == name for _, call in pairs):
        pairs = [(row, call) for row, call in pairs if not _differ(part(call, "name"), name)]
    return [(row, call) for row, call in pairs if not _differ(part(call, "args"), action)]


def _differ(one: Json, other: Json) -> bool:
    """A default or a gate inside the tool adds keys, so only shared ones count.

    What is not proven differs from nothing. Otherwise an erasure could choose the link.
    """
    if any(type(side) is Unproven or side in (ERASED, MISSING, SECRET) for side in (one, other)):
        return False
    if tag_of(one) == "$int":  # An action holds a large integer as its digits.
        one = one["$int"]
    if isinstance(one, dict) and isinstance(other, dict):
        return any(_differ(one[key], other[key]) for key in one.keys() & other.keys())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) != len(other) or any(map(_differ, one, other))
    return bool(one != other) and str(one) != str(other)  # Validation makes 5 of "5".
