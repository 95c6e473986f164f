"""Erasure: for each thread, one transaction that removes values and says so in a row."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from uuid import UUID

import orjson

from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.privacy import holds
from langgraph_evidence.privacy import plan as erase_plan
from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.pre_adoption import Older
from langgraph_evidence.privacy.selection import Blocked, Erased, Erasure, Selection
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.state import EVERYTHING, Projection
from langgraph_evidence.requests import inbox, index
from langgraph_evidence.store import erase, lease, read
from langgraph_evidence.store.cipher import NeedsKey
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session
from langgraph_evidence.store.stock import TABLES, Stock, missing_tables
from langgraph_evidence.verify.database import Verification, threads_without_rows
from langgraph_evidence.verify.one_thread import blaming
from langgraph_evidence.verify.report import Broken, Problem
from langgraph_evidence.verify.tables import restore

_UPKEEP = ("erased", "hold", "unhold", "deleted", "withdrawn")


@dataclass
class _Plan:
    rows: list[Row]
    values: read.Values
    logged: Projection
    older: Older
    cuts: erase_plan.Cuts = field(default_factory=erase_plan.Cuts)
    withdrawn: list[Case] = field(default_factory=list)


def erase_all(session: Session, order: Selection, preview: bool) -> Erasure:
    if missing := session.read(missing_tables(session.db.dialect)):
        raise EvidenceError(f"table {missing[0]} is missing; run rebuild first")
    if order.thread is not None:
        session.read(holds.known(session.log, order.thread))
    result = Erasure()
    for thread in _threads(session) if order.thread is None else [order.thread]:
        session.read(_plan(session.log, session.policy, thread, order, result))
    if not preview:
        # Only threads that lose something are locked. Under the lock, each is planned anew.
        planned, result.threads = result.threads, []
        for each in planned:
            result.remaining.pop(each.thread, None)
            session.write(each.thread, partial(erase_thread, session.log, order, result))
        if result.blocked and order.thread is not None:
            raise Blocked(result)
        try:
            result.uncleared = session.db.run(erase.clear_copies(session.db.dialect))
        except erase.errors(session.db.dialect) as error:
            result.uncleared = erase.uncleared(session.db.dialect, error)
    if order.containing is not None:
        finder = Finder([order.containing])
        if count := sum(map(finder.finds, session.read(read.policies()).values())):
            result.remaining[""] = [f"{count} logged version(s) of the policy hold the text"]
    return result


def _threads(session: Session) -> Iterator[str]:
    unrecorded = threads_without_rows(session, TABLES[session.db.dialect])
    yield from session.threads()
    yield from unrecorded


def erase_thread(log: Log, order: Selection, result: Erasure, txn: Txn) -> Op[None]:
    found = Erasure()
    plan = yield from _plan(log, txn.policy, txn.thread, order, found)
    if plan and lease.in_force(txn):
        why = "a run is at a gate in it; erase again when the run has ended"
        found = Erasure(blocked=[Problem(txn.thread, None, why)])
    elif plan:
        yield from _carry_out(log, txn, order, plan)
    if not txn.seq:
        txn.take()  # A secret without rows would look like a thread whose rows were removed.
    txn.on_commit.append(lambda: result.add(found))


def _plan(
    log: Log, policy: Policy | None, thread: str, order: Selection, result: Erasure
) -> Op[_Plan | None]:
    """Says in `result` what goes, what stays and why. Returns the work, if there is any."""
    try:
        with blaming(None):
            rows = yield from read.all_rows(thread)
            stock = log.tables(thread)
            if order.before and (yield from _last_activity(rows, stock)) >= order.before:
                return None
            plan = yield from _survey(log, policy, order, rows, stock)
            cases = index.cases(rows).values()
    except (Broken, NeedsKey) as error:
        if isinstance(error, NeedsKey) and not log.cipher.active:
            raise
        result.blocked.append(Problem(thread, None, f"it cannot be read: {error}"))
        return None
    cuts, now = plan.cuts, timestamp()
    if remaining := erase_plan.in_rows(cuts.finder, thread, rows) + cuts.remaining:
        result.remaining[thread] = remaining
    if not (cuts.left or (order.whole and (yield from erase.in_stock(log.dialect, thread)))):
        return None
    pending = [case for case in cases if case.status in (*OPEN, "review")]
    if order.before and any(case.status == "decided" or not case.expired(now) for case in pending):
        result.kept.append(Problem(thread, None, "a request is pending"))
    elif hold := holds.in_force(rows):
        problem = Problem(thread, hold.seq, "it is under a legal hold")
        (result.kept if order.before and order.thread is None else result.blocked).append(problem)
    elif broken := (yield from _fault(log, thread, rows)):
        result.blocked.append(Problem(thread, broken.seq, f"it does not verify: {broken.message}"))
    else:
        plan.withdrawn = [c for c in pending if not cuts.left.keys().isdisjoint(c.fields)]
        older = len(cuts.left.keys() & plan.older.bodies.keys())
        withdrawn = tuple(case.id for case in plan.withdrawn)
        result.threads.append(Erased(thread, order.whole, len(cuts.left) - older, older, withdrawn))
        return plan
    return None


def _survey(
    log: Log, policy: Policy | None, order: Selection, rows: list[Row], stock: Stock
) -> Op[_Plan]:
    values = yield from read.all_values(log.cipher, stock.thread)
    yield from holds.encrypted(log, stock.thread)
    logged = Projection(values.exact, horizon="" if rows else EVERYTHING)
    plan = _Plan(rows, values, logged, Older(stock))
    if order.whole:
        plan.cuts = erase_plan.everything(rows, values)
        return plan
    for row in rows:
        logged.apply(row)
    yield from plan.older.load(logged)
    keys = None
    if order.personal:
        keys = frozenset[str]().union(*(p.personal for p in (yield from _policies(policy, rows))))
    plan.cuts = erase_plan.texts(rows, values, plan.older, order.containing, keys)
    return plan


def _policies(given: Policy | None, rows: Sequence[Row]) -> Op[list[Policy]]:
    """The given policy and the thread's. For a thread that ran under none, all that are logged."""
    digests = {row.fields["policy"] for row in rows if "policy" in row.fields}
    found = [given] if given else []
    for digest in digests or (yield from read.policies()):
        found.append((yield from read.policy(digest)))
    return found


