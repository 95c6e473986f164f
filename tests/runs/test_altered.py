"""An edit to LangGraph's tables that a run has used stays on record after it is undone."""

import json
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import DeltaChannel
from langgraph.graph import StateGraph
from langgraph.types import Command, interrupt

from langgraph_evidence.record.channels import NULL_TASK
from tests.support.backend import thread
from tests.support.graphs import extend, stock_saver, stock_tables
from tests.support.trimming import trim

SYNC = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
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
        builder = StateGraph(State).add_node("inner", graph.builder.compile())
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
@SYNC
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
@SYNC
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


@SYNC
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


@SYNC
def test_deleted_writes_of_the_newest_checkpoint_stay_on_record(backend, tmp_path):
    graph = paused(backend)
    backend.sql(f"DELETE FROM {stock_tables(backend)[1]} WHERE {NEWEST}")
    backend.invoke(graph, None)
    assert findings(backend, tmp_path) == ["altered_state"]


@pytest.mark.parametrize("between", ["trimming", "erasure", "policy", "long wait"])
@SYNC
def test_honest_changes_between_runs_are_no_finding(backend, make_policy, keys, tmp_path, between):
    graph = paused(backend)
    if between == "trimming":
        trim(backend)
    elif between == "erasure":
        backend.ledger.erase(thread="t", containing="ada@example.com", reason="Asked.")
    elif between == "policy":
        backend.saver.policy = make_policy('personal = ["items"]\n')
    else:
        for _ in range(12):
            backend.invoke(graph, None)
    assert backend.invoke(graph, Command(resume="yes"))["status"] == "yes"
    assert findings(backend, tmp_path) == []


@SYNC
def test_a_run_can_go_back_to_a_checkpoint_whose_writes_were_trimmed(backend, tmp_path):
    graph = paused(backend)
    config = backend.get_state(graph).config
    backend.invoke(graph, Command(resume="first"))
    backend.sql(f"DELETE FROM {stock_tables(backend)[1]}")
    for answer in ("second", "third"):
        backend.invoke(graph, Command(resume=answer), config)
        assert backend.ledger.verify().ok
    assert findings(backend, tmp_path) == []


@SYNC
def test_an_answer_that_was_replaced_cannot_be_put_back_unseen(backend, tmp_path):
    graph, writes = paused(backend), stock_tables(backend)[1]
    config, value = backend.get_state(graph).config, "blob" if backend.is_postgres else "value"
    for answer in ("yes", "no"):
        backend.saver.put_writes(config, [("__resume__", answer)], NULL_TASK)
    data = literal(backend, backend.saver.serde.dumps_typed("yes")[1])
    backend.sql(f"UPDATE {writes} SET {value} = {data} WHERE task_id = '{NULL_TASK}'")
    assert backend.invoke(graph, None)["status"] == "yes"
    assert findings(backend, tmp_path) == ["altered_state"]


@SYNC
def test_a_deleted_thread_cannot_be_put_back_unseen(backend, tmp_path):
    graph = paused(backend)
    for table in stock_tables(backend):
        backend.sql(f"CREATE TABLE kept_{table} AS SELECT * FROM {table}")
    backend.saver.delete_thread("t")
    for table in stock_tables(backend):
        backend.sql(f"INSERT INTO {table} SELECT * FROM kept_{table}")
    assert backend.invoke(graph, Command(resume="yes"))["risk"] == "high"
    assert findings(backend, tmp_path) == ["altered_state"]


@SYNC
def test_a_delta_channel_cannot_be_cut_off_from_its_past_unseen(backend, tmp_path):
    class Notes(TypedDict):
        notes: Annotated[list, DeltaChannel(extend)]

    graph = StateGraph(Notes).add_node("idle", lambda _: {}).set_entry_point("idle")
    graph = graph.compile(backend.saver)
    graph.invoke({"notes": ["fraud"]}, thread())
    backend.sql(f"UPDATE checkpoints SET parent_checkpoint_id = NULL WHERE {NEWEST}")
    assert graph.invoke({"notes": ["clean"]}, thread()) == {"notes": ["clean"]}
    assert findings(backend, tmp_path) == ["altered_state"]


@SYNC
@pytest.mark.parametrize("deleted", [False, True])
def test_a_step_that_another_saver_wrote_stays_on_record(backend, tmp_path, deleted):
    graph = paused(backend)
    if deleted:
        backend.saver.delete_thread("t")
    other = graph.builder.compile(stock_saver(backend))
    other.update_state(thread(), {"risk": "low"}, as_node="assess")
    backend.invoke(graph, None)
    assert findings(backend, tmp_path) == ["unrecorded_steps"]
    assert reasons(backend, "risk")[-1] == ("low", "unrecorded")


def remembering(saver):
    inner = StateGraph(State).add_node("inner", lambda _: {"risk": "high"}).set_entry_point("inner")
    outer = StateGraph(State).add_node("outer", inner.compile(checkpointer=True))
    return outer.set_entry_point("outer").compile(saver)


@pytest.mark.parametrize("edited", [True, False])
def test_time_travel_compares_a_subgraph_too(backend, tmp_path, edited):
    graph = remembering(backend.saver)
    backend.invoke(graph, {"status": "new"})
    backend.call(graph, "invoke", {"status": "new"}, thread(), interrupt_before=["outer"])
    config = backend.get_state(graph).config
    backend.invoke(graph, None)
    if edited:
        backend.sql("UPDATE checkpoints SET parent_checkpoint_id = 'x' WHERE checkpoint_ns <> ''")
    backend.invoke(graph, None, config)
    assert findings(backend, tmp_path) == ["altered_state"] * edited


@pytest.mark.parametrize("travels", [True, False])
@SYNC
def test_only_time_travel_may_load_what_is_older_than_the_log(backend, tmp_path, travels):
    before = remembering(stock_saver(backend))
    for _ in range(3):
        before.invoke({"status": "new"}, thread())
    config = [s for s in before.get_state_history(thread()) if s.next == ("outer",)][1].config
    graph = remembering(backend.saver)
    graph.invoke({"status": "new"}, thread())
    if not travels:
        old = config["configurable"]["checkpoint_id"]
        backend.sql(
            f"DELETE FROM checkpoints WHERE checkpoint_ns <> '' AND checkpoint_id > '{old}'"
        )
    graph.invoke(*(None, config) if travels else ({"status": "new"}, thread()))
    assert findings(backend, tmp_path) == ["altered_state"] * (not travels)
