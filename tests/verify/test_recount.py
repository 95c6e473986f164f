"""What both verifiers make of the totals that passes record, and of archived threads."""

import pytest

from tests.support.sheets import Sheet, at, rule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HALT = rule("halt", 'roles = ["finance"]', "rest")
OVER, LOW, HIGH, OUTSIDE = "!did not give it", "!a lower total", "limit_total", "outside_policy"


def limited(*limits, band="act", terms="", rest=HALT):
    tables = ", ".join(f"{{ {limit} }}" for limit in limits)
    return rule(band, f"limits = [{tables}]\n{terms}", action="ref*") + rest


SUM = 'sum = "amount", max = 100'
EVER, RECENT = limited(SUM), limited(f'{SUM}, window = "10m"')
EACH, BY_EMAIL = (limited(f'per = ["{key}"], max = 1') for key in ("order", "email"))
BOTH = limited(SUM, 'per = ["email"], max = 1')
FIRST = limited("max = 1", band="halt", terms='roles = ["finance"]', rest=rule("act", name="rest"))


def pay(sheet, amount, *totals, signed=False, counted=None, **options):
    """A request and its pass, which records these totals for the rule with limits."""
    sheet.ask(amount, **options)
    if signed:
        sheet.sign().decide("lead")
    fields = {"totals": {"mine": sheet.value([*map(str, totals)])}} if totals else {}
    return sheet.passes(**fields | ({"counted": at(counted)} if counted else {}))


def paid(sheet, *payments, **options):
    for payment in payments:
        pay(sheet, *payment, **options)
    return sheet


def orders(sheet, first, second, total):
    return pay(
        pay(sheet.under(EACH), 1, 0, more={"order": first}), 1, total, more={"order": second}
    )


def unlimited(sheet, *amounts, **options):
    return paid(sheet.under(rule("act")), *zip(amounts), **options)


def gone(sheet, rules=BY_EMAIL, *totals):
    return pay(sheet.under(rules), 60, 0, *totals, more={"email": "a"}).erase("email")


def recording(sheet, totals):
    return sheet.ask(1).passes(totals={"mine": sheet.value(totals)})


def archive(sheet, *passes, name="a"):
    return sheet.under(RECENT).beside(name, lambda other: other.archive(*passes)).wait(20)


