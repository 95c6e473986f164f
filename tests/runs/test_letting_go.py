"""A run that is left, cancelled or stalled ends, and lets go of its thread."""

import asyncio
import gc
import threading

import pytest
from langgraph.graph import START, StateGraph

from langgraph_evidence import ReceiptRefused, gated_interrupt
from langgraph_evidence.store import collector, lease
from langgraph_evidence.store.ops import ask
from tests.support.backend import TIMEOUT, payloads, saver_class, thread
from tests.support.shop import State, prepare
from tests.support.waiting import eventually, started

SYNC = pytest.mark.parametrize("kind", ["sqlite", "postgres"])


def read_until(backend, graph, given, stop, **options):
    """The chunk at which a reader stops, and a function to close its stream with."""
    if not backend.is_async:
        stream = graph.stream(given, thread(), **options)
        return next(filter(stop, stream)), stream.close
    stream = graph.astream(given, thread(), **options)

    async def read():
        async for chunk in stream:
            if stop(chunk):
                return chunk

    async def close():
        await stream.aclose()

    return backend.wait(read()), lambda: backend.wait(close())


async def never_reached(state):
    """With a step still to come, a stream is left before LangGraph has made its last saves."""
    raise AssertionError


def until(backend):
    return backend.sql("SELECT lease_until FROM evidence_threads")[0][0]


def lapsed(backend):
    return until(backend) < lease._after(0)


@SYNC
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_stream_that_is_collected_inside_a_transaction_ends(backend, durability):
    graph = backend.chain(State, prepare, never_reached)
    cycle = [graph.stream({"amount": 1}, thread(), durability=durability)]
    next(cycle[0])
    cycle.append(cycle)
    held = [cycle]
    del cycle

    def collect(txn):
        yield from ask("SELECT 1")
        held.clear()
        gc.collect()
        txn.append("deleted")

    started(backend.ledger._session.write, "other", collect).result(TIMEOUT)
    eventually(lambda: "end" in [row.kind for row in backend.ledger.rows("t")])
    assert backend.get_state(graph).values == {"amount": 1, "status": "prepared"}
    assert backend.ledger.verify().problems == []


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize("guard", ["log", "driver"])
def test_a_stream_that_is_collected_under_a_small_lock_ends(backend, guard):
    session = backend.ledger._session
    cycle = [backend.chain(State, prepare, never_reached).stream({}, thread(), durability="exit")]
    next(cycle[0])
    cycle.append(cycle)
    held = [cycle]
    del cycle

    def collect():
        with session.log._guard if guard == "log" else session.db._lock._guard:
            held.clear()
            gc.collect()

    started(collect).result(TIMEOUT / 4)
    eventually(lambda: "end" in [row.kind for row in backend.ledger.rows("t")])
    assert backend.ledger.state_at("t")["values"] == {"status": "prepared"}


@pytest.mark.parametrize("kind", ["async-sqlite", "async-postgres"])
def test_a_saver_that_is_closed_right_after_a_break_lets_the_run_end(shop, backend):
    async def serve():
        opening = saver_class(backend.kind).from_conn_string(backend.db, policy=backend.policy)
        async with opening as saver:
            async for chunk in shop.refund_graph(saver=saver).astream({"amount": 400}, thread()):
                if payloads(chunk):
                    break

    backend.wait(serve())
    assert ([row.ended for row in shop.rows("end")], until(backend)) == (["paused"], None)


@SYNC
def test_a_stream_can_be_closed_beside_a_half_read_history(backend):
    graph = backend.chain(State, prepare)
    stream = graph.stream({}, thread(), durability="sync", stream_mode="values")
    next(stream)
    history = backend.saver.list(thread())
    next(history)
    started(stream.close).result(TIMEOUT)
    history.close()
    eventually(lambda: "end" in [row.kind for row in backend.ledger.rows("t")])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_work_in_the_background_leaves_the_applications_sqlite_connection_alone(backend):
    backend.invoke(backend.chain(State, prepare), {})
    writer, found = backend.saver._evidence.writer, []

    def plan():
        found.extend((yield from writer.ask(ask("SELECT thread_id FROM evidence_threads"))))

    backend.saver.conn.close()
    writer.later(plan())
    collector.finish()
    assert found == [("t",)]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_stream_that_is_left_at_its_pause_can_be_resumed(shop, backend, mode):
    graph = shop.refund_graph()
    chunk, close = read_until(backend, graph, {"amount": 400}, payloads, durability=mode)
    assert shop.approve(graph, *payloads(chunk))["status"] == "paid"
    close()
    assert (shop.paid, backend.get_state(graph).next) == ([400], ())


