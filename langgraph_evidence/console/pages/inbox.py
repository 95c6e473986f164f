"""The inbox: what this person can sign, and what needs their attention."""

from __future__ import annotations

import time
import zlib
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import Response

from langgraph_evidence.console.context import Visit, Visiting
from langgraph_evidence.history import inbox as inboxes
from langgraph_evidence.history import queues
from langgraph_evidence.ledger import FrontLedger
from langgraph_evidence.record.canonical import sha256
from langgraph_evidence.render import cards

INBOX_PAGE = 20
Page = Annotated[int, Query(ge=1)]
Text = Annotated[str, Query(max_length=1000)]
router = APIRouter()


@router.get("/")
def inbox(
    visit: Visiting,
    waiting: Page = 1,
    review: Page = 1,
    decided: Page = 1,
    attention: Page = 1,
    signed: Page = 1,
    show: Annotated[str, Query(pattern="^(mine|all)?$")] = "",
    person: Text = "",
    search: Text = "",
    name: Text = "",
    rule: Text = "",
    role: Text = "",
    scope: Text = "",
) -> Response:
    pages = dict(zip(inboxes.QUEUES, (waiting, attention, signed, review, decided), strict=True))
    filters = _given({"name": name, "rule": rule, "role": role, "scope": scope})
    person = "" if visit.person else person  # Only a console without sign-in lets anyone choose.
    view = inboxes.View(visit.person or person or None, show == "all", search.strip(), filters)
    sees = None if visit.sees_all else visit.can_see_request

    def arrange(polling: bool) -> inboxes.Inbox:
        ledger: FrontLedger = visit.ledger
        return ledger.using(inboxes.arranged, view, sees, pages, INBOX_PAGE, polling)

    found = arrange("x-seen" in visit.request.headers)
    if same := visit.unchanged(_stamp(visit, found)):
        return same
    shown, as_expected = visit.ledger.using(queues.cards, found)
    if not as_expected:  # A request was damaged or has just moved on, so its queue is another.
        shown, _ = visit.ledger.using(queues.cards, found := arrange(False))
    query = _given({"show": show, "person": person, "search": view.search, **filters})
    turned = {key: queue.page for key, queue in found.queues.items() if queue.page > 1}
    return visit.page(
        "inbox.html",
        inbox=found,
        view=view,
        shown=shown,
        brief=cards.brief,
        query=query,
        page_url=lambda key, page: visit.url("/", **query, **turned | {key: page}) + f"#{key}",
        stamp=_stamp(visit, found),
    )


def _given(values: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in values.items() if value}


def _stamp(visit: Visit, found: inboxes.Inbox) -> str:
    """As `Visit.stamp`, but each person's minute ends at another second. Otherwise every open
    inbox would be drawn anew at the same moment."""
    minute = (int(time.time()) + zlib.crc32(ascii(visit.person).encode())) // 60
    policy = (visit.policy.digest, visit.policy.roster) if visit.policy else visit.policy_fault
    return sha256(ascii((found.state, visit.person, policy, minute)))
