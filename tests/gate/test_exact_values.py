"""Values that JSON or a checkpoint cannot hold are signed exactly, and void no signature."""

import functools
from enum import Enum
from typing import Any, NamedTuple, TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from langgraph_evidence import ReceiptRefused, gated
from langgraph_evidence.approval import exact
from langgraph_evidence.approval.classes import classes_in
from tests.support.backend import payloads
from tests.support.matrix import one_case_on_other_savers
from tests.support.shop import LOOSER
from tests.support.tooling import desk as desk
from tests.support.tooling import either_way, told

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
ID, CUT = 2**63 + 1, "cut \ud83d"


class Held(TypedDict):
    value: Any


class Point(NamedTuple):
    x: int
    y: int


class Box(BaseModel):
    content: Any


class Refund(BaseModel):
    account: str


class Charge(BaseModel):
    account: str


class Size(NamedTuple):
    x: int
    y: int


class Inbound(Enum):
    USUAL = 1


class Outbound(Enum):
    USUAL = 1


def bare_gate(shop):
    async def pay(state):
        shop.decisions.append(await shop.backend.gate(state["value"], context=state["value"]))

    return shop.backend.chain(Held, pay)


@either_way
def test_a_tool_gets_the_id_and_the_half_emoji_that_were_signed(desk):
    async def pay(channel: int, huge: int, texts: list[str]):
        desk.ran.append((channel, huge, texts))

    given = {"channel": ID, "huge": str(10**30), "texts": [CUT, "cut ?"]}
    desk.start([desk.tool(pay)], ("pay", given))
    assert desk.waiting()["request"]["action"] == {
        "channel": "9223372036854775809",
        "huge": str(10**30),
        "texts": ["cut \ufffd(U+D83D)", "cut ?"],
    }
    desk.answer()
    assert desk.ran == [(ID, 10**30, [CUT, "cut ?"])]


@pytest.mark.parametrize("way", ["decorator"])
def test_an_allowed_call_with_half_an_emoji_is_not_repeated_beside_a_pause(desk):
    async def refund(amount: int, note: str):
        desk.ran.append((amount, note))
        return "paid"

    wanted = [("refund", {"amount": amount, "note": CUT}) for amount in (5, 400)]
    desk.start([desk.tool(refund)], *wanted)
    assert told(desk.answer()) == [("success", "paid")] * 2
    assert desk.ran == [(5, CUT), (400, CUT)]


def test_a_rule_compares_a_large_integer_to_its_last_digit(shop, make_policy):
    rule = f'[[rules]]\nname = "a"\naction = "pay"\nwhen = {{ id = {{ lte = "{ID}" }} }}\n'
    shop.backend.saver.policy = make_policy(rule + 'band = "act"')
    graph = bare_gate(shop)
    for id in (-(2**62), ID, ID + 1):
        shop.backend.invoke(graph, {"value": {"id": id}})
    assert [decision.verdict for decision in shop.decisions] == ["approve", "approve", "deny"]
    assert shop.decisions[1].action == {"id": ID}


PAIRS = {(n, -n) for n in range(8)}


@pytest.mark.parametrize(
    ("value", "action"),
    [
        ([ID, CUT], [ID, CUT]),
        (ID, ID),
        (PAIRS, [[n, -n] for n in range(8)]),
        (Box(content=[Point(1, 2), {(CUT,)}]), {"content": [{"x": 1, "y": 2}, [[CUT]]]}),
    ],
    ids=["list", "channel", "set", "model"],
)
def test_what_a_checkpoint_gives_back_differently_voids_no_signature(shop, value, action):
    graph = bare_gate(shop)
    assert payloads(shop.approve(graph, shop.pause(graph, {"value": value}))) == []
    assert [decision.action for decision in shop.decisions] == [action]


def test_a_function_gets_the_signed_text_inside_any_container(shop):
    kept, value = [], [Box(content={"a": {CUT, "b"}}), Point(CUT, 2)]
    pay = gated(name="pay")(lambda *values: kept.extend(values))
    graph = StateGraph(Held).add_node("work", lambda state: pay(*state["value"]))
    graph = graph.add_edge(START, "work").compile(checkpointer=shop.backend.saver)
    shop.approve(graph, shop.pause(graph, {"value": value}))
    assert kept == value


