"""Deriving the request index from the rows."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph_evidence.approval.case import Case
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import ERASED, Json, canonical
from langgraph_evidence.record.encode import Encoder
from langgraph_evidence.record.rows import Row
from langgraph_evidence.requests.fields import request_from
from langgraph_evidence.store import requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.read import Values


def fingerprint(encoder: Encoder, name: str, action: Json) -> str:
    """The same for equal actions in one thread. It is keyed, so it gives no action away."""
    return encoder.mac("action " + canonical([name, action]))


def mark(encoder: Encoder, case: Case, values: Values) -> str:
    """A stored request's fingerprint. All partly erased actions get the same one."""
    action = request_from(case.as_proposed, values).sections["action"]
    return ERASED if ERASED in canonical(action) else fingerprint(encoder, case.header.name, action)


def cases(rows: Iterable[Row]) -> dict[str, Case]:
    found: dict[str, Case] = {}
    for row in rows:
        if isinstance(row, kinds.Request):
            found[row.request] = Case.of([row])
        elif row.request in found:
            found[row.request].apply(row)
    return found


def reindex(txn: Txn, rows: Iterable[Row], values: Values) -> None:
    requests.clear(txn)
    for case in cases(rows).values():
        requests.add(txn, case, mark(txn.encoder, case, values))
