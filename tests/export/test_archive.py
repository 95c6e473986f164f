"""Moving threads out of the database, and what still holds afterwards."""

import os
import shutil
import signal
import subprocess
import sys
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from pydantic import SecretStr

from langgraph_evidence import EvidenceError, Ledger, Policy
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.export import archive, archive_check, checking, folder
from langgraph_evidence.record.canonical import canonical, later, timestamp
from langgraph_evidence.runs.plan import drive
from langgraph_evidence.runs.writer import as_work
from langgraph_evidence.store.log import Txn
from tests.forgeries.test_enrolments import pay_anyway
from tests.support import cli
from tests.support.backend import sql, thread
from tests.support.enrolment import Team
from tests.support.exports import checked
from tests.support.graphs import drop_triggers, stock_saver
from tests.support.office import client_of
from tests.support.shop import Effects, Shop, State, limited, prepare, revoke_lead

both = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "archive"


def pay(shop, *names, amount=20):
    graph = shop.refund_graph()
    for name in names:
        shop.backend.invoke(graph, {"amount": amount}, thread(name))
    return graph


def move(shop, out, **options):
    return shop.ledger.archive(out, before=timestamp(), **options)


def kept(result):
    return {problem.thread: problem.message for problem in result.kept}


def bodies(ledger, name):
    return [row.body for row in ledger.rows(name)]


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize("history", ["tables", "log"])
def test_an_archived_thread_is_in_the_folder_and_takes_no_more_runs(shop, out):
    graph, backend = shop.refund_graph(), shop.backend
    shop.approve(graph, shop.ask(graph, config=thread("old")))
    rows, cutoff = bodies(shop.ledger, "old"), timestamp()
    pay(shop, "new")
    assert shop.ledger.archive(out, before=cutoff, preview=True).threads == ["old"]
    assert not out.exists()

    result = shop.ledger.archive(out, before=cutoff)
    assert (result.ok, result.threads, result.rows) == (True, ["old"], len(rows))
    assert bodies(Ledger.open(out), "old") == rows
    assert [row.kind for row in shop.ledger.rows("old")] == ["archived"]
    assert backend.sql("SELECT format FROM evidence_meta") == [(2,)]
    for table in ("checkpoints", "evidence_values", "evidence_requests"):
        assert backend.sql(f"SELECT DISTINCT thread_id FROM {table}") == [("new",)]
    with pytest.raises(Exception, match="append-only"):
        backend.sql("DELETE FROM evidence_rows")

    ran = []

    async def note(state):
        ran.append(state)

    with pytest.raises(EvidenceError, match="was archived"):
        backend.invoke(backend.chain(State, note), {"amount": 1}, thread("old"), durability="exit")
    with pytest.raises(EvidenceError, match="was archived"):
        backend.update_state(graph, thread("old"), {"amount": 1}, as_node="prepare")
    backend.call(backend.saver, "delete_thread", "old")
    assert ran == []
    assert backend.get_state(graph, thread("old")).values == {}
    assert shop.ledger.compact().ok
    assert shop.ledger.rebuild().ok
    report = shop.ledger.verify()
    assert (report.ok, report.findings, report.counts["archived threads"]) == (True, [], 1)
    assert any("1 archived thread(s) were not checked" in note for note in report.notes)


