"""`@gated`: the arguments are the action, and the result is recorded."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime
from langgraph.types import interrupt

from langgraph_evidence import NotApproved, gated
from tests.support.backend import payloads
from tests.support.shop import State, fail_once, history

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])


@dataclass
class Transfer:
    amount: Decimal


def test_the_arguments_with_their_defaults_are_the_action(shop):
    async def pay(transfer, currency="EUR"):
        shop.effects.add("paid", str(transfer.amount))

    guarded = gated(shop.backend.node(pay))

    async def work(state):
        await shop.backend.result(guarded(Transfer(Decimal("10.50"))))

    graph = shop.backend.chain(State, work)
    payload = shop.ask(graph)
    assert payload["request"]["name"] == "pay"
    assert payload["request"]["action"] == {"transfer": {"amount": "10.50"}, "currency": "EUR"}
    shop.approve(graph, payload)
    assert shop.paid == ["10.50"]


def test_a_replayed_result_keeps_its_type(shop):
    results = []

    async def pay(amount):
        shop.effects.add("paid", amount)
        return {"amount": Decimal(amount), "slip": b"\x00\xff"}

    guarded = gated(shop.backend.node(pay))

    async def work(state):
        results.append(await shop.backend.result(guarded(400)))
        interrupt("Anything else?")

    graph = shop.backend.chain(State, work)
    shop.approve(graph, shop.ask(graph))
    assert payloads(shop.answer(graph, "no")) == []
    assert results == [{"amount": Decimal(400), "slip": b"\x00\xff"}] * 2
    assert shop.paid == [400]


def test_two_identical_calls_need_two_signatures(shop):
    pay = shop.gated_payment()

    async def work(state):
        await pay(100)
        await pay(100)

    graph = shop.backend.chain(State, work)
    receipt = shop.sign(shop.ask(graph))
    [second] = payloads(shop.backend.resume(graph, receipt))
    assert shop.refused(graph, receipt).code == "already_used"
    assert shop.paid == [100]
    shop.approve(graph, second)
    assert shop.paid == [100, 100]


def test_a_rejected_call_raises_with_the_decision(shop):
    pay = shop.gated_payment()

    async def work(state):
        await pay(100)

    graph = shop.backend.chain(State, work)
    with pytest.raises(NotApproved, match="Too late") as caught:
        shop.backend.resume(graph, shop.sign(shop.ask(graph), verdict="reject", reason="Too late."))
    assert caught.value.decision.verdict == "reject"
    assert shop.paid == []


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_call_that_raised_is_in_doubt_unless_idempotent(shop, idempotent):
    fail = fail_once()

    async def send(amount):
        shop.effects.add("paid", amount)
        fail()

    guarded = gated(name="pay", idempotent=idempotent)(shop.backend.node(send))

    async def work(state):
        await shop.backend.result(guarded(400))

    graph = shop.backend.chain(State, work)
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.ask(graph))
    asked = [history(each) for each in payloads(shop.backend.invoke(graph, None))]
    assert (asked, shop.paid) == (([], [400, 400]) if idempotent else ([["in_doubt"]], [400]))


@pytest.mark.parametrize("verdict", ["approve", "reject"])
def test_beneath_tool_injected_arguments_are_left_out_and_the_model_is_told(shop, verdict):
    async def pay(
        amount: int,
        state: Annotated[dict, InjectedState],
        call_id: Annotated[str, InjectedToolCallId],
        runtime: ToolRuntime,
    ) -> str:
        """Pay an amount."""
        shop.effects.add("paid", amount)
        return f"paid for {call_id}"

    builder = StateGraph(MessagesState).add_edge(START, "tools")
    builder.add_node("tools", ToolNode([tool(gated(shop.backend.node(pay)))]))
    graph = builder.compile(checkpointer=shop.backend.saver)
    call = AIMessage("", tool_calls=[{"name": "pay", "args": {"amount": 400}, "id": "call-1"}])
    payload = shop.pause(graph, {"messages": [call]})
    assert payload["request"]["action"] == {"amount": 400}

    result = shop.backend.resume(graph, shop.sign(payload, verdict=verdict, reason="Checked."))
    told = result["messages"][-1].content
    if verdict == "approve":
        assert (told, shop.paid) == ("paid for call-1", [400])
    else:
        assert ("Checked." in told, shop.paid) == (True, [])
