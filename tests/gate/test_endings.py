"""How a request ends without its approvers: expiry, cancellation, and escalation to others."""

import json

import pytest
from langgraph.types import Command

from langgraph_evidence import EvidenceError, Ledger, NotApproved, ReceiptRefused
from langgraph_evidence.approval import guard
from langgraph_evidence.record.canonical import later
from tests.support import exports
from tests.support.matrix import one_case_on_other_savers
from tests.support.shop import DENYING, ESCALATING, EXPIRING, LOOSER, State, request_id

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])


def exported(shop, tmp_path):
    """The export's only decision, once both verifiers have passed it."""
    report = shop.ledger.export(tmp_path / "export")
    assert (report.problems, report.findings, shop.ledger.verify().findings) == ([], [], [])
    lines = (tmp_path / "export" / "decisions.jsonl").read_text().splitlines()
    return json.loads(lines[0])


def format_of(backend):
    return backend.sql("SELECT format FROM evidence_meta")[0][0]


@pytest.mark.parametrize("approved", [False, True])
def test_the_node_is_told_of_an_expiry_if_its_rule_denies(shop, let_pass, tmp_path, approved):
    shop.change_policy(DENYING)
    payload = shop.ask(graph := shop.refund_graph())
    if approved:
        shop.ledger.submit(shop.sign(payload))
    let_pass(hours=2)
    state = shop.backend.invoke(graph, None)
    assert (state["status"], shop.paid, shop.ledger.pending()) == ("expired", [], [])
    assert ("was approved by finance-lead, but expired" in state["why"]) == approved
    assert exported(shop, tmp_path)["verdict"] == "expired"
    explained = shop.ledger.explain(request_id(payload))
    assert ("was approved, but ran out of time" in repr(explained._repr_html_())) == approved
    assert shop.refused(graph, shop.sign(payload)).code == "expired"


def test_a_late_approval_ends_the_request_and_is_refused(shop, let_pass):
    shop.change_policy(DENYING)
    payload = shop.ask(graph := shop.refund_graph())
    let_pass(hours=2)
    assert shop.refused(graph, shop.sign(payload)).code == "expired"
    assert (shop.backend.get_state(graph).values["status"], shop.paid) == ("expired", [])


def test_a_no_comes_before_an_expiry(shop, let_pass):
    shop.change_policy(DENYING)
    payload = shop.ask(graph := shop.refund_graph())
    let_pass(hours=2)
    assert shop.backend.resume(graph, shop.sign(payload, verdict="reject"))["status"] == "reject"


def test_an_approval_that_ran_out_of_time_says_so_when_it_asks_again(shop, let_pass):
    shop.change_policy(EXPIRING)
    shop.ledger.submit(shop.sign(shop.ask(graph := shop.refund_graph())))
    let_pass(hours=2)
    [event] = shop.pause(graph, None)["request"]["history"]
    assert "was approved by finance-lead, but expired" in event["detail"]


@pytest.mark.parametrize("approved", [False, True])
def test_a_cancelled_action_does_not_run_whatever_follows(shop, backend, tmp_path, approved):
    payload = shop.ask(graph := shop.refund_graph(), 80)
    if approved:
        shop.ledger.submit(shop.sign(payload))
    assert format_of(backend) == 1
    for _ in range(2):
        Ledger.open(backend.db).cancel(request_id(payload)[:8], actor="clerk", reason="Withdrawn.")
    assert (len(shop.rows("cancelled")), format_of(backend), shop.ledger.pending()) == (1, 2, [])
    with pytest.raises(ReceiptRefused, match="was cancelled"):
        shop.ledger.submit(shop.sign(payload, shop.keys.deputy))
    shop.change_policy(LOOSER)
    state = backend.resume_ready(graph)["t"]
    assert (state["status"], state["why"], shop.paid) == ("cancelled", "Withdrawn.", [])
    told = exported(shop, tmp_path)
    assert (told["verdict"], told["answered"]["cancelled"]["actor"]) == ("cancelled", "clerk")
    assert "cancelled, with no signature" in (tmp_path / "export" / "report.html").read_text()
    assert shop.ledger.rebuild().ok


@pytest.mark.parametrize("verdict", ["cancelled", "expired"])
def test_an_ending_holds_although_the_action_has_become_one_that_a_rule_allows(
    shop, let_pass, verdict
):
    shop.change_policy(DENYING)
    payload = shop.ask(graph := shop.refund_graph())
    if verdict == "cancelled":
        shop.ledger.cancel(request_id(payload), actor="clerk", reason="Withdrawn.")
    let_pass(hours=2)
    state = shop.backend.invoke(graph, Command(update={"amount": 40}))
    assert (state["status"], shop.paid) == (verdict, [])


