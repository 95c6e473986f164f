"""Enrolments that someone with INSERT makes up, against the live gate and both verifiers."""

import json

import pytest

from langgraph_evidence import EvidenceError, Ledger, Policy, ReceiptRefused, sign
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.roster import NO_ADMIN, THREAD, Enrol, Revoke
from langgraph_evidence.export import checking
from langgraph_evidence.record.canonical import new_id, timestamp
from langgraph_evidence.record.rows import embed
from langgraph_evidence.render import statuses
from langgraph_evidence.store import roster
from tests.support.backend import thread
from tests.support.enrolment import ENROLMENT, file
from tests.support.exports import relist, rewrite
from tests.support.graphs import drop_triggers
from tests.support.shop import LOOSER, Effects, Shop, request_id

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def shop(backend, keys, tmp_path):
    """Unlike the usual one, it need not verify in the end."""
    return Shop(backend, keys, Effects(tmp_path / "effects"))


def wish(team, **changes):
    usual = {"approver": "thief", "name": "T", "roles": ["finance"], "key": team.new.public}
    return Enrol(**usual | changes)


def own_policy(team):
    return Policy.from_text(team.text.replace(team.admin.public, team.other.public))


def wider(team):
    return Policy.from_text(team.text.replace('"ops"]', '"ops", "support"]'))


def swapped(team):
    return {"change": embed(wish(team).model_dump(mode="json"))}


FORGERIES = {
    "no signature": lambda t: t.forge(wish(t)),
    "signed with the new key": lambda t: t.forge(wish(t), t.new, "thief"),
    "signed by someone who is no admin": lambda t: t.forge(
        wish(t), t.shop.keys.lead, "finance-lead"
    ),
    "signed by an admin of a made-up policy": lambda t: t.forge(
        wish(t), t.other, policy=own_policy(t)
    ),
    "another key than the admin saw": lambda t: t.forge(
        wish(t, key=t.other.public), t.admin, **swapped(t)
    ),
    "signed for another log": lambda t: t.forge(wish(t), t.admin, header={"log": new_id()}),
    "signed for another thread": lambda t: t.forge(wish(t), t.admin, header={"thread": "t"}),
    "signed by a revoked admin": lambda t: (
        t.revoke("admin", by=t.second),
        t.forge(wish(t), t.admin),
    ),
}
VOID = {
    "a role outside grants": lambda t: t.forge(
        wish(t, roles=["support"]), t.admin, policy=wider(t)
    ),
    "a key for someone with such a role": lambda t: t.forge(
        wish(t, approver="support-lead"), t.admin, policy=wider(t)
    ),
    "a key for the admin who signs": lambda t: t.forge(wish(t, approver="admin"), t.admin),
    "a key that is someone else's": lambda t: (
        t.enrol("owner", roles=["ops"]),
        t.forge(wish(t), t.admin),
    ),
    "a revoked key": lambda t: (t.enrol("thief"), t.revoke("thief"), t.forge(wish(t), t.admin)),
}


def pay_anyway(team, payload, by, policy, key=None, **fields):
    """The rows of a gate that takes the key."""

    def work(txn):
        file(txn, team.shop.sign(payload, key or team.new), by, policy, "refund", **fields)
        fields["policy"] = policy.digest
        txn.append(
            "decision", "refund", request_id(payload), verdict="approve", approvers=[by], **fields
        )
        txn.append("pass", "refund", request_id(payload), attempt=1, **fields)
        yield from ()

    team.write(payload["request"]["thread"], work)


def places(report):
    return {problem.thread for problem in report.problems}