def test_other_processes_see_that_a_stream_at_its_pause_has_let_go(shop, backend):
    _, close = read_until(backend, shop.refund_graph(), {"amount": 400}, payloads)
    first = until(backend)
    eventually(lambda: until(backend) < first)
    assert lapsed(backend)
    close()


@SYNC
def test_a_paused_run_keeps_its_thread_while_another_of_its_nodes_works(shop, backend, monkeypatch):
    monkeypatch.setattr("langgraph_evidence.runs.run.BUSY_SECONDS", 0.6)
    go = threading.Event()
    builder = StateGraph(State).add_node(backend.node(shop.refund_node())).add_edge(START, "refund")
    builder.add_node("slow", lambda _: go.wait(TIMEOUT) and None).add_edge(START, "slow")
    graph = builder.compile(backend.saver)
    graph.stream_eager = True  # Or LangGraph may hold the pause back until the slow node has ended.
    chunk, close = read_until(backend, graph, {"amount": 400}, payloads, durability="sync")
    assert shop.refused(graph, shop.sign(*payloads(chunk))).code == "busy"
    go.set()
    close()


@SYNC
def test_a_holder_that_was_kept_from_renewing_gets_a_moment_to_do_so(shop, backend):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    backend.sql(
        f"UPDATE evidence_threads SET lease = 'other 1 run', lease_until = '{lease._after(-1)}'"
    )
    resuming = started(shop.refused, graph, receipt)
    eventually(lambda: len(shop.rows("run")) == 2)  # It has made its first try.
    backend.sql("UPDATE evidence_threads SET lease_until = '9999'")
    assert (resuming.result(TIMEOUT).code, shop.paid) == ("busy", [])


@pytest.mark.parametrize("taken", [False, True])
def test_a_run_that_stood_still_goes_on_only_if_its_thread_is_still_its_own(
    shop, backend, monkeypatch, taken
):
    """Its reader stops between two steps, for longer than the lease lasts."""
    monkeypatch.setattr(lease, "SECONDS", 0.3)
    graph = shop.refund_graph()

    def stand_still(chunk):
        if chunk.get("status") == "paid" and not shop.effects.of("confirmed"):
            eventually(lambda: lapsed(backend))
            if taken:
                backend.sql("UPDATE evidence_threads SET lease = 'other 1 run'")

    async def read():
        async for chunk in graph.astream({"amount": 10}, thread(), stream_mode="values"):
            await asyncio.to_thread(stand_still, chunk)

    try:
        if backend.is_async:
            backend.wait(read())
        else:
            list(map(stand_still, graph.stream({"amount": 10}, thread(), stream_mode="values")))
    except ReceiptRefused as refusal:
        stopped = refusal.message
    else:
        stopped = ""
    assert ("another has taken its thread" in stopped) == taken
    assert shop.effects.of("confirmed") == ([] if taken else ["paid"])


@pytest.mark.parametrize("kind", ["async-sqlite", "async-postgres"])
def test_a_gate_that_outlives_its_cancelled_run_takes_no_lease(shop, backend):
    """A sync node cannot be cancelled, and its gate was waiting for another run."""
    outcome = []

    def refund(state):
        try:
            outcome.append(gated_interrupt({"amount": 10}))
        except ReceiptRefused as refusal:
            outcome.append(refusal)

    graph = StateGraph(State).add_node(refund).add_edge(START, "refund").compile(backend.saver)
    backend.invoke(backend.chain(State, prepare), {})
    backend.sql("UPDATE evidence_threads SET lease = 'other 1 run', lease_until = '9999'")

    async def cancel():
        run = asyncio.create_task(graph.ainvoke({}, thread(), durability="sync"))
        await asyncio.sleep(0.5)
        run.cancel()
        await asyncio.wait([run])

    backend.wait(cancel())
    backend.sql("UPDATE evidence_threads SET lease = NULL, lease_until = NULL")
    eventually(lambda: outcome)
    assert "was cancelled" in outcome[0].message
    assert (shop.rows("pass"), until(backend)) == ([], None)
