"""`glob`, `not_in`, `exists` and `*`; a policy's new keys; and the reasons that it gives."""

import unicodedata
from decimal import Decimal

import pytest

from langgraph_evidence import EvidenceError, Policy
from langgraph_evidence.approval import conditions, explain
from tests.support.keys import RULES

PEOPLE = '[approvers.a]\nroles = ["finance", "support"]\n[approvers.b]\nroles = ["finance"]\n'


def rule(lines, name="r", action="pay", band="act"):
    return f'[[rules]]\nname = "{name}"\naction = "{action}"\nband = "{band}"\n{lines}\n'


@pytest.mark.parametrize(
    ("when", "action", "outcome"),
    [
        ('a.glob = "*@x.org"', {"a": "b@x.org"}, True),
        ('a.glob = "*@x.org"', {"a": "b@x.org.evil"}, False),
        ('a.glob = "*@x.org"', {"a": "b@x.org\n"}, False),
        ('a.glob = "*@x.org"', {"a": "b@X.org"}, False),
        ('a.glob = "1*"', {"a": 17}, "a is a number, and 'glob' needs text"),
        ('a.not_in = [1, "b"]', {"a": "1.0"}, False),
        ('a.not_in = [1, "b"]', {"a": "c"}, True),
        ('a.not_in = ["b"]', {}, "a is missing"),
        ('a.not_in = ["b"]', {"a": ["b"]}, "a is a list"),
        ("a.exists = true", {"a": 0}, True),
        ("a.exists = true", {"a": []}, True),
        ("a.exists = true", {"a": None}, False),
        ("a.b.exists = false", {"a": 1}, True),
        ("a = { exists = true, lt = 5 }", {}, False),
        ("a = { exists = true, lt = 5 }", {"a": "x"}, "a is text"),
        ('"a.*.p".lte = 5', {"a": [{"p": 1}, {"p": 5}]}, True),
        ('"a.*.p".lte = 5', {"a": [{"p": 1}, {"p": 6}]}, False),
        ('"a.*.p".lte = 5', {"a": []}, False),
        ('"a.*.p".lte = 5', {"a": [{"p": 6}, {}]}, "a.*.p is missing"),
        ('"a.*.p".lte = 5', {"a": {"*": {"p": 1}}}, "a.*.p is not in a list"),
        ('"a.*.*".eq = 1', {"a": [[1], [1, 1]]}, True),
        ('"a.*.p".exists = false', {"a": []}, False),
        ('"a.*.p".exists = false', {"a": {"b": {"p": 1}}}, "needs a list"),
        ('"a.*".exists = true', {}, False),
        ("a.b.not_in = [1]", {"a": {"b": 2}}, True),
    ],
)
def test_a_condition_holds_or_fails_or_cannot_be_evaluated(when, action, outcome):
    policy = Policy.from_text(rule(f"when.{when}"))
    match = policy.match("pay", action)
    assert (match.band == "act", match.name is None) == (outcome is True, outcome is False)
    assert isinstance(outcome, bool) or outcome in match.why
    assert (Policy.from_document(policy.document), policy.needs_format_2) == (policy, True)


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        ("when.a.glob = 5", "when.a.glob: must be text"),
        ('when.a.exists = "yes"', "when.a.exists: must be true or false"),
        ("when.a.not_in = []", "when.a.not_in: is empty"),
        ('when.a.not_in = "b"', "when.a.not_in: must be a list"),
        ('when = { a.b.eq = 1, "a.b".eq = 2 }', "'a.b' has 'eq' twice"),
        ('when."a..b".eq = 1', "a path is keys"),
        ('limits = [{ per = ["a.*"], max = 1 }]', "limits #1.per #1: must name one field"),
        ('roles = ["support"]\nquorum = 2', "2 can never be reached"),
        ('limits = [{ sum = "a.pay", max = 1 }]', "limits #1.sum: is personal"),
        ("limits = { max = 1 }", "limits: must be a list"),
        ("limits = [{}]", "limits #1.max: is missing"),
        ("limits = [{ max = 1.5 }]", "limits #1.max: must be a whole number"),
        ("limits = [{ max = true }]", "limits #1.max: must be a number"),
        ('limits = [{ sum = "a", max = 0 }]', "limits #1.max: must be above 0"),
        ('limits = [{ sum = "a", max = "1,000" }]', "limits #1.max: must be a number"),
        ('limits = [{ sum = ["a"], max = 1 }]', "limits #1.sum: must be text"),
        ('limits = [{ sum = "a.*", max = 1 }]', "limits #1.sum: must name one field"),
        ('limits = [{ max = 1 }, { per = "a", max = 1 }]', "limits #2.per: must be a list"),
        ('limits = [{ per = ["a[0]"], max = 1 }]', "limits #1.per #1: a path is keys"),
        ('limits = [{ max = 1, window = "1 day" }]', "limits #1.window: must be a duration"),
        ('limits = [{ max = 1, windw = "1d" }]', "did you mean 'window'"),
        (f"limits = [{'{ max = 1 },' * 11}]", "at most 10 limits"),
        ('editable = ["a"]', "editable: applies only to a halt rule"),
        ('editable = "a"', "editable: must be a list"),
        ("observe = true", "observe: belongs at the top of the file"),
    ],
)
def test_a_mistake_names_the_rule_and_the_place(lines, says):
    with pytest.raises(EvidenceError, match=r"rules #1 \('r'\)") as caught:
        Policy.from_text(f'personal = ["pay"]\n{PEOPLE}{rule(lines)}')
    assert says in str(caught.value)


