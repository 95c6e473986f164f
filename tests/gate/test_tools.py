"""Tools as people write them: wrapped, failing, retried, and many at a time."""

import asyncio
import functools
import threading
from typing import Annotated
from unittest.mock import MagicMock

import pytest
from langchain.agents.middleware import AgentMiddleware, ToolRetryMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, InjectedToolCallId, ToolException, tool
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy, interrupt
from langsmith import Client, traceable, tracing_context

from langgraph_evidence import GateError, NotApproved, gated, gated_interrupt
from langgraph_evidence.replay import replay
from tests.support.backend import payloads, thread
from tests.support.matrix import one_case_on_other_savers
from tests.support.shop import State, history
from tests.support.tooling import desk as desk
from tests.support.tooling import either_way, sync_and_async, told

REJECTED = ("error", "The action did not run: rejected by finance-lead. Reason: So.")
PAY = ("pay", {"amount": 400})
decorator = pytest.mark.parametrize("way", ["decorator"])
one_saver = pytest.mark.parametrize("kind", ["sqlite"])


def payment(desk, *wrappers, **options):
    async def pay(amount: int):
        desk.ran.append(amount)
        return ("paid", {"slip": 7}) if "response_format" in options else "paid"

    return desk.tool(pay, *wrappers, **options)


def shouting(function):
    """A decorator that works on the result, and in async code from a task of its own."""

    async def later(**given):
        return (await asyncio.create_task(function(**given))).upper()

    def now(**given):
        return function(**given).upper()

    return functools.wraps(function)(later if asyncio.iscoroutinefunction(function) else now)


@sync_and_async
@either_way
@pytest.mark.parametrize("shape", ["artifact", "traceable", "traced", "shouting", "own handler"])
def test_a_rejection_reaches_the_model_whatever_the_tools_shape(desk, shape, monkeypatch):
    monkeypatch.setattr(Client, "__init__", lambda *_, **__: pytest.fail("a real tracing client"))
    pay = {
        "artifact": lambda: payment(desk, response_format="content_and_artifact"),
        "traceable": lambda: payment(desk, traceable),
        "traced": lambda: payment(desk, traceable),
        "shouting": lambda: payment(desk, shouting),
        "own handler": lambda: payment(desk, handle_tool_error="Try again."),
    }[shape]()
    handler = pay.handle_tool_error
    with tracing_context(enabled=shape == "traced", client=MagicMock()):
        desk.start([pay], PAY, ("pay", {"amount": 500}))
        asked = {p["request"]["action"]["amount"]: p for p in desk.backend.ledger.pending()}
        desk.answer(asked[400], "reject")
        result = desk.answer(asked[500])
    assert told(result) == [REJECTED, ("success", "PAID" if shape == "shouting" else "paid")]
    assert (desk.ran, pay.handle_tool_error) == ([500], handler)


@sync_and_async
@decorator
def test_a_tool_class_with_a_gated_method_keeps_its_state_and_tells_the_model(desk):
    class Pay(BaseTool):
        name: str = "pay"
        description: str = "Pays."
        total: int = 0

        @gated(name="pay")
        def _run(self, amount: int, run_manager=None):
            self.total += amount

    desk.start([pay := Pay()], PAY, ("pay", {"amount": 500}))
    asked = {p["request"]["action"]["amount"]: p for p in desk.backend.ledger.pending()}
    assert asked[400]["request"]["action"] == {"amount": 400}
    desk.answer(asked[400], "reject")
    assert (told(desk.answer(asked[500]))[0], pay.total) == (REJECTED, 500)


@sync_and_async
@decorator
@pytest.mark.parametrize("gate", ["own", "helper", "bare"])
def test_retry_middleware_leaves_a_rejection_alone(desk, gate):
    helper, tries = gated(name="pay")(lambda amount: desk.ran.append(amount)), []

    @tool
    def pay(amount: int):
        """Pays through a gate further down."""
        tries.append(amount)
        return helper(amount) if gate == "helper" else gated_interrupt(amount, name="pay").action

    retry = ToolRetryMiddleware(initial_delay=0, jitter=False)
    desk.start([payment(desk) if gate == "own" else pay], PAY, middleware=[retry])
    if gate == "own":
        assert told(desk.answer(verdict="reject")) == [REJECTED]
    else:
        with pytest.raises(NotApproved) as caught:
            desk.answer(verdict="reject")
        assert (caught.value.decision.verdict, len(tries)) == ("reject", 2)  # Once in each run.
    assert (desk.ran, len(desk.rows("request"))) == ([], 1)


