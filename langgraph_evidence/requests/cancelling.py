"""Ending a request with no signature. A cancellation can only stop an action."""

from __future__ import annotations

from langgraph_evidence.approval import guard
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.requests import inbox, today
from langgraph_evidence.store import requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

MAX_CHARACTERS = 10_000


def cancel(txn: Txn, request: str, actor: str, reason: str) -> Op[dict[str, Json]]:
    """Returns the request's payload. Cancelling it twice is the same as once."""
    for name, text in (("actor", actor), ("reason", reason)):
        if not (isinstance(text, str) and text.strip() and len(text) <= MAX_CHARACTERS):
            raise EvidenceError(f"{name} must be text of 1 to {MAX_CHARACTERS:,} characters")
    yield from txn.require_no_gap()
    if (case := (yield from requests.case(txn.thread, request))) is None:
        raise EvidenceError(f"request {request} is listed but has no rows; run verify")
    if not case.cancelled:
        now = yield from today.recount(txn.cipher, txn.policy, case)
        if case.closed and not case.used:
            raise EvidenceError(f"{guard.closure(case).message}; nothing was cancelled")
        if not (case.can_be_cancelled and now.can_be_cancelled):
            why = "was let through" if case.passes else f"has its verdict already ({now.verdict})"
            raise EvidenceError(f"request {request} {why}; nothing was cancelled")
        inbox.note(txn, case, "cancelled", actor=txn.value(actor), reason=txn.value(reason))
    return (yield from txn.query(inbox.shown(txn.cipher, txn.policy, case)))[1]
