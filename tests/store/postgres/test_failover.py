"""The database is replaced by a copy that lags, while a run is in a node."""

import pytest

from langgraph_evidence import ReceiptRefused
from tests.support.shop import State, prepare

pytestmark = pytest.mark.parametrize("durability", ["sync"])
TABLES = [
    *("checkpoints", "checkpoint_writes", "checkpoint_blobs"),
    *(f"evidence_{name}" for name in ("rows", "values", "threads", "requests")),
]


def copy(backend):
    backend.sql("; ".join(f"CREATE TABLE old_{name} AS TABLE {name}" for name in TABLES))


def go_back(backend):
    swaps = [f"TRUNCATE {name}; INSERT INTO {name} TABLE old_{name}" for name in TABLES]
    backend.sql("; ".join(["SET session_replication_role = replica", *swaps]))


@pytest.mark.parametrize("amount", [10, 400], ids=["request lost", "pass lost"])
@pytest.mark.parametrize("style", ["bare", "gated"])
def test_no_row_is_added_about_a_pass_that_the_log_lacks(shop, backend, amount, style):
    pay = shop.gated_payment(name="refund", then=lambda: go_back(backend))

    async def refund(state):
        await pay(state["amount"])

    node = refund if style == "gated" else shop.refund_node(lambda: go_back(backend))
    graph = backend.chain(State, prepare, node)
    if amount == 400:
        shop.ledger.submit(shop.sign(shop.ask(graph)))
    copy(backend)
    with pytest.raises(ReceiptRefused, match="went back in time"):
        backend.invoke(graph, None if amount == 400 else {"amount": amount})
    assert shop.ledger.verify().problems == []
    assert shop.rows("pass") == shop.rows("result") == shop.rows("outcome") == []
    assert "may have run" in " ".join(row["text"] for row in shop.ledger.log("t"))
    assert backend.resume_ready(graph) == {}
    assert shop.paid == [amount]


def test_a_run_without_gates_goes_on(shop, backend):
    async def fail_over(state):
        go_back(backend)
        return {"note": "after"}

    copy(backend)
    graph = backend.chain(State, prepare, fail_over)
    assert backend.invoke(graph, {"amount": 1})["note"] == "after"
    assert shop.ledger.verify().problems == []
    assert shop.ledger.state_at("t")["values"] == backend.get_state(graph).values


def test_a_pass_that_is_lost_after_its_node_has_ended_does_not_pay_again(shop, backend):
    async def fail_over(state):
        go_back(backend)

    graph = backend.chain(State, shop.refund_node(), fail_over)
    shop.ledger.submit(shop.sign(shop.ask(graph)))
    copy(backend)
    with pytest.raises(ReceiptRefused, match="went back in time"):
        backend.invoke(graph, None)
    assert backend.resume_ready(graph) == {}
    assert shop.paid == [400]
    assert [row.code for row in shop.rows("refused")].count("in_doubt") == 1
    assert shop.ledger.verify().problems == []
