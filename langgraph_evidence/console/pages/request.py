"""One request: its fields and the form that signs them or, later, the five answers."""

from __future__ import annotations

import json
import re
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Body
from fastapi.responses import Response

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.request import SECTIONS, Request, pointer, walk
from langgraph_evidence.console.context import PageError, Visit, Visiting
from langgraph_evidence.console.status import VERDICTS, Item, outcome
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.unproven import marked
from langgraph_evidence.render import blocks
from langgraph_evidence.render import explanation as story
from langgraph_evidence.requests.fields import load_request
from langgraph_evidence.store import requests, search
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op

router = APIRouter()
_NEARBY = 50  # A task's writes follow its pass, among those of the tasks that ran beside it.


class ShownField(NamedTuple):
    """As `digest.js` reads it back from the page."""

    label: str
    value: str
    salt: str


@router.get("/requests/{id}")
def page(visit: Visiting, id: str) -> Response:
    session = visit.session
    try:
        entry = session.read(lookup.request(id))
    except EvidenceError as error:
        raise PageError(404, "No such request", str(error).partition("; `")[0]) from None
    with lookup.readable(entry.thread_id):
        return _page(visit, session.read(requests.case_of(entry)))


def _page(visit: Visit, case: Case) -> Response:
    session = visit.session
    item = session.read(Item.load(session.cipher, case, visit.policy))
    case = item.case  # As it stands under today's policy.
    expired, written = case.expired(timestamp()), session.read(_write_row(case))
    if same := visit.unchanged(stamp := visit.stamp(len(case.rows), case.status, expired, written)):
        return same
    explanation = marked(visit.ledger.explain(case.id))
    state = marked(visit.ledger.state_at(case.opened.thread, written)) if written else {}
    pending = state.get("pending", ())
    return visit.page(
        "request.html",
        stamp=stamp,
        item=item,
        open=case.status in ("waiting", "review") and not expired,
        whole=len(item.request.salts) == len(case.fields),
        header=json.dumps(case.header.model_dump(mode="json"), indent=2),
        sections={name: _fields(item.request, name) for name in SECTIONS},
        changes=session.read(_changes(session.cipher, item)),
        outcome=outcome(case, expired),
        wrote=[(w["channel"], blocks.literal(w["value"])) for w in pending if w["seq"] == written],
        explanation=explanation,
        answers=story.sections(explanation),
        keys=json.dumps(_passkeys(visit)),
        verdicts=VERDICTS,
        legend=blocks.legend(explanation),
    )


@router.post("/receipts", status_code=204)
def submit(visit: Visiting, receipt: Annotated[dict[str, Json], Body()]) -> None:
    visit.sound_policy()  # With none, the ledger would go by the policy in the log.
    visit.ledger.submit(receipt)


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
    """Also of those who may not sign this: the guard's refusal says why, and a browser's cannot."""
    people = visit.policy.approvers if visit.policy else {}
    chosen = [people[visit.person]] if visit.person else people.values()
    return [line for approver in chosen for line in approver.passkeys]


def _write_row(case: Case) -> Op[int | None]:
    """The row in which the gate's step set its part of the state."""
    if case.passes and case.ended == "finished":
        task = case.task.rpartition(":")[2]
        for row in (
            yield from search.after(case.opened.thread, "write", case.passes[-1].seq, _NEARBY)
        ):
            if row.fields["task"] == task:
                return row.seq
    return None


def _changes(cipher: Cipher, item: Item) -> Op[dict[str, list[tuple[str, str, str]]]]:
    """By the id of an earlier or a later request: each field that differs, old and new."""
    later = item.case.closed and item.case.closed.fields.get("by")
    earlier = [one.request for one in item.warnings if one.what not in ("ran", "in_doubt")]
    found = {}
    for id in [*earlier, later] if later else earlier:
        if other := (yield from requests.case(item.case.opened.thread, id)):
            old, new = _flat((yield from load_request(cipher, other))), _flat(item.request)
            old, new = (new, old) if id == later else (old, new)
            both = [(key, old.get(key, "absent"), new.get(key, "absent")) for key in old | new]
            found[id] = [change for change in both if change[1] != change[2]]
    return found


def _flat(request: Request) -> dict[str, str]:
    compared = {name: request.marked[name] for name in ("action", "context", "alternatives")}
    return dict(blocks.signed_fields(compared))
