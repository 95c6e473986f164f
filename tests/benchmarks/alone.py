"""What has nothing to be compared with: the log's size, a gate's time, memory, and start-up."""

import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_evidence import Policy, gated_interrupt, resume, sign
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from tests.benchmarks.beside import durable_cluster
from tests.benchmarks.contender import Steps, config, kilobyte, looping
from tests.support.backend import Backend, payloads, thread
from tests.support.keys import Keys


def apart(function, *args):
    """Call it in a new process, whose peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *args).result()


def peak_megabytes():
    # Not getrusage, whose peak a process inherits from the one that started it.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def size(options):
    """Bytes in all columns of both tables, for a superstep that adds a message of 1,000."""
    sizes = {}
    with EvidenceSqliteSaver.from_conn_string(":memory:") as saver:

        def reply(state):
            if (step := len(state["messages"])) in (168, 200, 1968, 2000):
                with saver.lock:
                    sizes[step] = _log_bytes(saver.conn)
            return {"messages": [AIMessage(kilobyte())]}

        builder = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
        builder.add_conditional_edges(
            "reply", lambda s: "reply" if len(s["messages"]) < 2001 else []
        )
        saver.setup()
        keep_one = "BEGIN DELETE FROM checkpoints WHERE checkpoint_id < NEW.checkpoint_id; END"
        saver.conn.execute(f"CREATE TRIGGER small AFTER INSERT ON checkpoints {keep_one}")
        builder.compile(checkpointer=saver).invoke({"messages": []}, config(), durability="sync")
    for step in (200, 2000):
        yield f"{(sizes[step] - sizes[step - 32]) / 32:.0f} bytes a step at step {step}"


def _log_bytes(conn):
    rows = "length(thread_id || seq || kind || time || coalesce(node, '') || body)"
    values = "length(thread_id || digest || salt || body)"
    return sum(
        conn.execute(f"SELECT sum({columns}) FROM {table}").fetchone()[0]
        for columns, table in ((rows, "evidence_rows"), (values, "evidence_values"))
    )


def gate(options):
    """Time inside `gated_interrupt`: the call that pauses plus the call that passes."""
    with tempfile.TemporaryDirectory() as directory, durable_cluster() as cluster:
        keys = Keys(Path(directory))
        policy = Policy.from_text(keys.policy_text())
        for kind, db in (("sqlite", f"{directory}/gate.db"), ("postgres", cluster.url)):
            with Backend(kind, db, policy) as backend:
                for rows in (100, 100_000):
                    took = _gate_seconds(backend, keys, rows)
                    yield f"{kind:9}{took * 1000:.1f} ms with {rows:,} rows in the thread"


def _gate_seconds(backend, keys, rows):
    spent = []

    def refund(state):
        start = time.perf_counter()
        try:
            gated_interrupt({"order": "A-1", "amount": state["count"]})
        finally:
            spent.append(time.perf_counter() - start)

    def pad(txn):
        yield from ()
        for _ in range(rows):
            txn.append("end", run="0", ended="finished")

    builder = StateGraph(Steps).add_node(refund).add_edge(START, "refund")
    graph = builder.compile(checkpointer=backend.saver)
    backend.ledger._session.write(str(rows), pad)
    for amount in range(100, 130):
        [payload] = payloads(graph.invoke({"count": amount}, thread(str(rows)), durability="sync"))
        resume(graph, sign(payload, keys.lead, reason="Fine."), durability="sync")
    return median(map(sum, zip(spent[::2], spent[1::2], strict=True)))


def memory(options):
    for served, megabytes in apart(_serve, options.threads):
        yield f"{megabytes:.1f} MB at peak after {served:,} threads"


def _serve(threads):
    peaks = []
    with (
        tempfile.TemporaryDirectory() as directory,
        EvidenceSqliteSaver.from_conn_string(f"{directory}/many.db") as saver,
    ):
        saver.conn.execute("PRAGMA synchronous = OFF")
        graph = looping(saver, 1, grow=True)
        for served in range(1, threads + 1):
            graph.invoke({"count": 0}, config(), durability="sync")
            if served in (threads // 10, threads):
                peaks.append((served, peak_megabytes()))
    return peaks


def start_up(options):
    def once():
        start = time.perf_counter()
        command = [sys.executable, "-m", "langgraph_evidence", "--help"]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    yield f"{median(once() for _ in range(options.rounds)):.2f} s"
