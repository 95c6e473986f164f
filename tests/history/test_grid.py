import pytest
from langchain_core.messages import ToolMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_evidence.contract import Contract
from tests.support.backend import thread
from tests.support.cli import run
from tests.support.refund_agent import LOOKUP, NAMED_GATES, PLAIN_GATE, RefundAgent, refund
from tests.support.refunds import CONTRACT, Desk, State


@pytest.fixture
def kind():
    return "sqlite"


@pytest.fixture
def agent(backend, keys, make_policy):
    return RefundAgent(backend, keys, make_policy)


@pytest.fixture
def desk(backend, keys):
    return Desk(backend, keys)


def column(ledger, stage, **options):
    """Each thread's status at a stage, and then what its notes are about."""
    cells = {one["thread"]: one["cells"][stage] for one in ledger.grid(**options)["threads"]}
    return {t: [c["status"], *(note["what"] for note in c["notes"])] for t, c in cells.items()}


def labels(ledger, text=None):
    found = ledger.grid(contract=text and Contract.from_text(text))
    return [stage["label"] for stage in found["stages"]]


def printed(backend, *options):
    return " ".join(run("grid", "--db", backend.db, *options).out.split())


@pytest.mark.parametrize(("kind", "durability"), [("sqlite", "exit"), ("postgres", "sync")])
def test_an_agents_stages_are_its_tools(agent):
    agent.ask("declined", "No.")
    assert labels(agent.ledger) == ["lookup", "refund"]
    agent.ask("paid", LOOKUP, refund(400))
    agent.decide("paid")
    agent.ask("rejected", refund(5), refund(400))
    agent.decide("rejected", "reject")
    agent.ask("waiting", [refund(400), LOOKUP, refund(5)])
    with pytest.raises(ConnectionError):
        agent.ask("failed", refund(13))
    assert labels(agent.ledger) == labels(agent.ledger, PLAIN_GATE) == ["lookup", "refund"]
    assert labels(agent.ledger, NAMED_GATES + 'label = "Refund"') == ["lookup", "Refund"]
    assert column(agent.ledger, "refund") == {
        "declined": ["not_reached"],
        "failed": ["failed"],
        "paid": ["done"],
        "rejected": ["rejected", "earlier"],
        "waiting": ["waiting", "earlier"],
    }
    assert column(agent.ledger, "lookup")["waiting"] == ["done"]


def test_an_agent_that_is_stuck_elsewhere_than_at_a_gate_shows_where(agent):
    with pytest.raises(ValueError, match="overloaded"):
        agent.ask("model", LOOKUP, ValueError("overloaded"))
    agent.build("gated", "pay_back").ask("renamed", ("pay_back", {"amount": 400}))
    agent.build(interrupt_before=["tools"]).ask("paused", LOOKUP)
    assert sorted(labels(agent.ledger)) == ["lookup", "model", "pay_back", "refund"]
    assert column(agent.ledger, "model")["model"] == ["failed"]
    assert column(agent.ledger, "lookup")["paused"] == ["waiting"]
    assert column(agent.ledger, "pay_back")["renamed"] == ["waiting"]


@pytest.mark.parametrize("durability", ["sync"])
def test_a_tool_with_no_recorded_end_is_in_doubt(agent):
    seen = []
    agent.while_paying = lambda: seen.append(printed(agent.backend))
    agent.ask("t", refund(5))
    assert seen == ["Grid thread lookup refund t not reached in doubt"]


def test_a_tool_that_pauses_after_its_gate_is_waiting(agent):
    agent.while_paying = lambda: interrupt("Which account?")
    agent.ask("t", refund(5))
    assert column(agent.ledger, "refund") == {"t": ["waiting", "earlier"]}
    assert labels(agent.ledger) == ["lookup", "refund"]


