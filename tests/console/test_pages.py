"""What the pages say, read without a browser."""

import re

import pytest

from langgraph_evidence import Ledger
from langgraph_evidence.console.pages import decisions
from langgraph_evidence.console.pages import inbox as request_page
from langgraph_evidence.console.pages import thread as thread_page
from tests.benchmarks.fill import fill
from tests.support.office import client_of, path
from tests.support.pages import both_databases, link, requests_in, words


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


def test_a_thread_shows_its_findings_and_a_request_its_signers_ids(office):
    payload = office.ask(20_000, order="A-17")
    office.ledger.submit(office.deputy.sign(payload))
    client = office.client()
    assert "Finance deputy (finance-deputy)" in words(client.get(path(payload)))
    office.ledger.erase(containing="A-17", reason="Asked.")
    page = words(client.get("/thread", params={"id": "t"}))
    assert "This thread verifies, with 1 finding that a person should look at." in page
    assert "that are not personal were erased" in page
