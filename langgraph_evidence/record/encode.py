"""From what a serializer wrote to values: legible, lossless, and each part stored once.

A value's body is JSON in the original key order. An object whose only key starts with `$` is a
tag, and a user's object that looks like one is written as `$map`. docs/format.md lists the tags.
No class is imported and nothing is unpickled: msgpack is transcoded, the rest is kept as base64.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import math
from base64 import b64encode
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import orjson
import ormsgpack

from langgraph_evidence.record.canonical import FORMAT, SAFE_INTEGER, salted

APART = 192  # Text this long becomes a value of its own; a reference costs about as much.
LINK = 1024  # Small items of a long list share a link until it holds this much.
LONG_LIST, LONG_MAP = 8, 32
MAX_DEPTH = 100  # Deeper data is kept opaque.
DEEP_JSON = "deep-json"
MAX_PATCHES = 32  # Then a whole document, so that reading one never walks far back.
SECRET_CLASSES = ("SecretStr", "SecretBytes", "Secret")

Tree: TypeAlias = "str | dict[str, Tree]"
"""Encoded text, with the top levels of an object left open so that two can be compared."""


class Typed(NamedTuple):
    """What a LangGraph serializer gives: a type tag and bytes."""

    type: str
    data: bytes


class Value(NamedTuple):
    digest: str
    salt: str
    body: str


class _Kept(NamedTuple):
    """The stored beginning of a list: its msgpack, its number of items, its reference."""

    packed: bytes
    items: int
    text: str


class _TooDeep(Exception):
    pass


def pack(data: Any) -> bytes:
    options = ormsgpack.OPT_NON_STR_KEYS | ormsgpack.OPT_REPLACE_SURROGATES
    return ormsgpack.packb(data, option=options)


def unpack(packed: bytes, hook: Any = ormsgpack.Ext) -> Any:
    return ormsgpack.unpackb(packed, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS)


def storable(text: str) -> str:
    """The text as a checkpoint would give it back: with no half characters."""
    return str(unpack(pack(text)))


def _exactly(packed: bytes) -> Any:
    """Unpack, provided that packing gives the same bytes back."""
    data = unpack(packed)
    if pack(data) != packed:
        raise ValueError("not in the form that ormsgpack writes")
    return data


def _json(data: Any) -> str:
    return orjson.dumps(data).decode()


def _array(texts: Iterable[str]) -> str:
    return f"[{','.join(texts)}]"


def _not_finite(number: float) -> str:
    """A NaN has a sign too, and `inf - inf` sets it. One with a payload is kept opaque."""
    for name in ("inf", "-inf", "nan", "-nan"):
        if pack(float(name)) == pack(number):
            return f'{{"$float":"{name}"}}'
    raise ValueError("a NaN with a payload")


def _opaque(typed: Typed) -> str:
    return _json({"$opaque": [typed.type, b64encode(typed.data).decode()]})


class Encoder:
    """Encodes one thread's values. `new` collects those that it has not seen before.

    Salts derive from the thread's secret and the content, so equal content gets an equal digest
    in every worker. What is remembered here only saves time, and is keyed by bytes.
    """

    def __init__(self, secret: bytes, personal: frozenset[str], format: int = FORMAT) -> None:
        self.secret, self.personal, self._format = secret, personal, format
        self.new: list[Value] = []
        self._stored: set[str] = set()
        self._seen: dict[bytes, str] = {}
        self._kept: dict[bytes, _Kept] = {}
        self.previous: dict[str, tuple[str, dict[str, Tree], int]] = {}

    @property
    def weight(self) -> int:
        """Roughly the bytes remembered."""
        lists = sum(len(kept.packed) for kept in self._kept.values())
        return lists + 300 * (len(self._stored) + len(self._seen)) + 8000 * len(self.previous)

    def use_format(self, format: int) -> None:
        """Write only the tags that a log in this format may hold."""
        if format != self._format:
            self._format = format
            for memory in (self._seen, self._kept, self.previous):
                memory.clear()

    def mac(self, text: str) -> str:
        return hmac.digest(self.secret, text.encode(), "sha256")[:16].hex()

    def store(self, body: str, tag: str = "$ref") -> str:
        """Make `body` a value, and return the text that refers to it."""
        if tag == "$ref" and body.startswith('{"$ref":"') and len(body) == 75:
            return body
        return f'{{"{tag}":"{self.digest(body)}"}}'

    def digest(self, body: str) -> str:
        """Make `body` a value, and return its name."""
        salt = self.mac(body)
        digest = salted(salt, body)
        if digest not in self._stored:
            self._stored.add(digest)
            self.new.append(Value(digest, salt, body))
        return digest

    def typed(self, typed: Typed, key: str | None = None) -> str:
        """A serializer's output, which stood under `key`. This never fails on the content."""
        if typed == ("null", b""):
            return "null"
        if typed.type == "bytes":
            return self.member(key, typed.data)
        try:
            data = _exactly(typed.data) if typed.type == "msgpack" else None
            if data is not None and not isinstance(data, bytes):
                return self.member(key, data)
        except (ValueError, TypeError, RecursionError, _TooDeep):
            pass
        return self.store(_opaque(typed), "$personal" if key in self.personal else "$ref")

    def checkpoint(self, source: Typed | dict[str, Any]) -> Tree:
        """A checkpoint as a tree, down to its channels. Only their values can be personal."""
        try:
            if not isinstance(source, Typed):
                return self._envelope(source)
            if source.type == "msgpack":
                return self._envelope(_exactly(source.data))
        except (ValueError, TypeError, RecursionError, _TooDeep):
            if not isinstance(source, Typed):
                raise
        return self.store(_opaque(source))

    def _envelope(self, data: Any) -> Tree:
        if not _is_open(data):
            raise ValueError("not a checkpoint")
        return {
            key: self._channels(part)
            if key == "channel_values"
            else {name: self.text(item, flat=True) for name, item in part.items()}
            if _is_open(part)
            else self.text(part, flat=True)
            for key, part in data.items()
        }

    def _channels(self, data: Any) -> Tree:
        if _is_open(data):
            return {key: self.member(key, item) for key, item in data.items()}
        return self.text(data)

    def tree(self, metadata: Any) -> Tree:
        """A checkpoint's metadata, which is JSON. This never fails on the content."""

        def member(key: str | None, data: Any) -> str:
            try:
                return self.member(key, data)
            except _TooDeep:
                deep = Typed(DEEP_JSON, json.dumps(data, ensure_ascii=False).encode())
                return self.typed(deep, key)

        if _is_open(metadata):
            return {key: member(key, item) for key, item in metadata.items()}
        return member(None, metadata)

    def revise(self, name: str, document: dict[str, Tree]) -> str:
        """Store the next version of a document, as a patch to the one before if that is at hand."""
        base, old, patches = self.previous.pop(name, ("", {}, MAX_PATCHES))
        changes = _changes(old, document) if patches < MAX_PATCHES else None
        if changes is None:
            text, patches = self.store(render(document)), 0
        else:
            text = self.store(f'{{"$patch":[{base},{changes}]}}')
        self.previous[name] = (text, document, patches + 1)
        if len(self.previous) > 64:
            del self.previous[next(iter(self.previous))]
        return text

    def recall(self, name: str, digest: str) -> str | None:
        """The whole text of the last version of a document, if that is the value named."""
        reference, document, _ = self.previous.get(name, ("", {}, 0))
        return render(document) if digest in reference else None

    def member(self, key: object, data: Any, depth: int = 0, flat: bool = False) -> str:
        if not flat and key in self.personal and data is not None:
            return self.store(self.text(data, depth, flat=True), "$personal")
        return self.text(data, depth, flat)

    def text(self, data: Any, depth: int = 0, flat: bool = False) -> str:
        """The JSON of unpacked data. With `flat`, nothing but a secret is stored apart."""
        kind = type(data)
        if kind is str:
            text = _json(data)
        elif data is None or kind is bool:
            return "null" if data is None else "true" if data else "false"
        elif kind is int:
            return str(data) if abs(data) <= SAFE_INTEGER else f'{{"$int":"{data}"}}'
        elif kind is float:
            return repr(data) if math.isfinite(data) else _not_finite(data)
        elif kind is bytes:
            text = f'{{"$bytes":"{b64encode(data).decode()}"}}'
        elif depth > MAX_DEPTH:
            raise _TooDeep
        elif kind is dict:
            text = self._map(data, depth + 1, flat)
        elif kind is ormsgpack.Ext:
            return self._extension(pack(data), depth + 1, flat)
        elif flat or len(data) <= LONG_LIST:
            text = _array([self.text(item, depth + 1, flat) for item in data])
        else:
            return self._long_list(data, depth + 1)
        return text if flat or len(text) < APART else self.store(text)

    def _map(self, data: dict[Any, Any], depth: int, flat: bool) -> str:
        plain = all(type(key) is str for key in data) and (flat or len(data) <= LONG_MAP)
        if plain and not (len(data) == 1 and next(iter(data)).startswith("$")):
            members = [f"{_json(k)}:{self.member(k, v, depth, flat)}" for k, v in data.items()]
            return f"{{{','.join(members)}}}"
        pairs = [
            f"[{self.text(k, depth, flat=True)},{self.member(k, v, depth, flat)}]"
            for k, v in data.items()
        ]
        if flat or len(pairs) <= LONG_MAP:
            return f'{{"$map":{_array(pairs)}}}'
        return f'{{"$map":{_join(*self._link("", pairs))}}}'

    def _extension(self, packed: bytes, depth: int, flat: bool) -> str:
        """An object that msgpack has no type for: its code and, inside, more msgpack."""
        key = hashlib.sha256(packed).digest() + bytes([flat])
        if (text := self._seen.get(key)) is None:
            code, inner = unpack(packed, lambda code, inner: (code, inner))
            data = _exactly(inner)
            if type(data) is not list:
                text = self.text(data, depth, flat)
            elif code == 0 and len(data) == 3 and data[1] in SECRET_CLASSES:
                secret = self.store(self.text(data[2], depth, flat=True), "$secret")
                text = _array([_json(data[0]), _json(data[1]), secret])
            elif len(data) > LONG_LIST:
                text = self.text(data, depth, flat)
            else:
                # Class name and fields stay together: alone, the fields would never recur.
                text = _array(
                    self._map(part, depth, flat)
                    if type(part) is dict
                    else self.text(part, depth, flat)
                    for part in data
                )
            text = f'{{"$ext":[{code},{text}]}}'
            self._seen[key] = text = text if flat or len(text) < APART else self.store(text)
        return text

    def _long_list(self, items: list[Any], depth: int) -> str:
        """A chain of links, each what came before and what was added: growth costs one link."""
        try:
            packed = pack(items)[1 if len(items) < 16 else 3 if len(items) < 65536 else 5 :]
        except TypeError:  # JSON metadata may hold an integer that msgpack cannot.
            return _join(*self._link("", [self.text(item, depth) for item in items]))
        first = hashlib.sha256(pack(items[0])).digest()
        kept = self._kept.pop(first, None)
        if kept is None or not packed.startswith(kept.packed):
            kept = _Kept(b"", 0, "")
        text, rest = self._link(kept.text, [self.text(item, depth) for item in items[kept.items :]])
        linked = len(items) - len(rest)
        end = len(packed) - sum(len(pack(item)) for item in items[linked:])
        self._kept[first] = _Kept(packed[:end], linked, text)
        if len(self._kept) > 32:
            del self._kept[next(iter(self._kept))]
        return _join(text, rest)

    def _link(self, before: str, texts: list[str]) -> tuple[str, list[str]]:
        """Extend a chain. Returns its last link, and the items too few to make another."""
        link: list[str] = []
        size = 0
        for text in texts:
            link.append(text)
            size += len(text)
            if size >= LINK or '{"$ref":' in text:
                before, link, size = self.store(_join(before, link)), [], 0
        return before, link


