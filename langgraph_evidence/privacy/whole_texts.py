"""Texts that are cut into parts: they are searched whole, and changed part by part.

A match can straddle a cut, and only the whole text tells where a word or a personal field ends.
Many versions of a text share a part. What must go from it for any of them goes for all.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import orjson

from langgraph_evidence.record.canonical import ERASED, parse
from langgraph_evidence.record.decode import MISSING, left_of, references
from langgraph_evidence.record.state import NewMap

_REFERENCE = r'\{"\$ref":"[0-9a-f]{64}"\}'
_BRANCH = re.compile(rf'\{{"\$text":\[{_REFERENCE}(?:,{_REFERENCE})*+\]\}}')
_QUOTES = "\\\"'"


class WholeTexts(Mapping[str, str]):
    """A thread's bodies, in which a text that is cut is one string, and its parts are left out.

    `changes` are new bodies for some values, or None for those that go. A value that is not in
    the form which the log writes stays as it is, to be searched by itself.
    """

    def __init__(
        self,
        bodies: Mapping[str, str],
        erased: Mapping[str, str | None],
        new_map: NewMap = dict,
        changes: Mapping[str, str | None] | None = None,
    ) -> None:
        self._bodies, self._erased, self._changes = bodies, erased, changes or {}
        self._content: MutableMapping[str, str | list[str]] = new_map()
        self._last = "", ""
        for digest, body in bodies.items():
            if body.startswith('{"$text":[') and (found := _content(self._body(digest))):
                self._content[digest] = found
        branches = [digest for digest, found in self._content.items() if type(found) is list]
        named = {self._left_of(part) for digest in branches for part in self._content[digest]}
        self.cut = dict.fromkeys(digest for digest in branches if digest not in named)
        """The digests of the whole texts."""
        self._parts = {part for part, _ in self._below([*self.cut]) if part in self._content}
        self._parts -= self.cut.keys()
        self.has_gap = any(digest and digest not in bodies for digest in named)
        """Whether a part is missing."""

    def __getitem__(self, digest: str) -> str:
        if digest in self._parts:
            raise KeyError(digest)
        if digest not in self.cut:
            return self._body(digest)
        if self._last[0] != digest:
            text = "".join(text for _, text in self.pieces(digest))
            self._last = digest, orjson.dumps(text).decode()
        return self._last[1]

    def __contains__(self, digest: object) -> bool:
        return digest in self._bodies and digest not in self._parts

    def __iter__(self) -> Iterator[str]:
        return (digest for digest in self._bodies if digest not in self._parts)

    def __len__(self) -> int:
        return len(self._bodies) - len(self._parts)

    def pieces(self, digest: str) -> list[tuple[str | None, str]]:
        """A whole text's pieces in order, each with the value that holds it. A gap has none."""
        return [
            (part, found)
            if found
            else (None, ERASED if part is None or part in self._bodies else MISSING)
            for part, found in self._below([digest])
            if not isinstance(found, list)
        ]

    def piece(self, digest: str) -> str:
        return str(self._content[digest])

    def _below(self, todo: list[str]) -> Iterator[tuple[str | None, str | list[str] | None]]:
        seen = set()
        while todo:
            if (digest := todo.pop()) not in seen:  # Only a forged text has a part twice.
                seen.add(digest)
                found = self._content.get(left) if (left := self._left_of(digest)) else None
                todo += reversed(found) if isinstance(found, list) else ()
                yield left, found

    def _body(self, digest: str) -> str:
        return self._changes.get(digest, self._bodies[digest]) or "null"

    def _left_of(self, digest: str) -> str | None:
        return left_of(digest, self._bodies, self._erased)


def _content(body: str) -> str | list[str] | None:
    """A part's own text, or the digests of the parts beneath it."""
    if _BRANCH.fullmatch(body):
        return references(body)
    with suppress(ValueError):
        match parse(body):
            case {"$text": [str(text)], **others} if not others:
                return text
    return None


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


class Edits:
    """Turns changes to whole texts, in which `mark` replaces what goes, into changes to parts."""

    def __init__(self, texts: WholeTexts, mark: str) -> None:
        self._whole, self._mark = texts, mark
        self._edits: dict[str, set[_Edit]] = {}
        self.texts: list[str] = []
        """The whole texts that change in their parts alone."""

    def spread(self, digest: str, body: str | None) -> bool:
        """Note a value's new body. False unless its parts show all of the change."""
        if digest not in self._whole.cut:
            return False
        pieces = self._whole.pieces(digest)
        starts = [0, *accumulate(len(text) for _, text in pieces)]
        new = self._mark if body is None else orjson.loads(body)
        for start, end, text in _differences("".join(text for _, text in pieces), new, self._mark):
            first, last = bisect_right(starts, start) - 1, bisect_right(starts, end - 1) - 1
            for at in range(first, last + 1):
                # Each part that changes must show a mark of its own.
                own = self._marked(text * (at == first), text * (at == last))
                span = max(start, starts[at]) - starts[at], min(end, starts[at + 1]) - starts[at]
                if part := pieces[at][0]:
                    self._edits.setdefault(part, set()).add(_Edit(*span, own))
        if new != self._mark:
            self.texts.append(digest)
        return bool(new != self._mark)

    def _marked(self, first: str, last: str) -> str:
        """One mark, with the quotes that open `first` and those that close `last`."""
        return first.split(self._mark)[0] + self._mark + last.split(self._mark)[-1]

    def parts(self) -> Iterator[tuple[str, str | None]]:
        """The new body of each part that changes, or None if nothing is left of it."""
        for digest, edits in self._edits.items():
            old, kept, done = self._whole.piece(digest), list[str](), 0
            for start, end, text in sorted(edits):
                if start >= done:
                    kept += old[done:start], text
                elif end > done:
                    kept[-1] = self._marked(kept[-1], text)
                done = max(done, end)
            if (new := "".join(kept) + old[done:]) != old:
                yield digest, None if new == self._mark else orjson.dumps({"$text": [new]}).decode()


def _differences(old: str, new: str, mark: str) -> Iterator[_Edit]:
    """The spans of `old` that `new` has replaced by marks, which may stand in quotes.

    Nothing is kept that `new` lacks: what cannot be lined up goes.
    """
    stretches = [match.span() for match in re.finditer(f"(?:{re.escape(mark)})++", new)]
    if not stretches or not old.startswith(new[: stretches[0][0]].rstrip(_QUOTES)):
        yield _Edit(0, len(old), mark)
        return
    at = shown = len(new[: stretches[0][0]].rstrip(_QUOTES))  # How far `old` and `new` are done.
    for (_, stop), (following, _) in zip(stretches, [*stretches[1:], (len(new), 0)], strict=True):
        between, is_last = new[stop:following].lstrip(_QUOTES), following == len(new)
        kept = between if is_last else between.rstrip(_QUOTES)
        if not (kept or is_last):
            continue
        text = new[shown : following - len(between)]
        if is_last:
            end = len(old) - len(kept)
        else:  # An earlier erasure may have left this very mark.
            end = at + len(text) if old.startswith(text + kept, at) else old.find(kept, at + 1)
        if end <= at or not old.startswith(kept, end):
            yield _Edit(min(at, len(old) - 1), len(old), mark)
            return
        if text != old[at:end]:
            yield _Edit(at, end, text)
        at, shown = end + len(kept), following - len(between) + len(kept)
