"""What both verifiers make of escalation, expiry, cancellation, false dates and `observe`."""

import pytest

from tests.support.sheets import Sheet, at, rule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FINANCE, WIDER = 'roles = ["finance"]\n', 'escalate = { after = "10m", roles = ["support"] }\n'
PLAIN, ESCALATES = rule("halt", FINANCE), rule("halt", FINANCE + WIDER)
EXPIRES = rule("halt", FINANCE + 'expires = "10m"')
DENIES, REVIEW = EXPIRES + 'on_expiry = "deny"\n', rule("review")
PAIR = rule("halt", FINANCE + WIDER + "quorum = 2")
TWO, LEFT = REVIEW + "quorum = 2", ("<lead>", "<stranger>")
ENDED = 'keys = ["<lead>", ', f'revoked = [{{ key = "<lead>", at = {at(4)} }}]\nkeys = ['
MOVED = (', "<lead_spare>"', ""), ('"<deputy>"', '"<deputy>", "<lead_spare>"')
OBSERVE = "personal", "observe = true\npersonal"
ROLE, STOP, WAITS = "!could not sign|role", "!stopped the action so", "!no gate waits"
LATE, MISDATED, OUTSIDE = "late_approval", "misdated_request", "outside_policy"
RULE, CANCELLED = "!does not give this action", "!was cancelled|denied or rejected"
ELSEWHERE, THREE = EXPIRES.replace("*", "x") + rule("act", name="b"), REVIEW + "quorum = 3"
BY_EMAIL, EMAIL = rule("act", "when.email.eq = 1"), {"email": "a"}
EDITABLE, NOT_YOURS = 'editable = ["amount"]\n', "!your"
TYPED = "key run call task place ns checkpoint checkpoints attempt nth people roster"


def approved(sheet, rules=DENIES):
    return sheet.under(rules).ask().sign().decide("lead")


def paid(sheet, signed=0, **fields):
    return sheet.sign(says={"time": at(signed)}).decide("lead").passes(**fields)


def escalated(sheet, filed=11, signed=6):
    return sheet.under(ESCALATES).ask().wait(filed).sign("support", says={"time": at(signed)})


def after_a_row_of(sheet, minute, rules):
    return paid(sheet.under(rules).add("end", time=at(minute)).ask())


def ahead(sheet, minute, rules):
    return paid(sheet.under(rules).ask(time=at(minute)))


def cancel(sheet):
    return sheet.note("cancelled")


def held(sheet, earlier, today, **change):
    kept = sheet.under(earlier).named("mine").model_copy(update=change)
    return sheet.ask().no().under(today).ask(rule=kept)


def reviewed(sheet, rules=TWO):
    return sheet.under(rules).ask().passes().sign()


