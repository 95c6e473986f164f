"""Scenarios 35 and 36: an approver's correction, and limits under a race."""

import pytest

from langgraph_evidence import ReceiptRefused
from tests.support.backend import thread
from tests.support.shop import EDITABLE, limited, request_id
from tests.support.workers import address


def test_35_a_corrected_amount_runs_once_and_a_stricter_rule_applies(shop, keys):
    policy = shop.change_policy(EDITABLE)
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    with pytest.raises(ReceiptRefused, match="rule 'large-refund': the action has no single"):
        shop.sign(payload, edit={"order": "B-2"})
    shop.backend.resume(graph, receipt := shop.sign(payload, edit={"amount": 300}))
    assert (shop.paid, shop.decisions[-1].edited) == ([300], ("amount",))
    assert shop.refused(graph, receipt).code == "already_used"

    huge = shop.ask(graph, config=thread("huge"))
    shop.backend.resume(graph, shop.sign(huge, edit={"amount": 40_000}))
    assert (shop.paid, shop.waiting()["signed_by"]) == ([300], ["finance-lead"])
    shop.approve(graph, shop.waiting(), keys.deputy)
    assert (shop.paid, shop.audit(policy)) == ([300, 40_000], [])


def test_36_a_race_for_a_limit_lets_exactly_its_sum_through(shop, workers, tmp_path):
    per_customer = '{ per = ["customer"], sum = "amount", max = 200, window = "24h" }'
    policy = shop.change_policy(limited(per_customer, '{ per = ["order"], max = 1 }'))
    (file := tmp_path / "limits.toml").write_text(policy)
    orders = [{"customer": "C", "order": n, "amount": 50} for n in range(50)]
    twice = [{"customer": customer, "order": "A-1", "amount": 20} for customer in "DE"]
    workers.race(address(shop, file), twice + orders)
    assert sorted(shop.paid) == [20, 50, 50, 50, 50]
    waiting = shop.ledger.pending()
    [second] = [each for each in waiting if each["request"]["action"]["order"] == "A-1"]
    first, own = second["request"]["history"]
    assert shop.ledger.explain(first["request"])["chose"]["action"]["order"] == "A-1"
    assert (own["request"], len(waiting)) == (request_id(second), 47)
    assert shop.audit(policy) == []