def test_an_agents_payment_on_another_branch_and_a_gate_left_behind_are_shown(agent):
    agent.ask("forked", refund(400))
    agent.decide("forked")
    agent.run(None, "forked", **agent.first_model_call("forked"))
    agent.ask("round", refund(5), refund(400))
    agent.edit("round", [ToolMessage("paid 400", tool_call_id="call-1")], "tools")
    agent.run(None, "round")
    assert column(agent.ledger, "refund") == {
        "forked": ["other_branch", "other_branch"],
        "round": ["bypassed", "bypassed", "earlier"],
    }
    text = printed(agent.backend)
    assert "forked not reached ran on another branch round not reached bypassed (ran earl" in text
    assert "refund (amount=400) ran on a branch that the thread has left." in text
    assert "update_state went round the gate refund (amount=400)." in text


@pytest.mark.parametrize(("kind", "durability"), [("sqlite", "async"), ("postgres", "sync")])
def test_money_paid_on_another_branch_is_shown(desk):
    for name in ("again", "twice", "wound-back"):
        desk.run({"price": 200}, name)
        desk.decide(on=name)
        desk.edit({"amount": 90}, name, **desk.before("check", name))
    for name in ("again", "twice"):
        desk.run(None, name)
    desk.decide(on="twice")
    assert column(desk.ledger, "pay") == {
        "again": ["waiting", "other_branch"],
        "twice": ["done", "other_branch"],
        "wound-back": ["other_branch", "other_branch"],
    }
    [note] = desk.ledger.grid()["threads"][1]["cells"]["pay"]["notes"]
    assert (note["action"], note["outcome"]) == ({"amount": 400}, "ran")
    assert "done (ran on another branch)" in printed(desk.backend)


def test_a_note_marks_what_an_erasure_left(agent):
    agent.ask("t", ("lookup", {"order": "for someone@example.com"}))
    agent.run(None, "t", **agent.first_model_call("t"))
    agent.ledger.erase(containing="someone@example.com", reason="Asked to.")
    assert 'lookup (order=(unproven) "for [erased]") ran on a branch' in printed(agent.backend)


def test_a_gate_that_was_walked_round_is_shown(desk):
    for name in ("as-node", "edited", "goto", "rejected", "sent-back"):
        desk.run({"price": 200}, name)
    desk.edit({"status": "paid"}, "as-node", as_node="pay")
    desk.run(None, "as-node")
    desk.edit({"amount": 300}, "edited")
    desk.run(Command(goto="notify"), "goto")
    desk.decide("reject", "rejected")
    desk.edit({"status": "paid"}, "rejected", as_node="pay", **desk.before("pay", "rejected"))
    desk.edit({"amount": 300}, "sent-back", as_node="quote")
    desk.edit({"status": "paid"}, "unasked", as_node="pay")
    desk.run(None, "unasked")
    expected = {
        "as-node": ["bypassed", "bypassed"],
        "edited": ["waiting"],
        "goto": ["waiting", "bypassed"],
        "rejected": ["bypassed", "bypassed"],
        "sent-back": ["not_reached"],
    }
    assert column(desk.ledger, "pay") == expected | {"unasked": ["not_reached"]}
    with_contract = column(desk.ledger, "pay", contract=CONTRACT)
    assert with_contract == expected | {"unasked": ["bypassed", "bypassed"]}
    assert "Command(goto=) went round the gate refund (amount=400)." in printed(desk.backend)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_threads_of_other_graphs_make_no_blank_page(backend, tmp_path):
    builder = StateGraph(State).add_node("pay", lambda _: {}).add_edge(START, "pay")
    for name in "abcdefg":
        graph = builder.compile(backend.saver, name="ours" if name in "cde" else "theirs")
        graph.invoke({}, thread(name))
    (path := tmp_path / "contract.toml").write_text('graph = "ours"\nstart = ["pay"]\n[nodes.pay]')
    pages = [backend.ledger.grid(contract=path, after=at, limit=2) for at in (None, "d")]
    pages.append(backend.ledger.grid(contract=path, limit=3))
    assert [([one["thread"] for one in p["threads"]], p["after"]) for p in pages] == [
        (["c", "d"], "d"),
        (["e"], None),
        (["c", "d", "e"], None),
    ]
    assert "Left out: 4 threads of another graph" in printed(backend, "--contract", path)


def test_a_page_of_deleted_threads_says_so(desk):
    desk.run({"price": 5})
    desk.backend.saver.delete_thread("t")
    assert printed(desk.backend) == "Grid thread status t deleted"
