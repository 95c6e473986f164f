"""Finding things in a database: ids by prefix, threads, and what `explain` needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from langgraph_evidence.approval.case import Case, Entry
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import explain
from langgraph_evidence.history.events import Rows
from langgraph_evidence.record.canonical import Json, canonical
from langgraph_evidence.requests import today
from langgraph_evidence.store import archive, read, requests, roster, search
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session

MAX_PAGE = 10_000


def unique(found: list[str], what: str, prefix: str, hint: str) -> str:
    """The one id that a prefix stands for."""
    if prefix in found or (prefix and len(found) == 1):
        return prefix if prefix in found else found[0]
    if not (found and prefix):
        raise EvidenceError(f"there is no {what} {prefix[:80]!r}; {hint}")
    some = ", ".join(map(repr, found[:3]))
    raise EvidenceError(f"{prefix!r} starts more than one {what} ({some}); give more of the id")


def request(prefix: str, hint: str = "`decisions` lists them") -> Op[Entry]:
    prefix = str(prefix).strip().lower()
    found = yield from search.requests_starting(prefix, 3)
    id = unique(list(dict.fromkeys(entry.id for entry in found)), "request", prefix, hint)
    entry, *twins = (entry for entry in found if entry.id == id)
    if twins:
        raise EvidenceError(f"more than one thread has a request {id}; run verify")
    return entry


def thread(prefix: str) -> Op[str]:
    found = yield from search.threads_starting(prefix, 3)
    return unique(found, "thread", prefix, "`threads` lists them")


def explanation(session: Session, prefix: str) -> Op[dict[str, Json]]:
    """`explain`, from a bounded number of rows however long the thread is."""
    try:
        entry = yield from request(prefix)
    except EvidenceError as error:
        if not str(error).startswith("there is no") or not (yield from archive.count()):
            raise
        raise EvidenceError(f"{error}. If it was archived, give that folder as --db") from None
    with readable(thread := entry.thread_id):
        near = list((yield from read.request_rows(thread, entry.id)))
        case = explain.case_in(entry.id, Rows(near))
        call = f'"call":{canonical(case.opened.call)}'
        for kind in explain.kinds_before(case):
            found = yield from search.before(thread, kind.KIND, case.opened.seq, explain.REACH)
            # Of the tool calls and requests, only those with this call's id matter.
            near += [row for row in found if kind not in explain.USES or call in row.body]
        near += yield from search.after(thread, "checkpoint", case.opened.seq, explain.LAG)
        for row in explain.first_passes(case):
            near += yield from search.after(thread, "tool", row.seq, explain.REACH)
        rows, policies = Rows(near), {}
        values = yield from read.values_of(session.cipher, explain.sources(entry.id, rows).rows)
        for digest in {case.opened.policy, *(receipt.policy for receipt in case.receipts)}:
            policies[digest] = yield from roster.logged(digest)
        now = yield from _case_today(session, entry)
        return explain.explain(entry.id, rows, values.marking, policies, now)


def _case_today(session: Session, entry: Entry) -> Op[Case]:
    case = yield from requests.case_of(entry)
    return (yield from today.recount(session.cipher, session.policy, case))


def page_size(limit: int) -> int:
    if type(limit) is not int or not 1 <= limit <= MAX_PAGE:
        raise EvidenceError(f"the limit must be a whole number from 1 to {MAX_PAGE:,}")
    return limit


def threads(session: Session, after: str | None, limit: int) -> Op[list[dict[str, Json]]]:
    if not search.storable(after := None if after is None else str(after)):
        raise EvidenceError(f"{after!r} is not valid text, so no thread has that id")
    return (yield from recounted(session, (yield from search.extents(after, page_size(limit)))))


def recounted(session: Session, extents: list[search.Extent]) -> Op[list[dict[str, Json]]]:
    """The threads as items, each with the requests that wait under today's policy."""
    found = {one.thread: one._asdict() for one in extents}
    for listed, now in (yield from restated(session)):
        if thread := found.get(listed.thread_id):
            thread["waiting"] += (now.status == "waiting") - (listed.status == "waiting")
    return list(found.values())


def restated(session: Session) -> Op[list[tuple[Entry, Entry]]]:
    """As `today.restated`. If a damaged row stops that, a list goes by the index and is shown."""
    try:
        return list((yield from today.restated(session.cipher, session.policy)).values())
    except (AttributeError, LookupError, TypeError, ValueError):
        return []


@contextmanager
def readable(thread: str | None = None) -> Iterator[None]:
    """Turns the errors that a damaged row or value causes in a reader into one clear message."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        what = "the record" if thread is None else f"thread {thread!r}"
        raise EvidenceError(
            f"{what} is not as the log writes it ({type(error).__name__}); run verify"
        ) from error
