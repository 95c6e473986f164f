"""What format 1 stored opens, verifies and goes on, in this release and every later one."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from langgraph.types import Command

from langgraph_evidence import Ledger, Policy, ReceiptRefused, resume, resume_ready
from langgraph_evidence.record import pointers
from tests.format_1.app import build
from tests.support.backend import Backend, thread
from tests.support.cli import run
from tests.support.graphs import busy_graph, stock_content
from tests.support.stored import restore

STORED = Path(__file__).with_name("stored")
KINDS = set(
    re.findall(
        r"\w+",
        """run end checkpoint write error pause answer adopted deleted pruned model tool request
        receipt decision reopened refused pass stopped result outcome replaced withdrawn carried
        bound erased hold unhold""",
    )
)


@pytest.fixture(params=["sqlite", "postgres"])
def stored(request):
    db = restore(request, STORED)
    with Backend(request.param, db, Policy.from_file(STORED / "policy.toml")) as backend:
        yield backend


def verified(stored):
    ledger = Ledger.open(stored.db, stored.policy)
    return ledger.verify(seal=STORED / f"{stored.kind}.seal", seal_key=STORED / "seal-key.pub")


def test_it_opens_whole_and_verifies(stored):
    ledger = stored.ledger
    assert {row.kind for row in ledger.rows()} == KINDS - (
        set() if stored.is_postgres else {"pruned"}
    )
    assert verified(stored).problems == []
    [paid] = ledger.decisions(thread="paid", name="refund", status="used")
    told = ledger.explain(paid["request"])
    assert told["chose"]["action"] == {"amount": 800, "email": None}
    assert "You handle returns." in json.dumps(told["saw"])
    assert paid["approvers"] == ["finance-deputy"]
    assert ledger.state_at("erased")["values"]["email"] == "[erased]"
    assert [hold["thread"] for hold in ledger.holds()] == ["rejected"]
    before = stock_content(stored)
    assert ledger.rebuild().ok
    assert stock_content(stored) == before


@pytest.mark.parametrize("compacted", [False, True])
def test_its_paused_threads_go_on_once(stored, compacted, monkeypatch):
    if compacted:
        monkeypatch.setattr(pointers, "LARGE", 0)
        before = list(stored.saver.list(None))
        assert stored.ledger.compact().problems == []
        assert pointers.IN_LOG in repr(stock_content(stored))
        assert list(stored.saver.list(None)) == before
    graph = build(stored.saver, paid := [])
    receipt = json.loads((STORED / f"{stored.kind}-receipt.json").read_text())
    assert resume(graph, receipt)["status"] == "approve"
    assert list(resume_ready(graph)) == ["decided"]
    with pytest.raises(ReceiptRefused, match="already_used"):
        resume(graph, receipt)
    assert paid == [700, 600]
    result = busy_graph(stored.saver).invoke(Command(resume="red"), thread("nested"))
    assert (result["answer"], result["notes"]) == ("red", ["note 1", "note 2"])
    assert verified(stored).problems == []


def test_its_export_verifies_with_its_own_script_and_with_todays():
    export = STORED / "export"
    own = subprocess.run([sys.executable, "-B", "verify.py"], cwd=export, capture_output=True)
    assert own.returncode == 0, own.stdout
    assert run("verify", "--export", export, "--policy", STORED / "policy.toml").code == 0
