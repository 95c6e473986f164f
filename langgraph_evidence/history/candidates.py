"""What a search of decisions asks for, and which requests may match it as far as indexes tell."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import get_args

from langgraph_evidence.approval.case import UNSIGNED, Entry, Status
from langgraph_evidence.approval.outcome import Outcome
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Path
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup, where
from langgraph_evidence.history.scopes import Sight
from langgraph_evidence.history.where import Containing, Where
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json, parse
from langgraph_evidence.store import field_search, search
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.field_search import Test
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.search import Candidate
from langgraph_evidence.store.session import Session

CHOICES = {
    "verdict": ("approve", "reject", "request_changes", "deny", *UNSIGNED),
    "status": get_args(Status),
    "outcome": get_args(Outcome),
}
_CANDIDATES, _AT_ONCE = 2000, 200
_MOSTLY = 0.97
"""If more than this share of the newest requests is hidden, the index of scopes is quicker."""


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
        return [replace(self, signers=named)] * bool(named) + [by_field, by_name]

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


class Walk:
    """The requests that may match a query, newest first and a few at a time."""

    def __init__(
        self,
        session: Session,
        query: Query,
        beyond: Entry | None = None,
        size: int = _AT_ONCE,
        floor: str | None = None,
    ) -> None:
        """It starts after `beyond`, and ends at the time `floor`. The caller wants `size`."""
        self._session, self._query, self._backend = session, query, session.db.backend
        self._beyond: Entry | Candidate | None = beyond
        self._size, self._floor, self._sieve = size, floor, _Sieve(self._backend, query.conditions)
        self._restated: list[Entry] = []
        self._narrowing: list[Test] | None = None
        self._waiting: list[Candidate] = []
        self._looked_at = self._hidden = 0
        self._begun = self._ended = False

    def next(self) -> Op[list[Candidate] | None]:
        """None after the last."""
        if not (self._waiting or self._ended):
            yield from (self._go_on() if self._begun else self._begin())
        if not self._waiting:
            return None
        some, self._waiting = self._waiting[:_AT_ONCE], self._waiting[_AT_ONCE:]
        some = yield from self._sieve.keep(some)
        if (sight := self._query.sight) is None or self._narrowing:
            return some
        seen = yield from sight.likely(some)
        self._looked_at += len(some)
        self._hidden += len(some) - len(seen)
        return seen

    def _begin(self) -> Op[None]:
        """Where many requests match, the newest fill the page sooner than an index is scanned."""
        query, session, self._begun = self._query, self._session, True
        tests = query.tests(self._backend)
        if not search.storable(*(str(param) for test in tests for param in test.params)):
            return
        if query.equal["status"] or query.equal["verdict"] or query.approver is not None:
            self._restated = [now for _, now in (yield from lookup.restated(session))]
        if not query.conditions:
            yield from self._fetch(tests, max(self._size, _AT_ONCE if tests or query.sight else 0))
        elif self._floor is None:
            yield from self._fetch([], _AT_ONCE)
        else:  # All down to the floor must be looked at, which pays only if they are few.
            start = self._beyond
            yield from self._fetch([], _CANDIDATES)
            if not self._ended:
                self._beyond = start
                yield from self._go_on()

    def _go_on(self) -> Op[None]:
        mostly_hidden = self._hidden > min(_MOSTLY * self._looked_at, _CANDIDATES)
        if (sight := self._query.sight) and mostly_hidden and self._narrowing is None:
            self._narrowing = yield from sight.narrowing(self._backend)
        tests = [*(self._narrowing or ()), *self._query.tests(self._backend)]
        yield from self._fetch(tests, max(self._size, _CANDIDATES))

    def _fetch(self, tests: Sequence[Test], wanted: int) -> Op[None]:
        query = self._query
        period = self._floor or query.period[0], query.period[1]
        listed = query.equal, query.approver, query.search, period, self._beyond, wanted
        self._waiting = yield from search.decisions(self._backend, *listed, self._restated, tests)
        self._ended = len(self._waiting) < wanted
        self._beyond = self._waiting[-1] if self._waiting else None


class _Sieve:
    """Drops the requests that only share a thread with a match, without reading each in full."""

    def __init__(self, backend: Backend, conditions: Sequence[Where | Containing]) -> None:
        self._matches = [(each, each.test(backend), set[str]()) for each in conditions]
        self._seen, self._unindexed, self._matching = set[str](), set[str](), set[str]()

    def keep(self, candidates: list[Candidate]) -> Op[list[Candidate]]:
        if not self._matches:
            return candidates
        if threads := list({each.thread for each in candidates} - self._seen):
            self._seen.update(threads)
            self._unindexed.update((yield from field_search.unindexed(threads)))
            for condition, test, digests in self._matches:
                for thread, digest, body in (yield from field_search.fields(threads, test)):
                    with suppress(ValueError, TypeError):  # It is no field, or a damaged one.
                        if condition.holds([parse(body)]):
                            digests.add(digest)
                            self._matching.add(thread)
        ids = [each.id for each in candidates if each.thread in self._matching]
        named = (yield from field_search.named_values(ids)) if ids else {}
        return [
            each
            for each in candidates
            if each.thread in self._unindexed
            or all(digests & named.get(each.id, set()) for _, _, digests in self._matches)
        ]
