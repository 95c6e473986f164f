"""Ours beside the stock saver and the peer, taking turns round by round."""

import json
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec
from statistics import median

from tests.support.postgres import Cluster, fresh_schema
from tests.support.proxy import Proxy

JOBS = ("counter", "growing", "chat")


def durable_cluster():
    return Cluster(fsync="on", full_page_writes="on", autovacuum="on")


def compare(jobs, rounds, database, peer=True):
    """Median seconds, and the median over rounds of each one's ratio to the stock saver."""
    names = ["stock", "ours", *["peer"] * (peer and find_spec("langgraph_ledger") is not None)]
    if peer and "peer" not in names:
        yield "the peer is not measured: pip install langgraph-ledger==0.3.0"
    with ExitStack() as stack:
        workers = {}
        for name in names:
            command = [sys.executable, "-m", "tests.benchmarks.contender", name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers[name] = stack.enter_context(subprocess.Popen(command, **pipes))

        def run(name, job):
            with database() as url:
                print(json.dumps([job, url]), file=workers[name].stdin, flush=True)
                return float(workers[name].stdout.readline())

        for job in jobs:
            times = []
            for turn in range(rounds + 1):
                order = names[turn % len(names) :] + names[: turn % len(names)]
                times.append({name: run(name, job) for name in order})
            del times[0]  # It warms up.
            yield f"{job:9}" + "  ".join(
                f"{name} {median(each[name] for each in times):.3f} s "
                f"({median(each[name] / each['stock'] for each in times):.2f}x)"
                for name in names
            )


def sqlite(options):
    yield from compare(JOBS, options.rounds, nullcontext)


def postgres(options):
    with durable_cluster() as cluster:
        yield from compare(JOBS, options.rounds, lambda: fresh_schema(cluster.url))


def pool(options):
    with durable_cluster() as cluster, Proxy(cluster.url, delay=0.002) as proxy:
        rounds = max(options.rounds // 3, 1)
        yield from compare(["pooled"], rounds, lambda: fresh_schema(proxy.url), peer=False)
