"""The bands, the payload, and how requests are replaced, withdrawn and met again."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy

from langgraph_evidence import EvidenceError, GateError, ReceiptRefused, gated, gated_interrupt
from tests.support.backend import TIMEOUT, Backend, payloads, thread
from tests.support.keys import RULES
from tests.support.matrix import one_case_on_other_savers
from tests.support.shop import (
    Shop,
    State,
    amount,
    fail_once,
    history,
    prepare,
    request_id,
    revoke_lead,
)


@pytest.fixture(params=["sqlite", "async-postgres"])
def kind(request):
    return request.param


def test_the_payload_is_plain_json_and_its_interrupt_carries_the_request_id(shop):
    graph = shop.refund_graph(alternatives=["a voucher"])
    [paused] = shop.backend.invoke(graph, {"amount": 400}, thread(actor="clerk"))["__interrupt__"]
    payload, request = paused.value, paused.value["request"]
    assert json.loads(json.dumps(payload)) == payload == shop.waiting()
    for_people = {"refused", "signed_by", "graph", "scope", "description"}
    assert set(payload) == {"type", "request", "salts", "digest"} | for_people
    assert (payload["type"], payload["refused"], payload["signed_by"]) == (
        "gated_approval",
        None,
        [],
    )
    assert (request["id"], request["thread"], request["name"]) == (paused.id, "t", "refund")
    assert (request["action"], request["context"]) == ({"amount": 400}, {"order": "A-1"})
    assert (request["alternatives"], request["asked_by"]) == (["a voucher"], ["clerk"])
    assert request["rule"]["name"] == "large-refund"
    assert shop.backend.get_state(graph).interrupts == (paused,)


def test_the_decision_names_the_request_the_rule_the_approver_and_the_reason(shop):
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    shop.approve(graph, payload)
    [decision] = shop.decisions
    assert decision
    assert (decision.verdict, decision.reason) == ("approve", "Matches the return.")
    assert (decision.approvers, decision.rule) == (("finance-lead",), "large-refund")
    assert (decision.request_id, decision.attempt) == (request_id(payload), 1)


def test_act_goes_on_by_rule_and_passes_again_under_one_key(shop):
    graph = shop.refund_graph(fail_once())
    with pytest.raises(ConnectionError):
        shop.backend.invoke(graph, {"amount": 50})
    assert shop.backend.invoke(graph, None)["status"] == "paid"
    assert {(each.rule, each.approvers) for each in shop.decisions} == {("small-refund", ())}
    assert shop.effects.of("attempt") == [1, 2]
    assert len(set(shop.effects.of("key"))) == 1
    assert shop.ledger.pending() == []


def test_review_goes_on_and_stays_before_a_person_until_they_answer(shop, keys):
    graph = shop.refund_graph(name="notify")
    assert shop.backend.invoke(graph, {"amount": 400})["status"] == "paid"
    with pytest.raises(ReceiptRefused, match="not_authorized"):
        shop.ledger.submit(shop.sign(shop.waiting()))
    shop.ledger.submit(shop.sign(shop.waiting(), keys.support))
    assert shop.ledger.pending() == shop.ledger.ready() == []
    assert shop.paid == [400]


@pytest.mark.parametrize(
    ("name", "value", "why"), [("wire", 20, "no rule"), ("refund", "lots", "cannot be evaluated")]
)
def test_what_no_rule_can_judge_is_denied_and_its_action_cannot_be_read(shop, name, value, why):
    result = shop.backend.invoke(shop.refund_graph(name=name), {"amount": value})
    assert result["status"] == "deny"
    assert why in result["why"]
    [decision] = shop.decisions
    assert not decision
    with pytest.raises(EvidenceError):
        shop.pay(decision)
    assert shop.paid == shop.ledger.pending() == []


def test_a_refusal_is_recorded_once_however_often_the_node_runs(shop):
    graph = shop.refund_graph()
    shop.ask(graph)
    assert shop.refusal(graph, True) == "not_a_receipt"
    shop.pause(graph, None)
    shop.pause(graph, None)
    assert len(shop.rows("refused")) == len(shop.rows("request")) == 1


def test_a_changed_context_asks_again(shop):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    shop.edit(graph, {"order": "B-2"})
    refused = shop.refused(graph, receipt)
    assert (refused.code, "context.order" in refused.message) == ("action_changed", True)
    assert shop.paid == []


def test_changing_the_amount_back_does_not_revive_the_first_receipt(shop):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    for value in (4000, 400):
        shop.edit(graph, {"amount": value})
        shop.pause(graph, None)
    assert shop.refused(graph, receipt).code == "action_changed"
    assert (shop.paid, amount(shop.waiting())) == ([], 400)


def test_a_used_request_stays_used_after_update_state(shop):
    graph = shop.refund_graph(fail_once())
    receipt = shop.sign(shop.ask(graph))
    with pytest.raises(ConnectionError):
        shop.backend.resume(graph, receipt)
    shop.edit(graph, {"note": "Try again."})
    assert history(shop.pause(graph, Command(resume=receipt))) == ["in_doubt"]
    assert shop.paid == [400]


@pytest.mark.parametrize("change", ["key revoked", "rule tightened", "expired"])
@one_case_on_other_savers
def test_an_idempotent_gate_is_checked_afresh_before_it_passes_again(
    shop, keys, make_policy, let_pass, change
):
    text = keys.policy_text(RULES.replace('"large-refund"', '"large-refund"\nexpires = "1h"'))
    shop.backend.saver.policy = make_policy(text)
    graph = shop.refund_graph(fail_once(), idempotent=True)
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.ask(graph))
    if change == "expired":
        let_pass(hours=2)
    elif change == "key revoked":
        shop.backend.saver.policy = make_policy(revoke_lead(text, keys))
    else:
        shop.backend.saver.policy = make_policy(text.replace("10000", "100"))
    payload = shop.pause(graph, None)
    assert shop.paid == [400]
    shop.approve(graph, payload, keys.deputy)
    if change == "rule tightened":
        shop.approve(graph, payload)
    assert shop.paid == [400, 400]
    assert len(set(shop.effects.of("key"))) == 1


def test_a_rejection_is_replayed_when_the_node_runs_again(shop):
    fail = fail_once()

    async def refund(state):
        decision = await shop.backend.gate({"amount": 400})
        fail()
        return {"status": decision.verdict, "why": decision.reason}

    graph = shop.backend.chain(State, refund)
    with pytest.raises(ConnectionError):
        shop.backend.resume(graph, shop.sign(shop.ask(graph), verdict="reject", reason="Late."))
    result = shop.backend.invoke(graph, None)
    assert (result["status"], result["why"]) == ("reject", "Late.")
    assert len(shop.rows("request")) == 1


@pytest.mark.parametrize("how", ["new input", "fork", "as_node", "deletion"])
def test_a_request_is_withdrawn_when_the_thread_moves_on(shop, how):
    graph, backend = shop.refund_graph(), shop.backend
    first = shop.ask(graph)
    if how == "new input":
        shop.ask(graph)
    elif how == "fork":
        shop.pause(graph, None, backend.get_state(graph).parent_config)
    elif how == "as_node":
        shop.edit(graph, {"status": "settled by hand"}, as_node="refund")
    else:
        backend.call(backend.saver, "delete_thread", "t")
    pending = [request_id(payload) for payload in shop.ledger.pending()]
    assert request_id(first) not in pending
    assert len(pending) == (how in ("new input", "fork"))
    assert shop.refused(graph, shop.sign(first)).code == "withdrawn"
    assert shop.paid == []


def test_a_request_is_withdrawn_when_the_run_ends_without_meeting_it(shop):
    async def refund(state):
        if state["amount"]:
            shop.pay(await shop.backend.gate({"amount": state["amount"]}))

    graph = shop.backend.chain(State, prepare, refund)
    receipt = shop.sign(shop.ask(graph))
    assert payloads(shop.backend.invoke(graph, Command(update={"amount": 0}))) == []
    assert shop.ledger.pending() == []
    assert shop.refused(graph, receipt).code == "withdrawn"


def test_goto_cannot_walk_round_a_gate_in_the_node_that_acts(shop):
    graph = shop.refund_graph()
    shop.ask(graph)
    assert payloads(shop.backend.invoke(graph, Command(goto="refund")))
    assert shop.paid == []


def test_receipts_sent_by_id_are_all_filed_by_one_run(shop):
    builder = StateGraph(State)
    for each in (100, 200, 300):

        async def pay(state, each=each):
            shop.pay(await shop.backend.gate({"amount": each}))

        builder.add_node(f"pay_{each}", shop.backend.node(pay)).add_edge(START, f"pay_{each}")
    graph = builder.compile(checkpointer=shop.backend.saver)
    asked = {amount(each): each for each in payloads(shop.backend.invoke(graph, {}))}
    # Each is sent under the other's id: a receipt counts for the request that it names.
    crossed = {
        request_id(asked[100]): shop.sign(asked[300]),
        request_id(asked[300]): shop.sign(asked[100]),
    }
    [left] = payloads(shop.answer(graph, crossed))
    assert (sorted(shop.paid), amount(left), left["refused"]) == ([100, 300], 200, None)


def test_a_second_worker_stands_down_while_the_first_is_paying(shop, policy, monkeypatch):
    monkeypatch.setattr("langgraph_evidence.runs.run.BUSY_SECONDS", 0.2)
    paying, finish = threading.Event(), threading.Event()

    def slowly():
        paying.set()
        assert finish.wait(TIMEOUT)

    graph = shop.refund_graph(slowly)
    receipt = shop.sign(shop.ask(graph))
    with _another_worker(shop, policy) as other, ThreadPoolExecutor() as pool:
        first = pool.submit(shop.backend.resume, graph, receipt)
        try:
            assert paying.wait(TIMEOUT)
            retrying = other.refund_graph(retry=RetryPolicy(retry_on=Exception, max_attempts=99))
            with pytest.raises(ReceiptRefused) as caught:
                other.answer(retrying, receipt)
        finally:
            finish.set()
        assert first.result()["status"] == "paid"
    assert caught.value.code == "busy"
    assert (shop.paid, shop.effects.of("confirmed")) == ([400], ["paid"])
    assert shop.ledger.pending() == []


@contextmanager
def _another_worker(shop, policy):
    with Backend(shop.backend.kind, shop.backend.db, policy) as backend:
        yield Shop(backend, shop.keys, shop.effects)


def test_a_streamed_run_pauses_and_resumes(shop):
    graph, backend = shop.refund_graph(), shop.backend
    [payload] = payloads(backend.call(graph, "stream", {"amount": 400}, thread())[-1])
    updates = backend.call(graph, "stream", Command(resume=shop.sign(payload)), thread())
    assert updates[0] == {"refund": {"status": "paid"}}
    assert shop.paid == [400]


def test_resume_ready_leaves_the_threads_of_another_graph_alone(shop):
    async def pay(state):
        shop.pay(await shop.backend.gate({"amount": state["amount"]}))

    refunds, payments = shop.refund_graph(), shop.backend.chain(State, pay)
    shop.ledger.submit(shop.sign(shop.ask(refunds, 400, thread("refund"))))
    shop.ledger.submit(shop.sign(shop.ask(payments, 700, thread("payment"))))
    assert list(shop.backend.resume_ready(payments)) == ["payment"]
    assert list(shop.backend.resume_ready(refunds)) == ["refund"]
    assert shop.paid == [700, 400]


@pytest.mark.parametrize("kind", ["async-sqlite", "async-postgres"])
def test_the_sync_gate_works_in_a_sync_node_but_not_on_the_event_loop(shop):
    def refund(state):
        shop.pay(gated_interrupt({"amount": state["amount"]}, name="refund"))

    async def on_the_loop(state):
        refund(state)

    with pytest.raises(GateError, match="agated_interrupt"):
        shop.backend.invoke(shop.backend.chain(State, on_the_loop), {"amount": 20}, thread("loop"))
    builder = StateGraph(State).add_node(refund).add_edge(START, "refund")
    graph = builder.compile(checkpointer=shop.backend.saver)
    shop.approve(graph, shop.ask(graph))
    assert shop.paid == [400]


def test_a_gate_outside_a_graph_is_an_error():
    with pytest.raises(GateError, match="graph"):
        gated_interrupt({"amount": 20}, name="refund")


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_static_methods_first_argument_is_signed_whatever_its_name(shop):
    class Desk:
        @staticmethod
        @gated
        def pay(cls, amount):
            shop.effects.add("paid", amount)

    async def book(state):
        Desk.pay("economy", state["amount"])

    asked = shop.ask(shop.backend.chain(State, book))
    assert asked["request"]["action"] == {"cls": "economy", "amount": 400}
