"""Finding notices. A request's rows are read again only when it has changed or a time has come."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Iterator
from math import inf

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import later, timestamp
from langgraph_evidence.requests import due, notices
from langgraph_evidence.requests.notices import Notice
from langgraph_evidence.runs.plan import drive
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.store import notices as index
from langgraph_evidence.store import requests
from langgraph_evidence.store.notices import Key
from langgraph_evidence.store.ops import Op, T

SWEEP_SECONDS = 10.0
"""How often to look for what needs attention, and for any change that the pulse did not show."""
_LATE_SECONDS = 60  # A request can commit after a later one, or come from a slow clock.
_SELDOM_SECONDS = 600  # For what is costly or futile: all of history, or a damaged request.
_PAGE = 50  # Gates may share the connection, so each read is short.
logger = logging.getLogger("langgraph_evidence.worker")


def read(writer: Writer, op: Op[T]) -> T:
    return drive(writer.ask(writer.session.log.read(op)))


class Lookout:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._session = writer, writer.session
        self._policy, self._swept, self._swept_all = self._session.policy, -inf, -inf
        self._pulse: object = None
        self._listed: dict[Key, str] = {}
        self._listed_at = ""
        self._to_read: dict[Key, str] = {}
        """With the time from which to read each."""

    def look(self, thorough: bool) -> Iterator[list[Notice]]:
        """The notices of what has changed, a few at a time, whether or not they have been sent."""
        if self._policy != self._session.policy:
            self._policy = self._session.policy
            self._to_read |= dict.fromkeys(self._listed, "")
        thorough |= time.monotonic() > self._swept_all + _SELDOM_SECONDS
        sweep = thorough or time.monotonic() > self._swept + SWEEP_SECONDS
        pulse = read(self._writer, index.pulse())
        if sweep or pulse != self._pulse:
            self._list()
            self._pulse = pulse
        now = timestamp()
        while keys := [key for key, since in self._to_read.items() if since <= now]:
            random.shuffle(keys)  # So that workers with one backlog seldom send the same notice.
            for start in range(0, len(keys), _PAGE):
                yield self._read(keys[start : start + _PAGE])
        if sweep:
            since = "" if thorough else later(now, -notices.NEWS_SECONDS)
            for thread in read(self._writer, due.candidates(None, True, since)):
                yield self._troubles(thread)
            self._swept = time.monotonic()
            self._swept_all = self._swept if thorough else self._swept_all

    def _list(self) -> None:
        now = timestamp()
        if not self._listed_at:
            ended = read(self._writer, index.ended_since(later(now, -notices.NEWS_SECONDS)))
            self._to_read |= dict.fromkeys(ended, "")
        since = later(self._listed_at or now, -_LATE_SECONDS)
        listed = read(self._writer, index.open_or_made_since(since))
        self._to_read |= {key: "" for key, _ in listed.items() ^ self._listed.items()}
        self._listed, self._listed_at = listed, now

    def _read(self, keys: list[Key]) -> list[Notice]:
        try:
            found, again = read(self._writer, self._outlooks(keys))
        except EvidenceError as error:  # One damaged request must not hide the others.
            if len(keys) > 1:
                return [notice for key in keys for notice in self._read([key])]
            logger.error("nobody can be told about request %s: %s", keys[0][1], describe(error))
            found, again = [], {keys[0]: later(timestamp(), _SELDOM_SECONDS)}
        for key in keys:
            del self._to_read[key]
        self._to_read |= again
        return found

    def _outlooks(self, keys: list[Key]) -> Op[tuple[list[Notice], dict[Key, str]]]:
        found, again = [], {}
        for case in (yield from requests.cases(None, [id for _, id in keys])):
            outlook = yield from notices.outlook(self._session.log, self._policy, case)
            found += outlook.notices
            if outlook.changes:
                again[case.opened.thread, case.id] = outlook.changes
            # A request in doubt keeps its status when it is replaced, so no listing shows that.
            if case.opened.replaces and case.status == "waiting":
                for old in (yield from requests.cases(case.opened.thread, [case.opened.replaces])):
                    found += (yield from notices.outlook(self._session.log, self._policy, old))[0]
        return found, again

    def _troubles(self, thread: str) -> list[Notice]:
        try:
            return read(self._writer, notices.troubles(self._session.log, self._policy, thread))
        except EvidenceError as error:
            logger.error("nobody can be told about thread %r: %s", thread, describe(error))
            return []
