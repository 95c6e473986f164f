"""Printing what a check found."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from langgraph_evidence.cli import output

if TYPE_CHECKING:
    from langgraph_evidence.ledger.checks.report import Report


def conclude(report: Report, as_json: bool, done: str, nouns: tuple[str, ...]) -> None:
    """Print the report with its counts of `nouns`, and exit with 1 if it holds a problem."""
    if as_json:
        problems = [asdict(problem) for problem in report.problems]
        output.say_json(
            {"ok": report.ok, "problems": problems, "notes": report.notes, "counts": report.counts}
        )
    else:
        counts = ", ".join(output.count(report.counts[f"{noun}s"], noun) for noun in nouns)
        verdict = "OK" if report.ok else f"FAILED: {output.count(len(report.problems), 'problem')}"
        output.say(f"{verdict}. {done} {counts}.")
        output.say(*(f"problem: {problem}" for problem in report.problems))
        output.say(*(f"note: {note}" for note in report.notes))
    if not report.ok:
        raise typer.Exit(1)
