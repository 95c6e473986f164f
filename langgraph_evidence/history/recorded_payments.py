"""The record's side of a reconciliation: which requests are payments, and which are one action."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from langgraph_evidence.approval.request import walk
from langgraph_evidence.approval.show import label, listed
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import decisions, where
from langgraph_evidence.history.payment_file import Values, comparable
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import MISSING
from langgraph_evidence.record.unproven import marked
from langgraph_evidence.requests.fields import WITHHELD
from langgraph_evidence.store.cipher import NO_KEY, NeedsKey
from langgraph_evidence.store.session import Session

Texts = tuple[str | None, ...]
"""The compared fields of an action. None for one that is not there, or that no hash covers."""
Period = tuple[str | None, str | None]

_KEPT = ("request", "thread", "time", "name", "key", "outcome", "passed")
_KEPT_OF_VERDICT = ("verdict", "approvers", "status", "band", "observed")
_GONE = re.compile("|".join(map(re.escape, (ERASED, MISSING, WITHHELD))))


class Asked(NamedTuple):
    """A request."""

    item: dict[str, Json]
    """Part of its item in `Ledger.decisions`."""
    texts: Texts
    proposed: Texts | None
    """The fields before an approver corrected them."""

    @property
    def let_through(self) -> bool:
        """A damaged request is in doubt, and shows no pass."""
        return self.item["outcome"] not in ("not_run", "waiting")

    def passed_in(self, period: Period) -> bool:
        times = self.item["passed"] or [self.item["time"]]
        return self.let_through and any(_within(period, time) for time in times)

    def passed_outside(self, period: Period) -> bool:
        return not all(_within(period, time) for time in self.item["passed"])


def _within(period: Period, time: str) -> bool:
    return (period[0] or "") <= time <= (period[1] or "~")


class Action(NamedTuple):
    """What should be paid once: the requests that share an idempotency key, oldest first."""

    requests: list[Asked]
    texts: Texts
    values: Values
    ran: bool
    """False if each attempt failed or has no recorded end."""


def requests(
    session: Session, paths: Sequence[str], name: str | None
) -> tuple[list[Asked], Counter[str]]:
    """The requests of the gates that pay, oldest first, and the number of the others by gate.

    Without `name`, a gate pays if one of its actions has all the fields, or if each may have had.
    """
    names = [None] if name is None else dict.fromkeys(map(str.strip, name.split(",")))
    found, complete, lacking, seen = list[Asked](), set[str](), set[str](), dict[str, None]()
    for item in (item for each in names for item in _items(session, each)):
        leaves = list(walk(item["action"], ("action",)))
        if all(list(where.fields_at(path, leaves)) for path in paths):
            complete.add(item["name"])
        elif not _lost_fields(item["action"]):
            lacking.add(item["name"])
            seen |= dict.fromkeys(label(path[1:]) for path, _ in leaves if len(seen) < 30)
        kept = {key: item.get(key) for key in (*_KEPT, *_KEPT_OF_VERDICT)}
        item = marked(item)
        proposed = _texts(item["before_correction"], paths) if "before_correction" in item else None
        found.append(Asked(kept, _texts(item["action"], paths), proposed))
    others = lacking - complete
    if others and all(asked.item["name"] in others for asked in found):
        raise EvidenceError(
            f"no action in the record has {listed(map(repr, paths))}. Its actions have fields such "
            f"as {', '.join(seen)[:400]}. Give the record's field first, like --on order=Reference"
        )
    found.sort(key=lambda asked: asked.item["time"])
    left_out = Counter(one.item["name"] for one in found if one.item["name"] in others and not name)
    return [asked for asked in found if asked.item["name"] not in left_out], left_out


def _items(session: Session, name: str | None) -> Iterator[Json]:
    item = None
    for item in decisions.every(session, decisions.Query.checked(name=name)):
        if item["action"] == decisions.ENCRYPTED:
            raise NeedsKey(f"the key is missing or wrong: {NO_KEY}")
        yield item
    if name is not None and item is None:
        raise EvidenceError(f"no request has the name {name[:80]!r}; `decisions` lists them")


def _lost_fields(action: Json) -> bool:
    """Whether a field is gone together with its name."""
    return any(_GONE.search(str(key)) for key in (action if isinstance(action, dict) else [action]))


def _texts(action: Json, paths: Sequence[str]) -> Texts:
    leaves = list(walk(action, ("action",)))
    found = (list(where.fields_at(path, leaves)) for path in paths)
    return tuple(
        where.text_of(one[0]) if len(one) == 1 and one[0] not in (None, ERASED) else None
        for one in found
    )


def values_of(texts: Texts, money: Collection[int]) -> Values:
    """A recorded amount that is no number stays text, and so equals no amount in a file."""
    numbers = {at: where.number((texts[at] or "").strip()) for at in money}
    return tuple(
        (text and comparable(text)) if numbers.get(at) is None else numbers[at]
        for at, text in enumerate(texts)
    )


def actions(asked: Sequence[Asked], money: Collection[int], period: Period) -> Iterator[Action]:
    """Those that passed a gate in the period, with the fields that ran or were last tried."""
    by_key: defaultdict[object, list[Asked]] = defaultdict(list)
    for one in asked:
        by_key[one.item["thread"], one.item["key"] or one.item["request"]].append(one)
    for group in by_key.values():
        if not any(one.passed_in(period) for one in group):
            continue
        passed = [one for one in group if one.let_through]
        # Different actions that ran with one key are no retries, and each counts.
        ran = dict.fromkeys(one.texts for one in passed if one.item["outcome"] == "ran")
        for texts in ran or [passed[-1].texts]:
            yield Action(group, texts, values_of(texts, money), bool(ran))
