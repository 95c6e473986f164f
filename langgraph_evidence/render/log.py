"""A thread's rows in words, on their branches."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.history.timeline import Placed, branches
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render import rows as words
from langgraph_evidence.store import read, search
from langgraph_evidence.store.session import Session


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
    session.read(search.existing(thread))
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
