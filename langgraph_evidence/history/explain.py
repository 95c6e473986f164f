"""The five questions about a request, and what happened then, as plain JSON.

`explain` is pure: rows, values and logged policies go in, and no database is asked. The
result holds no wording, and docs/reference/reading.md gives its shape. It has rows as events, so
each `seq` names the row to check against. Content that is gone reads `[erased]`, or whatever the
reader gives for a value that it lacks. `unproven` has the paths of what was left in its place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.outcome import outcome_of
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import SECTIONS, assemble
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import link
from langgraph_evidence.history.branches import root_checkpoints
from langgraph_evidence.history.events import Event, Rows, event
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import ERASED, Json, later, timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Marking, holds, like, plain, separate
from langgraph_evidence.requests import fields

REACH = 500
"""How many rows of one kind are searched: back from the request, and on from a pass."""
LAG = 50
"""By how many checkpoints the saving of a request's own may trail the request."""
USES = (kinds.Tool, kinds.Request)
"""The kinds of row that show a tool call's id being put to use."""


@dataclass(frozen=True)
class Sources:
    """The rows that an explanation is made from. Choosing them needs no value."""

    case: Case
    run: Row | None
    models: link.Candidates
    tools: list[kinds.Tool]

    @property
    def rows(self) -> list[Row]:
        found = (self.run, *self.models.replies, *self.case.rows, *self.tools)
        return [row for row in found if row]


def case_in(request: str, rows: Rows) -> Case:
    found = rows.requests.get(request)
    if not found or found[0].kind != "request":
        raise EvidenceError(f"the row that opened request {request} is not there; run verify")
    return Case.of(found)


def kinds_before(case: Case) -> tuple[type[Row], ...]:
    """The kinds of row that are searched before the request."""
    return (kinds.Checkpoint, kinds.Run, kinds.Model, *(USES if case.opened.call else ()))


def first_passes(case: Case) -> list[Row]:
    """For a tool call's request, each run's first pass. Its tool's row comes after that."""
    return list({row.run: row for row in reversed(case.passes) if case.opened.call}.values())


def sources(request: str, rows: Rows) -> Sources:
    case = case_in(request, rows)
    opened, tasks = case.opened, link.tasks_of(case)
    earlier = [row for kind in kinds_before(case) for row in rows.before(kind, opened.seq, REACH)]
    run = next((row for row in earlier if row.kind == "run" and row.run == opened.run), None)
    earlier += _saved_late(opened, earlier, rows)
    tools = [
        row
        for start in first_passes(case)
        for row in rows.after(kinds.Tool, start.seq, REACH)
        if row.call == opened.call and row.task in tasks and row.run == start.run
    ]
    by_seq = attrgetter("seq")
    models = link.candidates(case, sorted(earlier, key=by_seq))
    return Sources(case, run, models, sorted(tools, key=by_seq))


def _saved_late(opened: kinds.Request, earlier: list[Row], rows: Rows) -> list[kinds.Checkpoint]:
    """The checkpoints after a request that still show which branch it is on."""
    late = rows.after(kinds.Checkpoint, opened.seq, LAG)
    ids = [row.checkpoint for row in late]
    if (own := opened.checkpoints[""]) in ids:
        return late[: ids.index(own) + 1]
    # Under durability="exit" the run's only checkpoint comes last, and names where the run began.
    roots = [row for row in root_checkpoints([*earlier, *late]) if row.run == opened.run]
    return [row for row in roots[:1] if row.seq > opened.seq]


