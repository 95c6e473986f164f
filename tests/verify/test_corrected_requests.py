"""What both verifiers make of a receipt that corrects its request."""

import pytest

from tests.support.sheets import GONE, Sheet, at, rule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FINANCE, SUPPORT = 'roles = ["finance"]\n', 'roles = ["support"]\n'
EDITABLE = 'editable = ["amount", "email", "items.*.n", "list.1", "context"]'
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
PLAIN, DENIES = rule("halt", FINANCE), ("gt = 9000", "eq = 300")
NESTED = '"email", "items', '"email.a", "items'
LIMITED = rule("halt", f"{FINANCE}{EDITABLE}\nlimits = [{{ max = 9 }}]", "first") + PLAIN
BY_EMAIL = rule("halt", FINANCE + "when.email.eq = 1", "first") + RULES
WIDER = EDITABLE, f'{EDITABLE}\nescalate = {{ after = "10m", roles = ["support"] }}'
TO_FINANCE = "gt = 4000", 'gt = 4000\nescalate = { after = "10m", roles = ["finance"] }'
EDITABLE_PAIR = "quorum = 2", 'quorum = 2\neditable = ["amount"]'
WHILE_ROOM = rule("act", "limits = [{ max = 9 }]", "first") + rule("act")
FIELDS = {"order": 1, "email": "a", "iban": "a", "list": [1, 2], "items": [{"n": 1, "m": 1}]}
OVERREACH, MORE = "!does not let an approver change", "!asks for more|do not give the digest"
AFTER_NO, UNCHECKED = "passed_after_rejection", "unchecked_correction"
NONE, RULE, OUTSIDE = "!takes no correction", "!does not give this action", "outside_policy"


def full(sheet):
    return sheet.ask(more=FIELDS, context="a")


def paid(sheet, leaves=LESS, **fields):
    return sheet.correct(leaves).decide("lead").passes(**fields)


def both(sheet, key="deputy"):
    return sheet.sign(key).decide("lead", key).passes()


def pair(sheet):
    return sheet.ask().correct(PAIR, also="pair")


def brief(sheet):
    return sheet.ask().correct(BRIEF, also="brief")


def hidden(sheet, key, *left):
    """Both forms of the corrected field are erased."""
    return full(sheet).erase(key).correct({key: "b"}).erase(key, *left)


def half_hidden(sheet):
    """What is left of each form has only the start of the editable path."""
    sheet.under(RULES, NESTED).ask(more={"email": {"a": "a"}}).erase("a", path=["action", "email"])
    return paid(sheet, {"a": "b"}).erase("a", path=["action", "email"])


def held(sheet, then=("", ""), today=LOOSE, between=id):
    """Today's rule asks for less for the last request, but a no holds it to the earlier one."""
    kept = sheet.under(RULES, then).named("mine")
    between(sheet.ask().no())
    return sheet.under(RULES, today).ask(rule=kept)


def after_no(sheet, amount):
    return pair(sheet).no("deputy").under(RULES, LOOSE).ask(amount).passes()


def late(sheet, key="lead", leaves=LESS, **fields):
    """A correction that is made once the request has escalated."""
    return sheet.wait(20).correct(leaves, key, says={"time": at(20)}, **fields)


def late_for_both(sheet):
    """Its corrector has the further rule's role only by escalation."""
    return late(sheet.under(RULES, TO_FINANCE).ask(), leaves=OTHERS, also="support")


def held_to_support(sheet):
    """Support says no to a correction that needed it, and then to a request that is held to it."""
    return sheet.correct(OTHERS, also="support").no("support").ask(20, rule="support").no("support")


def held_to_pair(sheet, editable):
    kept = pair(sheet.under(RULES, EDITABLE_PAIR)).no("deputy").named("pair")
    return sheet.ask(rule=kept if editable else kept.without_editable())


def held_without_escalation(sheet):
    kept = sheet.under(RULES, TWO, WIDER).named("mine").model_copy(update={"escalate": None})
    return sheet.ask().no().under(RULES, FIXED).ask(rule=kept)


