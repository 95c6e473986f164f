"""A node that runs again finds each call's own request, answer and result."""

import asyncio
from contextlib import suppress
from contextvars import copy_context

import pytest
from langgraph.errors import GraphInterrupt
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_evidence import NotApproved, gated
from tests.support.backend import payloads
from tests.support.matrix import one_case_on_other_savers
from tests.support.shop import LOOSER, State, amount, fail_once, history, prepare, request_id

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])


def guarded(shop, body):
    function = gated(name="refund")(shop.backend.node(body))
    return lambda value: shop.backend.result(function(value))


@pytest.mark.parametrize(
    ("value", "verdict", "first"),
    [(10, None, "by mail"), (400, "approve", "by mail"), (400, "reject", None)],
)
@one_case_on_other_savers
def test_a_function_that_is_not_run_again_still_uses_up_its_answers(shop, value, verdict, first):
    async def pay(amount):
        return interrupt("How?")

    call, got = guarded(shop, pay), []

    async def work(state):
        try:
            how = await call(value)
        except NotApproved:
            how = None
        got.append((how, interrupt("Close the account?")))

    graph = shop.backend.chain(State, work)
    result = shop.backend.invoke(graph, {})
    if verdict:
        shop.approve(graph, *payloads(result))
    result = shop.answer(graph, "by mail")
    if verdict:
        result = shop.backend.resume(graph, shop.sign(*payloads(result), verdict=verdict))
    assert payloads(result) == ["Close the account?"]
    shop.answer(graph, "no")
    assert got == [(first, "no")]


def test_after_an_edit_a_recorded_function_leaves_the_next_question_its_answer(shop):
    async def pay(amount):
        return interrupt("How?")

    call = guarded(shop, pay)

    async def work(state):
        return {"status": f"{await call(10)}, {interrupt('Close the account?')}"}

    graph = shop.backend.chain(State, prepare, work)
    shop.backend.invoke(graph, {})
    shop.answer(graph, "by mail")
    shop.edit(graph, {"note": "Edited."})
    assert payloads(shop.backend.invoke(graph, None)) == ["Close the account?"]
    assert shop.answer(graph, "no")["status"] == "by mail, no"


def test_a_task_after_a_recorded_function_that_called_one_is_not_run_again(shop):
    async def settle(future):
        return await future if shop.backend.is_async else future.result()

    async def look_up():
        return "found"

    async def pay(amount):
        shop.effects.add("paid", amount)

    async def reserve(amount):
        return await settle(task(shop.backend.node(look_up))())

    async def pay_small():
        await guarded(shop, pay)(40)

    async def work(state):
        await guarded(shop, reserve)(10)
        await settle(task(shop.backend.node(pay_small))())
        interrupt("Anything else?")

    graph = shop.backend.chain(State, work)
    shop.backend.invoke(graph, {})
    assert (payloads(shop.answer(graph, "no")), shop.paid) == ([], [40])


def test_a_subgraph_after_a_recorded_function_that_called_one_keeps_its_own_state(shop):
    builder = StateGraph(State).add_node("refund", shop.backend.node(shop.refund_node()))
    inner = builder.add_edge(START, "refund").compile()

    async def small(amount):
        await shop.backend.acall(inner, "invoke", {"amount": amount})

    async def work(state):
        await guarded(shop, small)(10)
        await shop.backend.acall(inner, "invoke", {"amount": 400})

    graph = shop.backend.chain(State, work)
    shop.approve(graph, shop.ask(graph))
    assert shop.paid == [10, 400]


def test_the_answer_to_a_subgraphs_question_can_come_with_the_second_receipt(shop):
    async def ask(state):
        shop.effects.add("paid", interrupt("Which account?"))

    inner = (
        StateGraph(State).add_node("ask", shop.backend.node(ask)).add_edge(START, "ask").compile()
    )

    async def pay(amount):
        await shop.backend.acall(inner, "invoke", {})

    async def work(state):
        await guarded(shop, pay)(400)

    graph = shop.backend.chain(State, work)
    [question] = shop.approve(graph, shop.ask(graph))["__interrupt__"]
    again = shop.pause(graph, Command(resume="main"))
    assert "send it again with the receipt" in again["refused"]["message"]
    result = shop.answer(graph, {request_id(again): shop.sign(again), question.id: "main"})
    assert (payloads(result), shop.paid) == ([], ["main"])


def test_a_call_that_is_reached_first_takes_no_request_from_a_slower_one(shop):
    pay = shop.gated_payment(name="refund")

    async def quick():
        await pay(100)
        await pay(10)

    async def work(state):
        # Each branch has a context of its own, as under gather, and here they keep their order.
        for branch in (quick, lambda: pay(200)):
            with suppress(GraphInterrupt):
                if shop.backend.is_async:
                    await asyncio.create_task(branch())
                else:
                    copy_context().run(shop.backend.node(branch))

    graph = shop.backend.chain(State, work)
    shop.backend.invoke(graph, {})
    for payload in shop.ledger.pending():
        shop.ledger.submit(shop.sign(payload))
    assert payloads(shop.backend.resume_ready(graph)["t"]) == []
    assert shop.paid == [100, 10, 200]


def test_an_action_in_doubt_that_is_changed_and_changed_back_leaves_one_request(shop):
    graph = shop.refund_graph(fail_once())
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.ask(graph))
    shop.pause(graph, None)
    shop.pause(graph, Command(update={"amount": 500}))
    shop.edit(graph, {"amount": 400})
    payload = shop.pause(graph, None)
    assert (shop.waiting()["request"], amount(payload)) == (payload["request"], 400)
    assert "in_doubt" in history(payload)
    assert "it was not run again" in payload["refused"]["message"]
    shop.approve(graph, payload)
    assert len(set(shop.effects.of("key"))) == 1


@pytest.mark.parametrize("question", [False, True])
def test_a_request_that_the_edited_run_does_not_come_back_to_is_withdrawn(shop, question):
    async def work(state):
        if "note" in state and question:
            interrupt("Are you sure?")
        name = "payout" if "note" in state and not question else "refund"
        shop.pay(await shop.backend.gate({"amount": 400}, name=name))

    graph = shop.backend.chain(State, prepare, work)
    first = shop.ask(graph)
    shop.edit(graph, {"note": "Edited."})
    shop.pause(graph, None)
    assert (request_id(shop.waiting()) == request_id(first)) == question


def test_a_receipt_without_an_id_answers_no_question_that_is_asked_for_the_first_time(shop):
    questions = []

    async def work(state):
        if questions:
            return {"note": interrupt(questions[0])}
        await shop.backend.gate({"amount": 400}, name="refund")

    graph = shop.backend.chain(State, work)
    receipt = shop.sign(shop.ask(graph))
    questions.append("Close the account?")
    assert payloads(shop.answer(graph, receipt)) == questions


def test_erasing_the_context_of_an_action_in_doubt_keeps_the_doubt_and_the_key(shop):
    graph = shop.refund_graph(fail_once())
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.pause(graph, {"amount": 80, "order": "order of Ada"}))
    shop.pause(graph, None)
    assert shop.ledger.erase(thread="t", containing="of Ada", reason="Asked to be forgotten.")
    shop.edit(graph, {"order": "A-1"})
    shop.change_policy(LOOSER)
    shop.approve(graph, shop.pause(graph, None))
    assert (shop.paid, len(set(shop.effects.of("key")))) == ([80, 80], 1)
