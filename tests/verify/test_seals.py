import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from langgraph_evidence import EvidenceError
from langgraph_evidence.approval.receipt import NAMESPACE
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.store import read
from tests.support.backend import Backend
from tests.support.cli import run
from tests.support.exports import ODD_ID, Desk, check, lines
from tests.support.graphs import drop_triggers, stock_tables

both = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
one = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def desk(backend, keys):
    desk = Desk(backend, keys)
    for name in ("a", "b", ODD_ID):
        desk.put(name, note=name)
    return desk


def forget(backend, name):
    """Remove a thread so well that the database alone shows nothing."""
    for table in (*stock_tables(backend), "evidence_rows", "evidence_values", "evidence_threads"):
        backend.sql(f"DELETE FROM {table} WHERE thread_id = '{name}'")


def found(report):
    return [(problem.thread, problem.message) for problem in report.problems]


@both
def test_a_seal_says_how_much_is_newer(desk, keys, tmp_path, monkeypatch):
    monkeypatch.setattr(read, "PAGE", 2)
    db, seal, sealed = desk.backend.db, tmp_path / "seal", len(list(desk.ledger.rows()))
    assert (
        run("seal", "--db", db, "--key", keys.stranger, "--out", seal, "--json").json["threads"]
        == 3
    )
    desk.put("a", note="more")
    desk.put("new", note="more")
    done = run("verify", "--db", db, "--seal", seal, "--seal-key", f"{keys.stranger.path}.pub")
    assert done.code == 0
    assert f"{sealed} are covered by seal 1" in done.out
    assert f"{len(list(desk.ledger.rows())) - sealed} are newer" in done.out


@both
def test_a_seal_exposes_what_no_chain_can(desk, keys, tmp_path):
    desk.put("cut", note=1)
    desk.ledger.seal(keys.stranger, seal := tmp_path / "seal")
    drop_triggers(desk.backend)
    desk.backend.sql("DELETE FROM evidence_rows WHERE thread_id = 'cut' AND kind = 'end'")
    for name in "ab":
        forget(desk.backend, name)
    for _ in range(2):
        desk.put("b", note="another story")
    assert desk.ledger.verify().ok
    told = dict(found(desk.ledger.verify(seal=seal)))
    assert list(told) == ["a", "b", "cut"]
    for name, word in zip(told, ("vanished", "rewritten", "tail was cut"), strict=True):
        assert word in told[name]
        assert found(desk.ledger.verify(name, seal=seal)) == [(name, told[name])]
    assert desk.ledger.verify(ODD_ID, seal=seal).ok


@both
def test_seals_and_exports_hold_while_writers_write(desk, keys, tmp_path):
    stop = threading.Event()

    def write(name):
        with Backend(desk.backend.kind, desk.backend.db, setup=False) as backend:
            writer = Desk(backend, keys)
            while writer.put(name, note="on") and not stop.wait(0.005):
                pass

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, name) for name in "ab"]
        try:
            for number in range(4):
                desk.ledger.seal(keys.stranger, tmp_path / f"seal{number}")
                desk.ledger.export(tmp_path / f"export{number}")
        finally:
            stop.set()
    assert [writer.result() for writer in writers] == [None, None]
    assert desk.ledger.verify(seal=sorted(tmp_path.glob("seal*"))).ok
    assert all(check(tmp_path / f"export{n}", "--seal", tmp_path / "seal0")["ok"] for n in range(4))


@one
def test_each_seal_names_the_one_before(desk, keys, tmp_path):
    first, second = (desk.ledger.seal(keys.stranger, tmp_path / name) for name in "12")
    assert (first["previous"], second["previous"]) == (None, first["digest"])
    assert first["root"] != second["root"]
    desk.backend.sql("DELETE FROM evidence_seals")
    for name in "34":
        desk.ledger.seal(keys.stranger, tmp_path / name)
    for pair, ok in (("21", True), ("11", True), ("13", False), ("14", False)):
        assert desk.ledger.verify(seal=[tmp_path / name for name in pair]).ok == ok


@one
def test_a_changed_seal_fails_and_a_resaved_one_holds(desk, keys, tmp_path):
    desk.ledger.seal(keys.stranger, seal := tmp_path / "seal")
    first, *leaves = lines(tmp_path, "seal")
    as_receipt = sign_bytes(canonical(first["statement"]).encode(), keys.stranger, NAMESPACE)

    def verify(*documents, **options):
        seal.write_text("\ufeff" + "".join(f"{json.dumps(d)}\r\n" for d in documents) + "\r\n")
        return " ".join(message for _, message in found(desk.ledger.verify(seal=seal, **options)))

    assert verify(first, *leaves) == ""
    assert "signed root" in verify(first, *leaves[1:])
    assert "signed root" in verify(first, leaves[0] | {"seq": 1}, *leaves[1:])
    assert "lacks the leaves" in verify(first)
    assert "does not match" in verify(first | {"statement": first["statement"] | {"number": 9}})
    assert "not made for the namespace" in verify(first | {"signature": as_receipt}, *leaves)
    assert "your sealing key" in verify(first, *leaves, seal_key=f"{keys.lead.path}.pub")
    desk.backend.sql(f"UPDATE evidence_meta SET log = '{'0' * 32}'")
    assert "another log" in verify(first, *leaves)


@one
def test_a_seal_that_fails_leaves_nothing_and_overwrites_nothing(desk, keys, tmp_path):
    (out := tmp_path / "seals").mkdir()
    (out / "taken").write_text("mine")
    with pytest.raises(EvidenceError, match="exists already"):
        desk.ledger.seal(keys.stranger, out / "taken")
    with pytest.raises(EvidenceError, match="cannot sign"):
        desk.ledger.seal(tmp_path / "no key", out / "new")
    assert [path.read_text() for path in out.iterdir()] == ["mine"]
    assert desk.ledger.seal(keys.stranger, out / "new")["number"] == 1


@both
def test_a_log_that_does_not_extend_its_last_seal_is_not_sealed(desk, keys, tmp_path):
    desk.put("cut", note=1)
    desk.ledger.seal(keys.stranger, tmp_path / "1")
    desk.put(ODD_ID, note="more")
    desk.ledger.seal(keys.stranger, tmp_path / "2")
    drop_triggers(desk.backend)
    desk.backend.sql("DELETE FROM evidence_rows WHERE thread_id = 'cut' AND kind = 'end'")
    for name in "ab":
        forget(desk.backend, name)
    desk.put("b", note="b")
    done = run("seal", "--db", desk.backend.db, "--key", keys.stranger, "--out", tmp_path / "3")
    assert (done.code, (tmp_path / "3").exists()) == (1, False)
    lost = "seal 2: thread 'a' is gone, thread 'b' was rewritten, thread 'cut' was cut."
    assert lost in done.err
    desk.backend.sql("UPDATE evidence_seals SET leaves = ''")
    with pytest.raises(EvidenceError, match="copy of that seal was changed"):
        desk.ledger.seal(keys.stranger, tmp_path / "3")


@both
def test_a_thread_that_is_dated_before_a_seal_that_lacks_it_is_named(desk, keys, tmp_path):
    desk.ledger.seal(keys.stranger, seal := tmp_path / "seal")

    def backdated(txn):
        yield from ()
        txn.now = "2001-01-01T00:00:00.000000Z"
        txn.append("end")

    desk.ledger._session.write("late", backdated)
    [(name, message)] = found(desk.ledger.verify(seal=seal))
    assert (name, message.startswith("it is dated 2001")) == ("late", True)
    assert desk.ledger.verify("a", seal=seal).ok
