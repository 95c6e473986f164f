"""The connections that a ledger opens for itself."""

import gc
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import pytest

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.store.backends.postgres import pool
from tests.support.backend import TIMEOUT, Backend
from tests.support.postgres import execute, free_port

OURS = "FROM pg_stat_activity WHERE application_name = 'pooled'"


@pytest.fixture
def url(postgres_url):
    with Backend("postgres", postgres_url):
        yield f"{postgres_url}&application_name=pooled"
    gc.collect()
    wait_for_connections(postgres_url, 0)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_connections(url, count):
    """The server ends a session a moment after its client does."""
    wait_until(lambda: execute(url, f"SELECT count(*) {OURS}") == [(count,)])


def new_threads(before):
    return {each for each in threading.enumerate() if "evidence-ledger" in each.name} - before


def hold(lender, count):
    with ExitStack() as stack:
        return {stack.enter_context(lender.connection()).info.backend_pid for _ in range(count)}


def test_nothing_starts_before_the_first_use_or_outlives_the_ledger(url, postgres_url):
    before = set(threading.enumerate())
    with Backend("async-postgres", url) as unused:
        assert unused.ledger
        wait_for_connections(postgres_url, 1)  # The saver's own.
        assert not new_threads(before)
    ledger = Ledger.open(url)
    assert ledger.pending() == []
    assert new_threads(before)
    del ledger
    wait_until(lambda: not new_threads(before))
    wait_for_connections(postgres_url, 0)


def test_no_caller_waits_for_another_and_few_connections_are_kept(url, postgres_url):
    lender = pool.LedgerPool(lambda: pool.connect(url))
    first = hold(lender, pool.SIZE + 2)
    assert len(first) == pool.SIZE + 2
    wait_for_connections(postgres_url, pool.SIZE)
    assert hold(lender, pool.SIZE) < first


def test_dead_connections_are_replaced_in_silence(url, postgres_url, caplog):
    lender = pool.LedgerPool(lambda: pool.connect(url))
    dead = hold(lender, pool.SIZE)
    execute(postgres_url, f"SELECT pg_terminate_backend(pid) {OURS}")
    wait_for_connections(postgres_url, 0)
    assert hold(lender, pool.SIZE).isdisjoint(dead)
    assert caplog.records == []


def test_a_failure_to_connect_is_told_at_once_and_does_not_last(url, monkeypatch, caplog):
    monkeypatch.setattr(pool, "_WAIT_SECONDS", 2 * TIMEOUT)
    where = f"postgresql://127.0.0.1:{free_port()}/app"
    lender, start = pool.LedgerPool(lambda: pool.connect(where)), time.monotonic()
    with pytest.raises(EvidenceError, match=r"cannot connect to Postgres: .*refused"):
        hold(lender, 1)
    assert time.monotonic() - start < TIMEOUT
    assert caplog.records == []
    where = url
    assert hold(lender, 1) == hold(lender, 1)


def test_a_program_that_keeps_its_ledger_exits_in_silence(url):
    program = f"from langgraph_evidence import Ledger; ledger = Ledger.open({url!r})"
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert (done.returncode, done.stderr) == (0, "")
