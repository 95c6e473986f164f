"""The row that is left of an archived thread. `export/archive_check.py` checks its folder."""

from __future__ import annotations

import re
from collections.abc import Iterable

from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.verify.order import TIME
from langgraph_evidence.verify.report import need

_DIGEST = re.compile("[0-9a-f]{64}")
_FIELDS = {"v", "log", "thread", "seq", "prev", "time", "kind"}
_FIELDS |= {"archive", "first", "last", "passes"}


def check_form(row: kinds.Archived, log: str, format: int) -> None:
    place = tuple(row.fields[key] for key in ("log", "thread", "seq"))
    need(place == (log, row.thread, row.seq), "the row was written for another log or position")
    need(row.thread != THREAD, "this thread is never archived, as its revocations would be lost")
    times = (row.time, row.first, row.last, *(time for _, time in row.passes))
    sound = (
        row.fields.keys() == _FIELDS
        and row.seq > 1
        and row.fields["v"] in range(2, format + 1)
        and all(map(_DIGEST.fullmatch, (row.archive, row.prev)))
        and all(map(TIME.fullmatch, times))
        and all(type(name) is str for name, _ in row.passes)
    )
    need(sound, "it does not have the recorded form")


def summary(rows: Iterable[Row]) -> dict[str, Json]:
    """What an `archived` row repeats of the rows that it follows."""
    found: dict[str, Json] = {"passes": []}
    names = {}
    for row in rows:
        found.setdefault("first", row.time)
        found["last"] = row.time
        if isinstance(row, kinds.Request):
            names[row.request] = row.header["name"]
        elif isinstance(row, kinds.Pass):
            found["passes"].append([names[str(row.request)], row.counted])
    return found
