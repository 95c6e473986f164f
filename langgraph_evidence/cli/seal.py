"""`seal`."""

from typing import Annotated

import typer

from langgraph_evidence.cli import output
from langgraph_evidence.cli.options import AsJson, Db, open_ledger


def command(
    key: Annotated[
        str, typer.Option(metavar="FILE", help="An OpenSSH key, or the .pub of one in the agent.")
    ],
    out: Annotated[str, typer.Option(metavar="FILE", help="The file to create.")],
    db: Db = None,
    timestamp: Annotated[
        str | None, typer.Option(metavar="URL", help="Add a token from this RFC 3161 authority.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Sign the newest row of every thread, so that a later cut or rewrite shows.

    Writers are not held up. Keep the file where those who run the database cannot change it.
    A log that has lost or changed a row of its last seal is not sealed.
    """
    from langgraph_evidence.verify.seals import DoesNotExtend

    try:
        made = open_ledger(db).seal(key, out, timestamp=timestamp)
    except DoesNotExtend as error:
        output.note(f"refused: {error}")
        raise typer.Exit(1) from None
    if as_json:
        output.say_json(made)
    else:
        threads = output.count(made["threads"], "thread")
        output.say(f"Seal {made['number']} covers {threads}. Keep {out} away from the database.")
