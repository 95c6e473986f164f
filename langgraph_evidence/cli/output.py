"""All printing and asking. There is no markup or terminal escape, and nothing is cut or wrapped.

Each argument is one line: a line break inside it is shown as `\\n`, so that no value can pose as a
line of ours. Results go to stdout; what is only meant for the person goes to stderr.
"""

from __future__ import annotations

import io
import json
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TextIO

import typer

from langgraph_evidence.approval.show import count, visible
from langgraph_evidence.errors import EvidenceError

if TYPE_CHECKING:
    from langgraph_evidence.render.blocks import Block
    from langgraph_evidence.render.display import Describe
    from langgraph_evidence.verify.report import Report

MAX_PADDING, TABLE_PADDING = (
    48,
    130,
)  # A longer cell is printed whole, but does not widen its column.


def say(*lines: str) -> None:
    """Print lines on stdout."""
    for line in lines:
        print(plain(line))


def remark(*lines: str) -> None:
    """Print lines on stderr."""
    for line in lines:
        print(plain(line), file=sys.stderr)


def say_json(document: object) -> None:
    """Print JSON on stdout. It is ASCII, so it is safe on a terminal and in any encoding."""
    print(json.dumps(document, indent=2))


def say_file(write: Callable[[TextIO], None]) -> None:
    """Print what `write` writes as UTF-8, whatever the terminal's encoding and line ends."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    write(sys.stdout)


def plain(text: str) -> str:
    """The text with what cannot be seen escaped. What `approval.show` made passes unchanged."""
    return "\\".join(map(visible, text.split("\\")))


def table(
    rows: Iterable[Sequence[object]], indent: str = "", padding: int = MAX_PADDING
) -> list[str]:
    """Lines with aligned columns, for `say(*table(...))`. A heading is just the first row."""
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [
        max((len(cell) for cell in column if len(cell) <= padding), default=0)
        for column in zip(*cells, strict=True)
    ]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def hint_next_page(last: str) -> None:
    remark(f"There are more: add --after {shlex.quote(last)}")


def show(result: Any, as_json: bool, describe: Describe | None = None) -> None:
    """Print one of the ledger's results: as JSON, or in the sections that a notebook shows."""
    from langgraph_evidence.render.display import sections_of

    if as_json:
        return say_json(result)
    for number, section in enumerate(sections_of(result, describe)):
        say(*[""] * bool(number), section.heading)
        for block in section.blocks:
            say(*_block_lines(block))


def _block_lines(block: Block) -> Iterator[str]:
    from langgraph_evidence.render.blocks import Table

    if isinstance(block, str):
        yield f"  {block}"
    elif isinstance(block, Table):
        yield from table([block.columns, *block.rows], "  ", TABLE_PADDING)
    else:
        # A bar marks each further line of a text, so that none can pose as a field of its own.
        rows = (
            ("", f"| {line}") if number else (label, line)
            for label, text in block.items
            for number, line in enumerate(text.split("\n"))
        )
        yield from table(rows, "    ")


def conclude(
    report: Report, as_json: bool, done: str, nouns: tuple[str, ...], strict: bool = False
) -> None:
    """Print the report with its counts of `nouns`. A problem, or if `strict` a finding, exits 1."""
    ok = report.ok and not (strict and report.findings)
    if as_json:
        say_json(
            {
                "ok": ok,
                "problems": [asdict(problem) for problem in report.problems],
                "findings": [asdict(finding) for finding in report.findings],
                "notes": report.notes,
                "counts": report.counts,
            }
        )
    else:
        counts = ", ".join(count(report.counts[f"{noun}s"], noun) for noun in nouns)
        verdict = "OK" if ok else "FAILED"
        if report.problems:
            verdict += f": {count(len(report.problems), 'problem')}"
        if report.findings:
            verdict += f", with {count(len(report.findings), 'finding')}"
        say(f"{verdict}. {done} {counts}.")
        say(*(f"problem: {problem}" for problem in report.problems))
        say(*(f"finding: {finding}" for finding in report.findings))
        say(*(f"note: {note}" for note in report.notes))
    if not ok:
        raise typer.Exit(1)


@contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on stderr, if that is a terminal. Call the result with the work done and the total."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def ask(question: str, instead: str) -> str:
    """An answer that is not blank. `instead` is the option that makes the question needless."""
    while not (answer := _read_answer(f"{question}: ", instead)):
        pass
    return answer


def confirm(question: str, yes: bool) -> None:
    """Return only if the person agrees, or gave `--yes`. Otherwise exit with 1."""
    if not yes and _read_answer(f"{question} [y/N] ", "--yes").lower() not in ("y", "yes"):
        remark("Nothing was done.")
        raise typer.Exit(1)


def _read_answer(question: str, instead: str) -> str:
    """With no terminal, a question is wrong use."""
    if sys.stdin is None or not sys.stdin.isatty():
        raise EvidenceError(f"there is no terminal to ask on; give {instead}")
    sys.stdout.flush()
    print(plain(question), end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise typer.Abort
    return line.strip()
