"""One request: its fields and the form that signs them, or the five answers."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Body
from fastapi.responses import Response

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import Case, Entry
from langgraph_evidence.approval.receipt import Receipt
from langgraph_evidence.approval.request import Request
from langgraph_evidence.console import signed_fields
from langgraph_evidence.console.context import PageError, Visit, Visiting
from langgraph_evidence.console.templating import warnings_of
from langgraph_evidence.errors import EvidenceError, ReceiptRefused
from langgraph_evidence.history import lookup, one_request, queues, scopes
from langgraph_evidence.history.queues import Shown
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.unproven import MARK, holds, marked, plain
from langgraph_evidence.render import blocks, explanation, signing, statuses
from langgraph_evidence.verify.report import Problem

router = APIRouter()
_HIDDEN = "Not shown: the rest of this thread is not yours to see."
_DAMAGED = "Not shown: another part of this thread is damaged. The thread's page says which."


class Surroundings(NamedTuple):
    """A request explained, with what its thread adds to its own rows."""

    explained: Json
    wrote: list[Json]
    """What its step set in the state."""
    withheld: str | None = None
    """Why the thread adds nothing, if so."""


@router.get("/requests/{id}")
def page(visit: Visiting, id: str) -> Response:
    ledger = visit.ledger
    try:
        entry = ledger.read(one_request.find(id, _can_see(visit)))
    except EvidenceError as error:
        raise PageError(404, "No such request", str(error).partition("; `")[0]) from None
    sees_thread = visit.sees_all or ledger.read(scopes.may_see(entry.thread_id, visit.can_see))
    if problems := ledger.read(ledger.using(one_request.problems, entry)):
        return _unverified(visit, entry, problems, sees_thread)
    with lookup.readable(entry.thread_id):
        return _page(visit, ledger.shown_request(entry), sees_thread)


# FastAPI 0.115 would take the annotation "None" for a body, which a 204 must not have.
@router.post("/receipts", status_code=204, response_model=None)
def submit(visit: Visiting, receipt: Annotated[dict[str, Json], Body()]) -> Response:
    policy = visit.require_policy()  # Without a policy, the ledger would trust the one in the log.
    parsed, ledger = Receipt.parse(receipt), visit.ledger

    def recorded() -> Case:
        id = parsed.statement.request
        case: Case | None = ledger.read(one_request.receipt_is_for(id, _can_see(visit)))
        if case is None:
            raise PageError(404, "No such request", "There is no such request. Nothing was filed.")
        return case

    entry = recorded().entry()
    try:
        ledger.submit(receipt)
    except ReceiptRefused as refused:
        sentences = signing.refusal(refused, ledger.shown_request(entry).case, policy)
        raise PageError(400, "Refused", sentences) from None
    filed = guard.filed_as(parsed, recorded())  # A second approval by one person is not.
    return Response(status_code=204, headers={"X-Filed": "yes" if filed else "no"})


def _can_see(visit: Visit) -> Callable[[Case], bool] | None:
    return None if visit.sees_all else visit.can_see_request


def _unverified(visit: Visit, entry: Entry, problems: list[Problem], sees_thread: bool) -> Response:
    """No verdict, signature or outcome is shown: any of them may be what was forged."""
    if same := visit.unchanged(stamp := visit.stamp(problems, visit.person)):
        return same
    return visit.page(
        "unverified.html", stamp=stamp, entry=entry, problems=problems, sees_thread=sees_thread
    )


def _page(visit: Visit, item: Shown, sees_thread: bool) -> Response:
    case, policy, ledger = item.case, visit.policy, visit.ledger
    expired, written, tool_failed = case.expired(timestamp()), None, False
    with suppress(EvidenceError):  # `_surroundings` reports a damaged row of the thread.
        tool_failed = ledger.read(one_request.tool_failed(case))
        written = ledger.read(queues.write_row(case))
    is_open = case.status in ("waiting", "review") and not expired
    whole, signer = len(item.request.salts) == len(case.fields), _signer(visit, case)
    own = signing.own_signature(item, signer, policy)
    obstacle = policy and visit.person and signing.obstacle(item, visit.person, policy)
    outcome = statuses.outcome(case, expired, tool_failed)
    if case.changes_approvers:
        outcome = statuses.change_outcome(case, policy)
    shown = len(case.rows), case.status, item.signers, outcome, written, item.trouble, whole
    if same := visit.unchanged(stamp := visit.stamp(shown, expired, visit.person, own, obstacle)):
        return same
    around = _surroundings(visit, case, written, sees_thread)
    explained, history = around.explained, signed_fields.history(item.request)
    replacement = case.closed.by if isinstance(case.closed, kinds.Replaced) else None
    signed_last = signer in case.approvers and case.receipts[-1].approver == signer
    return visit.page(
        "request.html",
        stamp=stamp,
        item=item,
        open=is_open,
        whole=whole,
        sees_thread=sees_thread,
        header=json.dumps(case.header.model_dump(mode="json"), indent=2),
        sections=signed_fields.sections(item.request),
        history=history,
        replacement=replacement,
        correction=_correction(explained["chose"]),
        changes=_changes(visit, item, replacement),
        outcome=outcome,
        wrote=[(write["channel"], _to_cut(write["value"])) for write in around.wrote],
        explanation=explained,
        answers=_answers(around, without_history=bool(history)),
        legend=blocks.legend(explained) or [blocks.UNPROVEN] * holds(around.wrote),
        keys=json.dumps(_passkeys(visit)),
        editable=signed_fields.editable(item) if is_open and whole else [],
        obstacle=obstacle,
        barred=signing.barred(item, policy) if policy and not visit.person else [],
        own=own,
        void_receipts=_void_receipts(item),
        next=_next(visit, signer, case) if own or obstacle else None,
        too_late="" if is_open or signed_last else signing.why_too_late(case, policy),
    )


def _signer(visit: Visit, case: Case) -> str | None:
    """Whom "you" means. With no sign-in, the script names the receipt that it has just sent."""
    sent = visit.request.headers.get("x-signed")
    own = (row.approver for row in case.receipts if row.statement["reason"] == sent)
    return visit.person or next(own, None)


def _void_receipts(item: Shown) -> list[int]:
    """The rows of approvals that a correction or a change of policy has set aside."""
    case = item.case
    counted = case.approvers if case.verdict == "approve" else item.signers
    current = {row.seq for row in case.current_receipts if row.approver in counted}
    approvals = (row for row in case.receipts if row.statement["verdict"] == "approve")
    return [row.seq for row in approvals if row.seq not in current]


def _next(visit: Visit, person: str | None, case: Case) -> str | None:
    id: str | None = visit.ledger.using(queues.next_for, person, visit.can_see_request, case.id)
    return id


def _surroundings(visit: Visit, case: Case, written: int | None, sees_thread: bool) -> Surroundings:
    ledger = visit.ledger
    if sees_thread:
        with suppress(EvidenceError), lookup.readable():
            state = marked(ledger.state_at(case.opened.thread, written)) if written else {}
            own = [write for write in state.get("pending", ()) if write["seq"] == written]
            return Surroundings(marked(ledger.explain(case.id)), own)
    explained = ledger.read(ledger.using(one_request.explained_alone, case))
    return Surroundings(marked(explained), [], _DAMAGED if sees_thread else _HIDDEN)


def _answers(around: Surroundings, without_history: bool) -> list[blocks.Section]:
    """The summary, the five answers, and what happened."""
    answers = explanation.sections(around.explained)
    if around.withheld:
        answers[1] = answers[1]._replace(blocks=[around.withheld])
    if without_history:  # The page has a card for it.
        answers[4] = answers[4]._replace(blocks=[*map(_without_history, answers[4].blocks)])
        # "What happened" begins with a sentence for each event.
        events = len(around.explained["could_stop"]["shown"]["history"])
        answers[-1] = answers[-1]._replace(blocks=answers[-1].blocks[events:])
    return answers


def _without_history(block: blocks.Block) -> blocks.Block:
    if not isinstance(block, blocks.Fields):
        return block
    return blocks.Fields([item for item in block.items if not item[0].startswith("history[")])


def _correction(chose: Json) -> blocks.Table | None:
    if "before_correction" not in chose:
        return None
    return blocks.side_by_side(chose["before_correction"], chose["action"])


def _to_cut(value: Json) -> str:
    """The page shows only its start, so the mark for any part of it goes first."""
    return MARK * holds(value) + blocks.literal(plain(value))


def _passkeys(visit: Visit) -> list[str]:
    """The passkeys to offer: the visitor's, or everyone's if nobody has to sign in."""
    people = visit.policy.approvers if visit.policy else {}
    chosen = [one for id, one in people.items() if visit.person in (None, id)]
    return [line for approver in chosen for line in approver.passkeys]


def _changes(visit: Visit, item: Shown, later: str | None) -> dict[str, list[tuple[str, str, str]]]:
    """By the id of an earlier or a later request: each field that differs, old and new.

    A request that is damaged, or is not the visitor's to see, is left out.
    """
    ids = filter(None, [*(warning.earlier for warning in warnings_of(item)), later])
    found = {}
    for id in dict.fromkeys(ids):
        with suppress(EvidenceError), lookup.readable():
            other = visit.ledger.requests_by_id(item.case.opened.thread, [id])[id]
            if visit.can_see(other.header.scope):
                pair = (item.request, other) if id == later else (other, item.request)
                old, new = map(_flat, pair)
                both = [(key, old.get(key, "absent"), new.get(key, "absent")) for key in old | new]
                found[id] = [change for change in both if change[1] != change[2]]
    return found


def _flat(request: Request) -> dict[str, str]:
    compared = {name: request.marked[name] for name in ("action", "context", "alternatives")}
    return dict(blocks.signed_fields(compared))
