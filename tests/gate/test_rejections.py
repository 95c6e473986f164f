"""What a person rejected does not run, whatever happens to the policy, the clock or the thread."""

from decimal import Decimal

import orjson
import pytest
from langgraph.types import Command, interrupt

from langgraph_evidence import Policy
from langgraph_evidence.record.canonical import canonical
from tests.support.backend import thread
from tests.support.keys import RULES
from tests.support.matrix import one_case_on_other_savers
from tests.support.shop import (
    EXPIRING,
    LEAD_LOSES_ROLE,
    LOOSER,
    State,
    amount,
    append,
    fail_once,
    history,
    prepare,
    request_id,
    revoke_lead,
)

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])


def rejected(shop, graph, value=80, verdict="reject"):
    """A request whose rejection is filed, and has not reached its node."""
    payload = shop.ask(graph, value)
    shop.ledger.submit(shop.sign(payload, verdict=verdict, reason="No parcel."))
    return payload


def rule(payload):
    return payload["request"]["rule"]["name"]


@pytest.mark.parametrize("change", ["role", "revoked", "removed", "rule", "context", "clock"])
@one_case_on_other_savers
def test_a_filed_no_outlives_any_change_but_that_of_the_action(
    shop, keys, make_policy, let_pass, change
):
    shop.change_policy(EXPIRING)
    graph = shop.refund_graph()
    payload = rejected(shop, graph, verdict="request_changes")
    if change == "role":
        shop.change_policy(EXPIRING, *LEAD_LOSES_ROLE)
    elif change == "revoked":
        shop.backend.saver.policy = make_policy(revoke_lead(keys.policy_text(), keys))
    elif change == "removed":
        shop.change_policy(EXPIRING, (keys.lead.public, keys.stranger.public))
    elif change == "rule":
        shop.change_policy(("large-refund", "another"))
    elif change == "context":
        shop.edit(graph, {"order": "B-2"})
    else:
        let_pass(hours=2)
    assert shop.ledger.pending() == []
    assert shop.refused(graph, shop.sign(payload, keys.deputy)).code == "already_decided"
    result = shop.backend.resume_ready(graph)["t"]
    assert (result["status"], result["why"], shop.paid) == ("request_changes", "No parcel.", [])
    assert shop.decisions[-1].approvers == ("finance-lead",)


def test_a_filed_no_can_be_delivered_after_its_key_has_left_the_policy(shop, keys):
    graph = shop.refund_graph()
    shop.ledger.submit(receipt := shop.sign(shop.ask(graph, 80), verdict="reject"))
    shop.change_policy(LOOSER, (keys.lead.public, keys.stranger.public))
    assert shop.backend.resume(graph, receipt)["status"] == "reject"


def test_a_no_that_comes_after_the_expiry_still_stops_the_action(shop, let_pass):
    shop.change_policy(EXPIRING)
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph, 80), verdict="reject")
    let_pass(hours=2)
    shop.change_policy(LOOSER)
    assert (shop.backend.resume(graph, receipt)["status"], shop.paid) == ("reject", [])


def test_a_rejected_action_that_is_edited_waits_for_people_through_every_later_edit(shop):
    graph = shop.refund_graph()
    rejected(shop, graph)
    for value in (40, 30):
        shop.edit(graph, {"amount": value})
        payload = shop.pause(graph, None)
        assert (amount(payload), rule(payload)) == (value, "large-refund")
        assert "reject" in history(payload)
        assert shop.pause(graph, None)["request"] == payload["request"]
    assert shop.paid == []
    shop.approve(graph, payload)
    assert shop.paid == [30]


def test_an_edit_after_the_rejection_was_delivered_waits_for_people_too(shop):
    async def refund(state):
        if decision := await shop.backend.gate({"amount": state["amount"]}):
            shop.pay(decision)
        interrupt("Anything else?")

    graph = shop.backend.chain(State, prepare, refund)
    rejected(shop, graph)
    shop.backend.resume_ready(graph)
    shop.edit(graph, {"amount": 40})
    assert (rule(shop.pause(graph, None)), shop.paid) == ("large-refund", [])


def test_a_rejection_lends_no_weaker_rule_to_a_larger_or_a_denied_action(shop):
    graph = shop.refund_graph()
    rejected(shop, graph)
    shop.edit(graph, {"amount": 20_000})
    assert rule(shop.pause(graph, None)) == "huge-refund"
    shop.edit(graph, {"amount": "lots"})
    assert shop.backend.invoke(graph, None)["status"] == "deny"


