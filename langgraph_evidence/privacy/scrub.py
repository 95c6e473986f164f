"""What is left of a value once texts are taken out of it. Its structure always survives.

A value does not say what it is, so each is given the role in which rows and other values refer to
it. Tags, digests, class names and a checkpoint's bookkeeping are never content.
"""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from langgraph_evidence.privacy import binary
from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import REFERENCES, parse_value, tag_of

FLAG = "?"
"""Stands for true or false among a personal field's texts: content, but nothing to search for."""
BOOKKEEPING = {"v", "id", "ts", "channel_versions", "versions_seen", "updated_channels"}
_POSITION = {"source", "step", "parents", "counters_since_delta_snapshot"}
_IDS = {"id", "tool_call_id"}
_KINDS = {"type", "role", "status"}
# What LangChain needs to find in a message, as a key or as the value of one of `_KINDS`.
_VOCABULARY = {*BOOKKEEPING, *_IDS, *_KINDS, "channel_values", "content", "name", "text", "error"}
_VOCABULARY |= {"human", "user", "ai", "assistant", "system", "developer", "AIMessageChunk"}
_VOCABULARY |= {"tool", "tool_calls", "tool_call", "invalid_tool_call", "tool_use", "function"}
_VOCABULARY |= {"args", "arguments", "index", "remove", "success"}
# Objects of these modules cannot be made from a text with a gap in it.
_INDIVISIBLE = ("datetime", "decimal", "uuid", "ipaddress", "zoneinfo", "re")


class Kind(IntEnum):
    """A value in several roles is treated as the last of them."""

    SCHEMA = 0  # A tool's description, where a personal key names a parameter.
    DATA = 1
    PAIRS = 2
    SECRET = 3
    PERSONAL = 4
    WRITES = 5
    FIELD = 6
    CHECKPOINT = 7


class Role(NamedTuple):
    kind: Kind
    personal: tuple[int, ...] = ()
    """The personal positions: of writes, or 1 for a request's field."""


DATA = Role(Kind.DATA)


