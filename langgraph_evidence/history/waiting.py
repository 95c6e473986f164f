"""Finding the waiting request that a person means by the start of its id."""

from __future__ import annotations

from langgraph_evidence.approval import guard
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.requests import inbox
from langgraph_evidence.store import requests
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session


def waiting(session: Session, prefix: str) -> dict[str, Json]:
    """The request's payload. Closed requests match too, so an old prefix finds no new request."""

    def find() -> Op[dict[str, Json]]:
        entry = yield from lookup.request(prefix, "`pending` lists those that wait")
        case = yield from requests.case_of(entry)
        case, payload = yield from inbox.shown(session.cipher, session.policy, case)
        if case.status in ("replaced", "withdrawn"):
            raise EvidenceError(guard.closure(case).message)
        if case.status not in ("waiting", "review"):
            raise EvidenceError(f"request {case.id} was decided already ({case.verdict})")
        if case.expired(timestamp()):
            raise EvidenceError(
                f"request {case.id} has expired; its gate asks again when the thread is resumed"
            )
        return payload

    return session.read(find())
