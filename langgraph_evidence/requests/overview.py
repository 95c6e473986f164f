"""Every request that is open or stuck, in brief, shared by all the inboxes of a process.

The index suggests which requests there are and which have changed. Each summary is worked out from
rows and signatures, and again after a new row, an erasure, a change of policy or a deadline.
Summaries only sort, count and search: whatever a person is shown is read afresh.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from weakref import WeakKeyDictionary

from langgraph_evidence.approval.case import ANSWERABLE, Case
from langgraph_evidence.approval.request import Path, walk
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json, later, timestamp
from langgraph_evidence.requests import due, troubles
from langgraph_evidence.requests.batches import Key, Loaded, Reader
from langgraph_evidence.requests.eligibility import Eligibility
from langgraph_evidence.requests.stuck import Watch
from langgraph_evidence.requests.troubles import Stuck
from langgraph_evidence.store import read, requests, waiting
from langgraph_evidence.store.log import Log
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session

logger = logging.getLogger("langgraph_evidence.console")
MAX_KEPT = 4000
"""The characters of an action that a summary keeps. A search reads a longer one from the log."""
_RETRY = 60
"""The seconds after which a damaged request is read again, in case it was repaired."""
_MAX_AGE, _AGE_PER_REQUEST = 2.0, 0.001
"""In seconds. Polls share an overview for longer, the more it costs to bring it up to date."""
_BACKLOG_SECONDS = {"first": 0.5, "poll": 0.1, "page": 0.0}


@dataclass(frozen=True, eq=False)
class Summary:
    key: Key
    case: Case
    """As counted under today's policy."""
    eligibility: Eligibility
    fields: Sequence[tuple[Path, Json]] | None
    """The action's, unless they are too long to keep."""
    damaged: bool
    stuck: Stuck | None
    reported: bool
    until: str
    """When the clock alone will change any of this."""

    @cached_property
    def queue(self) -> str | None:
        """`attention`, `waiting`, `review` or `decided`. None if nobody has anything to do."""
        if self.damaged or self.stuck:
            return "attention"
        over = self.eligibility.obstacle_for_all == "expired" or self.case.status not in ANSWERABLE
        return None if over else self.case.status

    @cached_property
    def urgency(self) -> tuple[str, str, int, str]:
        """The nearest deadline first, and then the longest wait."""
        case = self.case
        return case.deadline.time or "~", case.header.created, case.opened.seq, case.id

    @cached_property
    def terms(self) -> str:
        """Equal for requests that stand alike for everyone who has not asked for or signed them."""
        obstacle, roles, eventual = self.eligibility[:3]
        rules = [rule.name for rule in self.case.rules]
        stands = self.queue, self.damaged, obstacle, sorted(roles), sorted(eventual)
        return ascii((stands, rules, self.case.header.name, self.case.header.scope))

    @cached_property
    def people(self) -> set[str]:
        return {*map(str, self.eligibility.asked_by), *map(str, self.eligibility.signers)}

    @cached_property
    def audience(self) -> str:
        """Equal for requests that are visible to the same people: those of one scope and name."""
        header = self.case.header
        return ascii((header.name, header.scope or header.thread))


@dataclass(frozen=True)
class Unreadable:
    key: Key
    why: str
    opened: Case | None
    """From its first row alone, which has the scope, if that much can be read."""
    until: str


@dataclass(frozen=True)
class Overview:
    summaries: Sequence[Summary] = ()
    """The most urgent first."""
    unreadable: Sequence[Unreadable] = ()
    complete: bool = False
    """False while older threads are still being searched for stuck requests."""
    policy: str | None = None
    taken: float = float("-inf")

    # With these, one person's inbox is put together without looking at each request.

    @cached_property
    def by_terms(self) -> Collection[list[int]]:
        """The positions of the summaries, in groups with equal terms."""
        return self._positions(lambda one: [one.terms]).values()

    @cached_property
    def by_audience(self) -> Collection[list[int]]:
        return self._positions(lambda one: [one.audience]).values()

    @cached_property
    def by_person(self) -> Mapping[str, list[int]]:
        """The positions of what each person has asked for or signed."""
        return self._positions(lambda one: one.people)

    def _positions(self, keys_of: Callable[[Summary], Iterable[str]]) -> dict[str, list[int]]:
        found = defaultdict(list)
        for position, one in enumerate(self.summaries):
            for key in keys_of(one):
                found[key].append(position)
        return dict(found)


@dataclass
class _Memory:
    overview: Overview = Overview()
    known: dict[Key, Summary | Unreadable] = field(default_factory=dict)
    versions: Mapping[Key, object] = field(default_factory=dict)
    stuck: Mapping[Key, Stuck] = field(default_factory=dict)
    doubted: set[Key] = field(default_factory=set)
    time: str = ""
    watch: Watch = field(default_factory=Watch)
    lock: threading.Lock = field(default_factory=threading.Lock)


_memories: WeakKeyDictionary[Log, _Memory] = WeakKeyDictionary()


