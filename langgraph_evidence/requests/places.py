"""The requests that stand at a root checkpoint, found from the rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from langgraph_evidence.approval.case import Case
from langgraph_evidence.record import kinds
from langgraph_evidence.requests.lookups import Tip
from langgraph_evidence.store import read, requests
from langgraph_evidence.store.ops import Op

R = TypeVar("R", kinds.Request, kinds.Carried)


class Places:
    """A run's notes on where requests stand, so that many parallel gates read each row once.

    Rows are never changed, so the notes cannot go out of date: they are only added to.
    """

    def __init__(self, thread: str) -> None:
        self._thread, self._root, self._seen = thread, "", 0
        self._ids: defaultdict[tuple[str, str | None], set[str]] = defaultdict(set)
        """By place and task. A request that `update_state` has moved can be any task's."""
        self._tip: Tip | None = None
        """The thread's newest row when `at` last read."""

    def at(self, root: str, place: str, task: str, tip: Tip) -> Op[list[Case]]:
        """This task's requests at a gate, and those that wait there for a task; oldest first."""
        if (root, tip) != (self._root, self._tip):
            yield from self._read(root)
            self._tip = tip
        found = yield from self._cases(root, self._ids[place, task] | self._ids[place, None])
        return [case for case in found if case.loose or case.task == task]

    def all_at(self, root: str) -> Op[list[Case]]:
        yield from self._read(root)
        return (yield from self._cases(root, set[str]().union(*self._ids.values())))

    def _cases(self, root: str, ids: set[str]) -> Op[list[Case]]:
        found = yield from requests.cases(self._thread, list(ids))
        return [case for case in found if case.checkpoints[""] == root]

    def _read(self, root: str) -> Op[None]:
        self._tip = None  # In case the reading fails.
        if root != self._root:
            self._root, self._seen, self._ids = root, 0, defaultdict(set)
        opened = yield from self._since(kinds.Request, lambda row: row.checkpoints[""])
        moved = yield from self._since(kinds.Carried, lambda row: row.checkpoint)
        for row in opened:
            self._ids[row.place, row.task].add(row.request)
        for case in (yield from requests.cases(self._thread, [r.request for r in moved])):
            self._ids[case.opened.place, None].add(case.id)
        self._seen = max([self._seen, *(row.seq for row in (*opened, *moved))])

    def _since(self, kind: type[R], checkpoint: Callable[[R], str]) -> Op[list[R]]:
        """The new rows of a kind, back to one from before this checkpoint. Ids sort by time."""
        found: list[R] = []
        limit, before = 2, read.END
        while True:
            page = yield from read.newest(self._thread, kind.KIND, limit, self._seen, before)
            for row in reversed(page):
                with requests.well_formed(row):
                    if not isinstance(row, kind):
                        raise TypeError(f"it is listed as a {kind.KIND} row, and is none")
                    if checkpoint(row) < self._root:
                        return found
                found.append(row)
            if len(page) < limit:
                return found
            limit, before = min(limit * 8, 1000), page[0].seq
