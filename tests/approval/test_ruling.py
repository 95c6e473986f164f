"""Steps 7 to 11: what a gate may do, and under which rule."""

import pytest

from langgraph_evidence.approval import exact, guard, ruling
from langgraph_evidence.approval.rule import Match
from tests.approval.paper import EXPIRY, LATE, Paper, at, policy_with, revoking_lead, with_temp
from tests.support.shop import DENYING, EXPIRING, LEAD_LOSES_ROLE, LOOSER

NO = pytest.mark.parametrize("no", ["reject", "request_changes"])
PASS, WAIT, REPLAY = ("pass", "approve"), ("wait", None), ("replay", "approve")
IN_DOUBT, CHANGED = ("ask_again", "in_doubt"), ("ask_again", "action_changed")
STRICTER = ("lte = 50", "lte = 5")
FINANCE_SIGNS = 'band = "halt"\nroles = ["finance"]'


def ruling_on(paper, action=None, policy=None, **changes):
    ask, policy = paper.ask(action, **changes), policy or paper.policy
    forms = ask, ask.corrected(facts := paper.facts)
    rule, corrected = (policy.match(ask.name, form.sections["action"]) for form in forms)
    return ruling.rule_on(ask, facts, rule, policy, corrected=corrected)


def ruled(*arguments, **changes):
    """What to do, with its verdict or its refusal's code."""
    found = ruling_on(*arguments, **changes)
    if isinstance(found, ruling.Go):
        return found.what, found.tally.verdict
    assert isinstance(found.why.message, str)
    return found.what, found.why.code


def paid(keys, ended=None, **result):
    return Paper(keys).signed().passed(ended, **result)


@pytest.mark.parametrize("idempotent", [False, True])
def test_step_7_a_recorded_result_is_given_back_to_the_same_call(keys, idempotent):
    paper = paid(keys, returned="ok")
    assert ruled(paper, records=True, idempotent=idempotent, time=LATE) == REPLAY
    assert list(ruling_on(paper, records=True).tally.signers) == ["finance-lead"]
    assert ruled(paper, {"amount": 60}, records=True, idempotent=True) == CHANGED
    assert ruled(paper) == IN_DOUBT


@pytest.mark.parametrize("result", [{}, {"raised": "Timeout"}, {"returned": "ok", "lossy": True}])
def test_step_7_only_a_whole_result_is_given_back(keys, result):
    assert ruled(paid(keys, **result), records=True) == IN_DOUBT


def test_step_7_a_reported_error_is_given_back_only_when_a_pause_reruns_the_node(keys):
    paper = paid(keys, "paused", reported="No.")
    assert ruled(paper, records=True) == REPLAY
    assert ruled(paper, records=True, retry=True) == IN_DOUBT
    assert ruled(paper.add("withdrawn"), records=True) == IN_DOUBT
    assert ruled(paid(keys, "failed", reported="No."), records=True) == IN_DOUBT
    assert ruled(paid(keys, "paused", raised="Timeout"), records=True) == IN_DOUBT


def test_step_7_a_result_needs_the_signatures_that_its_pass_needed(keys):
    unsigned, half = Paper(keys), Paper(keys, 20_000).signed()
    own = Paper(keys, asked_by=["finance-lead"]).signed()
    for paper in (unsigned, half, own):
        assert ruled(paper.passed(returned="ok"), records=True) == IN_DOUBT


def test_step_7_a_result_outlives_its_signers_role(keys):
    today = policy_with(keys, *LEAD_LOSES_ROLE)
    assert ruled(paid(keys, returned="ok"), policy=today, records=True) == REPLAY


@pytest.mark.parametrize(("revoked", "expected"), [(at(4), IN_DOUBT), (at(5), REPLAY)])
def test_step_7_a_key_counts_if_it_was_revoked_after_the_last_pass(keys, revoked, expected):
    paper = paid(keys).passed(returned="ok")  # The passes are at minutes 3 and 4.
    paper.logged.clear()
    assert ruled(paper, policy=revoking_lead(keys, revoked), records=True) == expected


