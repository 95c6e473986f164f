"""Closing a saver while one of its background threads still works."""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from langgraph_evidence.store.ops import COMMIT, Sql
from tests.support.backend import TIMEOUT, Backend, thread


def test_a_sqlite_connection_is_not_closed_under_a_thread_that_uses_it(sqlite_path):
    using, closed = threading.Event(), threading.Event()

    def use(saver):
        with saver._connection() as connection:
            using.set()
            closed.wait(0.2)  # It is set in time only if closing does not wait for us.
            return connection.execute("SELECT 1").fetchall()

    with ThreadPoolExecutor() as pool:
        with EvidenceSqliteSaver.from_conn_string(sqlite_path) as saver:
            used = pool.submit(use, saver)
            assert using.wait(TIMEOUT)
        closed.set()
        assert used.result() == [(1,)]


@pytest.mark.parametrize("pipeline", [False, True])
@pytest.mark.parametrize("kind", ["postgres", "async-postgres"])
def test_closing_a_postgres_saver_does_not_commit_half_a_transaction(backend, pipeline):
    """A write goes on after its caller was cancelled, and so can overlap with the closing."""
    begun = threading.Event()

    def halves():
        yield [Sql("BEGIN"), Sql("INSERT INTO evidence_policies VALUES ('first', '')")]
        begun.set()
        time.sleep(0.1)
        yield [Sql("SELECT pg_sleep(0.2)")]
        yield [Sql("INSERT INTO evidence_policies VALUES ('second', '')"), COMMIT]

    with ThreadPoolExecutor() as pool:
        with Backend(backend.kind, backend.db, None, setup=False) as other:
            writing = pool.submit(other.open(pipeline=pipeline)._db.run, halves())
            assert begun.wait(TIMEOUT)
        assert backend.sql("SELECT count(*) FROM evidence_policies") == [(2,)]
        writing.result(TIMEOUT)


def test_a_half_read_history_does_not_keep_a_sqlite_saver_open(sqlite_path):
    def leave_early():
        with EvidenceSqliteSaver.from_conn_string(sqlite_path) as saver:
            saver.put(thread(checkpoint_ns=""), empty_checkpoint(), {}, {})
            histories.append(saver.list(thread()))
            next(histories[0])

    histories = []
    closing = threading.Thread(target=leave_early, daemon=True)
    closing.start()
    closing.join(TIMEOUT)
    assert not closing.is_alive()
    with suppress(sqlite3.ProgrammingError):
        histories[0].close()
