"""The graphs that programs run, and a way to keep a run inside one of their nodes."""

import asyncio
import operator
import threading
from typing import Annotated, TypedDict

from langgraph.config import get_config
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from langgraph_evidence import gated_interrupt


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    profile: dict  # Only input writes it, so on Postgres later checkpoints share its blob.
    plan: str
    answer: str


class Question(TypedDict, total=False):
    plan: str
    answer: str


class Hold:
    """In a run's `configurable`, this keeps it inside `node` until `release` is set."""

    def __init__(self, node=None):
        self.node, self.error = node, None
        self.inside, self.release, self.left = (threading.Event() for _ in range(3))

    def wait(self):
        self.inside.set()
        self.release.wait()
        if self.error:
            raise self.error


def _hold_at(node):
    hold = get_config()["configurable"].get("hold")
    return hold if hold and hold.node == node else None


def plain(backend):
    """first, then left and right at once, then a subgraph that may ask, then last."""

    async def enter(node):
        if hold := _hold_at(node):
            await asyncio.to_thread(hold.wait) if backend.is_async else hold.wait()
        return {"log": [node]}

    def simple(node):
        async def body(state):
            return await enter(node)

        return backend.node(body)

    async def ask(state):
        await enter("ask")
        return {"answer": interrupt("Which?") if state.get("plan") == "asks" else "unasked"}

    async def last(state):
        if state.get("plan") == "fails":
            raise ValueError("as planned")
        return await enter("last")

    inner = StateGraph(Question).add_node("ask", backend.node(ask)).add_edge(START, "ask")
    builder = StateGraph(State).add_node("inner", inner.compile())
    builder.add_node("last", backend.node(last)).add_node("first", simple("first"))
    for side in ("left", "right"):
        # No joining edge: LangGraph changes its channel while a background save still reads it.
        builder.add_node(side, simple(side)).add_edge("first", side).add_edge(side, "inner")
    return builder.add_edge(START, "first").add_edge("inner", "last").compile(backend.saver)


def gated(backend, gates):
    """A gate that acts at once, and one that halts. Without `gates`, only an `interrupt()`."""

    def refund(state):  # Sync on every saver, so that it outlives a cancelled run.
        hold = _hold_at("refund")
        try:
            if hold:
                hold.wait()
            approved = not gates or gated_interrupt({"amount": 5})
            if past := _hold_at("refunded"):
                past.wait()
            return {"log": ["refunded" if approved else "not refunded"]}
        finally:
            if hold:
                hold.left.set()

    async def pay(state):
        approved = await backend.gate(state["profile"]) if gates else interrupt("Sign.")
        return {"log": ["paid" if approved else "unpaid"]}

    builder = StateGraph(State).add_sequence([("refund", refund), ("pay", backend.node(pay))])
    return builder.add_edge(START, "refund").compile(backend.saver)
