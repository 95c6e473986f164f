"""Reading the enrolments and revocations, and a policy together with them."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple, TypeVar

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.roster import THREAD, Roster
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read
from langgraph_evidence.store.ops import Op, ask

# SQLite takes a fraction or text for a row's number, which would put that row among earlier ones.
_IN_CHAIN = "seq > 0 AND seq = CAST(seq AS BIGINT)"
_NEWEST = f"""SELECT log, newest.seq, newest.body FROM evidence_meta LEFT JOIN (
    SELECT seq, body FROM {read.BY_KIND} AND kind = 'receipt' AND {_IN_CHAIN}
    ORDER BY seq DESC LIMIT 1
) AS newest ON TRUE"""
_ROWS = f"SELECT seq, body FROM evidence_rows WHERE thread_id = ? AND {_IN_CHAIN} ORDER BY seq"
_MAX_KEPT = 8
Given = TypeVar("Given", Policy, Policy | None)


class _Head(NamedTuple):
    log: str
    seq: int | None
    """Without it, a copy of an older receipt would bring back the roster of that time."""
    receipt: str | None


class Reader:
    """Works the roster out again only if it has a new receipt, as rows never change."""

    def __init__(self) -> None:
        self._kept: dict[_Head, Roster] = {}

    def now(self) -> Op[Roster]:
        head = _Head(*(yield from ask(_NEWEST, THREAD))[0])
        if (found := self._kept.get(head)) is None:
            found = yield from _load(head)
            self._kept = {head: found, **(self._kept if len(self._kept) < _MAX_KEPT else {})}
        return found


def rows() -> Op[list[Row]]:
    return [Row(THREAD, seq, str(body)) for seq, body in (yield from ask(_ROWS, THREAD))]


def _load(head: _Head) -> Op[Roster]:
    found = (yield from rows()) if head.receipt else []
    logged: dict[str, Policy] = {}
    for row in found:
        with suppress(EvidenceError):  # It is damaged, and vouches for nothing.
            if isinstance(row, kinds.Receipt) and (digest := str(row.policy)) not in logged:
                logged[digest] = yield from read.policy(digest)
    return Roster(found, logged, head.log)


now = Reader().now


def current(policy: Given) -> Op[Given]:
    """The policy with everyone who is enrolled under it, and without the revoked keys."""
    if policy is None or policy.enrolment is None:
        return policy
    return (yield from now()).under(policy)


def logged(digest: str) -> Op[Policy]:
    """Like `current`, for a logged policy. `as_of` then gives it as a row knew it."""
    return (yield from current((yield from read.policy(digest))))
