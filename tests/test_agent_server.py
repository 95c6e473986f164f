"""The project in docs/reference/agent-server.md, under a real `langgraph dev` on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from langgraph_sdk import get_sync_client

from langgraph_evidence import Ledger, sign
from tests.support import docs
from tests.support.postgres import free_port, fresh_schema
from tests.support.programs import REPOSITORY, need

FILES = {
    block.info.partition(" ")[2]: block.text
    for block in docs.blocks(REPOSITORY / "docs" / "reference" / "agent-server.md")
    if " " in block.info
}
USERS = {"a-secret": "support-lead", "another": "finance-lead"}
QUIET = {
    "LANGSMITH_TRACING": "false",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "1",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, keys, postgres_server):
    program = shutil.which("langgraph", path=Path(sys.executable).parent) or need("langgraph")
    project, port = tmp_path_factory.mktemp("project"), free_port()
    url, log = f"http://127.0.0.1:{port}", project / "log"
    for name, text in {**FILES, "policy.toml": keys.policy_text()}.items():
        (project / name).write_text(text, encoding="utf-8")
    with fresh_schema(postgres_server) as db, log.open("w") as output:
        # Nothing is inherited, so the server has no key and no address but ours.
        env = {"DATABASE_URL": db, "USERS_BY_TOKEN": json.dumps(USERS), "HOME": project, **QUIET}
        process = subprocess.Popen(
            [program, "dev", "--no-browser", "--no-reload", "--host=127.0.0.1", f"--port={port}"],
            cwd=project,
            env=env,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + 120
            while not _answers(url):
                assert process.poll() is None, log.read_text()[-4000:]
                assert time.monotonic() < deadline, log.read_text()[-4000:]
                time.sleep(0.1)
            yield SimpleNamespace(url=url, db=db)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/ok", trust_env=False).is_success


class Caller:
    def __init__(self, server, token="a-secret", thread=None):
        headers = {"Authorization": f"Bearer {token}"}
        self.client = get_sync_client(url=server.url, api_key=None, headers=headers)
        self.thread = thread or self.client.threads.create()["thread_id"]

    def run(self, **options):
        return self.client.runs.wait(self.thread, "refunds", **options)

    def pause(self, **options):
        [interrupt] = self.run(**options)["__interrupt__"]
        return interrupt["value"]


def kinds(server, thread):
    return [row.kind for row in Ledger.open(server.db).rows(thread)]


def test_the_documented_client_pauses_signs_and_resumes(server, keys):
    source = FILES["client.py"].replace("http://127.0.0.1:2024", server.url)
    exec(source.replace("~/.ssh/id_ed25519", str(keys.lead.path)), names := {})
    assert names["result"]["status"] == "refunded 400"
    with pytest.raises(Exception, match="was used"):
        Caller(server, thread=names["thread"]).run(command={"resume": names["receipt"]})
    recorded = kinds(server, names["thread"])
    assert [recorded.count(kind) for kind in ("run", "end", "pass", "refused")] == [3, 3, 1, 1]
    assert Ledger.open(server.db).verify(names["thread"]).ok


def test_the_authenticated_user_cannot_approve_their_own_request(server, keys):
    lead = Caller(server, "another")
    payload = lead.pause(input={"amount": 400}, config={"configurable": {"actor": "someone-else"}})
    assert payload["request"]["asked_by"] == ["finance-lead"]
    own = sign(payload, keys.lead, reason="Mine.")
    assert lead.pause(command={"resume": own})["refused"]["code"] == "self_approval"

    # Filed elsewhere, as by the console; the server then only has to run the thread.
    Ledger.open(server.db).submit(sign(payload, keys.deputy, reason="Fine."))
    assert lead.run(input=None)["status"] == "refunded 400"


def test_an_edit_through_the_server_voids_the_signature_and_names_the_editor(server, keys):
    caller = Caller(server)
    receipt = sign(caller.pause(input={"amount": 400}), keys.deputy, reason="Fine.")
    Caller(server, "another", caller.thread).client.threads.update_state(
        caller.thread, {"amount": 4000}
    )
    again = caller.pause(command={"resume": receipt})
    assert again["refused"]["code"] == "action_changed"
    assert again["request"]["asked_by"] == ["support-lead", "finance-lead"]

    copy = Caller(server, thread=caller.client.threads.copy(caller.thread)["thread_id"])
    with pytest.raises(Exception, match="unknown_request"):
        copy.run(command={"resume": sign(again, keys.deputy, reason="Fine.")})
    assert copy.pause(input=None)["request"]["id"] != again["request"]["id"]

    caller.client.threads.delete(caller.thread)
    assert "pass" not in kinds(server, caller.thread) + kinds(server, copy.thread)
    assert kinds(server, caller.thread)[-1] == "deleted"
    assert Ledger.open(server.db).verify().ok
