"""`evidence_requests`: one line per request, derived from its rows, so that it can be found.

A line only points to a request. Every decision is made from the `Case` that the rows make.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langgraph_evidence.approval.case import ANSWERABLE, OPEN, Case, Entry
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op, Sql, ask, marks

_COLUMNS = ", ".join(Entry._fields)


def add(txn: Txn, case: Case, fingerprint: str) -> None:
    txn.has_open_requests |= case.status in OPEN
    params = (*case.entry(), fingerprint)
    insert = f"INSERT INTO evidence_requests ({_COLUMNS}, fingerprint) VALUES {marks(params)}"
    txn.execute(Sql(insert, params))


def update(txn: Txn, before: Entry, entry: Entry) -> None:
    """Sets only what changed, so that an approver's role needs no right to the other columns."""
    changed = {
        name: new for name, old, new in zip(Entry._fields, before, entry, strict=True) if old != new
    }
    if changed:
        changes = ", ".join(f"{column} = ?" for column in changed)
        update = f"UPDATE evidence_requests SET {changes} WHERE thread_id = ? AND id = ?"
        txn.execute(Sql(update, (*changed.values(), entry.thread_id, entry.id)))


def clear(txn: Txn) -> None:
    txn.execute(Sql("DELETE FROM evidence_requests WHERE thread_id = ?", (txn.thread,)))


def select(condition: str, *params: Any) -> Op[list[Entry]]:
    found = yield from ask(f"SELECT {_COLUMNS} FROM evidence_requests WHERE {condition}", *params)
    return [Entry(*item) for item in found]


def _open(thread: str, condition: str, *params: Any) -> Op[list[Entry]]:
    condition = f"status IN ('waiting', 'decided') AND thread_id = ? AND {condition}"
    # Sorted here, so that the database picks its index by the condition alone.
    return sorted((yield from select(condition, thread, *params)), key=lambda entry: entry.seq)


def with_status(statuses: tuple[str, ...], thread: str | None = None) -> Op[list[Entry]]:
    return _oldest_first(statuses, "TRUE", thread)


def with_receipts(thread: str | None = None) -> Op[list[Entry]]:
    """The requests that can still be answered, and are listed as decided or have a receipt."""
    signed = "SELECT 1 FROM evidence_rows r WHERE r.request = id AND r.kind = 'receipt'"
    return _oldest_first(ANSWERABLE, f"(status = 'decided' OR EXISTS ({signed}))", thread)


def _oldest_first(statuses: tuple[str, ...], condition: str, thread: str | None) -> Op[list[Entry]]:
    only, params = ("", ()) if thread is None else ("AND thread_id = ?", (thread,))
    condition = f"status IN {marks(statuses)} {only} AND {condition}"
    found = yield from select(condition, *statuses, *params)
    return sorted(found, key=lambda entry: (entry.time, entry.seq))


def open_under(thread: str, task: str) -> Op[list[Entry]]:
    """Open requests of the task with this id, or of a task inside it."""
    return _open(thread, "task LIKE ?", f"%:{task}%")


def without_task(thread: str) -> Op[list[Entry]]:
    """Open requests that `update_state` has moved, and no task has taken up."""
    return _open(thread, "task = ''")


def open_beyond(thread: str, checkpoint: str) -> Op[list[Entry]]:
    """Open requests that were made on a later checkpoint than this one."""
    return _open(thread, "checkpoint > ?", checkpoint)


def latest_named(thread: str, name: str) -> Op[list[Entry]]:
    return select("thread_id = ? AND name = ? ORDER BY seq DESC LIMIT 1", thread, name)


def latest_alike(thread: str, fingerprint: str) -> Op[list[Entry]]:
    """The last few requests for the same action that were let through."""
    passed = "status IN ('used', 'review') AND (verdict = 'approve' OR band = 'review')"
    condition = f"thread_id = ? AND fingerprint = ? AND {passed} ORDER BY seq DESC LIMIT 3"
    return select(condition, thread, fingerprint)


@contextmanager
def well_formed(row: Row) -> Iterator[None]:
    """Turn whatever reading a damaged request raises into one clear error."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise EvidenceError(
            f"the request at row {row.seq} of thread {row.thread!r} is not as the log writes it; "
            "run verify"
        ) from error


def cases(thread: str | None, ids: Sequence[str]) -> Op[list[Case]]:
    """These requests as their rows tell them, oldest first. With no thread, wherever they are."""
    by_request: defaultdict[tuple[str, str | None], list[Row]] = defaultdict(list)
    wanted = set(ids)
    for row in (yield from read.about(ids)):
        if thread not in (None, row.thread) or row.seq <= 0 or row.request not in wanted:
            continue
        # Skip rows before the request row. One forged there must not hide it or its rejection.
        if (key := (row.thread, row.request)) in by_request or row.kind == "request":
            by_request[key].append(row)
    found = []
    for place, rows in by_request.items():
        # A forged request row may stand before the true one, and would hide a rejection.
        if again := [row for row in rows[1:] if row.kind == "request"]:
            raise EvidenceError(
                f"request {place[1]} of thread {place[0]!r} is opened more than once, at rows "
                f"{rows[0].seq} and {again[0].seq}; run verify"
            )
        with well_formed(rows[0]):
            case = Case.live(rows)
            # Leave out a request that was copied to another thread or id. The copy would have the
            # signatures, and not the pass that used them.
            if (case.header.thread, case.entry().id) == place:
                found.append(case)
    return found


def case(thread: str, request: str) -> Op[Case | None]:
    return next(iter((yield from cases(thread, [request]))), None)


def case_of(entry: Entry) -> Op[Case]:
    if (found := (yield from case(entry.thread_id, entry.id))) is None:
        raise EvidenceError(f"request {entry.id} is listed but has no rows; run verify")
    return found
