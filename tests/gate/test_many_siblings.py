"""LangGraph runs every paused task again for each answer. What that adds must not be ours."""

import asyncio
import operator
from collections import Counter
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send

from langgraph_evidence import ReceiptRefused
from langgraph_evidence.requests.delivery import WAKE
from langgraph_evidence.worker import Worker
from tests.support.backend import payloads, thread
from tests.support.shop import LOOSER, State, amount, request_id


class Batch(TypedDict):
    amounts: list
    paid: Annotated[list, operator.add]


def fan_out(shop, before=lambda amount: amount):
    """A graph with a gated task for each amount. `before` runs in each, and gives its amount."""

    async def refund(given):
        if decision := await shop.backend.gate({"amount": before(given)}):
            shop.pay(decision)
        return {"paid": [given]}

    builder = StateGraph(Batch).add_node("refund", shop.backend.node(refund))
    builder.add_conditional_edges(START, lambda s: [Send("refund", n) for n in s["amounts"]])
    return builder.compile(checkpointer=shop.backend.saver)


def waiting(shop, graph, given, name="t"):
    # One task at a time, so that the order of the tasks is known.
    result = shop.backend.invoke(graph, given, thread(name) | {"max_concurrency": 1})
    return {amount(payload): payload for payload in payloads(result)}


def answer(shop, graph, payload, name="t"):
    return waiting(shop, graph, Command(resume=shop.sign(payload)), name)


@pytest.mark.parametrize(
    ("kind", "durability"), [("sqlite", "exit"), ("async-sqlite", "async"), ("postgres", "sync")]
)
def test_an_answer_adds_no_more_to_the_log_if_more_siblings_wait(shop):
    graph, added = fan_out(shop), []
    for name, count in ("few", 2), ("many", 14):
        asked = waiting(shop, graph, {"amounts": [*range(400, 400 + count)]}, name)
        before = len(list(shop.ledger.rows(name)))
        assert answer(shop, graph, asked.pop(400), name) == asked
        added.append(sum(len(row.body) for row in list(shop.ledger.rows(name))[before:]))
    assert added[1] < 1.5 * added[0]
    assert shop.paid == [400, 400]


@pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
def test_a_sibling_whose_pause_differs_is_stored_again(shop):
    changes = {}
    graph = fan_out(shop, lambda given: changes.get(given, given))
    asked = waiting(shop, graph, {"amounts": [400, 500, 600, 20_000]})
    changes[500] = 5000
    shop.ledger.submit(shop.sign(asked[20_000]))
    now = answer(shop, graph, asked[400])
    assert now[5000]["refused"]["code"] == "action_changed"
    assert now[20_000]["signed_by"] == ["finance-lead"]
    stored = {amount(one.value): one.value for one in shop.backend.get_state(graph).interrupts}
    assert {given: stored[given] for given in (5000, 600, 20_000)} == now

    shop.change_policy(('name = "large-refund"', 'name = "large-refund"\nexpires = "1h"'))
    later = waiting(shop, graph, None)
    assert later[600]["refused"]["code"] == "rule_changed"
    assert request_id(later[600]) != request_id(asked[600])
    assert shop.paid == [400]


@pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
@pytest.mark.parametrize("news", ["signature", "rule_changed", "expired"])
def test_an_answer_to_one_brings_a_siblings_news_to_its_gate(shop, let_pass, news):
    shop.change_policy(('name = "huge-refund"', 'name = "huge-refund"\nexpires = "1h"'))
    graph = fan_out(shop)
    asked = waiting(shop, graph, {"amounts": [400, 500, 20_000]})
    if news == "signature":
        shop.ledger.submit(shop.sign(asked[500]))
    elif news == "rule_changed":
        shop.change_policy(('name = "huge-refund"', 'name = "vast-refund"'))
    else:
        let_pass(hours=2)
    now = answer(shop, graph, asked[400])
    assert shop.paid == [400, 500][: 1 + (news == "signature")]
    assert (now[20_000]["refused"] or {"code": "signature"})["code"] == news


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_pause_is_not_repeated_for_another_tenant(shop, backend):
    graph = shop.refund_graph(saver=backend.open(backend.policy, scope=("tenant",)))
    shop.ask(graph, config=thread(tenant="a"))
    with pytest.raises(ReceiptRefused, match=r"wrong_scope.* is for tenant 'a'"):
        backend.invoke(graph, Command(resume={"0" * 32: WAKE}), thread(tenant="b"))
    [refusal] = shop.rows("refused")
    assert (refusal.request, refusal.run) == (request_id(shop.waiting()), shop.rows("run")[-1].run)


