import pytest
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command
from pydantic import BaseModel

from langgraph_evidence import EvidenceError, gated_interrupt
from langgraph_evidence.contract import Contract, assert_contract
from langgraph_evidence.contract.draft import draft
from tests.support.backend import thread
from tests.support.cli import run
from tests.support.models import ScriptedModel, calls
from tests.support.refund_agent import LOOKUP, NAMED_GATES, NODES, PLAIN_GATE, RefundAgent, refund
from tests.support.refunds import State

UNGATED = "tools ran the tool 'refund' without its gate 'refund'"


@pytest.fixture
def kind():
    return "sqlite"


@pytest.fixture
def agent(backend, keys, make_policy):
    return RefundAgent(backend, keys, make_policy)


@pytest.fixture
def checked(backend, tmp_path):
    def check(text, part="problems"):
        (path := tmp_path / "contract.toml").write_text(text, "utf-8")
        found = run("check", "--contract", path, "--db", backend.db, "--json").json
        return [line.partition(": ")[2] for line in found[part]]

    return check


@pytest.mark.parametrize(
    ("kind", "guard", "capture"),
    [("sqlite", "middleware", True), ("postgres", "gated", True), ("sqlite", "gated", False)],
)
def test_honest_runs_pass_and_a_tool_without_its_gate_is_found(
    backend, keys, make_policy, checked, guard, capture
):
    agent = RefundAgent(backend, keys, make_policy, capture=capture).build(guard)
    agent.ask("a", LOOKUP)
    agent.ask("b", refund("many"), [LOOKUP, refund(400), refund(5)], refund(700))
    agent.decide("b")
    agent.decide("b", "reject")
    for text in (PLAIN_GATE, NAMED_GATES):
        assert (agent.paid, checked(text), checked(text, "unknown")) == ([5, 400], [], [])
    agent.build(guard=None).ask("b", [LOOKUP, refund(900)])
    assert checked(PLAIN_GATE) == checked(NAMED_GATES) == [UNGATED]


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_neither_a_failure_nor_an_erasure_hides_a_tool_without_its_gate(agent, checked):
    agent.ask("honest", LOOKUP, refund(5))
    agent.build(guard=None).ask("erased", refund(900))
    with pytest.raises(ConnectionError):
        agent.ask("failed", refund(13))
    for name in ("honest", "erased"):
        agent.ledger.erase(thread=name, reason="Asked to.")
    assert checked(PLAIN_GATE) == [UNGATED] * 2
    agent.ledger.erase(thread="failed", reason="Asked to.")
    assert f"whether {UNGATED}" in checked(PLAIN_GATE, "unknown")


def test_a_tool_that_paid_and_then_refused_the_answer_does_not_pass(agent, checked):
    class Refund(BaseModel):
        amount: int

    class Answer(BaseModel):
        reference: str

    pay = tool("refund", args_schema=Refund, description="Pay.")(lambda amount: Answer())
    invalid = [refund("many"), ("refund", {})]
    for asked, unknown in [(invalid, []), ([refund(900)], [f"whether {UNGATED}"])]:
        model = ScriptedModel(replies=[calls(*asked), "Done."])
        create_agent(model, [pay], checkpointer=agent.saver).invoke({"messages": "?"}, thread())
        assert (checked(NAMED_GATES), checked(NAMED_GATES, "unknown")) == ([], unknown)


def test_a_gate_can_guard_a_tool_of_another_name(agent, checked):
    named = NAMED_GATES + 'tools = ["pay_back"]\n'
    agent.build(None, "pay_back").ask("ungated", ("pay_back", {"amount": 900}))
    [problem] = checked(PLAIN_GATE)
    assert problem.endswith("if that gate is another tool's, name the tool under `gates`")
    agent.build("gated", "pay_back").ask("honest", LOOKUP, ("pay_back", {"amount": 5}))
    assert checked(PLAIN_GATE) == checked(named) == [UNGATED.replace("l 'refund", "l 'pay_back")]
    assert_contract(agent.build(tool_name="pay_back").graph, Contract.from_text(named))
    with pytest.raises(AssertionError, match="whether tools has a tool 'refund': expected one of"):
        assert_contract(agent.graph, Contract.from_text(NAMED_GATES))


