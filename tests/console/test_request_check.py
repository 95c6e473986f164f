"""A request's page checks its own record, and only its own."""

import re
import shutil
from pathlib import Path

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence import Ledger
from tests.support.graphs import drop_triggers
from tests.support.office import State, client_of, path
from tests.support.pages import both_databases, requests_in, words
from tests.support.records import Record

AMOUNT = """body = '[["action","amount"],400]'"""
VALUES, ROWS = "UPDATE evidence_values SET body", "UPDATE evidence_rows SET body"
DAMAGE = {
    f"{VALUES} = replace(body, '400', '4000') WHERE TRUE": "the field action.amount was changed",
    f"{VALUES} = 'x' WHERE {AMOUNT}": "the field action.amount was changed",
    f"DELETE FROM evidence_values WHERE {AMOUNT}": "the field action.amount is missing",
    f"{VALUES} = '1' WHERE body = '\"Checked.\"'": "the reason that finance-lead gave was changed",
    f"{ROWS} = replace(body, 'large-', 'small-') WHERE kind = 'request'": "the row was changed",
    f"{ROWS} = replace(body, '-lead', '-deputy') WHERE kind = 'decision'": "the row was changed",
    f"{ROWS} = 'x' WHERE kind = 'receipt'": "is not a row any more",
    "DELETE FROM evidence_rows WHERE kind = 'receipt'": "the row before it is missing",
    "DELETE FROM evidence_rows WHERE request IS NOT NULL": "Its rows are missing",
}


def fails(answer):
    """The page's words, once it is sure that they show nothing as approved."""
    page = words(answer)
    assert "This request does not verify." in page
    assert not re.search(r'(?i)approved|went ahead|class="[^"]*good|data-does="sign"', answer.text)
    return page


@both_databases
def test_a_damaged_request_says_what_is_wrong_and_spoils_no_other(office):
    client = office.client()
    drop_triggers(office.backend)
    office.settle(sound := office.ask(on="sound"))
    for number, (statement, fault) in enumerate(DAMAGE.items()):
        office.settle(payload := office.ask(on=str(number)))
        stamp = re.search(r'data-live="(\w+)"', client.get(path(payload)).text)[1]
        office.backend.sql(f"{statement} AND thread_id = '{number}'")
        assert fault in fails(client.get(path(payload), headers={"X-Seen": stamp})), statement
    office.backend.sql(f"{ROWS} = 'x' WHERE thread_id = 'sound' AND kind = 'run'")
    page = words(client.get(path(sound)))
    assert ("The action went ahead" in page, "this thread is damaged" in page) == (True, True)


def test_rows_that_no_signature_backs_do_not_verify(office, keys, tmp_path):
    office.policy_file.write_text(keys.policy_text())
    client = client_of(office.backend.db, office.policy_file)
    record = Record(office.backend, keys, tmp_path)
    theirs = keys.policy_text().replace(keys.lead.public, keys.stranger.public)

    def page():
        office.ledger.rebuild()
        return client.get(f"/requests/{record.last}")

    record.request({"amount": 400}).approved()
    assert "the signatures do not come to this decision" in fails(page())
    record.request({"amount": 400}, rule={"amount": 4})
    assert "does not give this action the recorded rule" in fails(page())
    record.request({"amount": 400}, digest="0" * 64)
    assert "fields do not give its digest" in fails(page())
    record.request({"amount": 400}).signed(keys.stranger)
    assert "the key is not in the policy" in fails(page())
    record.request({"amount": 400}).signed(keys.stranger, under=theirs).approved(under=theirs)
    record.note("pass", theirs, attempt=1)
    assert "your policy does not give this key to finance-lead" in fails(page())


def test_a_key_that_leaves_the_policy_does_not_keep_others_from_signing(office):
    client = office.client()
    office.ledger.submit(office.lead.sign(payload := office.ask()))
    office.write_policy(without=["finance-lead"])
    answer = client.get(path(payload))
    assert ("No longer counts" in answer.text, 'data-does="sign"' in answer.text) == (True, True)
    assert "badge good" not in answer.text


def test_an_encrypted_request_verifies_until_a_field_is_changed(office):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    client = office.client(serde=serde)

    async def refund(state):
        await office.backend.gate(state["action"])

    saver = office.backend.open(office.backend.saver.policy, serde=serde)
    graph = office.backend.chain(State, refund, saver=saver)
    graph.invoke({"action": {"amount": 400}}, {"configurable": {"thread_id": "t"}})
    [payload] = saver.ledger.pending()
    assert "What you sign" in words(client.get(path(payload)))
    assert "is encrypted" in words(office.client().get(path(payload)), 400)
    drop_triggers(office.backend)
    digest = office.rows("request")[0].leaves[0]["$ref"]
    office.backend.sql(f"{VALUES} = 'aes:AAAA' WHERE digest = '{digest}'")
    assert "the field action.amount was changed" in fails(client.get(path(payload)))


@pytest.mark.parametrize("name", ["sqlite.db", "export"])
def test_the_first_releases_requests_verify(tmp_path, name):
    stored = shutil.copytree(Path(__file__).parents[1] / "format_1/stored", tmp_path / "stored")
    client = client_of(stored / name, stored / "policy.toml")
    decisions = Ledger.open(stored / name).decisions()
    pages = [words(client.get(f"/requests/{each['request']}")) for each in decisions]
    assert (len(pages) > 2, [page for page in pages if "not verify" in page]) == (True, [])


def test_a_request_with_withheld_or_erased_text_verifies(office, tmp_path):
    office.policy_file.write_text(f'personal = ["email"]\n{office.policy_file.read_text()}')
    office.work()
    office.settle(payload := office.ask(email="buyer@example.com"), reason="buyer@example.com paid")
    office.ledger.export(tmp_path / "export", redact=True)
    office.ledger.erase(thread="t", reason="Asked to.")
    for db in (tmp_path / "export", office.backend.db):
        page = words(client_of(db, office.policy_file).get(path(payload)))
        assert ("The action went ahead" in page, "buyer@" in page) == (True, False)


@pytest.mark.parametrize("field", ["request", "verdict"])
def test_a_decision_of_the_wrong_form_spoils_no_other_page(office, field):
    client = office.client()
    office.settle(done := office.ask(on="done"), verdict="reject")
    office.ledger.submit(office.lead.sign(decided := office.ask(on="decided")))
    sound = office.ask(on="sound")
    drop_triggers(office.backend)
    office.backend.sql(f"{ROWS} = json_set(body, '$.{field}', json('[7]')) WHERE kind = 'decision'")
    for damaged in (done, decided):
        fails(client.get(path(damaged)))
    assert sound["request"]["id"] in requests_in(client.get("/"))
    for address in ("/decisions", "/threads", "/grid"):
        assert "sound" in words(client.get(address))


def test_a_request_that_a_rejection_holds_to_an_older_rule_verifies(office):
    client = office.client()
    office.settle(office.ask(), verdict="reject")
    office.rules = '[[rules]]\nname = "any"\naction = "refund"\nband = "act"\n'
    office.write_policy()
    office.settle(held := office.ask())
    page = words(client.get(path(held)))
    assert ("The action went ahead" in page, "Name large-refund" in page) == (True, True)
