"""What a row may claim, given the rows before it in its thread."""

from __future__ import annotations

import re
from collections.abc import Sequence

from langgraph_evidence.record.canonical import Json, canonical
from langgraph_evidence.record.decode import REFERENCE
from langgraph_evidence.record.rows import Row
from langgraph_evidence.verify.report import Broken, need

_WRITES = {"write", "error", "pause", "answer"}
_UPKEEP = {"erased", "hold", "unhold"}
_STATE = {"checkpoint", "adopted", "deleted", "pruned"}
_OF_THREADS = _WRITES | _UPKEEP | _STATE | {"run", "end", "model", "tool", "refused"}
_ANSWERS = {"receipt", "decision", "reopened", "refused", "pass", "stopped", "result", "outcome"}
_OF_REQUESTS = _ANSWERS | {"request", "replaced", "withdrawn", "carried", "bound"}
_TIME = re.compile(r"[0-9]{4}(-[0-9]{2}){2}T([0-9]{2}:){2}[0-9]{2}\.[0-9]{6}Z")


class OrderCheck:
    """`check` each row in turn, and then `finish`."""

    def __init__(self) -> None:
        self.now = ""
        """The latest time of any row so far: no row is older than those before it."""
        self.erased_at: dict[str, int] = {}
        """The row that lists each erased value."""
        self.emptied = 0
        """The last row that erased all that the thread had."""
        self.runless = False
        """A step was saved outside any recorded run."""
        self.checkpoints: list[Row] = []
        """Those that came after a request."""
        self._held = False
        self._runs: set[str] = set()
        self._requests: set[str] = set()
        self._successors: dict[str, int] = {}
        self._content: set[str] = set()

    def check(self, row: Row, references: Sequence[str]) -> None:
        fields, kind = row.fields, row.kind
        known = kind in (_OF_REQUESTS if "request" in fields else _OF_THREADS)
        need(known and ("writes" in fields) == (kind in _WRITES), "it is of no kind that a log has")
        need(_TIME.fullmatch(row.time), "its time is malformed")
        self.now = max(self.now, row.time)
        if kind not in _UPKEEP:  # The reasons for those can outlive the thread's content.
            self._content.update(references)
        if kind == "checkpoint" and self._requests:
            self.checkpoints.append(row)
        match kind:
            case "run":
                need(fields["run"] not in self._runs, "the run's id is used twice")
                self._runs.add(fields["run"])
            case "checkpoint" if fields.get("source") == "loop":
                self.runless |= fields.keys().isdisjoint(("run", "adopted"))
            case "request":
                self._request(row, references)
            case "replaced":
                self._successors[fields["by"]] = row.seq
            case "hold":
                self._held = True
            case "unhold":
                need(self._held, "it lifts a legal hold that was not set")
                self._held = False
            case "erased":
                self._erasure(row.seq, fields["values"])
        if "request" in fields:
            need(row.request in self._requests, "it is about a request that the thread lacks")

    def _request(self, row: Row, references: Sequence[str]) -> None:
        id, fields = row.fields["request"], row.fields["fields"]
        need(id not in self._requests, "the request's id is used twice")
        need(id == row.fields["header"]["id"], "its header is that of another request")
        # Only a reference in the usual spelling is checked for having its value.
        spelt = set(references).issuperset(digest for tag in fields for digest in tag.values())
        plain = all([*tag] in (["$ref"], ["$personal"]) for tag in fields)
        need(spelt and plain, "a field is no reference")
        self._requests.add(id)
        self._successors.pop(id, None)

    def _erasure(self, seq: int, values: list[Json]) -> None:
        need(not self._held, "values were erased under a legal hold")
        for digest, left in values:
            need(digest not in self.erased_at, f"value {digest[:12]} is erased twice")
            need(
                left is None or REFERENCE.fullmatch(canonical(left)), "a remainder is no reference"
            )
            self.erased_at[digest] = seq
            if digest in self._content:
                self._content.remove(digest)
                self._content.update(left.values() if left else ())
        if not self._content:
            self.emptied = seq

    def finish(self) -> None:
        for seq in self._successors.values():
            raise Broken(seq, "the request that it names as the replacement does not follow")
