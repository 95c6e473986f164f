"""The five questions about a request, and what happened then, as plain JSON.

`explain` is pure: rows, values and logged policies go in, and no clock or database is asked. The
result holds no wording, which is in `story`, and docs/reading.md gives its shape. Rows stand in it
as events (see `events.event`), so each `seq` names the row to check against. Content that is gone
reads `[erased]`, or whatever the reader gives for a value that it lacks. `unproven` has the paths
of what was left in a value's place.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import SECTIONS, assemble
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import link
from langgraph_evidence.history.events import Event, Rows, event
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Marking, holds, like, plain, separate
from langgraph_evidence.requests import fields

REACH = 500
"""How many rows of one kind are searched: back from the request, and on from a pass."""
LAG = 50
"""By how many checkpoints the saving of a request's own may trail the request."""
USES = ("tool", "request")
"""The kinds of row that show a tool call's id being put to use."""


@dataclass(frozen=True)
class Sources:
    """The rows that an explanation is made from. Choosing them needs no value."""

    case: Case
    run: Row | None
    models: link.Candidates
    tools: list[Row]

    @property
    def rows(self) -> list[Row]:
        found = (self.run, *self.models.replies, *self.case.rows, *self.tools)
        return [row for row in found if row]


def case_in(request: str, rows: Rows) -> Case:
    found = rows.of_request(request)
    if not found or found[0].kind != "request":
        raise EvidenceError(f"the row that opened request {request} is not there; run verify")
    return Case.of(found)


def looked_back(case: Case) -> tuple[str, ...]:
    """The kinds of row that are searched before the request."""
    uses = USES if "call" in case.opened.fields else ()
    return ("checkpoint", "run", "model", *uses)


def first_passes(case: Case) -> list[Row]:
    """The first pass of each run, after which that run's tool calls are looked for."""
    return list({row.fields.get("run"): row for row in reversed(case.passes)}.values())


def sources(request: str, rows: Rows) -> Sources:
    case = case_in(request, rows)
    opened, call = case.opened, case.opened.fields.get("call")
    checkpoints, runs, *others = (rows.before(k, opened.seq, REACH) for k in looked_back(case))
    checkpoints = checkpoints + _saved_late(opened, checkpoints, rows)
    run = next((row for row in runs if row.fields["run"] == opened.fields["run"]), None)
    tasks = link.tasks_of(case)
    tools = {
        row.seq: row
        for start in first_passes(case)
        for row in rows.after("tool", start.seq, REACH)
        if call and row.fields.get("call") == call and row.fields.get("task") in tasks
        if row.fields.get("run") == start.fields.get("run")
    }
    earlier = sorted(chain(checkpoints, runs, *others), key=lambda row: row.seq)
    models = link.candidates(case, earlier)
    return Sources(case, run, models, [tools[seq] for seq in sorted(tools)])


def _saved_late(opened: Row, saved: list[Row], rows: Rows) -> list[Row]:
    """The checkpoints after a request that still show which branch it is on."""
    late, run = rows.after("checkpoint", opened.seq, LAG), opened.fields["run"]
    ids = [row.fields["checkpoint"] for row in late]
    if (own := opened.fields["checkpoints"][""]) in ids:
        return late[: ids.index(own) + 1]
    # Under durability="exit" the run's only checkpoint comes last, and names where the run began.
    roots = [row for row in saved + late if "ns" not in row.fields and row.fields.get("run") == run]
    return [row for row in roots[:1] if row.seq > opened.seq]


