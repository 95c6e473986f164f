"""An export's folder in the place of a database."""

import json
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from langgraph_evidence import EvidenceError, Ledger, sign
from langgraph_evidence.console import create_app
from langgraph_evidence.record.canonical import sha256
from langgraph_evidence.requests import due
from langgraph_evidence.store.ops import ask
from langgraph_evidence.verify.standalone import dump
from tests.support.backend import Backend
from tests.support.cli import run
from tests.support.exports import EMAIL, Desk, lines, redeclare, relist, resum, rewrite
from tests.support.office import HERE, LOCAL
from tests.support.programs import REPOSITORY
from tests.support.shop import fail_once

STORED = REPOSITORY / "tests" / "format_1" / "stored"


def content(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def files(tmp_path_factory, keys):
    home = tmp_path_factory.mktemp("files")
    texts = {
        "policy": keys.policy_text(),
        "prices": 'currency = "USD"\n[models.scripted]\ninput = 1\noutput = 2',
        "contract": 'start = ["act"]\n[nodes.act]\nnext = ["END"]\ngate = "refund"\nband = "halt"',
    }
    for name, text in texts.items():
        (home / f"{name}.toml").write_text(text)
    return SimpleNamespace(**{name: home / f"{name}.toml" for name in texts})


def first_state(folder, thread):
    """The row of the first checkpoint. How many rows overtake it is up to LangGraph's threads."""
    return next(row.seq for row in Ledger.open(folder).rows(thread) if row.kind == "checkpoint")


def commands(files, folder, thread, request, key):
    first = first_state(folder, thread)
    return [
        *(["decisions"], ["decisions", "--status", "waiting"], ["explain", request], ["threads"]),
        *(["log", thread], ["log", "--kind", "erased,hold,receipt"], ["hold"], ["grid"]),
        *(["state", thread], ["diff", thread, first], ["why", thread, key], ["config", thread]),
        *(["cost", "--prices", files.prices], ["pending"], ["pending", "--attention"]),
        *(["policies"], ["backtest", files.policy], ["check", "--contract", files.contract]),
    ]


def assert_same_answers(db, folder, asked):
    before = content(folder)
    for command in asked:
        original, again = (run(*command, "--json", "--db", place) for place in (db, folder))
        assert original.code != 2, original.err
        assert (again.code, again.out) == (original.code, original.out), command
    assert content(folder) == before


def test_every_reading_command_answers_as_the_database_does(any_desk, files, keys, tmp_path):
    payload, _ = any_desk.chat()
    any_desk.ledger.submit(sign(any_desk.ask("half", amount=20_000), keys.lead, reason="One."))
    any_desk.ask("erased", amount=20, email=EMAIL)
    any_desk.ledger.erase(thread="erased", personal=True, reason="Asked.")
    any_desk.ledger.hold("chat", reason="Disputed.")
    any_desk.ledger.cancel(any_desk.ask("off")["request"]["id"], actor="clerk", reason="Twice.")
    any_desk.ledger.export(tmp_path / "out")
    asked = commands(files, tmp_path / "out", "chat", payload["request"]["id"], "messages")
    assert_same_answers(any_desk.backend.db, tmp_path / "out", asked)


def test_an_export_of_the_first_release_is_read(files):
    folder = STORED / "export"
    before, listed = content(folder), lines(folder, "decisions.jsonl")
    told = {each["request"]: (each["status"], each["verdict"]) for each in listed}
    found = Ledger.open(folder).decisions()
    assert {each["request"]: (each["status"], each["verdict"]) for each in found} == told
    for command in commands(files, folder, "paid", listed[0]["request"], "status"):
        done = run(*command, "--db", folder)
        assert done.code == (command[0] == "check"), done.err  # The contract is another graph's.
    assert content(folder) == before


@pytest.mark.parametrize("kind", ["sqlite"])
def test_an_action_in_doubt_needs_attention_there_too(shop, tmp_path):
    graph = shop.refund_graph(after_paying=fail_once())
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.ask(graph))
    shop.ledger.export(tmp_path / "out")
    assert [item["why"] for item in Ledger.open(tmp_path / "out").attention()] == ["in_doubt"]
    shop.backend.saver.delete_thread("t")
    shop.ledger.export(tmp_path / "later")
    assert Ledger.open(tmp_path / "later").attention() == shop.ledger.attention() == []


