"""One person's inbox: which requests it has, in which queues, and in what order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from math import ceil
from weakref import WeakKeyDictionary

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Path, walk
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.where import (
    Containing,
    Where,
    fields_at,
    fold,
    text_of,
    without_marks,
)
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.unproven import plain
from langgraph_evidence.requests import overview
from langgraph_evidence.requests.batches import Key, Loaded, Reader
from langgraph_evidence.requests.eligibility import roles_of
from langgraph_evidence.requests.overview import Overview, Summary, Unreadable
from langgraph_evidence.store import waiting
from langgraph_evidence.store.session import Session

QUEUES = ("waiting", "attention", "signed", "review", "decided")
CanSee = Callable[[Case], bool] | None
"""None for a reader who may see everything."""
_FACETS: Mapping[str, Callable[[Summary], Iterable[str]]] = {
    "name": lambda one: [one.case.header.name],
    "rule": lambda one: [rule.name for rule in one.case.rules if rule.name],
    "role": lambda one: one.eligibility.roles,
    "scope": lambda one: [f"{k}={text_of(v)}" for k, v in (one.case.header.scope or {}).items()],
}
"""What an inbox can be filtered by, and a request's values for it."""
_texts: WeakKeyDictionary[Summary, str] = WeakKeyDictionary()
"""What a search looks through. An erasure replaces the summary, and its text goes with it."""


@dataclass(frozen=True)
class View:
    person: str | None = None
    everyone: bool = False
    """Also what is not this person's to deal with. It goes without saying if there is no person."""
    search: str = ""
    filters: Mapping[str, str] = field(default_factory=dict)
    """By `name`, `rule`, `role` or `scope`."""


@dataclass(frozen=True)
class Queue:
    matching: Sequence[Summary]
    unfiltered: Sequence[Summary]
    page: int
    pages: int
    on_page: Sequence[Summary]


@dataclass(frozen=True)
class Inbox:
    queues: Mapping[str, Queue]
    unreadable: Sequence[Unreadable]
    complete: bool
    search_advice: str | None
    """Why a search that looks like a condition was taken as plain text."""

    @property
    def state(self) -> object:
        """It differs whenever the page would, and depends on nothing that is hidden."""
        return [self.complete, [one.key for one in self.unreadable]] + [
            (len(queue.matching), len(queue.unfiltered), [*map(_state, queue.on_page)])
            for queue in self.queues.values()
        ]

    def choices(self) -> dict[str, list[str]]:
        """For each filter, the values that some request in this inbox has."""
        each = [one for queue in self.queues.values() for one in queue.unfiltered]
        alike = {one.terms: one for one in each if not one.damaged}.values()
        return {name: sorted({v for one in alike for v in of(one)}) for name, of in _FACETS.items()}


def _state(one: Summary) -> object:
    eligibility = one.eligibility
    stands = eligibility.obstacle_for_all, len(eligibility.roles), one.damaged, one.stuck
    return one.key, len(one.case.rows), len(eligibility.signers), stands


def arranged(
    session: Session,
    view: View,
    can_see: CanSee,
    pages: Mapping[str, int],
    size: int,
    polling: bool = False,
) -> Inbox:
    """Nothing in it is to be shown as it is: `queues.cards` reads a page's requests afresh."""
    search = _Search(view.search) if view.search.strip() else None
    everything = overview.current(session, polling)
    queues = {}
    for name, listed in _by_queue(everything, view, session.policy, can_see).items():
        matching = listed
        for facet, wanted in view.filters.items():
            matching = [one for one in matching if wanted in _FACETS[facet](one)]
        matching = search.among(session, matching) if search else matching
        # Pages vanish as requests are decided. Whoever is on one gets the last that is left.
        last = ceil(len(matching) / size) or 1
        page = min(pages.get(name, 1), last)
        queues[name] = Queue(matching, listed, page, last, matching[(page - 1) * size :][:size])
    unreadable = everything.unreadable
    if can_see:  # A request whose scope cannot be read could be anyone's, so it is nobody's.
        unreadable = [one for one in unreadable if one.opened and can_see(one.opened)]
    return Inbox(queues, unreadable, everything.complete, search.advice if search else None)


