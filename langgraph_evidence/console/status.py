"""Where a request stands and what its approver must not overlook, in the console's words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Request
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.record.unproven import plain
from langgraph_evidence.requests import inbox
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op


class Standing(NamedTuple):
    label: str
    tone: str = ""
    """A class of the style sheet: good, warn, bad or info."""
    text: str = ""


VERDICTS = {
    "approve": Standing("Approved", "good"),
    "reject": Standing("Rejected", "bad"),
    "request_changes": Standing("Changes requested", "warn"),
    "deny": Standing("Denied by policy", "bad"),
}
_WARNINGS = {
    "action_changed": Standing(
        "Changed", "warn", "This action changed after it was first requested."
    ),
    "rule_changed": Standing("Rule changed", "warn", "The rule changed after an earlier request."),
    "ran": Standing("Already ran", "bad", "This action already ran. Approving runs it again."),
    "in_doubt": Standing(
        "In doubt", "bad", "This action may have run already. Check before you approve it again."
    ),
    "reject": Standing("Rejected before", "warn", "An earlier request was rejected."),
    "request_changes": Standing("Sent back before", "info", "An earlier request was sent back."),
}
_CLOSED = {
    "action_changed": "The action changed, so no signature on this request can run it.",
    "rule_changed": "Its rule changed, so no signature on this request can run it.",
    "expired": "It expired, and nothing ran.",
}
_REPEATED = Standing("Already ran", "bad", "The same action was let through before in this thread.")


def standing(status: str, band: str, verdict: str | None, expires: str | None) -> Standing:
    """From what the index knows of a request."""
    if status in ("replaced", "withdrawn"):
        return Standing(status.capitalize())
    if verdict is None and expires is not None and expires <= timestamp():
        return Standing("Expired")
    if verdict is None:
        return Standing("For review" if band == "review" else "Waiting", "info")
    if band == "review":
        return VERDICTS[verdict]._replace(label=f"{VERDICTS[verdict].label} in review")
    return Standing("Allowed by rule") if band == "act" else VERDICTS[verdict]


class Caution(NamedTuple):
    label: str
    tone: str
    text: str
    what: str
    request: str
    detail: str


@dataclass(frozen=True)
class Item:
    case: Case
    request: Request
    signers: list[str]
    """Those whose signatures count under the policy as it is now, as does `case`'s status."""

    @classmethod
    def load(cls, cipher: Cipher, case: Case, policy: Policy | None) -> Op[Item]:
        case, payload = yield from inbox.shown(cipher, policy, case)
        signers = payload["signed_by"]
        if case.status not in ("waiting", "review"):
            signers = list(dict.fromkeys(row.fields["approver"] for row in case.receipts))
        return cls(case, Request.from_payload(payload), signers)

    @property
    def standing(self) -> Standing:
        case = self.case
        return standing(case.status, case.header.rule.band, case.verdict, case.header.expires)

    @property
    def warnings(self) -> list[Caution]:
        """From the history, which the signature covers. Its parts can have been erased."""
        history, found = self.request.marked["history"], []
        for event in history if isinstance(history, list) else ():
            if isinstance(event, dict) and (what := str(plain(event.get("what")))) in _WARNINGS:
                ahead = self.case.header.rule.band == "review" or self.case.used
                words = _REPEATED if ahead and what in ("ran", "in_doubt") else _WARNINGS[what]
                request, detail = plain(event.get("request", "")), event.get("detail", "")
                found.append(Caution(*words, what, str(request), str(detail)))
        return found


def outcome(case: Case, expired: bool) -> Standing | None:
    """What became of a request. None while it waits for a signature."""
    if case.status in ("replaced", "withdrawn") and case.closed:
        why = case.closed.fields.get("code") or case.closed.fields["why"]
        return Standing(
            f"This request was {case.status}.", "warn", _CLOSED.get(why, f"The cause: {why}.")
        )
    if case.status == "decided":
        verdict = VERDICTS[str(case.verdict)]
        return Standing(f"{verdict.label}.", "info", "The application has yet to pick this up.")
    if case.stopped:
        return Standing(f"{VERDICTS[str(case.verdict)].label}.", "bad", "The action did not run.")
    if not case.passes:
        late = "Nothing ran. The application asks again when it next resumes this thread."
        return Standing("This request has expired.", "warn", late) if expired else None
    if case.returned or (case.result is None and case.ended in ("finished", "paused")):
        objected = case.verdict in ("reject", "request_changes")
        note = "The review came afterwards, and did not undo it." if objected else ""
        return Standing("The action went ahead.", "warn" if objected else "good", note)
    if case.result or case.ended:
        return Standing(
            "The outcome is in doubt.",
            "bad",
            "It was let through, and then failed. It may have taken effect.",
        )
    return Standing(
        "The action was let through.",
        "warn",
        "No outcome is recorded: it is still running, or its process was lost.",
    )
