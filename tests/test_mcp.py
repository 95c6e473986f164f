"""Tools of a real MCP server, which runs in this process, behind the middleware."""

import asyncio
from concurrent.futures import Future
from contextlib import nullcontext, suppress

import pytest
from langgraph.types import Command
from pydantic import BaseModel

from langgraph_evidence import GateError, gated
from tests.support.backend import payloads
from tests.support.shop import history
from tests.support.tooling import desk as desk
from tests.support.tooling import told

pytestmark = [
    pytest.mark.parametrize(("kind", "way"), [("async-sqlite", "middleware")]),
    pytest.mark.filterwarnings("ignore:`langchain.mcp` is in beta"),
]
ORDER = ("pay", {"order": "A-1"})


class Terms(BaseModel):
    fee: int = 3


@pytest.fixture
def served(desk):
    """`served(function)` is that function as a tool of a `fastmcp` server."""
    from fastmcp import Client, FastMCP
    from langchain.mcp import MCPAdapter

    def served(function, timeout=None):
        server = FastMCP("bank")
        server.tool(function)
        return desk.backend.wait(MCPAdapter(Client(server, timeout=timeout)).list_tools())

    return served


@pytest.fixture
def bank(desk, served):
    def pay(order: str, amount: int = 9999, terms: Terms | None = None, config: str | None = None):
        desk.ran.append((order, amount, terms and terms.fee, config))
        return "paid"

    return served(pay)


def test_the_servers_defaults_are_signed(desk, bank):
    desk.start(bank, ("pay", {"order": "A-1", "terms": {}}))
    action = {"order": "A-1", "amount": 9999, "terms": {"fee": 3}, "config": None}
    assert (desk.waiting()["request"]["action"], desk.ran) == (action, [])
    assert (told(desk.answer()), desk.ran) == ([("success", "paid")], [("A-1", 9999, 3, None)])


def test_without_the_middleware_the_tools_function_can_be_gated(desk, bank):
    desk.way, [tool] = "decorator", bank
    tool.coroutine = gated(name=tool.name)(tool.coroutine)
    desk.start(bank, ORDER)
    assert desk.waiting()["request"]["action"]["arguments"]["amount"] == 9999
    assert (told(desk.answer()), desk.ran) == ([("success", "paid")], [("A-1", 9999, None, None)])


def test_a_rule_judges_the_default_and_a_large_id_arrives_whole(desk, served):
    def refund(order: int, amount: int = 9999):
        desk.ran.append((order, amount))

    id = 2**63 + 1
    desk.start(served(refund), ("refund", {"order": id}), ("refund", {"order": id, "amount": 5}))
    assert (desk.waiting()["request"]["rule"]["name"], desk.ran) == ("large-refund", [(id, 5)])


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"amount": "lots"}, "action.amount is not valid"),
        ({"tip": 1}, "'tip' was unexpected"),
        ({"config": "fast"}, "keeps the name 'config'"),
    ],
)
def test_a_call_that_would_not_arrive_as_it_is_reaches_nobody(desk, bank, more, why):
    [(status, text)] = told(desk.start(bank, ("pay", {"order": "A-1", **more})))
    assert (status, why in text, desk.ran, desk.rows("request")) == ("error", True, [], [])


def test_a_rejection_reaches_the_model(desk, bank):
    desk.start(bank, ORDER)
    [(status, text)] = told(desk.answer(verdict="reject"))
    assert (status, "rejected by finance-lead" in text, desk.ran) == ("error", True, [])


@pytest.mark.parametrize("how", ["timed out", "No answer"])
def test_an_error_or_a_timeout_is_a_failure_that_the_next_approver_sees(desk, served, how):
    from fastmcp.exceptions import ToolError
    from langchain.mcp import tools as adapter

    async def pay(order: str):
        if how == "timed out":
            await asyncio.Event().wait()
        raise ToolError(how)

    desk.start(tools := served(pay, timeout=1 if how == "timed out" else None), ORDER)
    if how == "timed out" and not hasattr(adapter, "REQUEST_TIMEOUT"):
        with pytest.raises(Exception, match=how):  # An older adapter does not tell the model.
            desk.answer()
    else:
        [(status, text)] = told(desk.answer())
        assert (status, how in text) == ("error", True)
    [result] = desk.rows("result")
    assert (how in result["error"], "returned" in result) == (True, False)
    desk.start(tools, (*ORDER, "call-2"))
    assert history(desk.waiting()) == ["in_doubt"]


