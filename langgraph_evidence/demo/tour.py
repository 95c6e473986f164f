"""The demo's steps. Each is checked before it is printed, and a wrong outcome ends the demo."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from langgraph.types import Command
from langsmith import tracing_context

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from langgraph_evidence.demo import graph as demo_graph
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.gate.resuming import resume
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.record.channels import INTERRUPT
from langgraph_evidence.signing import sign

Say = Callable[..., None]
"""Prints each of its arguments as a line."""


class DemoFailed(Exception):
    """A step did not end as the tour would have said. Its arguments are lines to print."""


def play(db: Path, policy: Policy, key: Path, say: Say) -> str:
    """Play the tour into a new database. Returns the id of the request that is left waiting."""
    bank = demo_graph.Bank()
    with (
        tracing_context(enabled=False),  # Offline, whatever the environment says.
        EvidenceSqliteSaver.from_conn_string(str(db), policy=policy) as saver,
    ):
        graph = demo_graph.build(saver, bank)
        _refunds(graph, bank, key, say)
        left = _paused(_ask(graph, "order-3", 250, "The heater stopped after a week."))
    _audit(db, policy, say)
    return str(left["request"]["id"])


def _refunds(graph: Any, bank: demo_graph.Bank, key: Path, say: Say) -> None:
    small, large, config = ("order-1", 20), ("order-2", 400), _config("order-2")

    _ask(graph, *small, "One cup arrived chipped.")
    say(_checked("1. A refund of 20 is paid by rule. Nobody is asked.", bank.paid, [small]))

    payload = _paused(_ask(graph, *large, "The desk never arrived."))
    say(_checked("2. A refund of 400 pauses for a signature from finance.", bank.paid, [small]))

    refusal = _paused(graph.invoke(Command(resume=True), config, durability="sync"))["refused"]
    step = "3. Someone resumes it with a bare True. Refused, and nothing is paid."
    say(_checked(step, (refusal and refusal["code"], bank.paid), ("not_a_receipt", [small])))
    say(f"   {refusal['code']}: {refusal['message']}")

    receipt = sign(payload, key, reason="The carrier confirms the loss.")
    _edit(graph, config, 4000, "Added compensation.")
    code, why = _deliver(graph, receipt)
    step = "4. finance-lead signs for 400, then someone raises it to 4000. Refused."
    say(_checked(step, (code, bank.paid), ("action_changed", [small])), f"   {code}: {why}")

    _edit(graph, config, 400, "Back to the price of the desk.")
    payload = _paused(graph.invoke(None, config, durability="sync"))
    receipt = sign(payload, key, reason="400 is the price, and the carrier confirms the loss.")
    code, _ = _deliver(graph, receipt)
    step = "5. The amount goes back to 400, and finance-lead signs the new request. Paid."
    say(_checked(step, (code, bank.paid), (None, [small, large])))

    code, why = _deliver(graph, receipt)
    step = "6. The same receipt is delivered again. It does not pay twice."
    say(_checked(step, (code, bank.paid), ("already_used", [small, large])), f"   {code}: {why}")


def _audit(db: Path, policy: Policy, say: Say) -> None:
    report = Ledger.open(db, policy).verify()
    rows, signatures = report.counts["rows"], report.counts["signatures"]
    step = f"7. verify checks {rows} rows and {signatures} signatures. The log is intact."
    say(_checked(step, (report.problems, signatures), ([], 2)))

    with tempfile.TemporaryDirectory() as directory:
        # Change the file's bytes, because the database's triggers would refuse an UPDATE.
        copy, field = Path(directory, "copy.db"), b'[["action","amount"],%d]'
        copy.write_bytes(db.read_bytes().replace(field % 400, field % 100))
        problems = Ledger.open(copy, policy).verify().problems
    step = "8. In a copy of the log, someone changes the signed 400 to 100. verify catches it."
    say(_checked(step, [problem.thread for problem in problems], ["order-2"]))
    say(f"   {problems[0]}")


def _checked(step: str, found: object, wanted: object) -> str:
    if found != wanted:
        raise DemoFailed(f'THE DEMO FAILED at "{step}"', f"expected {wanted}, found {found}")
    return step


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
    if INTERRUPT not in result:
        raise DemoFailed(f"THE DEMO FAILED: the refund of {result['amount']} did not pause")
    return result[INTERRUPT][0].value


def _deliver(graph: Any, receipt: dict[str, Any]) -> tuple[str | None, str]:
    """The code and the message of the refusal, if there is one."""
    try:
        resume(graph, receipt, durability="sync")
    except ReceiptRefused as refusal:
        return refusal.code, refusal.message
    return None, ""
