"""What became of a request's action. A verdict does not say: a review rejects what has run."""

from __future__ import annotations

from typing import Literal

from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.record import kinds

Outcome = Literal["ran", "failed", "in_doubt", "not_run", "waiting"]


def outcome_of(case: Case, now: str) -> Outcome:
    """Of several attempts, one that ran counts first, and then one whose end is not known."""
    if case.changes_approvers and case.verdict == "approve":
        return "ran"
    if not case.passes:
        may_run = case.status in OPEN and case.verdict in (None, "approve")
        return "waiting" if may_run and not case.expired(now) else "not_run"
    ends = attempts(case)
    return "ran" if "ran" in ends else "in_doubt" if "in_doubt" in ends else "failed"


def attempts(case: Case) -> list[Outcome]:
    """How each pass ended. A `@gated` function's own result outranks how its task ended."""
    ends: dict[int, Outcome] = {}
    for row in case.rows:
        if isinstance(row, kinds.Result):
            ends[row.attempt] = "failed" if row.returned is None else "ran"
        elif isinstance(row, kinds.Outcome):
            if row.ended == "paused" and row.drew:  # The function may have paused before it acted.
                continue
            ends.setdefault(row.attempt, "failed" if row.ended == "failed" else "ran")
    return [ends.get(number, "in_doubt") for number in range(1, len(case.passes) + 1)]
