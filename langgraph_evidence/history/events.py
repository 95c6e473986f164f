"""Events, which are rows as plain JSON with their values filled in, and an index of rows."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import REFERENCES, Legible, tag_of
from langgraph_evidence.record.rows import Row

R = TypeVar("R", bound=Row)
Event = dict[str, Json]
SHORT = ("actor", "reason", "message", "error")
"""The fields whose values a line about a row quotes."""
_LEFT_OUT = ("v", "log", "thread", "prev", "fields", "signature")


def event(row: Row, values: Legible | None, only: Collection[str] | None = None) -> Event:
    """Any row's fields, without the hash chain's, with each reference replaced by its value.

    A reference that is not in `only`, or any if there are no `values`, stays as it is.
    """
    wanted = () if values is None else row.fields if only is None else only
    return {
        key: values.read(field) if values and key in wanted and is_reference(field) else field
        for key, field in row.fields.items()
        if key not in _LEFT_OUT
    }


def is_reference(field: Json) -> bool:
    return tag_of(field) in REFERENCES


def failed(row: Row) -> bool:
    """Whether the row records a failure: of a step, a call, an action or a run."""
    said = row.fields.get("status"), row.fields.get("ended")
    return "error" in (row.kind, *row.fields, *said) or "failed" in said


class Rows:
    """Rows of one thread, by kind and by request. Build it once for any number of questions."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._kinds: dict[str, list[Any]] = defaultdict(list)
        self.requests: dict[str, list[Row]] = {}
        for _, row in sorted({row.seq: row for row in rows}.items()):
            self._kinds[row.kind].append(row)
            if row.request:
                self.requests.setdefault(row.request, []).append(row)

    def of_kind(self, kind: type[R]) -> list[R]:
        return self._kinds[kind.KIND]

    def last(self, kind: type[R]) -> R | None:
        return next(reversed(self.of_kind(kind)), None)

    def before(self, kind: type[R], seq: int, limit: int) -> list[R]:
        end = bisect_left(self.of_kind(kind), seq, key=lambda row: row.seq)
        return self.of_kind(kind)[max(end - limit, 0) : end]

    def after(self, kind: type[R], seq: int, limit: int) -> list[R]:
        start = bisect_right(self.of_kind(kind), seq, key=lambda row: row.seq)
        return self.of_kind(kind)[start : start + limit]
