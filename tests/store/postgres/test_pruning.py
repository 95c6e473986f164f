"""Pruning a thread with a `DeltaChannel`, which keeps older checkpoints and changes them."""

from typing import Annotated, TypedDict

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_evidence import compat
from langgraph_evidence.record import channels
from langgraph_evidence.store import scratch
from tests.support import exports
from tests.support.graphs import extend

TABLES = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")
EMAIL = "ada@example.com"

refuses = compat.Pruning().refuse_delta_threads is not None
prunes_deltas = pytest.mark.skipif(refuses, reason="LangGraph's saver refuses before 3.3.1")
one_saver = pytest.mark.parametrize("kind", ["postgres"])


class Lists(TypedDict, total=False):
    often: Annotated[list, DeltaChannel(extend, snapshot_frequency=2)]
    seldom: Annotated[list, DeltaChannel(extend, snapshot_frequency=6)]
    to: list
    asks: bool


def add(state):
    return {name: [f"{len(state[name])} {EMAIL}"] for name in state["to"]}


def ask(state):
    if state.get("asks"):
        interrupt("Go on?")


def graph_on(saver, *nodes):
    nodes = nodes or (add,)
    builder = StateGraph(Lists).add_sequence(nodes).add_edge(START, nodes[0].__name__)
    return builder.compile(checkpointer=saver)


def turns(backend, *targets, saver=None):
    graph = graph_on(saver or backend.saver)
    for names in targets:
        backend.invoke(graph, {"to": names.split()})
    return graph


def content(backend, name="t"):
    """Without the empty blobs, which the log does not keep."""
    where = f"thread_id = '{name}' AND type IS DISTINCT FROM 'empty'"
    query = "SELECT (to_jsonb(r) - 'thread_id')::text FROM {} r WHERE {} ORDER BY 1"
    return [backend.sql(query.format(table, where)) for table in TABLES]


def prune(backend):
    """Also has LangGraph's saver prune a copy of the thread, which must come out the same."""
    for table in TABLES:
        copy = """(jsonb_populate_record(r, '{"thread_id": "copy"}')).*"""
        backend.sql(f"INSERT INTO {table} SELECT {copy} FROM {table} r WHERE thread_id = 't'")
    before = content(backend)
    backend.call(backend.saver, "prune", ["t"])
    with PostgresSaver.from_conn_string(backend.db) as theirs:
        theirs.prune(["copy"])
        assert content(backend) == content(backend, "copy") != before
        theirs.delete_thread("copy")
    return list(backend.ledger.rows("t"))[-1]


def assert_sound(backend, findings=()):
    report, before = backend.ledger.verify(), content(backend)
    assert (report.problems, report.findings) == ([], list(findings))
    for table in TABLES:
        backend.sql(f"DELETE FROM {table}")
    assert backend.ledger.rebuild("t").ok
    assert content(backend) == before


@prunes_deltas
def test_a_pruned_thread_verifies_rebuilds_erases_exports_and_goes_on(backend, tmp_path):
    graph = turns(backend, "often", "often seldom", "often", "seldom")
    values = backend.get_state(graph).values
    parents = {
        row.checkpoint: row.parent for row in backend.ledger.rows("t") if "step" in row.fields
    }
    row = prune(backend)
    assert any(parent not in (None, parents[id]) for _, id, parent in row.kept)
    assert backend.get_state(graph).values == values
    assert_sound(backend)

    assert backend.ledger.erase(containing=EMAIL, reason="She asked.").ok
    assert EMAIL not in str(backend.get_state(graph).values)
    assert EMAIL.encode().hex() not in str(content(backend))
    assert_sound(backend)

    turns(backend, "often seldom", saver=backend.open())
    prune(backend)
    values = backend.get_state(graph).values
    assert (len(values["often"]), len(values["seldom"])) == (4, 3)
    assert_sound(backend)
    assert backend.ledger.export(tmp_path / "export").ok
    assert exports.problems(tmp_path / "export") == []


