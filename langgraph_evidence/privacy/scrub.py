"""Erasure's walker: what is left of a value once texts are removed. LangGraph can still load it."""

from __future__ import annotations

import json
import pickle
import pickletools
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from langgraph_evidence.privacy.contents import DAMAGE
from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.walker import BOOKKEEPING, INDIVISIBLE, Role, Use, Walker, numbered
from langgraph_evidence.record import channels
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import LISTS, REFERENCES, parse_value, tag_of
from langgraph_evidence.record.state import NewMap

FLAG = "?"
"""Stands for true or false among a personal field's texts: content, but nothing to search for."""
_POSITION = {"source", "step", "parents", channels.DELTA_COUNTERS}
_IDS = {"id", "tool_call_id"}
_KINDS = {"type", "role", "status"}
# What LangChain needs to find in a message, as a key or as the value of one of `_KINDS`.
_VOCABULARY = {*BOOKKEEPING, *_IDS, *_KINDS, "channel_values", "content", "name", "text", "error"}
_VOCABULARY |= {"human", "user", "ai", "assistant", "system", "developer", "AIMessageChunk"}
_VOCABULARY |= {"tool", "tool_calls", "tool_call", "invalid_tool_call", "tool_use", "function"}
_VOCABULARY |= {"args", "arguments", "index", "remove", "success"}
# LangGraph's codes for objects that are made from keyword arguments, and for a NumPy array.
_BY_KEYWORD, _ARRAY = (2, 4, 5), 6
_SCALARS = ("str", "bytes", "bytearray", "int", "float")


def is_searchable(text: str) -> bool:
    """Whether a personal text is long enough to look for elsewhere. A shorter one is too common."""
    return len(text.encode(errors="replace")) >= (5 if text.isdigit() else 4)