@both
def test_seals_from_before_and_after_hold_with_several_folders(shop, keys, tmp_path):
    seals, folders = [tmp_path / f"{n}.seal" for n in range(4)], [tmp_path / "a", tmp_path / "b"]
    pay(shop, "one")
    shop.ledger.seal(keys.lead, seals[0])
    pay(shop, "one")
    shop.ledger.seal(keys.lead, seals[1])
    move(shop, folders[0])
    pay(shop, "two")
    shop.ledger.seal(keys.lead, seals[2])
    pay(shop, "two")
    move(shop, folders[1])
    shop.ledger.export(tmp_path / "period", until=next(shop.ledger.rows("two")).last)
    shop.ledger.seal(keys.lead, seals[3])

    report = shop.ledger.verify(seal=seals, archives=folders)
    assert (report.problems, report.findings) == ([], [])
    assert report.counts["checked archived threads"] == 2
    assert report.counts["sealed rows"] == report.counts["rows"] == 2
    report = shop.ledger.verify(seal=seals, archives=folders[0])
    assert (report.problems, codes(report)) == ([], ["archive_unchecked"])
    assert shop.ledger.verify("one", seal=seals, archives=folders).findings == []
    assert shop.ledger.export(tmp_path / "later").ok
    report = checking.check(tmp_path / "later", held=seals)
    assert (report.problems, codes(report)) == ([], ["archive_unchecked"])
    assert checking.check(tmp_path / "period").counts["archived threads"] == 2
    assert "2 thread(s) were archived" in (tmp_path / "period" / "report.html").read_text("utf-8")
    assert bodies(Ledger.open(tmp_path / "later"), "one") == bodies(shop.ledger, "one")


@sqlite
def test_a_changed_folder_or_a_missing_thread_fails(backend, shop, keys, out, tmp_path):
    pay(shop, "t")
    shop.ledger.export(tmp_path / "other")
    shop.ledger.seal(keys.lead, tmp_path / "seal")
    move(shop, out)
    assert "fingerprint" in str(shop.ledger.verify(archives=tmp_path / "other").problems)
    values = out / "values.jsonl"
    values.write_text(values.read_text().replace("prepared", "repaired"))
    assert "in the archive" in str(shop.ledger.verify(archives=out).problems)

    copy = tmp_path / "copy.db"
    backend.sql(f"VACUUM INTO '{copy}'")
    for statement in ("DROP TRIGGER evidence_rows_no_delete", "DELETE FROM evidence_rows"):
        sql(str(copy), statement)
    assert "missing" in str(Ledger.open(copy).verify().problems)
    sql(str(copy), "DELETE FROM evidence_threads")
    assert "vanished" in str(Ledger.open(copy).verify(seal=tmp_path / "seal").problems)


@sqlite
def test_an_archive_of_a_rewritten_thread_fails_an_earlier_seal(shop, keys, out, tmp_path):
    pay(shop, "other")
    shop.backend.sql(f"VACUUM INTO '{tmp_path / 'fork.db'}'")
    pay(shop, "t")
    shop.ledger.seal(keys.lead, tmp_path / "seal")
    saver = shop.backend.open(shop.backend.policy, db=str(tmp_path / "fork.db"))
    for _ in range(2):
        shop.backend.invoke(shop.refund_graph(saver=saver), {"amount": 1})
    saver.ledger.archive(out, before=timestamp())
    [problem] = saver.ledger.verify(seal=tmp_path / "seal", archives=out).problems
    assert (problem.thread, problem.message[:16]) == ("t", "it was rewritten")


@both
def test_what_is_unfinished_held_or_counted_stays(shop, out):
    backend = shop.backend

    async def question(state):
        interrupt("Which?")

    pay(shop, "waiting", amount=400)
    pay(shop, "held", "done")
    shop.ledger.hold("held", reason="A dispute.")
    backend.invoke(backend.chain(State, question), {}, thread("paused"))
    stopping = backend.chain(State, prepare)
    backend.invoke(stopping, {}, thread("breakpoint"), interrupt_before=["prepare"])
    shop.change_policy(limited('{ per = ["order"], max = 9 }'))
    backend.invoke(shop.action_graph(), {"action": {"order": 1, "amount": 5}}, thread("counted"))

    result = move(shop, out)
    assert (result.ok, result.threads) == (True, ["done"])
    words = {"waiting": "open", "held": "hold", "counted": "limit"}
    words |= {"paused": "paused", "breakpoint": "paused"}
    assert kept(result).keys() == words.keys()
    assert all(word in kept(result)[name] for name, word in words.items())


