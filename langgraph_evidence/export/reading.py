"""Opening an export's folder as a log that can only be read, and exporting from it again."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.export.loading import Export
from langgraph_evidence.privacy.withhold import StandIn
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.store import read
from langgraph_evidence.store.loaded import Loaded, ReadOnly, WithStandIns
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op, T
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify import standalone as verifier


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


# An export that is made from another must claim no more than that one holds.


def as_of(session: Session) -> str:
    """The time up to which an export from this session has the log."""
    return session.export.manifest["time"] if isinstance(session, ExportSession) else timestamp()


def is_redacted(session: Session) -> bool:
    return isinstance(session, ExportSession) and session.export.manifest["redacted"]


def inherited(session: Session, asked: dict[str, Json]) -> dict[str, Json]:
    """The parts of the source's scope that were not `asked` anew. Raises if more is asked."""
    if not isinstance(session, ExportSession):
        return {}
    said, kept = session.export.manifest, {}
    for key, new in asked.items():
        if key in ("since", "until") and new:
            fits = (said["since"] or new) <= new <= (said["until"] or new)
            what = f"the period, with {times.shown(new)},"
        else:
            old, what = said.get(key), "the selection"
            fits = not (old and new) or new == old
            fits |= type(old) is type(new) is list and all(each in old for each in new)
        if not fits:
            raise EvidenceError(f"{what} reaches beyond this export. {verifier.scope(said)}")
        if new is None and key in said:
            kept[key] = said[key]
    return kept


def stand_ins(values: read.Values) -> dict[str, StandIn]:
    """The values that the source withholds already."""
    return {name: StandIn(values.salts[name], values.bodies[name]) for name in values.doubted}
