"""`verify`."""

from pathlib import Path
from typing import Annotated

import typer

from langgraph_evidence.cli.options import (
    AnyThread,
    AsJson,
    Db,
    db_was_typed,
    open_ledger,
)
from langgraph_evidence.cli.report import conclude
from langgraph_evidence.errors import EvidenceError


def command(
    context: typer.Context,
    thread: AnyThread = None,
    db: Db = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            "--policy", "--keys", metavar="FILE", help="A policy of your own. May be repeated."
        ),
    ] = None,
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
    strict: Annotated[bool, typer.Option("--strict", help="Also fail on a finding.")] = False,
) -> None:
    """Check the log, its signatures and the state that it yields.

    Names the first bad row of each thread. Without --policy, the approvers' keys come from the log
    itself. Only a seal shows that the newest rows of a thread, or whole threads, are gone.
    A finding is consistent with the record, but a person should look at it.
    """
    if export is None:
        report = open_ledger(db).verify(
            thread, seal=seal, seal_key=seal_key, timestamp_ca=timestamp_ca, policies=policy or ()
        )
        nouns = ("thread", "row", "value", "checkpoint", "signature")
        conclude(report, as_json, "Checked", nouns, strict)
        return
    if thread is not None or db_was_typed(context):
        raise EvidenceError("--export checks a whole folder; give no --db and no thread with it")
    from langgraph_evidence.export.checking import check

    report = check(Path(export).expanduser(), policy or (), seal or (), seal_key, timestamp_ca)
    conclude(
        report, as_json, "Checked", ("thread", "row", "value", "decision", "signature"), strict
    )
