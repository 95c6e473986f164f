"""Archiving: finished threads are exported, the folder is checked, and only then do they go.

Each thread goes in a transaction of its own, and only if it still is what the folder holds. So the
work can stop at any point, and go on from the same folder.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from langgraph_evidence.approval.case import ANSWERABLE
from langgraph_evidence.approval.limit import Measure
from langgraph_evidence.approval.outcome import outcome_of
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.export import archive_check, folder
from langgraph_evidence.export.scope import Scope
from langgraph_evidence.privacy import holds
from langgraph_evidence.privacy.withhold import StandIn, Withholder
from langgraph_evidence.record import channels, kinds, times
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.checkpoint import CheckpointView, is_legible
from langgraph_evidence.record.rows import Row
from langgraph_evidence.requests import index, shares
from langgraph_evidence.store import archive, lease, limits, read
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.cipher import NO_KEY, NeedsKey
from langgraph_evidence.store.langgraph_tables import missing_tables
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify import archived
from langgraph_evidence.verify.database import Verification
from langgraph_evidence.verify.one_thread import Checked
from langgraph_evidence.verify.report import Problem, some
from langgraph_evidence.verify.seal_file import File

_IN_CLEAR = "which an archive would hold in the clear; --in-clear allows that"
_CHANGED = "it, or the policy, changed meanwhile"


@dataclass
class Archive:
    """True unless a thread is blocked. In a preview, it says what would happen."""

    threads: list[str] = field(default_factory=list)
    """Those that left the database."""
    rows: int = 0
    kept: list[Problem] = field(default_factory=list)
    """Old threads that must stay, such as those under a legal hold."""
    blocked: list[Problem] = field(default_factory=list)
    """Threads that should have gone, and did not: they do not verify, or the folder lacks them."""
    fingerprint: str | None = None
    """The folder's. None if there is no folder."""

    @property
    def ok(self) -> bool:
        return not self.blocked

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class _Due:
    """A thread that may go, as it was when that was decided."""

    seq: int
    hash: str
    sizes: list[int]
    limits: object


def run(
    session: Session,
    before: times.When,
    out: File,
    in_clear: bool,
    preview: bool,
    progress: folder.Progress | None,
) -> Archive:
    if (cutoff := times.parse(before)) > timestamp():
        raise EvidenceError(f"{times.shown(cutoff)} is in the future; give a time that is past")
    if missing := session.read(missing_tables(session.db.backend)):
        raise EvidenceError(f"table {missing[0]} is missing; run rebuild first")
    if not (preview or session.read(session.db.backend.may_delete_rows())):
        raise EvidenceError("archiving needs the role that owns the tables; nothing was changed")
    target, result, due = Path(out).expanduser().absolute(), Archive(), dict[str, _Due]()
    if resumes := os.path.lexists(target):
        result.fingerprint = _fingerprint(session, target)
    for thread in session.read(archive.idle_threads(cutoff)):
        if thread != THREAD and (found := session.read(_judge(session, thread, in_clear, result))):
            due[thread] = found
    # Every export has a copy of this thread.
    if due and not (in_clear or resumes) and (why := session.read(_confidential(session, THREAD))):
        raise EvidenceError(f"thread {THREAD!r} {why}. Nothing was changed")
    if preview or not due:
        result.threads, result.rows = [*due], sum(each.seq for each in due.values())
        return result
    if not resumes:
        scope = _Unabridged([*due], None, None, None, None, False)
        folder.write(session, target, scope, False, progress)
        result.fingerprint = _fingerprint(session, target)
    _flush(target)
    for rows in archive_check.threads_in(target):
        if found := due.pop(thread := rows[0].thread, None):
            if resumes and rows[-1].hash != found.hash:
                due[thread] = found
                continue
            try:
                session.write(thread, partial(_remove, found, rows, result.fingerprint))
            except (archive.Changed, kinds.IsArchived):
                result.kept.append(Problem(thread, None, _CHANGED))
            else:
                result.threads.append(thread)
                result.rows += len(rows)
    lacking = f"{target} exists already, and lacks it or its newest rows; give a new folder"
    result.blocked += [Problem(thread, None, lacking) for thread in due]
    return result


class _Unabridged(Scope):
    """The database keeps no copy, so nothing may be withheld."""

    def withholder(self, personal: frozenset[str]) -> Withholder:
        return _Disclosing(personal)

    def declared(self, withholder: Withholder) -> dict[str, Json]:
        return super().declared(withholder) | {"in_clear": True}


class _Disclosing(Withholder):
    def stand_ins(self, rows: Sequence[Row], values: read.Values) -> dict[str, StandIn]:
        return {}


def _fingerprint(session: Session, target: Path) -> str:
    """Checks the folder as it lies on the disk."""
    if not (target / "manifest.json").is_file():
        raise EvidenceError(f"{target} exists already, and nothing is overwritten; give a new name")
    done = archive_check.checked_folder(session, target)
    faults = [str(Problem(*problem)) for problem in done.problems]
    if faults := faults + ["it withholds values"] * bool(done.counts["withheld values"]):
        raise EvidenceError(
            f"{target} is no sound archive: {some(faults, 3)}. No thread was removed; run verify, "
            "and give a new folder"
        )
    return done.fingerprint


