"""What a worker does, as plans: finding the threads that are due, and going on with one."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, NamedTuple, Protocol

from langgraph_evidence.approval.case import Case, Entry
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.requests import due
from langgraph_evidence.runs.plan import Plan
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.store import metrics

SWEEP_SECONDS = 10.0
"""How often to look for what no signature announces: a changed rule, or a run that died."""
REST_SECONDS = 1.0
NOT_RESUMED = object()
_OTHERS_TURN = ("busy", "already_used", "withdrawn")
logger = logging.getLogger("langgraph_evidence.worker")


class Runner(Protocol):
    def resume(self, cases: Sequence[Case]) -> Plan[Any]:
        """Go on with these requests of one thread. `NOT_RESUMED` if they are not its to resume."""


class _Rest(NamedTuple):
    """A thread is left alone `until` then, unless its requests or the policy change."""

    entries: frozenset[Entry]
    until: float

    def covers(self, entries: Sequence[Entry], now: float) -> bool:
        # An entry is the same before and after its request expires.
        expired = any(each.expires and each.expires <= timestamp() for each in entries)
        forever = self.until == inf
        return now < self.until and self.entries.issuperset(entries) and not (expired and forever)


@dataclass
class Threads:
    writer: Writer
    runner: Runner
    _resting: dict[str, _Rest] = field(default_factory=dict)
    _swept: float = -inf
    _policy: object = None
    _replaced: set[object] = field(default_factory=set)
    """Each rule that was replaced in a thread. Workers with different policies must not take turns
    at that for ever."""

    def find(self, afresh: bool = False) -> Plan[dict[str, frozenset[Entry]]]:
        """The threads to look at, in an order of this worker's own, so that few collide."""
        session, now = self.writer.session, time.monotonic()
        if session.policy != self._policy:
            self._policy, self._replaced, afresh = session.policy, set(), True
        if thorough := afresh or now > self._swept + SWEEP_SECONDS:
            self._swept = now
        found = yield from self.writer.ask(due.candidates(session.policy, thorough))
        if thorough:
            resting = {} if afresh else self._resting.copy()
            self._resting = {thread: rest for thread, rest in resting.items() if thread in found}
        wanted = [
            (thread, frozenset(entries))
            for thread, entries in found.items()
            if not ((rest := self._resting.get(thread)) and rest.covers(entries, now))
        ]
        return dict(random.sample(wanted, len(wanted)))

    def go_on(self, thread: str, entries: frozenset[Entry]) -> Plan[Any]:
        """What the run returned, or `NOT_RESUMED`. It raises nothing for one thread's trouble."""
        result, rest = NOT_RESUMED, REST_SECONDS
        try:
            result, rest = yield from self._go_on(thread)
        except Exception as error:  # The database cannot be reached, or the thread is damaged.
            logger.error("thread %r cannot be resumed: %s", thread, describe(error))
            rest = SWEEP_SECONDS
        self._resting[thread] = _Rest(entries, time.monotonic() + rest)
        return result

    def _go_on(self, thread: str) -> Plan[tuple[Any, float]]:
        """Also returns the seconds for which to leave the thread alone."""
        log, policy = self.writer.session.log, self.writer.session.policy
        found = yield from self.writer.ask(log.read(due.in_thread(log, policy, thread)))
        if found is None:
            return NOT_RESUMED, REST_SECONDS / 4
        outdated = {_rule_of(each.case) for each in found if each.why == "rule_changed"}
        found = [
            e for e in found if e.why != "rule_changed" or _rule_of(e.case) not in self._replaced
        ]
        if not found:
            return NOT_RESUMED, inf
        if all(timestamp() < due.not_before(each.case) for each in found):
            return NOT_RESUMED, REST_SECONDS
        cases = [each.case for each in found]
        try:
            result = yield from self.runner.resume(cases)
        except Exception as error:
            if isinstance(error, ReceiptRefused) and error.code in _OTHERS_TURN:
                return NOT_RESUMED, REST_SECONDS
            yield from self._failed(cases, describe(error))
            return NOT_RESUMED, REST_SECONDS
        if result is NOT_RESUMED:
            return result, SWEEP_SECONDS
        self._replaced |= outdated
        metrics.resumed(found[0].why)
        # A run that never reaches the gate would otherwise be repeated at every poll.
        still = yield from self.writer.ask(log.read(due.in_thread(log, policy, thread)))
        before = {(each.case.id, each.why) for each in found}
        if stuck := [each.case for each in still or () if (each.case.id, each.why) in before]:
            yield from self._failed(stuck, "the run did not come back to this request's gate")
        return result, 0

    def _failed(self, cases: Sequence[Case], why: str) -> Plan[None]:
        thread, self._swept = cases[0].opened.thread, -inf
        logger.error("resuming thread %r failed: %s", thread, why)
        metrics.resumed("failed")
        for case in cases:
            report = partial(
                due.report, request=case.id, code="failing", message=f"Resuming failed: {why}"
            )
            yield from self.writer.write(thread, report)


def _rule_of(case: Case) -> object:
    return case.opened.thread, case.opened.place, case.opened.key, case.header.rule
