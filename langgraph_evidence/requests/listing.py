"""The requests that wait for a signature, filtered and in pages.

The index and the logged policies suggest where to look. The rows decide what is listed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from uuid import UUID
from weakref import WeakKeyDictionary

import orjson

from langgraph_evidence.approval.case import Case, Entry
from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json, later, timestamp
from langgraph_evidence.requests import inbox
from langgraph_evidence.requests.batches import Reader
from langgraph_evidence.requests.eligibility import Eligibility, roles_of
from langgraph_evidence.store import read, roster, search, waiting
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.log import Log
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.waiting import Place

Item = tuple[Case, dict[str, Json]]
Labels = frozenset[str | tuple[str, str]]
"""A graph's name, and each key of a scope with its value."""
_known: WeakKeyDictionary[Log, dict[str, list[tuple[Place, Labels | None]]]] = WeakKeyDictionary()
"""The index has no labels. They are read from a request's row once, as a row never changes."""
_MAX_KNOWN = 100_000
_WIDER = 24
"""How much further to look, when most of what the index suggests may not belong on the page."""
_ANY_TIME = "~"
_parse_policy = lru_cache(512)(Policy.from_document)  # A search by role reads every logged one.


@dataclass(frozen=True)
class Filter:
    thread: str | None = None
    role: str | None = None
    approver: str | None = None
    graph: str | None = None
    scope: Mapping[str, object] | None = None

    def __post_init__(self) -> None:
        for name in ("thread", "role", "approver", "graph"):
            given = getattr(self, name)
            if given is not None and not (isinstance(given, str) and search.storable(given)):
                raise EvidenceError(f"{name} must be valid text, not {given!r:.80}")
        if self.scope is not None and not (
            isinstance(self.scope, Mapping)
            and all(isinstance(key, str) for key in self.scope)
            and all(isinstance(value, str | int | UUID) for value in self.scope.values())
        ):
            raise EvidenceError('scope must map names to ids, such as {"tenant": "acme"}')

    @cached_property
    def labels(self) -> Labels:
        return _labels(self.graph, self.scope)

    def fits(self, case: Case, now: str) -> bool:
        """All but `approver`, for which the signatures must be counted first."""
        labels = _labels(case.opened.graph, case.header.scope)
        return self.role in (None, *case.roles_at(now)) and self.labels <= labels


def _labels(graph: str | None, scope: Mapping[str, object] | None) -> Labels:
    found = [(key, _as_text(value)) for key, value in (scope or {}).items()]
    return frozenset(found if graph is None else [graph, *found])


def _as_text(value: object) -> str:
    """An id from a URL or a command line is text, so 42 and "42" are the same."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def pending(
    log: Log, policy: Policy | None, only: Filter, last: Entry | None, limit: int | None
) -> Op[list[Item]]:
    """Oldest first. A page is shorter than `limit` only if it is the last."""
    policy = yield from roster.current(policy)
    page, found = _Page(log.cipher, policy, only, timestamp()), list[Item]()
    after = last and Place(last.time, last.seq, last.id, last.thread_id)
    wanted, size = (yield from page.search()), limit and limit * (_WIDER if only.labels else 1)
    step = min(limit or waiting.BATCH, waiting.BATCH)
    while True:
        if only.labels and size is None:
            likely = yield from _labelled(log, only.labels, (yield from waiting.ids(wanted, after)))
        else:
            likely = places = yield from waiting.oldest(wanted, after, size)
            if only.labels:
                likely = yield from _labelled(log, only.labels, [place.id for place in places])
        for start in range(0, len(likely), step):
            found += yield from page.load(likely[start : start + step])
            if limit is not None and len(found) >= limit:
                return found[:limit]
        if size is None or len(places) < size:
            return found
        after, step = places[-1], waiting.BATCH
        size = None if only.labels else max(size * _WIDER, waiting.BATCH)


def _labelled(log: Log, labels: Labels, ids: Sequence[str]) -> Op[list[Place]]:
    """Those of these requests that have the labels, or whose rows cannot be read, in order."""
    if len(known := _known.setdefault(log, {})) > _MAX_KNOWN:
        known = _known[log] = {}
    new = [id for id in ids if id not in known]
    for start in range(0, len(new), read.PAGE):
        loaded = defaultdict(list)
        for place, body in (yield from waiting.opening_rows(new[start : start + read.PAGE])):
            own = None
            with suppress(LookupError, TypeError, ValueError, AttributeError):
                row = orjson.loads(body or "")
                own = _labels(row.get("graph"), row["header"].get("scope"))
            loaded[place.id].append((place, own))
        known.update(loaded)
    return sorted(place for id in ids for place, own in known[id] if own is None or labels <= own)


@dataclass
class _Page:
    cipher: Cipher
    policy: Policy | None
    only: Filter
    now: str

    def search(self) -> Op[waiting.Search]:
        only, rules = self.only, None
        if only.role is not None or only.approver is not None:
            with suppress(EvidenceError):  # A damaged policy narrows nothing.
                logged = [*map(_parse_policy, (yield from read.policies()).values())]
                policies = [self.policy] if self.policy else []
                for one in () if self.policy else logged:
                    policies.append((yield from roster.current(one)))
                own = {role for one in policies for role in roles_of(one, only.approver)}
                rules = _rules_for(own if only.role is None else {only.role}, logged, self.now)
        return waiting.Search(self.now, only.thread, rules)

    def load(self, places: Sequence[Place]) -> Op[list[Item]]:
        """Those of a batch that belong on the page."""
        keys, found = [(place.thread_id, place.id) for place in places], []
        batch = yield from self.reader.load(keys, self._may_belong)
        for key in filter(batch.__contains__, keys):
            with inbox.unless_damaged(key[1]):
                if isinstance(loaded := batch[key], EvidenceError):
                    raise loaded
                case, payload = inbox.counted(*loaded)
                if case.status in ("waiting", "review") and self._can_sign(case, *loaded, payload):
                    found.append((case, payload))
        return found

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.cipher, self.policy, self.now, self.only.approver is not None)

    def _may_belong(self, case: Case) -> bool:
        return not case.expired(self.now) and self.only.fits(case, self.now)

    def _can_sign(self, case: Case, facts: Facts, policy: Policy | None, payload: Json) -> bool:
        if (person := self.only.approver) is None:
            return True
        eligibility = Eligibility.of(case, facts.request, payload["signed_by"], self.now)
        return eligibility.obstacle(person, policy) is None


def _rules_for(roles: set[str], policies: Sequence[Policy], now: str) -> dict[str, str]:
    """Each rule that ever named one of the roles, and how old its request must be for them."""
    found: dict[str, str] = {}
    for rule in (rule for policy in policies for rule in policy.all_rules):
        if roles.intersection(rule.roles) or rule.editable:  # A correction can add any role.
            found[rule.name] = _ANY_TIME
        elif rule.escalate and roles.intersection(rule.escalate.roles):
            found[rule.name] = max(found.get(rule.name, ""), later(now, -rule.escalate.after))
    return found
