"""What both verifiers make of the totals that passes record, and of archived threads."""

import pytest

from langgraph_evidence.verify import limits
from tests.support.sheets import Sheet, at, rule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HALT = rule("halt", 'roles = ["finance"]', "rest")
OVER, LOW, HIGH, OUTSIDE = "!did not give it", "!a lower total", "limit_total", "outside_policy"


def limited(*each, band="act", terms="", rest=HALT):
    tables = ", ".join(f"{{ {limit} }}" for limit in each)
    return rule(band, f"limits = [{tables}]\n{terms}", action="ref*") + rest


SUM, EMAIL = 'sum = "amount", max = 100', {"email": "a"}
EVER, RECENT = limited(SUM), limited(f'{SUM}, window = "10m"')
EACH, BY_EMAIL = (limited(f'per = ["{key}"], max = 1') for key in ("order", "email"))
BOTH = limited(SUM, 'per = ["email"], max = 1')
FIRST = limited("max = 1", band="halt", terms='roles = ["finance"]', rest=rule("act", name="rest"))
DENIED, SOON = ('"act"', '"deny"'), ('"act"', '"halt"\nroles = ["finance"]\nexpires = "1h"')
ACTS = '"halt"\nlimits = [{ max = 1 }]\nroles = ["finance"]', '"act"\nlimits = [{ max = 1 }]'
REVIEWED, BORROWED = ('"act"', '"review"\nroles = ["support"]'), "borrowed_key"
OBSERVED = limited(SUM, band="review"), ("personal", "observe = true\npersonal")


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


def orders(sheet, first, second):
    return pay(pay(sheet.under(EACH), 1, 0, more={"order": first}), 1, 0, more={"order": second})


def keyed(sheet, amount=1, **options):
    return pay(sheet, amount, 0, key="k", **options)


def recent(sheet, minute):
    """60 are paid at minute 2, and the next request comes at this one."""
    return keyed(sheet.under(RECENT), 60).wait(minute)


def unlimited(sheet, *amounts, **options):
    return paid(sheet.under(rule("act")), *zip(amounts), **options)


def gone(sheet, rules=BY_EMAIL, *totals):
    return pay(sheet.under(rules), 60, 0, *totals, more=EMAIL).erase("email")


def archive(sheet, *minutes, gate="ref", name="a"):
    passes = [(gate, minute) for minute in minutes]
    return sheet.under(RECENT).beside(name, lambda other: other.archive(*passes)).wait(20)


