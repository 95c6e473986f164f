"""Reading through a thread: the branch of each row, and what its models cost."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from langgraph_evidence.history import lookup, prices
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read, search
from langgraph_evidence.store.session import Session

Placed = tuple[Row, int, int | None]
"""A row, its branch and, in a branch's first checkpoint, the row of the one that it forks from."""


def branches(rows: Iterable[Row]) -> Iterator[Placed]:
    """Branch 1 is the first. A root checkpoint whose parent has a child already starts the next.

    A run's rows can precede its first checkpoint, so they wait until that shows where they are.
    """
    known: dict[str, tuple[int, int]] = {}
    continued: set[str] = set()
    of_request: dict[str, int] = {}
    current = newest = 1
    held: list[Row] = []

    def place(row: Row, origin: int | None = None) -> Placed:
        number = of_request.setdefault(row.request, current) if row.request else current
        return row, number, origin

    for row in rows:
        fields, origin = row.fields, None
        root = row.kind == "checkpoint" and "ns" not in fields
        if root and (id := fields["checkpoint"]) not in known:
            if (parent := fields.get("parent")) in known:
                current = known[parent][0]
                if parent in continued:
                    current, origin = (newest := newest + 1), known[parent][1]
                continued.add(parent)
            known[id] = (current, row.seq)
        elif root:
            current = known[fields["checkpoint"]][0]
        if root or row.kind in ("run", "end") or len(held) >= read.PAGE:
            yield from map(place, held)
            held.clear()
        if held or row.kind == "run":
            held.append(row)
        else:
            yield place(row, origin)
    yield from map(place, held)


def cost(
    session: Session,
    listed: prices.Prices,
    thread: str | None,
    period: tuple[times.When | None, times.When | None],
) -> dict[str, Json]:
    """As `prices.total`, with `uncaptured`: the runs whose calls are not on record at all."""
    since, until = times.span(*period)
    if thread is not None:
        session.read(search.existing(thread))
    uncaptured = 0

    def of_kind(name: str, kind: str) -> Iterator[Row]:
        return (r for r in session.rows(name, [kind]) if (since or "") <= r.time <= (until or "~"))

    def calls() -> Iterator[Json]:
        nonlocal uncaptured
        for name in session.threads() if thread is None else [thread]:
            uncaptured += sum(row.fields.get("capture") is False for row in of_kind(name, "run"))
            yield from (row.fields for row in of_kind(name, "model"))

    with lookup.readable(thread):
        found = prices.total(calls(), listed)
    return found | {"cost": None if uncaptured else found["cost"], "uncaptured": uncaptured}