def _join(before: str, texts: list[str]) -> str:
    if before and texts:
        return f'{{"$join":[{before},{_array(texts)}]}}'
    return before or _array(texts)


def _is_open(data: Any) -> bool:
    return type(data) is dict and all(type(key) is str and key[:1] != "$" for key in data)


def render(tree: Tree) -> str:
    if isinstance(tree, str):
        return tree
    return f"{{{','.join(f'{_json(key)}:{render(part)}' for key, part in tree.items())}}}"


def _changes(old: Tree | None, new: Tree) -> str | None:
    """What turns `old` into `new`, or None if a patch cannot keep the order of the keys."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None
    if [key for key in old if key in new] + [key for key in new if key not in old] != list(new):
        return None
    changes = [f'{_json(key)}:{{"$drop":1}}' for key in old if key not in new]
    for key, part in new.items():
        if part != old.get(key) or (isinstance(part, dict) and _reordered(old[key], part)):
            inner = _changes(old.get(key), part)
            text = render(part) if inner is None else f'{{"$edit":{inner}}}'
            changes.append(f"{_json(key)}:{text}")
    return f"{{{','.join(changes)}}}"


def _reordered(old: Tree, new: Tree) -> bool:
    """Whether two equal trees differ in the order of their keys."""
    if isinstance(old, str) or isinstance(new, str):
        return False
    return list(old) != list(new) or any(_reordered(old[key], new[key]) for key in new)
