"""Graphs without gates, and ways to look at what they left in a database."""

import operator
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send, interrupt


def extend(state, writes):
    return [*(state or []), *(item for write in writes for item in write)]


class Busy(TypedDict, total=False):
    items: Annotated[list, operator.add]
    notes: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]
    answer: object
    fail: bool


def busy_graph(saver):
    """Fans out, joins, writes a DeltaChannel, and pauses inside a subgraph."""

    def ask(state):
        if state.get("fail"):
            raise RuntimeError("no stock")
        return {"answer": interrupt("Which colour?")}

    inner = StateGraph(Busy).add_node(ask).add_edge(START, "ask").compile()
    builder = StateGraph(Busy)
    builder.add_node("work", lambda n: {"items": [n], "notes": [f"note {n}"]})
    builder.add_node("inner", lambda state: {"answer": inner.invoke(state)["answer"]})
    builder.add_conditional_edges(START, lambda _: [Send("work", n) for n in (1, 2)])
    return builder.add_edge("work", "inner").compile(checkpointer=saver)


def chat_graph(saver):
    def reply(state):
        return {"messages": [AIMessage(f"{len(state['messages']):<1000}")]}

    builder = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
    return builder.compile(checkpointer=saver)


def stock_tables(backend):
    if backend.is_postgres:
        return ["checkpoints", "checkpoint_writes", "checkpoint_blobs"]
    return ["checkpoints", "writes"]


def stock_content(backend):
    return {
        table: sorted(map(repr, backend.sql(f"SELECT * FROM {table}")))
        for table in stock_tables(backend)
    }


def drop_triggers(backend):
    """What someone who owns the database can do."""
    if backend.is_postgres:
        backend.sql("DROP FUNCTION evidence_refuse CASCADE")
    else:
        for (name,) in backend.sql("SELECT name FROM sqlite_master WHERE type = 'trigger'"):
            backend.sql(f"DROP TRIGGER {name}")


def stock_saver(backend):
    """The class that the backend's saver derives from, on the same database."""
    stock = next(c for c in type(backend.saver).__mro__ if c.__module__.startswith("langgraph."))
    return backend.enter(stock.from_conn_string(backend.db))
