"""A refund desk with a contract: quote, check, pay behind a gate, and notify."""

from typing import Literal, TypedDict

from langgraph.graph import END, START, StateGraph

from langgraph_evidence import sign
from langgraph_evidence.contract import Contract
from tests.support.backend import thread

TEXT = """\
start = ["quote"]
input = ["price"]

[nodes.quote]
label = "Quote"
next = ["check"]
requires = ["price"]
produces = ["amount"]

[nodes.check]
label = "Risk check"
next = ["pay"]
requires = ["amount"]
produces = ["risk"]

[nodes.pay]
label = "Payment"
next = ["quote", "notify", "END"]
requires = ["amount", "risk"]
produces = ["status"]
gate = "refund"
band = "halt"
except_rules = ["small-refund"]

[nodes.notify]
label = "Tell the customer"
requires = ["status"]
"""
CONTRACT = Contract.from_text(TEXT)


class State(TypedDict, total=False):
    price: int
    amount: int
    risk: str
    status: str


def route(state) -> Literal["quote", "notify", "__end__"]:
    return {"request_changes": "quote", "reject": END}.get(state.get("status"), "notify")


class Desk:
    def __init__(self, backend, keys):
        self.backend, self.keys, self.ledger = backend, keys, backend.ledger
        self.paid, self.gated = [], True

        async def quote(state):
            return {
                "amount": state["price"] * (1 if state.get("status") == "request_changes" else 2)
            }

        async def check(state):
            if state["amount"] < 0:
                raise ValueError("a negative amount")
            return {"risk": "low"}

        async def pay(state):
            if self.gated:
                decision = await backend.gate({"amount": state["amount"]}, name="refund")
                if not decision:
                    return {"status": decision.verdict}
            self.paid.append(state["amount"])
            return {"status": "paid"}

        async def notify(state):
            return {}

        builder = StateGraph(State)
        builder.add_sequence([(f.__name__, backend.node(f)) for f in (quote, check, pay)])
        builder.add_node("notify", backend.node(notify)).add_edge(START, "quote")
        self.graph = builder.add_conditional_edges("pay", route).compile(backend.saver)

    def run(self, given, on="t", **who):
        return self.backend.invoke(self.graph, given, thread(on, **who))

    def edit(self, values, on="t", as_node=None, **who):
        return self.backend.update_state(self.graph, thread(on, **who), values, as_node=as_node)

    def decide(self, verdict="approve", on="t", reason="Fine."):
        [payload] = self.ledger.pending(on)
        receipt = sign(payload, self.keys.lead, verdict=verdict, reason=reason)
        return self.backend.resume(self.graph, receipt)

    def before(self, node, on="t"):
        """The first checkpoint at which `node` was next."""
        row = next(row for row in self.ledger.rows(on) if row.fields.get("next") == [node])
        return {"checkpoint_ns": "", "checkpoint_id": row.fields["checkpoint"]}

    def fill(self):
        """A thread for each kind of cell."""
        for name, price in [("paid", 200), ("rejected", 300), ("stale", 400), ("waiting", 500)]:
            self.run({"price": price}, name)
        self.decide(on="paid")
        self.decide("reject", "rejected")
        self.edit({"price": 450}, "stale", actor="support-agent")
        try:
            self.run({"price": -1}, "failed")
        except ValueError:
            return self
        raise AssertionError("the run was meant to fail")
