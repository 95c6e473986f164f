"""Verifying a whole database. A process has one thread in memory at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple

from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.approval.limit import Measure
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.roster import THREAD, Roster
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.encode import Encoder
from langgraph_evidence.record.kinds import IsArchived
from langgraph_evidence.requests import index, shares
from langgraph_evidence.requests.askers import Listed
from langgraph_evidence.store import read, requests, roster, schema, search
from langgraph_evidence.store.cipher import Cipher, NeedsKey
from langgraph_evidence.store.langgraph_tables import missing_tables
from langgraph_evidence.store.log import Log
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.seals import lengths
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify import processes
from langgraph_evidence.verify.approvals import Approvals
from langgraph_evidence.verify.limits import Recount
from langgraph_evidence.verify.one_thread import NO_ROWS, Checked, blaming, check_record
from langgraph_evidence.verify.policies import Policies
from langgraph_evidence.verify.report import Broken, Finding, Problem, Report, need, some
from langgraph_evidence.verify.seal_file import SealFile
from langgraph_evidence.verify.tables import compare

Progress = Callable[[int, int], object]
Archives = Iterable[tuple[str, Session]]
"""Each folder's fingerprint, and the folder opened as a log."""
BATCH_ROWS = 1000
ROWS_PER_PROCESS = 10_000
"""About a second's work. Fewer rows would not repay starting an interpreter."""
NOTES = {
    "encrypted threads": "{} thread(s) are encrypted and no key was given: their chains and "
    "signatures were checked, their values and state were not.",
    "unrecorded threads": "{} thread(s) in LangGraph's tables have no rows: they are older than "
    "the log, and unrecorded.",
    "unrecorded checkpoints": "{} checkpoint(s) are from before their thread was adopted, and "
    "unrecorded.",
    "trimmed checkpoints": "{} checkpoint(s) were trimmed from LangGraph's tables. The log still "
    "has them, and no thread that is left needs them to go on.",
    "trimmed threads": "{} thread(s) were removed whole from LangGraph's tables, and would start "
    "empty. The log still has them.",
    "trimmed writes": "{} write(s) of old checkpoints were trimmed from LangGraph's tables.",
    "gaps": "{} time(s) a thread went on without the log and was adopted again: who wrote those "
    "checkpoints is unrecorded.",
    "other policy": "{} request(s) were made under a policy other than yours.",
    "erased values": "{} value(s) were erased, each listed by an erasure row.",
    "erased requests": "{} request(s) were erased with their whole thread: what they asked for, "
    "and so whether that met their rule's conditions, is no longer known.",
    "unknown askers": "For {} signature(s), who asked is erased or unread: it may be the signer.",
    "revoked keys": "{} signature(s) are by a key that you have revoked. That they are older than "
    "that is the log's word, unless a seal from before the revocation covers them.",
    "other people": "{} request(s) or signature(s) are under a policy whose approvers, their names "
    "or their roles are not those of yours. Go by a signer's id.",
    "totals in part": "For {} pass(es), a limit's total could be recounted only in part: earlier "
    "actions are erased, withheld or archived, or are in threads that were not checked.",
    "repeated passes": "{} time(s) an approved action, declared safe to repeat, passed again.",
}
_LIMITS_DIFFER = "the index of limits differs from the rows; run rebuild"


class Gathered(NamedTuple):
    """What the check of some threads has found."""

    report: Report
    recount: Recount
    unevaluated: list[str]
    outside_runs: list[str]
    unread: list[str]


