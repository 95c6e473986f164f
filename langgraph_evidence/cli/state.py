"""`state`."""

from __future__ import annotations

from langgraph_evidence.cli import reading
from langgraph_evidence.cli.options import AsJson, Db, open_ledger


def command(
    thread: reading.Thread, at: reading.At = None, db: Db = None, as_json: AsJson = False
) -> None:
    """Print a thread's state at any point, from the log alone."""
    from langgraph_evidence.render import results

    ledger = open_ledger(db)
    reading.show(ledger.state_at(reading.thread_of(ledger, thread), at), as_json, results.state)
