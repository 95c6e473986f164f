"""Filing the receipts that a caller resumes a thread with, before the thread goes on.

A resume value only carries a receipt here. The receipt is filed for the request that it names,
whatever id it was sent under, and gates then decide from the log.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TypeAlias

import orjson

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import OPEN
from langgraph_evidence.approval.receipt import MAX_TEXT, looks_like_receipt
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.requests import inbox, lifecycle
from langgraph_evidence.store import requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

WAKE = {"type": "gated_wake"}
"""Sent under a request's id to say that the log has news for it."""
Answers: TypeAlias = Mapping[str | None, object]
"""Resume values by the id that each was sent under, or under None."""


def is_for_gate(answer: object) -> bool:
    return has_receipts(answer) or _is_wake(answer)


def has_receipts(value: object) -> bool:
    values = value if isinstance(value, list) else [value]
    return bool(values) and all(map(_is_receipt, values))


def _is_receipt(value: object) -> bool:
    """A receipt may also be the JSON text that `langgraph-evidence sign` prints."""
    if isinstance(value, str | bytes) and len(value) <= MAX_TEXT:
        with suppress(orjson.JSONDecodeError):
            value = orjson.loads(value)
    return looks_like_receipt(value)


def _is_wake(answer: object) -> bool:
    return type(answer) is dict and answer.keys() == WAKE.keys() and answer == WAKE


def file(txn: Txn, value: object) -> Op[inbox.Filed]:
    """File a receipt. A used one may resume a task that was cut short: its gate rules on that."""
    filed = yield from inbox.file(txn, value)
    used = filed.refusal and filed.refusal.code == "already_used"
    if filed.case and used and (yield from inbox.unfinished(txn, filed.case)):
        return inbox.Filed(filed.case)
    return filed


def deliver(
    txn: Txn, run: str, answers: Answers, to_show: dict[str, ReceiptRefused]
) -> Op[ReceiptRefused | None]:
    """File a run's answers, and add to `to_show` each refusal that a waiting request can show.

    Returns a refusal if the run has nothing else to do, and no request waits to show it.
    """
    if txn.has_open_requests and any(map(is_for_gate, answers.values())):
        # Such a run holds the lease, so no other run is about to save a checkpoint.
        yield from lifecycle.withdraw_unsaved(txn)
    unshown, useful = None, False
    for address, answer in answers.items():
        addressee = (yield from txn.query(requests.case(txn.thread, address))) if address else None
        if addressee is None and not has_receipts(answer):
            useful = True  # It is for a plain interrupt(), or for a gate to refuse.
        elif addressee and _is_wake(answer):
            waits = yield from inbox.unfinished(txn, addressee)
            if waits or (yield from txn.query(inbox.cut_short(addressee))):
                useful = True
            else:
                unshown = guard.used(addressee) if addressee.used else guard.closure(addressee)
                inbox.refuse(txn, addressee, unshown, run=run)
        else:
            for value in answer if isinstance(answer, list) and answer else [answer]:
                filed = yield from file(txn, value)
                if filed.refusal is None:
                    useful = True
                elif request := (yield from _record_refusal(txn, run, filed, address)):
                    to_show[request], useful = filed.refusal, True
                else:
                    unshown = filed.refusal
    return None if useful else unshown


def _record_refusal(txn: Txn, run: str, filed: inbox.Filed, address: str | None) -> Op[str | None]:
    """Returns the waiting request whose next pause is to show the refusal, if any waits."""
    assert filed.refusal is not None
    found = yield from lifecycle.open_cases(txn, requests.with_status(OPEN, txn.thread))
    waiting, named = {case.id: case for case in found}, filed.case and filed.case.id
    shown = next((id for id in (address, named, *waiting) if id in waiting), None)
    case = waiting[shown] if shown else filed.case
    other = named if shown and named != shown else None
    inbox.refuse(txn, case, filed.refusal, run=run, names=other)
    return shown
