"""Edits, loops and repeated calls around gates that are not at the top of a plain graph."""

import json

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send, interrupt

from langgraph_evidence import ReceiptRefused, gated
from tests.support.backend import payloads
from tests.support.shop import State, amount, fail_once, history, prepare, request_id

pytestmark = pytest.mark.parametrize(
    ("kind", "durability"), [("sqlite", "sync"), ("async-sqlite", "exit"), ("postgres", "async")]
)


def inner_graph(shop, after_paying=None, loop=False):
    builder = StateGraph(State).add_node("prepare", shop.backend.node(prepare))
    builder.add_node("refund", shop.backend.node(shop.refund_node(after_paying)))
    builder.add_edge(START, "prepare").add_edge("prepare", "refund")
    builder.add_conditional_edges(
        "refund", lambda _: "refund" if loop and len(shop.paid) < 2 else END
    )
    return builder.compile()


def outer_graph(shop, inner):
    builder = StateGraph(State).add_node("prepare", shop.backend.node(prepare))
    builder.add_node("inner", inner).add_edge(START, "prepare").add_edge("prepare", "inner")
    return builder.compile(checkpointer=shop.backend.saver)


def edit_at(shop, graph, level, values):
    state = shop.backend.get_state(graph, subgraphs=True)
    shop.edit(graph, values, state.tasks[0].state.config if level == "subgraph" else None)


@pytest.mark.parametrize("level", ["root", "subgraph"])
def test_an_unrelated_edit_keeps_a_receipt_for_a_gate_in_a_subgraph(shop, level):
    graph = outer_graph(shop, inner_graph(shop))
    payload = shop.ask(graph)
    edit_at(shop, graph, level, {"note": "Rang twice."})
    assert request_id(shop.waiting()) == request_id(payload)
    assert shop.approve(graph, payload)["status"] == "paid"
    assert shop.paid == [400]


@pytest.mark.parametrize("level", ["root", "subgraph"])
def test_an_edited_amount_voids_a_receipt_for_a_gate_in_a_subgraph(shop, level):
    graph = outer_graph(shop, inner_graph(shop))
    receipt = shop.sign(shop.ask(graph))
    edit_at(shop, graph, level, {"amount": 4000})
    assert shop.refused(graph, receipt).code == "action_changed"
    shop.approve(graph, shop.waiting())
    assert shop.paid == [4000]


def test_a_failure_after_a_gate_in_a_subgraph_is_in_doubt(shop):
    graph = outer_graph(shop, inner_graph(shop, fail_once()))
    receipt = shop.sign(shop.ask(graph))
    with pytest.raises(ConnectionError):
        shop.backend.resume(graph, receipt)
    assert shop.refused(graph, receipt).code == "in_doubt"
    assert (shop.paid, history(shop.waiting())) == ([400], ["in_doubt"])


def test_each_turn_of_a_loop_in_a_subgraph_needs_its_own_receipt(shop):
    graph = outer_graph(shop, inner_graph(shop, loop=True))
    receipt = shop.sign(shop.ask(graph))
    [second] = payloads(shop.backend.resume(graph, receipt))
    assert shop.refused(graph, receipt).code == "already_used"
    assert shop.paid == [400]
    assert payloads(shop.approve(graph, second)) == []
    assert shop.paid == [400, 400]


@pytest.mark.parametrize("gate", ["bare", "@gated"])
def test_a_subgraph_called_twice_in_one_node_asks_twice(shop, durability, gate):
    pay = shop.gated_payment()

    async def refund(state):
        await pay(state["amount"])

    builder = StateGraph(State).add_node(shop.backend.node(refund)).add_edge(START, "refund")
    inner = inner_graph(shop) if gate == "bare" else builder.compile()

    async def both(state):
        for _ in range(2):
            await shop.backend.acall(inner, "invoke", state)

    graph = shop.backend.chain(State, both)
    [second] = payloads(shop.approve(graph, shop.ask(graph)))
    assert shop.paid == [400]
    asked = payloads(shop.approve(graph, second))
    if (gate, durability) == ("bare", "exit"):
        # In this mode LangGraph does not save a subgraph that finished, and runs it again.
        assert "finished but was not saved" in asked[0]["refused"]["message"]
        assert shop.paid == [400]
    else:
        assert (asked, shop.paid) == ([], [400, 400])


