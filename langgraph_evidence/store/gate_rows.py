"""The rows that a gate decides from, found without an index that anyone can edit."""

from __future__ import annotations

from collections.abc import Sequence

from langgraph_evidence.record.rows import Row
from langgraph_evidence.store.ops import Op, ask, marks

END = 2**62
"""Past every row."""
# Inside a JSON string the quotes would be escaped, so these match fields and nothing else.
_INPUT, _ACTOR, _NO = '%"given":"input"%', '%"actor":%', '%"verdict":"re%'
_FORKS = ('%"forks":%', '%"fork":true%', '%"source":"fork"%')
_BATCH = 500
# Asked for more, SQLite walks the whole thread. Asked for `seq` alone, it takes an index.
_SEQ = "SELECT seq FROM evidence_rows WHERE thread_id = ? AND"


def select(thread: str, condition: str, *params: object) -> Op[list[Row]]:
    query = (
        f"SELECT seq, body FROM evidence_rows WHERE thread_id = ? AND seq IN ({_SEQ} {condition})"
    )
    found = yield from ask(query, thread, thread, *params)
    return [Row(thread, *item) for item in sorted(found)]


def newest(thread: str, kind: str, limit: int, after: int = 0, before: int = END) -> Op[list[Row]]:
    """The last rows of a kind between two others, in order."""
    condition = f"kind = ? AND seq > ? AND seq < ? ORDER BY seq DESC LIMIT {limit:d}"
    return select(thread, condition, kind, after, before)


def last_input(thread: str, after: int, before: int = END) -> Op[int | None]:
    """The number of the last row between two others that began a run with new input."""
    condition = "kind = 'run' AND seq > ? AND seq < ? AND body LIKE ? ORDER BY seq DESC LIMIT 1"
    found = yield from select(thread, condition, after, before, _INPUT)
    return found[0].seq if found else None


def by_people(thread: str, first: int) -> Op[list[Row]]:
    """From this row on, the runs and checkpoints that name an actor or leave the main line."""
    named = " OR ".join(["body LIKE ?"] * (1 + len(_FORKS)))
    condition = f"kind IN ('run', 'checkpoint') AND seq >= ? AND ({named})"
    return select(thread, condition, first, _ACTOR, *_FORKS)


def checkpoints(thread: str, after: int, before: int) -> Op[list[Row]]:
    return select(thread, "kind = 'checkpoint' AND seq > ? AND seq < ?", after, before)


def of_checkpoint(thread: str, checkpoint: str) -> Op[int | None]:
    """The number of the row that stored a checkpoint."""
    condition = "kind = 'checkpoint' AND body LIKE ? ORDER BY seq DESC LIMIT 1"
    found = yield from select(thread, condition, f'%"checkpoint":"{checkpoint}"%')
    return found[0].seq if found else None


def _ids(thread: str, condition: str, *params: object) -> Op[list[str]]:
    query = f"SELECT request FROM evidence_rows WHERE thread_id = ? AND seq IN ({_SEQ} {condition})"
    found = yield from ask(f"{query} ORDER BY seq", thread, thread, *params)
    return list(dict.fromkeys(request for (request,) in found if request))


def last_requests(thread: str, limit: int) -> Op[list[str]]:
    return _ids(thread, f"kind = 'request' ORDER BY seq DESC LIMIT {limit:d}")


def objected_to(thread: str) -> Op[list[str]]:
    """The requests that have a receipt with a rejection or a request for changes."""
    return _ids(thread, "kind = 'receipt' AND body LIKE ?", _NO)


def objected_and_unsettled(thread: str) -> Op[list[str]]:
    """Of those, the ones that were replaced or withdrawn, or whose node has yet to get the no."""
    has = "EXISTS (SELECT 1 FROM evidence_rows r WHERE r.request = evidence_rows.request AND r.kind"
    unsettled = f"({has} IN ('replaced', 'withdrawn')) OR NOT {has} IN ('stopped', 'pass')))"
    return _ids(thread, f"kind = 'receipt' AND body LIKE ? AND {unsettled}", _NO)


def about(requests: Sequence[str]) -> Op[list[Row]]:
    """The rows about these requests, in whichever threads they stand."""
    # Given a thread too, a planner that takes it for a short one would walk all of its rows.
    query, found = "SELECT thread_id, seq, body FROM evidence_rows WHERE request IN", []
    for start in range(0, len(requests), _BATCH):
        part = requests[start : start + _BATCH]
        found += yield from ask(f"{query} {marks(part)}", *part)
    return [Row(*item) for item in sorted(found)]
