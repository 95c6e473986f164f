"""A thread's root graph as a tree of steps: what ran in each, and which state keys it changed.

Lineage, the grid and the check of recorded runs all read this. It is made in one pass, and
compares values by their references, so a growing list is never put together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from langgraph_evidence.approval.case import Case
from langgraph_evidence.history import lookup
from langgraph_evidence.history.branches import BranchTree, root_checkpoints, root_writes
from langgraph_evidence.history.events import Rows
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.checkpoint import CheckpointView, is_legible, written_value
from langgraph_evidence.record.decode import Legible
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Unproven, holds
from langgraph_evidence.store import read, search
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session

ChannelWrite = tuple[str, Json]
"""A channel, and the value that was written to it, unread."""


@dataclass(eq=False)
class Task:
    """A node that finished. With no `id`, its output was not saved, and `row` is a checkpoint."""

    node: str
    id: str | None
    row: kinds.Stored
    started_from: Step
    writes: list[ChannelWrite]
    cases: list[Case]
    unproven: bool = False
    """Only what was left of an erased checkpoint says that the node ran."""

    @property
    def shown(self) -> str | Unproven:
        return Unproven(self.node) if self.unproven else self.node

    @property
    def stopped(self) -> bool:
        """Whether a gate stopped the task, and no gate let it through."""
        return any(c.stopped for c in self.cases) and not any(c.passes for c in self.cases)


@dataclass(eq=False)
class Step:
    """A checkpoint, or writes that no checkpoint holds yet: a `Command`'s, or finished tasks'."""

    row: kinds.Stored
    parent: Step | None
    how: Literal["tasks", "edit", "copy", "unrecorded"]
    checkpoint: kinds.Checkpoint
    next: list[str]
    tasks: list[Task] = field(default_factory=list)
    changed: dict[str, Json] = field(default_factory=dict)
    """Each key's new value, unread. For a key that is not in `values`, a list of writes."""
    values: dict[str, Json] = field(default_factory=dict)
    depth: int = 0
    last_change: dict[str, Step] = field(default_factory=dict)
    """On this branch, the step that last changed each key."""
    ran: dict[str, Step] = field(default_factory=dict)
    """On this branch, the step in which each node last finished."""

    def of(self, node: str) -> list[Task]:
        return [task for task in self.tasks if task.node == node]