@sqlite
def test_checkpoints_from_before_adoption_and_actions_in_doubt_stay(shop, out, monkeypatch):
    backend = shop.backend
    with SqliteSaver.from_conn_string(backend.db) as plain:
        backend.invoke(backend.chain(State, prepare, saver=plain), {}, thread("adopted"))
    pay(shop, "adopted")
    with monkeypatch.context() as killed:  # As if the process had died right after the pass.
        real = Txn.append
        killed.setattr(
            Txn, "append", lambda txn, kind, *a, **k: kind != "outcome" and real(txn, kind, *a, **k)
        )
        pay(shop, "t")
    backend.saver.delete_thread("t")
    reasons = kept(move(shop, out))
    assert "adopted" in reasons["adopted"]
    assert "in doubt" in reasons["t"]
    assert not out.exists()


@both
def test_limits_go_on_and_recount_after_passes_that_left_their_window(shop, out, let_pass):
    policy = shop.change_policy(limited('{ max = 2, window = "1h" }'))
    pay(shop, "first")
    let_pass(minutes=40)
    pay(shop, "second")
    let_pass(minutes=80)
    result = move(shop, out)
    assert (result.threads, [*kept(result)]) == (["first"], ["second"])
    assert shop.audit(policy) == []  # The second saw the first, which the recount cannot.
    assert shop.ledger.rebuild().ok
    pay(shop, "third", "fourth")
    assert len(shop.paid) == 3


@sqlite
@pytest.mark.parametrize("encrypted", [False, True])
def test_secrets_and_encrypted_threads_go_only_in_the_clear_and_on_request(backend, out, encrypted):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16) if encrypted else None
    saver = backend.open(serde=serde)
    note = "hunter2-token" if encrypted else SecretStr("hunter2-token")
    backend.invoke(backend.chain(State, prepare, saver=saver), {"note": note})
    assert "--in-clear" in kept(saver.ledger.archive(out, before=timestamp()))["t"]
    if encrypted:
        with pytest.raises(EvidenceError, match="encrypted"):
            Ledger.open(backend.db).archive(out, before=timestamp(), in_clear=True)
    else:
        saver.ledger.export(out)
        with pytest.raises(EvidenceError, match="withholds"):
            saver.ledger.archive(out, before=timestamp(), in_clear=True)
        shutil.rmtree(out)
    assert saver.ledger.archive(out, before=timestamp(), in_clear=True).threads == ["t"]
    assert "hunter2-token" in (out / "values.jsonl").read_text()
    assert saver.ledger.verify(archives=out).ok


@both
def test_a_thread_that_is_written_to_after_its_export_stays(shop, out, monkeypatch):
    pay(shop, "again", "plain", "quiet")
    flush, backend = archive._flush, shop.backend
    plain = (PostgresSaver if backend.is_postgres else SqliteSaver).from_conn_string(backend.db)

    def meanwhile(target):
        flush(target)
        pay(shop, "again")
        with plain as saver:
            backend.invoke(backend.chain(State, prepare, saver=saver), {}, thread("plain"))

    monkeypatch.setattr(archive, "_flush", meanwhile)
    result = move(shop, out)
    assert (result.threads, [*kept(result)]) == (["quiet"], ["again", "plain"])
    with pytest.raises(Exception, match="append-only"):
        backend.sql("DELETE FROM evidence_rows")
    monkeypatch.undo()
    backend.saver.delete_thread("plain")
    assert "give a new folder" in move(shop, out).blocked[0].message
    assert shop.ledger.verify(archives=out).ok


@both
@pytest.mark.parametrize("change", ["a limit", "a lease"])
def test_a_limit_or_a_lease_that_comes_after_the_export_keeps_a_thread(
    shop, out, monkeypatch, change
):
    pay(shop, "t")
    flush = archive._flush

    def meanwhile(target):
        flush(target)
        if change == "a limit":
            shop.change_policy(limited('{ sum = "amount", max = 100 }'))
            shop.ledger.count_limits()
        else:  # As that of a run on another host.
            until = later(timestamp(), 600)
            shop.backend.sql(
                f"UPDATE evidence_threads SET lease = 'a 1 b', lease_until = '{until}'"
            )

    monkeypatch.setattr(archive, "_flush", meanwhile)
    result = move(shop, out)
    assert (result.threads, [*kept(result)]) == ([], ["t"])


