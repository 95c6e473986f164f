"""Gates in the less usual places where a graph or a function can stand."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

import pytest
from langchain_core.runnables import RunnableConfig
from langgraph.graph import END, START, StateGraph
from langgraph.types import StreamWriter, interrupt

from langgraph_evidence import GateError, aresume, gated
from tests.support.backend import payloads, thread
from tests.support.shop import State, prepare, request_id

if TYPE_CHECKING:
    from decimal import Decimal

pytestmark = pytest.mark.parametrize("kind", ["async-sqlite"])


def with_subgraph(shop, checkpointer):
    inner = StateGraph(State).add_node("refund", shop.refund_node()).add_edge(START, "refund")
    outer = StateGraph(State).add_node("inner", inner.compile(checkpointer=checkpointer))
    return outer.add_edge(START, "inner").compile(checkpointer=shop.backend.saver)


def test_a_subgraph_with_its_own_memory_is_resumed_on_every_turn_and_after_an_edit(shop):
    graph = with_subgraph(shop, True)
    shop.approve(graph, shop.ask(graph))
    payload = shop.ask(graph, 500)
    shop.edit(graph, {"note": "Rang twice."}, as_node=START)
    assert request_id(shop.waiting()) == request_id(payload)
    shop.approve(graph, payload)
    assert shop.paid == [400, 500]


def test_a_subgraph_without_checkpoints_acts_by_rule_but_cannot_wait(shop):
    graph = with_subgraph(shop, False)
    shop.backend.invoke(graph, {"amount": 5})
    with pytest.raises(GateError, match="checkpointer=False"):
        shop.ask(graph)
    assert (shop.paid, shop.ledger.pending()) == ([5], [])


def test_a_node_can_start_and_resume_a_graph_on_another_thread(shop):
    inner = shop.refund_graph()

    async def supervise(state):
        [payload] = payloads(await inner.ainvoke(state, thread("inner")))
        return await aresume(inner, shop.sign(payload))

    assert shop.backend.invoke(shop.backend.chain(State, supervise), {"amount": 400})["status"]
    assert shop.paid == [400]
    assert [len(shop.rows("run", name)) for name in ("t", "inner")] == [1, 2]


def test_a_thread_id_in_the_metadata_is_only_a_label(shop):
    graph = shop.refund_graph()
    shop.approve(graph, shop.ask(graph, config={**thread(), "metadata": {"thread_id": "chat-7"}}))
    assert shop.paid == [400]


def test_resume_goes_on_from_where_the_thread_stands_whatever_snapshot_it_is_given(shop):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    before = shop.backend.get_state(graph).config
    shop.edit(graph, {"note": "Rang twice."}, before)
    shop.backend.resume(graph, receipt, before)
    assert shop.paid == [400]


def test_resuming_another_graph_with_a_node_of_the_same_name_loses_nothing(shop):
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    other = StateGraph(State).add_node("refund", prepare).add_edge(START, "refund")
    with pytest.raises(GateError, match="another graph"):
        shop.approve(other.compile(shop.backend.saver, name="other"), payload)
    shop.approve(graph, payload)
    assert shop.paid == [400]


def test_update_state_cannot_run_a_gate_in_an_edge_function(shop):
    async def route(state):
        await shop.refund_node(name="refund")(state)
        return END

    builder = StateGraph(State).add_node(prepare).add_edge(START, "prepare")
    graph = builder.add_conditional_edges("prepare", route).compile(shop.backend.saver)
    with pytest.raises(GateError, match="running graph's task"):
        shop.edit(graph, {"amount": 5}, as_node="prepare")
    assert shop.paid == []


def test_an_argument_changed_while_the_gate_decides_does_not_run(shop):
    @gated
    async def pay(order):
        shop.effects.add("paid", order["amount"])

    async def node(state):
        order = {"amount": 400}
        paying = asyncio.ensure_future(pay(order))
        await asyncio.sleep(0)
        order["amount"] = 9000
        await paying

    graph = shop.backend.chain(State, node)
    with pytest.raises(GateError, match=r"order.amount changed \(400 -> 9000\)"):
        shop.approve(graph, shop.ask(graph))
    assert shop.paid == []


def test_the_action_leaves_out_what_is_injected_and_nothing_else(shop):
    @gated
    async def pay_fare(cls, amount: Decimal, config: RunnableConfig, writer: StreamWriter): ...

    class Bank:
        @gated
        async def pay(self, amount): ...

    async def fare(state, config):
        await pay_fare("first", 400, config, print)

    async def method(state):
        await Bank().pay(400)

    asked = [
        shop.ask(shop.backend.chain(State, node), config=thread(node.__name__))
        for node in (fare, method)
    ]
    actions = [payload["request"]["action"] for payload in asked]
    assert actions == [{"cls": "first", "amount": 400}, {"amount": 400}]


def test_a_call_whose_result_cannot_be_stored_is_not_repeated_after_a_pause(shop):
    @gated
    async def refund(amount):
        shop.effects.add("paid", amount)
        return object()

    async def node(state):
        await refund(5)
        interrupt("Anything else?")

    graph = shop.backend.chain(State, node)
    shop.ask(graph)
    with pytest.raises(GateError, match="a result that the saver can store"):
        shop.answer(graph, "No.")
    assert shop.paid == [5]
