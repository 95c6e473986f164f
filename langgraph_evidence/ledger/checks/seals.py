"""Making a seal, and holding a database against seals that were kept somewhere else."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.ledger.checks import audit
from langgraph_evidence.ledger.checks.report import Finding, Problem, Report
from langgraph_evidence.ledger.export import verify as verifier
from langgraph_evidence.ledger.output import staged
from langgraph_evidence.ledger.session import Session
from langgraph_evidence.record import seal
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.strict import parse
from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.store import read, schema, seals
from langgraph_evidence.store.ops import Op

File = str | os.PathLike[str]


class DoesNotExtend(EvidenceError):
    """The log has lost or changed something that its last seal covers."""


def make(session: Session, key: File, out: File, authority: str | None) -> dict[str, Json]:
    leaves: list[str] = []
    heads: dict[str, tuple[int, str]] = {}

    def note(head: Row) -> None:
        leaves.append(seal.leaf(head))
        heads[head.thread] = head.seq, head.hash

    def snapshot() -> Op[tuple[str, int, seal.Seal | None]]:
        log = yield from schema.log_id()
        yield from seals.heads(note)
        number, before = yield from seals.newest()
        if before and (faults := (yield from _lost_since(before, heads))):
            raise DoesNotExtend(
                f"the log does not extend seal {number}: {verifier.some(faults)}. No seal was "
                "made; run verify with the seals that you hold"
            )
        return log, number, before

    with staged(out) as draft:
        # Taken first: a row that is written while the threads are read must not seem backdated.
        now = timestamp()
        log, number, before = session.read(snapshot())
        leaves.sort(key=seal.hashed)
        statement = seal.statement(log, number + 1, now, leaves, before)
        made = seal.Seal(statement, sign_bytes(statement.encode(), key, seal.NAMESPACE))
        if authority is not None:
            from langgraph_evidence.ledger.checks import timestamps

            made = made._replace(timestamp=timestamps.fetch(authority, statement))
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in (made.line, *leaves))
            file.flush()
            os.fsync(file.fileno())
        # Before the file appears: a seal that nobody holds is a gap, a number used twice a fork.
        session.db.run(seals.add(session.db.dialect, number + 1, made, leaves))
    return {**parse(statement), "digest": made.digest}


def _lost_since(before: seal.Seal, heads: Mapping[str, tuple[int, str]]) -> Op[list[str]]:
    leaves = yield from seals.newest_leaves()
    if seal.root(leaves) != parse(before.statement)["root"]:
        return ["the database's copy of that seal was changed"]
    faults = []
    for leaf in map(parse, leaves):
        length, hashed = yield from _standing(leaf["thread"], leaf["seq"], heads)
        if hashed != leaf["hash"]:
            what = "was rewritten" if length >= leaf["seq"] else "was cut" if length else "is gone"
            faults.append(f"thread {leaf['thread']!r} {what}")
    return sorted(faults)


def _standing(thread: str, seq: int, heads: Mapping[str, tuple[int, str]]) -> Op[tuple[int, str]]:
    """A thread's length, and the hash of its row `seq` or, if it is shorter, of its last."""
    length, hashed = heads.get(thread, (0, ""))
    if length > seq:
        row = yield from read.row(thread, seq)
        hashed = row.hash if row else ""
    return length, hashed


@contextmanager
def wrong_use() -> Iterator[None]:
    try:
        yield
    except verifier.WrongUse as error:
        raise EvidenceError(str(error)) from None


def load(
    files: Sequence[File], key: File | None, authority: File | None, report: Report
) -> list[verifier.Seal]:
    """The seals that hold in themselves. What is wrong with the others goes into the report."""
    if not files and (key or authority):
        raise EvidenceError("a sealing key or a timestamp certificate needs a seal to check")
    found = []
    for file in files:
        try:
            with wrong_use():
                found.append(
                    verifier.Seal(os.fspath(file), None if key is None else os.fspath(key))
                )
        except verifier.Fault as fault:
            report.problems.append(Problem("", None, str(fault)))
    for each in found:
        check_timestamp(each, authority, report)
    report.problems += [Problem("", None, fault) for fault in verifier.broken_series(found)]
    report.findings += [Finding("seal_gap", None, None, gap) for gap in verifier.gaps(found)]
    return found


def check_timestamp(held: verifier.Seal, authority: File | None, report: Report) -> None:
    token = held.first.get("timestamp")
    if authority is None:
        if token:
            report.notes.append(
                f"The timestamp of {held.name} was not checked: give its authority's certificate."
            )
        return
    from langgraph_evidence.ledger.checks import timestamps

    if time := timestamps.check(str(token), held.text, authority):
        report.notes.append(f"Your timestamp authority says that {held.name} existed at {time}.")
    else:
        report.problems.append(Problem("", None, f"{held.name} has no timestamp by your authority"))


def compare(held: verifier.Seal, only: str | None, report: Report) -> Op[None]:
    """With the chains verified, one matching hash vouches for every row up to it."""
    if held.says["log"] != (yield from schema.log_id()):
        report.problems.append(Problem("", None, f"{held.name} is of another log"))
        return
    if not (held.whole or only in held.heads):
        report.problems.append(Problem("", None, f"{held.name} lacks the leaves of some threads"))
    heads: dict[str, tuple[int, str]] = {}

    def note(head: Row) -> None:
        if only in (None, head.thread):
            heads[head.thread] = head.seq, head.hash

    yield from seals.heads(note)
    for thread in sorted(name for name in held.heads if only in (None, name)):
        length, hashed = yield from _standing(thread, held.heads[thread][0], heads)
        if fault := held.compare(thread, length, hashed):
            report.problems.append(Problem(thread, None, fault))
    for thread, last in sorted((yield from seals.last_before(held.earliest))):
        covered = held.heads[thread][0] if thread in held.heads else 0
        # Part of a seal cannot show that it lacks a thread.
        if only in (None, thread) and last > covered and (covered or held.whole):
            seq, time = yield from seals.first_before(thread, covered, held.earliest)
            report.problems.append(Problem(thread, seq, held.backdated(time)))
    rows = sum(length for length, _ in heads.values())
    report.notes.append(held.note(rows))
    report.counts["sealed rows"] = max(report.counts["sealed rows"], held.rows)
    report.counts["unsealed rows"] = rows - report.counts["sealed rows"]


def verify_all(
    session: Session,
    thread: str | None,
    trusted: Sequence[Policy],
    files: File | Sequence[File] | None,
    key: File | None,
    authority: File | None,
) -> Report:
    """The log's own checks, and then each seal."""
    sealed = Report()
    found = load(
        [files] if isinstance(files, str | os.PathLike) else files or (), key, authority, sealed
    )
    vanished = thread is not None and not session.read(read.rows(thread, limit=1))
    if vanished and any(thread in each.heads for each in found):
        report = Report()
    else:
        report = audit.verify_all(session, thread, trusted)
    report.problems += sealed.problems
    for each in found:
        session.read(compare(each, thread, report))
    report.notes += sealed.notes
    report.findings[:0] = sealed.findings
    return report
