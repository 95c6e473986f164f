import json
import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_evidence import EvidenceError
from tests.support.backend import thread
from tests.support.cli import run
from tests.support.refunds import CONTRACT, TEXT, Desk

on_both = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def desk(backend, keys):
    return Desk(backend, keys)


def versions(ledger, key, *fields):
    return [tuple(one[field] for field in fields) for one in ledger.why("t", key)["versions"]]


def stale(desk):
    return [item["node"] for item in desk.ledger.grid(contract=CONTRACT)["threads"][0]["stale"]]


@on_both
def test_each_version_says_who_changed_it_and_why(desk):
    desk.run({"price": 200}, actor="support-agent")
    desk.decide("request_changes", reason="Only half.")
    desk.edit({"amount": 150, "price": 200}, actor="support-lead", reason="Agreed by phone.")
    desk.run(Command(update={"amount": 160}), actor="support-lead", reason="Postage.")
    assert versions(desk.ledger, "amount", "value", "status")[-1] == ([160], "current")
    desk.decide()
    desk.run({"price": 300}, actor="support-agent", reason="A second item.")
    fields = ("value", "status", "superseded_by", "reason", "nodes", "actor", "words")
    assert versions(desk.ledger, "amount", *fields) == [
        (400, "superseded", 2, "computed", ["quote"], None, None),
        (200, "superseded", 3, "rework", ["quote"], "finance-lead", "Only half."),
        (150, "superseded", 4, "manual_update", [], "support-lead", "Agreed by phone."),
        ([160], "superseded", 5, "manual_update", [], "support-lead", "Postage."),
        (600, "current", None, "recomputed", ["quote"], None, None),
    ]
    assert versions(desk.ledger, "price", "value", "reason", "words") == [
        (200, "new_input", None),
        (300, "new_input", "A second item."),
    ]


@on_both
def test_a_fork_abandons_the_versions_after_it(desk):
    desk.run({"price": 200})
    desk.edit({"amount": 410})
    desk.edit({"amount": 90}, reason="What if?", **desk.before("check"))
    assert versions(desk.ledger, "amount", "value", "status", "superseded_by", "reason") == [
        (400, "superseded", 3, "computed"),
        (410, "abandoned", 3, "manual_update"),
        (90, "current", None, "fork"),
    ]
    cells = desk.ledger.grid(contract=CONTRACT)["threads"][0]["cells"]
    assert [c["status"] for c in cells.values()] == ["done", "waiting", *["not_reached"] * 2]


@on_sqlite
def test_an_output_is_stale_until_its_node_runs_again(desk, tmp_path):
    desk.run({"price": 200})
    desk.edit({"price": 200})
    assert stale(desk) == []
    desk.edit({"price": 250})
    assert stale(desk) == ["quote", "check"]
    (path := tmp_path / "contract.toml").write_text(TEXT)
    out = run("why", "t", "amount", "--contract", path, "--db", desk.backend.db).out
    assert "amount, version 1: current" in out
    assert "price changed after Quote ran, so amount is stale; run Quote again." in out
    desk.edit({"amount": 500})
    assert stale(desk) == ["check"]
    desk.edit({"amount": 500}, as_node="quote")
    desk.run(None)
    assert stale(desk) == []


@on_sqlite
@pytest.mark.parametrize("durability", ["exit"])
def test_unsaved_steps_are_not_guessed(desk):
    desk.run({"price": 200})
    assert versions(desk.ledger, "amount", "value", "reason") == [(400, "unrecorded")]
    desk.decide("reject")
    cells = desk.ledger.grid(contract=CONTRACT)["threads"][0]["cells"]
    assert [c["status"] for c in cells.values()] == ["done", "done", "rejected", "not_reached"]


@on_both
def test_erased_versions_show_as_erased(desk):
    desk.run({"price": 200})
    desk.decide(reason="Fine.")
    desk.edit({"risk": "ask someone@example.com"}, reason="From someone@example.com.")
    desk.ledger.erase(containing="someone@example.com", reason="Asked to.")
    assert versions(desk.ledger, "risk", "value", "words") == [
        ("low", None),
        ("ask [erased]", "From [erased]."),
    ]
    desk.ledger.erase(thread="t", reason="Asked to.")
    assert "[erased]" in json.dumps(versions(desk.ledger, "amount", "value"))
    assert desk.ledger.grid()["threads"][0]["thread"] == "t"


