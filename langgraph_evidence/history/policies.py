"""Which policy was in force when, and what changed between two.

No row records that a policy was deployed. A row only names the policy under which it was written,
so all that is known are those moments, by the clocks of the processes that wrote them.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.record import kinds, times
from langgraph_evidence.record.canonical import Json, canonical, parse
from langgraph_evidence.store import read
from langgraph_evidence.store.session import Session

_BY_THE_APPLICATION = (kinds.Run.KIND, kinds.Request.KIND, kinds.Pass.KIND)
# An approver's tool has a policy of its own, or else takes the thread's last, however old.
_ABOUT_SIGNATURES = (kinds.Receipt.KIND, kinds.Decision.KIND, kinds.Reopened.KIND)
_DIGEST = re.compile(r"[0-9a-f]{6,64}")
_NONE = ""


class _Use(NamedTuple):
    time: str
    policy: str
    """Its digest, or `_NONE` for a run without a policy."""


class _History:
    def __init__(self, session: Session) -> None:
        self.session, self.uses = session, list[_Use]()
        self.first_named: dict[str, str] = {}
        self.counts = Counter[tuple[str, str]]()
        with lookup.readable():
            for row in session.rows_everywhere((*_BY_THE_APPLICATION, *_ABOUT_SIGNATURES)):
                digest = str(row.policy or _NONE)
                if row.kind in _BY_THE_APPLICATION:
                    self.uses.append(_Use(row.time, digest))
                if digest != _NONE:
                    self.first_named[digest] = min(self.first_named.get(digest, "~"), row.time)
                    self.counts[digest, row.kind] += 1
        self.uses.sort()
        self.periods: dict[str, list[dict[str, Json]]] = {}
        before: dict[str, Json] = {}
        for digest, group in groupby(self.uses, lambda use: use.policy):
            named = [use.time for use in group]
            before.update(until=named[0], then=digest or None)
            before = {"first": named[0], "last": named[-1], "until": None, "then": None}
            self.periods.setdefault(digest, []).append(before)

    def item(self, digest: str) -> dict[str, Json]:
        periods, content = self.periods.get(digest, []), None
        with suppress(EvidenceError), lookup.readable():
            content = parse(self.session.read(read.policy(digest)).document)
        return {
            "digest": digest,
            "first": periods[0]["first"] if periods else None,
            "last": periods[-1]["last"] if periods else None,
            "periods": periods,
            "requests": self.counts[digest, kinds.Request.KIND],
            "signatures": self.counts[digest, kinds.Receipt.KIND],
            "content": content,
        }

    def at(self, when: times.When) -> dict[str, Json]:
        found: dict[str, Json] = dict.fromkeys(("at", "policy", "before", "after"))
        if isinstance(when, str) and _DIGEST.fullmatch(prefix := when.strip().lower()):
            known = [digest for digest in self.first_named if digest.startswith(prefix)]
            hint = "`policies` lists them, and a date is written like 2026-03-31"
            digest = lookup.unique(known, "policy", prefix, hint)
            return found | {"policy": self.item(digest), "others": []}
        try:
            start, end = times.parse(when), times.parse(when, end=True)
        except EvidenceError as error:
            raise EvidenceError(f"{error}. Six characters of a digest work too") from None
        cut = bisect_right(self.uses, end, key=lambda use: use.time)
        for side, use in (("before", self.uses[:cut][-1:]), ("after", self.uses[cut : cut + 1])):
            found[side] = {"time": use[0].time, "policy": use[0].policy or None} if use else None
        own = self.uses[cut - 1].policy if cut else _NONE
        # A day is a span, and what was in force as it began counts as well.
        begun = max(bisect_left(self.uses, start, key=lambda use: use.time) - 1, 0)
        near = {use.policy for use in self.uses[:cut]} & {use.policy for use in self.uses[begun:]}
        others = [digest for digest in self.periods if digest in near - {own, _NONE}]
        return found | {"at": end, "policy": self.item(own) if own else None, "others": others}


def listed(session: Session) -> list[dict[str, Json]]:
    """In the order in which rows first named them. A policy that no row names is no evidence."""
    history = _History(session)
    return [*map(history.item, sorted(history.first_named, key=history.first_named.__getitem__))]


def at(session: Session, when: times.When) -> dict[str, Json]:
    return _History(session).at(when)


def diff(session: Session, before: times.When, after: times.When) -> dict[str, Json]:
    history = _History(session)
    sides = {"before": history.at(before), "after": history.at(after)}
    for side in sides.values():
        if (policy := side["policy"]) is None:
            time = times.shown(side["at"])
            raise EvidenceError(f"the log shows no policy in force at {time}; see `policies`")
        if policy["content"] is None:
            session.read(read.policy(policy["digest"]))  # This raises, and says why.
    old, new = (_comparable(side["policy"]["content"]) for side in sides.values())
    changes = list(_changes(old, new, []))
    # The first matching rule wins, so a rule's place matters as much as its terms.
    if (orders := [[*old["rules"]], [*new["rules"]]])[0] != orders[1]:
        changes.append({"path": ["order"], "before": orders[0], "after": orders[1]})
    return {**sides, "changes": changes}


def _comparable(content: Json) -> Json:
    """With its rules by name, and the defaults that a logged policy leaves out."""
    rules = {}
    for rule in content["rules"]:
        usual = {"quorum": 1} if rule["band"] in ("halt", "review") else {}
        rules[rule["name"]] = usual | {key: part for key, part in rule.items() if key != "name"}
    return {"observe": False} | content | {"rules": rules}


def _changes(old: Json, new: Json, path: list[str]) -> Iterator[dict[str, Json]]:
    """As for a state's diff, but a list is compared whole: its items have no places to compare."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if canonical(old) != canonical(new):
            yield {"path": path, "before": old, "after": new}
        return
    for key in old | new:
        if key in old and key in new:
            yield from _changes(old[key], new[key], [*path, key])
        else:
            side, source = ("before", old) if key in old else ("after", new)
            yield {"path": [*path, key], side: source[key]}
