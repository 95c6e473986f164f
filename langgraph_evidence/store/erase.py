"""The SQL of erasure and legal holds."""

from __future__ import annotations

from langgraph_evidence.store import langgraph_tables
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op, Sql, ask


def knows(backend: Backend, thread: str) -> Op[bool]:
    """Whether the thread is in the log or in LangGraph's tables."""
    recorded = yield from is_recorded(thread)
    return recorded or (yield from langgraph_tables.has_thread(backend, thread))


def is_recorded(thread: str) -> Op[bool]:
    """Whether the log has ever been written to for this thread, even if its rows are gone."""
    return bool((yield from ask("SELECT 1 FROM evidence_threads WHERE thread_id = ?", thread)))


def holds() -> Op[list[tuple[str, int]]]:
    """The thread and the row number of each hold that is in force."""
    return ask(
        "SELECT thread_id, max(seq) FROM evidence_rows WHERE kind IN ('hold', 'unhold') "
        "GROUP BY thread_id HAVING max(seq) = max(CASE WHEN kind = 'hold' THEN seq END) "
        "ORDER BY thread_id"
    )


def delete_values(txn: Txn, digests: list[str]) -> None:
    delete = "DELETE FROM evidence_values WHERE thread_id = ? AND digest = ?"
    count = "UPDATE evidence_threads SET erasures = erasures + 1 WHERE thread_id = ?"
    txn.execute(*txn.backend.before_erasing)
    txn.execute(Sql(delete, [(txn.thread, digest) for digest in digests], many=True))
    txn.execute(Sql(count, (txn.thread,)))
