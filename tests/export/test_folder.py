import ast
import hashlib
import json
import re
import subprocess
from pathlib import Path

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, StateGraph

import langgraph_evidence
from langgraph_evidence import EvidenceError, Ledger, gated_interrupt
from langgraph_evidence.export import page
from langgraph_evidence.record.canonical import timestamp
from tests.support.backend import payloads, thread
from tests.support.cli import run
from tests.support.exports import EMAIL, ODD_ID, check, everything, lines, problems
from tests.support.graphs import Busy, busy_graph, drop_triggers
from tests.support.programs import REPOSITORY, need


def assert_agrees(written, explained, *path):
    """All that both tell is the same."""
    if isinstance(written, dict) and isinstance(explained, dict):
        for key in written.keys() & explained:
            assert_agrees(written[key], explained[key], *path, key)
    elif isinstance(written, list) and isinstance(explained, list):
        for pair in zip(written, explained, strict=True):
            assert_agrees(*pair, *path)
    else:
        assert written == explained, path


def test_an_export_holds_the_record_as_it_was_hashed(any_desk, tmp_path):
    ledger, out = any_desk.fill().ledger, tmp_path / "out"
    assert run("export", "--db", any_desk.backend.db, "--out", out).code == 0
    assert (out / "rows.jsonl").read_text() == "".join(f"{row.body}\n" for row in ledger.rows())
    for line in (out / "values.jsonl").read_bytes().splitlines():
        if "salt" in (value := json.loads(line)):
            hashed = value["salt"].encode() + line.partition(b',"body":')[2][:-1]
            assert hashlib.sha256(hashed).hexdigest() == value["digest"]
    found = check(out)
    assert found["ok"]
    assert [found["counts"][key] for key in ("threads", "decisions", "signatures")] == [7, 6, 4]
    decisions = {each["thread"]: each for each in lines(out, "decisions.jsonl")}
    for each in decisions.values():
        assert_agrees(each, ledger.explain(each["request"]))
    assert '{"$ref"' not in (out / "decisions.jsonl").read_text()
    assert decisions["huge"]["saw"]["state"]["action"] == {"amount": 20_000, "rate": 1e-7}
    chat = decisions["chat"]
    assert chat["saw"]["model"]["system"][0]["content"] == "Be fair."
    assert chat["happened"]["tools"][0]["name"] == "refund"
    assert chat["happened"]["attempts"][0]["result"]["returned"] == f"paid 400 to {EMAIL}"


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_decisions_agree_with_explain_after_forks_and_edits(desk, tmp_path, durability):
    graph, config = desk.agent(), thread("chat")
    desk.chat()
    history = list(graph.get_state_history(config))
    for state in history[1:]:
        graph.invoke(None, state.config, durability=durability)
    graph.invoke({"messages": [("user", "And again?")]}, config)
    desk.ask("edited")
    desk.graph.update_state(thread("edited"), {"action": {"amount": 500}})
    desk.answer(*payloads(desk.graph.invoke(None, thread("edited"))), verdict="request_changes")
    desk.ask("review", gate="notify")
    desk.ledger.export(tmp_path / "out")
    decisions = lines(tmp_path / "out", "decisions.jsonl")
    assert {"used", "withdrawn", "replaced", "review"} <= {each["status"] for each in decisions}
    # A checkpoint that is saved late can follow the next reply, and then a link is ambiguous.
    linked = {each["saw"]["model"]["seq"] for each in decisions if each["saw"]["model"]}
    assert len(linked.union(*(each["saw"].get("candidates", ()) for each in decisions))) > 1
    for each in decisions:
        assert_agrees(each, desk.ledger.explain(each["request"]))
    assert check(tmp_path / "out")["ok"]


