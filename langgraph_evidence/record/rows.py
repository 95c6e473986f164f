"""Rows: RFC 8785 text, chained per thread, holding names, times, ids and digests only."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import orjson

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import FORMAT, Json, canonical, sha256
from langgraph_evidence.record.strict import RepeatedKey, parse

GENESIS = "0" * 64


class NewerFormat(EvidenceError):
    def __init__(self, version: object) -> None:
        super().__init__(
            f"this log is in format {version}, and this release knows format {FORMAT}; "
            "upgrade langgraph-evidence. Nothing was changed"
        )


@dataclass(frozen=True)
class Row:
    """One row as it is stored. `body` is what is hashed; `fields` is `body` parsed."""

    thread: str
    seq: int
    body: str

    @cached_property
    def fields(self) -> Mapping[str, Json]:
        try:
            fields = parse(self.body)
        except RepeatedKey as error:
            raise EvidenceError(
                f"row {self.seq} of thread {self.thread!r} cannot be read: {error}; run verify"
            ) from None
        except ValueError:
            fields = None
        if not isinstance(fields, dict) or not {"v", "kind", "time"} <= fields.keys():
            raise EvidenceError(f"row {self.seq} of thread {self.thread!r} is not a row any more")
        return fields

    @property
    def hash(self) -> str:
        return sha256(self.body)

    @property
    def kind(self) -> str:
        return str(self.fields["kind"])

    @property
    def time(self) -> str:
        return str(self.fields["time"])

    @property
    def node(self) -> str | None:
        return self.fields.get("node")

    @property
    def request(self) -> str | None:
        return self.fields.get("request")


def row_body(fields: Mapping[str, Json]) -> str:
    """The text of a row, without its empty fields.

    Sorted orjson is RFC 8785 for ASCII keys and data without floats, which is all that a row has
    outside the parts that went through `embed`.
    """
    present = {key: value for key, value in fields.items() if value is not None}
    return orjson.dumps(present, option=orjson.OPT_SORT_KEYS).decode()


def embed(document: Json) -> orjson.Fragment:
    return orjson.Fragment(canonical(document))


def broken_link(row: Row, previous: Row | None, log: str) -> tuple[int, str] | None:
    """Where and why `row` does not follow `previous` in this thread of this log."""
    expected = previous.seq + 1 if previous else 1
    if row.seq != expected:
        return expected, f"row {expected} is missing; the next one is {row.seq}"
    try:
        fields = row.fields
    except EvidenceError:
        return row.seq, "the row is not readable"
    if (fields.get("seq"), fields.get("thread")) != (row.seq, row.thread):
        return row.seq, "the row was written for another position or thread"
    if fields.get("log") != log:
        return row.seq, "the row belongs to another log"
    if fields["v"] != FORMAT:
        return row.seq, f"the row claims format {fields['v']} in a log of format {FORMAT}"
    if previous is None and fields.get("prev") != GENESIS:
        return row.seq, "the first row names a row before it"
    if previous is not None and fields.get("prev") != previous.hash:
        return (
            previous.seq,
            f"the row was changed: its hash is not the one that row {row.seq} holds",
        )
    return None
