"""A thread's root graph as a tree of steps: what ran in each, and which state keys it changed.

Lineage, the grid and the check of recorded runs all read this. It is made in one pass, and
compares values by their references, so a growing list is never put together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from langgraph_evidence.approval.case import Case
from langgraph_evidence.history import lookup
from langgraph_evidence.history.stored import COUNTERS, channels_of, members_of, part_of
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.channels import START
from langgraph_evidence.record.decode import Legible
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Unproven, holds
from langgraph_evidence.store import read, search
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session

GOTO = "branch:to:"
_CALLER = "00000000-0000-0000-0000-000000000000"
Write = tuple[str, Json]
"""A channel, and its value still unread."""


@dataclass(eq=False)
class Task:
    """A node that finished. With no `id`, its output was not saved, and `row` is a checkpoint."""

    node: str
    id: str | None
    row: Row
    on: Step
    writes: list[Write]
    cases: list[Case]
    unproven: bool = False
    """Only what was left of an erased checkpoint says that it ran."""

    @property
    def shown(self) -> str | Unproven:
        return Unproven(self.node) if self.unproven else self.node

    @property
    def stopped(self) -> bool:
        """A gate turned it away, and none let it through."""
        return any(c.stopped for c in self.cases) and not any(c.passes for c in self.cases)


@dataclass(eq=False)
class Step:
    """A checkpoint, or writes that were made on one: a `Command`'s, or those not yet applied."""

    row: Row
    parent: Step | None
    how: Literal["tasks", "edit", "copy", "unrecorded"]
    checkpoint: Row
    next: list[str]
    tasks: list[Task] = field(default_factory=list)
    changed: dict[str, Json] = field(default_factory=dict)
    """Each key's new value, unread. For a key that is not in `values`, a list of writes."""
    values: dict[str, Json] = field(default_factory=dict)
    depth: int = 0
    since: dict[str, Step] = field(default_factory=dict)
    """On this branch, the step that last changed each key."""
    ran: dict[str, Step] = field(default_factory=dict)
    """On this branch, the step in which each node last finished."""

    def of(self, node: str) -> list[Task]:
        return [task for task in self.tasks if task.node == node]


def is_key(channel: str) -> bool:
    return channel == "__root__" or not channel.startswith(("__", GOTO, "join:"))


