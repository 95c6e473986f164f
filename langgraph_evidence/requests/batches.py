"""Reading many requests in a few queries. One that is damaged does not spoil its batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import ANSWERABLE, Case
from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import Row
from langgraph_evidence.requests import today
from langgraph_evidence.requests.fields import request_from
from langgraph_evidence.store import read, requests, roster, waiting
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op

Key = tuple[str, str]
"""A request's thread and id."""
_DAMAGE = (EvidenceError, LookupError, TypeError, ValueError, AttributeError)


class Loaded(NamedTuple):
    facts: Facts
    policy: Policy | None
    """The one to count its receipts under. It can be None for a request that has none."""

    def counted(self) -> tuple[Case, list[str]]:
        """The case as today's policy decides it, and who has signed it.

        Until a gate has closed it, those are only the people whose signatures still count.
        """
        case, tally = self.facts.case, guard.Tally(None)
        if case.status not in ANSWERABLE:
            return case, list(dict.fromkeys(receipt.approver for receipt in case.receipts))
        if self.policy and case.receipts:
            tally = guard.decide(self.facts, self.policy)
        return case.counted(tally.verdict, tally.signers), list(tally.signers)


def _alone(key: Key) -> Op[Case]:
    with suppress(TypeError):  # One of its rows names its request with something that is no id.
        if case := (yield from requests.case(*key)):
            return case
    raise EvidenceError(f"request {key[1]} is listed, but its rows cannot be read; run verify")


@dataclass
class Reader:
    cipher: Cipher
    policy: Policy | None
    now: str
    always_policy: bool = False
    """Find the logged policy also for a request without receipts."""
    _logged: dict[str, Policy] = field(default_factory=dict)

    def load(
        self, keys: Sequence[Key], wanted: Callable[[Case], bool] = lambda _: True
    ) -> Op[dict[Key, Loaded | EvidenceError]]:
        """Each of at most `waiting.BATCH` requests that is `wanted`, or why it cannot be read."""
        found: dict[Key, Loaded | EvidenceError] = {}
        known, cases, values = {}, [], {}
        with suppress(*_DAMAGE):  # Then each is read alone, to find the damaged one.
            batch = yield from requests.cases(None, [id for _, id in keys])
            known = {(case.opened.thread, case.id): case for case in batch}
        for key in keys:
            try:
                case = known.get(key) or (yield from _alone(key))
                with requests.well_formed(case.opened):
                    cases += [case] * wanted(case)
            except EvidenceError as error:
                found[key] = error
        with suppress(*_DAMAGE):
            values = yield from waiting.fields(self.cipher, cases)
        threads = {case.opened.thread for case in cases if self._needs_policy(case)}
        runs = yield from waiting.last_runs([] if self.policy else list(threads))
        for case in cases:
            key, policy = (case.opened.thread, case.id), self.policy
            try:
                with requests.well_formed(case.opened):
                    if self._needs_policy(case):
                        policy = policy or (yield from self._policy(case, runs.get(key[0])))
                    found[key] = Loaded((yield from self._facts(case, values)), policy)
            except EvidenceError as error:
                found[key] = error
        return found

    def _needs_policy(self, case: Case) -> bool:
        return bool(case.receipts) or self.always_policy

    def _facts(self, case: Case, loaded: Mapping[Key, Value]) -> Op[Facts]:
        values = read.Values()
        for digest in case.fields:
            if value := loaded.get((case.opened.thread, digest)):
                values.add(value)
        plain = values.bodies.keys() >= set(case.fields) and not case.corrections
        if guard.policies_needed(case) or not plain:
            return (yield from today.facts(self.cipher, case))
        return Facts(case, request_from(case, values), {}, now=self.now)

    def _policy(self, case: Case, run: Row | None) -> Op[Policy]:
        """As `today.policy_for` finds it, from rows that are loaded already."""
        rows = [row for row in (*case.rows, run) if row and row.policy]
        if (digest := str(max(rows, key=lambda row: row.seq).policy)) not in self._logged:
            self._logged[digest] = yield from roster.logged(digest)
        return self._logged[digest]
