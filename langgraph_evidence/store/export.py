"""What an export asks of the whole database."""

from __future__ import annotations

from langgraph_evidence.store.ops import Op, column


def threads_between(since: str | None, until: str | None) -> Op[list[str]]:
    query = "SELECT DISTINCT thread_id FROM evidence_rows WHERE time >= ? AND time <= ?"
    return column(query, since or "", until or "~")


def threads_with_secrets() -> Op[set[str]]:
    """Includes every thread with an encrypted value (one without a salt), which may hold one."""
    query = "SELECT DISTINCT thread_id FROM evidence_values WHERE salt = '' OR body LIKE ?"
    return set((yield from column(query, '%{"$secret":%')))
