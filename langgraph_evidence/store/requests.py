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
from langgraph_evidence.store import gate_rows, read
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op, Sql, ask, marks

_COLUMNS = ", ".join(Entry._fields)
Threads = str | Sequence[str] | None
"""One, several or all."""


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


def decided_or_expired(now: str) -> Op[list[Entry]]:
    return _oldest_first(OPEN, "(status = 'decided' OR expires <= ?)", None, now)


def under_another(policy: str, since: str = "") -> Op[list[Entry]]:
    """The waiting requests that were opened under any policy but the one with this digest."""
    own = "r.thread_id = evidence_requests.thread_id AND r.seq = evidence_requests.seq"
    other = f"EXISTS (SELECT 1 FROM evidence_rows r WHERE {own} AND r.body NOT LIKE ?)"
    return _oldest_first(
        ("waiting",), f"time >= ? AND {other}", None, since, f'%"policy":"{policy}"%'
    )


def reported() -> Op[list[Entry]]:
    """The waiting requests whose thread a worker could not go on with."""
    codes = "r.body LIKE ? OR r.body LIKE ?"
    row = f"SELECT 1 FROM evidence_rows r WHERE r.request = id AND r.kind = 'refused' AND ({codes})"
    likes = '%"code":"failing"%', '%"code":"stranded"%'
    return _oldest_first(("waiting",), f"EXISTS ({row})", None, *likes)


def cut_short(thread: Threads = None, since: str = "") -> Op[list[Entry]]:
    """The requests for people that a gate used or replaced, in a run that has not gone on well.

    `since` leaves out those decided earlier, which is most of the work in a large log.
    """
    about = "SELECT max(seq) FROM evidence_rows WHERE request = evidence_requests.id"
    went_on = f"""SELECT 1 FROM evidence_rows INDEXED BY evidence_rows_kind
        WHERE thread_id = evidence_requests.thread_id AND {gate_rows.WENT_ON}
        AND seq > ({about} AND kind IN ('pass', 'stopped', 'replaced'))"""
    failed = f"""SELECT 1 FROM evidence_rows o WHERE o.request = evidence_requests.id
        AND o.kind = 'outcome' AND o.body LIKE '%"ended":"failed"%' AND NOT EXISTS (
            SELECT 1 FROM evidence_rows INDEXED BY evidence_rows_kind
            WHERE thread_id = o.thread_id AND {gate_rows.RAN_AGAIN} AND seq > o.seq)"""
    stopped = f"NOT EXISTS ({went_on}) OR EXISTS ({failed})"
    condition = f"band = 'halt' AND coalesce(decided, time) >= ? AND ({stopped})"
    return _oldest_first(("used", "replaced"), condition, thread, since)


def used_last(thread: Threads = None) -> Op[list[Entry]]:
    """A thread's newest request, if people's answer to it was taken.

    Of several threads, only those whose lease nobody has given back. A late row of an earlier run
    can hide such a request from `cut_short`.
    """
    newer = "SELECT 1 FROM evidence_requests n WHERE n.thread_id = evidence_requests.thread_id"
    condition = f"band = 'halt' AND NOT EXISTS ({newer} AND n.seq > evidence_requests.seq)"
    if not isinstance(thread, str):
        leased = "SELECT thread_id FROM evidence_threads WHERE lease IS NOT NULL"
        condition += f" AND thread_id IN ({leased})"
    return _oldest_first(("used",), condition, thread)


def withdrawn_last(thread: Threads = None) -> Op[list[Entry]]:
    """The withdrawn requests after which their thread has not asked, finished or been deleted."""
    since = """SELECT 1 FROM evidence_rows INDEXED BY evidence_rows_kind
        WHERE thread_id = evidence_requests.thread_id AND seq > evidence_requests.seq
        AND kind IN ('request', 'deleted', 'end') AND (kind <> 'end' OR body LIKE ?)"""
    condition = f"band = 'halt' AND NOT EXISTS ({since})"
    return _oldest_first(("withdrawn",), condition, thread, '%"ended":"finished"%')


def unsettled(threads: Sequence[str] | None) -> Op[list[tuple[str, str]]]:
    """The thread and id of each closed request that its thread may be stuck on, oldest first."""
    found: list[Entry] = []
    starts = range(0, len(threads or ()), read.PAGE)
    for part in [None] if threads is None else [threads[at : at + read.PAGE] for at in starts]:
        for query in (cut_short, used_last, withdrawn_last):
            found += yield from query(part)
    return [(entry.thread_id, entry.id) for entry in sorted(found, key=lambda one: str(one.time))]


def _oldest_first(
    statuses: tuple[str, ...], condition: str, thread: Threads, *more: str
) -> Op[list[Entry]]:
    params = [thread] if isinstance(thread, str) else thread or []
    only = "" if thread is None else f"AND thread_id IN {marks(params)}"
    condition = f"status IN {marks(statuses)} {only} AND {condition}"
    found = yield from select(condition, *statuses, *params, *more)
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


def lines(thread: str) -> Op[list[tuple[Entry, str]]]:
    """The thread's entries, each with its fingerprint."""
    query = f"SELECT {_COLUMNS}, fingerprint FROM evidence_requests WHERE thread_id = ?"
    return [(Entry(*line[:-1]), line[-1]) for line in (yield from ask(query, thread))]


def shared_id(thread: str) -> Op[tuple[str, str] | None]:
    """One of the thread's requests whose id another thread lists too, and that thread."""
    found = yield from ask(
        "SELECT a.id, b.thread_id FROM evidence_requests a JOIN evidence_requests b "
        "ON b.id = a.id AND b.thread_id <> a.thread_id WHERE a.thread_id = ? LIMIT 1",
        thread,
    )
    return (found[0][0], found[0][1]) if found else None


@contextmanager
def well_formed(row: Row) -> Iterator[None]:
    """Turn whatever reading a damaged request raises into one clear error."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise EvidenceError(
            f"the request at row {row.seq} of thread {row.thread!r} is not as the log writes it; "
            "run verify"
        ) from error


def cases(thread: str | None, ids: Sequence[str], upto: int = read.END) -> Op[list[Case]]:
    """These requests as their rows tell them, oldest first. With no thread, wherever they are.

    Rows after the one numbered `upto` are left out.
    """
    by_request: defaultdict[tuple[str, str | None], list[Row]] = defaultdict(list)
    wanted = set(ids)
    for row in (yield from read.about(ids)):
        numbered = isinstance(row.seq, int) and 0 < row.seq <= upto  # SQLite also stores 2.5.
        if thread not in (None, row.thread) or not numbered or str(row.request) not in wanted:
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
