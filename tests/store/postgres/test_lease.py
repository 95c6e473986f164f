"""A thread's lease lasts while its run does, and no longer than it must."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from langgraph.graph import StateGraph

from langgraph_evidence import ReceiptRefused
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.store import lease
from tests.support.pools import open_saver
from tests.support.proxy import Proxy
from tests.support.shop import State
from tests.support.waiting import eventually


def lease_until(backend):
    return backend.sql("SELECT lease_until FROM evidence_threads")[0][0]


def lease_elsewhere(backend, seconds):
    until = timestamp(datetime.now(UTC) + timedelta(seconds=seconds))
    backend.sql(f"UPDATE evidence_threads SET lease = 'other 1 run', lease_until = '{until}'")


def test_a_worker_on_another_host_keeps_its_thread_until_its_lease_lapses(
    shop, backend, monkeypatch
):
    monkeypatch.setattr("langgraph_evidence.runs.run.BUSY_SECONDS", 0)
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    lease_elsewhere(backend, 600)
    assert shop.refused(graph, receipt).code == "busy"
    assert shop.paid == []
    monkeypatch.undo()
    lease_elsewhere(backend, -1)
    assert backend.resume_ready(graph)["t"]["status"] == "paid"
    assert shop.paid == [400]


def test_a_long_run_renews_its_lease(shop, backend, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 0.4)

    def slow(state):
        first = lease_until(backend)
        eventually(lambda: lease_until(backend) > first)
        return {"status": "renewed"}

    nodes = [("refund", backend.node(shop.refund_node())), ("slow", slow)]
    builder = StateGraph(State).add_sequence(nodes).set_entry_point("refund")
    graph = builder.compile(checkpointer=backend.saver)
    assert backend.invoke(graph, {"amount": 10})["status"] == "renewed"
    assert lease_until(backend) is None


@pytest.mark.parametrize("durability", ["sync"])
def test_a_run_whose_lease_was_taken_stores_nothing_more(shop, backend):
    graph = shop.refund_graph(lambda: lease_elsewhere(backend, 600))
    with pytest.raises(ReceiptRefused, match="another has taken its thread"):
        backend.invoke(graph, {"amount": 10})
    assert backend.get_state(graph).next == ("refund",)
    assert backend.sql("SELECT lease FROM evidence_threads") == [("other 1 run",)]


@pytest.mark.parametrize("durability", ["sync"])
def test_a_release_that_was_lost_is_made_up_for(shop, backend):
    proxy = backend.enter(Proxy(backend.db))
    saver = open_saver(backend, "pool", proxy.url, prepare_threshold=None)

    async def last(state):
        proxy.lose("commit", after=2)  # Past this task's writes and the checkpoint: the run's end.

    with pytest.raises(psycopg.OperationalError):
        backend.invoke(backend.chain(State, shop.refund_node(), last, saver=saver), {"amount": 10})
    assert shop.rows("end") == []
    eventually(lambda: lease_until(backend) is None)