@pytest.mark.parametrize("name", FORGERIES | VOID)
def test_it_opens_no_gate_and_no_payment_on_it_verifies(shop, team, name):
    text = team.change_policy(
        (
            '["finance"]\n\n[[rules]]\nname = "payment"',
            '["finance", "support", "admin"]\n\n[[rules]]\nname = "payment"',
        )
    )
    team.text, graph = text, shop.refund_graph()
    payload = shop.ask(graph)
    (FORGERIES | VOID)[name](team)
    assert shop.refused(graph, shop.sign(payload, team.new)).code == "not_authorized"
    database, export = team.check()
    assert places(database) == places(export)
    assert places(database) == {THREAD} or name in VOID

    [last] = [row for row in shop.ledger.rows(THREAD) if row.kind in ("request", "receipt")][-1:]
    [by] = [row.change["approver"] for row in shop.rows("request", THREAD)][-1:]
    policy = shop.ledger._session.read(roster.logged(last.policy))
    pay_anyway(team, payload, by, policy, roster=policy.roster)
    for report in team.check(threads="t"):
        assert "t" in places(report) | {finding.thread for finding in report.findings}
    assert shop.paid == []


def test_an_admin_is_stopped_from_signing_a_request_whose_row_says_something_else(shop, team):
    payload = shop.ledger.enrol("newcomer", team.other.public, roles="ops")
    drop_triggers(shop.backend)
    swap = f"replace(body, '{team.other.public}', '{team.new.public}')"
    shop.backend.sql(f"UPDATE evidence_rows SET body = {swap}")
    with pytest.raises(ReceiptRefused, match="does not hold what it shows"):
        team.sign(payload)


def test_a_revocation_that_nobody_signed_takes_nothing_away(shop, team):
    team.forge(Revoke(approver="finance-lead", keys=[shop.keys.lead.public], leaves=True))
    graph = shop.refund_graph()
    shop.approve(graph, shop.ask(graph))
    assert shop.paid == [400]
    assert [places(report) for report in team.check()] == [{THREAD}] * 2


@pytest.mark.parametrize("claim", ["before the revocation", "no enrolment at all"])
def test_a_row_cannot_go_by_an_older_list_of_approvers(shop, team, let_pass, claim):
    payload = shop.ask(shop.refund_graph())
    team.enrol()
    team.revoke("finance-lead")
    let_pass(seconds=301)
    if claim == "before the revocation":
        policy, fields = Policy.from_text(team.text), {"roster": 2}
    else:
        policy, fields = Policy.from_text(shop.keys.policy_text()), {}
    pay_anyway(team, payload, "finance-lead", policy, shop.keys.lead, **fields)
    assert [places(report) for report in team.check(threads="t")] == [{"t"}] * 2


def test_a_signature_cannot_rest_on_an_enrolment_that_came_later(shop, team, let_pass):
    pay_anyway(
        team, shop.ask(shop.refund_graph()), "newcomer", Policy.from_text(team.text), roster=2
    )
    let_pass(seconds=301)
    team.enrol()
    assert [places(report) for report in team.check()] == [{"t"}] * 2


def test_an_admins_key_that_one_of_your_policies_revokes_enrols_nobody_afterwards(shop, team):
    entry = f'revoked = [{{ key = "{team.admin.public}", at = {timestamp()} }}]'
    revoking = team.text.replace(f'keys = ["{team.admin.public}"]', entry)
    team.enrol()
    graph = shop.refund_graph()
    shop.approve(graph, shop.ask(graph), team.new)
    assert [places(report) for report in team.check(team.text, revoking)] == [{"t", THREAD}] * 2


def test_a_revocation_cannot_be_dropped_from_under_a_later_row_or_a_seal(shop, team, tmp_path):
    team.revoke("finance-deputy")
    shop.ask(shop.refund_graph())
    shop.ledger.seal(shop.keys.stranger, seal := tmp_path / "seal")
    drop_triggers(shop.backend)
    for table in ("rows", "values", "requests", "threads"):
        shop.backend.sql(f"DELETE FROM evidence_{table} WHERE thread_id = '{THREAD}'")
    shop.ledger.export(tmp_path / "out", threads="t")
    export = checking.check(tmp_path / "out", (), [str(seal)])
    assert places(export) - {""} == places(shop.ledger.verify(seal=seal)) - {""} == {"t", THREAD}


def leaver(team):
    lead = Policy.from_text(team.text).approvers["finance-lead"]
    return Revoke(approver="finance-lead", keys=lead.all_keys, leaves=True)


