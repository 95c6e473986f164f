"""Making a passkey."""

import pytest

from tests.support.authenticators import ORIGIN, Passkey
from tests.support.keys import RULES
from tests.support.office import path
from tests.support.pages import both_databases, words
from tests.support.signing_in import sign_in


def test_enrolment_gives_the_lines_that_fit_and_tells_strangers_nothing(office):
    def lines(client, person, key=None):
        _, credential, public_key = (key or Passkey()).public.split()
        new = {"person": person, "credential": credential, "public_key": public_key}
        answer = client.post("/enrol", json=new)
        return [step["lines"] for step in answer.json()] if answer.is_success else answer.text

    key, local = Passkey(), office.client()
    assert lines(local, "finance-lead", key) == [f'"{key.public}"']
    office.write_policy(without=["support-lead"])
    assert lines(local, "support-lead", key) == [f'passkeys = ["{key.public}"]']
    assert lines(local, 'a"]')[0].startswith('[approvers."a\\"]"]\n')
    assert "invisible character" in lines(local, "a\nb")
    assert "Passkeys work only at" in words(local.get("/enrol", headers={"Host": "127.0.0.1:8000"}))
    [table] = lines(office.client(ORIGIN), "finance-lead")
    assert table.startswith("[approvers.finance-lead]\nroles = []\n")


@pytest.fixture
def company(office):
    """The host signs in whoever a cookie names, and the support lead is an admin."""
    office.rules = f'[enrolment]\nroles = ["support"]\ngrants = ["finance", "ops"]\n{RULES}'
    return {"authenticate": lambda request: request.cookies.get("as")}


def asking(person, key=None, **more):
    _, credential, public_key = (key or Passkey()).public.split()
    return {"person": person, "credential": credential, "public_key": public_key, **more}


@both_databases
def test_a_newcomer_asks_an_admin_signs_and_the_newcomer_approves(office, company, tab):
    url, page = office.serve(**company), tab.page

    def visit(person, address):
        page.context.add_cookies([{"name": "as", "value": person, "url": url}])
        page.goto(url + address)

    visit("newcomer", "/enrol")
    page.get_by_label("Your name").fill("New colleague")
    page.get_by_label("finance").check()
    page.route("**/enrol", lambda route: route.abort(), times=1)
    tab.press("Make a passkey")
    tab.shows("did not answer")
    page.reload()
    tab.press("Send the passkey that you made")
    tab.shows("An admin must sign it")
    page.reload()
    tab.shows("to enrol a key for finance")
    [own] = tab.authenticator("getCredentials")["credentials"]
    refund = office.ask()
    visit("newcomer", path(refund))
    assert not page.get_by_role("button", name="Approve").count()

    tab.hold(office.support)
    visit("support-lead", "/")
    page.get_by_role("link", name="approvers:enrol").click()
    tab.shows("New colleague", "#signed")
    tab.decide(reason="Starts today.")
    tab.shows("in effect at every gate")

    tab.authenticator("clearCredentials")
    tab.authenticator("addCredential", credential=own)
    visit("newcomer", "/enrol")
    tab.shows("You can sign for finance, with 1 passkey")
    visit("newcomer", path(refund))
    tab.decide()
    tab.shows("New colleague", ".signers")
    office.work()
    assert office.paid == [{"amount": 400}]
    assert office.ledger.verify().findings == []


def test_a_person_asks_only_for_themselves_and_only_admins_see_it(office, company):
    client = office.client(**company, can_see=lambda person, scope: scope.get("tenant") == person)
    assert client.get("/enrol").status_code == 401
    assert (
        "Send this line to an admin" in client.post("/enrol", json=asking("a", roles=["ops"])).text
    )
    client.cookies["as"] = "newcomer"
    for new, cause in [
        (asking("finance-lead", roles=["finance"]), "only for yourself"),
        (asking("newcomer", roles=["support"]), "is not in grants"),
        (asking("newcomer", office.lead, roles=["ops"]), "someone else's"),
    ]:
        assert cause in client.post("/enrol", json=new).text
    assert office.rows("request") == []
    assert client.post("/enrol", json=asking("newcomer", roles=["ops"])).json() == []
    [asked] = office.ledger.pending()
    for person, status in [("newcomer", 404), ("finance-lead", 404), ("support-lead", 200)]:
        client.cookies["as"] = person
        assert client.get(path(asked)).status_code == status
        assert ("approvers:enrol" in client.get("/?show=all").text) == (status == 200)
    [step] = client.post("/enrol", json=asking("support-lead", roles=["ops"])).json()
    assert "[approvers.support-lead]" in step["say"]


def test_a_revocation_reaches_the_inbox_at_once_and_every_page_bears_the_thread(office, company):
    client = office.client(**company)
    client.cookies["as"] = "finance-deputy"
    office.ledger.submit(office.lead.sign(office.ask(20_000)))
    assert "1 of 2 signed" in words(client.get("/"))
    asked = office.ledger.submit(office.support.sign(office.ledger.revoke("finance-lead")))
    assert "0 of 2 signed" in words(client.get("/"))
    assert "does not verify" not in words(client.get(path(asked)))
    assert "verifies" in words(client.get("/thread", params={"id": "~approvers", "at": 2}))
    for address in ("/decisions", "/decisions/rates", "/threads", "/grid"):
        assert "cannot be read" not in words(client.get(address))


def test_an_enrolled_passkey_signs_in_until_it_is_revoked(office, company):
    office.move_to(ORIGIN)
    client, key = office.client(ORIGIN), Passkey()
    asked = office.ledger.enrol("newcomer", key.public, roles="ops")
    assert sign_in(client, key).status_code == 400
    office.ledger.submit(office.support.sign(asked))
    assert (sign_in(client, key).status_code, client.get("/").status_code) == (204, 200)
    office.ledger.submit(office.support.sign(office.ledger.revoke("newcomer")))
    assert (client.get("/").status_code, sign_in(client, key).status_code) == (401, 400)


def test_the_lines_for_the_policy_outlast_a_reload(office, tab):
    tab.page.goto(f"{office.serve()}/enrol")
    tab.page.get_by_label("Your approver id").fill("newcomer")
    tab.press("Make a passkey")
    tab.shows("[approvers.newcomer]")
    before = tab.text("#steps")
    tab.page.reload()
    tab.shows("[approvers.newcomer]")
    assert tab.text("#steps") == before
    tab.press("Start again")
    tab.page.get_by_label("Your approver id").wait_for()