# The sheet, its verdict, and the auditor's policies.
CASES = {
    "up to the limit": (lambda s: paid(s, (60, 0), (30, 60), (10, 90)), "", [EVER]),
    "over it": (lambda s: paid(s, (60, 0), (41, 60)), OVER),
    "over it by its own word": (lambda s: pay(s, 1, 100), OVER),
    "a lower total": (lambda s: paid(s, (60, 0), (1, 59)), LOW),
    "a higher total": (lambda s: paid(s, (60, 0), (1, 61)), HIGH),
    "a signature over it": (lambda s: pay(s, 101, 0, rule="rest", signed=True), "", [EVER]),
    "which counts too": (lambda s: pay(pay(s, 101, 0, rule="rest", signed=True), 0, 101), OVER),
    "a signature under it": (lambda s: pay(s, 1, 0, rule="rest", signed=True), ""),
    "a signature where the rest is denied": (
        lambda s: pay(s.under(FIRST, ('"act"', '"deny"')), 1, 1, signed=True),
        OVER,
    ),
    "a first payment signed": (
        lambda s: pay(pay(s.under(FIRST), 1, 0, signed=True), 1, 1, rule="rest"),
        "",
    ),
    "a first payment unsigned": (lambda s: pay(s.under(FIRST), 1, 0, rule="rest"), OVER),
    "a second one signed": (lambda s: paid(s.under(FIRST), (1, 0), (1, 1), signed=True), ""),
    "a signature where the rest has less time": (
        lambda s: pay(
            s.under(FIRST, ('"act"', '"halt"\nroles = ["finance"]\nexpires = "1h"')),
            1,
            1,
            signed=True,
        ),
        HIGH,
    ),
    "a review where it is allowed": (
        lambda s: pay(s.under(limited(SUM, rest=rule("review", name="rest"))), 1, 0, rule="rest"),
        OVER,
    ),
    "a signature where your first needs it": (
        lambda s: pay(s.under(HALT), 1, signed=True),
        "",
        [FIRST, ('"act"', '"review"\nroles = ["support"]')],
    ),
    "a negative amount": (lambda s: paid(s, (-5, 0), ("0.5", 0), (1, 0.5)), ""),
    "no amount, under no limit": (lambda s: pay(unlimited(s, None).under(EVER), 1, 1), HIGH),
    "a pass from before the limit": (lambda s: pay(unlimited(s, 60).under(EVER), 1, 0), LOW),
    "another gate's": (lambda s: pay(unlimited(s, 60, name="pay").under(EVER), 1, 0), ""),
    "one key in two spellings": (lambda s: orders(s, 17, "17.0", 0), LOW),
    "two keys": (lambda s: orders(s, "a", "A", 0), ""),
    "two numbers": (lambda s: orders(s, 1, 2, 0), ""),
    "a key that is null": (lambda s: s.under(EACH).ask(rule="mine", more={"order": None}), "!rule"),
    "an amount that is text": (lambda s: s.ask("much", rule="mine"), "!recorded rule"),
    "which is denied": (lambda s: s.ask("much").stop("deny"), ""),
    "retries": (lambda s: pay(paid(s, (60, 0), (60, 0), (60, 0), key="k"), 40, 60), ""),
    "a retry of another amount": (lambda s: paid(s, (60, 0), (1, 60), key="k"), "borrowed_key"),
    "one with a field more": (
        lambda s: pay(pay(s, 1, 0, key="k"), 1, 0, key="k", more={"a": 1}),
        "borrowed_key",
    ),
    "one at another gate": (
        lambda s: pay(pay(s, 1, 0, key="k"), 1, 0, key="k", name="ref"),
        "borrowed_key",
    ),
    "one key in two threads": (
        lambda s: pay(s.beside("u", lambda u: pay(u, 1, 0, key="k")).wait(5), 1, 0, key="k"),
        LOW,
    ),
    "a window's last minute": (lambda s: pay(pay(s.under(RECENT), 60, 0).wait(10), 1, 60), ""),
    "its end": (lambda s: paid(pay(s.under(RECENT), 60, 0).wait(11), (70, 0), (1, 70)), ""),
    "a retry after its end": (
        lambda s: pay(pay(pay(s.under(RECENT), 60, 0, key="k").wait(20), 60, 0, key="k"), 1, 60),
        "",
    ),
    "a slow clock": (
        lambda s: pay(pay(pay(s.under(RECENT), 60, 0).wait(11), 5, 0).wait(9), 1, 65, counted=15),
        "",
    ),
    "counted too far ahead": (lambda s: pay(s, 1, 0, counted=8), HIGH),
    "counted from its own time": (lambda s: pay(s, 1, 0, counted=2), "!malformed"),
    "no totals": (lambda s: pay(s, 1), "!does not record"),
    "a total too many": (lambda s: pay(s, 1, 0, 0), "!malformed"),
    "a total that is no number": (lambda s: pay(s, 1, "none"), "!malformed"),
    "totals that are no list": (lambda s: recording(s, "0"), "!malformed"),
    "erased totals": (lambda s: pay(s, 1, 7).lose(s.rows[-1].totals["mine"]), ""),
    "erased totals, over it": (lambda s: pay(s, 101, 0).lose(s.rows[-1].totals["mine"]), OVER),
    "an erased key": (lambda s: pay(gone(s), 1, 0, more={"email": "a"}), ""),
    "the sum beside it": (lambda s: pay(gone(s, BOTH, 0), 1, 61, 0, more={"email": "b"}), HIGH),
    "over the sum beside it": (lambda s: gone(gone(s, BOTH, 0), BOTH, 0), OVER),
    "over it under observe": (
        lambda s: pay(
            s.under(limited(SUM, band="review"), ("personal", "observe = true\npersonal")),
            101,
            0,
            rule="rest",
        ),
        "observed",
    ),
    "over yours": (lambda s: unlimited(s, 60, 41), OUTSIDE, [EVER], [rule("deny")]),
    "over one of yours": (lambda s: unlimited(s, 60, 41), "", [EVER], [limited("max = 2")]),
    "and one has none": (lambda s: unlimited(s, 60, 41), "", [EVER], [rule("act")]),
    "unsigned, where your first needs it": (lambda s: unlimited(s, 1), OUTSIDE, [FIRST]),
    "a higher total during the check": (lambda s: pay(s, 1, 1).declare(time=at(2)), ""),
    "an archived pass at the window's start": (lambda s: pay(archive(s, ("ref", 11)), 1, 1), HIGH),
    "one at the same time": (lambda s: pay(archive(s, ("ref", 21), ("ref", 1)), 1, 1), HIGH),
    "two out of order": (
        lambda s: pay(archive(s, ("ref", 1), ("ref", 40), ("ref", 2), ("ref", 15)), 1, 1),
        "",
    ),
    "one of another gate": (lambda s: pay(archive(s, ("pay", 15)), 1, 1), HIGH),
}
IN_PART = {
    "one thread": lambda s: s.declare(chosen=["t"]),
    "an archived pass": lambda s: archive(
        archive(s, ("ref", 12), ("ref", 1)), ("ref", 2), name="b"
    ),
    "an erased thread": lambda s: s.beside("a", lambda a: pay(a, 1, 0).erase_all()).beside(
        "b", lambda b: pay(b.wait(40), 1, 0).erase_all()
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_pass_is_held_to_the_limits(keys, tmp_path, name):
    write, *verdict = CASES[name]
    write(Sheet(keys).under(EVER)).expect(tmp_path, *verdict)


@pytest.mark.parametrize("name", IN_PART)
def test_a_total_that_can_be_recounted_only_in_part_may_be_higher(keys, tmp_path, name):
    sheet = IN_PART[name](Sheet(keys).under(EVER)).under(EVER).wait(20)
    for each in paid(sheet, (1, 5), (1, 6)).expect(tmp_path, ""):
        assert each.counts["totals in part"] == 2


def test_only_a_threads_first_problem_is_named_and_no_total_is_then_too_high(keys, tmp_path):
    sheet = paid(Sheet(keys).under(EVER), (101, 0), (1, 0)).beside("a", lambda a: a.ask().sign())
    sheet.beside(
        "u", lambda u: pay(pay(u.wait(9), -1, 500, rule="rest", signed=True), 1, 0).passes(7)
    )
    for each in (sheet.by_package(), sheet.by_export(tmp_path)):
        assert (sorted(seq for seq, _ in each.problems), each.findings) == ([2, 2, 7], [])


@pytest.mark.parametrize(
    "change",
    [
        {"v": 1},
        {"seq": 1},
        {"log": "2" * 32},
        {"thread": "u"},
        {"note": 1},
        {"archive": "A" * 64},
        {"prev": "a"},
        {"first": "2030"},
        {"last": "2030"},
        {"passes": [[1, at(1)]]},
        {"passes": [["ref", "2030"]]},
        {"name": "~approvers"},
    ],
    ids=str,
)
def test_an_archived_row_has_just_its_own_form(keys, tmp_path, change):
    fields = {key: change[key] for key in change.keys() - {"name"}}
    sheet = Sheet(keys, change.get("name", "t")).archive(**fields).declare(v=2)
    for each in (sheet.by_package(), sheet.by_export(tmp_path)):
        assert [seq for seq, _ in each.problems] == [change.get("seq", 2)]
