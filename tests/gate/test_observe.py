"""`observe = true` lets everything through, and says so wherever the decision is shown."""

from dataclasses import replace

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from langgraph_evidence import Policy
from langgraph_evidence.worker import Worker
from tests.support.backend import thread
from tests.support.cli import run
from tests.support.office import office as office
from tests.support.shop import EXPIRING, State, history, limited

pytestmark = [
    pytest.mark.parametrize("kind", ["sqlite", "async-postgres"]),
    pytest.mark.filterwarnings("ignore:observe is on"),
]
OBSERVE = ("personal = ", "observe = true\npersonal = ")


def test_nothing_waits_or_is_denied_and_each_decision_says_what_would_have(shop, keys):
    policy = shop.change_policy(OBSERVE, limited('{ sum = "amount", max = 30 }'))
    asked = [("refund", 20), ("refund", 20), ("refund", 400), ("refund", "lots")]
    for number, (name, value) in enumerate([*asked, ("notify", 1), ("wire", 2)]):
        shop.backend.invoke(shop.refund_graph(name=name), {"amount": value}, thread(str(number)))
    would = [None, "halt", "halt", "deny", "review", "deny"]
    assert shop.paid == [20, 20, 400, "lots", 1, 2]
    assert [decision.observed for decision in shop.decisions] == would
    assert [item.get("observed") for item in shop.ledger.decisions()] == would[::-1]
    assert (shop.ledger.pending(), shop.ledger.attention()) == ([], [])
    assert shop.audit(policy) == ["observed"] * 5
    assert shop.audit(keys.policy_text()) == ["observed"] * 5 + ["outside_policy"] * 4


def test_every_reader_marks_it(shop, tmp_path):
    shop.change_policy(OBSERVE)
    shop.backend.invoke(shop.refund_graph(), {"amount": 400})
    request, db = shop.decisions[0].request_id, ("--db", shop.backend.db)
    for command, mark in (
        (["explain", request], "was let through by observe, and would have waited"),
        (["decisions"], "let through; would have waited"),
        (["log", "t"], "but observe lets it through"),
        (["verify"], "was let through by observe"),
    ):
        assert mark in " ".join(run(*command, *db).out.split())
    assert run("verify", "--strict", *db).code == 1
    assert "observe" in shop.ledger.grid()["threads"][0]["cells"]["refund"]["detail"]
    shop.ledger.export(tmp_path / "out")
    report = (tmp_path / "out" / "report.html").read_text()
    assert "let through by observe, and would have waited for a signature" in report
    assert "allowed by rule" not in report


def test_the_console_marks_it(office):
    office.backend.saver.policy = replace(office.backend.saver.policy, observe=True)
    office.ask()
    [decision], client = office.ledger.decisions(), office.client()
    assert "let through by observe" in client.get("/decisions").text.lower()
    page = client.get(f"/requests/{decision['request']}").text
    assert "Without observe, it would have waited for a signature." in page


def test_it_warns_when_the_file_is_read_and_when_a_saver_gets_it(shop, keys, tmp_path):
    (file := tmp_path / "policy.toml").write_text(keys.policy_text().replace(*OBSERVE))
    with pytest.warns(UserWarning, match="observe is on"):
        policy = Policy.from_file(file)
    with pytest.warns(RuntimeWarning, match="observe is on"):
        shop.backend.open(policy)


def test_a_persons_no_stands_and_a_worker_sets_off_nothing_that_waits(shop):
    graph = shop.refund_graph()
    shop.ask(graph, 400, thread("waits"))
    shop.ledger.submit(shop.sign(shop.ask(graph, 80), verdict="reject"))
    shop.change_policy(OBSERVE)
    shop.backend.call(Worker(graph), "run_once")
    assert [decision.verdict for decision in shop.decisions] == ["reject"]
    assert (shop.ask(graph, 80)["request"]["rule"]["band"], shop.paid) == ("halt", [])


def test_a_worker_does_not_set_off_a_request_that_expires(shop, let_pass):
    shop.change_policy(EXPIRING)
    shop.ask(graph := shop.refund_graph())
    shop.change_policy(EXPIRING, OBSERVE)
    let_pass(hours=2)
    shop.backend.call(Worker(graph), "run_once")
    assert (shop.paid, [item["why"] for item in shop.ledger.attention()]) == ([], ["expired"])
    shop.change_policy(EXPIRING)
    shop.backend.call(Worker(graph), "run_once")
    assert (shop.paid, history(shop.waiting())) == ([], ["expired"])


@pytest.mark.parametrize("why", ["expired", "stranded"])
def test_a_worker_does_not_set_off_an_approval_that_is_out_of_date(shop, let_pass, why):
    shop.change_policy(EXPIRING)
    shop.ledger.submit(shop.sign(shop.ask(graph := shop.refund_graph())))
    let_pass(hours=2) if why == "expired" else shop.edit(graph, {"amount": 50_000})
    shop.change_policy(EXPIRING, OBSERVE)
    shop.backend.call(Worker(graph), "run_once")
    assert (shop.paid, [item["why"] for item in shop.ledger.attention()]) == ([], [why])


def test_a_worker_does_not_set_off_the_sibling_of_a_signed_request(shop):
    builder = StateGraph(State).add_node("refund", shop.backend.node(shop.refund_node()))
    builder.add_conditional_edges(
        START, lambda _: [Send("refund", {"amount": n}) for n in (80, 90)]
    )
    shop.backend.invoke(graph := builder.compile(checkpointer=shop.backend.saver), {})
    shop.ledger.submit(shop.sign(shop.ledger.pending()[0]))
    shop.change_policy(OBSERVE)
    shop.backend.call(Worker(graph), "run_once")
    assert (shop.paid, [item["why"] for item in shop.ledger.attention()]) == ([], ["stranded"])
