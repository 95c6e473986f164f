"""The words for where a request stands. Every screen and report takes them from here.

The record has three facts about a request: its status (`approval.case.Status`), its rule's band,
and its verdict. Each function puts those into words for one kind of place.
"""

from __future__ import annotations

from typing import NamedTuple

from langgraph_evidence.approval import roster
from langgraph_evidence.approval.case import OBSERVED, UNSIGNED, Case
from langgraph_evidence.approval.outcome import attempts
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.show import listed, visible
from langgraph_evidence.history.cells import Detail
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.unproven import plain


class Badge(NamedTuple):
    label: str
    tone: str = ""
    """A class of the console's style sheet: good, warn, bad or info."""
    text: str = ""


VERDICTS = {
    "approve": "approved",
    "reject": "rejected",
    "request_changes": "sent back for changes",
    "deny": "denied",
    "expired": "expired",
    "cancelled": "cancelled",
}
VERDICT_BADGES = {
    "approve": Badge("Approved", "good"),
    "reject": Badge("Rejected", "bad"),
    "request_changes": Badge("Changes requested", "warn"),
    "deny": Badge("Denied by policy", "bad"),
    "expired": Badge("Expired", "warn"),
    "cancelled": Badge("Cancelled", "warn"),
}
STATUSES = {
    "waiting": "Undecided",
    "review": "For review",
    "decided": "Not picked up",
    "used": "Done",
    "replaced": "Replaced",
    "withdrawn": "Withdrawn",
}
OUTCOMES = {
    "ran": Badge("ran", "good"),
    "failed": Badge(
        "failed", "bad", "It was let through and then failed. It may have taken effect."
    ),
    "in_doubt": Badge("in doubt", "warn", "It was let through, and no end is recorded."),
    "not_run": Badge("did not run"),
    "waiting": Badge("waiting", "info"),
}
"""By `approval.outcome.Outcome`."""
_OF_A_CHANGE = {"ran": Badge("took effect", "good"), "not_run": Badge("changed nothing")}
CELL_BADGES = {
    "done": Badge("Done", "good", "finished"),
    "waiting": Badge("Waiting", "info", "needs a signature or an answer, or is up next"),
    "rejected": Badge("Rejected", "bad", "a person or the policy said no"),
    "failed": Badge("Failed", "bad", "stopped on an error"),
    "stale": Badge("Stale", "warn", "finished, but what it used has changed since"),
    "in_doubt": Badge("In doubt", "warn", "let through, and no end is recorded"),
    "other_branch": Badge("Other branch", "warn", "let through before the case was wound back"),
    "bypassed": Badge("Bypassed", "bad", "the case went round the gate"),
    "deleted": Badge("Deleted", "", "the case was deleted or erased; its record says what ran"),
}
TROUBLES = ("failing", "stranded")
"""The codes of the `refused` rows that say why a thread did not go on, and refuse nobody."""
UNDECIDED = "not decided"
_CLOSED = ("replaced", "withdrawn")
_DECIDED_BY_RULE = {"act": "allowed by rule", "deny": "denied by the policy"}
_DECIDED_BY_RULE[OBSERVED] = "let through by observe"
WOULD_HAVE = {
    "review": "been put up for review",
    "halt": "waited for a signature",
    "deny": "been denied",
}
"""By the band that `observe` overrode."""
_WHY_CLOSED = {
    "action_changed": "The action changed, so no signature on this request can run it.",
    "rule_changed": "Its rule changed, so no signature on this request can run it.",
    "expired": "It expired, and nothing ran.",
}
_CELL_DETAILS = {
    "outdated": "used an outdated {names}",
    "unreviewed": "to be reviewed",
    "observed": "let through by observe",
    "objected": "then {verdict} in review",
    "stopped": "{verdict} by {names}",
    "unsigned": "for {names} to sign",
    "expired": "the request expired",
    "approved": "approved, not yet run",
    "too_late": "approved, but the request expired",
    "run_failed": "the run failed before it finished",
    "paused": "for an answer",
    "next": "up next",
}


