"""Where a console keeps its sign-ins: in the first of three places that it may write to.

The log's database serves every machine, a file of this user serves this machine, and memory serves
this process. A database that is only busy or out of reach raises, so that the choice never depends
on the moment at which it was made.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import sha256
from langgraph_evidence.store import schema, sign_ins
from langgraph_evidence.store.session import Session
from langgraph_evidence.store.sign_ins import SignIn, Table

__all__ = ["SignIn", "Table", "exist", "open_table"]

_ADVICE = "see docs/reference/sign-in.md"


def exist(session: Session) -> bool:
    """Whether any sign-ins are kept for this log. It creates nothing."""
    file = _file(session)
    return (file is not None and os.path.isfile(file)) or (
        _takes_writes(session) and sign_ins.exists(session.db)
    )


def open_table(session: Session, warn: Callable[[str], object]) -> Table:
    if _takes_writes(session):
        try:
            return Table.prepare(session.db)
        except Exception as error:
            if not sign_ins.is_refusal(error):
                raise
    if table := _in_file(file := _file(session)):
        warn(
            f"The database takes no sign-ins, so they are kept in {file}, and count only on this "
            f"machine; {_ADVICE}"
        )
        return table
    warn(
        "Neither the database nor this user's state folder takes sign-ins, so they count only in "
        f"this process, and end with it; {_ADVICE}"
    )
    return sign_ins.in_memory()


def _takes_writes(session: Session) -> bool:
    try:
        session.writable()
    except EvidenceError:
        return False
    return True


def _file(session: Session) -> Path | None:
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    name = f"sign-ins-{sha256(session.read(schema.log_id()))[:16]}.db"
    return state / "langgraph-evidence" / name if state.is_absolute() else None


def _in_file(file: Path | None) -> Table | None:
    if file is None:
        return None
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not file.exists():  # Closing a descriptor would drop this process's SQLite locks on it.
            file.touch(mode=0o600)
        return sign_ins.in_file(str(file))
    except (OSError, EvidenceError):
        return None
