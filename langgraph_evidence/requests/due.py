"""The requests whose threads will not go on unless something wakes them, and those that are stuck.

The index only suggests where to look. Whether a request is due, and how often waking it has failed,
is read from the rows, so every worker comes to the same answer.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Literal, NamedTuple

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import OPEN, Case, Entry
from langgraph_evidence.approval.correction import further_rule
from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import Code, EvidenceError, ReceiptRefused
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, later, timestamp
from langgraph_evidence.requests import inbox, today
from langgraph_evidence.store import gate_rows, lease, read, requests, roster
from langgraph_evidence.store.cipher import NeedsKey
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op

FIRST_DELAY, LONGEST_DELAY, UNCLAIMED, QUIET = 5, 3600, 600, 60
"""In seconds. A decided request needs attention when nothing has resumed it for `UNCLAIMED`, and a
withdrawn one when nothing has happened in its thread for `QUIET`."""
UNNAMED = "LangGraph"
BY_HAND = (
    "Give each graph a name. To go on with this thread, call invoke(None, config) on the graph "
    "that asked, with all the config keys and the context that the thread was started with"
)
_LEFT = (
    "{}. Its thread has not gone on, and no worker will take it: run it with no input, or give it "
    "new input, or delete it"
)
_OBSERVING = (
    "its thread has an action that is not signed as it now stands, which observe would let "
    "through, so no worker will go on with it: sign or cancel that, or turn observe off"
)


class Due(NamedTuple):
    case: Case
    why: Literal["decided", "expired", "rule_changed", "in_doubt", "cut_short", "left"]
    """`cut_short`: the gate has answered, and its run did not get to a pause or to its end.
    `left`: its thread has steps left that nobody is asked about, and that no worker may take."""
    not_before: str = ""
    """When to try again, if going on with it has failed more than once."""
    advice: tuple[str, str] | None = None
    """For `left`, the `why` and the `message` of `attention`."""


def candidates(
    policy: Policy | None, thorough: bool, since: str = ""
) -> Op[dict[str, list[Entry]]]:
    """By thread, the requests that may be due. Unless `thorough`, only the decided and expired.

    With `since`, a run that died and a changed rule are looked for only among recent requests.
    """
    found = yield from requests.decided_or_expired(timestamp())
    if thorough:
        found += yield from requests.with_receipts()
        found += yield from requests.cut_short(since=since)
        found += yield from requests.used_last()
        found += yield from requests.reported()
        found += [] if since else (yield from requests.withdrawn_last())
        found += (yield from requests.under_another(policy.digest, since)) if policy else []
    threads = defaultdict(list)
    for entry in dict.fromkeys(found):
        threads[entry.thread_id].append(entry)
    return threads


def in_thread(log: Log, policy: Policy | None, thread: str) -> Op[list[Due] | None]:
    """None while a run is at work in the thread."""
    if (yield from lease.is_held(thread)):
        return None
    entries = yield from requests.with_status(OPEN, thread)
    entries = entries or (yield from requests.withdrawn_last(thread))
    entries += (yield from requests.cut_short(thread)) or (yield from requests.used_last(thread))
    found, unsigned = [], False
    for case in (yield from requests.cases(thread, [entry.id for entry in entries])):
        with requests.well_formed(case.opened):
            case = yield from today.recount(log.cipher, policy, case)
            unsigned |= _is_unsigned(case)
            if due := (yield from _due(log, policy, case)):
                found.append(due._replace(not_before=(yield from _not_before(case))))
    if unsigned and policy and policy.observe:  # Trying a policy must not set off what waits.
        return [_left_to_people(due.case) for due in found]
    return found


def _left_to_people(case: Case) -> Due:
    why = "expired" if case.expired(timestamp()) else "stranded"
    return Due(case, "left", advice=(why, _OBSERVING))


def _is_unsigned(case: Case) -> bool:
    """Whether its gate would ask people, if its thread went on."""
    now = timestamp()
    if case.status not in OPEN or case.verdict in guard.NO or case.ending_at(now):
        return False
    return case.verdict is None or case.loose or case.expired(now)


def _due(log: Log, policy: Policy | None, case: Case) -> Op[Due | None]:
    if case.header.rule.band != "halt" or case.changes_approvers:  # No graph waits for those.
        return None
    if case.status == "decided":
        return Due(case, "decided")
    if case.status == "waiting":
        if case.expired(timestamp()):
            return Due(case, "expired")
        # A worker could not replace it. That stands under any policy, until a run has gone well.
        for report in _reports(case, "failing", "stranded")[-1:]:
            if not (yield from gate_rows.ended_well(report.thread, report.seq)):
                return Due(case, "rule_changed")
        changed = policy and (yield from rule_changed(log, policy, case))
        return Due(case, "rule_changed") if changed else None
    latest = yield from log.tables(case.opened.thread).latest()
    if not latest:
        return None
    # Whoever edited or erased a thread may not have finished, so that is for a person.
    if isinstance(closed := case.closed, kinds.Withdrawn):
        left = yield from _was_left(case, latest)
        return _left(case, "stranded", f"it was withdrawn ({closed.why})") if left else None
    if closed:
        return (yield from _overtaken(case, closed))
    if not (yield from inbox.cut_short(case)) or (yield from _raised_its_verdict(log, case)):
        return None
    at_gate = latest == case.checkpoints[""] and case.ended != "finished"
    in_doubt = at_gate and case.passes and not (case.returned or case.stopped)
    answered = case.stopped or case.passes[-1]
    if (yield from gate_rows.touched(answered.thread, answered.seq)):
        what = _may_have_run(case) if case.passes and not case.returned else "its run did not end"
        edited = f"{what}. The thread was then edited, forked or erased"
        return _left(case, "in_doubt" if in_doubt else "stranded", edited)
    return Due(case, "in_doubt" if in_doubt else "cut_short")


def _left(case: Case, why: str, what: str) -> Due:
    return Due(case, "left", advice=(why, _LEFT.format(what)))


def _may_have_run(case: Case) -> str:
    how = "failed" if case.result or case.outcome else "vanished"
    return (
        f"its action was let through, and its run then {how}, so it may have run. Check under the "
        f"idempotency key {case.opened.key}"
    )


def _raised_its_verdict(log: Log, case: Case) -> Op[bool]:
    """A node that lets `NotApproved` out has had its answer, and would only raise it again."""
    if not (case.stopped and (row := case.outcome)):
        return False
    return str((yield from inbox.text_of(log.cipher, row, row.error))).startswith("NotApproved")


def _overtaken(case: Case, closed: kinds.Replaced) -> Op[Due | None]:
    """A rule has decided in its place, in a run that did not end. Waking it could act again."""
    new = yield from requests.case(closed.thread, closed.by)
    if not (new and new.used) or new.header.rule.band == "halt":
        return None
    if (yield from gate_rows.ended_well(closed.thread, closed.seq)):
        return None
    if new.passes and not new.returned and new.ended != "finished":
        return _left(case, "in_doubt", f"a rule took its place; {_may_have_run(new)}")
    return _left(case, "stranded", "a rule took its place, and the run then failed or vanished")


def _was_left(case: Case, latest: str) -> Op[bool]:
    rows = yield from gate_rows.since(case.opened.thread, case.opened.seq)
    withdrawn, newer = False, set()
    for row in rows:
        withdrawn |= row.kind == "withdrawn"
        is_latest = isinstance(row, kinds.Checkpoint) and row.checkpoint == latest
        if is_latest and not row.fields.get("next"):
            return False
        # A run that paused at the request itself can end after the edit that withdrew it.
        if (is_latest and row.run != case.opened.run) or (withdrawn and row.kind == "run"):
            newer.add(row.run)
        if isinstance(row, kinds.End) and row.ended == "paused" and row.run in newer:
            return False
    return withdrawn and rows[-1].time <= later(timestamp(), -QUIET)


def rule_changed(log: Log, policy: Policy, case: Case, facts: Facts | None = None) -> Op[bool]:
    """Whether its gate would now put it under another rule. Passing `facts` saves a query."""
    # A revocation can void a correction, and changes no policy's digest.
    same = case.opened.policy == policy.digest and not (case.corrections and policy.enrolment)
    if same or policy.observe:
        return False
    if not (
        yield from _has_another_rule(policy, facts or (yield from today.facts(log.cipher, case)))
    ):
        return False
    # A gate can keep a request under an earlier rule, as after a rejection.
    for run in (yield from read.newest(case.opened.thread, "run", 1, after=case.opened.seq)):
        if run.policy == policy.digest and (yield from gate_rows.ended_well(run.thread, run.seq)):
            return False
    return True


def _has_another_rule(policy: Policy, facts: Facts) -> Op[bool]:
    case, old = facts.case, facts.case.header.rule
    if case.corrections and not facts.partly_erased:
        further = policy.candidates(case.header.name, facts.signed_action)
        void = None in guard.correctors(facts, (yield from roster.current(policy)))
        if void or case.also not in (further_rule(old, rule) for rule in further):
            return True
    candidates = policy.candidates(case.header.name, facts.action)
    new = old if old in candidates else candidates[-1]
    if new == old or new.covers(old, timed=False) or policy.roles.isdisjoint(old.roles):
        return new != old
    # A policy that was in force before this request opened is probably out of date, as in a rolling
    # deploy. It must not let an action through that the newer one holds.
    return not (yield from gate_rows.asked_before("policy", policy.digest, case.opened.time))


def report(txn: Txn, request: str, code: Code, message: str) -> Op[None]:
    """Record why a request's thread did not go on."""
    if case := (yield from txn.query(requests.case(txn.thread, request))):
        inbox.refuse(txn, case, ReceiptRefused(code, message))


