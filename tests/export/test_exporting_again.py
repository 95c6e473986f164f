"""Checking an export through `--db`, and making a new export from it."""

import json

import pytest

from langgraph_evidence import EvidenceError, Ledger, Policy
from tests.support.cli import run
from tests.support.exports import EMAIL, check, everything, lines, resum
from tests.support.programs import REPOSITORY


def content(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.mark.parametrize(
    "scope",
    [{}, {"redact": True}, {"threads": ["chat", "secret"]}, {"since": "1d", "until": "now"}],
    ids=lambda scope: "".join(scope) or "whole",
)
def test_the_report_is_made_again_from_the_rows_byte_for_byte(filled, tmp_path, scope):
    filled.ledger.export(first := tmp_path / "first", **scope)
    honest = content(first)
    (first / "report.html").write_text("All was well.")
    resum(first)
    done = run("export", "--db", first, "--out", tmp_path / "again")
    assert done.code == 0, done.out + done.err
    assert content(tmp_path / "again") == honest


def test_an_export_of_the_first_release_gets_a_new_report(tmp_path):
    stored = REPOSITORY / "tests" / "format_1" / "stored" / "export"
    assert Ledger.open(stored).export(tmp_path / "new").ok
    for name in ("rows.jsonl", "values.jsonl", "seal.jsonl", "manifest.json"):
        assert (tmp_path / "new" / name).read_bytes() == (stored / name).read_bytes()


def test_an_export_is_narrowed_and_redacted_further(filled, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    filled.ledger.export(first, threads=["chat", "secret", "small"], since="1d")
    assert Ledger.open(first).export(second, threads=["chat", "secret"], redact=True).ok
    assert check(second, "--seal", filled.seal)["ok"]
    assert EMAIL in everything(first)
    assert EMAIL not in everything(second)
    assert {leaf["thread"] for leaf in lines(second, "seal.jsonl")[1:]} == {"chat", "secret"}
    said = manifest(second)
    assert (said["chosen"], said["since"]) == (["chat", "secret"], manifest(first)["since"])


def test_an_export_cannot_be_widened(filled, tmp_path):
    filled.ledger.export(tmp_path / "first", threads=["chat"], since="1d")
    for scope, cause in (({"since": "9d"}, "outside the period"), ({"threads": "small"}, "no thr")):
        with pytest.raises(EvidenceError, match=cause):
            Ledger.open(tmp_path / "first").export(tmp_path / "second", **scope)
    assert not (tmp_path / "second").exists()


def test_verify_gives_the_verdict_on_the_folder(filled, folder, policy, keys):
    assert run("verify", "--db", folder).out == run("verify", "--export", folder).out
    assert Ledger.open(folder, policy).verify(seal=filled.seal).ok
    strange = Policy.from_text(keys.policy_text().replace(keys.lead.public, keys.stranger.public))
    assert "your keys do not let" in Ledger.open(folder, strange).verify().problems[0].message
    assert [Ledger.open(folder, strange).verify(t).ok for t in ("chat", "small")] == [False, True]
    with pytest.raises(EvidenceError, match="no thread"):
        Ledger.open(folder).verify("unheard-of")
    for name in ("report.html", "rows.jsonl", "manifest.json"):
        (folder / name).write_text("{}")
        done = run("verify", "--db", folder, "--json")
        assert (done.code, done.json) == (1, check(folder))
        assert not Ledger.open(folder).verify("small").ok


def test_a_write_is_refused_before_anyone_is_asked(filled, keys, policy_file):
    request = filled.ledger.pending()[0]["request"]["id"]
    for command in (
        ["erase", "--thread", "chat", "--reason", "Asked."],
        ["erase", "--containing", EMAIL, "--reason", "Asked.", "--dry-run"],
        ["sign", request, "--key", keys.lead],
        ["cancel", request],
        ["rebuild"],
        ["rebuild", "--limits", policy_file],
    ):
        done = run(*command, "--db", filled.export)
        assert (done.code, "can only be read" in done.err) == (2, True), done.err
