"""How `stored/` was made: `python -m tests.format_1.make DIRECTORY`.

Those files stand for what users have stored. Never make them again to get a test to pass. A later
format gets a directory of its own. The private keys are thrown away.
"""

import decimal
import json
import sys
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from langgraph.types import Command
from pydantic import SecretStr

from langgraph_evidence import Policy, ReceiptRefused, resume, sign
from tests.format_1.app import build
from tests.support import stored
from tests.support.authenticators import PASSKEYS_TABLE, Passkey
from tests.support.backend import Backend, payloads, thread
from tests.support.graphs import busy_graph, stock_saver
from tests.support.keys import Keys
from tests.support.postgres import Cluster

ODD = [decimal.Decimal("1.10"), float("inf"), 2**60, b"\xff", {1: {"$ref": 2}}, SecretStr("pin")]


def record(backend, keys, passkey, later):
    """Returns a receipt, not yet delivered, for the request that waits in thread `waiting`."""
    graph, ledger = build(backend.saver, []), backend.ledger

    def ask(name, amount=400, **more):
        result = graph.invoke({"amount": amount, **more}, thread(name, actor="support-agent"))
        return next(iter(payloads(result)), None)

    def signed(payload, key=keys.lead, verdict="approve"):
        return sign(payload, key, verdict=verdict, reason="Matches the return.")

    first = ask("paid", notes=[*ODD, *(f"{n:<200}" for n in range(4))])
    graph.invoke(Command(resume=True), thread("paid"))
    graph.update_state(thread("paid", actor="editor", reason="Two parcels."), {"amount": 800})
    with suppress(ReceiptRefused):
        resume(graph, signed(first))
    resume(graph, passkey.sign(ledger.pending("paid")[0]))

    resume(graph, signed(ask("rejected"), verdict="reject"))
    ledger.hold("rejected", reason="Disputed.")

    resume(graph, signed(ask("erased", email="customer@example.com")))
    ledger.hold("erased", reason="Disputed.")
    ledger.unhold("erased", reason="Settled.")
    ledger.erase(containing="customer@example.com", reason="The customer asked.")

    ask("deleted")
    backend.saver.delete_thread("deleted")
    with suppress(RuntimeError):
        ask("failed", fail=True)
    build(stock_saver(backend), []).invoke({"amount": 20, "ask": True}, thread("adopted"))
    graph.invoke(Command(resume="The second."), thread("adopted"))
    if backend.is_postgres:
        backend.saver.prune(["adopted"])
    busy_graph(backend.saver).invoke({"items": []}, thread("nested"))

    ledger.submit(signed(ask("decided", 600)))
    waiting = ask("waiting", 700)
    ledger.submit(signed(waiting, keys.lead_spare))
    backend.saver.policy = later
    graph.invoke(None, thread("waiting"))
    return signed(waiting)


def make(out, scratch, server):
    keys, passkey = Keys(scratch), Passkey()
    deputy = f'keys = ["{keys.deputy.public}"]'
    text = keys.policy_text().replace(deputy, f'passkeys = ["{passkey.public}"]') + PASSKEYS_TABLE
    soon = (datetime.now(UTC) + timedelta(minutes=10)).isoformat(timespec="seconds")
    revoked = f']\nrevoked = [{{ key = "{keys.lead_spare.public}", at = {soon} }}]'
    (out / "policy.toml").write_text(text.replace(f', "{keys.lead_spare.public}"]', revoked))
    (out / "seal-key.pub").write_text(keys.stranger.public + "\n")
    for kind, db in stored.create(out, server, "format_1").items():
        with Backend(kind, db, Policy.from_text(text)) as backend:
            receipt = record(backend, keys, passkey, Policy.from_file(out / "policy.toml"))
            (out / f"{kind}-receipt.json").write_text(json.dumps(receipt, indent=1) + "\n")
            backend.ledger.seal(keys.stranger, out / f"{kind}.seal")
            if kind == "postgres":  # It has one more kind of row.
                backend.ledger.export(out / "export")
    stored.keep(out, server, "format_1")


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as directory, Cluster() as cluster:
        make(target, Path(directory), cluster.url)
