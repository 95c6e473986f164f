import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence.approval.conditions import satisfies
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.record.canonical import canonical


def rule(when="{}", name="first", action="refund", band="act"):
    return f'[[rules]]\nname = "{name}"\naction = "{action}"\nwhen = {when}\nband = "{band}"\n'


def outcome(when, action):
    match = Policy.from_text(rule(when) + rule(name="next")).match("refund", action)
    return "unknown" if match.why else match.name == "first"


@pytest.mark.parametrize(
    ("tests", "value", "expected"),
    [
        ("gt = 0, lte = 50", 50, True),
        ("gt = 0, lte = 50", "50.00", True),
        ("gt = 0, lte = 50", 0, False),
        ("gt = 0, lte = 50", "-5", False),
        ("lte = 50", "50.00000000000000000000000000000000000001", False),
        ("lte = 0.3", 0.1 + 0.2, False),
        ("eq = 0.1", "0.10", True),
        ('lt = "49.99"', 49.99, False),
        ('gte = "49.99"', 49.99, True),
        ('eq = "9007199254740993"', "9007199254740992", False),
        ('eq = "007"', "7", False),
        ('eq = "EUR"', "eur", False),
        ('ne = "EUR"', "USD", True),
        ('in = ["EUR", "USD"]', "USD", True),
        ('in = ["EUR", "USD"]', "EU", False),
        ('in = ["none", 5]', 6, False),
        ("eq = true", True, True),
        ("ne = true", True, False),
        ("eq = true", 1, "unknown"),
        ("eq = true", "true", "unknown"),
        ("in = [0, 1]", True, "unknown"),
        ('ne = "blocked"', None, "unknown"),
        ('ne = "blocked"', ["blocked"], "unknown"),
        ("ne = 0", "zero", "unknown"),
        *(
            ("lte = 50", value, "unknown")
            for value in (True, None, "", "1,000", "$5", " 5", "5\n", "1e1", "NaN", "1_0", "\u0665")
        ),
        *(("lte = 50", value, "unknown") for value in (float("nan"), float("-inf"), [5], {})),
    ],
)
def test_a_condition_holds_fails_or_cannot_be_evaluated(tests, value, expected):
    assert outcome(f"{{ v = {{ {tests} }} }}", {"v": value}) == expected


@given(st.integers(-(10**40), 10**40), st.integers(-2, 2))
def test_money_strings_order_as_their_cents(cents, step):
    left, right = (format(Decimal(f"{n}e-2"), "f") for n in (cents, cents + step))
    answers = [satisfies(left, test, right) for test in ("lt", "eq", "gt")]
    assert answers == [step > 0, step == 0, step < 0]


@pytest.mark.parametrize(
    "when",
    [
        "{ items.0.price = { lt = 5 } }",
        '{ "items.0.price" = { lt = 5 } }',
        '{ items = { "0.price" = { lt = 5 } } }',
    ],
)
def test_a_path_reaches_into_objects_and_lists(when):
    assert outcome(when, {"items": [{"price": 4}]}) is True
    assert outcome(when, {"items": [{"price": 6}], "items.0.price": 4}) is False
    assert outcome(when, {"items": []}) == "unknown"
    assert outcome(when, "no object") == "unknown"


def test_a_field_may_have_the_name_of_an_operator():
    assert outcome("{ check.in = { eq = 1 } }", {"check": {"in": 1}}) is True


def test_a_denial_names_the_path_and_the_type_but_not_the_value():
    policy = Policy.from_text(rule('{ a = { eq = "x" }, amount = { lte = 50 } }') + rule(name="b"))
    match = policy.match("refund", {"a": "y", "amount": "private@example.com"})
    assert (match.name, match.band) == ("first", "deny")
    assert "amount is text" in match.why
    assert "private" not in match.model_dump_json()


def test_the_first_match_wins_and_no_match_denies():
    policy = Policy.from_text(
        rule(name="no", action="pay_all", band="deny") + rule(name="yes", action="pay_*")
    )
    assert [policy.match(name, {}).name for name in ("pay_all", "pay_one")] == ["no", "yes"]
    missed = policy.match("PAY_one", {})
    assert (missed.name, missed.band) == (None, "deny")
    assert "no rule" in missed.why


def test_a_match_survives_canonical_json_and_unrelated_edits():
    match = Policy.from_text(rule("{ v = { gt = 0.5, lte = 50.0 } }")).match("refund", {"v": 1})
    moved = Policy.from_text(rule(name="b", action="b") + rule("{ v = { lte = 50, gt = 0.50 } }"))
    stored = Match.model_validate(json.loads(canonical(match.model_dump(mode="json"))))
    assert len({match, stored, moved.match("refund", {"v": 2})}) == 1


@pytest.mark.parametrize(
    "change",
    [{"when": {"v": {"eq": True}}}, {"quorum": 2}, {"expires": 1}, {"roles": ("a",)}],
)
def test_any_change_to_the_rule_changes_the_match(change):
    match = Match(name="r", action="*", when={"v": {"eq": 1}}, band="halt")
    assert match != match.model_copy(update=change)