class StepTree:
    def __init__(self, thread: str, rows: list[Row], values: read.Values) -> None:
        index, tree = Rows(rows), BranchTree(root_checkpoints(rows))
        self.thread, self.rows, self._branches = thread, index, tree
        self.marking = values.marking
        # Every checkpoint is read, so take the quicker reader unless there are erasures to mark.
        self.values: Legible = values.marking if values.erased or values.doubted else values.legible
        self.steps: list[Step] = []
        self.tasks: list[Task] = []
        self.head: Step | None = None
        """Where the thread stands. None if it has no state, or was deleted."""
        self.runs = {row.run: row for row in index.of_kind(kinds.Run)}
        self.last_end = index.last(kinds.End)
        self._doubted = _doubted(rows)
        self.rows_at = root_writes(rows)
        """The rows that tasks left at each checkpoint."""
        self.cases: dict[str, list[Case]] = defaultdict(list)
        """By the root task that holds the gate, as `node:id`."""
        self._used_by_run: dict[tuple[str, str | None], list[Case]] = defaultdict(list)
        for case in (Case.of(own) for own in index.requests.values() if own[0].kind == "request"):
            node, task = channels.root_task(case.task)
            self.cases[f"{node}:{task}"].append(case)
            for run in {row.run for row in (*case.passes, case.stopped) if row}:
                self._used_by_run[node, run].append(case)
        # For each checkpoint: its own step, and the last step after the `Command`s sent to it.
        made: dict[str | None, tuple[Step, Step]] = {}
        deleted = index.last(kinds.Deleted)
        for id, row in sorted(tree.by_id.items()):  # Ids sort by time, so parents come first.
            step = self._add_checkpoint(row, *made.get(row.parent, (None, None)))
            made[id] = step, (tip := self._add_commands(step))
            continued = any(child.source == "loop" for child in tree.children(row))
            if not continued and (tasks := self._saved_tasks(tip)):
                changed = _by_key([write for task in tasks for write in task.writes])
                step = Step(tasks[-1].row, tip, "tasks", row, tip.next, tasks, changed)
                if any(task.row.seq in self._doubted for task in tasks):
                    step.how = "unrecorded"
                tip = self._add(step)
            if not deleted or row.seq > deleted.seq:
                self.head = tip
        self.deleted = None if self.head else deleted
        """The row that deleted the thread or erased it whole, unless it has started anew."""

    def of_graph(self, name: str | None) -> bool:
        return of_graph(self.runs.values(), name)

    @cached_property
    def current(self) -> set[Step]:
        """The steps of the branch that the thread is on."""
        found, step = set(), self.head
        while step:
            found.add(step)
            step = step.parent
        return found

    def on_branch(self, row: Row, namespace: str) -> bool:
        """Whether a row that the task with this namespace wrote belongs to the current branch."""
        if channels.root_task(namespace)[1] in self._left_tasks:
            return False
        # A task that was never saved has no step, so only its place among the rows can tell.
        return not any(row.seq in span and row.run != run for span, run in self._left_rows)

    @cached_property
    def _left_rows(self) -> list[tuple[range, str | None]]:
        return list(self._branches.abandoned())

    @cached_property
    def _left_tasks(self) -> set[str | None]:
        saved = (step for step in self.steps if step.row is step.checkpoint)
        left = {task.id for step in saved if step not in self.current for task in step.tasks}
        return left - {task.id for step in self.current for task in step.tasks}

    def _add(self, step: Step) -> Step:
        if parent := step.parent:
            step.depth = parent.depth + 1
            step.last_change, step.ran = parent.last_change, parent.ran
        step.last_change = step.last_change | dict.fromkeys(step.changed, step)
        step.ran = step.ran | {task.node: step for task in step.tasks}
        self.steps.append(step)
        self.tasks += step.tasks
        return step

    def _add_commands(self, tip: Step) -> Step:
        """Add a step for each `Command` that was sent to a checkpoint, and return the last step."""
        seen: set[int] = set()  # Each row repeats the writes of the commands before it.
        for row in self.rows_at[tip.checkpoint.checkpoint]:
            if row.kind == "write" and row.task == channels.NULL_TASK:
                indexes = [index for index, _ in row.writes]
                pairs = zip(indexes, self._writes(row), strict=True)
                writes = [write for index, write in pairs if index not in seen]
                seen.update(indexes)
                nodes = [*tip.next, *filter(None, (channels.target_of(to) for to, _ in writes))]
                tip = self._add(Step(row, tip, "edit", tip.checkpoint, nodes, [], _by_key(writes)))
        return tip

    def _add_checkpoint(self, row: kinds.Checkpoint, base: Step | None, tip: Step | None) -> Step:
        """`base` is the step of its parent, and `tip` the last step after that one's commands."""
        step = Step(row, base, "edit" if row.source == "update" else "copy", row, list(row.next))
        if row.source == "loop" or row.adopted:
            step.parent, step.how = tip, "tasks" if tip and not row.unsaved else "unrecorded"
            step.tasks = self._saved_tasks(tip, row) if tip else []
            step.tasks += self._unsaved_tasks(step, base)
        if altered := not self._doubted.isdisjoint([row.seq, *(t.row.seq for t in step.tasks)]):
            step.how = "unrecorded"
        writes = [write for task in step.tasks for write in task.writes]
        if base is None or row.source not in ("loop", "update"):
            writes = []
        elif not row.fork:
            # Writes that have no node are an update's, or a `DeltaChannel`'s when a run exits.
            for other in self.rows_at[base.checkpoint.checkpoint]:
                own = other.run == row.run and other.seq < row.seq
                if own and not other.node and other.task != channels.NULL_TASK:
                    writes += self._writes(other)
        self._set_changes(step, base, _by_key(writes))
        if altered and base:  # An edit to the tables leaves the versions as they were.
            step.changed |= {
                k: node for k, node in step.values.items() if base.values.get(k) != node
            }
        return self._add(step)

    def _set_changes(self, step: Step, base: Step | None, written: dict[str, Json]) -> None:
        view = self._view(step)
        if not is_legible(stored := view.channels()):
            step.changed = written  # The writes still say which keys were set.
            return
        versions, before = view.versions(), self._view(base).versions() if base else {}
        deltas = {*view.delta_counters(), *(self._view(base).delta_counters() if base else ())}
        sent = _sent_by_commands(base, step.parent)
        for key, node in stored.items():
            # A `DeltaChannel`'s writes say more than its snapshot, and are shorter.
            if not channels.is_state_key(key) or (key in deltas and key in written):
                continue
            step.values[key] = node
            updated = not before or before.get(key) != versions.get(key)
            same = base and key in base.values and base.values[key] == node
            if key in sent:
                updated, same = key in written, sent[key] == node
            elif key in deltas or (base and key not in base.values and key in base.last_change):
                # A snapshot alone is no change, but what a fork wrote is stored only as a snapshot.
                updated = key in written or (updated and step.checkpoint.fork and not same)
            if updated and (not same or ERASED in str(node)):
                step.changed[key] = node
        step.changed |= {key: writes for key, writes in written.items() if key not in step.values}

    def _saved_tasks(self, start: Step, child: Row | None = None) -> list[Task]:
        """The tasks that finished at a step's checkpoint, less those of runs after `child`'s."""
        found: dict[str, Task] = {}
        for row in self.rows_at[start.checkpoint.checkpoint]:
            later = child and row.seq > child.seq and row.run != child.run
            if row.kind == "write" and row.node and not later:
                writes = self._writes(row)
                if channels.RETURN not in dict(writes):  # That marks a `@task` inside a node.
                    cases = self.cases[f"{row.node}:{row.task}"]
                    found[row.task] = Task(row.node, row.task, row, start, writes, cases)
        return list(found.values())

    def _unsaved_tasks(self, step: Step, base: Step | None) -> list[Task]:
        """Under `durability="exit"`, only the checkpoint itself shows which nodes ran."""
        if base and not self._view(base).versions():
            return []
        row, seen = step.checkpoint, self._view(step).versions_seen()
        before = self._view(base).versions_seen() if base else {}
        # A node that failed, and whose error handler took over, is seen but has not finished.
        failed = [
            e for e in self.rows_at[row.parent or ""] if e.kind == "error" and e.run == row.run
        ]
        known = {task.node for task in step.tasks} | {error.node for error in failed}
        start = step.parent or Step(row, None, "unrecorded", row, [])
        return [
            Task(node, None, row, start, [], self._used_by_run[node, row.run], holds(seen[node]))
            for node in seen
            if before.get(node) != seen[node] and node not in known
            if node == channels.START or not channels.is_internal(node)
        ]

    def _view(self, step: Step) -> CheckpointView[Legible]:
        return CheckpointView(self.values, step.checkpoint.data)

    def _writes(self, row: kinds.TaskWrites) -> list[ChannelWrite]:
        return [
            (channel, written_value(self.values, row.data, position))
            for position, (_, channel) in enumerate(row.writes)
        ]


