"""Whole threads, retention, holds, threads older than the log, and the database's own copies."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime
from typing import TypedDict

import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from langgraph_evidence import EvidenceError, Ledger, sign
from langgraph_evidence.store.backends.sqlite import SQLITE
from tests.support.backend import payloads, thread
from tests.support.erasing import EMAIL, litter, places

both = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
one = pytest.mark.parametrize("kind", ["sqlite"])


class State(TypedDict, total=False):
    note: str
    more: list
    amount: int


def shop(backend, saver=None):
    async def refund(state):
        if "amount" in state:
            await backend.gate({"amount": state["amount"], "note": state["note"]})
        return {"more": [state["note"]]}

    return backend.chain(State, refund, saver=saver)


def stock_saver(backend):
    saver = PostgresSaver if backend.is_postgres else SqliteSaver
    return backend.enter(saver.from_conn_string(backend.db))


def chat(backend, name, note=EMAIL, saver=None, **more):
    return backend.invoke(shop(backend, saver), {"note": note, **more}, thread(name, about=note))


def erased(result):
    return [each.thread for each in result.threads]


@both
def test_a_whole_thread_goes_and_its_rows_signatures_and_seals_stay(backend, keys, tmp_path):
    [payload] = payloads(chat(backend, "t", amount=400))
    backend.resume(shop(backend), sign(payload, keys.lead, reason="Fine by me."))
    chat(backend, "other", "another customer")
    rows, other = list(backend.ledger.rows("t")), list(backend.ledger.rows("other"))
    backend.ledger.seal(keys.support, seal := tmp_path / "seal.json")

    backend.ledger.erase(thread="t", reason="Account closed.")

    assert places(backend.db, EMAIL, "Fine by me.", *payload["salts"].values()) == []
    assert backend.get_state(shop(backend)).values == {}
    assert list(backend.ledger.rows("t"))[:-2] == rows
    assert list(backend.ledger.rows("other")) == other
    report = backend.ledger.verify(seal=seal)
    assert (report.problems, report.counts["signatures"]) == ([], 1)
    assert backend.ledger.rebuild().ok
    assert backend.ledger.state_at("t", rows[-1].seq)["values"] == "[erased]"
    assert "[erased]" in str(backend.ledger.explain(payload["request"]["id"]))
    why, then = [item["text"] for item in backend.ledger.log("t", last=2)]
    assert why.startswith("All the thread's content was erased")
    assert "Account closed." in why
    assert then == "The thread was deleted from the application's tables. Its rows stay."
    assert erased(backend.ledger.erase(thread="t", reason="Again.")) == []
    assert chat(backend, "t", "a new start")["more"] == ["a new start"]
    assert backend.ledger.verify().ok


@both
def test_retention_takes_idle_threads_and_leaves_pending_held_and_active_ones(backend):
    for name in ("idle", "held", "active"):
        chat(backend, name)
    chat(backend, "pending", amount=400)
    chat(backend, "unrecorded", saver=stock_saver(backend))
    cutoff = datetime.now(UTC)
    chat(backend, "active")
    chat(backend, "unrecorded and new", saver=stock_saver(backend))
    backend.ledger.hold("held", reason="Case 12.")

    result = backend.ledger.erase(before=cutoff, reason="Retention.")

    assert (result.ok, erased(result)) == (True, ["idle", "unrecorded"])
    assert [kept.thread for kept in result.kept] == ["held", "pending"]
    left = {name for (name,) in backend.sql("SELECT thread_id FROM checkpoints")}
    assert left == {"held", "active", "pending", "unrecorded and new"}
    assert len(backend.ledger.pending()) == 1
    backend.ledger.unhold("held", reason="Settled.")
    assert erased(backend.ledger.erase(before=cutoff, reason="Retention.")) == ["held"]
    assert backend.ledger.verify().ok


@both
@pytest.mark.parametrize("recorded", [True, False])
def test_a_hold_blocks_erasure_until_it_is_lifted(backend, recorded):
    ledger = backend.ledger
    chat(backend, "t", saver=None if recorded else stock_saver(backend))
    chat(backend, "free")
    ledger.hold("t", reason="Case 12.")
    assert [(hold["thread"], hold["reason"]) for hold in ledger.holds()] == [("t", "Case 12.")]
    with pytest.raises(EvidenceError, match="already"):
        ledger.hold("t", reason="Case 13.")
    with pytest.raises(EvidenceError, match="legal hold; nothing was erased"):
        ledger.erase(thread="t", reason="Asked.")
    result = ledger.erase(containing=EMAIL, reason="Asked.")
    assert (result.ok, erased(result), result.blocked[0].thread) == (False, ["free"], "t")
    assert backend.get_state(shop(backend)).values["note"] == EMAIL
    assert ledger.verify().ok
    ledger.unhold("t", reason="Settled.")
    assert ledger.holds() == []
    assert ledger.erase(containing=EMAIL, reason="Asked.").ok
    assert places(backend.db, EMAIL) == []
    assert [row.kind for row in ledger.rows("t")][-3:] == ["hold", "unhold", "erased"]
    assert ledger.verify().ok


@both
def test_checkpoints_older_than_the_log_lose_the_text_and_stay(backend):
    for name in ("adopted", "unrecorded"):
        chat(backend, name, f"I am {EMAIL}", stock_saver(backend))
        chat(backend, name, "Later.", stock_saver(backend))
    chat(backend, "adopted", "Recorded.")

    def notes(name):
        history = backend.call(shop(backend), "get_state_history", thread(name))
        return [[s.values.get("note"), s.values.get("more"), s.metadata["about"]] for s in history]

    before = {name: notes(name) for name in ("adopted", "unrecorded")}
    result = backend.ledger.erase(containing=EMAIL, reason="Asked.")
    assert all(each.older for each in result.threads)
    assert places(backend.db, EMAIL) == []
    assert repr({name: notes(name) for name in before}) == repr(before).replace(EMAIL, "[erased]")
    assert backend.ledger.verify().ok
    chat(backend, "unrecorded", "Recorded.")
    assert backend.ledger.verify().ok
    assert backend.ledger.rebuild().ok
    assert len(notes("unrecorded")) == len(before["adopted"])


KILLED = """
import os, sys
from langgraph_evidence import Ledger
from langgraph_evidence.requests import index