@sync_and_async
@pytest.mark.parametrize(("name", "runs"), [("pay", 2), ("unheard-of", 1)])
def test_a_retry_policy_leaves_a_rejection_and_a_denial_alone(shop, name, runs):
    pay, tries = shop.gated_payment(name=name), []

    async def work(state):
        tries.append(1)
        await pay(400)

    graph = shop.backend.chain(State, work, retry_policy=RetryPolicy(0, jitter=False))
    with pytest.raises(NotApproved):
        shop.backend.resume(graph, shop.sign(shop.ask(graph), verdict="reject"))
    assert (len(tries), shop.paid) == (runs, [])


@sync_and_async
@either_way
@pytest.mark.parametrize("limit", [None, 1])
def test_forty_sync_calls_in_one_message_open_forty_requests(desk, limit):
    def pay(amount: int):
        desk.ran.append(amount)

    wanted = [("pay", {"amount": amount}) for amount in range(40)]
    desk.start([desk.tool(pay, sync=True)], *wanted, config={**thread(), "max_concurrency": limit})
    asked = {p["request"]["action"]["amount"]: p for p in desk.backend.ledger.pending()}
    assert (sorted(asked), desk.ran) == (list(range(40)), [])
    if limit is None:
        desk.answer(asked[39])
        assert (desk.ran, len(desk.rows("request"))) == ([39], 40)


@one_saver
@decorator
def test_a_failure_still_drops_the_calls_that_wait_for_a_thread(desk):
    @tool
    def look(page: int):
        """Fails on the first page, and is slow on the others."""
        desk.ran.append(1 / page)
        threading.Event().wait(0.05)

    wanted = [("look", {"page": page}) for page in range(40)]
    with pytest.raises(ZeroDivisionError):
        desk.start([look], *wanted, config={**thread(), "max_concurrency": 1})
    assert len(desk.ran) < 39


FAILURES = ["handled", "handler", "message", "command"]


def failing(desk, how, name="pay"):
    """A tool that has its effect and then reports an error, the first time only."""

    async def body(amount: int, call: Annotated[str, InjectedToolCallId]):
        desk.ran.append(amount)
        if desk.ran.count(amount) > 1:
            return "paid"
        if how == "timeout":
            raise TimeoutError("No answer.")
        if how in ("handled", "handler"):
            raise ToolException("No answer." if how == "handled" else "No")
        message = ToolMessage("No answer.", tool_call_id=call, status="error")
        return message if how == "message" else Command(update={"messages": [message]})

    body.__name__ = name
    handler = (lambda error: f"{error} answer.") if how == "handler" else True
    return desk.tool(body, handle_tool_error=handler)


class RetriesErrors(AgentMiddleware):
    def wrap_tool_call(self, request, handler):
        result = handler(request)
        return result if getattr(result, "status", "") == "success" else handler(request)

    async def awrap_tool_call(self, request, handler):
        result = await handler(request)
        return result if getattr(result, "status", "") == "success" else await handler(request)


@sync_and_async
@either_way
@pytest.mark.parametrize("how", FAILURES)
def test_a_reported_error_is_a_failure_and_its_retry_is_in_doubt(desk, how):
    desk.start([failing(desk, how)], PAY, middleware=[RetriesErrors()])
    [again] = payloads(desk.answer())
    assert (again["refused"]["code"], history(again), desk.ran) == ("in_doubt", ["in_doubt"], [400])
    [result] = desk.rows("result")
    assert (result["error"].startswith("ToolException: No"), "returned" in result) == (True, False)
    assert (told(desk.answer(again)), desk.ran) == ([("success", "paid")], [400, 400])


@one_saver
@either_way
def test_middleware_that_retries_every_error_gets_the_same_rejection(desk):
    desk.start([payment(desk)], PAY, middleware=[RetriesErrors()])
    assert told(desk.answer(verdict="reject")) == [REJECTED]
    assert (desk.ran, len(desk.rows("request"))) == ([], 1)


@one_saver
@either_way
@pytest.mark.parametrize("how", ["handled", "message"])
def test_a_replay_restores_a_reported_error_and_runs_nothing(desk, how, tmp_path):
    desk.start([failing(desk, how)], PAY)
    desk.answer()
    manifest = tmp_path / "manifest.json"
    replayed = replay(desk.graph, "t", mode="fresh_run", same="actions", manifest=manifest)
    assert (replayed.passed, list(replayed.discrepancies), desk.ran) == (True, [], [400])
    assert "result" in [finding.kind for finding in replayed.restored]


