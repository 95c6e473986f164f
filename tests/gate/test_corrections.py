"""An approver corrects a field and signs in one step. What runs is exactly what they signed."""

import copy
import json
import re
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple, TypedDict
from unittest import mock
from uuid import UUID

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId
from langgraph.types import Command, interrupt
from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator

from langgraph_evidence import (
    EvidenceError,
    Ledger,
    NotApproved,
    Policy,
    ReceiptRefused,
    gated,
    sign,
)
from langgraph_evidence.approval import correction, guard
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.receipt import Edit
from langgraph_evidence.approval.request import Request
from langgraph_evidence.record.canonical import later
from langgraph_evidence.render import terms
from langgraph_evidence.signing import Key, receipt_for
from langgraph_evidence.testing import ThrowawayApprover
from langgraph_evidence.worker import Worker
from tests.support.backend import payloads, thread
from tests.support.cli import run
from tests.support.matrix import one_case_on_other_savers
from tests.support.shop import EDITABLE, LOOSER, amount, fail_once, history, limited
from tests.support.tooling import desk as desk
from tests.support.tooling import either_way, told

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
TWO = (EDITABLE[0], EDITABLE[1] + "\nquorum = 2")
HUGE_FOR_SUPPORT = ('roles = ["finance"]\nquorum = 2', 'roles = ["support"]')


def editable(*paths):
    return 'name = "payment"', f'name = "payment"\neditable = {json.dumps(paths)}'


@pytest.mark.parametrize("route", ["command", "text", "submit"])
def test_a_correction_arrives_by_every_route(shop, route):
    shop.change_policy(EDITABLE)
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph), edit={"amount": 300})
    if route == "submit":
        assert amount(shop.ledger.submit(receipt)) == 300
        shop.ledger.submit(receipt)
        shop.backend.resume_ready(graph)
    else:
        shop.answer(graph, receipt if route == "command" else json.dumps(receipt))
    assert (shop.paid, len(shop.rows("receipt"))) == ([300], 1)


def test_earlier_approvals_do_not_carry_over_and_the_editor_counts_as_a_signer(shop, keys):
    policy = shop.change_policy(TWO)
    graph = shop.refund_graph()
    original = shop.ask(graph)
    shop.ledger.submit(shop.sign(original))
    now = shop.ledger.submit(shop.sign(original, keys.deputy, edit={"amount": 300}))
    assert (now["signed_by"], now["corrected"]["proposed"]) == (["finance-deputy"], {"amount": 400})
    assert "corrected" in now["description"]
    assert shop.refused(graph, shop.sign(original)).code == "action_changed"
    assert shop.refused(graph, shop.sign(original, edit={"amount": 1})).code == "action_changed"
    shop.ledger.submit(shop.sign(now, edit={"amount": 250}))
    shop.approve(graph, shop.waiting(), keys.deputy)
    told = shop.ledger.explain(shop.decisions[-1].request_id)
    assert (told["chose"]["before_correction"], shop.paid) == ({"amount": 400}, [250])
    assert [each["counted"] for each in told["answered"]["signers"]] == [False, False, True, True]
    assert shop.audit(policy) == []


def test_a_corrected_action_needs_both_rules_roles(shop, keys):
    policy = shop.change_policy(EDITABLE, HUGE_FOR_SUPPORT)
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    outsider = shop.sign(payload, keys.support, edit={"amount": 20_000})
    assert shop.refused(graph, outsider).code == "not_authorized"
    shop.backend.resume(graph, shop.sign(payload, edit={"amount": 20_000}))
    shop.approve(graph, shop.waiting(), keys.deputy)
    assert shop.paid == []
    [waiting] = shop.ledger.pending(role="support", approver="support-lead")
    assert [rule["missing"] for rule in waiting["corrected"]["rules"]] == [0, 1]
    shop.approve(graph, waiting, keys.support)
    assert (shop.paid, shop.audit(policy)) == ([20_000], [])


def test_a_correction_into_the_act_band_still_needs_its_quorum(shop, keys):
    policy = shop.change_policy(TWO)
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), edit={"amount": 20}))
    assert shop.paid == []
    shop.approve(graph, shop.waiting(), keys.deputy)
    assert (shop.paid, shop.audit(policy)) == ([20], [])


def test_a_correction_that_would_be_denied_is_refused_and_the_request_still_waits(shop):
    shop.change_policy(
        EDITABLE, ('band = "halt"\nroles = ["finance"]\nquorum = 2', 'band = "deny"')
    )
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    refusal = shop.refused(graph, shop.sign(payload, edit={"amount": 20_000}))
    assert (refusal.code, "huge-refund" in refusal.message) == ("not_editable", True)
    shop.approve(graph, payload)
    assert shop.paid == [400]


def test_the_export_and_its_report_show_what_was_proposed_beside_what_was_signed(shop, tmp_path):
    shop.change_policy(EDITABLE)
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), edit={"amount": 300}))
    shop.ledger.export(out := tmp_path / "out")
    chose = json.loads((out / "decisions.jsonl").read_text())["chose"]
    assert (chose["before_correction"], chose["action"]) == ({"amount": 400}, {"amount": 300})
    words = re.sub(r"<[^>]*>", " ", (out / "report.html").read_text()).split()
    assert "field proposed signed action.amount 400 300" in " ".join(words)


