"""The branch tree: how the checkpoints of a thread's root graph follow from each other.

A checkpoint names its parent. Going on from a checkpoint that already has a child is a fork, and
starts a new branch. Readers follow branches through `BranchTree`. Only the search for a delta
channel's snapshot in `state.py` walks parents itself, a page at a time and in any namespace.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from langgraph_evidence.record import kinds
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read


class Outline(NamedTuple):
    """All that the tree needs of a checkpoint, for a caller that cannot keep or lacks its row."""

    seq: int
    checkpoint: str
    parent: str | None
    run: str | None = None


C = TypeVar("C", bound=kinds.Checkpoint | Outline)
Placed = tuple[Row, int, int | None]
"""A row, its branch and, for a branch's first checkpoint, the row number that it forks from."""


class BranchTree(Generic[C]):
    """Takes checkpoints in the order of the log: all of a thread's, or those of any stretch."""

    def __init__(self, checkpoints: Iterable[C] = ()) -> None:
        self.by_id: dict[str, C] = {}
        """A checkpoint can be saved more than once, and this has its last save."""
        self._saves: list[C] = []
        self._children: dict[str | None, list[C]] = defaultdict(list)
        for checkpoint in checkpoints:
            self.add(checkpoint)

    def add(self, save: C) -> None:
        if earlier := self.by_id.get(save.checkpoint):
            self._children[earlier.parent].remove(earlier)
        self.by_id[save.checkpoint] = save
        self._saves.append(save)
        self._children[save.parent].append(save)

    def parent(self, child: kinds.Checkpoint | Outline) -> C | None:
        return self.by_id.get(child.parent or "")

    def children(self, parent: C) -> list[C]:
        return self._children.get(parent.checkpoint, [])

    def path_to(self, last: C) -> list[C]:
        """The checkpoints that lead to `last`, oldest first, and then `last` itself."""
        path = [last]
        # The limit ends the walk if damaged rows name each other as parents.
        while (parent := self.parent(path[-1])) and len(path) < len(self.by_id):
            path.append(parent)
        return path[::-1]

    def abandoned(self) -> Iterator[tuple[range, str | None]]:
        """The ranges of rows that forks skipped on the way to the newest checkpoint.

        Each comes with the run that forked, whose own first rows lie in that range too.
        """
        later, skipped = None, False
        for save in reversed(self._saves):
            if later and save.checkpoint == later.checkpoint:
                later = save
            elif later and save.checkpoint != later.parent:
                skipped = True
            else:
                if later and skipped:
                    yield range(save.seq + 1, later.seq), later.run
                later, skipped = save, False
        if later and skipped:  # The fork's parent lies before the stretch that the tree was given.
            yield range(later.seq), later.run


def root_checkpoints(rows: Iterable[Row]) -> list[kinds.Checkpoint]:
    return [row for row in rows if isinstance(row, kinds.Checkpoint) and not row.ns]


def root_writes(rows: Iterable[Row]) -> defaultdict[str, list[kinds.TaskWrites]]:
    """The rows that the root graph's tasks left at each checkpoint, by the checkpoint's id."""
    found = defaultdict(list)
    for row in rows:
        if isinstance(row, kinds.TaskWrites) and not row.ns:
            found[row.checkpoint].append(row)
    return found


def numbered(rows: Iterable[Row]) -> Iterator[Placed]:
    """Each row with the number of its branch, from 1. It keeps at most a page of rows in memory.

    A run's first rows precede its first checkpoint, so they wait until that shows their branch.
    All rows about a request stay on the branch on which it was opened.
    """
    tree = BranchTree[Outline]()
    of_checkpoint: dict[str, int] = {}
    of_request: dict[str, int] = {}
    current = newest = 1
    waiting: list[Row] = []

    def place(row: Row, origin: int | None = None) -> Placed:
        return row, of_request.setdefault(row.request, current) if row.request else current, origin

    for row in rows:
        origin, saved = None, row if isinstance(row, kinds.Checkpoint) and not row.ns else None
        if saved and saved.checkpoint not in tree.by_id:
            if (parent := tree.parent(saved)) and tree.children(parent):
                current, origin = (newest := newest + 1), parent.seq
            elif parent:
                current = of_checkpoint[parent.checkpoint]
            tree.add(Outline(saved.seq, saved.checkpoint, parent.checkpoint if parent else None))
        if saved:
            current = of_checkpoint.setdefault(saved.checkpoint, current)
        if saved or row.kind in ("run", "end") or len(waiting) >= read.PAGE:
            yield from map(place, waiting)
            waiting.clear()
        if waiting or row.kind == "run":
            waiting.append(row)
        else:
            yield place(row, origin)
    yield from map(place, waiting)
