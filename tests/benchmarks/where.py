"""Where the CPU time of a counter's superstep goes, on SQLite in memory and in one thread."""

import sqlite3
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver, _Intercepted
from langgraph_evidence.record.encode import Encoder
from langgraph_evidence.runs import callbacks
from langgraph_evidence.store.log import Txn
from tests.benchmarks.contender import counter

PARTS = {
    "our transaction code": (EvidenceSqliteSaver, "put put_writes"),
    "stock serialising, and reading its statements": (_Intercepted, "put put_writes"),
    "encoding and hashing values": (Encoder, "checkpoint tree revise typed store"),
    "building and hashing rows": (Txn, "append"),
    "our callbacks": (callbacks._Follower, "on_chain_start on_chain_end"),
}
spent, nested = Counter(), [0]


def timed(part, function):
    """Each part is charged its own time, less that of the parts it calls."""

    def call(*args, **options):
        nested.append(0)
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
        return "SQL: the stock inserts, begin and commit"
    return "SQL: reading the head" if "SELECT" in text else "SQL: inserting rows and values"


class Cursor(sqlite3.Cursor):
    execute = timed(statement, sqlite3.Cursor.execute)
    executemany = timed(statement, sqlite3.Cursor.executemany)


class Connection(sqlite3.Connection):
    def cursor(self):
        return super().cursor(Cursor)


def at_once(executor, function, *args, **options):
    (future := Future()).set_result(function(*args, **options))
    return future


def profile(options):
    best = {}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(ThreadPoolExecutor, "submit", at_once))
        for part, (owner, names) in PARTS.items():
            for name in names.split():
                stack.enter_context(
                    mock.patch.object(owner, name, timed(part, getattr(owner, name)))
                )
        for _ in range(options.rounds):
            saver = EvidenceSqliteSaver(sqlite3.connect(":memory:", factory=Connection))
            saver.setup()
            work = timed("LangGraph, with its dispatch of callbacks", counter(saver))
            spent.clear()
            work()
            best = {part: min(took, best.get(part, took)) for part, took in spent.items()}
    for part, took in Counter(best).most_common():
        yield f"{took / 200_000:4.0f} microseconds a step: {part}"
