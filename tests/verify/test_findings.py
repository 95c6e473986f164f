"""What is consistent and still needs a look, and what the verifiers say that they cannot know."""

import json
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_evidence import Ledger, Policy
from langgraph_evidence.approval.conditions import LISTS, OPERATORS
from langgraph_evidence.approval.request import walk
from langgraph_evidence.verify import findings as package
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.remainders import Field
from tests.support.backend import thread
from tests.support.cli import run
from tests.support.exports import EMAIL, check, lines, quickly, resum
from tests.support.keys import RULES
from tests.support.records import from_now

pytestmark = pytest.mark.filterwarnings("ignore:.*has a quorum of 2")
SMALL, LARGE, HUGE = {"amount": 20}, {"amount": 400}, {"amount": 20_000}
LOOSE = RULES.replace("lte = 50", "lte = 99999")
AMOUNT = '[["action","amount"]'


def codes(verdicts):
    return [code for code, _ in verdicts.findings()]


def test_an_honest_record_with_routine_erasures_has_no_findings(record, keys):
    record.fill()
    for name in ("personal", "whole"):
        state = {"action": {"amount": 20, "email": EMAIL}, "gate": "refund"}
        record.backend.invoke(record.graph, state, thread(name, actor=EMAIL))
    record.ledger.erase(containing=EMAIL, personal=True, reason="Asked.")
    record.ledger.hold("whole", reason="Dispute.")
    record.ledger.unhold("whole", reason="Settled.")
    record.ledger.erase(thread="whole", reason="Too old.")
    verdicts = record.verdicts(
        keys.policy_text(), seals=[record.seal(), record.seal()], redact=True
    )
    assert verdicts.findings() == []
    assert verdicts.noted("1 request(s) were erased with their whole thread")
    for absent in (
        "could not be evaluated",
        "outside any recorded run",
        "no rules",
        "does not have",
    ):
        assert not verdicts.noted(absent)


def test_every_given_policy_counts(record, keys):
    strict, loose = keys.policy_text(), keys.policy_text(LOOSE)
    record.request(SMALL).note("pass", attempt=1).request(LARGE, under=loose)
    record.note("pass", attempt=1)
    assert record.verdicts(strict).findings() == [("outside_policy", record.last)]
    assert codes(record.verdicts(strict, loose)) == codes(record.verdicts(loose, strict)) == []
    only_keys = record.verdicts(keys.policy_text(""))
    assert (codes(only_keys), only_keys.noted("keys but no rules")) == ([], True)
    opened = Ledger.open(record.backend.db, Policy.from_text(strict))
    assert [(found.code, found.thread) for found in opened.verify().findings] == [
        ("outside_policy", "t")
    ]
    assert opened.verify(policies=Policy.from_text(loose)).findings == []


def rule(band, terms=""):
    return f'[[rules]]\nname = "mine"\naction = "*"\nband = "{band}"\n{terms}\n'


FINANCE = 'roles = ["finance"]\n'


@pytest.mark.parametrize(
    ("recorded", "mine", "allowed"),
    [
        ("act", rule("act"), True),
        ("act", rule("review"), False),
        ("review", rule("review"), True),
        ("review", rule("halt", FINANCE), False),
        ("halt", rule("review"), True),
        ("halt", rule("review", 'roles = ["support"]'), False),
        ("halt", rule("review", f"{FINANCE}quorum = 2"), False),
        ("halt", rule("deny"), False),
        ("halt", rule("halt", FINANCE), True),
        ("halt", rule("halt", 'roles = ["support"]'), False),
        ("halt", rule("halt", f"{FINANCE}quorum = 2"), False),
        ("halt", rule("halt", f'{FINANCE}expires = "1h1m"'), True),
        ("halt", rule("halt", f'{FINANCE}expires = "59m"'), False),
        ("halt", rule("act", "when.amount.lt = 400"), False),
    ],
)
def test_a_pass_is_held_against_your_rule(record, keys, recorded, mine, allowed):
    record.request(*{"act": [SMALL], "review": [SMALL, "notify"], "halt": [LARGE]}[recorded])
    if recorded == "halt":
        record.signed(keys.lead).approved()
    record.note("pass", attempt=1, time=from_now(hours=1))
    found = set(codes(record.verdicts(keys.policy_text(mine))))
    assert found == (set() if allowed else {"outside_policy"})


