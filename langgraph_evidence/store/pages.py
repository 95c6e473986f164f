"""Reading a long result in pages, each limited in rows and in bytes."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from langgraph_evidence.store.ops import Op, ask, column, marks

ROWS, BYTES = 2000, 2_000_000


class Pages:
    """The `key` and the `rest` of each row of `source`, which ends in a WHERE clause.

    `size` is SQL for about the number of bytes in a row. A row over the limit is a page of its own.
    """

    def __init__(
        self, source: str, params: Sequence[Any], key: Sequence[str], rest: str, size: str
    ) -> None:
        self._source, self._params, self._key = source, params, key
        self._rest, self._size = rest, size
        self._last: Sequence[Any] = ()
        self._lengths: deque[int] = deque()  # The number of rows in each of the next pages.
        self._more = True

    def next(self) -> Op[list[Any]]:
        """The next page, in the order of the key. Empty at the end."""
        order = ", ".join(self._key)
        after = f"AND ({order}) > {marks(self._last)}" if self._last else ""
        source = f"FROM {self._source} {after} ORDER BY {order} LIMIT"
        params = (*self._params, *self._last)
        if self._more and not self._lengths:
            self._divide((yield from column(f"SELECT {self._size} {source} {ROWS}", *params)))
        if not self._lengths:
            return []
        query = f"SELECT {order}, {self._rest} {source} ?"
        if page := (yield from ask(query, *params, self._lengths.popleft())):
            self._last = page[-1][: len(self._key)]
        return page

    def _divide(self, sizes: Sequence[int | None]) -> None:
        self._more, filled = len(sizes) == ROWS, 0
        for size in sizes:
            if not self._lengths or filled + (size or 0) > BYTES:
                self._lengths.append(0)
                filled = 0
            self._lengths[-1] += 1
            filled += size or 0
