"""The inbox: what waits for a signature, for a review, and for the application."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import Response

from langgraph_evidence.console.context import Visiting

PAGE = 20
router = APIRouter()
Page = Annotated[int, Query(ge=1)]


@router.get("/")
def page(visit: Visiting, waiting: Page = 1, review: Page = 1, decided: Page = 1) -> Response:
    queues = visit.ledger.inbox({"waiting": waiting, "review": review, "decided": decided}, PAGE)
    shown = [
        (queue.total, [(item.case.id, len(item.case.rows)) for item in queue.items])
        for queue in queues.values()
    ]
    stamp = visit.stamp(shown)
    return visit.unchanged(stamp) or visit.page("inbox.html", queues=queues, stamp=stamp)
