"""Whoever starts, forks or edits has asked. Whoever only resumes has not."""

import asyncio
import threading
from functools import partial
from importlib import import_module

import pytest
from langgraph.graph import StateGraph
from langgraph.types import Command, interrupt

from langgraph_evidence import GateError, Ledger, ReceiptRefused
from tests.support.backend import TIMEOUT, Backend, payloads, thread
from tests.support.matrix import one_case_on_other_savers
from tests.support.shop import EXPIRING, Shop, State, amount, prepare, request_id
from tests.support.waiting import started

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
LEAD = thread(actor="finance-lead")


def askers(payload):
    return payload["request"]["asked_by"]


def at(snapshot, **who):
    return {"configurable": {**snapshot.config["configurable"], **who}}


@pytest.mark.parametrize("starter", [None, "clerk"])
@pytest.mark.parametrize("how", ["none", "receipt", "junk", "junk by id", "at the checkpoint"])
@one_case_on_other_savers
def test_whoever_only_resumes_has_not_asked(shop, let_pass, how, starter):
    shop.change_policy(EXPIRING)
    graph = shop.refund_graph()
    first = shop.ask(graph, config=thread(actor=starter))
    answer = {"junk": True, "junk by id": {request_id(first): True}}.get(how, shop.sign(first))
    config = at(shop.backend.get_state(graph), actor="finance-lead") if "at" in how else LEAD
    let_pass(hours=2)
    second = shop.pause(graph, None if how == "none" else Command(resume=answer), config)
    assert request_id(second) != request_id(first)
    assert askers(second) == [starter] * bool(starter)


@pytest.mark.parametrize("by_id", [False, True])
@one_case_on_other_savers
def test_whoever_answers_a_question_on_the_way_has_asked(shop, by_id):
    async def how_much(state):
        return {"amount": interrupt("How much?")}

    graph = shop.backend.chain(State, how_much, shop.refund_node())
    [question] = shop.backend.invoke(graph, {}, thread(actor="clerk"))["__interrupt__"]
    payload = shop.pause(graph, Command(resume={question.id: 400} if by_id else 400), LEAD)
    assert askers(payload) == ["clerk", "finance-lead"]


def test_whoever_answers_a_question_before_it_is_asked_has_asked(shop):
    async def how_much(state):
        return {"amount": interrupt("How much?")}

    graph = shop.backend.chain(State, how_much, shop.refund_node())
    shop.backend.invoke(graph, {}, thread(actor="clerk"), interrupt_before=["how_much"])
    assert askers(shop.pause(graph, Command(resume=400), LEAD)) == ["clerk", "finance-lead"]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_input_that_cannot_be_saved_leaves_the_askers(shop, backend):
    async def pay_fee(state):
        await backend.gate({"amount": 1})

    fee = shop.ask(graph := backend.chain(State, pay_fee, shop.refund_node()), config=LEAD)
    with pytest.raises(TypeError, match="serializable"):
        backend.invoke(graph, {"note": object()}, thread(actor="clerk"))
    [refund] = payloads(shop.approve(graph, fee, shop.keys.deputy))
    assert askers(refund) == ["finance-lead", "clerk"]


@pytest.mark.parametrize("place", ["configurable", "metadata"])
def test_input_that_langgraph_drops_leaves_the_askers(shop, backend, place):
    def job(actor):
        config = {"metadata": {}} | thread(actor=actor)
        config[place]["run_id"] = "job-7"
        return config

    graph = shop.refund_graph()
    backend.invoke(graph, {"amount": 400}, job("finance-lead"), interrupt_before=["refund"])
    asked = shop.ask(graph, 7, job("clerk"))
    assert (amount(asked), askers(asked)) == (400, ["finance-lead", "clerk"])


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("slow", ["the first run", "a resume", "the other's run"])
@pytest.mark.parametrize("stops", [[], ["refund"]])
@one_case_on_other_savers
def test_runs_that_overlap_keep_the_asker_of_the_action(shop, backend, slow, stops):
    entered, go_on = threading.Event(), threading.Event()

    def check(state):
        if (state["amount"] == 5) == (slow == "the other's run"):
            entered.set()
            go_on.wait(TIMEOUT)
        if state["amount"] == 5 and slow == "the other's run":
            raise ConnectionError

    builder = StateGraph(State).add_sequence([check, backend.node(shop.refund_node())])
    graph = builder.set_entry_point("check").compile(backend.saver)
    lead = partial(backend.invoke, graph, {"amount": 400}, LEAD, interrupt_before=stops)
    clerk = partial(backend.invoke, graph, {"amount": 5}, thread(actor="clerk"))
    if slow == "a resume":
        lead(interrupt_before=["check"])
        lead = partial(backend.invoke, graph, None, interrupt_before=stops)
    first, second = (clerk, lead) if slow == "the other's run" else (lead, clerk)
    running = started(first)
    assert entered.wait(TIMEOUT)
    second()
    go_on.set()
    running.exception(TIMEOUT)
    if stops:
        backend.invoke(graph, None)
    asked = shop.waiting()
    assert (amount(asked), "finance-lead" in askers(asked)) == (400, True)


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_whoever_asked_in_the_turn_before_has_not_asked_at_any_gate_of_this_one(shop, backend):
    async def pay_fee(state):
        await backend.gate({"amount": 1}, name="refund")

    graph = backend.chain(State, pay_fee, shop.refund_node())
    backend.invoke(graph, {"amount": 5}, LEAD)
    assert askers(shop.ask(graph, 400, thread(actor="clerk"))) == ["clerk"]


