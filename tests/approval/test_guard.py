"""Steps 1 to 6: which receipts are admitted, and what a request's receipts come to."""

from dataclasses import replace

import pytest

from langgraph_evidence import ReceiptRefused
from langgraph_evidence.approval import guard
from langgraph_evidence.approval.request import Request
from langgraph_evidence.approval.rule import Escalation, Match
from tests.approval.paper import EXPIRY, LATE, NOW, Paper, at, policy_with, revoking_lead, with_temp

NO = pytest.mark.parametrize("no", ["reject", "request_changes"])
TO_SUPPORT = Escalation(after=600, roles=("support",))
ESCALATING = Match(name="escalating", band="halt", roles=("finance",), escalate=TO_SUPPORT)


def admitted(paper, receipt=None, now=NOW, policy=None, **more):
    """The approver, or the code of the refusal."""
    receipt = receipt or paper.receipt()
    try:
        return guard.admit(receipt, paper.facts, policy or paper.policy, now, **more)
    except ReceiptRefused as refusal:
        return refusal.code if isinstance(refusal.message, str) else "no message"


def decided(paper, policy=None):
    tally = guard.decide(paper.facts, policy or paper.policy)
    return tally.verdict, {person: row.seq for person, row in tally.signers.items()}


def test_step_1_a_statement_that_was_changed_after_signing_is_refused(keys):
    receipt = (paper := Paper(keys)).receipt(verdict="reject")
    turned = receipt.statement.model_copy(update={"verdict": "approve"})
    assert admitted(paper, receipt) == "finance-lead"
    assert admitted(paper, receipt.model_copy(update={"statement": turned})) == "bad_signature"


def test_step_2_a_signature_is_for_one_request_and_one_digest(keys):
    paper = Paper(keys)
    cheaper = Request.new(paper.request.header, Paper(keys, 60).request.sections)
    assert admitted(paper, paper.receipt(request=cheaper)) == "action_changed"
    assert admitted(paper, Paper(keys).receipt()) == "action_changed"


@pytest.mark.parametrize("amount", [40, "no number"])
def test_step_3_nobody_signs_what_a_rule_decided(keys, amount):
    assert admitted(Paper(keys, amount)) == "already_decided"


def test_step_3_a_review_is_signed_after_its_pass(keys):
    paper = Paper(keys, name="notify").passed()
    assert admitted(paper, paper.receipt("support")) == "support-lead"


def test_step_3_a_decided_request_takes_only_the_receipt_that_it_has(keys):
    receipt = (paper := Paper(keys)).receipt()
    assert admitted(paper.file(receipt), receipt) == "finance-lead"
    assert admitted(paper, paper.receipt("deputy")) == "already_decided"
    assert admitted(paper, paper.receipt("deputy", "reject")) == "already_decided"
    assert admitted(paper.passed(), receipt) == "already_used"


def test_step_3_a_used_request_stays_shut_when_its_signature_no_longer_counts(keys):
    paper = Paper(keys).signed().passed()
    policy = revoking_lead(keys, at(10))
    assert admitted(paper, paper.receipt("deputy"), policy=policy) == "already_decided"


def test_step_3_a_closed_request_says_why_and_what_to_sign(keys):
    replaced = Paper(keys).add("replaced", by="f00d", code="rule_changed")
    assert admitted(replaced) == "rule_changed"
    assert "sign request f00d" in guard.closure(replaced.case).message
    withdrawn = Paper(keys).add("withdrawn", why="new input")
    assert admitted(withdrawn) == "withdrawn"
    assert "(new input)" in guard.closure(withdrawn.case).message
    assert "(the thread went on)" in guard.closure(Paper(keys).case).message


def test_step_3_a_cancelled_request_takes_only_the_receipt_that_it_has(keys):
    receipt = (paper := Paper(keys)).receipt()
    assert admitted(paper.file(receipt).add("cancelled"), receipt) == "finance-lead"
    assert decided(paper) == ("cancelled", {})
    assert admitted(paper.add("withdrawn"), paper.receipt("deputy", "reject")) == "already_decided"


def test_step_3_not_even_a_no_is_taken_once_the_node_was_told_of_the_expiry(keys):
    paper = Paper(keys).add("stopped", verdict="expired")
    assert admitted(paper, paper.receipt(verdict="reject"), LATE) == "expired"


def test_step_4_an_approval_is_late_from_the_moment_of_expiry(keys):
    paper = Paper(keys)
    assert admitted(paper, now=at(29)) == "finance-lead"
    assert admitted(paper, now=EXPIRY) == "expired"