@pytest.mark.parametrize("kind", ["async-sqlite"])
def test_a_new_call_beside_a_repeated_pause_takes_no_request_from_it(shop, backend):
    async def refund(state):
        calls = (backend.gate({"amount": given}) for given in amounts)
        await asyncio.gather(*calls, return_exceptions=True)

    amounts, graph = [400], backend.chain(State, refund)
    shop.ask(graph)
    amounts.append(500)
    backend.invoke(graph, Command(resume={"0" * 32: WAKE}))
    assert sorted(map(amount, shop.ledger.pending())) == [400, 500]


@pytest.mark.parametrize("kind", ["async-sqlite", "async-postgres"])
def test_an_action_that_fails_after_a_siblings_pause_is_asked_about_again(shop, backend):
    @task
    async def refund(given):
        if await backend.gate({"amount": given}, name="refund"):
            await asyncio.sleep(0.05)
            raise ConnectionError("the bank hung up")

    @entrypoint(checkpointer=backend.saver)
    async def graph(amounts):
        return await asyncio.gather(*map(refund, amounts))

    backend.invoke(graph, [400, 500])
    first = min(shop.ledger.pending(), key=amount)
    with suppress(ConnectionError):  # LangGraph drops it if the pause came first.
        shop.approve(graph, first)
    assert [item["why"] for item in shop.ledger.attention()] == ["in_doubt"]
    backend.call(Worker(graph), "run_once")
    assert shop.ledger.attention() == []
    pending = shop.ledger.pending()
    assert request_id(first) not in map(request_id, pending)
    assert sorted(map(amount, pending)) == [400, 500]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_pause_that_follows_a_failure_has_a_row_of_its_own(shop):
    divisor = [1]
    graph = fan_out(shop, lambda given: given // divisor[0])
    waiting(shop, graph, {"amounts": [400]})
    divisor[0] = 0
    with pytest.raises(ZeroDivisionError):
        waiting(shop, graph, None)
    divisor[0] = 1
    waiting(shop, graph, None)
    kinds = [row.kind for row in shop.ledger.rows("t") if row.kind in ("pause", "error")]
    assert kinds == ["pause", "error", "pause"]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_waiting_sibling_costs_no_statement(shop):
    graph, counts = fan_out(shop), []
    for name, count in ("few", 2), ("many", 22):
        asked, statements = waiting(shop, graph, {"amounts": [*range(400, 400 + count)]}, name), []
        shop.backend.saver.conn.set_trace_callback(statements.append)
        answer(shop, graph, asked[400], name)
        shop.backend.saver.conn.set_trace_callback(None)
        counts.append(Counter(statement.split()[0] for statement in statements))
    more = counts[1] - counts[0]
    assert more.keys() <= {"SELECT"}
    assert more.total() < 10  # Longer lists are read in more pages.


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_copied_row_hides_no_rejection_from_the_next_sibling(damaged_shop):
    """The copy gives the thread the same last hash as when the first sibling looked."""
    shop, meanwhile = damaged_shop, []

    def reject_and_copy():
        *_, last = shop.ledger.rows("t")
        shop.ledger.submit(shop.sign(shop.ledger.pending()[-1], verdict="reject"))
        shop.backend.sql(
            "INSERT INTO evidence_rows SELECT thread_id, (SELECT max(seq) + 1 FROM evidence_rows),"
            f" kind, time, node, request, body FROM evidence_rows WHERE seq = {last.seq}"
        )

    def before(given):
        if given == 80 and meanwhile:
            meanwhile.pop()()
        return given

    graph = fan_out(shop, before)
    waiting(shop, graph, {"amounts": [400, 80, 80]})
    shop.change_policy(LOOSER)
    meanwhile.append(reject_and_copy)
    waiting(shop, graph, None)
    assert (shop.paid, meanwhile) == ([], [])
