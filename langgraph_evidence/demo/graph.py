"""The demo's application: a refund graph, its policy, and a bank that counts what it pays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict

from langgraph.graph import START, StateGraph

from langgraph_evidence.gate.interrupt import gated_interrupt

Say = Callable[..., None]
"""Prints each of its arguments as a line."""

POLICY_TEXT = """\
# The demo's policy. Its key is a throwaway: never enrol it anywhere else.
personal = ["email"]

[approvers.finance-lead]
name = "Finance lead"
roles = ["finance"]
keys = ["{key} throwaway"]

[[rules]]
name = "small-refund"
action = "refund"
when = {{ amount = {{ gt = 0, lte = 50 }} }}
limits = [{{ per = ["order"], max = 1 }}]
band = "act"

[[rules]]
name = "large-refund"
action = "refund"
band = "halt"
roles = ["finance"]
editable = ["amount"]
"""


class Refund(TypedDict, total=False):
    order: str
    amount: int
    email: str
    complaint: str
    status: str


@dataclass
class Bank:
    """It ignores idempotency keys on purpose, so that a second payment would show."""

    paid: list[tuple[str, int]] = field(default_factory=list)
    announce: Say | None = None

    def refund(self, order: str, amount: int) -> str:
        if self.announce:
            self.announce(f"The bank paid {amount} for {order}.")
        self.paid.append((order, amount))
        return "paid"


def build(saver: Any, bank: Bank) -> Any:
    """The compiled graph: intake, then refund."""

    def intake(state: Refund) -> Refund:
        return {"status": "received"}

    def refund(state: Refund) -> Refund:
        decision = gated_interrupt(
            {"order": state["order"], "amount": state["amount"]},
            context={"email": state["email"], "complaint": state["complaint"]},
            alternatives=["send a replacement", "offer store credit"],
        )
        if not decision.approved:
            return {"status": decision.verdict}
        return {"status": bank.refund(**decision.action)}

    builder = StateGraph(Refund).add_sequence([intake, refund]).add_edge(START, "intake")
    return builder.compile(checkpointer=saver, name="refunds")


def config_of(order: str, **more: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": order, "actor": "support-agent", **more}}
