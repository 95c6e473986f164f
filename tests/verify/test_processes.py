"""Checking a log in several processes gives the report of one, wherever it is called from."""

import sqlite3
import subprocess
import sys
from concurrent.futures import wait
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence import Ledger, Policy
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from langgraph_evidence.verify import database, processes
from tests.support import cli
from tests.support.backend import thread
from tests.support.shop import State, limited, prepare

KEY = "k" * 16


@pytest.fixture
def done_elsewhere(monkeypatch):
    """Shares even a small log, and leaves this process only the jobs that the other one failed."""
    monkeypatch.setattr(database, "BATCH_ROWS", 1)
    monkeypatch.setattr(database, "ROWS_PER_PROCESS", 1)
    monkeypatch.setattr(processes, "cores", lambda: 2)
    results, found = processes.Shared.results, []

    def idly(shared, work):
        if shared._others:
            done, _ = wait(shared._results.values(), 60)
            found.extend(each.result() is not None for each in done)
        return results(shared, work)

    monkeypatch.setattr(processes.Shared, "results", idly)
    return found


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_report_is_the_same_as_from_one_process(damaged_shop, keys, tmp_path, request):
    shop, backend = damaged_shop, damaged_shop.backend
    shop.change_policy(limited("{ max = 9 }"))
    graph = shop.refund_graph()
    for name in "abcd":
        backend.invoke(graph, {"amount": 20}, thread(name))
    shop.approve(graph, shop.ask(graph))
    shop.ledger.seal(keys.lead, tmp_path / "seal")
    backend.sql("UPDATE checkpoints SET parent_checkpoint_id = 'x' WHERE thread_id IN ('a', 'c')")
    stricter = Policy.from_text(shop.change_policy(limited("{ max = 2 }")))
    ledger, steps = Ledger.open(backend.db, stricter), []
    alone = ledger.verify(seal=tmp_path / "seal")
    # Only the passes of several threads together are over that limit.
    assert [each.thread for each in alone.findings] == ["c", "d"]
    assert [each.thread for each in alone.problems] == ["a", "c"]

    elsewhere = request.getfixturevalue("done_elsewhere")
    shared = ledger.verify(seal=tmp_path / "seal", progress=lambda *step: steps.append(step))
    assert repr(shared) == repr(alone)
    assert elsewhere == [True] * 5
    assert (len(steps), steps[-1]) == (5, (alone.counts["rows"],) * 2)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_key_in_the_environment_is_shared_and_others_stay(backend, done_elsewhere, monkeypatch):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode())
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as conn:
        savers = backend.open(serde=serde), EvidenceSqliteSaver(conn)
        for saver in savers:
            for name in "ab":
                backend.invoke(backend.chain(State, prepare, saver=saver), {}, thread(name))
        reports = [saver.ledger.verify() for saver in savers]
    assert all(report.ok and not report.findings for report in reports)
    assert done_elsewhere == []
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    assert Ledger.open(backend.db).verify() == reports[0]
    assert done_elsewhere == [True, True]


def test_the_job_of_a_process_that_dies_is_done_here():
    with processes.Shared([1, 2, 3], 1, partial(partial, sys.exit)) as shared:
        assert shared._results[0].result(60) is None
        assert list(shared.results(str)) == ["1", "2", "3"]


UNGUARDED = """
import multiprocessing, os, sys
from functools import partial
from langgraph_evidence.verify import processes

multiprocessing.current_process()._config["daemon"] = True
print("ran")
with processes.Shared([-1], 1, partial(partial, abs)) as shared:
    print(shared._results[0].result(60))
"""


def test_a_daemon_with_no_main_guard_gets_help_and_is_not_run_again(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.split() == ["ran", "1"], done.stderr


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_small_log_starts_no_process_and_only_a_terminal_gets_a_bar(backend, monkeypatch):
    for name in "ab":
        backend.invoke(backend.chain(State, prepare), {}, thread(name))
    monkeypatch.setattr(database, "BATCH_ROWS", 1)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert cli.run("verify", "--db", backend.db) == cli.Done(0, mock.ANY, "")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(
        cli.io, "StringIO", type("Tty", (cli.io.StringIO,), {"isatty": lambda _: True})
    )
    assert "Checking" in cli.run("verify", "--db", backend.db).err