@sqlite
@pytest.mark.parametrize("field", ["prev", "seq"])
def test_an_archived_row_must_follow_the_last_row_in_its_folder(shop, out, field):
    pay(shop, "t")
    move(shop, out)
    drop_triggers(shop.backend)
    [row] = shop.ledger.rows("t")
    forged = row.fields | {field: "0" * 64 if field == "prev" else row.seq + 1}
    body = canonical(forged)
    shop.backend.sql(f"UPDATE evidence_rows SET seq = {forged['seq']}, body = '{body}'")
    [problem] = shop.ledger.verify(archives=out).problems
    assert "does not follow the thread's last row" in problem.message


@sqlite
def test_nothing_goes_if_the_folder_fails_its_check(shop, out, monkeypatch):
    pay(shop, "t")
    rows, write = bodies(shop.ledger, "t"), folder.write

    def losing(*args):
        write(*args)
        (out / "values.jsonl").write_text("")

    monkeypatch.setattr(folder, "write", losing)
    with pytest.raises(EvidenceError, match="No thread was removed"):
        move(shop, out)
    assert bodies(shop.ledger, "t") == rows


@sqlite
def test_a_thread_that_does_not_verify_is_blocked(backend, out):
    backend.invoke(backend.chain(State, prepare), {})
    backend.sql("UPDATE checkpoints SET metadata = '{}'")
    result = backend.ledger.archive(out, before=timestamp())
    assert (result.ok, result.threads, result.blocked[0].thread) == (False, [], "t")


@sqlite
@pytest.mark.parametrize("wrong", ["held", "approvers", "passes"])
def test_verify_exposes_an_archive_that_broke_the_rules(backend, keys, out, monkeypatch, wrong):
    shop = Shop(backend, keys, Effects(out.with_name("effects")))
    pay(shop, "t")
    if wrong == "held":
        shop.ledger.hold("t", reason="A dispute.")
        monkeypatch.setattr(archive, "holds", SimpleNamespace(in_force=lambda _: _nothing()))
    elif wrong == "approvers":
        shop.ledger._session.write(THREAD, as_work(lambda txn: txn.append("deleted") and None))
        monkeypatch.setattr(archive, "THREAD", "none")
        monkeypatch.setattr(archive, "_fingerprint", lambda *_: "0" * 64)
    else:
        summary = archive.archived.summary
        monkeypatch.setattr(
            archive.archived, "summary", lambda rows: summary(rows) | {"passes": []}
        )
    move(shop, out)
    monkeypatch.undo()
    words = {"held": "legal hold", "approvers": "never archived", "passes": "its passes"}[wrong]
    assert words in str(shop.ledger.verify(archives=out).problems)
    assert ("never archived" in str(shop.ledger.export(out / "later"))) == (wrong == "approvers")


def _nothing():
    yield from ()


@sqlite
def test_the_approvers_stay_and_are_copied(shop, out):
    pay(shop, "t")
    shop.ledger._session.write(THREAD, as_work(lambda txn: txn.append("deleted") and None))
    assert move(shop, out).threads == ["t"]
    assert bodies(Ledger.open(out), THREAD) == bodies(shop.ledger, THREAD) != []