@pytest.mark.parametrize("way", ["fork", "new input"])
def test_the_rejected_action_needs_people_for_the_rest_of_its_thread(shop, way):
    graph = shop.refund_graph()
    rejected(shop, graph)
    paused = shop.backend.get_state(graph).config
    shop.backend.resume_ready(graph)
    shop.change_policy(LOOSER)
    assert shop.backend.invoke(graph, {"amount": 70})["status"] == "paid"
    payload = shop.pause(graph, None, paused) if way == "fork" else shop.ask(graph, 80)
    assert (rule(payload), history(payload), shop.paid) == ("large-refund", ["reject"], [70])
    assert shop.backend.invoke(graph, {"amount": 80}, thread("other"))["status"] == "paid"


@pytest.mark.parametrize("again", [Decimal("80.0"), 80, "80"])
@one_case_on_other_savers
def test_another_spelling_of_a_rejected_amount_needs_people_too(shop, again):
    graph = shop.action_graph()
    first = shop.pause(graph, {"action": {"amount": Decimal("80.00")}})
    shop.backend.resume(graph, shop.sign(first, verdict="reject"))
    shop.change_policy(LOOSER)
    payload = shop.pause(graph, {"action": {"amount": again}})
    assert (rule(payload), history(payload), shop.paid) == ("large-refund", ["reject"], [])


def test_a_fork_that_edits_the_action_before_its_no_is_heard_waits_for_people(shop):
    graph = shop.refund_graph()
    rejected(shop, graph)
    here = shop.backend.get_state(graph).config
    assert rule(shop.pause(graph, Command(update={"amount": 40}), here)) == "large-refund"
    assert shop.backend.invoke(graph, {"amount": 40})["status"] == "paid"


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_fork_to_an_earlier_action_is_held_before_its_checkpoint_is_saved(shop):
    graph = shop.refund_graph()
    shop.ask(graph, 400)
    shop.edit(graph, {"amount": 40})
    small = shop.backend.get_state(graph).config
    shop.edit(graph, {"amount": 80})
    shop.ledger.submit(shop.sign(shop.pause(graph, None), verdict="reject"))
    assert (rule(shop.pause(graph, None, small)), shop.paid) == ("large-refund", [])


def test_a_smaller_quorum_does_not_free_a_rejected_action_by_adding_a_deadline(shop):
    graph = shop.refund_graph()
    rejected(shop, graph, 20_000)
    shop.change_policy(("quorum = 2", 'expires = "30d"'))
    assert shop.ask(graph, 20_000)["request"]["rule"]["quorum"] == 2


def test_a_rejection_holds_no_gate_of_another_name(shop):
    rejected(shop, shop.refund_graph(name="payment"), 20)
    assert shop.backend.invoke(shop.refund_graph(), {"amount": 20})["status"] == "paid"


def test_erasing_part_of_a_rejected_action_does_not_free_it(shop):
    async def refund(state):
        action = {"amount": state["amount"], "email": state["note"]}
        if decision := await shop.backend.gate(action):
            shop.pay(decision)

    graph, given = shop.backend.chain(State, refund), {"amount": 80, "note": "ada@example.com"}
    shop.backend.resume(graph, shop.sign(shop.pause(graph, given), verdict="reject"))
    assert shop.ledger.erase(thread="t", personal=True, reason="Asked to be forgotten.")
    shop.change_policy(LOOSER)
    assert (rule(shop.pause(graph, given)), shop.paid) == ("large-refund", [])
    shop.backend.invoke(graph, {**given, "amount": 70})
    assert shop.paid == [70]


def test_an_erasure_does_not_free_what_was_edited_after_its_node_got_the_no(shop):
    fail = fail_once()

    async def refund(state):
        action, context = {"amount": state["amount"]}, {"email": "ada@example.com"}
        if decision := await shop.backend.gate(action, context=context):
            shop.pay(decision)
        fail()

    graph = shop.backend.chain(State, prepare, refund)
    with pytest.raises(ConnectionError):
        shop.backend.resume(graph, shop.sign(shop.ask(graph, 80), verdict="reject"))
    shop.edit(graph, {"amount": 20})
    assert rule(shop.pause(graph, None)) == "large-refund"
    assert shop.ledger.erase(thread="t", personal=True, reason="Asked to be forgotten.")
    assert (rule(shop.pause(graph, None)), shop.paid) == ("large-refund", [])


