"""Reading a CSV file of payments as a bank or a spreadsheet saves it.

Each line that is not empty becomes a payment, is listed as skipped, or stops the reading.
"""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Literal, NamedTuple

from langgraph_evidence.approval.show import listed
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import amounts
from langgraph_evidence.history.where import fold

MAX_BYTES, HEADER_WITHIN = 50_000_000, 100
_SEPARATORS = "\t;,|"
_TOTAL = re.compile(
    r"(?i)(sub-?|grand |zwischen)?(totals?|totaa?le?|sum|summ[ae]|suma|somme|gesamt\w*)([ :].*)?"
)
_DIGIT = re.compile(r"\d")

Values = tuple[str | Decimal | None, ...]
"""What is compared, in the order of the columns: amounts, and text in its `comparable` form."""


class Line(NamedTuple):
    number: int
    cells: list[str]
    last: int
    """A line break inside quotes makes it end further down."""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def cell(self, place: int) -> str:
        return self.cells[place] if place < len(self.cells) else ""


class Sheet(NamedTuple):
    header: Line
    places: list[int]
    """Where each wanted column stands."""
    lines: list[Line]
    """All others that are not empty, also those above the header."""

    def texts(self) -> dict[int, tuple[str, ...]]:
        """The wanted cells, by line."""
        return {line.number: tuple(map(line.cell, self.places)) for line in self.lines}


class Skipped(NamedTuple):
    line: int
    why: Literal["title", "header", "note", "total"]
    text: str


class Payments(NamedTuple):
    values: dict[int, Values]
    """By line."""
    skipped: list[Skipped]
    currencies: list[str]


def comparable(text: str) -> str:
    return fold(" ".join(text.split()))


def read(file: str | os.PathLike[str], columns: Sequence[str], encoding: str) -> Sheet:
    texts = io.StringIO(_text(file, encoding), newline="").readlines()
    header, separator = _header(texts, columns)
    headings = list(map(_heading, header.cells))
    for column in columns:
        if headings.count(_heading(column)) > 1:
            raise EvidenceError(
                f"line {header.number} has more than one column {column!r}; rename one"
            )
    above = (_line_at(n, texts[n - 1 : n], separator) for n in range(1, header.number))
    lines = [line for line in (*above, *_below(header, texts, separator)) if any(line.cells)]
    return Sheet(header, [headings.index(_heading(column)) for column in columns], lines)


def _text(file: str | os.PathLike[str], encoding: str) -> str:
    try:
        with open(os.path.expanduser(file), "rb") as opened:
            data = opened.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise EvidenceError(f"the file has over {MAX_BYTES:,} bytes; take a shorter period")
        return data.decode(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise EvidenceError(f"cannot read {os.fspath(file)}: {error.strerror}") from None
    except LookupError:
        raise EvidenceError(f"{encoding!r} is no encoding; try cp1252 or utf-16") from None
    except UnicodeError:
        raise EvidenceError(
            f"the file is not {encoding} text; save it as CSV in UTF-8, or name its encoding, "
            "like --encoding cp1252 or --encoding utf-16"
        ) from None


def _heading(text: str) -> str:
    """Without commas, because they part the columns in `--on`."""
    return comparable(text.replace(",", " "))


def _cells(raw: Sequence[str]) -> list[str]:
    return [" ".join(cell.split()) for cell in raw]


def _line_at(number: int, texts: Sequence[str], separator: str) -> Line:
    """The first record in these texts. A title need not be well-formed CSV."""
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):
        return Line(number, _cells(next(reader)), number + reader.line_num - 1)
    return Line(number, _cells(texts[:1]), number)


def _header(texts: Sequence[str], columns: Sequence[str]) -> tuple[Line, str]:
    """The first line that names all the columns, and the separator with which it does."""
    wanted = set(map(_heading, columns))

    def named(line: Line) -> int:
        return len(wanted.intersection(map(_heading, line.cells)))

    tried = []
    for number in range(1, min(len(texts), HEADER_WITHIN) + 1):
        start = texts[number - 1 : number + 4]  # A heading can hold line breaks.
        ways = [(_line_at(number, start, each), each) for each in _SEPARATORS]
        line, separator = max(ways, key=lambda way: (named(way[0]), len(way[0].cells)))
        if named(line) == len(wanted):
            return line, separator
        tried.append(line)
    if not any(line.filled for line in tried):
        raise EvidenceError("the file is empty, or begins with nothing but empty lines")
    best = max(tried, key=lambda line: (named(line), len(line.filled)))
    missing = [repr(one) for one in columns if _heading(one) not in map(_heading, best.cells)]
    raise EvidenceError(
        f"the file has no column {listed(missing, 'or')}. Of its first {HEADER_WITHIN} lines, line "
        f"{best.number} is most like a header: {', '.join(best.filled)[:300]!r}. Name a field's "
        "column like --on order=Reference,amount"
    )


