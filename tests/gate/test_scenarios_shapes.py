"""Each request gets its own answer, whatever the shape of the graph."""

import itertools
import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt

from langgraph_evidence import GateError, gated
from tests.support.backend import payloads
from tests.support.shop import State, amount, request_id


@pytest.mark.parametrize(
    "order",
    [("gated", "colour", "bare", "size"), ("colour", "bare", "gated", "size")],
    ids="-".join,
)
def test_12_gates_and_plain_interrupts_in_one_node_get_their_own_answers(shop, order):
    pay, answers = shop.gated_payment(), {}

    async def work(state):
        for step in order:
            if step == "gated":
                answers[step] = await pay(100)
            elif step == "bare":
                decision = await shop.backend.gate({"amount": 200}, name="pay", idempotent=True)
                answers[step] = decision.reason
            else:
                answers[step] = interrupt(step)
        return {"status": "done"}

    graph = shop.backend.chain(State, work)
    result = shop.backend.invoke(graph, {})
    for step in order:
        [asked] = payloads(result)
        if step in ("gated", "bare"):
            assert amount(asked) == {"gated": 100, "bare": 200}[step]
            assert shop.refusal(graph, "stray") == "not_a_receipt"
            assert request_id(shop.pause(graph, None)) == request_id(asked)
            result = shop.answer(graph, shop.sign(asked, reason=f"For {step}."))
        else:
            assert asked == shop.pause(graph, None) == step
            result = shop.answer(graph, f"a {step}")
    assert result["status"] == "done"
    assert answers == {
        "gated": "paid 100",
        "bare": "For bare.",
        "colour": "a colour",
        "size": "a size",
    }
    assert shop.paid == [100]


def test_13_a_loop_of_bare_gates_is_an_error_and_never_pays_twice(shop):
    async def pay(state):
        for each in (100, 200):
            shop.pay(await shop.backend.gate({"amount": each}))

    graph = shop.backend.chain(State, pay)
    [second] = payloads(shop.approve(graph, shop.ask(graph)))
    with pytest.raises(GateError, match=r"(?s)(?=.*@gated)(?=.*idempotent=True)"):
        shop.approve(graph, second)
    assert shop.paid == [100]


def test_13_a_loop_of_gated_calls_pays_each_once(shop):
    pay = shop.gated_payment()

    async def settle(state):
        return {"status": ", ".join([await pay(each) for each in (100, 200)])}

    graph = shop.backend.chain(State, settle)
    [second] = payloads(shop.approve(graph, shop.ask(graph)))
    assert shop.paid == [100]
    assert shop.approve(graph, second)["status"] == "paid 100, paid 200"
    assert shop.paid == [100, 200]


class Batch(TypedDict, total=False):
    done: Annotated[list, operator.add]


def _payer(shop, fixed=None):
    async def pay(state):
        decision = await shop.backend.gate({"amount": fixed or state["amount"]}, name="pay")
        shop.pay(decision)
        return {"done": [decision.action["amount"]]}

    return shop.backend.node(pay)


def branches(shop):
    builder = StateGraph(Batch)
    for each in (100, 200, 300):
        builder.add_node(f"pay_{each}", _payer(shop, each)).add_edge(START, f"pay_{each}")
    return builder.compile(checkpointer=shop.backend.saver)


def fan_out(shop):
    builder = StateGraph(Batch).add_node("pay", _payer(shop))
    builder.add_conditional_edges(
        START, lambda state: [Send("pay", {"amount": each}) for each in (100, 200, 300)]
    )
    return builder.compile(checkpointer=shop.backend.saver)


def subgraphs(shop):
    """A gate beside the subgraph at each level; the last one is three subgraphs down."""
    inner = None
    for each in (300, 200, 100, None):
        builder = StateGraph(Batch)
        if each:
            builder.add_node("pay", _payer(shop, each)).add_edge(START, "pay")
        if inner:
            builder.add_node("inner", inner).add_edge(START, "inner")
        inner = builder.compile(checkpointer=None if each else shop.backend.saver)
    return inner


def functional(shop):
    backend, pay = shop.backend, task(_payer(shop))

    async def settle(given):
        futures = [pay({"amount": each}) for each in (100, 200, 300)]
        results = [await each if backend.is_async else each.result() for each in futures]
        return {"done": [result["done"][0] for result in results]}

    return entrypoint(checkpointer=backend.saver)(backend.node(settle))


def tools(shop):
    async def pay(amount: int) -> str:
        """Pay an amount."""
        shop.pay(await shop.backend.gate({"amount": amount}, name="pay"))
        return "paid"

    paying = tool(shop.backend.node(pay))

    async def call(state):
        await shop.backend.acall(paying, "invoke", state)
        return {"done": [state["amount"]]}

    builder = StateGraph(Batch).add_node("call", shop.backend.node(call))
    builder.add_conditional_edges(
        START, lambda state: [Send("call", {"amount": each}) for each in (100, 200, 300)]
    )
    return builder.compile(checkpointer=shop.backend.saver)


@pytest.mark.parametrize("shape", [branches, fan_out, subgraphs, functional, tools])
def test_14_requests_are_answered_alone_and_in_any_order(shop, shape, durability):
    graph = shape(shop)
    shop.backend.invoke(graph, {"done": []})
    asked = {amount(payload): payload for payload in shop.ledger.pending()}
    order = {"sync": [300, 100, 200], "async": [200, 300, 100], "exit": [100, 300, 200]}[durability]
    for count, each in enumerate(order, 1):
        result = shop.approve(graph, asked.pop(each))
        assert shop.paid == order[:count]
        assert {amount(payload): payload for payload in shop.ledger.pending()} == asked
    assert sorted(result["done"]) == [100, 200, 300]
    assert payloads(result) == []


def test_15_gated_tool_calls_in_changing_order_each_run_once_on_their_own_receipt(shop):
    async def pay(amount: int) -> str:
        """Pay an amount."""
        shop.effects.add("paid", amount)
        return f"paid {amount}"

    node = ToolNode([tool(gated(shop.backend.node(pay)))])
    # Two of the calls differ only in their id.
    calls = [
        {"name": "pay", "args": {"amount": each}, "id": f"call-{index}"}
        for index, each in enumerate([100, 200, 100])
    ]
    orders = itertools.cycle([(0, 1, 2), (2, 1, 0), (1, 2, 0), (0, 2, 1)])

    async def run_tools(state):
        message = AIMessage("", tool_calls=[calls[index] for index in next(orders)])
        return await shop.backend.acall(node, "invoke", {"messages": [message]})

    graph = shop.backend.chain(MessagesState, run_tools)
    result, signed = shop.backend.invoke(graph, {"messages": []}), []
    for _ in calls:
        [payload] = payloads(result)
        signed.append(amount(payload))
        result = shop.backend.invoke(graph, Command(resume=shop.sign(payload)))
        assert all(shop.paid.count(each) <= signed.count(each) for each in shop.paid)
    assert sorted(shop.paid) == [100, 100, 200]
    assert {message.tool_call_id: message.content for message in result["messages"]} == {
        "call-0": "paid 100",
        "call-1": "paid 200",
        "call-2": "paid 100",
    }
    assert len(shop.rows("request")) == 3
