import shlex

import pytest

from langgraph_evidence import Ledger, Policy, sign
from langgraph_evidence.console import server
from langgraph_evidence.demo import graph, tour
from langgraph_evidence.verify.report import Report
from tests.support.cli import run
from tests.support.serving import command
from tests.support.waiting import eventually


def test_the_demo_runs_and_what_it_suggests_works(tmp_path):
    done = run("demo", "--dir", tmp_path / "new dir")
    assert (done.code, done.err, "throwaway" in done.out) == (0, "", True)
    lines = [line for line in done.out.splitlines() if line.startswith("  langgraph-evidence ")]
    tried = [run(*shlex.split(line)[1:], typed="approve\nFine.\ny\n") for line in lines]
    assert [each.code for each in tried] == [0] * len(lines)
    assert "4 signatures" in "".join(each.out for each in tried)


@pytest.mark.parametrize("name", ["policy.toml", "demo.db"])
def test_the_demo_overwrites_nothing(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("mine")
    (tmp_path / "demo-2").mkdir()
    assert run("demo").code == 0
    assert (tmp_path / name).read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} == {name, "demo-2", "demo-3"}
    assert run("verify", "--db", "demo-3/demo.db", "--policy", "demo-3/policy.toml").code == 0


def pay_twice(bank, order, amount):
    bank.paid += [(order, amount)] * (1 + (amount > 50))


def blind(ledger, thread=None):
    return Report(counts={"rows": 1, "signatures": 3})


@pytest.mark.parametrize(
    ("owner", "name", "fault", "step"),
    [
        (tour, "POLICY_TEXT", graph.POLICY_TEXT.replace("50", "500"), 2),
        (tour, "resume", lambda *args, **options: None, 4),
        (graph.Bank, "refund", pay_twice, 5),
        (tour, "POLICY_TEXT", graph.POLICY_TEXT.replace("max = 1", "max = 2"), 7),
        (tour.Ledger, "verify", blind, 10),
    ],
    ids=["no pause", "no refusal", "paid twice", "no limit", "edit unseen"],
)
def test_the_demo_never_tells_what_did_not_happen(tmp_path, monkeypatch, owner, name, fault, step):
    monkeypatch.setattr(owner, name, fault)
    done = run("demo", "--dir", tmp_path)
    assert (done.code, "THE DEMO FAILED" in done.err) == (1, True)
    assert (f"\n{step - 1}. " in done.out, f"\n{step}. " in done.out) == (True, False)


def test_serve_reopens_an_earlier_demo_with_its_worker_on_any_port(tmp_path):
    assert run("demo", "--dir", tmp_path).code == 0
    ledger, policy = Ledger.open(tmp_path / "demo.db"), tmp_path / "policy.toml"
    for order in ("order-3", "order-1042"):
        ledger.submit(sign(*ledger.pending(order), tmp_path / "demo-key", reason="Fine."))
        with command("demo", "--serve", "--dir", tmp_path, "--port", 0) as served:
            assert served.url in Policy.from_file(policy).passkeys.origins
            eventually(lambda: not ledger.ready())
        assert (served.code, served.said.count(f" for {order}.")) == (0, 1)
    assert served.said.count("The bank paid") == 1  # No ticket was opened again.
    assert len(ledger.decisions(thread="order-1057")) == 1
    assert not (tmp_path / "demo-2").exists()
    assert ledger.verify(policies=policy).ok


def test_serve_leaves_someone_elses_files_of_those_names_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "run", lambda console, listener: None)
    for name in (tour.DB, tour.POLICY, tour.KEY):
        (tmp_path / name).write_text("mine")
    assert run("demo", "--serve", "--dir", tmp_path, "--port", 0).code == 0
    assert (tmp_path / tour.POLICY).read_text() == "mine"
    assert (tmp_path / "demo-2" / tour.DB).exists()
