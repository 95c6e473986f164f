"""Commands for whoever looks after the database: sealing, repairing, erasing and holding."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from langgraph_evidence.approval.show import count
from langgraph_evidence.cli import options, output
from langgraph_evidence.cli.options import AsJson, Db, argument, flag, open_ledger, option, optional
from langgraph_evidence.errors import EvidenceError

if TYPE_CHECKING:
    from langgraph_evidence.privacy.matches import Match
    from langgraph_evidence.privacy.selection import Erased, Erasure

MAX_SPARED = 20


def seal(
    key: Annotated[str, option("FILE", "An OpenSSH key, or the .pub of one in the agent.")],
    out: Annotated[str, option("FILE", "The file to create.")],
    db: Db = None,
    timestamp: str | None = optional("URL", "Add a token from this RFC 3161 authority."),
    as_json: AsJson = False,
) -> None:
    """Sign each thread's newest row, so that a cut or rewrite shows.

    Writers are not held up. Keep the file where those who run the database cannot change it.
    A log that has lost or changed a row of its last seal is not sealed.
    """
    from langgraph_evidence.verify.seals import DoesNotExtend

    try:
        made = open_ledger(db).seal(key, out, timestamp=timestamp)
    except DoesNotExtend as error:
        output.remark(f"refused: {error}")
        raise typer.Exit(1) from None
    if as_json:
        output.say_json(made)
    else:
        threads = count(made["threads"], "thread")
        output.say(f"Seal {made['number']} covers {threads}. Keep {out} away from the database.")


def rebuild(
    thread: options.AnyThread = None,
    db: Db = None,
    yes: options.Yes = False,
    as_json: AsJson = False,
    limits: str | None = optional("POLICY", "Only count earlier passes for this file's limits."),
) -> None:
    """Restore LangGraph's own tables from the log alone.

    A thread whose log is broken is left alone, and so is what was saved before recording began.
    """
    if limits is not None:
        if thread is not None:
            raise EvidenceError("limits count across threads; give a thread or --limits, not both")
        open_ledger(db, limits).count_limits()
        return output.remark("Every earlier pass is counted for the policy's limits.")
    ledger = open_ledger(db, writes=True)
    ledger.require_thread(thread)
    which = "every thread" if thread is None else f"thread {thread!r}"
    lost = "Any that were saved since without the log are lost."
    output.confirm(f"Replace the checkpoints of {which} with those in the log? {lost}", yes)
    output.conclude(ledger.rebuild(thread), as_json, "Rebuilt", ("thread", "checkpoint"))


def compact(
    thread: options.AnyThread = None,
    db: Db = None,
    yes: options.Yes = False,
    as_json: AsJson = False,
) -> None:
    """Keep history only in the log, once it is checked.

    An evidence saver then reads it from the log. Release 0.1.0 cannot open the log afterwards.
    """
    ledger = open_ledger(db, writes=True)
    ledger.require_thread(thread)
    which = "every thread" if thread is None else f"thread {thread!r}"
    output.confirm(f"Keep the history of {which} only in the log, in format 2?", yes)
    output.conclude(ledger.compact(thread), as_json, "Compacted", ("thread",))


def erase(
    reason: Annotated[str, option("TEXT", "Why. It is recorded.")],
    thread: str | None = optional("ID", "This thread."),
    containing: str | None = optional("TEXT", "Only this text, in any letter case."),
    whole_words: bool = flag("--whole-words", "Not where it is part of a longer word or address."),
    before: str | None = optional("DATE|AGE", "Threads last active before 2026-03-31, or 90d."),
    personal: bool = flag("--personal", "Only the policy's personal fields."),
    policy: str | None = optional("FILE", "Add this policy's personal keys."),
    actor: str | None = optional("ID", "Who erases. It is recorded."),
    dry_run: bool = flag("--dry-run", "Only show what would go."),
    db: Db = None,
    yes: options.Yes = False,
    as_json: AsJson = False,
) -> None:
    """Erase threads, or a text or personal fields in them.

    It erases from the log and from LangGraph's tables. Each of --thread, --containing, --before
    and --personal narrows the others. It shows what matched and what will stay, and asks first.
    Rows, signatures and seals still verify afterwards. A damaged thread is erased too, and the
    log records that it did not verify.
    """
    from langgraph_evidence.privacy.selection import Blocked
    from langgraph_evidence.record import times

    run = partial(
        open_ledger(db, policy).erase,
        thread=thread,
        containing=containing,
        # Fix an age such as 90d now, so that the preview and the erasure select the same threads.
        before=None if before is None else times.parse(before),
        personal=personal,
        whole_words=whole_words,
        reason=reason,
        actor=actor,
    )
    if not (yes or dry_run):
        found = run(preview=True)
        output.remark(*_erasure_lines(found, "Will erase", True), *_advice(found, containing))
        if found.blocked and not found.threads:
            raise typer.Exit(1)
        again = "Clear the copies that the database may keep from earlier erasures?"
        output.confirm("This cannot be undone. Erase?" if found.threads else again, yes)
    try:
        result = run(preview=dry_run)
    except Blocked as blocked:
        result = blocked.erasure
    if as_json:
        output.say_json({"ok": result.ok, "preview": dry_run, **asdict(result)})
    else:
        output.say(*_erasure_lines(result, "Would erase" if dry_run else "Erased", yes or dry_run))
        output.remark(*_advice(result, containing) if dry_run else ())
    if not result.ok:
        raise typer.Exit(1)


def _erasure_lines(result: Erasure, verb: str, with_matches: bool) -> list[str]:
    threads = count(len(result.threads), "thread")
    lines = [f"{verb} from {threads}:" if result.threads else f"{verb} nothing."]
    lines += output.table([(each.thread, _loss(each)) for each in result.threads], "  ")
    for match in result.matches if with_matches else ():
        lines += [f"matched: {_tally(match)}", *(f"    {text}" for text in match.excerpts)]
    lines += [f"kept: {problem}" for problem in result.kept]
    lines += [
        f"remains: thread {thread!r}: {what}" if thread else f"remains: {what}"
        for thread, remaining in result.remaining.items()
        for what in remaining
    ]
    lines += [f"remains: {_tally(match)}" for match in result.spared[:MAX_SPARED]]
    if more := result.spared[MAX_SPARED:]:
        lines.append(f"remains: the text in {count(len(more), 'more form')}, which --json lists")
    lines += [f"remains: {sentence}" for sentence in result.stays]
    lines += [f"DAMAGED, which the erasure records: {problem}" for problem in result.unverified]
    lines += [f"NOT ERASED: {problem}" for problem in result.blocked]
    return lines + [f"NOT CLEARED: {result.uncleared}"] * bool(result.uncleared)


def _advice(result: Erasure, text: str | None) -> list[str]:
    from langgraph_evidence.privacy.finder import Finder

    if text is None:
        return []
    loose, whole = (Finder.of(text.strip(), words) for words in (False, True))
    longer = any(loose.finds(each.text) and not whole.finds(each.text) for each in result.matches)
    return ["Some matches are part of a longer word. --whole-words leaves those alone."] * longer


def _tally(match: Match) -> str:
    return f'"{match.text}", {count(match.count, "time")} in {count(len(match.threads), "thread")}'


def _loss(erased: Erased) -> str:
    parts = [count(erased.values, "value")]
    if erased.whole:
        parts = [f"the whole thread: {parts[0]} and every checkpoint"]
    if erased.older:
        parts.append(f"{count(erased.older, 'value')} from before recording began")
    return ", ".join([*parts, *(f"withdraws request {id[:8]}" for id in erased.withdrawn)])


def hold(
    thread: Annotated[str | None, argument("THREAD", "Without one, list the holds.")] = None,
    reason: str = optional("TEXT", "Why. It is recorded.", default=""),
    actor: str | None = optional("ID", "Who sets or lifts it. It is recorded."),
    lift: bool = flag("--lift", "Lift the hold."),
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Put a thread under a legal hold, lift one, or list them.

    A legal hold blocks erasure.
    """
    from langgraph_evidence.record import times
    from langgraph_evidence.record.unproven import marked

    ledger = open_ledger(db)
    if thread is not None:
        (ledger.unhold if lift else ledger.hold)(thread, reason=reason, actor=actor)
    elif lift or reason or actor:
        raise EvidenceError("name the thread")
    if as_json:
        output.say_json(ledger.holds())
    elif thread is not None:
        output.say(f"Thread {thread!r} is {'no longer ' * lift}under a legal hold.")
    elif holds := [marked(hold) for hold in ledger.holds()]:
        rows = [
            (hold["thread"], times.shown(hold["time"]), hold["actor"] or "-", hold["reason"])
            for hold in holds
        ]
        output.say(*output.table([("THREAD", "SINCE", "ACTOR", "REASON"), *rows]))
    else:
        output.say("No thread is under a legal hold.")


def schema(
    dialect: Literal["postgres", "sqlite"] = typer.Argument(
        "postgres", help="The kind of database."
    ),
) -> None:
    """Print the SQL that creates the evidence tables.

    It gives the log a new random id, so print it afresh for each database. LangGraph's own tables
    are not part of it.
    """
    from langgraph_evidence.ledger import FrontLedger

    for statement in ("BEGIN", *FrontLedger.schema_statements(dialect), "COMMIT"):
        output.say(*f"{statement};".splitlines())


COMMANDS = (seal, rebuild, compact, erase, hold, schema)
