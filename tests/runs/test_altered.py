"""An edit to LangGraph's tables that a run has used stays on record after it is undone."""

import json
from typing import TypedDict

import pytest
from langgraph.types import Command, interrupt

from tests.support.backend import thread
from tests.support.graphs import stock_tables
from tests.support.trimming import trim

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
NEWEST = "checkpoint_id = (SELECT max(checkpoint_id) FROM checkpoints)"


class State(TypedDict, total=False):
    risk: str
    items: list
    email: str
    status: str


async def assess(state):
    return {"risk": "high", "items": ["high"], "email": "ada@example.com"}


async def ask(state):
    return {"status": interrupt("Go on?")}


def paused(backend, nested=False):
    graph = backend.chain(State, assess, ask)
    if nested:
        builder = type(graph.builder)(State).add_node("inner", graph.builder.compile())
        graph = builder.set_entry_point("inner").compile(backend.saver)
    backend.invoke(graph, {"status": "new"})
    return graph


def literal(backend, data):
    return f"'\\x{data.hex()}'" if backend.is_postgres else f"x'{data.hex()}'"


def edit(backend, key, value):
    """Set a key in the newest checkpoint, as someone with SQL would."""
    serde = backend.saver.serde
    if not backend.is_postgres:
        [stored] = backend.sql(f"SELECT type, checkpoint FROM checkpoints WHERE {NEWEST}")
        checkpoint = serde.loads_typed(tuple(stored))
        checkpoint["channel_values"][key] = value
        data = literal(backend, serde.dumps_typed(checkpoint)[1])
        backend.sql(f"UPDATE checkpoints SET checkpoint = {data} WHERE {NEWEST}")
    elif isinstance(value, str):
        new = f"jsonb_set(checkpoint, '{{channel_values,{key}}}', '{json.dumps(value)}')"
        backend.sql(f"UPDATE checkpoints SET checkpoint = {new} WHERE {NEWEST}")
    else:
        data = literal(backend, serde.dumps_typed(value)[1])
        backend.sql(f"UPDATE checkpoint_blobs SET blob = {data} WHERE channel = '{key}'")


def findings(backend, tmp_path):
    """After `rebuild` has removed every trace from the tables. Both verifiers must agree."""
    assert backend.ledger.rebuild().ok
    ours, theirs = backend.ledger.verify(), backend.ledger.export(tmp_path / "export")
    assert (ours.ok, theirs.ok, ours.findings) == (True, True, theirs.findings)
    return [finding.code for finding in ours.findings]


def reasons(backend, key):
    return [(v["value"], v["reason"]) for v in backend.ledger.why("t", key)["versions"]]


@pytest.mark.parametrize("worker", ["same", "other"])
@pytest.mark.parametrize(
    ("key", "old", "new"), [("risk", "high", "low"), ("items", ["high"], ["low"])]
)
def test_a_run_records_that_its_state_was_edited(backend, tmp_path, worker, key, old, new):
    graph = paused(backend)
    edit(backend, key, new)
    if worker == "other":
        graph = graph.builder.compile(backend.open(None))
    assert backend.invoke(graph, Command(resume="yes"))[key] == new
    assert findings(backend, tmp_path) == ["altered_state"]
    assert reasons(backend, key) == [(old, "computed"), (new, "unrecorded")]
    assert [gap["what"] for gap in backend.ledger.state_at("t")["gaps"]] == ["altered"]


@pytest.mark.parametrize("how", ["input", "exit", "update", "copy", "subgraph"])
def test_every_way_to_go_on_records_it(backend, tmp_path, how):
    graph = paused(backend, nested=how == "subgraph")
    edit(backend, "risk", "low")
    if how in ("update", "copy"):
        given = ({"status": "seen"},) if how == "update" else (None, "__copy__")
        backend.call(graph, "update_state", thread(), *given)
    elif how == "exit":
        backend.call(graph, "invoke", Command(resume="yes"), thread(), durability="exit")
    else:
        backend.invoke(graph, {"status": "new"} if how == "input" else Command(resume="yes"))
    assert findings(backend, tmp_path) == ["altered_state"]


def test_a_forged_output_of_a_rejected_gate_stays_on_record(shop, backend, tmp_path):
    graph = shop.refund_graph()
    shop.ledger.submit(shop.sign(shop.ask(graph), verdict="reject"))
    writes, (kind, data) = stock_tables(backend)[1], backend.saver.serde.dumps_typed("paid")
    value = "blob" if backend.is_postgres else "value"
    key = "thread_id, checkpoint_ns, checkpoint_id, task_id"
    forged = f"SELECT {key}, 0, 'status', '{kind}', {literal(backend, data)} FROM {writes}"
    columns = f"{key}, idx, channel, type, {value}"
    backend.sql(f"INSERT INTO {writes} ({columns}) {forged} WHERE {NEWEST}")
    assert backend.invoke(graph, None)["status"] == "paid"
    assert not shop.paid
    assert findings(backend, tmp_path) == ["altered_state"]
    assert reasons(backend, "status")[-1] == ("paid", "unrecorded")


def test_deleted_writes_of_the_newest_checkpoint_stay_on_record(backend, tmp_path):
    graph = paused(backend)
    backend.sql(f"DELETE FROM {stock_tables(backend)[1]} WHERE {NEWEST}")
    backend.invoke(graph, None)
    assert findings(backend, tmp_path) == ["altered_state"]


@pytest.mark.parametrize("between", ["trimming", "erasure", "policy", "long wait", "old writes"])
def test_honest_changes_between_runs_are_no_finding(backend, make_policy, keys, tmp_path, between):
    graph, config = paused(backend), thread()
    if between == "trimming":
        trim(backend)
    elif between == "erasure":
        backend.ledger.erase(thread="t", containing="ada@example.com", reason="Asked.")
    elif between == "policy":
        backend.saver.policy = make_policy('personal = ["items"]\n')
    elif between == "long wait":
        for _ in range(20):
            backend.invoke(graph, None)
    else:
        config = backend.get_state(graph).parent_config
        old = config["configurable"]["checkpoint_id"]
        backend.sql(f"DELETE FROM {stock_tables(backend)[1]} WHERE checkpoint_id = '{old}'")
    backend.invoke(graph, None, config)
    assert backend.invoke(graph, Command(resume="yes"))["status"] == "yes"
    assert findings(backend, tmp_path) == []
