"""Making a seal, and comparing a database with seals that were kept somewhere else."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import seal
from langgraph_evidence.record.canonical import Json, parse, timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.staging import staged
from langgraph_evidence.store import archive, read, schema, seals
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify import database, seal_file
from langgraph_evidence.verify.report import Contradiction, Finding, Problem, Report, some
from langgraph_evidence.verify.seal_file import File as File
from langgraph_evidence.verify.seal_file import NewestRow, SealFile

Heads = dict[str, NewestRow]


class DoesNotExtend(EvidenceError):
    """The log has lost or changed something that its last seal covers."""


def make(session: Session, key: File, out: File, authority: str | None) -> dict[str, Json]:
    leaves: list[str] = []

    def snapshot() -> Op[tuple[str, int, seal.Seal | None]]:
        log = yield from schema.log_id()
        heads = yield from _newest_rows(lambda row: leaves.append(seal.leaf(row)))
        number, before = yield from seals.newest()
        if before and (faults := (yield from _lost_since(before, heads))):
            raise DoesNotExtend(
                f"the log does not extend seal {number}: {some(faults)}. No seal was "
                "made; run verify with the seals that you hold"
            )
        return log, number, before

    with staged(out) as draft:
        # The time is taken first, or a row written while we read the threads would seem backdated.
        now = timestamp()
        log, number, before = session.read(snapshot())
        leaves.sort(key=seal.hashed)
        statement = seal.statement(log, number + 1, now, leaves, before)
        made = seal.Seal(statement, sign_bytes(statement.encode(), key, seal.NAMESPACE))
        if authority is not None:
            from langgraph_evidence.verify import timestamps

            made = made._replace(timestamp=timestamps.fetch(authority, statement))
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in (made.line, *leaves))
            file.flush()
            os.fsync(file.fileno())
        # Store the number before the file appears. A crash then leaves a gap in the series, which
        # is only a finding. The other way round, a number could be used twice.
        session.db.run(seals.add(session.db.backend, number + 1, made, leaves))
    return {**parse(statement), "digest": made.digest}


def _lost_since(before: seal.Seal, heads: Heads) -> Op[list[str]]:
    leaves = yield from seals.newest_leaves()
    if seal.root(leaves) != parse(before.statement)["root"]:
        return ["the database's copy of that seal was changed"]
    sealed = {leaf["thread"]: NewestRow(leaf["seq"], leaf["hash"]) for leaf in map(parse, leaves)}
    faults = []
    for thread, length in (yield from _differing(sealed, heads)).items():
        seq = sealed[thread].seq
        what = "was rewritten" if length >= seq else "was cut" if length else "is gone"
        faults.append(f"thread {thread!r} {what}")
    return sorted(faults)


def _newest_rows(visit: Callable[[Row], object] = lambda row: None) -> Op[Heads]:
    heads: Heads = {}

    def note(row: Row) -> None:
        heads[row.thread] = NewestRow(row.seq, row.hash)
        visit(row)

    yield from seals.heads(note)
    return heads


def _differing(sealed: Heads, heads: Heads) -> Op[dict[str, int]]:
    """The threads that no longer have their sealed row, each with its number of rows today."""
    found = {}
    for thread, (seq, expected) in sorted(sealed.items()):
        length, hashed = heads.get(thread, (0, ""))
        if length > seq:
            row = yield from read.row(thread, seq)
            hashed = row.hash if row else ""
            if not row and (left := (yield from archive.row_of(thread))) and left.seq > seq:
                # Only the archive can be compared with a seal of an earlier row than its last.
                hashed = left.fields.get("prev", "") if left.seq == seq + 1 else expected
        if hashed != expected:
            found[thread] = length
    return found


def _load(
    files: Sequence[File], key: File | None, authority: File | None, report: Report
) -> list[SealFile]:
    """The valid seals. What is wrong with the others, or with the series, goes into `report`."""
    if not files and (key or authority):
        raise EvidenceError("a sealing key or a timestamp certificate needs a seal to check")
    found, keys = [], None if key is None else seal_file.sealing_keys(key)
    for file in files:
        try:
            found.append(seal_file.read(file, keys))
        except Contradiction as fault:
            report.problems.append(Problem("", None, str(fault)))
    for each in found:
        check_timestamp(each.name, each.first, authority, report)
    for old, new in pairwise(sorted(found, key=lambda each: each.number)):
        if (missing := new.number - old.number - 1) > 0:
            message = f"{missing:,} seal(s) are missing between {old.name} and {new.name}"
            report.findings.append(Finding("seal_gap", None, None, message))
        elif old.first.digest != (new.previous if missing == 0 else new.first.digest):
            message = f"{new.name} does not follow {old.name}: the series of seals has forked"
            report.problems.append(Problem("", None, message))
    return found


def check_timestamp(name: str, first: seal.Seal, authority: File | None, report: Report) -> None:
    if authority is None:
        if first.timestamp:
            report.notes.append(
                f"The timestamp of {name} was not checked: give its authority's certificate."
            )
        return
    from langgraph_evidence.verify import timestamps

    if time := timestamps.check(str(first.timestamp), first.statement, authority):
        report.notes.append(f"Your timestamp authority says that {name} existed at {time}.")
    else:
        report.problems.append(Problem("", None, f"{name} has no timestamp by your authority"))


def _compare(sealed: SealFile, only: str | None, report: Report) -> Op[None]:
    """Compares each thread's sealed row. The chain, checked already, covers the rows before it."""
    if sealed.log != (yield from schema.log_id()):
        report.problems.append(Problem("", None, f"{sealed.name} is of another log"))
        return
    if not (sealed.whole or only in sealed.heads):
        report.problems.append(Problem("", None, f"{sealed.name} lacks the leaves of some threads"))
    heads, covers = (yield from _newest_rows()), sealed.heads
    if only is not None:
        heads, covers = (
            {name: each[name] for name in each.keys() & {only, THREAD}} for each in (heads, covers)
        )
    lost = yield from _differing(covers, heads)
    for thread, length in lost.items():
        loss = _describe_loss(sealed.name, covers[thread].seq, length)
        report.problems.append(Problem(thread, None, loss))
    left = (yield from archive.archived()) if report.counts["archived threads"] else []
    gone = Counter({row.thread: row.seq - 1 for row in left})
    covered = sum(max(head.seq - gone[t], 0) for t, head in covers.items() if t not in lost)
    report.problems += yield from _backdated(sealed, only)
    rows = sum(head.seq - gone[thread] for thread, head in heads.items())
    report.notes.append(
        f"Of these rows, {covered:,} are covered by {sealed.name}, signed by {sealed.signed_by}. "
        f"{rows - covered:,} are newer than it{' or differ from it' * any(lost.values())}."
    )
    report.counts["sealed rows"] = max(report.counts["sealed rows"], covered)
    report.counts["unsealed rows"] = rows - report.counts["sealed rows"]


