"""Where to look for requests that someone may have to be told about."""

from __future__ import annotations

from typing import TypeAlias

from langgraph_evidence.store import read
from langgraph_evidence.store.ops import Op, ask

Key: TypeAlias = tuple[str, str]
"""A thread and one of its requests."""
_OPEN = "evidence_requests WHERE status IN ('waiting', 'decided', 'review')"
_FOR_PEOPLE = "evidence_requests WHERE band IN ('halt', 'review')"


def pulse() -> Op[object]:
    """Nearly always changes when a request opens or its status changes. It reads only indexes."""
    counts = yield from ask(f"SELECT status, count(*) FROM {_OPEN} GROUP BY status")
    return dict(counts), (yield from ask("SELECT max(time) FROM evidence_requests"))


def open_or_made_since(time: str) -> Op[dict[Key, str]]:
    """Each with its status."""
    select = "SELECT thread_id, id, status FROM"
    found = yield from ask(f"{select} {_OPEN} UNION ALL {select} {_FOR_PEOPLE} AND time >= ?", time)
    return {(thread, id): status for thread, id, status in found}


def ended_since(time: str) -> Op[list[Key]]:
    """Those that may have been decided, or have expired. It reads the whole index."""
    ended = "decided >= ? OR (decided IS NULL OR status = 'replaced') AND expires >= ?"
    found = yield from ask(f"SELECT thread_id, id FROM {_FOR_PEOPLE} AND ({ended})", time, time)
    return [(thread, id) for thread, id in found]


def erased_whole(thread: str, after: int) -> Op[bool]:
    query = f"SELECT 1 FROM {read.BY_KIND} AND kind = 'erased' AND seq > ? AND body LIKE ? LIMIT 1"
    return bool((yield from ask(query, thread, after, '%"scope":"thread"%')))
