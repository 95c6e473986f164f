"""The savers rely on these facts about LangGraph, which are not part of its public interface."""

from typing import TypedDict

import pytest
from langgraph._internal import _constants as constants
from langgraph.graph import START, StateGraph
from langgraph.pregel._loop import is_xxh3_128_hexdigest
from langgraph.pregel._runner import CONTROL_WRITES
from langgraph.types import Send

from langgraph_evidence import EvidenceError, compat
from langgraph_evidence.checkpoint.intercept_sql import Intercepted
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from langgraph_evidence.record import channels
from tests.support.backend import thread


def test_the_names_are_langgraphs():
    assert (
        compat.RUNTIME,
        compat.TASK_ID,
        compat.DURABILITY,
        channels.NULL_TASK,
        channels.SENDS,
    ) == (
        constants.CONFIG_KEY_RUNTIME,
        constants.CONFIG_KEY_TASK_ID,
        constants.CONFIG_KEY_DURABILITY,
        constants.NULL_TASK_ID,
        constants.TASKS,
    )
    assert channels.CONTROL == CONTROL_WRITES


@pytest.mark.parametrize("key", ["a" * 32, "A" * 32, "a" * 31, "g" * 32, "type"])
def test_we_know_an_interrupt_id_as_langgraph_does(key):
    assert compat.is_resume_map({key: 1}) == is_xxh3_128_hexdigest(key)


def test_next_nodes_are_the_ones_that_langgraph_runs():
    class State(TypedDict, total=False):
        n: int

    builder = StateGraph(State)
    for name in ("a", "b", "c", "sent", "joined"):
        builder.add_node(name, lambda _: {})
    builder.add_edge(START, "a").add_edge(START, "b").add_edge("b", "c")
    builder.add_conditional_edges("a", lambda _: Send("sent", {})).add_edge(["a", "c"], "joined")
    with EvidenceSqliteSaver.from_conn_string(":memory:") as saver:
        graph = builder.compile(checkpointer=saver)
        graph.invoke({"n": 1}, thread())
        theirs = [set(state.next) - {START} for state in graph.get_state_history(thread())]
        checkpoints = [row for row in saver.ledger.rows() if row.kind == "checkpoint"]
    assert [set(row.fields.get("next", ())) for row in checkpoints] == theirs[::-1]


def test_a_statement_that_the_log_cannot_follow_is_refused():
    with pytest.raises(EvidenceError, match="cannot be recorded"):
        Intercepted(None).execute("INSERT INTO transcripts (thread_id) VALUES (?)", ["t"])