def test_the_console_serves_an_export(filled, files):
    app = create_app(filled.export, files.policy, origin=LOCAL)
    paths = ["/", "/decisions", "/threads", "/grid", "/decisions/rates", "/thread?id=chat"]
    paths += [f"/requests/{item['request']}" for item in filled.ledger.decisions()]
    with TestClient(app, LOCAL, client=HERE) as client:
        assert [client.get(path).status_code for path in paths] == [200] * len(paths)


def test_threads_can_share_the_ledger(filled):
    ledger = Ledger.open(filled.export)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: ledger.decisions(), range(8)))
    assert found == [filled.ledger.decisions()] * 8


def test_no_copy_is_left_even_by_a_reader_that_is_killed(desk, tmp_path):
    desk.put("t", note=os.urandom(2_000_000).hex())  # More than SQLite keeps in memory.
    desk.ledger.export(tmp_path / "out")
    (scratch := tmp_path / "scratch").mkdir()
    code = (
        "import os, sys; from langgraph_evidence import Ledger; ledger = Ledger.open(sys.argv[1])\n"
        "print(len(ledger.state_at('t')['values']['note']), flush=True); os._exit(9)"
    )
    environment = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": str(REPOSITORY)}
    words = [sys.executable, "-c", code, tmp_path / "out"]
    done = subprocess.run(words, env=environment, cwd=scratch, capture_output=True, text=True)
    assert (done.returncode, done.stdout, [*scratch.iterdir()]) == (9, "4000000\n", [])


def test_every_write_is_refused(filled, folder, keys, files, tmp_path):
    [payload], before = filled.ledger.pending(), content(folder)
    request, receipt = payload["request"]["id"], tmp_path / "receipt.json"
    receipt.write_text(json.dumps(sign(payload, keys.lead, reason="Fine.")))
    for command in (
        ["submit", receipt],
        ["sign", request, "--key", keys.lead, "--reason", "Fine.", "--yes"],
        ["cancel", request, "--actor", "clerk", "--reason", "Twice."],
        ["hold", "chat", "--reason", "Disputed."],
        ["seal", "--key", keys.stranger, "--out", tmp_path / "seal"],
        ["rebuild", "--yes"],
    ):
        done = run(*command, "--db", folder)
        assert (done.code, "an export, which can only be read" in done.err) == (2, True), done.err
    assert content(folder) == before
    assert not (tmp_path / "seal").exists()


def test_the_tables_themselves_refuse_a_write(filled):
    with pytest.raises(EvidenceError, match="can only be read"):
        Ledger.open(filled.export)._session.db.run(ask("DELETE FROM evidence_requests"))


def test_a_partial_or_redacted_export_says_so(filled, tmp_path):
    filled.ledger.export(tmp_path / "out", threads=["small"])
    assert "only the thread(s) 'small'" in run("decisions", "--db", tmp_path / "out").err
    assert run("decisions", "--db", filled.export).err == ""


# Stand-ins.


def restate(folder, old, new):
    """Change what stand-ins say, as whoever made the export can."""

    def change(texts):
        for at, value in enumerate(map(json.loads, texts)):
            if "withheld" in value:
                head, _, body = texts[at][:-1].partition(',"body":')
                body = body.replace(old, new)
                check = sha256(value["digest"] + value["withheld"] + body)
                texts[at] = f'{head.replace(value["check"], check)},"body":{body}}}'

    rewrite(folder, "values.jsonl", change)


