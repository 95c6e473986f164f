"""Erasing texts and personal fields, through real graphs."""

import json
import operator
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, TypedDict
from uuid import UUID

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel, EphemeralValue
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send, interrupt
from pydantic import SecretStr

from langgraph_evidence import EvidenceError, Ledger, gated, sign
from tests.support.backend import payloads, thread
from tests.support.erasing import EMAIL, dump, places
from tests.support.models import ScriptedModel

both = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
one = pytest.mark.parametrize("kind", ["sqlite"])


class State(TypedDict, total=False):
    data: Any
    email: str
    emails: Annotated[list, operator.add]


async def keep(state):
    return {}


def agent(backend):
    """A model that calls a gated tool, with the raw arguments that providers send."""

    @tool
    @gated
    def refund(email: str, amount: int) -> str:
        """Refund a customer."""
        return f"Sent {amount} to {email}."

    def reply(messages):
        if "refund" not in messages[-1].text:
            return f"You said: {messages[-1].text}"
        args = {"email": EMAIL, "amount": 400}
        raw = {"id": "call-1", "function": {"name": "refund", "arguments": json.dumps(args)}}
        calls = [{"name": "refund", "args": args, "id": "call-1"}]
        return AIMessage("", tool_calls=calls, additional_kwargs={"tool_calls": [raw]})

    model = ScriptedModel(replies=[reply]).bind_tools([refund])
    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
    builder.add_node("tools", ToolNode([refund]))
    builder.add_edge(START, "model")
    builder.add_conditional_edges("model", tools_condition)
    builder.add_edge("tools", "model")
    return builder.compile(checkpointer=backend.saver)


def agent_turn(backend, keys):
    graph, config = agent(backend), thread(customer=EMAIL, actor=EMAIL)
    asked = {"messages": [f"Please refund {EMAIL.upper()}. " + "I mean it. " * 30]}
    [payload] = payloads(backend.invoke(graph, asked, config))
    receipt = sign(payload, keys.lead, reason=f"Spoke to {EMAIL}.")
    backend.invoke(graph, Command(resume=receipt), config)
    return graph, payload, receipt


@pytest.mark.parametrize("how", [{"containing": EMAIL}, {"thread": "t", "personal": True}])
def test_an_address_leaves_every_table_and_the_chat_goes_on(backend, keys, how):
    graph, payload, receipt = agent_turn(backend, keys)
    salts = payload["salts"]["/action/email"], receipt["reason"]["salt"]
    assert {"checkpoints", "evidence_values"} <= set(places(backend.db, EMAIL))
    assert all(places(backend.db, salt) for salt in salts)
    before = backend.get_state(graph).values["messages"]

    result = backend.ledger.erase(**how, reason=f"{EMAIL} asked for it.")

    assert (result.ok, result.remaining) == (True, {})
    assert places(backend.db, EMAIL, *salts) == []
    report = Ledger.open(backend.db, backend.policy).verify()
    assert (report.problems, report.counts["signatures"]) == ([], 1)
    explained = json.dumps(backend.ledger.explain(payload["request"]["id"]))
    assert '{"email": "[erased]", "amount": 400}' in explained
    assert "Sent 400 to [erased]." in json.dumps(backend.ledger.state_at("t")["values"])
    after = backend.invoke(graph, {"messages": ["Thanks."]})["messages"]
    assert [(type(m), m.id) for m in after[:-2]] == [(type(m), m.id) for m in before]
    assert after[-1].text == "You said: Thanks."
    assert places(backend.db, EMAIL) == []
    assert backend.ledger.verify().ok


@both
def test_a_preview_changes_nothing_and_says_what_the_erasure_does(backend, keys):
    agent_turn(backend, keys)
    before = dump(backend.db)
    preview = backend.ledger.erase(containing=EMAIL, reason="Asked.", preview=True)
    assert dump(backend.db) == before
    assert backend.ledger.erase(containing=EMAIL, reason="Asked.") == preview
    [row] = [row for row in backend.ledger.rows() if row.kind == "erased"]
    assert len(row.fields["values"]) == preview.threads[0].values > 0
    before = dump(backend.db)
    assert backend.ledger.erase(containing=EMAIL, reason="Asked.").threads == []
    assert dump(backend.db) == before


@dataclass
class Contact:
    note: str


class Unpackable:
    def __init__(self, note):
        self.note = note


