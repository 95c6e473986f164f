"""A run assumes that its own last row still ends the thread. These are the ways it can be wrong."""

import pytest

from tests.support.backend import thread
from tests.support.graphs import chat_graph, drop_triggers

pytestmark = pytest.mark.parametrize("kind", ["postgres", "async-postgres"])


def test_a_row_that_another_worker_added_is_followed_and_not_overwritten(backend):
    graph = chat_graph(backend.saver)
    backend.invoke(graph, {"messages": ["one"]})
    backend.open().ledger.hold("t", reason="Disputed.")
    backend.invoke(graph, {"messages": ["two"]})
    kinds = [row.kind for row in backend.ledger.rows("t")]
    assert kinds[kinds.index("hold") + 1] == "run"
    assert backend.ledger.verify().problems == []


def test_a_last_row_that_a_failover_lost_leaves_no_gap(backend):
    graph = chat_graph(backend.saver)
    backend.invoke(graph, {"messages": ["one"]}, thread())
    drop_triggers(backend)
    backend.sql("DELETE FROM evidence_rows WHERE kind = 'end'")
    backend.invoke(graph, {"messages": ["two"]}, thread())
    assert backend.ledger.verify().problems == []