def insert(shop, seq, row, **columns):
    given = {"kind": row.kind, "request": row.request, "body": row.body} | columns
    values = f"'{THREAD}', {seq}, '{given['kind']}', '', NULL, '{given['request']}'"
    shop.backend.sql(f"INSERT INTO evidence_rows VALUES ({values}, '{given['body']}')")


@pytest.mark.parametrize(
    "trick", ["an older receipt again", "a twin before it", "text for a number"]
)
def test_no_inserted_row_undoes_a_revocation(shop, team, trick):
    team.enrol()
    payload = shop.ask(graph := shop.refund_graph())
    revoked = request_id(team.revoke("finance-lead"))
    _, receipt, *_, last = shop.ledger.rows(THREAD)
    if trick == "a twin before it":  # It gives the revocation's id to another digest.
        team.forge(wish(team), header={"id": revoked}, decided=False)
        twin = shop.rows("request", THREAD)[-1]
        insert(shop, 0.5, twin, body=twin.body.replace(twin.request, revoked))
        insert(shop, last.seq + 2, receipt, body=receipt.body + " ")
    else:
        insert(shop, last.seq + 1 if trick == "an older receipt again" else "'x'", receipt)
    assert shop.refused(graph, shop.sign(payload)).code == "not_authorized"


@pytest.mark.parametrize("flaw", ["log", "rule"])
def test_an_admin_is_not_handed_a_planted_revocation(shop, team, flaw):
    rule = Policy.from_text(team.text).match("refund", {"amount": 400})
    header = {"log": new_id()} if flaw == "log" else {"rule": rule}
    team.forge(leaver(team), header=header, decided=False)
    team.revoke("finance-lead")
    assert "finance-lead" not in team.roles()


def test_a_revocation_that_gates_would_not_count_is_not_called_filed(shop, team):
    receipt = sign(shop.ledger.revoke("finance-lead"), team.admin, reason="Has left.")

    def doctored(txn):
        file(txn, receipt, "admin", txn.policy)
        yield from ()

    team.ledger._session.write(THREAD, doctored)
    drop_triggers(shop.backend)  # Only to spare the test writing the row by hand.
    shop.backend.sql("UPDATE evidence_rows SET kind = 'refused' WHERE kind = 'receipt'")
    with pytest.raises(EvidenceError, match="no gate would count"):
        shop.ledger.submit(receipt)


def held_back(team, receipt, by="admin", policy=None, decided=False):
    """Append an admin's true receipt, with the unsigned fields of the appender's choice."""

    def work(txn):
        file(txn, receipt, by, policy or txn.policy)
        if decided:
            said = receipt["statement"]
            fields = {"verdict": said["verdict"], "approvers": [by]}
            txn.append("decision", None, said["request"], policy=policy.digest, **fields)
        yield from ()

    team.write(THREAD, work)


def refuses(shop, key):
    payload = shop.ask(graph := shop.refund_graph())
    return shop.refused(graph, shop.sign(payload, key)).code == "not_authorized"


@pytest.mark.parametrize("change", ["revocation", "fewer roles"])
def test_what_takes_away_counts_whichever_policy_its_row_names(shop, team, change):
    team.enrol()
    payload = shop.ask(shop.refund_graph(), config=thread("earlier"))
    if change == "revocation":
        asked = shop.ledger.revoke("newcomer")
    else:
        asked = shop.ledger.enrol("newcomer", team.new.public, roles=["ops"])
    plain = Policy.from_text(team.text.replace(ENROLMENT, ""))
    held_back(team, sign(asked, team.admin, reason="Moved."), policy=plain, decided=True)
    assert refuses(shop, team.new)

    pay_anyway(team, payload, "newcomer", policy := in_force(team), roster=policy.roster)
    assert all("earlier" in places(report) for report in team.check())


