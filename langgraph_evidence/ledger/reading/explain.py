"""The five questions about a request, and what happened then, as plain JSON.

`explain` is pure: rows, values and logged policies go in, and no clock or database is asked. The
result holds no wording, which is in `story`, and docs/reading.md gives its shape. Rows stand in it
as events (see `events.event`), so each `seq` names the row to check against. Content that is gone
reads `[erased]`, or whatever the reader gives for a value that it lacks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import SECTIONS, assemble
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.ledger.reading.events import Event, Rows, event
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import Legible
from langgraph_evidence.record.rows import Row

REACH = 500
"""How many rows of one kind are searched: back from the request, and on from a pass."""
LAG = 50
"""By how many checkpoints the saving of a request's own may trail the request."""
LOOKED_BACK = ("run", "model", "checkpoint")


@dataclass(frozen=True)
class Sources:
    """The rows that an explanation is made from. Choosing them needs no value."""

    case: Case
    run: Row | None
    link: str
    model: Row | None
    tools: list[Row]

    @property
    def rows(self) -> list[Row]:
        return [row for row in (self.run, self.model, *self.case.rows, *self.tools) if row]


def case_in(request: str, rows: Rows) -> Case:
    found = rows.of_request(request)
    if not found or found[0].kind != "request":
        raise EvidenceError(f"the row that opened request {request} is not there; run verify")
    return Case.of(found)


def first_passes(case: Case) -> list[Row]:
    """The first pass of each run, after which that run's tool calls are looked for."""
    return list({row.fields.get("run"): row for row in reversed(case.passes)}.values())


def sources(request: str, rows: Rows) -> Sources:
    case = case_in(request, rows)
    opened, call = case.opened, case.opened.fields.get("call")
    runs, models, checkpoints = (rows.before(kind, opened.seq, REACH) for kind in LOOKED_BACK)
    late = rows.after("checkpoint", opened.seq, LAG)
    ids = [row.fields["checkpoint"] for row in late]
    if (own := opened.fields["checkpoints"][""]) in ids:
        checkpoints = checkpoints + late[: ids.index(own) + 1]
    run = next((row for row in runs if row.fields["run"] == opened.fields["run"]), None)
    tasks = {row.fields["task"] for row in case.rows if "task" in row.fields}
    tools = {
        row.seq: row
        for start in first_passes(case)
        for row in rows.after("tool", start.seq, REACH)
        if call and row.fields.get("call") == call and row.fields.get("task") in tasks
        if row.fields.get("run") == start.fields.get("run")
    }
    link, model = _model(opened, runs, models, checkpoints)
    return Sources(case, run, link, model, [tools[seq] for seq in sorted(tools)])


def _model(
    opened: Row, runs: list[Row], models: list[Row], checkpoints: list[Row]
) -> tuple[str, Row | None]:
    left = list(_abandoned(checkpoints))

    def led_here(row: Row) -> bool:
        return not any(row.seq in span and row.fields.get("run") != run for span, run in left)

    runs = [row for row in runs if led_here(row)]
    turn = max((row.seq for row in runs if row.fields["given"] == "input"), default=0)
    off = max((row.seq for row in runs if row.fields.get("capture") is False), default=0)
    call = opened.fields.get("call")
    # A reply from before a run without capture may not be the last, and call ids can recur.
    for row in reversed([row for row in models if "reply" in row.fields and led_here(row)]):
        if call and call in row.fields.get("tool_calls", ()) and not row.seq < turn <= off:
            return "recorded", row
        if not call and row.seq > max(turn, off):
            return "inferred", row
    return "capture_off" if off and off >= turn else "none", None


def _abandoned(checkpoints: list[Row]) -> Iterator[tuple[range, str | None]]:
    """The stretches of rows that a fork left behind, each with the run that forked."""
    later, skipped = None, False
    for row in reversed([row for row in checkpoints if "ns" not in row.fields]):
        if later and row.fields["checkpoint"] == later.fields["checkpoint"]:
            later = row  # Saved twice.
        elif later and row.fields["checkpoint"] != later.fields.get("parent"):
            skipped = True
        else:
            if later and skipped:
                yield range(row.seq + 1, later.seq), later.fields.get("run")
            later, skipped = row, False
    if later and skipped:
        yield range(later.seq), later.fields.get("run")


