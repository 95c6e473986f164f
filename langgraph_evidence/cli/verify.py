"""`verify`."""

from typing import Annotated

import typer

from langgraph_evidence.cli.options import (
    AnyThread,
    AsJson,
    Db,
    PolicyFile,
    db_was_typed,
    open_ledger,
)
from langgraph_evidence.cli.report import conclude
from langgraph_evidence.errors import EvidenceError


def command(
    context: typer.Context,
    thread: AnyThread = None,
    db: Db = None,
    policy: PolicyFile = None,
    export: Annotated[
        str | None, typer.Option(metavar="DIR", help="Check this export, and no database.")
    ] = None,
    seal: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A seal you hold. May be repeated.")
    ] = None,
    seal_key: Annotated[
        str | None, typer.Option(metavar="FILE", help="The public key that signs the seals.")
    ] = None,
    timestamp_ca: Annotated[
        str | None, typer.Option(metavar="FILE", help="The timestamp authority's root, as PEM.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the log, its signatures and the state that it yields.

    Names the first bad row of each thread. Without --policy, the approvers' keys come from the log
    itself. Only a seal shows that the newest rows of a thread, or whole threads, are gone.
    """
    if export is None:
        ledger = open_ledger(db, policy)
        report = ledger.verify(thread, seal=seal, seal_key=seal_key, timestamp_ca=timestamp_ca)
        conclude(report, as_json, "Checked", ("thread", "row", "value", "checkpoint", "signature"))
        return
    if thread is not None or db_was_typed(context):
        raise EvidenceError("--export checks a whole folder; give no --db and no thread with it")
    from langgraph_evidence.ledger.export.checking import check

    report = check(export, policy, seal or (), seal_key, timestamp_ca)
    conclude(report, as_json, "Checked", ("thread", "row", "value", "decision", "signature"))
