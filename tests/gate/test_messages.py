"""What a gate says is true, and the lists agree with it."""

import time

import pytest
from langgraph.checkpoint.base import id as ids
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_evidence import Ledger, gated
from tests.support.backend import payloads, thread
from tests.support.shop import (
    EXPIRING,
    LEAD_LOSES_ROLE,
    LOOSER,
    State,
    amount,
    append,
    history,
    request_id,
)

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])


@pytest.mark.parametrize("expired", [False, True])
def test_resume_raises_no_refusal_for_an_action_that_ran_by_todays_rule(shop, let_pass, expired):
    shop.change_policy(EXPIRING)
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph, 80))
    shop.change_policy(LOOSER)
    let_pass(hours=2 * expired)
    assert (shop.backend.resume(graph, receipt)["status"], shop.paid) == ("paid", [80])


def test_resume_asks_for_no_signature_on_an_action_that_is_now_denied(shop):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    shop.change_policy(rules='[[rules]]\nname = "none"\naction = "refund"\nband = "deny"\n')
    refused = shop.refused(graph, receipt)
    assert refused.code == "rule_changed"
    assert refused.message.endswith("the policy now denies this action")


def test_a_refusal_speaks_of_its_own_action_when_another_ran_in_the_same_call(shop):
    async def pay_fixed(state):
        shop.pay(await shop.backend.gate({"amount": 100}))

    builder = StateGraph(State)
    for node in (pay_fixed, shop.refund_node()):
        builder.add_node(node.__name__, shop.backend.node(node)).add_edge(START, node.__name__)
    graph = builder.compile(checkpointer=shop.backend.saver)
    asked = {amount(each): each for each in payloads(shop.backend.invoke(graph, {"amount": 400}))}
    shop.ledger.submit(shop.sign(asked[100]))
    shop.change_policy(("10000", "300"))
    refused = shop.refused(graph, shop.sign(asked[400]))
    assert shop.paid == [100]
    assert refused.message == (
        "the rule for this action changed; this action did not run; "
        f"sign request {request_id(shop.waiting())} to go on"
    )


def test_a_worker_whose_clock_is_behind_says_so_and_not_that_nothing_ran(shop, monkeypatch):
    async def small(state):
        shop.pay(await shop.backend.gate({"amount": 20}, name="refund"))

    graph = shop.backend.chain(State, shop.refund_node(), small)
    receipt, now = shop.sign(shop.ask(graph)), time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() - 600 * 10**9)
    monkeypatch.setattr(ids, "_last_v6_timestamp", None)
    refused = shop.refused(graph, receipt)
    assert shop.paid == [400]
    assert "clock is behind" in refused.message
    assert "nothing ran" not in refused.message


def test_an_approval_that_no_longer_counts_is_pending_again_for_every_ledger(shop, keys):
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    shop.ledger.submit(shop.sign(payload))
    shop.change_policy(*LEAD_LOSES_ROLE)
    assert (shop.waiting()["signed_by"], shop.ledger.ready()) == ([], [])
    assert shop.backend.resume_ready(graph) == {}
    without_policy = Ledger.open(shop.backend.db)
    assert (without_policy.pending(), without_policy.ready()) == ([payload], [])
    without_policy.submit(shop.sign(payload, keys.deputy))
    assert list(shop.backend.resume_ready(graph)) == ["t"]
    assert shop.decisions[-1].approvers == ("finance-deputy",)


def test_an_appended_decision_takes_no_request_off_the_list(damaged_shop):
    shop = damaged_shop
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    append(shop, request_id(payload), "decision", verdict="approve", approvers=["finance-lead"])
    shop.backend.sql("UPDATE evidence_requests SET status = 'decided'")
    assert (shop.waiting(), shop.ledger.ready()) == (payload, [])
    assert (shop.backend.resume_ready(graph), shop.paid) == ({}, [])