def _describe_loss(name: str, sealed: int, length: int) -> str:
    if length == 0:
        return f"the thread has vanished; {name} has {sealed} rows of it"
    if length < sealed:
        return f"its tail was cut: it ends at row {length}, and {name} has row {sealed}"
    return f"it was rewritten: row {sealed} is not the one in {name}"


def _backdated(sealed: SealFile, only: str | None) -> Op[list[Problem]]:
    found = []
    for thread, last in sorted((yield from seals.last_before(sealed.earliest))):
        covered = sealed.heads[thread].seq if thread in sealed.heads else 0
        # A file with only some of a seal's leaves cannot show that the seal lacks a thread.
        if (
            (only is None or thread in (only, THREAD))
            and last > covered
            and (covered or sealed.whole)
        ):
            seq, time = yield from seals.first_before(thread, covered, sealed.earliest)
            fault = f"it is dated {time}, but {sealed.name} does not cover it: it was written later"
            found.append(Problem(thread, seq, fault))
    return found


def verify_all(
    session: Session,
    thread: str | None,
    trusted: Sequence[Policy],
    files: File | Sequence[File] | None,
    key: File | None,
    authority: File | None,
    check_archives: Callable[[Sequence[SealFile], Report], None],
    progress: database.Progress | None = None,
    archives: database.Archives = (),
) -> Report:
    """The log's own checks, then each seal, and then the archives."""
    sealed = Report()
    paths = [files] if isinstance(files, str | os.PathLike) else files or ()
    found = _load(paths, key, authority, sealed)
    vanished = thread is not None and not session.read(read.rows(thread, limit=1))
    if vanished and any(thread in each.heads for each in found):
        report = Report()
    else:
        report = database.verify_all(session, thread, trusted, found, progress, archives)
    report.problems += sealed.problems
    for each in found:
        session.read(_compare(each, thread, report))
    check_archives(found, report)
    report.notes += sealed.notes
    report.findings[:0] = sealed.findings
    return report
