"""Events: rows as plain JSON with their values filled in, and a thread's rows made easy to ask."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable

from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import REFERENCES, Legible, tag_of
from langgraph_evidence.record.rows import Row

Event = dict[str, Json]
SHORT = ("actor", "reason", "message", "error")
"""The fields whose values a line about a row quotes."""
_LEFT_OUT = ("v", "log", "thread", "prev", "fields", "signature")


def event(row: Row, values: Legible | None, only: Collection[str] | None = None) -> Event:
    """A row's fields, less those of the chain, with each reference replaced by its value.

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


class Rows:
    """Rows of one thread, by kind and by request. Build it once for any number of questions."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._kinds: dict[str, list[Row]] = defaultdict(list)
        self._requests: dict[str | None, list[Row]] = defaultdict(list)
        for _, row in sorted({row.seq: row for row in rows}.items()):
            self._kinds[row.kind].append(row)
            self._requests[row.request].append(row)

    def of_request(self, request: str) -> list[Row]:
        return self._requests.get(request, [])

    def before(self, kind: str, seq: int, limit: int) -> list[Row]:
        end = bisect_left(self._kinds[kind], seq, key=lambda row: row.seq)
        return self._kinds[kind][max(end - limit, 0) : end]

    def after(self, kind: str, seq: int, limit: int) -> list[Row]:
        start = bisect_right(self._kinds[kind], seq, key=lambda row: row.seq)
        return self._kinds[kind][start : start + limit]
