"""Records and exports in which every hash holds, and which would still mislead a reader."""

import json

import pytest

from tests.support.exports import EMAIL, lines, quickly, resum
from tests.support.keys import RULES

AMOUNT, ADDRESS = '[["action","amount"]', '[["action","email"]'
BY_EMAIL = f'[[rules]]\nname = "ours"\naction = "*"\nband = "act"\nwhen.email.eq = "{EMAIL}"\n'
TOO_MUCH = '[[rules]]\nname = "too-much"\naction = "*"\nband = "deny"\nwhen.amount.gt = 50\n'
THE_REST = '[[rules]]\nname = "rest"\naction = "*"\nband = "act"\n'


def paid_with_a_personal_amount(record, under=None):
    def retype(text):
        return text.replace('[{"$ref"', '[{"$personal"', 1)

    record.request({"amount": 50_000}, rule={"amount": 20}, under=under, retype=retype)
    return record.note("pass", attempt=1)


@pytest.mark.parametrize("left", [None, '[["action","iban"],"[erased]"]'])
@pytest.mark.parametrize(
    ("logged", "mine"),
    [(RULES, RULES), (RULES, None), (THE_REST, TOO_MUCH + THE_REST)],
    ids=["your rule", "the logged rule", "your earlier rule"],
)
def test_a_row_cannot_call_personal_what_a_rule_turns_on(record, keys, logged, mine, left):
    paid_with_a_personal_amount(record, keys.policy_text(logged)).erase(AMOUNT, left)
    verdicts = record.verdicts(*[keys.policy_text(mine)] if mine else [])
    assert verdicts.findings() == [("erased_field", record.last)]


def test_nor_can_it_have_that_withheld(record, keys):
    export = paid_with_a_personal_amount(record).verdicts(keys.policy_text(), redact=True).export
    assert [found.code for found in export.findings] == ["withheld_field"]


def test_a_field_that_the_action_never_had_is_not_missed(record, keys):
    then, now = keys.policy_text(BY_EMAIL + RULES), keys.policy_text(TOO_MUCH + BY_EMAIL)
    record.request({"email": EMAIL}, under=then).note("pass", attempt=1)
    assert record.verdicts(now, then, redact=True).findings() == []
    assert record.erase(ADDRESS, f'{ADDRESS},"[erased]"]').verdicts(now, then).findings() == []


@pytest.mark.parametrize("verdict", ["approve", "reject"])
def test_a_decision_that_was_acted_on_cannot_be_reopened(record, verdict):
    record.answer(record.ask("t"), verdict=verdict)
    for problem in record.note("reopened").verdicts().problems():
        assert "its gate has answered" in problem


def test_a_review_cannot_be_reopened(record, keys):
    record.request({}, "notify").note("pass", attempt=1)
    record.signed(keys.support, "support-lead", "reject")
    record.note("decision", verdict="reject", approvers=["support-lead"])
    for problem in record.note("reopened").verdicts().problems():
        assert "its gate has answered" in problem


@pytest.mark.parametrize("verdict", ["approve", "reject", "request_changes"])
def test_a_no_that_is_set_aside_is_found(record, keys, verdict):
    record.request({"amount": 400}).signed(keys.lead, verdict=verdict)
    record.note("decision", verdict=verdict, approvers=["finance-lead"]).note("reopened")
    record.note("decision", verdict=verdict, approvers=["finance-lead"])
    expected = [("reopened_rejection", record.last)] * (verdict != "approve")
    assert record.verdicts().findings() == expected


@pytest.mark.parametrize("period", [{"until": " 2999-12-31"}, {"since": "\u200b2001-01-01"}])
def test_a_period_that_only_looks_wide_hides_no_decision(record, period):
    record.answer(record.ask("t"))
    record.ledger.export(out := record.path())
    manifest = json.loads((out / "manifest.json").read_bytes())
    (out / "manifest.json").write_text(json.dumps(manifest | period))
    resum(out)
    assert quickly(out) == ["manifest.json line 1: its period is malformed"]


def test_personal_text_may_be_the_name_of_a_class_or_module(record, keys):
    record.chat("t")
    record.put("other", email=["AIMessage", "langchain_core.messages.ai", "langgraph.types"])
    assert record.verdicts(keys.policy_text(), redact=True).findings() == []
    assert lines(record.folder, "decisions.jsonl")[0]["chose"]["action"]["amount"] == 400
