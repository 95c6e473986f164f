"""Who can open a gate, and for what."""

import copy
from datetime import UTC, datetime

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from langgraph_evidence import GateError, Ledger, ReceiptRefused
from tests.support.backend import Backend, payloads, thread
from tests.support.keys import RULES
from tests.support.shop import Shop, State, amount, history, prepare, request_id, revoke_lead

EXPIRING = RULES.replace('name = "large-refund"', 'name = "large-refund"\nexpires = "1h"')


def test_02_a_bare_answer_is_refused_and_a_receipt_still_pays(shop):
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    for bare in (True, "yes", {"approved": True}):
        again = shop.pause(graph, Command(resume=bare))
        assert again["refused"]["code"] == "not_a_receipt"
        assert again["request"] == payload["request"]
    assert shop.paid == []
    assert shop.answer(graph, shop.sign(payload))["status"] == "paid"
    assert shop.paid == [400]


def test_03_a_receipt_that_is_altered_or_from_the_wrong_person_is_refused(shop, keys):
    graph = shop.refund_graph()
    payload = shop.ask(graph, config=thread(actor="finance-deputy"))
    flipped = copy.deepcopy(shop.sign(payload, verdict="reject"))
    flipped["statement"]["verdict"] = "approve"
    reworded = shop.sign(payload)
    reworded["reason"]["text"] = "Words that nobody signed."
    for receipt, code in [
        (flipped, "bad_signature"),
        (reworded, "bad_signature"),
        (shop.sign(payload, keys.stranger), "not_authorized"),
        (shop.sign(payload, keys.support), "not_authorized"),
        (shop.sign(payload, keys.deputy), "self_approval"),
    ]:
        assert shop.refusal(graph, receipt) == code
        assert shop.refused(graph, receipt).code == code
    assert shop.paid == []
    shop.approve(graph, payload)
    assert shop.paid == [400]


def test_03_an_editor_cannot_approve_their_own_edit(shop, keys):
    graph = shop.refund_graph()
    shop.ask(graph, config=thread(actor="support-lead"))
    shop.edit(graph, {"amount": 4000}, thread(actor="finance-lead", reason="Two parcels."))
    payload = shop.pause(graph, None)
    assert sorted(payload["request"]["asked_by"]) == ["finance-lead", "support-lead"]
    assert shop.refused(graph, shop.sign(payload, keys.lead_spare)).code == "self_approval"
    assert shop.paid == []
    shop.approve(graph, payload, keys.deputy)
    assert shop.paid == [4000]


@pytest.mark.parametrize("through", ["update_state", "command"])
def test_04_an_amount_changed_after_signing_needs_a_new_signature(shop, through):
    graph = shop.refund_graph()
    first = shop.ask(graph)
    receipt = shop.sign(first)
    if through == "update_state":
        shop.edit(graph, {"amount": 4000})
        second = shop.pause(graph, Command(resume=receipt))
    else:
        second = shop.pause(graph, Command(resume=receipt, update={"amount": 4000}))
    assert second["refused"]["code"] == "action_changed"
    assert "amount" in second["refused"]["message"]
    assert "order" not in second["refused"]["message"]
    assert (amount(second), history(second)) == (4000, ["action_changed"])
    assert request_id(shop.waiting()) == request_id(second) != request_id(first)
    assert shop.refused(graph, receipt).code == "action_changed"
    assert shop.paid == []
    shop.approve(graph, second)
    assert shop.paid == [4000]


@pytest.mark.parametrize("through", ["update_state", "command"])
def test_05_a_change_outside_action_and_context_keeps_the_receipt_good(shop, through):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    if through == "update_state":
        shop.edit(graph, {"note": "Rang twice."})
        result = shop.backend.resume(graph, receipt)
    else:
        result = shop.backend.invoke(graph, Command(resume=receipt, update={"note": "Rang twice."}))
    assert (result["status"], result["note"]) == ("paid", "Rang twice.")
    assert shop.paid == [400]
    assert len(shop.rows("request")) == 1


