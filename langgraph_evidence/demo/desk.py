"""The support desk behind `demo --serve`: a scripted model proposes refunds, and a gate pays."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.graph import START, StateGraph

from langgraph_evidence.demo.graph import Bank, config_of
from langgraph_evidence.gate.interrupt import gated_interrupt
from langgraph_evidence.signing import sign

_RULES = """\
[[rules]]
name = "very-large-refund"
action = "refund"
when = { amount = { gte = 10000 } }
band = "halt"
roles = ["finance"]
quorum = 2
expires = "8h"

[[rules]]
name = "customer-notice"
action = "notify"
band = "review"
roles = ["support"]

"""
_ADMIN = 'name = "Finance lead"\nroles = ["admin", "finance"]'
_ENROLMENT = '\n[enrolment]\nroles = ["admin"]\ngrants = ["finance", "support"]\n'
_PASSKEYS = '\n[passkeys]\nrelying_party = "localhost"\norigins = []\n'
_SYSTEM = "You settle complaints for a furniture shop. Never refund more than was paid."
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": description}}
    for name, description in {
        "refund": "Pay money back to the card that was used.",
        "send_replacement": "Ship the same item again.",
        "offer_store_credit": "Offer a voucher instead of money.",
    }.items()
]


class _Ticket(NamedTuple):
    amount: int
    complaint: str
    advice: str


_TICKETS = {
    "order-1042": _Ticket(
        480,
        "The oak table I paid 480 for arrived with a split leg. I sent it back on Monday.",
        "The table was damaged and has been returned, so the full price is due.",
    ),
    "order-1057": _Ticket(
        12400,
        "We paid 12400 for forty office chairs, and the delivery was cancelled twice.",
        "Nothing was delivered, and the customer has withdrawn from the order.",
    ),
    "order-1063": _Ticket(
        95,
        "The lamp is not the colour in the photo.",
        "The listing shows the wrong colour, so I refund the lamp.",
    ),
    "order-1071": _Ticket(35, "A cushion was missing.", "One cushion of the set was not packed."),
}


class Scripted(GenericFakeChatModel):
    model: str = "scripted"


class Complaint(TypedDict, total=False):
    order: str
    complaint: str
    amount: int
    status: str


def extend_policy(text: str, origin: str) -> str:
    """Adds what it lacks. An earlier origin stays, so that what was signed there still verifies."""
    if "[passkeys]" not in text:
        text = text.replace("[[rules]]", _RULES + "[[rules]]", 1) + _PASSKEYS
    if "[enrolment]" not in text:
        text = text.replace(_ADMIN.replace('"admin", ', ""), _ADMIN) + _ENROLMENT
    listed = f'"{origin}"'
    return text if listed in text else text.replace("origins = [", f"origins = [{listed}, ")


def build(saver: Any, bank: Bank) -> Any:
    def assess(state: Complaint) -> Complaint:
        ticket = _TICKETS[state["order"]]
        args = {"order": state["order"], "amount": ticket.amount}
        script = AIMessage(ticket.advice, tool_calls=[{"id": "1", "name": "refund", "args": args}])
        model = Scripted(messages=iter([script])).bind(tools=_TOOLS)
        reply = model.invoke([("system", _SYSTEM), ("user", state["complaint"])])
        return {"amount": reply.tool_calls[0]["args"]["amount"]}

    def refund(state: Complaint) -> Complaint:
        decision = gated_interrupt(
            {"order": state["order"], "amount": state["amount"]},
            context={"complaint": state["complaint"]},
        )
        return {"status": bank.refund(**decision.action) if decision else decision.verdict}

    def notify(state: Complaint) -> Complaint:
        if state["status"] == "paid":
            gated_interrupt({"order": state["order"], "text": "Your refund is on its way."})
        return {}

    builder = StateGraph(Complaint).add_sequence([assess, refund, notify])
    return builder.add_edge(START, "assess").compile(checkpointer=saver, name="desk")


def open_tickets(graph: Any, key: Path) -> None:
    """One plain request, one that has a first signature, one that changed, and one for review."""
    ledger = graph.checkpointer.ledger
    if any(any(ledger.rows(order)) for order in _TICKETS):  # An earlier demo opened them.
        return
    for order, ticket in _TICKETS.items():
        given = {"order": order, "complaint": ticket.complaint}
        graph.invoke(given, config_of(order), durability="sync")
    [payload] = ledger.pending("order-1057")
    ledger.submit(sign(payload, key, reason="The warehouse confirms that nothing was shipped."))
    graph.update_state(config_of("order-1063", reason="Goodwill."), {"amount": 950})
    graph.invoke(None, config_of("order-1063"), durability="sync")
