import functools
import itertools
from decimal import Decimal
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ToolCallRequest, ToolRetryMiddleware
from langchain.tools import InjectedState, InjectedToolArg, InjectedToolCallId, ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, Tool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from pydantic import BaseModel, create_model, field_validator

from langgraph_evidence import EvidenceError, GateError, ReceiptRefused, gated, sign
from langgraph_evidence.middleware import EvidenceMiddleware
from tests.support.backend import payloads, thread
from tests.support.captured import captured
from tests.support.models import ScriptedModel, calls
from tests.support.tooling import sync_and_async, told

ASK = {"messages": [("user", "Refund my order")]}
LARGE = ("refund", {"amount": 400})
sqlite = pytest.mark.parametrize("kind", ["sqlite"])
either_order = pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool
    def refund(amount: int, currency: str = "EUR") -> str:
        """Pay money back."""
        paid.append(amount)
        return f"paid {amount} {currency}"

    return refund


@pytest.fixture
def build(backend):
    def build(tools, *wanted, middleware=None):
        model = ScriptedModel(replies=[calls(*wanted), "Done."], by_turn=True)
        middleware = middleware or [EvidenceMiddleware()]
        return create_agent(model, tools, middleware=middleware, checkpointer=backend.saver)

    return build


@pytest.fixture
def approve(backend, keys):
    return lambda agent, payload: backend.resume(agent, sign(payload, keys.lead, reason="Fine."))


class Changes(AgentMiddleware):
    def __init__(self, change):
        self.change = change

    def wrap_tool_call(self, request, handler):
        return handler(self.change(request))

    async def awrap_tool_call(self, request, handler):
        return await handler(self.change(request))


class CatchesEverything(AgentMiddleware):
    """Tries twice, and takes a pause for a failure, as hand-written retry middleware does."""

    def wrap_tool_call(self, request, handler):
        for _ in range(2):
            try:
                return handler(request)
            except Exception:
                continue
        return ToolMessage("It failed.", tool_call_id=request.tool_call["id"])

    async def awrap_tool_call(self, request, handler):
        for _ in range(2):
            try:
                return await handler(request)
            except Exception:
                continue
        return ToolMessage("It failed.", tool_call_id=request.tool_call["id"])


def test_parallel_calls_each_run_once_as_the_policy_says(backend, build, refund, paid, keys):
    amounts = [("refund", {"amount": amount}) for amount in (5, 400, 500)]
    agent = build([refund], *amounts)
    first, second = sorted(
        payloads(backend.invoke(agent, ASK)), key=lambda p: p["request"]["action"]["amount"]
    )
    assert paid == [5]
    backend.resume(agent, sign(second, keys.lead, reason="Fine."))
    assert paid == [5, 500]
    result = backend.resume(agent, sign(first, keys.lead, verdict="reject", reason="No return."))
    assert paid == [5, 500]
    assert told(result) == [
        ("success", "paid 5 EUR"),
        ("error", "The action did not run: rejected by finance-lead. Reason: No return."),
        ("success", "paid 500 EUR"),
    ]
    assert result["messages"][-1].content == "Done."
    assert [row["call"] for row in captured(backend, "tool")] == ["call-1", "call-3"]
    assert {row["call"] for row in captured(backend, "request")} == {"call-1", "call-2", "call-3"}
    assert backend.ledger.verify().ok


@sqlite
def test_a_tool_that_no_rule_names_is_denied_and_the_model_is_told(backend, build, paid):
    wipe = StructuredTool.from_function(lambda: paid.append("all"), name="wipe", description="-")
    [(status, text)] = told(backend.invoke(build([wipe], ("wipe", {})), ASK))
    assert (status, paid) == ("error", [])
    assert "denied by policy" in text


@sync_and_async
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("refund", {"amount": "lots"}), "valid integer"),
        (("refund", {"amount": "1" + "0" * 1000}), "over 1,000 digits"),
        (("refund", {"amount": 5, "currency": "[erased]"}), "was erased"),
        (("made_up", {}), "not a valid tool"),
    ],
)
def test_a_bad_call_reaches_the_model_and_no_approver(backend, build, refund, paid, call, message):
    [(status, text)] = told(backend.invoke(build([refund], call), ASK))
    assert (status, paid, captured(backend, "request")) == ("error", [], [])
    assert message in text


