"""What an approver must not overlook. The console, `sign`, `pending` and notebooks all ask here.

To add a warning, define it below and return it from `about`. Every screen then shows it.
"""

from __future__ import annotations

from typing import NamedTuple

from langgraph_evidence.approval import roster
from langgraph_evidence.approval.request import Request
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.record.unproven import plain


class ApproverWarning(NamedTuple):
    label: str
    """For a badge in the console's inbox. Empty if the inbox makes the point in another way."""
    tone: str
    """As in `statuses.Badge`."""
    text: str
    advice: str = ""
    earlier: str = ""
    """The id of the earlier request that the warning is about."""
    reason: str = ""
    """Why a person turned that request down."""
    detail: str = ""
    """What the gate noted about that request. The console compares the two requests instead."""
    same_action: bool = False
    """That request was for this very action, so there is nothing to compare."""


_RAN = ApproverWarning("Already ran", "bad", "", same_action=True)
_FROM_HISTORY = {
    "action_changed": ApproverWarning(
        "Changed", "warn", "This action changed after it was first requested."
    ),
    "rule_changed": ApproverWarning(
        "Rule changed", "warn", "The rule changed after an earlier request."
    ),
    "ran": _RAN._replace(text="This action already ran. Approving runs it again."),
    "in_doubt": _RAN._replace(
        label="In doubt",
        text="This action may have run already. Check before you approve it again.",
    ),
    "corrected": ApproverWarning(
        "Corrected before", "warn", "An approver had corrected this action. That no longer holds."
    ),
    "not_editable": ApproverWarning("", "warn", "A correction of this action could not be used."),
    "over_limit": ApproverWarning("Over a limit", "warn", "This action is over a limit."),
    "reject": ApproverWarning("Rejected before", "warn", "An earlier request was rejected."),
    "request_changes": ApproverWarning(
        "Sent back before", "info", "An earlier request was sent back."
    ),
}
_RAN_BEFORE_REVIEW = _RAN._replace(text="The same action was let through before in this thread.")
_REVIEW = ApproverWarning(
    "",
    "",
    "This action went ahead already.",
    "Your answer is recorded, and cannot stop it or undo it.",
)
_EDITED = ApproverWarning(
    "Thread edited",
    "warn",
    "This thread was edited after the request was made.",
    "Your signature runs only the fields that you are shown. If the edit changed them, nothing "
    "runs and a new request follows.",
)
_COUNTED = ApproverWarning("", "info", "Earlier requests with the same key count toward that.")
_CORRECTED = ApproverWarning(
    "Corrected", "warn", "An approver has corrected this action.", "You sign it as corrected."
)
_OF_A_CHANGE = {
    roster.NAMES[roster.Enrol]: ApproverWarning(
        "",
        "warn",
        "This gives a key the right to approve.",
        "Whoever holds it can then sign as this person, so ask them whether the request is theirs.",
    ),
    roster.NAMES[roster.Revoke]: ApproverWarning(
        "",
        "warn",
        "This revokes these keys for good.",
        "Their approvals that have not been used yet will no longer count.",
    ),
}
_EXPIRED = ApproverWarning("", "warn", "This request has expired, so its receipt will be refused.")


def about(request: Request, edited: bool = False) -> list[ApproverWarning]:
    """The warnings for a request. Only the database knows whether its thread was `edited` since."""
    header, history = request.header, request.marked["history"]
    is_review = header.rule.band == "review"
    found = [_REVIEW] if is_review else []
    if header.thread == roster.THREAD and header.name in _OF_A_CHANGE:
        found.append(_OF_A_CHANGE[header.name])
    # The signature covers the history, but any part of it can have been erased.
    events = [e for e in history if isinstance(e, dict)] if isinstance(history, list) else []
    for event in events:
        if (what := str(plain(event.get("what")))) in _FROM_HISTORY:
            warning = _FROM_HISTORY[what]
            if is_review and warning.same_action:  # Approving a review runs nothing again.
                warning = _RAN_BEFORE_REVIEW
            warning = warning._replace(earlier=str(plain(event.get("request", ""))))
            text, objected = str(event.get("detail", "")), what in ("reject", "request_changes")
            warning = warning._replace(earlier="") if what == "over_limit" else warning
            found += [warning._replace(reason=text) if objected else warning._replace(detail=text)]
    if counted := [event for event in events if plain(event.get("what")) == "counted"]:
        # They can be in other threads, so their ids are all there is to show.
        each = (f"request {event.get('request')}, {event.get('detail')}" for event in counted)
        found.append(_COUNTED._replace(detail="; ".join(each)))
    if header.corrects:
        found.append(_CORRECTED)
    if edited and header.rule.band == "halt":
        found.append(_EDITED)
    if header.expires is not None and header.expires <= timestamp():
        found.append(_EXPIRED)
    return found


def lines(request: Request, edited: bool = False) -> list[str]:
    """The same warnings as plain text, one a line. The caller makes hidden characters visible."""
    return list(dict.fromkeys(map(_line, about(request, edited))))


def _line(warning: ApproverWarning) -> str:
    reason = warning.reason and f"Reason given: {warning.reason}"
    detail = warning.detail and f"({warning.detail})"
    return " ".join(filter(None, ("WARNING:", warning.text, warning.advice, reason, detail)))
