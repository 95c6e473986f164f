"""How `stored/` was made: `python -m tests.format_2.make DIRECTORY`.

Those files stand for what users have stored. Never make them again to get a test to pass. They hold
what is new in format 2, written by the application of format 1. The private keys are thrown away.
"""

import json
import random
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from langgraph_evidence import Policy, resume, sign
from langgraph_evidence.worker import Worker
from tests.format_1.app import build
from tests.support import stored
from tests.support.backend import Backend, payloads, thread
from tests.support.graphs import busy_graph
from tests.support.keys import Key, Keys
from tests.support.postgres import Cluster
from tests.support.shop import request_id

RULES = """
[approvers.admin]
roles = ["admin"]
keys = ["{admin}"]

[enrolment]
roles = ["admin"]
grants = ["finance"]

[[rules]]
name = "small-refund"
action = "refund"
when = {{ amount = {{ gt = 0, lte = 50, not_in = [13] }}, email = {{ glob = "*@example.com" }} }}
limits = [{{ per = ["email"], sum = "amount", max = 60 }}]
band = "act"

[[rules]]
name = "large-refund"
action = "refund"
band = "halt"
roles = ["finance"]
editable = ["amount"]
remind = "4h"
escalate = {{ after = "8h", roles = ["support"] }}

[[rules]]
name = "notice"
action = "notify"
band = "act"
"""


def notes():
    """A long list, a long map and a long text, which format 2 stores in parts."""
    words = random.Random(2).choices(["parcel", "returned", "late", "box", "paid", "twice"], k=3000)
    items = [f"note {n:<60}" for n in range(150)]
    return [items, {f"file {n}": n for n in range(150)}, " ".join([*words, "ada@example.com"])]


def record(backend, keys, admin, new, out):
    """Returns a receipt, not yet delivered, for the request that waits in thread `waiting`."""
    saver = backend.open(backend.policy, history="log", scope=("tenant",))
    graph, ledger = build(saver, []), saver.ledger

    def ask(name, amount, email="bo@example.com", **more):
        config = thread(name, actor="support-agent", tenant="north")
        return next(
            iter(payloads(graph.invoke({"amount": amount, "email": email, **more}, config))), None
        )

    def signed(payload, key=keys.lead, **options):
        return sign(payload, key, reason="Matches the return.", **options)

    resume(graph, signed(ask("archived", 400), verdict="reject"))
    assert ledger.archive(out / f"{backend.kind}-archive", before=datetime.now(UTC)).threads

    ledger.submit(signed(ledger.enrol("newcomer", new.public, roles="finance"), admin))
    ask("small", 40, "cy@example.com")
    resume(graph, signed(ask("corrected", 900, notes=notes()), new, edit={"amount": 800}))
    ledger.submit(signed(ledger.revoke("newcomer"), admin))
    ledger.erase(containing="ada@example.com", reason="The customer asked.", actor="privacy-desk")

    ledger.cancel(request_id(ask("cancelled", 500)), actor="support-agent", reason="Asked twice.")
    waiting = ask("waiting", 700)
    Worker(graph, notify={"finance": [lambda event: None]}).run_once()

    busy_graph(backend.saver).invoke({"items": ["x" * 2000]}, thread("nested"))
    assert ledger.compact().ok
    return signed(waiting)


def make(out, scratch, server):
    keys, admin, new = Keys(scratch), Key.create(scratch / "admin"), Key.create(scratch / "new")
    (out / "policy.toml").write_text(keys.policy_text(RULES.format(admin=admin.public)))
    (out / "seal-key.pub").write_text(keys.stranger.public + "\n")
    for kind, db in stored.create(out, server, "format_2").items():
        with Backend(kind, db, Policy.from_file(out / "policy.toml")) as backend:
            receipt = record(backend, keys, admin, new, out)
            (out / f"{kind}-receipt.json").write_text(json.dumps(receipt, indent=1) + "\n")
            backend.ledger.seal(keys.stranger, out / f"{kind}.seal")
            if kind == "postgres":
                backend.ledger.export(out / "export")
    stored.keep(out, server, "format_2")


if __name__ == "__main__":
    (out := Path(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as scratch, Cluster() as cluster:
        make(out, Path(scratch), cluster.url)
