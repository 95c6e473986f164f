"""A no holds the action wherever an edit moves its call, for as long as the node is not told."""

from typing import TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import END, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt

from langgraph_evidence import gated
from langgraph_evidence.worker import Worker
from tests.support.backend import payloads, thread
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


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_new_input_is_held_by_no_request_of_the_turn_before(shop):
    reject(shop, graph := fan_out(shop), {"amounts": [400]})
    shop.edit(graph, {"amounts": [40]}, as_node="plan")
    shop.pause(graph, None)
    shop.backend.invoke(graph, {"amounts": [30]})
    assert shop.paid == [30]


def test_a_no_holds_no_sibling_that_comes_late_if_nobody_edited(shop, backend):
    async def refund(item):
        if item["amount"] == 40:
            interrupt("Sure?")
        await shop.refund_node()(item)

    builder = StateGraph(State).add_node("refund", backend.node(refund))
    builder.set_conditional_entry_point(
        lambda _: [Send("refund", {"amount": n}) for n in (40, 400)]
    )
    graph, in_turn = builder.compile(backend.saver), thread() | {"max_concurrency": 1}
    question, _ = backend.invoke(graph, {}, in_turn)["__interrupt__"]
    shop.ledger.submit(shop.sign(shop.waiting(), verdict="reject"))
    shop.answer(graph, {question.id: True}, in_turn)
    assert shop.paid == [40]


def test_a_no_that_its_node_never_heard_holds_the_calls_after_the_one_that_changed(shop, backend):
    async def refund(state):
        for offer in offers:
            await shop.refund_node(idempotent=True)({"amount": offer})

    offers = [400]
    reject(shop, graph := backend.chain(State, refund), {})
    offers[:] = 300, 40
    [asked] = payloads(shop.approve(graph, shop.pause(graph, None)))
    assert (amount(asked), shop.paid) == (40, [300])


@pytest.mark.parametrize(("told", "durability"), [(False, "exit"), (False, "sync"), (True, "exit")])
def test_a_no_follows_a_thread_that_goes_on_unless_its_node_was_told(shop, backend, told):
    async def first(state):
        if told or not shop.rows("request"):
            await backend.gate({"amount": 400}, name="refund")
            raise ConnectionError

    async def handler(state):
        return Command(goto="refund")

    builder = StateGraph(State).add_node(
        "first", backend.node(first), error_handler=backend.node(handler)
    )
    builder.add_node("refund", backend.node(shop.refund_node())).add_edge("first", "refund")
    graph = builder.set_entry_point("first").compile(backend.saver)
    reject(shop, graph, {"amount": 40})
    backend.invoke(graph, None)
    assert shop.paid == [40] * told
