"""Listing requests with their actions and outcomes. Indexes narrow the search, and rows decide."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, repeat
from typing import get_args

from langgraph_evidence.approval.case import OBSERVED, UNSIGNED, Case, Entry, Status
from langgraph_evidence.approval.outcome import Outcome, outcome_of
from langgraph_evidence.approval.request import Path, assemble
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup, where
from langgraph_evidence.history.where import Containing, Where
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import ERASED, Json, parse, timestamp
from langgraph_evidence.record.decode import MISSING
from langgraph_evidence.record.unproven import Marking, Unproven, holds, separate
from langgraph_evidence.requests import fields, today
from langgraph_evidence.store import field_search, read, requests, search
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.cipher import NeedsKey
from langgraph_evidence.store.field_search import Test
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.search import Candidate
from langgraph_evidence.store.session import Session

CHOICES = {
    "verdict": ("approve", "reject", "request_changes", "deny", *UNSIGNED),
    "status": get_args(Status),
    "outcome": get_args(Outcome),
}
ENCRYPTED = "[encrypted]"
_CANDIDATES, _AT_ONCE = 2000, 200
_FROM_INDEX = ("seq", "time", "name", "rule", "band", "status", "verdict", "decided", "expires")


@dataclass(frozen=True)
class Query:
    equal: Mapping[str, str | None]
    """By the index's column."""
    approver: str | None
    search: str | None
    period: tuple[str | None, str | None]
    conditions: Sequence[Where | Containing]
    outcome: str | None
    signed_by: str | None

    @classmethod
    def checked(cls, **given: Json) -> Query:
        """From the keywords of `Ledger.decisions`."""
        texts = {key: None if value is None else str(value) for key, value in given.items()}
        for key, choices in CHOICES.items():
            if (text := texts.get(key)) is not None:
                word = re.sub("[- ]", "_", text.strip().lower())
                texts[key] = word = "not_run" if word == "did_not_run" else word
                if word not in choices:
                    raise EvidenceError(
                        f"{text[:40]!r} is no {key}; use one of {', '.join(choices)}"
                    )
        typed = given.get("where") or ()
        if len(typed := [typed] if isinstance(typed, str) else list(typed)) > where.MAX_CONDITIONS:
            raise EvidenceError(f"give at most {where.MAX_CONDITIONS} conditions")
        conditions: list[Where | Containing] = [*map(Where.parse, typed)]
        if (containing := texts.get("containing")) is not None:
            conditions.append(Containing.parse(containing))
        equal = {key: texts.get(key) for key in ("name", "rule", "verdict", "status")}
        return cls(
            {"thread_id": texts.get("thread"), **equal},
            texts.get("approver"),
            (texts.get("search") or "").strip(),
            times.span(given.get("since"), given.get("until")),
            conditions,
            texts.get("outcome"),
            texts.get("signed_by"),
        )

    def tests(self, backend: Backend) -> list[Test]:
        """For what `admits` settles."""
        ranges_last = sorted(self.conditions, key=lambda each: getattr(each, "sign", "=") != "=")
        on_fields = [each.test(backend) for each in ranges_last]
        found = [field_search.in_its_thread(on_fields)] if on_fields else []
        found += [search.maybe_ended(self.outcome)] if self.outcome else []
        return found + ([] if self.signed_by is None else [search.maybe_signed_by(self.signed_by)])

    def admits(self, item: Json, leaves: Sequence[tuple[Path, Json]]) -> bool:
        """The conditions that the index does not settle."""
        return (
            self.outcome in (None, item["outcome"])
            and self.signed_by in (None, *item["signed_by"])
            and all(each.holds(leaves) for each in self.conditions)
        )


def page(session: Session, query: Query, after: str | None, limit: int) -> Op[list[Json]]:
    size, found = lookup.page_size(limit), list[Json]()
    beyond: Entry | Candidate | None = None if after is None else (yield from lookup.request(after))
    restated = []
    if query.equal["status"] or query.equal["verdict"] or query.approver is not None:
        outdated = yield from today.restated(session.cipher, session.policy)
        restated = [now for _, now in outdated.values()]
    backend, tests = session.db.backend, query.tests(session.db.backend)
    if not search.storable(*(str(param) for test in tests for param in test.params)):
        return []
    sieve = _Sieve(backend, query.conditions)
    rounds = repeat((tests, max(size, _CANDIDATES) if tests else size))
    # Where many requests match, the newest fill the page sooner than the index is scanned.
    for more, wanted in chain([([], _AT_ONCE)] * bool(query.conditions), rounds):
        listed = query.equal, query.approver, query.search, query.period
        candidates = yield from search.decisions(backend, *listed, beyond, wanted, restated, more)
        for start in range(0, len(candidates), _AT_ONCE):
            likely = yield from sieve.keep(candidates[start : start + _AT_ONCE])
            while likely:
                some, likely = likely[: size - len(found)], likely[size - len(found) :]
                found += yield from _admitted(session, query, (yield from search.entries(some)))
                if len(found) == size:
                    return found
        if len(candidates) < wanted:
            break
        beyond = candidates[-1]
    return found