def _below(header: Line, texts: Sequence[str], separator: str) -> Iterator[Line]:
    rest, last = texts[header.last :], header.last
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for raw in reader:
            yield Line(last + 1, _cells(raw), last := header.last + reader.line_num)
    except csv.Error as error:
        raise EvidenceError(
            f"line {last + 1} is not valid CSV ({error}); look there for a stray quotation mark"
        ) from None


def payments(sheet: Sheet, money: Collection[int], decimal: str | None) -> Payments:
    """`money` says which of the wanted columns hold amounts, counting from 0."""
    sums = [place for at, place in enumerate(sheet.places) if at in money]
    texts = [place for place in sheet.places if place not in sums]
    why = {line.number: _why_skipped(line, sheet.header, sums, texts) for line in sheet.lines}
    lines = [line for line in sheet.lines if not why[line.number]]
    _check_widths(sheet.header, lines, sums)
    columns = {
        place: amounts.column(
            sheet.header.cells[place], {line.number: line.cell(place) for line in lines}, decimal
        )
        for place in sums
    }
    if sums:
        why |= dict.fromkeys(_totals(lines, columns[sums[0]].values, texts), "total")
    values: dict[int, Values] = {
        line.number: tuple(
            columns[place].values[line.number] if place in sums else comparable(line.cell(place))
            for place in sheet.places
        )
        for line in lines
        if not why[line.number]
    }
    skipped = [
        Skipped(line.number, reason, " | ".join(line.filled))
        for line in sheet.lines
        if (reason := why[line.number])
    ]
    currencies = {mark for column in columns.values() for mark in column.currencies}
    return Payments(values, skipped, sorted(currencies))


def _why_skipped(
    line: Line, header: Line, sums: Sequence[int], texts: Sequence[int]
) -> Literal["title", "header", "note", "total"] | None:
    if line.number < header.number:
        # Two cells are a label and a value, such as an account's number.
        as_wide = len(line.filled) >= max(len(header.filled), 3)
        if as_wide and any(amounts.written(line.cell(place)) for place in sums):
            raise EvidenceError(
                f"line {line.number} looks like a payment, but stands above the header on line "
                f"{header.number}; move it below, or take it out if it is no payment"
            )
        return "title"
    if all(_heading(line.cell(at)) == _heading(header.cells[at]) for at in (*sums, *texts)):
        return "header"
    named, alone = any(map(line.cell, texts)), len(line.filled) == 1
    if not sums:
        return "note" if alone and not named else None
    if any(map(line.cell, sums)):  # A line of units, such as EUR, has no digit.
        return None if named or any(map(_DIGIT.search, line.cells)) else "note"
    return "note" if not named or (alone and " " in line.filled[0]) else None


def _check_widths(header: Line, lines: Sequence[Line], sums: Sequence[int]) -> None:
    """Otherwise `A-1,40,50` would be read as a payment of 40. All lines may end in a separator."""
    width = len(header.cells)
    usual = max(width, min((len(line.cells) for line in lines), default=0))
    for line in lines:
        split = len(line.cells) > width and any(line.cell(at + 1).isdecimal() for at in sums)
        if split or len(line.cells) > usual or any(line.cells[width:]):
            raise EvidenceError(
                f"line {line.number} has {len(line.cells)} cells, but the header has {width}; put "
                "quotation marks round a cell that holds the separator, such as a decimal comma"
            )


def _totals(lines: Sequence[Line], paid: dict[int, Decimal], texts: Sequence[int]) -> Iterator[int]:
    """The lines that look like a total and are the sum of those above, or since the last total."""
    whole, part, counted = Decimal(0), Decimal(0), 0
    for line in lines:
        amount, first = paid[line.number], line.filled[0]
        label = first if _TOTAL.fullmatch(first) else ""
        unnamed = all(line.cell(place) in ("", label) for place in texts)
        closes = line is lines[-1] and counted > 1
        # If only amounts are compared, no missing reference tells a total from a payment.
        bare = texts and unnamed and len(line.filled) <= 1 + (not _DIGIT.search(first))
        if abs(amount) in (abs(whole), abs(part)) and (
            (label and unnamed) or (closes and (label or bare))
        ):
            part = Decimal(0)
            yield line.number
        elif label and unnamed:
            raise EvidenceError(
                f"line {line.number} gives a total of {amount}, but the lines above it add up to "
                f"{whole}; look for missing lines, or take the total out of a copy of the file"
            )
        else:
            whole, part, counted = whole + amount, part + amount, counted + 1
