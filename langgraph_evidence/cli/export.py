"""`export`."""

from typing import Annotated

import typer

from langgraph_evidence.cli import output
from langgraph_evidence.cli.options import AsJson, Db, open_ledger
from langgraph_evidence.cli.report import conclude


def command(
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to create.")],
    db: Db = None,
    thread: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this thread. May be repeated.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="From this date, time or age (90d).")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Up to and including this one.")
    ] = None,
    redact: Annotated[bool, typer.Option("--redact", help="Withhold personal fields.")] = False,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also take personal keys from this policy.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a folder that an auditor can read and check without this software.

    A period selects the threads that have a row in it, and each is exported whole. Secrets are
    always withheld.
    """
    from rich.console import Console
    from rich.progress import Progress

    ledger, console = open_ledger(db, policy), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Exporting", total=None)
        report = ledger.export(
            out,
            threads=thread or None,
            since=since,
            until=until,
            redact=redact,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    conclude(report, as_json, "Exported", ("thread", "row", "value", "decision", "signature"))
    if not as_json:
        output.say(f"In {out}, open report.html to read it, and run verify.py to check it.")