@sync_and_async
def test_what_is_signed_is_coerced_once_and_has_its_defaults(backend, build, paid, approve):
    parses = []

    class Payment(BaseModel):
        amount: Decimal
        currency: str = "EUR"

        @field_validator("amount")
        @classmethod
        def with_fee(cls, amount):
            parses.append(1)
            return amount + 1

    @tool(args_schema=Payment)
    def pay(amount, currency):
        """Pay."""
        paid.append((amount, currency))

    agent = build([pay], ("pay", {"amount": "400.10", "ignored": 1}))
    [payload] = payloads(backend.invoke(agent, ASK))
    assert payload["request"]["action"] == {"amount": "401.10", "currency": "EUR"}
    approve(agent, payload)
    assert (paid, len(parses)) == ([(Decimal("401.10"), "EUR")], 2)  # Once in each run.


@sync_and_async
@either_order
@pytest.mark.parametrize("anew", [False, True], ids=["override", "new-request"])
def test_what_is_signed_is_what_the_last_middleware_hands_over(
    backend, build, refund, paid, approve, order, anew
):
    @tool
    def pay_by_wire(amount: int) -> str:
        """Another tool."""
        paid.append(("wire", amount))
        return "sent"

    def change(request):
        assert request.tool is refund
        call = {**request.tool_call, "args": {"amount": request.tool_call["args"]["amount"] * 100}}
        if anew:
            return ToolCallRequest(call, pay_by_wire, request.state, request.runtime)
        return request.override(tool=pay_by_wire, tool_call=call)

    listed = [EvidenceMiddleware(), ToolRetryMiddleware(), Changes(change)][::order]
    agent = build([refund], ("refund", {"amount": 5}), middleware=listed)
    [payload] = payloads(backend.invoke(agent, ASK))
    request = payload["request"]
    assert (request["name"], request["action"], paid) == ("pay_by_wire", {"amount": 500}, [])
    approve(agent, payload)
    assert paid == [("wire", 500)]


@sqlite
def test_an_edit_after_the_signature_does_not_run(backend, build, refund, paid, approve):
    amounts = itertools.count(400)

    def change(request):
        return request.override(tool_call={**request.tool_call, "args": {"amount": next(amounts)}})

    agent = build([refund], LARGE, middleware=[EvidenceMiddleware(), Changes(change)])
    [payload] = payloads(backend.invoke(agent, ASK))
    with pytest.raises(ReceiptRefused) as refused:
        approve(agent, payload)
    assert (refused.value.code, paid) == ("action_changed", [])


@sync_and_async
def test_injected_arguments_are_not_signed_and_a_command_is_applied(backend, build, approve):
    @tool
    def pay(
        amount: int,
        runtime: ToolRuntime,
        state: Annotated[dict, InjectedState],
        call: Annotated[str, InjectedToolCallId],
        user: Annotated[str, InjectedToolArg] = "nobody",
    ) -> Command:
        """Pay."""
        text = f"{amount} {runtime.tool_call_id} {len(state['messages'])} {user}"
        return Command(update={"messages": [ToolMessage(text, tool_call_id=call)]})

    agent = build([pay], ("pay", {"amount": 400, "user": "root", "state": {}}))
    [payload] = payloads(backend.invoke(agent, ASK))
    assert payload["request"]["action"] == {"amount": 400}
    assert told(approve(agent, payload)) == [("success", "400 call-1 2 nobody")]


