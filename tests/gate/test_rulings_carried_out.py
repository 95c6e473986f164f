"""What a gate records and says when it passes, stops, fails or stands down."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from langgraph_evidence import GateError, NotApproved, ReceiptRefused, gated
from langgraph_evidence.compat import STRICT_RESUME
from langgraph_evidence.runs.run import Run
from tests.support.backend import payloads, thread
from tests.support.shop import LEAD_LOSES_ROLE, State, fail_once, prepare, request_id

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


def last_run(shop):
    return shop.rows("run")[-1].fields["run"]


def refusals(shop):
    return [(row.fields["code"], row.request, row.fields["run"]) for row in shop.rows("refused")]


def overtaken(shop, depth=0):
    """A graph, and a list of what other workers do just before its node next reaches the gate."""
    refund, meanwhile = shop.refund_node(), []

    async def slow(state):
        if meanwhile:
            with ThreadPoolExecutor() as pool:
                pool.submit(meanwhile.pop()).result()
        return await refund(state)

    # The question beside the gate keeps the thread at its checkpoint.
    builder = StateGraph(State).add_node("refund", shop.backend.node(slow))
    builder.add_node("question", lambda state: {"note": interrupt("Anything else?")})
    builder.add_edge(START, "refund").add_edge(START, "question")
    for _ in range(depth):
        builder = StateGraph(State).add_node("inner", builder.compile()).add_edge(START, "inner")
    return builder.compile(checkpointer=shop.backend.saver), meanwhile


@pytest.mark.parametrize("depth", [0, 2])
def test_a_task_that_another_worker_has_finished_stands_down(shop, depth):
    graph, meanwhile = overtaken(shop, depth)
    shop.backend.invoke(graph, {"amount": 400})
    payload = shop.waiting()
    meanwhile.append(lambda: shop.approve(graph, payload))
    with pytest.raises(ReceiptRefused, match=f"{request_id(payload)} was used") as caught:
        shop.backend.invoke(graph, None)
    assert (caught.value.code, shop.paid, shop.ledger.pending()) == ("already_used", [400], [])
    [(code, request, run)] = refusals(shop)
    assert (code, request) == ("already_used", request_id(payload))
    assert run not in (shop.rows("request")[0].fields["run"], shop.rows("pass")[0].fields["run"])


def test_a_task_that_an_edit_has_overtaken_stands_down_and_adopts_nothing(shop):
    graph, meanwhile = overtaken(shop)
    shop.backend.invoke(graph, {"amount": 400})
    meanwhile.append(lambda: shop.edit(graph, {"amount": 500}))
    with pytest.raises(ReceiptRefused, match="the thread has gone on") as caught:
        shop.backend.invoke(graph, None)
    assert (caught.value.code, shop.paid, shop.rows("bound")) == ("withdrawn", [], [])


def test_a_gate_whose_policy_is_taken_away_as_it_is_reached_fails(shop, monkeypatch):
    write_with_lease = Run.write_with_lease

    def without_a_policy(*arguments):
        shop.backend.saver.policy = None
        return write_with_lease(*arguments)

    monkeypatch.setattr(Run, "write_with_lease", without_a_policy)
    with pytest.raises(GateError, match="taken away"):
        shop.backend.invoke(shop.refund_graph(), {"amount": 40})
    assert shop.paid == []


def test_a_gate_that_fails_its_run_records_why(shop):
    graph = shop.refund_graph(lambda: interrupt("Anything else?"))
    shop.approve(graph, payload := shop.ask(graph))
    with pytest.raises(GateError, match="would repeat the action"):
        shop.answer(graph, "no")
    assert refusals(shop) == [("already_used", request_id(payload), last_run(shop))]


def test_an_answer_without_an_id_is_refused_on_the_request_that_waited(shop):
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    assert shop.refusal(graph, True) == "not_a_receipt"
    assert refusals(shop) == [("not_a_receipt", request_id(payload), last_run(shop))]


@pytest.mark.parametrize(
    ("amount", "name", "kind_of_row", "verb"),
    [(40, "refund", "pass", "rule 'small-refund' allows"), (40, "hire", "stopped", "no rule")],
)
def test_a_rule_gives_its_reason_and_each_row_names_its_run(shop, amount, name, kind_of_row, verb):
    shop.backend.invoke(shop.refund_graph(name=name), {"amount": amount})
    [request], [row] = shop.rows("request"), shop.rows(kind_of_row)
    assert shop.decisions[0].reason.startswith(verb)
    assert (request.fields["run"], row.fields["run"]) == (last_run(shop),) * 2
    assert (request.node, shop.rows("decision")) == ("refund", [])
    assert request.fields["graph"] == shop.rows("run")[0].fields["graph"]


def test_a_rule_that_denies_says_so(shop):
    shop.change_policy(('band = "act"', 'band = "deny"'))
    shop.backend.invoke(shop.refund_graph(), {"amount": 40})
    assert shop.decisions[0].reason == "rule 'small-refund' denies this action"
    assert shop.rows("outcome") == []


def test_each_signers_reason_is_given_once(shop, keys):
    graph = shop.refund_graph()
    payload = shop.ask(graph, 20_000)
    shop.ledger.submit(shop.sign(payload, reason="First."))
    shop.backend.resume(graph, shop.sign(payload, keys.deputy, reason="Second."))
    assert shop.decisions[0].reason == "First.\nSecond."


def test_the_end_of_a_task_that_was_told_no_is_no_outcome_of_an_earlier_pass(shop):
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), verdict="reject"))
    assert [row.fields["ended"] for row in shop.rows("outcome")] == ["finished"]
    graph = shop.refund_graph(fail_once(), name="notify")
    with pytest.raises(ConnectionError):
        shop.backend.invoke(graph, {"amount": 400})
    shop.ledger.submit(shop.sign(shop.waiting(), shop.keys.support, "reject"))
    shop.backend.invoke(graph, None)
    assert [row.fields["ended"] for row in shop.rows("outcome")] == ["finished", "failed"]
    with pytest.raises(NotApproved, match="may have run"):
        _ = shop.decisions[-1].action


def test_a_signature_that_stopped_counting_is_explained_once_the_gate_has_reopened_it(shop):
    graph = shop.refund_graph()
    shop.ledger.submit(shop.sign(shop.ask(graph)))
    shop.change_policy(*LEAD_LOSES_ROLE)
    assert shop.pause(graph, None)["refused"]["code"] == "not_authorized"
    assert len(shop.rows("reopened")) == 1
    assert shop.pause(graph, None)["refused"] is None
    shop.change_policy()
    shop.backend.invoke(graph, None)
    assert (len(shop.rows("decision")), shop.paid) == (2, [400])


@pytest.mark.parametrize("how", ["update_state", "Command"])
def test_an_edit_is_not_blamed_on_a_value_that_differs_on_every_run(shop, how):
    graph = shop.refund_graph()
    shop.ask(graph)
    if how == "update_state":
        shop.edit(graph, {"amount": 500})
    again = shop.pause(graph, Command(update={"amount": 500}) if how == "Command" else None)
    assert again["refused"]["message"] == (
        "amount changed (400 -> 500); this action did not run; "
        f"sign request {request_id(again)} to go on"
    )


def test_only_the_fields_under_a_personal_key_are_marked_so(shop):
    shop.change_policy(('"iban"', '"action"'))

    async def refund(state):
        await shop.backend.gate({"amount": 40, "email": ["a", "b"]})

    shop.backend.invoke(shop.backend.chain(State, refund), {})
    tags = [tag for field in shop.rows("request")[0].fields["fields"] for tag in field]
    assert tags == ["$ref", "$personal", "$personal", "$ref", "$ref", "$ref", "$ref"]


def test_a_second_action_takes_over_no_request_that_the_first_has_met(shop):
    async def work(state):
        for amount in (400, 500):
            with suppress(NotApproved):
                shop.pay(await shop.backend.gate({"amount": amount}, name="refund"))

    graph = shop.backend.chain(State, prepare, work)
    [second] = payloads(shop.backend.resume(graph, shop.sign(shop.ask(graph), verdict="reject")))
    assert (second["refused"], shop.rows("replaced")) == (None, [])


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_pass_records_whether_its_action_was_declared_safe_to_repeat(shop, idempotent):
    shop.backend.invoke(shop.refund_graph(idempotent=idempotent), {"amount": 40})
    assert shop.rows("pass")[0].fields.get("idempotent") == (idempotent or None)


def test_an_answer_without_an_id_is_not_for_a_gate_that_has_passed(shop):
    async def refund(state):
        for amount in (40, 400):
            await shop.backend.gate({"amount": amount})

    graph = shop.backend.chain(State, refund)
    payload = shop.ask(graph)
    assert shop.refusal(graph, True) == "not_a_receipt"
    assert [row.request for row in shop.rows("refused")] == [request_id(payload)]


def test_a_request_records_its_tool_call_and_why_it_was_replaced(shop):
    @tool
    @gated
    def refund(amount: int):
        """Refund an amount."""

    builder = StateGraph(MessagesState).add_node("tools", ToolNode([refund]))
    graph = builder.add_edge(START, "tools").compile(checkpointer=shop.backend.saver)
    call = {"name": "refund", "args": {"amount": 400}, "id": "call-1"}
    shop.pause(graph, {"messages": [AIMessage("", tool_calls=[call])]})
    shop.change_policy(("large-refund", "another"))
    shop.pause(graph, None)
    assert [row.fields["call"] for row in shop.rows("request")] == ["call-1"] * 2
    [replaced] = shop.rows("replaced")
    assert (replaced.fields["code"], "message" in replaced.fields) == ("rule_changed", True)


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize(
    "where", ["alone", "in a subgraph", "bare, in a subgraph", "beside a question", "in a task"]
)
def test_an_answer_inside_an_action_outlasts_the_second_request_or_is_asked_for(shop, where):
    def ask():
        return interrupt("Which account?")

    @gated
    def pay(amount):
        shop.effects.add("paid", task(ask)().result() if where == "in a task" else ask())

    builder = StateGraph(State).add_node("work", lambda state: pay(400)).add_edge(START, "work")
    if "subgraph" in where:
        builder = StateGraph(State).add_node("inner", builder.compile()).add_edge(START, "inner")
    if where == "beside a question":
        builder.add_node("other", lambda state: interrupt("More?")).add_edge(START, "other")
    graph = builder.compile(checkpointer=shop.backend.saver)
    shop.backend.invoke(graph, {})
    pauses = shop.approve(graph, shop.waiting())["__interrupt__"]
    [question] = [each.id for each in pauses if each.value == "Which account?"]
    answer = "main" if where == "bare, in a subgraph" else {question: "main"}
    [again] = [each for each in payloads(shop.answer(graph, answer)) if each != "More?"]
    lost = "send it again" in again["refused"]["message"]
    assert (again["refused"]["code"], lost) == ("in_doubt", where == "in a task")
    shop.approve(graph, again)
    assert shop.paid == ([] if lost else ["main"])


def test_under_strict_resume_a_reviews_receipt_answers_no_later_question(shop, keys):
    graph = shop.refund_graph(lambda: interrupt("Anything else?"), name="notify")
    shop.ask(graph)
    receipt, strict = shop.sign(shop.waiting(), keys.support), thread(**{STRICT_RESUME: True})
    assert payloads(shop.answer(graph, receipt, strict)) == ["Anything else?"]
    assert shop.pause(graph, None) == "Anything else?"


def test_a_reported_error_is_handed_out_once_and_trying_again_needs_a_signature(shop):
    @gated
    def pay(amount):
        shop.effects.add("paid", amount)
        return ToolMessage("The bank is closed.", tool_call_id="1", status="error")

    async def work(state):
        pay(400)
        interrupt("Try again?")
        pay(400)

    graph = shop.backend.chain(State, work)
    shop.approve(graph, shop.ask(graph))
    assert (shop.refusal(graph, "yes"), shop.paid) == ("in_doubt", [400])


def test_a_gate_that_no_receipt_could_find_again_fails_instead_of_waiting(shop):
    inner = StateGraph(State).add_node("refund", shop.backend.node(shop.refund_node()))
    inner = inner.add_edge(START, "refund").compile(checkpointer=False)
    builder = StateGraph(State).add_node("inner", inner).add_edge(START, "inner")
    graph = builder.compile(checkpointer=shop.backend.saver)
    shop.backend.invoke(graph, {"amount": 40})
    with pytest.raises(GateError, match="checkpointer=False"):
        shop.backend.invoke(graph, {"amount": 400})
    assert (shop.paid, shop.ledger.pending()) == ([40], [])


def test_a_task_that_new_input_has_overtaken_adopts_nothing_from_an_edit(shop):
    graph, meanwhile = overtaken(shop)
    shop.backend.invoke(graph, {"amount": 400})
    shop.edit(graph, {"amount": 500})
    meanwhile.append(lambda: shop.backend.invoke(graph, {"amount": 600}))
    with pytest.raises(ReceiptRefused, match="the thread has gone on"):
        shop.backend.invoke(graph, None)
    assert shop.rows("bound") == []


def test_an_action_in_doubt_that_asked_no_question_has_no_answer_to_lose(shop):
    builder = StateGraph(State).add_node("refund", shop.backend.node(shop.refund_node(fail_once())))
    builder.add_node("question", lambda state: interrupt("Anything else?"))
    builder.add_edge(START, "refund").add_edge(START, "question")
    graph = builder.compile(checkpointer=shop.backend.saver)
    shop.backend.invoke(graph, {"amount": 400})
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.waiting())
    [again] = [each for each in payloads(shop.backend.invoke(graph, None)) if "refused" in each]
    assert again["refused"]["message"].endswith(f"sign request {request_id(again)} to go on")


def test_each_action_gets_the_idempotency_key_that_its_request_records(shop):
    for _ in range(2):
        shop.backend.invoke(shop.refund_graph(), {"amount": 40})
    first, second = (row.fields for row in shop.rows("request"))
    assert shop.effects.of("key") == [first["key"], second["key"]]
    assert first["key"] != second["key"]
    assert "marks" not in first


def test_an_action_that_was_only_asked_for_is_said_not_to_have_run(shop):
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    assert payload["request"]["expires"] is None
    shop.backend.resume(graph, shop.sign(payload, verdict="reject"))
    with pytest.raises(NotApproved, match="The action did not run"):
        _ = shop.decisions[-1].action


def test_a_request_records_where_its_fields_about_people_begin(shop):
    shop.ask(shop.refund_graph(), config=thread(actor="clerk"))
    [row] = shop.rows("request")
    assert row.people == len(["amount", "order", "alternatives"])
