"""`threads`."""

from __future__ import annotations

from langgraph_evidence.cli import reading
from langgraph_evidence.cli.options import AsJson, Db, open_ledger


def command(
    after: reading.After = None, limit: reading.Limit = 50, db: Db = None, as_json: AsJson = False
) -> None:
    """List the threads in the log, in the order of their ids."""
    from langgraph_evidence.render import results

    ledger = open_ledger(db)
    found = ledger.threads(after=after, limit=limit)
    reading.show(found, as_json, results.threads)
    if len(found) == limit and ledger.threads(after=found[-1]["thread"], limit=1):
        reading.more(found[-1]["thread"])
