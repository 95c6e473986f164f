"""What a policy would have done with the recorded actions, taken in the order of their times.

An action that would be let through counts toward the limits when it is asked for. One that would
halt goes as it did on record if people were asked, and is otherwise taken as approved at once.
An instant approval fills a `halt` rule's own limit too soon, so such a policy is played again with
slow ones. What came before the period counts as it really happened.
"""

from __future__ import annotations

import heapq
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date, datetime
from typing import NamedTuple, TypeAlias, get_args

from langgraph_evidence.approval import explain
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.rule import Band, Match
from langgraph_evidence.approval.show import listed
from langgraph_evidence.approval.totals import Shares, Totals, choose
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import actions, lookup
from langgraph_evidence.record.canonical import Json, later
from langgraph_evidence.requests.shares import shares_of
from langgraph_evidence.store import search
from langgraph_evidence.store.cipher import NeedsKey
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify.findings import possible
from langgraph_evidence.verify.remainders import Field

BANDS: tuple[str, ...] = get_args(Band)
UNGATED = "ungated"
SLOW = 86_400
"""How many seconds an approval takes in the second count, for limits on `halt` rules."""
_SIGNED = ("halt", "review")
_NOTHING: Shares = {}
_LOST = Field(proven=False, erased=True, personal=False)


class Judged(NamedTuple):
    """All that the policy needs of an action's fields."""

    candidates: Sequence[Match]
    shares: Shares
    unknown: str | None = None
    """The fields that a rule reads, and the record no longer proves."""


Action: TypeAlias = actions.Recorded[Judged]


def backtest(
    session: Session,
    policy: Policy | str | os.PathLike[str],
    since: str | None,
    until: str | None,
) -> dict[str, Json]:
    """docs/reference/backtest.md gives the shape of the result."""
    if isinstance(policy, str | os.PathLike):
        policy = Policy.from_file(policy)
    if not isinstance(policy, Policy):
        raise EvidenceError("give the policy to try, as a Policy or the path of its file")
    tried, start = replace(policy, observe=False), _start_of_windows(policy, since)
    reader = actions.Reader(session.cipher, _Judge(tried), tools=since is not None)
    threads = session.read(search.threads_between(start, until)) if start else session.threads()
    found: list[Action] = []
    damaged = []
    for thread in threads:
        try:
            with lookup.readable(thread):
                own = session.read(reader.of_thread(thread))
                found += [one for one in own if one.time <= (until or "~") and _is_timed(one)]
        except NeedsKey:
            raise
        except EvidenceError as error:
            damaged.append({"thread": thread, "why": str(error)})
    found.sort(key=lambda one: (one.time, one.thread, one.seq))
    summary, slow = _summary(tried, list(_play(found, since or ""))), None
    if any(rule.band == "halt" and rule.limits for rule in policy.rules):
        judged = ((one.time, rule) for one, rule in _play(found, since or "", SLOW) if rule)
        slow = _workload(judged, summary["days"])
    return {
        "policy": policy.digest,
        "observe_ignored": policy.observe,
        "limited": bool(policy.measures),
        "since": since,
        "until": until,
        **summary,
        "slow_signatures": slow,
        "damaged": sorted(damaged, key=lambda one: one["thread"]),
    }


def _is_timed(one: Action) -> bool:
    """Raises for a time that a damaged row holds, while its thread can still be named."""
    return datetime.fromisoformat(one.time).utcoffset() is not None


def _start_of_windows(policy: Policy, since: str | None) -> str:
    """No limit counts anything before this time. Empty if one counts for ever."""
    limits = (limit for rule in policy.rules for limit in rule.limits)
    try:
        return min([since, *(limit.since(since) for limit in limits)]) if since else ""
    except OverflowError:  # Before the year 1.
        return ""


