"""Random enrolments and revocations, honest and planted, each judged under several policies.

Whatever the order and whoever files them, what an admin took away must stay away, and only an
admin's signature may give anything.
"""

import random
from contextlib import suppress

import pytest

from langgraph_evidence import EvidenceError, Policy, sign
from langgraph_evidence.approval.approver import Approver
from langgraph_evidence.approval.roster import THREAD, Roster
from langgraph_evidence.record.canonical import parse
from langgraph_evidence.verify import standalone
from tests.support.enrolment import ENROLMENT, Team, file
from tests.support.keys import Key
from tests.support.shop import Shop

PEOPLE, ROLES = ("x", "y"), (["finance"], ["ops"], ["finance", "ops"])


def policies(team, keys):
    text = team.text
    texts = [
        text,
        text.replace(team.second.public, team.new.public),
        text.replace(team.admin.public, team.other.public),
        text.replace(', "ops"]', "]"),
        text.replace(ENROLMENT, ""),
        f'{text}[approvers.x]\nroles = ["ops"]\nkeys = ["{keys[0].public}"]\n',
        f'{text}[approvers.y]\nroles = ["support"]\nkeys = ["{keys[1].public}"]\n',
    ]
    return [*map(Policy.from_text, texts)]


def play(team, keys, files, chance):
    """Returns each request that was answered, with the verdict and the key, in order."""
    ledger, asked, answers = team.ledger, [], []
    for _ in range(40):
        move, person, key = chance.random(), chance.choice(PEOPLE), chance.choice(keys).public
        with suppress(EvidenceError):
            if move < 0.3 or not asked:
                asked.append(ledger.enrol(person, key, roles=chance.choice(ROLES)))
            elif move < 0.42:
                asked.append(ledger.revoke(person, chance.choice([None, None, key])))
            elif move < 0.5:
                team.shop.backend.saver.policy = chance.choice(files)
            else:
                payload = chance.choice(asked[-4:])
                by = chance.choice([team.admin, team.admin, team.second, team.other])
                verdict = chance.choice(["approve"] * 5 + ["reject"])
                receipt = sign(payload, by, verdict=verdict, reason="So.")
                if move < 0.85:
                    ledger.submit(receipt)
                else:
                    ledger._session.write(THREAD, planting(receipt, chance.choice(files)))
                answers.append((payload["request"], verdict, by.public))
    return answers


def planting(receipt, policy):
    def work(txn):
        file(txn, receipt, "admin", policy)
        yield from ()

    return work


def most_that_is_allowed(policy, person, answers):
    """The keys and roles that someone may have at most."""
    listed = policy.approvers.get(person) or Approver(name=person)
    rejected = {asked["id"] for asked, verdict, _ in answers if verdict == "reject"}
    keys, enrolled, revoked, roles = {*listed.keys}, set(), set(), {"": ()}
    for asked, _, by in (answer for answer in answers if answer[1] == "approve"):
        wish = asked["action"]
        revoked |= {*wish.get("keys", ())}
        if wish["approver"] == person and wish.get("leaves"):
            revoked |= enrolled
        elif wish["approver"] == person and "key" in wish:
            enrolled.add(wish["key"])
            roles[asked["created"]] = wish["roles"]
            if policy.holder(by) and asked["id"] not in rejected:
                keys.add(wish["key"])
    return keys - revoked, {*listed.roles, *(roles[max(roles)] if enrolled - revoked else ())}


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("seed", range(24))
def test_nobody_has_more_than_was_signed_and_both_verifiers_agree(backend, keys, tmp_path, seed):
    team = Team(Shop(backend, keys, None), tmp_path)
    own = [Key.create(tmp_path / f"key-{number}") for number in range(5)]
    files = policies(team, own)
    answers = play(team, own, files, random.Random(seed))
    rows = list(team.ledger.rows(THREAD))
    ours = Roster(rows, {one.digest: one for one in files}, rows[0].log)
    logged = {one.digest: standalone.usable(parse(one.document)) for one in files}
    theirs = standalone.Roster([row.body for row in rows], logged, rows[0].log)
    assert answers
    for policy in (one for one in files if one.enrolment):
        found, again = ours.under(policy), theirs.people(logged[policy.digest])
        assert [one.seq for one in found.changes] == [row["seq"] for row in again.changes]
        for person in found.approvers.keys() & PEOPLE:
            has, other = found.approvers[person], again.versions[-1]["approvers"][person]
            assert ({*has.keys}, {*has.roles}) == (standalone.keys_of(other), {*other["roles"]})
            most_keys, most_roles = most_that_is_allowed(policy, person, answers)
            assert {*has.keys} <= most_keys
            assert {*has.roles} <= most_roles