def explain(
    request: str,
    rows: Rows,
    values: Marking,
    policies: Mapping[str, Policy],
    today: Case | None = None,
    now: str | None = None,
) -> dict[str, Json]:
    """`rows` is the thread, or any part of it that has the rows within `REACH` and `LAG`.

    `today` is the case as its gate would count it now. By default the rows alone decide.
    `now` only tells whether a request that waits has run out of time.
    """
    found = sources(request, rows)
    case, opened, today = found.case, found.case.opened, today or found.case

    def read(row: Row | None) -> Event | None:
        return event(row, values) if row else None

    def all_of(*names: str) -> list[Event]:
        return [event(row, values) for row in case.rows if row.kind in names]

    disclosed = fields.disclosed(case, values)
    shown = _shown(case, disclosed)
    first = fields.disclosed(case.as_proposed, values) if case.corrections else disclosed
    asked = _shown(case, first)["action"] if case.corrections else shown["action"]
    action = ERASED if first.gone else asked
    linked = link.model_call(case, found.models, action, values)
    model, proposed = read(linked.model), linked.proposed
    tools = link.tool_calls(case, found.tools, linked, action, values)
    too_many = len(tools) > len(case.passes)
    policy = policies.get(opened.policy)
    policy = policy and policy.as_of(opened.roster)
    ends = {(item["kind"], item["attempt"]): item for item in all_of("result", "outcome")}
    answers = {
        "request": request,
        "thread": opened.thread,
        "seq": opened.seq,
        "time": opened.time,
        "name": case.header.name,
        "node": opened.node,
        "digest": case.digest,
        "status": today.status,
        "verdict": today.verdict,
        "outcome": outcome_of(today, now or timestamp()),
        **({"changes_approvers": True} if case.changes_approvers else {}),
        "key": opened.key,
        "run": read(found.run),
        "saw": {"link": linked.link, "model": model}
        | _undecided(found.models.replies, linked.link == "ambiguous"),
        "chose": {
            "action": shown["action"],
            "tool_call": opened.call,
            "proposed": proposed,
            "alternatives": shown["alternatives"],
            "other_tools": _other_tools(model, proposed),
            **({"before_correction": asked} if case.corrections else {}),
        },
        "rule": {**shown["rule"], "policy": opened.policy}
        | ({"also": case.also.model_dump(mode="json")} if case.also else {}),
        "could_stop": {
            "people": policy and _people(case, policy, shown["asked_by"], disclosed.all_askers),
            "shown": shown,
            "undisclosed": dict(disclosed.gone),
            **({"told": told} if (told := all_of("notified")) else {}),
        },
        "answered": {
            "signers": [_signer(today, row, values, policies) for row in case.receipts],
            "decision": read(case.decision),
            **({"cancelled": read(case.cancelled)} if case.cancelled else {}),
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
            "replaces": opened.replaces,
        },
    }
    return separate(answers) if holds(answers) else answers | {"unproven": []}


def _shown(case: Case, found: fields.Disclosed) -> dict[str, Json]:
    sections, covered = assemble(found.leaves), {path[0] for path, _ in found.leaves}
    for name in set(SECTIONS) - covered:
        sections[name] = " or ".join(sorted(found.gone)) or ERASED
    return {**case.header.model_dump(mode="json"), **sections}


def _undecided(rows: Sequence[Row], undecided: bool) -> dict[str, list[int]]:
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
    own = proposed and proposed.get("name")
    return [name for name in names if name != own or holds(name) or holds(own)]


def _people(case: Case, policy: Policy, asked_by: Json, complete: bool) -> list[Json]:
    """Who could sign. `barred` is true if they asked or edited, and null if that is not known."""
    askers = [one for one in asked_by if not holds(one)] if isinstance(asked_by, list) else []
    # An asker's id can also have been erased before this request copied it.
    unknown = not complete or any(ERASED in str(asker) for asker in askers)
    created, at_once = case.header.created, case.roles_at("")
    escalations = [rule.escalate for rule in case.rules if rule.escalate]

    def since(roles: set[str]) -> Json:
        starts = [later(created, more.after) for more in escalations if roles & {*more.roles}]
        return {} if roles & at_once else {"from": min(starts)}

    return [
        {
            "id": person,
            "name": approver.name,
            "roles": list(approver.roles),
            "barred": person in askers or (None if unknown else False),
            **since({*approver.roles}),
        }
        for person, approver in sorted(policy.approvers.items())
        if set(approver.roles) & case.roles_at("~")
    ]


def _signer(
    case: Case, row: kinds.Receipt, values: Marking, policies: Mapping[str, Policy]
) -> Json:
    """`time` is when the receipt was filed, and `signed` is by the signer's own clock."""
    person, statement = row.approver, row.statement
    policy = policies.get(row.policy)
    approver = policy.as_of(row.roster).approvers.get(person) if policy else None
    return {
        "seq": row.seq,
        "time": row.time,
        "approver": person,
        "name": approver and approver.name,
        "verdict": statement["verdict"],
        "reason": values.read(row.reason),
        "signed": statement["time"],
        "counted": person in case.approvers
        and (statement["verdict"], statement["digest"]) == (case.verdict, case.digest),
        **({"corrected": True} if row.corrects else {}),
    }