class _Judge:
    """Actions with the same rules share one list of them, which keeps a long log in memory."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._lists: dict[object, Sequence[Match]] = {}

    def __call__(self, name: str, known: actions.Known) -> Judged:
        shares = shares_of(self._policy.measures, name, known.action) or _NOTHING
        if known.proven is None:
            rules = self._policy.candidates(name, known.action)
        else:
            fields = [Field(True, False, False, path, leaf) for path, leaf in known.proven]
            rules, unknown = possible(self._policy, name, [*fields, _LOST])
            if unknown:
                return Judged((), shares, listed(sorted(unknown)))
        key = tuple((rule.name, rule.why) for rule in rules)
        return Judged(self._lists.setdefault(key, rules), shares)


def _play(
    found: Sequence[Action], since: str, wait: int = 0
) -> Iterator[tuple[Action, Match | None]]:
    """Each action in the period with the rule that it would get, or None if that is not known.

    An approval that is not on record is taken to come after `wait` seconds.
    """
    totals = Totals()
    due: list[tuple[str, int]] = []  # The passes still to come, each with its action's number.
    counted: dict[int, Shares] = {}
    rejected = {(no.thread, no.seq): no.rule for one in found for no in one.after_no}
    for number, one in enumerate(found):
        while due and due[0][0] <= one.time:
            time, earlier = heapq.heappop(due)
            totals.add(counted[earlier], earlier, time)
        (candidates, shares, _), rule = one.proposed, None
        if one.time >= since:
            if candidates:
                rule = choose(candidates, shares, totals.seen(candidates, shares, number, one.time))
                for no in one.after_no:
                    rule = rule.held_to(rejected[no.thread, no.seq] or rule)
                if (one.thread, one.seq) in rejected:
                    rejected[one.thread, one.seq] = rule
            yield one, rule
        if rule is None or (rule.band == "halt" and one.rule and one.rule.band == "halt"):
            shares, times = one.last.shares, one.passes
        else:
            times = () if rule.band == "deny" else (one.time, *one.passes[1:])
            if wait and rule.band == "halt":
                times = tuple(max(time, later(one.time, wait)) for time in times)
        for time in times if shares else ():
            counted[number] = shares
            heapq.heappush(due, (max(time, one.time), number))


def _band(rule: Match | None) -> str:
    return (rule.observed or rule.band) if rule else UNGATED


def _signatures(rule: Match | None) -> int:
    return rule.quorum if rule and _band(rule) in _SIGNED else 0


def _terms(rule: Match | None) -> dict[str, Json]:
    """An action has changed if any of these but the rule's name has."""
    roles = sorted(rule.roles) if rule and _signatures(rule) else []
    name = rule and rule.name
    return {"band": _band(rule), "roles": roles, "quorum": _signatures(rule), "rule": name}


def _changes(was: Match | None, now: Match) -> bool:
    if was is None:
        return now.band != "act"
    return _terms(was) | {"rule": None} != _terms(now) | {"rule": None}


def _place(one: Action) -> dict[str, Json]:
    row = {"thread": one.thread, "seq": one.seq}
    return {"time": one.time, **row, "request": one.request, "name": one.name}


def _summary(policy: Policy, played: Sequence[tuple[Action, Match | None]]) -> dict[str, Json]:
    judged = [(one, rule) for one, rule in played if rule]
    was = Counter(_band(one.rule) for one, _ in judged)
    now = Counter(_band(rule) for _, rule in judged)
    by_rule: Counter[tuple[str | None, str, str | None]]
    by_rule = Counter(dict.fromkeys(((rule.name, rule.band, None) for rule in policy.rules), 0))
    by_rule.update((rule.name, rule.band, rule.why) for _, rule in judged)
    kinds = {(one.name, rule.name): rule for one, rule in judged}
    misses = (explain.misspelt(policy.rules, name, rule) for (name, _), rule in kinds.items())
    first, last = (played[0][0].time, played[-1][0].time) if played else (None, None)
    days = _days(first, last)
    asked = ((one.time, rule) for one, _ in judged for rule in one.asked)
    return {
        "first": first,
        "last": last,
        "days": days,
        "actions": len(played),
        "tool_calls": sum(one.rule is None for one, _ in played),
        "bands": {band: now[band] for band in BANDS},
        "recorded": {band: was[band] for band in (*BANDS, UNGATED)},
        "rules": [
            {"rule": name, "band": band, "why": why, "actions": number}
            for (name, band, why), number in by_rule.items()
        ],
        "signatures": _workload(((one.time, rule) for one, rule in judged), days),
        "recorded_signatures": _workload(asked, days),
        "changed": [
            {**_place(one), "was": _terms(one.rule), "now": _terms(rule)}
            for one, rule in judged
            if _changes(one.rule, rule)
        ],
        "not_judged": [
            {**_place(one), "needs": one.proposed.unknown} for one, rule in played if not rule
        ],
        "warnings": list(dict.fromkeys(message for each in misses for message in each)),
    }


def _days(first: str | None, last: str | None) -> int:
    """The dates in UTC from the first to the last, both included."""
    if not (first and last):
        return 1
    return (date.fromisoformat(last[:10]) - date.fromisoformat(first[:10])).days + 1


def _workload(rules: Iterable[tuple[str, Match]], days: int) -> dict[str, Json]:
    by_day: Counter[str] = Counter()
    for time, rule in rules:
        by_day[time[:10]] += _signatures(rule)
    [(day, most)] = (+by_day).most_common(1) or [("", 0)]
    total = by_day.total()
    busiest = {"busiest_day": day or None, "on_busiest_day": most}
    return {"total": total, "per_day": round(total / days, 2), **busiest}
