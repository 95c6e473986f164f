"""Sentences for someone who signs: why they cannot, what their signature did, or why not."""

from __future__ import annotations

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.show import listed
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.history.queues import Shown
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import later, timestamp
from langgraph_evidence.render.statuses import VERDICTS, Badge

_NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_ADVICE = {
    "action_changed": "Read the request again before you sign.",
    "not_authorized": "Ask whoever keeps the policy.",
    "not_editable": "Change the correction, or sign without one.",
    "user_not_verified": "Try again, and unlock the passkey with your PIN, fingerprint or face.",
}


def obstacle(item: Shown, person: str, policy: Policy) -> str | None:
    """Why this person cannot sign a request that others can."""
    case = item.case
    roles = listed(sorted(case.roles_at(timestamp())) or ["nobody"], "or")
    match item.obstacle(person, policy):
        case "unknown_person":
            return f"You cannot sign, because you are not an approver. This needs the role {roles}."
        case "asked":
            return (
                "You cannot sign, because you asked for or edited this action. Someone else must."
            )
        case "no_role":
            return f"You cannot sign, because this needs the role {roles}, which you do not have."
        case "not_yet":
            own = {*policy.approvers[person].roles}
            escalations = (rule.escalate for rule in case.rules if rule.escalate)
            wait = min(more.after for more in escalations if own.intersection(more.roles))
            start = times.shown(later(case.header.created, wait))
            return (
                f"You cannot sign yet. This needs the role {roles}, and yours counts from {start}."
            )
    return None


def barred(item: Shown, policy: Policy) -> list[str]:
    """For a console that does not know who is reading: who has the role and yet cannot approve."""
    why = {"asked": "asked for or edited this action", "signed": "has approved already"}
    people = dict.fromkeys([*map(str, guard.asked_by(item.request)), *item.signers])
    found = ((person, item.obstacle(person, policy)) for person in people)
    return [f"{_name(person, policy)} {why[code]}." for person, code in found if code in why]


def own_signature(item: Shown, person: str | None, policy: Policy | None) -> Badge | None:
    """What this person's last signature did, if they have signed."""
    case = item.case
    if person is None or not (own := [row for row in case.receipts if row.approver == person]):
        return None
    if (verdict := own[-1].statement["verdict"]) in guard.NO:
        did = "rejected it" if verdict == "reject" else "sent it back for changes"
        return Badge(f"You signed; you {did}.", "info")
    signed = "You corrected it and signed" if own[-1].corrects else "You signed"
    if own[-1] not in case.current_receipts:
        text = "An approver corrected the action after you signed."
        return Badge("Your approval no longer counts.", "warn", text)
    if case.verdict in guard.NO:
        by = listed([_name(each, policy) for each in case.approvers])
        return Badge(f"{signed}, but it was then {VERDICTS[case.verdict]} by {by}.", "warn")
    if case.status not in ("waiting", "review") or case.expired(timestamp()) or not policy:
        enough = case.status == "decided" and case.verdict == "approve" and not item.trouble
        return Badge(f"{signed}; nobody else is needed." if enough else f"{signed}.", "info")
    if person not in item.signers:
        text = "The policy has changed your key or your role since you signed."
        return Badge("Your approval no longer counts.", "warn", text)
    return Badge(f"{signed}; {_still_needed(item, policy)}.", "info")


def _still_needed(item: Shown, policy: Policy) -> str:
    case = item.case
    rows = {row.approver: row for row in reversed(case.current_receipts)}
    missing = guard.missing(case, {person: rows[person] for person in item.signers}, policy)
    short = [(rule, number) for rule, number in zip(case.rules, missing, strict=True) if number]

    def more(number: int) -> str:
        word = _NUMBERS[number] if number < len(_NUMBERS) else number
        return f"{word} more {'person is' if number == 1 else 'people are'} needed"

    if case.also:  # Its two rules can ask for different roles.
        return ", and ".join(f"{more(n)} from {listed(rule.roles, 'or')}" for rule, n in short)
    return more(missing[0])


def why_too_late(case: Case, policy: Policy | None) -> str:
    """What ended the request, for someone who was about to sign it."""
    if case.closed:
        return f"The request was {'withdrawn' if case.closed.kind == 'withdrawn' else 'replaced'}."
    if case.cancelled:
        return "The request was cancelled."
    if case.approvers:
        people = listed([_name(person, policy) for person in case.approvers])
        return f"{people} decided first: it was {VERDICTS[str(case.verdict)]}."
    return "The request ran out of time." if case.deadline.time else "It was decided already."


def refusal(refused: ReceiptRefused, case: Case, policy: Policy) -> str:
    """`case` is the request as it stands after the refusal."""
    if refused.code == "already_used":  # The very same receipt, sent again.
        return "This verdict was filed already, and the application has used it."
    if refused.code == "expired":
        return "Your verdict did not count. The request ran out of time."
    if case.closed or case.cancelled or case.approvers:
        return f"Your verdict did not count. {why_too_late(case, policy)}"
    cause = refused.message.replace(f"request {case.id}", "this request")
    if refused.code == "action_changed" and case.corrections:
        cause = "an approver corrected this request first"
    return f"Your verdict did not count: {cause}. {_ADVICE.get(refused.code, '')}".rstrip()


def _name(person: str, policy: Policy | None) -> str:
    approver = policy.approvers.get(person) if policy else None
    return approver.name if approver else person