@pytest.mark.parametrize(("roster", "expected"), [(2, REPLAY), (3, IN_DOUBT), (4, IN_DOUBT)])
def test_step_7_an_enrolled_key_counts_as_of_the_change_that_the_pass_names(keys, roster, expected):
    paper = Paper(keys).signed("stranger", approver="temp").add("pass", roster=roster)
    paper.add("result", attempt=1, returned="ok")
    assert ruled(paper, policy=with_temp(keys), records=True) == expected


def test_step_7_a_result_without_signatures_needs_a_logged_rule_that_allowed_it(keys):
    small = Paper(keys, 40).passed(returned="ok")
    assert ruled(small, policy=policy_with(keys, STRICTER), records=True) == REPLAY
    mislabelled = Paper(keys, 4000, rule=small.request.header.rule).passed(returned="ok")
    denied = Paper(keys, name="unheard of").passed(returned="ok")
    small.logged.clear()
    for paper in (small, mislabelled, denied):
        assert ruled(paper, records=True) == IN_DOUBT


@NO
def test_step_8_a_no_outlasts_the_rule_the_key_and_the_expiry(keys, no):
    paper = Paper(keys, 80).signed(verdict=no)
    for policy in (paper.policy, policy_with(keys, LOOSER), revoking_lead(keys, at(1))):
        assert ruled(paper, policy=policy, time=LATE) == ("stop", no)
    assert ruled(paper, {"amount": 70}) == CHANGED


def test_step_8_a_cancellation_or_a_denying_expiry_holds_even_if_the_action_has_changed(keys):
    paper = Paper(keys, edits=[DENYING]).signed()
    assert ruled(paper, time=at(29)) == PASS
    assert ruled(paper, {"amount": 40}, time=EXPIRY) == ("stop", "expired")
    assert ruled(Paper(keys).signed().add("stopped", verdict="expired")) == ("stop", "expired")
    assert ruled(paper.add("cancelled"), {"amount": 40}, time=LATE) == ("stop", "cancelled")


def test_step_8_an_expiry_denies_nothing_that_was_rejected_passed_or_closed(keys):
    no, passed, closed = (Paper(keys, edits=[DENYING]).signed() for _ in range(3))
    assert ruled(no.signed("deputy", "reject"), {"amount": 40}, time=LATE) == CHANGED
    assert ruled(passed.passed(), time=LATE) == IN_DOUBT
    assert ruled(closed.add("withdrawn"), time=LATE) == ("ask_again", "expired")


def test_step_8_a_no_to_a_replaced_review_stops_only_a_retry_that_would_run(keys):
    def stop(paper, band="review", so_far=None, **action):
        rule, go = Match(name="r", band=band), so_far and ruling.Go(so_far, guard.Tally("approve"))
        found = ruling.rejected_review(paper.ask(action), [paper.facts], rule, go, paper.policy)
        return found and (found[1].what, found[1].tally.verdict)

    paper = Paper(keys, name="notify").passed().add("replaced")
    assert stop(paper.signed("stranger", "reject")) is None
    paper.signed("support", "reject")
    assert stop(paper, "act") == stop(paper, so_far="pass") == ("stop", "reject")
    assert stop(paper, "halt") is stop(paper, so_far="replay") is stop(paper, amount=60) is None
    assert stop(Paper(keys).signed(verdict="reject")) is None


def test_step_8_a_no_to_a_review_stops_a_retry(keys):
    paper = Paper(keys, name="notify").passed("failed")
    assert ruled(paper) == PASS
    assert ruled(paper.signed("support", "reject")) == ("stop", "reject")


@pytest.mark.parametrize(
    ("ended", "result", "told"),
    [
        (None, {}, "may have run"),
        ("failed", {}, "may have run"),
        ("finished", {}, "finished but was not saved"),
        ("paused", {}, "paused inside the action"),
        ("paused", {"raised": "Timeout"}, "may have run"),
    ],
)
def test_step_9_a_signature_is_used_once_unless_the_action_is_idempotent(keys, ended, result, told):
    paper = paid(keys, ended, **result)
    assert ruled(paper, records=True) == IN_DOUBT
    assert told in ruling_on(paper, records=True).why.message
    assert ruled(paper, records=True, idempotent=True) == PASS


