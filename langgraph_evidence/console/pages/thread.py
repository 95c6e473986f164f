"""Threads as a list and as a grid, and one thread: its rows, the state at a row, and its check."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import Response

from langgraph_evidence.console.context import PageError, Visit, Visiting
from langgraph_evidence.console.pages.decisions import sight_of
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import diff, lookup, scopes, thread_check
from langgraph_evidence.history import grid as grids
from langgraph_evidence.history import threads as thread_lists
from langgraph_evidence.ledger import FrontLedger
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import marked
from langgraph_evidence.render import found_text, results, statuses, timeline
from langgraph_evidence.render import grid as grid_words
from langgraph_evidence.render.blocks import Fields, Section, leaves, legend

THREADS, ROWS = 50, 200
GRID_THREADS = 25
router = APIRouter()


@router.get("/threads")
def threads(
    visit: Visiting, search: str = "", after: str | None = None, before: str | None = None
) -> Response:
    text = search.strip()
    found = visit.ledger.using(
        thread_lists.newest, text, after, before, THREADS + 1, sight_of(visit)
    )
    newest, older = visit.url("/threads", search=text or None), None
    if len(found) > THREADS:
        last = found[THREADS - 1]
        older = visit.url(
            "/threads", search=text or None, after=last["thread"], before=last["last"]
        )
    return visit.page(
        "threads.html",
        found=found[:THREADS],
        search=text,
        newest=(after is not None or before is not None) and newest,
        older=older,
    )


@router.get("/grid")
def grid(visit: Visiting, after: str | None = None) -> Response:
    ledger, contract = visit.ledger, visit.console.contract
    words, sight = statuses.cell_detail, sight_of(visit)
    found = ledger.using(grids.page, contract, after, GRID_THREADS, words, sight)
    names = [one["thread"] for one in found["threads"]]
    return visit.page(
        "grid.html",
        found=marked(found),
        unsound={name: ledger.using(thread_lists.first_unsound, name) for name in names},
        words=grid_words,
        legend=legend(found),
        first=after is not None and visit.url("/grid"),
        more=found["after"] is not None and visit.url("/grid", after=found["after"]),
    )


# The thread's id is in the query, because it can be any text, such as `..`, which no path can hold.
@router.get("/thread")
def page(visit: Visiting, id: str, at: Annotated[int | None, Query(ge=1)] = None) -> Response:
    last, report, sealed = _checked(visit, id)
    if at is not None and at > last:
        raise PageError(404, "No such row", f"this thread has rows 1 to {last}")
    shown = visit.ledger.using(timeline.page, id, at, ROWS)
    detail, stale, fault = list[Section](), [], shown.fault
    try:
        with lookup.readable(id):
            for row in shown.rows:
                detail += _detail(visit, id, row) if row["seq"] == at else []
        if last and (contract := visit.console.contract) and not report.counts["archived threads"]:
            stale = visit.ledger.stale(id, contract)
    except EvidenceError as error:  # A damaged thread must still show that it does not verify.
        fault = str(error)
    return visit.page(
        "thread.html",
        thread=id,
        at=at,
        last=last,
        report=report,
        blamed={each.seq for each in report.problems if each.seq},
        sealed=sealed,
        shown=shown,
        detail=detail,
        stale=stale,
        fault=fault,
    )


def _checked(visit: Visit, thread: str) -> thread_check.ThreadCheck:
    """A thread that is hidden gets the same answer as one that does not exist."""
    ledger: FrontLedger = visit.ledger
    seen = visit.sees_all or ledger.read(scopes.may_see(thread, visit.can_see))
    found = ledger.using(thread_check.check, thread, ledger.verify) if seen else None
    # Nothing says whose a thread was once all its rows are gone.
    if found is None or not (found.last or visit.sees_all):
        raise PageError(404, "No such thread", f"the log has no thread {thread!r}")
    if visit.sees_all:
        return found
    return found._replace(report=thread_check.without_others(found.report, thread))


def _detail(visit: Visit, thread: str, row: Json) -> list[Section]:
    if row["kind"] == "model":
        return found_text.model_call(visit.ledger.explain(f"{thread}@{row['seq']}"))
    state = visit.ledger.state_at(thread, row["seq"])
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