def test_one_damaged_request_hides_no_other(damaged_shop):
    shop = damaged_shop
    graph = shop.refund_graph()
    append(shop, request_id(shop.ask(graph)), "decision")
    other = shop.ask(graph, config=thread("other"))
    with pytest.warns(RuntimeWarning, match="run verify"):
        assert shop.waiting() == other


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("by_id", [False, True])
def test_a_guarded_function_that_asks_a_question_is_signed_again_and_ends(shop, by_id):
    async def pay(amount):
        shop.effects.add("started", amount)
        shop.effects.add("paid", interrupt("Which account?"))

    guarded = gated(shop.backend.node(pay))

    async def work(state):
        await shop.backend.result(guarded(400))
        return {"status": "paid"}

    graph = shop.backend.chain(State, work)
    [question] = shop.approve(graph, shop.ask(graph))["__interrupt__"]
    again = shop.pause(graph, Command(resume={question.id: "main"} if by_id else "main"))
    assert (history(again), shop.effects.of("started")) == (["in_doubt"], [400])
    assert "paused inside the action" in again["refused"]["message"]
    assert shop.approve(graph, again)["status"] == "paid"
    assert (shop.paid, shop.effects.of("started")) == (["main"], [400, 400])


def test_a_receipt_without_an_id_is_never_the_answer_to_a_question_beside_it(shop):
    async def ask(state):
        return {"note": interrupt("Which account?")}

    builder = StateGraph(State)
    for node in (ask, shop.refund_node()):
        builder.add_node(node.__name__, shop.backend.node(node)).add_edge(START, node.__name__)
    graph = builder.compile(checkpointer=shop.backend.saver)
    shop.backend.invoke(graph, {"amount": 400})
    command = Command(resume=(receipt := shop.sign(shop.waiting())))
    result = shop.backend.invoke(graph, command)
    assert command.resume is receipt
    assert (payloads(result), shop.paid) == (["Which account?"], [400])


def test_a_recorded_result_is_handed_back_after_its_signer_has_left(shop, keys):
    pay = shop.gated_payment()

    async def work(state):
        return {"status": f"{await pay(100)}, {await pay(200)}"}

    graph = shop.backend.chain(State, work)
    [second] = payloads(shop.approve(graph, shop.ask(graph)))
    shop.change_policy((keys.lead.public, keys.stranger.public))
    assert shop.approve(graph, second, keys.deputy)["status"] == "paid 100, paid 200"
    assert shop.paid == [100, 200]


def test_rebuild_withdraws_a_request_that_an_edited_index_hid_when_the_thread_left_it(shop):
    graph = shop.refund_graph()
    shop.ask(graph)
    shop.backend.sql("UPDATE evidence_requests SET status = 'withdrawn'")
    second = shop.ask(graph)
    assert shop.ledger.rebuild().ok
    assert shop.waiting() == second


def test_a_signature_is_never_credited_to_whoever_is_given_its_key(shop, keys):
    graph = shop.refund_graph()
    payload = shop.ask(graph, 20_000)
    shop.approve(graph, payload)
    lead = keys.lead.public
    shop.change_policy((lead, keys.stranger.public), (keys.deputy.public, lead))
    [still] = payloads(shop.approve(graph, payload, keys.lead_spare))
    assert (still["signed_by"], shop.paid) == (["finance-lead"], [])


def test_a_denial_names_the_rules_that_nearly_let_the_action_through(shop):
    shop.change_policy(('name = "large-refund"\naction = "refund"', 'name = "x"\naction = "x"'))
    why = shop.backend.invoke(shop.refund_graph(), {"amount": 400})["why"]
    assert why == (
        "no rule in the policy matches this action. Near misses: rule 'small-refund': it needs "
        "amount lte 50; rule 'huge-refund': it needs amount gte 10000"
    )


def test_the_gate_warns_of_a_rule_that_misses_its_name_by_case(shop):
    rules = '[[rules]]\nname = "no"\naction = "Delete_User"\nband = "deny"\n'
    shop.change_policy(rules=rules + '[[rules]]\nname = "rest"\naction = "*"\nband = "act"\n')
    with pytest.warns(RuntimeWarning, match="deny rule 'no' does not apply to 'delete_user'"):
        shop.backend.invoke(shop.refund_graph(name="delete_user"), {"amount": 1})
