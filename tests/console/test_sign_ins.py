"""Where sign-ins are kept: they outlive a process, and an existing deployment needs no setup."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from langgraph_evidence.store import sign_ins
from tests.store.postgres.test_roles import roles, script  # noqa: F401
from tests.support import docs
from tests.support.authenticators import ORIGIN
from tests.support.office import client_of
from tests.support.pages import both_databases
from tests.support.programs import REPOSITORY
from tests.support.serving import command
from tests.support.signing_in import assertion, challenge, cookie_of, sign_in

on_postgres = pytest.mark.parametrize("kind", ["postgres"])


def shared_between_consoles(office, db):
    """Each step goes to a console that was started for it."""
    office.move_to(ORIGIN)

    def new():
        return client_of(db, office.policy_file, ORIGIN)

    once = assertion(office.lead, challenge(new()))
    cookie = cookie_of(new().post("/sign-in", json=once))
    assert new().post("/sign-in", json=once).status_code == 400
    running = new()
    assert "Finance lead" in running.get("/", headers=cookie).text
    assert new().post("/sign-out", json={}, headers=cookie).status_code == 204
    assert [each.get("/", headers=cookie).status_code for each in (running, new())] == [401, 401]


@both_databases
def test_a_sign_in_outlives_its_console_and_signing_out_ends_it_everywhere(office, state_home):
    office.ask()
    shared_between_consoles(office, office.backend.db)
    assert not state_home.exists()
    assert office.ledger.verify().ok


@both_databases
def test_a_challenge_that_reaches_several_consoles_at_once_counts_once(office):
    consoles = [office.client(ORIGIN) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        once = assertion(office.lead, next(pool.map(challenge, consoles)))
        answers = pool.map(lambda each: each.post("/sign-in", json=once).status_code, consoles)
    assert sorted(answers) == [204, 400, 400, 400]


def test_a_sign_in_counts_in_another_process(office):
    cookie = cookie_of(sign_in(office.client(sign_in=True), office.lead))
    options = ("--db", office.backend.db, "--policy", office.policy_file, "--port", 0)
    with command("serve", *options) as served, httpx.Client(trust_env=False, timeout=20) as http:
        proxied = {"X-Forwarded-For": "192.0.2.7"}
        assert http.get(served.url, headers=proxied).status_code == 401
        assert "Finance lead" in http.get(served.url, headers=proxied | cookie).text


def test_the_table_signs_nobody_in_and_a_sign_in_counts_at_one_host(office):
    client = office.client(ORIGIN)
    cookie = cookie_of(sign_in(client, office.lead))
    client.cookies.clear()
    stored = office.backend.sql("SELECT * FROM evidence_sign_ins")
    assert cookie["Cookie"].partition("=")[2] not in str(stored)
    for row in stored:
        assert client.get("/", headers={"Cookie": f"evidence_sign_in={row[0]}"}).status_code == 401
    assert client.get("/", headers=cookie).status_code == 200
    assert office.client("https://other.example.com").get("/", headers=cookie).status_code == 401


def test_a_key_that_left_while_its_holder_was_away_does_not_revive_their_sign_in(office):
    lead, deputy = (
        cookie_of(sign_in(office.client(ORIGIN), k)) for k in (office.lead, office.deputy)
    )
    office.write_policy(without=["finance-lead"])
    client = client_of(office.backend.db, office.policy_file, ORIGIN)
    assert client.get("/", headers=deputy).status_code == 200
    office.write_policy()
    assert client.get("/", headers=lead).status_code == 401

    sound = office.policy_file.read_text()
    office.policy_file.write_text("[[")
    assert client.get("/", headers=deputy).status_code == 503
    office.policy_file.write_text(sound)
    assert client.get("/", headers=deputy).status_code == 200


def test_a_console_at_which_nobody_signs_in_writes_nothing(office, state_home):
    stale = {"Cookie": "evidence_sign_in=from-another-console"}
    assert office.client().get("/", headers=stale).status_code == 200
    assert office.client(ORIGIN).get("/", headers=stale).status_code == 401
    assert office.backend.sql("SELECT 1 FROM sqlite_master WHERE name LIKE '%sign_ins%'") == []
    assert not state_home.exists()


def test_a_table_that_fails_lets_nobody_in_and_one_that_is_dropped_signs_everyone_out(office):
    client = office.client(ORIGIN)
    office.ask(on="secret-thread")
    sign_in(client, office.lead)
    office.backend.sql("ALTER TABLE evidence_sign_ins RENAME COLUMN person TO other")
    answer = client.get("/")
    assert (answer.status_code, "cannot tell who is signed in" in answer.text) == (500, True)
    assert not re.search("secret-thread|column", answer.text)
    office.backend.sql("DROP TABLE evidence_sign_ins")
    assert client.get("/").status_code == 401
    sign_in(client, office.lead)
    assert client.get("/").status_code == 200


@on_postgres
def test_the_approvers_role_needs_no_setup_and_the_documented_table_joins_machines(
    office,
    roles,  # noqa: F811
    state_home,
    caplog,
):
    shared_between_consoles(office, roles["approver"])
    assert "count only on this machine" in caplog.text
    [file] = state_home.glob("*/*.db")
    assert file.stat().st_mode & 0o077 == 0
    shared_between_consoles(office, f"{office.backend.db}%20-cdefault_transaction_read_only%3Don")

    shutil.rmtree(state_home)
    [(name,)] = office.backend.sql("SELECT current_schema()")
    page = docs.blocks(REPOSITORY / "docs" / "reference" / "sign-in.md")
    [statements] = [block.text for block in page if block.info == "sql"]
    assert sign_ins.CREATE in statements
    office.backend.sql(re.sub(r"\bagent", name, statements))
    shared_between_consoles(office, roles["approver"])
    assert not state_home.exists()
    shared_between_consoles(office, roles["auditor"])  # The table is there, but not for this role.


def test_an_exports_folder_is_left_alone_also_with_nowhere_to_write(
    office, tmp_path, state_home, caplog
):
    office.settle(office.ask())
    office.ledger.export(folder := tmp_path / "export")
    before = set(folder.rglob("*"))
    shared_between_consoles(office, folder)

    shutil.rmtree(state_home)
    state_home.write_text("Not a folder.")
    client = client_of(folder, office.policy_file, ORIGIN)
    once = assertion(office.lead, challenge(client))
    assert [client.post("/sign-in", json=once).status_code for _ in range(2)] == [204, 400]
    assert client.get("/decisions").status_code == 200
    assert "only in this process" in caplog.text
    assert set(folder.rglob("*")) == before


READ_ONLY = """
import json, os, sys
from langgraph_evidence.console.sign_ins import SignIns
from langgraph_evidence.ledger import FrontLedger

def sign_in(db):
    one, other = (SignIns(FrontLedger.open(db), "localhost") for _ in range(2))
    return other.person(one.begin(other.challenge(), "finance-lead", "oidc"), None, "oidc")

sign_in(sys.argv[1])  # Imports all that is needed, while Python's own files can be read.
if os.getuid() == 0:  # Permissions do not apply to root.
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
print(json.dumps([sign_in(db) for db in sys.argv[2:]]))
"""


def test_a_read_only_file_needs_no_setup(office):
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as state:
        files = [Path(home, f"{mode}.db") for mode in ("wal", "delete")]
        for file in files:
            office.backend.sql(f"VACUUM INTO '{file}'")
            with closing(sqlite3.connect(file)) as conn:
                conn.execute(f"PRAGMA journal_mode = {file.stem}")
            file.chmod(0o444)
        os.chmod(home, 0o555), os.chmod(state, 0o777)
        line = [sys.executable, "-c", READ_ONLY, office.backend.db, *files]
        said = subprocess.check_output(line, env=os.environ | {"XDG_STATE_HOME": state})
        assert json.loads(said) == ["finance-lead"] * 2
        assert len(list(Path(state).glob("*/*.db"))) == 1