class Trail:
    def __init__(self, thread: str, rows: list[Row], values: Legible) -> None:
        self.thread, self.values = thread, values
        self.steps: list[Step] = []
        self.head: Step | None = None
        """Where the thread stands. None if it has no state, or was deleted."""
        self.tasks: list[Task] = []
        self.runs = {row.fields["run"]: row for row in rows if row.kind == "run"}
        self.last_end = next((row for row in reversed(rows) if row.kind == "end"), None)
        self.on: dict[str, list[Row]] = defaultdict(list)
        """The rows of the tasks at each checkpoint."""
        self.cases: dict[str, list[Case]] = defaultdict(list)
        """By the root task that holds the gate, as `node:id`."""
        self._used: dict[tuple[str, str], list[Case]] = defaultdict(list)
        self._tips: dict[str, tuple[Step, Step]] = {}
        saved = self._sort(rows)
        continued = {row.fields.get("parent") for row in saved if _source(row) == "loop"}
        deleted = next((row for row in reversed(rows) if row.kind == "deleted"), None)
        for row in saved:
            id = row.fields["checkpoint"]
            tip = step = self._saved(row)
            for edit, writes in self._commands(id):
                tip = self._unapplied(edit, tip, "edit", writes, [])
            self._tips[id] = (step, tip)
            if id not in continued and (tasks := self._finished(id, tip)):
                writes = [write for task in tasks for write in task.writes]
                tip = self._unapplied(tasks[-1].row, tip, "tasks", writes, tasks)
            self.head = self.head if deleted and row.seq < deleted.seq else tip
        self.deleted = None if self.head else deleted
        """The row that deleted the thread or erased it whole, unless it has started anew."""

    def of_graph(self, name: str | None) -> bool:
        graphs = {row.fields.get("graph") for row in self.runs.values()}
        return name is None or name in graphs or not graphs

    def _sort(self, rows: list[Row]) -> list[Row]:
        saved: dict[str, Row] = {}
        by_request: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            if row.request:
                by_request[row.request].append(row)
            elif "ns" not in row.fields and "writes" in row.fields:
                self.on[row.fields["checkpoint"]].append(row)
            elif "ns" not in row.fields and row.kind == "checkpoint":
                saved[row.fields["checkpoint"]] = row
        for case in (Case.of(own) for own in by_request.values() if own[0].kind == "request"):
            self.cases[task := case.task.partition("|")[0]].append(case)
            for run in {row.fields.get("run") for row in (*case.passes, case.stopped) if row}:
                self._used[task.rpartition(":")[0], str(run)].append(case)
        return [saved[id] for id in sorted(saved)]  # Ids sort by time, so parents come first.

    def _writes(self, row: Row) -> list[Write]:
        data = self.values.top(row.fields["data"])
        return [
            (channel, data[position] if isinstance(data, list) else data)
            for position, (_, channel) in enumerate(row.fields["writes"])
        ]

    def _commands(self, checkpoint: str) -> Iterable[tuple[Row, list[Write]]]:
        """What callers sent with `Command`. Each row repeats the writes of those before it."""
        taken: set[int] = set()
        for row in self.on[checkpoint]:
            if row.kind == "write" and row.fields["task"] == _CALLER:
                indexes = [index for index, _ in row.fields["writes"]]
                pairs = zip(indexes, self._writes(row), strict=True)
                yield row, [write for index, write in pairs if index not in taken]
                taken.update(indexes)

    def _finished(self, checkpoint: str, on: Step, child: Row | None = None) -> list[Task]:
        found: dict[str, Task] = {}
        for row in self.on[checkpoint]:
            later = (
                child and row.seq > child.seq and row.fields.get("run") != child.fields.get("run")
            )
            if row.kind == "write" and row.node and not later:
                id, writes = row.fields["task"], self._writes(row)
                if "__return__" not in dict(writes):  # A `@task` inside a node.
                    found[id] = Task(row.node, id, row, on, writes, self.cases[f"{row.node}:{id}"])
        return list(found.values())

    def _unapplied(
        self,
        row: Row,
        on: Step,
        how: Literal["edit", "tasks"],
        made: list[Write],
        tasks: list[Task],
    ) -> Step:
        sent = [name.removeprefix(GOTO) for name, _ in made if name.startswith(GOTO) and not tasks]
        step = Step(row, on, how, on.checkpoint, [*on.next, *sent], tasks, _by_key(made))
        return self._add(step)

    def _saved(self, row: Row) -> Step:
        fields, source = row.fields, _source(row)
        base, tip = self._tips.get(fields.get("parent", ""), (None, None))
        step = Step(row, base, "copy", row, fields.get("next", []))
        channels, made = channels_of(self.values, row), []
        if legible := isinstance(channels, dict) and "$opaque" not in channels:
            step.values = {key: node for key, node in channels.items() if is_key(key)}
        if source == "loop" or "adopted" in fields:
            step.parent, step.how = tip, "tasks"
            step.tasks = self._ran(row, base, tip)
            if "unsaved" in fields or tip is None:
                step.how = "unrecorded"
        elif source == "update":
            step.how = "edit"
        if base and source in ("loop", "update"):
            made = [write for task in step.tasks for write in task.writes]
            for other in self.on[fields["parent"]]:  # An update's, or a `DeltaChannel`'s on exit.
                own = other.fields.get("run") == fields.get("run") and other.seq < row.seq
                if own and not other.node and other.fields["task"] != _CALLER:
                    made += self._writes(other) if "fork" not in fields else []
        written = _by_key(made)
        if not legible:  # Erased or opaque: the writes still say which keys were set.
            step.changed = written
            return self._add(step)
        versions, before = (
            self._versions(row, "channel"),
            base and self._versions(base.row, "channel"),
        )
        deltas = self._deltas(row) | (self._deltas(base.row) if base else set())
        sent = self._sent(base, step.parent)
        for key in deltas & written.keys():  # Its writes say more than a snapshot, and are shorter.
            step.values.pop(key, None)
        for key, node in step.values.items():
            moved = not before or before.get(key) != versions.get(key)
            same = base and key in base.values and base.values[key] == node
            if key in sent:
                moved, same = key in written, sent[key] == node
            elif key in deltas or (base and key not in base.values and key in base.since):
                # A snapshot alone changes nothing. What a fork wrote is not stored apart from it.
                moved = key in written or (moved and "fork" in fields and not same)
            if moved and (not same or ERASED in str(node)):
                step.changed[key] = node
        step.changed |= {key: made for key, made in written.items() if key not in step.values}
        return self._add(step)

    def _ran(self, row: Row, base: Step | None, tip: Step | None) -> list[Task]:
        """Under `durability="exit"`, only the checkpoint itself shows which nodes ran."""
        tasks = self._finished(row.fields["parent"], tip, row) if tip else []
        seen, before = self._versions(row, "seen"), self._versions(base.row, "seen") if base else {}
        if base and not self._versions(base.row, "channel"):
            return tasks
        known = {task.node for task in tasks} | {
            other.node  # It failed, and its error handler took over.
            for other in self.on[row.fields.get("parent", "")]
            if other.kind == "error" and other.fields.get("run") == row.fields.get("run")
        }
        on, run = tip or Step(row, None, "unrecorded", row, []), str(row.fields.get("run"))
        return tasks + [
            Task(node, None, row, on, [], self._used[node, run], holds(seen[node]))
            for node in seen
            if before.get(node) != seen[node] and node not in known
            if node == START or not node.startswith("__")
        ]

    def _sent(self, base: Step | None, tip: Step | None) -> dict[str, Json]:
        sent: dict[str, Json] = {}
        while tip and tip is not base:
            sent, tip = {key: made[-1] for key, made in tip.changed.items()} | sent, tip.parent
        return sent

    def _versions(self, row: Row, which: Literal["channel", "seen"]) -> dict[str, Json]:
        name = "channel_versions" if which == "channel" else "versions_seen"
        found = self.values.read(part_of(self.values, row.fields["data"], "checkpoint", name))
        return found if isinstance(found, dict) and "$opaque" not in found else {}

    def _deltas(self, row: Row) -> set[str]:
        found = self.values.top(part_of(self.values, row.fields["data"], "metadata", COUNTERS))
        return set(dict(members_of(self.values, found))) if isinstance(found, dict) else set()

    def _add(self, step: Step) -> Step:
        if parent := step.parent:
            step.depth, step.since, step.ran = parent.depth + 1, parent.since, parent.ran
        step.since = step.since | dict.fromkeys(step.changed, step)
        step.ran = step.ran | {task.node: step for task in step.tasks}
        self.steps.append(step)
        self.tasks += step.tasks
        return step


def _source(row: Row) -> str:
    return str(row.fields.get("source"))


def _by_key(writes: list[Write]) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for channel, node in writes:
        if is_key(channel):
            found.setdefault(channel, []).append(node)
    return found


@contextmanager
def opened(session: Session, thread: str) -> Iterator[Trail]:
    """A thread's trail. Damage that is met while it is in use raises `EvidenceError`."""
    with lookup.readable(thread):
        yield session.read(_load(session.cipher, thread))


def _load(cipher: Cipher, thread: str) -> Op[Trail]:
    yield from search.existing(thread)
    rows = yield from read.all_rows(thread)
    values = yield from read.sound_values(cipher, thread)
    # A trail reads every checkpoint, and the plain reader is the quicker where nothing is erased.
    return Trail(thread, rows, values.marking if values.erased else values.legible)