def test_step_9_what_ran_before_a_later_pause_fails_with_advice(keys):
    bare, lossy = paid(keys, "paused"), paid(keys, "paused", returned="ok", lossy=True)
    assert ruled(bare) == ruled(lossy, records=True) == ("fail", "already_used")
    assert "in a @gated function" in ruling_on(bare).why.message
    assert "that the saver can store" in ruling_on(lossy, records=True).why.message


@pytest.mark.parametrize("ended", ["failed", "paused"])
def test_step_9_what_a_rule_allows_is_repeated_until_the_rule_asks_for_people(keys, ended):
    paper = Paper(keys, 40).passed(ended)
    assert ruled(paper) == PASS
    assert ruled(paper, policy=policy_with(keys, STRICTER)) == IN_DOUBT


def test_step_9_an_erased_action_that_passed_cannot_be_told_from_this_call(keys):
    paper = Paper(keys, email="zoe@example.com").signed().erase("email")
    assert ruled(paper) == CHANGED
    assert ruled(paper.passed(), idempotent=True) == ("fail", "in_doubt")


def test_step_10_the_call_is_the_one_that_was_signed(keys):
    paper = Paper(keys, name="pay").signed()
    assert ruled(paper) == PASS
    assert ruled(paper, {"amount": 4000}) == ruled(paper, {"to": "me"}) == CHANGED
    assert ruling_on(paper, {"amount": 4000}).why.message == "amount changed (400 -> 4000)"
    for other in ({"log": "2" * 32}, {"thread": "u"}, {"name": "payout"}):
        assert ruled(paper, **other) == CHANGED
    for section in ("context", "alternatives"):
        assert ruled(paper, sections={**paper.sections, section: ["other"]}) == CHANGED


def test_step_10_text_does_not_pass_for_the_large_integer_that_it_spells(keys):
    paper = Paper(keys, id=exact.Integer(2**63)).signed()
    assert ruled(paper) == PASS
    assert ruled(paper, {"id": str(2**63)}) == CHANGED


def test_step_10_another_class_is_another_action_and_gets_no_recorded_result(keys):
    paper = Paper(keys, row={"classes": {"Refund": [0]}}).signed()
    assert ruled(paper, classes={"Refund": [0]}) == PASS
    assert ruled(paper, classes={"Charge": [0]}) == CHANGED
    assert ruled(paper.passed(returned="ok"), classes={"Charge": [0]}, records=True) == CHANGED


def test_step_10_a_request_is_asked_again_if_the_scope_has_other_keys(keys):
    paper = Paper(keys, row={"scope": {"tenant": 1}}).signed()
    assert ruled(paper, scope={"tenant": 1}) == PASS
    assert ruled(paper) == ruled(Paper(keys).signed(), scope={"tenant": 1}) == CHANGED


def test_a_run_goes_on_only_with_the_signed_value_of_each_key_that_is_still_signed(keys):
    def refused(case, key, **scope):
        return bool(ruling.out_of_scope(paper.ask(scope=scope), [key], case))

    paper = Paper(keys, row={"scope": {"tenant": 1}})
    assert [refused(paper.case, "tenant", tenant=n) for n in (1, 2, True)] == [False, True, True]
    assert refused(paper.case, "tenant")
    assert not refused(paper.case, "region", region="eu")
    assert not refused(Paper(keys).case, "tenant", tenant=1)


def test_step_10_the_rule_is_the_same_and_the_request_open_and_in_time(keys):
    paper = Paper(keys, 80).signed()
    assert ruled(paper, policy=policy_with(keys, LOOSER)) == ("ask_again", "rule_changed")
    assert ruled(paper, policy=policy_with(keys, STRICTER)) == PASS
    assert ruled(paper, time=EXPIRY) == ("ask_again", "expired")
    assert ruled(paper.add("withdrawn")) == ("ask_again", "withdrawn")


def test_step_11_the_band_decides_unless_it_is_halt(keys):
    assert ruled(Paper(keys, 40)) == ruled(Paper(keys, name="notify")) == PASS
    assert ruled(Paper(keys, name="unheard of").signed()) == ("stop", "deny")
    assert ruling_on(Paper(keys, 40).signed()).tally.signers == {}


def test_step_11_only_a_quorum_of_signatures_passes(keys):
    paper = Paper(keys, 20_000).add("decision", verdict="approve", approvers=["finance-lead"])
    assert ruled(paper) == ruled(paper.signed()) == WAIT
    assert list(ruling_on(paper).tally.signers) == ["finance-lead"]
    assert ruled(paper.signed("deputy")) == PASS


