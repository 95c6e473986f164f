"""A request that an approver has corrected: which rows count, who must sign, and what it holds."""

from dataclasses import replace

import pytest

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import Case
from tests.approval.paper import EXPIRY, NOW, Paper, at, policy_with
from tests.approval.test_guard import ESCALATING, admitted, decided
from tests.approval.test_ruling import CHANGED, PASS, WAIT, held_to, ruled
from tests.support.shop import EDITABLE

LESS, HUGE = {"amount": 300}, {"amount": 20_000}
ALL_BY_RULE = ("lte = 50", "lte = 50000")
HUGE_FOR_SUPPORT = (
    'roles = ["finance"]\nquorum = 2',
    'roles = ["support"]\nexpires = "25m"\non_expiry = "deny"\n'
    'escalate = { after = "10m", roles = ["finance"] }',
)


def editable(keys, *edits, **more):
    """Finance signs and may correct the amount. From 10,000 on, support signs, and sooner."""
    return Paper(keys, edits=[EDITABLE, HUGE_FOR_SUPPORT, *edits], **more)


def raised(keys, *edits, **fields):
    return editable(keys, *edits).corrected(HUGE, also="huge-refund", **fields)


def test_a_request_keeps_its_id_and_follows_its_last_correction(keys):
    paper = editable(keys)
    forms = [paper.request]
    for amount, also in [(300, None), (200, None), (20_000, "huge-refund")]:
        forms.append(now := paper.corrected({"amount": amount}, also=also).request)
        case = Case.live(paper.rows)
        assert (case.header, case.digest, case.id) == (now.header, now.digest, forms[0].id)
        digests = [leaf.digest for leaf in now.leaves]
        assert case.fields == [tag["$value"] for tag in case.leaves] == digests
        assert [rule.name for rule in case.rules] == ["large-refund", *filter(None, [also])]
        assert case.current_receipts == paper.rows[-1:]
    assert case.as_proposed.digest == forms[0].digest
    assert case.all_fields == [leaf.digest for form in forms for leaf in form.leaves]


@pytest.mark.parametrize(
    ("action", "row", "counts"),
    [
        (LESS, {"time": at(29)}, True),
        (LESS, {"time": EXPIRY}, False),
        (LESS, {"verdict": "reject"}, False),
        ({"added": 1}, {}, False),
        (LESS, {"fields": [{"$value": "0" * 64}] * 5}, False),
        (LESS, {"fields": ["no tag"]}, False),
        (LESS, {"statement": {}}, False),
        (LESS, {"statement": 1}, False),
        (LESS, {"also": "small-refund"}, False),
        (LESS, {"also": "no rule"}, False),
    ],
)
def test_a_correction_counts_only_if_it_is_in_time_and_its_row_fits(keys, action, row, counts):
    paper = editable(keys).corrected(action, **row)
    assert Case.live(paper.rows).rows == paper.rows[: 1 + counts]


def test_only_an_editable_request_that_waits_and_has_no_objection_is_corrected(keys):
    def takes_one(paper):
        return bool(Case.live(paper.corrected(LESS).rows).corrections)

    assert takes_one(editable(keys).signed("deputy").add("receipt", statement="no statement"))
    assert not takes_one(editable(keys).signed("deputy", "request_changes"))
    assert not takes_one(editable(keys).add("cancelled"))
    assert not takes_one(Paper(keys))


def test_earlier_approvals_no_longer_count_and_the_editor_is_a_signer(keys):
    paper = editable(keys, ('editable = ["amount"]', 'editable = ["amount"]\nquorum = 2'))
    stale = paper.receipt("deputy")
    paper.file(stale, approver="finance-deputy").corrected(LESS)
    assert decided(paper) == (None, {"finance-lead": 3})
    assert admitted(paper, stale) == "action_changed"
    assert ruled(paper) == WAIT
    assert ruled(paper.signed("deputy")) == PASS


def test_a_further_rule_needs_its_signatures_too_but_its_roles_cannot_correct(keys):
    paper = raised(keys)
    assert (ruled(paper), guard.missing(paper.case, {}, paper.policy)) == (WAIT, [1, 1])
    assert paper.case.roles_at(NOW) == {"finance", "support"}
    assert admitted(paper, paper.receipt("support")) == "support-lead"
    again = replace(paper.request, header=paper.request.header.model_copy(update={"corrects": "x"}))
    for key, answer in [("deputy", "finance-deputy"), ("support", "not_authorized")]:
        assert admitted(paper, paper.receipt(key, request=again), correcting=True) == answer
    assert ruled(paper.signed("support")) == PASS


