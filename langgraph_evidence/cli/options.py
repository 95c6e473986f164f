"""The options that commands share, and what they open."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated

import typer

from langgraph_evidence.errors import EvidenceError

if TYPE_CHECKING:
    from langgraph_evidence.approval.policy import Policy
    from langgraph_evidence.ledger.ledger import Ledger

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


def read_policy(path: str | None) -> Policy | None:
    from langgraph_evidence.approval.policy import Policy

    return None if path is None else Policy.from_file(path)


def open_ledger(db: str | None, policy: str | None = None) -> Ledger:
    """The ledger at `--db`, which must exist, under the policy at `--policy`."""
    if not db:
        raise EvidenceError("name the database with --db PATH_OR_URL, or in LANGGRAPH_EVIDENCE_DB")
    from langgraph_evidence.ledger.ledger import Ledger
    from langgraph_evidence.store.read import any_encrypted

    trusted = read_policy(policy)
    ledger = Ledger.open(db, trusted)
    # A key that is set for another application must not encrypt what this one has to read.
    if os.environ.get("LANGGRAPH_AES_KEY") and ledger._session.read(any_encrypted()):
        return Ledger.open(db, trusted, _encrypting_serde())
    return ledger


def check_thread(ledger: Ledger, thread: str | None) -> None:
    """A mistyped thread is wrong use, not an empty result."""
    if thread is not None and next(ledger.rows(thread), None) is None:
        raise EvidenceError(f"the log has no thread {thread!r}")


def _encrypting_serde() -> object:
    from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

    try:
        return EncryptedSerializer.from_pycryptodome_aes()
    except (ImportError, ValueError) as error:
        raise EvidenceError(f"cannot use LANGGRAPH_AES_KEY: {error}") from None
