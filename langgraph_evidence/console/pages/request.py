"""One request: its fields and the form that signs them, or the five answers."""

from __future__ import annotations

import json
import re
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Body
from fastapi.responses import Response

from langgraph_evidence.approval.request import SECTIONS, Request, pointer, walk
from langgraph_evidence.console.context import PageError, Visit, Visiting
from langgraph_evidence.console.templating import warnings_of
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.history.queues import Shown, write_row
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.unproven import MARK, holds, marked, plain
from langgraph_evidence.render import blocks, explanation, statuses

router = APIRouter()


class ShownField(NamedTuple):
    """A signed field, in the form in which `digest.js` reads it back from the page."""

    label: str
    value: str
    salt: str


@router.get("/requests/{id}")
def page(visit: Visiting, id: str) -> Response:
    try:
        entry = visit.ledger.read(lookup.request(id))
    except EvidenceError as error:
        raise PageError(404, "No such request", str(error).partition("; `")[0]) from None
    with lookup.readable(entry.thread_id):
        return _page(visit, visit.ledger.shown_request(entry))


def _page(visit: Visit, item: Shown) -> Response:
    case = item.case
    expired, written = case.expired(timestamp()), visit.ledger.read(write_row(case))
    if same := visit.unchanged(stamp := visit.stamp(len(case.rows), case.status, expired, written)):
        return same
    explained = marked(visit.ledger.explain(case.id))
    state = marked(visit.ledger.state_at(case.opened.thread, written)) if written else {}
    own = [write for write in state.get("pending", ()) if write["seq"] == written]
    replacement = case.closed.by if isinstance(case.closed, kinds.Replaced) else None
    return visit.page(
        "request.html",
        stamp=stamp,
        item=item,
        open=case.status in ("waiting", "review") and not expired,
        whole=len(item.request.salts) == len(case.fields),
        header=json.dumps(case.header.model_dump(mode="json"), indent=2),
        sections={name: _fields(item.request, name) for name in SECTIONS},
        replacement=replacement,
        correction=_correction(explained["chose"]),
        changes=_changes(visit, item, replacement),
        outcome=statuses.outcome(case, expired),
        wrote=[(w["channel"], _to_cut(w["value"])) for w in own],
        explanation=explained,
        answers=explanation.sections(explained),
        keys=json.dumps(_passkeys(visit)),
        legend=blocks.legend(explained) or [blocks.UNPROVEN] * any(holds(w) for w in own),
    )


# FastAPI 0.115 would take the annotation "None" for a body, which a 204 must not have.
@router.post("/receipts", status_code=204, response_model=None)
def submit(visit: Visiting, receipt: Annotated[dict[str, Json], Body()]) -> None:
    visit.require_policy()  # Without a policy, the ledger would trust the one in the log.
    visit.ledger.submit(receipt)


def _correction(chose: Json) -> blocks.Table | None:
    if "before_correction" not in chose:
        return None
    return blocks.side_by_side(chose["before_correction"], chose["action"])


def _to_cut(value: Json) -> str:
    """The page shows only its start, so the mark for any part of it goes first."""
    return MARK * holds(value) + blocks.literal(plain(value))


def _fields(request: Request, section: str) -> list[ShownField]:
    content = request.marked[section]
    shown = zip(walk(content), blocks.signed_fields(content), strict=True)
    return [
        ShownField(_numbered(label), value, request.salts.get(pointer((section, *path)), ""))
        for (path, _), (label, value) in shown
    ]


def _numbered(label: str) -> str:
    """A section that is a list counts from one: `[0].what` reads `#1 what`."""
    return re.sub(r"^\[(\d+)\]\.?", lambda item: f"#{int(item[1]) + 1} ", label).rstrip()


def _passkeys(visit: Visit) -> list[str]:
    """The passkeys to offer, even those that may not sign: only the guard can say why not."""
    people = visit.policy.approvers if visit.policy else {}
    chosen = [people[visit.person]] if visit.person else people.values()
    return [line for approver in chosen for line in approver.passkeys]


def _changes(visit: Visit, item: Shown, later: str | None) -> dict[str, list[tuple[str, str, str]]]:
    """By the id of an earlier or a later request: each field that differs, old and new."""
    earlier = [warning.earlier for warning in warnings_of(item) if not warning.same_action]
    others = visit.ledger.requests_by_id(item.case.opened.thread, filter(None, [*earlier, later]))
    found = {}
    for id, other in others.items():
        old, new = map(_flat, (item.request, other) if id == later else (other, item.request))
        both = [(key, old.get(key, "absent"), new.get(key, "absent")) for key in old | new]
        found[id] = [change for change in both if change[1] != change[2]]
    return found


def _flat(request: Request) -> dict[str, str]:
    compared = {name: request.marked[name] for name in ("action", "context", "alternatives")}
    return dict(blocks.signed_fields(compared))
