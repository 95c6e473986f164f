"""`schema`."""

from typing import Annotated, Literal

import typer

from langgraph_evidence.cli import output


def command(
    dialect: Annotated[
        Literal["postgres", "sqlite"], typer.Argument(help="The kind of database.")
    ] = "postgres",
) -> None:
    """Print the SQL that creates the evidence tables.

    It gives the log a new random id, so print it afresh for each database. LangGraph's own tables
    are not part of it.
    """
    from langgraph_evidence.store.schema import statements

    for statement in ("BEGIN", *statements(dialect), "COMMIT"):
        output.say(*f"{statement};".splitlines())
