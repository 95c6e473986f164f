"""Telling what was recorded from what was later put in its place.

A row's hash covers the values that it names, and the values that those name. It does not cover
what an erasure left of one, an export's stand-in, or anything that these refer to. Such text is
unproven, whatever it says. It depends on how a value is reached, so the same value can be proven
where a row names it and unproven where a remainder does.

Inside the package an unproven leaf is an `Unproven`. A result for users is plain JSON that lists
their paths: `separate` makes one, and `marked` turns it back for a renderer.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Container, Mapping

from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import LISTS, Legible, tag_of

MARK = "(unproven) "
"""Stands before the text, where neither a long text nor a cut can push it out of sight."""
_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")


class Unproven:
    """It equals its value. As text it has the mark, so a renderer cannot lose that by accident."""

    __slots__ = ("value",)

    def __init__(self, value: Json) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return bool(self.value == other)

    def __str__(self) -> str:
        return f"{MARK}{self.value}"

    def __repr__(self) -> str:
        return f"{MARK}{self.value!r}"


class Marking(Legible):
    """Reads as `Legible` does, and marks. `doubted` are the digests whose bodies are stand-ins.

    In what `top` returns, an `Unproven` can also hold a whole node that is still unread.
    """

    def __init__(
        self,
        bodies: Mapping[str, str],
        erased: Mapping[str, str | None],
        doubted: Container[str] = (),
    ) -> None:
        super().__init__(bodies, erased)
        self.doubted, self.unmarked = doubted, Legible(bodies, erased)

    def proves(self, digest: str) -> bool:
        return digest in self.bodies and digest not in self.doubted

    def _parse(self, digest: str) -> Json:
        if self.proves(digest) or self.left_of(digest) not in self.bodies:
            return super()._parse(digest)
        return Unproven(self.unmarked._parse(digest))

    def top(self, node: Json) -> Json:
        node = super().top(node)
        if type(node) is not Unproven:
            return node
        node = self.unmarked.top(node.value)
        return _opened(self.unmarked.items(node) if tag_of(node) in LISTS else node)

    def read(self, node: Json) -> Json:
        if type(node) is Unproven:
            return _each_leaf(self.unmarked.read(node.value), lambda _, leaf: Unproven(leaf))
        return super().read(node)

    def _edit(self, base: Json, changes: dict[str, Json]) -> Json:
        return super()._edit(_opened(base.value) if type(base) is Unproven else base, changes)

    def _tagged(self, tag: str, inner: Json) -> Json:
        if type(inner) is Unproven:
            return self.read(Unproven({tag: inner.value}))
        return super()._tagged(tag, inner)

    def _text(self, pieces: Json, seen: set[str]) -> Json:
        """A part of a text cannot carry the mark, so the whole text does."""
        text = self.unmarked._text(pieces, seen)
        doubted = any(not self.proves(each) and self.left_of(each) in self.bodies for each in seen)
        self._weigh(len(text))
        return Unproven(text) if doubted else text

    def _member(self, key: Json, item: Json) -> tuple[str, Json]:
        """A key cannot carry the mark, so all beneath it does."""
        if holds(key):
            item = _each_leaf(plain(item), lambda _, leaf: Unproven(leaf))
        return super()._member(plain(key), item)


def _opened(node: Json) -> Json:
    """An unproven node, with the mark moved down to its members."""
    if type(node) is dict:
        return {key: Unproven(item) for key, item in node.items()}
    return [Unproven(item) for item in node] if type(node) is list else Unproven(node)


def holds(value: Json) -> bool:
    """Whether any leaf is unproven."""
    if isinstance(value, dict):
        return any(map(holds, value.values()))
    return any(map(holds, value)) if isinstance(value, list) else type(value) is Unproven


def wholly(value: Json) -> bool:
    """Whether every leaf is."""
    if isinstance(value, dict | list) and value:
        return all(map(wholly, value.values() if isinstance(value, dict) else value))
    return type(value) is Unproven


def plain(value: Json) -> Json:
    """Without its marks."""
    if not holds(value):
        return value
    return _each_leaf(value, lambda _, leaf: leaf.value if type(leaf) is Unproven else leaf)


def like(source: Json, derived: Json) -> Json:
    """What was worked out from unproven text is unproven too."""
    return Unproven(derived) if holds(source) else derived


def separate(document: dict[str, Json]) -> dict[str, Json]:
    """The document as plain JSON. If it had marks, it has their paths as `unproven`."""
    if not holds(document):
        return document
    paths = []

    def unwrap(path: str, leaf: Json) -> Json:
        if type(leaf) is not Unproven:
            return leaf
        paths.append(path)
        return leaf.value

    return {**_each_leaf(document, unwrap), "unproven": paths}


def marked(document: dict[str, Json]) -> dict[str, Json]:
    """The reverse of `separate`. The paths stay listed."""
    if not (paths := set(document.get("unproven", ()))):
        return document

    def wrap(path: str, leaf: Json) -> Json:
        return Unproven(leaf) if path in paths and type(leaf) is not Unproven else leaf

    return dict(_each_leaf(document, wrap))


def _each_leaf(value: Json, change: Callable[[str, Json], Json], path: str = "") -> Json:
    """`change` gets each leaf and its path, like `saw.messages[0].content` or `action["a key"]`."""
    if isinstance(value, dict) and value:
        return {key: _each_leaf(item, change, path + _step(key)) for key, item in value.items()}
    if isinstance(value, list) and value:
        return [_each_leaf(item, change, f"{path}[{n}]") for n, item in enumerate(value)]
    return change(path.removeprefix("."), value)


def _step(key: str) -> str:
    return f".{key}" if _WORD.fullmatch(str(key)) else f"[{json.dumps(key)}]"