def test_a_rejection_in_review_stops_the_retry_of_that_action(shop, keys):
    graph = shop.refund_graph(fail_once(), name="notify")
    with pytest.raises(ConnectionError):
        shop.backend.invoke(graph, {"amount": 400})
    shop.ledger.submit(shop.sign(shop.waiting(), keys.support, "reject"))
    assert (shop.backend.invoke(graph, None)["status"], shop.paid) == ("reject", [400])
    assert [row.fields["ended"] for row in shop.rows("outcome")] == ["failed"]


def test_a_strangers_no_in_review_stops_no_retry(damaged_shop, keys):
    shop, graph = damaged_shop, damaged_shop.refund_graph(fail_once(), name="notify")
    with pytest.raises(ConnectionError):
        shop.backend.invoke(graph, {"amount": 400})
    no = shop.sign(payload := shop.waiting(), keys.stranger, "reject")
    parts = {part: no[part] for part in ("statement", "signature")}
    reason = {"$ref": no["statement"]["reason"]}
    append(shop, request_id(payload), "receipt", approver="support-lead", reason=reason, **parts)
    assert (shop.backend.invoke(graph, None)["status"], shop.paid) == ("paid", [400, 400])


def test_a_function_that_returned_gives_its_result_again_though_its_review_says_no(shop, keys):
    notify, fail = shop.gated_payment(name="notify"), fail_once()

    async def node(state):
        result = await notify(400)
        fail()
        return {"status": result}

    graph = shop.backend.chain(State, node)
    with pytest.raises(ConnectionError):
        shop.backend.invoke(graph, {})
    shop.ledger.submit(shop.sign(shop.waiting(), keys.support, "reject"))
    assert (shop.backend.invoke(graph, None)["status"], shop.paid) == ("paid 400", [400])


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_looser_rule_repeats_a_signed_action_in_doubt_only_if_that_is_safe(shop, idempotent):
    graph = shop.refund_graph(fail_once(), idempotent=idempotent)
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.ask(graph, 80))
    shop.change_policy(LOOSER)
    shop.backend.invoke(graph, None)
    shop.backend.invoke(graph, None)
    assert shop.paid == [80] * (1 + idempotent)
    assert [history(each) for each in shop.ledger.pending()] == [["in_doubt"]] * (not idempotent)


def test_a_denial_is_no_persons_no_and_goes_with_its_rule(shop):
    fail = fail_once()

    async def refund(state):
        decision = await shop.backend.gate({"amount": 20})
        fail()
        return {"status": decision.verdict}

    graph = shop.backend.chain(State, refund)
    shop.change_policy(rules=RULES.replace('band = "act"', 'band = "deny"'))
    with pytest.raises(ConnectionError):
        shop.backend.invoke(graph, {})
    shop.change_policy()
    assert shop.backend.invoke(graph, Command(update={"note": "Again."}))["status"] == "approve"


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_no_to_one_of_two_identical_calls_leaves_the_other_approved_across_an_edit(shop):
    async def twice(state):
        for _ in range(2):
            shop.decisions.append(
                await shop.backend.gate({"amount": 400}, name="refund", idempotent=True)
            )

    graph = shop.backend.chain(State, prepare, twice)
    first = shop.ask(graph)
    shop.edit(graph, {"note": "Unrelated."})
    second = shop.pause(graph, Command(resume=shop.sign(first)))
    shop.backend.resume(graph, shop.sign(second, verdict="reject"))
    assert [decision.verdict for decision in shop.decisions[-2:]] == ["approve", "reject"]
    assert (shop.ledger.pending(), shop.ledger.verify().findings) == ([], [])


@pytest.mark.parametrize("doctored", ["with a space", "under another policy", "under one to come"])
@one_case_on_other_savers
def test_a_no_is_filed_though_a_doctored_copy_of_it_came_first(damaged_shop, keys, doctored):
    shop, graph = damaged_shop, damaged_shop.refund_graph()
    receipt = shop.sign(payload := shop.ask(graph, 80), verdict="reject")
    other = Policy.from_text(keys.policy_text().replace(keys.lead.public, keys.stranger.public))
    under = None if doctored == "with a space" else other
    statement = canonical(receipt["statement"])
    spaced = statement.replace('"verdict":', '"verdict": ')

    def forge(txn):
        yield from ()
        txn.append(
            "receipt",
            "refund",
            payload["request"]["id"],
            approver="finance-lead" if doctored == "with a space" else "someone",
            statement=orjson.Fragment(spaced if doctored == "with a space" else statement),
            signature=receipt["signature"],
            reason=txn.value("Doctored."),
            policy=other.digest if "to come" in doctored else txn.policy_digest(under),
        )

    shop.ledger._session.write("t", forge)
    assert shop.backend.resume(graph, receipt)["status"] == "reject"
    assert len([row for row in shop.ledger.rows("t") if row.kind == "receipt"]) == 2
    shop.change_policy(LOOSER)
    assert (rule(shop.ask(graph, 80)), shop.paid) == ("large-refund", [])


