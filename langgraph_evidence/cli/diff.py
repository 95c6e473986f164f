"""`diff`."""

from __future__ import annotations

from typing import Annotated

import typer

from langgraph_evidence.cli import reading
from langgraph_evidence.cli.options import AsJson, Db, open_ledger


def command(
    thread: reading.Thread,
    before: Annotated[str, typer.Argument(metavar="BEFORE", help=reading.POINT)],
    after: Annotated[
        str | None, typer.Argument(metavar="AFTER", help="The same. By default, the end.")
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Print what changed in a thread's state between two points."""
    from langgraph_evidence.render import results

    ledger = open_ledger(db)
    reading.show(
        ledger.diff(reading.thread_of(ledger, thread), before, after), as_json, results.diff
    )
