"""Damage never stops an erasure, and an erasure never hides damage."""

import json
from datetime import UTC, datetime
from importlib import import_module
from typing import TypedDict

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence import EvidenceError, Ledger, sign
from tests.privacy.test_erase_threads import both, chat, one, shop, stock_saver
from tests.support import cli
from tests.support.backend import payloads, thread
from tests.support.erasing import EMAIL, dump, places
from tests.support.graphs import drop_triggers
from tests.support.trimming import remove

HOLDING = f"body LIKE '%{EMAIL}%'"
DAMAGE = {
    "changed row": "UPDATE evidence_rows SET body = replace(body, 'input', 'other')",
    "unreadable rows": "UPDATE evidence_rows SET body = 'no' WHERE kind != 'end'",
    "malformed rows": "UPDATE evidence_rows SET body = "
    """'{"v":1,"time":0,"kind":"' || kind || '"}'""",
    "missing row": "DELETE FROM evidence_rows WHERE seq = 2",
    "no rows": "DELETE FROM evidence_rows",
    "changed values": f"UPDATE evidence_values SET body = body || ' ' WHERE {HOLDING}",
    "unreadable values": f"UPDATE evidence_values SET body = '<' || body WHERE {HOLDING}",
    "values without salt": f"UPDATE evidence_values SET salt = '' WHERE {HOLDING}",
    "missing values": f"DELETE FROM evidence_values WHERE {HOLDING}",
    "added value": "INSERT INTO evidence_values "
    f"""VALUES ('t', '{EMAIL}', 'x', '{{"$x":"{EMAIL}"}}')""",
    "changed table row": f"""UPDATE checkpoints SET metadata = '{{"to": "{EMAIL}"}}'""",
    "missing table row": "DELETE FROM checkpoints",
    "changed index": "UPDATE evidence_requests SET fingerprint = 'x'",
    "changed secret": "UPDATE evidence_threads SET secret = 'x'",
    "missing policy": "DELETE FROM evidence_policies",
}
ONLY_SQLITE = {
    "unreadable table row": f"UPDATE checkpoints SET metadata = '<{EMAIL}', type = NULL",
    "not UTF-8": f"UPDATE evidence_values SET body = body || CAST(x'ff' AS TEXT) WHERE {HOLDING}",
    "bytes for text": "UPDATE evidence_rows SET body = CAST(body AS BLOB) WHERE seq = 2",
    "bytes in the last row": "UPDATE evidence_rows SET body = CAST(body AS BLOB)",
    "a secret that looks encrypted": "UPDATE evidence_threads SET secret = 'a:b'",
}
HOW = {
    "text": {"containing": EMAIL},
    "personal": {"thread": "t", "personal": True},
    "thread": {"thread": "t"},
}


def paid(backend, keys, saver=None):
    async def refund(state):
        await backend.gate({"amount": 400, "email": state["email"]})
        return {"said": [f"Sent to {state['email']}."]}

    graph = backend.chain(dict, refund, saver=saver)
    [payload] = payloads(backend.invoke(graph, {"email": EMAIL}, thread(actor=EMAIL)))
    backend.resume(graph, sign(payload, keys.lead, reason="Fine."))
    drop_triggers(backend)
    return graph


def shows_damage(ledger):
    report = ledger.verify()
    return bool(report.problems) or "erased_unverified" in [each.code for each in report.findings]


@pytest.mark.parametrize(
    ("kind", "damage", "how"),
    [
        *(("sqlite", damage, "text") for damage in DAMAGE | ONLY_SQLITE),
        *(("sqlite", damage, "personal") for damage in [*DAMAGE][::2]),
        *(("sqlite", damage, "thread") for damage in [*DAMAGE][1::3]),
        *(("postgres", damage, "text") for damage in [*DAMAGE][1::3]),
    ],
)
def test_a_damaged_thread_is_erased_and_still_shows_as_damaged(backend, keys, damage, how):
    paid(backend, keys)
    backend.sql((DAMAGE | ONLY_SQLITE)[damage])
    ledger = Ledger.open(backend.db, backend.policy)

    result = ledger.erase(**HOW[how], reason="Asked.")

    assert (result.ok, [problem.thread for problem in result.unverified]) == (True, ["t"])
    assert places(backend.db, EMAIL) == []
    [(body,)] = backend.sql("SELECT body FROM evidence_rows WHERE kind = 'erased'")
    assert json.loads(body)["unverified"] is True
    assert json.loads(body).get("blamed") == result.unverified[0].seq
    assert shows_damage(ledger)