def test_06_a_receipt_from_another_thread_or_database_is_refused(shop, policy, tmp_path):
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    other_thread = shop.sign(shop.ask(graph, config=thread("other")))
    other_database = shop.sign(_same_request_elsewhere(shop, policy, tmp_path))
    assert shop.refusal(graph, other_thread) == "unknown_request"
    assert shop.refusal(graph, other_database) == "unknown_request"
    assert shop.refused(graph, other_database).code == "unknown_request"
    assert shop.paid == []
    shop.approve(graph, payload)
    assert shop.paid == [400]


def _same_request_elsewhere(shop, policy, directory):
    with Backend("sqlite", str(directory / "elsewhere.db"), policy) as backend:
        elsewhere = Shop(backend, shop.keys, shop.effects)
        return elsewhere.ask(elsewhere.refund_graph())


@pytest.mark.parametrize("second", ["another gate", "the next turn"])
def test_06_a_receipt_does_not_open_a_later_gate_for_the_same_action(shop, second):
    builder = StateGraph(State)
    for name in ("refund", "pay_again"):
        builder.add_node(name, shop.backend.node(shop.refund_node()))
    then = "refund" if second == "the next turn" else "pay_again"
    builder.add_edge(START, "refund")
    builder.add_conditional_edges("refund", lambda state: then if len(shop.paid) < 2 else END)
    graph = builder.compile(checkpointer=shop.backend.saver)

    receipt = shop.sign(shop.ask(graph))
    [later] = payloads(shop.answer(graph, receipt))
    assert later["refused"] is None
    assert shop.refusal(graph, receipt) == "already_used"
    assert shop.refused(graph, receipt).code == "already_used"
    assert shop.paid == [400]
    shop.approve(graph, later)
    assert shop.paid == [400, 400]
    assert len(set(shop.effects.of("key"))) == 2


def test_07_time_travel_and_forks_cannot_reuse_a_receipt(shop):
    graph = shop.refund_graph()
    first = shop.ask(graph)
    paused, receipt = shop.backend.get_state(graph).config, shop.sign(first)
    shop.backend.resume(graph, receipt)

    assert shop.refused(graph, receipt).code == "already_used"
    with pytest.raises(ReceiptRefused) as caught:
        shop.answer(graph, receipt, paused)
    assert caught.value.code == "already_used"
    assert shop.ledger.pending() == []

    fork = shop.edit(graph, {"note": "What if?"}, paused)
    second = shop.pause(graph, None, fork)
    assert request_id(second) != request_id(first)
    [earlier] = second["request"]["history"]
    assert (earlier["request"], earlier["what"]) == (request_id(first), "ran")
    assert shop.refusal(graph, receipt) == "already_used"
    assert shop.paid == [400]


def test_16_a_quorum_counts_people_not_keys(shop, keys):
    graph = shop.refund_graph()
    payload = shop.ask(graph, 20_000)
    [short] = payloads(shop.approve(graph, payload))
    assert (short["signed_by"], short["refused"]) == (["finance-lead"], None)
    again = shop.pause(graph, Command(resume=shop.sign(payload, keys.lead_spare)))
    assert again["signed_by"] == shop.waiting()["signed_by"] == ["finance-lead"]
    assert shop.paid == []
    shop.approve(graph, payload, keys.deputy)
    assert shop.paid == [20_000]
    assert sorted(shop.decisions[-1].approvers) == ["finance-deputy", "finance-lead"]


def test_16_one_rejection_decides_against_a_short_quorum(shop, keys):
    graph = shop.refund_graph()
    payload = shop.ask(graph, 20_000)
    shop.approve(graph, payload)
    result = shop.backend.resume(graph, shop.sign(payload, keys.deputy, "reject", "No parcel."))
    assert (result["status"], result["why"]) == ("reject", "No parcel.")
    assert shop.refused(graph, shop.sign(payload, keys.deputy)).code == "already_decided"
    assert shop.paid == []


def test_17_an_expired_request_is_asked_again(shop, keys, make_policy, let_pass):
    shop.backend.saver.policy = make_policy(keys.policy_text(EXPIRING))
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    let_pass(hours=2)
    assert shop.ledger.pending() == []
    assert shop.refused(graph, receipt).code == "expired"
    assert shop.paid == []
    assert history(shop.waiting()) == ["expired"]
    shop.approve(graph, shop.waiting())
    assert shop.paid == [400]


