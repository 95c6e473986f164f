import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence import Ledger
from langgraph_evidence.approval.show import visible
from langgraph_evidence.cli import COMMANDS, GROUPS, main, output
from tests.support.cli import run


def test_help_loads_nothing_heavy():
    args = [sys.executable, "-X", "importtime", "-m", "langgraph_evidence", "--help"]
    done = subprocess.run(args, capture_output=True, text=True, timeout=60, check=True)
    loaded = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"langgraph", "langchain_core", "pydantic", "cryptography", "psycopg"}


def test_help_groups_the_commands_and_fits_each_whole_summary_in_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = run("--help").out
    assert max(map(len, shown.splitlines())) <= 80
    assert list(GROUPS) == ["For engineers", "For approvers", "For auditors", "For upkeep"]
    for heading, commands in GROUPS.items():
        lines = shown.partition(f"\n{heading}:\n")[2].partition("\n\n")[0].splitlines()
        summaries = [[each.__name__, each.__doc__.partition("\n\n")[0]] for each in commands]
        assert [line.split(maxsplit=1) for line in lines] == summaries


def test_no_front_reaches_past_the_ledger():
    package = Path(__file__).parents[2] / "langgraph_evidence"
    files = [file for room in ("cli", "console", "demo") for file in (package / room).rglob("*.py")]
    assert files
    assert [file for file in files if "._session" in file.read_text("utf-8")] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_is_in_the_manual(name):
    shown = run(name, "--help").out
    assert f"Usage: langgraph-evidence {name}" in shown
    manual = Path(__file__).parents[2] / "docs" / "reference" / "commands.md"
    shared, *sections = manual.read_text("utf-8").split("\n## ")
    [own] = [text for text in sections if name in text.partition("\n")[0].split(", ")]
    assert f"langgraph-evidence {name}" in own
    assert flags(shown) <= flags(shared + own)
    siblings = own.partition("\n")[0].split(", ")
    used = [*siblings, *re.findall(r"\$ langgraph-evidence (\w+)", own)]
    assert flags(own) <= flags("".join(run(each, "--help").out for each in set(used)))


def flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def test_a_database_that_cannot_be_read_is_named_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, " * 20)
    for args, cause in [
        ([], "LANGGRAPH_EVIDENCE_DB"),
        (["--db", tmp_path / "typo.db"], "no database at"),
        (["--db", tmp_path / "notes.txt"], "as a SQLite database"),
    ]:
        done = run("verify", *args)
        assert (done.code, done.out, cause in done.err) == (2, "", True)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_a_database_error_is_one_line(any_app):
    any_app.backend.sql("ALTER TABLE evidence_requests RENAME COLUMN band TO other")
    done = run("pending", "--db", any_app.db)
    [line] = done.err.splitlines()
    assert (done.code, "band" in line) == (2, True)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app:hunter2@db/x",
        "postgres://app:a b@/'hunter2@db/x",
        "postgresql://db/x?password=hunter2",
        "host=db password='a hunter2'",
        "app:hunter2@db/x",
    ],
)
def test_a_misplaced_url_does_not_give_its_password_away(app, url, keys):
    for args in (
        [url],
        ["verify", "t", url],
        ["verify", f"--bd={url}"],
        ["verify", url, "--db", app.db],
        ["verify", "--policy", url, "--db", app.db],
        ["rebuild", url, "--db", app.db],
        ["schema", url],
        ["submit", url],
        ["sign", url, "--key", keys.lead],
    ):
        done = run(*args, typed="y\n" if args[0] == "rebuild" else None)
        assert (done.code, "hunter2" in done.out + done.err) == (2, False), args


def test_a_failed_login_does_not_give_the_password_away(postgres_server):
    joint = "&" if "?" in postgres_server else "?"
    done = run("verify", "--db", f"{postgres_server}{joint}user=nobody&password=hunter2")
    assert (done.code, "nobody" in done.err, "hunter2" in done.err) == (2, True, False)


def test_a_policy_warning_is_one_plain_line(app, policy_file):
    policy_file.write_text(policy_file.read_text().replace('"iban"', '"bank.iban"'))
    done = run("verify", "--db", app.db, "--policy", policy_file)
    [line] = done.err.splitlines()
    assert (done.code, line.startswith(f"warning: {policy_file}: personal")) == (0, True)


@pytest.mark.parametrize(
    ("error", "code", "said"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (OSError(28, "No space left on device"), 2, "error: No space left on device"),
        (KeyError("x"), 2, "error: unexpected KeyError"),
    ],
)
def test_no_traceback_reaches_the_user(monkeypatch, capsys, error, code, said):
    def fail(*args):
        raise error

    monkeypatch.setattr(Ledger, "open", fail)
    assert main(["verify", "--db", "app.db"]) == code
    assert said in capsys.readouterr().err


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    args = [sys.executable, "-m", "langgraph_evidence", "--version"]
    done = subprocess.run(args, stdout=writer, stderr=subprocess.PIPE, timeout=60, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@given(st.text(st.characters()))
def test_any_text_is_printed_as_one_visible_line(text):
    assert output.plain(text).isprintable()
    assert output.plain(visible(text)) == visible(text)