@prunes_deltas
@one_saver
@pytest.mark.parametrize("keeps_state", [None, True])
def test_a_subgraph_that_is_paused_goes_on_after_pruning(backend, keeps_state):
    inner, seen = graph_on(keeps_state, add, ask), []

    def call(state):
        seen.append(inner.invoke({"to": ["often", "seldom"], "asks": state["asks"]})["seldom"])

    graph = graph_on(backend.saver, add, call)
    for asks in (False, False, True):
        backend.invoke(graph, {"to": ["seldom"], "asks": asks})
    assert sum(bool(ns) for ns, _, _ in prune(backend).kept) > 1
    assert_sound(backend)
    assert len(backend.invoke(graph, Command(resume=True))["seldom"]) == 3
    assert len(seen[-1]) == (3 if keeps_state else 1)
    assert_sound(backend)


@prunes_deltas
@one_saver
def test_the_counters_that_pruning_adds_are_on_record(backend):
    graph = turns(backend, "often", "often")  # The newest checkpoint has a snapshot.
    assert backend.sql("SELECT format FROM evidence_meta") == [(1,)]
    row = prune(backend)
    [(ns, id, _)] = row.kept
    assert row.counters == [[ns, id, "often"]]
    assert backend.sql("SELECT format FROM evidence_meta") == [(2,)]
    assert len(backend.invoke(graph, {"to": ["often"]})["often"]) == 3
    assert_sound(backend)

    counter = f"'{{{channels.DELTA_COUNTERS}, often}}'"
    for edited in (f"jsonb_set(metadata, {counter}, '[1, 0]')", f"metadata #- {counter}"):
        backend.sql(f"UPDATE checkpoints SET metadata = {edited} WHERE checkpoint_id = '{id}'")
        [problem] = backend.ledger.verify().problems
        assert f"checkpoint {id} differs" in problem.message


@prunes_deltas
@one_saver
def test_pruning_does_not_vouch_for_a_counter_that_was_there_before(backend):
    turns(backend, "often", "often")
    counter = f"'{{{channels.DELTA_COUNTERS}, other}}'"
    backend.sql(
        f"UPDATE checkpoints SET metadata = jsonb_set(metadata, {counter}, '[0, 0]') "
        "WHERE checkpoint_id = (SELECT max(checkpoint_id) FROM checkpoints)"
    )
    prune(backend)
    assert not backend.ledger.verify().ok


@one_saver
def test_a_thread_without_a_delta_channel_stays_in_format_1(backend):
    exports.Desk(backend, None).put("t")
    assert "counters" not in prune(backend).fields
    assert backend.sql("SELECT format FROM evidence_meta") == [(1,)]


@one_saver
def test_a_snapshot_that_another_worker_saved_is_not_taken_for_an_alteration(backend):
    turns(backend, "often", "often")
    turns(backend, "seldom", saver=backend.open())
    turns(backend, "seldom", saver=backend.open())
    assert_sound(backend)


@prunes_deltas
@one_saver
def test_a_snapshot_that_only_a_pruned_row_names_stays_on_record(backend, monkeypatch):
    for name in ("at_snapshot", "without_value"):  # As release 0.1.0 wrote rows.
        monkeypatch.setattr(channels, name, lambda _: set())
    monkeypatch.setattr(scratch, "LARGE", 0)
    turns(backend, "often", "often")
    turns(backend, "seldom", "often", "often", saver=backend.open())
    found = backend.ledger.verify().findings  # Loading such a checkpoint counts as an alteration.
    prune(backend)
    assert backend.sql(
        "SELECT count(*) FROM checkpoint_blobs WHERE channel = 'often' AND type <> 'empty'"
    ) == [(2,)]
    assert_sound(backend, found)
    assert backend.ledger.erase(containing=EMAIL, reason="She asked.").ok
    assert EMAIL.encode().hex() not in str(content(backend))
    assert_sound(backend, found)


@pytest.mark.skipif(not refuses, reason="LangGraph's saver prunes it from 3.3.1; see .ci/lowest")
def test_where_langgraphs_saver_refuses_a_delta_channel_nothing_is_pruned(backend):
    exports.Desk(backend, None).put("plain")
    turns(backend, "often")
    before = content(backend, "plain"), content(backend)
    with pytest.raises(NotImplementedError, match="DeltaChannel"):
        backend.call(backend.saver, "prune", ["plain", "t"])
    assert (content(backend, "plain"), content(backend)) == before
    assert backend.ledger.verify().ok
