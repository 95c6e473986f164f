"""A worker: how soon it acts, what it costs while idle, and how four share a backlog."""

import logging
import os
import queue
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from langgraph.graph import START, StateGraph

from langgraph_evidence import Ledger, Policy, gated_interrupt, sign
from langgraph_evidence.record.canonical import later, timestamp
from langgraph_evidence.requests import due
from langgraph_evidence.worker import Worker, agenda
from tests.benchmarks.beside import durable_cluster
from tests.benchmarks.fill import fill
from tests.support.backend import TIMEOUT, Backend, payloads, sql, thread
from tests.support.keys import Keys
from tests.support.pools import open_saver
from tests.support.shop import Effects
from tests.support.waiting import started

WORKERS = 4


def refunds(saver, pay):
    def refund(state):
        if gated_interrupt({"order": state["order"], "amount": state["amount"]}):
            pay(state["order"])

    return StateGraph(dict).add_node(refund).add_edge(START, "refund").compile(saver)


def receipt_for(graph, order, key):
    [payload] = payloads(graph.invoke({"order": order, "amount": 400}, thread(order)))
    return sign(payload, key, reason="Checked.")


def databases():
    with tempfile.TemporaryDirectory() as home:
        yield "sqlite", f"{home}/app.db", Path(home)
    with tempfile.TemporaryDirectory() as home, durable_cluster() as cluster:
        yield "postgres", cluster.url, Path(home)


@contextmanager
def running(worker):
    job = started(worker.run)
    try:
        yield
    finally:
        worker.stop()
        job.result(TIMEOUT)


def load():
    return f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"


def wake(options):
    """From the call that files a signature, on another connection, to the action."""
    for kind, db, home in databases():
        keys, paid, times = Keys(home), queue.Queue(), []
        with Backend(kind, db, Policy.from_text(keys.policy_text())) as backend:
            graph = refunds(backend.saver, lambda _, paid=paid: paid.put(time.perf_counter()))
            with running(Worker(graph)):
                ledger = Ledger.open(db)
                for number in range(5 * options.rounds):
                    receipt = receipt_for(graph, str(number), keys.lead)
                    time.sleep(random.uniform(0, 0.25))
                    start = time.perf_counter()
                    ledger.submit(receipt)
                    times.append(paid.get(timeout=TIMEOUT) - start)
        yield f"{kind}: median {median(times):.2f} s, worst {max(times):.2f} s; {load()}"


def idle(options):
    used, waiting = 20 * options.requests, options.requests
    for kind, db, home in databases():
        policy = fill(db, home / "policy.toml", used, waiting, per_thread=20)
        session = Ledger.open(db)._session
        for name in session.threads():  # `fill` records no runs, so each would seem to have died.
            session.write(name, _end)
        sql(db, "ANALYZE" if kind == "postgres" else "SELECT 1")
        recent = later(timestamp(), -2 * agenda.FULL_SWEEP_SECONDS)
        looks = {"a poll": (False, ""), "a sweep": (True, recent), "a full sweep": (True, "")}
        yield f"{kind}, with {used:,} closed and {2 * waiting:,} open requests; {load()}"
        for name, look in looks.items():
            times = []
            for _ in range(5):
                start = time.perf_counter()
                assert not session.read(due.candidates(policy, *look))
                times.append(time.perf_counter() - start)
            yield f"  {name}: {median(times) * 1000:.1f} ms"
        with Backend(kind, db, policy) as backend:
            before, start = _writes(backend), time.process_time()
            with running(Worker(refunds(backend.saver, print))):
                time.sleep(seconds := 1.2 * agenda.SWEEP_SECONDS)
            share = (time.process_time() - start) / seconds
            yield f"  {_writes(backend) - before} writes in {seconds:.0f} s, {share:.1%} of a core"


def _end(txn):
    txn.append("end", run="fill", ended="paused")
    yield from ()


def _writes(backend):
    """Postgres gives a number only to a transaction that writes."""
    if backend.is_postgres:
        return int(backend.sql("SELECT pg_snapshot_xmax(pg_current_snapshot())::text")[0][0])
    return backend.saver.conn.total_changes


@contextmanager
def _shop(db, policy, home):
    with Backend("postgres", db, Policy.from_text(policy), setup=False) as backend:
        bank = Effects(home / "bank")
        yield refunds(open_saver(backend, "pool", size=10), lambda order: bank.add("paid", order))


def _decide(db, policy, home, key, numbers):
    with _shop(db, policy, home) as graph:
        for number in numbers:
            graph.checkpointer.ledger.submit(receipt_for(graph, str(number), key))


def _work(db, policy, home):
    logging.getLogger("langgraph_evidence").setLevel("ERROR")  # Each collision is a warning.
    with _shop(db, policy, home) as graph, running(Worker(graph)):
        while not (home / "stop").exists():
            time.sleep(0.1)


def drain(options):
    total, left = options.requests, "SELECT count(*) FROM evidence_requests WHERE status <> 'used'"
    with (
        tempfile.TemporaryDirectory() as directory,
        durable_cluster() as cluster,
        Backend("postgres", cluster.url) as backend,
        ProcessPoolExecutor(WORKERS, get_context("spawn")) as pool,
    ):
        keys = Keys(home := Path(directory))
        shop = cluster.url, keys.policy_text(), home
        shares = (range(first, total, WORKERS) for first in range(WORKERS))
        for job in [pool.submit(_decide, *shop, keys.lead.path, share) for share in shares]:
            job.result()
        start, jobs = time.perf_counter(), [pool.submit(_work, *shop) for _ in range(WORKERS)]
        try:
            while backend.sql(left)[0][0] and not any(job.done() for job in jobs):
                time.sleep(0.2)
        finally:
            (home / "stop").touch()
        for job in jobs:
            job.result()
        took, paid = time.perf_counter() - start, Counter(Effects(home / "bank").of("paid"))
        yield f"{total:,} requests in {took:.0f} s, {total / took:.0f} a second; {load()}"
        yield f"{len(paid):,} paid, {sum(n > 1 for n in paid.values())} more than once"
        [(runs,)] = backend.sql("SELECT count(*) FROM evidence_rows WHERE kind = 'run'")
        listed = len(backend.ledger.attention())
        yield f"{runs - 2 * total} collisions (a second run in a thread), {listed} need attention"
        assert paid == Counter(map(str, range(total)))