@both
def test_a_text_goes_however_it_is_stored(backend):
    name = 'Zoë "Z" Müller'
    forms = {
        "case": name.upper(),
        "decomposed": name.replace("ë", "e\u0308"),
        "escaped": json.dumps({"to": json.dumps(name)}),
        "url": "q=Zo%C3%AB%20%22Z%22%20M%C3%BCller&n=1",
        "bytes": b"\xff" + name.encode(),
        "keys": {name: 1, name.lower(): 2, 3: 4},
        "many keys": {f"{n} {name}": n for n in range(40)},
        "list": [f"{n} {name}" for n in range(200)],
        "object": Contact(name),
        "secret": SecretStr(f"{name}!"),
    }
    graph = backend.chain(State, keep)
    backend.invoke(graph, {"data": forms})
    assert backend.ledger.erase(containing=name, reason="Asked.").remaining == {}
    left = backend.get_state(graph).values["data"]
    assert left.pop("secret").get_secret_value() == "[erased]"
    assert left == {
        "case": "[erased]",
        "decomposed": "[erased]",
        "escaped": json.dumps({"to": '"[erased]"'}),
        "url": "q=[erased]&n=1",
        "bytes": b"\xff[erased]",
        "keys": {"[erased]": 1, "[erased] 2": 2, 3: 4},
        "many keys": {f"{n} [erased]": n for n in range(40)},
        "list": [f"{n} [erased]" for n in range(200)],
        "object": Contact("[erased]"),
    }
    assert places(backend.db, "ller") == []
    assert backend.ledger.verify().ok


@one
@pytest.mark.parametrize(
    ("value", "text"),
    [
        (5551234567, "5551234567"),
        (6011000990139424123, "6011000990139424123"),
        (Decimal("1234.56"), "1234.56"),
        (date(1815, 12, 10), "1815-12-10"),
        (UUID(int=2**127 + 5), str(UUID(int=2**127 + 5))),
    ],
)
def test_a_number_date_or_id_is_found_as_people_write_it(backend, value, text):
    graph = backend.chain(State, keep)
    backend.invoke(graph, {"data": [value, 7]})
    backend.ledger.erase(containing=text, reason="Asked.")
    assert backend.get_state(graph).values["data"] == ["[erased]", 7]


@both
def test_a_pickle_loses_the_text_and_still_loads(backend):
    saver = backend.open(serde=JsonPlusSerializer(pickle_fallback=True))
    graph = backend.chain(State, keep, saver=saver)
    backend.invoke(graph, {"data": Unpackable(f"Write to {EMAIL} soon.")})
    for text in (EMAIL, "Unpack", "channel"):
        assert backend.ledger.erase(containing=text, reason="Asked.").ok
    assert backend.get_state(graph).values["data"].note == "Write to [erased] soon."
    assert places(backend.db, EMAIL) == []
    assert backend.ledger.verify().ok


@both
def test_erasing_personal_fields_says_that_it_cannot_look_into_a_pickle(backend):
    saver = backend.open(serde=JsonPlusSerializer(pickle_fallback=True))
    backend.invoke(backend.chain(State, keep, saver=saver), {"data": Unpackable(EMAIL)})
    [warning] = backend.ledger.erase(thread="t", personal=True, reason="Asked.").remaining["t"]
    assert "are pickles" in warning


@both
def test_a_text_that_is_also_structure_breaks_nothing(backend, keys):
    graph, _, _ = agent_turn(backend, keys)
    messages = [HumanMessage("one", id="note-alpha"), HumanMessage("two", id="note-ALPHA")]
    shape = [type(m) for m in backend.invoke(graph, {"messages": messages})["messages"]]
    words = "$ref ref personal ext patch erase messages human Message langchain content type tool"
    words += " model args 000 channel_values step branch alpha call-1 name 1f2"
    for word in words.split():
        result = backend.ledger.erase(containing=word, reason="Asked.")
        assert result.ok, word
        if word == "langchain":
            assert "in the name of a class" in result.remaining["t"][-1]
    after = backend.invoke(graph, {"messages": ["Again."]})["messages"]
    assert [type(m) for m in after] == [*shape, HumanMessage, AIMessage]
    assert after[-1].text == "You said: Again."
    [answer] = [m for m in after if isinstance(m, ToolMessage)]
    assert answer.tool_call_id == after[1].tool_calls[0]["id"]
    assert backend.ledger.verify().ok


@both
def test_a_remainder_and_a_reason_can_be_erased_in_turn(backend):
    graph = backend.chain(State, keep)
    backend.invoke(graph, {"data": "Lovelace and Babbage met."})
    backend.ledger.erase(containing="Lovelace", reason="Babbage asked.")
    backend.ledger.erase(containing="Babbage", reason="Asked.")
    assert backend.get_state(graph).values["data"] == "[erased] and [erased] met."
    assert places(backend.db, "Lovelace", "Babbage") == []
    backend.ledger.erase(thread="t", reason="Closed.")
    assert places(backend.db, " met.") == []
    assert backend.ledger.verify().ok


