"""One request for its own page: finding it among those that may be seen, and checking it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from langgraph_evidence.approval.case import ANSWERABLE, Case, Entry
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import explain, lookup
from langgraph_evidence.history.events import Rows, failed
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.requests import today
from langgraph_evidence.store import read, requests, roster, search
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify import one_request
from langgraph_evidence.verify.report import Problem

SHORTEST_PREFIX = 8
_CANDIDATES = 20


def find(prefix: str, can_see: Callable[[Case], bool] | None) -> Op[Entry]:
    """As `lookup.request`, in a log that holds only the requests that may be seen.

    A shorter prefix than `SHORTEST_PREFIX` finds none of them, or all that it starts would have to
    be read. A request that cannot be read may be anyone's, so it is hidden.
    """
    if can_see is None:
        return (yield from lookup.request(prefix))
    prefix, found = prefix.strip().lower(), []
    if len(prefix) >= SHORTEST_PREFIX:
        for entry in (yield from search.requests_starting(prefix, _CANDIDATES)):
            with suppress(EvidenceError), lookup.readable():
                found += [entry] * can_see((yield from requests.case_of(entry)))
    lookup.unique([entry.id for entry in found], "request", prefix, "`decisions` lists them")
    return found[0]


def receipt_is_for(id: str, can_see: Callable[[Case], bool] | None) -> Op[Case | None]:
    """The request that a receipt with this id would go to, if there is one that may be seen."""
    try:
        with lookup.readable():
            cases = yield from requests.cases(None, [id])
    except EvidenceError:
        if can_see is None:
            raise
        return None
    return cases[0] if cases and (can_see is None or can_see(cases[0])) else None


def problems(session: Session, entry: Entry) -> Op[list[Problem]]:
    """What is wrong with the request's own record, as `verify` would find it under the policy.

    While it can be answered, a key that has left the policy is no damage: it just does not count.
    """
    trusted = [session.policy] if session.policy else []
    with suppress(EvidenceError), lookup.readable():
        if (yield from requests.case_of(entry)).status in ANSWERABLE:
            trusted = []
    return (yield from one_request.check(session.cipher, entry.thread_id, entry.id, trusted))


def explained_alone(session: Session, case: Case) -> Op[dict[str, Json]]:
    """`Ledger.explain` from the request's own rows, for when its thread's others cannot be used."""
    values = yield from read.values_of(session.cipher, case.rows)
    policies = {}
    for digest in {case.opened.policy, *(receipt.policy for receipt in case.receipts)}:
        policies[digest] = yield from roster.logged(digest)
    now = yield from today.recount(session.cipher, session.policy, case)
    return explain.explain(case.id, Rows(case.rows), values.marking, policies, now)


def tool_failed(case: Case, reach: int = explain.REACH) -> Op[bool]:
    """Whether the tool call in which the gate last passed ended in an error.

    A tool node can turn that error into a message for the model, and its step then finishes well.
    """
    if not (case.passes and case.opened.call):
        return False
    last = case.passes[-1]
    rows = yield from search.after(case.opened.thread, "tool", last.seq, reach)
    own = [
        row
        for row in rows
        if isinstance(row, kinds.Tool)
        and (row.call, row.run, row.task) == (case.opened.call, last.run, case.task)
    ]
    return any(map(failed, own))
