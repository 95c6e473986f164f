"""An execution: one attempt at one task, and the gates that it has met."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from langgraph_evidence.runs.continuity import Continuity


@dataclass(eq=False)
class Execution:
    ns: str
    """The task's namespace: `node:task_id` for it and for each task around it, joined by `|`."""
    node: str
    place: str
    """Like `ns`, without the ids that change when `update_state` makes a new checkpoint."""
    path: tuple[object, ...] = ()
    """LangGraph's path of the task within its step."""
    outer: Execution | None = None
    """The task that called this one, or that runs the subgraph which it is in."""
    ended: str | None = None
    """`finished`, `paused` or `failed`."""
    deciding: set[object] = field(default_factory=set)
    """The calls that are at their gates now."""
    calls: Counter[object] = field(default_factory=Counter)
    """How often each distinct gate call has been made. `lock` guards it."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    met: set[str] = field(default_factory=set)
    """The requests of the gates that were called so far."""
    attempts: list[tuple[str, int]] = field(default_factory=list)
    """Each request and attempt that is to get an `outcome` row when this execution ends."""
    drew: dict[str, Counter[str]] = field(default_factory=dict)
    """By request, the numbers that its guarded function has drawn from the task's counters."""
    continuity: Continuity | None = None
    """Its run's. A sync task cannot be cancelled, and may save a subgraph after the run's end."""

    @property
    def task_id(self) -> str:
        return self.ns.rpartition(":")[2]

    def outwards(self) -> Iterator[Execution]:
        """This execution, and then each one that it is nested in."""
        execution: Execution | None = self
        while execution:
            yield execution
            execution = execution.outer
