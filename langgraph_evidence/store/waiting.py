"""Queries for a page of waiting requests. They narrow the search, and decide nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langgraph_evidence.approval.case import ANSWERABLE, Case
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op, ask, column, marks
from langgraph_evidence.store.schema import IS_ANSWERABLE

BATCH, MAX_FIELDS = 100, 300
"""So many requests with so many fields each stay within what one statement can take."""


class Place(NamedTuple):
    """Where a request stands in the list. Places sort in the list's order."""

    time: str
    seq: int
    id: str
    thread_id: str


class Search(NamedTuple):
    """For the requests that the index has as open and not expired."""

    now: str
    thread: str | None
    rules: Mapping[str, str] | None
    """Only these rules, each with the latest time at which a request can have been made."""

    def where(self, after: Place | None) -> tuple[str, list[Any]]:
        parts = [f"{IS_ANSWERABLE} AND (expires IS NULL OR expires > ?)"]
        params: list[Any] = [self.now]
        if self.thread is not None:
            parts.append("thread_id = ?")
            params.append(self.thread)
        # `|| ''` keeps the planner from walking the time index past every closed request.
        if after is not None:
            parts.append("(time || '', seq, id) > (?, ?, ?)")
            params += after[:3]
        if self.rules is not None:
            parts.append(_either("rule = ? AND time || '' <= ?", len(self.rules)))
            params += [part for pair in self.rules.items() for part in pair]
        return f"FROM evidence_requests WHERE {' AND '.join(parts)}", params


def oldest(search: Search, after: Place | None, limit: int | None) -> Op[list[Place]]:
    """Each status is read alone, because the index has only those of one status in order."""
    source, params = search.where(after)
    page = "" if limit is None else f"ORDER BY time || '', seq, id LIMIT {limit:d}"
    one = f"SELECT * FROM (SELECT time, seq, id, thread_id {source} AND status = ? {page}) q"
    query = " UNION ALL ".join([one] * len(ANSWERABLE))
    found = yield from ask(query, *(part for status in ANSWERABLE for part in (*params, status)))
    return [Place(*item) for item in sorted(found)[:limit]]


def ids(search: Search, after: Place | None) -> Op[list[str]]:
    source, params = search.where(after)
    return column(f"SELECT id {source}", *params)


def opening_rows(ids: Sequence[str]) -> Op[list[tuple[Place, str | None]]]:
    """The body of the row that opened each of these requests, or None if it is missing."""
    query = """SELECT q.time, q.seq, q.id, q.thread_id, r.body FROM evidence_requests q
        LEFT JOIN evidence_rows r ON r.thread_id = q.thread_id AND r.seq = q.seq WHERE q.id IN"""
    found = yield from ask(f"{query} {marks(ids)}", *ids)
    return [(Place(*item[:4]), item[4]) for item in found]


def versions(keys: Sequence[tuple[str, str]] | None = None) -> Op[dict[tuple[str, str], object]]:
    """For each open request, or each of these: something that a new row or an erasure changes."""
    query = """SELECT q.thread_id, q.id, t.erasures,
            (SELECT count(*) FROM evidence_rows r WHERE r.request = q.id)
        FROM evidence_requests q LEFT JOIN evidence_threads t ON t.thread_id = q.thread_id WHERE"""
    if keys is None:
        found = yield from ask(f"{query} {IS_ANSWERABLE}")
    else:
        found = yield from _in_parts(f"{query} q.id IN", [id for _, id in keys])
    return {(thread, id): (erasures, rows) for thread, id, erasures, rows in found}


def closed_since(time: str) -> Op[list[tuple[str, str]]]:
    """The thread and id of each request for people that was opened since then, and is closed."""
    # `|| ''` keeps the planner from walking the status index past every closed request.
    closed = f"band = 'halt' AND status || '' NOT IN {ANSWERABLE}"
    query = f"SELECT thread_id, id FROM evidence_requests WHERE time >= ? AND {closed}"
    return [(thread, id) for thread, id in (yield from ask(query, time))]


def heads(threads: Sequence[str]) -> Op[dict[str, tuple[int, str]]]:
    """The number and time of each thread's newest row."""
    query = """SELECT r.thread_id, r.seq, r.time FROM evidence_threads t
        JOIN evidence_rows r ON r.thread_id = t.thread_id AND r.seq = (
            SELECT max(seq) FROM evidence_rows WHERE thread_id = t.thread_id)
        WHERE t.thread_id IN"""
    return {thread: (seq, time) for thread, seq, time in (yield from _in_parts(query, threads))}


def _in_parts(query: str, items: Sequence[str]) -> Op[list[Any]]:
    """The results of a query that ends with `IN`, for any number of items."""
    found = []
    for start in range(0, len(items), read.PAGE):
        part = items[start : start + read.PAGE]
        found += yield from ask(f"{query} {marks(part)}", *part)
    return found


def _either(condition: str, times: int) -> str:
    return f"({' OR '.join([f'({condition})'] * times) or 'FALSE'})"


def fields(cipher: Cipher, cases: Sequence[Case]) -> Op[dict[tuple[str, str], Value]]:
    """By thread and digest, the sound values of a batch's fields. Large requests are left out."""
    wanted = [(c.opened.thread, *c.fields) for c in cases if 0 < len(c.fields) <= MAX_FIELDS]
    if not wanted:
        return {}
    either = " OR ".join(f"(thread_id = ? AND digest IN {marks(each[1:])})" for each in wanted)
    query = f"SELECT thread_id, digest, salt, body FROM evidence_values WHERE {either}"
    found = {}
    for thread, *stored in (yield from ask(query, *(part for each in wanted for part in each))):
        if read.is_sound(value := cipher.reveal_value(Value(*stored))):
            found[thread, value.digest] = value
    return found


def last_runs(threads: Sequence[str]) -> Op[dict[str, Row]]:
    """The newest `run` row of each of a batch's threads."""
    if not threads:
        return {}
    query = f"""SELECT r.thread_id, r.seq, r.body FROM evidence_threads t
        JOIN evidence_rows r ON r.thread_id = t.thread_id AND r.seq = (
            SELECT max(seq) FROM evidence_rows INDEXED BY evidence_rows_kind
            WHERE thread_id = t.thread_id AND kind = 'run')
        WHERE t.thread_id IN {marks(threads)}"""
    return {item[0]: Row(*item) for item in (yield from ask(query, *threads))}
