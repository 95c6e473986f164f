"""A no holds the action wherever an edit moves its call, for as long as the node is not told."""

from typing import TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import END, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send

from langgraph_evidence import gated
from langgraph_evidence.worker import Worker
from tests.support.backend import payloads
from tests.support.matrix import one_case_on_other_savers
from tests.support.shop import State, amount, request_id

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])


class Order(TypedDict, total=False):
    amounts: list
    done: int


def fan_out(shop):
    async def refund(item):
        await shop.refund_node()(item)

    builder = StateGraph(Order).add_node("plan", lambda _: {}).set_entry_point("plan")
    builder.add_node("refund", shop.backend.node(refund), input_schema=State)
    builder.add_conditional_edges(
        "plan", lambda order: [Send("refund", {"amount": n}) for n in order["amounts"]]
    )
    return builder.compile(shop.backend.saver)


def loop_in_a_subgraph(shop):
    async def refund(order):
        await shop.refund_node()({"amount": order["amounts"][order.get("done", 0)]})
        return {"done": order.get("done", 0) + 1}

    inner = StateGraph(Order).add_node("refund", shop.backend.node(refund))
    inner.set_entry_point("refund").add_conditional_edges(
        "refund", lambda order: "refund" if order["done"] < len(order["amounts"]) else END
    )
    steps = [("plan", lambda _: {}), ("loop", inner.compile())]
    return StateGraph(Order).add_sequence(steps).set_entry_point("plan").compile(shop.backend.saver)


def tools(shop):
    @tool
    @gated
    def refund(amount: int) -> str:
        """Pay back."""
        shop.effects.add("paid", amount)
        return "Paid."

    builder = StateGraph(MessagesState).add_node(ToolNode([refund])).set_entry_point("tools")
    return builder.compile(shop.backend.saver)


def proposing(**amounts):
    calls = [{"name": "refund", "args": {"amount": n}, "id": id} for id, n in amounts.items()]
    return {"messages": [AIMessage("", id="reply", tool_calls=calls)]}


def reject(shop, graph, given):
    """Of the requests that the run pauses on, the largest."""
    largest = max(payloads(shop.backend.invoke(graph, given)), key=amount)
    shop.ledger.submit(shop.sign(largest, verdict="reject"))


def assert_held(shop, graph, given=None):
    """The refund of 40 waits, however the thread is woken, and runs once it is signed."""
    before, asked = shop.paid, shop.pause(graph, given)
    assert (amount(asked), asked["request"]["rule"]["name"]) == (40, "large-refund")
    for again in (None, Command(resume=True)):
        assert request_id(shop.pause(graph, again)) == request_id(asked)
    shop.change_policy(('name = "notice"', 'name = "another"'))
    shop.backend.call(Worker(graph), "run_once")
    assert shop.paid == before
    shop.approve(graph, asked)
    assert shop.paid == [*before, 40]


@pytest.mark.parametrize(
    ("build", "amounts"),
    [(fan_out, [5, 400]), (fan_out, [300, 400]), (loop_in_a_subgraph, [5, 400])],
)
@one_case_on_other_savers
def test_at_another_position(shop, build, amounts):
    reject(shop, graph := build(shop), {"amounts": amounts})
    shop.edit(graph, {"amounts": [40]}, as_node="plan")
    assert_held(shop, graph)


def test_sent_anew_after_the_thread_was_ended(shop):
    reject(shop, graph := fan_out(shop), {"amounts": [400]})
    shop.edit(graph, None, as_node=END)
    assert_held(shop, graph, Command(goto=Send("refund", {"amount": 40})))


@pytest.mark.parametrize("first", [None, "edited in place", "told, in a task that paused"])
@one_case_on_other_savers
def test_under_another_id(shop, first):
    told = first == "told, in a task that paused"
    reject(shop, graph := tools(shop), proposing(a=400, **({"b": 300} if told else {})))
    if first:
        shop.pause(graph, None if told else Command(update=proposing(a=40)))
    if first == "edited in place":  # LangGraph takes no second update at one pause.
        shop.edit(graph, proposing(c=40), as_node="__start__")
        assert_held(shop, graph)
    else:
        assert_held(shop, graph, Command(update=proposing(c=40)))


def test_a_call_that_was_waiting_beside_it_keeps_its_request(shop):
    reject(shop, graph := fan_out(shop), {"amounts": [300, 20_000]})
    waiting = shop.waiting()
    shop.edit(graph, {"amounts": [300]}, as_node="plan")
    shop.approve(graph, waiting)
    assert shop.paid == [300]


def test_a_node_that_has_been_told_may_offer_less_though_the_thread_was_edited(shop, backend):
    async def refund(state):
        for offer in (400, 40):
            await shop.refund_node()({"amount": offer})

    reject(shop, graph := backend.chain(State, refund), {})
    backend.invoke(graph, Command(update={"note": "Seen."}))
    assert shop.paid == [40]
