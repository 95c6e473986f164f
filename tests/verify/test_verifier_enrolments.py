"""Whom both verifiers take for an approver, after the changes in the thread `~approvers`."""

import tomllib

import pytest

from langgraph_evidence import Policy
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.verify import standalone as verifier
from tests.support.authenticators import ORIGIN, RELYING_PARTY, Passkey
from tests.support.exports import checked, rewrite
from tests.support.keys import RULES
from tests.support.sheets import LOG, Sheet, at, rule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABLE = '[enrolment]\nroles = ["support"]\ngrants = ["finance", "ops"]\n'
SITE = f'[passkeys]\nrelying_party = "{RELYING_PARTY}"\norigins = ["{ORIGIN}"]\n'
A, B, DEPUTY = "stranger", "lead_spare", "finance-deputy"
FREE = ', "<lead_spare>"', ""
POLICY, KEYS = [SITE + TABLE + RULES, FREE], ["", FREE]
FINANCE_ADMIN = 'roles = ["support"]\ngrants = ["finance", ', 'roles = ["finance"]\ngrants = ['
OTHER_KEY = "<support>", "<lead_spare>"
NEW, NOT_YOURS, REFUSED = f"New finance {A}", "!your", "!could not sign|not in the policy|revoked"
LISTED, FORGED = "Finance deputy finance deputy", {"format": "sshsig", "armored": ""}
OBSERVE, UNLISTED = (
    ("personal", "observe = true\npersonal"),
    [*POLICY, ("<deputy>", "<lead_spare>")],
)
ONE_GRANT, ANY_ROLE = [*POLICY, (', "ops"', "")], TABLE + rule("review")
NAMELESS = [*POLICY, ('name = "Finance deputy"\nroles = ["finance"]', 'roles = ["finance"]')]
ROLELESS = [*POLICY, ("[approvers.finance-deputy]", "[approvers.x]\n[approvers.finance-deputy]")]
AUDITOR = (
    "[approvers.finance-deputy]",
    '[approvers.new]\nroles = ["audit"]\n[approvers.finance-deputy]',
)
PASSKEY = Passkey().public
WITH_PASSKEY = 'name = "Finance lead"', f'passkeys = ["{PASSKEY}"]'
NO_TEXT = {"approver": "new", "keys": [1], "leaves": False}


def line(sheet, key):
    return getattr(sheet.keys, key).public if hasattr(sheet.keys, key) else key


def asks(sheet, key=A, roles="finance", who="new", called="New", **row):
    wish = {"approver": who, "name": called, "roles": roles.split(), "key": line(sheet, key)}
    return sheet.ask(name="approvers:enrol", by=[who], **{"change": wish, "action": wish} | row)


def joins(sheet, *wish, **row):
    return asks(sheet, *wish, **row).sign("support")


def ends(sheet, *keys, who="new", leaves=False, **receipt):
    wish = {"approver": who, "keys": [line(sheet, key) for key in keys], "leaves": leaves}
    return sheet.ask(name="approvers:revoke", change=wish).sign("support", **receipt)


def older(sheet):
    return asks(sheet, B, "finance ops", called="Old")


def late(sheet):
    return sheet.back(0).sign("support")


def revoked(minute, key="support"):
    return f'keys = ["<{key}>"]', f'revoked = [{{ key = "<{key}>", at = {at(minute)} }}]'


def copied(sheet):
    """Its request stands twice."""
    first = asks(sheet).rows[-1].fields
    return sheet.add(**first | {"seq": 2, "prev": sheet.head})


def as_a_refusal(sheet):
    return sheet.add(**sheet.rows.pop().fields | {"kind": "refused"})


def with_a_new_key(sheet):
    return sheet.under(*POLICY, OTHER_KEY).sign(B, approver="support-lead")


