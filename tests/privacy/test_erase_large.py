"""A large thread takes little memory, and is planned before the lock is taken."""

import os
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.privacy import erase
from langgraph_evidence.record import decode
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.store import pages, scratch
from tests.privacy.test_erase import agent_turn
from tests.privacy.test_erase_threads import both, chat, one, shop, stock_saver
from tests.support.backend import thread
from tests.support.erasing import EMAIL, places
from tests.support.graphs import drop_triggers


@both
def test_the_smallest_pages_and_a_scratch_file_give_the_same_results(
    backend, keys, monkeypatch, tmp_path
):
    agent_turn(backend, keys)
    how = {"thread": "t", "personal": True, "reason": "Asked."}
    report, preview = backend.ledger.verify(), backend.ledger.erase(**how, preview=True)
    monkeypatch.setattr(scratch, "LARGE", 0)
    monkeypatch.setattr(pages, "ROWS", 3)
    monkeypatch.setattr(pages, "BYTES", 1000)
    monkeypatch.setattr(erase, "VALUES_PER_ROW", 4)
    assert backend.ledger.verify() == report
    assert backend.ledger.erase(**how) == preview
    assert places(backend.db, EMAIL) == []
    assert backend.ledger.erase(thread="t", reason="Closed.").unverified == []
    listed = [len(row.values) for row in backend.ledger.rows("t") if row.kind == "erased"]
    assert (max(listed), sum(listed) > preview.threads[0].values > 4) == (4, True)
    for report in (backend.ledger.verify(), backend.ledger.export(tmp_path / "export")):
        assert (report.problems, report.findings) == ([], [])


@both
def test_memory_holds_a_few_states_and_not_the_thread(backend, monkeypatch):
    size, steps = 50_000, 40
    for module, limit in ((scratch, "LARGE"), (pages, "BYTES"), (decode, "_MEMO_BYTES")):
        monkeypatch.setattr(module, limit, size)
    for _ in range(steps):
        chat(backend, "t", EMAIL, more=[os.urandom(size // 2).hex()])
    ledger = backend.ledger
    for job in (ledger.verify, lambda: ledger.erase(thread="t", reason="Asked.")):
        tracemalloc.start()
        try:
            assert job().ok
            assert tracemalloc.get_traced_memory()[1] < size * steps * 0.75
        finally:
            tracemalloc.stop()


@one
def test_only_the_table_rows_that_change_are_written(backend):
    for note in ("First.", "Second.", EMAIL):
        chat(backend, "t", note)
    holding = f"SELECT count(*) FROM checkpoints WHERE instr(metadata, CAST('{EMAIL}' AS BLOB))"
    [(expected,)] = backend.sql(holding)
    backend.sql("CREATE TABLE touched (n)")
    for event in ("INSERT", "UPDATE", "DELETE"):
        note = "BEGIN INSERT INTO touched VALUES (1); END"
        backend.sql(f"CREATE TRIGGER on_{event} AFTER {event} ON checkpoints {note}")
    backend.ledger.erase(containing=EMAIL, reason="Asked.")
    assert len(backend.sql("SELECT * FROM touched")) == expected == 3


@both
@pytest.mark.parametrize("meanwhile", ["run", "runs every time", "stock run", "hold"])
def test_what_is_written_after_the_plan_counts(backend, monkeypatch, meanwhile):
    chat(backend, "t")
    drop_triggers(backend)
    ledger, calls = Ledger.open(backend.db), []
    write = ledger._session.log.write

    def write_late(*arguments):
        calls.append(1)
        if meanwhile == "hold" and len(calls) == 1:
            backend.ledger.hold("t", reason="Case 12.")
        elif len(calls) == 1 or meanwhile == "runs every time":
            saver = stock_saver(backend) if meanwhile == "stock run" else None
            chat(backend, "t", f"Still {EMAIL}", saver)
        return write(*arguments)

    monkeypatch.setattr(ledger._session.log, "write", write_late)
    result = ledger.erase(containing=EMAIL, reason="Asked.")
    note = backend.get_state(shop(backend), thread()).values["note"]
    assert (result.ok, note) == (
        (False, EMAIL) if meanwhile == "hold" else (True, "Still [erased]")
    )
    assert bool(places(backend.db, EMAIL)) == (meanwhile == "hold")


@one
def test_a_lease_that_lapses_while_the_erasure_is_planned_still_blocks(
    backend, let_pass, monkeypatch
):
    """On SQLite, the erasure of other threads keeps a healthy run from renewing."""
    chat(backend, "t")
    until = timestamp(datetime.now(UTC) + timedelta(seconds=30))
    backend.sql(f"UPDATE evidence_threads SET lease = 'elsewhere 1 run', lease_until = '{until}'")
    plan = erase._plan
    monkeypatch.setattr(erase, "_plan", lambda *given: let_pass(minutes=5) or plan(*given))
    with pytest.raises(EvidenceError, match="a run is at a gate"):
        backend.ledger.erase(thread="t", reason="Asked.")
    assert backend.ledger.erase(thread="t", reason="Asked again.")
