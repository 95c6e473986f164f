"""Conditions on the fields of an action.

Numbers compare as the decimals that a person reads: 0.1 is one tenth, and "50.00" is 50. Nothing
else is converted, and a condition that meets a value it cannot judge says so.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Mapping
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from fnmatch import fnmatchcase
from typing import NamedTuple

from langgraph_evidence.record.canonical import Json, canonical

Tests = Mapping[str, Json]
"""The conditions on one field: operator to operand."""

ORDERINGS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}
LISTS = ("in", "not_in")
OPERATORS = ("eq", "ne", *ORDERINGS, *LISTS, "glob", "exists")
EVERY_ITEM = "*"
EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
"""For arithmetic that never rounds."""

# No leading zero and no exponent: "007" and "12e4" are ids, not amounts.
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_INDEX = re.compile(r"[0-9]{1,9}")
_MISSING, _NO_LIST = object(), object()
_NO_ITEM = object()
"""What `*` finds in an empty list. It meets no condition."""


class Condition(NamedTuple):
    path: str
    test: str
    operand: Json

    def __str__(self) -> str:
        return f"{self.path} {self.test} {canonical(self.operand)}"


class Outcome(NamedTuple):
    """What some conditions come to. Neither part quotes a value of the action."""

    unmet: list[Condition]
    unusable: str | None = None
    """Why one of them cannot be evaluated."""


def judge(conditions: Iterable[Condition], action: Json) -> Outcome:
    """Never cut short, so that their order changes nothing. Only `exists` is tried first."""
    conditions, unmet = sorted(conditions, key=lambda each: each[:2]), list[Condition]()
    for first in (True, False):
        unusable = None
        for each in (each for each in conditions if (each.test == "exists") == first):
            values = values_at(action, each.path)
            outcomes = [satisfies(value, each.test, each.operand) for value in values]
            if None in outcomes and not unusable:
                found = kind_of(values[outcomes.index(None)])
                unusable = f"{each.path} is {found}, and '{each.test}' needs {_needs(each)}"
            unmet += [each] * (False in outcomes)
        if unmet or unusable:
            return Outcome(unmet, unusable)
    return Outcome([])


def number(value: object) -> Decimal | None:
    """The exact value of a number or of a decimal string. True and False are not numbers."""
    if isinstance(value, bool):
        return None
    if isinstance(value, int) or (isinstance(value, str) and _DECIMAL.fullmatch(value)):
        return Decimal(value)
    if isinstance(value, float) and math.isfinite(value):
        return Decimal(str(value))
    return None


def spelt(value: Decimal) -> str:
    """One decimal string for each number, however it was written."""
    return format(EXACT.normalize(value or Decimal(0)), "f")


def respelt(leaf: Json) -> Json:
    """So that 17, 17.0 and "17.00" are equal."""
    return leaf if (exact := number(leaf)) is None else spelt(exact)


def satisfies(value: object, test: str, operand: Json) -> bool | None:
    """Whether one condition holds, or None when it cannot be evaluated."""
    if value is _NO_ITEM:
        return False
    if test == "exists":
        there = value is not _MISSING and value is not None
        return None if value is _NO_LIST else there == operand
    if test == "glob":
        return fnmatchcase(value, operand) if isinstance(value, str) else None
    if test in ORDERINGS:
        left, right = number(value), number(operand)
        return None if left is None or right is None else bool(ORDERINGS[test](left, right))
    answers = {_equal(value, option) for option in (operand if test in LISTS else [operand])}
    if answers == {None}:
        return None
    return (True in answers) != (test in ("ne", "not_in"))


def _equal(value: object, operand: Json) -> bool | None:
    left, right = number(value), number(operand)
    if left is not None and right is not None:
        return left == right
    for kind in (str, bool):
        if isinstance(value, kind) and isinstance(operand, kind):
            return value == operand
    return None


def values_at(action: Json, path: str) -> list[object]:
    """The one value at a path or, with `*` in it, that of each item."""
    found = [action]
    for key in path.split("."):
        found = [inner for value in found for inner in _step(value, key)]
    return found


def _step(value: Json, key: str) -> list[object]:
    if value is _NO_LIST or value is _NO_ITEM:
        return [value]
    if key == EVERY_ITEM and value is not _MISSING and value is not None:
        return (value or [_NO_ITEM]) if isinstance(value, list) else [_NO_LIST]
    if isinstance(value, dict) and key in value:
        return [value[key]]
    if isinstance(value, list) and _INDEX.fullmatch(key) and int(key) < len(value):
        return [value[int(key)]]
    return [_MISSING]


def names(key: str, step: str | int) -> bool:
    """Whether this part of a dotted path stands for this key or position."""
    if isinstance(step, int):
        return key == EVERY_ITEM or (bool(_INDEX.fullmatch(key)) and int(key) == step)
    return key == step != EVERY_ITEM


def kind_of(value: object) -> str:
    if value is _MISSING or value is _NO_LIST:
        return "missing" if value is _MISSING else "not in a list"
    if value is None:
        return "null"
    if isinstance(value, float) and not math.isfinite(value):
        return "not a finite number"
    kinds = {bool: "a boolean", str: "text", int: "a number", float: "a number", list: "a list"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), "an object")


def _needs(condition: Condition) -> str:
    _, test, operand = condition
    if test in ORDERINGS:
        return "a number or a plain decimal string"
    if test == "exists":
        return "a list where the path has *"
    options = operand if test in LISTS else [operand]
    return " or ".join(sorted(set(map(kind_of, options))))