@both
def test_damage_that_the_erasure_removed_is_a_finding_for_both_verifiers(backend, keys, tmp_path):
    paid(backend, keys)
    backend.sql(DAMAGE["changed values"])
    asked = ("erase", "--db", backend.db, "--thread", "t", "--reason", "Asked.")
    for flag in ("--dry-run", "--yes"):
        said = cli.run(*asked, flag)
        assert (said.code, "DAMAGED, which the erasure records: thread 't'" in said.out) == (
            0,
            True,
        )
    report, exported = backend.ledger.verify(), backend.ledger.export(tmp_path / "export")
    assert report.problems == exported.problems == []
    assert [finding.code for finding in report.findings] == ["erased_unverified"]
    assert exported.findings == report.findings
    assert "did not verify" in backend.ledger.log("t", kinds=["erased"])[0]["text"]


@both
def test_what_langgraphs_own_saver_added_loses_the_text_and_stays(backend):
    chat(backend, "t", "Hello.")
    chat(backend, "t", f"I am {EMAIL}", stock_saver(backend))
    assert backend.ledger.erase(containing=EMAIL, reason="Asked.").unverified
    assert places(backend.db, EMAIL) == []
    assert backend.get_state(shop(backend)).values["more"] == ["I am [erased]"]
    chat(backend, "t", "Recorded again.")
    assert backend.ledger.verify().ok


@one
def test_an_erasure_does_not_make_a_used_request_ready_again(backend, keys):
    paid(backend, keys)
    backend.sql("DELETE FROM evidence_rows WHERE kind IN ('pass', 'outcome')")
    assert backend.ledger.erase(containing="Sent to", reason="Asked.").unverified
    assert backend.sql("SELECT status FROM evidence_requests") == [("used",)]


@one
@pytest.mark.parametrize("change", ["body = 'no'", "kind = 'end'"])
def test_a_hold_blocks_even_if_its_row_is_damaged_and_can_be_lifted(backend, keys, change):
    paid(backend, keys)
    backend.ledger.hold("t", reason="Case 12.")
    backend.sql(f"UPDATE evidence_rows SET {change} WHERE kind = 'hold'")
    with pytest.raises(EvidenceError, match="legal hold; nothing was erased"):
        backend.ledger.erase(thread="t", reason="Asked.")
    backend.ledger.unhold("t", reason="Settled.")
    assert backend.ledger.erase(thread="t", reason="Asked.").unverified


@both
def test_a_damaged_hold_is_listed_beside_the_others(backend):
    for name in ("other", "t"):
        chat(backend, name)
        backend.ledger.hold(name, reason="Case 12.")
    other, damaged = backend.ledger.holds()
    drop_triggers(backend)
    backend.sql("UPDATE evidence_rows SET body = 'no' WHERE thread_id = 't'")
    missing = {"reason": "[missing]", "actor": "[missing]"}
    assert backend.ledger.holds() == [other, damaged | missing]
    assert cli.run("hold", "--db", backend.db).code == 0


@one
@pytest.mark.parametrize("until", ["'9999'", "NULL"])
def test_a_damaged_lease_belongs_to_no_run(backend, until):
    chat(backend, "t")
    backend.sql(f"UPDATE evidence_threads SET lease = 'x', lease_until = {until}")
    assert backend.ledger.erase(thread="t", reason="Asked.")
    assert places(backend.db, EMAIL) == []


@one
def test_a_text_in_an_unreadable_row_is_reported(backend, keys):
    paid(backend, keys)
    backend.sql(f"UPDATE evidence_rows SET body = '{EMAIL}' WHERE seq = 2")
    result = backend.ledger.erase(containing=EMAIL, reason="Asked.")
    assert result.remaining == {"t": ["rows hold the text in the unreadable row 2"]}


