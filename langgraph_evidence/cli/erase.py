"""`erase`."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from langgraph_evidence.cli import output, prompt
from langgraph_evidence.cli.options import AsJson, Db, Yes, open_ledger

if TYPE_CHECKING:
    from langgraph_evidence.privacy.selection import Erased, Erasure


def command(
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why. It is recorded.")],
    thread: Annotated[str | None, typer.Option(metavar="ID", help="This thread.")] = None,
    containing: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only this text, in any letter case.")
    ] = None,
    before: Annotated[
        str | None,
        typer.Option(metavar="DATE|AGE", help="Threads last active before 2026-03-31, or 90d."),
    ] = None,
    personal: Annotated[
        bool, typer.Option("--personal", help="Only the policy's personal fields.")
    ] = False,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="Add this policy's personal keys.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    db: Db = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Erase threads, or a text or personal fields in them, from the log and LangGraph's tables.

    Each of --thread, --containing, --before and --personal narrows the others. It shows what will
    go and asks first. Rows, signatures and seals still verify afterwards.
    """
    from langgraph_evidence.privacy.selection import Blocked
    from langgraph_evidence.record import times

    erase = partial(
        open_ledger(db, policy).erase,
        thread=thread,
        containing=containing,
        before=None if before is None else times.parse(before),  # An age must not move on.
        personal=personal,
        reason=reason,
    )
    if not (yes or dry_run):
        found = erase(preview=True)
        output.note(*_lines(found, "Will erase"))
        if found.blocked and not found.threads:
            raise typer.Exit(1)
        again = "Clear the copies that the database may keep from earlier erasures?"
        prompt.confirm("This cannot be undone. Erase?" if found.threads else again, yes)
    try:
        result = erase(preview=dry_run)
    except Blocked as blocked:
        result = blocked.erasure
    if as_json:
        output.say_json({"ok": result.ok, "preview": dry_run, **asdict(result)})
    else:
        output.say(*_lines(result, "Would erase" if dry_run else "Erased"))
    if not result.ok:
        raise typer.Exit(1)


def _lines(result: Erasure, verb: str) -> list[str]:
    count = output.count(len(result.threads), "thread")
    lines = [f"{verb} from {count}:" if result.threads else f"{verb} nothing."]
    lines += output.table([(each.thread, _loss(each)) for each in result.threads], "  ")
    lines += [f"kept: {problem}" for problem in result.kept]
    lines += [
        f"remains: thread {thread!r}: {what}" if thread else f"remains: {what}"
        for thread, remaining in result.remaining.items()
        for what in remaining
    ]
    if result.threads:
        lines.append("remains: the rows, with their thread ids, approver ids, names and times")
    lines += [f"NOT ERASED: {problem}" for problem in result.blocked]
    return lines + [f"NOT CLEARED: {result.uncleared}"] * bool(result.uncleared)


def _loss(erased: Erased) -> str:
    parts = [output.count(erased.values, "value")]
    if erased.whole:
        parts = [f"the whole thread: {parts[0]} and every checkpoint"]
    if erased.older:
        parts.append(f"{output.count(erased.older, 'value')} from before recording began")
    return ", ".join([*parts, *(f"withdraws request {id[:8]}" for id in erased.withdrawn)])
