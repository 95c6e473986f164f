"""The demo's tour. Each step is checked before it is printed, and a wrong outcome ends the demo."""

from __future__ import annotations

import itertools
import os
import shlex
import tempfile
from pathlib import Path
from typing import Any

from langgraph.types import Command
from langsmith import tracing_context

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from langgraph_evidence.demo.graph import POLICY_TEXT, Bank, Say, build, config_of
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.gate.resuming import resume
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.record.channels import INTERRUPT
from langgraph_evidence.signing import new_key, sign

DB, POLICY, KEY = "demo.db", "policy.toml", "demo-key"


class DemoFailed(Exception):
    """A step did not end as the tour would have said. Its arguments are lines to print."""


def run(directory: Path, port: int | None, say: Say, remark: Say) -> None:
    """With a `port`, end in a console. `say` prints results, and `remark` prints on stderr."""
    if port is None:
        return _advise(*_play(directory, say), say)
    # Import and listen before any file is written: the extra can be missing, and the port taken.
    from langgraph_evidence.console.server import listen
    from langgraph_evidence.demo import serve

    with listen("127.0.0.1", port) as listener:
        if _holds_demo(home := directory):
            say(f"Reopening the demo in {home}.")
        else:
            home, _ = _play(directory, say)
        serve.run(home / DB, home / POLICY, home / KEY, listener, remark)


def _holds_demo(directory: Path) -> bool:
    """Someone's own policy and database can have these names, and must be left alone."""
    if not all((directory / name).is_file() for name in (DB, POLICY, KEY)):
        return False
    return POLICY_TEXT.partition("\n")[0].encode() in (directory / POLICY).read_bytes()


def _play(directory: Path, say: Say) -> tuple[Path, str]:
    """Return where the files are, and the id of the request that is left waiting."""
    home, (private, public) = _free_directory(directory, say), new_key()
    policy_text = POLICY_TEXT.format(key=public)
    for name, text, mode in ((KEY, private, 0o600), (POLICY, policy_text, 0o666)):
        (home / name).touch(mode, exist_ok=False)
        (home / name).write_text(text, "utf-8")
    say("A refund graph: up to 50 is paid by rule, and more needs a signature.", "")
    policy, bank = Policy.from_file(home / POLICY), Bank()
    with (
        tracing_context(enabled=False),  # Offline, whatever the environment says.
        EvidenceSqliteSaver.from_conn_string(str(home / DB), policy=policy) as saver,
    ):
        graph = build(saver, bank)
        _refunds(graph, bank, home / KEY, say)
        _second_refund(graph, bank, home / KEY, say)
        left = _paused(_ask(graph, "order-3", 250, "The heater stopped after a week."))
    _audit(home / DB, policy, say)
    return home, left["request"]["id"]


def _refunds(graph: Any, bank: Bank, key: Path, say: Say) -> None:
    small, large, config = ("order-1", 20), ("order-2", 400), config_of("order-2")

    _ask(graph, *small, "One cup arrived chipped.")
    say(_checked("1. A refund of 20 is paid by rule. Nobody is asked.", bank.paid, [small]))

    payload = _paused(_ask(graph, *large, "The desk never arrived."))
    say(_checked("2. A refund of 400 pauses for a signature from finance.", bank.paid, [small]))

    refusal = _paused(graph.invoke(Command(resume=True), config, durability="sync"))["refused"]
    step = "3. Someone resumes it with a bare True. Refused, and nothing is paid."
    say(_checked(step, (refusal and refusal["code"], bank.paid), ("not_a_receipt", [small])))
    say(f"   {refusal['code']}: {refusal['message']}")

    receipt = sign(payload, key, reason="The carrier confirms the loss.")
    graph.update_state(config_of("order-2", reason="Added compensation."), {"amount": 4000})
    code, why = _deliver(graph, receipt)
    step = "4. finance-lead signs for 400, then someone raises it to 4000. Refused."
    say(_checked(step, (code, bank.paid), ("action_changed", [small])), f"   {code}: {why}")

    graph.update_state(
        config_of("order-2", reason="Back to the price of the desk."), {"amount": 400}
    )
    payload = _paused(graph.invoke(None, config, durability="sync"))
    receipt = sign(payload, key, reason="400 is the price, and the carrier confirms the loss.")
    code, _ = _deliver(graph, receipt)
    step = "5. The amount goes back to 400, and finance-lead signs the new request. Paid."
    say(_checked(step, (code, bank.paid), (None, [small, large])))

    code, why = _deliver(graph, receipt)
    step = "6. The same receipt is delivered again. It does not pay twice."
    say(_checked(step, (code, bank.paid), ("already_used", [small, large])), f"   {code}: {why}")


