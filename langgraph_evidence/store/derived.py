"""Reading what is derived from a thread's rows, so that `verify` can compare it with them."""

from __future__ import annotations

from langgraph_evidence.approval.case import Entry
from langgraph_evidence.store.ops import Op, ask


def index_lines(thread: str) -> Op[list[tuple[Entry, str]]]:
    """The thread's lines in `evidence_requests`, each with its fingerprint."""
    columns = ", ".join(Entry._fields)
    query = f"SELECT {columns}, fingerprint FROM evidence_requests WHERE thread_id = ?"
    return [(Entry(*line[:-1]), line[-1]) for line in (yield from ask(query, thread))]


def shared_id(thread: str) -> Op[tuple[str, str] | None]:
    """One of the thread's requests whose id another thread lists too, and that thread."""
    found = yield from ask(
        "SELECT a.id, b.thread_id FROM evidence_requests a JOIN evidence_requests b "
        "ON b.id = a.id AND b.thread_id <> a.thread_id WHERE a.thread_id = ? LIMIT 1",
        thread,
    )
    return (found[0][0], found[0][1]) if found else None


def secret_and_askers(thread: str) -> Op[tuple[str | None, str | None]]:
    query = "SELECT secret, askers FROM evidence_threads WHERE thread_id = ?"
    found = yield from ask(query, thread)
    return (found[0][0], found[0][1]) if found else (None, None)
