"""Going on with one thread, and recording it when that fails."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from math import inf
from typing import Any, Protocol

from langgraph_evidence.approval.case import Case
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.requests import due
from langgraph_evidence.runs.plan import Plan
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.store import metrics

REST_SECONDS, LONG_REST_SECONDS = 1.0, 10.0
NOT_RESUMED = object()
_BECAUSE = {
    "expired": "has expired",
    "rule_changed": "is under a rule that has changed",
    "in_doubt": "is in doubt",
    "cut_short": "was answered in a run that did not end",
}
_NOT_REACHED = "the run did not come back to this request's gate"
_OTHER_POLICY = "the run kept the request under its old rule; give it the worker's policy"
logger = logging.getLogger("langgraph_evidence.worker")


class Runner(Protocol):
    writer: Writer
    holders: Sequence[Any]
    """The savers, or what else has a `policy` that is to follow the policy file."""

    def check(self) -> Plan[None]:
        """Raise if it is set up so that it can resume nothing."""

    def resume(self, cases: Sequence[Case]) -> Plan[Any]:
        """Go on with these requests of one thread. `NOT_RESUMED` if they are not its to resume."""


@dataclass
class Threads:
    writer: Writer
    runner: Runner
    _policy: object = None
    _replaced: set[object] = field(default_factory=set)
    """Each rule that was replaced in a thread under `_policy`. Workers with different policies
    must not take turns at that for ever."""

    def go_on(self, thread: str) -> Plan[tuple[Any, float]]:
        """What the run returned or `NOT_RESUMED`, and the seconds until the next look.

        It raises nothing for one thread's trouble.
        """
        try:
            return (yield from self._go_on(thread))
        except Exception as error:  # The database cannot be reached, or the thread is damaged.
            logger.error("thread %r cannot be resumed: %s", thread, describe(error))
            return NOT_RESUMED, LONG_REST_SECONDS

    def _due(self, thread: str) -> Plan[list[due.Due] | None]:
        log, policy = self.writer.session.log, self.writer.session.policy
        if policy != self._policy:
            self._policy, self._replaced = policy, set()
        found = yield from self.writer.ask(log.read(due.in_thread(log, policy, thread)))
        return found and [
            each
            for each in found
            if each.why != "left"
            if each.why != "rule_changed" or _rule_of(each.case) not in self._replaced
        ]

    def _go_on(self, thread: str) -> Plan[tuple[Any, float]]:
        if not (found := (yield from self._due(thread))):
            return NOT_RESUMED, REST_SECONDS if found is None else inf
        if (wait := _seconds_until(min(each.not_before for each in found))) > 0:
            return NOT_RESUMED, wait
        cases = [each.case for each in found]
        try:
            result = yield from self.runner.resume(cases)
        except (Exception, SystemExit) as error:
            code = error.code if isinstance(error, ReceiptRefused) else None
            # Another run got there first, unless the requests are due just as before.
            if code == "busy" or (code and not (yield from self._stuck(found))):
                logger.debug("another run was first in thread %r: %s", thread, code)
            else:
                yield from self._failed(cases, describe(error))
            return NOT_RESUMED, REST_SECONDS
        if result is NOT_RESUMED:
            return result, LONG_REST_SECONDS
        # A run that never reaches the gate would otherwise be repeated at every poll.
        if stuck := (yield from self._stuck(found)):
            why = _OTHER_POLICY if stuck[0].why == "rule_changed" else _NOT_REACHED
            yield from self._failed([each.case for each in stuck], why)
            return result, REST_SECONDS
        self._replaced.update(_rule_of(each.case) for each in found if each.why == "rule_changed")
        metrics.resumed(found[0].why)
        logger.info("resumed thread %r: %s", thread, "; ".join(map(_reason, found)))
        return result, inf

    def _stuck(self, before: Sequence[due.Due]) -> Plan[list[due.Due]]:
        now = yield from self._due(before[0].case.opened.thread)
        known = {(each.case.id, each.why) for each in before}
        return [each for each in now or () if (each.case.id, each.why) in known]

    def _failed(self, cases: Sequence[Case], why: str) -> Plan[None]:
        thread = cases[0].opened.thread
        logger.error("resuming thread %r failed: %s", thread, why)
        metrics.resumed("failed")
        for case in cases:
            report = partial(
                due.report, request=case.id, code="failing", message=f"Resuming failed: {why}"
            )
            yield from self.writer.commit(thread, report)


def _seconds_until(time: str) -> float:
    now = timestamp()
    return (datetime.fromisoformat(time or now) - datetime.fromisoformat(now)).total_seconds()


def _reason(found: due.Due) -> str:
    because = _BECAUSE.get(found.why, f"has the verdict {found.case.verdict}")
    return f"request {found.case.id} {because}"


def _rule_of(case: Case) -> object:
    return case.opened.thread, case.opened.place, case.opened.key, case.header.rule
