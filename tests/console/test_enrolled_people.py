"""What the pages say of enrolments and revocations, and of what enrolled people have signed."""

import re

import pytest

from tests.support.authenticators import Passkey
from tests.support.graphs import drop_triggers
from tests.support.keys import RULES
from tests.support.office import LOCAL, path
from tests.support.pages import both_databases, requests_in, words
from tests.support.reviewing import lines_in, threads_in

ENROLMENT = '[enrolment]\nroles = ["support"]\ngrants = ["finance"]\n'


@pytest.fixture
def client(office):
    office.rules = ENROLMENT + RULES
    return office.client()


def enrol(office, person="newcomer", **answer):
    key = Passkey("localhost", LOCAL)
    asked = office.ledger.enrol(person, key.public, roles=["finance"], name="Zora Quill")
    office.ledger.submit(office.support.sign(asked, **answer))
    return key, asked


def revoke(office, person):
    return office.ledger.submit(office.support.sign(office.ledger.revoke(person)))


@both_databases
def test_what_an_enrolled_person_signed_verifies_everywhere_also_after_they_left(office, client):
    key, _ = enrol(office)
    office.settle(refund := office.ask(), key)
    revoke(office, "newcomer")
    revoke(office, "support-lead")  # An admin's last signature can revoke its own key.
    assert "The action went ahead" in words(client.get(path(refund)))
    assert refund["request"]["id"] in requests_in(client.get("/decisions?search=zora"))
    listed = [(line["outcome"], line["by"]) for line in lines_in(client.get("/decisions.csv"))]
    change = "took effect", "support-lead"
    assert listed == [change, change, ("ran", "newcomer"), change]
    assert "From the 4 requests" in words(client.get("/decisions/rates"))
    grid = client.get("/grid")
    assert (threads_in(grid), "Does not verify" in grid.text) == (["t"], False)
    in_a_terminal = office.ledger.decisions()
    assert [item.get("problem") for item in in_a_terminal] == [None] * 4
    drop_triggers(office.backend)
    office.backend.sql("UPDATE evidence_rows SET body = 'x' WHERE kind = 'run'")
    assert "Zora Quill (newcomer) signed" in words(client.get(path(refund)))


def test_a_signature_does_not_verify_once_the_policy_does_not_count_its_enrolment(office, client):
    office.settle(refund := office.ask(), enrol(office)[0])
    office.write_policy(without=["support-lead"])
    assert "This request does not verify" in words(client.get(path(refund)))
    [line] = lines_in(client.get("/decisions.csv?search=large-refund"))
    assert line["verdict"].startswith("does not verify: the policy does not give newcomer")


def test_a_change_of_approvers_says_what_it_does_and_whether_it_is_in_effect(office, client):
    def page(payload):
        return words(client.get(path(payload)))

    waiting = page(office.ledger.enrol("third", Passkey().public, roles=["finance"]))
    assert ("the right to approve" in waiting, "What the model saw" in waiting) == (True, False)
    _, refused = enrol(office, "other", verdict="reject")
    assert "Rejected. The approvers are as they were." in page(refused)
    assert "It changed nothing." in page(refused)
    _, asked = enrol(office)
    assert "enrolment is in effect at every gate" in page(asked)
    told = office.ledger.explain(asked["request"]["id"])._repr_html_()
    assert ("It took effect." in told, "gate" in told) == (True, False)
    assert "The revocation is in effect at every gate" in page(left := revoke(office, "newcomer"))
    assert "no longer in effect. The key was revoked later" in page(asked)
    office.rules = RULES
    office.write_policy()
    assert "Approved, but not in effect" in page(left)


def test_open_pages_learn_of_a_revocation_at_their_next_poll(office, client):
    office.ledger.submit(office.lead.sign(refund := office.ask(20_000)))
    stamps = {
        address: re.search(r'data-live="(\w+)"', client.get(address).text)[1]
        for address in ("/", path(refund))
    }
    revoke(office, "finance-lead")
    for address, stamp in stamps.items():
        assert "0 of 2" in words(client.get(address, headers={"X-Seen": stamp}))