def reindex(txn, *rest, real=index.reindex):
    return os._exit(9) if txn.thread == "second" else real(txn, *rest)

index.reindex = reindex  # The last step: values are deleted and checkpoints rewritten by then.
Ledger.open(sys.argv[1]).erase(containing=sys.argv[2], reason="Asked.")
"""


@both
def test_a_kill_leaves_each_thread_erased_or_untouched(backend):
    chat(backend, "first"), chat(backend, "second")
    killed = subprocess.run([sys.executable, "-c", KILLED, backend.db, EMAIL], timeout=60)
    assert killed.returncode == 9
    notes = [
        backend.get_state(shop(backend), thread(t)).values["note"] for t in ("first", "second")
    ]
    assert notes == ["[erased]", EMAIL]
    assert backend.ledger.verify().ok
    assert erased(backend.ledger.erase(containing=EMAIL, reason="Asked.")) == ["second"]
    assert places(backend.db, EMAIL) == []


@one
def test_free_pages_and_the_wal_are_cleared_or_the_erasure_says_so(backend, monkeypatch):
    monkeypatch.setattr(SQLITE, "busy_milliseconds", 10)
    chat(backend, "t")
    [(secret,)] = backend.sql("SELECT secret FROM evidence_threads")
    litter(backend.db, EMAIL)
    with closing(sqlite3.connect(backend.db)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM checkpoints").fetchall()
        result = Ledger.open(backend.db).erase(containing=EMAIL, reason="Asked.")
        assert (result.ok, erased(result)) == (False, ["t"])
        assert "its WAL may still hold" in result.uncleared
        assert "app.db-wal" in places(backend.db, EMAIL)
        reader.rollback()
        assert Ledger.open(backend.db).erase(containing=EMAIL, reason="Asked.").ok
        assert places(backend.db, EMAIL, secret) == []


@pytest.mark.parametrize("kind", ["postgres"])
def test_postgres_keeps_no_samples_of_content(backend):
    def samples():
        query = "SELECT pg_stats::text FROM pg_stats WHERE schemaname = current_schema()"
        return str(backend.sql(query))

    chat(backend, "t"), chat(backend, "u")
    backend.sql("ANALYZE checkpoints, evidence_values")
    assert "checkpoint_id" in samples()
    assert EMAIL not in samples()
    backend.sql("ALTER TABLE checkpoints ALTER metadata SET STATISTICS -1")  # As stock made it.
    backend.sql("ANALYZE checkpoints")
    assert EMAIL in samples()
    assert backend.ledger.erase(containing=EMAIL, reason="Asked.").ok
    assert EMAIL not in samples()
    assert chat(backend, "t", "Still here.")["more"] == ["Still here."]


def test_erase_on_delete_takes_the_evidence_too(backend):
    saver = backend.open(backend.policy, erase_on_delete=True)
    chat(backend, "t", saver=saver, amount=400)
    chat(backend, "plain", "another customer")
    backend.ledger.hold("t", reason="Case 12.")
    with pytest.raises(EvidenceError, match="legal hold"):
        backend.call(saver, "delete_thread", "t")
    backend.ledger.unhold("t", reason="Settled.")
    backend.call(saver, "delete_thread", "t")
    backend.call(saver, "delete_thread", "never seen")
    backend.call(backend.saver, "delete_thread", "plain")
    assert places(backend.db, EMAIL) == []
    assert "evidence_values" in places(backend.db, "another customer")
    assert backend.ledger.pending() == []
    assert backend.ledger.verify().ok
