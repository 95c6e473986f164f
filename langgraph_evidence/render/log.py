"""Rows in words: a thread's on their branches, or some kinds of row across all threads."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from langgraph_evidence.approval.show import visible
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.history.branches import numbered
from langgraph_evidence.history.events import SHORT, is_reference
from langgraph_evidence.record import channels, times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.kinds import Checkpoint, Write
from langgraph_evidence.record.rows import Row
from langgraph_evidence.render import rows
from langgraph_evidence.render.blocks import Section, table_or
from langgraph_evidence.store import gate_rows, read, search
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session

LOG_COLUMNS, EMPTY_LOG = ("row", "time", "branch", "what happened"), "No row matches."
_REGISTER_COLUMNS = ("time", "thread", "row", "what happened")
_COPIED = ("seq", "time", "kind", "node", "request")


def log(
    session: Session,
    thread: str | None,
    kinds: Collection[str] = (),
    node: str | None = None,
    request: str | None = None,
    branch: int | None = None,
    since: times.When | None = None,
    until: times.When | None = None,
    last: int | None = None,
) -> Iterator[dict[str, Json]]:
    """The items of `Ledger.log`. A thread is read a page at a time."""
    kinds = [kinds] if isinstance(kinds, str) else kinds
    kinds = {kind.strip().lower() for item in kinds for kind in item.split(",")}
    if unknown := sorted(kinds - set(rows.KINDS)):
        raise EvidenceError(f"{unknown[0]!r} is no kind of row; use {', '.join(rows.KINDS)}")
    start, end = times.span(since, until)
    if thread is not None:
        session.read(search.existing(thread, or_archived=True))
    elif not kinds:
        raise EvidenceError("name a thread, or the kinds of row to list from all, such as erased")
    elif branch is not None:
        raise EvidenceError("branches are numbered within a thread; name the thread")
    if request is not None:
        entry = session.read(lookup.request(request))
        if thread not in (None, entry.thread_id):
            raise EvidenceError(f"request {entry.id} is in thread {entry.thread_id!r}")
        request = entry.id

    def fits(row: Row) -> bool:
        about = (not kinds or row.kind in kinds) and request in (None, row.request)
        return about and node in (None, row.node) and (start or "") <= row.time <= (end or row.time)

    with lookup.readable(thread):
        chosen: Iterable[tuple[Row, int | None, int | None]]
        if thread is None:
            found = filter(fits, session.rows_everywhere(sorted(kinds)))
            in_time = sorted(found, key=lambda row: (row.time, row.thread, row.seq))
            chosen = ((row, None, None) for row in in_time)
        else:
            placed = numbered(session.rows(thread))
            chosen = (each for each in placed if fits(each[0]) and branch in (None, each[1]))
        chosen = iter(chosen if last is None else deque(chosen, lookup.page_size(last)))
        while page := list(islice(chosen, read.PAGE)):
            for (row, _, _), item in zip(
                page, session.read(items(session.cipher, page)), strict=True
            ):
                yield ({"thread": row.thread} if thread is None else {}) | item


def items(
    cipher: Cipher | None, page: Sequence[tuple[Row, int | None, int | None]]
) -> Op[list[dict[str, Json]]]:
    """Each row with its branch and its words. Without a `cipher`, no value is read."""
    credits = {}
    for row, _, _ in page:
        if found := (yield from _credit(row)):
            credits[row] = found
    quoting = [*(row for row, _, _ in page), *credits.values()]
    values = (yield from _quoted_values(cipher, quoting)) if cipher else {}
    return [
        {key: getattr(row, key) for key in _COPIED}
        | {"branch": number, "forks_from": origin}
        | {"text": rows.say(row, values[row.thread].marking if values else None, credits.get(row))}
        for row, number, origin in page
    ]


def _credit(row: Row) -> Op[Row | None]:
    """For a write that no step made, the row that names who did: its run, or the edited state."""
    with suppress(EvidenceError, LookupError):  # A damaged row names nobody.
        if isinstance(row, Write) and not row.adopted:
            if row.task == channels.NULL_TASK and row.run:
                return next(iter((yield from gate_rows.run_of(row))), None)
            if row.run is None and row.node is None:
                for saved in (yield from search.after(row.thread, "checkpoint", row.seq, 1)):
                    edits = isinstance(saved, Checkpoint) and saved.source == "update"
                    return saved if edits and saved.fields.get("parent") == row.checkpoint else None
    return None


def _quoted_values(cipher: Cipher, page: list[Row]) -> Op[dict[str, read.Values]]:
    """By thread, only the short values that the lines quote, whatever the kind of each row."""
    digests, found = defaultdict[str, list[str]](list), {}
    for row in page:
        quoted = filter(is_reference, (row.fields.get(key, {}) for key in SHORT))
        digests[row.thread] += [digest for field in quoted for digest in field.values()]
    for thread, wanted in digests.items():
        found[thread] = yield from read.values(cipher, thread, wanted)
    return found


def log_line(item: Json) -> tuple[str, str, str, str]:
    """Row, time, branch and words. A fork gets one more lane, as in a drawing of a history."""
    number, origin = item["branch"], item["forks_from"]
    start = f"Branch {number} starts from the state at row {origin}. " if origin else ""
    lanes = "| " * min(number - 1, 3) + str(number)
    return str(item["seq"]), times.shown(item["time"]), lanes, start + item["text"]


def sections(items: Json) -> list[Section]:
    if items and "thread" in items[0]:
        return register(items)
    return [Section("Log", [table_or(EMPTY_LOG, LOG_COLUMNS, [log_line(item) for item in items])])]


def register(items: Json) -> list[Section]:
    lines = [
        (times.shown(item["time"]), visible(item["thread"]), str(item["seq"]), item["text"])
        for item in items
    ]
    return [Section("Register", [table_or(EMPTY_LOG, _REGISTER_COLUMNS, lines)])]
