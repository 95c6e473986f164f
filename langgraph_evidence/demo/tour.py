"""What the demo does. Each step is checked before it is told, and a wrong outcome ends it."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import typer
from langgraph.types import Command
from langsmith import tracing_context

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from langgraph_evidence.cli import output
from langgraph_evidence.demo import graph as demo_graph
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.gate.resuming import resume
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.signing import sign


def tell(db: Path, policy: Policy, key: Path) -> str:
    """Play the story into a new database. Returns the id of the request that is left waiting."""
    bank = demo_graph.Bank()
    with (
        tracing_context(enabled=False),  # Offline, whatever the environment says.
        EvidenceSqliteSaver.from_conn_string(str(db), policy=policy) as saver,
    ):
        graph = demo_graph.build(saver, bank)
        _refunds(graph, bank, key)
        left = _paused(_ask(graph, "order-3", 250, "The heater stopped after a week."))
    _audit(db, policy)
    return str(left["request"]["id"])


def _refunds(graph: Any, bank: demo_graph.Bank, key: Path) -> None:
    small, large, config = ("order-1", 20), ("order-2", 400), _config("order-2")

    _ask(graph, *small, "One cup arrived chipped.")
    _step("1. A refund of 20 is paid by rule. Nobody is asked.", bank.paid, [small])

    payload = _paused(_ask(graph, *large, "The desk never arrived."))
    _step("2. A refund of 400 pauses for a signature from finance.", bank.paid, [small])

    refusal = _paused(graph.invoke(Command(resume=True), config, durability="sync"))["refused"]
    _step(
        "3. Someone resumes it with a bare True. Refused, and nothing is paid.",
        (refusal and refusal["code"], bank.paid),
        ("not_a_receipt", [small]),
    )
    output.say(f"   {refusal['code']}: {refusal['message']}")

    receipt = sign(payload, key, reason="The carrier confirms the loss.")
    _edit(graph, config, 4000, "Added compensation.")
    code, why = _deliver(graph, receipt)
    _step(
        "4. finance-lead signs for 400, then someone raises it to 4000. Refused.",
        (code, bank.paid),
        ("action_changed", [small]),
    )
    output.say(f"   {code}: {why}")

    _edit(graph, config, 400, "Back to the price of the desk.")
    payload = _paused(graph.invoke(None, config, durability="sync"))
    receipt = sign(payload, key, reason="400 is the price, and the carrier confirms the loss.")
    code, _ = _deliver(graph, receipt)
    _step(
        "5. The amount goes back to 400, and finance-lead signs the new request. Paid.",
        (code, bank.paid),
        (None, [small, large]),
    )

    code, why = _deliver(graph, receipt)
    _step(
        "6. The same receipt is delivered again. It does not pay twice.",
        (code, bank.paid),
        ("already_used", [small, large]),
    )
    output.say(f"   {code}: {why}")


def _audit(db: Path, policy: Policy) -> None:
    report = Ledger.open(db, policy).verify()
    rows, signatures = report.counts["rows"], report.counts["signatures"]
    _step(
        f"7. verify checks {rows} rows and {signatures} signatures. The log is intact.",
        (report.problems, signatures),
        ([], 2),
    )
    with tempfile.TemporaryDirectory() as directory:
        # Straight in the file, where no trigger can object.
        copy, field = Path(directory, "copy.db"), b'[["action","amount"],%d]'
        copy.write_bytes(db.read_bytes().replace(field % 400, field % 100))
        problems = Ledger.open(copy, policy).verify().problems
    _step(
        "8. In a copy of the log, someone changes the signed 400 to 100. verify catches it.",
        [problem.thread for problem in problems],
        ["order-2"],
    )
    output.say(f"   {problems[0]}")


def _step(text: str, found: object, wanted: object) -> None:
    if found != wanted:
        output.note(f'THE DEMO FAILED at "{text}"', f"expected {wanted}, found {found}")
        raise typer.Exit(1)
    output.say(text)


def _config(order: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": order, "actor": "support-agent"}}


def _ask(graph: Any, order: str, amount: int, complaint: str) -> Any:
    email = f"{order}@example.com"
    given = {"order": order, "amount": amount, "email": email, "complaint": complaint}
    return graph.invoke(given, _config(order), durability="sync")


def _edit(graph: Any, config: dict[str, Any], amount: int, reason: str) -> None:
    configurable = {**config["configurable"], "reason": reason}
    graph.update_state({"configurable": configurable}, {"amount": amount})


def _paused(result: dict[str, Any]) -> Any:
    if "__interrupt__" not in result:
        output.note(f"THE DEMO FAILED: the refund of {result['amount']} did not pause")
        raise typer.Exit(1)
    return result["__interrupt__"][0].value


def _deliver(graph: Any, receipt: dict[str, Any]) -> tuple[str | None, str]:
    """The code and the message of the refusal, if there is one."""
    try:
        resume(graph, receipt, durability="sync")
    except ReceiptRefused as refusal:
        return refusal.code, refusal.message
    return None, ""
