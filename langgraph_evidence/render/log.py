"""A thread's rows in words, on their branches."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.history.branches import Placed, numbered
from langgraph_evidence.history.events import SHORT, is_reference
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render import rows
from langgraph_evidence.render.blocks import Section, table_or
from langgraph_evidence.store import read, search
from langgraph_evidence.store.session import Session

LOG_COLUMNS, EMPTY_LOG = ("row", "time", "branch", "what happened"), "No row matches."
_COPIED = ("seq", "time", "kind", "node", "request")


def log(
    session: Session,
    thread: str,
    kinds: Collection[str] = (),
    node: str | None = None,
    request: str | None = None,
    branch: int | None = None,
    since: times.When | None = None,
    until: times.When | None = None,
    last: int | None = None,
) -> Iterator[dict[str, Json]]:
    """The items of `Ledger.log`, read a page at a time."""
    kinds = [kinds] if isinstance(kinds, str) else kinds
    kinds = {kind.strip().lower() for item in kinds for kind in item.split(",")}
    if unknown := sorted(kinds - set(rows.KINDS)):
        raise EvidenceError(f"{unknown[0]!r} is no kind of row; use {', '.join(rows.KINDS)}")
    start, end = times.span(since, until)
    session.read(search.existing(thread))
    if request is not None:
        entry = session.read(lookup.request(request))
        if entry.thread_id != thread:
            raise EvidenceError(f"request {entry.id} is in thread {entry.thread_id!r}")
        request = entry.id
    chosen: Iterator[Placed] = (
        (row, number, origin)
        for row, number, origin in numbered(session.rows(thread))
        if (not kinds or row.kind in kinds) and node in (None, row.node)
        if request in (None, row.request) and branch in (None, number)
        if (start or "") <= row.time and (end is None or row.time <= end)
    )
    with lookup.readable(thread):
        if last is not None:
            chosen = iter(deque(chosen, lookup.page_size(last)))
        while page := list(islice(chosen, read.PAGE)):
            values = _quoted_values(session, thread, page).marking
            for row, number, origin in page:
                item = {key: getattr(row, key) for key in _COPIED}
                yield item | {"branch": number, "forks_from": origin, "text": rows.say(row, values)}


def _quoted_values(session: Session, thread: str, page: list[Placed]) -> read.Values:
    """Load only the short values that the lines quote, whatever the kind of each row."""
    quoted = [row.fields.get(key, {}) for row, _, _ in page for key in SHORT]
    digests = [digest for field in quoted if is_reference(field) for digest in field.values()]
    return session.read(read.values(session.cipher, thread, digests)) if digests else read.Values()


def log_line(item: Json) -> tuple[str, str, str, str]:
    """Row, time, branch and words. A fork gets one more lane, as in a drawing of a history."""
    number, origin = item["branch"], item["forks_from"]
    start = f"Branch {number} starts from the state at row {origin}. " if origin else ""
    lanes = "| " * min(number - 1, 3) + str(number)
    return str(item["seq"]), times.shown(item["time"]), lanes, start + item["text"]


def sections(items: Json) -> list[Section]:
    return [Section("Log", [table_or(EMPTY_LOG, LOG_COLUMNS, [log_line(item) for item in items])])]
