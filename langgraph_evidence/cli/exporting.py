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
    name: list[str] | None = optional("GATE", "List only this gate's requests. May be repeated."),
    containing: str | None = optional("TEXT", "Only the threads that hold this text, in any case."),
    whole_words: bool = flag("--whole-words", "The text must not be part of a longer word."),
    redact: bool = flag("--redact", "Withhold personal fields."),
    policy: str | None = optional("FILE", "Also take personal keys from this policy."),
    as_json: AsJson = False,
) -> None:
    """Write a folder that can be checked without this software.

    A period or a text selects threads, and each is exported whole, so it may hold other people's
    data. Secrets are always withheld.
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
            names=name or None,
            containing=containing,
            whole_words=whole_words,
            redact=redact,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    output.conclude(report, as_json, "Exported", EXPORT_COUNTS)
    if not as_json:
        output.say(f"In {out}, open report.html to read it, and run verify.py to check it.")


COMMANDS = (export,)
