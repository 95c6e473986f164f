"""How often and how quickly people approve, which shows where signing has become a habit.

A figure counts the very requests that `decisions` lists for a query with `counted`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from statistics import median
from typing import NamedTuple

from langgraph_evidence.approval.case import ANSWERABLE, Case
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import decisions, lookup, soundness
from langgraph_evidence.history.candidates import Walk
from langgraph_evidence.history.scopes import Sight
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json, sha256
from langgraph_evidence.requests import today
from langgraph_evidence.store import search
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.search import Candidate
from langgraph_evidence.store.session import Session

SAMPLE = 5_000  # Only the newest requests count, so that a long record is no slower.
QUICK_SECONDS, HABIT_SIGNATURES, HABIT_RATE = 30, 20, 0.98


class Rate(NamedTuple):
    name: str
    requests: int
    approved: float
    seconds: float
    """The median, from the request to the person's signature or to the rule's last."""
    quick: float

    @property
    def habit(self) -> bool:
        return self.requests >= HABIT_SIGNATURES and self.approved >= HABIT_RATE


class Rates(NamedTuple):
    requests: int
    tables: dict[str, list[Rate]]
    """One by `approver`, and one by `rule`."""
    unsound: int
    """The requests that are left out because their signatures do not verify."""
    cut_at: str | None
    """When the oldest request that counts was asked, if the period has more than `SAMPLE`."""


class _Counted(NamedTuple):
    scope: Mapping[str, Json]
    answers: Mapping[tuple[str, str], tuple[bool, float]]
    """By table and line, whether it was an approval, and the seconds that it took."""
    sound: bool


_known: dict[str, _Counted] = {}
"""Checking a signature is slow. These are by the hash of a request's rows and of the policy."""


def since(session: Session, when: times.When | None, sight: Sight | None = None) -> Op[Rates]:
    query = decisions.Query.checked(since=when, counted=True).within(sight)
    walk, checker = Walk(session, query), soundness.Checker(session.policy)
    counted, unsound, oldest, cut_at = list[_Counted](), 0, "", None
    while cut_at is None and (some := (yield from walk.next())) is not None:
        for candidate, one in (yield from _read(session, checker, some, sight)):
            if len(counted) >= SAMPLE and candidate.time < oldest:
                cut_at = oldest
                break
            unsound += not one.sound
            if one.answers:
                counted.append(one)
                oldest = candidate.time
    return Rates(len(counted), _tables(counted), unsound, cut_at)


def _read(
    session: Session, checker: soundness.Checker, some: Sequence[Candidate], sight: Sight | None
) -> Op[list[tuple[Candidate, _Counted]]]:
    texts, policy = (yield from search.request_texts(some)), session.policy
    keys = {each: sha256(f"{policy and policy.digest}{texts[each.id]}") for each in some}
    remembered = {each: one for each in some if (one := _known.get(keys[each]))}
    found = {c: one for c, one in remembered.items() if not sight or sight.scope(one.scope)}
    new = [each for each in some if each not in remembered]
    cases = yield from decisions.cases(entries := (yield from search.entries(new)))
    if len(_known) > 4 * SAMPLE:
        _known.clear()
    for each, entry in zip(new, entries, strict=True):
        case = cases.get((each.thread, each.id))
        if sight and not (yield from sight.request(entry, case)):
            continue
        found[each] = _Counted({}, {}, False)
        if case and not (yield from checker.signatures(case)):
            with suppress(EvidenceError), lookup.readable():
                now = yield from today.recount(session.cipher, policy, case)
                found[each] = _Counted(dict(case.header.scope or {}), _answers(now), True)
                if case.status not in ANSWERABLE and each.thread != THREAD:
                    _known[keys[each]] = found[each]
    return [(each, found[each]) for each in some if each in found]


def _answers(case: Case) -> dict[tuple[str, str], tuple[bool, float]]:
    """A person counts once for a request, with the last thing that they signed."""
    if not case.approvers:
        return {}
    asked, found = datetime.fromisoformat(case.header.created), {}
    for row in case.receipts:
        seconds = (datetime.fromisoformat(row.time) - asked).total_seconds()
        found["approver", row.approver] = row.statement["verdict"] == "approve", seconds
        found["rule", str(case.header.rule.name)] = case.verdict == "approve", seconds
    return found


def _tables(counted: Sequence[_Counted]) -> dict[str, list[Rate]]:
    groups: dict[tuple[str, str], list[tuple[bool, float]]] = defaultdict(list)
    for one in counted:
        for line, answer in one.answers.items():
            groups[line].append(answer)
    tables: dict[str, list[Rate]] = defaultdict(list)
    for (table, name), group in sorted(groups.items()):
        approvals, waits = zip(*group, strict=True)
        total, quick = len(group), sum(wait < QUICK_SECONDS for wait in waits)
        tables[table] += [Rate(name, total, sum(approvals) / total, median(waits), quick / total)]
    return tables
