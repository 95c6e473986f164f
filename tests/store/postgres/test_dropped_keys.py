"""Postgres still loads the blob of a key that the application's state no longer has."""

from typing import Annotated, TypedDict
from unittest import mock

import pytest
from langgraph.channels import EphemeralValue
from langgraph.graph import END, START, StateGraph

from langgraph_evidence.record import channels
from langgraph_evidence.store.langgraph_tables import LangGraphTables
from tests.support.backend import thread

pytestmark = pytest.mark.parametrize("kind", ["postgres"])


class Old(TypedDict):
    dropped: list
    count: int


class New(TypedDict):
    count: int


def run(backend, schema, **given):
    builder = StateGraph(schema).add_node("wait", lambda state: {}).add_edge(START, "wait")
    builder.compile(checkpointer=backend.open()).invoke({"count": 1, **given}, thread())


def run_as_release_1(backend):
    """Its rows do not name such a blob."""
    with mock.patch.object(channels, "without_value", side_effect=lambda _: set()):
        run(backend, New)


def alarms(backend):
    report = backend.ledger.verify()
    return report.problems + report.findings


@pytest.mark.parametrize("history", [None, "log"])
@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("first_release", [False, True])
def test_a_key_that_is_dropped_raises_no_alarm(backend, first_release, pruned):
    run(backend, Old, dropped=["a"])
    run_as_release_1(backend) if first_release else run(backend, New)
    if pruned:
        backend.saver.prune(["t"])
        assert alarms(backend) == []
    run(backend, New)
    assert (alarms(backend), backend.ledger.rebuild().ok, alarms(backend)) == ([], True, [])


def test_a_blob_that_is_changed_under_such_a_key_and_put_back_is_found(backend):
    def store(letter):
        packed = f"decode('91a1{ord(letter):x}', 'hex')"
        backend.sql(f"UPDATE checkpoint_blobs SET blob = {packed} WHERE channel = 'dropped'")

    run(backend, Old, dropped=["a"])
    run_as_release_1(backend)
    store("b")
    run(backend, New)
    store("a")
    assert [alarm.code for alarm in alarms(backend)] == ["altered_state"]


def test_looking_for_such_keys_costs_no_query_at_each_step(backend):
    class Fleeting(New):
        once: Annotated[int, EphemeralValue]

    builder = StateGraph(Fleeting).add_node("step", lambda state: {"count": state["count"] + 1})
    builder.add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if state["count"] < 20 else END)
    real = LangGraphTables.blob
    with mock.patch.object(LangGraphTables, "blob", autospec=True, side_effect=real) as asked:
        builder.compile(checkpointer=backend.saver).invoke({"count": 0, "once": 1}, thread())
    assert asked.call_count == 0
