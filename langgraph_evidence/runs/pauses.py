"""Not storing a gate's pause a second time.

LangGraph runs every paused task again when one of them is answered, and saves each pause over the
old one. A pause that is the same changes nothing in LangGraph's tables, so it needs no row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Interrupt

from langgraph_evidence.approval.request import is_payload
from langgraph_evidence.record import channels
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.state import TableWrite


class StoredPauses:
    """Of the tasks that a run has loaded, those that had stored nothing but a pause at gates."""

    def __init__(self) -> None:
        self._pauses: dict[tuple[str, str, str], object] = {}
        """By namespace, checkpoint and task. None once the run has saved a new pause or error."""
        self.at_gates: dict[str, Interrupt] = {}
        """The pauses of those tasks, by request."""

    def note(self, saved: CheckpointTuple) -> None:
        place, writes = saved.config["configurable"], saved.pending_writes or []
        counts = Counter(task for task, _, _ in writes)
        for task, channel, value in writes:
            if channel == channels.INTERRUPT and counts[task] == 1 and _at_gates(value):
                key = place.get("checkpoint_ns", ""), place["checkpoint_id"], task
                self._pauses.setdefault(key, value)
                self.at_gates |= {pause.id: pause for pause in _listed(value)}

    def repeated_by(
        self, writes: Sequence[TableWrite], serialise: Callable[[object], Typed | None]
    ) -> bool:
        """Whether these writes of one task are just what it has stored. Call for every save."""
        first = writes[0]
        key = first.ns, first.checkpoint, first.task
        pause = self._pauses.get(key)
        alone = len(writes) == 1 and first.channel == channels.INTERRUPT
        same = alone and pause is not None and serialise(pause) == first.value
        if not same and first.channel in channels.CONTROL:
            self._pauses[key] = None
        return same


def _listed(pauses: object) -> Sequence[Any]:
    return pauses if isinstance(pauses, list | tuple) else [pauses]


def _at_gates(pauses: object) -> bool:
    return all(isinstance(one, Interrupt) and is_payload(one.value) for one in _listed(pauses))
