"""Searching decisions, and the rates that show where signing has become a habit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from statistics import median
from typing import NamedTuple

from fastapi import APIRouter
from fastapi.responses import Response

from langgraph_evidence.console.context import Visiting
from langgraph_evidence.console.status import VERDICTS, standing
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import times
from langgraph_evidence.store import stats

PAGE = 50
FILTERS = ("search", "rule", "approver", "verdict", "status", "since", "until")
SAMPLE = 5_000
QUICK_SECONDS, HABIT_SIGNATURES, HABIT_RATE = 30, 20, 0.98
router = APIRouter()


class Rate(NamedTuple):
    name: str
    signatures: int
    approved: float
    seconds: float
    """The median, from the request to the filing of the receipt."""
    quick: float

    @property
    def habit(self) -> bool:
        return self.signatures >= HABIT_SIGNATURES and self.approved >= HABIT_RATE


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
        standing=standing,
        choices={
            "rule": [(rule.name, rule.name) for rule in policy.rules] if policy else [],
            "approver": [(id, one.name) for id, one in policy.approvers.items()] if policy else [],
            "verdict": [(verdict, words.label) for verdict, words in VERDICTS.items()],
        },
    )


@router.get("/decisions/rates")
def rates(visit: Visiting, since: str = "") -> Response:
    found = visit.session.read(stats.signatures(times.parse(since) if since else None, SAMPLE))
    return visit.page(
        "rates.html",
        since=since,
        tables={
            "approver": _rates(found, lambda one: one.receipt.fields["approver"]),
            "rule": _rates(found, lambda one: one.rule),
        },
        requests=len({one.receipt.request for one in found}),
        sample=SAMPLE,
        quick=QUICK_SECONDS,
        habit=(HABIT_SIGNATURES, HABIT_RATE),
    )


def _rates(found: list[stats.Signature], key: Callable[[stats.Signature], str]) -> list[Rate]:
    groups: dict[str, list[tuple[bool, float]]] = defaultdict(list)
    for one in found:
        wait = datetime.fromisoformat(one.receipt.time) - datetime.fromisoformat(one.asked)
        approved = one.receipt.fields["statement"]["verdict"] == "approve"
        groups[key(one)].append((approved, wait.total_seconds()))
    return [
        Rate(
            name,
            len(group),
            sum(approved for approved, _ in group) / len(group),
            median(wait for _, wait in group),
            sum(wait < QUICK_SECONDS for _, wait in group) / len(group),
        )
        for name, group in sorted(groups.items())
    ]
