"""Recounting the limits, across all the threads that were checked.

An action that was erased, or whose thread was not checked, cannot be counted. So a recount is never
above the true total, and may be below it.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from langgraph_evidence.approval import totals
from langgraph_evidence.approval.conditions import number
from langgraph_evidence.approval.limit import Measure
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.rule import Match, Rule
from langgraph_evidence.approval.totals import Seen, Shares, Totals
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.record.decode import parse_value
from langgraph_evidence.requests.shares import proven_action, shares_of
from langgraph_evidence.store.read import Values
from langgraph_evidence.verify.findings import Asked, Way, outside_policy, same_rule
from langgraph_evidence.verify.report import Finding, Problem, Report, need

_OVER = "an action passed under a rule that its limits, or an earlier rule's, did not give it"
_LOW = "it records a lower total for a limit than the earlier passes come to"
_HIGH = "its pass records a higher total for a limit than the log shows, so passes may be missing"

_Kind = tuple[Measure, float]
"""What a limit counts, and over how many seconds."""


class _Pass(NamedTuple):
    counted: str
    thread: str
    seq: int
    time: str
    request: str
    key: str
    shares: Shares
    logged: Way
    recorded: Seen | None
    yours: Sequence[Way]
    if_outside: Finding | None
    by_rule: Way
    """The rule that let it through, if no person did, with those limits that can be recounted."""

    def allows(self, way: Way, seen: Seen) -> bool:
        return next(allows for rule, allows in way if not totals.exceeded(rule, self.shares, seen))


class Recount:
    """`add` each pass, and then `finish`."""

    def __init__(self, measures: Collection[Measure] = ()) -> None:
        self._measures, self._began = measures, timestamp()
        self._passes: list[_Pass] = []
        self._unknown: dict[Measure, list[str]] = defaultdict(list)
        """When actions passed whose key or amount is not disclosed."""
        self._ways: dict[object, Way] = {}
        self.archived: dict[str, kinds.Archived] = {}
        """The threads whose passes are known only from such a row."""
        self.moved: dict[str, str] = {}
        """For each thread whose passes were read from an archive, when it was archived."""
        self._in_force: dict[_Kind, str] = {}
        """The first pass under a policy with a limit of each kind."""

    def add(
        self, row: kinds.Pass, asked: Asked, values: Values, policy: Policy, yours: Sequence[Way]
    ) -> None:
        case = asked.case
        for rule in policy.rules:
            self._note_in_force(dict.fromkeys(_kinds(rule), row.counted))
        if not (measures := [each for each in self._measures if each.counts(case.header.name)]):
            return
        shares = shares_of(measures, case.header.name, proven_action(case, values.bodies))
        for measure in () if asked.whole else set(measures) - shares.keys():
            self._unknown[measure].append(row.counted)
        if not shares:
            return
        rules, unknown = asked.under(policy)
        # The policy can have been logged since the check began.
        if unknown or not (rules[0].limits and policy.measures.issubset(self._measures)):
            rules = []

        def gave(rule: Match) -> bool:
            signed = (own for own in case.rules if own.band == "halt" and rule.band != "deny")
            stricter = any(own.covers(rule, timed=False) for own in signed)
            return stricter or same_rule(rule, case.header.rule)

        allowing = [way for way in yours if any(allows for _, allows in way)]
        settled = any(all(allows for _, allows in way) for way in allowing)
        ways = [] if settled else [*map(self._shared, allowing)]
        place = row.counted, row.thread, row.seq, row.time, case.id, str(case.opened.key)
        logged = self._shared([(rule, gave(rule)) for rule in rules])
        recorded = _recorded(row, rules, values) if rules else None
        by_rule = self._shared([(rule, True) for rule in _allowing(case.header.rule, shares)])
        if_outside = outside_policy(case.opened) if ways else None
        self._passes.append(_Pass(*place, shares, logged, recorded, ways, if_outside, by_rule))

    def absorb(self, other: Recount) -> None:
        self._passes += other._passes
        self.archived |= other.archived
        self._note_in_force(other._in_force)
        for measure, times in other._unknown.items():
            self._unknown[measure] += times

    def _note_in_force(self, times: Mapping[_Kind, str]) -> None:
        for kind, time in times.items():
            self._in_force[kind] = min(time, self._in_force.get(kind, time))

    def _never_counted(self) -> dict[_Kind, set[str]]:
        """For each kind of limit, the threads that were archived before any so long was in use."""
        found = {}
        for measure, window in self._in_force:
            as_long = (t for (m, w), t in self._in_force.items() if m == measure and w >= window)
            first = min(as_long)
            gone = {thread for thread, time in self.moved.items() if time < first}
            if gone := gone and gone - {one.thread for one in self._passes if one.counted >= first}:
                found[measure, window] = gone
        return found

    def _shared(self, way: Way) -> Way:
        return self._ways.setdefault(tuple(way), way)

    def finish(self, report: Report, whole_log: bool) -> None:
        whole_log, broken = whole_log and report.ok, {each.thread for each in report.problems}
        for name, counted in (each for row in self.archived.values() for each in row.passes):
            for measure in self._measures:
                self._unknown[measure] += [counted] * measure.counts(name)
        for times in self._unknown.values():
            times.sort()
        for one, (logged, by_rule, *yours) in self._with_totals():
            if one.if_outside and not any(map(one.allows, one.yours, yours)):
                report.findings.append(one.if_outside)
            pairs = [*self._compared(one, logged)]
            fault = _LOW * any(said < found for said, found, _ in pairs)
            if one.recorded and not one.allows(one.logged, one.recorded):
                fault = _OVER
            # This needs neither the recorded totals nor the fields of conditions or other limits.
            if any(totals.exceeded(rule, one.shares, by_rule) for rule, _ in one.by_rule):
                fault = fault or _OVER
            if fault and one.thread not in broken:
                broken.add(one.thread)
                report.problems.append(Problem(one.thread, one.seq, fault))
            # A pass made during this check can have seen one in a thread that was read before it.
            exact = whole_log and one.counted < self._began
            if exact and any(said > found and known for said, found, known in pairs):
                report.findings.append(Finding("limit_total", one.thread, one.request, _HIGH))
            if pairs and not (whole_log and all(known for _, _, known in pairs)):
                report.counts["totals in part"] += 1
        report.findings[:] = dict.fromkeys(report.findings)

    def _with_totals(self) -> Iterator[tuple[_Pass, list[Seen]]]:
        """Each pass in turn, with what came before it: for `logged`, `by_rule` and `yours`."""
        so_far, never_counted = Totals(), self._never_counted()
        later = {kind: Totals() for kind in never_counted}
        for one in sorted(self._passes, key=lambda one: one[:3]):
            own = one.thread, one.key
            ways = [[rule for rule, _ in way] for way in (one.logged, one.by_rule, *one.yours)]
            seen = [so_far.seen(rules, one.shares, own, one.time) for rules in ways]
            if later:  # A gate cannot count what was archived before its limit came.
                seen[:2] = [_seen_by_kind(rules, one, later, so_far) for rules in ways[:2]]
            counting = (later[kind] for kind in later if one.thread not in never_counted[kind])
            for each in (so_far, *counting):
                each.add(one.shares, own, one.counted)
            yield one, seen

    def _compared(self, one: _Pass, seen: Seen) -> Iterator[tuple[Decimal, Decimal, bool]]:
        """Each recorded total, the recount, and whether all actions in its window are disclosed."""
        for rule, _ in one.logged if one.recorded else ():
            said, found = ((each or {}).get(rule.name or "", ()) for each in (one.recorded, seen))
            for limit, *pair in zip(rule.limits, said, found, strict=True):
                times = self._unknown[limit.measure(rule.action)]
                start = bisect_right(times, limit.since(one.time))
                yield pair[0], pair[1], start >= bisect_left(times, one.counted)


def _kinds(rule: Rule | Match) -> list[_Kind]:
    return [(limit.measure(rule.action), limit.window or math.inf) for limit in rule.limits]


def _seen_by_kind(
    rules: Sequence[Match], one: _Pass, own: Mapping[_Kind, Totals], usual: Totals
) -> Seen:
    """Like `Totals.seen`, where some kinds of limit have totals of their `own`."""

    def total(rule: Match, at: int, kind: _Kind) -> Decimal:
        seen = own.get(kind, usual).seen([rule], one.shares, (one.thread, one.key), one.time)
        return seen[rule.name or ""][at]

    return {r.name or "": [total(r, *each) for each in enumerate(_kinds(r))] for r in rules}


def _allowing(rule: Match, shares: Shares) -> list[Match]:
    limits = tuple(limit for limit in rule.limits if limit.measure(rule.action) in shares)
    allows = limits and rule.band != "halt" and not rule.observed
    return [rule.model_copy(update={"limits": limits})] if allows else []


def _recorded(row: kinds.Pass, rules: Sequence[Match], values: Values) -> Seen | None:
    """None if one of the totals was erased."""
    sizes, found = {rule.name or "": len(rule.limits) for rule in rules if rule.limits}, {}
    need((row.totals or {}).keys() == sizes.keys(), "it does not record the totals of its limits")
    for name, reference in (row.totals or {}).items():
        if (digest := reference["$ref"]) not in values.bodies:
            return None
        texts = parse_value(digest, values.bodies[digest])
        found[name] = [total for text in texts if (total := number(text)) is not None]
        sound = type(texts) is list and len(found[name]) == len(texts) == sizes[name]
        need(sound, "its totals are malformed")
    return found