def test_a_further_rule_brings_its_shorter_deadline_and_its_denial(keys):
    paper = raised(keys).signed("support")
    assert (ruled(paper, time=at(24)), ruled(paper, time=at(25))) == (PASS, ("stop", "expired"))


@pytest.mark.parametrize(("filed", "now", "ok"), [(10, 10, True), (9, 10, False), (10, 9, False)])
def test_an_editor_counts_for_a_role_only_once_it_is_escalated_to(keys, filed, now, ok):
    row = {"clock": at(10), "time": at(filed)}
    both = raised(keys, **row)
    tally = guard.decide(replace(both.facts, now=at(now)), both.policy)
    assert tally.verdict == ("approve" if ok else None)
    own = Paper(keys, rule=ESCALATING).corrected(LESS, "support", **row)
    editors = guard.correctors(replace(own.facts, now=at(now)), own.policy)
    assert editors == ["support-lead" if ok else None]


def test_a_correction_ends_when_any_of_its_editors_does_not_count(keys):
    void = ("ask_again", "not_authorized")
    paper = editable(keys).corrected(LESS).corrected({"amount": 200}, "deputy")
    assert ruled(paper) == PASS
    new_key = keys.lead.public, keys.stranger.public
    assert ruled(paper, policy=policy_with(keys, EDITABLE, new_key)) == void
    assert ruled(editable(keys).corrected(LESS, approver="finance-deputy")) == void
    assert ruled(editable(keys, asked_by=["finance-lead"]).corrected(LESS)) == void


def test_the_gate_checks_a_correction_again_against_its_rule_and_todays_policy(keys):
    refused, changed = ("ask_again", "not_editable"), ("ask_again", "rule_changed")
    assert ruled(editable(keys, to="them").corrected({"to": "me"})) == refused
    assert ruled(editable(keys).corrected(HUGE)) == changed
    denying = ('lte = 50 } }\nband = "act"', 'lte = 50 } }\nband = "deny"')
    assert ruled(editable(keys).corrected({"amount": 40})) == PASS
    assert ruled(editable(keys, denying).corrected({"amount": 40})) == refused


def test_a_correction_runs_only_with_all_its_fields_as_they_were_signed(keys):
    erased, altered, passed = (editable(keys).corrected(LESS) for _ in range(3))
    altered.request = replace(altered.request, sections=altered.proposed.sections)
    assert ruled(erased.erase("amount")) == ruled(altered) == CHANGED
    assert ruled(passed.passed(), idempotent=True) == PASS
    assert ruled(passed.erase("amount"), idempotent=True) == ("fail", "in_doubt")


def test_a_call_may_repeat_a_corrected_action_in_either_form(keys):
    paper = editable(keys).corrected(LESS)
    repeats = [paper.ask({"amount": n}).may_repeat(paper.facts) for n in (400, 300, 200)]
    assert repeats == [True, True, False]


def test_after_a_correction_the_proposed_action_needs_signatures_under_a_looser_rule(keys):
    looser = policy_with(keys, ALL_BY_RULE)
    paper = raised(keys).signed("stranger", "reject")
    assert held_to(paper, looser) == held_to(paper, looser, HUGE) == "large-refund"
    assert held_to(paper, looser, alike=True) == "small-refund"


@pytest.mark.parametrize(("amount", "rule"), [(30_000, "huge"), (400, "large"), (500, "large")])
def test_a_no_keeps_the_further_rule_for_each_action_that_fell_under_it(keys, amount, rule):
    paper, looser = raised(keys).signed("support", "reject"), policy_with(keys, ALL_BY_RULE)
    assert held_to(paper, looser, {"amount": amount}) == f"{rule}-refund"
    paper.logged.clear()
    assert held_to(paper, looser, {"amount": amount}) == "large-refund"


def test_after_a_no_the_own_rule_holds_what_was_proposed_and_wherever_it_is_stricter(keys):
    looser = policy_with(keys, ALL_BY_RULE)
    paper = editable(keys, amount=30_000, rule=ESCALATING).corrected(HUGE, also="huge-refund")
    assert held_to(paper.signed(verdict="reject"), looser) == "escalating"
    paper = Paper(keys, 20_000).corrected(LESS, also="large-refund").signed(verdict="reject")
    assert held_to(paper, looser, LESS) == "huge-refund"
