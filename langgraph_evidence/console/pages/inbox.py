"""The inbox."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import Response

from langgraph_evidence.console.context import Visiting
from langgraph_evidence.history import queues as inbox_queues

INBOX_PAGE = 20
Page = Annotated[int, Query(ge=1)]
router = APIRouter()


@router.get("/")
def inbox(visit: Visiting, waiting: Page = 1, review: Page = 1, decided: Page = 1) -> Response:
    pages = {"waiting": waiting, "review": review, "decided": decided}
    queues = visit.ledger.read(visit.ledger.using(inbox_queues.queues, pages, INBOX_PAGE))
    shown = [
        (queue.total, [(item.case.id, len(item.case.rows)) for item in queue.items])
        for queue in queues.values()
    ]
    stamp = visit.stamp(shown)
    return visit.unchanged(stamp) or visit.page("inbox.html", queues=queues, stamp=stamp)
