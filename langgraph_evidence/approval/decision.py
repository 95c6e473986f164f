"""What a gate returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from langgraph_evidence.errors import NotApproved
from langgraph_evidence.record.canonical import Json

error_class = NotApproved
"""The gate puts a subclass here that LangChain does not retry. This room cannot import one."""


@dataclass(frozen=True)
class Decision:
    """True if the action may run. Act on `action`: it is what was signed."""

    verdict: Literal["approve", "reject", "request_changes", "deny", "expired", "cancelled"]
    reason: str
    approvers: tuple[str, ...]
    """Who decided. Empty unless signatures did."""
    rule: str | None
    request_id: str
    attempt: int
    idempotency_key: str
    """The same for every attempt at one action. Hand it to the system that acts."""
    _action: Json = field(default=None, repr=False)
    _tried: bool = field(default=False, repr=False)
    """Whether this action was let through here before, and so may have run."""
    edited: tuple[str, ...] = ()
    """The dotted paths that an approver has corrected."""
    observed: str | None = None
    """The band that `observe` overrode."""

    @property
    def approved(self) -> bool:
        return self.verdict == "approve"

    def __bool__(self) -> bool:
        return self.approved

    @property
    def action(self) -> Json:
        if not self.approved:
            raise not_approved(self)
        return self._action


def not_approved(decision: Decision) -> NotApproved:
    who = ", ".join(decision.approvers)
    what = {
        "deny": "denied by policy",
        "expired": "its request expired",
        "cancelled": "its request was cancelled",
        "reject": f"rejected by {who}",
        "request_changes": f"sent back for changes by {who}",
    }[decision.verdict]
    lead = "The action did not run"
    if decision._tried:
        lead = "An earlier attempt at the action may have run. It was not tried again"
    return error_class(f"{lead}: {what}. Reason: {decision.reason}", decision)
