import json
import operator
import re
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from pydantic import SecretStr

from langgraph_evidence import EvidenceError
from langgraph_evidence.history import diff
from langgraph_evidence.record.rows import Row
from langgraph_evidence.render import results
from langgraph_evidence.render import rows as words
from langgraph_evidence.store import read
from tests.support.backend import thread
from tests.support.programs import REPOSITORY
from tests.support.shop import Effects, Shop, fail_once, request_id

one_saver = pytest.mark.parametrize("kind", ["sqlite"])
both_databases = pytest.mark.parametrize("kind", ["sqlite", "postgres"])


@pytest.fixture
def shop(backend, keys, tmp_path):
    return Shop(backend, keys, Effects(tmp_path / "effects"))


class Trail(TypedDict, total=False):
    steps: Annotated[list, operator.add]
    flag: bool
    thing: object


async def one(state):
    return {"steps": ["one"], "flag": True}


async def two(state):
    return {"steps": ["two"], "flag": False}


def gaps(state):
    assert len(results.gaps(state)) == len(state["gaps"])
    return [gap["what"] for gap in state["gaps"]]


@both_databases
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_from_any_row_langgraph_finds_the_same_state(backend):
    graph, ledger = backend.chain(Trail, one, two), backend.ledger
    backend.invoke(graph, {"steps": ["a"], "thing": {str(n): n for n in range(40)}})
    backend.update_state(graph, thread(), {"steps": ["edit"]})
    backend.invoke(graph, {"steps": ["b"]})
    history = list(graph.get_state_history(thread()))
    found = set()
    for row in ledger.rows("t"):
        if (state := ledger.state_at("t", row.seq))["config"] is None:
            assert gaps(state) == ["no_checkpoint"]
            continue
        assert {"steps": []} | state["values"] == graph.get_state(state["config"]).values
        found.add(id := state["checkpoint"]["id"])
        assert ledger.state_at("t", id[:-4])["values"] == state["values"]
    assert found == {past.config["configurable"]["checkpoint_id"] for past in history}
    assert gaps(ledger.state_at("t")) == (["unsaved"] if backend.durability == "exit" else [])


@both_databases
def test_a_time_gives_the_state_as_it_stood(backend):
    graph, ledger = backend.chain(Trail, one), backend.ledger
    backend.invoke(graph, {"steps": ["a"]})
    then = ledger.log("t", last=1)[0]["time"]
    backend.invoke(graph, {"steps": ["b"]})
    assert ledger.state_at("t", then)["values"]["steps"] == ["a", "one"]
    assert ledger.state_at("t", "now")["values"]["steps"] == ["a", "one", "b", "one"]
    assert ledger.diff("t", then)["changes"] == [
        {"path": ["steps", 2], "after": "b"},
        {"path": ["steps", 3], "after": "one"},
    ]
    for at, message in [
        ("1d", "starts after"),
        (0, "has rows 1 to"),
        (10**6, "has rows 1 to"),
        ("ffff", "there is no checkpoint"),
        (ledger.state_at("t")["checkpoint"]["id"][:3], "more than one checkpoint"),
        ("%", "is not a time"),
        ("", "there is no checkpoint"),
    ]:
        with pytest.raises(EvidenceError, match=message):
            ledger.state_at("t", at)
    with pytest.raises(EvidenceError, match="there is no thread"):
        ledger.state_at("")


