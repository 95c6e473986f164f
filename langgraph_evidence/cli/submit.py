"""`submit`."""

from typing import Annotated

import typer

from langgraph_evidence.cli import files, request_text
from langgraph_evidence.cli.options import AsJson, Db, PolicyFile, open_ledger


def command(
    file: Annotated[
        str, typer.Argument(metavar="RECEIPT_FILE", help="What `sign` printed, or - for stdin.")
    ],
    db: Db = None,
    policy: PolicyFile = None,
    as_json: AsJson = False,
) -> None:
    """File a receipt that was signed elsewhere."""
    from langgraph_evidence.approval.receipt import MAX_TEXT, Receipt

    receipt = files.read_json(file, "receipt", MAX_TEXT)
    payload = open_ledger(db, policy).submit(receipt)
    request_text.filed(payload, Receipt.parse(receipt).statement.verdict, as_json)
