"""What your policies say of a request that waits under another rule than today's."""

from unittest import mock

import pytest

from langgraph_evidence.approval import ruling

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])
FINANCE, SUPPORT, AMOUNT = 'roles = ["finance"]', 'roles = ["support"]', 'editable = ["amount"]'


def rule(name, *lines, band="halt"):
    head = ["[[rules]]", f'name = "{name}"', 'action = "refund"', f'band = "{band}"']
    return "\n".join([*head, *lines, ""])


def small(most=50):
    return rule("small", f"when.amount.lte = {most}", band="act")


def test_whoever_holds_a_request_may_correct_it_into_another_roles_rule(shop):
    huge = rule("huge", SUPPORT, "when.amount.gte = 10000")
    true = shop.change_policy(rules=small() + huge + rule("large", FINANCE, AMOUNT))
    graph = shop.refund_graph()
    shop.ledger.submit(shop.sign(shop.ask(graph), verdict="reject"))
    shop.edit(graph, {"amount": 40})
    shop.ledger.submit(shop.sign(shop.pause(graph, None), edit={"amount": 20_000}))
    shop.approve(graph, shop.waiting(), shop.keys.support)
    assert (shop.paid, shop.audit(true)) == ([20_000], [])


def test_a_correction_holds_its_own_request_through_a_change_of_policy(shop):
    large = rule("large", FINANCE, AMOUNT, "quorum = 2")
    old, graph = shop.change_policy(rules=small() + large), shop.refund_graph()
    shop.ledger.submit(shop.sign(shop.ask(graph, 80), edit={"amount": 70}))
    new = shop.change_policy((SUPPORT, FINANCE), rules=small(100) + large)
    shop.approve(graph, shop.waiting(), shop.keys.support)
    assert (shop.paid, shop.audit(old, new)) == ([70], [])


def test_being_held_under_a_rule_that_is_not_yours_spares_no_review(shop):
    review = rule("all", SUPPORT, band="review")
    shop.change_policy(rules=rule("other", FINANCE))
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), verdict="reject"))
    true = shop.change_policy(rules=review)
    shop.approve(graph, shop.ask(graph))
    assert (shop.paid, shop.audit(true)) == ([400], ["outside_policy"])


@pytest.mark.parametrize("ran", [0, 1, "both"])
def test_a_correction_cannot_borrow_from_a_rule_that_the_limits_did_not_choose(shop, ran):
    first = rule("first", FINANCE, "limits = [{ max = 1 }]", AMOUNT * (ran != 1))
    true = shop.change_policy(rules=first + rule("rest", FINANCE, AMOUNT * (ran == 1)))
    if ran != "both":
        shop.change_policy(rules=rule(["first", "rest"][ran], FINANCE, AMOUNT))
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), edit={"amount": 300}))
    assert (shop.paid, shop.audit(true)) == ([300], ["outside_policy"] * (ran != "both"))


def test_a_holder_that_was_erased_whole_lends_no_rule(shop):
    petty = FINANCE, AMOUNT, "quorum = 2"
    shop.change_policy(rules=rule("petty", *petty))
    false, graph = shop.backend.saver.policy.match("refund", {}), shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), verdict="reject"))
    shop.ledger.erase(thread="t", reason="Routine.")
    rules = rule("petty", *petty, "when.amount.lt = 0") + rule("large", FINANCE)
    true = shop.change_policy(rules=rules)
    with mock.patch.object(ruling, "rule_for", return_value=false):
        shop.ledger.submit(shop.sign(shop.ask(graph, 500), edit={"amount": 900}))
        shop.approve(graph, shop.waiting(), shop.keys.deputy)
    assert (shop.paid, shop.audit(true)) == ([900], ["outside_policy"])