def test_an_asker_cannot_correct(shop):
    shop.change_policy(EDITABLE)
    payload = shop.ask(graph := shop.refund_graph(), config=thread(actor="finance-lead"))
    assert shop.refused(graph, shop.sign(payload, edit={"amount": 1})).code == "self_approval"


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        ({"to": "mallory"}, "to is not editable; it lets an approver change amount"),
        ({"amount": "300"}, "amount is a number, and cannot become text"),
        ({"amount": True}, "cannot become a boolean"),
        ({"amount": None}, "cannot become null"),
        ({"amount": [300]}, "cannot become a list"),
        ({"amount": float("nan")}, "not a finite number"),
        ({"amount": 2**60}, "cannot become text"),
        ({"amount": 400}, "changes nothing"),
        ({"amount": 299.5}, "amount is a whole number"),
        ({"Amount": 300}, "no single value at 'Amount'"),
    ],
)
def test_a_bad_correction_names_the_rule_and_the_place(shop, edit, says):
    shop.change_policy(EDITABLE)
    payload = shop.pause(shop.action_graph(), {"action": {"amount": 400, "to": "ada"}})
    with pytest.raises(ReceiptRefused, match=f"not_editable: rule 'large-refund': .*{says}"):
        shop.ledger.submit(shop.sign(payload, edit=edit))
    assert shop.waiting()["digest"] == payload["digest"]


def test_a_client_that_skips_its_checks_gains_nothing(shop, keys, monkeypatch):
    shop.change_policy(EDITABLE)
    graph = shop.action_graph()
    payload = shop.pause(graph, {"action": {"amount": 400, "to": "ada"}})
    request = Request.from_payload(payload)
    change = {"path": ["to"], "value": "mallory", "salt": "0" * 32}
    with monkeypatch.context() as patched:
        patched.setattr(correction, "fault_of", lambda *_: None)
        edit = Edit(digest=request.digest, changes=[change])
        overreaching = receipt_for(request, Key(keys.lead), "approve", "Mine.", edit)
    assert shop.refused(graph, overreaching).code == "not_editable"
    altered = copy.deepcopy(honest := shop.sign(payload, edit={"amount": 300}))
    altered["edit"]["changes"][0]["value"] = 3000
    assert shop.refused(graph, altered).code == "bad_signature"
    assert shop.refused(graph, {**honest, "edit": None}).code == "action_changed"
    assert (
        shop.refused(graph, shop.sign(payload) | {"edit": honest["edit"]}).code == "bad_signature"
    )
    with pytest.raises(EvidenceError, match="only an approval"):
        shop.sign(payload, verdict="reject", edit={"amount": 300})
    assert shop.paid == []


def test_the_gate_checks_a_correction_that_was_filed_without_checks(damaged_shop, monkeypatch):
    shop = damaged_shop
    shop.change_policy(EDITABLE)
    graph = shop.action_graph()
    payload = shop.pause(graph, {"action": {"amount": 400, "to": "ada"}})
    with monkeypatch.context() as patched:
        patched.setattr(correction, "fault_of", lambda *_: None)
        shop.ledger.submit(shop.sign(payload, edit={"to": "mallory"}))
    again = shop.pause(graph, None)
    assert (again["refused"]["code"], shop.paid) == ("not_editable", [])
    assert again["request"]["action"]["to"] == "ada"


def test_the_gate_asks_for_the_stricter_rule_though_the_row_left_it_out(damaged_shop, monkeypatch):
    shop = damaged_shop
    shop.change_policy(EDITABLE)
    payload = shop.ask(graph := shop.refund_graph())
    with monkeypatch.context() as patched:
        patched.setattr(correction, "further_rule", lambda *_: None)
        shop.ledger.submit(shop.sign(payload, edit={"amount": 20_000}))
    assert (shop.pause(graph, None)["refused"]["code"], shop.paid) == ("rule_changed", [])


def test_a_no_to_a_corrected_action_holds_it_in_both_forms(shop, keys):
    policy = shop.change_policy(TWO)
    graph = shop.refund_graph()
    now = shop.ledger.submit(shop.sign(shop.ask(graph, 80), edit={"amount": 40}))
    assert shop.backend.resume(graph, shop.sign(now, keys.deputy, "reject"))["status"] == "reject"
    looser = shop.change_policy(TWO, LOOSER)
    for value in (40, 80):
        assert "reject" in history(shop.ask(graph, value))
    assert (shop.paid, shop.audit(policy, looser)) == ([], [])


@pytest.mark.parametrize(("again", "quorum"), [(20_000, 2), (19_999, 2), (400, 1)])
def test_a_no_to_a_correction_keeps_the_stricter_rule_that_it_needed(shop, keys, again, quorum):
    policy = shop.change_policy(EDITABLE)
    graph = shop.refund_graph()
    now = shop.ledger.submit(shop.sign(shop.ask(graph), edit={"amount": 20_000}))
    shop.ledger.submit(shop.sign(now, keys.deputy, "reject"))
    looser = shop.change_policy(EDITABLE, ("quorum = 2", "quorum = 1"))
    if again == 19_999:
        shop.edit(graph, {"amount": again})
    payload = shop.pause(graph, None) if again == 19_999 else shop.ask(graph, again)
    assert payload["request"]["rule"]["quorum"] == quorum
    for key in (keys.lead, keys.deputy)[:quorum]:
        assert shop.paid == []
        shop.approve(graph, payload, key)
    assert (shop.paid, shop.audit(policy, looser)) == ([again], [])


def test_a_no_to_a_correction_keeps_it_with_the_other_role_that_it_needed(shop, keys):
    policy = shop.change_policy(EDITABLE, HUGE_FOR_SUPPORT)
    graph = shop.refund_graph()
    now = shop.ledger.submit(shop.sign(shop.ask(graph), edit={"amount": 20_000}))
    looser = shop.change_policy(HUGE_FOR_SUPPORT, ("lte = 50", "lte = 50000"))
    shop.ledger.submit(shop.sign(now, keys.support, "reject"))
    payload = shop.ask(graph, 20_000)
    assert shop.refused(graph, shop.sign(payload)).code == "not_authorized"
    shop.approve(graph, payload, keys.support)
    assert (shop.paid, shop.audit(policy, looser)) == ([20_000], [])


