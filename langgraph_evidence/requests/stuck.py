"""What `Ledger.attention` finds in threads' rows, kept current without searching the whole log.

A request gets stuck as it closes, or when a worker reports it. So after one search of the whole
log, it is enough to watch the threads in which that has just happened.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import SKEW, later, timestamp
from langgraph_evidence.requests import due, troubles
from langgraph_evidence.requests.batches import Key
from langgraph_evidence.requests.troubles import Stuck
from langgraph_evidence.store import requests, waiting
from langgraph_evidence.store.session import Session

logger = logging.getLogger("langgraph_evidence.console")
SEARCH_EVERY = 3600
"""In seconds. A search also finds what watching misses, such as a fork of a finished thread."""
_RETRY = 60
FIRST_WAIT = 2.0
"""The seconds for which the first update waits for the search, which a small log never needs."""
_AT_LEAST = 10
"""So many threads of the backlog are looked at in each update, however long that takes."""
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
    """Its owner calls it from one thread at a time."""

    def __init__(self) -> None:
        self._findings: dict[str, _Finding] = {}
        self._backlog: list[Key] = []
        self._recent: set[Key] = set()
        self._search: threading.Thread | None = None
        self._next_search, self._searched = float("-inf"), False
        self._patient_until = time.monotonic() + FIRST_WAIT
        self._updated = timestamp()
        self._policy: object = None
        self.complete = False
        """Whether all that the first search suggested has been looked at."""

    def search_if_due(self, session: Session) -> None:
        """A search takes seconds in a large log, so it has a thread of its own."""
        if time.monotonic() >= self._next_search:
            self._next_search = time.monotonic() + SEARCH_EVERY
            self._search = threading.Thread(target=self._fill_backlog, args=[session], daemon=True)
            self._search.start()

    def _fill_backlog(self, session: Session) -> None:
        try:
            suspects = session.read(requests.unsettled(None))
        except Exception:
            logger.exception("the search for stuck requests failed, and will be tried again")
            self._next_search = time.monotonic() + _RETRY
        else:
            self._backlog, self._searched = list(dict(suspects).items()), True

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
        policy = session.policy and (session.policy.digest, session.policy.roster)
        recount, self._policy = policy != self._policy, policy
        for thread, found in list(self._findings.items()):
            if recount or heads.get(thread, (0,))[0] != found.head or found.again <= now:
                self._examine(session, thread, found.suspect)
        if self._search:
            self._search.join(max(self._patient_until - time.monotonic(), 0))
        searched, backlog = self._searched, self._backlog
        end, enough = time.monotonic() + seconds, len(backlog) - _AT_LEAST
        while backlog and (len(backlog) > enough or time.monotonic() < end):
            self._examine(session, *backlog.pop())
        self.complete |= searched and not backlog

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