@NO
def test_step_4_a_no_is_never_late(keys, no):
    paper = Paper(keys, 20_000)
    approval, objection = paper.receipt("deputy"), paper.receipt(verdict=no)
    assert admitted(paper.file(approval), objection, LATE) == "finance-lead"
    assert admitted(paper, approval, LATE) == "expired"
    # Delivering the earlier approval again must wake the gate, so that it hears of the no.
    assert admitted(paper.file(objection), approval, LATE) == "finance-deputy"


def test_step_5_the_key_is_an_approvers_with_one_of_the_roles(keys):
    paper = Paper(keys)
    assert admitted(paper, paper.receipt("lead_spare")) == "finance-lead"
    assert admitted(paper, paper.receipt("stranger")) == "not_authorized"
    assert admitted(paper, paper.receipt("support")) == "not_authorized"
    assert admitted(paper, policy=revoking_lead(keys, LATE)) == "not_authorized"


@pytest.mark.parametrize("roles", [(), ("finance", "support")])
def test_step_5_a_rule_with_no_role_or_several_still_needs_an_approver(keys, roles):
    paper = Paper(keys, rule=Match(name="any", band="halt", roles=roles))
    assert admitted(paper, paper.receipt("support")) == "support-lead"
    assert admitted(paper, paper.receipt("stranger")) == "not_authorized"


@pytest.mark.parametrize("verdict", ["approve", "reject"])
@pytest.mark.parametrize(("clock", "filed", "ok"), [(5, 10, True), (4, 10, False), (10, 9, False)])
def test_step_5_an_escalation_goes_by_both_clocks(keys, verdict, clock, filed, ok):
    receipt = (paper := Paper(keys, rule=ESCALATING)).receipt("support", verdict, clock=at(clock))
    answer = "support-lead" if ok else "not_authorized"
    assert admitted(paper, receipt, at(filed)) == answer
    assert admitted(paper.file(receipt, approver="support-lead", time=at(filed)), receipt) == answer
    assert decided(paper)[0] == (verdict if ok else None)


@pytest.mark.parametrize(("now", "signers"), [(at(9), []), (at(10), ["support-lead"])])
def test_step_5_a_row_dated_ahead_brings_no_escalation_forward(keys, now, signers):
    paper = Paper(keys, rule=ESCALATING).signed("support", clock=at(10), time=at(10))
    assert [*guard.decide(replace(paper.facts, now=now), paper.policy).signers] == signers


def test_step_6_whoever_asked_cannot_sign(keys):
    paper = Paper(keys, asked_by=["clerk", "finance-lead"])
    assert admitted(paper) == "self_approval"
    assert admitted(paper, paper.receipt("deputy")) == "finance-deputy"
    assert decided(paper.signed().signed(verdict="reject")) == (None, {})


def test_erased_askers_are_nobody_and_not_text_to_search(keys):
    request = Paper(keys).request
    erased = replace(request, sections={**request.sections, "asked_by": "[erased]"})
    assert guard.asked_by(erased) == []


def test_a_quorum_counts_people_and_keeps_the_first_receipt_of_each(keys):
    paper = Paper(keys, 20_000)
    assert decided(paper) == (None, {})
    assert decided(paper.signed().signed("lead_spare")) == (None, {"finance-lead": 2})
    assert decided(paper.signed("deputy")) == ("approve", {"finance-lead": 2, "finance-deputy": 4})


def test_rows_that_do_not_count_hide_none_that_do(keys):
    paper = Paper(keys).add("receipt", statement="yes").signed("stranger", "reject").signed()
    assert decided(paper) == ("approve", {"finance-lead": 4})
    assert decided(paper.signed("deputy", "reject")) == ("reject", {"finance-deputy": 5})


def test_a_tally_says_why_a_receipt_does_not_count(keys):
    def refusal(paper):
        return guard.decide(paper.facts, paper.policy).refusal

    assert refusal(Paper(keys).signed()) is None
    assert refusal(Paper(keys).add("receipt")).code == "not_a_receipt"
    assert refusal(Paper(keys).signed("support")).code == "not_authorized"


def test_an_approval_counts_only_while_its_key_does(keys):
    paper, policy = Paper(keys).signed(), revoking_lead(keys, at(10))
    assert decided(paper, policy) == (None, {})
    assert guard.tally(paper.case, [], policy, at(9)).verdict == "approve"
    assert guard.tally(paper.case, [], policy, at(10)).verdict is None


