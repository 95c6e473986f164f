"""What an export asks of the whole database."""

from __future__ import annotations

from langgraph_evidence.store.ops import Op, ask


def threads_between(since: str | None, until: str | None) -> Op[list[str]]:
    query = "SELECT DISTINCT thread_id FROM evidence_rows WHERE time >= ? AND time <= ?"
    return [thread for (thread,) in (yield from ask(query, since or "", until or "~"))]


def threads_with_secrets() -> Op[set[str]]:
    """An encrypted value, which has no salt of its own, may hold one too."""
    query = "SELECT DISTINCT thread_id FROM evidence_values WHERE salt = '' OR body LIKE ?"
    return {thread for (thread,) in (yield from ask(query, '%{"$secret":%'))}