def _by_queue(
    everything: Overview, view: View, policy: Policy | None, can_see: CanSee
) -> dict[str, list[Summary]]:
    summaries, person = everything.summaries, None if view.everyone else view.person
    visible: set[int] | None = None
    if can_see:
        seen = (group for group in everything.by_audience if can_see(summaries[group[0]].case))
        visible = set(chain.from_iterable(seen))
    positions: defaultdict[str | None, list[int]] = defaultdict(list)
    involved = set(everything.by_person.get(person, ()) if person else ())
    for group in everything.by_terms:
        others = group if visible is None else visible.intersection(group)
        if others := [at for at in others if at not in involved] if involved else list(others):
            positions[_queue_for(summaries[others[0]], person, policy)] += others
    for at in involved if visible is None else involved & visible:
        positions[_queue_for(summaries[at], person, policy)].append(at)
    found = {name: [summaries[at] for at in sorted(positions[name])] for name in QUEUES}
    # An action that may have run must not be buried under many that merely expired.
    found["attention"].sort(key=lambda one: bool(one.stuck and one.stuck[0] == "expired"))
    return found


def _queue_for(one: Summary, person: str | None, policy: Policy | None) -> str | None:
    """Where the request stands in this person's own inbox, if it is there, or in everyone's."""
    if person is None:
        return one.queue
    eligibility = one.eligibility
    if one.queue in ("waiting", "review"):
        return {None: one.queue, "signed": "signed"}.get(eligibility.obstacle(person, policy))
    if person in eligibility.signers or person in eligibility.asked_by:
        return one.queue
    if not roles_of(policy, person).isdisjoint(eligibility.roles):
        return one.queue
    # Trouble with a request whose roles nobody holds any more is every approver's.
    people = policy.approvers if policy else {}
    held = any(role in eligibility.roles for each in people.values() for role in each.roles)
    return one.queue if one.queue == "attention" and person in people and not held else None


class _Search:
    """A text in a value of the action, in its thread, name or scope, or at the start of its id.
    Or a condition on the action's fields, such as `amount>500`."""

    def __init__(self, typed: str) -> None:
        self.text, self.where, self.advice = Containing.parse(typed).text, None, None
        if any(sign in typed for sign in "<>="):
            self.advice = (
                "This was searched for as plain text. To compare a field, write one condition "
                "with a plain number, like amount>1234.50"
            )
            with suppress(EvidenceError):
                self.where, self.advice = Where.parse(typed), None
        # Thousands of actions have the same few paths, and matching one is the slow part.
        path = self.where.path if self.where else ""
        self._is_tested = cache(lambda place: any(fields_at(path, [(place, True)])))

    def among(self, session: Session, summaries: Sequence[Summary]) -> list[Summary]:
        long = _long_actions(session, [one.key for one in summaries if one.fields is None], self)
        return [one for one in summaries if one.key in long or self._finds(one)]

    def _finds(self, one: Summary) -> bool:
        if (text := _texts.get(one)) is None:
            header = one.case.header
            parts = [header.name, header.thread, *(header.scope or {}).values()]
            text = _texts[one] = _text([*parts, *(leaf for _, leaf in one.fields or ())])
        if self.text in text or (len(self.text) >= 8 and one.key[1].startswith(self.text)):
            return True
        return self._meets(one.fields or ())

    def _meets(self, fields: Sequence[tuple[Path, Json]]) -> bool:
        if not self.where:
            return False
        return self.where.holds([field for field in fields if self._is_tested(field[0])])

    def finds_in(self, fields: Sequence[tuple[Path, Json]]) -> bool:
        return Containing(self.text).holds(fields) or self._meets(fields)


def _text(leaves: Iterable[Json]) -> str:
    """As `Containing` reads them, with a separator that nobody types."""
    return fold("\0".join(without_marks(text_of(plain(leaf))) for leaf in leaves))


def _long_actions(session: Session, keys: Sequence[Key], search: _Search) -> set[Key]:
    reader, found = Reader(session.cipher, session.policy, timestamp()), set()
    for start in range(0, len(keys), waiting.BATCH):
        for key, one in session.read(reader.load(keys[start : start + waiting.BATCH])).items():
            action = one.facts.request.marked["action"] if isinstance(one, Loaded) else None
            if action is not None and search.finds_in(list(walk(action, ("action",)))):
                found.add(key)
    return found