def explain(
    request: str, rows: Rows, values: Legible, policies: Mapping[str, Policy]
) -> dict[str, Json]:
    """`rows` is the thread, or any part of it that has the rows within `REACH` and `LAG`."""
    found = sources(request, rows)
    case, opened = found.case, found.case.opened

    def read(row: Row | None) -> Event | None:
        return event(row, values) if row else None

    def all_of(*kinds: str) -> list[Event]:
        return [event(row, values) for row in case.rows if row.kind in kinds]

    shown, undisclosed = _shown(case, values)
    model, call = read(found.model), opened.fields.get("call")
    proposed = _proposed(model, call)
    policy = policies.get(opened.fields["policy"])
    ends = {(item["kind"], item["attempt"]): item for item in all_of("result", "outcome")}
    return {
        "request": request,
        "thread": opened.thread,
        "seq": opened.seq,
        "time": opened.time,
        "name": case.header.name,
        "node": opened.node,
        "digest": case.digest,
        "status": case.status,
        "verdict": case.verdict,
        "run": read(found.run),
        "saw": {"link": found.link, "model": model},
        "chose": {
            "action": shown["action"],
            "tool_call": call,
            "proposed": proposed,
            "alternatives": shown["alternatives"],
            "other_tools": _other_tools(model, proposed),
        },
        "rule": {**shown["rule"], "policy": opened.fields["policy"]},
        "could_stop": {
            "people": policy and _people(case, policy, shown["asked_by"]),
            "shown": shown,
            "undisclosed": undisclosed,
        },
        "answered": {
            "signers": [_signer(case, row, values, policies) for row in case.receipts],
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
            "tools": [event(row, values) for row in found.tools],
            "stopped": read(case.stopped),
            "closed": read(case.closed),
            "moved": all_of("carried", "bound"),
            "replaces": opened.fields.get("replaces"),
        },
    }


def _shown(case: Case, values: Legible) -> tuple[dict[str, Json], dict[str, int]]:
    """A field that is gone takes its path with it, so such fields are counted."""
    fields = [values.top(reference) for reference in case.opened.fields["fields"]]
    leaves = [(tuple(field[0]), field[1]) for field in fields if isinstance(field, list)]
    gone = Counter(str(field) for field in fields if not isinstance(field, list))
    sections, covered = assemble(leaves), {path[0] for path, _ in leaves}
    for name in set(SECTIONS) - covered:
        sections[name] = " or ".join(sorted(gone))
    return {**case.header.model_dump(mode="json"), **sections}, dict(gone)


def _proposed(model: Event | None, call: str | None) -> Json:
    reply = model and model.get("reply")
    calls = reply.get("tool_calls") if isinstance(reply, dict) and call else None
    listed = calls if isinstance(calls, list) else []
    return next(
        (item for item in listed if isinstance(item, dict) and item.get("id") == call), None
    )


def tool_name(tool: Json) -> str:
    """Providers put the name at the top, or under `function`; their own tools have a type."""
    if not isinstance(tool, dict):
        return str(tool)
    inner = tool.get("function") or tool.get("toolSpec") or tool
    return str(inner.get("name") or inner.get("type") if isinstance(inner, dict) else inner)


def _other_tools(model: Event | None, proposed: Json) -> list[str] | None:
    tools = model.get("tools", []) if model else None
    if not isinstance(tools, list):
        return None
    return [name for name in map(tool_name, tools) if not proposed or name != proposed.get("name")]


def _people(case: Case, policy: Policy, asked_by: Json) -> list[Json]:
    """`barred` is for those who asked or edited, and null where that is no longer known."""
    askers = asked_by if isinstance(asked_by, list) else [ERASED]
    unknown = any(ERASED in str(asker) for asker in askers)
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


def _signer(case: Case, row: Row, values: Legible, policies: Mapping[str, Policy]) -> Json:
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
