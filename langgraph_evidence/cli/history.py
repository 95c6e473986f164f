"""Commands for the history of a thread, and of the policy."""

from __future__ import annotations

from langgraph_evidence.cli import options, output
from langgraph_evidence.cli.options import AsJson, Db, optional


def log(
    thread: options.Thread,
    kind: list[str] | None = optional("KINDS", "Only these, like request,receipt."),
    node: str | None = optional("NAME", "Only this node's."),
    request: str | None = optional("ID", "Only this request's."),
    branch: int | None = optional("N", "Only this branch's."),
    since: options.Since = None,
    until: options.Until = None,
    last: int | None = optional("N", "Only the last N of them."),
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Print a thread's rows in words, with forks as branches.

    The oldest row is first.
    """
    from langgraph_evidence.render import log as lines

    ledger, thread = options.open_thread(db, thread)
    only = {"kinds": kind or (), "node": node, "request": request, "branch": branch}
    found = ledger.stream_log(thread, since=since, until=until, last=last, **only)
    if as_json:
        return output.say_json(list(found))
    # Print line by line, so that a long thread starts at once and is never held in memory.
    line, printed = "{:>5}  {:23}  {:6}  {}".format, False
    for item in found:
        if not printed:
            output.say(line(*lines.LOG_COLUMNS))
        output.say(line(*lines.log_line(item)))
        printed = True
    if not printed:
        output.say(lines.EMPTY_LOG)


COMMANDS = (log,)