def test_a_signature_does_not_outlive_its_key(record, keys):
    record.request(LARGE).signed(keys.deputy, "finance-deputy").approved("finance-deputy")
    record.note("pass", attempt=1, time=from_now(days=2))
    revoked = f'revoked = [{{ key = "{keys.deputy.public}", at = {from_now(days=1)} }}]'
    mine = keys.policy_text().replace('name = "Finance deputy"', revoked)
    assert codes(record.verdicts(mine)) == ["outside_policy"]


def test_an_erased_field_that_is_not_personal_is_found(record, keys):
    record.request({"amount": 50_000}, rule=SMALL).note("pass", attempt=1).erase(AMOUNT)
    assert record.verdicts().findings() == [("erased_field", record.last)]
    assert codes(record.verdicts(keys.policy_text())) == ["erased_field"]


@pytest.mark.parametrize(
    ("gone", "path", "expected"),
    [
        ('[["context"]', ["context"], ["erased_field"]),
        ('[["alternatives"]', ["alternatives"], ["erased_field"]),
        ('[["asked_by",0]', None, ["erased_field"]),
        ('[["asked_by",0]', ["asked_by", 0], []),
    ],
)
def test_only_who_asked_may_go_without_being_marked_personal(record, keys, gone, path, expected):
    record.request(LARGE, asked_by=["clerk"]).signed(keys.lead)
    verdicts = record.erase(gone, path and json.dumps([path, "[erased]"])).verdicts()
    assert codes(verdicts) == expected
    assert verdicts.noted("who asked is erased") == ("asked_by" in gone)


def test_a_policy_that_nobody_approved_cannot_call_the_amount_personal(record, keys):
    rogue = keys.policy_text(rule("act")).replace('"iban"', '"amount"')
    record.request(HUGE, under=rogue).erase(AMOUNT, f'{AMOUNT},"[erased]"]')
    assert codes(record.verdicts()) == []
    assert codes(record.verdicts(keys.policy_text())) == ["outside_policy", "erased_field"]


def test_a_condition_on_a_personal_field_is_said_to_be_unevaluated(record, keys):
    mine = keys.policy_text(rule("act", f'when.email.eq = "{EMAIL}"') + RULES)
    record.request({"amount": 400, "email": EMAIL}, under=mine).note("pass", attempt=1)
    withheld = record.verdicts(mine, redact=True)
    assert codes(withheld) == []
    assert [any("(email)" in note for note in each.notes) for each in withheld] == [False, True]
    erased = record.erase('[["action","email"]', '[["action","email"],"[erased]"]').verdicts(mine)
    assert (codes(erased), erased.noted("(email)")) == ([], True)


def test_an_exporter_cannot_quietly_withhold_what_a_rule_turns_on(record):
    record.request({"amount": 50_000, "iban": 50_000}, rule=SMALL)
    database, export = record.verdicts(redact=True)
    assert (database.ok, export.ok) == (False, True)
    assert [found.code for found in export.findings] == ["withheld_field"]


def rejected(record, action=LARGE, name="refund"):
    key, person = record.keys.lead, "finance-lead"
    if name == "notify":
        key, person = record.keys.support, "support-lead"
    return record.request(action, name).signed(key, person, "reject")


