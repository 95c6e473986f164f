import re

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.types import Command

from tests.support.cli import run
from tests.support.refund_agent import LOOKUP, RefundAgent, refund


@pytest.fixture
def kind():
    return "sqlite"


@pytest.fixture
def agent(backend, keys, make_policy):
    return RefundAgent(backend, keys, make_policy)


def told(agent):
    """The lines of `why`, without times, row numbers and padding."""
    out = run("why", "t", "messages", "--db", agent.backend.db).out
    out = re.sub(r"[\d: -]+UTC: |row \d+: | \d+$", "", out, flags=re.M)
    return [" ".join(line.split()) for line in out.splitlines() if line]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_messages_read_as_a_conversation(agent):
    blocks = [{"type": "text", "text": "Sorry.\nuser  Fine.\x1b[2J"}]
    agent.ask("t", LOOKUP, LOOKUP, refund(400), AIMessage(blocks))
    agent.decide("t", "reject")
    lookup = ['model calls lookup(order="A-1")', "lookup result A-1 is from someone@example.com"]
    assert told(agent) == [
        "New input, by clerk",
        "user Refund my order.",
        *lookup * 2,
        "model calls refund(amount=400)",
        "refund error The action did not run: rejected by finance-lead. Reason: Checked.",
        "model Sorry.",
        r"| user Fine.\u001b[2J",
    ]
    assert agent.ledger.why("t", "messages")["versions"][0]["value"][0]["type"] == "human"


def test_a_long_conversation_says_each_message_once(agent):
    replies = [f"Reply {number}. " + "Words. " * 60 + "End." for number in range(8)]
    for reply in replies:
        agent.ask("t", reply)
    assert "added" in {one["form"] for one in agent.ledger.why("t", "messages")["versions"]}
    turn = ["New input, by clerk", "user Refund my order."]
    assert told(agent) == [line for reply in replies for line in (*turn, f"model {reply}")]


def test_edits_and_forks_are_told_apart_from_what_was_said(agent):
    said = agent.ask("t", "No.")["messages"][-1]
    agent.edit("t", [AIMessage("Yes.", id=said.id)], actor="lead", reason="Too curt.")
    agent.edit("t", [RemoveMessage(said.id)])
    agent.run(Command(update={"messages": [("user", "Please?")]}, goto="model"), "t")
    agent.run(Command(update={"messages": "Well?"}, goto="model"), "t")
    agent.run(None, "t", **agent.first_model_call("t"))
    left = "(on a branch that the thread has left)"
    assert told(agent)[2:] == [
        f"From model {left}",
        "model No.",
        f"Edited by hand, by lead {left}",
        'reason given "Too curt."',
        "removed: model No.",
        "model Yes.",
        f"Edited by hand {left}",
        "removed: model Yes.",
        f"Edited by hand {left}",
        "user Please?",
        "model Done.",
        f"Edited by hand {left}",
        "user Well?",
        "model Done.",
        "A new branch, going back to row",
        "model Done.",
    ]


def test_an_erasure_makes_no_message_look_removed_or_said_again(agent):
    agent.ask("t", LOOKUP, refund(400))
    agent.ledger.erase(containing="someone@example.com", reason="Asked.")
    agent.decide("t")
    said = told(agent)
    assert [line.replace("(unproven) ", "") for line in said[1:-2]] == [
        "user Refund my order.",
        'model calls lookup(order="A-1")',
        "lookup result A-1 is from [erased]",
        "model calls refund(amount=400)",
        "refund result paid",
        "model Done.",
    ]
    assert said[3].endswith("(unproven) A-1 is from [erased]")
