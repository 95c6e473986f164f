"""The application that wrote the files in `stored/`. Its nodes and their names must not change."""

from typing import TypedDict

from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from langgraph_evidence import gated, gated_interrupt
from tests.support.models import ScriptedModel


class Order(TypedDict, total=False):
    amount: int
    email: str
    notes: list
    ask: bool
    fail: bool
    status: str


@tool
def look_up(order: str) -> str:
    """Find an order."""
    return f"{order} was returned."


def build(saver, paid):
    @gated
    def notify(amount):
        return f"told about {amount}"

    def prepare(state):
        if state.get("fail"):
            raise RuntimeError("The warehouse is not answering.")
        if state.get("ask"):
            interrupt("Which parcel?")
        found = look_up.invoke({"order": "A-1"})
        ScriptedModel(replies=["Refund it."]).bind_tools([look_up]).invoke(
            [("system", "You handle returns."), ("user", found)]
        )
        return {}

    def refund(state):
        decision = gated_interrupt({"amount": state["amount"], "email": state.get("email")})
        if decision:
            paid.append(decision.action["amount"])
            notify(state["amount"])
        return {"status": decision.verdict}

    builder = StateGraph(Order).add_sequence([prepare, refund]).add_edge(START, "prepare")
    return builder.compile(checkpointer=saver, name="returns")
