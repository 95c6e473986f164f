"""What a visitor may see. A thread may be seen only if every scope recorded in it may be seen.

Runs and requests record scopes. A request with none counts as `{}`, and so does a thread with none.
A run with none adds nothing, because whoever resumes a thread seldom has its config.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from langgraph_evidence.approval.case import Case, Entry
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, parse
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read, scope_search, search
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.field_search import Test
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.search import Candidate

CanSee = Callable[[Mapping[str, Json]], bool]


def may_see(thread: str, can_see: CanSee) -> Op[bool]:
    """Ask only for a visitor who does not see everything: a damaged row can hide the thread."""
    return bool((yield from visible([thread], can_see)))


def visible(threads: Sequence[str], can_see: CanSee) -> Op[list[str]]:
    """Those of the threads that may be seen, in order."""
    found = {name: list[Mapping[str, Json] | None]() for name in threads if search.storable(name)}
    for row in (yield from scope_search.runs_and_requests(list(found))) if found else ():
        found[row.thread] += (each for each in _recorded(row) if each not in found[row.thread])
    return [
        thread
        for thread, scopes in found.items()
        if all(scope is not None and can_see(scope) for scope in scopes or [{}])
    ]


def _recorded(row: Row) -> list[Mapping[str, Json] | None]:
    """The row's scope, if it has one. None is a scope that cannot be read, and may be anyone's."""
    try:
        if not isinstance(row, kinds.Run):
            scope = row.fields["header"].get("scope", {})
        elif (scope := row.fields.get("scope")) is None:
            return []
    except (EvidenceError, LookupError, AttributeError):
        return [None]
    return [scope if isinstance(scope, dict) else None]


@dataclass
class Sight:
    """What one visitor may see. Whoever sees everything has none."""

    scope: CanSee
    allows_request: Callable[[Case], bool]

    def request(self, entry: Entry, case: Case | None) -> Op[bool]:
        """A request whose rows make no case goes by the scope in its first row."""
        if case is not None:
            return self.allows_request(case)
        row = yield from read.row(entry.thread_id, entry.seq)
        return row is not None and self._row(row)

    def _row(self, row: Row) -> bool:
        return any(scope is not None and self.scope(scope) for scope in _recorded(row))

    # The rest only saves reading what is hidden. Whatever it lets through is checked from its rows.

    def likely(self, candidates: list[Candidate]) -> Op[list[Candidate]]:
        found = yield from scope_search.opening([each.id for each in candidates])
        # The approvers' requests can be seen by people who may not see their scope.
        kept = {id for id, row in found if self._row(row)}
        return [each for each in candidates if each.id in kept or each.thread == THREAD]

    def narrowing(self, backend: Backend) -> Op[list[Test]]:
        """For the index of requests. It is worth its cost once most have turned out hidden."""
        texts = yield from self._texts(backend)
        return [] if texts is None else [scope_search.requests_with(backend, texts, THREAD)]

    def likely_threads(self, backend: Backend) -> Op[set[str] | None]:
        """None if any thread may be seen, as far as the index can tell."""
        texts = yield from self._texts(backend)
        return None if texts is None else (yield from scope_search.threads_with(backend, texts))

    def _texts(self, backend: Backend) -> Op[list[str] | None]:
        texts = (yield from scope_search.texts(backend)) or []
        return found if len(found := [*filter(self._maybe, texts)]) < len(texts) else None

    def _maybe(self, text: str) -> bool:
        try:
            scope = parse(text)
        except (ValueError, TypeError):
            return True
        return not isinstance(scope, dict) or self.scope(scope)
