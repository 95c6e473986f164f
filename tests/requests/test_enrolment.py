"""People join and leave by an admin's signature, with no edit to the policy."""

import subprocess
import sys

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence import EvidenceError, Ledger, Policy, ReceiptRefused
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.worker import Worker
from tests.support.authenticators import ORIGIN, Passkey
from tests.support.backend import thread
from tests.support.enrolment import ENROLMENT
from tests.support.keys import RULES
from tests.support.shop import EDITABLE, request_id, revoke_lead

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


def refused(file, *args, **options):
    with pytest.raises(ReceiptRefused) as caught:
        file(*args, **options)
    return caught.value.code


def test_someone_joins_signs_and_leaves_and_their_approval_stays_valid(shop, team):
    graph = shop.refund_graph()
    first, second = (shop.ask(graph, n, thread(f"t{n}")) for n in (400, 500))
    asked = shop.ledger.enrol("newcomer", f"{team.new.public} a@example.com", roles="finance")
    assert [*map(request_id, shop.ledger.pending(approver="admin"))] == [request_id(asked)]
    assert shop.refused(graph, shop.sign(first, team.new)).code == "not_authorized"

    team.sign(asked)
    assert len(shop.ledger.pending(approver="newcomer")) == 2
    shop.approve(graph, first, team.new)
    shop.ledger.submit(shop.sign(second, team.new))
    assert len(shop.ledger.ready()) == 1

    team.revoke()
    assert shop.ledger.ready() == shop.ledger.pending(approver="newcomer") == []
    assert shop.pause(graph, None, thread("t500"))["signed_by"] == []
    assert shop.refused(graph, shop.sign(second, team.new)).code == "not_authorized"
    assert (shop.paid, shop.ledger.attention()) == ([400], [])
    assert shop.audit(team.text) == shop.audit(team.text, threads="t400") == []

    could = shop.ledger.explain(request_id(shop.ask(graph, 600, thread("later"))))["could_stop"]
    assert [person["id"] for person in could["people"]] == ["finance-deputy", "finance-lead"]
    told = shop.ledger.explain(request_id(asked))
    assert (told["outcome"], told["answered"]["signers"][0]["approver"]) == ("ran", "admin")
    assert "a@example.com" not in "".join(row.body for row in shop.ledger.rows())


@on_sqlite
def test_an_export_of_one_thread_verifies_from_the_admins_key_alone(shop, team, tmp_path):
    site = (
        f'[passkeys]\nrelying_party = "{(key := Passkey()).relying_party}"\norigins = ["{ORIGIN}"]'
    )
    team.change_policy(rules=f"{site}\n{RULES}")
    team.sign(shop.ledger.enrol("newcomer", key.public, roles=["finance"], name="New Colleague"))
    graph = shop.refund_graph()
    shop.backend.resume(graph, key.sign(payload := shop.ask(graph)))
    team.revoke()
    shop.ask(graph, 70, thread("other"))
    out = tmp_path / "one"
    assert shop.ledger.export(out, threads="t").counts["decisions"] == 1

    def check(person, key):
        (signers := tmp_path / "signers").write_text(f"{person} {key.public}\n")
        line = [sys.executable, "-I", out / "verify.py", "--keys", signers, "--strict"]
        done = subprocess.run(line, capture_output=True, text=True, timeout=60)
        alone = Policy.from_text(f'[approvers.{person}]\nkeys = ["{key.public}"]')
        assert Ledger.open(shop.backend.db, alone).verify("t").ok == (done.returncode == 0)
        return done.stdout

    assert check("admin", team.admin).startswith("OK.")
    assert "thread 't'" in check("second-admin", team.second)
    told = Ledger.open(out).explain(request_id(payload))
    assert told["answered"]["signers"][0]["name"] == "New Colleague"
    assert "New Colleague" in (out / "report.html").read_text()
    assert '"id":"newcomer"' in (out / "decisions.jsonl").read_text()


@on_sqlite
def test_only_an_admin_enrols_and_only_for_the_granted_roles(shop, team):
    asked = shop.ledger.enrol("finance-lead", team.new.public)
    assert refused(team.sign, asked, shop.keys.deputy) == "not_authorized"
    assert refused(team.sign, asked, team.new) == "not_authorized"
    for person, key, roles, cause in [
        ("newcomer", team.new, ["support"], "'support' is not in grants"),
        ("newcomer", team.new, ["admin"], "'admin' is not in grants"),
        ("newcomer", team.new, [], "at least one role"),
        ("admin", team.new, ["finance"], "has a role that is not in grants"),
        ("support-lead", team.new, ["finance"], "has a role that is not in grants"),
        ("admin-too", team.admin, ["finance"], "someone else's"),
        ("Finance-Lead", team.new, ["finance"], "spell the id"),
        ("new\ncomer", team.new, ["finance"], "invisible character"),
    ]:
        with pytest.raises(EvidenceError, match=cause):
            shop.ledger.enrol(person, key.public, roles=roles)
    team.change_policy(
        ('"Finance lead"\nroles = ["finance"', '"Finance lead"\nroles = ["admin", "finance"')
    )
    assert refused(team.sign, asked, shop.keys.lead) == "self_approval"
    assert refused(team.sign, asked) == "not_authorized"


