"""The lists of decisions and threads: search, download, rates, and what does not verify."""

import html
import re

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence import Policy
from langgraph_evidence.console.pages import decisions as decision_pages
from langgraph_evidence.console.pages import thread as thread_pages
from langgraph_evidence.history import rates
from tests.support.authenticators import Passkey
from tests.support.graphs import drop_triggers
from tests.support.office import LOCAL, client_of
from tests.support.pages import both_databases, link, requests_in, words
from tests.support.reviewing import lines_in, threads_in


def id_of(payload):
    return payload["request"]["id"]


@both_databases
def test_search_finds_a_field_or_a_signers_name_and_downloads_every_page(office, monkeypatch):
    office.settle(paid := office.ask(400, "one", order="A-17", note="=1+1"))
    office.ledger.submit(office.deputy.sign(half := office.ask(20_000, "two", order="B-2")))
    named = office.ask(500, "about-a-17", order="100%")
    office.policy_file.write_text(
        office.policy_file.read_text().replace("Finance lead", "\u00d6zlem"), encoding="utf-8"
    )
    client = client_of(office.backend.db, office.policy_file)
    for text, wanted in [
        ("a-17", [named, paid]),
        ("\u00f6ZLEM", [paid]),
        ("Finance deputy", [half]),
        ("%", [named]),
        (id_of(half)[:12], [half]),
        ("order", []),
    ]:
        found = client.get("/decisions", params={"search": text})
        assert (found.status_code, requests_in(found)) == (200, [*map(id_of, wanted)]), text
    assert "1 to 1,000 characters" in words(client.get(f"/decisions?search={'x' * 1001}"), 400)
    assert requests_in(client.get("/decisions?search=a-17&outcome=ran")) == [id_of(paid)]

    monkeypatch.setattr(decision_pages, "PAGE", 1)
    first = client.get("/decisions?search=a-17")
    assert requests_in(client.get(link(first, "next"))) == [id_of(paid)]
    download = client.get(re.search(r'href="([^"]*)">Download as CSV', first.text)[1])
    assert download.headers["content-disposition"] == 'attachment; filename="decisions.csv"'
    lines = [(one["request"], one["outcome"], one["action.note"]) for one in lines_in(download)]
    assert lines == [(id_of(named), "waiting", ""), (id_of(paid), "ran", "'=1+1")]
    assert client.get("/decisions.csv?since=soon").status_code == 400


@both_databases
def test_threads_are_newest_first_searchable_and_paged(office, monkeypatch):
    for name, order in [("b", "A-17"), ("c-a-17", "X"), ("a", "Y"), ("d", "Z")]:
        office.ask(on=name, order=order)
    office.settle(office.pending("b"))
    client = office.client()
    assert threads_in(client.get("/threads")) == ["b", "d", "a", "c-a-17"]
    assert threads_in(client.get("/threads?search=A-17")) == ["b", "c-a-17"]
    assert "No thread matches" in words(client.get("/threads?search=order"))
    assert threads_in(client.get("/threads?after=d")) == ["a", "c-a-17"]

    monkeypatch.setattr(thread_pages, "THREADS", 2)
    older = link(client.get("/threads"), "next")
    office.settle(office.pending("d"))  # The thread at which the first page ended goes on.
    assert threads_in(client.get(older)) == ["a", "c-a-17"]


def test_search_reads_an_encrypted_log_with_its_key_and_finds_nothing_erased(office):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)
    office.ask(on="erased", order="A-18")
    office.ledger.erase(containing="A-18", reason="Asked.")
    office.graph.checkpointer = saver = office.backend.open(
        office.backend.saver.policy, serde=serde
    )
    office.ledger = saver.ledger
    secret = office.ask(on="secret", order="A-17")
    client, keyless = office.client(serde=serde), office.client()
    assert requests_in(client.get("/decisions?search=a-1")) == [id_of(secret)]
    assert threads_in(client.get("/threads?search=a-1")) == ["secret"]
    assert requests_in(keyless.get("/decisions?search=secret")) == [id_of(secret)]
    assert "No thread matches" in words(keyless.get("/threads?search=a-1"))
    for each in (client, keyless):
        assert "Does not verify" not in words(each.get("/decisions"))


def figures(page):
    """Each line of the rates: its link and its number of requests."""
    found = re.findall(r'<a href="([^"]*counted[^"]*)">.*?"Requests">(\d+)', page.text, re.DOTALL)
    return [(html.unescape(address), int(number)) for address, number in found]