@pytest.mark.parametrize(("again", "rule"), [(20_000, "large"), (80, "outside")])
def test_an_erasure_changes_no_rule_that_a_no_to_a_correction_keeps(shop, keys, again, rule):
    head = '[[rules]]\naction = "refund"\nname = '
    rules = f'{head}"outside"\nband = "halt"\nroles = ["support"]\nwhen.amount.lte = 100\n'
    rules += 'when.email.glob = "*@elsewhere.com"\n'
    rules += f'{head}"large"\nband = "halt"\nroles = ["finance"]\neditable = ["amount"]\n'
    shop.change_policy(rules=rules)
    graph, action = shop.action_graph(), {"amount": 20_000, "email": "eve@elsewhere.com"}
    now = shop.ledger.submit(shop.sign(shop.pause(graph, {"action": action}), edit={"amount": 80}))
    shop.backend.resume(graph, shop.sign(now, keys.support, "reject"))
    shop.ledger.erase(thread="t", personal=True, reason="Asked.")
    shop.change_policy(rules=f'{head}"all"\nband = "act"')
    payload = shop.pause(graph, {"action": action | {"amount": again}})
    assert payload["request"]["rule"]["name"] == rule


def test_a_no_keeps_the_further_rule_once_the_corrected_field_is_erased(shop, keys):
    head = '[[rules]]\naction = "refund"\nname = '
    rules = f'{head}"outside"\nband = "halt"\nroles = ["support"]\nwhen.email.glob = "*@else.com"\n'
    rules += f'{head}"usual"\nband = "halt"\nroles = ["finance"]\neditable = ["email"]\n'
    shop.change_policy(rules=rules)
    graph, corrected = shop.action_graph(), {"email": "eve@else.com"}
    payload = shop.pause(graph, {"action": {"amount": 900, "email": "ada@example.com"}})
    now = shop.ledger.submit(shop.sign(payload, edit=corrected))
    shop.backend.resume(graph, shop.sign(now, keys.support, "reject"))
    shop.ledger.erase(thread="t", personal=True, reason="Asked.")
    shop.change_policy(rules=f'{head}"all"\nband = "act"')
    again = shop.pause(graph, {"action": {"amount": 900, **corrected}})
    assert again["request"]["rule"]["name"] == "outside"


def test_an_approver_cannot_hold_an_action_to_the_rule_of_other_actions(damaged_shop, keys):
    shop = damaged_shop
    shop.change_policy(EDITABLE)
    graph, action = shop.action_graph(), {"amount": 400, "email": "ada@example.com"}
    huge = shop.backend.saver.policy.match("refund", {"amount": 20_000})
    receipt = shop.sign(shop.pause(graph, {"action": action}), edit={"amount": 300})
    with mock.patch.object(correction, "further_rule", return_value=huge):
        now = shop.ledger.submit(receipt)
        shop.ledger.submit(shop.sign(now, keys.deputy, "reject"))
        shop.ledger.erase(thread="t", personal=True, reason="Asked.")
    again = shop.pause(graph, {"action": action | {"amount": 300}})
    assert again["request"]["rule"]["name"] == "large-refund"


def test_a_correction_that_is_filed_after_the_deadline_lifts_no_denial(damaged_shop, let_pass):
    shop = damaged_shop
    shop.change_policy(EDITABLE, ("quorum = 2", 'quorum = 2\nexpires = "1h"\non_expiry = "deny"'))
    graph = shop.refund_graph()
    now = shop.ledger.submit(shop.sign(shop.ask(graph), edit={"amount": 20_000}))
    let_pass(hours=3)
    with mock.patch.object(Case, "expired", return_value=False):
        shop.ledger.submit(shop.sign(now, edit={"amount": 900}))
    assert (shop.backend.invoke(graph, None)["status"], shop.paid) == ("expired", [])
    for report in (shop.ledger.verify(), shop.ledger.export(shop.effects.path.parent / "out")):
        assert "filed after the request expired" in report.problems[0].message


def test_a_further_rule_that_holds_an_action_makes_nothing_editable(shop, keys):
    """Whoever files a correction can name any rule behind a limit, full or not."""
    policy = shop.change_policy(EDITABLE, ("quorum = 2", 'quorum = 2\neditable = ["order"]'))
    graph = shop.refund_graph()
    now = shop.ledger.submit(shop.sign(shop.ask(graph), edit={"amount": 20_000}))
    shop.ledger.submit(shop.sign(now, keys.deputy, "reject"))
    looser = shop.change_policy(("quorum = 2", "quorum = 1"))
    rule = shop.ask(graph, 20_000)["request"]["rule"]
    assert (rule["quorum"], rule.get("editable"), shop.audit(policy, looser)) == (2, None, [])


def test_a_limit_judges_the_corrected_amount_and_not_the_proposed_one(shop):
    head = '[[rules]]\naction = "refund"\nband = "halt"\nroles = ["finance"]\nname = '
    within = f'{head}"within"\neditable = ["amount"]\nlimits = [{{ sum = "amount", max = 1000 }}]\n'
    policy, graph = (
        shop.change_policy(rules=f'{within}{head}"over"\nquorum = 2'),
        shop.refund_graph(),
    )
    receipt = shop.sign(shop.ask(graph), edit={"amount": 100})
    shop.approve(graph, shop.ask(graph, 800, thread("other")))
    shop.backend.resume(graph, receipt)
    assert (shop.paid, shop.decisions[-1].edited) == ([800, 100], ("amount",))
    assert shop.audit(policy) == []


