"""Erasure: for each thread, one transaction that removes values and says so in a row."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain
from uuid import UUID

import orjson

from langgraph_evidence.approval.case import ANSWERABLE, Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.privacy import holds
from langgraph_evidence.privacy import plan as erase_plan
from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.pre_adoption import PreAdoption
from langgraph_evidence.privacy.selection import Blocked, Erased, Erasure, Selection
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.state import EVERYTHING, Projection
from langgraph_evidence.requests import inbox, index
from langgraph_evidence.store import erase, lease, read
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.cipher import NeedsKey
from langgraph_evidence.store.langgraph_tables import LangGraphTables, has_thread, missing_tables
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify.database import Verification, threads_without_rows
from langgraph_evidence.verify.one_thread import blaming
from langgraph_evidence.verify.report import Broken, Problem
from langgraph_evidence.verify.tables import restore

# Rows that do not count as activity when threads are erased by age.
_NOT_ACTIVITY = ("erased", "hold", "unhold", "deleted", "withdrawn")


@dataclass
class _Plan:
    rows: list[Row]
    values: read.Values
    logged: Projection
    older: PreAdoption
    removals: erase_plan.Removals = field(default_factory=erase_plan.Removals)
    withdrawn: list[Case] = field(default_factory=list)


def erase_all(session: Session, selection: Selection, preview: bool) -> Erasure:
    if missing := session.read(missing_tables(session.db.backend)):
        raise EvidenceError(f"table {missing[0]} is missing; run rebuild first")
    if selection.thread is None:
        unrecorded = threads_without_rows(session, session.db.backend.layout.tables)
        threads: Iterable[str] = chain(session.threads(), unrecorded)
    else:
        session.read(holds.require_thread(session.log, selection.thread))
        threads = [selection.thread]
    result = Erasure()
    for thread in threads:
        session.read(_plan(session.log, session.policy, thread, selection, result))
    if not preview:
        # Only threads that lose something are locked. Each is planned again under its lock.
        planned, result.threads = result.threads, []
        for each in planned:
            result.remaining.pop(each.thread, None)
            session.write(each.thread, partial(erase_thread, session.log, selection, result))
        if result.blocked and selection.thread is not None:
            raise Blocked(result)
        with noting_uncleared(session.db.backend, result):
            session.db.run(session.db.backend.clear_copies())
    if selection.containing is not None:
        finder = Finder([selection.containing])
        if count := sum(map(finder.finds, session.read(read.policies()).values())):
            result.remaining[""] = [f"{count} logged version(s) of the policy hold the text"]
    return result


@contextmanager
def noting_uncleared(backend: Backend, result: Erasure) -> Iterator[None]:
    """Wraps `clear_copies`. The erasure has committed by then, so a failure is only reported."""
    try:
        yield
    except backend.error as why:
        advice = "put that right and erase again"
        result.uncleared = f"{backend.copies} may still hold erased data ({why}); {advice}"


def erase_thread(log: Log, selection: Selection, result: Erasure, txn: Txn) -> Op[None]:
    found = Erasure()
    plan = yield from _plan(log, txn.policy, txn.thread, selection, found)
    if plan and lease.in_force(txn):
        why = "a run is at a gate in it; erase again when the run has ended"
        found = Erasure(blocked=[Problem(txn.thread, None, why)])
    elif plan:
        yield from _carry_out(log, txn, selection, plan)
    if not txn.seq:
        txn.take()  # Write nothing: a secret without rows looks as if the rows were removed.
    txn.on_commit.append(lambda: result.add(found))


def _plan(
    log: Log, policy: Policy | None, thread: str, selection: Selection, result: Erasure
) -> Op[_Plan | None]:
    """Notes in `result` what goes, what stays and why. Returns a plan if there is work to do."""
    try:
        with blaming(None):
            rows = yield from read.all_rows(thread)
            tables = log.tables(thread)
            if selection.before and (yield from _last_activity(rows, tables)) >= selection.before:
                return None
            plan = yield from _survey(log, policy, selection, rows, tables)
            cases = index.cases(rows).values()
    except (Broken, NeedsKey) as error:
        if isinstance(error, NeedsKey) and not log.cipher.active:
            raise
        result.blocked.append(Problem(thread, None, f"it cannot be read: {error}"))
        return None
    removals, now = plan.removals, timestamp()
    if remaining := erase_plan.in_rows(removals.finder, thread, rows) + removals.remaining:
        result.remaining[thread] = remaining
    if not (removals.left or (selection.whole and (yield from has_thread(log.backend, thread)))):
        return None
    pending = [case for case in cases if case.status in ANSWERABLE]
    if selection.before and any(
        case.status == "decided" or not case.expired(now) for case in pending
    ):
        result.kept.append(Problem(thread, None, "a request is pending"))
    elif hold := holds.in_force(rows):
        skipped = result.kept if selection.before and selection.thread is None else result.blocked
        skipped.append(Problem(thread, hold.seq, "it is under a legal hold"))
    elif broken := (yield from _first_problem(log, thread, rows)):
        result.blocked.append(Problem(thread, broken.seq, f"it does not verify: {broken.message}"))
    else:
        plan.withdrawn = [c for c in pending if not removals.left.keys().isdisjoint(c.fields)]
        older = len(removals.left.keys() & plan.older.bodies.keys())
        withdrawn = tuple(case.id for case in plan.withdrawn)
        result.threads.append(
            Erased(thread, selection.whole, len(removals.left) - older, older, withdrawn)
        )
        return plan
    return None


def _survey(
    log: Log, policy: Policy | None, selection: Selection, rows: list[Row], tables: LangGraphTables
) -> Op[_Plan]:
    values = yield from read.all_values(log.cipher, tables.thread)
    yield from holds.is_encrypted(log, tables.thread)  # Raises if a key is needed.
    logged = Projection(values.exact, horizon="" if rows else EVERYTHING)
    plan = _Plan(rows, values, logged, PreAdoption(tables))
    if selection.whole:
        plan.removals = erase_plan.everything(rows, values)
        return plan
    for row in rows:
        logged.apply(row)
    yield from plan.older.load(logged)
    keys = None
    if selection.personal:
        keys = frozenset[str]().union(*(p.personal for p in (yield from _policies(policy, rows))))
    plan.removals = erase_plan.texts(rows, values, plan.older, selection.containing, keys)
    return plan


def _policies(given: Policy | None, rows: Sequence[Row]) -> Op[list[Policy]]:
    """The given policy and the thread's. For a thread that ran under none, all that are logged."""
    digests = {str(row.policy) for row in rows if "policy" in row.fields}
    found = [given] if given else []
    for digest in digests or (yield from read.policies()):
        found.append((yield from read.policy(digest)))
    return found


