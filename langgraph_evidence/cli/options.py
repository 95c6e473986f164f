"""The options that commands share, and what they open."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from langgraph_evidence.cli import output
from langgraph_evidence.errors import EvidenceError

if TYPE_CHECKING:
    from langgraph_evidence.approval.policy import Policy
    from langgraph_evidence.ledger import FrontLedger


def option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def optional(metavar: str, help: str, default: str | None = None) -> Any:
    """An option that can be left out. It stands as the parameter's default, as does `flag`."""
    return typer.Option(default, metavar=metavar, help=help)


def flag(name: str, help: str) -> Any:
    return typer.Option(False, name, help=help)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


_Id = TypeVar("_Id", str, str | None)
POINT = "A row's number, a checkpoint's id, or a time."
_TIME = "Like 2026-03-31, '2026-03-31 14:05' or 90d; UTC unless it names a zone."

Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        envvar="LANGGRAPH_EVIDENCE_DB",
        metavar="PATH_OR_URL",
        help="A SQLite file, a postgresql:// URL or, for reading, an export's folder.",
    ),
]
PolicyFile = Annotated[str | None, option("FILE", "Trust only the keys in this policy.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
AnyThread = Annotated[str | None, argument("THREAD", "Only this thread, instead of all.")]
Thread = Annotated[str, argument("THREAD", "Its id, or a unique prefix.")]
At = Annotated[str | None, option("POINT", f"{POINT} By default, the end.")]
Since = Annotated[str | None, option("TIME", f"From this time. {_TIME}")]
Until = Annotated[str | None, option("TIME", "Up to and including this time.")]
Limit = Annotated[int, option("N", "The size of a page.")]
After = Annotated[str | None, option("ID", "The last id of the page before.")]
ContractFile = Annotated[str | None, option("FILE", "Names the stages, and shows what is stale.")]
Port = Annotated[
    int, typer.Option(metavar="N", min=0, max=65535, help="The console's port; 0 takes a free one.")
]


def db_was_typed(context: typer.Context) -> bool:
    """Whether `--db` stood on the command line, and not only in the environment."""
    source = context.get_parameter_source("db")
    return source is not None and source.name == "COMMANDLINE"


def is_folder(db: str | None) -> bool:
    """Whether `--db` names an export, and not a database."""
    return os.path.isdir(os.path.expanduser(db or ""))


def read_policy(path: str | None) -> Policy | None:
    from langgraph_evidence.approval.policy import Policy

    return None if path is None else Policy.from_file(path)


def open_ledger(db: str | None, policy: str | None = None, writes: bool = False) -> FrontLedger:
    """The ledger at `--db`, which must exist, under the policy at `--policy`.

    A command that asks before it `writes` says so, and an export is then refused at once.
    """
    if not db:
        raise EvidenceError("name the database with --db PATH_OR_URL, or in LANGGRAPH_EVIDENCE_DB")
    from langgraph_evidence.export import reading
    from langgraph_evidence.ledger import FrontLedger

    if is_folder(db):
        export = reading.open_export(db, read_policy(policy))
        if writes:
            export.writable()
        output.remark(*reading.cautions(export))
        return FrontLedger(export)
    return FrontLedger.open(db, read_policy(policy))


def mention_archives(ledger: FrontLedger) -> FrontLedger:
    """For a search across threads, whose answer could be taken for a complete one."""
    if number := ledger.archived_threads():
        output.remark(f"{number:,} archived thread(s) are left out; give their folder as --db.")
    return ledger


def open_thread(db: str | None, prefix: _Id) -> tuple[FrontLedger, _Id]:
    """The ledger at `--db`, and the one thread whose id starts like this, if a prefix is given."""
    from langgraph_evidence.history import lookup

    ledger = open_ledger(db)
    if prefix is None:
        return ledger, None
    if (thread := ledger.read(lookup.thread(prefix))) != prefix:
        output.remark(f"Taking {prefix} for thread {thread}.")
    return ledger, thread