class Verification:
    """Fills a report, one thread at a time. `trusted` are the policies of whoever checks."""

    def __init__(
        self, log: Log, trusted: Sequence[Policy] = (), seals: Sequence[SealFile] = ()
    ) -> None:
        self.log, self.trusted, self.seals, self.report = log, trusted, seals, Report()
        self.recount, self._roster = Recount(), roster.Reader()
        # The requests and threads that `finish` lists in its notes.
        self.unevaluated: list[str] = []
        self.outside_runs: list[str] = []
        self.unread: list[str] = []

    def thread(self, thread: str, compare_tables: bool = True) -> Op[Checked | None]:
        """Adds the thread's findings and its first problem to the report. None if it has one."""
        log, counts = self.log, self.report.counts
        counts["threads"] += 1
        try:
            checked = yield from check_record(log, thread, counts)
            self.report.findings += checked.order.findings
            cases = yield from self._check_approvals(thread, checked)
            values = None if checked.encrypted else checked.values
            if checked.encrypted:
                counts["encrypted threads"] += 1
                self.unread.append(repr(thread))
            with blaming(None):
                if values is not None and compare_tables:
                    idle = not any(case.status in OPEN for case in cases)
                    yield from compare(log.tables(thread), checked.projection, counts, idle)
                    values.exact.forget()
                yield from _check_derived(log.cipher, thread, cases, checked.askers, values)
                with suppress(NeedsKey):
                    lines = shares.differences(log, thread, cases, checked.values.bodies)
                    if values is not None and any((yield from lines)):
                        raise Broken(None, _LIMITS_DIFFER)
            return checked
        except Broken as broken:
            self.report.problems.append(Problem(thread, broken.seq, broken.message))
        except IsArchived as gone:
            counts["archived threads"] += 1
            self.recount.archived[thread] = gone.row
        return None

    def _check_approvals(
        self, thread: str, checked: Checked, people: Roster | None = None
    ) -> Op[list[Case]]:
        logged, trusted = {}, self.trusted
        for digest, seq in checked.policies.items():
            with blaming(seq):
                logged[digest] = yield from read.policy(digest)
        if checked.about_requests:
            people = people or (yield from self._roster.now())
            trusted = [people.under(policy, self.trusted) for policy in trusted]
            logged |= {name: people.under(one) for name, one in logged.items() if one.enrolment}
        if checked.order.step_outside_run:
            self.outside_runs.append(repr(thread))
        report = self.report
        policies = Policies(logged, trusted, self.seals)
        approvals = Approvals(checked.values, checked.order, policies, report.counts, self.recount)
        try:
            for row, now in checked.about_requests.items():
                sealed = (seal.time for seal in self.seals if seal.precedes(thread, row.seq))
                with blaming(row.seq):
                    approvals.check(row, max([now, *sealed]))
            approvals.finish()
        finally:
            report.findings += dict.fromkeys(approvals.findings)
            self.unevaluated += approvals.unevaluated
        return [asked.case for asked in approvals.requests.values()]

    def add_passes(self, thread: str, people: Roster) -> Op[None]:
        """For the recount alone. Raises `Broken`."""
        checked = yield from check_record(self.log, thread, Counter())
        yield from self._check_approvals(thread, checked, people)

    def absorb(self, part: Gathered) -> None:
        """Adds what another verification has found, as if its threads had come next."""
        self.report.problems += part.report.problems
        self.report.findings += part.report.findings
        self.report.counts.update(part.report.counts)
        self.recount.absorb(part.recount)
        self.unevaluated += part.unevaluated
        self.outside_runs += part.outside_runs
        self.unread += part.unread

    def finish(self) -> None:
        report = self.report
        if not self.trusted:
            report.notes.append(
                "The approvers' keys came from the log itself. To trust only keys that you hold, "
                "give a policy file."
            )
        elif not any(policy.rules for policy in self.trusted):
            report.notes.append(
                "You gave keys but no rules: the rules and roles came from the log itself."
            )
        report.notes += [
            text.format(n) for name, text in NOTES.items() if (n := report.counts[name])
        ]
        if self.unread:  # Without the key, a destroyed value looks just like an encrypted one.
            message = (
                f"values of thread(s) {some(self.unread)} are stored as encrypted and were not "
                "read: verify with the key. If the application has none, they were tampered with"
            )
            report.findings.append(Finding("unread_values", None, None, message))
        if self.outside_runs:
            report.notes.append(
                "Steps were saved outside any recorded run, so who ran them and their model and "
                f"tool calls are not on record, in thread(s) {some(self.outside_runs)}."
            )
        if self.unevaluated:
            report.notes.append(
                f"For {len(self.unevaluated):,} request(s), a rule's condition could not be "
                f"evaluated, as its field is not disclosed: {some(self.unevaluated)}."
            )
        report.counts = +report.counts


def _check_derived(
    cipher: Cipher, thread: str, cases: Iterable[Case], askers: Listed, values: read.Values | None
) -> Op[None]:
    """Compares the request index and the list of askers with the rows that they are made from.

    Without `values`, as in an encrypted thread, fingerprints and askers cannot be checked.
    """
    _, secret, listed = yield from read.thread_line(thread)
    if secret is None:
        raise Broken(None, "its line in evidence_threads is missing")
    listed_lines = yield from requests.lines(thread)
    if len(lines := {line[0].id: line for line in listed_lines}) < len(listed_lines):
        raise Broken(None, "evidence_requests lists a request twice; run rebuild")
    encoder = None
    if values is not None and (cipher.active or ":" not in secret):
        key = bytes.fromhex(cipher.reveal(secret) if ":" in secret else secret)
        encoder = Encoder(key, frozenset())
    for case in cases:
        entry, mark = lines.pop(case.id, (None, None))
        if entry != case.entry() or (
            encoder and values and mark != index.mark(encoder, case, values)
        ):
            raise Broken(case.opened.seq, "evidence_requests differs from the rows; run rebuild")
    for request in lines:
        raise Broken(None, f"evidence_requests lists {request}, but its rows are gone")
    if shared := (yield from requests.shared_id(thread)):  # Readers find a request by its id alone.
        raise Broken(None, f"the id of request {shared[0]} is also used in thread {shared[1]!r}")
    if values is not None and not askers.agrees(listed, values):
        raise Broken(None, "evidence_threads.askers differs from the rows; run rebuild")


def chosen(session: Session, thread: str | None) -> Iterable[str]:
    """The named thread, or else all. Raises if there is no such thread, or no readable log."""
    session.read(schema.log_id())
    if thread is None:
        return session.threads()
    session.read(search.existing(thread, or_archived=True))
    return [thread]


