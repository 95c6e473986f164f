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
OBSERVE = "personal", "observe = true\npersonal"
ROLE, STOP, WAITS = "!could not sign|role", "!stopped the action so", "!no gate waits"
LATE, MISDATED, OUTSIDE = "late_approval", "misdated_request", "outside_policy"
RULE = "!does not give this action"


def paid(sheet, key="lead", signed=0):
    return sheet.sign(key, says={"time": at(signed)}).decide(key).passes()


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


def reviewed(sheet, *keys, rules=REVIEW):
    sheet.under(rules).ask().passes()
    return [sheet.sign(key) for key in keys][-1]


# The sheet, its verdict, and the auditor's policies.
CASES = {
    "an escalated yes": (lambda s: escalated(s).decide("support").passes(), "", [ESCALATES]),
    "filed too soon": (lambda s: escalated(s, filed=10), ROLE),
    "signed too soon": (lambda s: escalated(s, signed=5), ROLE),
    "decided too soon": (lambda s: escalated(s).wait(10).decide("support"), "!do not come to"),
    "sooner than you escalate": (escalated, OUTSIDE, [ESCALATES, ("10m", "11m")]),
    "held with its escalation": (lambda s: held(s, PAIR, ESCALATES), ""),
    "held to a wider one": (lambda s: held(s, PAIR, PLAIN), RULE),
    "held to a sooner one": (lambda s: held(s, PAIR, ESCALATES.replace("10m", "11m")), RULE),
    "held without it": (lambda s: held(s, PAIR, PLAIN, escalate=None), ""),
    "held to having none": (lambda s: held(s, PLAIN, ESCALATES), ""),
    "denied on expiry": (lambda s: s.under(DENIES).ask().wait(11).stop("expired"), ""),
    "denied too soon": (lambda s: s.under(DENIES).ask().wait(10).stop("expired"), STOP),
    "denied where it asks again": (lambda s: s.under(EXPIRES).ask().wait(11).stop("expired"), STOP),
    "expired after its pass": (
        lambda s: paid(s.under(DENIES).ask()).wait(11).stop("expired"),
        STOP,
    ),
    "expired after a no": (lambda s: s.under(DENIES).ask().no().wait(11).stop("expired"), STOP),
    "decided after it expired": (
        lambda s: s.under(DENIES).ask().sign().wait(11).stop("expired").decide("lead"),
        "!decision already|has answered",
    ),
    "an expiry with an offset": (
        lambda s: s.ask(header={"expires": at(5)[:-1] + "+01:00"}),
        "!malf",
    ),
    "a no after the expiry": (lambda s: s.under(EXPIRES).ask().wait(30).no(), ""),
    "cancelled": (lambda s: cancel(s.ask().sign().decide("lead")).stop("cancelled"), ""),
    "stopped as if cancelled": (lambda s: s.ask().stop("cancelled"), STOP),
    "cancelled twice": (lambda s: cancel(cancel(s.ask())), WAITS),
    "cancelled after a no": (lambda s: cancel(s.ask().no()), WAITS),
    "cancelled after its pass": (lambda s: cancel(paid(s.ask())), WAITS),
    "cancelled when withdrawn": (lambda s: cancel(s.ask().note("withdrawn")), WAITS),
    "a review cancelled": (lambda s: cancel(s.ask(name="notify")), WAITS),
    "cancelled and signed": (lambda s: cancel(s.ask()).sign(), "!was cancelled"),
    "cancelled and decided": (lambda s: cancel(s.ask().sign()).decide("lead"), "!was cancelled"),
    "cancelled and reopened": (
        lambda s: cancel(s.ask().sign().decide("lead")).note("reopened"),
        "!was cancelled",
    ),
    "cancelled and passed": (
        lambda s: cancel(s.ask().sign().decide("lead")).passes(),
        "!denied or",
    ),
    "told of when withdrawn": (lambda s: s.ask().note("withdrawn").note("notified"), ""),
    "a signer's fast clock": (lambda s: paid(s.ask(), signed=7), ""),
    "a yes dated after its row": (lambda s: s.ask().sign(says={"time": at(8)}), LATE),
    "or after its pass": (
        lambda s: s.ask().wait(9).sign(says={"time": at(9)}).decide("lead").passes(time=at(3)),
        LATE,
    ),
    "a row soon after the expiry": (lambda s: after_a_row_of(s, 17, EXPIRES), ""),
    "a row well after it": (lambda s: after_a_row_of(s, 18, EXPIRES), LATE),
    "the same before the pass alone": (
        lambda s: s.under(EXPIRES).ask().sign().decide("lead").add("end", time=at(17)).passes(),
        LATE,
    ),
    "a signature after your expiry": (
        lambda s: paid(s.ask(), signed=16),
        f"{LATE} {OUTSIDE}",
        [EXPIRES],
    ),
    "a request a little behind": (lambda s: after_a_row_of(s, 7, ESCALATES), ""),
    "one dated back to escalate": (lambda s: after_a_row_of(s, 8, ESCALATES), MISDATED),
    "where only you escalate": (lambda s: after_a_row_of(s, 8, PLAIN), MISDATED, [ESCALATES]),
    "where nobody does": (lambda s: after_a_row_of(s, 8, PLAIN), "", [PLAIN]),
    "a request a little ahead": (lambda s: ahead(s, 9, EXPIRES), ""),
    "one dated ahead to last": (lambda s: ahead(s, 10, EXPIRES), MISDATED),
    "where only yours expires": (lambda s: ahead(s, 10, PLAIN), MISDATED, [EXPIRES]),
    "or another gate's": (
        lambda s: ahead(s, 10, PLAIN),
        "",
        [EXPIRES.replace("*", "x") + rule("act", name="b")],
    ),
    "a review left undecided": (lambda s: reviewed(s, "lead"), OUTSIDE, [TWO]),
    "half a review": (
        lambda s: reviewed(s, "lead", rules=TWO),
        "",
        [TWO],
    ),
    "a review by a key revoked meanwhile": (
        lambda s: reviewed(s, "lead", "deputy", rules=TWO),
        OUTSIDE,
        [TWO, ENDED],
    ),
    "or afterwards": (
        lambda s: reviewed(s, "lead", "deputy", rules=TWO),
        "",
        [TWO, ENDED, (":04:", ":05:")],
    ),
    "a review under two policies": (
        lambda s: reviewed(s, "lead", rules=TWO).under(TWO, LEFT).sign("deputy"),
        OUTSIDE,
        [REVIEW + "quorum = 3"],
    ),
    "a review with a no": (lambda s: reviewed(s, "lead", rules=TWO).no("deputy"), "", [TWO]),
    "a yes left standing after a no": (
        lambda s: s.ask().sign().decide("lead").under(LEFT).no("deputy"),
        "reopened_rejection",
    ),
    "observed": (
        lambda s: s.under(DENIES + WIDER.replace("10m", "5m"), OBSERVE).ask().passes(),
        "observed",
    ),
    "an observed denial": (lambda s: s.under(OBSERVE).ask(name="other").passes(), "observed"),
    "what a rule allows anyway": (lambda s: s.under(OBSERVE).ask(20).passes(), "", [OBSERVE]),
    "an observed denial by an erased field": (
        lambda s: (
            s.under(rule("act", "when.email.eq = 1"), OBSERVE)
            .ask(more={"email": "a"})
            .erase("email")
        ),
        "",
    ),
    "observed without its policy": (
        lambda s: s.ask(rule=s.named("large-refund").only_observed()),
        RULE,
    ),
    "a carry to nowhere": (
        lambda s: s.ask().note("bound", task="a", checkpoints={"in": "d"}),
        "!form",
    ),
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
    for field in [
        "key",
        "run",
        "call",
        "task",
        "place",
        "ns",
        "checkpoint",
        "checkpoints",
        "attempt",
        "nth",
        "people",
        "roster",
    ]:
        Sheet(keys).ask().note("refused", **{field: False}).expect(tmp_path, "!recorded form")
