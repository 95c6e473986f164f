import sys
from typing import TypedDict

import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver

from langgraph_evidence import EvidenceError, Ledger, gated, sign
from tests.support.backend import payloads, thread
from tests.support.erasing import EMAIL, dump, places
from tests.support.models import ScriptedModel

pytest.importorskip("Crypto", reason="LangGraph's AES cipher needs pycryptodome")

KEY = "0123456789abcdef"
both = pytest.mark.parametrize("kind", ["sqlite", "postgres"])


class State(TypedDict, total=False):
    email: str
    said: list


def serde(key=KEY):
    return EncryptedSerializer.from_pycryptodome_aes(key=key.encode())


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("LANGGRAPH_AES_KEY", raising=False)


def paid(backend, keys, saver):
    async def refund(amount, email):
        return f"Sent to {email}."

    async def work(state):
        model = ScriptedModel(replies=[f"Dear {EMAIL}"])
        reply = await backend.acall(model, "invoke", state["email"])
        sent = await backend.result(gated(backend.node(refund))(400, state["email"]))
        return {"said": [reply.text, sent, "in confidence"]}

    graph = backend.chain(State, work, saver=saver)
    [payload] = payloads(backend.invoke(graph, {"email": EMAIL}, thread(actor=EMAIL, about=EMAIL)))
    backend.resume(graph, sign(payload, keys.lead, reason="Spoke in confidence."))
    return graph, payload


def in_evidence(db, *texts):
    return [place for place in places(db, *texts) if place.startswith("evidence_")]


def test_no_plaintext_reaches_the_evidence_tables(backend, keys, monkeypatch):
    _, payload = paid(backend, keys, backend.open(backend.policy, serde=serde()))
    assert in_evidence(backend.db, EMAIL, "in confidence", *payload["salts"].values()) == []
    assert all(":" in secret for (secret,) in backend.sql("SELECT secret FROM evidence_threads"))

    keyless = Ledger.open(backend.db)
    report = keyless.verify()
    assert (report.ok, report.counts["signatures"]) == (True, 1)
    assert "no key was given" in str(report.notes)
    assert [finding.code for finding in report.findings] == ["unread_values"]
    assert Ledger.open(backend.db, serde=serde()).verify().findings == []
    for read in (lambda: keyless.state_at("t"), lambda: keyless.erase(thread="t", reason="No.")):
        with pytest.raises(EvidenceError, match="LANGGRAPH_AES_KEY"):
            read()
    with pytest.raises(EvidenceError, match="key is wrong"):
        Ledger.open(backend.db, serde=serde("x" * 16)).state_at("t")

    assert Ledger.open(backend.db, serde=serde()).state_at("t")["values"]["email"] == EMAIL
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    assert Ledger.open(backend.db).state_at("t")["values"]["email"] == EMAIL
    assert Ledger.open(backend.db).verify().counts["checkpoints"] > 0


@both
def test_erasure_reaches_encrypted_content_and_encrypts_what_is_left(backend, keys):
    graph, _ = paid(backend, keys, backend.open(backend.policy, serde=serde()))
    theirs = PostgresSaver if backend.is_postgres else SqliteSaver
    older = backend.enter(theirs.from_conn_string(backend.db))
    older.serde = serde()

    async def work(state):
        return {}

    given = {"said": [EMAIL, "in confidence"]}
    backend.invoke(backend.chain(State, work, saver=older), given, thread("older"))
    with pytest.raises(EvidenceError, match="LANGGRAPH_AES_KEY"):
        Ledger.open(backend.db).erase(thread="older", containing=EMAIL, reason="Asked.")

    ledger = Ledger.open(backend.db, serde=serde())
    assert len(ledger.erase(containing=EMAIL, reason="Asked in confidence.").threads) == 2
    assert backend.get_state(graph).values["said"][:2] == ["Dear [erased]", "Sent to [erased]."]
    assert backend.get_state(graph, thread("older")).values["said"][0] == "[erased]"
    assert places(backend.db, EMAIL, "in confidence") == []
    assert ledger.verify().ok
    assert Ledger.open(backend.db).verify().ok


@both
def test_a_ledger_with_a_key_encrypts_nothing_that_the_application_did_not(backend, keys):
    graph, _ = paid(backend, keys, backend.saver)
    ledger = Ledger.open(backend.db, serde=serde())
    ledger.erase(containing=EMAIL, reason="Asked.")
    assert ledger.rebuild().ok
    assert b"aes" not in b"".join(dump(backend.db)[t] for t in ("evidence_threads", "checkpoints"))
    assert backend.get_state(graph).values["email"] == "[erased]"


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_key_that_cannot_be_used_says_why_if_it_is_needed(backend, keys, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "short")
    assert Ledger.open(backend.db).verify().ok
    paid(backend, keys, backend.open(backend.policy, serde=serde()))
    with pytest.raises(EvidenceError, match="16, 24, or 32 bytes"):
        Ledger.open(backend.db)
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    monkeypatch.setitem(sys.modules, "Crypto.Cipher", None)
    with pytest.raises(EvidenceError, match="pip install pycryptodome"):
        Ledger.open(backend.db)
