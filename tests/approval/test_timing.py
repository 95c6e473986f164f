"""The keys of a rule that say what happens while its request waits."""

import json

import pytest

from langgraph_evidence import EvidenceError, Policy
from langgraph_evidence.verify import standalone

RULE = '[[rules]]\nname = "r"\naction = "pay"\nroles = ["finance"]\n'
HALT = 'band = "halt"\nexpires = "24h"\n'


def escalate(after="8h", role="support"):
    return f'escalate = {{ after = "{after}", roles = ["{role}"] }}\n'


@pytest.fixture
def read(keys):
    return lambda text: Policy.from_text(keys.policy_text(RULE + text))


def test_a_policy_comes_back_from_its_document_and_both_verifiers_read_it_alike(read):
    policy = read(f'{HALT}{escalate()}remind = "4h"\non_expiry = "deny"')
    assert Policy.from_document(policy.document).rules == policy.rules
    signed = policy.match("pay", {}).model_dump(mode="json")
    assert signed["escalate"] == {"after": 8 * 3600, "roles": ["support"]}
    assert standalone.usable(json.loads(policy.document))["rules"] == [standalone.terms(signed)]


def test_a_rule_without_them_keeps_its_signed_form(read):
    plain, spelt = read(HALT), read(f'{HALT}on_expiry = "ask_again"')
    assert (plain.document, spelt.needs_format_2) == (spelt.document, False)
    names = ["name", "action", "when", "band", "roles", "quorum", "expires", "why"]
    assert list(spelt.match("pay", {}).model_dump()) == names


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HALT + 'remind = "24h"', "remind: must be shorter than expires"),
        (HALT + "remind = 4", "remind: must be a duration"),
        (HALT + escalate("2d"), "after: must be shorter than expires"),
        (HALT + escalate(role="suport"), "no approver has the role"),
        (HALT + 'escalate = { after = "1h" }', "must say when and to whom"),
        (HALT + 'escalate = "1h"', "escalate"),
        (HALT + 'on_expiry = "reject"', "unknown choice"),
        ('band = "halt"\non_expiry = "deny"', "only to a halt rule that has expires"),
        ('band = "act"\nremind = "1h"', "nobody is asked"),
    ],
)
def test_a_setting_that_cannot_work_is_named(read, text, said):
    with pytest.raises(EvidenceError, match=said):
        read(text)


@pytest.mark.parametrize(
    ("one", "other", "covers"),
    [
        ("", escalate(), True),
        (escalate(), "", False),
        (escalate("9h"), escalate(), True),
        (escalate("7h"), escalate(), False),
        (escalate(role="finance"), "", True),
    ],
)
def test_an_earlier_or_wider_escalation_is_the_looser_rule(read, one, other, covers):
    one, other = (read(HALT + text).match("pay", {}) for text in (one, other))
    assert one.covers(other) == standalone.covers(one.model_dump(), other.model_dump()) == covers