class Scrubber(Walker):
    """One thread's values. `survey` them first. Then set `finder`, and ask for each `remainder`."""

    mark = ERASED

    def __init__(
        self,
        bodies: Mapping[str, str],
        erased: Mapping[str, str | None],
        keys: frozenset[str],
        new_map: NewMap = dict,
    ) -> None:
        self.bodies, self.erased, self.keys = bodies, erased, keys
        self.finder = Finder()
        self.met_gap = False
        """Whether the survey came to a value that is missing."""
        self.chosen: Callable[[Sequence[str]], bool] = lambda texts: False
        """Whether the personal field with these texts goes, even if nothing is found in it."""
        self.names: set[str] = set()
        """Whole strings that stay: they name channels, nodes and calls."""
        self.fields: set[tuple[str, ...]] = set()
        """The texts of each personal field."""
        self.uses: MutableMapping[str, Use] = new_map()
        """How each value is used, by its digest."""
        self._surveyed = new_map()
        self._todo: list[tuple[str, Use]] = []
        self._texts: list[str] | None = None  # Those of the personal field being walked.
        self._renamed: dict[str, str] = {}
        self._taken: set[str] = set()
        self._count: Counter[str] = Counter()

    def survey(self, roots: Iterable[tuple[str, Use]]) -> None:
        """Follows every reference, to learn each value's role and each personal field's texts."""
        for root in roots:
            self._todo = [root]
            while self._todo:
                with suppress(*DAMAGE):
                    self._survey(*self._todo.pop())

    def _survey(self, digest: str, use: Use) -> None:
        if (item := (digest, int(use.role), *use.personal)) in self._surveyed:
            return
        self._surveyed[item] = self._texts = None
        if (body := self.bodies.get(digest)) is not None:
            self.uses[digest] = max(use, self.uses.get(digest, use))
            self.value(parse_value(digest, body), use)
        elif remainder := self.erased.get(digest):
            self._todo.append((remainder, use))
        else:
            self.met_gap |= digest not in self.erased

    def remainder(self, digest: str) -> str | None:
        """The new body; the same one if the value can stay; None if nothing is left."""
        self._todo, self._texts = [], None
        old = parse_value(digest, body := self.bodies[digest])
        new = self.value(old, self.uses.get(digest, Use(Role.DATA)))
        if new == old:
            return body
        return None if new == ERASED else json.dumps(new, ensure_ascii=False, separators=(",", ":"))

    def value(self, node: Json, use: Use) -> Json:
        match use.role:
            case Role.FIELD:
                (section, *path), leaf = node
                scrub = self.personal if use.personal or self.keys.intersection(path) else self.walk
                return [[section, *self.path(path)], scrub(leaf)]
            case Role.PERSONAL:
                return self.personal(node)
            case Role.SECRET:  # It goes whole, as nothing would mark a remainder as secret.
                return node if self.walk(node) == node else ERASED
        return super().value(node, use)

    def envelope(self, key: str, node: Json) -> Json:
        if key == "channel_versions" and type(node) is dict:
            for channel in node.get("$edit", node):
                self.names |= {channel, channel.removeprefix(channels.GOTO)}
        known = key == "channel_values" or key in BOOKKEEPING
        return super().envelope(key, node) if known else self.walk(node)

    def metadata(self, node: Json) -> Json:
        return self.level(
            node,
            lambda key, item: item if key in _POSITION else self.under(key, item),
            lambda key: key if key in _POSITION else self.key(key),
        )

    def pair(self, key: Json, item: Json, role: Role = Role.DATA) -> Json:
        if type(key) is int and self.finder.finds(str(key)):
            return [self.key(str(key)), self.walk(item, role)]
        return super().pair(key, item, role)

    def under(self, key: Json, node: Json, role: Role = Role.DATA) -> Json:
        if type(key) is type(node) is str and not self.is_personal(key, role):
            if key in _KINDS and node in _VOCABULARY:
                return node
            if key in _IDS and role != Role.PERSONAL:
                return self.key(node)
        return super().under(key, node, role)

    def personal(self, node: Json) -> Json:
        """A personal field goes whole. A list stays a list, so that a reducer can add to it."""
        if tag_of(node) in REFERENCES:
            return self.walk(node, Role.PERSONAL)
        texts: list[str] = []
        self._texts = texts
        new = self.walk(node, Role.PERSONAL)
        self._texts = None
        # A personal key such as `name` can also hold the name of a tool, a gate or a rule.
        texts = [text for text in texts if text and text != ERASED and text not in self.names]
        self.fields.add(tuple(texts))
        if new == node and not (texts and self.chosen(texts)):
            return node
        return [ERASED] if type(node) is list or tag_of(node) in LISTS else ERASED

    def key(self, key: str) -> str:
        """Also for ids. Across the thread, different ones stay different and equal ones equal."""
        if ERASED in key:
            self._taken.add(key)
        if key in _VOCABULARY or key in self.names or not self.finder.finds(key):
            return key
        if key not in self._renamed:
            self._renamed[key] = numbered(self.finder.replace(key), self._taken, self._count)
            self._taken.add(self._renamed[key])
        return self._renamed[key]

    def scalar(self, value: Any) -> Any:
        binary_data = isinstance(value, bytes | bytearray)
        text = as_text(value) if binary_data else str(value)
        if self._texts is not None:
            self._texts.append(text if type(value) is not bool else FLAG)
        if type(value) is bool or text in self.names or not self.finder.finds(text):
            return value
        if binary_data:
            return _as_bytes(self.finder.replace(text))
        return self.finder.replace(text) if type(value) is str else ERASED

    def tagged(self, tag: str, inner: Json, role: Role) -> Json:
        match tag:
            case "$secret" if role != Role.PERSONAL:
                self._todo.append((inner, Use(Role.SECRET)))
            case "$personal" if role != Role.SCHEMA:
                self._todo.append((inner, Use(Role.PERSONAL)))
            case _ if tag in REFERENCES:
                self._todo.append((inner, Use(role)))
            case "$int" if self.scalar(inner) != inner:
                return ERASED
            case "$bytes":
                data = _as_bytes(self.within(as_text(b64decode(inner)), role))
                return {tag: b64encode(self.scalar(data)).decode()}
            case "$opaque":
                data = self._opaque(inner[0], b64decode(inner[1]))
                return {tag: [inner[0], b64encode(data).decode()]}
            case "$ext":
                code, parts = inner
                new = self.walk(parts, role)
                return ERASED if code == _ARRAY and new != parts else {tag: [code, new]}
        return {tag: inner}

    def _opaque(self, kind: str, data: bytes) -> bytes:
        def change(item: Any) -> Any:
            return item if type(item) is str and item in _VOCABULARY else self.scalar(item)

        if kind == "pickle":
            try:
                return _repickled(data, change)
            except ValueError:
                pass
        if self._texts is not None:
            self._texts.append(as_text(data))
        return _overwritten(data, self.finder)

    def instance(self, code: int, parts: list[Json], role: Role) -> Json:
        module, name, old, *method = parts
        by_keyword = code in _BY_KEYWORD and module not in INDIVISIBLE
        if by_keyword and type(old) is dict and tag_of(old) is None:
            new = {  # The class needs its fields' names.
                key if key.isidentifier() else self.key(key): self.under(key, item, role)
                for key, item in old.items()
            }
            return {"$ext": [code, [module, name, new, *method]]}
        return super().instance(code, parts, role)


def as_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _overwritten(data: bytes, finder: Finder) -> bytes:
    """For an unknown format, which may state lengths: each mark is as long as what it hides."""

    def mark(found: str) -> str:
        size = len(_as_bytes(found))
        return (ERASED if size >= len(ERASED) else "").ljust(size, "*")

    return _as_bytes(finder.replace(as_text(data), mark))


def _repickled(data: bytes, change: Callable[[Any], Any]) -> bytes:
    """A pickle with `change` applied to each text, number and bytes in it, except class names.

    Nothing is unpickled. Raises `ValueError` if it is not a pickle.
    """
    ops = list(pickletools.genops(data))
    pushes = [at for at, (op, _, _) in enumerate(ops) if op.name not in ("MEMOIZE", "FRAME")]
    names = {
        name
        for n, at in enumerate(pushes)
        if ops[at][0].name == "STACK_GLOBAL"
        for name in pushes[n - 2 : n]
    }
    spans = pairwise([*(start for _, _, start in ops), len(data)])
    parts, changed = [], False
    for at, ((op, old, _), (start, end)) in enumerate(zip(ops, spans, strict=True)):
        plain = at not in names and any(kind.name in _SCALARS for kind in op.stack_after)
        if plain and (new := change(old)) is not old and new != old:
            raw = new.encode(errors="surrogatepass") if isinstance(new, str) else new
            code = pickle.BINUNICODE8 if isinstance(new, str) else pickle.BINBYTES8
            parts.append(code + len(raw).to_bytes(8, "little") + raw)
            changed = True
        elif op.name != "FRAME":  # Frames are optional, and state lengths that may have changed.
            parts.append(data[start:end])
    return b"".join(parts) if changed else data
