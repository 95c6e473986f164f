"""`explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from langgraph_evidence.cli import reading
from langgraph_evidence.cli.options import AsJson, Db, open_ledger


def command(
    request: Annotated[str, typer.Argument(metavar="REQUEST", help="Its id, or a unique prefix.")],
    prices: Annotated[
        str | None, typer.Option(metavar="FILE", help="Add the model call's cost, at these prices.")
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Answer the five questions about a request, and say what happened.

    What the model had in front of it, what was chosen, which rule applied, who could stop it, and
    whether they did. This reads the record as it is; `verify` checks it.
    """
    from langgraph_evidence.history.prices import Prices, total
    from langgraph_evidence.render import explanation

    listed = None if prices is None else Prices.from_file(prices)
    found = open_ledger(db).explain(request)
    if listed:
        found["cost"] = (model := found["saw"]["model"]) and total([model], listed)
    reading.show(found, as_json, lambda told: explanation.sections(told, listed))
