"""What verification found, and how a check says that something is wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from langgraph_evidence.errors import EvidenceError

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError)
"""What Python raises when code meets stored JSON of the wrong shape."""


@dataclass(frozen=True)
class Problem:
    """The first thing wrong in a thread. `seq` is the row to blame, if there is one."""

    thread: str
    seq: int | None
    message: str

    def __str__(self) -> str:
        row = "" if self.seq is None else f", row {self.seq}"
        place = f"thread {self.thread!r}{row}: " if self.thread or row else ""
        return f"{place}{self.message}"


@dataclass(frozen=True)
class Finding:
    """Something that is consistent, but that a person should look at. It may name a request."""

    code: str
    thread: str | None
    request: str | None
    message: str

    def __str__(self) -> str:
        place = f"thread {self.thread!r}, request {self.request}: " if self.request else ""
        return f"{place}{self.message} ({self.code})"


@dataclass
class Report:
    """True if there is no problem. `notes` say what was not checked, or was taken on trust."""

    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


class Broken(Exception):
    """Ends the check of one thread."""

    def __init__(self, seq: int | None, message: str) -> None:
        super().__init__(message)
        self.seq, self.message = seq, message


class Contradiction(EvidenceError):
    """A check failed. The caller knows which row or file to blame."""


def need(condition: object, otherwise: str) -> None:
    if not condition:
        raise Contradiction(otherwise)


def some(names: Sequence[str], most: int = 20) -> str:
    """A list for a message, which must stay readable however long the log is."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")
