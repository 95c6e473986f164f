"""Checking an export with this package's copy of the verifier. The folder's is never run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json, parse
from langgraph_evidence.record.seal import Seal
from langgraph_evidence.verify import seals
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.report import Finding, Problem, Report


def _keys(given: Policy | seals.File) -> Json:
    if isinstance(given, Policy):
        return verifier.usable(parse(given.document))
    return verifier.read_keys(Path(given))


def check(
    folder: Path,
    keys: Sequence[Policy | seals.File] = (),
    held: Sequence[str] = (),
    seal_key: str | None = None,
    authority: str | None = None,
) -> Report:
    try:
        done = verifier.Check(folder, [*map(_keys, keys)], held, seal_key)
    except verifier.WrongUse as error:
        raise EvidenceError(str(error)) from None
    if authority and not (done.seals or done.problems):
        raise EvidenceError("a timestamp certificate needs a seal to check")
    problems = [Problem(*problem) for problem in done.problems]
    findings = [Finding(*finding) for finding in done.audit.findings]
    report = Report(problems, done.notes, +done.counts, findings)
    for each in done.seals if authority else ():
        first = Seal(each.text, each.first["signature"], each.first.get("timestamp"))
        seals.check_timestamp(each.name, first, authority, report)
    copy = folder / "verify.py"
    if copy.is_file() and copy.read_bytes() != Path(verifier.__file__).read_bytes():
        report.notes.append("The folder's verify.py is not this release's. It was not run.")
    return report
