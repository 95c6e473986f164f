"""What `Ledger.attention` finds in threads' rows, kept current without searching the whole log.

A request gets stuck as it closes, or when a worker reports it. So after one search of the whole
log, it is enough to watch the threads in which that has just happened.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import SKEW, later, timestamp
from langgraph_evidence.requests import due, troubles
from langgraph_evidence.requests.batches import Key
from langgraph_evidence.requests.troubles import Stuck
from langgraph_evidence.store import requests, waiting
from langgraph_evidence.store.session import Session

SEARCH_EVERY = 3600
"""In seconds. A search also finds what watching misses, such as a fork of a finished thread."""
_AT_LEAST = 10
_UNREADABLE = ("failing", "part of its thread cannot be read; run verify")
_NEVER = "~"


class _Finding(NamedTuple):
    """What was found in a thread."""

    stuck: Mapping[str, Stuck]
    suspect: str
    """The request that drew attention to the thread."""
    head: int = 0
    again: str = ""
    """When to look again even if the thread has no new row."""


class Watch:
    """Its owner calls `update` from one thread at a time."""

    def __init__(self) -> None:
        self._findings: dict[str, _Finding] = {}
        self._backlog: list[Key] = []
        self._recent: set[Key] = set()
        self._searched: float | None = None
        self._updated = timestamp()
        self._policy: Policy | None = None
        self.complete = False
        """Whether all that the first search suggested has been looked at."""

    def search_if_due(self, session: Session) -> None:
        """Slow in a large log. It only adds to the backlog, so it may run beside `update`."""
        before, now = self._searched, time.monotonic()
        if before is None or now - before > SEARCH_EVERY:
            self._searched = now
            try:
                self._backlog += session.read(requests.unsettled(None))
            except BaseException:
                self._searched = before
                raise

    def update(
        self, session: Session, closed: Iterable[Key], reported: Collection[Key], seconds: float
    ) -> dict[Key, Stuck]:
        """`closed` are the requests that were open last time, and `reported` the open ones that a
        worker has reported. The backlog gets about so many `seconds`, newest first."""
        now = timestamp()
        since = later(min(self._updated, now), -SKEW)
        recent = set(session.read(waiting.closed_since(since)))
        threads = sorted({thread for thread, _ in (*closed, *(recent - self._recent))})
        for thread, id in (*session.read(requests.unsettled(threads)), *reported):
            self._findings.setdefault(thread, _Finding({}, id))
        self._recent, self._updated = recent, now

        heads = session.read(waiting.heads(list(self._findings)))
        recount, self._policy = session.policy != self._policy, session.policy
        for thread, found in list(self._findings.items()):
            if recount or heads.get(thread, (0,))[0] != found.head or found.again <= now:
                self._examine(session, thread, found.suspect)
        end, done = time.monotonic() + seconds, set(self._findings)
        enough = len(done) + _AT_LEAST
        while self._backlog and (len(done) < enough or time.monotonic() < end):
            if (key := self._backlog.pop())[0] not in done:
                self._examine(session, *key)
                done.add(key[0])
        self.complete |= not self._backlog

        kept = {thread for thread, _ in reported}
        self._findings = {
            thread: found
            for thread, found in self._findings.items()
            if found.stuck or found.again != _NEVER or thread in kept
        }
        each = self._findings.items()
        return {(thread, id): why for thread, found in each for id, why in found.stuck.items()}

    def _examine(self, session: Session, thread: str, suspect: str) -> None:
        began = timestamp()
        head, last = session.read(waiting.heads([thread])).get(thread, (0, ""))
        try:
            stuck = session.read(troubles.stuck_in(session.log, session.policy, thread))
        except EvidenceError:
            stuck = {suspect: _UNREADABLE}
        if stuck is None:  # A run is at work, and may die without writing a row.
            again = ""
        elif str(last) > later(began, -due.QUIET):  # A withdrawn one is stuck only after a while.
            again = later(began, due.QUIET)
        else:
            again = _NEVER
        self._findings[thread] = _Finding(stuck or {}, suspect, head, again)