class _Sieve:
    """Drops the requests that only share a thread with a match, without reading each in full."""

    def __init__(self, backend: Backend, conditions: Sequence[Where | Containing]) -> None:
        self._matches = [(each, each.test(backend), set[str]()) for each in conditions]
        self._seen, self._unindexed = set[str](), set[str]()

    def keep(self, candidates: list[Candidate]) -> Op[list[Candidate]]:
        if not self._matches:
            return candidates
        if threads := list({each.thread for each in candidates} - self._seen):
            self._seen.update(threads)
            self._unindexed.update((yield from field_search.unindexed(threads)))
            for condition, test, digests in self._matches:
                for digest, body in (yield from field_search.fields(threads, test)):
                    with suppress(ValueError, TypeError):  # It is no field, or a damaged one.
                        digests.update([digest] * condition.holds([parse(body)]))
        named = yield from field_search.named_values([each.id for each in candidates])
        return [
            each
            for each in candidates
            if each.thread in self._unindexed
            or all(digests & named[each.id] for _, _, digests in self._matches)
        ]


def every(session: Session, query: Query, after: str | None = None) -> Iterator[Json]:
    """All pages, each from a snapshot of its own."""
    while True:
        yield from (found := session.read(page(session, query, after, _CANDIDATES)))
        if len(found) < _CANDIDATES:
            return
        after = found[-1]["request"]


def _admitted(session: Session, query: Query, entries: Sequence[Entry]) -> Op[list[Json]]:
    """A damaged request stays listed, as in doubt, and `explain` says what is wrong with it."""
    cases, found, now = (yield from _cases(entries)), [], timestamp()
    digests: defaultdict[str, list[str]] = defaultdict(list)
    for case in cases.values():
        digests[case.opened.thread] += case.all_fields
    values: dict[str, Marking] = {}
    for thread, wanted in digests.items():
        try:
            values[thread] = (yield from read.values(session.cipher, thread, wanted)).marking
        except NeedsKey:
            if query.conditions:
                raise
        except ValueError:  # A value is damaged where it is encrypted.
            values[thread] = read.Values().marking
    for entry in entries:
        item, leaves = _item(entry) | _UNREAD, list[tuple[Path, Json]]()
        with suppress(EvidenceError), lookup.readable():
            case = cases[entry.thread_id, entry.id]
            with suppress(EvidenceError):
                case = yield from today.recount(session.cipher, session.policy, case)
            item, leaves = described(case, values.get(entry.thread_id), now)
        if query.admits(item, leaves):
            found.append(item)
    return found


def _cases(entries: Sequence[Entry]) -> Op[dict[tuple[str, str], Case]]:
    try:
        found = yield from requests.cases(None, [entry.id for entry in entries])
    except EvidenceError:
        found = []
        for entry in entries:
            with suppress(EvidenceError):
                found.append((yield from requests.case_of(entry)))
    return {(case.opened.thread, case.id): case for case in found}


_UNREAD: dict[str, Json] = {
    "action": MISSING,
    "outcome": "in_doubt",
    "key": None,
    "passed": [],
    "signed_by": [],
    "unproven": [],
}


def _item(entry: Entry) -> dict[str, Json]:
    about = {"request": entry.id, "thread": entry.thread_id}
    about |= {key: getattr(entry, key) for key in _FROM_INDEX}
    return about | {"approvers": entry.approvers.split("\n")[1:-1]}


def described(
    case: Case, values: Marking | None, now: str
) -> tuple[dict[str, Json], list[tuple[Path, Json]]]:
    """An item of `Ledger.decisions`, and its action's leaves. With no key there are no `values`."""
    item, (action, leaves) = _item(case.entry()), _action(case, values)
    if case.band == OBSERVED:
        item |= {"band": "act", "observed": case.header.rule.observed}
    item |= {
        "action": action,
        "outcome": outcome_of(case, now),
        "key": case.opened.key,
        "passed": [row.time for row in case.passes],
        "signed_by": list(dict.fromkeys(row.approver for row in case.receipts)),
    }
    if case.corrections:
        item["before_correction"] = _action(case.as_proposed, values)[0]
    return separate(item) if holds(item) else item | {"unproven": []}, leaves


def _action(case: Case, values: Marking | None) -> tuple[Json, list[tuple[Path, Json]]]:
    """The action to show, and the leaves to search."""
    if values is None:
        return ENCRYPTED, []
    found = fields.disclosed(case, values)
    mark = " or ".join(sorted(found.gone)) or ERASED  # A field is gone with its name.
    if not (leaves := [(path, leaf) for path, leaf in found.leaves if path[0] == "action"]):
        return mark, []
    lost = found.lost_action and isinstance((leaves[0][0] + (0,))[1], str)
    return assemble(leaves + [(("action", mark), Unproven(mark))] * lost)["action"], leaves
