"""What a request's roles are to be told, and who has been told. Both are read from its rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import later, timestamp
from langgraph_evidence.requests import due, inbox, today
from langgraph_evidence.store import notices, requests
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op

NEWS_SECONDS = 24 * 3600
"""What happened longer ago is not announced, unless a thread still waits because of it."""
Type = Literal["waiting", "reminder", "escalated", "decided", "expired", "attention"]
Told: TypeAlias = tuple[str, str]
"""A role, and the name of one of its destinations."""


class Notice(NamedTuple):
    id: str
    """Every worker gives a notice the same one."""
    type: Type
    request: str
    name: str
    thread: str
    roles: tuple[str, ...]
    why: str | None
    """For `attention`."""
    told: frozenset[Told]


class Outlook(NamedTuple):
    notices: list[Notice]
    changes: str | None
    """When the next one falls due, if nothing happens to the request."""


class _Moment(NamedTuple):
    type: Type
    time: str
    which: str | int | None = None
    """Tells apart a request's notices of one type."""


def outlook(log: Log, policy: Policy | None, case: Case) -> Op[Outlook]:
    if case.header.rule.band not in ("halt", "review"):
        return Outlook([], None)
    with requests.well_formed(case.opened):
        case, now = (yield from today.recount(log.cipher, policy, case)), timestamp()
        moments, oldest = [*_endings(case)], later(now, -NEWS_SECONDS)
        if case.status in ("waiting", "review") and not case.expired(now):
            moments += _while_open(case, (yield from today.policy_for(case, policy)))
            oldest = "" if case.status == "waiting" else oldest
        found = [_notice(case, each) for each in moments if oldest <= each.time <= now]
        return Outlook(found, min((each.time for each in moments if each.time > now), default=None))


def _while_open(case: Case, policy: Policy) -> Iterator[_Moment]:
    created = case.header.created
    # After a decision that no longer counts, the request waits anew.
    # So it does after a correction, for which earlier approvals do not count.
    reopened = [r.seq for r in case.rows if isinstance(r, kinds.Reopened) or r in case.corrections]
    yield _Moment("waiting", created, max(reopened, default=None))
    for rule, which in zip(case.rules, (None, "corrected"), strict=False):
        if remind := next((each.remind for each in policy.rules if each.name == rule.name), None):
            yield _Moment("reminder", later(created, remind), which)
        if rule.escalate:
            yield _Moment("escalated", later(created, rule.escalate.after), which)


def _endings(case: Case) -> Iterator[_Moment]:
    halts, decided = case.header.rule.band == "halt", case.decided
    if decided and decided.verdict != "expired":
        last = case.cancelled or (case.receipts[-1] if case.receipts else case.opened)
        yield _Moment("decided", decided.time, last.seq)
    # An approval does not stop the clock: it can expire before the gate takes it.
    ends = [row.time for row in (case.closed, *(case.passes if halts else ())) if row]
    ends += [decided.time] if decided and not (halts and decided.verdict == "approve") else []
    if (expires := case.deadline.time) and all(expires <= time for time in ends):
        yield _Moment("expired", expires)
    # A worker asks again at once, so `attention()` may list this for less than a second.
    if isinstance(case.closed, kinds.Replaced) and case.closed.code == "in_doubt":
        yield _Moment("attention", case.closed.time, "in_doubt")


def troubles(log: Log, policy: Policy | None, thread: str) -> Op[list[Notice]]:
    """What `attention()` lists for one thread, without the messages, which can quote errors."""
    found, now = [], timestamp()
    for each in (yield from due.in_thread(log, policy, thread)) or ():
        why, _ = (yield from due.trouble(log, each)) or (None, None)
        # An expiry has a notice of its own. It is trouble only if no worker takes it up.
        if why and (why != "expired" or each.case.expired(later(now, -due.UNCLAIMED))):
            notice = _notice(each.case, _Moment("attention", now, why))
            if policy and each.why == "rule_changed":  # Nobody may have its old roles any more.
                action = (yield from today.facts(log.cipher, each.case)).action
                rules = policy.candidates(notice.name, action)
                roles = {*notice.roles, *(role for rule in rules for role in rule.roles)}
                notice = notice._replace(roles=tuple(sorted(roles)))
            found.append(notice)
    return found


def _notice(case: Case, moment: _Moment) -> Notice:
    header = case.header
    id = "-".join(str(part) for part in (case.id, moment.type, moment.which) if part)
    roles = tuple(sorted(case.roles_at(moment.time)))
    why = str(moment.which) if moment.type == "attention" else None
    return Notice(id, moment.type, case.id, header.name, header.thread, roles, why, _told(case, id))


def _told(case: Case, id: str) -> frozenset[Told]:
    rows = (row for row in case.rows if isinstance(row, kinds.Notified))
    return frozenset((row.role, row.destination) for row in rows if row.event == id)


def _unless_erased(thread: str, request: str) -> Op[Case | None]:
    case = yield from requests.case(thread, request)
    return None if not case or (yield from notices.erased_whole(thread, case.opened.seq)) else case


def refreshed(log: Log, policy: Policy | None, notice: Notice) -> Op[Notice | None]:
    """The notice as it stands now, or None if it is no longer true."""
    if not (case := (yield from _unless_erased(notice.thread, notice.request))):
        return None
    found = (yield from outlook(log, policy, case)).notices
    found += (yield from troubles(log, policy, notice.thread)) if notice.why else []
    return next((each for each in found if each.id == notice.id), None)


def record(txn: Txn, notice: Notice, accepted: Iterable[Told]) -> Op[bool]:
    """Record that a destination accepted a notice. False if another worker has recorded that."""
    if not (case := (yield from txn.query(_unless_erased(txn.thread, notice.request)))):
        return True
    new = sorted(set(accepted) - _told(case, notice.id))
    for role, name in new:
        fields = {"event": notice.id, "type": notice.type, "role": role, "destination": name}
        inbox.note(txn, case, "notified", **fields)
    return bool(new)
