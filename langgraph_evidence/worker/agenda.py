"""Which thread a worker looks at next. It only saves reading: what is due comes from the rows."""

from __future__ import annotations

import random
import threading
import time
from math import inf
from typing import NamedTuple

from langgraph_evidence.approval.case import Entry
from langgraph_evidence.record.canonical import later, timestamp
from langgraph_evidence.requests import due
from langgraph_evidence.runs.plan import Plan
from langgraph_evidence.runs.writer import Writer

SWEEP_SECONDS, FULL_SWEEP_SECONDS = 10.0, 600.0
"""How often to look for what no signature announces, a changed rule or a run that died: among
recent requests, and among all."""
Entries = frozenset[Entry]


class _Rest(NamedTuple):
    """A thread is left alone `until` then, unless its requests change or expire."""

    entries: Entries
    seen: str
    until: float

    def covers(self, entries: Entries, now: str) -> bool:
        # An entry is the same before and after its request expires.
        expired = any(each.expires and self.seen < each.expires <= now for each in entries)
        return self.entries >= entries and not expired


class Agenda:
    """Safe to share between threads."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._lock = writer, threading.Lock()
        self._decided: dict[str, Entries] = {}
        """These go first, so that no signature waits while a changed policy is looked into."""
        self._others: dict[str, Entries] = {}
        self._taken: dict[str, _Rest] = {}
        self._resting: dict[str, _Rest] = {}
        self._policy: object = None
        self._swept = self._fully_swept = -inf

    def __len__(self) -> int:
        return len(self._decided) + len(self._others)

    def refresh(self, afresh: bool = False) -> Plan[None]:
        """Read the index. With `afresh`, forget which threads had nothing to be done."""
        policy, clock = self._writer.session.policy, time.monotonic()
        afresh |= policy != self._policy
        full = afresh or clock > self._fully_swept + FULL_SWEEP_SECONDS
        sweep = full or clock > self._swept + SWEEP_SECONDS
        since = "" if full else later(timestamp(), -2 * int(FULL_SWEEP_SECONDS))
        found = yield from self._writer.ask(due.candidates(policy, sweep, since))
        self._policy = policy
        self._swept = clock if sweep else self._swept
        self._fully_swept = clock if full else self._fully_swept
        with self._lock:
            if afresh:
                self._resting.clear()
                # What a look that is under way concludes may rest on the old policy.
                self._taken = {t: rest._replace(until=0) for t, rest in self._taken.items()}
            for thread, rest in list(self._resting.items()):
                if rest.until <= clock:
                    self._others[thread] = self._resting.pop(thread).entries
                elif full and thread not in found:
                    del self._resting[thread]
            self._queue({thread: frozenset(entries) for thread, entries in found.items()})

    def _queue(self, found: dict[str, Entries]) -> None:
        """In an order of this worker's own, so that few workers meet in a thread."""
        self._decided, now = {}, timestamp()
        for thread, entries in random.sample(list(found.items()), len(found)):
            rest = self._resting.get(thread)
            if thread not in self._taken and not (rest and rest.covers(entries, now)):
                decided = any(entry.status == "decided" for entry in entries)
                (self._decided if decided else self._others)[thread] = entries

    def take(self) -> str | None:
        """The next thread, which is nobody else's until it is put back."""
        with self._lock:
            if not (queue := self._decided or self._others):
                return None
            thread, entries = queue.popitem()
            self._others.pop(thread, None)
            self._resting.pop(thread, None)
            self._taken[thread] = _Rest(entries, timestamp(), inf)
            return thread

    def put_back(self, thread: str, seconds: float) -> None:
        """Look at it again after this long, or as soon as its requests change."""
        with self._lock:
            rest = self._taken.pop(thread)
            self._resting[thread] = rest._replace(until=min(rest.until, time.monotonic() + seconds))