def test_a_request_that_hides_its_change_from_the_gates_does_not_verify(shop, team):
    lookalike = '[[rules]]\nname = "[enrolment]"\naction = "approvers:*"\nband = "halt"\n'
    other = Policy.from_text(team.text.replace(ENROLMENT, f'{lookalike}roles = ["admin"]\n'))
    team.forge(leaver(team), team.admin, policy=other, change=None)
    assert [places(report) for report in team.check()] == [{THREAD}] * 2


@pytest.mark.parametrize("approval", ["before", "after"])
@pytest.mark.parametrize("table", ["in the file", "out of it"])
def test_a_rejected_enrolment_never_counts(shop, team, approval, table):
    asked = shop.ledger.enrol("newcomer", team.new.public, roles=["finance"])
    receipt = sign(asked, team.admin, reason="As asked by HR.")
    if approval == "before":  # Under a name for which the request does not count it.
        held_back(team, receipt, by="nobody")
    if table == "out of it":
        team.change_policy((ENROLMENT, ""))
    team.sign(asked, team.second, "reject")
    team.change_policy()
    if approval == "after":
        held_back(team, receipt)
    assert refuses(shop, team.new)


def test_an_enrolment_cannot_be_moved_behind_its_persons_leaving(shop, team):
    team.enrol()
    *_, last = shop.ledger.rows(THREAD)
    team.revoke()
    spare = wish(team, approver="newcomer", key=team.other.public)
    team.forge(spare, team.admin, header={"head": last.hash})
    assert refuses(shop, team.other)


def test_a_row_that_is_spelt_to_escape_a_search_does_not_verify(shop, team):
    receipt = sign(shop.ledger.revoke("finance-lead"), team.admin, reason="Has left.")
    held_back(team, receipt)
    drop_triggers(shop.backend)  # It is the last row, so no link breaks.
    spelling = f'"thread":"{THREAD}"'
    for other in (f'"thread": "{THREAD}"', spelling.replace("~", "\\u007e")):
        change = f"body = replace(body, '{spelling}', '{other}') WHERE kind = 'receipt'"
        shop.backend.sql(f"UPDATE evidence_rows SET {change}")
        for report in team.check():
            assert ["spaced or escaped" in one.message for one in report.problems] == [True]
        spelling = other


@pytest.mark.parametrize("revoked", ["finance-lead", "admin"])
def test_a_revocation_that_nobody_could_sign_counts_and_lifts_no_rejection(shop, team, revoked):
    team.enrol()
    payload = shop.ask(graph := shop.refund_graph(), 80)
    shop.ledger.submit(shop.sign(payload, verdict="reject"))
    keys = Policy.from_text(team.text).approvers[revoked].all_keys
    team.forge(Revoke(approver=revoked, keys=keys, leaves=True), team.other)
    [person] = [one for one in shop.ledger.approvers() if one["id"] == revoked]
    assert (person["keys"], person["changes"][-1]["by"]) == ([], NO_ADMIN)
    team.text = team.change_policy(LOOSER)
    shop.backend.invoke(graph, None)
    assert (shop.paid, [each.verdict for each in shop.decisions]) == ([], ["reject"])
    assert [places(report) for report in team.check()] == [{THREAD}] * 2


def test_a_gap_that_is_filled_after_a_rejection_does_not_lift_it(shop, team):
    payload = shop.ask(graph := shop.refund_graph(), 80)
    team.enrol()
    *_, last = shop.ledger.rows(THREAD)
    made_up = Policy.from_text(team.text.replace(team.second.public, team.other.public))
    for person, keys in ("finance-lead", leaver(team).keys), ("nobody", ()):
        team.forge(Revoke(approver=person, keys=keys, leaves=True), team.other, policy=made_up)
    slipped = [*shop.ledger.rows(THREAD)][last.seq : last.seq + 3]
    drop_triggers(shop.backend)  # Only to spare the test writing the rows by hand.
    gap = f"thread_id = '{THREAD}' AND seq BETWEEN {last.seq + 1} AND {last.seq + 3}"
    shop.backend.sql(f"DELETE FROM evidence_rows WHERE {gap}")
    roster.now.__self__._kept.clear()  # As in a process that starts now.
    with pytest.raises(EvidenceError, match="not numbered one by one"):
        shop.backend.open(shop.backend.saver.policy).ledger.revoke("newcomer")
    shop.ledger.submit(shop.sign(payload, verdict="reject"))

    for row in slipped:
        insert(shop, row.seq, row)
    roster.now.__self__._kept.clear()
    assert "finance-lead" not in team.roles()
    team.change_policy(LOOSER)
    shop.backend.invoke(graph, None)
    assert (shop.paid, [each.verdict for each in shop.decisions]) == ([], ["reject"])


