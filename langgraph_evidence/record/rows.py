"""Rows: RFC 8785 text, chained per thread, holding names, times, ids and digests only."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import orjson

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import (
    NEWEST_FORMAT,
    Json,
    RepeatedKey,
    canonical,
    parse,
    sha256,
)

GENESIS = "0" * 64


class NewerFormat(EvidenceError):
    def __init__(self, version: object) -> None:
        super().__init__(
            f"this log is in format {version}, and this release knows format {NEWEST_FORMAT}; "
            "upgrade langgraph-evidence. Nothing was changed"
        )


_REQUIRED: Any = object()
_COMMON = ("node", "request", "run", "policy")


def _field(name: str, default: Json = _REQUIRED) -> property:
    """Reads one of a row's fields. One that is required and absent raises `KeyError`."""
    if default is _REQUIRED:
        return property(lambda row: row.fields[name])
    return property(lambda row: row.fields.get(name, default))


@dataclass(frozen=True)
class Row:
    """One row as it is stored. `body` is what is hashed; `fields` is `body`, parsed once.

    A row is made as the class in `kinds` that names its fields. One of an unknown kind stays a
    plain `Row`, and one that cannot be read raises as soon as it is asked for its kind or a field.
    """

    thread: str
    seq: int
    body: str

    KIND: ClassVar[str]
    KINDS: ClassVar[dict[str, type[Row]]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        # Rows are sorted by request before their kind is looked at, so `request` never raises.
        for name in inspect.get_annotations(cls).keys() - {"request"}:
            if not isinstance(default := vars(cls).get(name, _REQUIRED), property):
                setattr(cls, name, _field(name, default))
        if kind:
            cls.KIND, Row.KINDS[kind] = kind, cls

    def __new__(cls, thread: str, seq: int, body: str) -> Self:
        if cls is not Row:
            return super().__new__(cls)
        try:
            fields = _parsed(thread, seq, body)
        except EvidenceError:
            return cast(Self, super().__new__(_Unreadable))
        row: Any = super().__new__(Row.KINDS.get(str(fields["kind"]), Row))
        row.__dict__["fields"] = fields
        return cast(Self, row)

    def __getnewargs__(self) -> tuple[str, int, str]:
        return self.thread, self.seq, self.body

    @staticmethod
    def named(name: str) -> Any:
        """For a field whose own name is taken."""
        return _field(name)

    @cached_property
    def fields(self) -> Mapping[str, Json]:
        return _parsed(self.thread, self.seq, self.body)

    @property
    def hash(self) -> str:
        return sha256(self.body)

    @property
    def kind(self) -> str:
        return str(self.fields["kind"])

    @property
    def time(self) -> str:
        return str(self.fields["time"])

    if TYPE_CHECKING:  # As attributes, so that a kind can say that it always has one of them.
        node: str | None = field(init=False)
        request: str | None = field(init=False)
        run: str | None = field(init=False)
        policy: str | None = field(init=False)
        log: str = field(init=False)
        prev: str = field(init=False)
    else:
        log, prev = _field("log"), _field("prev")
        node, request, run, policy = (_field(name, None) for name in _COMMON)


class _Unreadable(Row):
    """`isinstance` and `match` ask for `__class__`. It raises, so that no reader skips this row."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return Row.KINDS[self.kind]

    def __repr__(self) -> str:
        return f"Row({self.thread!r}, {self.seq}, {self.body!r})"

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    __hash__ = Row.__hash__


def _parsed(thread: str, seq: int, body: str) -> Mapping[str, Json]:
    try:
        fields = parse(body)
    except RepeatedKey as error:
        raise EvidenceError(
            f"row {seq} of thread {thread!r} cannot be read: {error}; run verify"
        ) from None
    except (ValueError, TypeError, AttributeError):  # SQLite also stores bytes.
        fields = None
    if not isinstance(fields, dict) or not (
        "v" in fields and "kind" in fields and "time" in fields
    ):
        raise EvidenceError(f"row {seq} of thread {thread!r} is not a row any more")
    return fields


def row_body(fields: Mapping[str, Json]) -> str:
    """The text of a row, without its empty fields.

    Sorted orjson is RFC 8785 for ASCII keys and data without floats, which is all that a row has
    outside the parts that went through `embed`.
    """
    present = {key: value for key, value in fields.items() if value is not None}
    return orjson.dumps(present, option=orjson.OPT_SORT_KEYS).decode()


def embed(document: Json) -> orjson.Fragment:
    return orjson.Fragment(canonical(document))


def broken_link(row: Row, previous: Row | None, log: str, format: int) -> tuple[int, str] | None:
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
    if fields["v"] not in range(1, format + 1):
        return row.seq, f"the row claims format {fields['v']} in a log of format {format}"
    if previous is None and fields.get("prev") != GENESIS:
        return row.seq, "the first row names a row before it"
    if previous is not None and fields.get("prev") != previous.hash:
        fault = f"the row was changed: its hash is not the one that row {row.seq} holds"
        return previous.seq, fault
    return None