def test_a_no_to_this_action_counts_before_an_older_no_to_another(shop, keys):
    medium = (
        '[[rules]]\nname = "large-refund"',
        '[[rules]]\nname = "medium"\naction = "refund"\nwhen.amount.lte = 200\nband = "halt"\n'
        'roles = ["support"]\n\n[[rules]]\nname = "large-refund"',
    )
    shop.change_policy(medium)
    first = shop.ask(graph := shop.refund_graph(), 100)
    shop.ledger.submit(shop.sign(first, keys.support, "request_changes"))
    shop.edit(graph, {"amount": 400})
    second, at_the_gate = shop.pause(graph, None), shop.backend.get_state(graph).config
    shop.backend.resume(graph, shop.sign(second, verdict="reject"))
    shop.change_policy(medium, ("lte = 50", "lte = 500"))
    again = shop.pause(graph, None, at_the_gate)
    assert (amount(again), rule(again), shop.paid) == (400, "large-refund", [])


def test_of_two_noes_to_one_action_the_later_chooses_who_is_asked(shop, keys):
    for_support = ('band = "halt"\nroles = ["finance"]', 'band = "halt"\nroles = ["support"]')
    shop.change_policy(for_support, ("quorum = 2", ""))
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph, 80), keys.support, "reject"))
    shop.change_policy()
    shop.backend.resume(graph, shop.sign(shop.ask(graph, 80), verdict="reject"))
    shop.change_policy(LOOSER)
    assert (shop.ask(graph, 80)["request"]["rule"]["roles"], shop.paid) == (["finance"], [])


def test_a_no_to_this_action_counts_before_a_later_one_to_another_spelling(shop, keys):
    graph = shop.action_graph()

    def ask(account):
        return shop.pause(graph, {"action": {"amount": 80, "account": account}})

    shop.backend.resume(graph, shop.sign(ask("4000.10"), verdict="reject"))
    shop.change_policy(
        ('halt"\nroles = ["finance"]', 'halt"\nroles = ["support"]'), ("quorum = 2", "")
    )
    shop.backend.resume(graph, shop.sign(ask("4000.1"), keys.support, "reject"))
    shop.change_policy(LOOSER)
    assert ask("4000.10")["request"]["rule"]["roles"] == ["finance"]


def test_a_rejection_in_review_stops_a_retry_also_if_its_request_was_replaced(shop, keys):
    def fail():
        raise ConnectionError

    graph = shop.refund_graph(fail, name="notify")
    for given in ({"amount": 400}, Command(update={"order": "B-2"})):
        with pytest.raises(ConnectionError):
            shop.backend.invoke(graph, given)
    first, _ = shop.ledger.pending()
    shop.ledger.submit(shop.sign(first, keys.support, "reject"))
    assert (shop.backend.invoke(graph, None)["status"], shop.paid) == ("reject", [400, 400])


@pytest.mark.parametrize("place", [["context", "x"], ["asked_by", 1]])
def test_a_no_stands_if_an_erased_field_is_passed_off_as_no_part_of_the_action(damaged_shop, place):
    shop, given = damaged_shop, {"action": {"amount": 80, "email": "ada@example.com"}}
    graph = shop.action_graph(context={"order": "A-1"})
    shop.backend.resume(
        graph, shop.sign(shop.pause(graph, given, thread(actor="clerk")), verdict="reject")
    )
    shop.ledger.erase(thread="t", personal=True, reason="Asked to.")
    [digest] = [tag["$personal"] for tag in shop.rows("request")[0].leaves if "$personal" in tag]

    def move(txn):
        yield from ()
        txn.append("erased", scope="text", values=[[digest, txn.value([place, "[erased]"])]])

    shop.ledger._session.write("t", move)
    shop.change_policy(LOOSER)
    assert (history(shop.pause(graph, given)), shop.paid) == (["reject"], [])
