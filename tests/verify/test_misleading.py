"""Records and exports in which every hash holds, and which would still mislead a reader."""

import json

import pytest

from langgraph_evidence.record.canonical import canonical
from tests.support.backend import Backend
from tests.support.exports import EMAIL, Desk, lines, quickly, resum
from tests.support.keys import RULES
from tests.support.records import from_now
from tests.support.shop import DENYING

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


@pytest.mark.parametrize("spelling", ['{"$ref": "', '{"\\u0024ref":"'])
@pytest.mark.parametrize("place", ["remainder", "reason", "value"])
def test_a_reference_cannot_escape_the_checks_by_its_spelling(record, place, spelling):
    def retype(text):
        return text.replace('{"$ref":"' + "f" * 64, spelling + "f" * 64)

    record.answer(record.ask("t"))
    nowhere = {"$ref": "f" * 64}
    if place == "remainder":
        record.backend.sql(
            f"DELETE FROM evidence_values WHERE digest = '{(gone := record.find(AMOUNT))}'"
        )
        record.append("erased", retype, values=[[gone, nowhere]], scope="text")
    else:
        hidden = nowhere if place == "reason" else record.value(retype(canonical([nowhere])))
        record.append("hold", retype, reason=hidden)
    for problem in record.verdicts().problems():
        assert ("spells a reference" if place == "value" else "spaced or escaped") in problem


def moved_behind_the_askers(leaves):
    first, *others, history = leaves
    return [*others, first, history]


@pytest.mark.parametrize("renamed", [False, True])
def test_a_field_that_is_passed_off_as_an_asker_is_missed(record, keys, renamed):
    rest = '[[rules]]\nname = "rest"\naction = "*"\nband = "halt"\nroles = ["finance"]\n'
    logged = keys.policy_text(RULES.replace("large-", "big-" if renamed else "large-") + rest)
    action = {"amount": 900, "order": "A-1"}
    record.request(action, under=logged, asked_by=["clerk"], leaves=moved_behind_the_askers)
    record.erase(AMOUNT, '[["asked_by",1],"[erased]"]')
    assert record.verdicts(keys.policy_text(RULES + rest)).findings() == [
        ("erased_field", record.last)
    ]
    for text in (
        record.ledger.explain(record.last)._repr_html_(),
        (record.folder / "report.html").read_text(),
    ):
        assert "the action may have had more" in text


def test_a_rejected_amount_is_known_in_another_spelling(record, keys):
    record.request({"amount": 400}, "notify").note("pass", attempt=1)
    record.signed(keys.support, "support-lead", "reject")
    record.note("decision", verdict="reject", approvers=["support-lead"])
    store = record.value
    record.value = lambda body: store(body.replace(",400]", ",400.0]"))
    record.request({"amount": 400}, "notify").note("pass", attempt=1)
    assert record.verdicts().findings() == [("passed_after_rejection", record.last)]


@pytest.mark.parametrize(
    "forged",
    [
        {"retype": lambda text: text.replace('"quorum":1', '"quorum":"1"')},
        {"retype": lambda text: text.replace('"quorum":1', '"quorum": 1')},
        {"header": {"expires": ""}},
    ],
)
def test_a_header_is_taken_only_as_it_was_signed(record, forged):
    assert all(record.request({"amount": 400}, **forged).verdicts().problems())


def test_nothing_decides_a_request_that_has_expired_at_its_gate(record, keys):
    denying = keys.policy_text().replace(*DENYING)
    record.request({"amount": 400}, under=denying).signed(keys.lead, under=denying)
    record.note("stopped", verdict="expired", time=from_now(days=1)).approved(under=denying)
    for problem in record.verdicts().problems():
        assert "its gate has answered" in problem


def test_a_late_result_is_found_for_an_earlier_attempt_too(record, keys):
    record.request({"amount": 400}).signed(keys.lead).approved()
    record.note("pass", attempt=1, idempotent=True).note("outcome", attempt=1, ended="finished")
    record.note("pass", attempt=2, idempotent=True)
    record.note("result", attempt=1, returned=record.value('"Paid."'))
    assert record.verdicts().findings() == [("late_result", record.last)]


def test_a_no_after_an_approval_that_is_left_standing_is_found(record, keys):
    other = keys.policy_text().replace(keys.lead.public, keys.stranger.public)
    record.request({"amount": 400}).signed(keys.lead).approved()
    record.signed(keys.deputy, "finance-deputy", "reject", under=other)
    assert record.verdicts().findings() == [("reopened_rejection", record.last)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"v":1,"verdict"', '"v":true,"verdict"'),
        ('"v":1,"verdict"', '"verdict"'),
        ('"format"', '"a":1,"format"'),
    ],
)
def test_a_receipt_is_taken_only_in_the_form_that_is_signed(record, keys, old, new):
    record.request({"amount": 400}).signed(keys.lead, retype=lambda text: text.replace(old, new))
    assert all(record.verdicts().problems())


def test_a_second_header_in_a_row_does_not_stand_in_for_its_own(record):
    def retype(text):
        row = json.loads(text)
        shown = row["header"] | {"scope": {"tenant": True}}
        return canonical(row | {"a": {"header": row["header"]}, "header": shown})

    record.request({"amount": 400}, header={"scope": {"tenant": 1}}, retype=retype)
    assert all(record.verdicts().problems())


