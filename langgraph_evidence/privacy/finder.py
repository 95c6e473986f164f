"""Finding texts however they are spelt: in any case, composed or not, plain or escaped.

The time taken grows with the length of what is searched, and hardly with the number of texts.
"""

from __future__ import annotations

import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

from langgraph_evidence.record.canonical import ERASED

MAX_ESCAPES = 5  # JSON text inside JSON text, and so on.
_ESCAPE = re.compile(
    r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"
    r"|\\u([0-9a-fA-F]{4})|\\x([0-9a-fA-F]{2})"
    r"|(%[0-7][0-9a-fA-F]|%[c-fC-F][0-9a-fA-F](?:%[89abAB][0-9a-fA-F]){1,3})"
    r"""|\\[\\"'/nrtbf]|~[01]"""
)
_SHORT = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\b": "\b", r"\f": "\f", "~0": "~", "~1": "/"}


def _unescaped(match: re.Match[str]) -> str:
    """The one character behind an escape of JSON, Python, a URL or a JSON Pointer."""
    high, low, unit, byte, percent = match.groups()
    if high:
        return bytes.fromhex(high + low).decode("utf-16-be")
    if percent:
        return bytes.fromhex(percent.replace("%", "")).decode(errors="replace")[0]
    return chr(int(unit or byte, 16)) if unit or byte else _SHORT.get(match[0], match[0][1])


@lru_cache(8192)
def _fold_one(character: str) -> str:
    return unicodedata.normalize("NFD", character.casefold())


def _fold(text: str) -> str:
    return text.lower() if text.isascii() else "".join(map(_fold_one, text))


def _readings(text: str) -> Iterator[str]:
    """The text itself, and then the text with one layer of escapes after another removed."""
    for _ in range(MAX_ESCAPES + 1):
        yield text
        text, escapes = _ESCAPE.subn(_unescaped, text)
        if not escapes:
            return


def _origins(text: str, layers: int) -> Sequence[int]:
    """Where in `text` each character of a reading begins, and where the last one ends."""
    origins = array("I", range(len(text) + 1))  # A list would take ten times the memory.
    for _ in range(layers):
        outer, origins, done = origins, array("I"), 0
        for match in _ESCAPE.finditer(text):
            origins += outer[done : match.start() + 1]
            done = match.end()
        origins += outer[done:]
        text = _ESCAPE.sub(_unescaped, text)
    return origins


def _in_word(text: str, at: int) -> bool:
    """Whether a word goes on across this position. Only ASCII: many scripts have no spaces."""
    pair = text[at - 1 : at + 1] if at else ""
    return len(pair) == 2 and pair.isascii() and pair.isalnum()


class Finder:
    """Finds `texts` anywhere, and `words` only where they are not part of a longer word."""

    def __init__(self, texts: Iterable[str] = (), words: Iterable[str] = ()) -> None:
        self._anywhere = dict.fromkeys(map(_fold, words), False)
        self._anywhere.update(dict.fromkeys(map(_fold, texts), True))
        self._width = min([8, *map(len, self._anywhere)])
        self._lengths: dict[str, set[int]] = {}
        for text in self._anywhere:
            self._lengths.setdefault(text[: self._width], set()).add(len(text))
        # A quick filter: it matches wherever the first characters of some text could begin.
        columns = ("".join(set(column)) for column in zip(*self._lengths, strict=True))
        first, *rest = [f"[{re.escape(column)}]" for column in columns] or ["(?!)"]
        self._start = re.compile(f"{first}(?={''.join(rest)})")

    @classmethod
    def of(cls, text: str, whole_words: bool) -> Finder:
        return cls(words=[text]) if whole_words else cls([text])

    def _in_folded(self, text: str) -> Iterator[tuple[int, int]]:
        for match in self._start.finditer(text):
            start = match.start()
            for length in self._lengths.get(text[start : start + self._width], ()):
                end = min(start + length, len(text))
                anywhere = self._anywhere.get(text[start:end])
                if anywhere is None:  # It is none of the texts.
                    continue
                if anywhere or not (_in_word(text, start) or _in_word(text, end)):
                    yield start, end

    def finds(self, text: str) -> bool:
        return bool(self._anywhere) and any(
            any(self._in_folded(_fold(reading)))
            for part in text.split(ERASED)
            for reading in _readings(part)
        )

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for layers, reading in enumerate(_readings(text)):
            if found := list(self._in_folded(_fold(reading))):
                origins = _origins(text, layers)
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
