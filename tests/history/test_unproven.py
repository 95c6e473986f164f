"""Every reader marks what was left in a value's place, whatever that text says."""

import html
import json
import re
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from langgraph_evidence import sign
from langgraph_evidence.middleware import EvidenceMiddleware
from langgraph_evidence.record.unproven import Unproven, marked
from langgraph_evidence.render.blocks import walk
from tests.support import remainders
from tests.support.backend import payloads, thread
from tests.support.cli import run
from tests.support.exports import lines
from tests.support.models import ScriptedModel, calls
from tests.support.office import client_of
from tests.support.shop import State

TRUE, LIE = "genuine", "falsehood"


@pytest.fixture
def kind():
    return "sqlite"


@pytest.fixture
def durability():
    return "sync"  # So that row 2 is the first checkpoint.


@tool
def refund(amount: int, notes: dict) -> str:
    """Pay a genuine refund."""
    return f"{TRUE} payment"


def play(backend, keys):
    """One action is sent back, one is paid and one waits. `TRUE` stands in every sort of value."""
    replies = [
        calls(("refund", {"amount": amount, "notes": {TRUE: TRUE}}, f"c{amount}"), text=TRUE)
        for amount in (400, 300, 200)
    ]
    graph = create_agent(
        ScriptedModel(replies=replies, model="m"),
        [refund],
        system_prompt=f"{TRUE} instructions\nin two {TRUE} lines",
        middleware=[EvidenceMiddleware()],
        checkpointer=backend.saver,
    )
    result = backend.invoke(graph, {"messages": f"{TRUE} wish"}, thread(actor=f"{TRUE} clerk"))
    for verdict in ("request_changes", "approve"):
        receipt = sign(payloads(result)[0], keys.lead, verdict=verdict, reason=f"{TRUE} reason")
        result = backend.resume(graph, receipt)
    backend.ledger.hold("t", reason=f"{TRUE} hold")
    return [item["request"] for item in backend.ledger.decisions()]


def results(ledger, requests):
    rows = [row.seq for row in ledger.rows("t") if row.kind in ("checkpoint", "write")]
    return {
        "explain": [ledger.explain(request) for request in requests],
        "state": [ledger.state_at("t", seq) for seq in rows],
        "diff": [ledger.diff("t", rows[0])],
        "why": [ledger.why("t", "messages")],
        "pending": ledger.pending(),
        "holds": ledger.holds(),
    }


def texts(backend, policy_file, requests):
    """What each reader shows, as its lines or its page's innermost blocks."""
    commands = [("explain", request) for request in requests]
    first = next(row.seq for row in backend.ledger.rows("t") if row.kind == "checkpoint")
    commands += [("log", "t"), ("state", "t"), ("diff", "t", first), ("why", "t", "messages")]
    shown = {
        command: run(*command, "--db", backend.db).out.splitlines()
        for command in [*commands, ("pending",), ("hold",)]
    }
    pages = {
        name: "".join(one._repr_html_() for one in found)
        for name, found in results(backend.ledger, requests).items()
        if name != "holds"
    }
    pages["log"] = backend.ledger.log("t")._repr_html_()
    client = client_of(backend.db, policy_file)
    rows = [row.seq for row in backend.ledger.rows("t") if row.node == "model"]
    addresses = [f"/requests/{request}" for request in requests]
    for address in ["/", *addresses, *(f"/thread?id=t&at={seq}" for seq in rows[:2])]:
        pages[address] = client.get(address).raise_for_status().text
    for name, page in pages.items():
        blocks = re.split(r"</(?:tr|dd|p|li|h\d)>", page)
        shown[name] = [html.unescape(re.sub("<[^>]*>", "", block)) for block in blocks]
    return shown


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_no_reader_shows_a_replaced_text_as_recorded(backend, keys, policy_file):
    requests = play(backend, keys)
    for name, shown in texts(backend, policy_file, requests).items():
        assert TRUE in str(shown), name
        assert "unproven" not in str(shown), name
    assert backend.ledger.explain(requests[0])["unproven"] == []

    remainders.replace(backend.ledger, lambda body: body.replace(TRUE, f"{LIE} [erased]"))
    for name, found in results(backend.ledger, requests).items():
        assert json.loads(json.dumps(found)) == found
        lies = [
            leaf
            for one in found
            for path, leaf in walk(marked(one), ())
            if "unproven" not in path and LIE in f"{path}{leaf}"
        ]
        assert lies, name
        assert all(isinstance(leaf, Unproven) for leaf in lies), name
    for name, shown in texts(backend, policy_file, requests).items():
        lies = [line for line in shown if LIE in line]
        assert lies, name
        assert [line for line in lies if "unproven" not in line] == [], name


