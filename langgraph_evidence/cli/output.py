"""All printing. Text stays text: no markup, no terminal escapes, and nothing cut or wrapped.

Each argument is one line: a line break inside it is shown as `\\n`, so that no value can pose as a
line of ours. Results go to stdout; what is only meant for the person goes to stderr.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence

MAX_PADDING = 48  # A longer cell is printed whole, but does not widen its column.


def say(*lines: str) -> None:
    """Print lines on stdout."""
    for line in lines:
        print(plain(line))


def note(*lines: str) -> None:
    """Print lines on stderr."""
    for line in lines:
        print(plain(line), file=sys.stderr)


def say_json(document: object) -> None:
    """Print JSON on stdout. It is ASCII, so it is safe on a terminal and in any encoding."""
    print(json.dumps(document, indent=2))


def plain(text: str) -> str:
    """The text with what cannot be seen escaped. What `approval.show` made passes unchanged."""
    if text.isascii() and text.isprintable():
        return text
    from langgraph_evidence.approval.show import visible

    return "\\".join(map(visible, text.split("\\")))


def table(rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    """Lines with aligned columns, for `say(*table(...))`. A heading is just the first row."""
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [
        max((len(cell) for cell in column if len(cell) <= MAX_PADDING), default=0)
        for column in zip(*cells, strict=True)
    ]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def count(number: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
