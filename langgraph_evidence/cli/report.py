"""Printing what a check found."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from langgraph_evidence.cli import output

if TYPE_CHECKING:
    from langgraph_evidence.verify.report import Report


def conclude(
    report: Report, as_json: bool, done: str, nouns: tuple[str, ...], strict: bool = False
) -> None:
    """Print the report with its counts of `nouns`. A problem, or if `strict` a finding, exits 1."""
    ok = report.ok and not (strict and report.findings)
    if as_json:
        output.say_json(
            {
                "ok": ok,
                "problems": [asdict(problem) for problem in report.problems],
                "findings": [asdict(finding) for finding in report.findings],
                "notes": report.notes,
                "counts": report.counts,
            }
        )
    else:
        counts = ", ".join(output.count(report.counts[f"{noun}s"], noun) for noun in nouns)
        verdict = "OK" if ok else "FAILED"
        if report.problems:
            verdict += f": {output.count(len(report.problems), 'problem')}"
        if report.findings:
            verdict += f", with {output.count(len(report.findings), 'finding')}"
        output.say(f"{verdict}. {done} {counts}.")
        output.say(*(f"problem: {problem}" for problem in report.problems))
        output.say(*(f"finding: {finding}" for finding in report.findings))
        output.say(*(f"note: {note}" for note in report.notes))
    if not ok:
        raise typer.Exit(1)