def test_state_is_read_inside_a_subgraph_and_what_is_unknown_is_said(any_desk, tmp_path):
    def pay(state):
        gated_interrupt({"amount": 400})

    inner = StateGraph(Busy).add_node(pay).add_edge(START, "pay").compile()
    builder = StateGraph(Busy).add_node("inner", inner).add_edge(START, "inner")
    graph = builder.compile(checkpointer=any_desk.backend.saver)
    items = [{n: "x" * 200} for n in range(12)]
    graph.invoke({"items": items, "notes": ["a"]}, thread())
    any_desk.ledger.export(tmp_path / "out")
    [decision] = lines(tmp_path / "out", "decisions.jsonl")
    pairs = [[[n, "x" * 200]] for n in range(12)]
    assert decision["saw"]["state"] == {"items": pairs, "notes": "[unreduced]"}
    assert check(tmp_path / "out")["ok"]


def test_a_period_selects_whole_threads_and_its_own_decisions(any_desk, tmp_path):
    any_desk.ask("before", amount=1)
    any_desk.ask("across", amount=2)
    since = timestamp()
    any_desk.ask("across", amount=3)
    until = timestamp()
    any_desk.ask("across", amount=4)
    any_desk.ask("after", amount=5)
    any_desk.ledger.seal(any_desk.keys.stranger, tmp_path / "seal")
    any_desk.ledger.export(out := tmp_path / "out", since=since, until=until)
    assert [each["thread"] for each in lines(out, "threads.jsonl")] == ["across"]
    assert [each["chose"]["action"] for each in lines(out, "decisions.jsonl")] == [{"amount": 3}]
    assert problems(out, "--seal", tmp_path / "seal") == []


def test_one_thread_carries_its_proof_and_nothing_of_the_others(filled, tmp_path):
    filled.ledger.export(out := tmp_path / "out", threads=ODD_ID)
    others = [leaf for leaf in lines(filled.seal.parent, "seal")[1:] if leaf["thread"] != ODD_ID]
    text = everything(out)
    assert len(others) == 6
    for leaf in others:
        assert f'"thread":"{leaf["thread"]}"' not in text
        assert leaf["hash"] not in text
        assert leaf["salt"] not in text
    assert "0 are newer" in " ".join(check(out)["notes"])
    assert problems(out, "--seal", out / "seal.jsonl", "--seal", filled.seal) == []
    assert all(re.fullmatch(r"[\w.-]+", path.name, re.A) for path in tmp_path.rglob("*"))
    first, leaf = lines(out, "seal.jsonl")
    for change in ({"index": leaf["index"] ^ 1}, {"proof": leaf["proof"][1:]}, {"seq": 1}):
        (out / "seal.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(leaf | change)}\n")
        assert "seal.jsonl line 2" in problems(out)[0][1]


def test_ssh_keygen_checks_each_statement(filled):
    signatures = filled.export / "signatures"
    receipts = [row for row in filled.ledger.rows() if row.kind == "receipt"]
    assert len(receipts) == 4
    for row in receipts:
        name = f"{row.request}-{row.seq}.json"
        command = [need("ssh-keygen"), "-Y", "verify", "-n", "langgraph-evidence-receipt"]
        command += ["-f", "../allowed_signers", "-I", row.fields["approver"], "-s", f"{name}.sig"]
        subprocess.run(command, input=(signatures / name).read_bytes(), cwd=signatures, check=True)


def test_nothing_is_overwritten_and_no_half_export_is_left(filled, tmp_path):
    (taken := tmp_path / "taken").mkdir()
    with pytest.raises(EvidenceError, match="exists already"):
        filled.ledger.export(taken)

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        filled.ledger.export(tmp_path / "out", progress=interrupt)
    assert list(tmp_path.rglob("*")) == [taken]
    with pytest.raises(EvidenceError, match="exists already"):
        filled.ledger.export(taken / "late", progress=lambda *_: (taken / "late").touch())
    assert [path.stat().st_size for path in taken.iterdir()] == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--thread", "cha"], "there is no thread 'cha'"),
        (["--until", "2001-01-01"], "nothing to export"),
        (["--since", "31/01/2026"], "year must come first"),
    ],
)
def test_a_wrong_selection_is_named(filled, tmp_path, options, message):
    done = run("export", "--db", filled.db, "--out", tmp_path / "out", *options)
    assert (done.code, list(tmp_path.iterdir())) == (2, [])
    assert message in done.err