def test_an_approval_does_not_go_with_its_key_to_someone_else(keys):
    paper = Paper(keys).signed(approver="a former lead")
    assert guard.decide(paper.facts, paper.policy).refusal.code == "not_authorized"
    assert guard.tally(paper.case, [], paper.policy).verdict == "approve"
    assert decided(paper.signed("deputy")) == ("approve", {"finance-deputy": 3})


@NO
def test_a_no_is_judged_by_the_policy_that_admitted_it(keys, no):
    receipt = (paper := Paper(keys).signed("deputy")).receipt(verdict=no)
    today = revoking_lead(keys, at(10))
    assert decided(paper.file(receipt), today) == (no, {"finance-lead": 3})
    assert guard.objection(paper.facts, today).policy == paper.policy
    assert admitted(paper, receipt, policy=today) == "finance-lead"


@pytest.mark.parametrize(("roster", "verdict"), [(0, None), (2, "reject"), (3, "reject")])
def test_a_no_from_after_its_signer_joined_stands_when_they_leave(keys, roster, verdict):
    paper = Paper(keys).signed("stranger", "reject", approver="temp", roster=roster)
    paper.logged[paper.policy.digest] = today = with_temp(keys)
    assert decided(paper, today)[0] == verdict


@NO
def test_a_no_whose_policy_is_lost_still_stands(keys, no):
    paper = Paper(keys).signed("deputy").signed("stranger", no, policy="lost", approver="someone")
    assert decided(paper) == (no, {"someone": 3})


@NO
def test_a_no_that_only_todays_policy_admits_counts_too(keys, no):
    paper = Paper(keys).signed().signed("stranger", no, approver="finance-deputy")
    assert guard.objection(paper.facts, paper.policy) is None
    today = policy_with(keys, (keys.deputy.public, keys.stranger.public))
    assert decided(paper, today) == (no, {"finance-deputy": 3})
    assert guard.objection(paper.facts, today).verdict == no


def test_one_persons_no_does_not_vouch_for_another_receipt(keys):
    forged = (paper := Paper(keys)).receipt("stranger")
    assert admitted(paper.file(forged).signed(verdict="reject"), forged) == "not_authorized"
    assert admitted(paper, paper.receipt("deputy")) == "already_decided"


def test_a_receipt_is_filed_only_if_both_its_statement_and_its_signature_are(keys):
    no = (paper := Paper(keys)).receipt(verdict="reject")
    other = paper.file(no).receipt("stranger")
    assert guard.filed_as(no, paper.case).seq == 2
    for part in ("statement", "signature"):
        mixed = no.model_copy(update={part: getattr(other, part)})
        assert admitted(paper, mixed) == "bad_signature"


def test_the_policies_needed_are_those_of_each_no_and_of_a_result(keys):
    paper = Paper(keys).signed("deputy", "reject", policy="for no").signed(policy="for yes")
    assert guard.policies_needed(paper.passed().case) == {"for no"}
    assert guard.policies_needed(paper.passed(returned=1).case) == {"for no", paper.policy.digest}


def test_a_request_is_whole_unless_said_otherwise(keys):
    assert Paper(keys).facts.damaged is False


def test_only_an_action_that_never_passed_is_said_not_to_have_run(keys):
    def told(paper):
        refusal = guard.replaced("expired", "too late", bool(paper.case.passes), "f00d")
        return refusal.code, refusal.message.split("; ")[1]

    assert told(Paper(keys)) == ("expired", "this action did not run")
    assert told(Paper(keys).passed()) == ("expired", "it was not run again")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ({"a": 40, "b": 1}, {"a": 0.5, "b": 1}, "a changed (40 -> 0.5)"),
        ({"a": "Zoë", "b": 1}, {"a": 1, "b": True}, "a changed, b changed"),
        ({"a": 1}, {"b": 1}, "a was removed, b was added"),
        ({"a": 1}, {"a": 1}, "part of the request was erased"),
    ],
)
def test_a_difference_names_fields_and_quotes_only_numbers(old, new, said):
    assert guard.difference({"action": old, "history": []}, {"action": new}) == said


@pytest.mark.parametrize(("count", "end"), [(10, "[9] changed"), (11, "[9] changed and 1 more")])
def test_a_difference_names_ten_fields(count, end):
    assert guard.difference({"action": ["a"] * count}, {"action": ["b"] * count}).endswith(end)
