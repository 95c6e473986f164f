import json
import sys
import tomllib
from pathlib import Path

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send

from langgraph_evidence import gated_interrupt, resume, sign
from langgraph_evidence.contract import assert_contract
from tests.support.backend import payloads, thread
from tests.support.cli import run
from tests.support.refunds import CONTRACT, TEXT, Desk, State

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def desk(backend, keys):
    return Desk(backend, keys)


@pytest.fixture
def checked(backend, tmp_path):
    def check(text=TEXT, *options):
        (path := tmp_path / "contract.toml").write_text(text, "utf-8")
        done = run("check", "--contract", path, "--db", backend.db, "--json", *options)
        assert done.code == (0 if done.json["ok"] else 1)
        return [line.partition(": ")[2] for line in done.json["problems"]], done.json["unknown"]

    return check


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_honest_runs_keep_the_contract(desk, checked):
    assert_contract(desk.graph, CONTRACT)
    desk.fill().run({"price": 5}, "small")
    desk.decide("request_changes", "waiting")
    desk.decide(on="waiting")
    desk.run(None, "stale")
    desk.decide(on="stale")
    assert (desk.paid, checked()) == ([400, 10, 500, 800], ([], []))


@on_sqlite
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_node_that_ran_without_its_gate_is_found(desk, checked, durability):
    desk.run({"price": 200}, "honest")
    desk.decide(on="honest")
    desk.gated = False
    desk.run({"price": 200})
    problems, unknown = checked()
    assert problems == ["pay ran without its gate 'refund'"]
    assert bool(unknown) == (durability == "exit")


@on_sqlite
def test_a_rule_that_is_not_excepted_is_found(desk, checked):
    desk.run({"price": 5})
    problems, _ = checked(TEXT.replace('except_rules = ["small-refund"]', ""))
    assert problems == ["pay was let through unsigned, by the act rule 'small-refund'"]


@on_sqlite
def test_a_run_on_fewer_signatures_than_declared_is_found(desk, checked):
    desk.run({"price": 200})
    desk.decide()
    assert checked(TEXT.replace('band = "halt"', "quorum = 2"))[0] == [
        "pay was let through under a weaker rule: rule 'large-refund' has a quorum of 1, not 2"
    ]


@on_sqlite
def test_an_erased_thread_holds_and_a_damaged_one_hides_no_other(desk, checked):
    desk.fill().ledger.erase(thread="paid", reason="Asked to.")
    assert checked() == ([], [])
    desk.gated = False
    desk.run({"price": 200}, "ungated")
    desk.backend.sql("DROP TRIGGER evidence_rows_no_update")
    desk.backend.sql("UPDATE evidence_rows SET body = '{' WHERE thread_id = 'stale' AND seq = 2")
    assert checked(TEXT, "--allow-unknown")[0] == [
        "row 2 of thread 'stale' is not a row any more",
        "pay ran without its gate 'refund'",
    ]


@on_sqlite
def test_as_node_and_goto_are_seen_to_go_round_the_gate(desk, checked):
    desk.run({"price": 200}, "a")
    desk.edit({"status": "paid"}, "a", as_node="pay")
    desk.run({"price": 200}, "b")
    desk.run(Command(goto="notify"), "b")
    assert checked()[0] == [
        "update_state skipped pay, so the thread went round the gate 'refund'",
        "notify ran without status",
        "notify ran though pay had not, so the thread went round the gate 'refund'",
    ]


@on_sqlite
def test_a_gate_in_its_own_node_is_good_for_one_run(backend, keys, checked):
    def approve(state):
        return {"status": gated_interrupt({"amount": state["amount"]}, name="refund").verdict}

    builder = StateGraph(State).add_sequence([approve, ("pay", lambda state: {})])
    graph = builder.add_edge(START, "approve").compile(backend.saver)
    text = 'start = ["approve"]\n[nodes.approve]\nnext = ["pay"]\n[nodes.pay]\ngate = "refund"'
    [payload] = payloads(graph.invoke({"amount": 400}, thread()))
    resume(graph, sign(payload, keys.lead, reason="Fine."))
    assert checked(text) == ([], [])
    graph.invoke(Command(goto="pay"), thread())
    graph.invoke({"amount": 400}, thread("u"))
    graph.invoke(None, graph.update_state(thread("u"), {}, as_node="approve"))
    assert checked(text)[0] == ["pay ran without its gate 'refund'"] * 2


@on_sqlite
def test_sends_and_subgraphs_are_followed(backend, checked):
    def inner(state):
        gated_interrupt({"amount": state["amount"]}, name="refund")

    sub = StateGraph(State).add_node(inner).add_edge(START, "inner").compile()
    builder = StateGraph(State).add_node("pay", sub).add_edge(START, "split")
    builder.add_node("split", lambda state: Command(goto=Send("pay", {"amount": 5})))
    builder.compile(backend.saver).invoke({"price": 1}, thread())
    text = 'start = ["split"]\n[nodes.split]\nproduces = ["risk"]\n[nodes.pay]\ngate = "refund"\n'
    text += 'band = "act"\nrequires = ["amount"]'
    assert checked(text)[0] == [
        "split led to pay, which the contract does not allow",
        "split finished without producing risk",
    ]
    assert checked(f'graph = "other"\n{text}') == (
        [],
        ["how the graph ran: the log has no thread of it"],
    )


@on_sqlite
def test_envelopes_and_contracts_meet_their_schemas(desk, tmp_path):
    jsonschema = pytest.importorskip("jsonschema")
    schemas = Path(__file__).parents[2] / "docs" / "schemas"
    jsonschema.validate(tomllib.loads(TEXT), json.loads((schemas / "contract.json").read_text()))
    desk.run({"price": 5})
    (path := tmp_path / "contract.toml").write_text(TEXT, "utf-8")
    printed = run("check", "--contract", path, "--db", desk.backend.db, "--handoffs", "t").json
    assert printed == desk.ledger.handoffs("t", CONTRACT)
    quote, check, *rest = printed
    jsonschema.validate(check, json.loads((schemas / "handoff.json").read_text()))
    assert (quote["next"], [one["node"] for one in rest]) == (["check"], ["pay", "notify"])
    [amount] = check["required"]
    assert desk.ledger.state_at("t", amount["seq"])["values"] == {"price": 5, "amount": 10}
    assert [(item["name"], item["present"]) for item in check["produced"]] == [("risk", True)]


def test_a_draft_passes_until_the_graph_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("drafted_app.py").write_text(
        "from langgraph.graph import StateGraph\nprint('loading')\n"
        "def make(first='a b.c'):\n"
        "    steps = [('a b.c', lambda s: s), ('END', lambda s: s)]\n"
        "    return StateGraph(dict).add_sequence(steps).set_entry_point(first).compile()\n"
        "changed = make('END')\n"
    )
    options = ("--contract", "contract.toml")
    assert run("check", "drafted_app:make", *options, "--write").code == 0
    assert run("check", "drafted_app.py:make", *options, "--json").json["ok"]
    assert "exists already, and" in run("check", "drafted_app:changed", *options, "--write").err
    done = run("check", "drafted_app:changed", *options)
    assert (done.code, "END can run at the start" in done.out) == (1, True)
    for wrong in ("drafted_app", "drafted_app:nothing", "nowhere:graph", "drafted_app:__name__"):
        assert run("check", wrong, *options).code == 2