@on_sqlite
def test_a_request_waits_once_and_ends_by_a_no_or_a_cancellation(shop, team):
    def ask(*roles):
        return shop.ledger.enrol("newcomer", team.new.public, roles=roles)

    one, two, three = ask("ops"), ask("finance"), ask("ops", "finance")
    assert request_id(ask("ops")) == request_id(one)
    with pytest.raises(EvidenceError, match="3 requests about newcomer wait"):
        shop.ledger.enrol("newcomer", team.other.public, roles="ops")
    team.sign(one, verdict="reject")
    shop.ledger.cancel(request_id(two), actor="hr", reason="Sent twice.")
    assert {refused(team.sign, each, team.second) for each in (one, two)} == {"already_decided"}
    team.change_policy(('grants = ["finance", "ops"]', 'grants = ["finance"]'))
    assert refused(team.sign, three) == "not_authorized"
    assert "newcomer" not in team.roles()
    assert [one["outcome"] for one in shop.ledger.decisions()] == ["waiting", "not_run", "not_run"]
    assert shop.audit(team.text) == []


@on_sqlite
def test_roles_follow_the_newest_request_and_a_lost_key_stays_revoked(shop, team):
    older = shop.ledger.enrol("newcomer", team.other.public, roles=["finance", "ops"])
    same = shop.ledger.enrol("newcomer", team.other.public, roles=["ops"])
    team.enrol(roles=["ops"])
    with pytest.raises(ReceiptRefused, match="a newer request has given newcomer other roles"):
        team.sign(older)
    team.sign(same)
    assert team.roles()["newcomer"] == ["ops"]
    team.enrol(roles=["finance"])
    team.revoke(key=team.new)
    graph = shop.refund_graph()
    assert shop.refused(graph, shop.sign(shop.ask(graph), team.new)).code == "not_authorized"
    shop.approve(graph, shop.waiting(), team.other)
    with pytest.raises(EvidenceError, match="this key is revoked"):
        team.enrol("someone-else")
    assert (shop.paid, shop.audit(team.text)) == ([400], [])


@on_sqlite
def test_asking_again_for_fewer_roles_does_not_give_an_outdated_request(shop, team):
    shop.ledger.enrol("newcomer", team.new.public, roles=["ops"])
    team.enrol(roles=["finance", "ops"])
    team.enrol(roles=["ops"])
    assert (team.roles()["newcomer"], shop.ledger.pending()) == (["ops"], [])


@on_sqlite
@pytest.mark.parametrize("leaves", [True, False])
def test_a_new_key_in_the_file_brings_no_enrolled_role_back(shop, team, leaves):
    team.enrol()
    team.revoke(key=None if leaves else team.new)
    entry = f'[approvers.newcomer]\nroles = ["ops"]\nkeys = ["{team.other.public}"]\n'
    team.change_policy(("[enrolment]", f"{entry}[enrolment]"))
    assert team.roles()["newcomer"] == ["ops"]


@on_sqlite
def test_someone_whose_enrolment_does_not_count_today_can_be_revoked(shop, team):
    team.enrol(by=team.second)
    team.change_policy((team.second.public, team.other.public))
    team.revoke()
    team.change_policy()
    assert "newcomer" not in team.roles()


@on_sqlite
@pytest.mark.parametrize("in_the_file", ["revoked", "replaced", "removed with its person"])
def test_leaving_reaches_a_key_that_the_file_has_dropped(shop, team, in_the_file):
    payload, lead = shop.ask(graph := shop.refund_graph()), shop.keys.lead.public
    text = team.text.replace(lead, team.other.public)
    if in_the_file == "revoked":
        text = revoke_lead(team.text, shop.keys)
    elif in_the_file == "removed with its person":
        text = text.replace("finance-lead", "successor")
    shop.backend.saver.policy = Policy.from_text(text)
    team.revoke("finance-lead")
    team.change_policy()
    assert shop.refused(graph, shop.sign(payload)).code == "not_authorized"