def _reports(case: Case, *codes: Code) -> list[kinds.Refused]:
    return [r for r in case.rows if isinstance(r, kinds.Refused) and r.fields.get("code") in codes]


def is_reported(case: Case) -> bool:
    """Whether a worker has ever said that it could not go on with it."""
    return bool(_reports(case, "failing", "stranded"))


def is_stranded(case: Case) -> bool:
    """Whether it was found stranded, and no graph has taken it up since."""
    since = max((row.seq for row in _reports(case, "stranded")), default=0)
    taken = (*case.passes, case.stopped, *_reports(case, "failing"))
    return since > max((row.seq for row in taken if row), default=0)


def _not_before(case: Case) -> Op[str]:
    """After one failure the next try is at once, and then the delay doubles.

    A run that vanished counts too: it may be this thread that kills each worker which takes it.
    """
    since = (case.cancelled or case.decision or case.opened).seq
    times = [row.time for row in _reports(case, "failing") if row.seq > since]
    vanished, begun = yield from gate_rows.runs_without_end(case.opened.thread, since)
    if (failures := len(times) + vanished) < 2:
        return ""
    return later(max([*times, begun]), min(FIRST_DELAY * 2 ** (failures - 2), LONGEST_DELAY))


def attention(log: Log, policy: Policy | None) -> Op[list[dict[str, Json]]]:
    found = []
    for thread, entries in (yield from candidates(None, thorough=True)).items():
        try:
            for due in (yield from in_thread(log, policy, thread)) or ():
                if why := (yield from trouble(log, due)):
                    found.append((due.case.opened.time, due.case.id, thread, *why))
        except NeedsKey:
            raise
        except EvidenceError as error:  # One damaged thread must not hide the others.
            found.append((entries[0].time, entries[0].id, thread, "failing", str(error)))
    names = ("request", "thread", "why", "message")
    return [dict(zip(names, item[1:], strict=True)) for item in sorted(found)]


