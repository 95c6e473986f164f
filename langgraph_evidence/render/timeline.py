"""A page of a thread's rows in words, in the order in which things happened.

Unlike the log, it gets past a damaged row, because its reader has to be shown which row that is.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup, order
from langgraph_evidence.history.branches import numbered
from langgraph_evidence.history.events import failed
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import FORMAT, Json
from langgraph_evidence.record.rows import Row, row_body
from langgraph_evidence.render import log
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify.report import MALFORMED

_UNREADABLE = row_body({"v": FORMAT, "kind": "unreadable", "time": ""})
_TEXTS = ("kind", "node", "request", "run", "checkpoint", "parent", "ns")


class Timeline(NamedTuple):
    rows: list[dict[str, Json]]
    """Items as from `Ledger.log`, each with `happened` and `failed`."""
    earlier: int | None
    """A row of the page before."""
    later: int | None
    fault: str | None
    """Why the rows quote no actors, reasons or errors."""


def page(session: Session, thread: str, at: int | None, size: int) -> Timeline:
    """The page that has row `at`, or else the last."""
    ordered = order.as_happened(numbered(map(_readable, session.rows(thread))))
    earlier, shown = None, list(islice(ordered, size))
    while (following := list(islice(ordered, size))) and all(
        row.seq != at for (row, _, _), _ in shown
    ):
        earlier, shown = shown[-1][0][0].seq, following
    placed, fault = [each for each, _ in shown], None
    try:
        with lookup.readable(thread):
            items = session.read(log.items(session.cipher, placed))
    except EvidenceError as error:
        items, fault = session.read(log.items(None, placed)), str(error)
    for item, ((row, _, _), happened) in zip(items, shown, strict=True):
        item |= {"happened": happened, "failed": failed(row)}
        item |= {"text": "This row cannot be read."} if row.body == _UNREADABLE else {}
    return Timeline(items, earlier, following[0][0][0].seq if following else None, fault)


def _readable(row: Row) -> Row:
    """The row or, if it is too damaged to be given a place, one that stands in for it."""
    with suppress(EvidenceError, *MALFORMED):
        placeable = not isinstance(row, kinds.Stored) or row.checkpoint
        if placeable and all(isinstance(row.fields.get(key, ""), str) for key in _TEXTS):
            return row
    return Row(row.thread, row.seq, _UNREADABLE)