@both
def test_a_missing_or_wrong_key_is_not_taken_for_damage(backend, keys):
    right, wrong = (EncryptedSerializer.from_pycryptodome_aes(key=k * 16) for k in (b"a", b"b"))
    graph = paid(backend, keys, backend.open(backend.policy, serde=right))
    first = "digest = (SELECT min(digest) FROM evidence_values)"
    backend.sql(f"UPDATE evidence_values SET body = 'aes:AAAA' WHERE {first}")
    before = dump(backend.db)
    for how in HOW.values():
        with pytest.raises(EvidenceError, match="is encrypted"):
            Ledger.open(backend.db).erase(**how, reason="Asked.")
        with pytest.raises(EvidenceError, match="key is wrong"):
            Ledger.open(backend.db, serde=wrong).erase(**how | {"thread": "t"}, reason="Asked.")
    assert dump(backend.db) == before
    result = Ledger.open(backend.db, serde=right).erase(containing=EMAIL, reason="Asked.")
    assert result.unverified
    assert "1 value(s) cannot be decrypted" in result.remaining["t"][0]
    assert backend.get_state(graph).values["said"] == ["Sent to [erased]."]
    assert places(backend.db, "Sent to") == []


@both
@pytest.mark.parametrize("secret", ["x", f"aes:{'A' * 44}"])
def test_a_damaged_secret_stops_no_hold_and_only_an_erasure_replaces_it(backend, secret):
    right, wrong = (EncryptedSerializer.from_pycryptodome_aes(key=k * 16) for k in (b"a", b"b"))
    serde = None if secret == "x" else right
    saver = backend.open(serde=serde, erase_on_delete=True)
    chat(backend, "t", saver=saver)
    backend.sql(f"UPDATE evidence_threads SET secret = '{secret}'")
    ledger = Ledger.open(backend.db, serde=serde)
    if serde:
        with pytest.raises(EvidenceError, match="key is wrong"):
            Ledger.open(backend.db, serde=wrong).hold("t", reason="Disputed.")

    ledger.hold("t", reason="Disputed.")
    with pytest.raises(EvidenceError, match="legal hold"):
        saver.delete_thread("t")
    assert [hold["reason"] for hold in ledger.holds()] == ["Disputed."]
    saver.ledger.unhold("t", reason="Settled.")
    assert backend.sql("SELECT secret FROM evidence_threads") == [(secret,)]
    assert bool(places(backend.db, "Disputed", "Settled")) == (not serde)

    with pytest.warns(RuntimeWarning, match="erased all the same"):
        saver.delete_thread("t")
    report = ledger.verify()
    assert (report.problems, [each.code for each in report.findings]) == ([], ["erased_unverified"])
    assert places(backend.db, EMAIL) == []


@one
@pytest.mark.parametrize("lost", ["the value's form", "what refers to it"])
def test_a_personal_erasure_says_when_damage_may_hide_a_field(backend, lost):
    async def note(state):
        return None

    backend.invoke(backend.chain(TypedDict("Who", {"email": str}), note), {"email": EMAIL})
    drop_triggers(backend)
    remove(backend, "t")
    refers = "DELETE FROM evidence_values WHERE body LIKE '%$personal%'"
    backend.sql(DAMAGE["unreadable values"] if lost == "the value's form" else refers)
    result = backend.ledger.erase(thread="t", personal=True, reason="Asked.")
    assert "may not be known" in str(result.remaining["t"])
    left = backend.sql(f"SELECT 1 FROM evidence_values WHERE {HOLDING}")
    assert bool(left) == (lost == "what refers to it")


@both
def test_a_thread_that_langgraphs_own_saver_has_gone_on_with_is_not_old(backend):
    async def note(state):
        return state

    backend.invoke(backend.chain(dict, note), {"n": 1})
    cutoff = datetime.now(UTC)
    name = "PostgresSaver" if backend.is_postgres else "SqliteSaver"
    theirs = getattr(import_module(f"langgraph.checkpoint.{backend.kind}"), name)
    graph = backend.chain(dict, note, saver=backend.enter(theirs.from_conn_string(backend.db)))
    graph.invoke({"n": 2}, thread())
    assert backend.ledger.erase(before=cutoff, reason="Old.").threads == []
    assert graph.get_state(thread()).values == {"n": 2}
