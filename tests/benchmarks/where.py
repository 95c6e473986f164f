"""Where the CPU time of a step or a turn goes, on SQLite in memory."""

import sqlite3
import threading
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest import mock

from langgraph_evidence.checkpoint.from_log import FromLog
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver, _Intercepted
from langgraph_evidence.record.encode import Encoder
from langgraph_evidence.runs import callbacks, serialising
from langgraph_evidence.store.log import Txn
from tests.benchmarks import history
from tests.benchmarks.contender import counter

PARTS = {
    "our transaction code": (EvidenceSqliteSaver, "put put_writes get_tuple"),
    "reading LangGraph's statements": (_Intercepted, "put put_writes"),
    "serialising state and prompts": (serialising, "dumps"),
    "LangGraph's deserialising": (FromLog, "loads_typed"),
    "encoding and hashing values": (Encoder, "checkpoint tree revise typed store"),
    "building and hashing rows": (Txn, "append"),
    "our callbacks": (
        callbacks._Follower,
        "on_chain_start on_chain_end on_llm_start on_llm_end on_tool_start on_tool_end",
    ),
}
spent, stacks = Counter(), threading.local()


def timed(part, function):
    """Each part is charged its own time, less that of the parts it calls."""

    def call(*args, **options):
        (nested := vars(stacks).setdefault("nested", [0])).append(0)
        start = time.thread_time_ns()
        try:
            return function(*args, **options)
        finally:
            took = time.thread_time_ns() - start
            spent[part(*args) if callable(part) else part] += took - nested.pop()
            nested[-1] += took

    return call


def statement(cursor, text, *_):
    if "evidence_" not in text:
        return "SQL: LangGraph's tables, begin and commit"
    return "SQL: reading the log" if "SELECT" in text else "SQL: inserting rows and values"


class Cursor(sqlite3.Cursor):
    execute = timed(statement, sqlite3.Cursor.execute)
    executemany = timed(statement, sqlite3.Cursor.executemany)


class Connection(sqlite3.Connection):
    def cursor(self):
        return super().cursor(Cursor)


def steps(new_saver):
    yield counter(new_saver())


def turns(new_saver, cold=False):
    graph = None
    for _ in range(40):
        graph = graph if graph and not cold else history.agent_on(new_saver(history="log"))
        yield partial(history.turn, graph)


JOBS = {
    "a counter's step": (steps, 200),
    "an agent's turn": (turns, 40),
    "an agent's turn on a new saver": (partial(turns, cold=True), 40),
}


def profile(options):
    with ExitStack() as stack:
        for part, (owner, names) in PARTS.items():
            for name in names.split():
                stack.enter_context(
                    mock.patch.object(owner, name, timed(part, getattr(owner, name)))
                )
        for unit, (job, count) in JOBS.items():
            best = {}
            for _ in range(options.rounds):
                conn = sqlite3.connect(":memory:", check_same_thread=False, factory=Connection)
                EvidenceSqliteSaver(conn).setup()
                spent.clear()
                total = 0
                for work in job(partial(EvidenceSqliteSaver, conn)):
                    start = time.process_time_ns()
                    work()
                    total += time.process_time_ns() - start
                spent["LangGraph, with its threads and callbacks"] = total - spent.total()
                best = {part: min(took, best.get(part, took)) for part, took in spent.items()}
            for part, took in Counter(best).most_common():
                yield f"{took / count / 1000:5.0f} microseconds in {unit}: {part}"