def _last_activity(rows: Sequence[Row], tables: LangGraphTables) -> Op[str]:
    if times := [row.time for row in rows if row.kind not in _NOT_ACTIVITY]:
        return max(times)
    if not (latest := (yield from tables.latest())):
        return ""
    # LangGraph's checkpoint ids are UUIDs of version 6, which count 100 ns steps from this day.
    digits = UUID(latest).hex
    if digits[12] != "6":
        raise EvidenceError("it has no rows, and its checkpoint's id does not tell its age")
    elapsed = timedelta(microseconds=int(digits[:12] + digits[13:16], 16) // 10)
    return timestamp(datetime(1582, 10, 15, tzinfo=UTC) + elapsed)


def _first_problem(log: Log, thread: str, rows: Sequence[Row]) -> Op[Problem | None]:
    """Rewriting a thread that does not verify would destroy the evidence of what was done to it."""
    verification = Verification(log)
    if rows or (yield from erase.is_recorded(thread)):
        yield from verification.thread(thread)
    return next(iter(verification.report.problems), None)


def _carry_out(log: Log, txn: Txn, selection: Selection, plan: _Plan) -> Op[None]:
    removals, values = plan.removals, plan.values
    gone = sorted(removals.left.keys() & values.bodies.keys())
    yield from holds.match_encryption(log, txn)
    # Salts derive from the thread's secret, so the old one could confirm a guess at an erased text.
    txn.set_secret(secrets.token_bytes(32))
    erase.delete_values(txn, gone)
    if selection.whole or txn.askers in removals.left:
        txn.set_askers(None if selection.whole else (yield from _scrubbed_askers(txn, plan)))
    listed = []
    for digest in gone:
        del values.bodies[digest], values.salts[digest]
        body = removals.left[digest]
        values.erased[digest] = remainder = body and txn.encoder.digest(body)
        listed.append([digest, remainder and {"$ref": remainder}])
    for value in txn.encoder.new:
        values.add(value)
    txn.append(
        "erased",
        values=listed,
        reason=txn.refer(orjson.dumps(removals.finder.replace(selection.reason)).decode()),
        scope="thread" if selection.whole else "personal" if selection.personal else "text",
        before=selection.before,
        unrecorded=not plan.rows or None,
    )
    about_requests = [row for row in plan.rows if row.request is not None]
    for case in plan.withdrawn:
        about_requests.append(inbox.note(txn, case, "withdrawn", why="part of it was erased"))
    values = read.Values(values.bodies, values.salts, values.erased)  # Drops cached readings.
    if selection.whole:
        txn.execute(*txn.tables.delete_all())
        txn.append("deleted")
    else:
        plan.logged.values = values.exact
        yield from restore(txn, plan.logged)
        if not removals.left.keys().isdisjoint(plan.older.bodies):
            yield from plan.older.rewrite(txn, removals.left)
    index.reindex(txn, about_requests, values)


def _scrubbed_askers(txn: Txn, plan: _Plan) -> Op[str]:
    """Keeps the ids of approvers, who must stay barred from signing. The policy has them anyway."""
    policies = yield from txn.query(_policies(txn.policy, plan.rows))
    kept = [
        actor
        if any(actor in p.approvers for p in policies)
        else plan.removals.finder.replace(actor)
        for actor in plan.values.legible.read({"$ref": txn.askers})
    ]
    return txn.encoder.digest(txn.encoder.text(kept, flat=True))
