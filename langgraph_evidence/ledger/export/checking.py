"""`verify --export`: this package's copy of the verifier, never the one in the folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from langgraph_evidence.ledger.checks import seals
from langgraph_evidence.ledger.checks.report import Finding, Problem, Report
from langgraph_evidence.ledger.export import verify as verifier


def reported(done: verifier.Check) -> Report:
    problems = [Problem(*problem) for problem in done.problems]
    findings = [Finding(*finding) for finding in done.audit.findings]
    return Report(problems, done.notes, +done.counts, findings)


def check(
    folder: str,
    keys: Sequence[str],
    held: Sequence[str],
    seal_key: str | None,
    authority: str | None,
) -> Report:
    with seals.wrong_use():
        trusted = [verifier.read_keys(file) for file in keys]
        done = verifier.Check(path := Path(folder).expanduser(), trusted, held, seal_key)
    report = reported(done)
    for each in done.seals if authority else ():
        seals.check_timestamp(each, authority, report)
    copy = path / "verify.py"
    if copy.is_file() and copy.read_bytes() != Path(verifier.__file__).read_bytes():
        report.notes.append("The folder's verify.py is not this release's. It was not run.")
    return report
