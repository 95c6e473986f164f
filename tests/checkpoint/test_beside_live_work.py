"""Deleting, pruning and erasing a thread while something else has it in memory."""

import asyncio
import operator
import threading
from typing import Annotated, TypedDict

import pytest
from langchain_core.language_models import FakeListChatModel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph

from langgraph_evidence import EvidenceError, Ledger
from tests.support.backend import TIMEOUT, payloads, thread
from tests.support.shop import State

ADA = "ada@example.com"


class Chat(TypedDict, total=False):
    profile: dict
    notes: Annotated[list, operator.add]


@pytest.mark.parametrize(
    ("by", "gate"), [("the same saver", False), ("another worker", False), ("another worker", True)]
)
@pytest.mark.parametrize("durability", ["sync"])
def test_a_thread_that_is_deleted_in_mid_run_verifies_and_stays_deleted(backend, by, gate):
    other = backend.saver if by == "the same saver" else backend.open()

    async def answer(state):
        await backend.acall(other, "delete_thread", "t")
        if gate:  # Unlike a plain save, a gate keeps what the saver remembers of the thread.
            await backend.gate({"amount": 1}, name="refund")
        return {"notes": ["answered"]}

    graph = backend.chain(Chat, answer)
    backend.invoke(graph, {"profile": {"email": ADA}})
    left = backend.get_state(graph).values
    # As on LangGraph's savers: SQLite stores each checkpoint whole, and Postgres what has changed.
    assert ("profile" in left) != backend.is_postgres
    assert backend.ledger.verify().problems == backend.ledger.rebuild().problems == []
    assert backend.get_state(graph).values == backend.ledger.state_at("t")["values"] == left


@pytest.mark.parametrize("kind", ["postgres", "async-postgres"])
@pytest.mark.parametrize("durability", ["sync"])
def test_a_branch_that_is_pruned_in_mid_run_verifies_and_stays_pruned(backend):
    """Another run has made the newest checkpoint, so the prune takes this run's blobs."""
    first = iter([True, False])

    async def answer(state):
        if next(first):
            await backend.acall(rival, "update_state", thread(), {"profile": {"email": "other"}})
            await backend.acall(backend.saver, "prune", ["t"])
        return {"notes": ["answered"]}

    graph, rival = backend.chain(Chat, answer), backend.chain(Chat, answer, saver=backend.open())
    backend.invoke(graph, {"profile": {"email": ADA}})
    assert backend.ledger.verify().problems == backend.ledger.rebuild().problems == []
    assert backend.get_state(graph).values == {"notes": ["answered"]}


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_saver_forgets_the_blobs_that_it_has_pruned_itself(backend):
    def put(id, version, new):
        stored = {"channel_values": {"notes": [version]}, "channel_versions": {"notes": version}}
        checkpoint = empty_checkpoint() | stored | {"id": id}
        backend.saver.put(
            thread(checkpoint_ns=""), checkpoint, {}, {"notes": version} if new else {}
        )

    put("b", "2", new=True)
    put("a", "1", new=True)  # The slower of two branches.
    backend.saver.prune(["t"])
    put("c", "1", new=False)
    assert backend.ledger.verify().problems == backend.ledger.rebuild().problems == []
    assert backend.saver.get_tuple(thread()).checkpoint["channel_values"] == {}


@pytest.mark.parametrize("what", [{"containing": ADA}, {"thread": "t"}])
@pytest.mark.parametrize("how", ["own", "sync"])
def test_an_edit_that_straddles_an_erasure_writes_nothing(backend, what, how):
    erasures = [what]

    def merge(old, new):
        if new == ["edit"] and erasures:
            assert Ledger.open(backend.db).erase(**erasures.pop(), reason="Asked.")
        return old + new

    class Notes(TypedDict):
        notes: Annotated[list, merge]

    graph = (
        StateGraph(Notes).add_node("n", lambda _: {}).add_edge(START, "n").compile(backend.saver)
    )
    backend.invoke(graph, {"notes": [ADA]})

    def edit():
        if how == "sync":  # On an async saver, each of its calls runs in a context of its own.
            return graph.update_state(thread(), {"notes": ["edit"]}, as_node="n")
        return backend.update_state(graph, thread(), {"notes": ["edit"]}, as_node="n")

    with pytest.raises(EvidenceError, match="erased after it was read"):
        edit()
    assert not {ADA, "edit"} & {*backend.get_state(graph).values.get("notes", ())}
    edit()
    assert backend.get_state(graph).values["notes"][-1] == "edit"
    assert not backend.ledger.erase(containing=ADA, reason="Again.", preview=True).threads
    assert backend.ledger.verify().problems == []


def test_an_edit_withdraws_a_request_whose_checkpoint_was_not_saved_yet(shop, backend):
    async def refund(state):
        try:
            await backend.gate({"amount": state["amount"]})
        finally:
            await backend.acall(rival, "update_state", thread(), {"note": "x"}, as_node="refund")

    graph, rival = (backend.chain(State, refund, saver=one) for one in (None, backend.open()))
    assert payloads(backend.invoke(graph, {"amount": 400}, durability="exit"))
    assert backend.get_state(graph).values == {"note": "x"}
    assert shop.ledger.pending() == []


@pytest.mark.parametrize("kind", ["async-sqlite", "async-postgres"])
def test_a_node_that_outlives_its_cancelled_run_writes_no_erased_text_back(backend):
    """A sync node cannot be cancelled. This one goes on to call a model, and to save a subgraph."""
    inside, go, ended = (threading.Event() for _ in range(3))

    def slow(state):
        inside.set()
        go.wait(TIMEOUT)
        return {"notes": [FakeListChatModel(responses=["Noted."]).invoke(ADA).content]}

    inner = StateGraph(Chat).add_node(slow).add_edge(START, "slow").compile()

    def node(state):
        try:
            return inner.invoke(state)
        finally:
            ended.set()

    graph = StateGraph(Chat).add_node(node).add_edge(START, "node").compile(backend.saver)

    async def cancel():
        run = asyncio.create_task(graph.ainvoke({"profile": [ADA]}, thread(), durability="sync"))
        await asyncio.to_thread(inside.wait, TIMEOUT)
        run.cancel()
        await asyncio.wait([run])

    backend.wait(cancel())
    assert backend.ledger.erase(thread="t", reason="Asked.")
    go.set()
    assert ended.wait(TIMEOUT)
    assert not backend.ledger.erase(containing=ADA, reason="Again.", preview=True).threads
    assert backend.ledger.verify().problems == []