def test_a_rule_has_the_fields_and_the_limit_that_it_names():
    limit = 'limits = [{ per = ["to.id"], sum = "a.b", max = "0.5", window = "2w" }]'
    lines = f'roles = ["support"]\neditable = ["a.*.n"]\n{limit}'
    [read] = Policy.from_text(PEOPLE + rule(lines, band="halt")).rules
    assert read.editable == ("a.*.n",)
    assert [*dict(read.limits[0]).values()] == [("to.id",), "a.b", "0.5", 14 * 86_400]


def test_a_review_is_for_the_roles_that_it_names_and_can_remind_them():
    policy = Policy.from_text(PEOPLE + rule('roles = ["support"]\nremind = "1s"', band="review"))
    assert (policy.rules[0].roles, policy.rules[0].remind) == (("support",), 1)
    with pytest.raises(EvidenceError, match="must say who signs"):
        Policy.from_text(PEOPLE + rule("roles = []", band="review"))


@pytest.mark.parametrize(
    ("most", "text"),
    [
        (1_000, lambda n: "".join(rule("", name) for name in range(n))),
        (10, lambda n: rule(f"limits = [{'{ max = 1 },' * n}]")),
        (32, lambda n: rule(f'when."{".".join("a" * n)}".eq = 1')),
        (32, lambda n: rule(f'limits = [{{ sum = "{".".join("a" * n)}", max = 1 }}]')),
        (3_650, lambda n: rule(f'expires = "{n}d"')),
        (2**53 - 1, lambda n: rule(f"when.a = {{ gt = -{n}, lt = {n} }}")),
    ],
)
def test_each_size_is_allowed_up_to_its_maximum(most, text):
    assert Policy.from_text(text(most)).rules
    with pytest.raises(EvidenceError):
        Policy.from_text(text(most + 1))


def test_the_name_of_the_rule_for_enrolments_is_taken_only_where_there_are_any():
    enrolment = '[enrolment]\nroles = ["support"]\ngrants = ["ops"]\n'
    for text in (
        enrolment + rule(f'roles = ["ops"]\nquorum = {2**53 - 1}'),
        rule("", "[enrolment]"),
    ):
        assert Policy.from_text(PEOPLE + text).rules
    with pytest.raises(EvidenceError, match="the rule for enrolments"):
        Policy.from_text(PEOPLE + enrolment + rule("", "[enrolment]"))


def test_a_part_of_a_path_names_one_key_or_position_or_every_position():
    named = [("a", "a"), ("0", "0"), ("1", 1), ("*", 1)]
    for pair in (*named, ("a", "b"), ("a", 1), ("0", 1), ("*", "a"), ("*", "*")):
        assert conditions.names(*pair) == (pair in named)


