"""Database logic without I/O.

An `Op` is a generator. It yields batches of statements, and is sent the rows of each batch's last
statement. A driver runs a whole op on one connection, and rolls back if the op raises.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from langgraph_evidence.errors import EvidenceError

T = TypeVar("T")


class Sql(NamedTuple):
    text: str
    """With `?` for parameters, on every database. A driver may drop a hint, `INDEXED BY name`."""
    params: Sequence[Any] = ()
    many: bool = False
    native: bool = False
    """In the style of LangGraph's saver: the driver's own placeholders, and rows as dicts."""
    once: bool = False
    """Never to be a prepared statement."""
    alone: bool = False
    """A whole transaction that writes, with no BEGIN to choose its isolation level."""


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


def column(text: str, *params: Any) -> Op[list[Any]]:
    """The results of a query that selects one column."""
    return [item for (item,) in (yield from ask(text, *params))]


def marks(items: Sequence[object]) -> str:
    """A placeholder for each item, as in `(?,?,?)`."""
    return f"({','.join('?' * len(items))})"
