"""Checking that each row is well formed, and fits the rows before it in its thread."""

from __future__ import annotations

import re
from collections.abc import MutableMapping, Sequence
from datetime import datetime

from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.record.decode import REFERENCE
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.state import NewMap
from langgraph_evidence.verify.report import Broken, Finding, need

TIME = re.compile(r"[0-9]{4}(-[0-9]{2}){2}T([0-9]{2}:){2}[0-9]{2}\.[0-9]{6}Z")
_DAMAGE = {
    "altered": ("altered_state", "went on from state that the log does not have, at row {}"),
    "rolled_back": ("rolled_back", "had lost its newest checkpoints before row {}"),
    "unverified": (
        "erased_unverified",
        "did not verify before the erasure in row {}, which may have removed what was wrong",
    ),
}
"""By the field with which a row reports damage: the finding's code and its words."""
_READOPTED = ("unrecorded_steps", "went on without the log before row {}")
_MISCOUNTED = "the time from which it counts toward limits is malformed"


def _check_fields(row: kinds.Request | kinds.Receipt, references: Sequence[str]) -> None:
    spelt = set(references).issuperset(digest for tag in row.leaves for digest in tag.values())
    plain = all([*tag] in (["$ref"], ["$personal"]) for tag in row.leaves)
    need(spelt and plain, "a field is no reference")


class OrderCheck:
    """`check` each row in turn, and then `finish`."""

    def __init__(self, new_map: NewMap = dict) -> None:
        self.now = ""
        """The latest time of any row so far. Whatever its date, a row was written after those."""
        self.erased_at: MutableMapping[str, int] = new_map()
        """The row that lists each erased value."""
        self.emptied_at = 0
        """The last row that erased all of the thread's content, or 0."""
        self.findings: list[Finding] = []
        """For the damage that rows themselves report."""
        self.step_outside_run = False
        self.checkpoints: MutableMapping[int, Row] = new_map()
        """The checkpoints since the thread's first request."""
        self._held = self._has_state = False
        self._runs: set[str] = set()
        self._requests: set[str] = set()
        self._awaited_replacements: dict[str, int] = {}
        self._content = new_map()  # The values that rows refer to, until they are erased.

    def check(self, row: Row, references: Sequence[str]) -> None:
        fields, time, is_writes = row.fields, row.time, isinstance(row, kinds.TaskWrites)
        # Some readers would take a null for a field that is present, and others for an absent one.
        need(None not in fields.values(), "one of its fields is null")
        placed = ("request" in fields) == isinstance(row, kinds.AboutRequest)
        known = row.kind in Row.KINDS and (placed or isinstance(row, kinds.Refused))
        need(known and ("writes" in fields) == is_writes, "it is of no kind that a log has")
        need(TIME.fullmatch(time) and datetime.fromisoformat(time), "its time is malformed")
        self.now = max(self.now, time)
        for field, damage in _DAMAGE.items():
            if field in fields:
                self._report(row, *damage)
        if not isinstance(row, kinds.Upkeep):
            self._content.update(dict.fromkeys(references))
        match row:
            case _ if is_writes:  # The commonest kind need not meet every other case.
                pass
            case kinds.Checkpoint():
                self._has_state = True
                if row.run is None and row.source == "loop" and not row.adopted:
                    self.step_outside_run = True
                if self._requests:
                    self.checkpoints[row.seq] = row
            case kinds.Run():
                need(row.run not in self._runs, "the run's id is used twice")
                self._runs.add(row.run)
            case kinds.Adopted() if self._has_state and row.takes_over:
                self._report(row, *_READOPTED)
            case kinds.Request():
                self._request(row, references)
            case kinds.Receipt() if row.corrects:
                _check_fields(row, references)
            case kinds.Pass() if "counted" in row.fields:
                need(TIME.fullmatch(row.counted) and row.counted > row.time, _MISCOUNTED)
            case kinds.Replaced():
                self._awaited_replacements[row.by] = row.seq
            case kinds.Archived():
                need(False, "it says that the thread is archived, but the rows before it are here")
            case kinds.Hold():
                self._held = True
            case kinds.Unhold():
                need(self._held, "it lifts a legal hold that was not set")
                self._held = False
            case kinds.Erased():
                self._erasure(row)
        if row.request is not None:
            need(row.request in self._requests, "it is about a request that the thread lacks")

    def _report(self, row: Row, code: str, text: str) -> None:
        message = f"thread {row.thread!r} {text.format(row.seq)}"
        self.findings.append(Finding(code, row.thread, None, message))

    def _request(self, row: kinds.Request, references: Sequence[str]) -> None:
        id = row.request
        need(id not in self._requests, "the request's id is used twice")
        need(id == row.header["id"], "its header is that of another request")
        _check_fields(row, references)
        self._requests.add(id)
        self._awaited_replacements.pop(id, None)

    def _erasure(self, row: kinds.Erased) -> None:
        need(not self._held, "values were erased under a legal hold")
        for digest, left in row.values:
            need(digest not in self.erased_at, f"value {digest[:12]} is erased twice")
            plain = left is None or REFERENCE.fullmatch(canonical(left))
            need(plain, "a remainder is no reference")
            self.erased_at[digest] = row.seq
            if digest in self._content:
                del self._content[digest]
                self._content.update(dict.fromkeys(left.values() if left else ()))
        if not self._content:
            self.emptied_at = row.seq

    def finish(self) -> None:
        for seq in self._awaited_replacements.values():
            raise Broken(seq, "the request that it names as the replacement does not follow")
