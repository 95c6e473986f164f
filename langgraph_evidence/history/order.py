"""The order in which things happened, which is not always the order of the rows.

LangGraph saves a step in the background while the next one runs, so a save can stand after rows
about later steps. Only the rows of one run are moved, because only they share a clock.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice

from langgraph_evidence.history.branches import Placed
from langgraph_evidence.record import channels, kinds, times
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read
from langgraph_evidence.verify.report import MALFORMED


def as_happened(placed: Iterable[Placed]) -> Iterator[tuple[Placed, str]]:
    """Each row with the time at which it happened, as far as the rows tell."""
    for run, together in groupby(placed, lambda each: each[0].fields.get("run")):
        while block := list(islice(together, read.PAGE)):
            rows = [row for row, _, _ in block]
            keys = {row.seq: (row.time, 0) for row in rows}
            if run is not None:
                with suppress(*MALFORMED):  # Damaged rows stay where they are.
                    keys = _keys(rows)
                    block.sort(key=lambda each: keys[each[0].seq])
            yield from ((each, keys[each[0].seq][0]) for each in block)


def _keys(rows: Sequence[Row]) -> dict[int, tuple[str, int]]:
    """By row, its time, and its rank among rows of that time. Equal keys keep the log's order."""
    saves = [row for row in rows if isinstance(row, kinds.Checkpoint)]
    keys = {row.seq: (_made(row), 1) for row in saves}
    made = {(row.ns, row.checkpoint): keys[row.seq][0] for row in saves}
    followed = {(row.ns, row.parent): keys[row.seq][0] for row in reversed(saves)}
    for row in rows:
        if isinstance(row, kinds.TaskWrites):
            if row.task == channels.NULL_TASK:  # What the caller brought comes before any step.
                keys[row.seq] = made.get((row.ns, row.checkpoint), ""), 2
            else:  # A task has ended by the time that the next state is made.
                keys[row.seq] = min(row.time, followed.get((row.ns, row.checkpoint), "~")), 0
    # All other rows are in order already, but may be written well after what they record.
    bound, saved = "~", dict[str | None, str]()
    for row in reversed(rows):
        if isinstance(row, kinds.TaskWrites) and row.task != channels.NULL_TASK:
            saved[row.node] = keys[row.seq][0]
        elif not isinstance(row, kinds.Stored):
            # A call can finish after the start of the transaction that dates its row.
            bound = min(bound, row.fields.get("finished", row.time))
            if isinstance(row, kinds.Outcome):  # It was no later than what its node saved next.
                bound = min(bound, saved.get(row.node, "~"))
            keys[row.seq] = bound, 0
    start = min((time for time, _ in keys.values() if time), default=rows[0].time)
    keys = {seq: (time or start, rank if time else -1) for seq, (time, rank) in keys.items()}
    return keys | {row.seq: (start, -2) for row in rows if isinstance(row, kinds.Run)}


def _made(row: kinds.Checkpoint) -> str:
    with suppress(*MALFORMED):
        return min(row.time, times.of_checkpoint(row.checkpoint) or row.time)
    return row.time