def promote(team):
    """The policy file makes the holder of the key `other` an admin."""
    team.text = team.change_policy((team.second.public, team.other.public))


def plant(team, payload, verdict):
    def work(txn):
        file(txn, sign(payload, team.other, verdict=verdict, reason="Mine."), "admin", txn.policy)
        yield from ()

    team.write(THREAD, work)


def test_an_approval_that_a_planted_rejection_voids_is_not_called_filed(shop, team):
    asked = shop.ledger.enrol("newcomer", team.new.public, roles=["ops"])
    plant(team, asked, "reject")
    with pytest.raises(EvidenceError, match="no gate would count"):
        team.sign(asked)


def test_a_planted_approval_does_not_wake_and_lift_a_rejection(shop, team):
    asked = shop.ledger.enrol("thief", team.new.public, roles=["finance"])
    plant(team, asked, "approve")
    team.sign(asked, verdict="reject")
    promote(team)
    assert "thief" not in team.roles()


def test_whether_a_revocation_counts_does_not_depend_on_who_is_enrolled(shop, team):
    """Leaving ends the forger's key only for as long as its enrolment counts."""
    team.enrol("forger", team.other, by=team.second)
    for person, keys in ("forger", []), ("admin", [team.admin.public]):
        made_up = Policy.from_text(team.text.replace(team.second.public, team.other.public))
        team.forge(Revoke(approver=person, keys=keys, leaves=True), team.other, policy=made_up)
    before = "admin" in team.roles()
    team.text = team.change_policy((team.second.public, team.new.public))
    assert ("admin" in team.roles()) == before


@pytest.mark.parametrize("change", ["its admin is removed", "the file revokes its key"])
def test_a_role_that_was_taken_away_does_not_come_back_with_an_edit_of_the_file(shop, team, change):
    team.enrol()
    team.enrol(key=team.other, roles=["ops"], by=team.second)
    edit = (team.second.public, shop.keys.stranger.public)
    if change == "the file revokes its key":
        lost = f'revoked = [{{ key = "{team.other.public}", at = {timestamp()} }}]'
        edit = ("[enrolment]", f'[approvers.newcomer]\nroles = ["ops"]\n{lost}\n[enrolment]')
    team.text = team.change_policy(edit)
    payload = shop.ask(graph := shop.refund_graph())
    assert "finance" not in team.roles()["newcomer"]
    assert shop.refused(graph, shop.sign(payload, team.new)).code == "not_authorized"
    assert not any("t" in places(report) for report in team.check())

    policy = shop.ledger._session.read(roster.current(Policy.from_text(team.text)))
    pay_anyway(team, payload, "newcomer", policy, roster=policy.roster)
    assert all("t" in places(report) for report in team.check(threads="t"))


def test_a_void_enrolment_does_not_outdate_one_that_takes_a_role_away(shop, team):
    team.enrol(roles=["finance", "ops"])
    fewer = shop.ledger.enrol("newcomer", team.new.public, roles=["ops"])
    both = wish(team, approver="newcomer", roles=["finance", "ops"])
    team.forge(both, team.other, policy=own_policy(team))
    held_back(team, sign(fewer, team.admin, reason="As asked by HR."))
    assert team.roles()["newcomer"] == ["ops"]


