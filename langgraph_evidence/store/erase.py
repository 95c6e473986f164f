"""The SQL of erasure and legal holds."""

from __future__ import annotations

from typing import Any

from langgraph_evidence.store import langgraph_tables
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op, Sql, ask


def knows(backend: Backend, thread: str) -> Op[bool]:
    """Whether the thread is in the log or in LangGraph's tables."""
    recorded = yield from is_recorded(thread)
    return recorded or (yield from langgraph_tables.has_thread(backend, thread))


def is_recorded(thread: str) -> Op[bool]:
    """Whether the log has ever been written to for this thread, even if its rows are gone."""
    for table in ("evidence_threads", "evidence_rows", "evidence_values"):
        if (yield from ask(f"SELECT 1 FROM {table} WHERE thread_id = ? LIMIT 1", thread)):
            return True
    return False


def version(log: Log, thread: str) -> Op[object]:
    """Changes whenever an evidence saver or LangGraph's own adds to the thread."""
    last = "SELECT seq, body FROM evidence_rows WHERE thread_id = ? ORDER BY seq DESC LIMIT 1"
    return (yield from ask(last, thread)), (yield from log.tables(thread).extent())


def about_holds(thread: str) -> Op[list[Any]]:
    """The seq, kind and body of each row that may set or lift a hold, newest first."""
    return ask(
        "SELECT seq, kind, body FROM evidence_rows WHERE thread_id = ? "
        "AND (kind IN ('hold', 'unhold') OR body LIKE '%hold\"%') ORDER BY seq DESC",
        thread,
    )


def holds() -> Op[list[Any]]:
    """The thread, seq, time and body of each hold that is in force."""
    return ask(
        "SELECT thread_id, seq, time, body FROM evidence_rows WHERE (thread_id, seq) IN ("
        "SELECT thread_id, max(seq) FROM evidence_rows WHERE kind IN ('hold', 'unhold') "
        "GROUP BY thread_id) AND kind = 'hold' ORDER BY thread_id"
    )


def begin(txn: Txn) -> None:
    count = "UPDATE evidence_threads SET erasures = erasures + 1 WHERE thread_id = ?"
    txn.execute(*txn.backend.before_erasing, Sql(count, (txn.thread,)))


def delete_values(txn: Txn, digests: list[str]) -> None:
    delete = "DELETE FROM evidence_values WHERE thread_id = ? AND digest = ?"
    txn.execute(Sql(delete, [(txn.thread, digest) for digest in digests], many=True))


def set_fingerprint(txn: Txn, fingerprint: str, request: str | None = None) -> None:
    """Of one request in the index, or of all."""
    update = "UPDATE evidence_requests SET fingerprint = ? WHERE thread_id = ?"
    only, params = ("", ()) if request is None else (" AND id = ?", (request,))
    txn.execute(Sql(update + only, (fingerprint, txn.thread, *params)))


def put_back_secret(txn: Txn, stored: object) -> None:
    update = "UPDATE evidence_threads SET secret = ? WHERE thread_id = ?"
    txn.execute(Sql(update, (stored, txn.thread)))
