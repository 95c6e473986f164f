"""The requests with nothing new, read at once for a run that brings answers to others.

LangGraph runs every paused task again for each answer. A gate that only pauses again leaves its
request as if the run had never come, so it needs no transaction of its own.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from langgraph_evidence.approval.case import Case
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.requests.finding import Occurrence
from langgraph_evidence.store import requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op


class Unanswered:
    def __init__(self) -> None:
        self._found: dict[tuple[str, str, str, int], Case] = {}

    def read(self, txn: Txn, named: Collection[object]) -> Op[None]:
        """Call once the run's receipts are filed. It leaves out the requests that are `named`."""
        listed = yield from txn.query(requests.with_status(("waiting",), txn.thread))
        ids = [entry.id for entry in listed if entry.id not in named]
        with suppress(EvidenceError):  # The gate of a damaged request says what is wrong.
            for case in (yield from requests.cases(txn.thread, ids)):
                if len(case.rows) == 1:
                    row = case.opened
                    self._found[case.checkpoints[""], row.place, row.task, row.nth] = case

    def take(self, here: Occurrence) -> Case | None:
        """The request that this call of a gate opened, if it is one of these."""
        return self._found.pop((here.checkpoints[""], here.place, here.task, here.nth), None)
