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
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple
from weakref import proxy

import orjson
import ormsgpack

from langgraph_evidence.record.canonical import FORMAT, SAFE_INTEGER, salted
from langgraph_evidence.record.cuts import LONG_TEXT, Cutter, Parts, listed
from langgraph_evidence.record.packed import LIST, MAP, Cursor, exactly
from langgraph_evidence.record.packed import pack as pack
from langgraph_evidence.record.packed import unpack as unpack
from langgraph_evidence.record.patches import Tree as Tree
from langgraph_evidence.record.patches import changes_between
from langgraph_evidence.record.patches import render as render
from langgraph_evidence.record.recent import Kept, Recent

APART = 192  # Text this long becomes a value of its own; a reference costs about as much.
LONG_LIST, LONG_MAP = 8, 32
MAX_DEPTH = 100  # Deeper data is kept opaque.
DEEP_JSON = "deep-json"
MAX_PATCHES = 32  # Then a whole document, so that reading one never walks far back.
SECRET_CLASSES = ("SecretStr", "SecretBytes", "Secret")
_LARGE = 2048  # Fewer bytes are quicker to encode again than to look for.
_EMBEDDINGS = range(128, 4097, 128)
"""So many floats are nearly always an embedding. It changes whole, so it is not cut."""


class Typed(NamedTuple):
    """What a LangGraph serializer gives: a type tag and bytes."""

    type: str
    data: bytes


class Value(NamedTuple):
    digest: str
    salt: str
    body: str


class _TooDeep(Exception):
    pass


_UNFIT = (ValueError, TypeError, IndexError, RecursionError, _TooDeep)


