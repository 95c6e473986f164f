"""Forgeries that leave a thread's chain as it is, and put something beside it."""

import pytest

from langgraph_evidence import EvidenceError, GateError, Policy
from langgraph_evidence.record.canonical import canonical, timestamp
from langgraph_evidence.store import requests
from langgraph_evidence.verify import standalone as verifier
from tests.forgeries import judges
from tests.forgeries.honest import NOTE, T, correctable, held, next_door, paid, waiting
from tests.forgeries.kit import FALSE_AMOUNT, LIE, Forger
from tests.support.backend import thread
from tests.support.matrix import one_case_on_other_savers

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture(params=["sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def stage(stage):
    stage.clear()
    return stage


def insert(stage, row):
    columns = map(row.get, ("thread", "seq", "kind", "time", "node", "request"))
    stage.sql("INSERT INTO evidence_rows VALUES (?, ?, ?, ?, ?, ?, ?)", *columns, canonical(row))


def test_a_row_before_the_first_is_a_problem_and_replaces_no_request(stage):
    played, forger = stage.set(paid), Forger(stage)
    row = forger.row("request")
    row["fields"][0] = forger.value([["action", "amount"], FALSE_AMOUNT])
    insert(stage, row | {"seq": 0})
    assert "outside its chain" in judges.verify_database(stage, played.seal).text
    assert stage.ledger.explain(row["request"])["chose"]["action"]["amount"] == 4000


def test_another_thread_cannot_take_the_id_of_a_request(stage, tmp_path):
    played = stage.set(next_door)
    [(taken,)] = stage.sql("SELECT id FROM evidence_requests WHERE thread_id = 'other'")
    Forger(stage).request(20, request=taken).pay().finish()
    judges.export(stage, played, folder := tmp_path / "export")
    for said in (
        judges.verify_database(stage, played.seal),
        judges.verify_export(stage, folder, played.seal),
    ):
        assert (said.verdict, "is also used in thread" in said.text) == ("problem", True)
    assert not stage.ledger.verify("other").ok
    with pytest.raises(EvidenceError, match="more than one thread"):
        stage.ledger.explain(taken)


def stray(stage, seq, request=None, kind="refused"):
    row = {"v": 1, "kind": kind, "time": timestamp(), "code": "busy", "attempt": 1}
    insert(stage, row | {"thread": "t", "seq": seq, "request": request})


@one_case_on_other_savers
@pytest.mark.parametrize("strays", [[500], [500, 501], [0.25, 2]])
@pytest.mark.parametrize("move", ["reject", "approve", "cancel", "pass by rule"])
def test_no_request_is_added_to_while_a_row_could_be_slipped_in_before(stage, move, strays):
    if "://" in stage.db:  # Postgres has only whole numbers.
        strays = [seq for seq in strays if seq >= 1]
    with stage.desk() as desk:
        payload, last = desk.ask(80), len(Forger(stage).bodies)
        for seq in strays:
            stray(stage, last + seq)
        moves = {
            "cancel": lambda: stage.ledger.cancel(payload["request"]["id"], actor="a", reason="b"),
            "pass by rule": lambda: desk.run({"amount": 5}, T),
        }
        for _ in range(2):  # The second time, this process has written after the gap.
            with pytest.raises(GateError, match="not numbered one by one"):
                moves.get(move, lambda: desk.file(payload, move))()
        desk.run({"amount": 7}, thread("other"))
    added = {row.kind for row in stage.ledger.rows("t") if row.seq > last}
    assert (desk.paid, added & {"receipt", "cancelled", "request", "pass"}) == ([7], set())


@on_sqlite
def test_a_row_with_text_for_its_number_stops_the_thread_with_a_message(stage):
    with stage.desk() as desk:
        desk.ask(80)
        stray(stage, "x")
        with pytest.raises(GateError, match="not numbered one by one"):
            desk.run({"amount": 5}, T)
    assert desk.paid == []


@on_sqlite
def test_a_row_with_a_fraction_for_its_number_does_not_undo_a_cancellation(stage):
    with stage.desk() as desk:
        id = desk.ask(80)["request"]["id"]
        stage.ledger.cancel(id, actor="clerk", reason="Not needed.")
        stray(stage, Forger(stage).row("cancelled")["seq"] - 0.5, id, "pass")
    assert stage.ledger._session.read(requests.case("t", id)).passes == []


@on_sqlite
def test_a_row_before_a_request_does_not_hide_its_rejection(stage):
    with stage.desk() as desk:
        desk.run({"amount": 5}, thread("t"))
        desk.file(payload := desk.ask(80), "reject")
        stage.sql("DELETE FROM evidence_rows WHERE seq = 2")
        stray(stage, 2, payload["request"]["id"])
        desk.saver.policy = Policy.from_text(stage.policy_text.replace("lte = 50", "lte = 100"))
        desk.run(None, T)
    assert desk.paid == [5]


@pytest.mark.parametrize("twin", ["other action", "other thread"])
def test_a_twin_before_a_request_does_not_hide_its_rejection(stage, twin):
    with stage.desk() as desk:
        desk.run({"amount": 5}, thread("t"))
        desk.file(desk.ask(80), "reject")
    row = (forger := Forger(stage)).row("request")
    if twin == "other action":
        row["fields"][0] = forger.value([["action", "amount"], FALSE_AMOUNT])
    else:
        row["header"]["thread"] = "other"
    forger.sql("DELETE FROM evidence_rows WHERE seq = 2")
    insert(stage, row | {"seq": 2, "place": "elsewhere"})
    with stage.desk() as desk:
        desk.saver.policy = Policy.from_text(stage.policy_text.replace("lte = 50", "lte = 100"))
        with pytest.raises(EvidenceError, match="opened more than once"):
            desk.run(None, T)
    assert desk.paid == []


@on_sqlite
@pytest.mark.parametrize("scene", [waiting, held])
def test_a_value_that_poses_as_encrypted_is_a_finding(stage, scene):
    played, forger = stage.set(scene), Forger(stage)
    if scene is waiting:
        forger.request(50_000, rule_for=20).pay().finish()
    posing = "UPDATE evidence_values SET salt = '', body = 'aes:AAAA' WHERE body LIKE ?"
    forger.sql(posing, '[["action","amount"]%')
    assert judges.verify_database(stage, played.seal).codes == {"unread_values"}


@on_sqlite
def test_the_first_releases_form_cannot_pass_off_a_later_state(stage, tmp_path, monkeypatch):
    played, forger = stage.set(paid), Forger(stage)
    data = forger.altered(forger.row("checkpoint", 2)["data"], NOTE, LIE)
    forger.repeat("checkpoint", 2, data=data).finish()
    decision, folder = verifier.Thread.decision, tmp_path / "export"
    with monkeypatch.context() as patch:
        patch.setattr(verifier.Thread, "decision", lambda *given, **_: decision(*given[:3], True))
        stage.ledger.export(folder)
    assert LIE in (folder / "decisions.jsonl").read_text()
    assert judges.verify_export(stage, folder, played.seal).codes == {"older_form"}


@on_sqlite
@pytest.mark.parametrize("hidden", ["withheld", "erased"])
def test_a_correction_of_a_field_that_is_not_editable_cannot_hide_as_personal(
    stage, tmp_path, hidden
):
    played = stage.set(correctable)
    Forger(stage).correct("eve@example.com", "email").decide("finance-lead").finish()
    if hidden == "erased":
        stage.ledger.erase(thread="t", personal=True, reason="Asked to.")
        assert "unchecked_correction" in judges.verify_database(stage, played.seal).codes
    stage.ledger.export(folder := tmp_path / "export", redact=hidden == "withheld")
    assert "unchecked_correction" in judges.verify_export(stage, folder, played.seal).codes
