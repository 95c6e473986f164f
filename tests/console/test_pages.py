"""What the pages say, read without a browser."""

import html
import re
import time

import pytest

from langgraph_evidence import Ledger
from langgraph_evidence.console.pages import decisions
from langgraph_evidence.console.pages import request as request_page
from langgraph_evidence.console.pages import thread as thread_page
from langgraph_evidence.record.canonical import timestamp
from tests.benchmarks.fill import fill
from tests.support.authenticators import ORIGIN, Passkey
from tests.support.keys import RULES
from tests.support.office import client_of, path

both_databases = pytest.mark.parametrize("kind", ["sqlite", "postgres"])


def words(answer, status=200):
    assert answer.status_code == status, answer.text
    text = re.sub(r"</?(span|b|bdi|a|time)\b[^>]*>", "", answer.text.partition("<main")[2])
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())


def requests_in(answer):
    return re.findall(r'href="/requests/(\w+)"', answer.text)


def link(answer, rel):
    return html.unescape(re.search(rf'href="([^"]*)" rel="{rel}"', answer.text)[1])


def test_an_empty_record_and_wrong_addresses_are_explained(office):
    client = office.client()
    for address, status, text in [
        ("/", 200, "Nothing is waiting"),
        ("/decisions", 200, "No decisions yet"),
        ("/decisions?search=x", 200, "No decision matches"),
        ("/decisions/rates", 200, "No signed decisions"),
        ("/threads", 200, "No threads"),
        ("/requests/abc", 404, "There is no request 'abc'"),
        ("/thread?id=<b>", 404, "The log has no thread '<b>'"),
        ("/thread", 400, "Field required"),
        ("/?waiting=x", 400, "valid integer"),
        ("/decisions?since=soon", 400, "'soon' is not a time"),
        ("/decisions?verdict=maybe", 400, "is no verdict"),
    ]:
        assert text in words(client.get(address), status)


@both_databases
def test_the_inbox_sorts_what_blocks_from_reviews_and_from_what_is_decided(office):
    office.rules = RULES.replace("quorum = 2", 'quorum = 2\nexpires = "3h"')
    client = office.client()
    office.ledger.submit(office.lead.sign(office.ask(20_000, "huge")))
    office.ledger.submit(office.lead.sign(office.ask(400, "signed")))
    office.ask(20, "small")
    office.ask(1, "told", "notify")

    waiting, review, decided = re.split("For review|Decided, not yet", words(client.get("/")))
    assert "in huge amount 20000 For finance 1 of 2 signed 2 hours left" in waiting
    assert "in told amount 1 For support 0 of 1 signed No deadline" in review
    assert "in signed amount 400 Approved" in decided
    assert "small" not in waiting + review + decided

    office.write_policy(without=["finance-lead"])
    assert "0 of 2 signed" in words(client.get("/"))


def test_an_expired_request_leaves_the_inbox_and_cannot_be_signed(office):
    office.rules = RULES.replace("quorum = 2", 'quorum = 2\nexpires = "1s"')
    client = office.client()
    office.ask(20_000)
    [request] = office.ledger.decisions()
    while timestamp() <= request["expires"]:
        time.sleep(0.05)
    assert "Nothing is waiting" in words(client.get("/"))
    page = words(client.get(f"/requests/{request['request']}"))
    assert "This request has expired" in page
    assert "Your decision" not in page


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
def test_a_thread_shows_its_forks_any_rows_state_and_whether_it_verifies(office, monkeypatch):
    client = office.client()
    office.ask()
    paused = office.backend.get_state(office.graph).config
    office.settle(office.pending())
    office.backend.update_state(office.graph, paused, {"action": {"amount": 7}})
    rows = list(office.ledger.rows("t"))

    page = words(client.get("/thread", params={"id": "t", "at": rows[-1].seq}))
    assert f"This thread verifies. Checked just now: {len(rows)} rows and 1 signature." in page
    assert "Branch 2 forks from row" in page
    assert "What this row changed - action.amount 400 + action.amount 7" in page
    monkeypatch.setattr(thread_page, "ROWS", 5)
    for row in rows:
        answer = client.get("/thread", params={"id": "t", "at": row.seq})
        assert f'id="row-{row.seq}"' in answer.text
        assert "What this row changed" in words(answer)
    assert client.get("/thread", params={"id": "t", "at": len(rows) + 1}).status_code == 404

    office.backend.sql("""DELETE FROM evidence_values WHERE body LIKE '%"amount"],400]'""")
    assert "This thread does not verify" in words(client.get("/thread?id=t"))


def test_a_row_that_is_no_longer_readable_still_gives_a_verdict(office):
    office.ask()
    office.backend.sql("DROP TRIGGER evidence_rows_no_update")
    for body in ("""replace(body, '"time":"', '"time":"x')""", "'{'"):
        office.backend.sql(f"UPDATE evidence_rows SET body = {body} WHERE seq = 2")
        assert "does not verify" in words(office.client().get("/thread?id=t&at=3"))


def test_the_list_of_decisions_shows_each_action_and_its_outcome(office):
    office.settle(office.ask(400, "paid"))
    failing, office.bank_error = office.ask(500, "failing"), ConnectionError("no line")
    with pytest.raises(ConnectionError):
        office.settle(failing)
    page = words(office.client().get("/decisions"))
    assert re.search(r"amount=500.* failed failing .*amount=400.* ran paid ", page)


def test_a_long_record_is_paged_searched_and_rated(db, tmp_path, monkeypatch):
    monkeypatch.setattr(request_page, "INBOX_PAGE", 4)
    monkeypatch.setattr(decisions, "PAGE", 100)
    ledger = Ledger.open(db, fill(db, tmp_path / "policy.toml", 160, waiting=6, per_thread=40))
    assert ledger.verify().problems == []
    client, everything = client_of(db, tmp_path / "policy.toml"), ledger.decisions(limit=1000)

    first = client.get("/decisions")
    listed = requests_in(first) + requests_in(client.get(link(first, "next")))
    assert listed == [one["request"] for one in everything]
    found = client.get("/decisions?search=+CUSTOMER-1+&approver=finance-deputy&verdict=&rule=")
    wanted = [
        o for o in everything if (o["thread"], o["approvers"]) == ("customer-1", ["finance-deputy"])
    ]
    assert requests_in(found) == [one["request"] for one in wanted] != []

    waiting = [one["request"] for one in reversed(everything) if one["status"] == "waiting"]
    assert requests_in(client.get("/"))[:4] == waiting[:4]
    assert requests_in(client.get("/?waiting=99"))[:2] == waiting[4:]

    page = words(client.get("/decisions/rates"))
    verdicts = [one["verdict"] for one in everything if one["approvers"] == ["finance-deputy"]]
    rate = verdicts.count("approve") / len(verdicts)
    assert re.search(rf"finance-deputy {len(verdicts)} {rate:.1%} \d+ minutes 0\.0%", page)
    assert re.search(r"duty-manager Almost never says no \d+ 100\.0% \d seconds 100\.0%", page)
    assert page.count(" Almost never") == 1
    assert "large-refund 80 " in page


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


def test_a_thread_shows_its_findings_and_a_request_its_signers_ids(office):
    payload = office.ask(20_000, order="A-17")
    office.ledger.submit(office.deputy.sign(payload))
    client = office.client()
    assert "Finance deputy (finance-deputy)" in words(client.get(path(payload)))
    office.ledger.erase(containing="A-17", reason="Asked.")
    page = words(client.get("/thread", params={"id": "t"}))
    assert "This thread verifies, with 1 finding that a person should look at." in page
    assert "that are not personal were erased" in page