@both_databases
def test_each_rate_counts_the_list_behind_it(office, monkeypatch):
    office.settle(office.ask(on="approved"))
    office.ask(on="waiting")
    for name, verdict in [("both", "approve"), ("overruled", "reject"), ("half", None)]:
        office.ledger.submit(office.lead.sign(payload := office.ask(20_000, name)))
        if verdict:
            office.settle(payload, office.deputy, verdict=verdict)
    client = office.client()
    page = client.get("/decisions/rates?since=7d")
    assert re.search(r"Finance deputy 2 50.0% .* Finance lead 3 100.0% ", words(page))
    assert re.search(r"huge-refund 2 50.0% .* large-refund 1 100.0% ", words(page))
    for address, number in figures(page):
        behind = client.get(address)
        assert len(requests_in(behind)) == number, address
        assert 'name="since" type="text" value="7d"' in behind.text
    assert "Finance lead (approved earlier), Finance deputy" in words(client.get("/decisions"))

    monkeypatch.setattr(rates, "SAMPLE", 2)
    page = client.get("/decisions/rates")
    assert "From the newest 2 requests" in words(page)
    assert [(len(requests_in(client.get(a))), n) for a, n in figures(page)] == [(2, 2)] * 3


OF_BAD = "WHERE thread_id = 'bad' AND"
CHANGED = "UPDATE evidence_rows SET body = replace(body, '{}', '{}') " + OF_BAD + " kind = '{}'"
TAMPERED = {
    "a field was changed": "UPDATE evidence_values SET body = replace(body, '400]', '4123]') "
    f"""{OF_BAD} body LIKE '[["action"%'""",
    "is not finance-deputy's": CHANGED.format("finance-lead", "finance-deputy", "receipt"),
    "no signatures come to": f"DELETE FROM evidence_rows {OF_BAD} kind = 'receipt'",
    "with no approval": f"DELETE FROM evidence_rows {OF_BAD} kind = 'decision'",
    "do not give its digest": CHANGED.format('"halt"', '"act"', "request"),
    "was changed": CHANGED.format('"finished"', '"paused"', "outcome"),
    "cannot be read": f"UPDATE evidence_rows SET body = '{{' {OF_BAD} kind = 'decision'",
}


@pytest.mark.parametrize("problem", TAMPERED)
def test_no_list_shows_what_was_tampered_with_as_sound(office, problem):
    for name in ("bad", "good"):
        office.settle(office.ask(on=name))
    client = office.client()
    assert "From the 2 requests" in words(client.get("/decisions/rates"))
    drop_triggers(office.backend)
    office.backend.sql(TAMPERED[problem])

    good, bad = client.get("/decisions").text.split("<tr>")[2:]
    assert "Approved" in good
    assert "Does not verify" not in good
    assert problem in html.unescape(bad).lower()
    assert "Does not verify" in bad
    assert not re.search("badge good|Approved|4123", bad)
    verdicts = [one["verdict"][:15] for one in lines_in(client.get("/decisions.csv"))]
    assert verdicts == ["approved", "does not verify"]
    assert client.get("/grid").text.count('data-status="done"') == 1
    assert threads_in(client.get("/threads")) == ["good", "bad"]
    assert "This thread verifies" in words(client.get("/thread?id=good"))
    page = client.get("/decisions/rates")
    assert all(len(requests_in(client.get(address))) == n for address, n in figures(page))
    signed = problem in ("a field was changed", "was changed")
    assert ("Left out" not in words(page), figures(page)[0][1]) == (signed, 1 + signed)


@pytest.mark.parametrize("field", ["request", "digest", "key"])
def test_a_waiting_request_of_the_wrong_form_spoils_no_list(office, field):
    office.settle(office.ask(on="good"))
    office.ledger.submit(office.lead.sign(office.ask(20_000, "bad")))
    drop_triggers(office.backend)
    change = f"json_set(body, '$.{field}', json('[1]'))"
    change = "json_remove(body, '$.digest')" if field == "digest" else change
    office.backend.sql(f"UPDATE evidence_rows SET body = {change} {OF_BAD} kind = 'request'")
    client = office.client()
    for address in ("/decisions?verdict=approve", "/decisions.csv", "/threads", "/grid"):
        assert "good" in client.get(address).raise_for_status().text


def test_a_key_that_only_the_logs_own_policy_knows_approves_nothing(office):
    forger, client = Passkey("localhost", LOCAL), office.client()
    text = office.policy_file.read_text().replace(office.lead.public, forger.public)
    office.backend.saver.policy = Policy.from_text(text)
    office.backend.resume(office.graph, forger.sign(office.ask()))
    assert office.paid
    assert "The policy does not give finance-lead the key" in words(client.get("/decisions"))