@pytest.mark.parametrize(
    ("signed", "edited"),
    [
        (["copy", "delete"], ["delete", "copy"]),
        ([[1, 2], [2, 1], [3, 4]], [[3, 4], [2, 1], [1, 2]]),
        ([{"a": 1, "b": 2}, {"a": 2, "b": 1}], [{"b": 1, "a": 2}, {"a": 1, "b": 2}]),
    ],
    ids=["texts", "lists", "objects"],
)
@one_case_on_other_savers
def test_a_function_gets_the_signed_order_though_the_row_calls_a_list_a_set(
    shop, monkeypatch, signed, edited
):
    kept, without_types = [], exact.without_types
    pay = gated(name="pay")(lambda steps: kept.append(steps))
    graph = StateGraph(Held).add_node("work", lambda state: pay(state["value"]))
    graph = graph.add_edge(START, "work").compile(checkpointer=shop.backend.saver)
    with monkeypatch.context() as patch:
        patch.setattr(exact, "without_types", lambda given: (without_types(given)[0], {"set": [1]}))
        receipt = shop.sign(shop.pause(graph, {"value": signed}))
    shop.edit(graph, {"value": edited})
    shop.backend.resume(graph, receipt)
    assert kept == [signed]


@pytest.mark.parametrize("value", [CUT, PAIRS], ids=["text", "set"])
def test_a_no_stands_for_such_a_value_after_another_field_is_erased(shop, value):
    async def refund(state):
        action = {"amount": 80, "email": "ada@example.com", "value": state.get("value", CUT)}
        shop.decisions.append(await shop.backend.gate(action))

    graph = shop.backend.chain(Held, refund)
    given = {} if value is CUT else {"value": value}  # Postgres cannot hold half an emoji as JSON.
    shop.backend.resume(graph, shop.sign(shop.pause(graph, given), verdict="reject"))
    shop.ledger.erase(thread="t", personal=True, reason="Asked to.")
    shop.change_policy(LOOSER)
    assert shop.pause(graph, {})["request"]["rule"]["name"] == "large-refund"
    assert [decision.verdict for decision in shop.decisions] == ["reject"]


@pytest.mark.parametrize(
    ("signed", "edited"),
    [
        (ID, ID + 1),
        (ID, str(ID)),
        (str(ID), ID),
        (CUT, "cut \ufffd(U+D83D)"),
        (CUT, "cut !"),
        ([[1, 2], [3, 4]], [[3, 4], [1, 2]]),
        ({(1, 2), (3, 4)}, [[2, 1], [3, 4]]),
        ({(1, 2), (3, 4)}, [[1, 2], [3, 4], [3, 4]]),
    ],
    ids=ascii,
)
@one_case_on_other_savers
def test_an_edit_that_only_looks_alike_needs_a_new_signature(shop, signed, edited):
    graph = bare_gate(shop)
    receipt = shop.sign(shop.pause(graph, {"value": [signed]}))
    shop.edit(graph, {"value": [edited]})
    with pytest.raises(ReceiptRefused, match="action_changed"):
        shop.backend.resume(graph, receipt)
    assert shop.decisions == []