def test_a_pass_after_a_no_is_found(record, keys):
    loose, found = keys.policy_text(LOOSE), []

    def passes(expected, under=None):
        record.note("pass", under, attempt=1)
        found.extend([("passed_after_rejection", record.last)] * expected)

    left = keys.policy_text().replace(keys.lead.public, keys.stranger.public)
    rejected(record).signed(keys.deputy, "finance-deputy", under=left)
    found.append(("reopened_rejection", record.approved("finance-deputy", under=left).last))
    passes(True, left)
    first = rejected(record, {"amount": 80}).last
    record.request({"amount": 70}, replaces=first).request(SMALL, replaces=record.last)
    passes(True)
    record.request({"amount": 80}, under=loose)
    passes(True)
    rejected(record, SMALL, "notify")
    passes(True)
    record.request({"amount": 81}, under=loose)
    passes(False)
    record.request({"amount": 80}, "notify")
    passes(False)
    record.request({"amount": 80}, replaces=first).signed(keys.lead).approved()
    passes(False)
    assert record.verdicts().findings() == found


def test_an_erasure_does_not_hide_that_a_rejected_action_passed(record, keys):
    rejected(record, {"amount": 80, "email": EMAIL})
    record.erase('[["action","email"]', '[["action","email"],"[erased]"]')
    for amount in (81, 80):
        record.request({"amount": amount, "email": EMAIL}, under=keys.policy_text(LOOSE))
        record.note("pass", attempt=1)
    assert record.verdicts().findings() == [("passed_after_rejection", record.last)]
    record.ledger.erase(thread="t", reason="Too old.")
    found = record.request(SMALL).note("pass", attempt=1).verdicts().findings()
    assert found == [("erased_unverified", None)]


def test_a_quorum_that_rests_on_a_moved_key_is_found(record, keys):
    spare, deputy = keys.lead_spare.public, keys.deputy.public
    moved = keys.policy_text().replace(f', "{spare}"', "").replace(deputy, f'{deputy}", "{spare}')
    record.request(HUGE).signed(keys.lead).signed(keys.lead_spare)
    record.note("decision", moved, verdict="approve", approvers=["finance-lead", "finance-deputy"])
    expected = [("moved_key", record.note("pass", moved, attempt=1).last)]
    record.request(LARGE).signed(keys.lead_spare).signed(keys.lead, under=moved)
    record.note("decision", moved, verdict="approve", approvers=["finance-lead"])
    assert record.note("pass", moved, attempt=1).verdicts().findings() == expected


def test_a_gap_in_a_series_of_seals_is_found(record):
    record.put("t")
    one, two, three = (record.seal() for _ in range(3))
    assert codes(record.verdicts(seals=[three, one])) == ["seal_gap"]
    assert codes(record.verdicts(seals=[one])) == codes(record.verdicts(seals=[two, one])) == []


def test_every_seal_counts_in_every_command(record, monkeypatch, capsys):
    record.put("t")
    one, _, three = (record.seal() for _ in range(3))
    record.verdicts()
    seals = ["--seal", str(one), "--seal", str(three)]
    for source in (["--db", record.backend.db], ["--export", record.folder]):
        assert "(seal_gap)" in run("verify", *source, *seals).out
    monkeypatch.setattr(sys, "argv", ["verify.py", *seals, str(record.folder)])
    assert (verifier.main(), "(seal_gap)" in capsys.readouterr().out) == (0, True)


def test_an_export_says_its_scope_and_which_sealed_threads_it_lacks(filled, tmp_path):
    assert "all threads, of any time" in check(filled.export)["notes"][0]
    filled.ledger.export(out := tmp_path / "out", threads=["small", "huge"], since="2001-01-01")
    carried, held = check(out), check(out, "--seal", filled.seal)
    assert "only the thread(s) 'huge', 'small', with a row from 2001-01-01" in held["notes"][0]
    assert [found["code"] for found in carried["findings"]] == ["partial_export"]
    [found] = held["findings"]
    assert "holds 2 of the 7 threads" in found["message"]
    assert "'waiting'" in found["message"]
    manifest = out / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"small"', '"denied"'))
    resum(out)
    assert "it was not asked for" in quickly(out)[0]