def test_step_11_a_retry_needs_the_signatures_again(keys):
    short = Paper(keys, 20_000).signed().passed()
    own = Paper(keys, asked_by=["finance-lead"]).signed().passed()
    assert ruled(short, idempotent=True) == ("ask_again", "not_authorized")
    assert ruled(own, idempotent=True) == ("ask_again", "self_approval")


def held_to(paper, policy, action=None, *, alike=False, **changes):
    earlier = ([], [paper.facts]) if alike else ([paper.facts], [])
    return ruling.rule_for(paper.ask(action, **changes), policy, *earlier).name


@pytest.mark.parametrize("alike", [False, True])
def test_a_no_holds_the_next_request_to_its_rule(keys, alike):
    looser, paper = policy_with(keys, LOOSER), Paper(keys, 80)
    assert held_to(paper, looser, alike=alike) == "small-refund"
    paper.signed("stranger", "reject")
    assert held_to(paper, looser, alike=alike) == "small-refund"
    assert held_to(paper.signed(verdict="reject"), looser, alike=alike) == "large-refund"


def test_a_pass_in_doubt_holds_only_a_repeat_that_is_not_safe(keys):
    looser, paper = policy_with(keys, LOOSER), Paper(keys, 80).signed().passed()
    assert held_to(paper, looser) == "large-refund"
    assert held_to(paper, looser, idempotent=True) == "small-refund"
    assert held_to(paper, looser, {"amount": 70}) == "small-refund"
    assert held_to(paper, looser, alike=True) == "small-refund"


def test_todays_rule_wins_unless_the_earlier_one_is_stricter_in_every_way(keys):
    def after_a_no(amount, key="lead", **rule):
        earlier = Match(**{"name": "earlier", "band": "halt", "roles": ("finance",)} | rule)
        paper = Paper(keys, amount, rule=earlier).signed(key, "reject")
        return held_to(paper, paper.policy)

    assert after_a_no(400, quorum=2) == "earlier"
    assert after_a_no(400) == "large-refund"
    assert after_a_no(20_000) == "huge-refund"
    assert after_a_no(400, "support", roles=("support",), quorum=2) == "large-refund"
    assert after_a_no(40, band="review") == "small-refund"


def test_of_two_rejections_the_last_signed_one_of_this_action_holds_or_else_the_first(keys):
    def rejected(amount, key, role, seq):
        rule = Match(name=role, band="halt", roles=(role,))
        return Paper(keys, amount, rule=rule, row={"seq": seq}).signed(key, "reject", policy="lost")

    def holds(amounts, by=("lead", "support")):
        both = [paper.facts for paper in map(rejected, amounts, by, ("finance", "support"), (1, 9))]
        ask, policy = Paper(keys, 40).ask(), policy_with(keys)
        return {ruling.rule_for(ask, policy, [], order).name for order in (both, both[::-1])}

    assert holds([40, 40]) == holds([30, 40]) == {"support"}
    assert holds([40, 30]) == holds([30, 30]) == holds([40, 40], ["stranger"] * 2) == {"finance"}


def test_a_deadline_makes_neither_rule_the_stricter(keys):
    def after_a_no(today, **rule):
        earlier = Match(name="earlier", band="halt", roles=("finance",), **rule)
        return held_to(Paper(keys, rule=earlier).signed(verdict="reject"), today)

    assert after_a_no(policy_with(keys), expires=60) == "large-refund"
    assert after_a_no(policy_with(keys, EXPIRING), quorum=2) == "earlier"


def test_after_an_erasure_a_call_may_repeat_what_agrees_with_the_fields_left(keys):
    paper = Paper(keys, email="zoe@example.com")
    assert not paper.ask({"note": "more"}).may_repeat(paper.facts)
    assert paper.ask({"email": "other"}).may_repeat(paper.erase("email").facts)
    assert paper.ask({"email": "[erased]"}).may_repeat(paper.facts)
    assert not paper.ask({"amount": 60}).may_repeat(paper.facts)
    assert not paper.ask().may_repeat(paper.erase("amount").facts)


