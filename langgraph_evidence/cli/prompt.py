"""Questions for the person at the terminal. With no terminal, a question is wrong use."""

from __future__ import annotations

import sys

import typer

from langgraph_evidence.cli import output
from langgraph_evidence.errors import EvidenceError


def ask(question: str, instead: str) -> str:
    """An answer that is not blank. `instead` is the option that makes the question needless."""
    while not (answer := _line(f"{question}: ", instead)):
        pass
    return answer


def confirm(question: str, yes: bool) -> None:
    """Return only if the person agrees, or gave `--yes`. Otherwise exit with 1."""
    if not yes and _line(f"{question} [y/N] ", "--yes").lower() not in ("y", "yes"):
        output.note("Nothing was done.")
        raise typer.Exit(1)


def _line(question: str, instead: str) -> str:
    if sys.stdin is None or not sys.stdin.isatty():
        raise EvidenceError(f"there is no terminal to ask on; give {instead}")
    sys.stdout.flush()
    print(output.plain(question), end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise typer.Abort
    return line.strip()
