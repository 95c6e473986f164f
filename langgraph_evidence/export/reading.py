"""Opening an export's folder as a log that can only be read, and exporting from it again."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.export import checking
from langgraph_evidence.export.loading import Export
from langgraph_evidence.privacy.withhold import StandIn
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.store import read, search
from langgraph_evidence.store.loaded import Loaded, ReadOnly, WithStandIns
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op, T
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.report import Report
from langgraph_evidence.verify.seal_file import File

S = TypeVar("S", bound=Any)
"""The dataclass that says what an export was asked to hold."""


@dataclass
class ExportSession(Session):
    export: Export

    def read(self, op: Op[T]) -> T:
        """Nothing changes, so no snapshot is needed."""
        return self.db.run(op)

    def write(self, thread: str, work: Callable[[Txn], Op[T]]) -> T:
        raise ReadOnly(self.export.folder)

    def writable(self) -> Session:
        raise ReadOnly(self.export.folder)


def open_export(path: str | os.PathLike[str], policy: Policy | None) -> ExportSession:
    """The files are loaded by the first read, so a folder that is damaged can still be verified."""
    export = Export(Path(path).expanduser().absolute())
    db = Loaded(export.folder, export.load)
    return ExportSession(db, Log(db.backend, WithStandIns()), policy, export)


def cautions(session: ExportSession) -> list[str]:
    """What a reader must know if the export is not the whole log."""
    try:
        said = session.export.manifest
    except EvidenceError:  # Whoever reads or verifies it is told why.
        return []
    partial = said["chosen"] is not None or said["since"] or said["until"]
    return [verifier.scope(said)] if partial or said["redacted"] else []


def verify(
    session: ExportSession,
    thread: str | None,
    policies: Sequence[Policy | File],
    seal: File | Sequence[File] | None,
    seal_key: File | None,
    authority: File | None,
) -> Report:
    """The verdict on the folder's own files, and not on the tables that were made from them.

    A folder is always checked whole. With a `thread`, what is said of other threads is left out,
    except for that of the approvers, on which any thread can rely.
    """
    held = [seal] if isinstance(seal, str | os.PathLike) else seal or ()
    key, root = (os.fspath(file) if file else None for file in (seal_key, authority))
    found = checking.check(session.export.folder, policies, [os.fspath(f) for f in held], key, root)
    if thread is not None:
        found.problems = [each for each in found.problems if each.thread in (thread, THREAD, "")]
        found.findings = [each for each in found.findings if each.thread in (thread, THREAD, None)]
        found.notes.append("The counts and notes are those of the whole export.")
        if found.ok:  # Loading also refuses rows of the approvers that stand in another thread.
            session.read(search.existing(thread, or_archived=True))
    return found


# An export that is made from another must claim no more than that one holds.


def as_of(session: Session) -> str:
    """The time up to which an export from this session has the log."""
    return session.export.manifest["time"] if isinstance(session, ExportSession) else timestamp()


def is_redacted(session: Session) -> bool:
    return isinstance(session, ExportSession) and session.export.manifest["redacted"]


def inheriting(session: Session, scope: S) -> S:
    """The scope, with the source's own wherever nothing was asked. Raises for a wider period."""
    if not isinstance(session, ExportSession):
        return scope
    said, asked = session.export.manifest, vars(scope)
    for end in filter(None, (asked["since"], asked["until"])):
        if not (said["since"] or end) <= end <= (said["until"] or end):
            outside = f"{times.shown(end)} lies outside the period of this export"
            raise EvidenceError(f"{outside}. {verifier.scope(said)}")
    kept = {key: said[key] for key, part in asked.items() if part is None and key in said}
    if "containing" in kept:
        kept["whole_words"] = said["whole_words"]
    return replace(scope, **kept)


def stand_ins(values: read.Values) -> dict[str, StandIn]:
    """The values that the source withholds already."""
    return {name: StandIn(values.salts[name], values.bodies[name]) for name in values.doubted}
