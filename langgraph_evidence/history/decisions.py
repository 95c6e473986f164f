"""Listing requests with their actions and outcomes. Indexes narrow the search, and rows decide."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import get_args

from langgraph_evidence.approval.case import OBSERVED, UNSIGNED, Case, Entry, Status
from langgraph_evidence.approval.outcome import Outcome, outcome_of
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Path, assemble
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup, soundness, where
from langgraph_evidence.history.events import failed
from langgraph_evidence.history.scopes import Sight
from langgraph_evidence.history.where import Containing, Where
from langgraph_evidence.record import kinds, times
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
from langgraph_evidence.verify.report import MALFORMED

CHOICES = {
    "verdict": ("approve", "reject", "request_changes", "deny", *UNSIGNED),
    "status": get_args(Status),
    "outcome": get_args(Outcome),
}
ENCRYPTED = "[encrypted]"
_CANDIDATES, _AT_ONCE, _TOOL_CALLS = 2000, 200, 50
_MOSTLY = 0.97
"""If more than this share of the newest requests is hidden, the index of scopes is quicker."""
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
    anywhere: Containing | None = None
    """A text to find as `search` does, or in a field, or in the name of someone who signed."""
    counted: bool = False
    """Only what the rates count: requests that people decided, with signatures that verify."""
    sight: Sight | None = None
    signers: Sequence[str] = ()
    """One of these people has signed."""
    lenient: bool = False
    """Fields that are encrypted under a key that is not at hand match nothing, and do not raise."""

    @classmethod
    def checked(cls, **given: Json) -> Query:
        """From the keywords of `Ledger.decisions`, and `anywhere` and `counted`."""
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
            Containing.parse(text) if (text := texts.get("anywhere")) else None,
            bool(given.get("counted")),
        )

    def within(self, sight: Sight | None) -> Query:
        return replace(self, sight=sight)

    def parts(self, policy: Policy | None) -> list[Query]:
        """Queries whose results together are this one's. Each place to search has its own index."""
        if (wanted := self.anywhere) is None:
            return [self]
        people = policy.approvers.items() if policy else ()
        named = [id for id, one in people if wanted.text in where.fold(f"{one.name}\n{id}")]
        by_name = replace(self, search=wanted.typed)
        by_field = replace(self, conditions=[*self.conditions, wanted], lenient=True)
        return [by_name, by_field, *([replace(self, signers=named)] if named else [])]

    def tests(self, backend: Backend) -> list[Test]:
        """For what `admits` settles."""
        ranges_last = sorted(self.conditions, key=lambda each: getattr(each, "sign", "=") != "=")
        on_fields = [each.test(backend) for each in ranges_last]
        found = [field_search.in_its_thread(on_fields)] if on_fields else []
        found += [search.maybe_ended(self.outcome)] if self.outcome else []
        found += [search.DECIDED] if self.counted else []
        found += [search.maybe_among_signers(self.signers)] if self.signers else []
        return found + ([] if self.signed_by is None else [search.maybe_signed_by(self.signed_by)])

    def admits(self, item: Json, leaves: Sequence[tuple[Path, Json]]) -> bool:
        """The conditions that the index does not settle."""
        return (
            self.outcome in (None, item["outcome"])
            and self.signed_by in (None, *item["signed_by"])
            and (not self.counted or bool(item["approvers"]))
            and (not self.signers or any(each in self.signers for each in item["signed_by"]))
            and all(each.holds(leaves) for each in self.conditions)
        )


def page(session: Session, query: Query, after: str | None, limit: int) -> Op[list[Json]]:
    size, found = lookup.page_size(limit), dict[tuple[str, str], Json]()
    beyond = None if after is None else (yield from _cursor(after, query.sight))
    for part in query.parts(session.policy):
        walk, listed = Walk(session, part, beyond, size), list[Json]()
        while len(listed) < size and (likely := (yield from walk.next())) is not None:
            while likely and len(listed) < size:
                some, likely = likely[: size - len(listed)], likely[size - len(listed) :]
                listed += yield from _admitted(session, part, (yield from search.entries(some)))
        found |= {(item["request"], item["thread"]): item for item in listed}
    items = list(found.values())
    if query.anywhere:
        items.sort(key=lambda item: (item["time"], item["request"]), reverse=True)
    return items[:size]


def _cursor(after: str, sight: Sight | None) -> Op[Entry]:
    """A visitor who does not see everything must give a whole id: a prefix could find out more."""
    if sight is None:
        return (yield from lookup.request(after))
    for entry in (yield from search.requests_starting(after, 1)):
        case = (yield from cases([entry])).get((entry.thread_id, entry.id))
        if entry.id == after and (yield from sight.request(entry, case)):
            return entry
    raise EvidenceError(f"there is no request {after[:80]!r}; start from the newest")


