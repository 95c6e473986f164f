"""Requests as an approver is shown them, under today's policy: one alone, or an inbox's cards."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import OPEN, Case, Entry
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Request
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.history.inbox import CanSee, Inbox, View, arranged
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.requests import inbox, overview, today, troubles
from langgraph_evidence.requests.batches import Key, Loaded, Reader
from langgraph_evidence.requests.eligibility import Eligibility, Obstacle
from langgraph_evidence.requests.fields import load_request
from langgraph_evidence.requests.troubles import Trouble
from langgraph_evidence.store import read, requests, roster, search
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
    damaged: bool = False
    """A field lacks its hash, or the fields and the header do not give the digest."""

    def obstacle(self, person: str | None, policy: Policy | None) -> Obstacle | None:
        """Why this person cannot sign it now, or None if they can."""
        eligibility = Eligibility.of(self.case, self.request, self.signers, timestamp())
        return eligibility.obstacle(person, policy)


def shown(session: Session, entry: Entry) -> Op[Shown]:
    with lookup.readable(entry.thread_id):
        case, policy = (yield from requests.case_of(entry)), session.policy
        counted_by = (yield from today.policy_for(case, policy)) if case.receipts else None
        loaded, stuck = Loaded((yield from today.facts(session.cipher, case)), counted_by), None
        with suppress(EvidenceError):  # Another of the thread's requests may be damaged.
            stuck = yield from troubles.stuck_in(session.log, policy, entry.thread_id)
        item = yield from _shown(session, loaded, stuck.get(case.id) if stuck else None)
        if item.case.status == "decided":
            signers = list(dict.fromkeys(receipt.approver for receipt in case.receipts))
            return replace(item, signers=signers)
        return item


def _shown(session: Session, loaded: Loaded, stuck: troubles.Stuck | None) -> Op[Shown]:
    facts, (case, signers) = loaded.facts, loaded.counted()
    trouble = yield from troubles.trouble_of(session.log, session.policy, case, facts, stuck)
    return Shown(case, facts.request, signers, trouble, troubles.is_damaged(facts))


def cards(session: Session, found: Inbox) -> tuple[dict[Key, Shown], bool]:
    """The requests on an inbox's pages, read afresh, and whether each is as expected."""
    listed = {one.key: one for queue in found.queues.values() for one in queue.on_page}

    def load() -> Op[dict[Key, Shown]]:
        reader, items = Reader(session.cipher, session.policy, timestamp()), {}
        for key, loaded in (yield from reader.load(list(listed))).items():
            with suppress(EvidenceError), lookup.readable():
                if isinstance(loaded, Loaded):
                    items[key] = yield from _shown(session, loaded, listed[key].stuck)
        return items

    items = session.read(load())
    doubted = []
    for key, one in listed.items():
        item = items.get(key)
        if item and item.case.opened.body != one.case.opened.body:
            item = None  # The row was changed, perhaps to a scope that this reader may not see.
            del items[key]
        expected = one.damaged, one.case.status, one.eligibility.signers
        if item is None or (item.damaged, item.case.status, item.signers) != expected:
            doubted.append(key)
    if doubted:
        overview.doubt(session, doubted)
    return items, not doubted


def next_for(session: Session, person: str | None, can_see: CanSee, but: str) -> str | None:
    """The id of the most urgent request, other than `but`, that this person can sign.

    Call it through `ledger.using` alone: it is no `Op`. `can_see` takes a request's `Case`.
    """
    if person is None:
        return None
    queues = arranged(session, View(person), can_see, {}, 2).queues
    ids = (one.case.id for name in ("waiting", "review") for one in queues[name].on_page)
    return next((id for id in ids if id != but), None)


def edited(thread: str | None) -> Op[set[str]]:
    """The open requests whose thread was edited since. The index lists those with no task."""
    found = yield from requests.select(f"status IN {marks(OPEN)} AND task = ''", *OPEN)
    return {entry.id for entry in found if thread in (None, entry.thread_id)}


def unknown(session: Session, role: str | None, approver: str | None) -> Op[list[str]]:
    """Whichever of the two no policy knows, in words. It is probably misspelt."""
    logged = (yield from read.policies()).values() if role or approver else ()
    policies = []
    for policy in filter(None, [*map(Policy.from_document, logged), session.policy]):
        policies.append((yield from roster.current(policy)))
    known = {
        ("role", role): {each for policy in policies for each in policy.roles},
        ("approver", approver): {id for policy in policies for id in policy.approvers},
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