def storable(text: str) -> str:
    """The text as a checkpoint would give it back: with no half characters."""
    return str(unpack(pack(text)))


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
    in every worker. What is remembered here only saves time, and is keyed by bytes. What
    can nest is keyed by its depth too, or it could grow past `MAX_DEPTH` a step at a time.
    """

    def __init__(self, secret: bytes, personal: frozenset[str], format: int = FORMAT) -> None:
        self.secret, self.personal, self._format = secret, personal, format
        self.new: list[Value] = []
        self._stored: set[str] = set()
        self._seen: dict[bytes, str] = {}
        self._recent = Recent()
        self.previous: dict[str, tuple[str, dict[str, Tree], int]] = {}

    @property
    def weight(self) -> int:
        """Roughly the bytes remembered."""
        kept = self._recent.weight
        return kept + 300 * (len(self._stored) + len(self._seen)) + 8000 * len(self.previous)

    def use_format(self, format: int) -> None:
        """Write only the tags that a log in this format may hold."""
        if format != self._format:
            self._format, self._seen, self._recent = format, {}, Recent()
            self.previous.clear()

    def mac(self, text: str) -> str:
        return hmac.digest(self.secret, text.encode(), "sha256")[:16].hex()

    def store(self, body: str, tag: str = "$ref") -> str:
        """Make `body` a value, and return the text that refers to it."""
        if tag == "$ref" and _is_reference(body):
            return body
        return f'{{"{tag}":"{self.digest(body)}"}}'

    def digest(self, body: str, label: str = "") -> str:
        """Make `body` a value, and return its name. With another `label` it is another value."""
        salt = self.mac(label + body)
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
        if typed.type == "msgpack" and typed.data[:1] not in b"\xc0\xc4\xc5\xc6":  # Nil or bytes.
            with suppress(*_UNFIT):
                if len(typed.data) < _LARGE:
                    return self.member(key, exactly(typed.data))
                text = self._next(cursor := Cursor(typed.data), key)
                cursor.finish()
                return text
        return self.store(_opaque(typed), "$personal" if key in self.personal else "$ref")

    def checkpoint(self, source: Typed | dict[str, Any]) -> Tree:
        """A checkpoint as a tree, down to its channels. Only their values can be personal."""
        if not isinstance(source, Typed):
            return self._envelope(source)
        if source.type == "msgpack":
            with suppress(*_UNFIT):
                return self._large_envelope(source.data) or self._envelope(exactly(source.data))
        return self.store(_opaque(source))

    def _envelope(self, data: Any) -> Tree:
        if not _is_open(data):
            raise ValueError("not a checkpoint")
        return {
            key: self._channels(part) if key == "channel_values" else self._bookkeeping(part)
            for key, part in data.items()
        }

    def _large_envelope(self, packed: bytes) -> Tree | None:
        """The same, without unpacking what is known. None unless it is large and plain."""
        if len(packed) < _LARGE:
            return None
        cursor, tree = Cursor(packed), dict[str, Tree]()
        with suppress(*_UNFIT):
            for key in _keys(cursor):
                if key == "channel_values":
                    tree[key] = {name: self._next(cursor, name) for name in _keys(cursor)}
                else:
                    tree[key] = self._bookkeeping(cursor.take()[0])
            cursor.finish()
            return tree
        return None

    def _bookkeeping(self, part: Any) -> Tree:
        if type(part) is str:
            return _json(part)
        if not _is_open(part):
            return self.text(part, flat=True)
        # Versions are texts, by channel and by node and channel.
        return {
            name: _json(item) if _is_texts(item) else self.text(item, flat=True)
            for name, item in part.items()
        }

    def _next(self, cursor: Cursor, key: str | None) -> str:
        """The member that comes next. Often it is as before, or is a list that has grown."""
        if key not in self.personal and (count := cursor.enter(LIST, LONG_LIST + 1)):
            return self._long_list(cursor, count, 1)
        kept = self._recent.take(key)
        if not (kept and cursor.skip(kept.packed)):
            data, packed = cursor.take()
            kept = Kept(packed, self.member(key, data))
        if len(kept.packed) >= _LARGE and key is not None:
            self._recent.keep(key, kept)
        return kept.text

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
        changes = changes_between(old, document) if patches < MAX_PATCHES else None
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
            if len(data) >= APART and not flat:
                return self._long_text(data)
            text = _json(data)
        elif data is None or kind is bool:
            return "null" if data is None else "true" if data else "false"
        elif kind is int:
            return str(data) if abs(data) <= SAFE_INTEGER else f'{{"$int":"{data}"}}'
        elif kind is float:
            return _json(data) if math.isfinite(data) else _not_finite(data)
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
            return self._list(data, depth + 1)
        return text if flat or len(text) < APART else self.store(text)

    def _map(self, data: dict[Any, Any], depth: int, flat: bool) -> str:
        if not data:
            return "{}"
        plain = {*map(type, data)} == {str} and (flat or len(data) <= LONG_MAP)
        if plain and not (len(data) == 1 and next(iter(data)).startswith("$")):
            return self._object(data, depth, flat)
        if flat or len(data) <= LONG_MAP:
            return f'{{"$map":{_array(self._pair(*pair, depth, flat) for pair in data.items())}}}'
        return f'{{"$map":{self._parts().add_items(self._long_map(data, depth))}}}'

    def _pair(self, key: Any, item: Any, depth: int, flat: bool = False) -> str:
        return f"[{self.text(key, depth, flat=True)},{self.member(key, item, depth, flat)}]"

    def _long_map(self, data: dict[Any, Any], depth: int) -> bytes:
        """Each pair's text on a line. A string that is as it was need not be hashed again."""
        known = (self._recent.take(name := ("map", next(iter(data)))) or Kept()).pairs
        texts, pairs = [], {}
        for key, item in data.items():
            if type(key) is type(item) is str:
                old = known.get(key)
                pairs[key] = old if old and old[0] == item else (item, self._pair(key, item, depth))
                texts.append(pairs[key][1])
            else:
                texts.append(self._pair(key, item, depth))
        if pairs:
            self._recent.keep(name, Kept(pairs=pairs))
        return _lines(texts)

    def _object(self, data: dict[str, Any], depth: int, flat: bool) -> str:
        """Most members are texts, empty or null. These take a shorter way to the same JSON."""
        members, personal = dict(data), () if flat else self.personal
        for key, item in data.items():
            if type(item) is str and key not in personal:
                if flat or len(item) < APART // 8:  # Too short even if all of it is escaped.
                    continue
                if len(item) < LONG_TEXT:
                    if len(text := _json(item)) >= APART:
                        members[key] = {"$ref": self.digest(text)}
                    continue
            if item is not None and (key in personal or item or type(item) not in (dict, list)):
                members[key] = orjson.Fragment(self.member(key, item, depth, flat))
        return _json(members)

    def _extension(self, packed: bytes, depth: int, flat: bool) -> str:
        """An object that msgpack has no type for: its code and, inside, more msgpack."""
        key = hashlib.sha256(packed).digest() + bytes([flat, depth])
        if (text := self._seen.get(key)) is None:
            code, inner = unpack(packed, lambda code, inner: (code, inner))
            data = exactly(inner)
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
                    [
                        self._map(part, depth, flat)
                        if type(part) is dict
                        else self.text(part, depth, flat)
                        for part in data
                    ]
                )
            text = f'{{"$ext":[{code},{text}]}}'
            self._seen[key] = text = text if flat or len(text) < APART else self.store(text)
        return text

    def _long_text(self, data: str) -> str:
        packed = data.encode()
        key = hashlib.sha256(packed).digest() + b"text"
        if (text := self._seen.get(key)) is None:
            if len(data) < LONG_TEXT or self._format == FORMAT:
                text = _json(data)
            else:
                kept = self._recent.take(start := (packed[:256],))
                if not (kept and kept.parts and packed.startswith(kept.packed)):
                    kept = Kept()
                parts = kept.parts or self._parts("$text")
                text = parts.add_text(packed[len(kept.packed) :])
                self._recent.keep(start, Kept(packed, text, parts))
            self._seen[key] = text = self.store(text)
        return text

    def _list(self, items: list[Any], depth: int) -> str:
        """A long list that is unpacked already."""
        try:
            cursor = Cursor(pack(items))
        except TypeError:  # JSON metadata may hold an integer that msgpack cannot.
            return self._parts().add_items(self._items(items, depth))
        cursor.enter(LIST)
        if type(items[0]) is not float:
            return self._long_list(cursor, len(items), depth, items)
        key = hashlib.sha256(cursor.data).digest() + b"list %d" % depth
        if (text := self._seen.get(key)) is None:
            text = self._long_list(cursor, len(items), depth, items)
            if len(text) < APART:
                self._seen[key] = text
        return text

    def _long_list(
        self, cursor: Cursor, count: int, depth: int, items: list[Any] | None = None
    ) -> str:
        """The items that come next. Those that began a list lately are not looked at again."""
        (first, packed), start = cursor.peek(), cursor.at
        if type(first) is float and count in _EMBEDDINGS:
            lines = self._items(items or cursor.take_items(count), depth)
            return self.store(listed(lines))
        kept = self._recent.take(key := (hashlib.sha256(packed).digest(), depth))
        if not (kept and kept.items <= count and cursor.skip(kept.packed)):
            kept = Kept()
        if kept.items < count:
            added = items[kept.items :] if items else cursor.take_items(count - kept.items)
            parts = kept.parts or self._parts()
            text = parts.add_items(self._items(added, depth))
            kept = Kept(cursor.data[start : None if items else cursor.at], text, parts, count)
        self._recent.keep(key, kept)
        return kept.text

    def _items(self, items: list[Any], depth: int) -> bytes:
        """Each item's text, on a line of its own."""
        # The sum of floats is finite only if each of them is.
        if type(items[0]) is float and {*map(type, items)} == {float} and math.isfinite(sum(items)):
            return orjson.dumps(items)[1:-1].replace(b",", b"\n") + b"\n"
        return _lines([self._item(item, depth) for item in items])

    def _item(self, item: Any, depth: int) -> str:
        """When a list changes early on, most of its items have been seen before."""
        if type(item) is not dict:
            return self.text(item, depth)
        try:
            key = hashlib.sha256(pack(item)).digest() + b"item %d" % depth
        except TypeError:
            return self.text(item, depth)
        text = self._seen.get(key) or self.text(item, depth)
        if _is_reference(text):
            self._seen[key] = text
        return text

    @cached_property
    def _cutter(self) -> Cutter:
        return Cutter(self.secret)

    def _parts(self, tag: str = "$cat") -> Parts:
        # A proxy, so that an encoder which is dropped frees its memory at once.
        return Parts("$join" if self._format == FORMAT else tag, self._cutter, proxy(self))


def _is_reference(text: str) -> bool:
    return len(text) == 75 and text.startswith('{"$ref":"') and text.count('"') == 4


def _lines(texts: list[str]) -> bytes:
    return "\n".join([*texts, ""]).encode()


def _keys(cursor: Cursor) -> Iterator[str]:
    """The keys of an open object. The caller moves past each one's member."""
    if (count := cursor.enter(MAP)) is None:
        raise ValueError("not an object")
    seen = set()
    for _ in range(count):
        if type(key := cursor.take()[0]) is not str or key[:1] == "$" or key in seen:
            raise ValueError("not an open object")
        seen.add(key)
        yield key


def _is_texts(data: Any) -> bool:
    return type(data) is str or (_is_open(data) and {*map(type, data.values())} <= {str})


def _is_open(data: Any) -> bool:
    if type(data) is not dict or not {*map(type, data)} <= {str}:
        return False
    return "$" not in "".join(data) or not any(key.startswith("$") for key in data)