KILLED = """
import os, signal, sys
from langgraph_evidence import Ledger
from langgraph_evidence.export import folder
from langgraph_evidence.store.log import Txn

db, out, before = sys.argv[1:]

def dying(owner, name, nth):
    real, calls = getattr(owner, name), []
    def counted(*args, **options):
        calls.append(1)
        if len(calls) == nth:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **options)
    setattr(owner, name, counted)

# While the folder is written, and then in the first and the second removal, with the rows deleted.
for place in ((folder._Writer, "add_thread", 2), (Txn, "append", 1), (Txn, "append", 2)):
    if not os.fork():
        dying(*place)
        Ledger.open(db).archive(out, before=before)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@both
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_kill_loses_nothing_and_the_same_command_finishes_the_work(shop, out):
    pay(shop, *"abc")
    rows, db, before = [bodies(shop.ledger, name) for name in "abc"], shop.backend.db, timestamp()
    done = subprocess.run([sys.executable, "-c", KILLED, db, out, before], capture_output=True)
    assert done.stdout.split() == [b"%d" % -signal.SIGKILL] * 3, done.stderr
    assert [bodies(shop.ledger, name) for name in "bc"] == rows[1:]
    assert shop.ledger.verify(archives=out).ok
    with pytest.raises(Exception, match="append-only"):
        shop.backend.sql("DELETE FROM evidence_rows")
    again = cli.run("archive", "--before", before, "--out", out, "--db", db, "--yes", "--json")
    assert (again.code, again.json["threads"]) == (0, ["b", "c"])
    assert [bodies(Ledger.open(out), name) for name in "abc"] == rows
    assert shop.ledger.verify(archives=out).counts["checked archived threads"] == 3


@sqlite
def test_the_command_asks_first_and_readers_then_say_archived(shop, out, policy_file):
    pay(shop, "t")
    request = shop.ledger.decisions()[0]["request"]
    db = ("--db", shop.backend.db)
    command = ("archive", "--before", timestamp(), "--out", out, *db)
    assert cli.run("archive", "--before", "1y", "--out", out, *db).out == "Archived nothing.\n"
    assert cli.run(*command, "--dry-run").out.startswith("Would archive 1 thread")
    assert (cli.run(*command, typed="n\n").code, out.exists()) == (1, False)
    assert "only copy" in cli.run(*command, typed="y\n").out
    assert "were checked" in cli.run("verify", "--archive", out, "--strict", *db).out
    erase = ("erase", "--reason", "Asked.", "--yes")
    for words, code in [
        (("log", "t"), 0),
        (("threads",), 0),
        (("grid",), 0),
        (("find", "prepared"), 0),
        (("decisions",), 0),
        (("state", "t"), 2),
        (("explain", request), 2),
        (("hold", "t", "--reason", "Late."), 2),
        ((*erase, "--thread", "t"), 2),
        ((*erase, "--containing", "prepared"), 0),
    ]:
        done = cli.run(*words, *db)
        assert (done.code, "archived" in done.out + done.err) == (code, True), (words, done)
    client = client_of(shop.backend.db, policy_file)
    page = client.get("/thread?id=t")
    assert (page.status_code, "was archived" in page.text) == (200, True)
    assert "Archived" in client.get("/threads").text
    assert "1 thread, archived" in client.get("/grid").text
    assert cli.run("explain", request, "--db", out).code == 0


@pytest.fixture
def unaudited(backend, keys, tmp_path):
    """A shop that need not verify in the end."""
    return Shop(backend, keys, Effects(tmp_path / "effects"))


def move_by_hand(shop, folder):
    """Replace the thread `t` by a row that names this folder, as the database's owner can."""
    session, fingerprint = shop.ledger._session, checked(folder).fingerprint
    rows = next(rows for rows in archive_check.threads_in(folder) if rows[0].thread == "t")
    sizes = session.read(archive.archive.sizes(session.db.backend, "t"))

    def work(txn):
        txn.seq, txn._last = len(rows), rows[-1].body
        summary = archive.archived.summary(rows)
        yield from archive.archive.replace(txn, sizes, archive=fingerprint, **summary)

    session.write("t", work)


