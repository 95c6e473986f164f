"""Several gated calls at once in one async task. `gather` does not wait for them after a pause."""

import asyncio

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from langgraph_evidence import gated
from tests.support.backend import payloads
from tests.support.shop import State, amount, request_id

pytestmark = pytest.mark.parametrize("kind", ["async-sqlite", "async-postgres"])


def slow_payment(shop):
    @gated
    async def pay(amount: int) -> str:
        """Pay an amount."""
        await asyncio.sleep(0.15)
        shop.effects.add("paid", amount)
        return f"paid {amount}"

    return pay


def test_a_run_does_not_end_while_an_approved_call_is_paying(shop):
    builder = StateGraph(MessagesState).add_edge(START, "tools")
    builder.add_node("tools", ToolNode([tool(slow_payment(shop))]))
    graph = builder.compile(checkpointer=shop.backend.saver)
    calls = [{"name": "pay", "args": {"amount": n}, "id": f"call-{n}"} for n in (100, 200, 300)]
    shop.backend.invoke(graph, {"messages": [AIMessage("", tool_calls=calls)]})

    asked = {amount(payload): payload for payload in shop.ledger.pending()}
    order = [200, 300, 100]
    for count, each in enumerate(order, 1):
        result = shop.approve(graph, asked[each])
        assert shop.paid == order[:count]
    assert [each.content for each in result["messages"][1:]] == ["paid 100", "paid 200", "paid 300"]


def test_gathered_calls_keep_their_requests_in_whatever_order_they_arrive(shop):
    pay, amounts = slow_payment(shop), [100, 200]

    async def settle(state):
        amounts.reverse()
        return {"status": ", ".join(sorted(await asyncio.gather(*map(pay, amounts))))}

    graph = shop.backend.chain(State, settle)
    shop.backend.invoke(graph, {})
    first, second = shop.ledger.pending()
    [left] = payloads(shop.approve(graph, first))
    assert request_id(left) == request_id(second)
    assert shop.approve(graph, second)["status"] == "paid 100, paid 200"
    assert sorted(shop.paid) == [100, 200]
