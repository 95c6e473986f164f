"""Deciding which values an export withholds, and what stands in for each.

A value is disclosed whole, with its salt, or not at all: a changed one would not have its hash.
So one that merely quotes withheld text is withheld too, and its stand-in is the same body with
that text covered. The salts of withheld values are covered in turn, or a guess could be tested.
"""

from __future__ import annotations

import json
import re
from base64 import b64decode
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import orjson

from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.scrub import BOOKKEEPING
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import (
    MISSING,
    REFERENCE,
    REFERENCES,
    SECRET,
    parse_value,
    references,
    tag_of,
)
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store.read import Values
from langgraph_evidence.verify.standalone import SECTIONS, WITHHELD

SHORTEST = 3  # A shorter text is in everything. It is withheld under its own key alone.
WHOLE_WORD = 6  # A text shorter than this is found only as a word of its own.
SMALLEST = 10_000  # The same for numbers.
_HEX = re.compile(r"[0-9a-f]{32}")
# Where a receipt or a request's payload has a salt, also as text inside text.
_SALT = re.compile(
    rf"""(?:salt|/(?:{"|".join(SECTIONS)})[^"]{{0,500}}?)\\*["'][:,] ?\\*["']({_HEX.pattern})"""
)


class StandIn(NamedTuple):
    why: str
    """`secret` or `personal` if it is one, `quotes` if it holds the text or the salt of one."""
    body: str


class Withholder:
    """Text that is personal or secret in one thread is withheld in all, so `learn` comes first.

    `keys` are the personal keys. With none, only secrets are withheld.
    """

    def __init__(self, keys: frozenset[str]) -> None:
        self.keys = keys
        self._known: set[str] = set()
        self._new: set[str] = set()
        self._finders: list[Finder] = []

    def learn(self, rows: Sequence[Row], values: Values) -> _Thread:
        thread = _Thread(self.keys, rows, values)
        self._new |= thread.texts() - self._known
        return thread

    def stand_ins(self, rows: Sequence[Row], values: Values) -> dict[str, StandIn]:
        thread = self.learn(rows, values)  # It may have grown in the meantime.
        if self._new and not self._finders:
            self._finders, self._known, self._new = [_finder(self._new)], self._new, set()
        elif self._new:
            self._finders[1:], self._new = [_finder(self._new)], set()
        else:
            del self._finders[1:]
        return thread.stand_ins(self.cover, bool(self._finders or self.keys))

    def cover(self, text: str) -> str:
        for finder in self._finders:
            text = finder.replace(text, lambda _: WITHHELD)
        return text


def _finder(texts: set[str]) -> Finder:
    words = {text for text in texts if len(text) < WHOLE_WORD}
    return Finder(texts - words, words)