@sqlite
def test_the_folder_of_another_log_is_no_archive_of_this_one(unaudited, out, tmp_path):
    shop, backend = unaudited, unaudited.backend
    pay(shop, "t")
    other = backend.open(backend.policy, db=str(tmp_path / "other.db"))
    backend.invoke(shop.refund_graph(saver=other), {"amount": 1})
    other.ledger.export(out)
    move_by_hand(shop, out)
    assert "another log" in str(shop.ledger.verify(archives=out).problems)


@sqlite
def test_a_folder_cannot_leave_out_a_revocation(unaudited, out, tmp_path, let_pass, monkeypatch):
    shop, team = unaudited, Team(unaudited, tmp_path)
    payload = shop.ask(shop.refund_graph())
    team.revoke("finance-lead")
    let_pass(seconds=301)
    pay_anyway(team, payload, "finance-lead", Policy.from_text(team.text), shop.keys.lead)
    with monkeypatch.context() as hiding:
        hiding.setattr(folder.Scope, "threads", lambda *_: ["t"])
        shop.ledger.export(out, threads="t")
    assert checked(out).problems == []
    move_by_hand(shop, out)
    [problem] = shop.ledger.verify(archives=out).problems
    assert (problem.thread, "could not sign" in problem.message) == ("t", True)


@sqlite
def test_later_enrolments_and_revocations_leave_an_archive_sound(shop, out, tmp_path, let_pass):
    team, graph = Team(shop, tmp_path), shop.refund_graph()
    team.enrol()
    shop.approve(graph, shop.ask(graph), team.new)
    assert move(shop, out).threads == ["t"]
    team.revoke()
    team.enrol("next", team.other)
    let_pass(seconds=301)
    report = shop.ledger.verify(archives=out)
    assert (report.problems, report.findings) == ([], [])
    assert any(str(out) in note and "revoked" in note for note in report.notes)


@sqlite
def test_a_seal_at_a_revocation_exposes_a_signature_in_an_archive(shop, keys, out, tmp_path):
    graph, seal = shop.refund_graph(), tmp_path / "seal"
    payload = shop.ask(graph)
    with mock.patch(
        "langgraph_evidence.verify.seals.timestamp", return_value=later(timestamp(), 60)
    ):
        shop.ledger.seal(keys.stranger, seal)
    shop.approve(graph, payload)  # By a clock that is a minute behind the sealer's.
    mine = Policy.from_text(revoke_lead(keys.policy_text(), keys))
    assert not shop.ledger.verify(seal=seal, policies=mine).ok
    assert move(shop, out).threads == ["t"]
    assert shop.ledger.verify(policies=mine, archives=out).ok
    assert "your keys" in str(shop.ledger.verify(seal=seal, policies=mine, archives=out).problems)


@sqlite
@pytest.mark.parametrize("forged", [False, True])
def test_limits_are_recounted_across_the_folders_that_are_given(
    unaudited, tmp_path, let_pass, forged
):
    shop, folders = unaudited, [tmp_path / "a", tmp_path / "b"]
    text = shop.change_policy(limited('{ max = 2, window = "1h" }'))
    stricter = Policy.from_text(text.replace("max = 2", "max = 1"))
    pay(shop, "first")
    cutoff = timestamp()
    if forged:
        for table in ("shares", "totals"):
            shop.backend.sql(f"DELETE FROM evidence_{table}")
    pay(shop, "second")
    shop.ledger.rebuild()
    let_pass(minutes=90)

    def verdict(**given):
        report = Ledger.open(shop.backend.db, stricter).verify(**given)
        return report.problems, report.findings, report.counts["totals in part"]

    problems, findings, _ = before = verdict()
    assert (len(problems), [each.thread for each in findings]) == (forged, ["second"])
    assert shop.ledger.archive(folders[0], before=cutoff).threads == ["first"]
    assert verdict() == ([], [], 1)
    assert verdict(archives=folders[0]) == before
    assert move(shop, folders[1]).threads == ["second"]
    assert verdict(archives=[*folders, folders[0]]) == before