def erased(sheet, name, minute):
    return sheet.beside(name, lambda other: pay(other.wait(minute), 1, 0).erase_all())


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
    "one where the rest is denied": (
        lambda s: pay(s.under(FIRST, DENIED), 1, 1, signed=True),
        OVER,
    ),
    "a first signed": (
        lambda s: pay(pay(s.under(FIRST), 1, 0, signed=True), 1, 1, rule="rest"),
        "",
    ),
    "a first payment unsigned": (lambda s: pay(s.under(FIRST), 1, 0, rule="rest"), OVER),
    "a second one signed": (lambda s: paid(s.under(FIRST), (1, 0), (1, 1), signed=True), ""),
    "where the rest has less time": (lambda s: pay(s.under(FIRST, SOON), 1, 1, signed=True), HIGH),
    "a review too soon": (lambda s: pay(s.under(FIRST, REVIEWED, ACTS), 1, 0, rule="rest"), OVER),
    "two signed": (lambda s: paid(s.under(HALT), [1], [1], signed=True), "", [FIRST, REVIEWED]),
    "a negative amount": (lambda s: paid(s, (-5, 0), ("0.5", 0), (1, 0.5)), ""),
    "no amount, under no limit": (lambda s: pay(unlimited(s, None).under(EVER), 1, 1), HIGH),
    "a pass from before the limit": (lambda s: pay(unlimited(s, 60).under(EVER), 1, 0), LOW),
    "another gate's": (lambda s: pay(unlimited(s, 60, name="pay").under(EVER), 1, 0), ""),
    "one key in two spellings": (lambda s: orders(s, 17, "17.0"), LOW),
    "two keys": (lambda s: orders(s, "a", "A"), ""),
    "two numbers": (lambda s: orders(s, 1, 2), ""),
    "a key that is null": (lambda s: s.under(EACH).ask(rule="mine", more={"order": None}), "!rule"),
    "an amount that is text": (lambda s: s.ask("much", rule="mine"), "!recorded rule"),
    "which is denied": (lambda s: s.ask("much").stop("deny"), ""),
    "retries": (lambda s: pay(paid(s, (60, 0), (60, 0), (60, 0), key="k"), 40, 60), ""),
    "a retry of another amount": (lambda s: paid(s, (60, 0), (1, 60), key="k"), BORROWED),
    "one for an id that reads as the same number": (
        lambda s: keyed(keyed(s, more={"id": "2024.10"}), more={"id": "2024.1"}),
        BORROWED,
    ),
    "one with true for 1": (lambda s: keyed(keyed(s, more={"a": 1}), more={"a": True}), BORROWED),
    "one in another context": (lambda s: keyed(keyed(s), context="other"), ""),
    "one with a field more": (lambda s: keyed(keyed(s), more={"a": 1}), BORROWED),
    "one at another gate": (lambda s: keyed(keyed(s), name="ref"), BORROWED),
    "one with less shown": (lambda s: keyed(keyed(s, more=EMAIL), more=EMAIL).erase("email"), ""),
    "one key in two threads": (lambda s: keyed(s.beside("u", keyed).wait(5)), LOW),
    "a window's last minute": (lambda s: pay(recent(s, 10), 1, 60), ""),
    "its end": (lambda s: paid(recent(s, 11), (70, 0), (1, 70)), ""),
    "a retry after its end": (lambda s: pay(keyed(recent(s, 20), 60), 1, 60), ""),
    "or before it": (lambda s: pay(keyed(recent(s, 5), 60).wait(13), 1, 60), ""),
    "a tiny amount": (lambda s: paid(s, (99, 0), (f"0.{1:040}", 99), (0, 99)), LOW),
    "every term": (lambda s: pay(s, 1, 0), "", [limited(f'{SUM}, per = [], window = "1m"')]),
    "a slow clock": (lambda s: pay(pay(recent(s, 11), 5, 0).wait(9), 1, 65, counted=15), ""),
    "counted too far ahead": (lambda s: pay(s, 1, 0, counted=8), HIGH),
    "counted from its own time": (lambda s: pay(s, 1, 0, counted=2), "!malformed"),
    "no totals": (lambda s: pay(s, 1), "!does not record"),
    "a total too many": (lambda s: pay(s, 1, 0, 0), "!malformed"),
    "a total that is no number": (lambda s: pay(s, 1, "none"), "!malformed"),
    "totals that are no list": (
        lambda s: s.ask(1).passes(totals={"mine": s.value("0")}),
        "!malformed",
    ),
    "erased totals": (lambda s: pay(s, 1, 7).lose(s.rows[-1].totals["mine"]), ""),
    "erased totals, over it": (lambda s: pay(s, 101, 0).lose(s.rows[-1].totals["mine"]), OVER),
    "an erased key": (lambda s: pay(gone(s), 1, 0, more=EMAIL), ""),
    "the sum beside it": (lambda s: pay(gone(s, BOTH, 0), 1, 61, 0, more={"email": "b"}), HIGH),
    "over the sum beside it": (lambda s: gone(gone(s, BOTH, 0), BOTH, 0), OVER),
    "over it under observe": (lambda s: pay(s.under(*OBSERVED), 101, 0, rule="rest"), "observed"),
    "a rule that observe sets aside": (
        lambda s: pay(s.under(*OBSERVED), 101, 0).lose(s.rows[-1].totals["mine"]),
        "observed",
    ),
    "over yours": (lambda s: unlimited(s, 60, 41), OUTSIDE, [EVER], [rule("deny")]),
    "over one of yours": (lambda s: unlimited(s, 60, 41), "", [EVER], [limited("max = 2")]),
    "and one has none": (lambda s: unlimited(s, 60, 41), "", [EVER], [rule("act")]),
    "unsigned, where your first needs it": (lambda s: unlimited(s, 1), OUTSIDE, [FIRST]),
    "a higher total during the check": (lambda s: pay(s, 1, 1).declare(time=at(2)), ""),
    "an archived pass at the window's start": (lambda s: pay(archive(s, 11), 1, 1), HIGH),
    "one at the same time": (lambda s: pay(archive(s, 21, 1), 1, 1), HIGH),
    "some out of order": (lambda s: pay(archive(s, 15, 40, 1, 2, 3), 1, 1), ""),
    "one of another gate": (lambda s: pay(archive(s, 15, gate="pay"), 1, 1), HIGH),
}
IN_PART = {
    "one thread": lambda s: s.declare(chosen=["t"]),
    "an archived pass": lambda s: archive(archive(s, 12), 40, name="b"),
    "an erased thread": lambda s: erased(erased(s, "a", 1), "b", 40),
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
    sheet = paid(Sheet(keys).under(EVER), (101, 0), (1, 0))
    sheet.beside("u", lambda u: pay(pay(u.wait(9), 1, 500, rule="rest", signed=True), 1, 0).stop())
    for each in (sheet.by_package(), sheet.by_export(tmp_path)):
        assert (sorted(seq for seq, _ in each.problems), each.findings) == ([2, 7], [])


def earlier(sheet, rules, *totals):
    """Another thread pays 1 at minute 6, under these rules."""
    return sheet.beside("b", lambda other: pay(other.under(rules).wait(5), 1, *totals))


def back(sheet):
    """The archived thread makes the first pass under the limit."""
    pay(sheet.others[0].under(EVER).wait(15), 1, 60)
    return sheet


COUNT, HOURLY = limited("max = 9"), limited(f'{SUM}, window = "1h"')
# 60 were paid at minute 2, under no limit. When that was archived, the sheet, and the verdict.
MOVED = {
    "before the limit came": (10, lambda s: paid(s, (50, 0), (50, 50)), []),
    "what came after still counts": (10, lambda s: paid(s, (50, 0), (1, 49)), [LOW]),
    "but not a retry": (10, lambda s: keyed(keyed(s, 60), 60), []),
    "nor what has left the window": (
        10,
        lambda s: pay(pay(s.under(RECENT), 9, 0).wait(40), 1, 0),
        [],
    ),
    "as it came": (21, lambda s: pay(s, 1, 0), [LOW]),
    "after another thread met it": (10, lambda s: pay(earlier(s, EVER, 60), 1, 61), []),
    "or a longer one": (10, lambda s: pay(earlier(s, EVER, 60).under(HOURLY), 1, 61), []),
    "after a shorter one": (10, lambda s: pay(earlier(s, HOURLY, 60), 1, 1), []),
    "after one that counts otherwise": (10, lambda s: pay(earlier(s, COUNT, 1), 1, 1), []),
    "after one on other gates": (
        10,
        lambda s: pay(earlier(s, EVER.replace("ref*", "r*"), 60), 1, 1),
        [],
    ),
    "which goes on": (
        10,
        lambda s: pay(earlier(s, COUNT, 1).under(limited(SUM, "max = 9")), 1, 1, 2),
        [],
    ),
    "in a thread that came back": (10, lambda s: pay(back(s), 1, 61), []),
    "your own limit counts it": (10, lambda s: pay(s, 41, 0), [OUTSIDE], [EVER]),
}


@pytest.mark.parametrize("name", MOVED)
def test_what_was_archived_before_a_limit_came_is_not_in_its_totals(keys, name):
    minute, write, verdict, *yours = MOVED[name]
    sheet = Sheet(keys).beside("a", lambda other: unlimited(other, 60)).under(EVER).wait(20)
    sheet.moved = {"a": at(minute)}
    said = write(sheet).by_package(*yours)
    problems = [LOW if LOW[1:] in message else message for _, message in said.problems]
    assert problems + [code for code, *_ in said.findings] == verdict


FORMS = [("v", 1), ("seq", 1), ("log", "2" * 32), ("thread", "u"), ("note", 1), ("prev", "a")]
FORMS += [("archive", "A" * 64), ("first", "2030"), ("last", "2030"), ("passes", [[1, at(1)]])]
FORMS += [("passes", [["ref", "2030"]]), ("thread", "~approvers")]


@pytest.mark.parametrize(("field", "wrong"), FORMS)
def test_an_archived_row_has_just_its_own_form(keys, tmp_path, field, wrong):
    sheet = Sheet(keys, wrong if wrong == "~approvers" else "t").declare(v=2)
    sheet.archive(**{field: wrong})
    for each in (sheet.by_package(), sheet.by_export(tmp_path)):
        assert [seq for seq, _ in each.problems] == [sheet.rows[0].seq]


def test_the_first_format_has_no_archived_row(keys, tmp_path):
    assert [seq for seq, _ in Sheet(keys).archive(v=1).by_export(tmp_path).problems] == [2]


def test_a_limit_of_a_policy_that_was_logged_during_the_check_is_not_recounted(keys, monkeypatch):
    sheet, recount = pay(Sheet(keys).under(BOTH), 1, 0, 0, more=EMAIL), limits.Recount
    monkeypatch.setattr(limits, "Recount", lambda known: recount({m for m in known if m.sum}))
    assert sheet.by_package()[:2] == ([], [])
