"""What format 2 stored opens, verifies and goes on, in this release and every later one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from langgraph.types import Command

from langgraph_evidence import Ledger, Policy, ReceiptRefused, resume
from tests.format_1.app import build
from tests.format_2.make import notes
from tests.support.backend import Backend, payloads, thread
from tests.support.cli import run
from tests.support.graphs import busy_graph, stock_saver
from tests.support.stored import restore

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=["sqlite", "postgres"])
def stored(request):
    db = restore(request, STORED)
    with Backend(request.param, db, Policy.from_file(STORED / "policy.toml")) as backend:
        yield backend


def faults(stored):
    report = Ledger.open(stored.db, stored.policy).verify(
        seal=STORED / f"{stored.kind}.seal",
        seal_key=STORED / "seal-key.pub",
        archives=[STORED / f"{stored.kind}-archive"],
    )
    return report.problems + report.findings


def test_it_opens_whole_and_verifies(stored):
    ledger = stored.ledger
    assert stored.sql("SELECT format FROM evidence_meta") == [(2,)]
    assert {"archived", "cancelled", "notified"} <= {row.kind for row in ledger.rows()}
    assert faults(stored) == []
    [paid] = ledger.decisions(thread="corrected", name="refund")
    assert (paid["before_correction"]["amount"], paid["action"]["amount"]) == (900, 800)
    assert (paid["approvers"], paid["outcome"]) == (["newcomer"], "ran")
    assert [one["keys"] for one in ledger.approvers() if one["id"] == "newcomer"] == [[]]
    [rejected] = Ledger.open(STORED / f"{stored.kind}-archive").decisions(thread="archived")
    assert rejected["verdict"] == "reject"

    items, files, text = notes()
    history = list(stored.saver.list(thread("corrected")))
    kept = [saved.checkpoint["channel_values"].get("notes") for saved in history]
    assert kept == [[items, files, text.replace("ada@example.com", "[erased]")]] * 3 + [None]
    assert ledger.rebuild().ok
    assert list(stock_saver(stored).list(thread("corrected"))) == history


def test_its_threads_and_its_limits_go_on(stored):
    saver = stored.open(stored.policy, history="log", scope=("tenant",))
    graph = build(saver, paid := [])
    receipt = json.loads((STORED / f"{stored.kind}-receipt.json").read_text())
    assert resume(graph, receipt)["status"] == "approve"
    with pytest.raises(ReceiptRefused, match="already_used"):
        resume(graph, receipt)
    for amount, waits in [(30, 1), (20, 0)]:  # Of the limit of 60, 40 is used.
        given = {"amount": amount, "email": "cy@example.com"}
        assert len(payloads(graph.invoke(given, thread(f"new {amount}", tenant="north")))) == waits
    assert paid == [700, 20]
    result = busy_graph(stored.saver).invoke(Command(resume="red"), thread("nested"))
    assert (result["answer"], result["items"][0]) == ("red", "x" * 2000)
    assert faults(stored) == []


def test_its_export_verifies_with_its_own_script_and_with_todays():
    export = STORED / "export"
    own = subprocess.run([sys.executable, "-B", "verify.py"], cwd=export, capture_output=True)
    assert own.returncode == 0, own.stdout
    assert run("verify", "--export", export, "--policy", STORED / "policy.toml").code == 0