def of_graph(runs: Iterable[kinds.Run], name: str | None) -> bool:
    """Whether a thread with these runs can be the named graph's."""
    graphs = {row.graph for row in runs}
    return name is None or name in graphs or not graphs


def _doubted(rows: list[Row]) -> set[int]:
    """The rows that no node is credited with, because anyone can have written their content.

    Those are the first root checkpoint after altered state was loaded, and what was adopted into a
    thread that the log already followed.
    """
    found, altered, followed = set(), False, False
    for row in rows:
        altered |= isinstance(row, kinds.Adopted) and row.altered
        if isinstance(row, kinds.Stored) and row.adopted and followed:
            found.add(row.seq)
        elif altered and isinstance(row, kinds.Checkpoint) and not row.ns:
            found.add(row.seq)
            altered = False
        followed |= isinstance(row, kinds.Checkpoint) and not row.adopted
    return found


def _sent_by_commands(base: Step | None, tip: Step | None) -> dict[str, Json]:
    """The last value that the steps after `base`, up to `tip`, wrote to each key."""
    sent: dict[str, Json] = {}
    while tip and tip is not base:
        sent, tip = {key: writes[-1] for key, writes in tip.changed.items()} | sent, tip.parent
    return sent


def _by_key(writes: list[ChannelWrite]) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for channel, node in writes:
        if channels.is_state_key(channel):
            found.setdefault(channel, []).append(node)
    return found


@contextmanager
def of_thread(session: Session, thread: str) -> Iterator[StepTree]:
    """A thread's steps. Damage that is met inside the `with` block raises `EvidenceError`."""

    def load() -> Op[StepTree]:
        yield from search.existing(thread)
        rows = yield from read.all_rows(thread)
        values = yield from read.sound_values(session.cipher, thread)
        return StepTree(thread, rows, values)

    with lookup.readable(thread):
        yield session.read(load())
