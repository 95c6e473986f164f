"""The inbox: what waits for a signature, for a review, and for the application."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import Response

from langgraph_evidence.console.context import Visit, Visiting
from langgraph_evidence.console.status import Item
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.requests import today
from langgraph_evidence.store import requests, stats
from langgraph_evidence.store.ops import Op

PAGE = 20
router = APIRouter()
Page = Annotated[int, Query(ge=1)]


@dataclass(frozen=True)
class Queue:
    status: str
    total: int
    page: int
    items: list[Item]
    unreadable: list[dict[str, str]]
    """A damaged request must not hide the others."""

    @property
    def more(self) -> bool:
        return self.page * PAGE < self.total


@router.get("/")
def page(visit: Visiting, waiting: Page = 1, review: Page = 1, decided: Page = 1) -> Response:
    now = timestamp()
    pages = {"waiting": waiting, "review": review, "decided": decided}
    queues = visit.session.read(_queues(visit, pages, now))
    shown = [
        (queue.total, [(item.case.id, len(item.case.rows)) for item in queue.items])
        for queue in queues.values()
    ]
    stamp = visit.stamp(shown)
    return visit.unchanged(stamp) or visit.page("inbox.html", queues=queues, stamp=stamp)


def _queues(visit: Visit, pages: dict[str, int], now: str) -> Op[dict[str, Queue]]:
    queues, moved = {}, (yield from today.restated(visit.session.cipher, visit.policy))
    statuses = {id: entry.status for id, (_, entry) in moved.items()}
    for status, wanted in pages.items():
        total = yield from stats.count(status, now, statuses)
        # Pages vanish as requests are decided. Whoever is on one gets the last that is left.
        queue = queues[status] = Queue(status, total, min(wanted, ceil(total / PAGE) or 1), [], [])
        for entry in (
            yield from stats.oldest(status, now, statuses, (queue.page - 1) * PAGE, PAGE)
        ):
            try:
                with lookup.readable(entry.thread_id):
                    case = yield from requests.case_of(entry)
                    item = yield from Item.load(visit.session.cipher, case, visit.policy)
                queue.items.append(item)
            except EvidenceError as error:
                queue.unreadable.append({"thread": entry.thread_id, "why": str(error)})
    return queues
