"""`evidence_requests`: one line per request, derived from its rows, so that it can be found."""

from __future__ import annotations

from typing import Any

from langgraph_evidence.approval.case import OPEN, Case, Entry
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store import read
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op, Sql, ask, marks

_COLUMNS = ", ".join(Entry._fields)
_CHANGING = ("status", "verdict", "approvers", "decided", "checkpoint", "task")


def add(txn: Txn, case: Case, fingerprint: str) -> None:
    txn.has_open_requests |= case.status in OPEN
    params = (*case.entry(), fingerprint)
    insert = f"INSERT INTO evidence_requests ({_COLUMNS}, fingerprint) VALUES {marks(params)}"
    txn.execute(Sql(insert, params))


def update(txn: Txn, entry: Entry) -> None:
    changes = ", ".join(f"{column} = ?" for column in _CHANGING)
    params = (*(getattr(entry, column) for column in _CHANGING), entry.thread_id, entry.id)
    txn.execute(
        Sql(f"UPDATE evidence_requests SET {changes} WHERE thread_id = ? AND id = ?", params)
    )


def clear(txn: Txn) -> None:
    txn.execute(Sql("DELETE FROM evidence_requests WHERE thread_id = ?", (txn.thread,)))


def select(condition: str, *params: Any) -> Op[list[Entry]]:
    found = yield from ask(f"SELECT {_COLUMNS} FROM evidence_requests WHERE {condition}", *params)
    return [Entry(*item) for item in found]


def _in_order(condition: str, *params: Any) -> Op[list[Entry]]:
    # Sorted here, so that the database picks its index by the condition alone.
    return sorted((yield from select(condition, *params)), key=lambda entry: entry.seq)


def find(request: str) -> Op[Entry | None]:
    return next(iter((yield from select("id = ?", request))), None)


def of_thread(thread: str) -> Op[list[Entry]]:
    return _in_order("thread_id = ?", thread)


def with_status(statuses: tuple[str, ...], thread: str | None = None) -> Op[list[Entry]]:
    """Oldest first."""
    only, params = ("", ()) if thread is None else ("AND thread_id = ?", (thread,))
    found = yield from select(f"status IN {marks(statuses)} {only}", *statuses, *params)
    return sorted(found, key=lambda entry: (entry.time, entry.seq))


def open_under(thread: str, task: str) -> Op[list[Entry]]:
    """Open requests of the task with this id, or of a task inside it."""
    condition = "status IN ('waiting', 'decided') AND thread_id = ? AND task LIKE ?"
    return _in_order(condition, thread, f"%:{task}%")


def at_checkpoint(thread: str, checkpoint: str) -> Op[list[Entry]]:
    return _in_order("thread_id = ? AND checkpoint = ?", thread, checkpoint)


def at_place(thread: str, checkpoint: str, place: str, task: str) -> Op[list[tuple[Entry, str]]]:
    """This task's requests at a gate, and those waiting there for a task; with fingerprints."""
    found = yield from ask(
        f"SELECT {_COLUMNS}, fingerprint FROM evidence_requests "
        "WHERE thread_id = ? AND checkpoint = ? AND place = ? AND task IN (?, '')",
        *(thread, checkpoint, place, task),
    )
    return sorted(((Entry(*item[:-1]), item[-1]) for item in found), key=lambda pair: pair[0].seq)


def latest_named(thread: str, name: str) -> Op[list[Entry]]:
    return select("thread_id = ? AND name = ? ORDER BY seq DESC LIMIT 1", thread, name)


def latest_alike(thread: str, fingerprint: str) -> Op[list[Entry]]:
    """The last few requests for the same action that were let through."""
    passed = "status IN ('used', 'review') AND (verdict = 'approve' OR band = 'review')"
    condition = f"thread_id = ? AND fingerprint = ? AND {passed} ORDER BY seq DESC LIMIT 3"
    return select(condition, thread, fingerprint)


def case(thread: str, request: str) -> Op[Case | None]:
    """A request as its rows tell it."""
    rows = yield from read.request_rows(thread, request)
    return Case.of(rows) if rows and rows[0].kind == "request" else None


def case_of(entry: Entry) -> Op[Case]:
    if (found := (yield from case(entry.thread_id, entry.id))) is None:
        raise EvidenceError(f"request {entry.id} is listed but has no rows; run verify")
    return found