@pytest.fixture(scope="module")
def forged(tmp_path_factory, policy, keys):
    """A redacted export in which every stand-in claims something."""
    home = tmp_path_factory.mktemp("forged")
    with Backend("sqlite", str(home / "app.db"), policy, "sync") as backend:
        desk = Desk(backend, keys)
        request = desk.chat()[0]["request"]["id"]
        desk.ask("waiting", amount=400, email=EMAIL)
        desk.ledger.hold("chat", reason=f"{EMAIL} complained.")
        stuck = desk.ask("stuck")["request"]["id"]
        desk.ledger._session.write("stuck", lambda txn: due.report(txn, stuck, "failing", EMAIL))
        desk.ledger.export(home / "out", redact=True)
    restate(home / "out", "[withheld]", "CLAIM [withheld]")
    return SimpleNamespace(folder=home / "out", request=request)


@pytest.mark.parametrize(
    "command",
    [
        *(["decisions"], ["explain"], ["log", "chat"], ["log", "--kind", "hold"], ["hold"]),
        *(["state", "chat"], ["diff", "chat"], ["why", "chat", "messages"], ["pending"]),
        ["pending", "--attention"],
    ],
    ids=" ".join,
)
def test_a_stand_in_is_shown_and_marked_unproven(forged, command):
    more = {"explain": [forged.request], "diff": [first_state(forged.folder, "chat")]}
    done = run(*command, *more.get(command[0], ()), "--db", forged.folder)
    claims = [line for line in done.out.splitlines() if "CLAIM" in line]
    assert claims, done.err
    assert all("(unproven)" in line.partition("CLAIM")[0] for line in claims), done.out
    assert "[erased]" not in done.out


def test_a_stand_in_for_a_whole_state_is_not_taken_for_an_empty_one(desk, tmp_path):
    desk.put("t", note="Kept.")
    desk.ledger.export(folder := tmp_path / "out")
    data = [row for row in desk.ledger.rows("t") if row.kind == "checkpoint"][-1].data["$ref"]
    body = '{"checkpoint":{"channel_values":{}},"metadata":"[withheld]"}'
    line = {"thread": "t", "digest": data, "withheld": "quotes"}
    line |= {"check": sha256(f"{data}quotes{body}"), "body": json.loads(body)}

    def change(texts):
        texts[:] = [dump(line) if f'"digest":"{data}"' in text else text for text in texts]

    rewrite(folder, "values.jsonl", change)
    state = Ledger.open(folder).state_at("t")
    assert "unproven_keys" in [gap["what"] for gap in state["gaps"]]


def test_a_thread_with_stand_ins_is_not_replayed(forged):
    done = run("replay", "chat", "--mode", "inspect", "--db", forged.folder)
    assert (done.code, "withholds" in done.err) == (2, True), done.err


def test_a_backtest_counts_no_stand_in_toward_a_limit(desk, keys, tmp_path):
    desk.ask("first", amount=20, who=EMAIL, email=EMAIL)
    desk.ask("second", amount=20, who="CLAIM")
    desk.ledger.export(tmp_path / "out", redact=True)
    restate(tmp_path / "out", "[withheld]", "CLAIM")
    rule = '[[rules]]\nname = "r"\naction = "refund"\nband = "act"\n'
    limit = 'limits = [{ per = ["who"], max = 1 }]\n'
    (tmp_path / "policy.toml").write_text(keys.policy_text(rule + limit))
    bands = Ledger.open(tmp_path / "out").backtest(tmp_path / "policy.toml")["bands"]
    assert (bands["act"], bands["deny"]) == (1, 0)


def test_a_value_in_a_database_cannot_pose_as_a_stand_in(desk):
    desk.put("t", email=EMAIL)
    [(digest,)] = desk.backend.sql(f"SELECT digest FROM evidence_values WHERE body = '\"{EMAIL}\"'")
    desk.backend.sql(f"DELETE FROM evidence_values WHERE digest = '{digest}'")
    desk.backend.sql(f"INSERT INTO evidence_values VALUES ('t', '{digest}', 'personal', '\"x\"')")
    assert desk.ledger.state_at("t")["values"]["email"] == "[missing]"