def test_a_signature_that_was_held_back_brings_no_role_back_once_a_newer_one_is_void(shop, team):
    team.enrol(roles=["ops"])
    more = shop.ledger.enrol("newcomer", team.new.public, roles=["finance", "ops"])
    team.enrol(key=team.other, roles=["ops"], by=team.second)
    held_back(team, sign(more, team.admin, reason="As asked by HR."))
    team.change_policy((team.second.public, shop.keys.stranger.public))
    assert team.roles()["newcomer"] == ["ops"]


def test_a_signature_that_was_held_back_brings_no_role_back_once_the_last_key_is_lost(shop, team):
    more = shop.ledger.enrol("newcomer", team.new.public, roles=["finance", "ops"])
    receipt = sign(more, team.admin, reason="As asked by HR.")
    team.enrol(key=team.other, roles=["ops"])
    team.revoke(key=team.other)
    held_back(team, receipt, policy=Policy.from_text(team.text), decided=True)
    payload = shop.ask(graph := shop.refund_graph())
    assert shop.refused(graph, shop.sign(payload, team.new)).code == "not_authorized"
    assert (team.roles()["newcomer"], shop.paid) == (["ops"], [])
    assert [places(report) for report in team.check()] == [{THREAD}] * 2

    pay_anyway(team, payload, "newcomer", policy := in_force(team), roster=policy.roster)
    assert all("t" in places(report) for report in team.check(threads="t"))


@pytest.mark.parametrize("damage", ["in the middle", "at the end"])
def test_a_check_of_one_thread_includes_the_approvers(shop, team, tmp_path, damage):
    team.revoke("finance-lead")
    if damage == "in the middle":
        team.enrol()
    shop.ledger.seal(shop.keys.stranger, seal := tmp_path / "seal")
    drop_triggers(shop.backend)
    shop.backend.sql("DELETE FROM evidence_rows WHERE seq IN (2, 3)")
    shop.ledger.rebuild()
    roster.now.__self__._kept.clear()  # As in a process that starts now.
    shop.approve(graph := shop.refund_graph(), shop.ask(graph))
    held = {"seal": seal} if damage == "at the end" else {}
    assert places(shop.ledger.verify("t", **held)) == {THREAD}


def test_a_check_of_one_thread_of_an_export_includes_the_approvers(shop, team, tmp_path):
    shop.ask(shop.refund_graph())
    team.forge(wish(team))
    shop.ledger.export(tmp_path / "out")
    assert places(Ledger.open(tmp_path / "out").verify("t")) == {THREAD}


def test_a_check_of_one_thread_takes_no_approvers_from_another_threads_lines(shop, team, tmp_path):
    for name in ("a", "t"):
        shop.ask(shop.refund_graph(), config=thread(name))
    team.enrol()
    shop.ledger.export(out := tmp_path / "out")
    own = [row.body for row in shop.ledger.rows(THREAD)]
    rewrite(out, "rows.jsonl", lambda texts: texts.insert(1, own[0]))
    relist(out, 0, rows=len([*shop.ledger.rows("a")]) + 1)
    with pytest.raises(EvidenceError, match=r"rows\.jsonl"):
        Ledger.open(out).verify("t")


def test_a_planted_policy_does_not_make_a_revocation_end_a_colleagues_key(shop, team):
    planted = Policy.from_text(team.text.replace(shop.keys.deputy.public, team.new.public))
    shop.backend.sql(
        f"INSERT INTO evidence_policies VALUES ('{planted.digest}', '{planted.document}')"
    )
    leaving = shop.ledger.revoke("finance-deputy")
    team.enrol()
    with pytest.raises(ReceiptRefused, match="one of its keys is now newcomer's"):
        team.sign(leaving)
    team.revoke("finance-deputy")
    assert team.roles().keys() & {"newcomer", "finance-deputy"} == {"newcomer"}


def test_a_revocation_names_an_enrolled_key_that_the_file_has_given_to_another(shop, team):
    team.enrol()
    team.enrol(key=team.other)
    team.change_policy((shop.keys.deputy.public, team.new.public))
    leaving = shop.ledger.revoke("newcomer")
    assert len(leaving["request"]["action"]["keys"]) == 2
    team.sign(leaving)
    assert not team.roles().keys() & {"newcomer", "finance-deputy"}