def test_an_admins_key_cannot_be_revoked_from_a_later_day(keys):
    entry = f'revoked = [{{ key = "{keys.lead.public}", at = 2999-01-01T00:00:00Z }}]'
    text = f'[approvers.a]\nroles = ["admin"]\n{entry}\n{ENROLMENT}'
    with pytest.raises(EvidenceError, match=r"a\.revoked: an admin's key could go on enrolling"):
        Policy.from_text(text)
    assert Policy.from_text(text.replace("2999", "2020")).enrolment


@on_sqlite
def test_a_policy_of_roles_counts_enrolments_by_the_keys_in_another_file(shop, team):
    team.enrol()
    shop.approve(graph := shop.refund_graph(), shop.ask(graph), team.new)
    line = f'keys = ["{team.admin.public}"]\n'
    assert shop.audit(team.text.replace(line, ""), f"[approvers.admin]\n{line}") == []


@on_sqlite
def test_leaving_ends_what_was_asked_before_and_reaches_the_policys_own_people(shop, team):
    graph, asked = shop.refund_graph(), shop.ledger.enrol("finance-lead", team.new.public)
    leaving = shop.ledger.revoke("finance-lead")
    team.enrol("finance-lead", team.other)
    team.sign(leaving)
    assert refused(team.sign, asked) == "not_authorized"
    payload = shop.ask(graph)
    for key in (shop.keys.lead, shop.keys.lead_spare, team.other):
        assert shop.refused(graph, shop.sign(payload, key)).code == "not_authorized"
    team.enrol("finance-lead")
    assert shop.ledger.explain(request_id(asked))["status"] == "withdrawn"
    shop.approve(graph, payload, team.new)
    assert (shop.paid, shop.audit(team.text)) == ([400], [])


@on_sqlite
def test_leaving_reaches_the_keys_that_came_while_its_request_waited(shop, team):
    lead, leaving = shop.keys.lead.public, shop.ledger.revoke("finance-lead")
    team.enrol("finance-lead")
    team.change_policy((f'"{lead}', f'"{team.other.public}", "{lead}'))
    with pytest.raises(ReceiptRefused, match="has given finance-lead another key since"):
        team.sign(leaving)
    team.change_policy()
    team.sign(leaving)
    team.change_policy((f'"{lead}', f'"{team.new.public}", "{lead}'))
    assert "finance-lead" not in team.roles()


def test_when_an_admin_leaves_their_work_stands(shop, team):
    team.enrol()
    team.revoke("finance-deputy")
    team.revoke("admin", by=team.second)
    assert refused(team.enrol, "third", team.other) == "not_authorized"
    assert team.roles().keys() == {"finance-lead", "support-lead", "second-admin", "newcomer"}
    # Taken out of the file instead, they vouch for nobody, but whom they revoked stays revoked.
    without = team.change_policy((team.admin.public, shop.keys.stranger.public))
    assert team.roles().keys().isdisjoint({"newcomer", "finance-deputy"})
    assert shop.audit(team.text, without) == []


@on_sqlite
def test_a_no_outlasts_its_signer_and_two_keys_are_one_person(shop, team):
    team.enrol()
    team.enrol(key=team.other)
    graph = shop.refund_graph()
    huge = shop.ask(graph, 20_000, thread("huge"))
    for key in (team.new, team.other):
        assert shop.ledger.submit(shop.sign(huge, key))["signed_by"] == ["newcomer"]
    shop.ledger.submit(shop.sign(shop.ask(graph), team.new, "reject"))
    team.enrol(roles=["ops"])
    team.revoke()
    assert shop.backend.resume_ready(graph)["t"]["status"] == "reject"
    assert (shop.paid, shop.audit(team.text)) == ([], [])