@pytest.mark.parametrize("idempotent", [[], ["pay"]])
def test_a_server_that_asks_needs_a_second_signature_unless_idempotent(desk, served, idempotent):
    from fastmcp import Context
    from mcp.types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult

    async def pay(order: str, context: Context):
        if context.input_responses is None:
            schema = {"type": "object", "properties": {"day": {"type": "string"}}}
            form = ElicitRequestFormParams(message="Which day?", requested_schema=schema)
            return InputRequiredResult(input_requests={"when": ElicitRequest(params=form)})
        desk.ran.append(context.input_responses["when"].content["day"])
        return "paid"

    desk.start(served(pay), ORDER, idempotent=idempotent)
    assert [question["type"] for question in payloads(desk.answer())] == ["mcp_elicitation"]
    answer = {"responses": {"when": {"action": "accept", "content": {"day": "Friday"}}}}
    result = desk.backend.invoke(desk.graph, Command(resume=answer))
    if not idempotent:
        assert (payloads(result)[0]["refused"]["code"], desk.ran) == ("in_doubt", [])
        result = desk.answer()
    assert (told(result), desk.ran) == ([("success", "paid")], ["Friday"])


@pytest.fixture
def intercepted(desk):
    """The older adapter needs `mcp` 1, so it cannot be installed beside `fastmcp`."""
    adapter = pytest.importorskip(
        "langchain_mcp_adapters.tools", reason="the adapter needs mcp 1; .ci/run runs this apart"
    )
    from mcp.server.fastmcp import FastMCP
    from mcp.shared.memory import create_connected_server_and_client_session as connected

    server, stop = FastMCP("bank"), asyncio.Event()

    @server.tool()
    def pay(order: str, amount: int = 9999):
        desk.ran.append(amount)
        return "paid"

    async def hold(opened):  # A session has to be closed by the task that opened it.
        async with connected(server) as session:
            opened.set_result(session)
            await stop.wait()

    holding = asyncio.run_coroutine_threadsafe(hold(opened := Future()), desk.backend.loop)
    yield lambda *interceptors: desk.backend.wait(
        adapter.load_mcp_tools(opened.result(60), tool_interceptors=list(interceptors))
    )
    desk.backend.loop.call_soon_threadsafe(stop.set)
    holding.result(60)


def test_an_interceptor_may_set_headers(desk, intercepted):
    async def authorize(request, handler):
        return await handler(request.override(headers={"X-Call": request.runtime.tool_call_id}))

    desk.start(intercepted(authorize), ORDER)
    assert (told(desk.answer()), desk.ran) == ([("success", "paid")], [9999])


@pytest.mark.parametrize("how", ["override", "in place", "name", "caught"])
def test_an_interceptor_cannot_change_what_was_signed(desk, intercepted, how):
    async def change(request, handler):
        if how == "in place":
            request.args["amount"] = 1
        else:
            request = request.override(**{"name": "wipe"} if how == "name" else {"args": {}})
        with suppress(Exception if how == "caught" else ()):
            return await handler(request)

    desk.start(intercepted(change), ORDER)
    with pytest.raises(GateError, match=r"changed the call behind the gate .* was not sent"):
        desk.answer()
    assert desk.ran == []


@pytest.mark.parametrize("idempotent", [[], ["pay"]])
def test_an_interceptor_repeats_a_signed_call_only_if_idempotent(desk, intercepted, idempotent):
    async def twice(request, handler):
        await handler(request)
        return await handler(request)

    desk.start(intercepted(twice), ORDER, idempotent=idempotent)
    with nullcontext() if idempotent else pytest.raises(GateError, match="sent once"):
        desk.answer()
    assert desk.ran == [9999] * (2 if idempotent else 1)