@pytest.mark.parametrize("decided", [False, True])
@pytest.mark.parametrize("ending", ["withdrawn", "cancelled"])
def test_an_enrolment_that_counts_cannot_be_called_off_by_a_row(shop, team, ending, decided):
    asked = shop.ledger.enrol("newcomer", team.new.public, roles=["finance"])
    team.sign(asked) if decided else held_back(team, sign(asked, team.admin, reason="As asked."))

    def call_off(txn):
        said = {"why": "taken back"} if ending == "withdrawn" else {"reason": txn.value("No.")}
        txn.append(ending, None, request_id(asked), **said)
        yield from ()

    team.write(THREAD, call_off)
    assert "newcomer" in team.roles()
    for report in team.check():
        assert [(each.thread, each.seq) for each in report.problems] == [(THREAD, 3 + decided)]


@pytest.mark.parametrize("row_kind", ["request", "receipt", "decision"])
def test_no_malformed_row_among_the_approvers_stops_a_gate_or_a_check(shop, team, row_kind):
    team.enrol()
    [real], [receipt] = shop.rows(row_kind, THREAD), shop.rows("receipt", THREAD)
    bodies = [{k: v for k, v in real.fields.items() if k != key} for key in real.fields]
    bodies += [real.fields | {key: [7]} for key in real.fields]
    for seq, fields in enumerate([*bodies, [], {"kind": row_kind}], 4):
        insert(shop, seq, real, body=json.dumps(fields))
    insert(shop, seq + 1, receipt)
    graph = shop.refund_graph()
    shop.approve(graph, shop.ask(graph), team.new)
    assert shop.paid == [400]
    assert THREAD in places(shop.ledger.verify(policies=[Policy.from_text(team.text)]))


def test_the_file_can_end_an_enrolment_that_was_cancelled(shop, team):
    asked = shop.ledger.enrol("newcomer", team.new.public, roles=["finance"])
    shop.ledger.cancel(request_id(asked), actor="admin", reason="Not wanted.")
    held_back(team, sign(asked, team.admin, reason="As asked by HR."))
    lost = f'revoked = [{{ key = "{team.new.public}", at = {timestamp()} }}]'
    team.change_policy(("[enrolment]", f"[approvers.newcomer]\n{lost}\n[enrolment]"))
    assert refuses(shop, team.new)


def test_an_earlier_policy_of_yours_makes_nobody_an_admin(shop, team):
    made_up = team.text.replace(
        '[enrolment]\nroles = ["admin"]', '[enrolment]\nroles = ["support"]'
    )
    team.forge(leaver(team), shop.keys.support, "support-lead", Policy.from_text(made_up))
    assert shop.audit(shop.keys.policy_text(), team.text) == ["outside_policy"]


@pytest.mark.parametrize("given", ["keys", "keys and a policy"])
def test_the_logs_own_enrolment_gives_no_key_to_someone_in_your_files(shop, team, let_pass, given):
    real, keys = shop.keys.policy_text(), shop.keys
    finance_enrols = '[enrolment]\nroles = ["finance"]\ngrants = ["support"]\n'
    made_up = Policy.from_text(keys.policy_text(finance_enrols))
    person = "support-lead" if given == "keys" else "thief"
    team.forge(wish(team, approver=person, roles=["support"]), keys.lead, "finance-lead", made_up)
    let_pass(seconds=301)
    entry = f'[approvers.{person}]\nroles = ["finance"]\nkeys = ["{team.new.public}"]\n'
    rule = '[[rules]]\nname = "any"\naction = "refund"\nband = "halt"\nroles = ["finance"]\n'
    shop.backend.saver.policy = Policy.from_text(entry + rule)
    shop.approve(graph := shop.refund_graph(), shop.ask(graph), team.new)
    yours = [keys.policy_text(""), real][: 1 + (given != "keys")]
    assert [places(report) for report in team.check(*yours)] == [{"t"}] * 2


