"""The command line. It exits with 0 if all is fine, 1 if a check failed, and 2 on wrong use.

To add a command:

1. Write a function in the module of the people who will use it, and add it to `COMMANDS` there.
   Its docstring is its help, and the first line must fit beside its name in 80 columns.
2. Import LangGraph, pydantic, cryptography and the other rooms only inside the function: `--help`
   loads every command, and must stay quick.
3. Take `--db`, `--policy`, `--json` and `--yes` from `options`, and call `options.open_ledger`.
4. Print and ask only through `output`, and add a section to `docs/reference/commands.md`.
5. Raise `EvidenceError` for wrong use (2), and `typer.Exit(1)` once a failed check is printed.
   A `ReceiptRefused` exits with 1 by itself.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from langgraph_evidence.cli import (
    approver,
    approvers,
    auditor,
    engineer,
    exporting,
    failure,
    history,
    output,
    reconciling,
    serving,
    upkeep,
)

GROUPS: dict[str, Sequence[Callable[..., None]]] = {
    "For engineers": engineer.COMMANDS,
    "For approvers": (*approver.COMMANDS, *serving.COMMANDS, *approvers.COMMANDS),
    "For auditors": (
        *auditor.COMMANDS,
        *history.COMMANDS,
        *reconciling.COMMANDS,
        *exporting.COMMANDS,
    ),
    "For upkeep": upkeep.COMMANDS,
}
COMMANDS = {command.__name__: command for group in GROUPS.values() for command in group}


class _GroupedHelp(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands by who uses them. A narrow terminal wraps a summary, and cuts none."""
        width = max(map(len, COMMANDS))
        for heading, group in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    (command.__name__.ljust(width), str(command.__doc__).partition("\n")[0])
                    for command in group
                )


def main(args: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    words = list(sys.argv[1:] if args is None else args) or ["--help"]

    def run() -> None:
        program = typer.main.get_command(_app())
        with program.make_context("langgraph-evidence", words) as context:
            program.invoke(context)

    return failure.exit_code_of(run)


def _app() -> typer.Typer:
    app = typer.Typer(
        cls=_GroupedHelp,
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name, command in COMMANDS.items():
        app.command(name)(command)
    return app


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        output.say(f"langgraph-evidence {version('langgraph-evidence')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Read and verify a LangGraph decision log, and sign the requests that wait in it.

    Exit codes: 0 fine, 1 a check failed or a receipt was refused, 2 wrong use or unreadable input.
    """
