"""The cursors with which LangGraph's saver reads.

Its own keep their connection, and its lock, until a `list()` has been read to its end. These borrow
one for each statement, so a half-read history keeps nobody waiting.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from psycopg.rows import dict_row

from langgraph_evidence.store.backends.postgres import driver


class Reader:
    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect, self._rows = connect, iter(list[Any]())

    def execute(self, *args: Any, **options: Any) -> None:
        with driver.explained(), self._connect() as conn:
            driver.check_usable(conn)
            with conn.cursor(binary=True, row_factory=dict_row) as cursor:
                self._rows = iter(cursor.execute(*args, **options).fetchall())

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchall(self) -> list[Any]:
        return list(self._rows)


class AsyncReader:
    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect, self._rows = connect, iter(list[Any]())

    async def execute(self, *args: Any, **options: Any) -> None:
        with driver.explained():
            async with self._connect() as conn:
                driver.check_usable(conn)
                async with conn.cursor(binary=True, row_factory=dict_row) as cursor:
                    await cursor.execute(*args, **options)
                    self._rows = iter(await cursor.fetchall())

    async def __aiter__(self) -> AsyncIterator[Any]:
        for row in self._rows:
            yield row

    async def fetchone(self) -> Any:
        return next(self._rows, None)

    async def fetchall(self) -> list[Any]:
        return list(self._rows)