def threads_without_rows(session: Session, tables: Iterable[str]) -> list[str]:
    """The threads that these tables know, and the log does not."""
    return sorted({t for table in tables for t in session.read(read.threads_without_rows(table))})


@dataclass(frozen=True)
class _Task:
    """What every batch of threads is checked against. Other processes get a copy."""

    trusted: Sequence[Policy]
    seals: Sequence[SealFile]
    measures: Collection[Measure]
    compare_tables: bool

    def check(self, session: Session, threads: Sequence[str]) -> Gathered:
        part = Verification(session.log, self.trusted, self.seals)
        part.recount = Recount(self.measures)

        def each() -> Op[None]:
            for thread in threads:
                yield from part.thread(thread, self.compare_tables)

        session.read(each())
        return Gathered(part.report, part.recount, part.unevaluated, part.outside_runs, part.unread)

    def recount_archive(
        self, fingerprint: str, folder: Session, people: Roster, whole: Verification
    ) -> None:
        """Goes by the log's own `people`. Passes that cannot be counted could hide any total."""
        left = whole.recount.archived
        own = [thread for thread, row in left.items() if row.archive == fingerprint]
        part = Verification(folder.log, self.trusted, self.seals)
        part.recount = Recount(self.measures)
        for thread in (thread for thread in own if left[thread].passes):
            try:
                with blaming(None):
                    folder.read(part.add_passes(thread, people))
            except Broken as broken:
                message = f"its passes in the archive cannot be recounted: {broken.message}"
                whole.report.problems.append(Problem(thread, broken.seq, message))
                return
        whole.recount.absorb(part.recount)
        whole.recount.moved |= {thread: left.pop(thread).time for thread in own}

    def elsewhere(self, where: str, log: str, has_key: bool) -> Callable[[Sequence[str]], Gathered]:
        session = Session.open(where, None, None)
        if not has_key:
            session.log.cipher = Cipher()
        need(
            (session.read(schema.log_id()), session.cipher.active) == (log, has_key), "another log"
        )
        return partial(self.check, session)


def _batches(session: Session, threads: Iterable[str]) -> tuple[list[list[str]], list[int]]:
    """The threads in groups that are worth a snapshot each, and about how many rows each has."""
    batches, sizes, names = list[list[str]](), list[int](), iter(threads)
    while page := list(islice(names, read.PAGE)):
        for thread, length in session.read(lengths(page)):
            if not sizes or sizes[-1] + length > BATCH_ROWS:
                batches.append([])
                sizes.append(0)
            batches[-1].append(thread)
            sizes[-1] += length
    return batches, sizes


def verify_all(
    session: Session,
    thread: str | None,
    trusted: Sequence[Policy],
    seals: Sequence[SealFile] = (),
    progress: Progress | None = None,
    archives: Archives = (),
) -> Report:
    verification, threads = Verification(session.log, trusted, seals), chosen(session, thread)
    if thread not in (None, THREAD) and session.read(read.rows(THREAD, limit=1)):
        threads = [*threads, THREAD]  # Any thread can rely on it.
    report, missing = verification.report, session.read(missing_tables(session.db.backend))
    policies = [*trusted, *session.read(read.readable_policies())]
    measures = {each for policy in policies for each in policy.measures}
    verification.recount = Recount(measures)
    task, (batches, sizes) = (
        _Task(trusted, seals, measures, not missing),
        _batches(session, threads),
    )
    total = sum(sizes)
    others = min(processes.cores(), len(batches), total // ROWS_PER_PROCESS) - 1
    where = session.address() if others > 0 else None
    same_log = session.read(schema.log_id()), session.cipher.active
    elsewhere = partial(task.elsewhere, where or "", *same_log)
    with processes.Shared(batches, others if where else 0, elsewhere) as shared:
        # This comes first, as it cannot be shared, and the others can work meanwhile.
        damaged = session.read(schema.damage(session.db.backend)) if thread is None else []
        parts = shared.results(partial(task.check, session))
        for part, done in zip(parts, accumulate(sizes), strict=True):
            verification.absorb(part)
            if progress:
                progress(done, total)
    people = roster.Reader()
    for fingerprint, folder in archives if measures else ():
        task.recount_archive(fingerprint, folder, session.read(people.now()), verification)
    verification.recount.finish(report, whole_log=thread is None)
    if missing:
        report.problems.append(Problem("", None, f"table {missing[0]} is missing; run rebuild"))
    if thread is None:
        for damage in damaged[:1]:
            report.problems.append(Problem("", None, f"the database file is damaged: {damage}"))
        if session.read(_limits_differ(session.log)):
            report.problems.append(Problem("", None, _LIMITS_DIFFER))
        emptied = threads_without_rows(session, ("evidence_threads", "evidence_requests"))
        report.problems += [Problem(each, 1, NO_ROWS) for each in emptied]
    if thread is None and not missing:
        report.counts["unrecorded threads"] = len(threads_without_rows(session, ["checkpoints"]))
    verification.finish()
    return report


def _limits_differ(log: Log) -> Op[bool]:
    try:
        return (yield from shares.is_damaged(log))
    except EvidenceError as error:
        return not isinstance(error, NeedsKey)
