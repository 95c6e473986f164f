"""`langgraph-evidence worker`, on an application in a file."""

import signal
import subprocess
import sys

import pytest

from langgraph_evidence import Ledger, sign
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from tests.support import cli
from tests.support.backend import TIMEOUT, payloads, thread
from tests.support.programs import REPOSITORY
from tests.support.waiting import eventually

APP = """
import sqlite3, time
from contextlib import asynccontextmanager
from pathlib import Path
from langgraph.graph import START, StateGraph
from langgraph_evidence import gated_interrupt
from langgraph_evidence.checkpoint.sqlite import AsyncEvidenceSqliteSaver, EvidenceSqliteSaver

def refund(state, runtime):
    if gated_interrupt({"amount": state["amount"]}):
        Path("begun").touch()
        while Path("hold").exists():
            time.sleep(0.01)
        with open("paid", "a") as bank:
            print(state["amount"], runtime.context, file=bank)

builder = StateGraph(dict).add_node(refund).add_edge(START, "refund")
bare = builder.compile()

def made():
    return builder.compile(EvidenceSqliteSaver(sqlite3.connect("app.db", check_same_thread=False)))

def yielded():
    with EvidenceSqliteSaver.from_conn_string("app.db") as saver:
        yield [builder.compile(saver)]

@asynccontextmanager
async def opened():
    async with AsyncEvidenceSqliteSaver.from_conn_string("app.db") as saver:
        yield builder.compile(saver)
    Path("closed").touch()

async def broken():
    raise OSError("no database")

def options(payload):
    return {"context": payload["request"]["thread"]}
"""
MAIN = "import sys; from langgraph_evidence.cli import main; sys.exit(main())"


@pytest.fixture
def approve(tmp_path, monkeypatch, policy_file, policy, keys):
    """Ask for a refund in the application's database, and file an approval."""
    (tmp_path / "shop_app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    exec(APP, app := {})
    with EvidenceSqliteSaver.from_conn_string("app.db", policy=policy) as saver:
        saver.setup()

        def approve(name, amount=400):
            paused = app["builder"].compile(saver).invoke({"amount": amount}, thread(name))
            saver.ledger.submit(sign(*payloads(paused), keys.lead, reason="Fine."))

        yield approve
    sys.modules.pop("shop_app", None)


@pytest.mark.parametrize("source", ["made", "yielded", "opened"])
def test_once_resumes_what_is_due_and_says_so(approve, tmp_path, source):
    approve("t")
    given = ("--policy", "policy.toml", "--options-for", "shop_app.py:options")
    done = cli.run("worker", f"shop_app:{source}", "--once", *given)
    assert (done.code, done.err) == (0, "Resumed 1 thread.\n")
    assert "resumed thread 't'" in done.out
    assert (tmp_path / "paid").read_text() == "400 t\n"


def test_sigterm_lets_the_payment_finish_and_the_application_close(approve, tmp_path):
    (hold := tmp_path / "hold").touch()
    line = ["worker", "shop_app:opened", "--policy", "policy.toml", "--concurrency", "1"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {"PYTHONPATH": str(REPOSITORY)}
    with subprocess.Popen(
        [sys.executable, "-c", MAIN, *line], env=environment, **streams
    ) as worker:
        try:
            assert worker.stderr.readline() == "Working for shop_app:opened.\n"
            approve("first")
            eventually((tmp_path / "begun").exists)
            approve("second", 500)
            worker.send_signal(signal.SIGTERM)
            assert worker.stderr.readline().startswith("Stopping")
            hold.unlink()
            out, err = worker.communicate(timeout=TIMEOUT)
        finally:
            worker.kill()
    assert (worker.returncode, err, "resumed thread 'first'" in out) == (0, "Stopped.\n", True)
    assert ((tmp_path / "paid").read_text(), (tmp_path / "closed").exists()) == ("400 None\n", True)
    ledger = Ledger.open("app.db")
    assert (len(ledger.ready()), ledger.attention()) == (1, [])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name a graph"),
        ("shop_app:bare", "each with an evidence saver"),
        ("shop_app:builder", "gives a StateGraph, and not a compiled graph"),
        ("shop_app:broken", "cannot open shop_app:broken: OSError: no database"),
        ("shop_app:made", "needs a policy"),
        ("shop_app:made shop_app:opened --policy policy.toml", "needs async savers"),
        ("shop_app:made --options-for shop_app:nothing", "cannot load shop_app:nothing"),
        ("shop_app:made --options-for shop_app:bare.name", "must be a function"),
        ("shop_app:made --db app.db", "--db goes with --server"),
        ("shop_app:bare --server no-url", "name the database"),
        ("--server no-url --db app.db", "must begin with http"),
        ("--server http://localhost:port --db app.db", "URL is malformed"),
    ],
)
def test_wrong_use_is_named(approve, words, cause):
    done = cli.run("worker", "--once", *words.split())
    assert (done.code, cause in done.err) == (2, True), done.err