def current(session: Session, polling: bool = False) -> Overview:
    """As of now or, for a page that is `polling`, as of up to two seconds ago."""
    memory = _memories.get(session.log) or _memories.setdefault(session.log, _Memory())
    policy, oldest = _digest(session), time.monotonic()
    if polling:
        oldest -= min(len(memory.known) * _AGE_PER_REQUEST, _MAX_AGE)

    def is_current(overview: Overview) -> bool:
        return overview.policy == policy and overview.taken > oldest

    if is_current(overview := memory.overview):
        return overview
    with memory.lock:
        if not is_current(memory.overview):
            _update(session, memory, "first" if not memory.time else "poll" if polling else "page")
        return memory.overview


def doubt(session: Session, keys: Iterable[Key]) -> None:
    """Have these read again. Tampering adds no row, so only a fresh reading notices it."""
    memory = _memories[session.log]
    with memory.lock:
        memory.doubted.update(keys)
        memory.overview = replace(memory.overview, taken=float("-inf"))


def _digest(session: Session) -> str | None:
    """It also changes when someone is enrolled or revoked."""
    return f"{session.policy.digest} {session.policy.roster}" if session.policy else None


def _update(session: Session, memory: _Memory, occasion: str) -> None:
    taken, now, policy = time.monotonic(), timestamp(), _digest(session)
    memory.watch.search_if_due(session)
    versions, known = session.read(waiting.versions()), memory.known
    recount, rewound = policy != memory.overview.policy, now < memory.time

    def is_outdated(key: Key) -> bool:
        old = known.get(key)
        if old is None or old.until <= now or versions.get(key) != memory.versions.get(key):
            return True
        return recount and (isinstance(old, Unreadable) or bool(old.case.receipts))

    read_again = [key for key in versions if rewound or key in memory.doubted or is_outdated(key)]
    fresh = session.read(_summaries(session, read_again, memory.stuck, now))
    listed = {key: fresh.get(key) or known[key] for key in versions}
    reported = [key for key, one in listed.items() if isinstance(one, Summary) and one.reported]
    closed = memory.versions.keys() - versions.keys() - memory.stuck.keys()
    stuck = memory.watch.update(session, closed, reported, _BACKLOG_SECONDS[occasion])

    # A stuck request may be closed. An erasure must reach its summary too.
    others = [key for key in stuck if key not in versions]
    versions |= session.read(waiting.versions(others))
    listed |= {key: known[key] for key in others if key in known}
    read_again = [key for key in others if key in memory.doubted or is_outdated(key)]
    read_again += [key for key in listed if stuck.get(key) != memory.stuck.get(key)]
    listed |= session.read(_summaries(session, list(set(read_again)), stuck, now))

    summaries = [one for one in listed.values() if isinstance(one, Summary) and one.queue]
    summaries.sort(key=lambda one: one.urgency)
    unreadable = [one for one in listed.values() if isinstance(one, Unreadable)]
    for one in unreadable:  # Under `can_see`, there may be nobody to whom a page can say this.
        if not isinstance(known.get(one.key), Unreadable):
            logger.warning("request %s is left out of the inbox: %s", one.key[1], one.why)
    memory.known, memory.versions, memory.stuck, memory.time = listed, versions, stuck, now
    memory.doubted = set()
    memory.overview = Overview(summaries, unreadable, memory.watch.complete, policy, taken)


def _summaries(
    session: Session, keys: Sequence[Key], stuck: Mapping[Key, Stuck], now: str
) -> Op[dict[Key, Summary | Unreadable]]:
    reader, found = Reader(session.cipher, session.policy, now), dict[Key, Summary | Unreadable]()
    for start in range(0, len(keys), waiting.BATCH):
        for key, loaded in (yield from reader.load(keys[start : start + waiting.BATCH])).items():
            try:
                if isinstance(loaded, EvidenceError):
                    raise loaded
                with requests.well_formed(loaded.facts.case.opened):
                    found[key] = _summary(key, loaded, stuck.get(key), now)
            except EvidenceError as error:
                opened = yield from _as_opened(key)
                found[key] = Unreadable(key, str(error), opened, later(now, _RETRY))
    return found


def _summary(key: Key, loaded: Loaded, stuck: Stuck | None, now: str) -> Summary:
    facts, damaged = loaded.facts, troubles.is_damaged(loaded.facts)
    case, signers = loaded.counted()
    changes = [case.deadline.time, later(now, _RETRY) if damaged else None]
    changes += [later(case.header.created, r.escalate.after) for r in case.rules if r.escalate]
    changes += [later(case.decided.time, due.UNCLAIMED)] if case.decided else []
    fields = [] if damaged else list(walk(facts.request.marked["action"], ("action",)))
    return Summary(
        key,
        case,
        Eligibility.of(case, facts.request, signers, now),
        fields if len(str(fields)) <= MAX_KEPT else None,
        damaged,
        stuck or due.overdue(case, now),
        due.is_reported(case),
        min((change for change in changes if change and change > now), default="~"),
    )


def _as_opened(key: Key) -> Op[Case | None]:
    with suppress(EvidenceError, LookupError, TypeError, ValueError, AttributeError):
        case = Case.of((yield from read.request_rows(*key))[:1])
        if case.header.digest(case.fields) == case.digest:  # Otherwise its scope may be false.
            return case
    return None
