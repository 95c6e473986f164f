"""`why`."""

from __future__ import annotations

from typing import Annotated

import typer

from langgraph_evidence.cli import reading
from langgraph_evidence.cli.options import AsJson, Db, open_ledger


def command(
    thread: reading.Thread,
    key: Annotated[str, typer.Argument(metavar="KEY", help="A key of the graph's state.")],
    contract: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also report what is stale.")
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """List each version of a state key: who or what set it, and why."""
    from langgraph_evidence.render import lineage

    ledger = open_ledger(db)
    found = ledger.why(reading.thread_of(ledger, thread), key, contract=contract)
    reading.show(found, as_json, lineage.sections)