def test_a_gated_function_raises_when_it_is_cancelled(shop, backend):
    pay = shop.gated_payment()

    async def refund(state):
        await pay(state["amount"])

    graph = backend.chain(State, refund)
    shop.ledger.cancel(request_id(shop.ask(graph)), actor="clerk", reason="Withdrawn.")
    with pytest.raises(NotApproved, match=r"was cancelled\. Reason: Withdrawn"):
        backend.invoke(graph, None)
    assert not shop.paid


@pytest.mark.parametrize("how", ["rejected", "paid", "withdrawn", "no reason"])
@one_case_on_other_savers
def test_only_a_waiting_request_can_be_cancelled(shop, backend, how):
    payload = shop.ask(graph := shop.refund_graph())
    if how == "rejected":
        shop.ledger.submit(shop.sign(payload, verdict="reject"))
    elif how == "paid":
        shop.approve(graph, payload)
    elif how == "withdrawn":
        backend.invoke(graph, {"amount": 1})
    with pytest.raises(EvidenceError, match=r"nothing was cancelled|reason must be"):
        shop.ledger.cancel(
            request_id(payload), actor="clerk", reason=" No. "[: 5 * (how != "no reason")]
        )
    assert (shop.rows("cancelled"), format_of(backend)) == ([], 1)


def test_an_escalated_role_may_sign_only_from_then_on(shop, let_pass, keys, tmp_path):
    shop.change_policy(ESCALATING)
    payload = shop.ask(graph := shop.refund_graph())
    early = shop.sign(payload, keys.support)
    assert shop.refused(graph, early).code == "not_authorized"
    let_pass(hours=2)
    assert shop.refused(graph, early).code == "not_authorized"
    assert shop.approve(graph, payload, keys.support)["status"] == "paid"
    people = {p["id"]: p.get("from") for p in exported(shop, tmp_path)["could_stop"]["people"]}
    start = later(payload["request"]["created"], 3600)
    assert people == {"finance-deputy": None, "finance-lead": None, "support-lead": start}


def test_a_receipt_that_is_dated_ahead_brings_no_escalation_forward(shop, let_pass, keys):
    shop.change_policy(ESCALATING)
    payload = shop.ask(graph := shop.refund_graph())
    let_pass(hours=2)
    shop.ledger.submit(shop.sign(payload, keys.support))
    let_pass(hours=0)
    assert request_id(shop.pause(graph, None)) == request_id(payload)
    assert not shop.paid


def test_both_verifiers_refuse_an_escalated_signature_that_was_filed_early(
    damaged_shop, let_pass, keys, monkeypatch, tmp_path
):
    shop = damaged_shop
    shop.change_policy(ESCALATING)
    payload = shop.ask(shop.refund_graph())
    let_pass(minutes=56)  # Near enough for the signer's own date, which may lag.
    with monkeypatch.context() as patch:  # A writer that does not check.
        patch.setattr(guard, "roles_for", lambda *_: {"support"})
        shop.ledger.submit(shop.sign(payload, keys.support))
    let_pass(hours=2)
    shop.ledger.export(tmp_path / "export")
    assert "role" in str(shop.ledger.verify().problems)
    assert "support-lead could not sign" in str(exports.problems(tmp_path / "export"))


def test_a_rejected_rule_holds_its_quorum_without_its_escalation(shop, keys, tmp_path):
    shop.change_policy(
        ("quorum = 2", 'quorum = 2\nescalate = { after = "8h", roles = ["support"] }')
    )
    shop.ledger.submit(shop.sign(shop.ask(graph := shop.refund_graph(), 20_000), verdict="reject"))
    rule = shop.pause(graph, Command(update={"amount": 400}))["request"]["rule"]
    assert (rule["name"], rule["quorum"], "escalate" in rule) == ("huge-refund", 2, False)
    exported(shop, tmp_path)


def test_a_reminder_voids_no_signature(shop, backend):
    receipt = shop.sign(shop.ask(graph := shop.refund_graph()))
    shop.change_policy((EXPIRING[0], EXPIRING[0] + '\nremind = "1h"'))
    assert (backend.resume(graph, receipt)["status"], format_of(backend)) == ("paid", 2)


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_an_erasure_does_not_undo_an_ending(shop, let_pass, ending):
    before, graph = shop.change_policy(DENYING), shop.action_graph()
    payload = shop.pause(graph, {"action": {"amount": 80, "email": "ada@example.com"}})
    if ending == "cancelled":
        shop.ledger.cancel(request_id(payload), actor="clerk", reason="Fraud.")
    else:
        let_pass(hours=2)
    shop.ledger.erase(thread="t", personal=True, reason="Asked to.")
    after = shop.change_policy(DENYING, LOOSER)
    shop.edit(graph, {"action": {"amount": 80, "email": "eve@example.com"}})
    shop.backend.invoke(graph, None)
    assert ([each.verdict for each in shop.decisions], shop.paid) == ([ending], [])
    assert shop.audit(before, after) == []
