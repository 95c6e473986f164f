"""What both verifiers make of a receipt that corrects its request."""

import pytest

from tests.support.sheets import GONE, Sheet, rule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FINANCE, SUPPORT = 'roles = ["finance"]\n', 'roles = ["support"]\n'
EDITABLE = 'editable = ["amount", "email", "to.iban", "items.*.n", "list.1", "context"]'
RULES = (
    rule("act", "when.amount.lt = 50", "small")
    + rule("deny", "when.amount.gt = 9000", "never")
    + rule("halt", f"{FINANCE}when.amount.gt = 5000\nquorum = 2", "pair")
    + rule("halt", f"{SUPPORT}when.amount.gt = 4000", "support")
    + rule("halt", f'{FINANCE}when.amount.gt = 3000\nexpires = "9m"\non_expiry = "deny"', "brief")
    + rule("review", f"{SUPPORT}when.amount.lt = 100", "review")
    + rule("halt", FINANCE + EDITABLE)
)
SMALL, REVIEW, LESS, BRIEF, OTHERS, PAIR = ({"amount": n} for n in (20, 70, 300, 3500, 4500, 6000))
TWO, TIMED = ((EDITABLE, f"{EDITABLE}\n{terms}") for terms in ("quorum = 2", 'expires = "9m"'))
FIXED, SOON, LOOSE = (EDITABLE, ""), (EDITABLE, 'expires = "9m"'), ("lt = 50", "lt = 9000")
LIMITED = rule("halt", f"{FINANCE}{EDITABLE}\nlimits = [{{ max = 9 }}]", "first") + rule(
    "halt", FINANCE
)
FIELDS = {"order": 1, "email": "a", "iban": "a", "to": {"iban": "a"}, "items": [{"n": 1, "m": 1}]}
OVERREACH, MORE = "!does not let an approver change", "!asks for more|do not give the digest"
NONE, RULE, OUTSIDE = "!takes no correction", "!does not give this action", "outside_policy"


def full(sheet):
    return sheet.ask(more=FIELDS | {"list": [1, 2]}, context="a")


def paid(sheet, leaves=LESS):
    return sheet.correct(leaves).decide("lead").passes()


def both(sheet):
    return sheet.sign("deputy").decide("lead", "deputy").passes()


def pair(sheet):
    return sheet.ask().correct(PAIR, also="pair")


def brief(sheet):
    return sheet.ask().correct(BRIEF, also="brief")


def hidden(sheet, key, *left, **path):
    """Both forms of the corrected field are erased."""
    return full(sheet).erase(key).correct({key: "b"}).erase(key, *left, **path)


def held(sheet, between=id, rules=(), today=(LOOSE,)):
    """Today's rule asks for less for the last request, but a no holds it to the earlier one."""
    kept = sheet.under(RULES, *rules).named("mine")
    between(sheet.ask().no())
    return sheet.under(RULES, *today).ask(rule=kept)