@both_databases
def test_a_subgraphs_row_gives_a_config_that_forks_inside_it(backend):
    inner = StateGraph(Trail).add_node("one", backend.node(one)).add_node("two", backend.node(two))
    inner.add_edge(START, "one").add_edge("one", "two")
    outer = StateGraph(Trail).add_node("inner", inner.compile()).add_edge(START, "inner")
    graph, ledger = outer.compile(checkpointer=backend.saver), backend.ledger
    graph.invoke({"steps": []}, thread(), durability="sync")
    [written] = ledger.log("t", node="two")
    assert written["text"] == "Step two inside inner set steps and flag."
    state = ledger.state_at("t", written["seq"])
    assert state["values"] == graph.get_state(state["config"]).values
    assert state["values"] == {"steps": ["one"], "flag": True}
    assert [write["value"] for write in state["pending"]] == [["two"], False]
    assert ledger.state_at("t", written["time"])["checkpoint"]["ns"] == ""
    fork = graph.update_state(state["config"], {"steps": ["forked"]})
    assert graph.get_state(fork).values["steps"] == ["one", "forked"]
    assert (
        state["config"]["configurable"].items()
        <= graph.get_state(state["config"]).config["configurable"].items()
    )
    assert ledger.state_at("t", ledger.log("t", last=1)[0]["seq"])["config"] == fork


def extend(value, writes):
    return value + [item for write in writes for item in write]


class Deltas(TypedDict):
    steps: Annotated[list, DeltaChannel(extend, snapshot_frequency=4)]


@both_databases
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_delta_channel_is_given_as_seed_and_writes(backend):
    async def add(state):
        return {"steps": [len(state["steps"])]}

    graph, ledger, seeded = backend.chain(Deltas, add), backend.ledger, set()
    for turn in "abc":
        backend.invoke(graph, {"steps": [turn]})
    earlier = ledger.state_at("t", ledger.log("t", kinds=["end"])[0]["seq"])["config"]
    backend.invoke(graph, {"steps": ["fork"]}, earlier)
    for item in ledger.log("t", kinds=["checkpoint"]):
        state = ledger.state_at("t", item["seq"])
        value = state["values"].get("steps", [])
        if channel := state["unreduced"].get("steps"):
            seeded.add(seed := bool(channel["seed"]))
            writes = [write["value"] for write in channel["writes"]]
            value = extend(channel["seed"]["value"] if seed else [], writes)
            assert "steps" not in state["values"]
            assert "steps, unreduced" in state._repr_html_()
        assert value == graph.get_state(state["config"]).values["steps"]
    assert seeded == {True, False}
    assert ledger.diff("t", earlier["configurable"]["checkpoint_id"])["changes"]


@one_saver
def test_what_came_before_the_log_or_was_deleted_is_said(backend):
    with SqliteSaver.from_conn_string(backend.db) as stock:
        backend.chain(Trail, one, saver=stock).invoke({"steps": ["old"]}, thread())
    backend.invoke(backend.chain(Trail, one), {"steps": ["new"]})
    ledger = backend.ledger
    assert ledger.state_at("t", 1)["values"] == {"steps": ["old", "one"], "flag": True}
    before = ledger.state_at("t")
    assert gaps(before) == ["adopted"]
    backend.saver.delete_thread("t")
    assert (ledger.state_at("t")["values"], gaps(ledger.state_at("t"))) == (None, ["deleted"])
    after = ledger.state_at("t", before["seq"])
    assert (after["values"], gaps(after)) == (before["values"], ["adopted", "removed"])
    assert ledger.diff("t", before["seq"])["changes"] is None


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_pruned_state_is_still_in_the_log(backend):
    backend.invoke(backend.chain(Trail, one, two), {"steps": []}, durability="sync")
    backend.saver.prune(["t"], strategy="keep_latest")
    ledger = backend.ledger
    earlier = ledger.state_at("t", ledger.log("t", node="two")[0]["seq"])
    assert (earlier["values"]["steps"], gaps(earlier)) == (["one"], ["removed"])
    assert gaps(ledger.state_at("t")) == []
    assert "pruned, leaving 1" in ledger.log("t", last=1)[0]["text"]


@dataclass
class Customer:
    name: str
    token: SecretStr


@one_saver
def test_state_is_read_in_a_process_without_the_applications_classes(backend, tmp_path):
    backend.invoke(backend.chain(Trail, one), {"thing": Customer("A-1", SecretStr("hunter2"))})
    command = [sys.executable, "-m", "langgraph_evidence", "state", "t", "--json"]
    done = subprocess.run([*command, "--db", backend.db], cwd=tmp_path, capture_output=True)
    assert json.loads(done.stdout)["values"]["thing"] == {"name": "A-1", "token": "[secret]"}


