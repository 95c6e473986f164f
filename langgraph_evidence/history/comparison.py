"""Setting the lines of a payment file against the actions that passed a gate.

Lines and actions with equal fields cannot be told apart, so they are counted against each other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from langgraph_evidence.history import recorded_payments
from langgraph_evidence.history.payment_file import Values
from langgraph_evidence.history.recorded_payments import Action, Asked, Period, Texts, values_of
from langgraph_evidence.record.canonical import Json

DIFFERENCES = ("paid_without_pass", "passed_not_paid", "paid_twice", "in_doubt")
MAX_RELATED = 5


@dataclass
class _Group:
    """The lines and the actions that have the same fields."""

    lines: list[int] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    other_attempt: bool = False
    """A line has the fields of an attempt that is not the one that counts."""


class Comparison:
    def __init__(
        self,
        paths: Sequence[str],
        money: Collection[int],
        asked: Sequence[Asked],
        period: Period,
        lines: Mapping[int, Values],
    ) -> None:
        self.paths, self.money, self.period = paths, money, period
        self.actions = list(recorded_payments.actions(asked, money, period))
        self.groups: defaultdict[Values, _Group] = defaultdict(_Group)
        for line, values in lines.items():
            self.groups[values].lines.append(line)
        for action in self.actions:
            self.groups[action.values].actions.append(action)
        self.maybe_erased: set[Values] = set()
        self._claim_for_other_attempts()
        self._claim_for_unreadable()

        # Where to point a reader from a line with no pass, and from a pass with no line.
        self.same: defaultdict[Values, list[Asked]] = defaultdict(list)
        self.near: defaultdict[Values, list[Asked]] = defaultdict(list)
        self.near_lines: defaultdict[Values, list[int]] = defaultdict(list)
        for one in reversed(asked):
            self.near[self._reference(values_of(one.texts, money))].append(one)
            for texts in filter(None, (one.texts, one.proposed)):
                self.same[values_of(texts, money)].append(one)
        for values in self._unclaimed():
            self.near_lines[self._reference(values)] += self.groups[values].lines

    def _unclaimed(self) -> list[Values]:
        return [values for values, group in self.groups.items() if not group.actions]

    def _claim_for_other_attempts(self) -> None:
        """After a correction, the attempts of one action can differ in their fields."""
        for action in self.actions:
            for one in action.requests:
                values = values_of(one.texts, self.money)
                if one.let_through and values in self.groups and not self.groups[values].actions:
                    self.groups[action.values].lines += self.groups.pop(values).lines
                    self.groups[action.values].other_attempt = True

    def _claim_for_unreadable(self) -> None:
        """Actions with an erased field take the lines that fit the rest, unless too many do."""
        gaps = {tuple(value is None for value in one) for one in self.groups if None in one}
        for gap in sorted(gaps):
            fitting: defaultdict[Values, list[Values]] = defaultdict(list)
            for values in self._unclaimed():
                rest = tuple(None if gone else one for gone, one in zip(gap, values, strict=True))
                if rest in self.groups:
                    fitting[rest].append(values)
            for rest, found in fitting.items():
                self.maybe_erased.update(found)
                group, lines = self.groups[rest], sum(len(self.groups[one].lines) for one in found)
                if not all(gap) and lines <= len(group.actions):
                    group.lines += (line for one in found for line in self.groups.pop(one).lines)

    def _reference(self, values: Values) -> Values:
        """The fields that are no amounts, without the zeros that a spreadsheet drops."""
        texts = (value for at, value in enumerate(values) if at not in self.money)
        return tuple(text.lstrip("0") if isinstance(text, str) else text for text in texts)

    def entries(self, cells: Mapping[int, Texts]) -> dict[str, list[Json]]:
        """The entries by kind. `cells` has each line's fields as the file spells them."""
        found: dict[str, list[Json]] = {
            kind: [] for kind in ("matched", *DIFFERENCES, "ran_without_consent")
        }
        for values, group in self.groups.items():
            spelt = group.actions[0].texts if group.actions else cells[group.lines[0]]
            requests = [self._request(one) for action in group.actions for one in action.requests]
            about = {"fields": self._named(spelt), "lines": sorted(group.lines)}
            for kind, count, own in self._judge(values, group):
                counts = {"count": count, "actions": len(group.actions)}
                found[kind].append({**about, **counts, "requests": requests, **own})
        return found

    def _judge(self, values: Values, group: _Group) -> Iterator[tuple[str, int, dict[str, Json]]]:
        """Each kind of entry that the group needs, with its count and its own keys."""
        paid, passed = len(group.lines), len(group.actions)
        ran, reference = sum(action.ran for action in group.actions), self._reference(values)
        if not passed:
            near = self.near[reference][:MAX_RELATED] if any(reference) else []
            both = {one.item["request"]: one for one in self.same[values][:MAX_RELATED] + near}
            related = list(map(self._request, both.values()))[:MAX_RELATED]
            erased = values in self.maybe_erased
            yield "paid_without_pass", paid, {"related": related, "maybe_erased": erased}
        elif None in values:
            yield "in_doubt", passed, {"why": "unreadable"}
        elif ran == passed == paid and (why := self._misleading(values, group)):
            yield "in_doubt", passed, {"why": why}
        else:
            if paid and ran:
                yield "matched", min(paid, ran), {}
            if paid < ran:
                lines = self.near_lines[reference][:MAX_RELATED] if any(reference) else []
                yield "passed_not_paid", ran - paid, {"related_lines": lines}
            if paid > passed:
                yield "paid_twice", paid - passed, {}
            if ran < passed:
                yield "in_doubt", passed - ran, {"why": "no_end"}
        if unwanted := sum(any(map(_without_consent, one.requests)) for one in group.actions):
            yield "ran_without_consent", unwanted, {}

    def _misleading(self, values: Values, group: _Group) -> str | None:
        """Why equal counts may prove nothing. A lookup's pass must not stand in for a payment's."""
        if len({one.item["name"] for one in self.same[values]}) > 1:
            return "several_gates"
        if any(one.passed_outside(self.period) for each in group.actions for one in each.requests):
            return "other_period"
        return "other_attempt" if group.other_attempt else None

    def _named(self, texts: Texts) -> dict[str, str | None]:
        return dict(zip(self.paths, texts, strict=True))

    def _request(self, asked: Asked) -> dict[str, Json]:
        return asked.item | {
            "fields": self._named(asked.texts),
            "before_correction": asked.proposed and self._named(asked.proposed),
            "outside_period": asked.let_through and not asked.passed_in(self.period),
        }


def _without_consent(asked: Asked) -> bool:
    """A review said no afterwards, or `observe` let through what a rule would have stopped."""
    item = asked.item
    objected = item["verdict"] in ("reject", "request_changes")
    return asked.let_through and (objected or item["observed"] in ("halt", "deny"))