@on_sqlite
def test_an_enrolled_person_cannot_approve_what_they_asked_for_even_after_an_erasure(shop, team):
    team.enrol()
    graph = shop.refund_graph()
    shop.ask(graph, 400, thread(actor="newcomer"))
    erasure = shop.ledger.erase(containing="newcomer", reason="Asked for.")
    assert "1 request(s) to enrol or revoke an approver hold the text" in erasure.remaining[""]
    payload = shop.pause(graph, None)
    assert shop.refused(graph, shop.sign(payload, team.new)).code == "self_approval"
    assert shop.audit(team.text) == []


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_erasing_the_thread_and_rebuilding_change_nobodys_rights(shop, team):
    team.enrol()
    team.revoke("finance-lead")
    before = team.roles()
    assert shop.ledger.erase(thread=THREAD, reason="Routine.").threads
    assert shop.ledger.rebuild().ok
    team.enrol("third", team.other)
    assert team.roles() == before | {"third": ["finance"]}
    graph = shop.refund_graph()
    shop.approve(graph, shop.ask(graph), team.new)
    assert (shop.paid, shop.audit(team.text, redact=True)) == ([400], [])


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_encrypted_history_with_seals_erasure_and_a_new_policy_verifies(shop, team, tmp_path):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)
    shop.backend.saver = shop.backend.open(shop.backend.saver.policy, serde=serde)
    team.ledger = ledger = shop.ledger = shop.backend.saver.ledger
    first, graph = team.change_policy(EDITABLE), shop.refund_graph()
    team.enrol()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), team.new, edit={"amount": 300}))
    ledger.seal(shop.keys.stranger, tmp_path / "1")
    second = team.change_policy(EDITABLE, ('"ops"]', '"ops", "legal"]'))
    ledger.submit(shop.sign(shop.ask(graph, 500, thread("void")), team.new))
    team.revoke()
    team.enrol("successor", team.other)
    shop.approve(graph, shop.pause(graph, None, thread("void")), team.other)
    ledger.erase(containing="newcomer", reason="Asked for.")
    ledger.erase(thread="t", personal=True, reason="Asked for.")
    assert ledger.rebuild().ok
    ledger.seal(shop.keys.stranger, tmp_path / "2")
    report = ledger.verify(seal=[tmp_path / "1", tmp_path / "2"])
    assert (shop.paid, report.problems, report.findings) == ([300, 500], [], [])
    assert shop.audit(first, second) == []
    _, export = team.check(second, threads="void", redact=True)
    assert (export.problems, [one.code for one in export.findings]) == ([], ["partial_export"])


@on_sqlite
def test_the_admins_are_told_and_no_worker_or_backtest_takes_it_for_an_action(shop, team):
    told, graph = [], shop.refund_graph()
    asked = shop.ledger.enrol("newcomer", team.new.public, roles="ops")
    with pytest.warns(RuntimeWarning, match="observe is on"):
        observing = team.change_policy(("personal =", "observe = true\npersonal ="))
    Worker(graph, notify={"admin": [told.append]}).run_once()
    assert [(event["type"], event["name"]) for event in told] == [("waiting", "approvers:enrol")]
    assert request_id(shop.ledger.revoke("finance-lead")) in map(request_id, shop.ledger.pending())
    team.change_policy(('["admin"]', '["it"]'))
    assert (Worker(graph).run_once(), shop.ledger.attention()) == ({}, [])
    assert refused(team.sign, asked) == "not_authorized"
    assert shop.ledger.backtest(Policy.from_text(team.text))["actions"] == 0
    assert shop.audit(team.text, observing) == []


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('roles = ["admin"]\ngrants', "grants", "whose signature enrols"),
        ('grants = ["finance", "ops"]', "", "roles that can be given"),
        ('roles = ["admin"]\ngrants', 'roles = ["admn"]\ngrants', "did you mean 'admin'"),
        ('"ops"]', '"admin"]', "only this file can give it"),
        ("grants", "grant", "did you mean 'grants'"),
        ('"r"', '"[enrolment]"', "gives this name"),
        ('["ops"]', '["opps"]', "did you mean 'ops'"),
    ],
)
def test_a_slip_in_the_table_is_named(keys, old, new, cause):
    admin = f'[approvers.a]\nroles = ["admin"]\nkeys = ["{keys.lead.public}"]\n'
    rule = '[[rules]]\nname = "r"\naction = "x"\nband = "halt"\nroles = ["ops"]\nquorum = 3'
    policy = Policy.from_text(text := admin + ENROLMENT + rule)
    assert (policy.warnings, Policy.from_document(policy.document)) == ((), policy)
    with pytest.raises(EvidenceError, match=cause):
        Policy.from_text(text.replace(old, new))


def test_no_graph_can_use_the_approvers_thread(shop, team):
    asked = shop.ledger.enrol("newcomer", team.new.public, roles="finance")
    graph, backend = shop.refund_graph(), shop.backend
    for use in (
        lambda: backend.invoke(graph, {"amount": 5}, thread(THREAD)),
        lambda: backend.call(graph, "update_state", thread(THREAD), {"amount": 5}),
        lambda: backend.call(backend.saver, "delete_thread", THREAD),
    ):
        with pytest.raises(EvidenceError, match="use another thread_id"):
            use()
    assert (shop.paid, [*map(request_id, shop.ledger.pending())]) == ([], [request_id(asked)])


@on_sqlite
def test_the_report_says_that_an_enrolment_took_effect(shop, team, tmp_path):
    team.enrol()
    shop.ledger.export(tmp_path / "out")
    report = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert ("took effect</td>" in report, ">ran</td>" in report) == (True, False)
