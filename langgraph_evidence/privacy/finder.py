"""Finding texts however they are spelt: in any case, composed or not, plain or escaped.

The time taken grows with the length of what is searched, and hardly with the number of texts.
"""

from __future__ import annotations

import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from langgraph_evidence.privacy.escapes import origins_of, readings
from langgraph_evidence.privacy.words import is_whole
from langgraph_evidence.record.canonical import ERASED


@lru_cache(8192)
def _fold_one(character: str) -> str:
    return unicodedata.normalize("NFD", character.casefold())


def _fold(text: str) -> str:
    return text.lower() if text.isascii() else "".join(map(_fold_one, text))


def _in_word(text: str, at: int) -> bool:
    """Whether a word goes on across this position. Only ASCII: many scripts have no spaces."""
    pair = text[at - 1 : at + 1] if at else ""
    return len(pair) == 2 and pair.isascii() and pair.isalnum()


def _is_apart(text: str, start: int, end: int) -> bool:
    return not (_in_word(text, start) or _in_word(text, end))


class Finder:
    """Finds `texts` anywhere, and the others only where they are not part of a longer word.

    In doubt `words` are found, so that nothing personal is missed: `Anna` in `anna.b@example.com`.
    In doubt `whole` texts are not, so that nobody else is hit.
    """

    def __init__(
        self, texts: Iterable[str] = (), words: Iterable[str] = (), whole: Iterable[str] = ()
    ) -> None:
        self._counts: dict[str, Callable[[str, int, int], bool]] = {}
        for some, counts in ((whole, is_whole), (words, _is_apart), (texts, lambda *_: True)):
            self._counts.update(dict.fromkeys(map(_fold, some), counts))
        self._width = min([8, *map(len, self._counts)])
        self._lengths: dict[str, set[int]] = {}
        for text in self._counts:
            self._lengths.setdefault(text[: self._width], set()).add(len(text))
        # A quick filter: it matches wherever the first characters of some text could begin.
        columns = ("".join(set(column)) for column in zip(*self._lengths, strict=True))
        first, *rest = [f"[{re.escape(column)}]" for column in columns] or ["(?!)"]
        self._start = re.compile(f"{first}(?={''.join(rest)})")

    @classmethod
    def of(cls, text: str, whole_words: bool) -> Finder:
        return cls(whole=[text]) if whole_words else cls([text])

    def _in_folded(self, text: str) -> Iterator[tuple[int, int]]:
        for match in self._start.finditer(text):
            start = match.start()
            for length in self._lengths.get(text[start : start + self._width], ()):
                end = min(start + length, len(text))
                if (counts := self._counts.get(text[start:end])) and counts(text, start, end):
                    yield start, end

    def finds(self, text: str) -> bool:
        return bool(self._counts) and any(
            any(self._in_folded(_fold(reading)))
            for part in text.split(ERASED)
            for reading in readings(part)
        )

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for layers, reading in enumerate(readings(text)):
            if found := list(self._in_folded(_fold(reading))):
                origins = origins_of(text, layers)
                unfolded = array(
                    "I", (at for at, one in enumerate(reading) for _ in _fold_one(one))
                )
                for start, end in found:
                    yield origins[unfolded[start]], origins[unfolded[end - 1] + 1]

    def matches(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each match starts and ends, in order. Those that overlap count as one."""
        offset = 0
        for part in text.split(ERASED):
            merged: list[list[int]] = []
            for start, end in sorted(self._spans(part)):
                if merged and start < merged[-1][1]:
                    merged[-1][1] = max(end, merged[-1][1])
                else:
                    merged.append([start, end])
            yield from ((offset + start, offset + end) for start, end in merged)
            offset += len(part) + len(ERASED)

    def replace(self, text: str, mark: Callable[[str], str] = lambda found: ERASED) -> str:
        """`text` with a mark in the place of each match. Earlier marks are left alone."""
        if not self.finds(text):
            return text
        parts: list[str] = []
        done = 0
        for start, end in self.matches(text):
            parts += text[done:start], mark(text[start:end])
            done = end
        return "".join(parts) + text[done:]


def excerpt(text: str, start: int, end: int, around: int = 40) -> str:
    """A match with the words round it."""
    first, last = max(start - around, 0), end + around
    return "…" * (first > 0) + text[first:last] + "…" * (last < len(text))
