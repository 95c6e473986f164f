"""Choosing among rules that have limits, and keeping totals in memory for whoever recounts."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal, localcontext

from langgraph_evidence.approval.conditions import EXACT
from langgraph_evidence.approval.limit import Limit, Measure, Share
from langgraph_evidence.approval.rule import Match

Shares = Mapping[Measure, Share]
"""What one action adds to each measure that counts it."""
Seen = Mapping[str, Sequence[Decimal]]
"""By a rule's name, the total of each of its limits, without the action in hand."""


def exceeded(rule: Match, shares: Shares, seen: Seen) -> list[tuple[Limit, Decimal]]:
    """Each of a rule's limits that the action would go over, with its total so far."""
    totals = zip(rule.limits, seen[rule.name or ""] if rule.limits else (), strict=True)
    return [
        (limit, total)
        for limit, total in totals
        if not limit.holds(total, shares[limit.measure(rule.action)].amount)
    ]


def choose(
    candidates: Sequence[Match], shares: Shares, seen: Seen, kept: Match | None = None
) -> Match:
    """The first whose limits hold. No total lets through what is with people under `kept`."""
    holding = [rule for rule in candidates if not exceeded(rule, shares, seen)]
    if not kept or kept.band != "halt":
        return holding[0]
    among = holding if holding[0].band == "halt" else candidates
    waits = [rule for rule in among if rule.band == "halt" and rule.covers(holding[0], timed=False)]
    denials = [rule for rule in candidates if rule.band == "deny"]
    return next(
        (rule for rule in waits if rule.name == kept.name), (waits or denials or holding)[0]
    )


class Totals:
    """The passes so far. Add them in the order of their times."""

    def __init__(self) -> None:
        self._keys: dict[tuple[Measure, str], _Running] = defaultdict(_Running)

    def seen(self, rules: Sequence[Match], shares: Shares, own: Hashable, time: str) -> Seen:
        """`own` is the same for each attempt at one action, which counts once."""

        def total(limit: Limit, measure: Measure) -> Decimal:
            key, amount = shares[measure]
            return self._keys[measure, key].total(limit, time, (own, amount))

        limited = (rule for rule in rules if rule.limits)
        return {rule.name or "": [*map(total, rule.limits, rule.measures)] for rule in limited}

    def add(self, shares: Shares, own: Hashable, time: str) -> None:
        for measure, (key, amount) in shares.items():
            self._keys[measure, key].add(time, amount, (own, amount))


class _Running:
    """One key's passes, and for each window where it began last time and what it held."""

    __slots__ = ("amounts", "places", "times", "windows")

    def __init__(self) -> None:
        self.times: list[str] = []
        self.amounts: list[Decimal] = []
        self.places: dict[Hashable, int] = {}
        self.windows: dict[int | None, tuple[int, Decimal]] = {}

    def total(self, limit: Limit, time: str, own: Hashable) -> Decimal:
        old, total = self.windows.get(limit.window, (len(self.times), Decimal(0)))
        start, place = bisect_right(self.times, limit.since(time)), self.places.get(own, -1)
        with localcontext(EXACT):
            total += sum(self.amounts[start:old]) - sum(self.amounts[old:start])
            self.windows[limit.window] = start, total
            return total - self.amounts[place] if place >= start else total

    def add(self, time: str, amount: Decimal, own: Hashable) -> None:
        place, self.places[own] = self.places.get(own, -1), len(self.times)
        for window, (start, total) in self.windows.items():
            self.windows[window] = start, total if place >= start else EXACT.add(total, amount)
        if place >= 0:
            self.amounts[place] = Decimal(0)
        self.times.append(time)
        self.amounts.append(amount)