def test_a_rule_from_an_approvers_own_policy_holds_nothing(shop, keys):
    true = shop.change_policy(EDITABLE)
    graph = shop.refund_graph()
    theirs = '[[rules]]\nname = "mine"\naction = "refund"\nwhen.amount.eq = 300\nband = "halt"\n'
    theirs += 'roles = ["finance"]\nquorum = 2\n[[rules]]'
    ledger = Ledger.open(shop.backend.db, Policy.from_text(true.replace("[[rules]]", theirs, 1)))
    now = ledger.submit(shop.sign(shop.ask(graph), edit={"amount": 300}))
    assert [rule["name"] for rule in now["corrected"]["rules"]] == ["large-refund", "mine"]
    ledger.submit(shop.sign(now, keys.deputy, "reject"))
    assert shop.ask(graph, 300)["request"]["rule"]["name"] == "large-refund"


def test_a_looser_rule_does_not_run_the_action_as_it_was_proposed(shop):
    before = shop.change_policy(EDITABLE)
    graph = shop.refund_graph()
    shop.ledger.submit(shop.sign(shop.ask(graph, 80), edit={"amount": 60}))
    after = shop.change_policy(EDITABLE, LOOSER)
    shop.backend.resume_ready(graph)
    assert (shop.paid, shop.audit(before, after)) == ([60], [])


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_crash_after_a_corrected_action_never_runs_the_proposed_one(shop, idempotent):
    policy = shop.change_policy(EDITABLE)
    graph = shop.refund_graph(fail_once(), idempotent=idempotent)
    with pytest.raises(ConnectionError):
        shop.backend.resume(graph, shop.sign(shop.ask(graph), edit={"amount": 300}))
    for again in payloads(shop.backend.invoke(graph, None)):
        assert {"corrected", "in_doubt"} <= {*history(again)}
        assert "400 -> 300" in json.dumps(again["request"]["history"])
        shop.backend.resume(graph, shop.sign(again, edit={"amount": 300}))
    assert (shop.paid, len({*shop.effects.of("key")}), shop.audit(policy)) == ([300, 300], 1, [])


def test_a_limit_counts_and_judges_the_corrected_amount(shop):
    budget = (EDITABLE[0], EDITABLE[1] + '\nlimits = [{ sum = "amount", max = 500 }]')
    policy = shop.change_policy(budget, limited('{ sum = "amount", max = 310 }'))
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    assert "0 of 500" in shop.refused(graph, shop.sign(payload, edit={"amount": 600})).message
    shop.backend.resume(graph, shop.sign(payload, edit={"amount": 300}))
    shop.backend.invoke(graph, {"amount": 10}, thread("u"))
    assert "310 of 310" in shop.ask(graph, 1, thread("v"))["description"]
    assert (shop.paid, shop.audit(policy)) == ([300, 10], [])


def test_erasing_a_corrected_personal_field_takes_both_values(shop):
    policy = shop.change_policy((EDITABLE[0], EDITABLE[0] + '\neditable = ["email", "amount"]'))
    graph, old, new = shop.action_graph(), "ada@example.com", "ada@example.org"
    payload = shop.pause(graph, {"action": {"amount": 400, "email": old}})
    shop.answer(graph, shop.sign(payload, edit={"email": new, "amount": 300}))
    assert shop.audit(policy, redact=True) == []
    for export in shop.effects.path.parent.glob("*/out/*.*"):
        assert "ada@example" not in export.read_text()
    assert shop.ledger.erase(thread="t", personal=True, reason="Asked.").remaining == {}
    assert "ada@example" not in str(shop.backend.sql("SELECT body FROM evidence_values"))
    chose = shop.ledger.explain(shop.decisions[-1].request_id)["chose"]
    assert (chose["before_correction"]["amount"], chose["action"]["amount"]) == (400, 300)
    assert shop.audit(policy) == []


class Speed(Enum):
    SLOW, FAST = "slow", "fast"


class Line(BaseModel, frozen=True):
    quantity: int = Field(le=10, alias="qty")


@dataclass(frozen=True)
class Address:
    city: str


class Point(NamedTuple):
    x: int
    y: int


class Held(TypedDict):
    nothing: Any


class Prices(dict):
    def __init__(self, items, currency="USD"):
        super().__init__(items)
        self._currency = currency

    def __repr__(self):
        return f"{self._currency} {dict(self)}"


def paying(shop, given, *paths):
    """A graph that calls a gated function with `given`, and the list of what that was given."""
    got = []

    async def pay(value: Any, cap: Annotated[int, Field(le=10)] = 1):
        got.append(value)

    guarded = gated(shop.backend.node(pay))

    async def node(state):
        await shop.backend.result(guarded(given))
        interrupt("Anything else?")

    shop.change_policy(editable(*paths))
    return shop.backend.chain(Held, node), got


@pytest.mark.parametrize(
    ("given", "path", "new", "expected"),
    [
        (400.0, "value", 300, 300.0),
        (400.0, "value", 299.5, 299.5),
        (Decimal("400.00"), "value", Decimal("299.50"), Decimal("299.50")),
        (Decimal("400.00"), "value", 300, Decimal(300)),
        (2**60, "value", 2**61, 2**61),
        (True, "value", False, False),
        (date(2027, 1, 1), "value", "2027-02-01", date(2027, 2, 1)),
        (UUID(int=1), "value", UUID(int=2), UUID(int=2)),
        (Speed.SLOW, "value", "fast", Speed.FAST),
        ([Line(qty=1), Line(qty=2)], "value.1.quantity", 5, [Line(qty=1), Line(qty=5)]),
        ((Address("Bonn"),), "value.0.city", "Köln", (Address("Köln"),)),
        (Point(1, 2), "value.y", 3, Point(1, 3)),
        (Counter(a=3), "value.a", 2, Counter(a=2)),
        (defaultdict(int, a=3), "value.a", 2, defaultdict(int, a=2)),
        (MappingProxyType({"a": 3}), "value.a", 2, MappingProxyType({"a": 2})),
        (Prices({"a": 3}, "JPY"), "value.a", 2, {"a": 2}),
        ({7: "a"}, "value.7", "b", {7: "b"}),
    ],
    ids=repr,
)
@one_case_on_other_savers
def test_a_function_gets_the_same_kind_of_value_as_before(shop, given, path, new, expected):
    graph, got = paying(shop, given, "value")
    shop.backend.resume(graph, shop.sign(shop.pause(graph, {}), edit={path: new}))
    shop.answer(graph, "No.")
    assert repr(got) == repr([expected])


