"""Closing a saver while one of its background threads still works."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from langgraph.checkpoint.base import empty_checkpoint

from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from tests.support.backend import TIMEOUT, thread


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
