"""From values back to the serializer's bytes, or to JSON that a person can read.

Nothing here imports a class or unpickles. What is erased or missing shows as such.
"""

from __future__ import annotations

import json
import re
from base64 import b64decode
from collections.abc import Container, Mapping
from functools import cached_property, lru_cache
from typing import Any

import orjson
import ormsgpack

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import ERASED, Json, parse
from langgraph_evidence.record.encode import DEEP_JSON, Typed, pack

MISSING, SECRET = "[missing]", "[secret]"
LISTS = ("$join", "$cat")
TWICE = "a long list or text has the same part twice"
REFERENCES = ("$ref", "$personal", "$secret")
# Inside a JSON string the quotes would be escaped, so this finds the tags and nothing else.
REFERENCE = re.compile(r'\{"\$(ref|personal|secret)":"([0-9a-f]{64})"\}')
_DIGEST = re.compile(REFERENCE.pattern.replace("(ref", "(?:ref"))
_PLAIN = frozenset([str, int, float, bool, type(None)])
_MEMO = 20_000
# What a reader remembers is limited in bytes too. A parsed patch is a copy of what it changes.
_MEMO_BYTES, _PER_VALUE, _PER_PATCH = 16_000_000, 400, 3000


class MissingValue(EvidenceError):
    """A value is gone, and no erasure accounts for it."""


class DamagedValue(EvidenceError):
    """A value is not as the log writes one."""

    def __init__(self, digest: str, why: object) -> None:
        super().__init__(f"value {digest[:12]} cannot be read: {why}; run verify")


def parse_value(digest: str, body: str) -> Json:
    try:
        return parse(body)
    except ValueError as error:
        raise DamagedValue(digest, error) from None


def references(text: str) -> list[str]:
    """The digests that a row or a value refers to."""
    return _DIGEST.findall(text)


def tag_of(node: Json) -> str | None:
    if type(node) is not dict or len(node) != 1:
        return None
    key: str
    (key,) = node
    return key if key[:1] == "$" else None


def left_of(digest: str, bodies: Container[str], erased: Mapping[str, str | None]) -> str | None:
    """Follows the remainders of erasures. Even in a circle, it comes to an end."""
    for _ in erased:
        if digest in bodies or digest not in erased:
            break
        if (remainder := erased[digest]) is None:
            return None
        digest = remainder
    return digest


class Reader:
    """Follows references. `erased` maps each erased digest to what was left of it, if anything.

    Results share their parts with later results: do not change them.
    """

    def __init__(self, bodies: Mapping[str, str], erased: Mapping[str, str | None]) -> None:
        self.bodies, self.erased = bodies, erased
        self._weight = 0

    # Made when first needed: a list has a reader for each of its requests.
    @cached_property
    def _open(self) -> Any:
        return lru_cache(_MEMO)(self._parse)

    @cached_property
    def _whole(self) -> Any:
        return lru_cache(_MEMO)(lambda digest: self.read(self._open(digest)))

    @cached_property
    def _run(self) -> Any:
        return lru_cache(_MEMO)(lambda digest: self.read(self._own_items({"$ref": digest})[1]))

    def forget(self) -> None:
        """Free the memory of what has been read."""
        self._open.cache_clear()
        self._whole.cache_clear()
        self._run.cache_clear()
        self._weight = 0

    def left_of(self, digest: str) -> str | None:
        """The value that is read for this one. None if an erasure left nothing."""
        return left_of(digest, self.bodies, self.erased)

    def _parse(self, digest: str) -> Json:
        if (body := self.bodies.get(left := digest)) is None:
            if (remainder := self.left_of(digest)) is None:
                return ERASED
            if (body := self.bodies.get(left := remainder)) is None:
                return self._missing(left)
        self._weigh(len(body) + (_PER_PATCH if body.startswith('{"$patch"') else _PER_VALUE))
        return self._patched(parse_value(left, body))

    def _weigh(self, size: int) -> None:
        if self._weight > _MEMO_BYTES:
            self.forget()
        self._weight += size

    def _patched(self, node: Json) -> Json:
        if tag_of(node) != "$patch":
            return node
        base, changes = node["$patch"]
        return self._edit(self.top(base), changes)

    def _edit(self, base: Json, changes: dict[str, Json]) -> Json:
        if type(base) is not dict:
            return base
        result = dict(base)
        for key, change in changes.items():
            if type(change) is not dict or (tag := tag_of(change)) not in ("$drop", "$edit"):
                result[key] = change
            elif tag == "$edit":
                result[key] = self._edit(base.get(key), change[tag])
            else:
                result.pop(key, None)
        return result

    def top(self, node: Json) -> Json:
        """The outermost level of a node, with the references inside it left as they are."""
        steps = 0
        while (tag := tag_of(node)) in REFERENCES:
            self._check_progress(steps := steps + 1)
            node = self._open(node[tag])
        return node

    def read(self, node: Json) -> Any:
        if type(node) is list:
            return [item if type(item) in _PLAIN else self.read(item) for item in node]
        if type(node) is not dict:
            return node
        if len(node) != 1 or (tag := tag_of(node)) is None:
            return {
                k: item if type(item) in _PLAIN else self.read(item) for k, item in node.items()
            }
        inner = node[tag]
        if tag in REFERENCES:
            # A long list is put together anew: keeping each version would take quadratic memory.
            top = self._open(inner)
            return self._list(top) if tag_of(top) in LISTS else self._reference(tag, inner)
        return self._list(node) if tag in LISTS else self._tagged(tag, inner)

    def items(self, node: Json) -> list[Json] | None:
        """The items of a list however it is cut, unread. None if it is no list."""
        if type(top := self.top(node)) is not list and tag_of(top) not in LISTS:
            return None
        return [item for _, run in self._runs(top) for item in run]

    def _list(self, node: Json) -> list[Any]:
        items: list[Any] = []
        for digest, run in self._runs(node):
            items += self._run(digest) if digest else self.read(run)
        return items

    def _runs(self, node: Json) -> list[tuple[str | None, list[Json]]]:
        """A list's items part by part, each with the digest of the part if it has one."""
        runs, todo, seen = list[tuple[str | None, list[Json]]](), [node], set[str]()
        while todo:
            self._check_progress(len(runs))
            digest = _first_visit(part := todo.pop(), seen)
            before, own = self._own_items(part)
            todo += before
            runs.append((digest, own))
        return runs[::-1]

    def _own_items(self, part: Json) -> tuple[list[Json], list[Json]]:
        """The parts that a part of a list begins with, and the items that follow them."""
        if (tag := tag_of(top := self.top(part))) == "$join":
            before, added = top[tag]
            return [before], added if type(added) is list else [*added]
        if tag == "$cat" and type(top[tag]) is list:
            return top[tag], []
        return [], top if type(top) is list else [ERASED if tag == "$cat" else top]

    def _text(self, pieces: Json, seen: set[str]) -> Any:
        """A text from its pieces. `seen` gains their digests."""
        texts, todo = [], list[Json]([{"$text": pieces}])
        while todo:
            if digest := _first_visit(piece := todo.pop(), seen):
                piece = self._open(digest)
            if tag_of(piece) == "$text" and type(piece["$text"]) is list:
                todo += piece["$text"]
            else:
                texts.append(piece if type(piece) is str else ERASED)
        self._weigh(len(text := "".join(reversed(texts))))
        return text

    def _check_progress(self, steps: int) -> None:
        """Hashes rule out a circle, but a remainder can name the value that it replaces."""
        if steps > _MEMO and steps > len(self.bodies) + _MEMO:
            raise EvidenceError("values refer to each other in a circle; run verify")

    def _reference(self, tag: str, digest: str) -> Any:
        return self._whole(digest)

    def _missing(self, digest: str) -> Json:
        raise MissingValue(f"value {digest[:12]} is missing, and no erasure lists it")

    def _tagged(self, tag: str, inner: Json) -> Any:
        raise NotImplementedError


