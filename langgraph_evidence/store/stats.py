"""Pages and totals over the request index, that take no longer as the record grows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from langgraph_evidence.approval.case import Entry
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import requests
from langgraph_evidence.store.ops import Op, ask, marks


class Signature(NamedTuple):
    rule: str
    asked: str
    receipt: Row


def _listed(status: str, now: str, moved: Mapping[str, str]) -> tuple[str, list[str]]:
    """The condition for a status. `moved` has the true one wherever the index is out of date."""
    arrived = [id for id, true in moved.items() if true == status]
    stayed = f"status = ? AND id NOT IN {marks(list(moved))}" if moved else "status = ?"
    condition = f"({stayed} OR id IN {marks(arrived)})" if arrived else stayed
    params = [status, *moved, *arrived]
    # A decided request stays listed past its expiry: its thread must wake to ask again.
    if status == "decided":
        return condition, params
    return f"{condition} AND (expires IS NULL OR expires > ?)", [*params, now]


def count(status: str, now: str, moved: Mapping[str, str]) -> Op[int]:
    listed, params = _listed(status, now, moved)
    ((total,),) = yield from ask(f"SELECT count(*) FROM evidence_requests WHERE {listed}", *params)
    return int(total)


def oldest(
    status: str, now: str, moved: Mapping[str, str], skip: int, limit: int
) -> Op[list[Entry]]:
    listed, params = _listed(status, now, moved)
    # The expression keeps the planner from walking the time index past every closed request.
    return requests.select(f"{listed} ORDER BY time || id LIMIT {limit:d} OFFSET {skip:d}", *params)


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