def test_strict_fails_on_a_finding_in_every_command(record, keys, tmp_path, monkeypatch, capsys):
    record.request(LARGE, under=keys.policy_text(LOOSE)).verdicts()
    for name, rules in (("strict", RULES), ("loose", LOOSE)):
        (tmp_path / name).write_text(keys.policy_text(rules))
    strict, loose = ["--policy", str(tmp_path / "strict")], ["--keys", str(tmp_path / "loose")]

    def alone(*options):
        monkeypatch.setattr(sys, "argv", ["verify.py", *options, str(record.folder)])
        return verifier.main(), capsys.readouterr().out

    def command(*source):
        def verify(*options):
            done = run("verify", *source, *options)
            return done.code, done.out

        return verify

    for verify in (alone, command("--db", record.backend.db), command("--export", record.folder)):
        code, out = verify(*strict)
        assert (code, out[:18]) == (0, "OK, with 1 finding")
        assert f"finding: thread 't', request {record.last}: " in out
        assert "(outside_policy)\n" in out
        code, out = verify(*strict, "--strict")
        assert (code, out[:6]) == (1, "FAILED")
        assert verify(*loose, *strict, "--strict")[0] == 0
    [found] = run("verify", "--db", record.backend.db, *strict, "--json").json["findings"]
    assert list(found) == ["code", "thread", "request", "message"]


def test_steps_outside_any_run_are_noted(record):
    record.put("t")
    fields = record.rows("checkpoint")[-1].fields
    kept = {key: fields[key] for key in ("checkpoint", "parent", "data", "source")}
    assert record.append("checkpoint", **kept).verdicts().noted("outside any recorded run")


def test_claiming_to_be_an_old_export_hides_nothing(record):
    record.chat("t")
    record.ledger.erase(thread="t", personal=True, reason="Asked.")
    record.ledger.export(out := record.path())
    [decision] = lines(out, "decisions.jsonl")
    paths, file = decision.pop("unproven"), out / "decisions.jsonl"
    assert {"chose.action.email", "answered.signers[0].reason"} <= {*paths}
    assert "chose.action.amount" not in paths
    assert "(unproven) Rang [erased]" in (out / "report.html").read_text()
    file.write_text(verifier.dump(decision | {"unproven": paths[1:]}) + "\n")
    resum(out)
    assert "the rows say otherwise" in quickly(out)[0]
    file.write_text(verifier.dump(decision) + "\n")
    resum(out)
    assert f"does not mark as unproven: {', '.join(paths)}." in " ".join(check(out)["notes"])
    assert [found["code"] for found in check(out)["findings"]] == ["older_form"]


def test_a_later_checkpoint_does_not_change_what_a_request_saw(record):
    record.backend.invoke(
        record.graph, {"action": LARGE, "gate": "refund"}, thread(), durability="sync"
    )
    fields = record.rows("checkpoint")[-1].fields
    data = record.value('{"checkpoint":{"channel_values":{"note":"A lie."}},"metadata":{}}')
    record.append("checkpoint", checkpoint=fields["checkpoint"], data=data)
    record.ledger.export(out := record.path())
    [decision] = lines(out, "decisions.jsonl")
    assert decision["saw"]["state"]["action"] == LARGE
    del decision["unproven"]
    decision["saw"]["state"] = {"note": "A lie."}
    (out / "decisions.jsonl").write_text(verifier.dump(decision) + "\n")
    resum(out)
    assert "Today's reading differs under: saw." in " ".join(check(out)["notes"])