@pytest.mark.parametrize(
    ("given", "edit", "says"),
    [
        (Speed.SLOW, {"value": "warp"}, "is no Speed"),
        (Decimal(4), {"value": "lots"}, "is no Decimal"),
        (UUID(int=1), {"value": "0" * 32}, "value would not arrive as it was signed"),
        ([Line(qty=1)], {"value.0.quantity": 11}, "less than or equal to 10"),
        ({"a"}, {"value.0": "c"}, "member of a set"),
        (1, {"cap": 11}, "cap Input should be less than or equal to 10"),
    ],
    ids=repr,
)
@one_case_on_other_savers
def test_a_correction_that_its_type_refuses_asks_again(shop, given, edit, says):
    graph, got = paying(shop, given, "value", "cap")
    refusal = shop.refused(graph, shop.sign(shop.pause(graph, {}), edit=edit))
    assert (refusal.code, says in refusal.message, got) == ("not_editable", True, [])
    shop.approve(graph, shop.waiting())
    assert got == [given]


def test_a_correction_that_its_type_refuses_waits_for_no_second_signer(shop):
    graph, got = paying(shop, 1, "cap")
    shop.change_policy(editable("cap"), ('action = "pay*"', 'action = "pay*"\nquorum = 2'))
    refusal = shop.refused(graph, shop.sign(shop.pause(graph, {}), edit={"cap": 11}))
    assert (refusal.code, shop.waiting()["signed_by"], got) == ("not_editable", [], [])


def test_a_no_to_a_correction_stands_though_its_type_refuses_it(shop, keys):
    graph, got = paying(shop, 1, "cap")
    shop.change_policy(editable("cap"), ('action = "pay*"', 'action = "pay*"\nquorum = 2'))
    now = shop.ledger.submit(shop.sign(shop.pause(graph, {}), edit={"cap": 11}))
    with pytest.raises(NotApproved, match="rejected by finance-deputy"):
        shop.backend.resume(graph, shop.sign(now, keys.deputy, "reject"))
    assert (shop.ledger.pending(), got) == ([], [])


def test_a_correction_leaves_the_other_fields_of_the_action_exactly_as_they_were(shop):
    shop.change_policy(EDITABLE)
    graph, action = shop.action_graph(), {"order": 2**60 + 1, "amount": 400}
    shop.answer(graph, shop.sign(shop.pause(graph, {"action": action}), edit={"amount": 300}))
    assert [*shop.decisions[-1].action.items()] == [("order", 2**60 + 1), ("amount", 300)]


def test_a_corrected_request_that_was_cancelled_stops_a_changed_action_too(shop):
    shop.change_policy(TWO)
    graph = shop.refund_graph()
    now = shop.ledger.submit(shop.sign(shop.ask(graph), edit={"amount": 300}))
    shop.ledger.cancel(now["request"]["id"], actor="clerk", reason="Not needed.")
    shop.edit(graph, {"amount": 20})
    assert (shop.backend.invoke(graph, None)["status"], shop.paid) == ("cancelled", [])


class Payment(BaseModel):
    amount: float = Field(le=1000)
    to: str

    @field_validator("to")
    @classmethod
    def lower(cls, text):
        return text.lower()


def start_paying(desk, keys, shape="text", policy=("", "")):
    async def pay(amount: float, to: str):
        desk.ran.append((amount, to))
        return ("Paid.", {"id": 1}) if shape == "artifact" else "Paid."

    async def pay_by_command(amount: float, to: str, call: Annotated[str, InjectedToolCallId]):
        desk.ran.append((amount, to))
        return Command(update={"messages": [ToolMessage("Paid.", tool_call_id=call)]})

    options = {
        "text": {"args_schema": Payment},
        "json": {"args_schema": Payment.model_json_schema()},
        "artifact": {"response_format": "content_and_artifact"},
    }
    text = keys.policy_text().replace(*editable("amount", "to")).replace(*policy)
    desk.backend.saver.policy = Policy.from_text(text)
    tool = desk.tool(pay_by_command if shape == "command" else pay, **options.get(shape, {}))
    desk.start([tool], (tool.name, {"amount": 400.0, "to": "ada"}))


@either_way
@pytest.mark.parametrize("shape", ["text", "json", "artifact", "command"])
@one_case_on_other_savers
def test_a_tool_gets_the_correction_and_the_model_is_told(desk, keys, shape):
    start_paying(desk, keys, shape)
    receipt = sign(desk.waiting(), keys.lead, reason="One was kept.", edit={"amount": 300})
    [(status, text)] = told(desk.backend.resume(desk.graph, receipt))
    assert (repr(desk.ran), status) == ("[(300.0, 'ada')]", "success")
    assert text.startswith("Paid.\n\nAn approver corrected this call before it ran: amount was 400")
    assert "is now 300. Reason: One was kept." in text
    assert "Do not call the tool again for the original values" in text
    explained = desk.backend.ledger.explain(receipt["statement"]["request"])
    assert explained["chose"]["proposed"]["args"]["amount"] == 400


@either_way
@pytest.mark.parametrize(
    ("shape", "edit"),
    [("text", {"amount": 2000}), ("json", {"amount": 2000}), ("text", {"to": "BOB"})],
)
@one_case_on_other_savers
def test_a_correction_that_the_tools_schema_refuses_or_alters_does_not_run(desk, keys, shape, edit):
    start_paying(desk, keys, shape)
    with pytest.raises(ReceiptRefused, match="not_editable: its correction cannot be used"):
        desk.backend.resume(desk.graph, sign(desk.waiting(), keys.lead, reason="So.", edit=edit))
    assert desk.ran == []
    desk.answer()
    assert desk.ran == [(400, "ada")]


