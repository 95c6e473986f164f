"""The grid: threads down, stages across."""

from __future__ import annotations

from fastapi import APIRouter
from fastapi.responses import Response

from langgraph_evidence.console.context import Visiting
from langgraph_evidence.record.unproven import marked
from langgraph_evidence.render.blocks import legend

THREADS = 25
router = APIRouter()


@router.get("/grid")
def page(visit: Visiting, after: str | None = None) -> Response:
    found = visit.ledger.grid(contract=visit.console.contract, after=after, limit=THREADS)
    return visit.page(
        "grid.html",
        found=marked(found),
        legend=legend(found),
        first=after is not None and visit.url("/grid"),
        more=found["after"] is not None and visit.url("/grid", after=found["after"]),
    )