@one_saver
def test_a_long_list_does_not_load_the_rest_of_a_large_thread(backend, monkeypatch):
    graph, steps = backend.chain(Trail, one), [f"{n:0200}" for n in range(60)]
    backend.invoke(graph, {"steps": steps})
    assert backend.ledger.state_at("t")["values"]["steps"] == [*steps, "one"]
    backend.sql(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5000) "
        "INSERT INTO evidence_values SELECT 't', i, '', '0' FROM n"
    )
    monkeypatch.delattr(read, "all_values")
    assert backend.ledger.state_at("t")["values"]["steps"] == [*steps, "one"]


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ([1, 2, 3], [2, 3], [{"path": ["x", 0], "before": 1}]),
        ([1, 1], [1, 1, 1], [{"path": ["x", 2], "after": 1}]),
        (1, True, [{"path": ["x"], "before": 1, "after": True}]),
        ({"a": None}, {}, [{"path": ["x", "a"], "before": None}]),
        ([{"a": 1, "b": 2}], [{"b": 2, "a": 1}], []),
    ],
)
def test_a_difference_names_only_what_changed(old, new, changes):
    empty = {"thread": "t", "seq": 1, "time": "", "checkpoint": None, "gaps": [], "unreduced": {}}
    states = (empty | {"values": {"x": value}} for value in (old, new))
    assert diff.between(*states)["changes"] == changes


@one_saver
@pytest.mark.parametrize("durability", ["sync", "async"])
def test_forks_are_branches_of_the_log(shop):
    graph, ledger = shop.refund_graph(), shop.ledger
    first = shop.ask(graph)
    then = ledger.state_at("t", ledger.explain(request_id(first))["seq"])
    shop.approve(graph, first)
    second = shop.pause(graph, None, then["config"])
    shop.approve(graph, second)
    log = ledger.log("t")
    [fork] = [item for item in log if item["forks_from"]]
    assert (fork["branch"], fork["forks_from"]) == (2, then["checkpoint"]["seq"])
    assert [item["branch"] for item in log] == sorted(item["branch"] for item in log)
    assert ledger.log("t", branch=2)[0]["kind"] == "run"
    assert [item["branch"] for item in ledger.log("t", kinds="pass")] == [1, 2]
    own = ledger.log("t", request=request_id(second)[:10])
    assert [item["kind"] for item in own] == ["request", "receipt", "decision", "pass", "outcome"]
    assert ledger.log("t", since=own[1]["time"], until=own[1]["time"]) == own[1:3]
    with pytest.raises(EvidenceError, match="'recipt' is no kind of row"):
        ledger.log("t", kinds=["recipt"])


@one_saver
def test_every_kind_of_row_has_words(shop, backend, keys, make_policy):
    async def ask(state):
        interrupt("Sure?")

    plain = backend.chain(Trail, ask)
    backend.invoke(plain, {"steps": []})
    backend.invoke(plain, Command(resume="yes"))
    graph = shop.refund_graph(fail_once())
    shop.ask(graph)
    shop.refusal(graph, True)
    shop.edit(graph, {"amount": 500}, thread(actor="night-shift", reason="Goodwill."))
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.pause(graph, None))
    backend.resume(graph, shop.sign(shop.pause(graph, None), verdict="reject", reason="No."))
    shop.ledger.submit(shop.sign(shop.ask(graph)))
    backend.invoke(
        shop.refund_graph(
            saver=backend.open(
                make_policy(keys.policy_text().replace(keys.lead.public, keys.stranger.public))
            )
        ),
        None,
    )
    shop.ledger.hold("t", reason="A dispute.")
    shop.ledger.unhold("t", reason="Settled.")
    backend.saver.delete_thread("t")

    log = shop.ledger.log("t")
    text = "\n".join(item["text"] for item in log)
    elsewhere = {"archived", "model", "tool", "result", "adopted", "pruned", "erased"}
    elsewhere |= {"cancelled", "notified"}
    assert {item["kind"] for item in log} == set(words.KINDS) - elsewhere
    assert not re.search(r"damaged|not loaded|\$ref|None|superstep", text)
    for words_ in ("edited by night-shift", '"Goodwill."', "unsigned answer", "the line dropped"):
        assert words_ in text


