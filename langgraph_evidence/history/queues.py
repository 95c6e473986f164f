"""Requests as an approver is shown them, under today's policy: one alone, or an inbox's queues."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import ceil

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import OPEN, Case, Entry
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Request
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.requests import inbox, listing, today, troubles
from langgraph_evidence.requests.eligibility import Eligibility, Obstacle
from langgraph_evidence.requests.fields import load_request
from langgraph_evidence.requests.troubles import Trouble
from langgraph_evidence.store import read, requests, search
from langgraph_evidence.store.ops import Op, marks
from langgraph_evidence.store.session import Session

_NEARBY = 50  # A task's writes follow its pass, among the writes of tasks that ran in parallel.


@dataclass(frozen=True)
class Shown:
    case: Case
    request: Request
    signers: list[str]
    """While the request is open, only those whose signatures still count."""
    trouble: Trouble | None = None

    def obstacle(self, person: str | None, policy: Policy | None) -> Obstacle | None:
        """Why this person cannot sign it now, or None if they can."""
        eligibility = Eligibility.of(self.case, self.request, self.signers, timestamp())
        return eligibility.obstacle(person, policy)


@dataclass(frozen=True)
class Queue:
    status: str
    total: int
    page: int
    pages: int
    items: list[Shown]
    unreadable: list[dict[str, str]]
    """Damaged requests are listed apart, so that they do not hide the others."""


def shown(session: Session, entry: Entry) -> Op[Shown]:
    with lookup.readable(entry.thread_id):
        case = yield from requests.case_of(entry)
        facts, policy = (yield from today.facts(session.cipher, case)), session.policy
        counted_by = (yield from today.policy_for(case, policy)) if case.receipts else None
        case, payload = inbox.counted(facts, counted_by)
        signers = payload["signed_by"]
        if case.status not in ("waiting", "review"):
            signers = list(dict.fromkeys(receipt.approver for receipt in case.receipts))
        stuck = None
        with suppress(EvidenceError), lookup.readable():  # Another of its rows may be damaged.
            stuck = yield from troubles.stuck_in(session.log, policy, entry.thread_id)
        own = stuck.get(case.id) if stuck else None
        trouble = yield from troubles.trouble_of(session.log, policy, case, facts, own)
        return Shown(case, Request.from_payload(payload), signers, trouble)


def next_for(
    session: Session, person: str | None, can_see: Callable[[Case], bool], but: str
) -> str | None:
    """The id of the most urgent request, other than `but`, that this person can sign.

    Call it through `ledger.using` alone: it is no `Op`. `can_see` takes a request's `Case`.
    """
    only = listing.Filter(approver=person)
    found = session.read(listing.pending(session.log, session.policy, only, None, None))
    cases = [case for case, _ in found if case.id != but and can_see(case)]
    cases.sort(key=lambda case: (case.status == "review", case.deadline.time or "~"))
    return cases[0].id if cases else None


def queues(session: Session, pages: Mapping[str, int], size: int) -> Op[dict[str, Queue]]:
    """For each status in `pages`, that page of its requests, oldest first."""
    restated = yield from today.restated(session.cipher, session.policy)
    statuses = {id: entry.status for id, (_, entry) in restated.items()}
    now, found = timestamp(), {}
    for status, wanted in pages.items():
        total = yield from requests.count(status, now, statuses)
        # Pages vanish as requests are decided. Whoever is on one gets the last that is left.
        last = ceil(total / size) or 1
        queue = found[status] = Queue(status, total, min(wanted, last), last, [], [])
        entries = yield from requests.oldest(status, now, statuses, (queue.page - 1) * size, size)
        for entry in entries:
            try:
                queue.items.append((yield from shown(session, entry)))
            except EvidenceError as error:
                queue.unreadable.append({"thread": entry.thread_id, "why": str(error)})
    return found


def edited(thread: str | None) -> Op[set[str]]:
    """The open requests whose thread was edited since. The index lists those with no task."""
    found = yield from requests.select(f"status IN {marks(OPEN)} AND task = ''", *OPEN)
    return {entry.id for entry in found if thread in (None, entry.thread_id)}


def unknown(session: Session, role: str | None, approver: str | None) -> Op[list[str]]:
    """Whichever of the two no policy knows, in words. It is probably misspelt."""
    logged = (yield from read.policies()).values() if role or approver else ()
    policies = [*map(Policy.from_document, logged), session.policy]
    people = [pair for policy in policies if policy for pair in policy.approvers.items()]
    known = {
        ("role", role): {each for _, person in people for each in person.roles},
        ("approver", approver): {id for id, _ in people},
    }
    return [f"{kind} {name!r}" for (kind, name), ids in known.items() if name not in (None, *ids)]


def by_id(session: Session, thread: str, ids: Iterable[str]) -> Op[dict[str, Request]]:
    """Those of these requests that the thread has."""
    found = {}
    for id in ids:
        if case := (yield from requests.case(thread, id)):
            found[id] = yield from load_request(session.cipher, case)
    return found


def write_row(case: Case) -> Op[int | None]:
    """The number of the row in which the gate's step set its part of the state."""
    if case.passes and case.ended == "finished":
        task = case.task.rpartition(":")[2]
        rows = yield from search.after(case.opened.thread, "write", case.passes[-1].seq, _NEARBY)
        for row in rows:
            if isinstance(row, kinds.Write) and row.task == task:
                return row.seq
    return None


def waiting(session: Session, prefix: str) -> Op[dict[str, Json]]:
    """The payload of a request that can still be signed.

    Closed requests match too, so an old prefix finds no new request.
    """
    entry = yield from lookup.request(prefix, "`pending` lists those that wait")
    case = yield from requests.case_of(entry)
    case, payload = yield from inbox.shown(session.cipher, session.policy, case)
    if case.status in ("replaced", "withdrawn"):
        raise EvidenceError(guard.closure(case).message)
    if case.verdict == "cancelled":
        raise EvidenceError(f"request {case.id} was cancelled, and can no longer be signed")
    if case.status not in ("waiting", "review") and case.verdict != "expired":
        raise EvidenceError(f"request {case.id} was decided already ({case.verdict})")
    if case.expired(timestamp()):
        raise EvidenceError(f"request {case.id} has expired, and can no longer be approved")
    return payload
