"""A value in a policy file together with where it stands, so that every error can say both."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NoReturn

from langgraph_evidence.approval.show import label, visible
from langgraph_evidence.errors import EvidenceError

MAX_WORD = 200


@dataclass(frozen=True)
class Place:
    value: Any
    """None where the file says nothing."""
    source: str
    path: str = ""

    def fail(self, problem: str) -> NoReturn:
        raise EvidenceError(": ".join(filter(None, [self.source, self.path, problem]))) from None

    def __getitem__(self, key: str) -> Place:
        step = label((key[:MAX_WORD],))
        path = f"{self.path}.{step}" if self.path and step[0] != "[" else self.path + step
        return Place((self.value or {}).get(key), self.source, path)

    def table(self, *known: str) -> list[str]:
        """Its keys, which must be among `known` if any are given."""
        if not isinstance(self.value, dict | None):
            self.fail("must be a table")
        for key in self.value or {}:
            if known and key in ("personal", "observe") and key not in known:
                self[key].fail("belongs at the top of the file, above the first [table]")
            if known and key not in known:
                self[key].fail(f"unknown key; {suggest(key, known)}")
        return list(self.value or {})

    def items(self, example: str = '["..."]') -> list[Place]:
        """Counted from 1 in messages, as people count the tables in a file."""
        if not isinstance(self.value, list | None):
            self.fail(f"must be a list, written {example}")
        return [
            Place(item, self.source, f"{self.path} #{position}")
            for position, item in enumerate(self.value or [], 1)
        ]

    def text(self) -> str:
        if self.value is None:
            self.fail("is missing")
        if not isinstance(self.value, str) or not self.value.strip():
            self.fail("must be text in quotes, and not blank")
        return self.value

    def word(self) -> str:
        """Text that is compared exactly, so that nothing unseen may be part of it."""
        text = self.text()
        if len(text) > MAX_WORD:
            self.fail(f"is longer than {MAX_WORD} characters")
        if text != text.strip() or visible(text) != text.replace("\\", "\\\\"):
            self.fail(f"{quote(text)} has a stray space or an invisible character")
        return text

    def flag(self) -> bool:
        if not isinstance(self.value, bool | None):
            self.fail("must be true or false, without quotes")
        return bool(self.value)

    def words(self) -> tuple[str, ...]:
        return tuple(sorted({item.word() for item in self.items()}))


def quote(text: str) -> str:
    return f"'{visible(text[:MAX_WORD])}'"


def suggest(word: str, known: Collection[str]) -> str:
    if close := get_close_matches(word[:MAX_WORD].lower(), known, n=1):
        return f"did you mean {quote(close[0])}?"
    return f"expected one of: {', '.join(sorted(known))}" if known else "none is defined"
