"""Searching decisions, and the rates that show where signing has become a habit."""

from __future__ import annotations

from fastapi import APIRouter
from fastapi.responses import Response

from langgraph_evidence.console.context import Visiting
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import rates
from langgraph_evidence.render.statuses import VERDICT_BADGES

PAGE = 50
FILTERS = ("search", "rule", "approver", "verdict", "status", "since", "until")
router = APIRouter()


@router.get("/decisions")
def page(visit: Visiting, after: str | None = None) -> Response:
    asked, policy = visit.request.query_params, visit.policy
    given = {name: text for name in FILTERS if (text := asked.get(name, "").strip())}
    try:
        found, fault = visit.ledger.decisions(**given, after=after, limit=PAGE + 1), None
    except EvidenceError as error:
        found, fault = [], str(error)
    return visit.page(
        "decisions.html",
        400 if fault else 200,
        given=given,
        fault=fault,
        found=found[:PAGE],
        newest=after and visit.url("/decisions", **given),
        older=len(found) > PAGE and visit.url("/decisions", **given, after=found[-2]["request"]),
        choices={
            "rule": [(rule.name, rule.name) for rule in policy.rules] if policy else [],
            "approver": [(id, one.name) for id, one in policy.approvers.items()] if policy else [],
            "verdict": [(verdict, badge.label) for verdict, badge in VERDICT_BADGES.items()],
        },
    )


@router.get("/decisions/rates")
def rates_page(visit: Visiting, since: str = "") -> Response:
    found = visit.ledger.read(rates.since(since or None))
    return visit.page("rates.html", since=since, limits=rates, **found._asdict())