def as_read(record):
    assert record.verdicts().problems() == [None, None]
    return record.ledger.explain(record.last), *lines(record.folder, "decisions.jsonl")


def test_a_gap_does_not_make_a_forged_key_look_proven(record):
    record.request({"amount": 400, "email": EMAIL})
    for told in as_read(record.erase(ADDRESS, '[["action","waived [erased]",1],"x"]')):
        assert 'chose.action["waived [erased]"][0]' in told["unproven"]


@pytest.mark.parametrize("below", ["", ',"x"'])
def test_a_remainder_does_not_cover_a_proven_key_that_looks_like_a_mark(record, below):
    record.request({"email": EMAIL, "to": {"[withheld]": 9999}})
    record.erase(ADDRESS, f'[["action","to","[withheld]"{below}],"1 [erased]"]')
    for told in as_read(record):
        assert told["chose"]["action"] == {"to": {"[withheld]": 9999}}


def test_a_state_whose_keys_an_erasure_could_have_dropped_says_so(record):
    record.ask("t")
    place = record.rows("request")[-1].checkpoints[""]
    [saved] = [row for row in record.rows("checkpoint") if row.checkpoint == place]
    left = '{"checkpoint":{"channel_values":{}},"metadata":{"x":"[erased]"}}'
    record.erase(saved.data["$ref"], left).ledger.export(out := record.path())
    [line] = lines(out, "decisions.jsonl")
    assert (line["saw"]["state"], line["unproven"]) == ({}, ["saw.state"])
    assert "no other keys is unproven" in record.ledger.state_at("t")._repr_html_()


def test_a_review_is_weighed_although_its_decision_is_left_out(record, keys):
    stricter = keys.policy_text().replace('band = "review"', 'band = "review"\nquorum = 2')
    record.request({}, "notify").note("pass", attempt=1).signed(keys.support, "support-lead")
    assert record.verdicts(keys.policy_text()).findings() == []
    stricter = stricter.replace('roles = ["finance"]\nkeys', 'roles = ["finance", "support"]\nkeys')
    assert record.verdicts(stricter).findings() == [("outside_policy", record.last)]


def test_a_time_that_no_clock_shows_is_a_problem(record):
    record.put("t")
    assert all(
        record.append("end", ended="failed", time="2999-02-30T00:00:00.000000Z")
        .verdicts()
        .problems()
    )


def with_the_deputy_revoked(keys, text, at):
    entry = f'revoked = [{{ key = "{keys.deputy.public}", at = {at} }}]'
    return text.replace('name = "Finance deputy"', f'name = "Finance deputy"\n{entry}')


def test_a_seal_at_a_revocation_exposes_a_signature_that_is_dated_just_before(record, keys):
    record.request({"amount": 400})
    before, mine = (
        from_now(),
        with_the_deputy_revoked(keys, keys.policy_text(), from_now(microseconds=1)),
    )
    seal = record.seal()
    record.signed(keys.deputy, "finance-deputy", time=before)
    assert record.verdicts(mine).problems() == [None, None]
    assert all(record.verdicts(mine, seals=[seal]).problems())


def test_a_review_that_waits_again_after_a_revocation_is_no_finding(record, keys):
    rule = '[[rules]]\nname = "n"\naction = "*"\nband = "review"\nroles = ["finance"]\nquorum = 2\n'
    old = keys.policy_text(rule)
    record.request({}, under=old).note("pass", attempt=1)
    record.signed(keys.deputy, "finance-deputy", under=old)
    new = with_the_deputy_revoked(keys, old, from_now())
    assert record.signed(keys.lead, under=new).verdicts(old, new).findings() == []


def test_a_key_that_an_erasure_has_replaced_is_marked(record):
    key = record.request({"amount": 20}).note("pass", attempt=1).value('"to_mallory"')
    record.note("result", attempt=1, returned=record.value(canonical({"$map": [[key, 20]]})))
    for told in as_read(record.erase(key["$ref"], '"refused [erased]"')):
        assert told["unproven"] == ['happened.attempts[0].result.returned["refused [erased]"]']


def test_a_review_that_the_log_counts_as_approved_is_weighed_without_its_decision(record, keys):
    rule = '[[rules]]\nname = "n"\naction = "*"\nband = "review"\nroles = ["finance"]\nquorum = 2\n'
    old = keys.policy_text(rule)
    record.request({}, under=old).note("pass", attempt=1)
    record.signed(keys.deputy, "finance-deputy", under=old)
    new = with_the_deputy_revoked(keys, old, from_now())
    assert record.signed(keys.lead, under=old).verdicts(new).findings() == [
        ("outside_policy", record.last)
    ]


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_second_line_for_a_request_in_the_index_is_a_problem(postgres_url, policy, kind):
    with Backend(kind, postgres_url, policy) as backend:
        Desk(backend, None).ask("t")
        backend.sql(
            """ALTER TABLE evidence_requests DROP CONSTRAINT evidence_requests_pkey;
            INSERT INTO evidence_requests SELECT * FROM evidence_requests"""
        )
        assert "lists a request twice" in str(backend.ledger.verify().problems)