class Chat(TypedDict, total=False):
    turns: Annotated[list, operator.add]
    notes: Annotated[list, DeltaChannel(lambda old, new: sum(new, old), snapshot_frequency=3)]


@pytest.mark.parametrize(("kind", "words"), [("sqlite", 25), ("postgres", 40)])
def test_a_growing_list_costs_what_was_added(backend, words):
    """Short items share a link of the stored list, and long ones have one each."""

    def talk(state):
        return {
            "turns": [f"{len(state['turns'])} " + "words " * words],
            "notes": [len(state["turns"])],
        }

    builder = StateGraph(Chat).add_node(talk).add_edge(START, "talk")
    builder.add_conditional_edges("talk", lambda s: "talk" if len(s["turns"]) < 40 else "__end__")
    builder.compile(backend.saver).invoke({}, thread())
    found = versions(backend.ledger, "turns", "form", "value")
    assert (len(found), found[-1]) == (40, ("added", ["39 " + "words " * words]))
    assert sum(len(value) for _, value in found) < 100
    assert versions(backend.ledger, "notes", "form", "value") == [
        ("written", [[number]]) for number in range(40)
    ]
    with pytest.raises(EvidenceError, match="never set 'turn'; did you mean 'turns'"):
        backend.ledger.why("t", "turn")


@on_both
def test_the_grid_has_each_kind_of_cell_and_is_paged(desk):
    found = desk.fill().ledger.grid(contract=CONTRACT, limit=3)
    rest = desk.ledger.grid(contract=CONTRACT, after=found["after"], limit=2)
    assert rest["after"] is None
    assert {
        one["thread"]: " ".join(cell["status"] for cell in one["cells"].values())
        for one in found["threads"] + rest["threads"]
    } == {
        "failed": "done failed not_reached not_reached",
        "paid": "done done done done",
        "rejected": "done done rejected not_reached",
        "stale": "stale stale waiting not_reached",
        "waiting": "done done waiting not_reached",
    }
    assert rest["threads"][1]["cells"]["pay"]["detail"] == "for finance to sign"
    done = run("grid", "--db", desk.backend.db, "--limit", 2)
    assert " ".join(done.out.splitlines()[2].split()).startswith("failed done failed not reached")
    assert "--after paid" in done.err


@on_sqlite
def test_without_a_contract_stages_stand_in_the_order_they_ran(backend):
    for name, nodes in {"a": ["intake", "pay"], "b": ["assess", "pay", "notify"]}.items():
        builder = StateGraph(Chat).add_sequence([(node, lambda state: {}) for node in nodes])
        builder.add_edge(START, nodes[0]).compile(backend.saver).invoke({}, thread(name))
    stages = [stage["node"] for stage in backend.ledger.grid()["stages"]]
    assert stages == ["intake", "assess", "pay", "notify"]


@on_sqlite
def test_a_branch_that_finished_beside_a_pause_is_done(backend):
    builder = StateGraph(Chat).add_node("ask", lambda state: interrupt("?"))
    builder.add_node("note", lambda state: {"turns": ["noted"]})
    builder.add_edge(START, "ask").add_edge(START, "note").compile(backend.saver).invoke(
        {}, thread()
    )
    cells = backend.ledger.grid()["threads"][0]["cells"]
    assert {node: cell["status"] for node, cell in cells.items()} == {
        "note": "done",
        "ask": "waiting",
    }
    backend.saver.delete_thread("t")
    assert versions(backend.ledger, "turns", "status")[-1] == ("abandoned",)


@on_sqlite
def test_a_failure_that_a_handler_took_over_is_not_done(backend):
    builder = StateGraph(Chat).add_node("ask", lambda state: 1 / 0, error_handler=lambda state: {})
    builder.add_edge(START, "ask").compile(backend.saver).invoke({}, thread())
    assert backend.ledger.grid()["threads"][0]["cells"]["ask"]["status"] == "failed"
