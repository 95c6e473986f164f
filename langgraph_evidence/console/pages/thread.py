"""Threads as a list and as a grid, and one thread: its rows, the state at a row, and its check."""

from __future__ import annotations

from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import Response

from langgraph_evidence.console.context import PageError, Visit, Visiting
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import diff, lookup
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import marked
from langgraph_evidence.render import grid as grid_words
from langgraph_evidence.render import results
from langgraph_evidence.render.blocks import Fields, Section, leaves, legend

THREADS, ROWS = 50, 200
GRID_THREADS = 25
router = APIRouter()


@router.get("/threads")
def threads(visit: Visiting, after: str | None = None) -> Response:
    found = visit.ledger.threads(after=after, limit=THREADS + 1)
    return visit.page(
        "threads.html",
        found=found[:THREADS],
        first=after is not None and visit.url("/threads"),
        more=len(found) > THREADS and visit.url("/threads", after=found[-2]["thread"]),
    )


@router.get("/grid")
def grid(visit: Visiting, after: str | None = None) -> Response:
    found = visit.ledger.grid(contract=visit.console.contract, after=after, limit=GRID_THREADS)
    return visit.page(
        "grid.html",
        found=marked(found),
        words=grid_words,
        legend=legend(found),
        first=after is not None and visit.url("/grid"),
        more=found["after"] is not None and visit.url("/grid", after=found["after"]),
    )


# The thread's id is in the query, because it can be any text, such as `..`, which no path can hold.
@router.get("/thread")
def page(visit: Visiting, id: str, at: Annotated[int | None, Query(ge=1)] = None) -> Response:
    if (last := visit.ledger.last_row(id)) is None:
        raise PageError(404, "No such thread", f"the log has no thread {id!r}")
    if at is not None and at > last.seq:
        raise PageError(404, "No such row", f"this thread has rows 1 to {last.seq}")
    report, skip = visit.ledger.verify(id), ((at or last.seq) - 1) // ROWS * ROWS
    rows, detail, stale, fault = [], [], [], None
    try:
        with lookup.readable(id):
            rows = list(islice(visit.ledger.stream_log(id), skip, skip + ROWS))
            detail = _detail(visit, id, at) if at else []
        if contract := visit.console.contract:
            stale = visit.ledger.stale(id, contract)
    except EvidenceError as error:  # A damaged thread must still show that it does not verify.
        fault = str(error)
    return visit.page(
        "thread.html",
        thread=id,
        at=at,
        report=report,
        rows=rows,
        detail=detail,
        stale=stale,
        fault=fault,
        earlier=skip,
        later=skip + ROWS + 1 if skip + ROWS < last.seq else None,
    )


def _detail(visit: Visit, thread: str, at: int) -> list[Section]:
    state = visit.ledger.state_at(thread, at)
    place, *values = results.state(state)
    return [_changed(visit, state), *values, place._replace(heading="Where this state is from")]


def _changed(visit: Visit, state: dict[str, Json]) -> Section:
    heading, saved = "What this row changed", state["checkpoint"]
    if saved and saved["seq"] == state["seq"]:
        if saved["parent"] is None:
            return Section(heading, ["This is the first state."])
        try:
            before = visit.ledger.state_at(state["thread"], saved["parent"])
        except EvidenceError:
            return Section(heading, ["Not known: the state before it is not on record."])
        return Section(heading, results.diff(diff.between(before, state))[-1].blocks)
    own = [write for write in marked(state)["pending"] if write["seq"] == state["seq"]]
    fields = [field for write in own for field in leaves(write["value"], write["channel"])]
    return Section(heading, [Fields(fields) if fields else "Nothing in the state."])
