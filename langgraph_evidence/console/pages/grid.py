"""The grid: threads down, stages across."""

from __future__ import annotations

from fastapi import APIRouter
from fastapi.responses import Response

from langgraph_evidence.console.visit import Visit, Visiting
from langgraph_evidence.ledger.reading import lineage, trail
from langgraph_evidence.record.canonical import Json

THREADS = 25
router = APIRouter()


@router.get("/grid")
def page(visit: Visiting, after: str | None = None) -> Response:
    found = visit.ledger.grid(contract=visit.console.contract, after=after, limit=THREADS)
    return visit.page(
        "grid.html",
        found=found,
        first=after is not None and visit.url("/grid"),
        more=found["after"] is not None and visit.url("/grid", after=found["after"]),
    )


def stale(visit: Visit, thread: str) -> list[dict[str, Json]]:
    """For the banner on a thread's page."""
    if (contract := visit.console.contract) is None:
        return []
    return lineage.stale(visit.session.read(trail.load(visit.session.cipher, thread)), contract)
