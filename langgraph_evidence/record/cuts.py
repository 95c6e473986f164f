"""Cutting a long list or text into parts, at places that its content chooses.

A change then alters only the parts around it, and the others are stored already. The result depends
on nothing but the content and the thread's secret, so every worker arrives at the same parts.
"""

from __future__ import annotations

import hmac
import re
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import orjson

SHORT = 1024  # A list of fewer bytes is not cut.
LONG_TEXT = 4096  # Nor is a text of fewer characters.
_WINDOW = 32


class _Grain(NamedTuple):
    """A part has `least` bytes, goes on to a `sign` or to `most` bytes, and then to an `end`."""

    least: int
    most: int
    sign: re.Pattern[bytes]
    end: re.Pattern[bytes]


_ITEMS = _Grain(160, 768, re.compile(rb"[\0\1]"), re.compile(rb"[^\n]*+\n"))
# A text is cut after a word if one ends soon, and never inside a character.
_WORD_END = re.compile(rb"\S{0,40}+\s|.{41}[\x80-\xbf]*+(?=.)", re.DOTALL)
_TEXT = _Grain(384, 3072, re.compile(rb"\0[\0-\x7f]"), _WORD_END)


class Store(Protocol):
    def digest(self, body: str, label: str = "") -> str: ...


class Cutter:
    """Chooses the places by the secret too, or they could confirm a guess at erased text."""

    def __init__(self, secret: bytes) -> None:
        self._factor = int.from_bytes(hmac.digest(secret, b"\0cuts", "sha256")) | 1

    def cut(self, data: bytes, grain: _Grain) -> tuple[list[bytes], bytes]:
        """The parts that are complete whatever is added later, and the rest."""
        if len(data) <= grain.least:
            return [], data
        # Each byte of the product mixes the 32 bytes before it: a rolling hash at the speed of C.
        product = int.from_bytes(data, "little") * self._factor
        mixed, parts, start = product.to_bytes(len(data) + _WINDOW, "little"), list[bytes](), 0
        while True:
            sign = grain.sign.search(mixed, start + grain.least, start + grain.most)
            at = sign.end() if sign else start + grain.most
            if at >= len(data) or not (end := grain.end.match(data, at)):
                return parts, data[start:]
            parts.append(data[start : end.end()])
            start = end.end()


class Parts:
    """The stored beginning of one list or text, to which more can be added.

    `tag` joins the parts: `$cat` and `$text` in a tree, and `$join` in the chain of format 1.
    """

    def __init__(self, tag: str, cutter: Cutter, values: Store) -> None:
        self._tag, self._cutter, self._values = tag, cutter, values
        self._rest = b""
        self._levels: list[bytes] = []  # At each height, the references that have no parent yet.
        self._before = ""  # Refers to all but the rest.
        self._copies: dict[str, int] = {}

    @property
    def weight(self) -> int:
        """Roughly the bytes remembered."""
        return 3000 + 200 * len(self._copies)

    def add_items(self, lines: bytes) -> str:
        """Add items, each as JSON on a line of its own. Returns the JSON of the whole list."""
        self._rest += lines
        if self._before or len(self._rest) >= SHORT:
            parts, self._rest = self._cutter.cut(self._rest, _ITEMS)
            if self._tag == "$join":
                for part in parts:
                    self._before = self._store(self._joined(part), "")
            else:
                self._grow(map(listed, parts))
        return self._joined(self._rest)

    def add_text(self, text: bytes) -> str:
        """Add UTF-8. Returns the JSON of the whole text."""
        parts, self._rest = self._cutter.cut(self._rest + text, _TEXT)
        self._grow(map(_piece, parts))
        last = self._store(_piece(self._rest), "last") if self._rest else ""
        return self._node(",".join(filter(None, (self._before, last))))

    def _store(self, body: str, label: str) -> str:
        return f'{{"$ref":"{self._values.digest(body, label)}"}}'

    def _joined(self, lines: bytes) -> str:
        items = listed(lines)
        return f'{{"$join":[{self._before},{items}]}}' if self._before else items

    def _node(self, references: str) -> str:
        return f'{{"{self._tag}":[{references}]}}'

    def _grow(self, bodies: Iterable[str]) -> None:
        height = 0
        while lines := "".join([self._part(body) + "\n" for body in bodies]).encode():
            if height == len(self._levels):
                self._levels.append(b"")
            groups, self._levels[height] = self._cutter.cut(self._levels[height] + lines, _ITEMS)
            bodies, height = [self._node(_commas(group)) for group in groups], height + 1
        if height:
            edge = _commas(b"".join(reversed(self._levels)))
            self._before = self._store(self._node(edge), "edge") if "," in edge else edge

    def _part(self, body: str) -> str:
        """Equal parts get different digests, because a reader refuses to meet a part twice."""
        first = self._store(body, "part")
        copy = self._copies[first] = self._copies.get(first, 0) + 1
        return first if copy == 1 else self._store(body, f"part {copy}")


def _commas(lines: bytes) -> str:
    return lines[:-1].replace(b"\n", b",").decode()


def listed(lines: bytes) -> str:
    """The JSON of the items on these lines."""
    return f"[{_commas(lines)}]"


def _piece(text: bytes) -> str:
    return orjson.dumps({"$text": [text.decode()]}).decode()
