"""The options that commands share, and what they open."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store import search

if TYPE_CHECKING:
    from langgraph_evidence.approval.policy import Policy
    from langgraph_evidence.ledger import Ledger

Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        envvar="LANGGRAPH_EVIDENCE_DB",
        metavar="PATH_OR_URL",
        help="A SQLite file or a postgresql:// URL.",
    ),
]
PolicyFile = Annotated[
    str | None,
    typer.Option("--policy", metavar="FILE", help="Trust only the keys in this policy."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
AnyThread = Annotated[
    str | None, typer.Argument(metavar="THREAD", help="Only this thread, instead of all.")
]


def option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def db_was_typed(context: typer.Context) -> bool:
    """Whether `--db` stood on the command line, and not only in the environment."""
    source = context.get_parameter_source("db")
    return source is not None and source.name == "COMMANDLINE"


def read_policy(path: str | None) -> Policy | None:
    from langgraph_evidence.approval.policy import Policy

    return None if path is None else Policy.from_file(path)


def open_ledger(db: str | None, policy: str | None = None) -> Ledger:
    """The ledger at `--db`, which must exist, under the policy at `--policy`."""
    if not db:
        raise EvidenceError("name the database with --db PATH_OR_URL, or in LANGGRAPH_EVIDENCE_DB")
    from langgraph_evidence.ledger import Ledger

    return Ledger.open(db, read_policy(policy))


def check_thread(ledger: Ledger, thread: str | None) -> None:
    """A mistyped thread is wrong use, not an empty result."""

    if thread is not None:
        ledger._session.read(search.existing(thread))
