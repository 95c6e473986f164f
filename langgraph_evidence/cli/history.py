"""Commands for the history of a thread, and of the policy."""

from __future__ import annotations

from typing import Annotated

from langgraph_evidence.cli import options, output
from langgraph_evidence.cli.options import AsJson, Db, argument, option, optional
from langgraph_evidence.errors import EvidenceError


def log(
    thread: Annotated[
        str | None, argument("THREAD", "Its id, or a unique prefix. Without one, give --kind.")
    ] = None,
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
    """Print a thread's rows in words, or a register across threads.

    The oldest row is first, and forks are shown as branches. With no thread, --kind erased lists
    every erasure, and --kind hold,unhold every legal hold that was set or lifted.
    """
    from langgraph_evidence.render import log as lines

    ledger, thread = options.open_thread(db, thread)
    only = {"kinds": kind or (), "node": node, "request": request, "branch": branch}
    found = ledger.stream_log(thread, since=since, until=until, last=last, **only)
    if as_json:
        return output.say_json(list(found))
    if thread is None:
        output.show(items := list(found), False, lines.register)
        if any(item["kind"] == "hold" for item in items) and "unhold" not in str(kind).lower():
            output.remark("A hold may have been lifted since: `hold` lists those in force.")
        return None
    # Print line by line, so that a long thread starts at once and is never held in memory.
    line, printed = "{:>5}  {:23}  {:6}  {}".format, False
    for item in found:
        if not printed:
            output.say(line(*lines.LOG_COLUMNS))
        output.say(line(*lines.log_line(item)))
        printed = True
    if not printed:
        output.say(lines.EMPTY_LOG)


def policies(
    at: str | None = optional("TIME", "Show the policy of this time, or with this digest."),
    diff: Annotated[
        tuple[str, str] | None,
        option("BEFORE AFTER", "Show what changed between two, each a time or a digest."),
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """List each policy with when it was in force, or show or compare.

    The log knows only when a row named a policy, and not when its file was changed or deployed.
    A time is like 2026-03-31, '2026-03-31 14:05', 90d or now. Six characters of a digest will do.
    """
    if at is not None and diff:
        raise EvidenceError("give --at or --diff, not both")
    ledger = options.open_ledger(db)
    if diff:
        return output.show(ledger.policy_diff(*diff), as_json)
    output.show(ledger.policies() if at is None else ledger.policy_at(at), as_json)


COMMANDS = (log, policies)
