"""The command line. It exits with 0 if all is fine, 1 if a check failed, and 2 on wrong use.

To add a command:

1. Write `cli/NAME.py` (`_` for `-`) with a function `command`, whose docstring is its help.
   `verify.py` is a short model. Import LangGraph, pydantic, cryptography and the other rooms only
   inside functions: `--help` loads every command's module, and must stay quick.
2. Add its name to `COMMANDS`, and a section to `docs/commands.md`.
3. Take `--db`, `--policy`, `--json` and `--yes` from `options`, and call `options.open_ledger`.
4. Print only through `output`, and ask only through `prompt`.
5. Raise `EvidenceError` for wrong use (2), and `typer.Exit(1)` once a failed check is printed.
   A `ReceiptRefused` exits with 1 by itself.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from langgraph_evidence.cli import failure, output

# In the order of `--help`.
COMMANDS = [
    "demo",
    "init",
    "pending",
    "sign",
    "submit",
    "serve",
    "explain",
    "threads",
    "decisions",
    "log",
    "state",
    "diff",
    "why",
    "grid",
    "config",
    "cost",
    "check",
    "replay",
    "verify",
    "export",
    "seal",
    "rebuild",
    "erase",
    "hold",
    "schema",
]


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
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in COMMANDS:
        app.command(name)(import_module(f"{__name__}.{name.replace('-', '_')}").command)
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
