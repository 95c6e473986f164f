"""`verify --export`: this package's copy of the verifier, never the one in the folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from langgraph_evidence.ledger.checks import seals
from langgraph_evidence.ledger.checks.report import Problem, Report
from langgraph_evidence.ledger.export import verify as verifier


def check(
    folder: str, keys: str | None, held: Sequence[str], seal_key: str | None, authority: str | None
) -> Report:
    with seals.wrong_use():
        trusted = None if keys is None else verifier.read_keys(keys)
        done = verifier.Check(path := Path(folder).expanduser(), trusted, held, seal_key)
    report = Report([Problem(*problem) for problem in done.problems], done.notes, +done.counts)
    for each in done.seals if authority else ():
        seals.check_timestamp(each, authority, report)
    copy = path / "verify.py"
    if copy.is_file() and copy.read_bytes() != Path(verifier.__file__).read_bytes():
        report.notes.append("The folder's verify.py is not this release's. It was not run.")
    return report