def badge(status: str, band: str, verdict: str | None, expires: str | None) -> Badge:
    """A word or two, for a list in the console."""
    if status in _CLOSED:
        return Badge(STATUSES[status])
    expired = expires is not None and expires <= timestamp()
    if verdict is None and expired:
        return Badge("Expired")
    if (status, band, verdict) == ("decided", "halt", "approve") and expired:
        return Badge("Approved, but expired", "warn")
    if verdict is None:
        return Badge(STATUSES["review"] if band == "review" else "Waiting", "info")
    decided = VERDICT_BADGES[verdict]
    if band == OBSERVED:
        return Badge(_DECIDED_BY_RULE[band].capitalize(), "warn")
    if band == "review":
        return decided._replace(label=f"{decided.label} in review")
    return Badge(_DECIDED_BY_RULE[band].capitalize()) if band == "act" else decided


def category(status: str, band: str, verdict: str | None) -> str:
    """A phrase that names no person, under which an export's report counts the request."""
    if band in _DECIDED_BY_RULE:
        return _DECIDED_BY_RULE[band]
    if band == "review":
        return f"let through, {f'then {VERDICTS[verdict]}' if verdict else 'not reviewed'}"
    if status in _CLOSED:
        return status
    if verdict in UNSIGNED:  # An expiry can follow an approval.
        return (
            "expired before it could run"
            if verdict == "expired"
            else "cancelled, with no signature"
        )
    return f"{VERDICTS[verdict]} by signature" if verdict else UNDECIDED


def outcome_badge(told: Json) -> Badge:
    """`told` is an explanation, or an item of `Ledger.decisions`."""
    words = OUTCOMES | _OF_A_CHANGE if "changes_approvers" in told else OUTCOMES
    return words[told["outcome"]]


def headline(explained: Json) -> str:
    """A sentence that names who decided. `explained` is what `Ledger.explain` returned."""
    status, band = explained["status"], explained["rule"]["band"]
    signers = explained["answered"]["signers"]
    people = dict.fromkeys(signer["approver"] for signer in signers if signer["counted"])
    by = f"{VERDICTS[explained['verdict']]} by {listed(people)}" if people else ""
    if by and "before_correction" in explained["chose"]:
        by = f"corrected, and then {by}"
    if observed := explained["rule"].get("observed"):
        stands = f"was {_DECIDED_BY_RULE[OBSERVED]}, and would have {WOULD_HAVE[observed]}"
    elif band in _DECIDED_BY_RULE:
        stands = f"was {_DECIDED_BY_RULE[band]}"
    elif band == "review":
        stands = f"was let through, and {f'afterwards {by}' if by else 'has not been reviewed'}"
    elif status in _CLOSED:
        stands = f"was {f'{by}, but ' if by else ''}{status}, and did not run on this request"
    elif explained["verdict"] == "expired":
        approved = (explained["answered"]["decision"] or {}).get("verdict") == "approve"
        stands = f"{'was approved, but ' * approved}ran out of time, and did not run"
    elif explained["verdict"] == "cancelled":
        stands = "was cancelled, with no signature, and did not run"
    elif not by:
        stands = f"is {UNDECIDED}"
    else:
        stands = f"was {by}{', and the run has not gone on yet' * (status == 'decided')}"
    what = "change of approvers" if "changes_approvers" in explained else "action"
    return visible(f"The {what} {explained['name']} {stands}.")


