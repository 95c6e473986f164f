"""What the log keeps about a thread beside its rows, read whole so that it can be checked."""

from __future__ import annotations

from langgraph_evidence.approval.case import Entry
from langgraph_evidence.store.ops import Op, ask


def index_lines(thread: str) -> Op[list[tuple[Entry, str]]]:
    """The thread's lines in `evidence_requests`, each with its fingerprint."""
    columns = ", ".join(Entry._fields)
    query = f"SELECT {columns}, fingerprint FROM evidence_requests WHERE thread_id = ?"
    return [(Entry(*line[:-1]), line[-1]) for line in (yield from ask(query, thread))]


def secret_and_askers(thread: str) -> Op[tuple[str | None, str | None]]:
    query = "SELECT secret, askers FROM evidence_threads WHERE thread_id = ?"
    found = yield from ask(query, thread)
    return (found[0][0], found[0][1]) if found else (None, None)
