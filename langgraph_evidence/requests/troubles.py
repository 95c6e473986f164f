"""What stands in a request's way, and what to do about it, in sentences for an approver."""

from __future__ import annotations

from typing import Literal, NamedTuple

from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import later
from langgraph_evidence.requests import due
from langgraph_evidence.store.log import Log
from langgraph_evidence.store.ops import Op

Why = Literal[
    "rule_changed", "edited", "approval_expired", "expired", "failed", "in_doubt", "stranded"
]
Stuck = tuple[str, str]
"""The `why` and the `message` of `Ledger.attention`."""


class Trouble(NamedTuple):
    why: Why
    message: str
    """Whole sentences. They can quote an application's error."""

    @property
    def label(self) -> str:
        return _LABELS[self.why]


_LABELS = {
    "rule_changed": "Rule changed",
    "edited": "Thread edited",
    "approval_expired": "Approved, but expired",
    "expired": "Expired",
    "failed": "Failed",
    "in_doubt": "In doubt",
    "stranded": "Stranded",
}
_RULE_CHANGED = Trouble(
    "rule_changed",
    "The policy's rule for this action has changed since it was asked for. When the application "
    "next resumes the thread, it applies today's rule, and may ask for new signatures.",
)
_EDITED = Trouble(
    "edited",
    "The thread was edited after this request was made. If the edit changed the action, nothing "
    "runs and a new request follows.",
)
_STUCK: dict[str, tuple[Why, str]] = {
    "in_doubt": ("in_doubt", "Find out whether it took effect before anyone approves it again."),
    "failing": ("failed", "Tell whoever runs the application. A worker tries again by itself."),
    "stranded": ("stranded", "Tell whoever runs the application."),
}


def stuck_in(log: Log, policy: Policy | None, thread: str) -> Op[dict[str, Stuck] | None]:
    """By request, what `Ledger.attention` lists for a thread. None while a run is at work in it."""
    try:
        if (dues := (yield from due.in_thread(log, policy, thread))) is None:
            return None
        found = {}
        for each in dues:
            if stuck := (yield from due.trouble(log, each)):
                found[each.case.id] = stuck
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise EvidenceError(f"thread {thread!r} is not as the log writes it; run verify") from error
    return found


def is_damaged(facts: Facts) -> bool:
    """Whether a field lacks its hash, or the fields and the header do not give the digest.

    Raises `ValueError` for a time that no page could show.
    """
    case = facts.case
    for time in filter(None, (case.header.created or "none", case.deadline.time)):
        if later(time, 0) != time:
            raise ValueError("not a timestamp")
    versions = [case, case.as_proposed] if case.corrections else [case]
    return facts.damaged or any(one.header.digest(one.fields) != one.digest for one in versions)


def trouble_of(
    log: Log, policy: Policy | None, case: Case, facts: Facts, stuck: Stuck | None
) -> Op[Trouble | None]:
    """The gravest of a request's troubles. `case` is as counted under today's policy."""
    if case.header.rule.band != "halt":
        return None
    if stuck := stuck or due.overdue(case, facts.now):
        why, message = stuck
        if why == "expired":
            return _expired(case)
        code, advice = _STUCK[why]
        return Trouble(code, f"{message[:1].upper()}{message[1:].rstrip('.')}. {advice}")
    if case.status not in OPEN or case.verdict not in (None, "approve"):
        return None
    # An action that lacks a field would match another rule for that reason alone.
    if policy and not facts.damaged and (yield from due.rule_changed(log, policy, case, facts)):
        return _RULE_CHANGED
    return _EDITED if case.loose else None


def _expired(case: Case) -> Trouble:
    then = "ends the request" if case.deadline.denies else "asks again"
    advice = (
        f"Nothing ran. The application {then} when it next resumes the thread. If this stays "
        "here, tell whoever runs the application."
    )
    if case.verdict == "approve":
        late = "It was approved, but its time ran out before the application used the approval."
        return Trouble("approval_expired", f"{late} {advice}")
    return Trouble("expired", f"Its time ran out before it was decided. {advice}")