@pytest.mark.parametrize("filed", ["after the revocation", "before it"])
def test_17_a_key_revoked_while_paused_opens_nothing(shop, keys, make_policy, filed):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    if filed == "before it":
        shop.ledger.submit(receipt)
    shop.backend.saver.policy = make_policy(revoke_lead(keys.policy_text(), keys))
    assert shop.refused(graph, receipt).code == "not_authorized"
    shop.pause(graph, None)
    assert shop.paid == []
    shop.approve(graph, shop.waiting(), keys.deputy)
    assert shop.paid == [400]
    assert shop.decisions[-1].approvers == ("finance-deputy",)


def test_17_a_rule_tightened_while_paused_asks_again(shop, keys, make_policy):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    shop.backend.saver.policy = make_policy(keys.policy_text(RULES.replace("10000", "100")))
    assert shop.refused(graph, receipt).code == "rule_changed"
    payload = shop.waiting()
    assert (payload["request"]["rule"]["quorum"], history(payload)) == (2, ["rule_changed"])
    shop.approve(graph, payload)
    assert shop.paid == []
    shop.approve(graph, payload, keys.deputy)
    assert shop.paid == [400]


def test_17_an_unrelated_policy_edit_voids_nothing(shop, keys, make_policy):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    unrelated = '[[rules]]\nname = "no-wires"\naction = "wire"\nband = "deny"\n'
    shop.backend.saver.policy = make_policy(keys.policy_text(unrelated + RULES))
    shop.backend.resume(graph, receipt)
    assert shop.paid == [400]


def test_19_a_value_that_changes_on_every_run_is_named_with_its_cause(shop):
    async def refund(state):
        shop.pay(await shop.backend.gate({"amount": 400, "asked_at": datetime.now(UTC)}))

    graph = shop.backend.chain(State, refund)
    refused = shop.refused(graph, shop.sign(shop.ask(graph)))
    assert refused.code == "action_changed"
    assert "asked_at" in refused.message
    assert "every run" in refused.message
    assert "amount" not in refused.message
    assert shop.paid == []


def test_20_requested_changes_reach_the_drafting_node_and_the_next_request(shop):
    reasons = []

    async def draft(state):
        reasons.append(state.get("why"))
        return {"amount": 300 if state.get("why") else 400}

    builder = StateGraph(State)
    builder.add_node("draft", shop.backend.node(draft))
    builder.add_node("refund", shop.backend.node(shop.refund_node()))
    builder.add_edge(START, "draft").add_edge("draft", "refund")
    builder.add_conditional_edges(
        "refund", lambda state: "draft" if state["status"] == "request_changes" else END
    )
    graph = builder.compile(checkpointer=shop.backend.saver)

    first = shop.ask(graph)
    receipt = shop.sign(first, verdict="request_changes", reason="Less the shipping.")
    [second] = payloads(shop.backend.resume(graph, receipt))
    assert reasons == [None, "Less the shipping."]
    [earlier] = second["request"]["history"]
    assert (earlier["request"], earlier["what"]) == (request_id(first), "request_changes")
    assert "Less the shipping." in earlier["detail"]
    shop.approve(graph, second)
    assert shop.paid == [300]


def test_21_a_receipt_submitted_without_a_graph_is_run_once_by_resume_ready(shop, policy):
    graph = shop.refund_graph()
    shop.ask(graph)
    shop.ask(graph, 700, thread("unsigned"))
    inbox = Ledger.open(shop.backend.db, policy)
    [payload] = inbox.pending("t")
    assert inbox.ready() == []
    inbox.submit(shop.sign(payload))
    assert [request_id(each) for each in inbox.ready()] == [request_id(payload)]
    assert [amount(each) for each in inbox.pending()] == [700]
    assert shop.paid == []

    results = shop.backend.resume_ready(graph)
    assert {name: result["status"] for name, result in results.items()} == {"t": "paid"}
    assert shop.ledger.ready() == []
    assert shop.backend.resume_ready(graph) == {}
    assert shop.paid == [400]


def test_22_a_gate_without_an_evidence_saver_or_a_policy_says_what_to_set(shop):
    for saver, advice in [(InMemorySaver(), "Evidence"), (shop.backend.open(None), "policy=")]:
        graph = shop.backend.chain(State, prepare, shop.refund_node(), saver=saver)
        with pytest.raises(GateError, match=advice):
            shop.backend.invoke(graph, {"amount": 20})
    assert shop.paid == []
