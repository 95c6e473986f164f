"""Searching and downloading decisions, and the rates that show where signing has become a habit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile

from fastapi import APIRouter
from fastapi.responses import Response, StreamingResponse

from langgraph_evidence.console.context import Visit, Visiting
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import decisions, rates, scopes
from langgraph_evidence.history.scopes import Sight
from langgraph_evidence.render import decisions as words
from langgraph_evidence.render.statuses import OUTCOMES, VERDICT_BADGES

PAGE = 50
FILTERS = (
    "search",
    "rule",
    "approver",
    "verdict",
    "outcome",
    "status",
    "since",
    "until",
    "counted",
)
_CHUNK = 65_536
router = APIRouter()


def sight_of(visit: Visit) -> Sight | None:
    return None if visit.sees_all else Sight(visit.can_see, visit.can_see_request)


def _given(visit: Visit) -> dict[str, str]:
    asked = visit.request.query_params
    return {name: text for name in FILTERS if (text := asked.get(name, "").strip())}


def _query(visit: Visit, given: dict[str, str]) -> decisions.Query:
    """Behind a rate, a person's list has all that they signed, and not only what they decided."""
    renamed = {"search": "anywhere", "approver": "signed_by" if "counted" in given else "approver"}
    filters = {renamed.get(name, name): text for name, text in given.items()}
    return decisions.Query.checked(**filters).within(sight_of(visit))


@router.get("/decisions")
def page(visit: Visiting, after: str | None = None) -> Response:
    given, policy, ledger = _given(visit), visit.policy, visit.ledger
    try:
        query = _query(visit, given)
        found, fault = ledger.read(ledger.using(decisions.page, query, after, PAGE + 1)), None
    except EvidenceError as error:
        found, fault = [], str(error)
    threads = [one["thread"] for one in found[:PAGE]]
    return visit.page(
        "decisions.html",
        400 if fault else 200,
        given=given,
        fault=fault,
        found=found[:PAGE],
        words=words,
        linked=ledger.read(scopes.visible(threads, sight.scope))
        if (sight := sight_of(visit))
        else threads,
        newest=after and visit.url("/decisions", **given),
        older=len(found) > PAGE and visit.url("/decisions", **given, after=found[-2]["request"]),
        choices={
            "rule": [(rule.name, rule.name) for rule in policy.rules] if policy else [],
            "approver": [(id, one.name) for id, one in policy.approvers.items()] if policy else [],
            "verdict": [(verdict, badge.label) for verdict, badge in VERDICT_BADGES.items()],
            "outcome": [(outcome, badge.label.capitalize()) for outcome, badge in OUTCOMES.items()],
        },
    )


@router.get("/decisions.csv")
def download(visit: Visiting) -> Response:
    """The file is whole before it is sent, so that a failure never looks like a short list."""
    items = visit.ledger.using(decisions.every, _query(visit, _given(visit)))
    with ExitStack() as stack:
        file = stack.enter_context(TemporaryFile("w+", encoding="utf-8", newline=""))
        words.write_csv(items, file)
        file.seek(0)
        closing = stack.pop_all()

    def chunks() -> Iterator[str]:
        with closing:
            yield from iter(lambda: file.read(_CHUNK), "")

    name = {"Content-Disposition": 'attachment; filename="decisions.csv"'}
    return StreamingResponse(chunks(), headers=name, media_type="text/csv")


@router.get("/decisions/rates")
def rates_page(visit: Visiting, since: str = "") -> Response:
    found = visit.ledger.read(visit.ledger.using(rates.since, since or None, sight_of(visit)))
    return visit.page("rates.html", since=since, limits=rates, **found._asdict())
