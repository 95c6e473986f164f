"""`demo --serve`: a few requests that wait, a console, and the worker that acts on decisions."""

from __future__ import annotations

import socket
import threading
from functools import partial
from pathlib import Path

from langsmith import tracing_context

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.policy_file import read_text
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from langgraph_evidence.console import server
from langgraph_evidence.console.console import Console
from langgraph_evidence.console.origin import Origin
from langgraph_evidence.demo import desk as demo_desk
from langgraph_evidence.demo import graph as demo_graph
from langgraph_evidence.demo.graph import Bank, Say
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.ledger import FrontLedger
from langgraph_evidence.signing import sign
from langgraph_evidence.worker import Worker


def run(db: Path, policy_file: Path, key: Path, listener: socket.socket, remark: Say) -> None:
    origin = Origin.parse(f"http://localhost:{listener.getsockname()[1]}")
    _rewrite(policy_file, demo_desk.extend_policy(read_text(str(policy_file)), str(origin)))
    console = Console(FrontLedger.open(db), str(policy_file), origin)
    console.on_enrol = partial(_enrol, console, key)
    with EvidenceSqliteSaver.from_conn_string(str(db), policy=console.policy()) as saver:
        bank = Bank(announce=remark)
        desk = demo_desk.build(saver, bank)
        with tracing_context(enabled=False):
            demo_desk.open_tickets(desk, key)
        worker = Worker(desk, demo_graph.build(saver, bank), policy_file=policy_file)
        working = threading.Thread(target=_work, args=[worker])
        working.start()
        remark(
            "",
            f"Open {origin}/enrol, make a passkey, and approve a refund. Ctrl-C stops the demo.",
            "The demo signs your enrolment with its throwaway key. In real use an admin does that.",
        )
        try:
            server.run(console, listener)
        finally:
            worker.stop()
            working.join()


def _work(worker: Worker) -> None:
    with tracing_context(enabled=False):
        worker.run()


def _enrol(console: Console, key: Path, person: str, line: str) -> str:
    ledger = console.ledger.with_policy(console.policy())
    asked = ledger.enrol(person, line, roles=["finance", "support"])
    ledger.submit(sign(asked, key, reason="The demo enrols everyone."))
    return (
        f"The demo has enrolled you as {person}, with the roles finance and support. It signed for "
        "that with its throwaway key. In real use an admin does, and the console holds no key."
    )


def _rewrite(policy_file: Path, text: str) -> None:
    """Replace the file atomically, and only with a policy that can be read."""
    try:
        Policy.from_text(text)
    except EvidenceError as error:
        raise EvidenceError(f"the demo left its policy as it was: {error}") from None
    draft = policy_file.with_name(f".{policy_file.name}.new")
    draft.write_text(text, "utf-8")
    draft.replace(policy_file)
