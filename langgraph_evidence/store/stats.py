"""Pages and totals over the request index, in a time that a long record does not stretch."""

from __future__ import annotations

from typing import NamedTuple

from langgraph_evidence.approval.case import Entry
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import requests
from langgraph_evidence.store.ops import Op, ask

# A decided request stays listed past its expiry: its thread must wake to ask again.
_LISTED = "status = ? AND (status = 'decided' OR expires IS NULL OR expires > ?)"


class Signature(NamedTuple):
    rule: str
    asked: str
    receipt: Row


def count(status: str, now: str) -> Op[int]:
    ((total,),) = yield from ask(
        f"SELECT count(*) FROM evidence_requests WHERE {_LISTED}", status, now
    )
    return int(total)


def oldest(status: str, now: str, skip: int, limit: int) -> Op[list[Entry]]:
    # The expression keeps the planner from walking the time index past every closed request.
    order = f"ORDER BY time || id LIMIT {limit:d} OFFSET {skip:d}"
    return requests.select(f"{_LISTED} {order}", status, now)


def signatures(since: str | None, limit: int) -> Op[list[Signature]]:
    """The receipts of the newest requests that people decided, at most `limit` requests."""
    found = yield from ask(
        f"""SELECT q.rule, q.time, r.thread_id, r.seq, r.body
        FROM (SELECT thread_id, id, rule, time FROM evidence_requests
              WHERE decided IS NOT NULL AND time >= ? ORDER BY time DESC LIMIT {limit:d}) q
        JOIN evidence_rows r ON r.thread_id = q.thread_id AND r.request = q.id
        WHERE r.kind = 'receipt'""",
        since or "",
    )
    return [Signature(rule, asked, Row(*row)) for rule, asked, *row in found]