class Walk:
    """The requests that may match a query, newest first and a few at a time."""

    def __init__(
        self, session: Session, query: Query, beyond: Entry | None = None, size: int = _AT_ONCE
    ) -> None:
        self._session, self._query, self._backend = session, query, session.db.backend
        self._beyond: Entry | Candidate | None = beyond
        self._size, self._sieve = size, _Sieve(self._backend, query.conditions)
        self._restated: list[Entry] = []
        self._narrowing: list[Test] | None = None
        self._waiting: list[Candidate] = []
        self._rounds = self._looked_at = self._hidden = 0
        self._ended = False

    def next(self) -> Op[list[Candidate] | None]:
        """None after the last."""
        if not (self._waiting or self._ended):
            yield from self._fetch()
        if not self._waiting:
            return None
        some, self._waiting = self._waiting[:_AT_ONCE], self._waiting[_AT_ONCE:]
        if sight := self._query.sight:
            fetched, some = len(some), (yield from sight.likely(self._backend, some))
            self._looked_at += fetched
            self._hidden += fetched - len(some)
        return (yield from self._sieve.keep(some))

    def _fetch(self) -> Op[None]:
        query, session, backend = self._query, self._session, self._backend
        first, self._rounds = self._rounds == 0, self._rounds + 1
        if first and (
            query.equal["status"] or query.equal["verdict"] or query.approver is not None
        ):
            outdated = yield from today.restated(session.cipher, session.policy)
            self._restated = [now for _, now in outdated.values()]
        tests = query.tests(backend)
        if not search.storable(*(str(param) for test in tests for param in test.params)):
            return
        # Where many requests match, the newest fill the page sooner than an index is scanned.
        if first and query.conditions:
            tests = []
        wanted = _AT_ONCE if first else _CANDIDATES
        wanted = max(self._size, wanted) if tests or query.conditions or query.sight else self._size
        mostly_hidden = self._hidden > _MOSTLY * self._looked_at
        if query.sight and mostly_hidden and self._narrowing is None:
            self._narrowing = yield from query.sight.narrowing(backend)
        listed = query.equal, query.approver, query.search, query.period, self._beyond
        more = [*(self._narrowing or ()), *tests]
        self._waiting = yield from search.decisions(backend, *listed, wanted, self._restated, more)
        self._ended = len(self._waiting) < wanted
        self._beyond = self._waiting[-1] if self._waiting else None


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
                for _, digest, body in (yield from field_search.fields(threads, test)):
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
    """A request that does not verify stays listed, and its `problem` says what is wrong."""
    read_cases, found, now = (yield from cases(entries)), [], timestamp()
    values = yield from _values(session, query, read_cases.values())
    checker = soundness.Checker(session.policy)
    changed = yield from soundness.changed_rows(read_cases.values())
    for entry in entries:
        case, loaded = read_cases.get((entry.thread_id, entry.id)), values.get(entry.thread_id)
        if query.sight and not (yield from query.sight.request(entry, case)):
            continue
        item, leaves = _item(entry) | _UNREAD, list[tuple[Path, Json]]()
        if case:
            with suppress(EvidenceError), lookup.readable():
                counted = case
                with suppress(EvidenceError):
                    counted = yield from today.recount(session.cipher, session.policy, case)
                item, leaves = described(counted, loaded and loaded.marking, now)
        if not query.admits(item, leaves):
            continue
        unsigned = (yield from checker.signatures(case)) if case else soundness.UNREADABLE
        if query.counted and unsigned:
            continue
        lost = soundness.values(case, loaded) if case and loaded else None
        if problem := unsigned or lost or changed.get(entry.id):
            item["problem"] = problem
        if case and item["outcome"] == "ran" and (yield from _tool_failed(case)):
            item["tool_failed"] = True
        found.append(item)
    return found


def _values(session: Session, query: Query, found: Iterable[Case]) -> Op[dict[str, read.Values]]:
    """By thread, the requests' fields. A thread whose key is not at hand is left out."""
    digests: defaultdict[str, list[str]] = defaultdict(list)
    for case in found:
        with suppress(EvidenceError), lookup.readable():
            digests[case.opened.thread] += case.all_fields
    values = {}
    for thread, wanted in digests.items():
        try:
            values[thread] = yield from read.values(session.cipher, thread, wanted)
        except NeedsKey:
            if query.conditions and not query.lenient:
                raise
        except (EvidenceError, *MALFORMED):  # An encrypted value or an erasure's row is damaged.
            values[thread] = read.Values()
    return values


def _tool_failed(case: Case) -> Op[bool]:
    """A gate inside a tool records no result. Its step finishes even if the tool then fails."""
    if case.opened.call and not case.result:
        passed = case.passes[-1]
        with suppress(EvidenceError):
            for row in (yield from search.after(passed.thread, "tool", passed.seq, _TOOL_CALLS)):
                if isinstance(row, kinds.Tool) and row.call == case.opened.call:
                    return failed(row)
    return False


def cases(entries: Sequence[Entry]) -> Op[dict[tuple[str, str], Case]]:
    """By thread and id, those of the requests whose rows can be read."""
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
    "problem": soundness.UNREADABLE,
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