@pytest.mark.parametrize(
    ("signed", "edited"),
    [
        (Refund(account="A"), Charge(account="A")),
        (Inbound.USUAL, Outbound.USUAL),
        ([Point(1, 2), Size(1, 2)], [Size(1, 2), Point(1, 2)]),
        (
            {"a": Refund(account="A"), "b": Charge(account="A")},
            {"b": Refund(account="A"), "a": Charge(account="A")},
        ),
        (Box(content={Inbound.USUAL, 1}), Box(content={Outbound.USUAL, 1})),
        (
            {(Inbound.USUAL, "a"), (Outbound.USUAL, "b")},
            [[Inbound.USUAL, "b"], [Outbound.USUAL, "a"]],
        ),
    ],
)
@one_case_on_other_savers
def test_another_class_with_the_same_fields_needs_a_signature_of_its_own(shop, signed, edited):
    ran = []

    @gated(name="refund")
    def pay(order, amount: int = 400):
        ran.append(order)

    graph = StateGraph(Held).add_node("act", lambda state: pay(state["value"]))
    graph = graph.add_edge(START, "act").compile(checkpointer=shop.backend.saver)
    receipt = shop.sign(shop.pause(graph, {"value": signed}))
    shop.edit(graph, {"value": edited})
    with pytest.raises(ReceiptRefused, match=r"action_changed.*class \w+ became \w+"):
        shop.backend.resume(graph, receipt)
    assert ran == []
    (request,) = shop.backend.ledger.pending()
    shop.backend.resume(graph, shop.sign(request))
    assert len(ran) == 1
    assert classes_in(ran[0]) != classes_in(signed)


def test_the_same_classes_under_keys_in_another_order_keep_their_signature(shop):
    graph, value = bare_gate(shop), {"a": Refund(account="A"), 7: Charge(account="A")}
    receipt = shop.sign(shop.pause(graph, {"value": value}))
    shop.edit(graph, {"value": dict(reversed(value.items()))})
    shop.backend.resume(graph, receipt)
    assert [decision.verdict for decision in shop.decisions] == ["approve"]


@pytest.mark.parametrize("order", [list, reversed])
def test_a_set_of_classes_keeps_its_signature_in_whatever_order_it_comes_back(shop, order):
    graph, members = bare_gate(shop), [(Inbound.USUAL, "a"), (Outbound.USUAL, "b")]
    receipt = shop.sign(shop.pause(graph, {"value": set(members)}))
    shop.edit(graph, {"value": list(order(members))})
    shop.backend.resume(graph, receipt)
    assert [decision.verdict for decision in shop.decisions] == ["approve"]


def test_another_class_gets_neither_the_result_nor_the_key_of_the_one_that_ran(shop):
    ran = []

    @gated(name="pay")
    def pay(order):
        ran.append(type(order))

    def act(state):
        pay(state["value"])
        interrupt("Anything else?")

    graph = StateGraph(Held).add_node(act).add_edge(START, "act").compile(shop.backend.saver)
    shop.backend.resume(graph, shop.sign(shop.pause(graph, {"value": Refund(account="A")})))
    asked = shop.pause(graph, Command(update={"value": Charge(account="A")}))
    assert ran == [Refund]
    shop.backend.resume(graph, shop.sign(asked))
    assert ran == [Refund, Charge]
    assert len({row.key for row in shop.ledger.rows("t") if row.kind == "request"}) == 2


def test_a_decorator_above_the_gate_has_what_it_supplies_signed_under_the_right_names(shop):
    @gated(name="refund")
    def pay(account, order, amount=10):
        shop.effects.add("paid", amount)

    refund = functools.wraps(pay)(lambda *args: pay("main", *args))
    graph = StateGraph(Held).add_node("act", lambda _: refund("A-1", 5000)).add_edge(START, "act")
    asked = shop.pause(graph.compile(shop.backend.saver), {})
    assert asked["request"]["action"] == {"account": "main", "order": "A-1", "amount": 5000}
    assert shop.paid == []


@pytest.mark.parametrize("decorated", [False, True])
def test_keys_that_are_reordered_after_signing_come_back_in_the_signed_order(shop, decorated):
    class Claims(TypedDict):
        claims: dict

    async def pay_first(claims: dict):
        shop.effects.add("paid", next(iter(claims)))

    guarded = gated(name="pay")(shop.backend.node(pay_first))

    async def settle(state):
        if decorated:
            await shop.backend.result(guarded(state["claims"]))
        else:
            await pay_first(**(await shop.backend.gate(dict(state), name="pay")).action)

    graph = shop.backend.chain(Claims, settle)
    receipt = shop.sign(shop.pause(graph, {"claims": {"ada": 400, "bob": 400}}))
    shop.edit(graph, {"claims": {"bob": 400, "ada": 400}})
    shop.backend.resume(graph, receipt)
    assert shop.paid == ["ada"]
