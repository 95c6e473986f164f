"""What the commands that read the record share: options, and sections in a terminal."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from langgraph_evidence.cli import output

if TYPE_CHECKING:
    from langgraph_evidence.ledger import Ledger
    from langgraph_evidence.render.blocks import Block, Section

POINT = "A row's number, a checkpoint's id, or a time."
_TIME = "Like 2026-03-31, '2026-03-31 14:05' or 90d; UTC unless it names a zone."

Thread = Annotated[str, typer.Argument(metavar="THREAD", help="Its id, or a unique prefix.")]
At = Annotated[str | None, typer.Option(metavar="POINT", help=f"{POINT} By default, the end.")]
Since = Annotated[str | None, typer.Option(metavar="TIME", help=f"From this time. {_TIME}")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Up to and including this time.")]
Limit = Annotated[int, typer.Option(metavar="N", help="The size of a page.")]
After = Annotated[str | None, typer.Option(metavar="ID", help="The last id of the page before.")]


def thread_of(ledger: Ledger, prefix: str) -> str:
    from langgraph_evidence.history import lookup

    thread = ledger._session.read(lookup.thread(prefix))
    if thread != prefix:
        output.note(f"Taking {prefix} for thread {thread}.")
    return thread


def more(last: str) -> None:
    output.note(f"There are more: add --after {shlex.quote(last)}")


def show(found: Any, as_json: bool, describe: Callable[[Any], list[Section]]) -> None:
    from langgraph_evidence.history.lookup import readable

    if as_json:
        return output.say_json(found)
    with readable():
        sections = describe(found)
    for number, section in enumerate(sections):
        output.say(*[""] * bool(number), section.heading)
        for block in section.blocks:
            output.say(*_lines(block))


def _lines(block: Block) -> Iterator[str]:
    from langgraph_evidence.render.blocks import Table

    if isinstance(block, str):
        yield f"  {block}"
    elif isinstance(block, Table):
        yield from output.table([block.columns, *block.rows], "  ")
    else:
        # A bar marks each further line of a text, so that none can pose as a field of its own.
        rows = (
            ("", f"| {line}") if number else (label, line)
            for label, text in block.items
            for number, line in enumerate(text.split("\n"))
        )
        yield from output.table(rows, "    ")