def trouble(log: Log, due: Due) -> Op[tuple[str, str] | None]:
    case, last = due.case, None
    if due.advice:
        return due.advice
    for row in _reports(case, "stranded" if is_stranded(case) else "failing")[-1:]:
        values = yield from read.values_of(log.cipher, [row])
        last = row.code, str(values.marking.read(row.message))
    if due.why == "in_doubt":
        said = f"{_may_have_run(case)}. A worker asks again, unless the gate is idempotent"
        return "in_doubt", f"{said}. {last[1]}" if last else said
    if last:
        return last
    if due.why == "cut_short":
        return "failing", "its gate has answered, and the run then failed or vanished"
    if due.not_before:
        return "failing", "the runs that resumed it have vanished before they came to its gate"
    return overdue(case, timestamp())


def overdue(case: Case, now: str) -> tuple[str, str] | None:
    """The trouble that the clock alone brings to a request on which a gate is paused."""
    if case.status not in OPEN:
        return None
    if case.verdict in (None, "approve") and case.expired(now):
        return "expired", f"{guard.expired(case).message}; its thread waits until a worker runs"
    if case.decided and case.decided.time <= later(now, -UNCLAIMED):
        advice = f"run a worker for {case.opened.graph}"
        if case.opened.graph in (None, UNNAMED):
            advice = f"either no worker has its graph, or that has changed. {BY_HAND}"
        return "stranded", f"it is decided, and nothing has resumed it; {advice}"
    return None