def _last_activity(rows: Sequence[Row], stock: Stock) -> Op[str]:
    if times := [row.time for row in rows if row.kind not in _UPKEEP]:
        return max(times)
    if not (latest := (yield from stock.latest())):
        return ""
    # LangGraph's checkpoint ids are UUIDs of version 6, which count 100 ns steps from this day.
    digits = UUID(latest).hex
    if digits[12] != "6":
        raise EvidenceError("it has no rows, and its checkpoint's id does not tell its age")
    elapsed = timedelta(microseconds=int(digits[:12] + digits[13:16], 16) // 10)
    return timestamp(datetime(1582, 10, 15, tzinfo=UTC) + elapsed)


def _fault(log: Log, thread: str, rows: Sequence[Row]) -> Op[Problem | None]:
    """Rewriting a thread that does not verify would destroy the evidence of what was done to it."""
    verification = Verification(log)
    if rows or (yield from erase.is_recorded(thread)):
        yield from verification.thread(thread)
    return next(iter(verification.report.problems), None)


def _carry_out(log: Log, txn: Txn, order: Selection, plan: _Plan) -> Op[None]:
    cuts, values = plan.cuts, plan.values
    gone = sorted(cuts.left.keys() & values.bodies.keys())
    yield from holds.follow_stock(log, txn)
    # With the old secret, the salt of a guess could be worked out, and the guess confirmed.
    txn.set_secret(secrets.token_bytes(32))
    erase.delete_values(txn, gone)
    if order.whole or txn.askers in cuts.left:
        txn.set_askers(None if order.whole else (yield from _askers(txn, plan)))
    listed = []
    for digest in gone:
        del values.bodies[digest], values.salts[digest]
        values.erased[digest] = remainder = (body := cuts.left[digest]) and txn.encoder.digest(body)
        listed.append([digest, remainder and {"$ref": remainder}])
    for value in txn.encoder.new:
        values.add(value)
    txn.append(
        "erased",
        values=listed,
        reason=txn.refer(orjson.dumps(cuts.finder.replace(order.reason)).decode()),
        scope="thread" if order.whole else "personal" if order.personal else "text",
        before=order.before,
        unrecorded=not plan.rows or None,
    )
    about_requests = [row for row in plan.rows if row.request is not None]
    for case in plan.withdrawn:
        about_requests.append(inbox.note(txn, case, "withdrawn", why="part of it was erased"))
    values = read.Values(values.bodies, values.salts, values.erased)  # Its readers remember.
    if order.whole:
        txn.execute(*txn.tables.delete_all())
        txn.append("deleted")
    else:
        plan.logged.values = values.exact
        yield from restore(txn, plan.logged)
        if not cuts.left.keys().isdisjoint(plan.older.bodies):
            yield from plan.older.rewrite(txn, cuts.left)
    index.reindex(txn, about_requests, values)


def _askers(txn: Txn, plan: _Plan) -> Op[str]:
    """Approvers who asked stay barred from signing. Their ids are in the policy anyway."""
    policies = yield from txn.query(_policies(txn.policy, plan.rows))
    kept = [
        actor if any(actor in p.approvers for p in policies) else plan.cuts.finder.replace(actor)
        for actor in plan.values.legible.read({"$ref": txn.askers})
    ]
    return txn.encoder.digest(txn.encoder.text(kept, flat=True))
