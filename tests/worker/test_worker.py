"""Every request ends: the worker goes on with it, or it stands in a list."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from langgraph.graph import StateGraph
from langgraph.types import interrupt
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from langgraph_evidence import EvidenceError, Ledger, Policy
from langgraph_evidence.requests import due
from langgraph_evidence.runs.plan import drive
from langgraph_evidence.runs.run import Run
from langgraph_evidence.store import metrics
from langgraph_evidence.worker import Worker, agenda, loop
from tests.support import workers
from tests.support.backend import TIMEOUT, thread
from tests.support.keys import RULES
from tests.support.shop import (
    DENYING,
    EXPIRING,
    LOOSER,
    State,
    append,
    fail_once,
    history,
    request_id,
)
from tests.support.trimming import remove
from tests.support.waiting import eventually, started

both = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
RENAMED = RULES.replace('["finance"]', '["support"]').replace("quorum = 2", "")


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(loop, "POLL_SECONDS", 0.01)


def work(shop, graph, **options):
    return shop.backend.call(Worker(graph, **options), "run_once")


def decided(shop, graph, name="t", **options):
    shop.ledger.submit(shop.sign(payload := shop.ask(graph, config=thread(name)), **options))
    return payload


def whys(shop):
    return [(item["thread"], item["why"]) for item in shop.ledger.attention()]


def rows(shop):
    return len(list(shop.ledger.rows()))


@contextmanager
def serving(worker):
    running = started(worker.run)
    try:
        yield worker
    finally:
        worker.stop()
        running.result(TIMEOUT)


def test_decided_threads_go_on_once_and_an_idle_worker_writes_nothing(shop):
    graph = shop.refund_graph()
    decided(shop, graph, "yes"), decided(shop, graph, "no", verdict="reject")
    shop.ledger.cancel(request_id(shop.ask(graph, config=thread("gone"))), actor="a", reason="b")
    shop.ask(graph, config=thread("waits"))
    ended = {name: state["status"] for name, state in work(shop, graph).items()}
    assert (ended, shop.paid) == ({"yes": "paid", "no": "reject", "gone": "cancelled"}, [400])
    before = rows(shop)
    assert (work(shop, graph), rows(shop), whys(shop)) == ({}, before, [])


def test_threads_go_on_side_by_side(shop, backend):
    barrier, together = threading.Barrier(3, timeout=TIMEOUT), asyncio.Barrier(3)

    async def refund(state):
        if await backend.gate({"amount": state["amount"]}):
            await together.wait() if backend.is_async else barrier.wait()

    graph = backend.chain(State, refund)
    for name in "abc":
        decided(shop, graph, name)
    assert sorted(work(shop, graph, concurrency=3)) == ["a", "b", "c"]


@both
def test_workers_that_race_pay_each_thread_once(shop, backend):
    graphs = [shop.refund_graph(saver=backend.open(backend.policy)) for _ in range(3)]
    for number in range(6):
        decided(shop, graphs[0], str(number))
    with ThreadPoolExecutor() as pool:
        done = [name for result in pool.map(lambda g: work(shop, g), graphs) for name in result]
    assert (sorted(done), len(shop.paid), whys(shop)) == ([*"012345"], 6, [])
    assert len(shop.effects.of("confirmed")) == 6


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_action_under_way_is_not_in_doubt_and_no_other_worker_takes_it(shop, backend):
    entered, finish, first, seen = threading.Event(), threading.Event(), [], []
    graph = shop.refund_graph(lambda: (entered.set(), finish.wait(TIMEOUT)))
    other = shop.refund_graph(saver=backend.open(backend.policy))

    def overtake(_):
        first.append(started(work, shop, graph))
        assert entered.wait(TIMEOUT)
        before = rows(shop)
        seen.extend((whys(shop), work(shop, other), rows(shop) - before))

    decided(shop, graph)
    try:
        assert work(shop, other, options_for=overtake) == {}
    finally:
        finish.set()
    assert (seen, first[0].result(TIMEOUT)["t"]["status"]) == ([[], {}, 0], "paid")
    assert [row.code for row in shop.rows("refused")] == ["busy"]
    assert (shop.paid, shop.ledger.pending(), whys(shop)) == ([400], [], [])


@both
@pytest.mark.parametrize("rule", [EXPIRING, DENYING])
def test_an_expired_request_ends_as_its_rule_says(shop, let_pass, rule):
    shop.change_policy(rule)
    shop.ask(graph := shop.refund_graph())
    assert whys(shop) == []
    let_pass(hours=2)
    assert whys(shop) == [("t", "expired")]
    state = work(shop, graph)["t"]
    if rule == DENYING:
        assert (state["status"], shop.ledger.pending()) == ("expired", [])
    else:
        assert history(shop.waiting()) == ["expired"]
    assert (whys(shop), shop.paid, work(shop, graph)) == ([], [], {})


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_running_worker_ends_a_request_that_expires_after_it_has_looked(shop, let_pass):
    shop.change_policy(DENYING)
    shop.ask(graph := shop.refund_graph())
    shop.change_policy(DENYING, LOOSER)  # Another rule, so that it looks and finds nothing to do.
    with serving(Worker(graph)) as worker:
        eventually(lambda: worker._agenda._resting)
        let_pass(hours=2)
        eventually(lambda: shop.effects.of("confirmed"))
    assert shop.effects.of("confirmed") == ["expired"]


@both
def test_33_a_request_whose_rule_moved_is_replaced_before_anyone_signs(shop, keys):
    old = shop.ask(graph := shop.refund_graph())
    shop.change_policy(LOOSER)  # Another rule.
    assert work(shop, graph) == {}
    shop.change_policy(rules=RENAMED)
    work(shop, graph)
    new = shop.waiting()
    assert (new["request"]["rule"]["roles"], work(shop, graph)) == (["support"], {})
    assert request_id(new) != request_id(old)
    assert shop.approve(graph, new, keys.support)["status"] == "paid"


@both
def test_33_a_request_is_replaced_when_its_role_is_renamed_and_when_that_is_undone(shop):
    shop.ask(graph := shop.refund_graph())
    for role in ("treasury", "finance"):
        shop.change_policy(('["finance"]', f'["{role}"]'))
        work(shop, graph)
        assert (shop.waiting()["request"]["rule"]["roles"], work(shop, graph)) == ([role], {})
    assert shop.approve(graph, shop.waiting())["status"] == "paid"


@both
def test_a_request_that_is_held_after_a_no_is_not_woken_again_and_again(shop):
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph, 80), verdict="reject"))
    shop.ask(graph, 80)
    shop.change_policy(LOOSER)
    work(shop, graph)
    before = rows(shop)
    assert (work(shop, graph), rows(shop), shop.paid, whys(shop)) == ({}, before, [], [])


@pytest.mark.parametrize("idempotent", [False, True])
def test_34_a_pass_that_failed_is_listed_at_once_and_brought_back(shop, idempotent):
    graph = shop.refund_graph(fail_once(), idempotent=idempotent)
    decided(shop, graph)
    assert (work(shop, graph), whys(shop)) == ({}, [("t", "in_doubt")])
    assert "the line dropped" in shop.ledger.attention()[0]["message"]
    state = work(shop, graph)["t"]
    if idempotent:
        assert (state["status"], len(set(shop.effects.of("key")))) == ("paid", 1)
    else:
        assert (history(shop.waiting()), shop.paid) == (["in_doubt"], [400])
    assert whys(shop) == []


@both
def test_a_later_node_that_failed_goes_on_without_a_second_payment(shop, backend):
    fail = fail_once()

    async def confirm(state):
        fail()
        return {"note": "confirmed"}

    graph = backend.chain(State, shop.refund_node(), confirm)
    decided(shop, graph)
    assert (work(shop, graph), whys(shop)) == ({}, [("t", "failing")])
    assert (work(shop, graph)["t"]["note"], shop.paid, whys(shop)) == ("confirmed", [400], [])


@both
def test_a_thread_that_keeps_failing_backs_off_and_spoils_no_other(shop, let_pass):
    graph, tries = shop.refund_graph(), []

    def options_for(payload):
        if payload["request"]["thread"] == "bad" and len(tries) < 3:
            tries.append(1)
            raise LookupError("no such tenant")

    decided(shop, graph, "bad"), decided(shop, graph, "good")
    assert list(work(shop, graph, options_for=options_for)) == ["good"]
    work(shop, graph, options_for=options_for)
    before = rows(shop)
    let_pass(seconds=-30)  # So that a slow machine does not outlast the delay.
    for _ in range(3):
        work(shop, graph, options_for=options_for)
    assert (len(tries), rows(shop), whys(shop)) == (2, before, [("bad", "failing")])
    for minutes in (1, 2):
        let_pass(minutes=minutes)
        work(shop, graph, options_for=options_for)
    assert (len(shop.paid), whys(shop)) == (2, [])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_the_delay_of_a_failing_thread_doubles_up_to_an_hour(shop, let_pass, monkeypatch):
    monkeypatch.setattr(due, "FIRST_DELAY", 20 * 60)
    graph, tried = shop.refund_graph(), []
    decided(shop, graph)
    for minutes in (0, 1, 16, 26, 61, 71, 126, 136):
        let_pass(minutes=minutes)
        work(shop, graph, options_for=lambda _, now=minutes: tried.append(now) or 1 / 0)
    assert tried == [0, 1, 26, 71, 136]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_workers_runs_are_counted_by_their_cause(shop, monkeypatch):
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    api = SimpleNamespace(get_meter=provider.get_meter, Observation=Observation)
    monkeypatch.setattr(metrics, "_otel", metrics._Instruments(api))
    graph = shop.refund_graph(fail_once())
    for name in "abc":
        decided(shop, graph, name)
    for _ in range(3):
        work(shop, graph, concurrency=1)
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    [runs] = [metric.data for metric in scope.metrics if metric.name == "evidence.worker.runs"]
    counted = {point.attributes["why"]: point.value for point in runs.data_points}
    assert counted == {"decided": 2, "failed": 1, "in_doubt": 1}


@both
def test_a_node_that_raises_its_rejection_is_not_run_again(shop, backend):
    pay = shop.gated_payment()

    async def refund(state):
        await pay(state["amount"])

    decided(shop, graph := backend.chain(State, refund), verdict="reject")
    work(shop, graph)
    before = rows(shop)
    assert (work(shop, graph), rows(shop), whys(shop)) == ({}, before, [])


@both
@pytest.mark.parametrize("how", ["edited", "erased"])
def test_a_thread_in_doubt_that_someone_has_changed_is_left_to_a_person(shop, how):
    graph = shop.refund_graph(fail_once())
    shop.ledger.submit(shop.sign(shop.pause(graph, {"amount": 400, "note": "Call Ada Lovelace."})))
    work(shop, graph)
    if how == "edited":
        shop.edit(graph, {"amount": 40}, as_node="prepare")
    else:
        shop.ledger.erase(thread="t", containing="Ada Lovelace", reason="Asked to.")
    assert (work(shop, graph), shop.paid, whys(shop)) == ({}, [400], [("t", "in_doubt")])


@both
def test_an_action_that_a_looser_rule_let_through_is_listed_if_it_fails(shop):
    shop.ask(graph := shop.refund_graph(fail_once()), 80)
    shop.change_policy(LOOSER)
    work(shop, graph)
    assert (work(shop, graph), shop.paid, whys(shop)) == ({}, [80], [("t", "in_doubt")])
    shop.backend.invoke(graph, {"amount": 1})
    assert whys(shop) == []


@both
def test_a_worker_with_an_earlier_policy_loosens_no_request(shop):
    shop.change_policy(LOOSER)
    shop.backend.invoke(graph := shop.refund_graph(), {"amount": 1}, thread("before"))
    shop.change_policy()
    shop.ask(graph, 80)
    shop.change_policy(LOOSER)
    assert (work(shop, graph), shop.paid, len(shop.ledger.pending())) == ({}, [1], 1)


@both
def test_a_thread_that_vanishes_as_it_is_woken_is_not_started_empty(shop, backend, monkeypatch):
    def begin(run, usual=Run.begin):
        yield from usual(run)
        remove(backend, "t")

    decided(shop, graph := shop.refund_graph())
    monkeypatch.setattr(Run, "begin", begin)
    assert (work(shop, graph), backend.sql("SELECT 1 FROM checkpoints")) == ({}, [])
    assert shop.ledger.rebuild().ok


@both
def test_a_decision_that_no_worker_takes_needs_attention(shop, let_pass):
    decided(shop, shop.refund_graph())
    assert whys(shop) == []
    let_pass(minutes=11)
    assert whys(shop) == [("t", "stranded")]


@both
@pytest.mark.parametrize("then", ["asks again", "is deleted", "is edited to its end"])
def test_a_thread_that_lost_its_request_is_listed_and_not_run(shop, backend, let_pass, then):
    shop.ask(graph := shop.refund_graph())
    shop.edit(graph, {"status": "skipped"}, as_node="refund")
    assert whys(shop) == []  # Its editor may be about to run it.
    let_pass(minutes=2)
    assert (work(shop, graph), whys(shop)) == ({}, [("t", "stranded")])
    if then == "asks again":
        shop.ask(graph)
    elif then == "is deleted":
        backend.call(backend.saver, "delete_thread", "t")
    else:
        shop.edit(graph, {"note": "by hand"}, as_node="confirm")
    let_pass(minutes=4)
    assert whys(shop) == []


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_thread_that_new_input_took_to_a_question_is_not_listed(shop, backend, let_pass):
    refund = shop.refund_node(name="refund")

    async def route(state):
        return await refund(state) if state["amount"] else interrupt("How much?")

    shop.ask(graph := backend.chain(State, route))
    backend.invoke(graph, {"amount": 0})
    let_pass(minutes=2)
    assert (len(shop.rows("withdrawn")), whys(shop)) == (1, [])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_running_worker_finds_a_run_that_failed_elsewhere(shop, monkeypatch):
    monkeypatch.setattr(agenda, "SWEEP_SECONDS", 0)
    graph = shop.refund_graph(fail_once(), idempotent=True)
    receipt, worker = shop.sign(shop.ask(graph)), Worker(graph)
    drive(worker._refresh())  # Its first sweep is a full one.
    with pytest.raises(ConnectionError):
        shop.answer(graph, receipt)
    running = started(worker.run)
    try:
        eventually(lambda: shop.effects.of("confirmed"))
    finally:
        worker.stop()
    running.result(TIMEOUT)


@both
def test_a_late_last_row_of_the_run_that_asked_hides_no_dead_run(shop, backend, policy_file):
    graph = shop.refund_graph(idempotent=True)
    receipt = shop.sign(shop.ask(graph))
    workers.die_after_paying(workers.address(shop, policy_file), receipt, idempotent=True)
    append(shop, None, "end", run=shop.rows("run")[0].run, ended="paused")
    assert whys(shop) == [("t", "in_doubt")]
    assert work(shop, graph)["t"]["status"] == "paid"


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_thread_that_kills_its_workers_backs_off(shop, policy_file, let_pass):
    graph = shop.refund_graph(idempotent=True)
    receipt = shop.sign(shop.ask(graph))
    shop.ledger.submit(receipt)
    for _ in range(2):
        workers.die_after_paying(workers.address(shop, policy_file), receipt, idempotent=True)
    let_pass(seconds=-30)
    assert (work(shop, graph), whys(shop)) == ({}, [("t", "in_doubt")])
    let_pass(minutes=1)
    assert work(shop, graph)["t"]["status"] == "paid"


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_signature_goes_before_the_requests_under_a_changed_policy(shop):
    graph, order = shop.refund_graph(), []
    for name in "abcde":
        shop.ask(graph, config=thread(name))
    shop.change_policy(EXPIRING)
    decided(shop, graph, "signed")
    work(shop, graph, concurrency=1, options_for=lambda p: order.append(p["request"]["thread"]))
    assert (order[0], len(order)) == ("signed", 6)


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_worker_whose_only_connection_is_gone_stops_and_says_why(shop, backend):
    saver = backend.open(backend.policy)
    graph = shop.refund_graph(saver=saver)
    decided(shop, graph)
    running = started(Worker(graph).run)
    eventually(lambda: shop.effects.of("confirmed"))
    backend.sql(f"SELECT pg_terminate_backend({saver.conn.info.backend_pid})")
    with pytest.raises(EvidenceError, match="connection is closed"):
        running.result(TIMEOUT)


@both
def test_the_policy_file_is_followed_and_the_last_good_one_kept(shop, keys, policy_file, caplog):
    shop.ask(graph := shop.refund_graph(), 80)
    worker, first = Worker(graph, policy_file=policy_file), Policy.from_file(policy_file)
    for broken in ("", "[[rules"):
        policy_file.write_text(broken)
        assert (shop.backend.call(worker, "run_once"), graph.checkpointer.policy) == ({}, first)
    assert caplog.text.count("keeping the last good policy") == 2
    policy_file.write_text(keys.policy_text().replace(*LOOSER))
    assert shop.backend.call(worker, "run_once")["t"]["status"] == "paid"


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_running_worker_follows_the_policy_file(shop, keys, policy_file):
    shop.ask(graph := shop.refund_graph(), 80)
    with serving(Worker(graph, policy_file=policy_file)):
        decided(shop, graph, "first")
        eventually(lambda: shop.paid == [400])
        policy_file.write_text(keys.policy_text().replace(*LOOSER))
        eventually(lambda: shop.paid == [400, 80])


@both
@pytest.mark.parametrize("why", ["failing", "stranded"])
def test_a_request_that_cannot_be_replaced_is_listed_and_its_new_roles_are_told(shop, backend, why):
    async def refund(state):
        if shop.policy_changed:
            raise ConnectionError("no prices")
        await backend.gate(state)

    def graph(node):
        builder = StateGraph(State).add_node(node, backend.node(refund)).set_entry_point(node)
        return builder.compile(backend.saver, name="refunds")

    shop.ask(graph("refund"))
    shop.change_policy(rules=RENAMED)
    events = []
    work(shop, graph("refund" if why == "failing" else "pay"), notify={"support": [events.append]})
    assert whys(shop) == [("t", why)]
    assert [item["why"] for item in Ledger.open(backend.db).attention()] == [why]
    assert [event["why"] for event in events] == [why]
    shop.change_policy()  # The deploy is rolled back.
    shop.policy_changed = False
    assert list(work(shop, graph("refund"))) == ["t"]
    assert whys(shop) == Ledger.open(backend.db).attention() == []
    assert work(shop, graph("refund")) == {}


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_worker_that_another_beat_to_a_replacement_records_no_failure(shop):
    def overtake(_):
        work(shop, graph)

    shop.ask(graph := shop.refund_graph())
    shop.change_policy(rules=RENAMED)
    assert work(shop, graph, options_for=overtake) == {}
    assert [row.code for row in shop.rows("refused")] == ["rule_changed"]


@pytest.mark.parametrize("kind", ["async-sqlite"])
@pytest.mark.parametrize("method", ["arun", "arun_once"])
def test_cancelling_again_and_again_lets_the_action_finish(shop, backend, method):
    async def refund(state):
        if await backend.gate(state):
            for _ in range(5):
                running[0].cancel()
                await asyncio.sleep(0.01)
            shop.effects.add("paid", state["amount"])

    async def serve():
        running.append(asyncio.create_task(getattr(Worker(graph), method)()))
        await asyncio.wait(running)
        return running[0].cancelled(), shop.paid

    graph, running = backend.chain(State, refund), []
    decided(shop, graph)
    assert (backend.wait(serve()), whys(shop)) == ((True, [400]), [])


def test_a_running_worker_acts_on_a_signature_while_another_action_is_slow(shop, backend):
    entered, finish = threading.Event(), threading.Event()

    async def refund(state):
        if await backend.gate({"amount": state["amount"]}):
            if state["amount"] == 999:
                entered.set()
                await asyncio.to_thread(finish.wait, TIMEOUT) if backend.is_async else finish.wait(
                    TIMEOUT
                )
            shop.effects.add("paid", state["amount"])

    worker = Worker(graph := backend.chain(State, refund))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(backend.call, worker, "run")
        try:
            shop.ledger.submit(shop.sign(shop.ask(graph, 999, thread("slow"))))
            assert entered.wait(TIMEOUT)
            decided(shop, graph)
            eventually(lambda: shop.paid == [400])
        finally:
            worker.stop()
            finish.set()
        running.result(TIMEOUT)
    assert shop.paid == [400, 999]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_sigterm_lets_the_run_that_has_begun_finish_and_begins_no_other(shop):
    usual = signal.getsignal(signal.SIGTERM)

    def terminate():
        os.kill(os.getpid(), signal.SIGTERM)
        eventually(lambda: signal.getsignal(signal.SIGTERM) == usual)

    graph = shop.refund_graph(terminate)
    decided(shop, graph, "a"), decided(shop, graph, "b")
    Worker(graph, concurrency=1).run()
    assert (shop.effects.of("confirmed"), len(shop.ledger.ready()), whys(shop)) == (["paid"], 1, [])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_wrong_use_is_named(shop, backend, tmp_path):
    graph = shop.refund_graph()
    for graphs, options in (([], {}), ([[graph]], {}), ([graph], {"concurrency": 0})):
        with pytest.raises(EvidenceError, match=r"compiled graphs|concurrency"):
            Worker(*graphs, **options)
    elsewhere = backend.open(backend.policy, db=str(tmp_path / "other.db"), setup=True)
    with pytest.raises(EvidenceError, match="different databases"):
        Worker(graph, shop.refund_graph(saver=elsewhere)).run_once()
    other = backend.open(Policy.from_text(shop.keys.policy_text(RENAMED)))
    with pytest.raises(EvidenceError, match="different policies"):
        Worker(graph, shop.refund_graph(saver=other)).run_once()
    (tmp_path / "empty.toml").touch()
    with pytest.raises(EvidenceError, match="has no rules"), pytest.warns(match="is empty"):
        Worker(graph, policy_file=tmp_path / "empty.toml")
