"""Checking the folders of archived threads against the rows that are left of them, and the seals.

Whoever can delete rows can also write such a row. So only the folder shows that a thread was
archived, and not destroyed.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.export.reading import open_export
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, parse, sha256
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import archive, read, roster, schema
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.archived import summary
from langgraph_evidence.verify.report import Finding, Problem, Report, some
from langgraph_evidence.verify.seal_file import File, SealFile, sealed_changes


class _AsInTheLog(verifier.Check):
    """Judges a folder's rows as if they were still in the log.

    Whoever made the folder could have left a revocation out of its copy of the approvers. And your
    seals may cover rows that it cannot have, so here they only say how early a row can be.
    """

    def __init__(
        self, folder: Path, session: Session, trusted: Sequence[Policy], seals: Sequence[SealFile]
    ) -> None:
        self._session, self._yours = session, seals
        super().__init__(folder, [*map(_usable, trusted)], (), None)

    def read_manifest(self, seal_key: str | None) -> None:
        super().read_manifest(seal_key)
        same = self.manifest["log"] == self._session.read(schema.log_id())
        verifier.need(same, "it is of another log")

    def read_roster(self) -> verifier.Roster:
        rows = self._session.read(roster.rows())
        logged = self._session.read(read.readable_policies())
        policies = {policy.digest: _usable(policy) for policy in logged}
        # The log's policies say which limits are recounted across the folders.
        for digest in sorted(self.policies.keys() - policies.keys()):
            raise verifier.Fault(f"the log lacks its policy {digest[:12]}")
        policies |= self.policies
        return verifier.Roster([row.body for row in rows], policies, self.manifest["log"])

    def sealed_changes(self, row: Json) -> int:
        return sealed_changes(self._yours, row["thread"], row["seq"])

    def clock(self, times: list[str]) -> list[str]:
        return [
            max([now, *(seal.time for seal in self._yours if seal.precedes(self.thread, seq))])
            for seq, now in enumerate(super().clock(times), 1)
        ]


def _usable(policy: Policy) -> Json:
    return verifier.usable(parse(policy.document))


def checked_folder(
    session: Session, folder: Path, trusted: Sequence[Policy] = (), seals: Sequence[SealFile] = ()
) -> verifier.Check:
    try:
        return _AsInTheLog(folder, session, trusted, seals)
    except verifier.WrongUse as error:
        raise EvidenceError(str(error)) from None


def threads_in(folder: Path) -> Iterator[list[Row]]:
    """The rows of each thread of a folder that has passed its check."""
    with (folder / "rows.jsonl").open(encoding="utf-8", newline="\n") as file:
        lines = ((parse(line), line[:-1]) for line in file)
        for thread, own in groupby(lines, lambda line: line[0]["thread"]):
            yield [Row(thread, fields["seq"], body) for fields, body in own]


def _listed(given: File | Sequence[File]) -> Sequence[File]:
    return [given] if isinstance(given, str | os.PathLike) else given


def opened(given: File | Sequence[File]) -> Iterator[tuple[str, Session]]:
    """Each folder in turn, with the fingerprint that it claims. `check_all` judges that."""
    for folder in _listed(given):
        if (sums := Path(folder).expanduser() / "SHA256SUMS").is_file():
            yield sha256(sums.read_bytes().decode("latin-1")), open_export(folder, None)


def check_all(
    session: Session,
    given: File | Sequence[File],
    only: str | None,
    trusted: Sequence[Policy],
    seals: Sequence[SealFile],
    report: Report,
) -> None:
    """Adds to `report`, which has the check of the log itself."""
    folders = _listed(given)
    if not (folders or report.counts["archived threads"]):
        return
    if folders or only is None:
        left = session.read(archive.archived())
    else:
        left = [*filter(None, [session.read(archive.row_of(only))])]
    passed = _check_folders(session, folders, left, only, trusted, seals, report)
    if passed:
        report.counts["checked archived threads"] = len(passed)
        report.notes.append(f"{len(passed):,} archived thread(s) were checked in their folders.")
    unchecked = [row for row in left if only in (None, row.thread) and row.thread not in passed]
    if unchecked:
        names = some(sorted({str(row.fields.get("archive"))[:12] for row in unchecked}))
        report.notes.append(
            f"{len(unchecked):,} archived thread(s) were not checked. Only their folders show that "
            f"they still exist: give --archive for each of the fingerprints {names}."
        )
    # Or whoever can delete a sealed thread could pass a strict check by calling it archived.
    if sealed := [repr(r.thread) for r in unchecked if any(r.thread in s.heads for s in seals)]:
        message = (
            f"the sealed thread(s) {some(sealed)} are said to be archived, and were not checked"
        )
        report.findings.append(Finding("archive_unchecked", None, None, message))


def _check_folders(
    session: Session,
    folders: Sequence[File],
    left: Sequence[kinds.Archived],
    only: str | None,
    trusted: Sequence[Policy],
    seals: Sequence[SealFile],
    report: Report,
) -> set[str]:
    """Returns the threads that passed."""
    passed, seen = set[str](), set[str]()
    for folder in (Path(each).expanduser() for each in folders):
        done = checked_folder(session, folder, trusted, seals)
        own = {row.thread: row for row in left if row.fields.get("archive") == done.fingerprint}
        for thread, seq, message in done.problems:
            report.problems.append(Problem(thread, seq, f"in the archive {folder}: {message}"))
        if done.problems or done.fingerprint in seen:
            continue
        seen.add(done.fingerprint)
        if not own:
            fault = "no archived thread has its fingerprint: it was changed, or is another export"
            report.problems.append(Problem("", None, f"{folder}: {fault}"))
            continue
        own = {thread: row for thread, row in own.items() if only in (None, thread)}
        report.findings += [Finding(*each) for each in done.audit.findings if each[1] in own]
        del done.counts["totals in part"]  # The log's own recount has the passes of all folders.
        report.notes += [f"In the archive {folder}: {note}" for note in done.audit.notes()]
        if done.counts["withheld values"]:
            report.problems.append(Problem("", None, f"the archive {folder} withholds values"))
        for rows in threads_in(folder):
            if row := own.pop(rows[0].thread, None):
                if problem := next(_contradictions(row, rows, seals), None):
                    report.problems.append(problem)
                else:
                    passed.add(row.thread)
                    report.counts["archived rows"] += len(rows)
        report.problems += [Problem(t, None, f"the archive {folder} lacks it") for t in own]
    return passed


def _contradictions(
    row: kinds.Archived, rows: Sequence[Row], seals: Sequence[SealFile]
) -> Iterator[Problem]:
    thread, said = row.thread, summary(rows)
    follows = (len(rows) + 1, rows[-1].hash) == (row.seq, row.fields.get("prev"))
    if rows[0].seq != 1 or not follows:
        yield Problem(thread, row.seq, "it does not follow the thread's last row in the archive")
    if said != {key: row.fields.get(key) for key in said}:
        yield Problem(thread, row.seq, "its times or its passes are not those in the archive")
    if [each.kind for each in rows if each.kind in ("hold", "unhold")][-1:] == ["hold"]:
        yield Problem(thread, row.seq, "it was archived under a legal hold")
    for seal in seals:
        seq, expected = seal.heads.get(thread, (0, ""))
        if 0 < seq <= len(rows) and rows[seq - 1].hash != expected:
            fault = f"it was rewritten: row {seq} in the archive is not the one in {seal.name}"
            yield Problem(thread, None, fault)
        for each in rows:
            if each.time < seal.earliest and seal.precedes(thread, each.seq):
                fault = f"it is dated {each.time}, but {seal.name} does not cover it"
                yield Problem(thread, each.seq, f"{fault}: it was written later")
