"""A limit on a sum or a count, for each key, over a window or for ever."""

from __future__ import annotations

from decimal import Decimal
from fnmatch import fnmatchcase
from typing import NamedTuple

from pydantic import BaseModel

from langgraph_evidence.approval.conditions import EXACT, kind_of, number, respelt, spelt, values_at
from langgraph_evidence.approval.show import count, listed
from langgraph_evidence.record.canonical import Json, canonical, later

_UNITS = {"day": 86_400, "hour": 3_600, "minute": 60, "second": 1}


class Share(NamedTuple):
    """What one action adds, and to which total."""

    key: str
    amount: Decimal


class Measure(NamedTuple):
    """What a limit counts. Limits that differ only in their size or window share one."""

    action: str
    """The gates, as a rule names them."""
    per: tuple[str, ...]
    sum: str | None

    @property
    def paths(self) -> tuple[str, ...]:
        return (*self.per, *filter(None, [self.sum]))

    def counts(self, name: str) -> bool:
        return fnmatchcase(name, self.action)

    def unusable(self, action: Json, paths: tuple[str, ...]) -> str | None:
        """Why the action cannot be counted, judged by these of `paths`. It quotes no value."""
        for path in paths:
            [value] = values_at(action, path)
            if path == self.sum and number(value) is None:
                return f"{path} is {kind_of(value)}, and a limit's 'sum' needs a number"
            if not isinstance(value, str | int | float):
                return f"{path} is {kind_of(value)}, and a limit's 'per' needs text or a number"
        return None

    def share(self, action: Json) -> Share | None:
        """17, 17.0 and "17" are one key. A negative amount takes nothing off."""
        if self.unusable(action, self.paths):
            return None
        key = [respelt(value) for path in self.per for value in values_at(action, path)]
        amount = number(values_at(action, self.sum)[0]) if self.sum else Decimal(1)
        return Share(canonical(key), max(amount or Decimal(0), Decimal(0)))


class Limit(BaseModel, frozen=True, extra="forbid"):
    per: tuple[str, ...] = ()
    sum: str | None = None
    """Without it, actions are counted."""
    max: Json
    window: int | None = None
    """In seconds. Without it, for ever."""

    def measure(self, action: str | None) -> Measure:
        return Measure(action or "", self.per, self.sum)

    def since(self, time: str) -> str:
        """At `time`, only what is later than this counts."""
        return later(time, -self.window) if self.window else ""

    def holds(self, total: Decimal, amount: Decimal) -> bool:
        most = number(self.max)
        return most is not None and EXACT.add(total, amount) <= most

    def used(self, total: Decimal) -> str:
        """`180 of 200 in 24 hours`."""
        return f"{spelt(total)} of {self.max}{self._span}"

    def __str__(self) -> str:
        what = f"the sum of {self.sum}" if self.sum else "the number of actions"
        return f"{what} per {listed(self.per)}" if self.per else what

    @property
    def terms(self) -> str:
        return f"{self}: at most {self.max}{self._span}"

    @property
    def _span(self) -> str:
        if not (seconds := self.window):
            return ""
        units = (unit for unit, size in _UNITS.items() if not seconds % size)
        unit = "hour" if seconds == _UNITS["day"] else next(units)  # It is no calendar day.
        return f" in {count(seconds // _UNITS[unit], unit)}"