class Scrubber:
    """One thread's values. `survey` them first; then set `finder` and ask for `remainder`s."""

    def __init__(
        self, bodies: Mapping[str, str], erased: Mapping[str, str | None], keys: frozenset[str]
    ) -> None:
        self.bodies, self.erased, self.keys = bodies, erased, keys
        self.finder = Finder()
        self.chosen: Callable[[list[str]], bool] = lambda texts: False
        """Whether the personal field with these texts goes, even if nothing is found in it."""
        self.names: set[str] = set()
        """Whole strings that stay: they name channels, nodes and calls."""
        self.fields: list[list[str]] = []
        """The texts of each personal field."""
        self.roles: dict[str, Role] = {}
        self._todo: list[tuple[str, Role]] = []
        self._texts: list[str] | None = None
        self._renamed: dict[str, str] = {}
        self._taken: set[str] = set()
        self._count: Counter[str] = Counter()

    def survey(self, roots: Iterable[tuple[str, Role]]) -> None:
        self._todo, seen = list(roots), set()
        while self._todo:
            digest, role = item = self._todo.pop()
            if item in seen:
                continue
            seen.add(item)
            if digest in self.bodies:
                self.roles[digest] = max(role, self.roles.get(digest, role))
                self._value(parse_value(digest, self.bodies[digest]), role)
            elif remainder := self.erased.get(digest):
                self._todo.append((remainder, role))

    def remainder(self, digest: str) -> str | None:
        """The new body; the same one if the value can stay; None if nothing is left."""
        old = parse_value(digest, body := self.bodies[digest])
        new = self._value(old, self.roles.get(digest, DATA))
        if new == old:
            return body
        return None if new == ERASED else json.dumps(new, ensure_ascii=False, separators=(",", ":"))

    def _value(self, node: Json, role: Role) -> Json:
        match role.kind:
            case Kind.CHECKPOINT if tag_of(node) == "$patch":
                base, changes = node["$patch"]
                return {"$patch": [self._walk(base, role.kind), self._open(changes, self._part)]}
            case Kind.CHECKPOINT:
                return self._open(node, self._part)
            case Kind.FIELD:
                (section, *path), value = node
                personal = role.personal or not self.keys.isdisjoint(path)
                path = [self._key(key) if isinstance(key, str) else key for key in path]
                return [[section, *path], self._personal(value) if personal else self._walk(value)]
            case Kind.WRITES if type(node) is list:
                positions = set(role.personal)
                return [
                    self._personal(item) if at in positions else self._walk(item)
                    for at, item in enumerate(node)
                ]
            case Kind.PERSONAL:
                return self._personal(node)
            case Kind.SECRET:  # A remainder would not be known for a secret.
                return node if self._walk(node) == node else ERASED
        return self._walk(node, role.kind)

    # A checkpoint, whole or as a patch.

    def _open(self, node: Json, member: Callable[[str, Json], tuple[str, Json]]) -> Json:
        if (tag := tag_of(node)) == "$edit":
            return {tag: self._open(node[tag], member)}
        if tag or type(node) is not dict:
            return self._walk(node)
        return dict(member(key, item) for key, item in node.items())

    def _part(self, key: str, node: Json) -> tuple[str, Json]:
        member = {"checkpoint": self._envelope, "metadata": self._metadata, "blobs": self._blob}
        return key, self._open(node, member[key])

    def _envelope(self, key: str, node: Json) -> tuple[str, Json]:
        if key == "channel_versions" and type(node) is dict:
            for channel in node.get("$edit", node):
                self.names |= {channel, channel.removeprefix("branch:to:")}
        if key == "channel_values":
            return key, self._open(node, lambda name, item: (name, self._under(name, item)))
        return key, node if key in BOOKKEEPING else self._walk(node)

    def _metadata(self, key: str, node: Json) -> tuple[str, Json]:
        return (key, node) if key in _POSITION else (self._key(key), self._under(key, node))

    def _blob(self, channel: str, node: Json) -> tuple[str, Json]:
        return channel, [node[0], self._under(channel, node[1])] if type(node) is list else node

    # Content.

    def _under(self, key: Json, node: Json, kind: Kind = Kind.DATA) -> Json:
        if type(key) is not str:
            return self._walk(node, kind)
        if key in self.keys and kind == Kind.DATA:
            return self._personal(node)
        if type(node) is str and key in _KINDS and node in _VOCABULARY:
            return node
        if type(node) is str and key in _IDS and kind != Kind.PERSONAL:
            return self._key(node)
        return self._walk(node, kind)

    def _personal(self, node: Json) -> Json:
        """A personal field goes whole. A list stays a list, so that a reducer can add to it."""
        if tag_of(node) in REFERENCES:
            return self._walk(node, Kind.PERSONAL)
        texts: list[str] = []
        self._texts = texts
        new = self._walk(node, Kind.PERSONAL)
        self._texts = None
        # Under a personal key such as `name` also stand the names of tools, gates and rules.
        texts = [text for text in texts if text and text != ERASED and text not in self.names]
        self.fields.append(texts)
        if new == node and not (texts and self.chosen(texts)):
            return node
        return [ERASED] if type(node) is list or tag_of(node) == "$join" else ERASED

    def _key(self, key: str) -> str:
        """A key or an id: those that differed still differ, and equal ones stay equal."""
        if ERASED in key:
            self._taken.add(key)
        if key in _VOCABULARY or key in self.names or not self.finder.finds(key):
            return key
        if key not in self._renamed:
            new = stem = self.finder.replace(key)
            while new in self._taken:
                self._count[stem] += 1
                new = f"{stem} {self._count[stem] + 1}"
            self._taken.add(new)
            self._renamed[key] = new
        return self._renamed[key]

    def _scalar(self, value: Any) -> Any:
        binary_data = isinstance(value, bytes | bytearray)
        text = binary.as_text(value) if binary_data else str(value)
        if self._texts is not None:
            self._texts.append(text if type(value) is not bool else FLAG)
        if type(value) is bool or text in self.names or not self.finder.finds(text):
            return value
        if binary_data:
            return binary.as_bytes(self.finder.replace(text))
        return self.finder.replace(text) if type(value) is str else ERASED

    def _walk(self, node: Json, kind: Kind = Kind.DATA) -> Json:
        if type(node) is list:
            if kind != Kind.PAIRS:
                return [self._walk(item, kind) for item in node]
            return [self._pair(*item) if type(item) is list else item for item in node]
        if type(node) is not dict:
            return node if node is None else self._scalar(node)
        if (tag := tag_of(node)) is None:
            return {self._key(key): self._under(key, item, kind) for key, item in node.items()}
        return self._tagged(tag, node, kind)

    def _pair(self, key: Json, item: Json, kind: Kind = Kind.DATA) -> Json:
        if type(key) is int and self.finder.finds(str(key)):
            return [self._key(str(key)), self._walk(item, kind)]
        return [
            self._key(key) if type(key) is str else self._walk(key),
            self._under(key, item, kind),
        ]

    def _tagged(self, tag: str, node: dict[str, Json], kind: Kind) -> Json:
        inner = node[tag]
        if tag in REFERENCES:
            if tag == "$secret" and kind != Kind.PERSONAL:
                kind = Kind.SECRET
            elif tag == "$personal" and kind != Kind.SCHEMA:
                kind = Kind.PERSONAL
            self._todo.append((inner, Role(kind)))
            return node
        match tag:
            case "$join":
                return {tag: [self._walk(part, kind) for part in inner]}
            case "$map" if type(inner) is list:
                return {tag: [self._pair(key, item, kind) for key, item in inner]}
            case "$map":
                return {tag: self._walk(inner, Kind.PAIRS if kind == Kind.DATA else kind)}
            case "$int":
                return node if self._scalar(inner) == inner else ERASED
            case "$bytes":
                return {tag: b64encode(self._scalar(b64decode(inner))).decode()}
            case "$opaque":
                data = self._opaque(inner[0], b64decode(inner[1]))
                return {tag: [inner[0], b64encode(data).decode()]}
            case "$ext":
                return self._object(node, kind)
        return node

    def _opaque(self, kind: str, data: bytes) -> bytes:
        def change(item: Any) -> Any:
            return item if type(item) is str and item in _VOCABULARY else self._scalar(item)

        if kind == "pickle":
            try:
                return binary.repickled(data, change)
            except ValueError:
                pass
        if self._texts is not None:
            self._texts.append(binary.as_text(data))
        return binary.overwritten(data, self.finder)

    def _object(self, node: dict[str, Json], kind: Kind) -> Json:
        """LangGraph packs most objects as module, class and arguments, under the codes 0 to 5."""
        code, parts = node["$ext"]
        if code > 5 or type(parts) is not list or len(parts) < 3:
            new = self._walk(parts, kind)
            return ERASED if code == 6 and new != parts else {"$ext": [code, new]}  # 6: an array.
        module, name, old, *method = parts
        if module in _INDIVISIBLE:
            forms = [*_spelt(name, old), old]
            return node if self._walk(forms, kind) == forms else ERASED
        if code in (2, 4, 5) and type(old) is dict and tag_of(old) is None:
            new = {
                key if key.isidentifier() else self._key(key): self._under(key, item, kind)
                for key, item in old.items()
            }
        else:
            new = self._walk(old, kind)
        return {"$ext": [code, [module, name, new, *method]]}


def _spelt(name: str, stored: Json) -> list[str]:
    """How people write an object that is stored in another way."""
    if name == "date" and type(stored) is list and len(stored) == 3:
        return ["{:04}-{:02}-{:02}".format(*stored)]
    if name == "UUID" and type(stored) is str:
        return ["-".join((stored[:8], stored[8:12], stored[12:16], stored[16:20], stored[20:]))]
    return []