# The changes; the name, roles and keys of the person in the first; and the auditor's policies.
PEOPLE = {
    "an enrolment": (joins, NEW),
    "a request alone": (asks, ""),
    "a no before": (lambda s: asks(s).no("support").sign("support"), ""),
    "a no after, by anyone": (lambda s: joins(s).no(), ""),
    "no admin": (lambda s: asks(s).sign(), ""),
    "no admin, and then one": (lambda s: asks(s).sign().sign("support"), NEW),
    "a false signature": (lambda s: asks(s).sign("support", signature=FORGED), ""),
    "a statement of another version": (lambda s: asks(s).sign("support", says={"v": 2}), ""),
    "a signature in a row of another kind": (lambda s: as_a_refusal(joins(s)), ""),
    "one under a policy without the table": (lambda s: asks(s).under().sign("support"), "", POLICY),
    "a copied request": (lambda s: copied(s).sign("support"), NEW),
    "beside a person with no role": (joins, NEW, ROLELESS),
    "one whom only the log's policy lists": (lambda s: joins(s.under(*POLICY, AUDITOR)), "", KEYS),
    "a role outside grants": (lambda s: joins(s, A, "finance support"), NEW),
    "an admin": (lambda s: joins(s, who="support-lead"), "Support lead support support"),
    "another's key": (lambda s: joins(s, "deputy"), ""),
    "another's passkey": (lambda s: joins(s.under(*POLICY, WITH_PASSKEY), PASSKEY), ""),
    "another's enrolled key": (lambda s: late(joins(asks(s), who="other")), ""),
    "one revoked in the file": (lambda s: joins(s, "deputy"), "", [*POLICY, revoked(50, "deputy")]),
    "a revoked key": (lambda s: joins(ends(s, A)), ""),
    "no key": (lambda s: joins(s, "ssh-ed25519 AAAA"), ""),
    "a key of an unknown kind": (lambda s: joins(s, "ssh-other AAAA"), ""),
    "a key with a comment": (lambda s: joins(s, f"{line(s, A)} laptop"), ""),
    "another history": (lambda s: joins(s, header={"head": "2" * 64}), ""),
    "another log": (lambda s: joins(s, header={"log": "2" * 32}), ""),
    "another thread": (lambda s: joins(s, header={"thread": "t"}), ""),
    "a broken chain": (lambda s: joins(s.add("end", prev="2" * 64).add("end")), ""),
    "what was not signed": (lambda s: joins(s, action={"amount": 1}), ""),
    "a second key": (lambda s: joins(joins(s), B, "ops", called="Newer"), f"Newer ops {B} {A}"),
    "the same key anew": (lambda s: joins(joins(s), A, "ops"), f"New ops {A}"),
    "an older request": (lambda s: late(joins(older(s))), f"New finance {B} {A}"),
    "the same with no key left": (lambda s: late(ends(joins(older(s)), A)), f"Old finance {B}"),
    "a void one takes roles away": (lambda s: asks(joins(s, A, "finance ops"), B).sign(), NEW),
    "from the newest": (lambda s: joins(joins(joins(s, B), A, "ops"), "deputy"), f"New {B} {A}"),
    "an older void one takes none": (lambda s: joins(asks(s, B, "ops")).back(0).sign(), NEW),
    "a lost key": (lambda s: ends(joins(joins(s, B)), B), NEW),
    "the last key": (lambda s: ends(joins(s), A), "New"),
    "both keys": (lambda s: ends(ends(joins(joins(s, B)), B), A), "New"),
    "by a damaged signature": (lambda s: ends(joins(s), A, signature=FORGED), "New"),
    "by a false one": (lambda s: ends(joins(s), A, signature=s.rows[1].fields["signature"]), "New"),
    "leaving": (lambda s: ends(joins(s), leaves=True), "New"),
    "asked for before leaving": (lambda s: late(ends(asks(s), leaves=True)), ""),
    "before losing a key": (lambda s: late(ends(asks(s), B)), NEW),
    "coming back": (lambda s: joins(ends(joins(s, B, "ops"), leaves=True)), NEW),
    "a listed one": (
        lambda s: joins(s, A, "ops", DEPUTY),
        f"Finance deputy finance ops deputy {A}",
    ),
    "anew": (lambda s: joins(s, "deputy", "ops", DEPUTY), "Finance deputy finance ops deputy"),
    "with no name": (lambda s: joins(s, who=DEPUTY), f"{DEPUTY} finance deputy {A}", NAMELESS),
    "who loses that key": (lambda s: ends(joins(s, A, "ops", DEPUTY), A), LISTED),
    "and then their own": (
        lambda s: ends(ends(joins(s, A, "ops", DEPUTY), A), "deputy"),
        "Finance deputy",
    ),
    "who leaves": (lambda s: ends(s, "deputy", who=DEPUTY, leaves=True), "Finance deputy"),
    "who has all grants": (lambda s: joins(s, who=DEPUTY), f"{LISTED} {A}", ONE_GRANT),
    "an admin who was revoked": (lambda s: late(ends(ends(asks(s), "support"), B)), "", KEYS),
    "one whom you revoke later": (joins, NEW, POLICY, [*KEYS, revoked(3)]),
    "as they sign": (joins, "", POLICY, [*KEYS, revoked(2)]),
    "or in time": (lambda s: asks(s, time=at(9)).sign("support"), "", POLICY, [*KEYS, revoked(9)]),
    "whatever other rows say": (
        lambda s: asks(s).note("refused", time=at(9)).sign("support"),
        NEW,
        POLICY,
        [*KEYS, revoked(9)],
    ),
    "your admin alone": (lambda s: asks(s).sign(), "", [*POLICY, FINANCE_ADMIN]),
    "the log's admin alone": (joins, "", [*POLICY, FINANCE_ADMIN]),
    "an admin's key in a file of keys": (joins, NEW, [*POLICY, OTHER_KEY], KEYS),
    "or in another policy": (joins, "", [*POLICY, OTHER_KEY], POLICY),
    "or in one with only the table": (joins, "", [*POLICY, OTHER_KEY], [TABLE, FREE]),
    "a policy without the table": (lambda s: ends(s, "deputy", who=DEPUTY), LISTED, []),
    "keys alone": (joins, NEW, KEYS),
    "keys that list the person": (lambda s: joins(s, who=DEPUTY), LISTED, KEYS),
    "keys beside rules": (joins, "", KEYS, []),
}