@one_saver
def test_explaining_does_no_more_work_in_a_long_thread(shop, backend):
    request, steps = request_id(shop.ask(shop.refund_graph())), []
    backend.sql("DELETE FROM evidence_values")  # So that erasures are looked for too.

    def work():
        steps.clear()
        backend.saver.conn.set_progress_handler(lambda: steps.append(1), 1)
        shop.ledger.explain(request), shop.ledger.decisions(thread="t")
        return len(steps)

    short = work()
    backend.sql(
        "WITH RECURSIVE n (i) AS (SELECT 100 UNION ALL SELECT i + 1 FROM n WHERE i < 10000) "
        "INSERT INTO evidence_rows SELECT 't', i, 'write', '', NULL, NULL, '' FROM n"
    )
    assert 0 < work() < 2 * short


def test_the_format_has_no_kind_without_words():
    page = (REPOSITORY / "docs/format.md").read_text(encoding="utf-8")
    tables = re.findall(r"^\| Kind \|.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    cells = [line.split("|")[1] for table in tables for line in table.splitlines()]
    assert {kind for cell in cells for kind in re.findall(r"`(\w+)`", cell)} == set(words.KINDS)


@pytest.mark.parametrize(("name", "said"), [("novel", "kind novel"), ("request", "damaged")])
def test_a_row_that_is_not_understood_is_still_listed(name, said):
    assert said in words.say(Row("t", 1, json.dumps({"v": 1, "kind": name, "time": ""})))


@both_databases
def test_decisions_and_threads_are_filtered_and_paged(shop, keys):
    graph, ledger = shop.refund_graph(), shop.ledger
    shop.backend.invoke(graph, {"amount": 5}, thread("a_1"))
    shop.approve(graph, approved := shop.ask(graph, config=thread("ab1")))
    shop.ledger.submit(shop.sign(shop.ask(graph, config=thread("B%")), keys.deputy, "reject"))
    shop.ask(shop.refund_graph(name="pay"), config=thread("c"))

    def found(**filters):
        return [item["thread"] for item in ledger.decisions(**filters)]

    assert found() == ["c", "B%", "ab1", "a_1"]
    assert found(verdict="Approve") == ["ab1", "a_1"]
    assert (
        found(approver="finance-deputy") == found(search="%") == found(status="decided") == ["B%"]
    )
    assert found(approver="finance") == found(approver="Finance-lead") == found(name="\0") == []
    assert found(rule="small-refund") == found(search="A_") == found(thread="a_1") == ["a_1"]
    assert found(name="pay") == found(search=" PAYMENT ") == ["c"]
    assert found(search=request_id(approved)[:9]) == found(search="-lead") == ["ab1"]
    time = approved["request"]["created"]
    assert (found(since=time), found(until=time)) == (["c", "B%", "ab1"], ["ab1", "a_1"])
    page = ledger.decisions(limit=3)
    assert page + ledger.decisions(after=page[-1]["request"]) == ledger.decisions()
    for wrong in ({"verdict": "yes"}, {"limit": 0}, {"after": "zz"}, {"since": "01/02/2026"}):
        with pytest.raises(EvidenceError):
            ledger.decisions(**wrong)

    assert [item["thread"] for item in ledger.threads(limit=2)] == ["B%", "a_1"]
    _, last = ledger.threads(after="a_1")
    rows = list(ledger.rows("c"))
    extent = {"rows": len(rows), "first": rows[0].time, "last": rows[-1].time}
    assert last == {"thread": "c", **extent, "waiting": 1, "archived": False}