def test_an_honest_erasure_leaves_the_rest_proven(backend, keys):
    paid = play(backend, keys)[1]
    backend.ledger.unhold("t", reason="Settled.")
    assert backend.ledger.erase(containing=f"{TRUE} reason", reason="Asked to.")
    told = backend.ledger.explain(paid)
    assert told["answered"]["signers"][0]["reason"] == "[erased]"
    assert told["chose"]["action"] == {"amount": 300, "notes": {TRUE: TRUE}}
    assert "could_stop.shown.history[0].detail" in told["unproven"]
    assert all(re.match(r"saw.model.messages\[2]|could_stop.shown.hi", p) for p in told["unproven"])
    assert [one["barred"] for one in told["could_stop"]["people"]] == [False, False]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_export_marks_the_same_places_as_explain(backend, keys, tmp_path):
    play(backend, keys)
    remainders.replace(backend.ledger, lambda body: body.replace(TRUE, f"{LIE} [erased]"))
    backend.ledger.export(tmp_path / "out")
    for decision in lines(tmp_path / "out", "decisions.jsonl"):
        told = backend.ledger.explain(decision["request"])
        own = ("saw.state", "chose.proposed", "chose.other_tools")  # Only one of them has these.
        exported, explained = (
            {path for path in one["unproven"] if not path.startswith(own)}
            for one in (decision, told)
        )
        assert exported == explained != set()
    report = (tmp_path / "out" / "report.html").read_text()
    lies = [block for block in re.split("</tr>|</p>", report) if LIE in block]
    assert lies
    assert all("unproven" in block for block in lies)


def test_sign_shows_no_replaced_field_and_signs_nothing(backend, keys):
    waiting = play(backend, keys)[0]
    remainders.replace(backend.ledger, lambda body: body.replace(TRUE, f"{LIE} [erased]"))
    done = run(
        "sign", waiting, "--db", backend.db, "--key", keys.lead, "--reason", "Fine.", "--yes"
    )
    assert (done.code, "can only be signed whole" in done.err) == (2, True)
    assert [line for line in done.err.splitlines() if LIE in line and "unproven" not in line] == []


def test_a_body_without_its_hash_is_never_shown(backend, keys):
    paid = play(backend, keys)[1]
    backend.sql("DROP TRIGGER evidence_values_no_update")
    backend.sql(f"UPDATE evidence_values SET body = replace(body, '{TRUE}', '{LIE}')")
    ledger = backend.ledger
    found = [ledger.explain(paid), ledger.state_at("t"), ledger.why("t", "messages")]
    for result in [*found, ledger.log("t"), ledger.holds()]:
        assert "[missing]" in str(result)
        assert LIE not in str(result)


def test_a_repeated_key_gets_a_message_from_every_reader(backend, keys, policy_file):
    paid = play(backend, keys)[1]
    twice = json.dumps({"a": "[erased]", "b": LIE}).replace('"b"', '"a"')
    remainders.replace(backend.ledger, lambda body: twice if TRUE in body else body)
    for command in (["explain", paid], ["log", "t"], ["state", "t"], ["why", "t", "messages"]):
        done = run(*command, "--db", backend.db)
        assert (done.code, "same key twice; run verify" in done.err) == (2, True)
    assert [hold["reason"] for hold in backend.ledger.holds()] == ["[missing]"]
    assert "same key twice" in client_of(backend.db, policy_file).get(f"/requests/{paid}").text


class Fan(TypedDict, total=False):
    n: int


def fan(backend):
    builder = StateGraph(Fan).add_node("split", lambda _: {"n": 1}).add_node(TRUE, lambda _: {})
    builder.add_edge(START, "split").add_conditional_edges("split", lambda _: [Send(TRUE, {})])
    return builder.compile(checkpointer=backend.saver)


def test_a_handoff_marks_a_target_that_only_a_remainder_names(backend, tmp_path):
    backend.invoke(fan(backend), {"n": 0})
    (contract := tmp_path / "contract.toml").write_text('start = ["split"]\n[nodes.split]\n')
    assert "unproven" not in backend.ledger.handoffs("t", contract)[0]
    remainders.replace(backend.ledger, lambda body: body.replace(TRUE, LIE))
    first = backend.ledger.handoffs("t", contract)[0]
    assert (first["next"], first["unproven"]) == ([LIE], ["next[0]"])
    found = run("check", "--db", backend.db, "--contract", contract).out
    assert f"split led to (unproven) {LIE}" in found


@pytest.mark.parametrize("durability", ["exit"])
def test_the_grid_marks_a_stage_that_only_a_remainder_names(backend, policy_file):
    async def genuine(state):
        return {"n": 1}

    backend.invoke(backend.chain(Fan, genuine), {"n": 0})
    remainders.replace(backend.ledger, lambda body: body.replace(TRUE, LIE))
    grid = backend.ledger.grid()
    assert grid["unproven"] == ["stages[0].label", f"threads[0].cells.{LIE}.status"]
    assert "(unproven) done" in grid._repr_html_()
    page = client_of(backend.db, policy_file).get("/grid").text
    assert f"<bdi>(unproven) {LIE}</bdi>" in page
    cell = page.partition(f'data-label="(unproven) {LIE}"')[2]
    assert "(unproven)" in cell.partition("</td>")[0]


def test_a_value_that_a_page_cuts_short_keeps_its_mark(backend, policy_file):
    async def refund(state):
        await backend.gate({"amount": 5})
        return {"note": {f"line-{n:02}": f"{TRUE} text " * 3 for n in range(40)}}

    backend.invoke(backend.chain(State, refund), {})
    forged = json.dumps([[f"{LIE} " * 40, "[erased]"]])
    remainders.replace(
        backend.ledger, lambda body: forged if body.startswith('[["line-00"') else body
    )
    [asked] = backend.ledger.decisions()
    page = client_of(backend.db, policy_file).get(f"/requests/{asked['request']}").text
    before, lie, _ = page.partition('id="outcome"')[2].partition(LIE)
    assert (lie, "(unproven)" in before) == (LIE, True)