def test_a_gated_task_called_twice_asks_twice_and_survives_a_later_question(shop):
    backend = shop.backend

    async def pay(amount):
        shop.effects.add("paid", amount)

    paying = task(gated(backend.node(pay)))

    async def settle(given):
        for _ in range(2):
            future = paying(100)
            await future if backend.is_async else future.result()
        return {"note": interrupt("Anything else?")}

    graph = entrypoint(checkpointer=backend.saver)(backend.node(settle))
    [second] = payloads(shop.approve(graph, shop.ask(graph)))
    assert shop.refusal(graph, "stray") == "not_a_receipt"
    assert payloads(shop.approve(graph, second)) == ["Anything else?"]
    assert (shop.answer(graph, "no"), shop.paid) == ({"note": "no"}, [100, 100])


def test_identical_sends_are_separate_requests(shop):
    async def pay(state):
        shop.pay(await shop.backend.gate(state))

    builder = StateGraph(State).add_node("pay", shop.backend.node(pay))
    builder.add_conditional_edges(START, lambda _: [Send("pay", {"amount": 100})] * 2)
    graph = builder.compile(checkpointer=shop.backend.saver)
    first, second = payloads(shop.backend.invoke(graph, {}))
    shop.approve(graph, second)
    assert (shop.paid, request_id(shop.waiting())) == ([100], request_id(first))


def test_an_edit_between_parallel_approvals_pays_neither_branch_twice(shop):
    builder = StateGraph(State).add_node("prepare", shop.backend.node(prepare))
    pay = shop.gated_payment()
    for each in (100, 200):

        async def branch(state, each=each):
            await pay(each)

        builder.add_node(f"pay_{each}", shop.backend.node(branch)).add_edge(
            "prepare", f"pay_{each}"
        )
    graph = builder.add_edge(START, "prepare").compile(checkpointer=shop.backend.saver)
    asked = {amount(each): each for each in payloads(shop.backend.invoke(graph, {}))}
    shop.approve(graph, asked[100])
    shop.edit(graph, {"note": "Rang twice."}, as_node="prepare")
    assert payloads(shop.approve(graph, asked[200])) == []
    assert shop.paid == [100, 200]


def test_a_plain_interrupt_beside_a_gate_gets_only_its_own_answer(shop):
    async def ask(state):
        return {"note": interrupt("Which colour?")}

    builder = StateGraph(State).add_node("ask", shop.backend.node(ask)).add_edge(START, "ask")
    builder.add_node("refund", shop.backend.node(shop.refund_node())).add_edge(START, "refund")
    graph = builder.compile(checkpointer=shop.backend.saver)
    shop.backend.invoke(graph, {"amount": 400})
    assert payloads(shop.approve(graph, shop.waiting())) == ["Which colour?"]
    result = shop.answer(graph, "green")
    assert (result.get("note"), result["status"], shop.paid) == ("green", "paid", [400])


def test_a_receipt_as_json_text_opens_its_gate_and_reaches_no_later_question(shop):
    pay = shop.gated_payment()

    async def work(state):
        await pay(100)
        return {"note": interrupt("Anything else?")}

    graph = shop.backend.chain(State, work)
    text = json.dumps(shop.sign(shop.ask(graph)))
    assert payloads(shop.answer(graph, text)) == ["Anything else?"]
    assert shop.pause(graph, None) == "Anything else?"
    with pytest.raises(ReceiptRefused, match="already_used"):
        shop.answer(graph, text)
    assert (shop.answer(graph, "no")["note"], shop.paid) == ("no", [100])
