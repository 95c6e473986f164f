"""What answering one of many paused `Send`s costs, beside LangGraph's saver and `interrupt()`.

    python -m tests.benchmarks.sends [--postgres] [--sends N] [--rounds N]

LangGraph runs every paused sibling again for each answer, so both costs grow with their number.
CPU time is this process's, and leaves out that of a Postgres server.
"""

import argparse
import operator
import tempfile
import time
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from statistics import median
from typing import Annotated, TypedDict

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from langgraph_evidence import Policy, gated_interrupt, sign
from tests.support.backend import Backend, payloads, thread
from tests.support.keys import Keys
from tests.support.postgres import Cluster, fresh_schema

RULES = """
[[rules]]
name = "refund"
action = "refund"
band = "halt"
roles = ["finance"]
"""


class Batch(TypedDict):
    orders: int
    paid: Annotated[list, operator.add]


def build(saver, ask):
    def refund(order):
        return {"paid": [order["order"]] if ask(order) else []}

    def fan_out(state):
        return [Send("refund", {"order": n, "amount": 400 + n}) for n in range(state["orders"])]

    builder = StateGraph(Batch).add_node(refund).add_conditional_edges(START, fan_out)
    return builder.compile(checkpointer=saver)


def log_size(backend):
    """The log's rows, and the bytes of their text and values."""
    [(rows, text)] = backend.sql("SELECT count(*), sum(length(body)) FROM evidence_rows")
    [(values,)] = backend.sql("SELECT sum(length(body)) FROM evidence_values")
    return rows, text + values


def counting(calls, owner, *names):
    """Note in `calls` each call of these methods."""

    def counted(method, *args, **options):
        calls.append(method)
        return method(*args, **options)

    for name in names:
        method = getattr(owner, name)
        setattr(owner, name, wraps(method)(partial(counted, method)))


def timed(graph, given, config):
    wall, cpu = time.perf_counter(), time.process_time()
    result = graph.invoke(given, config)
    return result, (time.perf_counter() - wall, time.process_time() - cpu)


def measure(backend, stock_saver, key, sends, rounds):
    config, start = thread("batch"), {"orders": sends}
    ours = build(backend.saver, gated_interrupt)
    asked = payloads(ours.invoke(start, config))
    by_order = {payload["request"]["action"]["order"]: payload for payload in asked}
    stock = build(stock_saver, lambda order: interrupt(by_order[order["order"]]))
    questions = stock.invoke(start, config)["__interrupt__"]
    times, (rows, size) = {"stock": [], "ours": []}, log_size(backend)
    writes = {"stock": [], "ours": []}
    counting(writes["stock"], stock_saver, "put", "put_writes")
    counting(writes["ours"], backend.ledger._session.log, "write")
    for turn in range(rounds):
        answers = {
            "stock": (stock, {questions[turn].id: True}),
            "ours": (ours, {asked[turn]["request"]["id"]: sign(asked[turn], key, reason="Fine.")}),
        }
        for name in sorted(answers, reverse=bool(turn % 2)):
            graph, answer = answers[name]
            result, took = timed(graph, Command(resume=answer), config)
            assert len(result["paid"]) == turn + 1
            times[name].append(took)
    print(f"One answer to {sends} paused Sends on {backend.kind}, median of {rounds}")
    for at, clock in enumerate(("time", "CPU")):
        theirs, own = (median(took[at] for took in times[name]) for name in ("stock", "ours"))
        print(f"{clock:5} stock {theirs:.3f} s  ours {own:.3f} s ({own / theirs:.2f}x)")
    theirs, own = (len(writes[name]) / rounds for name in ("stock", "ours"))
    print(f"transactions that may write: stock {theirs:.0f}  ours {own:.0f}")
    more_rows, more = log_size(backend)
    print(f"log   {(more_rows - rows) / rounds:.0f} rows, {(more - size) / rounds / 1000:.1f} kB")
    assert backend.ledger.verify().ok


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--postgres", action="store_true", help="use a throwaway cluster")
    parser.add_argument("--sends", type=int, default=250)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kind, stock, dbs = "sqlite", SqliteSaver, [f"{home}/ours.db", f"{home}/stock.db"]
        if options.postgres:
            url = stack.enter_context(Cluster(fsync="on", full_page_writes="on")).url
            kind, stock = "postgres", PostgresSaver
            dbs = [stack.enter_context(fresh_schema(url)) for _ in dbs]
        keys = Keys(home)
        backend = stack.enter_context(
            Backend(kind, dbs[0], Policy.from_text(keys.policy_text(RULES)))
        )
        stock_saver = stack.enter_context(stock.from_conn_string(dbs[1]))
        stock_saver.setup()
        measure(backend, stock_saver, keys.lead, options.sends, options.rounds)


if __name__ == "__main__":
    main()
