"""Finding the waiting request that a person means by the start of its id."""

from __future__ import annotations

from langgraph_evidence.approval import guard
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.ledger import inbox
from langgraph_evidence.ledger.session import Session
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.store import requests, search
from langgraph_evidence.store.ops import Op


def waiting(session: Session, prefix: str) -> dict[str, Json]:
    """Its payload. Closed requests count as matches, so that an old prefix finds no new request."""

    def find() -> Op[dict[str, Json]]:
        found = yield from search.requests_starting(prefix.strip().lower(), 2)
        if not found:
            raise EvidenceError(f"no request has an id that starts with {prefix}; see `pending`")
        if len(found) > 1:
            raise EvidenceError(f"several requests start with {prefix}; give more of the id")
        case = yield from requests.case_of(found[0])
        if case.status in ("replaced", "withdrawn"):
            raise EvidenceError(guard.closure(case).message)
        if case.status not in ("waiting", "review"):
            raise EvidenceError(f"request {case.id} was decided already ({case.verdict})")
        if case.expired(timestamp()):
            raise EvidenceError(
                f"request {case.id} has expired; its gate asks again when the thread is resumed"
            )
        request = yield from inbox.load_request(session.cipher, case)
        return inbox.payload(case, request, session.policy)

    return session.read(find())