def test_each_gate_of_a_node_has_terms_of_its_own(agent, checked):
    for text in (PLAIN_GATE, NAMED_GATES):
        assert_contract(agent.graph, Contract.from_text(text))
    agent.ask("t", LOOKUP, refund(5))
    assert checked(NAMED_GATES + '[nodes.tools.gates.lookup]\nband = "act"') == []
    misspelt = NODES + "[nodes.tools.gates.refnud]"
    assert checked(misspelt, "unknown") == ["none was offered or called"]
    strict = NAMED_GATES + "[nodes.tools.gates.lookup]"
    assert checked(strict) == [
        "lookup in tools was let through unsigned, by the act rule 'lookups'"
    ]
    with pytest.raises(AssertionError, match="lookup can act unsigned: rule 'lookups'"):
        assert_contract(agent.graph, Contract.from_text(strict))


def test_only_skipping_a_guarded_tool_goes_round_its_gate(agent, checked):
    answer = [ToolMessage("Fine.", tool_call_id="call-1")]
    agent.ask("asked", refund(400))
    agent.edit("asked", answer, "tools")
    agent.ask("goto", refund(400))
    agent.run(Command(goto="model"), "goto")
    agent.build(interrupt_before=["tools"])
    for name, call in [("harmless", LOOKUP), ("not-asked", refund(400))]:
        agent.ask(name, call)
        agent.edit(name, answer, "tools")
    ways = ["update_state skipped refund", "Command(goto=) left refund waiting"]
    found = [f"{way}, so the thread went round the gate 'refund'" for way in (*ways, ways[0])]
    assert checked(PLAIN_GATE) == checked(NAMED_GATES) == found


def test_a_node_that_only_uses_a_tool_still_needs_its_gate(backend, checked):
    @tool
    def lookup() -> str:
        """Fetch an order."""
        return "A-1"

    builder = StateGraph(State).add_node("pay", lambda _: {"status": lookup.invoke({})})
    builder.add_edge(START, "pay").compile(backend.saver).invoke({"amount": 5}, thread())
    text = 'start = ["pay"]\n[nodes.pay]\ngate = "refund"'
    assert checked(text) == ["pay ran without its gate 'refund'"]


def test_a_gate_in_an_earlier_node_covers_a_tool_node(backend, checked):
    def approve(state):
        gated_interrupt({"amount": 5}, name="refund")
        return {"messages": calls(("refund", {}))}

    tools = ToolNode([tool("refund", description="Pay.")(lambda: "paid")])
    builder = StateGraph(MessagesState).add_sequence([approve, ("tools", tools)])
    graph = builder.add_edge(START, "approve").compile(backend.saver)
    graph.invoke({"messages": []}, thread())
    text = 'start = ["approve"]\nnodes.approve.next = ["tools"]\n'
    text += 'nodes.tools = { gate = "refund", band = "act" }'
    assert checked(text) == []
    graph.invoke(Command(goto="tools"), thread())
    assert checked(text) == [UNGATED]


def test_a_node_that_answers_tool_calls_with_its_own_code_needs_its_gate(backend, checked):
    def tools(state):
        [call] = state["messages"][-1].tool_calls
        if call["args"]:
            gated_interrupt(call["args"], name="refund")
        return {"messages": ToolMessage("Fine.", tool_call_id=call["id"])}

    model = ScriptedModel(replies=[*map(calls, [("lookup", {}), refund(5), ("refund", {})])])
    ask = ("model", lambda state: {"messages": model.invoke("?")})
    builder = StateGraph(MessagesState).add_sequence([ask, tools]).add_edge(START, "model")
    graph = builder.compile(backend.saver)
    for name in ("lookup", "gated"):
        graph.invoke({"messages": []}, thread(name))
    assert checked(PLAIN_GATE) == []
    graph.invoke({"messages": []}, thread("ungated"))
    assert checked(PLAIN_GATE) == checked(NAMED_GATES) == [UNGATED]


def test_a_draft_offers_a_gate_for_each_tool(agent):
    text = draft(agent.graph).replace("# gates.refund", "gates.refund")
    assert list(Contract.from_text(text).nodes["tools"].gates) == ["refund"]


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        ('gate = ["a", "b"]', r"give each a table: \[nodes.tools.gates.NAME\]"),
        ('gates = ["a"]', "give each a table"),
        ('gate = "a"\ngates.b = {}', "gate: cannot stand beside `gates`"),
        ("quorum = 2\ngates.a = {}", "quorum: belongs in the table of one of"),
        ("gates.a = { tools = [] }", "gates.a.tools: is empty"),
        ('gates.a = { tool = "b" }', "did you mean 'tools'"),
        ('gates.a = "halt"', "gates.a: must be a table"),
    ],
)
def test_a_mistake_in_the_gates_is_named(lines, says):
    with pytest.raises(EvidenceError, match=says):
        Contract.from_text(NODES + lines)
