"""Commands for whoever reviews the record: reading decisions, verifying, and exporting."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from langgraph_evidence.cli import options, output
from langgraph_evidence.cli.exporting import EXPORT_COUNTS
from langgraph_evidence.cli.options import AsJson, Db, argument, flag, open_ledger, optional
from langgraph_evidence.errors import EvidenceError


def explain(
    request: Annotated[str, argument("REQUEST", "Its id or a prefix, or THREAD@ROW.")],
    prices: str | None = optional("FILE", "Add the model call's cost, at these prices."),
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Answer the five questions about a request, and say what happened.

    What the model had in front of it, what was chosen, which rule applied, who could stop it, and
    whether they did. This reads the record as it is; `verify` checks it.
    With THREAD@ROW, as `find` gives it, it shows that model call: its prompt, tools and reply.
    """
    from langgraph_evidence.history.prices import Prices, total
    from langgraph_evidence.render import explanation, found_text

    listed = None if prices is None else Prices.from_file(prices)
    found = open_ledger(db).explain(request)
    is_request = "saw" in found
    if listed:
        model = (found["saw"] if is_request else found)["model"]
        found["cost"] = model and total([model], listed)
    describe = explanation.sections if is_request else found_text.model_call
    output.show(found, as_json, partial(describe, prices=listed))


def find(
    text: Annotated[str, argument("TEXT", "In any letter case.")],
    thread: str | None = optional("ID", "Only in this thread."),
    whole_words: bool = flag("--whole-words", "Not as part of a longer word."),
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """List every thread and place where a text stands.

    It reads state, prompts, replies, tool calls, requests and reasons. Give what stands in the last
    column to `explain`, to see that request or model call.
    """
    ledger, thread = options.open_thread(db, thread)
    options.mention_archives(ledger)
    output.show(ledger.find(text, whole_words=whole_words, thread=thread), as_json)


def decisions(
    thread: options.AnyThread = None,
    name: str | None = optional("GATE", "Only this gate or tool."),
    rule: str | None = optional("NAME", "Only under this rule."),
    approver: str | None = optional("ID", "Only those that this person decided."),
    verdict: str | None = optional(
        "WORD", "approve, reject, request_changes, deny, expired, cancelled."
    ),
    status: str | None = optional("WORD", "waiting, decided, review, used, replaced, withdrawn."),
    search: str | None = optional(
        "TEXT", "The start of an id, or part of a thread, name, rule or approver."
    ),
    where: list[str] | None = optional("TEST", "On a field, like 'amount>500'. May be repeated."),
    containing: str | None = optional("TEXT", "In any field of the action."),
    outcome: str | None = optional("WORD", "ran, failed, in_doubt, not_run, waiting."),
    signed_by: str | None = optional("ID", "All that this person signed, whatever came of it."),
    since: options.Since = None,
    until: options.Until = None,
    after: options.After = None,
    limit: int | None = optional("N", "The size of a page: 50, or with --csv all."),
    db: Db = None,
    as_json: AsJson = False,
    as_csv: bool = flag("--csv", "Print a file for a spreadsheet, with a column for each field."),
) -> None:
    """List requests and what became of them, newest first."""
    from langgraph_evidence.render.decisions import write_csv

    if as_csv and as_json:
        raise EvidenceError("give --csv or --json, not both")
    ledger, thread = options.open_thread(db, thread)
    options.mention_archives(ledger)
    filters: dict[str, Any] = {"thread": thread, "name": name, "rule": rule, "approver": approver}
    filters |= {"verdict": verdict, "status": status, "search": search, "where": where or ()}
    filters |= {"containing": containing, "outcome": outcome, "signed_by": signed_by}
    filters |= {"since": since, "until": until}
    if as_csv and limit is None:
        return output.say_file(partial(write_csv, ledger.stream_decisions(after, **filters)))
    found = ledger.decisions(after=after, limit=(size := 50 if limit is None else limit), **filters)
    if as_csv:
        output.say_file(partial(write_csv, found))
    else:
        output.show(found, as_json)
    if len(found) == size and ledger.decisions(after=found[-1]["request"], limit=1, **filters):
        output.hint_next_page(found[-1]["request"])


def threads(
    after: options.After = None, limit: options.Limit = 50, db: Db = None, as_json: AsJson = False
) -> None:
    """List the threads in the log, in the order of their ids."""
    ledger = open_ledger(db)
    found = ledger.threads(after=after, limit=limit)
    output.show(found, as_json)
    if len(found) == limit and ledger.threads(after=found[-1]["thread"], limit=1):
        output.hint_next_page(found[-1]["thread"])


def grid(
    contract: options.ContractFile = None,
    after: options.After = None,
    limit: options.Limit = 50,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Show where each thread stands: threads down, stages across."""
    found = open_ledger(db).grid(contract=contract, after=after, limit=limit)
    output.show(found, as_json)
    if found["after"] is not None:
        output.hint_next_page(found["after"])
    if found["unreadable"]:
        raise typer.Exit(1)


def verify(
    context: typer.Context,
    thread: options.AnyThread = None,
    db: Db = None,
    policy: list[str] | None = typer.Option(
        None, "--policy", "--keys", metavar="FILE", help="A policy of your own. May be repeated."
    ),
    export: str | None = optional("DIR", "Check this export, and no database."),
    seal: list[str] | None = optional("FILE", "A seal you hold. May be repeated."),
    seal_key: str | None = optional("FILE", "The public key that signs the seals."),
    timestamp_ca: str | None = optional("FILE", "The timestamp authority's root, as PEM."),
    archive: list[str] | None = optional("DIR", "Also check this archive. May be repeated."),
    as_json: AsJson = False,
    strict: bool = flag("--strict", "Also fail on a finding."),
) -> None:
    """Check the log, its signatures and the state that it yields.

    Names the first bad row of each thread. Without --policy, the approvers' keys come from the log
    itself. Only a seal shows that the newest rows of a thread, or whole threads, are gone.
    A finding is consistent with the record, but a person should look at it.
    """
    if export is None:
        ledger = open_ledger(db)
        with output.progress("Checking") as progress:
            report = ledger.verify(
                thread,
                seal=seal,
                seal_key=seal_key,
                timestamp_ca=timestamp_ca,
                policies=policy or (),
                archives=archive or (),
                progress=progress,
            )
        nouns = ("thread", "row", "value", "checkpoint", "signature")
        counted = EXPORT_COUNTS if options.is_folder(db) else nouns
        return output.conclude(report, as_json, "Checked", counted, strict)
    if thread is not None or options.db_was_typed(context):
        raise EvidenceError("--export checks a whole folder; give no --db and no thread with it")
    if archive:
        raise EvidenceError("--archive is checked against a database; give --db, and no --export")
    from langgraph_evidence.export.checking import check

    report = check(Path(export).expanduser(), policy or (), seal or (), seal_key, timestamp_ca)
    output.conclude(report, as_json, "Checked", EXPORT_COUNTS, strict)


COMMANDS = (explain, find, decisions, threads, grid, verify)
