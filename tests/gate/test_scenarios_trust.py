"""Only signatures approve, and a person's no stands."""

import pytest
from langgraph.graph import START, StateGraph

from langgraph_evidence import ReceiptRefused
from tests.support.backend import payloads, thread
from tests.support.shop import (
    LEAD_LOSES_ROLE,
    LOOSER,
    State,
    amount,
    append,
    fail_once,
    history,
    request_id,
)


@pytest.mark.parametrize("loosened", ["before the rejection", "after it"])
def test_23_a_rejection_reaches_the_node_although_a_rule_now_allows_the_action(shop, loosened):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph, 80), verdict="reject", reason="No parcel.")
    if loosened == "after it":
        shop.ledger.submit(receipt)
    shop.change_policy(LOOSER)
    result = shop.backend.resume(graph, receipt)
    assert (result["status"], result["why"], shop.paid) == ("reject", "No parcel.", [])


def test_24_an_appended_pass_and_result_approve_nothing(damaged_shop):
    shop = damaged_shop
    graph = shop.refund_graph(idempotent=True)
    payload = shop.ask(graph)
    append(shop, request_id(payload), "pass", attempt=1, idempotent=True)
    append(shop, request_id(payload), "result", attempt=1, returned="paid")
    assert shop.pause(graph, None) == shop.waiting() == payload
    assert shop.paid == []
    assert shop.ledger.verify().problems[0].seq == shop.rows("pass")[0].seq
    shop.approve(graph, payload)
    assert shop.paid == [400]


def test_25_a_retry_needs_its_quorum_of_people_as_the_policy_now_has_them(shop, keys):
    graph = shop.refund_graph(fail_once(), idempotent=True)
    payload = shop.ask(graph, 20_000)
    shop.approve(graph, payload)
    with pytest.raises(ConnectionError):
        shop.approve(graph, payload, keys.deputy)
    deputy, spare = keys.deputy.public, keys.lead_spare.public
    shop.change_policy((deputy, keys.stranger.public), (spare, deputy))
    again = shop.pause(graph, None)
    assert (again["refused"]["code"], shop.paid) == ("not_authorized", [20_000])
    assert request_id(again) != request_id(payload)
    assert history(again) == ["in_doubt", "not_authorized"]


@pytest.mark.parametrize("column", ["status", "fingerprint", "place"])
def test_26_an_edited_index_hides_no_action_in_doubt(damaged_shop, column):
    shop = damaged_shop
    graph = shop.refund_graph(fail_once())
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.ask(graph))
    shop.backend.sql(f"UPDATE evidence_requests SET {column} = 'waiting'")
    again = shop.pause(graph, None)
    assert (history(again), shop.paid) == (["in_doubt"], [400])
    shop.approve(graph, again)
    assert len(set(shop.effects.of("key"))) == 1


def test_27_whoever_forks_a_paid_thread_cannot_approve_paying_again(shop, keys):
    graph = shop.refund_graph()
    payload = shop.ask(graph, config=thread(actor="clerk"))
    paused = shop.backend.get_state(graph).config["configurable"]
    shop.approve(graph, payload, keys.deputy)
    again = shop.pause(graph, None, {"configurable": {**paused, "actor": "finance-lead"}})
    assert again["request"]["asked_by"] == ["clerk", "finance-lead"]
    assert shop.refused(graph, shop.sign(again)).code == "self_approval"
    assert shop.paid == [400]


def test_28_a_quorum_that_a_policy_change_completes_is_decided_and_ready(shop, keys):
    graph = shop.refund_graph()
    payload = shop.ask(graph, 20_000)
    shop.ledger.submit(shop.sign(payload))
    shop.change_policy(*LEAD_LOSES_ROLE)
    shop.ledger.submit(shop.sign(payload, keys.deputy))
    assert (shop.waiting()["signed_by"], shop.ledger.ready()) == (["finance-deputy"], [])
    assert shop.backend.resume_ready(graph) == {}
    shop.change_policy()
    assert (shop.ledger.pending(), len(shop.ledger.ready())) == ([], 1)
    with pytest.raises(ReceiptRefused, match="already_decided"):
        shop.ledger.submit(shop.sign(payload, verdict="reject"))
    assert shop.backend.resume_ready(graph)["t"]["status"] == "paid"
    assert shop.paid == [20_000]


def test_32_a_receipt_without_an_id_finds_its_own_among_several_pauses(shop):
    builder = StateGraph(State)
    for each in (100, 200):

        async def pay(state, each=each):
            shop.pay(await shop.backend.gate({"amount": each}))

        builder.add_node(f"pay_{each}", shop.backend.node(pay)).add_edge(START, f"pay_{each}")
    graph = builder.compile(checkpointer=shop.backend.saver)
    asked = {amount(each): each for each in payloads(shop.backend.invoke(graph, {}))}
    assert payloads(shop.answer(graph, shop.sign(asked[200]))) == [asked[100]]
    assert (shop.paid, shop.waiting()) == ([200], asked[100])
    assert payloads(shop.answer(graph, shop.sign(asked[100]))) == []
    assert shop.paid == [200, 100]