# The sheet, its verdict, and the auditor's policies: each is edits to RULES, or other rules.
CASES = {
    "a lower amount": (lambda s: paid(s.ask()), "", []),
    "an amount that a rule allows": (lambda s: paid(s.ask(), SMALL), "", []),
    "an amount that others would review": (lambda s: paid(s.ask(), REVIEW), "", []),
    "each kind of path": (lambda s: paid(full(s), {"n": 2.5, 1: 3, "email": "b"}), "", []),
    "a field that is not editable": (lambda s: full(s).correct(LESS | {"order": 2}), OVERREACH),
    "its neighbour in an item": (lambda s: full(s).correct({"m": 2}), OVERREACH),
    "another item": (lambda s: full(s).correct({0: 2}), OVERREACH),
    "a key named *": (
        lambda s: s.ask(more={"items": {"*": {"n": 1}}}).correct({"n": 2}),
        OVERREACH,
    ),
    "half a path": (lambda s: full(s.under(RULES, NESTED)).correct({"email": "b"}), OVERREACH),
    "the context": (lambda s: full(s).correct({"context": "b"}), OVERREACH),
    "a number as text": (lambda s: s.ask().correct({"amount": "300"}), OVERREACH),
    "a number as a boolean": (lambda s: full(s).correct({"n": True}), OVERREACH),
    "a null": (lambda s: s.ask(more={"email": None}).correct({"email": None}), OVERREACH),
    "a new name": (lambda s: s.ask().correct(LESS, path=["action", "context"]), OVERREACH),
    "a new mark": (lambda s: s.ask().correct(LESS, personal=["amount"]), OVERREACH),
    "no reference": (lambda s: s.ask().sign(fields=[{"$ref": "a"}]), "!no reference"),
    "no change": (lambda s: s.ask().correct({}), "!changes"),
    "a field more": (lambda s: s.ask(history=[1]).correct(LESS, more=[[["history", 1], 2]]), "!"),
    "another digest": (lambda s: s.ask().correct(LESS, says={"digest": "2" * 64}), "!was signed"),
    "a rule that has none": (lambda s: s.ask(6000).correct(LESS), NONE),
    "with a no": (lambda s: s.ask().correct(LESS, verdict="reject"), f"{NONE}|the digest"),
    "after a no": (lambda s: s.ask().no().correct(LESS, "deputy"), NONE),
    "after the decision": (lambda s: s.ask().sign().decide("lead").correct(LESS, "deputy"), NONE),
    "twice": (lambda s: paid(pair(s)), "", []),
    "an earlier yes": (
        lambda s: s.under(RULES, TWO).ask().sign().correct(LESS, "deputy").decide("lead", "deputy"),
        "!do not come to",
    ),
    "a further quorum": (lambda s: both(pair(s)), ""),
    "half of it": (lambda s: pair(s).decide("lead"), "!do not come to"),
    "a further role": (lambda s: both(s.ask().correct(OTHERS, also="support"), "support"), "", []),
    "without that role": (lambda s: s.ask().correct(OTHERS, also="support").passes(), "!without"),
    "by that role": (lambda s: s.ask().correct(OTHERS, "support", also="support"), "!role|could"),
    "by its escalation": (lambda s: late_for_both(s).decide("lead"), ""),
    "decided before that": (lambda s: late_for_both(s).wait(9).decide("lead"), "!do not come to"),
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
    "after its own": (lambda s: s.under(RULES, TIMED).ask().wait(10).correct(LESS), "!expired"),
    "an old form that is erased": (lambda s: paid(full(s).erase("email"), {"email": "b"}), ""),
    "one with no path": (lambda s: paid(full(s).erase("email", GONE), {"email": "b"}), ""),
    "a fixed field beside it": (lambda s: paid(full(s).erase("iban")), ""),
    "a new form that is erased": (lambda s: full(s).correct({"email": "b"}).erase("email"), ""),
    "neither form shown": (lambda s: hidden(s, "email").decide("lead").passes(), "", []),
    "neither, of a fixed field": (lambda s: hidden(s, "iban"), UNCHECKED),
    "neither, and half a path": (half_hidden, "", [NESTED]),
    "neither, and no path": (lambda s: hidden(s, "email", GONE), UNCHECKED),
    "one, of a fixed field": (lambda s: full(s).erase("iban").correct({"iban": "b"}), OVERREACH),
    "the new amount erased": (lambda s: s.ask().correct(LESS).erase("amount"), "erased_field"),
    "the whole thread erased": (lambda s: paid(s.ask()).erase_all(), ""),
    "where you allow none": (lambda s: paid(s.ask()), OUTSIDE, [FIXED]),
    "where you allow another": (lambda s: paid(s.ask()), OUTSIDE, [('["amount", ', "[")]),
    "where you allow a part of it": (lambda s: paid(full(s), {"email": "b"}), OUTSIDE, [NESTED]),
    "where each of yours allows half": (lambda s: paid(s.ask()), OUTSIDE, [DENIES], [FIXED]),
    "or has less time": (lambda s: paid(s.ask()), OUTSIDE, [TIMED, DENIES], [FIXED]),
    "where you allow none, and no path is left": (
        lambda s: paid(full(s).erase("email", GONE), {"email": "b"}).erase("email", GONE),
        f"{UNCHECKED} {OUTSIDE}",
        [FIXED],
    ),
    "where yours has become looser": (lambda s: paid(s.ask()), "", [DENIES], [LOOSE]),
    "or turns on a limit": (lambda s: paid(s.ask()), OUTSIDE, [DENIES], [WHILE_ROOM]),
    "where you want two for the proposal": (lambda s: paid(s.ask(), SMALL), OUTSIDE, [TWO]),
    "where you need no signature": (lambda s: paid(s.ask()), OUTSIDE, [LOOSE]),
    "of a held request": (lambda s: paid(held(s)), "", [], [LOOSE]),
    "of one held beside your limit": (lambda s: paid(held(s)), "", [DENIES], [WHILE_ROOM]),
    "of one held with its escalation": (
        lambda s: late(held(s, WIDER), "support").decide("support").passes(),
        "",
        [WIDER, DENIES],
        [LOOSE],
    ),
    "of one held without it": (
        lambda s: both(held_without_escalation(s).correct(LESS)),
        "",
        [TWO, WIDER, DENIES],
        [FIXED],
    ),
    "of one held to a fixed rule": (lambda s: paid(held(s)), OUTSIDE, [FIXED], [LOOSE]),
    "held by an erased one": (lambda s: paid(held(s, between=Sheet.erase_all)), OUTSIDE, [LOOSE]),
    "held to two": (
        lambda s: both(held(s, TWO, SOON).correct(LESS, also="mine")),
        "",
        [TWO, DENIES],
        [SOON],
    ),
    "under your limit": (
        lambda s: paid(s.under(LIMITED).ask(), totals={"first": s.value(["0"])}),
        "",
        [LIMITED],
    ),
    "which the log's policy lacks": (lambda s: paid(s.ask()), OUTSIDE, [LIMITED]),
    "where an erased field decides": (lambda s: paid(full(s).erase("email")), "", [BY_EMAIL]),
    "a no, and then the proposal": (lambda s: after_no(s, 400), AFTER_NO),
    "a no, and then the correction": (lambda s: after_no(s, 6000), AFTER_NO),
    "a no holds to the further rule": (lambda s: pair(s).no("deputy").ask(rule="pair"), ""),
    "whose signers are then asked": (lambda s: held_to_support(s.ask()), "", []),
    "also if it was held itself": (
        lambda s: held_to_support(s.ask().no().ask(20, rule=400)),
        "",
        [],
    ),
    "it makes nothing editable": (lambda s: held_to_pair(s, editable=False), ""),
    "though that rule would": (lambda s: held_to_pair(s, editable=True), RULE),
    "and to its own": (lambda s: pair(s).no("deputy").ask(20, rule="mine"), ""),
    "its replacement is held": (lambda s: pair(s).ask(20, rule="mine", replaces=0), ""),
    "also to the rule of a pass before it": (
        lambda s: both(s.ask(6000).sign()).ask(replaces=0).correct(LESS).ask(rule=6000, replaces=1),
        "",
    ),
    "but not to the further rule": (lambda s: pair(s).ask(rule="pair", replaces=0), RULE),
    "a withdrawn one holds": (lambda s: pair(s).note("withdrawn").ask(20, rule="mine"), ""),
    "an open one does not": (lambda s: pair(s).ask(20, rule="mine"), RULE),
    "a retry of the proposal": (lambda s: paid(paid(s.ask(key="k")).ask(key="k"), SMALL), ""),
}


@pytest.mark.parametrize("name", CASES)
def test_a_correction_stays_within_its_rules(keys, tmp_path, name):
    write, verdict, *yours = CASES[name]
    yours = [edits if edits and type(edits[0]) is str else [RULES, *edits] for edits in yours]
    write(Sheet(keys).under(RULES)).expect(tmp_path, verdict, *yours)


def test_a_correction_hides_no_earlier_finding(keys, tmp_path):
    sheet = Sheet(keys).under(RULES, TWO).ask().sign(says={"time": at(30)})
    sheet.correct(LESS, "deputy").expect(tmp_path, "late_approval")


def test_a_decision_shows_what_was_proposed_beside_what_was_signed(keys):
    sheet = Sheet(keys).under(RULES).ask().correct(OTHERS, also="support")
    digest = sheet.requests[-1]["digest"]
    [told] = sheet.correct(PAIR, also="pair").sign("deputy").decisions()
    assert (told["chose"]["before_correction"], told["chose"]["action"]) == ({"amount": 400}, PAIR)
    assert told["rule"]["also"]["name"] == "pair"
    assert told["could_stop"]["shown"]["corrects"] == digest
    assert [each.get("corrected") for each in told["answered"]["signers"]] == [True, True, None]
