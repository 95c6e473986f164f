"""A client that stalls while it holds a thread's lock."""

import threading
from contextlib import closing
from functools import partial

import psycopg
import pytest
from langgraph.graph import StateGraph

from langgraph_evidence.store import lease
from langgraph_evidence.store.backends.postgres import POSTGRES, driver, locks
from langgraph_evidence.store.log import thread_lock
from tests.support.backend import TIMEOUT, thread
from tests.support.pools import WAYS, open_saver
from tests.support.shop import State, prepare
from tests.support.waiting import eventually, started

HELD = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND granted AND pid = {}"


def lock_holder(backend, mid_pipeline=False):
    """A connection that took thread t's lock under the usual limits, and then says nothing more."""
    conn = backend.enter(closing(psycopg.connect(backend.db, autocommit=True)))
    begin, take = POSTGRES.lock(thread_lock("t"))
    conn.execute(begin.text)
    if mid_pipeline:
        text = take.text.replace("?", "${}").format(1, 2, 3, 4)
        conn.pgconn.enter_pipeline_mode()
        conn.pgconn.send_query_params(text.encode(), [str(p).encode() for p in take.params])
        conn.pgconn.flush()
    else:
        driver._execute(conn, [take])
    eventually(lambda: backend.sql(HELD.format(conn.info.backend_pid)))
    return conn


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mid_pipeline", [False, True])
def test_a_stalled_transaction_is_ended_by_whoever_waits(backend, monkeypatch, way, mid_pipeline):
    graph = backend.chain(State, prepare, saver=open_saver(backend, way))
    backend.invoke(graph, {"amount": 1})
    stalled = lock_holder(backend, mid_pipeline).info.backend_pid
    assert backend.invoke(graph, {}, thread("another"))["status"] == "prepared"
    monkeypatch.setattr(lease, "SECONDS", 0.3)
    assert started(backend.invoke, graph, {"amount": 2}).result(TIMEOUT)["amount"] == 2
    assert not backend.sql(HELD.format(stalled))
    assert backend.ledger.verify().problems == []


def test_a_holder_that_works_is_left_alone_and_the_wait_ends(backend, monkeypatch):
    holder = lock_holder(backend)
    working = started(holder.execute, "SELECT pg_sleep(60)")
    monkeypatch.setattr(lease, "SECONDS", 0.3)
    with pytest.raises(psycopg.OperationalError, match="held this thread's lock for too long"):
        started(backend.call, backend.saver, "delete_thread", "t").result(TIMEOUT)
    assert backend.sql(HELD.format(holder.info.backend_pid))
    holder.cancel()
    working.exception(TIMEOUT)
    holder.rollback()
    backend.call(backend.saver, "delete_thread", "t")


def test_a_renewal_that_waits_for_one_thread_delays_no_other(shop, backend, monkeypatch):
    go, saver = threading.Event(), open_saver(backend, "pool")

    def wait(state):
        go.wait(TIMEOUT)

    def until(name):
        query = f"SELECT lease_until FROM evidence_threads WHERE thread_id = '{name}'"
        return "".join(found or "" for (found,) in backend.sql(query))

    builder = StateGraph(State).add_sequence([backend.node(shop.refund_node()), wait])
    graph = builder.set_entry_point("refund").compile(saver)
    monkeypatch.setattr(lease, "SECONDS", 1.0)
    monkeypatch.setattr(locks, "_terms", lambda count: "0")  # So that a wait lasts.
    monkeypatch.setattr(locks, "eviction", lambda batch: None)
    runs = []
    for name in ("t", "healthy"):
        runs.append(started(backend.invoke, graph, {"amount": 10}, thread(name)))
        eventually(partial(until, name))
    holder = lock_holder(backend)
    for _ in range(3):
        before = until("healthy")
        eventually(lambda before=before: until("healthy") > before)
    holder.rollback()
    go.set()
    assert [run.result(TIMEOUT)["status"] for run in runs] == ["paid", "paid"]
