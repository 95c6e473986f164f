"""`decisions`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

from langgraph_evidence.cli import reading
from langgraph_evidence.cli.options import AnyThread, AsJson, Db, open_ledger, option


def command(
    thread: AnyThread = None,
    name: Annotated[str | None, option("GATE", "Only this gate or tool.")] = None,
    rule: Annotated[str | None, option("NAME", "Only under this rule.")] = None,
    approver: Annotated[str | None, option("ID", "Only those that this person decided.")] = None,
    verdict: Annotated[
        str | None, option("WORD", "approve, reject, request_changes, deny.")
    ] = None,
    status: Annotated[
        str | None, option("WORD", "waiting, decided, review, used, replaced, withdrawn.")
    ] = None,
    search: Annotated[
        str | None,
        option("TEXT", "The start of an id, or part of a thread, name, rule or approver."),
    ] = None,
    since: reading.Since = None,
    until: reading.Until = None,
    after: reading.After = None,
    limit: reading.Limit = 50,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """List requests and what became of them, across threads, newest first."""
    from langgraph_evidence.render import results

    ledger = open_ledger(db)
    page = partial(
        ledger.decisions,
        thread=None if thread is None else reading.thread_of(ledger, thread),
        name=name,
        rule=rule,
        approver=approver,
        verdict=verdict,
        status=status,
        search=search,
        since=since,
        until=until,
    )
    found = page(after=after, limit=limit)
    reading.show(found, as_json, results.decisions)
    if len(found) == limit and page(after=found[-1]["request"], limit=1):
        reading.more(found[-1]["request"])