def test_a_throwaway_approver_corrects_and_then_finds_the_second_signer(shop):
    approver = ThrowawayApprover(Policy.from_text(shop.change_policy(EDITABLE, HUGE_FOR_SUPPORT)))
    shop.backend.saver.policy, graph = approver.policy, shop.refund_graph()
    paused = shop.backend.invoke(graph, {"amount": 400})
    paused = shop.backend.resume(graph, approver.sign(paused, edit={"amount": 20_000}))
    shop.backend.resume(graph, approver.sign(paused))
    assert shop.paid == [20_000]


def test_a_corrected_request_is_replaced_when_its_stricter_rule_changes(shop):
    shop.change_policy(EDITABLE, HUGE_FOR_SUPPORT)
    graph = shop.refund_graph()
    shop.ledger.submit(shop.sign(shop.ask(graph), edit={"amount": 20_000}))
    shop.change_policy(EDITABLE)
    shop.backend.call(Worker(graph), "run_once")
    assert (history(shop.waiting()), shop.paid) == (["corrected", "rule_changed"], [])


@pytest.mark.parametrize("then", ["deny", "ask_again"])
def test_the_stricter_rules_deadline_ends_a_corrected_request(shop, keys, let_pass, then):
    sooner = f'{HUGE_FOR_SUPPORT[1]}\nexpires = "1h"\non_expiry = "{then}"'
    policy = shop.change_policy(EDITABLE, (HUGE_FOR_SUPPORT[0], sooner))
    graph = shop.refund_graph()
    payload, other = shop.ask(graph), shop.ask(graph, config=thread("u"))
    now = shop.ledger.submit(shop.sign(payload, edit={"amount": 20_000}))
    assert now["corrected"]["expires"] == later(now["request"]["created"], 3600)
    assert ("the action does not run" in now["description"]) == (then == "deny")
    listed = run("pending", "--db", shop.backend.db).out
    assert ("the action does not run" in listed) == (then == "deny")
    let_pass(hours=2)
    with pytest.raises(ReceiptRefused, match="expired"):
        shop.ledger.submit(shop.sign(now, keys.support))
    with pytest.raises(ReceiptRefused, match="'huge-refund', whose time ended"):
        shop.ledger.submit(shop.sign(other, edit={"amount": 20_000}))
    shop.backend.call(Worker(graph), "run_once")
    after = [each.verdict for each in shop.decisions], len(shop.ledger.pending())
    assert after == ((["expired"], 1) if then == "deny" else ([], 2))
    assert (shop.paid, shop.audit(policy)) == ([], [])


def test_nobody_is_asked_again_for_what_a_limit_now_denies(shop):
    budget = (EDITABLE[0], EDITABLE[1] + '\nlimits = [{ sum = "amount", max = 500 }]')
    policy, graph = shop.change_policy(budget), shop.refund_graph()
    first, second = shop.ask(graph), shop.ask(graph, config=thread("u"))
    shop.ledger.submit(shop.sign(second, edit={"amount": 300}))
    shop.approve(graph, first)
    shop.backend.resume_ready(graph)
    assert (shop.paid, shop.decisions[-1].verdict, shop.ledger.pending()) == ([400], "deny", [])
    assert shop.audit(policy) == []


class Patch(BaseModel):
    limit: int = 0
    frozen: bool = False
    owner: str = "nobody"


def test_a_correction_sets_no_field_of_a_model_but_its_own(shop):
    graph, got = paying(shop, Patch(owner="ada"), "value")
    shop.backend.resume(graph, shop.sign(shop.pause(graph, {}), edit={"value.limit": 3}))
    assert got[0].model_dump(exclude_unset=True) == {"limit": 3, "owner": "ada"}


CAPPED = Annotated[Decimal, AfterValidator(lambda given: min(given, 500))]


@pytest.mark.parametrize("path", ["amount", "more.0", "named.fee"])
def test_an_annotation_stops_a_correction_only_if_it_would_alter_it(shop, path):
    async def pay(amount: CAPPED, *more: CAPPED, **named: CAPPED):
        shop.effects.add("paid", sum([amount, *more, *named.values()]))

    async def node(state):
        await shop.backend.result(gated(shop.backend.node(pay))(400, 400, fee=400))

    shop.change_policy(editable(path))
    graph = shop.backend.chain(Held, node)
    refusal = shop.refused(graph, shop.sign(shop.pause(graph, {}), edit={path: 9000}))
    assert (f"{path} would not arrive as it was signed" in refusal.message, shop.paid) == (True, [])
    shop.backend.resume(graph, shop.sign(shop.waiting(), edit={path: 300}))
    assert shop.paid == [1100]


class Order(BaseModel):
    cents: int = Field(le=500, alias="priceCents")
    count: int = 1
    total: int = 0

    @model_validator(mode="after")
    def add_up(self):
        self.total = self.cents * self.count
        return self


@either_way
@pytest.mark.parametrize(
    ("edit", "says"),
    [
        ({"cents": 300, "total": 300}, None),
        ({"cents": 900, "total": 900}, "less than or equal to 500"),
        ({"count": 2}, "total would not arrive as it was signed"),
    ],
)
@one_case_on_other_savers
def test_a_schema_checks_aliased_derived_and_variadic_arguments(desk, keys, edit, says):
    async def pay(**given):
        desk.ran.append(given)

    text = keys.policy_text().replace(*editable("given", "cents", "count", "total"))
    desk.backend.saver.policy = Policy.from_text(text)
    desk.start([desk.tool(pay, args_schema=Order)], ("pay", {"priceCents": 400}))
    prefix = "given." * ("given" in desk.waiting()["request"]["action"])
    changes = {prefix + name: value for name, value in edit.items()}
    with pytest.raises(ReceiptRefused, match=says) if says else nullcontext():
        desk.backend.resume(desk.graph, sign(desk.waiting(), keys.lead, reason="So.", edit=changes))
    assert [each["total"] for each in desk.ran] == ([] if says else [300])


