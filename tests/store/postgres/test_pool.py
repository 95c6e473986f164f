"""On a pool, threads do not wait for each other."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from langgraph.graph import StateGraph

from langgraph_evidence import EvidenceError, agated_interrupt, aresume, gated_interrupt, resume
from langgraph_evidence.store.backends.postgres import locks
from tests.support.backend import TIMEOUT, payloads, thread
from tests.support.pools import open_saver
from tests.support.shop import State


def one_node(node, saver):
    builder = StateGraph(State).add_node("refund", node).set_entry_point("refund")
    return builder.compile(checkpointer=saver)


def test_a_stuck_thread_holds_one_connection_and_stops_no_other(shop, backend):
    graph = shop.refund_graph(saver=open_saver(backend, "pool", size=2))
    with ThreadPoolExecutor(4) as callers, psycopg.connect(backend.db) as holder:
        holder.execute("SELECT pg_advisory_xact_lock(%s)", [locks.key("thread stuck")])
        stuck = [
            callers.submit(shop.edit, graph, {"note": "x"}, thread("stuck"), as_node="prepare")
            for _ in range(4)
        ]
        while not holder.execute("SELECT FROM pg_locks WHERE NOT granted").fetchall():
            assert not any(edit.done() for edit in stuck)
        assert shop.approve(graph, shop.ask(graph))["status"] == "paid"
        assert not any(edit.done() for edit in stuck)
    assert all(edit.result() for edit in stuck)
    assert backend.ledger.verify().ok


@pytest.mark.parametrize("kind", ["async-postgres"])
def test_many_gated_runs_on_a_pool_of_5_with_sync_and_async_nodes(request, shop, backend):
    amounts = range(100, 300 if request.config.getoption("--all-modes") else 150)

    def refund(state):
        shop.pay(gated_interrupt({"amount": state["amount"]}))

    async def arefund(state):
        shop.pay(await agated_interrupt({"amount": state["amount"]}))

    saver = open_saver(backend, "pool", size=5)
    graphs = [one_node(refund, saver), one_node(arefund, saver)]

    async def run(amount):
        graph = graphs[amount % 4 == 0]
        [payload] = payloads(await graph.ainvoke({"amount": amount}, thread(str(amount))))
        await aresume(graph, shop.sign(payload))
        return (await graph.aget_state(thread(str(amount)))).next

    async def run_all():
        # Sync gates fill this executor, so a saver that waited for it would never finish.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        return await asyncio.gather(*map(run, amounts))

    running = asyncio.run_coroutine_threadsafe(run_all(), backend.loop)
    assert running.result(3 * TIMEOUT) == [()] * len(amounts)
    assert sorted(shop.paid) == list(amounts)
    assert backend.ledger.verify().ok


@pytest.mark.parametrize("kind", ["postgres"])
def test_more_sync_runs_than_connections_all_finish(shop, backend):
    def refund(state):
        shop.pay(gated_interrupt({"amount": state["amount"]}))

    graph = one_node(refund, open_saver(backend, "pool", size=2))

    def run(amount):
        resume(graph, shop.sign(shop.ask(graph, amount, thread(str(amount)))))

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(run, range(100, 108)))
    assert sorted(shop.paid) == list(range(100, 108))
    assert backend.ledger.verify().ok


@pytest.mark.parametrize("kind", ["async-postgres"])
@pytest.mark.parametrize("way", ["connection", "pool"])
def test_no_method_of_the_async_saver_needs_the_executor(shop, backend, way):
    class Full(ThreadPoolExecutor):
        def submit(self, *_, **__):
            raise AssertionError("the saver would wait for the executor")

    saver = open_saver(backend, way, size=1) if way == "pool" else backend.saver
    shop.ask(shop.refund_graph(saver=saver))
    backend.loop.set_default_executor(Full())
    saved = backend.call(saver, "get_tuple", thread())
    assert saved.pending_writes
    assert len(backend.call(saver, "list", thread())) == 3
    assert backend.call(saver, "get_delta_channel_history", config=thread(), channels=["amount"])
    backend.call(saver, "put_writes", saved.config, [("note", ["x"])], "task")
    backend.call(saver, "put", saved.parent_config, saved.checkpoint, saved.metadata, {})
    backend.call(saver, "prune", ["t"])
    backend.call(saver, "delete_thread", "t")
    assert backend.call(saver, "get_tuple", thread()) is None


@pytest.mark.parametrize("kind", ["async-postgres"])
def test_the_ledger_never_waits_on_the_loop_for_a_write_that_needs_the_loop(shop, backend):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))

    async def submit_during_a_write():
        write = asyncio.create_task(graph.aupdate_state(thread(), {"note": "x"}, "prepare"))
        while not backend.saver._db.busy("t"):
            await asyncio.sleep(0)
        with pytest.raises(EvidenceError, match=r"asyncio\.to_thread"):
            backend.ledger.submit(receipt)
        await asyncio.to_thread(backend.ledger.submit, receipt)
        await write

    backend.wait(submit_during_a_write())
    assert len(backend.ledger.ready()) == 1