@pytest.mark.parametrize("durability", ["sync"])
def test_nor_have_they_if_another_turn_begins_meanwhile(shop, backend):
    def check(state):
        if state["amount"] == 400:
            started(
                lambda: backend.invoke(graph, {"amount": 5}, interrupt_before=["check"])
            ).result(TIMEOUT)

    builder = StateGraph(State).add_sequence([check, backend.node(shop.refund_node())])
    graph = builder.set_entry_point("check").compile(backend.saver)
    backend.invoke(graph, {"amount": 1}, LEAD)
    assert askers(shop.ask(graph, 400, thread(actor="clerk"))) == ["clerk"]


def test_a_gate_answers_on_a_branch_that_a_later_turn_has_gone_round(shop, backend):
    graph = shop.refund_graph()
    backend.invoke(graph, {"amount": 1}, LEAD)
    after_first = backend.get_state(graph)
    backend.invoke(graph, {"amount": 2}, thread(actor="clerk"))
    *_, in_second = (
        one
        for one in backend.call(graph, "get_state_history", thread())
        if one.next == ("refund",) and one.values["amount"] == 2
    )
    backend.invoke(graph, {"amount": 3}, at(after_first, actor="clerk"))
    started(lambda: backend.invoke(graph, None, at(in_second))).result(TIMEOUT)
    assert shop.paid == [1, 2, 3, 2]


@pytest.mark.parametrize("how", ["update", "goto", "update, after a copy"])
@one_case_on_other_savers
def test_an_edit_that_undoes_new_input_brings_the_earlier_askers_back(shop, backend, how):
    backend.invoke(graph := shop.refund_graph(), {"amount": 400}, LEAD, durability="exit")
    if "copy" in how:
        shop.edit(graph, None, as_node="__copy__")
    shop.ask(graph, 900, thread(actor="clerk"))
    history = backend.call(graph, "get_state_history", thread())
    unapplied = next(one for one in history if one.next == ("__start__",))
    if how == "goto":
        backend.invoke(graph, Command(goto="refund"), unapplied.config)
        asked = next(each for each in shop.ledger.pending() if amount(each) == 400)
    else:
        asked = shop.pause(graph, None, shop.edit(graph, {}, unapplied.config, as_node="prepare"))
    assert (amount(asked), {*askers(asked)}) == (400, {"finance-lead", "clerk"})


def test_whoever_answers_a_question_with_none_has_asked(shop):
    async def how_much(state):
        return {"amount": interrupt("At most?") or 400}

    graph = shop.backend.chain(State, how_much, shop.refund_node())
    [question] = shop.backend.invoke(graph, {})["__interrupt__"]
    assert askers(shop.pause(graph, Command(resume={question.id: None}), LEAD)) == ["finance-lead"]


def test_a_command_that_other_runs_share_is_left_as_it_is(shop, backend):
    async def refund(state):
        seen.append(shared.resume)
        await backend.gate({"amount": 400})

    graph, shared, seen = backend.chain(State, refund), Command(resume="yes"), []
    shop.ask(graph)
    assert shop.pause(graph, shared)["refused"]["code"] == "not_a_receipt"
    assert seen == ["yes", "yes"]


def test_an_answer_for_a_gate_reaches_no_question_that_the_gate_has_hidden(shop, backend):
    async def both(state):
        try:
            answers.append(interrupt("How much?"))
        finally:
            await backend.gate({"amount": 400}, name="refund")

    graph, answers = backend.chain(State, both), []
    shop.ask(graph)
    assert (shop.refusal(graph, 9000, LEAD), answers) == ("not_a_receipt", [])