class _Thread:
    def __init__(self, keys: frozenset[str], rows: Sequence[Row], values: Values) -> None:
        self.keys, self.rows, self.values = keys, rows, values
        self.cover: Callable[[str], str] = str
        self.found: set[str] = set()
        self.marked: dict[str, str] = {}
        """The values that were set apart when they were written."""
        self._roles: dict[str, str] | None = None

    @property
    def roles(self) -> dict[str, str]:
        """What a value is, where that matters. In a schema, a personal key names a parameter."""
        if self._roles is None:
            self._roles, todo = {}, []
            for row in self.rows:
                parts = {"request": ("fields",), "receipt": ("reason",), "checkpoint": ("data",)}
                for part in parts.get(row.kind, ("tools", "params") if row.kind == "model" else ()):
                    named = references(orjson.dumps(row.fields.get(part)).decode())
                    todo += [(name, row.kind) for name in named]
            while todo:
                name, role = todo.pop()
                if (name := self._left_of(name)) not in self._roles:
                    self._roles[name] = role
                    inner = references(self.values.bodies.get(name, "")) if role == "model" else ()
                    todo += [(each, role) for each in inner]
        return self._roles

    def _left_of(self, name: str) -> str:
        return self.values.legible.left_of(name) or name

    def texts(self) -> set[str]:
        """The secret and personal texts of this thread."""
        bodies = self.values.bodies
        for owner, text in (*(("", row.body) for row in self.rows), *bodies.items()):
            if '{"$secret":' in text or (self.keys and '{"$personal":' in text):
                personal = self.keys and self.roles.get(owner) != "model"
                for tag, name in REFERENCE.findall(text):
                    wanted = tag == "secret" or (tag == "personal" and personal)
                    if wanted and (name := self._left_of(name)) in bodies:
                        self.marked[name] = max(tag, self.marked.get(name, tag))
        for name in self.marked:
            content = self.values.legible.read({"$ref": name})
            self._note(content[1] if self.roles.get(name) == "request" else content)
        # What was written before a policy named the key was not set apart.
        quoted = [orjson.dumps(key).decode() for key in self.keys]
        for name, body in bodies.items() if quoted else ():
            if name not in self.marked and any(key in body for key in quoted):
                self._covered(name, parse_value(name, body))
        return self.found

    def _note(self, content: Json) -> None:
        if tag_of(content) == "$bytes":
            self._note(_decoded(content["$bytes"]))
        if isinstance(content, dict | list):
            for item in content.values() if isinstance(content, dict) else content:
                self._note(item)
        elif isinstance(content, str):
            parts = map(str.strip, content.split(ERASED))
            self.found |= {part for part in parts if len(part) >= SHORTEST} - {SECRET, MISSING}
        elif type(content) is int and abs(content) >= SMALLEST:
            self.found.add(str(content))

    def stand_ins(self, cover: Callable[[str], str], active: bool) -> dict[str, StandIn]:
        self.cover, bodies, found = cover, self.values.bodies, {}
        for name, body in bodies.items():
            if name in self.marked or active or '{"$opaque":' in body:
                node = parse_value(name, body)
                if (covered := self._covered(name, node)) != node or name in self.marked:
                    why = self.marked.get(name, "quotes")
                    found[name] = StandIn(why, orjson.dumps(covered).decode())
        while (active or found) and self._cover_salts(found):  # A field can quote a salt, too.
            pass
        return found

    def _cover_salts(self, found: dict[str, StandIn]) -> bool:
        """A salt stays only if its value is disclosed here. Returns whether any more were found."""
        salts, before = self.values.salts, len(found)
        hidden = {salts[name] for name in found}
        disclosed = set(salts.values()) - hidden
        for name, body in self.values.bodies.items():
            why, body = found.get(name) or ("quotes", body)
            gone = hidden.intersection(_HEX.findall(body)) | {*_SALT.findall(body)} - disclosed
            if gone:
                found[name] = StandIn(why, _without(gone, body))
        return len(found) > before

    def _covered(self, name: str, node: Json) -> Json:
        role = self.roles.get(name)
        if role == "request":
            (section, *path), leaf = node
            depth = next((n for n, key in enumerate(path, 1) if key in self.keys), None)
            path = [self.cover(key) if isinstance(key, str) else key for key in path[:depth]]
            hide = depth or name in self.marked
            return [[section, *path], self._personal(leaf) if hide else self._walk(leaf)]
        if name in self.marked:
            return WITHHELD
        if role == "checkpoint" and tag_of(node) == "$patch":
            return {"$patch": [node["$patch"][0], self._open(node["$patch"][1], self._part)]}
        return self._open(node, self._part) if role == "checkpoint" else self._walk(node, role)

    def _open(self, node: Json, member: Callable[[str, Json], Json]) -> Json:
        """A level of a checkpoint, whole or as a patch, whose keys are names and not content."""
        if (tag := tag_of(node)) == "$edit":
            return {tag: self._open(node[tag], member)}
        if tag or type(node) is not dict:
            return self._walk(node)
        return {key: member(key, item) for key, item in node.items()}

    def _part(self, part: str, node: Json) -> Json:
        def member(key: str, item: Json) -> Json:
            if part == "blobs" and type(item) is list:
                return [item[0], self._under(key, item[1])]
            if part == "checkpoint" and key == "channel_values":
                return self._open(item, self._under)
            return item if part == "checkpoint" and key in BOOKKEEPING else self._under(key, item)

        if part != "metadata" or tag_of(node) not in (None, "$edit"):
            return self._open(node, member)
        return self._walk(node)

    def _under(self, key: Json, node: Json, role: str | None = None) -> Json:
        personal = isinstance(key, str) and key in self.keys and role != "model"
        # Postgres writes `true` for a channel whose value is in a blob.
        empty = node is None or node is True
        if personal and not empty and tag_of(node) not in ("$personal", "$drop"):
            return self._personal(self.values.legible.read(node))
        return self._walk(node, role)

    def _personal(self, content: Json) -> str:
        self._note(content)
        return WITHHELD

    def _walk(self, node: Json, role: str | None = None) -> Json:
        if type(node) is str:
            return self.cover(node)
        if type(node) is int and abs(node) >= SMALLEST:
            return WITHHELD if self.cover(str(node)) == WITHHELD else node
        if type(node) is list:
            return [self._walk(item, role) for item in node]
        if type(node) is not dict or (tag := tag_of(node)) in (*REFERENCES, "$drop"):
            return node
        if tag is None:
            return _distinct(
                (self.cover(k), self._under(k, item, role)) for k, item in node.items()
            )
        inner = node[tag]
        if tag in ("$opaque", "$bytes"):
            text = _decoded(inner[1] if tag == "$opaque" else inner)
            # Nothing inside a pickle was set apart.
            unknown = tag == "$opaque" and (self.keys or "Secret" in text)
            return WITHHELD if unknown or self.cover(text) != text else node
        if tag == "$map" and type(inner) is list and all(type(pair) is list for pair in inner):
            return {tag: [[self._walk(key), self._under(key, item, role)] for key, item in inner]}
        if tag == "$ext" and inner[0] <= 5 and type(inner[1]) is list and len(inner[1]) >= 3:
            # Module, class and method are code. A reader drops them, and a mark there with them.
            module, name, content, *method = inner[1]
            return {tag: [inner[0], [module, name, self._walk(content, role), *method]]}
        return {tag: self._walk(inner, role)}


def _without(salts: set[str], body: str) -> str:
    covered = _HEX.sub(lambda token: WITHHELD if token[0] in salts else token[0], body)
    return orjson.dumps(json.loads(covered, object_pairs_hook=_distinct)).decode()


def _distinct(pairs: Iterable[tuple[str, Json]]) -> dict[str, Json]:
    """Keys that differed still differ once they are covered, as no object may repeat a key."""
    found: dict[str, Json] = {}
    count = Counter[str]()
    for stem, item in pairs:
        key = stem
        while key in found:
            count[stem] += 1
            key = f"{stem} {count[stem] + 1}"
        found[key] = item
    return found


def _decoded(data: str) -> str:
    return b64decode(data).decode(errors="replace")