LEAVES = st.sampled_from([0, 1, 50, 50.5, -1, 1e-7, "50", "50.50", "007", "a", True, False])
ACTIONS = st.recursive(
    LEAVES | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab0"), inner),
    max_leaves=5,
)
PLAIN = st.sampled_from(["a", "b", "0", "a.b", "a.0", "a.01", "0.a"])
PATHS = PLAIN | st.sampled_from(["a.*", "*", "a.*.b", "a.*.*", "*.a"])
LIMITS = st.fixed_dictionaries(
    {"per": st.lists(PLAIN, max_size=1), "max": st.just(1)}, optional={"sum": PLAIN}
)


@st.composite
def conditions(draw):
    test = draw(st.sampled_from(OPERATORS))
    operands = {"eq": LEAVES, "ne": LEAVES, "exists": st.booleans(), "glob": st.just("*0*")}
    operands |= dict.fromkeys(LISTS, st.lists(LEAVES, min_size=1, max_size=2))
    return {test: draw(operands.get(test, st.sampled_from([0, 50, 50.5, "50.50"])))}


TERMS = st.fixed_dictionaries(
    {"when": st.dictionaries(PATHS, conditions(), max_size=2)},
    optional={"limits": st.lists(LIMITS, max_size=1)},
)


@settings(max_examples=400)
@given(
    st.lists(TERMS, min_size=1, max_size=3),
    st.fixed_dictionaries({"a": LEAVES | ACTIONS, "b": LEAVES}) | ACTIONS,
    st.sets(st.integers(0, 4), max_size=2),
    st.booleans(),
)
def test_both_verifiers_match_rules_as_the_gate_does(given, action, hidden, observe):
    rules = [{"name": f"r{n}", "action": "*", "band": "act"} | own for n, own in enumerate(given)]
    policy = Policy.from_document(json.dumps({"rules": rules, "observe": observe}))
    expected = [*map(terms, policy.candidates("gate", action))]
    leaves = list(walk({"action": action}))

    def possible(gone):
        fields = [Field(n not in gone, n in gone, False, *leaf) for n, leaf in enumerate(leaves)]
        proven = [(field.path, field.leaf) for field in fields if field.proven]
        case = SimpleNamespace(row={"header": {"name": "gate"}}, whole=proven == leaves)
        case.action = verifier.tree(proven).get("action", verifier.UNKNOWN)
        alone = verifier.matches(verifier.usable(json.loads(policy.document)), case)
        rules, unknown = package.possible(policy, "gate", fields)
        assert ([*map(terms, rules)], unknown) == alone
        return alone

    assert possible(()) == (expected, set())
    rules, unknown = possible(hidden)
    for rule in expected:
        assert rule in rules or (unknown and rule.get("observed", rule["band"]) == "deny")


def terms(match):
    return verifier.terms(match.model_dump(mode="json"))


def test_a_review_by_someone_whom_only_the_log_gives_the_role_is_found(record, keys):
    promoted = keys.policy_text().replace('["finance"]', '["finance", "support"]', 1)
    record.request({"amount": 1}, "notify").note("pass", attempt=1)
    record.signed(keys.lead, under=promoted)
    record.note("decision", promoted, verdict="approve", approvers=["finance-lead"])
    signer_and_review = [("outside_policy", record.last)] * 2
    assert record.verdicts(keys.policy_text()).findings() == signer_and_review
    assert record.verdicts(keys.policy_text(), promoted).findings() == []


@pytest.mark.parametrize("late", ["signature", "earlier row"])
@pytest.mark.parametrize(("minutes", "found"), [(64, False), (66, True)])
def test_a_pass_that_is_dated_back_to_before_its_expiry_is_found(
    record, keys, let_pass, monkeypatch, late, minutes, found
):
    brief = keys.policy_text(RULES.replace('"large-refund"', '"large-refund"\nexpires = "1h"'))
    record.request(LARGE, under=brief)
    in_time = from_now(minutes=59.5)
    if late == "signature":
        let_pass(minutes=minutes)
    else:
        record.append("refused", code="busy", time=from_now(minutes=minutes))
    record.signed(keys.lead, under=brief, time=in_time)
    monkeypatch.undo()
    record.approved(under=brief).note("pass", brief, attempt=1, time=in_time)
    assert record.verdicts().findings() == [("late_approval", record.last)] * found