def _flush(target: Path) -> None:
    """A loss of power must not take the folder back once the rows are gone."""
    for path in (*target.rglob("*"), target, *target.parents[:1]):
        if os.name == "posix" or path.is_file():
            descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _judge(session: Session, thread: str, in_clear: bool, result: Archive) -> Op[_Due | None]:
    """If the thread must stay, `result` is told why."""
    verification = Verification(session.log, [session.policy] if session.policy else [])
    checked = yield from verification.thread(thread)
    result.blocked += verification.report.problems
    if checked is None:
        return None
    if checked.encrypted:
        raise NeedsKey(NO_KEY)
    known = yield from limits.registered(session.db.backend)
    policies = yield from read.readable_policies()
    why = (
        "it is under a legal hold" * ((yield from holds.in_force(thread)) is not None)
        or next(_unfinished(checked, verification.report.counts), None)
        or _counted(checked, known, [*policies, *filter(None, [session.policy])])
    )
    if not (why or in_clear) and (secret := (yield from _confidential(session, thread))):
        why = f"it {secret}"
    if why:
        result.kept.append(Problem(thread, None, why))
        return None
    sizes = yield from archive.sizes(session.db.backend, thread)
    [head] = yield from read.rows(thread, sizes[0] - 1)
    return _Due(head.seq, head.hash, sizes, (yield from _limits_version(session.db.backend)))


def _unfinished(checked: Checked, counts: Counter[str]) -> Iterator[str]:
    for case in index.cases(checked.about_requests).values():
        if case.status in ANSWERABLE:
            yield f"request {case.id[:8]} is open"
        elif outcome_of(case, timestamp()) == "in_doubt":
            yield f"the action of request {case.id[:8]} is in doubt"
    if counts["unrecorded checkpoints"]:
        yield "it has checkpoints from before it was adopted, which the log lacks"
    logged = checked.projection
    # A thread that was removed whole from LangGraph's tables has nothing to go on from.
    if logged.checkpoints and not counts["trimmed threads"]:
        newest = max((id for ns, id in logged.checkpoints if not ns), default="")
        last = (write for key, write in logged.writes.items() if key[:2] == ("", newest))
        has_tasks = any(write.channel != channels.RESUME for write in last)  # Not a late answer.
        if has_tasks or not newest or (checked.last_step and _leads_on(checked, checked.last_step)):
            yield "it is paused or has failed, with steps left; finish or delete it"


def _leads_on(checked: Checked, row: kinds.Checkpoint) -> bool:
    """A row's `next` leaves out input that is not applied yet, and an adopted row has none."""
    values = checked.values.legible
    if not is_legible(held := CheckpointView(values, row.data).channels()):
        return bool(row.next or row.adopted or row.source in ("input", "fork"))
    routes = (name for name in held if row.adopted and channels.is_routing(name))
    pending = (name.startswith(channels.GOTO) or values.read(held[name]) for name in routes)
    return bool(row.next) or channels.START in held or any(pending)


def _limits_version(backend: Backend) -> Op[object]:
    """Changes whenever a new limit may have come into use."""
    names = [entry.name for entry in (yield from limits.registered(backend))]
    return names, sorted((yield from read.policies()))


def _counted(
    checked: Checked, known: Sequence[limits.Registered], policies: Sequence[Policy]
) -> str | None:
    """Any logged policy may still be some worker's. A limit of none is taken to hold for ever."""
    now, since = timestamp(), dict[Measure, str]()
    for rule in (rule for policy in policies for rule in policy.rules):
        for limit, measure in zip(rule.limits, rule.measures, strict=True):
            since[measure] = min(since.get(measure, now), limit.since(now))
    since = dict.fromkeys(map(shares.measure_of, known), "") | since
    for case in index.cases(checked.about_requests).values():
        last = max((row.counted for row in case.passes), default="")
        if counting := [measure for measure, start in since.items() if last > start]:
            action = shares.proven_action(case, checked.values.bodies)
            if shares.shares_of(counting, case.header.name, action):
                return f"a limit still counts request {case.id[:8]}"
    return None


def _confidential(session: Session, thread: str) -> Op[str | None]:
    if (yield from archive.has_encrypted_values(thread)):
        return f"is encrypted, {_IN_CLEAR}"
    rows = yield from read.all_rows(thread)
    values = yield from read.all_values(session.cipher, thread)
    withheld = Withholder(frozenset()).stand_ins(rows, values)
    return f"has a secret, {_IN_CLEAR}" if withheld else None


def _remove(due: _Due, rows: Sequence[Row], fingerprint: str | None, txn: Txn) -> Op[None]:
    if long_write := txn.backend.long_write:
        yield long_write
    yield from txn.backend.take([limits.COUNTING])
    same = txn.head == due.hash == rows[-1].hash and not lease.in_force(txn)
    if not same or due.limits != (yield from _limits_version(txn.backend)):
        raise archive.Changed
    yield from archive.replace(txn, due.sizes, archive=fingerprint, **archived.summary(rows))
