"""The command that writes an export."""

from __future__ import annotations

from typing import Annotated

from langgraph_evidence.cli import output
from langgraph_evidence.cli.options import AsJson, Db, flag, open_ledger, option, optional

EXPORT_COUNTS = ("thread", "row", "value", "decision", "signature")


def export(
    out: Annotated[str, option("DIR", "The folder to create.")],
    db: Db = None,
    thread: list[str] | None = optional("ID", "Only this thread. May be repeated."),
    since: str | None = optional("TIME", "From this date, time or age (90d)."),
    until: str | None = optional("TIME", "Up to and including this one."),
    redact: bool = flag("--redact", "Withhold personal fields."),
    policy: str | None = optional("FILE", "Also take personal keys from this policy."),
    as_json: AsJson = False,
) -> None:
    """Write a folder that can be checked without this software.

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
    output.conclude(report, as_json, "Exported", EXPORT_COUNTS)
    if not as_json:
        output.say(f"In {out}, open report.html to read it, and run verify.py to check it.")


COMMANDS = (export,)