@pytest.mark.parametrize(("minutes", "found"), [(4, False), (6, True)])
def test_a_pass_that_is_dated_before_its_signature_is_found(
    record, keys, let_pass, monkeypatch, minutes, found
):
    record.request(LARGE)
    now = from_now(seconds=1)
    let_pass(minutes=minutes)
    record.signed(keys.lead, time=now)
    monkeypatch.undo()
    record.approved().note("pass", attempt=1)
    assert record.verdicts().findings() == [("late_approval", record.last)] * found


@pytest.mark.parametrize(
    ("lines", "hours", "found"),
    [
        ('escalate = { after = "8h", roles = ["support"] }', -9, True),
        ('expires = "1h"', 9, True),
        ("", -9, False),
        ("", 9, False),
    ],
)
def test_a_request_whose_false_date_moves_a_deadline_is_found(record, keys, lines, hours, found):
    timed = keys.policy_text(RULES.replace('"large-refund"', f'"large-refund"\n{lines}'))
    header = {"created": (then := from_now(hours=hours))}
    record.request(LARGE, under=timed, header=header, time=then).signed(keys.lead, under=timed)
    record.approved(under=timed).note("pass", timed, attempt=1)
    assert ("misdated_request" in codes(record.verdicts())) == found


@pytest.mark.parametrize(
    ("line", "hours"),
    [('escalate = { after = "8h", roles = ["support"] }', -9), ('expires = "1h"', 9)],
)
def test_a_false_date_is_found_if_only_your_rule_has_a_deadline(record, keys, line, hours):
    yours = keys.policy_text(RULES.replace('"large-refund"', f'"large-refund"\n{line}'))
    record.request(LARGE, header={"created": (then := from_now(hours=hours))}, time=then)
    record.signed(keys.lead).approved().note("pass", attempt=1)
    assert "misdated_request" in codes(record.verdicts(yours))


@pytest.mark.parametrize("name", ["refund", "notify"], ids=["halt", "review"])
@pytest.mark.parametrize(("minutes", "found"), [(4, False), (6, True)])
def test_a_receipt_that_is_dated_before_its_signature_is_found(
    record, keys, let_pass, monkeypatch, name, minutes, found
):
    """That could put it before a revocation or an expiry, however honestly its pass is dated."""
    record.request(LARGE, name)
    now, signer = from_now(seconds=1), "finance-lead" if name == "refund" else "support-lead"
    let_pass(minutes=minutes)
    record.signed(keys.lead if name == "refund" else keys.support, signer, time=now)
    monkeypatch.undo()
    assert codes(record.verdicts()) == ["late_approval"] * found


@pytest.mark.parametrize(
    ("kind_of_row", "fields"),
    [
        ("carried", {"ns": ""}),
        ("carried", {"checkpoint": "0"}),
        ("bound", {"task": "act:0"}),
        ("bound", {"checkpoints": {"": "0"}}),
        ("bound", {"task": "act:0", "checkpoints": {}}),
    ],
)
def test_both_refuse_a_move_that_does_not_say_where_to(record, kind_of_row, fields):
    record.request(LARGE).append(kind_of_row, request=record.last, **fields)
    assert all(record.verdicts().problems())


def test_an_erased_alternative_cannot_pass_for_an_asker(record):
    async def act(state):
        await record.backend.gate({"amount": 20}, name="refund", alternatives=["wait", "report"])

    record.backend.invoke(record.backend.chain(dict, act), {}, thread(actor="clerk"))
    record.erase('[["asked_by",0]', '[["asked_by",1],"[erased]"]')
    record.erase('[["alternatives",1]', '[["asked_by",0],"[erased]"]')
    assert codes(record.verdicts()) == ["erased_field"]