def _second_refund(graph: Any, bank: Bank, key: Path, say: Say) -> None:
    before = list(bank.paid)
    payload = _paused(_ask(graph, "order-1", 20, "A saucer is chipped too.", "second-chat"))
    step = "7. Another chat refunds 20 on the first order. That is over a limit, so it pauses."
    say(_checked(step, bank.paid, before), f"   {payload['request']['history'][-1]['detail']}")

    receipt = sign(payload, key, reason="The saucer alone costs 5.", edit={"amount": 5})
    step = "8. finance-lead corrects it to 5, and signs in one step. 5 is paid."
    say(_checked(step, (_deliver(graph, receipt)[0], bank.paid), (None, [*before, ("order-1", 5)])))


def _audit(db: Path, policy: Policy, say: Say) -> None:
    report = Ledger.open(db, policy).verify()
    rows, signatures = report.counts["rows"], report.counts["signatures"]
    step = f"9. verify checks {rows} rows and {signatures} signatures. The log is intact."
    say(_checked(step, (report.problems, signatures), ([], 3)))

    with tempfile.TemporaryDirectory() as directory:
        # Change the file's bytes, because the database's triggers would refuse an UPDATE.
        copy, field = Path(directory, "copy.db"), b'[["action","amount"],%d]'
        copy.write_bytes(db.read_bytes().replace(field % 400, field % 100))
        problems = Ledger.open(copy, policy).verify().problems
    step = "10. In a copy of the log, someone changes the signed 400 to 100. verify catches it."
    say(_checked(step, [problem.thread for problem in problems], ["order-2"]))
    say(f"   {problems[0]}")


def _checked(step: str, found: object, wanted: object) -> str:
    if found != wanted:
        raise DemoFailed(f'THE DEMO FAILED at "{step}"', f"expected {wanted}, found {found}")
    return step


def _ask(graph: Any, order: str, amount: int, complaint: str, thread: str = "") -> Any:
    email = f"{order}@example.com"
    given = {"order": order, "amount": amount, "email": email, "complaint": complaint}
    return graph.invoke(given, config_of(thread or order), durability="sync")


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


def _advise(home: Path, waiting: str, say: Say) -> None:
    db, policy, key = (shlex.quote(str(home / name)) for name in (DB, POLICY, KEY))
    say(
        "",
        f"Left for you: {db}, {policy} and {key}.",
        "That key is a throwaway. A real approver's key never sits beside the application.",
        "",
        "One more refund waits for your signature. Try:",
        f"  langgraph-evidence pending --db {db}",
        f"  langgraph-evidence sign {waiting[:8]} --key {key} --db {db}",
        f"  langgraph-evidence log order-2 --db {db}",
        f"  langgraph-evidence verify --db {db} --policy {policy}",
    )


def _free_directory(wanted: Path, say: Say) -> Path:
    """A directory with none of the demo's files. An earlier demo's may hold someone's work."""
    wanted.mkdir(parents=True, exist_ok=True)
    taken = [name for name in (DB, f"{DB}-wal", POLICY, KEY) if os.path.lexists(wanted / name)]
    if not taken:
        return wanted
    homes = (wanted / f"demo-{number}" for number in itertools.count(2))
    home = next(each for each in homes if not os.path.lexists(each))
    home.mkdir()
    say(f"{wanted / taken[0]} exists and is left as it is. This run uses {home}.", "")
    return home
