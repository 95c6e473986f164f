"""Deriving the request index from the rows."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph_evidence.approval.case import Case
from langgraph_evidence.ledger.fields import request_from
from langgraph_evidence.record.canonical import ERASED, Json, canonical
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.read import Values


def fingerprint(txn: Txn, name: str, action: Json) -> str:
    """Equal for equal actions in one thread, and no help in guessing one without its secret."""
    return txn.encoder.mac("action " + canonical([name, action]))


def cases(rows: Iterable[Row]) -> dict[str, Case]:
    found: dict[str, Case] = {}
    for row in rows:
        if row.kind == "request":
            found[row.fields["request"]] = Case.of([row])
        elif row.request in found:
            found[row.request].apply(row)
    return found


def reindex(txn: Txn, rows: Iterable[Row], values: Values) -> None:
    requests.clear(txn)
    for case in cases(rows).values():
        action = request_from(case, values).sections["action"]
        # What is left of an action no longer tells it from another, and a gate must know that.
        lost = ERASED in canonical(action)
        requests.add(txn, case, ERASED if lost else fingerprint(txn, case.header.name, action))