def test_numbers_are_of_one_kind_and_are_never_rounded():
    assert conditions.kind_of(1) == conditions.kind_of(1.5) != conditions.kind_of(float("nan"))
    for digits in ("100", "1" * 40, "1" + "0" * 1_000_000):
        assert conditions.spelt(Decimal(f"{digits}.0")) == digits


def test_a_deny_rule_takes_no_limit():
    with pytest.raises(EvidenceError, match="cannot stand on a deny rule"):
        Policy.from_text(rule("limits = [{ max = 1 }]", band="deny"))


def test_a_rule_without_the_new_keys_keeps_its_signed_form():
    policy = Policy.from_text("observe = false\n" + PEOPLE + RULES)
    keys = {"name", "action", "when", "band", "roles", "quorum", "expires", "why"}
    assert policy.match("refund", {"amount": 400}).model_dump().keys() == keys
    assert ("observe" in policy.document, policy.needs_format_2) == (False, False)


@pytest.mark.parametrize(
    ("first", "second", "dead"),
    [
        ("limits = [{ max = 1 }]", "", False),
        ("", "limits = [{ max = 1 }]", True),
        ('when.a.glob = "b*"', 'when.a.glob = "c*"', False),
        ("when.a.exists = true", "when.a.exists = false", False),
        ('when.a.ne = "b"', 'when.a = { not_in = ["b", "c"], glob = "*" }', True),
        ('when.a.not_in = ["b", "c"]', 'when.a.ne = "b"', False),
    ],
)
def test_a_rule_is_called_dead_only_if_that_is_certain(first, second, dead):
    assert bool(Policy.from_text(rule(first) + rule(second, "s")).warnings) == dead


def test_explain_says_why_each_rule_that_names_the_action_matched_or_not():
    policy = Policy.from_text(
        rule("when.a = { gt = 0, lt = 5 }", "low")
        + rule("", "other", action="wire")
        + rule("", "typo", action="Pay")
        + rule('limits = [{ per = ["a"], max = 2, window = "7d" }]', "twice")
        + rule("", "rest", band="deny")
        + rule("", "late", action="*")
    )
    assert [tuple(each.values()) for each in policy.explain("pay", {"a": 7})] == [
        ("low", "act", False, "it needs a lt 5"),
        (
            "typo",
            "act",
            False,
            "it names 'Pay', which differs only in case, spacing or Unicode form",
        ),
        (
            "twice",
            "act",
            True,
            "it has no conditions, and it applies while its limits do "
            "(the number of actions per a: at most 2 in 7 days)",
        ),
        ("rest", "deny", True, "it has no conditions"),
        ("late", "act", False, "it would match, but rule 'rest' comes first"),
    ]


@pytest.mark.parametrize(
    ("written", "called", "warns"),
    [
        ("Delete_User", "delete_user", True),
        ("Delete_*", "delete_user", True),
        ("delete user", "delete-user", True),
        ("DeleteUser", "delete_user", True),
        ("löschen", unicodedata.normalize("NFD", "löschen"), True),
        ("delete_user", "\uff44elete_user", True),
        ("delete_user", "delete_users", False),
        ("delete_user", "delete_user", False),
    ],
)
def test_a_rule_that_misses_a_name_by_its_spelling_is_pointed_out(written, called, warns):
    policy = Policy.from_text(rule("", "no", written, "deny") + rule("", "rest", "*"))
    assert len([*explain.misspelt(policy.rules, called, policy.match(called, {}))]) == warns


@pytest.mark.parametrize(("to", "met"), [([[1], [1]], True), ([[1], []], False), ([], False)])
def test_an_empty_list_within_a_list_meets_no_condition_either(to, met):
    condition = conditions.Condition("to.*.*", "eq", 1)
    assert conditions.judge([condition], {"to": to}) == ([] if met else [condition], None)


def test_only_a_number_is_respelt():
    assert {*map(conditions.respelt, [17, 17.0, "17.00"])} == {"17"}
    assert [*map(conditions.respelt, ["017", True, None])] == ["017", True, None]
