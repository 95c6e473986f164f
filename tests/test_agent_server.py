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
from langgraph_evidence.worker import Worker
from langgraph_evidence.worker import server as through
from tests.support import cli, docs
from tests.support.postgres import free_port, fresh_schema
from tests.support.programs import REPOSITORY, need

FILES = {
    block.info.partition(" ")[2]: block.text
    for block in docs.blocks(REPOSITORY / "docs" / "reference" / "agent-server.md")
    if " " in block.info
}
USERS = {"a-secret": "support-lead", "another": "finance-lead"}
BOOKINGS = """
from pathlib import Path
from langgraph.config import get_config
from langgraph.graph import START, StateGraph
from langgraph.runtime import get_runtime
from langgraph_evidence import agated_interrupt

async def book(state):
    if await agated_interrupt({"room": state["room"]}, name="pay"):
        if state["room"] == "haunted":
            raise ValueError("the hotel is closed")
        return {"for": [get_config()["configurable"].get("guest"), get_runtime().context]}

def graph():
    name = "renamed" if RENAMED.exists() else "book"
    return StateGraph(dict).add_node(name, book).add_edge(START, name).compile()

RENAMED = Path(__file__).with_name("renamed")
"""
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
    settings = json.loads(FILES["langgraph.json"])
    settings["graphs"]["bookings"] = "./bookings.py:graph"
    more = {"langgraph.json": json.dumps(settings), "bookings.py": BOOKINGS}
    for name, text in {**FILES, **more, "policy.toml": keys.policy_text()}.items():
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
            yield SimpleNamespace(url=url, db=db, project=project)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/ok", trust_env=False).is_success


class Caller:
    def __init__(self, server, token="a-secret", thread=None, assistant="refunds"):
        self.assistant = assistant
        headers = {"Authorization": f"Bearer {token}"}
        self.client = get_sync_client(url=server.url, api_key=None, headers=headers)
        self.thread = thread or self.client.threads.create()["thread_id"]

    def run(self, **options):
        return self.client.runs.wait(self.thread, self.assistant, **options)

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


@pytest.fixture
def book(server, keys, monkeypatch):
    """Ask for a room through the server, and file an approval as the console would."""
    for prefix in ("LANGGRAPH", "LANGSMITH", "LANGCHAIN"):
        monkeypatch.delenv(f"{prefix}_API_KEY", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv(through.TOKEN, "a-secret")

    def book(room="7", assistant="bookings", **options):
        caller = Caller(server, assistant=assistant)
        payload = caller.pause(input={"room": room}, **options)
        Ledger.open(server.db).submit(sign(payload, keys.deputy, reason="Fine."))
        return caller

    return book


def work(server):
    return cli.run("worker", "--once", "--server", server.url, "--db", server.db)


def whys(server, caller):
    listed = Ledger.open(server.db).attention()
    return [(item["why"], item["message"]) for item in listed if item["thread"] == caller.thread]


def test_a_worker_resumes_through_the_server_with_the_assistant_and_config_that_asked(server, book):
    chain = Caller(server).client.assistants.create("bookings", context={"chain": "north"})
    ann = book(config={"configurable": {"guest": "ann", "tastes": ["quiet"]}})
    bob = book(assistant=chain["assistant_id"], context={"guest": "bob"})
    done = work(server)
    assert (done.code, ann.thread in done.out, bob.thread in done.out) == (0, True, True), done.err
    got = [each.client.threads.get_state(each.thread)["values"]["for"] for each in (ann, bob)]
    assert got == [
        ["ann", {"guest": "ann", "tastes": ["quiet"]}],
        ["bob", {"guest": "bob", "chain": "north"}],
    ]
    assert {run["assistant_id"] for run in bob.client.runs.list(bob.thread)} == {bob.assistant}
    assert [kinds(server, each.thread).count("pass") for each in (ann, bob)] == [1, 1]


def test_what_the_server_cannot_finish_is_listed(server, book, keys):
    haunted = book("haunted")
    worker = Worker(Ledger.open(server.db), server=server.url)
    (renamed := server.project / "renamed").touch()
    try:
        assert haunted.thread not in worker.run_once()
    finally:
        renamed.unlink()
    [(why, message)] = whys(server, haunted)
    assert (why, "no longer has the node 'book'" in message) == ("stranded", True)

    assert haunted.thread not in worker.run_once()
    [(why, message)] = whys(server, haunted)
    assert (why, "the hotel is closed" in message) == ("in_doubt", True)
    [pause] = worker.run_once()[haunted.thread]["__interrupt__"]
    assert [entry["what"] for entry in pause["value"]["request"]["history"]] == ["in_doubt"]
    assert (whys(server, haunted), Ledger.open(server.db).verify().ok) == ([], True)


def test_a_server_that_refuses_the_worker_is_named_before_any_thread_is_blamed(
    server, book, monkeypatch
):
    monkeypatch.delenv(through.TOKEN)
    done = work(server)
    assert (done.code, "cannot use the server" in done.err) == (2, True)