@pytest.mark.parametrize("erased", [False, True])
def test_a_number_in_another_spelling_may_repeat_an_action_but_not_as_spelt(keys, erased):
    paper = Paper(keys, 80, email="zoe")
    facts = (paper.erase("email") if erased else paper).facts
    for amount in (80, "80", "80.0"):
        ask = paper.ask({"amount": amount})
        assert (ask.may_repeat(facts), ask.may_repeat(facts, as_spelt=True)) == (True, amount == 80)
    assert ruling.leaves([80]) == ruling.leaves(["80.0"])


def test_a_no_to_this_very_action_counts_before_a_later_one_to_another_spelling(keys):
    theirs = Match(name="theirs", band="halt", roles=("support",))
    own = Paper(keys, 80).signed(verdict="reject")
    later = Paper(keys, "80.0", rule=theirs, row={"seq": 9}).signed("support", "reject")
    rule = ruling.rule_for(own.ask(), policy_with(keys, LOOSER), [], [later.facts, own.facts])
    assert rule.roles == ("finance",)


def test_a_marker_or_a_missing_field_alone_shows_an_erasure(keys):
    marked, short = Paper(keys, email="[erased]"), Paper(keys, email="zoe").erase("email")
    del short.request.sections["action"]["email"]
    assert all(paper.ask({"email": "zoe"}).may_repeat(paper.facts) for paper in (marked, short))


def test_a_set_that_a_checkpoint_made_a_list_is_the_same_action(keys):
    paper = Paper(keys, items=exact.Unordered([1, 2]))
    assert paper.ask({"items": [2, 1]}).repeats(paper.facts)
    assert not paper.ask({"items": [2, 3]}).repeats(paper.facts)


@pytest.mark.parametrize("verdict", ["approve", "reject"])
def test_step_8_a_no_in_a_later_step_outranks_an_approval(keys, verdict):
    yes, later = Paper(keys).signed(), Paper(keys).signed(verdict=verdict)
    later.signed("stranger", "reject")
    found = ruling.rule_on(yes.ask(), yes.facts, yes.case.header.rule, yes.policy, [later.facts])
    assert found.what == ("pass" if verdict == "approve" else "ask_again")
    assert verdict == "approve" or (found.why.code, later.case.id in found.why.message) == (
        "withdrawn",
        True,
    )


@pytest.mark.parametrize("amount", [80, 70])
def test_a_made_up_request_does_not_displace_the_rule_of_a_signed_no(keys, amount):
    looser, real = policy_with(keys, LOOSER), Paper(keys, 80).signed(verdict="reject")
    rule = Match(name="made up", band="halt", roles=("support",))
    forged = Paper(keys, amount, rule=rule).passed()
    assert (
        ruling.rule_for(forged.ask(), looser, [forged.facts], [real.facts]).name == "large-refund"
    )


def test_a_rule_that_asks_for_no_signature_still_needs_one(keys):
    paper = Paper(keys, rule=(rule := Match(name="made up", band="halt", quorum=0)))
    assert ruling.rule_on(paper.ask(), paper.facts, rule, paper.policy).what == "wait"


@pytest.mark.parametrize(
    ("for_five", "otherwise", "restored"),
    [
        ('band = "act"', 'band = "halt"\nroles = ["finance"]', False),
        ('band = "halt"\nroles = ["support"]', 'band = "halt"\nroles = ["finance"]', False),
        ('band = "halt"\nroles = ["finance"]', 'band = "act"', True),
        (FINANCE_SIGNS, f'{FINANCE_SIGNS}\nexpires = "1h"', True),
    ],
)
def test_marks_do_not_choose_a_looser_rule(keys, make_policy, for_five, otherwise, restored):
    rules = f'[[rules]]\nname = "a"\naction = "*"\nwhen.items.0.eq = 5\n{for_five}\n'
    policy = make_policy(
        keys.policy_text(f'{rules}[[rules]]\nname = "b"\naction = "*"\n{otherwise}')
    )
    paper = Paper(keys, items=exact.Named({"1": 5000, "0": 5}))
    ask = ruling.in_signed_form(paper.ask({"items": [5000, 5]}), paper.facts, policy)
    assert ask.sections["action"]["items"] == ({"1": 5000, "0": 5} if restored else [5000, 5])