@pytest.mark.parametrize("name", PEOPLE)
def test_a_change_counts_only_on_the_terms_of_the_format(keys, name):
    write, expected, *yours = PEOPLE[name]
    sheet = write(Sheet(keys, THREAD).under(*POLICY))
    who = next(row.change["approver"] for row in sheet.rows if row.request)
    texts, names = [sheet.text(*edits) for edits in yours], sorted(vars(keys))

    files = [*map(Policy.from_text, texts)] or [sheet.policy]
    policy = sheet.package_roster().under(files[0], files)
    held = [key for key in names if policy.holder(line(sheet, key)) == who]
    person = policy.approvers.get(who)
    assert " ".join([person.name, *person.roles, *held] if person else ()) == expected

    roster = sheet.export_roster()
    files = [verifier.usable(tomllib.loads(text)) for text in texts]
    policy = roster.people([*files, roster.logged[sheet.policy.digest]][0], files).versions[-1]
    signers = {key: verifier.Signer(line(sheet, key)) for key in names}
    held = [key for key in names if verifier.holds_key(policy, who, signers[key], at(59))]
    person = policy["approvers"].get(who)
    assert " ".join([person["name"], *person["roles"], *held] if person else ()) == expected


CHANGES = {
    "decided": (lambda s: ends(joins(s).decide("support"), A).decide("support"), "", POLICY),
    "called off": (lambda s: asks(s).note("notified").note("refused").note("cancelled"), ""),
    "withdrawn": (lambda s: asks(s).note("withdrawn"), ""),
    "cancelled when signed": (lambda s: joins(s).note("cancelled"), "!calls off"),
    "withdrawn when signed": (lambda s: joins(s).note("withdrawn"), "!calls off"),
    "signed again": (lambda s: with_a_new_key(joins(s).decide("support")), "!decided before"),
    "with a field erased": (lambda s: joins(s).erase("name"), ""),
    "passed": (lambda s: joins(s).decide("support").passes(), "!no gate takes"),
    "not as signed": (lambda s: asks(s, action={"amount": 1}), "!not the one that is signed"),
    "no text": (lambda s: s.ask(name="approvers:revoke", change=NO_TEXT), "!not the one that is"),
    "with no change": (lambda s: s.ask(name="approvers:enrol"), "!not the one that is signed"),
    "without the table": (lambda s: asks(s.under(), rule="large-refund"), "!not the one that is"),
    "under observe": (lambda s: joins(s.under(*POLICY, OBSERVE)), ""),
    "an admin who leaves": (lambda s: ends(s, "support", who="support-lead"), "", POLICY),
    "and signs on": (lambda s: joins(ends(s, "support", who="support-lead")), REFUSED),
    "at once": (lambda s: late(ends(asks(s), "support")), REFUSED),
    "not your admin": (joins, "outside_policy", [*POLICY, FINANCE_ADMIN]),
    "where you name none": (joins, "outside_policy", []),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_approvers_is_signed_by_an_admin_and_passes_no_gate(keys, tmp_path, name):
    write, *verdict = CHANGES[name]
    write(Sheet(keys, THREAD).under(*POLICY)).expect(tmp_path, *verdict)


def signs(sheet, minute, roster=2, key=A):
    return sheet.wait(minute - 1).ask().sign(key, approver="new", roster=roster)


# The newcomer is enrolled at minute 11 in row 2, and revoked with the deputy at minute 31 in row 4.
SIGNATURES = {
    "in between": (lambda s: signs(s, 20), "", POLICY),
    "under keys alone": (lambda s: signs(s, 20), "", KEYS),
    "in an export of one thread": (lambda s: signs(s, 20).declare(chosen=["t"]), "", POLICY),
    "without the table": (lambda s: signs(s, 20), NOT_YOURS, []),
    "by a slow clock": (lambda s: signs(s, 6), ""),
    "well before": (lambda s: signs(s, 5), REFUSED),
    "unaware of the enrolment": (lambda s: signs(s, 16, roster=0), REFUSED),
    "aware of the revocation": (lambda s: signs(s, 26, roster=4), REFUSED),
    "unaware of it": (lambda s: signs(s, 36), ""),
    "long after it": (lambda s: signs(s, 37), REFUSED),
    "after a seal of it": (lambda s: signs(s.seal(32), 33), REFUSED),
    "before that seal": (lambda s: signs(s, 33).seal(34), ""),
    "a policy without the table": (lambda s: s.under().wait(35).ask().sign("deputy"), "", POLICY),
    "yours outlasts it": (lambda s: s.under().wait(36).ask().sign("deputy"), NOT_YOURS, POLICY),
    "a seal does": (lambda s: s.under().ask().seal(32).wait(33).sign("deputy"), NOT_YOURS, POLICY),
    "unlisted": (lambda s: s.under().wait(36).ask().sign("deputy"), NOT_YOURS, UNLISTED, []),
    "an admin's key in a file of keys": (lambda s: signs(s, 20), "", [*POLICY, OTHER_KEY], KEYS),
    "a gate with that name": (lambda s: s.ask(name="approvers:x"), ""),
    "any other under observe": (lambda s: s.under(*POLICY, OBSERVE).ask(), ""),
    "a review by any role": (lambda s: s.under(ANY_ROLE).ask().sign("support"), "", [ANY_ROLE]),
    "a change that is none": (lambda s: signs(s, 20, roster=3), "!does not prove"),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_row_is_judged_with_the_changes_that_came_before_it(keys, tmp_path, name):
    write, *verdict = SIGNATURES[name]
    sheet = Sheet(keys).under(*POLICY)
    sheet.beside(THREAD, lambda s: ends(joins(s.wait(10)).wait(30), A, "deputy"))
    write(sheet).expect(tmp_path, *verdict)


@pytest.mark.parametrize("yours", [POLICY, KEYS], ids=["policy", "keys"])
def test_an_enrolled_passkey_signs_on_the_site_of_its_enrolment(keys, tmp_path, yours):
    passkey = Passkey()
    sheet = Sheet(keys).under(*POLICY).beside(THREAD, lambda s: joins(s, passkey.public))
    signs(sheet, 20, key=passkey).expect(tmp_path, "", yours)


def test_a_passkey_is_enrolled_once_under_its_id_also_where_no_site_is_named(keys):
    first, other = Passkey().public.split(), Passkey().public.split()
    sheet = joins(Sheet(keys, THREAD).under(TABLE + RULES), " ".join(first))
    joins(sheet, " ".join([*first[:2], other[2]]), who="other")
    by_export = sheet.export_roster().of({"policy": sheet.policy.digest, "roster": 4})
    for people in (sheet.package_roster().under(sheet.policy).approvers, by_export["approvers"]):
        assert ("new" in people, "other" in people) == (True, False)


@pytest.mark.parametrize(
    "void",
    [lambda s: s.sign("support", says={"time": at(1)}), lambda s: asks(s, B).sign()],
    ids=["a second approval", "one that takes no role away"],
)
def test_a_row_cannot_rely_on_an_approval_that_changed_nothing(keys, tmp_path, void):
    sheet = Sheet(keys).under(*POLICY).beside(THREAD, lambda s: void(joins(s)))
    signs(sheet, 20, roster=sheet.others[0].rows[-1].seq)
    for each in (sheet.by_package(), sheet.by_export(tmp_path)):
        assert any("does not prove" in text for _, text in each.problems)


def test_a_key_that_your_allowed_signers_gives_to_another_is_not_enrolled(keys, tmp_path):
    sheet = Sheet(keys).under(*POLICY).beside(THREAD, joins)
    folder, yours = signs(sheet, 20).export(tmp_path), tmp_path / "yours"
    for more, problems in ("", []), (f"other {line(sheet, A)}", ["t"]):
        yours.write_text(f"support-lead {keys.support.public}\n{more}")
        found = verifier.Check(folder, [verifier.read_keys(yours)], (), None)
        assert [thread for thread, *_ in found.problems] == problems


@pytest.mark.parametrize(
    ("write", "yours", "refusal"),
    [
        (lambda s: signs(s.seal(32, ["t", THREAD]), 33), [], "could not sign"),
        (lambda s: s.seal(32, ["t"]).wait(28).ask().sign(), [[revoked(32, "deputy")]], None),
        (
            lambda s: s.seal(32, ["t"]).wait(28).ask().sign("deputy"),
            [[revoked(32, "deputy")]],
            "your",
        ),
    ],
)
def test_part_of_a_seal_dates_the_threads_that_it_has(keys, tmp_path, write, yours, refusal):
    sheet = Sheet(keys).under(*POLICY).add("end").declare(chosen=["t"])
    sheet.beside(THREAD, lambda s: ends(joins(s.wait(10)).wait(30), A))
    write(sheet.beside("u", lambda s: s.add("end"))).others.pop()
    problems = sheet.by_export(tmp_path, *yours).problems
    assert [refusal in text for _, text in problems] == [True] * bool(refusal)


@pytest.mark.parametrize("damage", ['"v":1,"v":1', '"v":'])
def test_a_damaged_change_is_named_and_hides_no_other_problem(keys, tmp_path, damage):
    sheet = Sheet(keys).under(*POLICY).beside(THREAD, lambda s: s.add("end")).add("unhold")
    text = sheet.others[0].rows[0].body.replace('"v":1', damage)
    rewrite(sheet.export(tmp_path), "rows.jsonl", lambda texts: texts.__setitem__(1, text))
    assert [problem[:2] for problem in checked(tmp_path).problems] == [("t", 1), (THREAD, 1)]
    assert verifier.Roster([text], {}, LOG).approvals == []


def test_a_decision_lists_the_approvers_whom_its_request_knew(keys):
    sheet = Sheet(keys).under(*POLICY).beside(THREAD, lambda s: joins(s).decide("support"))
    told = sheet.ask().ask(roster=2).decisions()
    assert [each["could_stop"]["people"][-1]["id"] == "new" for each in told] == [False, True]
    [change] = sheet.others[0].decisions()
    assert change["status"] == "used"
