"""One large thread: the peak memory of `verify` and `erase`, and how long other writers wait."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypedDict
from uuid import uuid4

from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import END, START, StateGraph

from langgraph_evidence import Ledger
from langgraph_evidence.runs import state_rows
from tests.benchmarks.alone import apart, peak_megabytes
from tests.support.backend import Backend, sql, thread
from tests.support.erasing import EMAIL
from tests.support.postgres import Cluster, fresh_schema

JOBS = {
    "verify": lambda ledger: ledger.verify(),
    "erase a text": lambda ledger: ledger.erase(containing=EMAIL, reason="Asked."),
    "verify after it": lambda ledger: ledger.verify(),
    "erase the thread": lambda ledger: ledger.erase(thread="large", reason="Asked."),
}


class State(TypedDict, total=False):
    image: str
    email: str
    n: int


def counter(saver, steps, change=dict):
    builder = StateGraph(State).add_node("step", lambda state: {"n": state["n"] + 1, **change()})
    builder.add_conditional_edges("step", lambda state: "step" if state["n"] < steps else END)
    return builder.add_edge(START, "step").compile(saver)


def image():
    return {"image": os.urandom(1_500_000).hex()}


def fill(db, steps, first=dict, change=dict):
    """The address is in the state, and so in every checkpoint."""
    with Backend("postgres" if "://" in db else "sqlite", db) as backend:
        config = thread("large") | {"recursion_limit": steps + 10}
        given = {"email": EMAIL, "n": 0, **first()}
        counter(backend.saver, steps, change).invoke(given, config, durability="sync")


def fill_long(db, steps):
    """The rows that `fill` would write, but with no graph and 500 steps to a transaction."""
    with Backend("postgres" if "://" in db else "sqlite", db) as backend:
        saver, config, versions = backend.saver, thread("large", checkpoint_ns=""), {}

    def write(txn, first):
        nonlocal config
        for step in range(first, min(first + 500, steps)):
            seen, stored = dict(versions), saver._intercepted(saver.serde)
            values = {"email": EMAIL, "n": step, "branch:to:step": None}
            version = saver.get_next_version(versions.get("n"), None)
            versions.update(new := dict.fromkeys([*values][bool(step) :], version))
            checkpoint = empty_checkpoint() | {"channel_values": values}
            checkpoint |= {"channel_versions": dict(versions), "versions_seen": {"step": seen}}
            config = stored.put(config, checkpoint, {"source": "loop", "step": step}, new)
            writes = [("n", step + 1), ("branch:to:step", None)]
            stored.put_writes(config, writes, str(uuid4()), "~__pregel_pull, step")
            yield from state_rows.add_checkpoint(txn, stored.checkpoints[0], stored.blobs, ())
            state_rows.add_writes(txn, stored.writes, None, "step")
            txn.execute(*stored.statements())

    session = Ledger.open(db)._session
    for first in range(0, steps, 500):
        session.write("large", partial(write, first=first))
    if "://" in db:
        sql(db, "ANALYZE")


def shapes(options):
    return {
        "3 MB kept for 100 steps": partial(fill, steps=100, first=image),
        "3 MB new in each of 100 steps": partial(fill, steps=100, change=image),
        f"{options.long:,} rows": partial(fill_long, steps=options.long // 2),
    }


@contextmanager
def empty(kind):
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as directory:
            yield f"{directory}/large.db"
    else:
        with Cluster() as cluster, fresh_schema(cluster.url) as url:
            yield url


def measured(job, db):
    ledger, start = Ledger.open(db), time.process_time()
    before, result = peak_megabytes(), JOBS[job](ledger)
    assert result.ok, result
    took = time.process_time() - start
    return f"peak {peak_megabytes():.0f} MB ({before:.0f} before), {took:.0f} s of CPU"


def memory(options):
    for kind in ("sqlite", "postgres"):
        for shape, build in shapes(options).items():
            if options.only in (name := f"{kind}, {shape}"):
                with empty(kind) as db:
                    apart(build, db)
                    yield from (f"{name}, {job}: {apart(measured, job, db)}" for job in JOBS)


def writers(options):
    for shape, build in shapes(options).items():
        if options.only not in shape:
            continue
        with empty("sqlite") as db, ThreadPoolExecutor(1) as pool:
            apart(build, db)
            with Backend("sqlite", db) as backend:
                graph, waits = counter(backend.saver, 1), []
                erasing = pool.submit(apart, measured, "erase a text", db)
                while not erasing.done():
                    start = time.perf_counter()
                    graph.invoke({"n": 0}, thread(f"other-{len(waits)}"))
                    waits.append(time.perf_counter() - start)
                    time.sleep(0.5)
            erasing.result()
            yield f"{shape}: {len(waits)} runs beside the erasure, the longest {max(waits):.1f} s"
