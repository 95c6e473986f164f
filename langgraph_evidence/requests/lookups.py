"""Asking the log once for what all the gates of a run would each ask."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

Query = Callable[[str], Op[list[str]]]
"""Finds the ids of some of a thread's requests, from its rows and nothing else."""


class Tip(NamedTuple):
    """A thread's newest row. The hash alone would not do: anyone can append an old row again."""

    seq: int
    hash: str

    @classmethod
    def of(cls, txn: Txn) -> Tip:
        return cls(txn.seq, txn.head)


class Lookups:
    """An answer holds until the thread has another row, whoever wrote it."""

    def __init__(self) -> None:
        self._answers: dict[Query, tuple[Tip, list[str]]] = {}

    def ids(self, txn: Txn, query: Query) -> Op[list[str]]:
        tip, found = self._answers.get(query, (None, []))
        if tip != Tip.of(txn):
            found = yield from txn.query(query(txn.thread))
            self._answers[query] = Tip.of(txn), found
        return [*found]
