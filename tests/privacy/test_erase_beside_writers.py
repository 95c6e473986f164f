"""SQLite has one write lock. Writers wait for an erasure that is alive, but never for ever."""

import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from langgraph_evidence import Ledger
from langgraph_evidence.store.backends import sqlite_lock
from langgraph_evidence.store.backends.sqlite import SQLITE
from tests.privacy.test_erase_threads import chat
from tests.support.erasing import EMAIL, places

PATIENCE = 0.8
# Takes twice a writer's patience in its transaction, or in its VACUUM once that has the lock.
ERASER = f"""
import sqlite3, sys, time
from langgraph_evidence import Ledger
from langgraph_evidence.store.backends import sqlite_lock

db, text, slow_in = sys.argv[1:]
sqlite_lock.BEAT, pauses = 0.15, [{2 * PATIENCE}]

def authorise(action, table, _, database, __):
    place = "VACUUM" if (database or "").startswith("vacuum") else table
    if pauses and action == sqlite3.SQLITE_INSERT and place == slow_in:
        print("locked", flush=True)
        time.sleep(pauses.pop())
    return sqlite3.SQLITE_OK

def connect(*args, real=sqlite3.connect, **options):
    (conn := real(*args, **options)).set_authorizer(authorise)
    return conn

sqlite3.connect = connect
if slow_in == "checkpoints":  # Only a rebuild inserts there.
    assert Ledger.open(db).rebuild()
sys.exit(not Ledger.open(db).erase(containing=text, reason="Asked."))
"""


@pytest.fixture
def impatient(backend, monkeypatch):
    monkeypatch.setattr(sqlite_lock, "PATIENCE", PATIENCE)
    chat(backend, "t")
    conn = backend.saver.conn

    async def hurry():
        await (await conn.execute("PRAGMA busy_timeout = 50")).close()

    backend.wait(hurry()) if backend.is_async else conn.execute("PRAGMA busy_timeout = 50")
    return backend


@contextmanager
def slow_erasure(db, slow_in):
    command = [sys.executable, "-c", ERASER, db, EMAIL, slow_in]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as eraser:
        try:
            assert eraser.stdout.readline() == "locked\n"
            yield eraser
        finally:
            eraser.send_signal(signal.SIGCONT)
    assert eraser.returncode == 0


@pytest.mark.parametrize(
    ("kind", "slow_in"),
    [("sqlite", "VACUUM"), ("async-sqlite", "evidence_rows"), ("sqlite", "checkpoints")],
)
def test_a_writer_waits_out_an_erasure_or_a_rebuild_that_is_alive(impatient, slow_in):
    with slow_erasure(impatient.db, slow_in):
        assert chat(impatient, "other", "Paid.")["more"] == ["Paid."]
    assert places(impatient.db, EMAIL) == []
    assert impatient.ledger.verify().ok


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_writer_waits_while_an_erasure_waits_for_a_reader(impatient, monkeypatch):
    """To empty the WAL, the erasure holds the write lock until the last reader has left."""
    monkeypatch.setattr(sqlite_lock, "BEAT", 0.15)
    monkeypatch.setattr(SQLITE, "busy_milliseconds", int(2000 * PATIENCE))
    with closing(sqlite3.connect(impatient.db)) as reader, ThreadPoolExecutor(1) as pool:
        reader.executescript("BEGIN; SELECT * FROM checkpoints")
        erasing = pool.submit(Ledger.open(impatient.db).erase, thread="t", reason="Asked.")
        while not erasing.done():
            assert chat(impatient, "other", "Paid.")["more"] == ["Paid."]
    assert erasing.result().uncleared


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_writer_gives_up_behind_an_erasure_that_is_stopped(impatient):
    with slow_erasure(impatient.db, "evidence_rows") as eraser:
        eraser.send_signal(signal.SIGSTOP)
        with pytest.raises(sqlite3.OperationalError, match="may be stopped") as raised:
            chat(impatient, "other", "Paid.")
        assert raised.value.sqlite_errorcode == sqlite3.SQLITE_BUSY
    assert chat(impatient, "other", "Paid.")["more"] == ["Paid."]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_after_one_write_gave_up_the_next_ones_do_not_wait_all_over_again(impatient):
    tried = []
    with closing(sqlite3.connect(impatient.db)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        with pytest.raises(sqlite3.OperationalError, match="database is locked"):
            chat(impatient, "other")
        impatient.saver.conn.set_trace_callback(tried.append)
        with pytest.raises(sqlite3.OperationalError, match="database is locked"):
            impatient.ledger.hold("t", reason="Case 12.")
    assert tried.count("BEGIN IMMEDIATE") == 1
    assert impatient.saver.conn.execute("PRAGMA busy_timeout").fetchall() == [(50,)]


@pytest.mark.parametrize("kind", ["async-sqlite"])
def test_even_signs_of_life_do_not_keep_a_writer_for_ever(impatient, monkeypatch):
    monkeypatch.setattr(sqlite_lock, "LONGEST", 0.2)
    with closing(sqlite3.connect(impatient.db)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        with pytest.raises(sqlite3.OperationalError, match="has kept it busy"):
            chat(impatient, "other")