# The sheet, its verdict, and the auditor's policies.
CASES = {
    "a lower amount": (lambda s: paid(s.ask()), "", [RULES]),
    "an amount that a rule allows": (lambda s: paid(s.ask(), SMALL), "", [RULES]),
    "an amount that others would review": (lambda s: paid(s.ask(), REVIEW), "", [RULES]),
    "each kind of path": (lambda s: paid(full(s), {"n": 2.5, 1: 3, "email": "b"}), "", [RULES]),
    "a field that is not editable": (lambda s: full(s).correct(LESS | {"order": 2}), OVERREACH),
    "its neighbour in an item": (lambda s: full(s).correct({"m": 2}), OVERREACH),
    "another item": (lambda s: full(s).correct({0: 2}), OVERREACH),
    "the context": (lambda s: full(s).correct({"context": "b"}), OVERREACH),
    "a number as text": (lambda s: s.ask().correct({"amount": "300"}), OVERREACH),
    "a number as a boolean": (lambda s: full(s).correct({"n": True}), OVERREACH),
    "a null": (lambda s: s.ask(more={"email": None}).correct({"email": None}), OVERREACH),
    "a new name": (lambda s: s.ask().correct(LESS, path=["action", "context"]), OVERREACH),
    "a new mark": (lambda s: s.ask().correct(LESS, personal=["amount"]), OVERREACH),
    "no change": (lambda s: s.ask().correct({}), "!changes"),
    "a field more": (lambda s: s.ask(history=[1]).correct(LESS, more=[[["history", 1], 2]]), "!"),
    "another digest": (lambda s: s.ask().correct(LESS, says={"digest": "2" * 64}), "!was signed"),
    "a rule that has none": (lambda s: s.ask(6000).correct(LESS), NONE),
    "with a no": (lambda s: s.ask().correct(LESS, verdict="reject"), f"{NONE}|the digest"),
    "after a no": (lambda s: s.ask().no().correct(LESS, "deputy"), NONE),
    "after the decision": (lambda s: s.ask().sign().decide("lead").correct(LESS, "deputy"), NONE),
    "twice": (lambda s: paid(pair(s)), "", [RULES]),
    "an earlier yes": (
        lambda s: s.under(RULES, TWO).ask().sign().correct(LESS, "deputy").decide("lead", "deputy"),
        "!do not come to",
    ),
    "a further quorum": (lambda s: both(pair(s)), ""),
    "half of it": (lambda s: pair(s).decide("lead"), "!do not come to"),
    "a further role": (
        lambda s: (
            s.ask()
            .correct(OTHERS, also="support")
            .sign("support")
            .decide("lead", "support")
            .passes()
        ),
        "",
        [RULES],
    ),
    "without that role": (lambda s: s.ask().correct(OTHERS, also="support").passes(), "!without"),
    "by that role alone": (
        lambda s: s.ask().correct(OTHERS, "support", also="support"),
        "!role|could",
    ),
    "a further rule left out": (lambda s: s.ask().correct(PAIR), MORE),
    "a further deadline left out": (lambda s: s.ask().correct(BRIEF), MORE),
    "a deadline that it has already": (lambda s: s.under(RULES, TIMED).ask().correct(BRIEF), ""),
    "a further rule for no reason": (lambda s: s.ask().correct(LESS, also="pair"), MORE),
    "one with no correction": (lambda s: s.ask().sign(also={}), "!recorded form"),
    "a denied amount": (lambda s: s.ask().correct({"amount": 9999}, also="never"), MORE),
    "within the further deadline": (lambda s: brief(s).decide("lead").wait(9).passes(), ""),
    "at it": (lambda s: brief(s).decide("lead").wait(10).passes(), "!or expired"),
    "denied at it": (lambda s: brief(s).wait(10).stop("expired"), ""),
    "denied before it": (lambda s: brief(s).wait(9).stop("expired"), "!stopped the action so"),
    "filed after it": (lambda s: s.ask().wait(20).correct(BRIEF, also="brief"), ""),
    "filed after its own": (
        lambda s: s.under(RULES, TIMED).ask().wait(10).correct(LESS),
        "!expired",
    ),
    "an old form that is erased": (lambda s: paid(full(s).erase("email"), {"email": "b"}), ""),
    "a new form that is erased": (lambda s: full(s).correct({"email": "b"}).erase("email"), ""),
    "neither form shown": (lambda s: hidden(s, "email").decide("lead").passes(), "", [RULES]),
    "neither, of a fixed field": (
        lambda s: s.ask(more={"iban": "a"}).erase("iban").correct({"iban": "b"}).erase("iban"),
        "unchecked_correction",
    ),
    "neither, and no path": (lambda s: hidden(s, "email", GONE), "unchecked_correction"),
    "a fixed field's old form erased": (
        lambda s: s.ask(more={"iban": "a"}).erase("iban").correct({"iban": "b"}),
        OVERREACH,
    ),
    "the new amount erased": (lambda s: s.ask().correct(LESS).erase("amount"), "erased_field"),
    "the whole thread erased": (lambda s: paid(s.ask()).erase_all(), ""),
    "where you allow none": (lambda s: paid(s.ask()), OUTSIDE, [RULES, FIXED]),
    "where you allow another": (lambda s: paid(s.ask()), OUTSIDE, [RULES, ('["amount", ', "[")]),
    "where you want two for the proposal": (lambda s: paid(s.ask(), SMALL), OUTSIDE, [RULES, TWO]),
    "where you need no signature": (lambda s: paid(s.ask()), OUTSIDE, [RULES, LOOSE]),
    "of a held request": (lambda s: paid(held(s)), "", [RULES], [RULES, LOOSE]),
    "of one held to a fixed rule": (
        lambda s: paid(held(s)),
        OUTSIDE,
        [RULES, FIXED],
        [RULES, LOOSE],
    ),
    "of one held by an erased one": (
        lambda s: paid(held(s, Sheet.erase_all)),
        OUTSIDE,
        [RULES, LOOSE],
    ),
    "of one held to two people": (
        lambda s: both(held(s, rules=[TWO], today=[SOON]).correct(LESS, also="mine")),
        "",
        [RULES, TWO, ("gt = 9000", "eq = 300")],
        [RULES, SOON],
    ),
    "under one of your rules with limits": (
        lambda s: (
            s.under(LIMITED)
            .ask()
            .correct(LESS)
            .decide("lead")
            .passes(totals={"first": s.value(["0"])})
        ),
        "",
        [LIMITED],
    ),
    "which the log's policy lacks": (lambda s: paid(s.ask()), OUTSIDE, [LIMITED]),
    "where your hidden field decides": (
        lambda s: paid(full(s).erase("email")),
        "",
        [rule("halt", FINANCE + "when.email.eq = 1", "first") + RULES],
    ),
    "a no, and then the proposal": (
        lambda s: pair(s).no("deputy").under(RULES, LOOSE).ask().passes(),
        "passed_after_rejection",
    ),
    "a no, and then the correction": (
        lambda s: pair(s).no("deputy").under(RULES, LOOSE).ask(6000).passes(),
        "passed_after_rejection",
    ),
    "a no holds to the further rule": (lambda s: pair(s).no("deputy").ask(rule="pair"), ""),
    "and to its own": (lambda s: pair(s).no("deputy").ask(20, rule="mine"), ""),
    "its replacement is held": (lambda s: pair(s).ask(20, rule="mine", replaces=0), ""),
    "but not to the further rule": (lambda s: pair(s).ask(rule="pair", replaces=0), RULE),
    "a withdrawn one holds": (lambda s: pair(s).note("withdrawn").ask(20, rule="mine"), ""),
    "an open one does not": (lambda s: pair(s).ask(20, rule="mine"), RULE),
    "the proposal with the same key": (
        lambda s: paid(paid(s.ask(key="k")).ask(key="k"), SMALL),
        "",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_correction_stays_within_its_rules(keys, tmp_path, name):
    write, *verdict = CASES[name]
    write(Sheet(keys).under(RULES)).expect(tmp_path, *verdict)


def test_a_decision_shows_what_was_proposed_beside_what_was_signed(keys):
    sheet = Sheet(keys).under(RULES).ask().correct(OTHERS, also="support")
    digest = sheet.requests[-1]["digest"]
    [told] = sheet.correct(PAIR, also="pair").sign("deputy").decisions()
    assert (told["chose"]["before_correction"], told["chose"]["action"]) == ({"amount": 400}, PAIR)
    assert (told["rule"]["also"]["name"], told["could_stop"]["shown"]["corrects"]) == (
        "pair",
        digest,
    )
    assert [each.get("corrected") for each in told["answered"]["signers"]] == [True, True, None]