def explain(
    request: str,
    rows: Rows,
    values: Marking,
    policies: Mapping[str, Policy],
    today: Case | None = None,
) -> dict[str, Json]:
    """`rows` is the thread, or any part of it that has the rows within `REACH` and `LAG`.

    `today` is the case as its gate would count it now. Without it, the rows have the last word.
    """
    found = sources(request, rows)
    case, opened, today = found.case, found.case.opened, today or found.case

    def read(row: Row | None) -> Event | None:
        return event(row, values) if row else None

    def all_of(*kinds: str) -> list[Event]:
        return [event(row, values) for row in case.rows if row.kind in kinds]

    disclosed = fields.disclosed(case, values)
    shown = _shown(case, disclosed)
    tie = link.model_call(case, found.models, shown["action"], values)
    model, proposed = read(tie.model), tie.proposed
    tools = link.tool_calls(case, found.tools, tie, shown["action"], values)
    too_many = len(tools) > len(case.passes)
    policy = policies.get(opened.fields["policy"])
    ends = {(item["kind"], item["attempt"]): item for item in all_of("result", "outcome")}
    told = {
        "request": request,
        "thread": opened.thread,
        "seq": opened.seq,
        "time": opened.time,
        "name": case.header.name,
        "node": opened.node,
        "digest": case.digest,
        "status": today.status,
        "verdict": today.verdict,
        "run": read(found.run),
        "saw": {"link": tie.link, "model": model}
        | _undecided(found.models.replies, tie.link == "ambiguous"),
        "chose": {
            "action": shown["action"],
            "tool_call": opened.fields.get("call"),
            "proposed": proposed,
            "alternatives": shown["alternatives"],
            "other_tools": _other_tools(model, proposed),
        },
        "rule": {**shown["rule"], "policy": opened.fields["policy"]},
        "could_stop": {
            "people": policy and _people(case, policy, shown["asked_by"], disclosed.all_askers),
            "shown": shown,
            "undisclosed": dict(disclosed.gone),
        },
        "answered": {
            "signers": [_signer(today, row, values, policies) for row in case.receipts],
            "decision": read(case.decision),
            "refused": all_of("refused"),
            "reopened": all_of("reopened"),
        },
        "happened": {
            "attempts": [
                {
                    "attempt": item["attempt"],
                    "pass": item,
                    **{kind: ends.get((kind, item["attempt"])) for kind in ("result", "outcome")},
                }
                for item in all_of("pass")
            ],
            "tools": [event(row, values) for row in tools if not too_many],
            **_undecided(tools, too_many),
            "stopped": read(case.stopped),
            "closed": read(case.closed),
            "moved": all_of("carried", "bound"),
            "replaces": opened.fields.get("replaces"),
        },
    }
    return separate(told) if holds(told) else told | {"unproven": []}


def _shown(case: Case, found: fields.Disclosed) -> dict[str, Json]:
    sections, covered = assemble(found.leaves), {path[0] for path, _ in found.leaves}
    for name in set(SECTIONS) - covered:
        sections[name] = " or ".join(sorted(found.gone)) or ERASED
    return {**case.header.model_dump(mode="json"), **sections}


def _undecided(rows: list[Row], undecided: bool) -> dict[str, list[int]]:
    """The rows to look at, where the record does not tell which of them is the right one."""
    return {"candidates": [row.seq for row in rows]} if undecided else {}


def tool_name(tool: Json) -> str:
    """Providers put the name at the top, or under `function`; their own tools have a type."""
    if not isinstance(tool := plain(tool), dict):
        return str(tool)
    inner = tool.get("function") or tool.get("toolSpec") or tool
    return str(inner.get("name") or inner.get("type") if isinstance(inner, dict) else inner)


def _other_tools(model: Event | None, proposed: Json) -> list[Json] | None:
    tools = model.get("tools", []) if model else None
    if not isinstance(tools, list):
        return None
    names = [like(tool, tool_name(tool)) for tool in tools]
    return [name for name in names if not proposed or name != proposed.get("name")]


def _people(case: Case, policy: Policy, asked_by: Json, complete: bool) -> list[Json]:
    """`barred` is for those who asked or edited, and null where that is no longer known."""
    askers = [one for one in asked_by if not holds(one)] if isinstance(asked_by, list) else []
    # An asker's id can also have been erased before this request copied it.
    unknown = not complete or any(ERASED in str(asker) for asker in askers)
    return [
        {
            "id": person,
            "name": approver.name,
            "roles": list(approver.roles),
            "barred": person in askers or (None if unknown else False),
        }
        for person, approver in sorted(policy.approvers.items())
        if set(approver.roles) & set(case.header.rule.roles)
    ]


def _signer(case: Case, row: Row, values: Marking, policies: Mapping[str, Policy]) -> Json:
    """`time` is when the receipt was filed, and `signed` is by the signer's own clock."""
    person, statement = row.fields["approver"], row.fields["statement"]
    policy = policies.get(row.fields["policy"])
    approver = policy.approvers.get(person) if policy else None
    return {
        "seq": row.seq,
        "time": row.time,
        "approver": person,
        "name": approver and approver.name,
        "verdict": statement["verdict"],
        "reason": values.read(row.fields["reason"]),
        "signed": statement["time"],
        "counted": person in case.approvers and statement["verdict"] == case.verdict,
    }