@pytest.mark.parametrize("change", ["revocation", "fewer roles"])
@pytest.mark.parametrize("trick", ["the clock is set back", "the change is dated ahead"])
def test_a_seal_puts_a_change_before_all_that_it_lacks(shop, team, let_pass, trick, change):
    team.enrol()
    payload, before = shop.ask(shop.refund_graph()), in_force(team)
    if change == "revocation":
        asked = shop.ledger.revoke("newcomer")
    else:
        asked = shop.ledger.enrol("newcomer", team.new.public, roles=["ops"])
    receipt = sign(asked, team.admin, reason="Moved.")
    let_pass(days=300 * (trick == "the change is dated ahead"))
    held_back(team, receipt, policy=before, decided=True)
    let_pass(days=0)
    shop.ledger.seal(shop.keys.stranger, seal := team.folder / "seal")
    let_pass(seconds=-2 * (trick == "the clock is set back"))
    pay_anyway(team, payload, "newcomer", before, roster=before.roster)
    shop.ledger.export(out := team.folder / "out")
    assert shop.ledger.verify().ok
    assert places(shop.ledger.verify(seal=seal)) == {"t"}
    assert places(checking.check(out, [before.as_written], [str(seal)])) == {"t"}


@pytest.mark.parametrize("verdict", ["approve", "reject"])
def test_a_key_that_one_of_your_policies_enrols_gets_no_role_from_another(
    shop, team, let_pass, verdict
):
    let_pass(minutes=-10)
    team.enrol("director", roles=["ops"])
    let_pass(minutes=0)
    entry = f'[approvers.director]\nroles = ["director"]\nkeys = ["{team.other.public}"]\n'
    wire = '[[rules]]\nname = "wire"\naction = "wire"\nband = "halt"\nroles = ["director"]\n'
    today = team.text.replace("[enrolment]", f"{entry}[enrolment]") + wire
    shop.backend.saver.policy = Policy.from_text(today.replace(team.other.public, team.new.public))
    payload = shop.ask(graph := shop.refund_graph(name="wire"))
    shop.backend.resume(graph, shop.sign(payload, team.new, verdict))
    keys = f'[approvers.admin]\nkeys = ["{team.admin.public}"]\n'
    for report in team.check(team.text, today, keys):
        assert "t" in places(report) | {finding.thread for finding in report.findings}


def test_a_revocation_counts_after_its_person_has_left_the_file(shop, team, let_pass):
    payload, first = shop.ask(shop.refund_graph()), shop.keys.policy_text()
    team.revoke("finance-deputy")
    let_pass(hours=10)
    pay_anyway(team, payload, "finance-deputy", Policy.from_text(first), shop.keys.deputy)
    today = team.text.replace(shop.keys.deputy.public, team.other.public)
    assert [places(report) for report in team.check(first, today)] == [{"t"}] * 2


def test_a_row_that_is_stored_as_bytes_is_named(shop, team):
    asked = request_id(shop.ledger.revoke("finance-lead"))
    copy = "thread_id, 2, kind, time, node, request, CAST(body AS BLOB)"
    shop.backend.sql(f"INSERT INTO evidence_rows SELECT {copy} FROM evidence_rows")
    with pytest.raises(EvidenceError, match=r"row 2 .* is not a row any more"):
        shop.ledger.explain(asked)


def in_force(team):
    return team.ledger._session.read(roster.current(Policy.from_text(team.text)))


@pytest.mark.parametrize("key", ["new", "other"])
def test_an_enrolment_whose_admin_was_removed_is_not_called_revoked_or_in_effect(shop, team, key):
    team.enrol()
    asked = shop.ledger.enrol("newcomer", getattr(team, key).public, roles=["ops"])
    team.sign(asked, team.second)
    team.text = team.change_policy((team.second.public, shop.keys.stranger.public))
    case = Case.of([row for row in shop.ledger.rows(THREAD) if row.request == request_id(asked)])
    said = str(statuses.change_outcome(case, in_force(team)))
    assert ("no longer in effect" in said, "revoked" in said) == (True, False)
