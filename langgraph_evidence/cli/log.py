"""`log`."""

from __future__ import annotations

from typing import Annotated

import typer

from langgraph_evidence.cli import output, reading
from langgraph_evidence.cli.options import AsJson, Db, open_ledger
from langgraph_evidence.render.log import log as log_lines


def command(
    thread: reading.Thread,
    kind: Annotated[
        list[str] | None, typer.Option(metavar="KINDS", help="Only these, like request,receipt.")
    ] = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Only this node's.")] = None,
    request: Annotated[str | None, typer.Option(metavar="ID", help="Only this request's.")] = None,
    branch: Annotated[int | None, typer.Option(metavar="N", help="Only this branch's.")] = None,
    since: reading.Since = None,
    until: reading.Until = None,
    last: Annotated[int | None, typer.Option(metavar="N", help="Only the last N of them.")] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Print a thread's rows in words, oldest first, with forks as branches."""
    from langgraph_evidence.render import results

    ledger = open_ledger(db)
    thread = reading.thread_of(ledger, thread)
    period = (since, until)
    found = log_lines(ledger._session, thread, kind or (), node, request, branch, period, last)
    if as_json:
        return output.say_json(list(found))
    # Line by line: a long thread starts to print at once, and is never held in memory.
    line, printed = "{:>5}  {:23}  {:6}  {}".format, False
    for item in found:
        if not printed:
            output.say(line("row", "time", "branch", "what happened"))
        output.say(line(*results.log_line(item)))
        printed = True
    if not printed:
        output.say("No row matches.")
