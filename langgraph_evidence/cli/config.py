"""`config`."""

from __future__ import annotations

from langgraph_evidence.cli import output, reading
from langgraph_evidence.cli.options import AsJson, Db, open_ledger
from langgraph_evidence.errors import EvidenceError


def command(
    thread: reading.Thread, at: reading.At = None, db: Db = None, as_json: AsJson = False
) -> None:
    """Print the config that `graph.get_state` or a fork needs for a point. It is always JSON."""
    from langgraph_evidence.render import results

    ledger = open_ledger(db)
    found = ledger.state_at(reading.thread_of(ledger, thread), at)
    if found["config"] is None:
        raise EvidenceError(" ".join(results.gaps(found)))
    output.note(*results.gaps(found))
    output.say_json(found["config"])