def change_outcome(case: Case, policy: Policy | None) -> Badge | None:
    """As `outcome`, for an enrolment or a revocation. `policy` says whether it counts today."""
    if case.verdict is None:
        return outcome(case, expired=False)
    if case.verdict != "approve":
        return Badge(_verdict(case, expired=False), "bad", "The approvers are as they were.")
    if policy is None:
        return Badge("Approved.", "info", "Only the policy can tell whether it is in effect.")
    if not (own := [change for change in policy.changes if change.request == case.id]):
        return Badge("Approved, but not in effect.", "warn", "Today's policy does not count it.")
    if all(change.void for change in own):
        why = "Today's policy does not count it, but the roles that it took away stay away."
        return Badge("Approved, but no longer in effect.", "warn", why)
    wish = roster.wish_of(case.opened)
    if isinstance(wish, roster.Enrol) and policy.holder(wish.key) != wish.approver:
        return Badge("Approved, but no longer in effect.", "warn", "The key was revoked later.")
    what = "This key's enrolment" if isinstance(wish, roster.Enrol) else "The revocation"
    return Badge("Approved.", "good", f"{what} is in effect at every gate.")


def outcome(case: Case, expired: bool, tool_failed: bool = False) -> Badge | None:
    """What became of the action, for a request's own page. None while it waits for a signature.

    A step can finish although its tool failed, and the request's own rows do not tell of that.
    """
    if case.status in _CLOSED and (closed := case.closed):
        why = closed.code if isinstance(closed, kinds.Replaced) else closed.why
        cause = _WHY_CLOSED.get(why, f"The cause: {why}.")
        return Badge(f"This request was {case.status}.", "warn", cause)
    if case.stopped and not case.passes:
        return Badge(_verdict(case, case.verdict == "expired"), "bad", "The action did not run.")
    if not case.passes:
        return _before_the_gate(case, expired)
    check = f"Check under the idempotency key {case.opened.key}."
    if tool_failed:
        text = f"It was let through, and its tool gave an error. It may have taken effect. {check}"
        return Badge("The action failed.", "bad", text)
    if (last := attempts(case)[-1]) == "ran":
        if observed := case.header.rule.observed:
            text = f"Without observe, it would have {WOULD_HAVE[observed]}."
            return Badge("The action went ahead.", "warn", text)
        objected = case.verdict in ("reject", "request_changes")
        text = "The review came afterwards, and did not undo it." if objected else ""
        return Badge("The action went ahead.", "warn" if objected else "good", text)
    if last == "failed":
        text = f"It was let through, and then failed. It may have taken effect. {check}"
        return Badge("The action failed.", "bad", text)
    text = f"No outcome is recorded: it is still running, or its process was lost. {check}"
    return Badge("The outcome is in doubt.", "warn", text)


def _verdict(case: Case, expired: bool) -> str:
    approved = case.verdict == "approve" or (case.decision and case.decision.verdict == "approve")
    if expired and approved and not case.cancelled:
        return "Approved, but it ran out of time."
    return f"{VERDICT_BADGES[str(case.verdict)].label}."


def _before_the_gate(case: Case, expired: bool) -> Badge | None:
    decided = case.status == "decided"
    if expired and case.verdict in (None, "approve"):
        then = "ends it" if case.deadline.denies else "asks again"
        label = _verdict(case, expired) if decided else "This request has expired."
        text = f"Nothing ran. The application {then} when it next resumes this thread."
        return Badge(label, "warn", text)
    if not decided:
        return None
    if any(isinstance(row, kinds.Refused) and row.code in TROUBLES for row in case.rows):
        text = "The application could not go on with it, and nothing has run. The cause is below."
        return Badge(_verdict(case, expired), "bad", text)
    return Badge(_verdict(case, expired), "info", "The application has yet to pick this up.")


def cell_badge(cell: Json) -> Badge:
    """A request that expired or was cancelled has the status `rejected`, but not that label."""
    status = plain(cell["status"])
    if status == "rejected" and cell["detail"] in UNSIGNED:
        return VERDICT_BADGES[cell["detail"]]
    return CELL_BADGES[status]


def cell_detail(detail: Detail) -> str:
    """A few words under the status in a cell of the grid."""
    names = listed(detail.names or ["the policy"], "or" if detail.code == "unsigned" else "and")
    if detail.code == "stopped" and detail.verdict in UNSIGNED:
        return VERDICTS[detail.verdict]
    verdict = detail.verdict and VERDICTS[detail.verdict]
    return _CELL_DETAILS[detail.code].format(names=names, verdict=verdict)
