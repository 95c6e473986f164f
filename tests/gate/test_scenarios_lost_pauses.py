"""Code above a gate catches its pause. The pause survives, or the run fails and says why."""

from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import CachePolicy, Command, RetryPolicy

from langgraph_evidence import GateError, gated
from langgraph_evidence.middleware import EvidenceMiddleware
from tests.support.backend import payloads, thread
from tests.support.models import ScriptedModel, calls
from tests.support.shop import State, amount, request_id

# Nothing here depends on the database, so two savers cover both of them, sync and async.
pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
RETRY = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)


def alone(name, node, schema=State, **options):
    return StateGraph(schema).add_node(name, node, **options).add_edge(START, name)


def survives(shop, graph, given=None):
    """The run pauses on the request for 400, which is paid once it is signed and not before."""
    paused = shop.backend.invoke(graph, given or {"amount": 400})
    [payload] = payloads(paused)
    assert (shop.paid, paused.get("why")) == ([], None)
    assert request_id(shop.waiting()) == request_id(payload)
    assert shop.rows("end")[-1].fields["ended"] == "paused"
    result = shop.approve(graph, payload)
    assert (shop.paid, shop.rows("withdrawn")) == ([400], [])
    return result


def test_a_tool_node_with_fallbacks_pauses_and_its_fallback_does_not_run(shop):
    backend, fell_back = shop.backend, []

    async def pay(amount: int) -> str:
        """Pay an amount."""
        shop.effects.add("paid", amount)
        return "paid"

    def tell_the_model(state):
        fell_back.append(state["error"])
        return {"messages": [ToolMessage(repr(state["error"]), tool_call_id="call")]}

    tools = ToolNode([tool(gated(backend.node(pay)))], handle_tool_errors=True).with_fallbacks(
        [RunnableLambda(tell_the_model)], exception_key="error"
    )
    graph = alone("tools", tools, MessagesState).compile(backend.saver)
    asked = AIMessage("", tool_calls=[{"name": "pay", "args": {"amount": 400}, "id": "call"}])
    result = survives(shop, graph, {"messages": [asked]})
    assert ([each.content for each in result["messages"]], fell_back) == (["", "paid"], [])


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_node_that_catches_the_pause_pauses_all_the_same(shop, caught):
    async def refund(state):
        try:
            return await shop.refund_node()(state)
        except caught as error:
            return {"why": repr(error)}

    async def confirm(state):
        shop.effects.add("confirmed", state.get("status"))

    assert "why" not in survives(shop, shop.backend.chain(State, refund, confirm))
    assert shop.effects.of("confirmed") == ["paid"]


def test_an_error_made_of_the_pause_is_neither_retried_nor_handled(shop):
    async def refund(state):
        shop.effects.add("tried", 1)
        try:
            return await shop.refund_node()(state)
        except Exception as error:
            raise ConnectionError(f"the refund failed: {error}") from None

    handler = shop.backend.node(_handled)
    survives(shop, shop.backend.chain(State, refund, retry_policy=RETRY, error_handler=handler))
    assert (len(shop.effects.of("tried")), shop.rows("error")) == (2, [])


async def _handled(state):
    return {"why": "handled"}


def test_a_node_that_catches_its_subgraphs_pause_pauses(shop):
    inner = alone("refund", shop.backend.node(shop.refund_node())).compile()

    async def outer(state):
        with suppress(Exception):
            return await shop.backend.acall(inner, "invoke", state)
        return {"why": "gave up"}

    assert survives(shop, shop.backend.chain(State, outer))["status"] == "paid"


def test_a_caller_that_catches_its_tasks_pause_pauses_and_starts_no_other_task(shop):
    backend = shop.backend

    async def pay(amount):
        shop.pay(await backend.gate({"amount": amount}, name="refund"))
        return amount

    paying = task(backend.node(pay))

    async def paid(amount):
        return await paying(amount) if backend.is_async else paying(amount).result()

    async def settle(state):
        for each in (400, 40):
            with suppress(Exception):
                return {"amount": await paid(each)}

    assert survives(shop, entrypoint(backend.saver)(backend.node(settle))) == {"amount": 400}


def test_a_handoff_beside_a_gate_waits_for_the_signature(shop):
    async def hand_off(state):
        return Command(graph=Command.PARENT, goto="colleague")

    async def colleague(state):
        shop.effects.add("handed", shop.paid)

    node = shop.backend.node
    agent = alone("refund", node(shop.refund_node())).add_node(node(hand_off))
    team = alone("agent", agent.add_edge(START, "hand_off").compile()).add_node(node(colleague))
    survives(shop, team.compile(shop.backend.saver))
    assert shop.effects.of("handed") == [[400]]


def test_an_agents_handoff_tool_waits_for_the_call_beside_it(shop, keys, make_policy):
    allowed = '[[rules]]\nname = "hand-off"\naction = "transfer"\nband = "act"\n'
    shop.backend.saver.policy = make_policy(keys.policy_text() + allowed)

    @tool
    def refund(amount: int) -> None:
        """Refund an amount."""
        shop.effects.add("paid", amount)

    @tool
    def transfer() -> Command:
        """Hand the customer to a colleague."""
        return Command(graph=Command.PARENT, goto="colleague")

    model = ScriptedModel(replies=[calls(("transfer", {}), ("refund", {"amount": 400}))])
    agent = create_agent(model, [refund, transfer], middleware=[EvidenceMiddleware()])
    team = alone("agent", agent, MessagesState)
    team.add_node("colleague", lambda state: shop.effects.add("handed", shop.paid))
    survives(shop, team.compile(shop.backend.saver), {"messages": ["It broke."]})
    assert (shop.effects.of("handed"), len(model.seen)) == ([[400]], 1)


@pytest.mark.parametrize("asked", [5, 400])
def test_a_cache_never_answers_for_a_gate(shop, asked):
    builder = alone("refund", shop.backend.node(shop.refund_node()), cache_policy=CachePolicy())
    graph = builder.compile(shop.backend.saver, cache=InMemoryCache())
    for count, name in enumerate("ab", 1):
        for payload in payloads(shop.backend.invoke(graph, {"amount": asked}, thread(name))):
            assert amount(payload) == 400
            shop.approve(graph, payload)
        assert (shop.paid, len(shop.rows("pass", name))) == ([asked] * count, 1)


def test_a_gate_further_inside_a_cached_node_fails_the_run_once(shop):
    inner = alone("refund", shop.backend.node(shop.refund_node())).compile()

    async def outer(state):
        shop.effects.add("tried", 1)
        with suppress(Exception):
            return await shop.backend.acall(inner, "invoke", state)

    builder = alone(
        "outer",
        shop.backend.node(outer),
        cache_policy=CachePolicy(),
        retry_policy=RETRY,
        error_handler=shop.backend.node(_handled),
    )
    graph = builder.compile(shop.backend.saver, cache=InMemoryCache())
    for name in "ab":
        with pytest.raises(GateError, match="inside 'outer', whose cache_policy"):
            shop.backend.invoke(graph, {"amount": 5}, thread(name))
    assert (shop.paid, len(shop.effects.of("tried"))) == ([], 2)
    assert shop.rows("end", "b")[-1].fields["ended"] == "failed"
    assert "whose cache_policy" in str(shop.ledger.log("b"))