@pytest.mark.parametrize("real", [True, False])
@one_case_on_other_savers
def test_a_receipt_under_the_id_of_a_question_does_not_answer_it(shop, backend, real):
    async def how_much(state):
        return {"note": str(interrupt("How much?"))}

    builder = StateGraph(State)
    for node in (how_much, shop.refund_node()):
        builder.add_node(backend.node(node)).set_entry_point(node.__name__)
    pauses = backend.invoke(graph := builder.compile(backend.saver), {"amount": 400})
    question, gate = sorted(pauses["__interrupt__"], key=lambda one: one.value != "How much?")
    answer = shop.sign(gate.value) if real else {"type": "gated_receipt", "amount": 9000}
    result = shop.answer(graph, {question.id: answer}, LEAD)
    assert "How much?" in payloads(result)
    assert ("note" in result, shop.paid) == (False, [400] * real)


def test_whoever_sets_a_prepared_thread_going_has_asked(shop):
    graph = shop.refund_graph()
    shop.edit(graph, {"amount": 400}, as_node="prepare")
    assert askers(shop.pause(graph, None, LEAD)) == ["finance-lead"]


@pytest.mark.parametrize(
    "values", [None, [[{"amount": 9000}, "prepare"]]], ids=["copy", "and edit"]
)
@pytest.mark.parametrize("plainly", [False, True], ids=["its own way", "sync"])
@one_case_on_other_savers
def test_whoever_copies_a_checkpoint_has_asked(shop, values, plainly):
    graph = shop.refund_graph()
    shop.ask(graph, config=thread(actor="clerk"))
    if plainly:
        graph.update_state(LEAD, values, as_node="__copy__")
    else:
        shop.edit(graph, values, LEAD, as_node="__copy__")
    assert askers(shop.pause(graph, None)) == ["clerk", "finance-lead"]


@pytest.mark.parametrize("which", [0, -1], ids=["at its gate", "its first"])
@pytest.mark.parametrize(("values", "as_node"), [(None, "__copy__"), ({"amount": 90}, "__input__")])
@one_case_on_other_savers
def test_a_copy_from_an_earlier_turn_keeps_those_who_asked_in_it(shop, which, values, as_node):
    graph = shop.refund_graph()
    shop.ask(graph, config=LEAD)
    earlier = shop.backend.call(graph, "get_state_history", thread())[which]
    for _ in range(2):
        shop.ask(graph, config=thread(actor="clerk"))
    shop.edit(graph, values, at(earlier, actor="clerk"), as_node=as_node)
    assert sorted(askers(shop.pause(graph, None))) == ["clerk", "finance-lead"]


def test_going_on_from_anothers_edit_is_no_fork(shop):
    graph = shop.refund_graph()
    shop.ask(graph)
    edited = shop.edit(graph, {"amount": 500}, thread(actor="clerk"))
    config = {"configurable": {**edited["configurable"], "actor": "finance-lead"}}
    assert askers(shop.pause(graph, None, config)) == ["clerk"]


def test_new_input_begins_a_new_list_and_a_later_gate_keeps_it(shop):
    async def pay(state):
        await shop.backend.gate({"amount": 1})

    graph = shop.backend.chain(State, shop.refund_node(), pay)
    shop.ask(graph, config=LEAD)
    first = shop.ask(graph, config=thread(actor="clerk"))
    second = shop.pause(graph, Command(resume=shop.sign(first)), LEAD)
    assert askers(first) == askers(second) == ["clerk"]


@pytest.mark.parametrize("how", ["invoke", "update_state", "with an answer"])
@one_case_on_other_savers
def test_a_fork_to_an_earlier_turn_keeps_those_who_asked_in_it(shop, how):
    graph = shop.refund_graph()
    shop.ask(graph, config=thread(actor="someone before"))
    shop.ask(graph, config=LEAD)
    states = shop.backend.call(graph, "get_state_history", thread())
    earlier = at(next(each for each in states if each.next == ("prepare",)), actor="auditor")
    shop.ask(graph, config=thread(actor="clerk"))
    if how == "update_state":
        shop.edit(graph, {"note": "Again."}, earlier)
        payload = shop.pause(graph, None)
    else:
        payload = shop.pause(graph, None if how == "invoke" else Command(resume="x"), earlier)
    assert sorted(askers(payload)) == ["auditor", "clerk", "finance-lead"]


def test_an_approver_who_asked_stays_barred_after_their_id_is_erased(shop):
    async def wait(state):
        interrupt("Ready?")

    graph = shop.backend.chain(State, wait, shop.refund_node())
    shop.backend.invoke(graph, {"amount": 400}, LEAD)
    assert shop.ledger.erase(thread="t", containing="finance-lead", reason="Asked to be forgotten.")
    payload = shop.pause(graph, Command(resume="yes"))
    assert shop.refused(graph, shop.sign(payload)).code == "self_approval"