@both
def test_personal_keys_of_a_later_policy_reach_what_was_stored_before_it(backend, make_policy):
    async def ask(state):
        return {"data": [state["data"], interrupt("Who?")]}

    graph = backend.chain(State, ask, saver=backend.open())
    data = {"first": "Anna", "initial": "B", "note": "Anna B. of Savannah", "to": EMAIL}
    backend.invoke(graph, {"data": data, "emails": [EMAIL]})
    backend.invoke(graph, Command(resume=f"It is {EMAIL}"))
    policy = make_policy('personal = ["first", "initial", "emails"]')
    result = Ledger.open(backend.db, policy).erase(thread="t", personal=True, reason="Asked.")
    assert "1 personal text(s) are too short" in result.remaining["t"][0]
    gone = dict.fromkeys(data, "[erased]") | {"note": "[erased] B. of Savannah"}
    assert backend.get_state(graph).values["data"] == [gone, "It is [erased]"]
    assert places(backend.db, EMAIL) == []
    backend.invoke(graph, {"emails": ["new@example.com"]})
    assert backend.get_state(graph).values["emails"] == ["[erased]", "new@example.com"]
    assert backend.ledger.verify().ok


@one
def test_personal_narrows_a_text_to_the_fields_that_hold_it(backend):
    graph = backend.chain(State, keep)
    data = [{"email": EMAIL}, {"email": "bob@example.org"}, f"{EMAIL} of byron street"]
    backend.invoke(graph, {"data": data})
    backend.ledger.erase(containing="byron", personal=True, reason="Asked.")
    left = [{"email": "[erased]"}, data[1], "[erased] of byron street"]
    assert backend.get_state(graph).values["data"] == left


@one
def test_a_tool_and_its_parameters_are_not_personal(backend, keys, make_policy):
    graph, _, _ = agent_turn(backend, keys)
    backend.invoke(graph, {"messages": [HumanMessage("A string quartet.", name="Lovelace")]})
    ledger = Ledger.open(backend.db, make_policy('personal = ["name"]'))
    ledger.erase(thread="t", personal=True, reason="Asked.")
    asked, proposed, *_, last, _ = backend.get_state(graph).values["messages"]
    assert asked.text.startswith("Please refund [erased].")
    assert proposed.tool_calls[0]["name"] == "refund"
    assert (last.text, last.name) == ("A string quartet.", "[erased]")


def extend(old, writes):
    return [*old, *(item for write in writes for item in write)]


class Busy(TypedDict, total=False):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=2)]
    email: Annotated[str, EphemeralValue]


@both
@pytest.mark.parametrize("how", [{"containing": EMAIL}, {"thread": "t", "personal": True}])
def test_paused_subgraphs_sends_and_deltas_go_on(backend, how):
    def ask(state):
        return {"log": [f"{interrupt(state['log'])} {state['log'][0]}"]}

    inner = StateGraph(Busy).add_node(ask).add_edge(START, "ask")
    builder = StateGraph(Busy).add_node("inner", inner.compile())
    builder.add_node("first", lambda state: {"log": [f"for {state['email']}"]})
    builder.add_edge(START, "first")
    builder.add_conditional_edges("first", lambda state: Send("inner", {"log": state["log"][-1:]}))
    graph = builder.compile(checkpointer=backend.saver)
    for _ in range(2):
        backend.invoke(graph, {"email": EMAIL})
    assert backend.ledger.erase(**how, reason="Asked.").remaining == {}
    assert places(backend.db, EMAIL) == []
    done = backend.invoke(graph, Command(resume="Done"))
    assert done == {"log": [*["for [erased]"] * 3, "Done for [erased]"]}
    assert backend.ledger.verify().ok


@one
def test_what_cannot_be_erased_is_reported(backend, keys):
    graph = backend.chain(State, keep)
    backend.invoke(
        graph, {"data": "finance-lead"}, thread("finance-lead", app_version="finance-lead")
    )
    assert backend.ledger.erase(containing="Finance-Lead", reason="Left.").remaining == {
        "finance-lead": ["the thread's id holds the text", "rows hold the text in run.app_version"],
        "": ["1 logged version(s) of the policy hold the text"],
    }
    assert backend.get_state(graph, thread("finance-lead")).values["data"] == "[erased]"


@one
def test_wrong_use_is_refused_and_changes_nothing(backend):
    backend.invoke(backend.chain(State, keep), {"data": "a b"})
    before = dump(backend.db)
    for how, message in [
        ({}, "say what to erase"),
        ({"personal": True}, "say what to erase"),
        ({"containing": ""}, "3 to 10,000 bytes"),
        ({"containing": " a "}, "3 to 10,000 bytes"),
        ({"containing": "a [erased]"}, "gone already"),
        ({"containing": "ab\udcff"}, "not valid Unicode"),
        ({"thread": ""}, "no thread ''"),
        ({"before": "soon"}, "not a time"),
        ({"before": "2999-01-01"}, "in the future"),
        ({"thread": "t", "reason": " "}, "give a reason"),
    ]:
        with pytest.raises(EvidenceError, match=message):
            backend.ledger.erase(**{"reason": "Asked.", **how})
    assert dump(backend.db) == before
