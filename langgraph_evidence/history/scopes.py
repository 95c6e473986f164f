"""Whose a thread is. It may be seen only if every scope that is recorded in it may be seen.

Runs and requests record scopes. A request with none counts as `{}`, and so does a thread with none.
A run with none adds nothing, because whoever resumes a thread seldom has its config.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import search
from langgraph_evidence.store.ops import Op

CanSee = Callable[[Mapping[str, Json]], bool]


def may_see(thread: str, can_see: CanSee) -> Op[bool]:
    """Ask only for a visitor who does not see everything: a damaged row can hide the thread."""
    return bool((yield from visible([thread], can_see)))


def visible(threads: Sequence[str], can_see: CanSee) -> Op[list[str]]:
    """Those of the threads that may be seen, in order."""
    found: dict[str, list[Mapping[str, Json] | None]] = {thread: [] for thread in threads}
    for row in (yield from search.runs_and_requests(threads)):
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
