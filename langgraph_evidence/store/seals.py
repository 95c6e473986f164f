"""The newest row of each thread, and the log's own copy of its seals.

The copy lets a seal name the one before and an export carry a proof. It is no evidence: whoever can
cut the log can change it too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.seal import Seal
from langgraph_evidence.store import read
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.ops import COMMIT, Op, Sql, ask

_NEWEST = "FROM evidence_seals ORDER BY number DESC LIMIT 1"


def heads(visit: Callable[[Row], object]) -> Op[None]:
    page = yield from read.threads()
    while page:
        found = yield from ask(
            f"""WITH t (id) AS (VALUES {",".join(["(?)"] * len(page))})
            SELECT r.thread_id, r.seq, r.body FROM t JOIN evidence_rows r ON r.thread_id = t.id
            AND r.seq = (SELECT max(seq) FROM evidence_rows WHERE thread_id = t.id)""",
            *page,
        )
        for item in found:
            visit(Row(*item))
        page = yield from read.threads(page[-1])


def lengths(threads: Sequence[str]) -> Op[list[tuple[str, int]]]:
    """About how many rows each of these threads has."""
    last = "SELECT max(seq) FROM evidence_rows WHERE thread_id = t.id"
    names = ",".join(["(?)"] * len(threads))
    found = dict(
        (yield from ask(f"WITH t (id) AS (VALUES {names}) SELECT id, ({last}) FROM t", *threads))
    )
    return [(name, max(seq, 1) if type(seq := found.get(name)) is int else 1) for name in threads]


def last_before(time: str) -> Op[list[tuple[str, int]]]:
    """Each thread that has a row dated before this time, and the number of its last such row."""
    return ask("SELECT thread_id, max(seq) FROM evidence_rows WHERE time < ? GROUP BY 1", time)


def first_before(thread: str, after: int, time: str) -> Op[tuple[int, str]]:
    """The number and time of the first row after row `after` that is dated before this time."""
    query = "SELECT seq, time FROM evidence_rows WHERE thread_id = ? AND seq > ? AND time < ?"
    [(seq, dated)] = yield from ask(f"{query} ORDER BY seq LIMIT 1", thread, after, time)
    return seq, dated


def newest() -> Op[tuple[int, Seal | None]]:
    found = yield from ask(f"SELECT number, seal {_NEWEST}")
    return (found[0][0], Seal.parse(found[0][1])) if found else (0, None)


def newest_leaves() -> Op[list[str]]:
    found = yield from ask(f"SELECT leaves {_NEWEST}")
    return list(found[0][0].split("\n")) if found and found[0][0] else []


def add(backend: Backend, number: int, seal: Seal, leaves: list[str]) -> Op[None]:
    """Store a seal, in a transaction of its own. Only the newest seal keeps its leaves."""
    yield backend.lock("seals")
    if (yield from newest())[0] != number - 1:
        raise EvidenceError(
            "another seal was made at the same time; nothing was written; try again"
        )
    insert = "INSERT INTO evidence_seals (number, seal, leaves) VALUES (?, ?, ?)"
    yield [
        Sql("UPDATE evidence_seals SET leaves = NULL WHERE number = ?", (number - 1,)),
        Sql(insert, (number, seal.line, "\n".join(leaves))),
        COMMIT,
    ]
