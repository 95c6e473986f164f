"""Queries for a page of waiting requests. They narrow the search, and decide nothing."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langgraph_evidence.approval.case import ANSWERABLE, Case, Entry
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read, requests
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op, ask, marks

BATCH, MAX_FIELDS = 100, 300
"""So many requests with so many fields each stay within what one statement can take."""
_ESCAPES = re.compile(r"(\\u....|\\.)+")
_LONGEST_PATTERN = 500


class Search(NamedTuple):
    now: str
    thread: str | None
    rules: Mapping[str, str] | None
    """Only these rules, each with the latest time at which a request can have been made."""
    members: Sequence[Sequence[tuple[str, Any]]]
    """Of each of these lists, the request's row must have one key with its value."""


def candidates(search: Search, after: Entry | None, limit: int | None) -> Op[list[Entry]]:
    """The requests that the index has as open and not expired, oldest first."""
    parts = [f"status IN {marks(ANSWERABLE)} AND (expires IS NULL OR expires > ?)"]
    params: list[Any] = [*ANSWERABLE, search.now]
    if search.thread is not None:
        parts.append("thread_id = ?")
        params.append(search.thread)
    if after is not None:
        parts.append("(time || '', seq, id) > (?, ?, ?)")
        params += after.time, after.seq, after.id
    if search.rules is not None:
        parts.append(_either("rule = ? AND time || '' <= ?", len(search.rules)))
        params += [part for pair in search.rules.items() for part in pair]
    if search.members:
        own = "r.thread_id = evidence_requests.thread_id AND r.seq = evidence_requests.seq"
        holds = " AND ".join(_either("r.body LIKE ?", len(each)) for each in search.members)
        parts.append(f"EXISTS (SELECT 1 FROM evidence_rows r WHERE {own} AND {holds})")
        params += [_pattern(*member) for each in search.members for member in each]
    # `|| ''` keeps the planner from walking the time index past every closed request.
    page = "ORDER BY time || '', seq, id" + ("" if limit is None else f" LIMIT {limit:d}")
    return requests.select(f"{' AND '.join(parts)} {page}", *params)


def _either(condition: str, times: int) -> str:
    return f"({' OR '.join([f'({condition})'] * times) or 'FALSE'})"


def _pattern(key: str, value: Any) -> str:
    """Matches this member of a JSON object however it is escaped, and perhaps more."""
    text = _ESCAPES.sub("%", json.dumps({key: value}, separators=(",", ":"))[2:-1])
    return f"%{text[:_LONGEST_PATTERN]}%"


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
    last = f"SELECT max(seq) FROM {read.BY_KIND} AND kind = 'run'"
    either = _either(f"thread_id = ? AND seq = ({last})", len(threads))
    query = f"SELECT thread_id, seq, body FROM evidence_rows WHERE {either}"
    found = yield from ask(query, *(thread for thread in threads for _ in range(2)))
    return {item[0]: Row(*item) for item in found}
