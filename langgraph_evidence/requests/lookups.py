"""Asking the log once for what all the gates of a run would each ask."""

from __future__ import annotations

from collections.abc import Callable

from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

Query = Callable[[str], Op[list[str]]]
"""Finds the ids of some of a thread's requests, from its rows and nothing else."""


class Lookups:
    """An answer holds until the thread has another row, whoever wrote it."""

    def __init__(self) -> None:
        self._answers: dict[Query, tuple[str, list[str]]] = {}

    def ids(self, txn: Txn, query: Query) -> Op[list[str]]:
        head, found = self._answers.get(query, ("", []))
        if head != txn.head:
            found = yield from txn.query(query(txn.thread))
            self._answers[query] = txn.head, found
        return [*found]