# The sheet, its verdict, and the auditor's policies.
CASES = {
    "an escalated yes": (lambda s: escalated(s).decide("support").passes(), "", [ESCALATES]),
    "filed too soon": (lambda s: escalated(s, filed=10), ROLE),
    "signed too soon": (lambda s: escalated(s, signed=5), ROLE),
    "decided too soon": (lambda s: escalated(s).wait(10).decide("support"), "!do not come to"),
    "decided by another before that": (
        lambda s: escalated(s).wait(8).sign().decide("lead").passes(),
        "",
    ),
    "sooner than you escalate": (escalated, OUTSIDE, [ESCALATES, ("10m", "11m")]),
    "held with its escalation": (lambda s: held(s, PAIR, ESCALATES), ""),
    "held to a wider one": (lambda s: held(s, PAIR, PLAIN), RULE),
    "held to a sooner one": (lambda s: held(s, PAIR, ESCALATES.replace("10m", "11m")), RULE),
    "held without it": (lambda s: held(s, PAIR, PLAIN, escalate=None), ""),
    "held to less time": (lambda s: held(s, EXPIRES, PLAIN), RULE),
    "held to having none": (lambda s: held(s, PLAIN, ESCALATES), ""),
    "denied on expiry": (lambda s: s.under(DENIES).ask().wait(11).stop("expired"), ""),
    "denied too soon": (lambda s: s.under(DENIES).ask().wait(10).stop("expired"), STOP),
    "denied where it asks again": (lambda s: s.under(EXPIRES).ask().wait(11).stop("expired"), STOP),
    "expired after its pass": (lambda s: approved(s).passes().wait(11).stop("expired"), STOP),
    "expired after a no": (lambda s: s.under(DENIES).ask().no().wait(11).stop("expired"), STOP),
    "decided after that": (
        lambda s: s.under(DENIES).ask().sign().wait(11).stop("expired").decide("lead"),
        "!decision already|has answered",
    ),
    "an expiry with an offset": (lambda s: s.ask(header={"expires": f"{at(5)[:-1]}+01"}), "!malf"),
    "a reminder": (lambda s: paid(s.ask()), "", [PLAIN + 'remind = "1m"']),
    "a no after the expiry": (lambda s: s.under(EXPIRES).ask().wait(30).no(), ""),
    "cancelled": (lambda s: cancel(approved(s)).stop("cancelled"), ""),
    "stopped as if cancelled": (lambda s: s.ask().stop("cancelled"), STOP),
    "cancelled twice": (lambda s: cancel(cancel(s.ask())), WAITS),
    "cancelled after a no": (lambda s: cancel(s.ask().no()), WAITS),
    "cancelled after its pass": (lambda s: cancel(paid(s.ask())), WAITS),
    "cancelled when withdrawn": (lambda s: cancel(s.ask().note("withdrawn")), WAITS),
    "a review cancelled": (lambda s: cancel(s.ask(name="notify")), WAITS),
    "cancelled and signed": (lambda s: cancel(s.ask()).sign(), CANCELLED),
    "cancelled and decided": (lambda s: cancel(s.ask().sign()).decide("lead"), CANCELLED),
    "cancelled and reopened": (lambda s: cancel(approved(s)).note("reopened"), CANCELLED),
    "cancelled and passed": (lambda s: cancel(approved(s)).passes(), CANCELLED),
    "told of when withdrawn": (lambda s: s.ask().note("withdrawn").note("notified"), ""),
    "a time in other digits": (lambda s: s.ask().sign(says={"time": f"\u0662{at(0)[1:]}"}), "!"),
    "a signer's fast clock": (lambda s: paid(s.ask(), signed=7), ""),
    "a yes dated after its row": (lambda s: s.ask().sign(says={"time": at(8)}), LATE),
    "or after its pass": (lambda s: paid(s.ask().wait(9), signed=9, time=at(3)), LATE),
    "a row soon after the expiry": (lambda s: after_a_row_of(s, 17, EXPIRES), ""),
    "a row well after it": (lambda s: after_a_row_of(s, 18, EXPIRES), LATE),
    "one just before the pass": (lambda s: approved(s).add("end", time=at(17)).passes(), LATE),
    "a yes after your expiry": (lambda s: paid(s.ask(), signed=16), f"{LATE} {OUTSIDE}", [EXPIRES]),
    "a yes before a seal": (lambda s: s.ask().sign().seal(4), "", [ENDED]),
    "one dated back behind it": (lambda s: s.ask().seal(4).sign(), NOT_YOURS, [ENDED]),
    "revoked just after it": (lambda s: s.ask().seal(4).sign(), "", [ENDED, ("04:00", "04:01")]),
    "in a thread that it lacks": (lambda s: s.seal(4).ask().sign(), NOT_YOURS, [ENDED]),
    "a request a little behind": (lambda s: after_a_row_of(s, 7, ESCALATES), ""),
    "one dated back to escalate": (lambda s: after_a_row_of(s, 8, ESCALATES), MISDATED),
    "one dated back behind a seal": (
        lambda s: paid(s.under(ESCALATES).seal(8).wait(7).ask(header={"created": at(2)})),
        MISDATED,
    ),
    "where only you escalate": (lambda s: after_a_row_of(s, 8, PLAIN), MISDATED, [ESCALATES]),
    "where nobody does": (lambda s: after_a_row_of(s, 8, PLAIN), "", [PLAIN]),
    "a request a little ahead": (lambda s: ahead(s, 9, EXPIRES), ""),
    "one dated ahead to last": (lambda s: ahead(s, 10, EXPIRES), MISDATED),
    "where only yours expires": (lambda s: ahead(s, 10, PLAIN), MISDATED, [EXPIRES]),
    "or another gate's": (lambda s: ahead(s, 10, PLAIN), "", [ELSEWHERE]),
    "a review left undecided": (lambda s: reviewed(s.ask(), REVIEW), OUTSIDE, [TWO]),
    "half a review": (reviewed, "", [TWO]),
    "by a key revoked meanwhile": (lambda s: reviewed(s).sign("deputy"), OUTSIDE, [TWO, ENDED]),
    "or afterwards": (lambda s: reviewed(s).sign("deputy"), "", [TWO, ENDED, (":04:", ":05:")]),
    "under two policies": (lambda s: reviewed(s).under(TWO, LEFT).sign("deputy"), OUTSIDE, [THREE]),
    "the same by a key revoked later": (
        lambda s: reviewed(s).under(TWO, LEFT).sign("deputy"),
        OUTSIDE,
        [THREE, ENDED, (":04:", ":05:")],
    ),
    "with a key that has moved": (
        lambda s: s.under(TWO).ask().passes().sign("lead_spare").under(TWO, *MOVED).sign(),
        "",
        [TWO],
    ),
    "with a no": (lambda s: reviewed(s).no("deputy"), "", [TWO]),
    "a yes left after a no": (lambda s: approved(s).under(LEFT).no("deputy"), "reopened_rejection"),
    "observed": (lambda s: s.under(ESCALATES, OBSERVE).ask().passes(), "observed"),
    "with its expiry": (lambda s: s.under(DENIES + EDITABLE, OBSERVE).ask().passes(), "observed"),
    "an observed denial": (lambda s: s.under(OBSERVE).ask(name="other").passes(), "observed"),
    "what a rule allows anyway": (lambda s: s.under(OBSERVE).ask(20).passes(), "", [OBSERVE]),
    "by an erased field": (lambda s: s.under(BY_EMAIL, OBSERVE).ask(more=EMAIL).erase("email"), ""),
    "denied unjudged": (lambda s: s.under(PLAIN + EDITABLE + "when.b.eq = 1").ask(), ""),
    "without its policy": (lambda s: s.ask(rule=s.named("large-refund").only_observed()), RULE),
    "bound to no step": (lambda s: s.ask().note("bound", task="a", checkpoints={}), "!form"),
    "a header that corrects": (lambda s: s.ask(header={"corrects": "2" * 64}), "!its digest|form"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_request_ends_only_as_its_rule_and_the_clocks_allow(keys, tmp_path, name):
    write, *verdict = CASES[name]
    write(Sheet(keys)).expect(tmp_path, *verdict)


def test_a_decision_tells_who_could_sign_when_and_how_the_request_ended(keys):
    sheet = cancel(Sheet(keys).under(ESCALATES).ask().note("notified"))
    cancelled, expired = sheet.under(DENIES).ask().wait(30).stop("expired").decisions()
    assert [one.get("from") for one in cancelled["could_stop"]["people"]] == [None, None, at(11)]
    assert [one["seq"] for one in cancelled["could_stop"]["told"]] == [2]
    assert (cancelled["status"], cancelled["answered"]["cancelled"]["seq"]) == ("decided", 3)
    assert (cancelled["verdict"], expired["verdict"]) == ("cancelled", "expired")


def test_a_field_of_another_type_than_the_format_gives_it_is_a_problem(keys, tmp_path):
    for field in TYPED.split():
        Sheet(keys).ask().note("refused", **{field: False}).expect(tmp_path, "!recorded form")
