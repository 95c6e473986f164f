"""`hold`."""

from typing import Annotated

import typer

from langgraph_evidence.cli import output
from langgraph_evidence.cli.options import AsJson, Db, open_ledger
from langgraph_evidence.errors import EvidenceError


def command(
    thread: Annotated[
        str | None, typer.Argument(metavar="THREAD", help="Without one, list the holds.")
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why. It is recorded.")] = "",
    lift: Annotated[bool, typer.Option("--lift", help="Lift the hold.")] = False,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Put a thread under a legal hold, which blocks erasure; lift one; or list them."""
    from langgraph_evidence.record import times
    from langgraph_evidence.record.unproven import marked

    ledger = open_ledger(db)
    if thread is not None:
        (ledger.unhold if lift else ledger.hold)(thread, reason=reason)
    elif lift or reason:
        raise EvidenceError("name the thread")
    if as_json:
        output.say_json(ledger.holds())
    elif thread is not None:
        output.say(f"Thread {thread!r} is {'no longer ' * lift}under a legal hold.")
    elif holds := [marked(hold) for hold in ledger.holds()]:
        rows = [(hold["thread"], times.shown(hold["time"]), hold["reason"]) for hold in holds]
        output.say(*output.table([("THREAD", "SINCE", "REASON"), *rows]))
    else:
        output.say("No thread is under a legal hold.")
