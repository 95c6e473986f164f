"""Finding things in a database: ids by prefix, threads, decisions, and what `explain` needs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import get_args

from langgraph_evidence.approval.case import ANSWERABLE, OBSERVED, UNSIGNED, Case, Entry, Status
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import explain
from langgraph_evidence.history.events import Rows
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json, canonical
from langgraph_evidence.requests import today
from langgraph_evidence.store import read, requests, search
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session

MAX_PAGE = 10_000
CHOICES = {
    "verdict": ("approve", "reject", "request_changes", "deny", *UNSIGNED),
    "status": get_args(Status),
}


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
    entry = yield from request(prefix)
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
            policies[digest] = yield from read.policy(digest)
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
    extents = yield from search.extents(after, page_size(limit))
    found = {one.thread: one._asdict() for one in extents}
    for listed, now in (yield from today.restated(session.cipher, session.policy)).values():
        if thread := found.get(listed.thread_id):
            thread["waiting"] += (now.status == "waiting") - (listed.status == "waiting")
    return list(found.values())


def decisions(
    session: Session,
    equal: Mapping[str, str | None],
    approver: str | None,
    text: str | None,
    since: times.When | None,
    until: times.When | None,
    after: str | None,
    limit: int,
) -> Op[list[dict[str, Json]]]:
    equal = {key: None if value is None else str(value) for key, value in equal.items()}
    for key, choices in CHOICES.items():
        if (given := equal[key]) is not None:
            equal[key] = re.sub("[- ]", "_", given.strip().lower())
            if equal[key] not in choices:
                raise EvidenceError(f"{given[:40]!r} is no {key}; use one of {', '.join(choices)}")
    beyond = None if after is None else (yield from request(after))
    restated = []
    if equal["status"] or equal["verdict"] or approver is not None:
        outdated = yield from today.restated(session.cipher, session.policy)
        restated = [now for _, now in outdated.values()]
    text, period = text and text.strip(), times.span(since, until)
    found = yield from search.decisions(
        session.db.backend, equal, approver, text, period, beyond, page_size(limit), restated
    )
    for place, entry in enumerate(found):
        if entry.status in ANSWERABLE:
            with suppress(EvidenceError):  # It stays listed, and `explain` says what is wrong.
                found[place] = (yield from _case_today(session, entry)).entry()
    observed = yield from requests.cases(None, [e.id for e in found if e.band == OBSERVED])
    bands = {case.id: {"band": "act", "observed": case.header.rule.observed} for case in observed}
    plain = ("seq", "time", "name", "rule", "band", "status", "verdict", "decided", "expires")
    return [
        {
            "request": entry.id,
            "thread": entry.thread_id,
            **{key: getattr(entry, key) for key in plain},
            "approvers": [person for person in entry.approvers.split("\n") if person],
            **bands.get(entry.id, {}),
        }
        for entry in found
    ]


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
