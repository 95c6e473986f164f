"""The commands that write a folder: an export, and an archive."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from langgraph_evidence.approval.show import count
from langgraph_evidence.cli import output
from langgraph_evidence.cli.options import AsJson, Db, Yes, flag, open_ledger, option, optional

if TYPE_CHECKING:
    from langgraph_evidence.export.archive import Archive

MAX_KEPT = 20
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
    ledger = open_ledger(db, policy)
    with output.progress("Exporting") as progress:
        report = ledger.export(
            out,
            threads=thread or None,
            since=since,
            until=until,
            names=name or None,
            containing=containing,
            whole_words=whole_words,
            redact=redact,
            progress=progress,
        )
    output.conclude(report, as_json, "Exported", EXPORT_COUNTS)
    if not as_json:
        output.say(f"In {out}, open report.html to read it, and run verify.py to check it.")


def archive(
    before: Annotated[str, option("DATE|AGE", "Threads last active before 2026-03-31, or 1y.")],
    out: Annotated[str, option("DIR", "The folder to create, or that of an interrupted run.")],
    policy: str | None = optional("FILE", "Also keep what this policy's limits count."),
    in_clear: bool = flag("--in-clear", "Also move secrets and encrypted threads, as plain text."),
    dry_run: bool = flag("--dry-run", "Only show what would go."),
    db: Db = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Move old, finished threads out of the database, into an export.

    It shows what will go and what must stay, and asks first. The folder is checked before anything
    is removed, and is then the only copy. One row of each thread is left, so that seals still hold.
    """
    from langgraph_evidence.record import times

    # Fix an age such as 1y now, so that the preview and the work select the same threads.
    ledger = open_ledger(db, policy, writes=True)
    run = partial(ledger.archive, out, before=times.parse(before), in_clear=in_clear)
    result = run(preview=True) if dry_run or not yes else None
    if result is not None and result.threads and not dry_run:
        output.remark(*_archive_lines(result, "Will archive"))
        output.confirm(f"These threads cannot go on afterwards. Move them to {out}?", yes)
        result = None
    if result is None:
        with output.progress("Archiving") as progress:
            result = run(progress=progress)
    if as_json:
        output.say_json({"ok": result.ok, "preview": dry_run, **asdict(result)})
    else:
        output.say(*_archive_lines(result, "Would archive" if dry_run else "Archived"))
        if result.threads and not dry_run:
            output.say(f"{out} is now their only copy. Its fingerprint is {result.fingerprint}.")
    if not result.ok:
        raise typer.Exit(1)


def _archive_lines(result: Archive, verb: str) -> list[str]:
    from langgraph_evidence.verify.report import some

    what = f"{count(len(result.threads), 'thread')}, {count(result.rows, 'row')}"
    names, more = some([*map(repr, result.threads)]), len(result.kept) - MAX_KEPT
    return [
        f"{verb} {what}: {names}." if result.threads else f"{verb} nothing.",
        *(f"kept: {problem}" for problem in result.kept[:MAX_KEPT]),
        *[f"kept: {more:,} more, which --json lists"] * (more > 0),
        *(f"NOT ARCHIVED: {problem}" for problem in result.blocked),
    ]


COMMANDS = (export, archive)
