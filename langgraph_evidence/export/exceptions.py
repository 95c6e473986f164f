"""What a report opens with: the requests that did not go the ordinary way, each in a sentence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.outcome import attempts
from langgraph_evidence.approval.show import listed, visible
from langgraph_evidence.export.amount import amount_of
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import Marking, marked, plain
from langgraph_evidence.render.blocks import side_by_side
from langgraph_evidence.render.explanation import outcome_sentence
from langgraph_evidence.render.rows import say
from langgraph_evidence.render.statuses import OUTCOMES
from langgraph_evidence.requests.fields import disclosed

KINDS = IN_DOUBT, FAILED, EDITED, REPEATED, REJECTED = (
    "In doubt",
    "Failed",
    "Edited",
    "Repeated",
    "Run and then rejected",
)


def passes_by_key(cases: Iterable[Case]) -> dict[str, list[Case]]:
    """A request that is asked again keeps its idempotency key, so the key tells one action."""
    found: dict[str, list[Case]] = {}
    for case in cases:
        if case.passes:
            found.setdefault(case.opened.key or case.id, []).append(case)
    return found


def twins_among(passed: dict[str, list[Case]], values: Marking) -> dict[str, str]:
    """By request, the first that passed with the same action under another key, as after a fork."""
    first, found = dict[str, str](), {}
    for case, *_ in passed.values():
        leaves = disclosed(case, values).leaves
        action = [(path, plain(leaf)) for path, leaf in leaves if path[0] == "action"]
        same = first.setdefault(repr((case.header.name, action)), case.id)
        if action and same != case.id:
            found[case.id] = same
    return found


def of(
    case: Case, item: Json, values: Marking, passed: dict[str, list[Case]], twins: dict[str, str]
) -> Iterator[tuple[str, str]]:
    """Each kind of exception that a request is, with what happened. `item` describes the case."""
    if kind := {"in_doubt": IN_DOUBT, "failed": FAILED}.get(item["outcome"]):
        errors = [say(row, values) for row in case.rows if "error" in row.fields]
        yield kind, " ".join([outcome_sentence(item), *errors[:1]])
    if edits := [*_edits(case, marked(item), values)]:
        yield EDITED, " ".join(edits)
    same = passed[case.opened.key or case.id] if case.passes else []
    if len(ends := [OUTCOMES[end].label for each in same for end in attempts(each)]) > 1:
        key = visible(f"Its idempotency key is {item['key']}.")
        yield REPEATED, f"It was let through {len(ends):,} times: {', then '.join(ends)}. {key}"
    elif case.id in twins and _matters(item):
        earlier = visible(twins[case.id][:8])
        yield REPEATED, f"Request {earlier}, which reads the same, was let through before it."
    objections = [row for row in case.receipts if row.statement["verdict"] != "approve"]
    if case.passes and objections:
        said = [say(row, values) for row in objections]
        yield REJECTED, " ".join(["The gate let it through, and a person said no.", *said])


def _matters(item: Json) -> bool:
    """A lookup is repeated all the time."""
    return bool(item["signed_by"] or amount_of(item["action"]))


def _edits(case: Case, item: Json, values: Marking) -> Iterator[str]:
    if case.corrections:
        changed = side_by_side(item["before_correction"], item["action"]).rows
        changes = [f"{field} from {old} to {new}" for field, old, new in changed]
        people = visible(listed(dict.fromkeys(row.approver for row in case.corrections)))
        yield f"{people} corrected {listed(changes or ['the action'])}."
    if isinstance(case.closed, kinds.Replaced) and case.closed.code == "action_changed":
        yield say(case.closed, values)