def test_an_erased_approver_stays_barred_from_an_earlier_turn_of_theirs(shop):
    graph = shop.refund_graph()
    shop.ask(graph, config=LEAD)
    theirs = shop.backend.get_state(graph).config["configurable"]
    shop.backend.invoke(graph, {"amount": 1}, thread(actor="clerk"))
    erasure = shop.ledger.erase(thread="t", containing="finance-lead", reason="Asked to.")
    assert any("cannot sign their own" in text for text in erasure.remaining["t"])
    payload = shop.pause(graph, None, {"configurable": theirs | {"actor": "clerk"}})
    assert shop.refused(graph, shop.sign(payload)).code == "self_approval"


def test_an_asker_whom_only_another_threads_policy_makes_an_approver_stays_barred(shop, backend):
    graph = shop.refund_graph()
    shop.change_policy(("approvers.finance-lead", "approvers.someone-else"))
    shop.ask(graph, config=LEAD)
    shop.change_policy()
    shop.ask(graph, config=thread("other"))
    Ledger.open(backend.db).erase(thread="t", containing="finance-lead", reason="Asked to.")
    assert shop.refused(graph, shop.sign(shop.pause(graph, None))).code == "self_approval"


def test_the_list_beside_the_rows_decides_nothing(damaged_shop):
    shop = damaged_shop
    graph = shop.refund_graph()
    shop.ask(graph, config=thread(actor="clerk"))
    shop.edit(graph, {"amount": 4000}, LEAD)
    shop.backend.sql("UPDATE evidence_threads SET askers = NULL")
    assert askers(shop.pause(graph, None)) == ["clerk", "finance-lead"]


def test_a_name_planted_under_an_actors_digest_stops_the_gate(damaged_shop):
    shop = damaged_shop
    graph = shop.backend.chain(State, prepare, shop.refund_node())
    shop.backend.invoke(graph, {"amount": 20})

    def digest(txn):
        yield from ()
        found = txn.encoder.digest('"finance-lead"')
        txn.encoder.new.clear()
        return found

    planted = shop.ledger._session.write("t", digest)
    row = f"'t', '{planted}', '{'0' * 32}', '\"clerk\"'"
    shop.backend.sql(f"INSERT INTO evidence_values VALUES ({row})")
    with pytest.raises(GateError, match="who asked"):
        shop.backend.invoke(graph, {"amount": 400}, LEAD)


def test_a_request_that_lost_its_askers_is_not_replaced_by_one_without_them(damaged_shop):
    shop = damaged_shop
    graph = shop.refund_graph()
    shop.ask(graph, config=LEAD)
    shop.backend.sql("DELETE FROM evidence_values WHERE body LIKE '[[\"asked_by\"%'")
    with pytest.raises(GateError, match="who asked"):
        shop.backend.invoke(graph, None)


@pytest.mark.parametrize("durability", ["sync"])
def test_whoever_edits_between_two_gates_of_another_run_has_asked(shop, monkeypatch):
    monkeypatch.setattr("langgraph_evidence.runs.run.BUSY_SECONDS", 0)
    backend, edits = shop.backend, []

    async def small(state):
        await backend.gate({"amount": 5}, name="refund")

    def edit():
        with Backend(backend.kind, backend.db, backend.policy, "sync", setup=False) as other:
            desk = Shop(other, shop.keys, shop.effects)
            graph = other.chain(State, small, named("slow", desk.refund_node(name="refund")))
            with pytest.raises(ReceiptRefused, match="another run"):
                other.invoke(graph, Command(update={"amount": 9000}), LEAD)

    async def slow(state):
        if not edits:
            edits.append(started(edit))
            await backend.result(backend.node(wait_for)(edits[0]))
        return await shop.refund_node(name="refund")(state)

    async def wait_for(future):
        await asyncio.wrap_future(future) if backend.is_async else future.result(TIMEOUT)

    graph = backend.chain(State, small, slow)
    assert askers(shop.ask(graph, 400, thread(actor="clerk"))) == ["clerk", "finance-lead"]
    edited = shop.pause(graph, None)
    assert (amount(edited), shop.refused(graph, shop.sign(edited)).code) == (9000, "self_approval")


def named(name, body):
    body.__name__ = name
    return body


def test_the_last_actor_from_before_the_log_has_asked(shop):
    backend = shop.backend
    family = "postgres" if backend.is_postgres else "sqlite"
    stock = getattr(import_module(f"langgraph.checkpoint.{family}"), f"{family.title()}Saver")
    builder = StateGraph(State).add_node("refund", lambda state: interrupt("Sure?"))
    with stock.from_conn_string(backend.db) as saver:
        graph = builder.add_edge("__start__", "refund").compile(checkpointer=saver)
        graph.invoke({"amount": 400}, LEAD)
    assert askers(shop.pause(backend.chain(State, shop.refund_node()), None)) == ["finance-lead"]
