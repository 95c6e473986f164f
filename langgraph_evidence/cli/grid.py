"""`grid`."""

from __future__ import annotations

from typing import Annotated

import typer

from langgraph_evidence.cli import reading
from langgraph_evidence.cli.options import AsJson, Db, open_ledger


def command(
    contract: Annotated[
        str | None, typer.Option(metavar="FILE", help="Names the stages, and shows what is stale.")
    ] = None,
    after: reading.After = None,
    limit: reading.Limit = 50,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Show where each thread stands: threads down, stages across."""
    from langgraph_evidence.history import grid

    found = open_ledger(db).grid(contract=contract, after=after, limit=limit)
    reading.show(found, as_json, grid.sections)
    if found["after"] is not None:
        reading.more(found["after"])
    if found["unreadable"]:
        raise typer.Exit(1)
