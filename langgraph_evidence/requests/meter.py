"""The limits on one call of a gate: their totals, read under a lock on each key, and its own share.

A key with many lines has a running total, which moves with the window. So a check reads only the
lines that have left the window since the last one.
"""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal, localcontext

from langgraph_evidence.approval import totals
from langgraph_evidence.approval.conditions import EXACT, spelt
from langgraph_evidence.approval.limit import Limit, Measure
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.record.canonical import Json, canonical, later
from langgraph_evidence.requests import shares
from langgraph_evidence.requests.shares import Series
from langgraph_evidence.store import limits
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.limits import Line
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

MANY = 50
"""From so many lines in a window on, a key gets a running total."""
SHOWN = 5
"""How many of the earlier requests with the same key an approver is shown."""
EVENTS = ("over_limit", "counted")


def series_for(backend: Backend, cipher: Cipher, name: str, locked: bool) -> Op[list[Series]]:
    """The registered measures that count a gate of this name."""
    known = yield from limits.registered(backend, locked)
    counting = (entry for entry in known if shares.measure_of(entry).counts(name))
    return [Series.open(entry, cipher) for entry in counting]


def uncounted(policy: Policy, name: str, known: Sequence[Series]) -> set[Measure]:
    """The policy's measures for this gate whose earlier passes have yet to be counted."""
    ready = {series.measure for series in known if series.entry.ready}
    return {measure for measure in policy.measures if measure.counts(name)} - ready


class Meter:
    """One action against the limits. `key` is its idempotency key."""

    def __init__(
        self,
        known: Sequence[Series],
        policy: Policy,
        name: str,
        action: Json,
        thread: str,
        key: str,
    ) -> None:
        self.candidates = policy.candidates(name, action)
        self._series = {series.measure: series for series in known}
        self._shares = shares.shares_of(self._series, name, action)
        self._lines = {
            measure: self._series[measure].line(share, thread, key, "", "")
            for measure, share in self._shares.items()
        }
        self._own: dict[str, str] = {}
        """By share, when an earlier attempt was counted."""
        self._newest = ""
        self._running: dict[tuple[str, int], tuple[str, Decimal]] = {}
        """By key and window: the sum of the lines since a time."""
        self._seen: dict[str, list[Decimal]] = {}
        self._now = ""

    @property
    def keys(self) -> set[str]:
        return {line.key for line in self._lines.values()}

    def read(self, now: str) -> Op[None]:
        if not self._lines:
            return
        self._now, lines = now, self._lines.values()
        for share, newest, own in (yield from limits.standing([line[:2] for line in lines])):
            self._newest, self._own[share] = max(self._newest, newest or ""), own or ""
        ciphers = {line.key: self._series[measure].cipher for measure, line in self._lines.items()}
        for key, span, since, total in (yield from limits.totals([*ciphers])):
            self._running[key, span] = since, shares.amount_in(ciphers[key], total)
        for rule in (rule for rule in self.candidates if rule.limits):
            seen = self._seen[rule.name or ""] = []
            for limit, measure in zip(rule.limits, rule.measures, strict=True):
                seen.append((yield from self._total(limit, measure)))

    def _total(self, limit: Limit, measure: Measure) -> Op[Decimal]:
        line, since = self._lines[measure], limit.since(self._now)
        place = line.key, limit.window or 0
        old, total = self._running.get(place, ("~", Decimal(0)))
        if old < limit.since(since or self._now):  # More has left the window than can be in it.
            old, total = "~", Decimal(0)
        span = sorted((old, since))
        found = [] if old == since else (yield from limits.amounts(line.key, *span))
        with localcontext(EXACT):
            moved = sum(shares.amount_in(self._series[measure].cipher, text) for text in found)
            total += moved if since < old else -moved
            if place in self._running or len(found) >= MANY:
                self._running[place] = since, total
            return total - Decimal(line.amount) * (self._own[line.share] > since)

    def rule(self, kept: Match | None = None) -> Match:
        return totals.choose(self.candidates, self._shares, self._seen, kept)

    def exceeded(self, chosen: Match) -> list[tuple[Match, Limit, Decimal]]:
        """The limits that kept the rules before this one from applying."""
        before = self.candidates[: (self.candidates + [chosen]).index(chosen)]  # noqa: RUF005
        return [
            (rule, limit, total)
            for rule in before
            for limit, total in totals.exceeded(rule, self._shares, self._seen)
        ]

    def words(self, chosen: Match) -> list[str]:
        return [
            f"rule {rule.name!r} limits {limit}, which stands at {limit.used(total)}"
            for rule, limit, total in self.exceeded(chosen)
        ]

    def history(self, chosen: Match, request: str) -> Op[list[Json]]:
        """For a new request: why it did not get an earlier rule, and what had used that up."""
        found: dict[str, Json] = {}
        for rule, limit, _ in self.exceeded(chosen):
            line = self._lines[measure := limit.measure(rule.action)]
            for other in (yield from limits.newest(line.key, limit.since(self._now), SHOWN)):
                amount = shares.amount_in(self._series[measure].cipher, other.amount)
                detail = f"{limit.sum} {spelt(amount)}" if limit.sum else "let through"
                if other.share != line.share:
                    found.setdefault(other.request, _event(other, "counted", detail))
        events = sorted(found.values(), key=lambda event: str(event["time"]))[-SHOWN:]
        own = Line("", "", "", "", request, self._now, "")
        return events + [_event(own, "over_limit", text) for text in self.words(chosen)]

    def keep_totals(self, txn: Txn) -> None:
        for measure, line in self._lines.items():
            series = self._series[measure]
            if series.cipher.encrypts and ":" not in series.entry.secret:
                hidden = series.cipher.hide(series.entry.secret)
                txn.execute(limits.set_secret(series.entry.name, hidden))
            for (key, span), (since, total) in self._running.items():
                if key == line.key:
                    txn.execute(
                        limits.put_total(key, span, since, series.cipher.hide(spelt(total)))
                    )

    def count(self, txn: Txn, request: str) -> dict[str, Json]:
        """Add the action to its totals, and return the fields for its `pass` row."""
        if not self._lines:
            return {}
        time = txn.now if txn.now > self._newest else later(self._newest, 0.000001)
        for measure, line in self._lines.items():
            for (key, span), (since, total) in self._running.items():
                if key == line.key:
                    times = (time > since) - (self._own[line.share] > since)
                    added = EXACT.multiply(Decimal(line.amount), times)
                    self._running[key, span] = since, EXACT.add(total, added)
            stored = self._series[measure].stored(line._replace(request=request, time=time))
            txn.execute(limits.put([stored]))
        seen = {name: txn.refer(canonical([*map(spelt, own)])) for name, own in self._seen.items()}
        return {"totals": seen or None, "counted": None if time == txn.now else time}


def _event(line: Line, what: str, detail: str) -> dict[str, str]:
    return {"request": line.request, "what": what, "time": line.time, "detail": detail}
