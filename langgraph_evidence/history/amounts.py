"""Amounts as banks and spreadsheets write them. What can be read in two ways is refused."""

from __future__ import annotations

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from langgraph_evidence.errors import EvidenceError

DECIMAL_MARKS = (".", ",")
_LONGEST = 100
_MINUS = "-\u2212\u2013"
# Other letters beside a number, as in `40k`, may change what it is worth.
_CURRENCY = re.compile(
    r"[A-Z]{0,2}[$£¥\u20a0-\u20c0]|[A-Z]{3}|(?i:eur(os?)?|usd|gbp|chf|kr\.?|fr\.?|zł|kč|ft)"
)
_PARTS = re.compile(r"(\D*?)((?:(?<!\w)[.,])?\d(?:[\d.,'\u2019 ]*\d)?)([eE][-+]?\d\d?)?(\D*)")
_NO_CENTS = re.compile(rf"(?<=\d)[.,][{_MINUS}]+")
_SIGNS = {"": 1, "+": 1, "CR": 1, "()": -1, "DR": -1} | dict.fromkeys(_MINUS, -1)


def _digits(decimal: str, thousands: str) -> re.Pattern[str]:
    """Thousands come in threes or, as in India, in twos before the last three."""
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{thousands}'\u2019 ])(\d{{2,3}}(?P=gap))*\d{{3}}"
    return re.compile(rf"(?P<whole>{grouped}|\d*)([{decimal}](?P<fraction>\d+))?")


_DIGITS = {".": _digits(".", ","), ",": _digits(",", ".")}


class Written(NamedTuple):
    readings: dict[str, Decimal]
    """Its value under each decimal mark that it can have."""
    currency: str


class Column(NamedTuple):
    values: dict[int, Decimal]
    """By line."""
    currencies: set[str]


def written(text: str) -> Written | None:
    """None if the text is no amount."""
    parts = len(text) <= _LONGEST and _PARTS.fullmatch(_NO_CENTS.sub("", text))
    if not parts:
        return None
    around = f"{parts[1]} {parts[4]}"
    currency = found[0] if (found := _CURRENCY.search(around)) else ""
    sign = _SIGNS.get(around.replace(currency, "", 1).replace(" ", "").upper())
    readings = {}
    for mark, pattern in _DIGITS.items():
        if sign and (digits := pattern.fullmatch(parts[2])):
            whole = "-" * (sign < 0) + (re.sub(r"\D", "", digits["whole"]) or "0")
            readings[mark] = Decimal(f"{whole}.{digits['fraction'] or ''}{parts[3] or ''}")
    return Written(readings, currency) if readings else None


def column(heading: str, cells: Mapping[int, str], decimal: str | None) -> Column:
    """The amounts in these cells, by line. Without `decimal`, the cells must settle the mark."""

    def cell(line: int) -> str:
        return f"line {line} has {cells[line][:40]!r} under {heading!r}"

    found, needs = dict[int, Written](), dict[str, int]()
    for line, text in cells.items():
        if not (amount := written(text)):
            raise EvidenceError(
                f"{cell(line)}, which is no amount; correct it, or take the line out of a copy of "
                "the file if it is no payment"
            )
        found[line] = amount
        if len(amount.readings) == 1:
            needs.setdefault(next(iter(amount.readings)), line)
    for mark, line in needs.items():
        if decimal not in (None, mark):
            raise EvidenceError(f"{cell(line)}, which does not fit --decimal '{decimal}'")
    if len(needs) > 1:
        raise EvidenceError(
            f"{cell(needs['.'])}, as with a decimal point, but {cell(needs[','])}, as with a "
            "decimal comma; write all amounts in one way"
        )
    if not (decimal := decimal or next(iter(needs), None)):
        for line, (readings, _) in found.items():
            if readings["."] != readings[","]:
                raise EvidenceError(
                    f"{cell(line)}, which is ambiguous; give --decimal '.' to read it as "
                    f"{readings['.']}, or --decimal ',' to read it as {readings[',']}"
                )
    values = {line: amount.readings[decimal or "."] for line, amount in found.items()}
    return Column(values, {amount.currency for amount in found.values()} - {""})