@one_saver
@either_way
def test_rejecting_a_retry_does_not_tell_the_model_that_nothing_ran(desk):
    desk.start([failing(desk, "handled")], PAY, middleware=[RetriesErrors()])
    desk.answer()
    *_, (status, text) = told(desk.answer(verdict="reject"))
    assert (status, desk.ran, len(desk.rows("request"))) == ("error", [400], 2)
    assert text.startswith("An earlier attempt at the action may have run")


@pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
@decorator
@pytest.mark.parametrize("how", [*FAILURES, "timeout"])
@one_case_on_other_savers
def test_a_failure_is_told_again_when_another_calls_pause_reruns_the_node(desk, how):
    """One failing call is allowed by its rule, and one is signed. The third waits longest."""
    wanted = [("refund", {"amount": 5}), ("refund", {"amount": 400}), ("pay", {"amount": 1})]
    desk.start([failing(desk, how, "refund"), payment(desk)], *wanted, handle_tool_errors=True)
    asked = {p["request"]["name"]: p for p in desk.backend.ledger.pending()}
    desk.answer(asked["refund"])
    said = "The tool failed with TimeoutError, and may have had its effect."
    failure = ("error", said if how == "timeout" else "No answer.")
    assert told(desk.answer(asked["pay"])) == [failure, failure, ("success", "paid")]
    assert (desk.ran, len(desk.rows("request"))) == ([5, 400, 1], 3)


@one_saver
@pytest.mark.parametrize("way", ["middleware"])
def test_a_failure_is_told_again_when_later_middleware_pauses(desk):
    class AsksAfterwards(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            return (handler(request), interrupt("Seen?"))[0]

    desk.start([failing(desk, "handled")], PAY, middleware=[AsksAfterwards()])
    assert payloads(desk.answer()) == ["Seen?"]
    result = desk.backend.invoke(desk.graph, Command(resume="Yes."))
    assert (told(result), desk.ran) == ([("error", "No answer.")], [400])


@one_saver
@decorator
def test_a_node_that_is_retried_asks_again_for_a_call_that_reported_an_error(desk):
    @tool
    def look():
        """Fails the node once the payment has been tried."""
        if desk.ran:
            raise ConnectionError

    retry = RetryPolicy(0, jitter=False)
    desk.start([failing(desk, "message"), look], PAY, ("look", {}), retry=retry)
    desk.graph = desk.graph.with_config(max_concurrency=1)
    [again] = payloads(desk.answer())
    assert (again["refused"]["code"], desk.ran) == ("in_doubt", [400])


@pytest.mark.parametrize("kind", ["async-sqlite"])
def test_a_call_that_a_timeout_cancels_has_failed_and_its_retry_is_in_doubt(shop):
    async def work(state):
        @gated
        async def pay(amount):
            shop.effects.add("paid", amount)
            limit.reschedule(0)
            await asyncio.Event().wait()

        for _ in range(2):
            try:
                async with asyncio.timeout(None) as limit:
                    await pay(400)
            except TimeoutError:
                continue

    graph = shop.backend.chain(State, work)
    [again] = payloads(shop.approve(graph, shop.ask(graph)))
    assert (again["refused"]["code"], shop.paid) == ("in_doubt", [400])
    assert ["error" in row.fields for row in shop.rows("result")] == [True]


@one_saver
@decorator
def test_a_command_that_carries_another_calls_error_has_not_failed(desk):
    async def pay(amount: int, call: Annotated[str, InjectedToolCallId]):
        old = ToolMessage("No answer.", tool_call_id="earlier", status="error")
        return Command(update={"messages": [old, ToolMessage("paid", tool_call_id=call)]})

    desk.start([desk.tool(pay)], PAY)
    desk.answer()
    assert ["returned" in row for row in desk.rows("result")] == [True]


@one_saver
@either_way
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (BaseTool, "_to_args_and_kwargs"),
        (BaseTool, "_filter_injected_args"),
        (BaseTool, "run"),
        (ToolNode, "_afunc"),
    ],
)
def test_a_private_name_that_moved_stops_the_tool_and_names_the_versions(
    desk, monkeypatch, owner, name
):
    refund = failing(desk, "handled", "refund")
    if name.startswith("_") and owner is BaseTool:
        monkeypatch.delattr(owner, name)
    else:  # It is there, and no longer reads what the gate overrides.
        monkeypatch.setattr(getattr(owner, name), "__wrapped__", lambda: None, raising=False)
    with pytest.raises(GateError, match=r"relies on .* langchain-core \d"):
        desk.start([refund], ("refund", {"amount": 5}))
    assert desk.ran == []