def _first_visit(part: Json, seen: set[str]) -> str | None:
    """The digest of a part, if it has one. A few parts that repeat could fill any memory."""
    if tag_of(part) not in REFERENCES:
        return None
    [(tag, digest)] = part.items()
    if digest in seen:
        raise EvidenceError(f"{TWICE}, or values refer to each other in a circle; run verify")
    seen.add(digest)
    return digest if tag == "$ref" else None


class Exact(Reader):
    """Gives back what was stored, byte for byte unless part of it was erased."""

    def typed(self, node: Json) -> Typed:
        data = self.read(node)
        if isinstance(data, Typed):
            return data
        if data is None:
            return Typed("null", b"")
        return Typed("bytes", data) if isinstance(data, bytes) else Typed("msgpack", pack(data))

    def _tagged(self, tag: str, inner: Json) -> Any:
        match tag:
            case "$text":
                return self._text(inner, set())
            case "$int":
                return int(inner)
            case "$float":
                return float(inner)
            case "$bytes":
                return b64decode(inner)
            case "$opaque" if inner[0] == DEEP_JSON:
                try:
                    return json.loads(b64decode(inner[1]))
                except ValueError:  # An erasure has overwritten a number in it.
                    return ERASED
            case "$opaque":
                return Typed(inner[0], b64decode(inner[1]))
            case "$ext":
                return ormsgpack.Ext(inner[0], pack(self.read(inner[1])))
            case "$map":
                return {_hashable(key): item for key, item in _pairs(self.read(inner))}
        raise EvidenceError(f"a value holds the unknown tag {tag!r}")


class Legible(Reader):
    """Gives plain JSON for people: objects become their fields, and secrets stay hidden."""

    def _reference(self, tag: str, digest: str) -> Json:
        return SECRET if tag == "$secret" else self._whole(digest)

    def _missing(self, digest: str) -> Json:
        return MISSING

    def _tagged(self, tag: str, inner: Json) -> Json:
        if tag == "$text":
            return self._text(inner, set())
        if tag == "$ext":
            return _fields(inner[0], self.read(inner[1]))
        if tag == "$map":
            pairs = _pairs(self.read(inner))
            named = dict(self._member(key, item) for key, item in pairs)
            return named if len(named) == len(pairs) else pairs
        return {tag: inner}

    def _member(self, key: Json, item: Json) -> tuple[str, Json]:
        return key if isinstance(key, str) else orjson.dumps(key).decode(), item


def _fields(code: int, parts: Json) -> Json:
    """LangGraph packs most objects as module, class and arguments, under the codes 0 to 5."""
    if code > 5 or not isinstance(parts, list) or len(parts) < 3:
        return parts
    if parts[:2] == ["datetime", "date"] and all(type(part) is int for part in parts[2]):
        return "{:04}-{:02}-{:02}".format(*parts[2])
    return {"class": parts[1], "args": parts[2]} if code == 1 else parts[2]


def _pairs(items: Any) -> list[Any]:
    listed = items if type(items) is list else [items]
    return [item if type(item) is list else [item, item] for item in listed]  # An erased link.


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if type(key) is list else key