def add_malformed_row(txn):
    txn.append("pruned")


@sqlite
@pytest.mark.parametrize("trick", ["no approvers", "a row that only the log's check refuses"])
def test_a_folder_cannot_keep_its_passes_out_of_the_recount(
    unaudited, out, tmp_path, monkeypatch, trick
):
    shop, team = unaudited, Team(unaudited, tmp_path)
    mine = Policy.from_text(team.change_policy(limited('{ max = 1, window = "1h" }')))
    team.enrol()
    pay(shop, "t")
    for table in ("shares", "totals"):
        shop.backend.sql(f"DELETE FROM evidence_{table}")
    pay(shop, "second")
    shop.ledger.rebuild()
    assert (shop.paid, shop.ledger.verify(policies=mine).ok) == ([20, 20], False)

    with monkeypatch.context() as hiding:
        if trick == "no approvers":
            hiding.setattr(folder.Scope, "threads", lambda *_: ["t"])
        else:
            shop.ledger._session.write("t", as_work(add_malformed_row))
        shop.ledger.export(out, threads="t")
    move_by_hand(shop, out)
    [problem] = shop.ledger.verify(policies=mine, archives=out).problems
    assert ("lower total" if trick == "no approvers" else "cannot be recounted") in problem.message


@sqlite
def test_honest_archives_are_recounted_after_the_approvers_change(shop, out, tmp_path, let_pass):
    team = Team(shop, tmp_path)
    team.change_policy(limited('{ max = 1, window = "1h" }'))
    team.enrol()
    graph = pay(shop, "first")
    shop.approve(graph, shop.ask(graph, 20), team.new)
    let_pass(minutes=90)
    assert move(shop, out).threads == ["first", "t"]
    team.revoke()
    pay(shop, "later")
    let_pass(seconds=301)
    report = shop.ledger.verify(archives=out)
    assert (report.problems, report.findings, report.counts["totals in part"]) == ([], [], 0)
    assert shop.ledger.verify("t", archives=out).ok


def pay_over_the_limit(shop):
    pay(shop, "t")
    cutoff = timestamp()
    for table in ("shares", "totals"):
        shop.backend.sql(f"DELETE FROM evidence_{table}")
    pay(shop, "second")
    shop.ledger.rebuild()
    assert (shop.paid, shop.ledger.verify().ok) == ([20, 20], False)
    return cutoff


@sqlite
def test_dropping_a_policy_does_not_keep_its_archives_from_the_recount(
    unaudited, tmp_path, let_pass
):
    shop, folders = unaudited, [tmp_path / "a", tmp_path / "b"]
    shop.change_policy(limited('{ max = 1, window = "1h" }'))
    cutoff = pay_over_the_limit(shop)
    let_pass(minutes=90)
    shop.ledger.archive(folders[0], before=cutoff)
    assert move(shop, folders[1]).threads == ["second"]
    assert not Ledger.open(shop.backend.db).verify(archives=folders).ok
    drop_triggers(shop.backend)
    shop.backend.sql("DELETE FROM evidence_policies")
    assert "the log lacks" in str(Ledger.open(shop.backend.db).verify(archives=folders).problems)


@sqlite
@pytest.mark.parametrize("before", [None, '{ max = 5, window = "1h" }'], ids=["added", "longer"])
def test_a_limit_from_after_an_archive_is_not_held_to_its_passes(shop, out, let_pass, before):
    shop.change_policy(*[limited(before)] if before else [])
    pay(shop, "a", "b")
    let_pass(hours=3)
    assert move(shop, out).threads == ["a", "b"]
    shop.change_policy(limited('{ max = 2, window = "24h" }'))
    pay(shop, "c", "d")
    report = Ledger.open(shop.backend.db).verify(archives=out)
    assert (len(shop.paid), report.problems, report.findings) == (4, [], [])


