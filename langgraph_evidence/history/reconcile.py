"""Comparing a file of payments with the actions that passed a gate, both ways.

docs/reference/reconciling.md gives the shape of the result.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import amounts, payment_file, recorded_payments, where
from langgraph_evidence.history.comparison import DIFFERENCES, Comparison
from langgraph_evidence.history.payment_file import Values
from langgraph_evidence.history.recorded_payments import Asked, Period, values_of
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.store.session import Session

MAX_FIELDS = 10
_MONEY = re.compile(r"amount|total|price")
_IDENTIFIER = re.compile(r"(order|ref|reference|invoice|account|number|(\b|_)(id|no))$")
_LIKE_MONEY = re.compile(r"\d[.,]\d|^[-(]")
_PADDED = re.compile(r"0\d")


def reconcile(
    session: Session,
    file: str | os.PathLike[str],
    on: str | Sequence[str] | Mapping[str, str],
    name: str | None,
    period: Period,
    decimal: str | None,
    encoding: str,
) -> dict[str, Json]:
    if decimal not in (None, *amounts.DECIMAL_MARKS):
        raise EvidenceError(f"the decimal mark is '.' or ',', and not {decimal!r}")
    paths = list(columns := _columns(on))
    sheet = payment_file.read(file, list(columns.values()), encoding)
    asked, left_out = recorded_payments.requests(session, paths, name)
    cells = sheet.texts()
    money = [at for at, path in enumerate(paths) if _is_amount(path, at, asked, cells.values())]
    payments = payment_file.payments(sheet, money, decimal)
    negated = [at for at in money if _has_other_sign(at, payments.values.values(), asked)]
    lines = {line: _negate(values, negated) for line, values in payments.values.items()}
    comparison = Comparison(paths, money, asked, period, lines)
    found, actions = comparison.entries(cells), comparison.actions
    counts = {kind: sum(entry["count"] for entry in entries) for kind, entries in found.items()}
    return {
        "ok": not any(found[kind] for kind in DIFFERENCES),
        "counts": {"payments": len(lines), "actions": len(actions), **counts},
        **found,
        "file": {
            "name": os.fspath(file),
            "header": sheet.header.number,
            "columns": {path: sheet.header.cells[sheet.places[n]] for n, path in enumerate(paths)},
            "amounts": [paths[at] for at in money],
            "negated": [paths[at] for at in negated],
            "currencies": payments.currencies,
            "skipped": [line._asdict() for line in payments.skipped],
            "joined": [[one.number, one.last] for one in sheet.lines if one.last > one.number],
        },
        "record": {
            "since": period[0],
            "until": period[1],
            "gates": dict(Counter(action.requests[0].item["name"] for action in actions)),
            "left_out": dict(left_out),
        },
    }


def _columns(on: str | Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """The heading in the file for each field's path."""
    if isinstance(on, Mapping):
        pairs = list(on.items())
    else:
        parts = (on if isinstance(on, str) else ",".join(on)).split(",")
        pairs = [(part.partition("=")[0], part.split("=", 1)[-1]) for part in parts]
    columns = {where.path_of(path): column.strip() for path, column in pairs}
    distinct = len({payment_file.comparable(column) for column in columns.values()} - {""})
    if "" in columns or not 0 < len(pairs) == distinct <= MAX_FIELDS:
        raise EvidenceError(
            f"name 1 to {MAX_FIELDS} different fields, each with a column of its own, like "
            "--on order,amount or --on order=Reference,amount"
        )
    if any("*" in path for path in columns):
        raise EvidenceError("a line is compared with one value of each field, so a path has no *")
    return columns


def _is_amount(path: str, at: int, asked: Sequence[Asked], lines: Iterable[Sequence[str]]) -> bool:
    """An order's number is also a number, but 007 is not 7. A decimal is signed as text."""
    recorded = [text for one in asked if (text := one.texts[at])]
    numbers = [text for text in recorded if where.number(text.strip()) is not None]
    if _IDENTIFIER.search(path) or 2 * len(numbers) < len(recorded):
        return False
    if _MONEY.search(path):
        return True
    written = filter(amounts.written, (line[at] for line in lines))
    looks = any(map(_LIKE_MONEY.search, (*numbers, *written)))
    return looks and not any(map(_PADDED.match, numbers))


def _has_other_sign(at: int, lines: Iterable[Values], asked: Sequence[Asked]) -> bool:
    """A bank writes what it paid out as negative. One sign holds for the whole column, so that
    money which came back never counts as a payment."""
    recorded = {values_of(one.texts, [at])[at] for one in asked}
    return sum((_negate(one, [at])[at] in recorded) - (one[at] in recorded) for one in lines) > 0


def _negate(values: Values, places: Collection[int]) -> Values:
    return tuple(
        value.copy_negate() if at in places and isinstance(value, Decimal) else value
        for at, value in enumerate(values)
    )
