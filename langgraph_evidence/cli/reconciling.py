"""The command that compares a bank's file with the record."""

from __future__ import annotations

from typing import Annotated

import typer

from langgraph_evidence.cli import options, output
from langgraph_evidence.cli.options import AsJson, Db, argument, open_ledger, option, optional


def reconcile(
    file: Annotated[str, argument("FILE", "The payments that were made, as CSV.")],
    on: Annotated[
        list[str], option("FIELDS", "What to match: order,amount or order=Reference,amount.")
    ],
    name: str | None = optional("GATE", "Only this gate or tool, or several with commas between."),
    since: options.Since = None,
    until: options.Until = None,
    decimal: str | None = optional("MARK", "'.' or ',', if the amounts leave it open."),
    encoding: str = optional("NAME", "The file's encoding, like cp1252 or utf-16.", "utf-8"),
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Compare a file of payments with the record, both ways.

    Lists what was paid with no pass, passed and not paid, paid twice, or is in doubt, and exits
    with 1 if there is any. --since and --until choose actions by when they passed their gate; the
    file is always read whole. This reads the record as it is; `verify` checks it.
    """
    found = options.mention_archives(open_ledger(db)).reconcile(
        file, on=on, name=name, since=since, until=until, decimal=decimal, encoding=encoding
    )
    output.show(found, as_json)
    if not found["ok"]:
        raise typer.Exit(1)


COMMANDS = (reconcile,)