class Basket(BaseModel, extra="allow"):
    amount: int

    @model_validator(mode="before")
    @classmethod
    def no_coupon_under_100(cls, given):
        return {key: item for key, item in given.items() if key != "coupon" or given["amount"] > 99}


@either_way
@one_case_on_other_savers
def test_a_correction_does_not_run_if_the_schema_then_drops_another_argument(desk, keys):
    async def pay(amount, **more):
        desk.ran.append(more)

    desk.backend.saver.policy = Policy.from_text(keys.policy_text().replace(*editable("amount")))
    desk.start([desk.tool(pay, args_schema=Basket)], ("pay", {"amount": 400, "coupon": "C"}))
    receipt = sign(desk.waiting(), keys.lead, reason="So.", edit={"amount": 50})
    with pytest.raises(ReceiptRefused, match="coupon would not arrive as it was signed"):
        desk.backend.resume(desk.graph, receipt)
    assert desk.ran == []


@pytest.mark.parametrize("way", ["middleware"])
def test_the_model_is_told_of_no_correction_that_was_taken_back(desk, keys):
    start_paying(desk, keys, policy=('name = "payment"', 'name = "payment"\nquorum = 2'))
    for key, value in ((keys.lead, 300), (keys.deputy, 400)):
        desk.backend.ledger.submit(sign(desk.waiting(), key, reason="So.", edit={"amount": value}))
    assert told(desk.answer()) == [("success", "Paid.")]


@pytest.mark.parametrize("then_again", [False, True])
def test_a_correction_that_no_approver_signed_is_never_paid(damaged_shop, keys, then_again):
    shop = damaged_shop
    shop.change_policy(EDITABLE)
    payload = shop.ask(graph := shop.refund_graph())
    with pytest.MonkeyPatch.context() as patched:  # As an INSERT would.
        patched.setattr(guard, "admit", lambda *_, **__: "finance-deputy")
        shop.ledger.submit(shop.sign(payload, keys.stranger, edit={"amount": 9000}))
    shown = shop.waiting()
    assert "by nobody whose signature counts" in terms.corrections(shown)[0][1]
    receipt = shop.sign(shown, edit={"amount": 8000} if then_again else None)
    assert shop.refused(graph, receipt).code == "not_authorized"
    shop.approve(graph, shop.waiting())
    assert shop.paid == [400]


def test_a_correction_ends_with_its_editors_key(shop, keys):
    before = shop.change_policy(EDITABLE, HUGE_FOR_SUPPORT)
    graph = shop.refund_graph()
    shop.ledger.submit(shop.sign(shop.ask(graph), edit={"amount": 20_000}))
    after = shop.change_policy(EDITABLE, HUGE_FOR_SUPPORT, (keys.lead.public, keys.stranger.public))
    shop.backend.call(Worker(graph), "run_once")
    assert history(shop.waiting()) == ["corrected", "not_authorized"]
    assert shop.audit(before, after) == []


def test_an_erasure_does_not_set_off_what_an_approver_corrected_away(shop):
    before = shop.change_policy((EDITABLE[0], EDITABLE[0] + '\neditable = ["iban"]'))
    graph = shop.action_graph()
    payload = shop.pause(graph, {"action": {"amount": 80, "iban": "DE11OLD"}})
    shop.ledger.submit(shop.sign(payload, edit={"iban": "DE22NEW"}))
    shop.ledger.erase(containing="DE22NEW", reason="Asked.")
    after = shop.change_policy(LOOSER)
    shop.pause(graph, None)
    again = shop.pause(graph, None)
    assert (shop.paid, history(again), "DE22NEW" in str(again)) == ([], ["corrected"], False)
    shop.approve(graph, again)
    shop.backend.invoke(graph, {"action": {"amount": 80, "iban": "DE11OLD"}})
    assert (shop.paid, shop.audit(before, after)) == ([80, 80], [])


def test_the_stricter_rule_reminds_and_escalates(shop, let_pass):
    timed = '\nremind = "10m"\nescalate = { after = "20m", roles = ["finance"] }'
    shop.change_policy(EDITABLE, (HUGE_FOR_SUPPORT[0], HUGE_FOR_SUPPORT[1] + timed))
    graph, events = shop.refund_graph(), []
    shop.ledger.submit(shop.sign(shop.ask(graph), edit={"amount": 20_000}))
    let_pass(minutes=30)
    shop.backend.call(Worker(graph, notify={"support": [events.append]}), "run_once")
    assert [event["type"] for event in events] == ["waiting", "reminder", "escalated"]


@pytest.mark.parametrize(
    ("editable", "edit", "huge", "findings"),
    [
        ('["amount", "iban"]', {"iban": "MINE"}, False, []),
        ('["amount"]', {"iban": "MINE"}, False, ["outside_policy"]),
        (None, {"amount": 900}, False, ["outside_policy"]),
        ('["amount", "iban"]', {"amount": 900}, True, ["outside_policy"]),
    ],
)
def test_a_correction_is_held_against_the_auditors_policy(shop, editable, edit, huge, findings):
    def offering(paths):
        return EDITABLE[0], f"{EDITABLE[0]}\neditable = {paths}"

    true = shop.change_policy(*[offering(editable)] * bool(editable))
    shop.change_policy(offering('["amount", "iban"]'), ("gte = 10000", "gte = 90000"))
    action = {"amount": 20_000 if huge else 400, "iban": "THEIRS"}
    payload = shop.pause(graph := shop.action_graph(), {"action": action})
    shop.backend.resume(graph, shop.sign(payload, edit=edit))
    assert (len(shop.paid), shop.audit(true)) == (1, findings)