def test_a_log_that_was_changed_is_exported_as_it_is_and_fails(desk, tmp_path):
    for name in "abc":
        desk.ask(name)
    drop_triggers(desk.backend)
    desk.backend.sql("DELETE FROM evidence_values WHERE thread_id = 'a' AND body LIKE '%,400]'")
    desk.backend.sql("DELETE FROM evidence_rows WHERE thread_id = 'c' AND seq = 2")
    done = run("export", "--db", desk.backend.db, "--out", tmp_path / "out")
    [(first, lost), (second, gap)] = problems(tmp_path / "out")
    assert (done.code, done.out[:18], lost in done.out) == (1, "FAILED: 2 problems", True)
    opening = (tmp_path / "out" / "report.html").read_text().partition("</h1>")[2][:900]
    assert "does not verify" in opening
    assert lost in opening
    sums = hashlib.sha256((tmp_path / "out" / "SHA256SUMS").read_bytes()).hexdigest()
    assert sums in done.out
    assert (first, second) == ("a", "c")
    assert "neither erased nor withheld" in lost
    assert "is missing" in gap


def test_an_encrypted_log_is_exported_only_with_its_key(desk, tmp_path):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)
    saver = type(desk.backend.saver)(desk.backend.saver.conn, serde=serde)
    busy_graph(saver).invoke({"items": ["plain again"]}, thread())
    with pytest.raises(EvidenceError, match="encrypted"):
        Ledger.open(desk.backend.db).export(tmp_path / "out")
    Ledger.open(desk.backend.db, serde=serde).export(tmp_path / "out")
    assert check(tmp_path / "out")["ok"]
    assert "plain again" in everything(tmp_path / "out")


def test_the_report_tells_each_request_and_keeps_text_as_text(filled):
    html = (filled.export / "report.html").read_text()
    assert html.count("<article") == 6
    assert "does not verify" not in html
    assert "Refund my &lt;b&gt;kettle&lt;/b&gt;." in html
    assert not re.search("<b>|<script|<img|<link|\u2028", html)
    assert "approved by finance-lead and finance-deputy" in html


def test_a_long_report_says_what_it_leaves_out(filled, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "TOLD", 2)
    filled.ledger.export(tmp_path / "out")
    html = (tmp_path / "out" / "report.html").read_text()
    assert html.count("<article") == 2
    assert "Only 2 of the 6 requests" in html


def test_the_format_explains_every_kind_field_and_file(filled, tmp_path):
    text = (filled.export / "FORMAT.md").read_text()
    assert text == (REPOSITORY / "docs" / "format.md").read_text()
    explained, written = set(re.findall(r"`([\w.$]+)/?`", text)), set()
    for source in Path(langgraph_evidence.__file__).parent.rglob("*.py"):
        if source.parent.name == "cli":  # Its `note` prints a line, and writes no row.
            continue
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Call) and re.search(
                r"(txn\.append|inbox\.note|^note)$", ast.unparse(node.func)
            ):
                kinds = [arg.value for arg in node.args if isinstance(arg, ast.Constant)]
                written |= {*kinds[:1], *(keyword.arg for keyword in node.keywords)} - {None}
    assert {"pass", "erased", "carried", "attempt"} <= written
    filled.ledger.export(out := tmp_path / "out", threads=["chat", "secret"])
    written |= {path.name for path in out.iterdir()}
    written |= {*json.loads((out / "manifest.json").read_text())}
    for name in ("rows", "values", "threads", "seal", "decisions"):
        for line in lines(out, f"{name}.jsonl") + lines(filled.export, f"{name}.jsonl"):
            written |= {*line, line.get("kind", "kind")}
            parts = ("header", "statement", "saw", "chose", "could_stop", "answered", "happened")
            written |= {key for part in parts for key in line.get(part, ())}
    assert written - explained == set()
