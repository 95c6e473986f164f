"""`cost`."""

from __future__ import annotations

from typing import Annotated

import typer

from langgraph_evidence.cli import reading
from langgraph_evidence.cli.options import AnyThread, AsJson, Db, open_ledger


def command(
    prices: Annotated[str, typer.Option(metavar="FILE", help="Your prices, per million tokens.")],
    thread: AnyThread = None,
    since: reading.Since = None,
    until: reading.Until = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Add up recorded tokens and their cost, by model. An unlisted model's cost is unknown."""
    from langgraph_evidence.render import results

    ledger = open_ledger(db)
    thread = None if thread is None else reading.thread_of(ledger, thread)
    reading.show(ledger.cost(prices, thread, since=since, until=until), as_json, results.cost)
