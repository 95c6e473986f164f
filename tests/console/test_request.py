"""What a request's page says, read without a browser."""

import re

import pytest

from tests.support.office import path
from tests.support.pages import both_databases, words


@both_databases
def test_a_request_warns_of_a_repeat_and_of_doubt_and_then_gives_the_five_answers(office):
    client = office.client()
    first = office.ask()
    assert "Approving runs it again" not in words(client.get(path(first)))
    office.settle(first, reason="The carrier lost it.")
    page = words(client.get(path(first)))
    assert re.findall(r"\b(\d)\. (?:What|Which|Who|Did)", page) == list("12345")
    assert 'The action went ahead. Its step set status to "paid"' in page
    assert "The carrier lost it." in page
    assert "This action already ran. Approving runs it again" in words(
        client.get(path(office.ask()))
    )

    failing, office.bank_error = office.ask(on="failing"), ConnectionError("no line")
    with pytest.raises(ConnectionError):
        office.settle(failing)
    key = f"idempotency key {office.ledger.decisions(thread='failing')[0]['key']}"
    page, again = (words(client.get(path(each))) for each in (failing, office.go_on("failing")))
    assert ("The action failed" in page, f"effect. Check under the {key}" in page) == (True, True)
    assert ("may have run already" in again, key in again) == (True, True)


def test_rules_reviews_and_withdrawals_each_say_what_became_of_the_action(office):
    client = office.client()
    office.ask(20, "allowed")
    office.ask(20, "denied", "delete")
    office.ask(400, "withdrawn")
    office.ask(5, "withdrawn")
    review = office.ask(1, "reviewed", "notify")
    assert "went ahead already" in words(client.get(path(review)))
    office.ledger.submit(office.support.sign(review, verdict="reject"))
    for name, text in {
        "allowed": "Allowed by rule",
        "denied": "Denied by policy. The action did not run.",
        "withdrawn": "This request was withdrawn. The cause: new input.",
        "reviewed": "The review came afterwards, and did not undo it.",
    }.items():
        request = office.ledger.decisions(thread=name)[-1]["request"]
        assert text in words(client.get(f"/requests/{request[:10]}"))


@both_databases
def test_erased_text_leaves_the_pages_and_its_request_cannot_be_signed(office):
    client = office.client()
    payload = office.ask(context={"email": "buyer@example.com"})
    addresses = ("/", path(payload), "/thread?id=t&at=4", "/decisions")
    assert "buyer@example.com" in words(client.get(path(payload)))
    office.ledger.erase(containing="buyer@example.com", reason="Asked to.")
    for address in addresses:
        assert "buyer@example.com" not in words(client.get(address))
    assert "[erased]" in words(client.get(path(payload)))
    assert 'data-does="sign"' not in client.get(path(payload)).text
