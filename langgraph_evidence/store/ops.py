"""Database logic without I/O.

An `Op` is a generator. It yields batches of statements, and is sent the rows of each batch's last
statement. A driver runs a whole op on one connection and rolls back if it raises.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from langgraph_evidence.errors import EvidenceError

T = TypeVar("T")
Dialect: TypeAlias = Literal["sqlite", "postgres"]


class Sql(NamedTuple):
    text: str
    """With `?` for parameters, in both dialects."""
    params: Sequence[Any] = ()
    many: bool = False
    stock: bool = False
    """Taken from a stock saver: in the driver's own style, and answered with dicts."""
    once: bool = False
    """Never to be a prepared statement."""


Op: TypeAlias = Generator[Sequence[Sql], list[Any], T]
COMMIT = Sql("COMMIT")


class Moved(EvidenceError):
    """Another writer has added to the thread since this process did."""

    def __init__(self) -> None:
        super().__init__("another writer added to the thread at the same time; nothing was written")


def proceed(op: Op[T], batch: Sequence[Sql]) -> Op[T]:
    """Go on with an op that has yielded once, running `batch` in place of what it yielded."""
    try:
        while True:
            batch = op.send((yield batch))
    except StopIteration as stop:
        result: T = stop.value
        return result


def ask(text: str, *params: Any) -> Op[list[Any]]:
    return (yield [Sql(text, params)])


def marks(items: Sequence[object]) -> str:
    return f"({','.join('?' * len(items))})"


class Database(Protocol):
    """Runs ops. Those that name the same thread take turns."""

    @property
    def dialect(self) -> Dialect: ...

    def run(self, op: Op[T], thread: str | None = None) -> T: ...

    async def arun(self, op: Op[T], thread: str | None = None) -> T: ...