@sqlite
@pytest.mark.parametrize("more", ["", ', { sum = "amount", max = 900 }'], ids=["alone", "beside"])
@pytest.mark.parametrize("window", ["24h", "23h"])
def test_archiving_what_a_limit_counts_does_not_free_that_limit(
    unaudited, out, monkeypatch, window, more
):
    shop = unaudited
    shop.change_policy(limited('{ max = 2, window = "24h" }'))
    pay(shop, "a", "b")
    monkeypatch.setattr(archive, "_counted", lambda *_: None)
    move(shop, out)
    shop.change_policy(limited(f'{{ max = 2, window = "{window}" }}{more}'))
    pay(shop, "c")
    [problem] = shop.ledger.verify(archives=out).problems
    assert (problem.thread, "lower total" in problem.message) == ("c", True)


@sqlite
def test_an_archive_does_not_say_that_it_withholds_secrets(shop, out):
    pay(shop, "t")
    move(shop, out)
    assert "secrets only" not in (out / "report.html").read_text()
    assert "with secrets in the clear" in checking.check(out).notes[0]


@sqlite
def test_a_thread_stays_before_any_join_and_goes_after_a_second_answer(shop, out):
    builder = StateGraph(State)
    for name in ("a+1", "b"):
        builder.add_node(name, lambda state: {}).add_edge(START, name)
    builder.add_node("c", lambda state: {"why": interrupt("Why?")}).add_edge(["a+1", "b"], "c")
    graph = builder.compile(checkpointer=shop.backend.saver)
    graph.invoke({}, thread("joining"), interrupt_before=["c"])
    for given in ({}, Command(resume="So."), Command(resume="So.")):
        graph.invoke(given, thread("done"))
    result = move(shop, out)
    assert (result.threads, [*kept(result)]) == (["done"], ["joining"])


@pytest.mark.parametrize("kind", ["postgres"])
def test_prune_passes_over_an_archived_thread_and_a_run_logs_no_second_error(shop, out, caplog):
    graph = pay(shop, "a")
    move(shop, out)
    pay(shop, "b")
    shop.backend.saver.prune(["a", "b"])
    assert len(shop.rows("pruned", "b")) == 1
    with pytest.raises(EvidenceError, match="archived"):
        graph.invoke({"amount": 20}, thread("a"))
    assert "callback" not in caplog.text


@both
def test_a_thread_stays_that_has_only_its_input_or_was_adopted_with_steps_left(shop, out):
    backend = shop.backend
    theirs = backend.chain(State, prepare, saver=stock_saver(backend))
    theirs.invoke({}, thread("adopted"), interrupt_before=["prepare"])
    theirs.invoke({}, thread("finished"))
    for name in ("adopted", "finished"):
        drive(backend.saver._evidence.writer.write(name, as_work()))
    begun = {"channel_values": {"__start__": {}}, "channel_versions": {"__start__": "1"}}
    place = thread("killed", checkpoint_ns="")
    backend.saver.put(place, empty_checkpoint() | begun, {"source": "input"}, {"__start__": "1"})
    stock = "writes" if not backend.is_postgres else "checkpoint_writes"
    for table in ("checkpoints", stock):  # What is older than the log would keep them anyway.
        for name in ("adopted", "finished"):
            newest = f"SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = '{name}'"
            backend.sql(
                f"DELETE FROM {table} WHERE thread_id = '{name}' AND checkpoint_id < ({newest})"
            )
    result = move(shop, out)
    assert (result.threads, [*kept(result)]) == (["finished"], ["adopted", "killed"])


@sqlite
@pytest.mark.parametrize("source", ["input", "fork"])
def test_a_checkpoint_that_cannot_be_read_stays_if_it_may_hold_input(shop, out, source):
    serde = JsonPlusSerializer(pickle_fallback=True)
    begun = empty_checkpoint() | {"channel_values": {"__start__": Fraction(1, 2)}}
    shop.backend.open(serde=serde).put(thread(checkpoint_ns=""), begun, {"source": source}, {})
    assert [*kept(move(shop, out))] == ["t"]