def test_one_of_the_auditors_policies_must_allow_the_whole_correction(shop):
    capped = 'name = "huge-refund"\naction = "refund"\nwhen = { amount = { gte = 10000 } }'
    ceiling = 'name = "cap"\naction = "refund"\nwhen = { amount = { gt = 5000 } }\nband = "deny"'
    with_cap = shop.change_policy(EDITABLE, (capped, f"{ceiling}\n[[rules]]\n{capped}"))
    not_editable = shop.change_policy()
    shop.change_policy(EDITABLE)
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), edit={"amount": 9000}))
    assert (shop.paid, shop.audit(with_cap, not_editable)) == ([9000], ["outside_policy"])


def test_a_correction_under_the_rule_of_a_rejected_request_is_no_finding(shop, keys):
    more = 'editable = ["amount"]\nescalate = { after = "1h", roles = ["support"] }'
    true = shop.change_policy(("quorum = 2", f"quorum = 2\n{more}"))
    graph = shop.refund_graph()
    shop.ledger.submit(shop.sign(shop.ask(graph, 20_000), verdict="reject"))
    shop.edit(graph, {"amount": 9000})
    shop.ledger.submit(shop.sign(shop.pause(graph, None), edit={"amount": 8000}))
    shop.approve(graph, shop.waiting(), keys.deputy)
    assert (shop.paid, shop.audit(true)) == ([8000], [])


@pytest.mark.parametrize(("path", "findings"), [("email", []), ("amount", ["outside_policy"])])
def test_a_hidden_correction_is_held_against_the_auditors_policy_too(shop, path, findings):
    true = shop.change_policy((EDITABLE[0], f'{EDITABLE[0]}\neditable = ["{path}"]'))
    shop.change_policy((EDITABLE[0], f'{EDITABLE[0]}\neditable = ["email"]'))
    payload = shop.pause(graph := shop.action_graph(), {"action": {"amount": 80, "email": "a@b.c"}})
    shop.backend.resume(graph, shop.sign(payload, edit={"email": "eve@example.com"}))
    assert shop.audit(true, redact=True) == findings
    shop.ledger.erase(thread="t", personal=True, reason="Asked to.")
    assert shop.audit(true) == findings


@pytest.mark.parametrize("action", ["refund", "change_bank"])
def test_a_held_request_cannot_borrow_a_weaker_rule_or_another_gates(shop, action):
    huge = 'name = "huge-refund"'
    other = f'name = "other"\naction = "{action}"\nband = "halt"\nroles = ["finance"]\n'
    other += 'editable = ["amount"]\n' + "quorum = 2\n" * (action != "refund")
    high = "when = { amount = { gte = 50000 } }\n[[rules]]\n"
    true = shop.change_policy((huge, f"{other}{high}{huge}"))
    other = other.replace(action, "refund", 1)
    allowed = 'name = "rest"\naction = "refund"\nband = "act"\n'
    shop.change_policy(rules=f"[[rules]]\n{other}{high}{allowed}")
    graph = shop.refund_graph()
    shop.ledger.submit(shop.sign(shop.ask(graph, 60_000), verdict="reject"))
    shop.edit(graph, {"amount": 20_000})
    shop.ledger.submit(shop.sign(shop.pause(graph, None), edit={"amount": 9999}))
    for payload in shop.ledger.pending():
        shop.ledger.submit(shop.sign(payload, shop.keys.deputy))
    shop.backend.resume_ready(graph)
    assert (shop.paid, shop.audit(true)) == ([9999], ["outside_policy"])


def test_a_correction_beneath_a_personal_key_is_no_finding_when_withheld(shop):
    true = shop.change_policy((EDITABLE[0], EDITABLE[0] + '\neditable = ["email.work"]'))
    action = {"amount": 80, "email": {"work": "ada@example.com", "home": "a@example.org"}}
    payload = shop.pause(graph := shop.action_graph(), {"action": action})
    shop.backend.resume(graph, shop.sign(payload, edit={"email.work": "eve@example.com"}))
    assert (shop.paid, shop.audit(true, redact=True)) == ([80], [])


@pytest.mark.parametrize("quorum", [1, 2])
def test_a_held_request_cannot_borrow_a_rule_that_its_holder_did_not_meet(shop, quorum):
    petty = 'name = "petty"\naction = "refund"\nband = "halt"\nroles = ["finance"]\n'
    petty += f'editable = ["amount"]\nquorum = {quorum}\n'
    small = 'name = "small-refund"'
    true = shop.change_policy(
        (small, f"{petty}when = {{ amount = {{ lt = 0 }} }}\n[[rules]]\n{small}")
    )
    shop.change_policy(rules=f"[[rules]]\n{petty}")
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), verdict="reject"))
    shop.change_policy(rules='[[rules]]\nname = "all"\naction = "refund"\nband = "act"')
    shop.ledger.submit(shop.sign(shop.ask(graph), edit={"amount": 900}))
    for payload in shop.ledger.pending():
        shop.ledger.submit(shop.sign(payload, shop.keys.deputy))
    shop.backend.resume_ready(graph)
    assert (shop.paid, shop.audit(true)) == ([900], ["outside_policy"])


def test_a_correction_into_another_roles_review_band_is_no_finding(shop):
    reviewed = 'lte = 50 } }\nband = "act"', 'lte = 50 } }\nband = "review"\nroles = ["support"]'
    true, graph = shop.change_policy(EDITABLE, reviewed), shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), edit={"amount": 40}))
    assert (shop.paid, shop.audit(true)) == ([40], [])