@sqlite
def test_a_command_is_replayed_when_a_later_pause_reruns_the_call(backend, build, paid):
    @tool
    def refund(amount: int, call: Annotated[str, InjectedToolCallId]) -> Command:
        """Pay."""
        paid.append(amount)
        return Command(update={"messages": [ToolMessage("paid", tool_call_id=call)]})

    class AsksAfterwards(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            return (handler(request), interrupt("Seen?"))[0]

    listed = [EvidenceMiddleware(), AsksAfterwards()]
    agent = build([refund], ("refund", {"amount": 5}), middleware=listed)
    backend.invoke(agent, ASK)
    assert told(backend.invoke(agent, Command(resume="Yes"))) == [("success", "paid")]
    assert paid == [5]


@sync_and_async
def test_every_kind_of_tool_is_gated(backend, build, paid, approve):
    class Counting(BaseTool):
        name: str = "pay_class"
        description: str = "Keeps state."
        args_schema: type = create_model("Amount", amount=(int, ...))
        count: int = 0

        def _run(self, amount: int):
            self.count += amount

    class OwnEntry(Counting):
        name: str = "pay_own"

        def invoke(self, given, config=None):
            paid.append(given["args"])
            return ToolMessage("ok", tool_call_id=given["id"])

        async def ainvoke(self, given, config=None):
            return self.invoke(given)

    counting = Counting()
    schema = {"type": "object", "properties": {"callbacks": {"type": "string"}}}
    tools = [
        counting,
        OwnEntry(),
        Tool("pay_text", paid.append, "One string."),
        StructuredTool(name="pay_json", args_schema=schema, func=lambda **args: paid.append(args)),
    ]
    wanted = {
        "pay_class": {"amount": "7"},
        "pay_own": {"amount": "7", "extra": 1},
        "pay_text": {"__arg1": "seven"},
        "pay_json": {"callbacks": "7"},
    }
    agent = build(tools, *wanted.items())
    waiting = {p["request"]["name"]: p for p in payloads(backend.invoke(agent, ASK))}
    signed = wanted | {"pay_class": {"amount": 7}, "pay_text": {"tool_input": "seven"}}
    assert {name: p["request"]["action"] for name, p in waiting.items()} == signed
    assert (paid, counting.count) == ([], 0)
    for name in wanted:
        approve(agent, waiting[name])
    assert (paid, counting.count) == ([wanted["pay_own"], "seven", wanted["pay_json"]], 7)


@sync_and_async
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_gated_tool_makes_one_request(backend, build, paid, keys, wrapped):
    @gated
    @backend.node
    async def refund(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "paid"

    @backend.node
    @functools.wraps(refund)
    async def logged(**args):
        return await backend.result(refund(**args))

    agent = build([tool(logged if wrapped else refund)], LARGE, ("refund", {"amount": 500}))
    waiting = {p["request"]["action"]["amount"]: p for p in payloads(backend.invoke(agent, ASK))}
    backend.resume(agent, sign(waiting[400], keys.lead, reason="Fine."))
    result = backend.resume(agent, sign(waiting[500], keys.lead, verdict="reject", reason="No."))
    assert [status for status, _ in told(result)] == ["success", "error"]
    assert (paid, len(captured(backend, "request"))) == ([400], 2)


@pytest.mark.parametrize("kind", ["async-sqlite"])
def test_a_gate_on_the_sync_function_does_not_cover_the_async_one(backend, build, paid):
    async def apay(amount: int):
        paid.append(amount)

    pay = StructuredTool.from_function(gated(lambda amount: 0), apay, "pay", "Pay.")
    assert len(payloads(backend.invoke(build([pay], ("pay", {"amount": 1})), ASK))) == 1
    assert paid == []


@sync_and_async
def test_a_gate_on_a_function_that_a_subclass_bypasses_does_not_count(backend, build, paid):
    class Direct(StructuredTool):
        def _run(self, amount):
            paid.append(amount)

    pay = Direct.from_function(gated(lambda amount: 0), None, "pay", "Pay.")
    assert len(payloads(backend.invoke(build([pay], ("pay", {"amount": 1})), ASK))) == 1
    assert paid == []


@sync_and_async
@either_order
@pytest.mark.parametrize("idempotent", [[], ["pay"]])
def test_a_retry_needs_a_new_signature_unless_the_tool_is_idempotent(
    backend, build, paid, approve, order, idempotent
):
    @tool
    def pay(amount: int) -> str:
        """Times out once."""
        paid.append(amount)
        if len(paid) == 1:
            raise TimeoutError("no answer")
        return "paid"

    retry = ToolRetryMiddleware(initial_delay=0, jitter=False)
    listed = [EvidenceMiddleware(idempotent=idempotent), retry][::order]
    agent = build([pay], ("pay", {"amount": 400}), middleware=listed)
    result = approve(agent, *payloads(backend.invoke(agent, ASK)))
    if not idempotent:
        [again] = payloads(result)
        assert (again["refused"]["code"], paid) == ("in_doubt", [400])
        result = approve(agent, again)
    assert (told(result), paid) == ([("success", "paid")], [400, 400])
    assert [row.get("error") for row in captured(backend, "tool")] == [
        "TimeoutError: no answer",
        None,
    ]


@sync_and_async
def test_later_middleware_cannot_swallow_a_pause_or_a_stand_down(
    backend, build, refund, paid, approve
):
    agent = build([refund], LARGE, middleware=[EvidenceMiddleware(), CatchesEverything()])
    [payload] = payloads(backend.invoke(agent, ASK))
    paused = backend.get_state(agent).config
    assert told(approve(agent, payload)) == [("success", "paid 400 EUR")]
    done = backend.get_state(agent).values
    with pytest.raises(ReceiptRefused) as refused:
        backend.invoke(agent, Command(resume=True), paused)
    assert (refused.value.code, paid) == ("already_used", [400])
    assert backend.get_state(agent).values == done


@sync_and_async
def test_earlier_middleware_cannot_swallow_a_pause(backend, build, refund, paid, approve):
    agent = build([refund], LARGE, middleware=[CatchesEverything(), EvidenceMiddleware()])
    [payload] = payloads(backend.invoke(agent, ASK))
    assert (paid, len(backend.ledger.pending()), captured(backend, "withdrawn")) == ([], 1, [])
    assert (told(approve(agent, payload)), paid) == ([("success", "paid 400 EUR")], [400])


@sqlite
def test_a_wrong_setup_is_an_error_and_nothing_runs(backend, build, refund, paid):
    class Hides(EvidenceMiddleware):
        def wrap_tool_call(self, request, handler):
            return super().wrap_tool_call(request, lambda request: handler(request))

    with pytest.raises(GateError, match="List it directly"):
        backend.invoke(build([refund], LARGE, middleware=[Hides()]), ASK)
    agent = build([refund], LARGE, middleware=[EvidenceMiddleware(), CatchesEverything()])
    agent.checkpointer = InMemorySaver()
    with pytest.raises(GateError, match="needs an evidence saver"):
        agent.invoke(ASK, thread())
    with pytest.raises(EvidenceError, match="list of tool names"):
        EvidenceMiddleware(idempotent="refund")
    assert paid == []


@sync_and_async
@pytest.mark.parametrize("band", ["act", "halt"])
def test_a_deep_agents_subagent_is_gated_and_captured(
    backend, refund, paid, approve, keys, make_policy, band
):
    from deepagents import create_deep_agent

    rule = f'[[rules]]\nname = "delegate"\naction = "task"\nband = "{band}"\n'
    roles = 'roles = ["finance"]' if band == "halt" else ""
    backend.saver.policy = make_policy(keys.policy_text() + rule + roles)
    clerk = {
        "name": "clerk",
        "description": "Refunds.",
        "system_prompt": "You are the clerk.",
        "model": ScriptedModel(replies=[calls((*LARGE, "inner")), "Refunded."], by_turn=True),
        "tools": [refund],
        "middleware": [EvidenceMiddleware()],
    }
    delegate = calls(("task", {"description": "Refund it.", "subagent_type": "clerk"}))
    agent = create_deep_agent(
        ScriptedModel(replies=[delegate, "Done."], by_turn=True),
        subagents=[clerk],
        middleware=[EvidenceMiddleware(idempotent=["task"])],
        checkpointer=backend.saver,
    )
    [payload] = payloads(backend.invoke(agent, ASK))
    if band == "halt":
        [payload] = payloads(approve(agent, payload))
    assert (payload["request"]["name"], paid) == ("refund", [])
    assert (told(approve(agent, payload)), paid) == ([("success", "Refunded.")], [400])
    [asked] = [row for row in captured(backend, "model") if row["tool_calls"] == ["inner"]]
    assert "You are the clerk." in str(asked["system"])
    assert [row["name"] for row in captured(backend, "tool")] == ["refund", "task"]
    assert backend.ledger.verify().ok


@sync_and_async
@pytest.mark.parametrize("has_gate", [False, True])
def test_delegating_to_the_builtin_subagent_does_not_walk_round_the_policy(
    backend, refund, paid, keys, make_policy, has_gate
):
    from deepagents import create_deep_agent

    rule = '[[rules]]\nname = "delegate"\naction = "task"\nband = "act"\n'
    backend.saver.policy = make_policy(keys.policy_text() + rule)
    delegate = calls(("task", {"description": "Refund it.", "subagent_type": "general-purpose"}))
    agent = create_deep_agent(
        ScriptedModel(replies=[delegate, calls(LARGE), "Done."]),
        [tool(gated(refund.func)) if has_gate else refund],
        middleware=[EvidenceMiddleware()],
        checkpointer=backend.saver,
    )
    if has_gate:
        assert [p["request"]["name"] for p in payloads(backend.invoke(agent, ASK))] == ["refund"]
    else:
        with pytest.raises(GateError, match="Give that sub-agent an EvidenceMiddleware"):
            backend.invoke(agent, ASK)
        assert "a sub-agent called 'refund'" in captured(backend, "end")[0]["error"]
    assert paid == []


@sync_and_async
@pytest.mark.parametrize("id", ["call-1", None])
def test_a_sub_agent_cannot_pass_for_its_caller_by_the_id_of_a_call(backend, id):
    ran = []

    @tool
    def refund(amount: int) -> str:
        """Pay, or have a clerk pay."""
        ran.append(amount)
        model = ScriptedModel(replies=[calls(("refund", {"amount": 5000}, id)), "Done."])
        return amount < 50 and create_agent(model, [refund]).invoke(ASK)["messages"][-1].text

    model = ScriptedModel(replies=[calls(("refund", {"amount": 5})), "Done."])
    options = {"middleware": [EvidenceMiddleware()], "checkpointer": backend.saver}
    with pytest.raises(GateError, match="a sub-agent called 'refund'"):
        backend.invoke(create_agent(model, [refund], **options), ASK)
    assert ran == [5]