# Damage.


def swap(name, old, new, at=None):
    def change(texts):
        place = next(n for n, text in enumerate(texts) if old in text) if at is None else at
        texts[place] = texts[place].replace(old, new)

    return lambda folder: rewrite(folder, name, change)


def as_bytes(name, change, sums=resum):
    def damage(folder):
        (folder / name).write_bytes(change((folder / name).read_bytes()))
        sums(folder)

    return damage


def as_pipe(folder):
    (folder / "rows.jsonl").unlink()
    os.mkfifo(folder / "rows.jsonl")


def twice(name):
    return lambda folder: rewrite(folder, name, lambda texts: texts.insert(0, texts[0]))


DAMAGE = {
    "row": (swap("rows.jsonl", '"finance-lead"', '"someone"'), "the row was changed"),
    "last row": (swap("rows.jsonl", '"time":"2', '"time":"1', -1), "last row was changed"),
    "value": (swap("values.jsonl", '"amount"],400]', '"amount"],4]'), "value was changed"),
    "stand-in": (swap("values.jsonl", "[withheld]", "x"), "value was changed"),
    "salt": (swap("values.jsonl", '"withheld":"secret"', '"salt":"secret"'), "values.jsonl line"),
    "policy": (swap("policies.jsonl", "50", "500"), "not the policies"),
    "seal": (swap("seal.jsonl", "statement", "s"), "seal.jsonl"),
    "value twice": (twice("values.jsonl"), "stands twice"),
    "hidden thread": (lambda f: redeclare(f, threads=1), "one more than the export lists"),
    "endless": (lambda f: redeclare(f, threads=10**18), "fewer lines"),
    "no rows": (lambda f: relist(f, 0, rows=0), "threads.jsonl line 1"),
    "other log": (lambda f: redeclare(f, log="0" * 32), "another log"),
    "newer": (lambda f: redeclare(f, v=99), "upgrade"),
    "period": (lambda f: redeclare(f, since="x"), "a time is malformed"),
    "chosen": (lambda f: redeclare(f, chosen=[1]), "malformed"),
    "cut": (as_bytes("rows.jsonl", lambda data: data[:-9]), "cut short"),
    "editor": (as_bytes("rows.jsonl", lambda data: data.replace(b"\n", b"\r\n")), "an editor"),
    "bytes": (as_bytes("values.jsonl", lambda data: b"\xff" + data), "values.jsonl line 1"),
    "nested": (as_bytes("manifest.json", lambda _: b"[" * 10**5 + b"\n"), "manifest.json"),
    "sums": (as_bytes("seal.jsonl", lambda _: b"", str), "seal.jsonl: it differs from SHA256SUMS"),
    "pipe": (as_pipe, "rows.jsonl: the file is missing"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_export_is_not_read(folder, name):
    damage, cause = DAMAGE[name]
    damage(folder)
    done = run("decisions", "--db", folder)
    assert (done.code, done.out, cause in done.err) == (2, "", True), done.err


def test_a_folder_that_is_no_export_is_named(tmp_path):
    with pytest.raises(EvidenceError, match="not an export"):
        Ledger.open(tmp_path)


def test_a_full_disk_is_not_blamed_on_the_export(filled, monkeypatch):
    def cramped(*args, connect=sqlite3.connect, **options):
        conn = connect(*args, **options)
        conn.execute("PRAGMA max_page_count = 45")
        return conn

    monkeypatch.setattr(sqlite3, "connect", cramped)
    with pytest.raises(EvidenceError, match="set TMPDIR"):
        Ledger.open(filled.export).threads()


def test_only_the_record_is_believed(filled, folder):
    for name in ("decisions.jsonl", "report.html", "verify.py"):
        Path(folder, name).write_text("raise SystemExit('forged')")
    assert Ledger.open(folder).decisions() == filled.ledger.decisions()
