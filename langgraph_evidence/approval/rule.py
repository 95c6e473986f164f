"""A rule, its conditions, and the record of how it matched.

Numbers compare as the decimals that a person reads: 0.1 is one tenth, and "50.00" is 50. Nothing
else is converted, and a condition that meets a value it cannot judge denies.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Literal, get_args

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from langgraph_evidence.record.canonical import Json, canonical, later

Band = Literal["act", "review", "halt", "deny"]
OnExpiry = Literal["ask_again", "deny"]
Tests = Mapping[str, Json]
"""The conditions on one field: operator to operand."""

ORDERINGS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}
OPERATORS = ("eq", "ne", *ORDERINGS, "in")

# No leading zero and no exponent: "007" and "12e4" are ids, not amounts.
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_INDEX = re.compile(r"[0-9]{1,9}")
_MISSING = object()
_BANDS = get_args(Band)  # From the loosest to the strictest.


class Escalation(BaseModel, frozen=True, extra="forbid"):
    after: int
    """In seconds."""
    roles: tuple[str, ...]


class Match(BaseModel, frozen=True, extra="forbid"):
    """The rule as it matched. Two are equal exactly when they have the same signed form."""

    name: str | None
    """None when no rule matched."""
    action: str | None = None
    when: Json = {}
    band: Band
    roles: tuple[str, ...] = ()
    quorum: int = 1
    expires: int | None = None
    """In seconds."""
    on_expiry: OnExpiry = "ask_again"
    escalate: Escalation | None = None
    why: str | None = None
    """Why the action is denied, where no rule says so. Rows keep it, so it quotes no value."""

    @model_serializer(mode="wrap")
    def _signed_form(self, dump: SerializerFunctionWrapHandler) -> Json:
        return without_defaults(dump(self), on_expiry="ask_again", escalate=None)

    def roles_at(self, created: str, time: str) -> set[str]:
        """Who may sign at `time`, for a request that was `created` then."""
        more = self.escalate
        return {*self.roles, *(more.roles if more and time >= later(created, more.after) else ())}

    def __eq__(self, other: object) -> bool:
        # Python's own comparison would take `eq = true` and `eq = 1` for the same rule.
        return isinstance(other, Match) and self._text() == other._text()

    def __hash__(self) -> int:
        return hash(self._text())

    def covers(self, other: Match, timed: bool = True) -> bool:
        """Whether this rule asks for all that `other` asks for before an action may run.

        Unless `timed`, only who must sign is compared, and not how soon.
        """
        if self.band != other.band:
            return _BANDS.index(self.band) > _BANDS.index(other.band)
        roles = not other.roles or (bool(self.roles) and set(self.roles) <= set(other.roles))
        if more := self.escalate:
            as_late = other.escalate and other.escalate.after <= more.after and other.escalate.roles
            roles &= set(more.roles) <= {*other.roles, *(as_late or ())}
        in_time = not timed or (self.expires or math.inf) <= (other.expires or math.inf)
        return self.band in ("act", "deny") or (roles and in_time and self.quorum >= other.quorum)

    def holding(self, today: Match) -> Match:
        """This earlier rule as it may stand in for today's: with no wider escalation."""
        covers = self.covers(today, timed=False)
        return self if covers else self.model_copy(update={"escalate": None})

    def _text(self) -> str:
        return canonical(self.model_dump(mode="json"))


NO_MATCH = Match(name=None, band="deny", why="no rule in the policy matches this action")


class Rule(BaseModel, frozen=True, extra="forbid"):
    """One `[[rules]]` table, already checked by the policy's reader."""

    name: str
    action: str
    when: Mapping[str, Tests] = {}
    """By dotted path."""
    band: Band
    roles: tuple[str, ...] = ()
    quorum: int = 1
    expires: int | None = None
    on_expiry: OnExpiry = "ask_again"
    escalate: Escalation | None = None
    remind: int | None = None
    """No part of a `Match`, so that changing it voids no signature."""

    def match(self, name: str, action: Json) -> Match | None:
        """None when the rule does not apply, and the next one is to be tried."""
        if not fnmatchcase(name, self.action):
            return None
        applies = True
        # Sorted, and never cut short: the order in the file must not change the outcome.
        for path, tests in sorted(self.when.items()):
            value = _look_up(action, path)
            for test, operand in sorted(tests.items()):
                outcome = satisfies(value, test, operand)
                if outcome is None:
                    why = (
                        f"rule {self.name} cannot be evaluated: {path} is {_kind(value)}, "
                        f"and '{test}' needs {_needs(test, operand)}"
                    )
                    return self._as_match(band="deny", why=why)
                applies = applies and outcome
        return self._as_match() if applies else None

    def _as_match(self, **changes: Json) -> Match:
        return Match.model_validate(self.model_dump(exclude={"remind"}) | changes)


def without_defaults(document: Json, **defaults: Json) -> Json:
    """Keys that came with format 2 are signed only if they are set, so older signatures hold."""
    return {k: part for k, part in document.items() if k not in defaults or part != defaults[k]}


def number(value: object) -> Decimal | None:
    """The exact value of a number or of a decimal string. True and False are not numbers."""
    if isinstance(value, bool):
        return None
    if isinstance(value, int) or (isinstance(value, str) and _DECIMAL.fullmatch(value)):
        return Decimal(value)
    if isinstance(value, float) and math.isfinite(value):
        return Decimal(str(value))
    return None


def satisfies(value: object, test: str, operand: Json) -> bool | None:
    """Whether one condition holds, or None when it cannot be evaluated."""
    if test in ORDERINGS:
        left, right = number(value), number(operand)
        return None if left is None or right is None else bool(ORDERINGS[test](left, right))
    answers = {_equal(value, option) for option in (operand if test == "in" else [operand])}
    if answers == {None}:
        return None
    return (True in answers) != (test == "ne")


def _equal(value: object, operand: Json) -> bool | None:
    left, right = number(value), number(operand)
    if left is not None and right is not None:
        return left == right
    for kind in (str, bool):
        if isinstance(value, kind) and isinstance(operand, kind):
            return value == operand
    return None


def _look_up(value: Json, path: str) -> object:
    for key in path.split("."):
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and _INDEX.fullmatch(key) and int(key) < len(value):
            value = value[int(key)]
        else:
            return _MISSING
    return value


def _kind(value: object) -> str:
    if value is _MISSING:
        return "missing"
    if value is None:
        return "null"
    if isinstance(value, float) and not math.isfinite(value):
        return "not a finite number"
    kinds = {bool: "a boolean", str: "text", int: "a number", float: "a number", list: "a list"}
    return kinds.get(type(value), "an object")


def _needs(test: str, operand: Json) -> str:
    if test in ORDERINGS:
        return "a number or a plain decimal string"
    return " or ".join(sorted({_kind(each) for each in (operand if test == "in" else [operand])}))
