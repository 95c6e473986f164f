"""Reading through a thread: its rows in words, on their branches, and what its models cost."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup, prices
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.render import rows as words
from langgraph_evidence.store import read
from langgraph_evidence.store.session import Session

Placed = tuple[Row, int, int | None]
"""A row, its branch and, in a branch's first checkpoint, the row of the one that it forks from."""


def log(
    session: Session,
    thread: str,
    kinds: Collection[str] = (),
    node: str | None = None,
    request: str | None = None,
    branch: int | None = None,
    period: tuple[times.When | None, times.When | None] = (None, None),
    last: int | None = None,
) -> Iterator[dict[str, Json]]:
    """Each has seq, time, kind, node, request, branch, forks_from and text."""
    kinds = [kinds] if isinstance(kinds, str) else kinds
    kinds = {kind.strip().lower() for item in kinds for kind in item.split(",")}
    if unknown := sorted(kinds - set(words.KINDS)):
        raise EvidenceError(f"{unknown[0]!r} is no kind of row; use {', '.join(words.KINDS)}")
    since, until = times.span(*period)
    session.read(lookup.existing(thread))
    if request is not None:
        entry = session.read(lookup.request(request))
        if entry.thread_id != thread:
            raise EvidenceError(f"request {entry.id} is in thread {entry.thread_id!r}")
        request = entry.id
    chosen: Iterator[Placed] = (
        (row, number, origin)
        for row, number, origin in branches(session.rows(thread))
        if (not kinds or row.kind in kinds) and node in (None, row.node)
        if request in (None, row.request) and branch in (None, number)
        if (since or "") <= row.time and (until is None or row.time <= until)
    )
    if last is not None:
        with lookup.readable(thread):
            chosen = iter(deque(chosen, lookup.page_size(last)))
    with lookup.readable(thread):
        yield from _in_words(session, chosen)


def _in_words(session: Session, chosen: Iterator[Placed]) -> Iterator[dict[str, Json]]:
    while page := list(islice(chosen, read.PAGE)):
        lines = session.read(words.say_all(session.cipher, [row for row, _, _ in page]))
        for (row, number, origin), text in zip(page, lines, strict=True):
            about = {key: getattr(row, key) for key in ("seq", "time", "kind", "node", "request")}
            yield {**about, "branch": number, "forks_from": origin, "text": text}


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
        session.read(lookup.existing(thread))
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
