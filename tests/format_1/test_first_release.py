"""Release 0.1.0 itself, from git's history, on a database that it shares with today's code."""

import os
import subprocess
import sys

import pytest

from langgraph_evidence import sign
from tests.format_1.app import build
from tests.support.backend import payloads, thread
from tests.support.programs import REPOSITORY, need

RELEASE = "a686b66"
WORKER = """
import sys
from langgraph_evidence import Policy, resume_ready
from tests.format_1.app import build
from tests.support.backend import Backend, thread

with Backend(sys.argv[1], sys.argv[2], Policy.from_file(sys.argv[3]), setup=False) as backend:
    graph = build(backend.saver, paid := [])
    graph.invoke({"amount": 10}, thread("new"))
    resume_ready(graph)
    print(paid, backend.ledger.verify().problems)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    home = tmp_path_factory.mktemp("release")
    command = [need("git"), "archive", RELEASE, "langgraph_evidence", "tests"]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the repository lacks commit {RELEASE}")
    subprocess.run([need("tar"), "x"], cwd=home, input=archive.stdout, check=True)
    return home


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_it_works_beside_us_until_format_2_and_then_leaves_the_log_alone(
    release, backend, keys, policy_file
):
    def old_worker():
        command = [sys.executable, "-c", WORKER, backend.kind, backend.db, policy_file]
        environment = os.environ | {"PYTHONPATH": str(release)}
        return subprocess.run(command, cwd=release, env=environment, capture_output=True, text=True)

    def content():
        tables = "checkpoints", "evidence_rows", "evidence_values", "evidence_requests"
        return [sorted(map(repr, backend.sql(f"SELECT * FROM {table}"))) for table in tables]

    graph = build(backend.saver, [])
    first, second = (payloads(graph.invoke({"amount": 400}, thread(name)))[0] for name in "ab")
    backend.ledger.submit(sign(first, keys.lead, reason="Checked."))
    assert (done := old_worker()).stdout == "[10, 400] []\n", done.stderr

    backend.ledger.cancel(second["request"]["id"], actor="clerk", reason="Ordered twice.")
    before, done = content(), old_worker()
    assert "format 2" in done.stderr.splitlines()[-1]
    assert content() == before
    assert backend.ledger.verify().ok
