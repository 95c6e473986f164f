"""Deciding which values an export withholds, and what stands in for each.

A value is disclosed whole, with its salt, or not at all: a changed one would not have its hash.
So one that merely quotes withheld text is withheld too, and its stand-in is the same body with
that text covered. The salts of withheld values are covered in turn, or a guess could be tested.
"""

from __future__ import annotations

import json
import re
from base64 import b64decode
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import orjson

from langgraph_evidence.approval.request import SECTIONS
from langgraph_evidence.privacy.embedded import may_hold
from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.scrub import Scrubber, is_searchable
from langgraph_evidence.privacy.walker import Role, Use, Walker, distinct, uses
from langgraph_evidence.privacy.whole_texts import Edits, WholeTexts
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import (
    MISSING,
    REFERENCE,
    REFERENCES,
    SECRET,
    parse_value,
    tag_of,
)
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store.read import Values

WITHHELD = "[withheld]"
SHORTEST = 3  # A shorter text would match everywhere, so it is withheld only under its own key.
WHOLE_WORD = 6  # A text shorter than this is found only as a word of its own.
SMALLEST = 10_000  # A smaller number, too, is withheld only under its own key.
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
        self._finders: list[Finder] = []  # One for the `_known` texts, and one for any since.

    def learn(self, rows: Sequence[Row], values: Values) -> _Thread:
        thread = _Thread(self.keys, rows, values)
        self._new |= thread.texts() - self._known
        return thread

    def stand_ins(self, rows: Sequence[Row], values: Values) -> dict[str, StandIn]:
        thread = self.learn(rows, values)  # The thread may have grown since it was learnt.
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


class _Thread(Walker):
    """Walks one thread's values: first to learn their personal texts, and then to cover them."""

    mark = WITHHELD

    def __init__(self, keys: frozenset[str], rows: Sequence[Row], values: Values) -> None:
        self.keys, self.rows, self.values = keys, rows, values
        self.bodies = WholeTexts(values.bodies, values.erased)
        self.cover: Callable[[str], str] = str
        self.found: set[str] = set()
        self.marked: dict[str, str] = {}
        """The values that are `secret` or `personal` as a whole, with that word."""

    @cached_property
    def surveyed(self) -> Scrubber:
        """The thread as an erasure sees it, so that an export withholds all that one would take."""
        scrubber = Scrubber(self.bodies, self.values.erased, self.keys)
        scrubber.survey(uses(self.rows, self.keys))
        return scrubber

    def _use(self, name: str) -> Use:
        return self.surveyed.uses.get(name, Use(Role.DATA))

    def texts(self) -> set[str]:
        """The secret and personal texts of this thread."""
        bodies = self.values.bodies
        for owner, text in (*(("", row.body) for row in self.rows), *bodies.items()):
            if '{"$secret":' in text or (self.keys and '{"$personal":' in text):
                personal = self.keys and self._use(owner).role != Role.SCHEMA
                for tag, name in REFERENCE.findall(text):
                    wanted = tag == "secret" or (tag == "personal" and personal)
                    if wanted and (name := self.values.legible.left_of(name) or name) in bodies:
                        self.marked[name] = max(tag, self.marked.get(name, tag))
        for name in self.marked:
            content = self.values.legible.read({"$ref": name})
            self._note(content[1] if self._use(name).role == Role.FIELD else content)
        if self.keys:
            self._find_unmarked()
        return self.found

    def _find_unmarked(self) -> None:
        """What was written before a policy named its key is personal too."""
        texts = (text.strip() for field in self.surveyed.fields for text in field)
        self.found.update(filter(is_searchable, texts))
        for name, body in self.bodies.items():
            use = self._use(name)
            if use.role == Role.PERSONAL:
                self.marked.setdefault(name, "personal")
            elif name not in self.marked and (use.personal or may_hold(body, self.keys)):
                self._covered(name, parse_value(name, body))  # This notes the shorter texts too.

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
        self.cover, found = cover, dict[str, StandIn]()
        for name in self.bodies:
            if name not in self.bodies.cut and (stand_in := self._stand_in(name, active)):
                found[name] = stand_in
        # A value that quotes a withheld value's salt is withheld, and then its own salt must go.
        while (active or found) and self._cover_salts(found):
            pass
        if self.bodies.cut and (active or found):
            self._cover_parts(found)
        return found

    def _stand_in(self, name: str, active: bool) -> StandIn | None:
        body = self.bodies[name]
        if name in self.marked or active or '{"$opaque":' in body:
            node = parse_value(name, body)
            if (covered := self._covered(name, node)) != node or name in self.marked:
                return StandIn(self.marked.get(name, "quotes"), orjson.dumps(covered).decode())
        return None

    def _salts_to_cover(self, found: dict[str, StandIn]) -> Callable[[str], set[str]]:
        """A salt stays only if its value is disclosed here."""
        hidden = {self.values.salts[name] for name in found}
        disclosed = set(self.values.salts.values()) - hidden
        return lambda body: (hidden & {*_HEX.findall(body)}) | {*_SALT.findall(body)} - disclosed

    def _cover_salts(self, found: dict[str, StandIn]) -> bool:
        """True if more values are withheld."""
        salts_in, before = self._salts_to_cover(found), len(found)
        for name in (name for name in self.bodies if name not in self.bodies.cut):
            why, body = found.get(name) or ("quotes", self.bodies[name])
            if gone := salts_in(body):
                found[name] = StandIn(why, _without(gone, body))
        return len(found) > before

    def _cover_parts(self, found: dict[str, StandIn]) -> None:
        """Texts that are cut can come last, because their own salts are never handed out."""
        salts_in, edits = self._salts_to_cover(found), Edits(self.bodies, WITHHELD)
        for name in self.bodies.cut:
            stand_in = self._stand_in(name, active=True)
            body = stand_in.body if stand_in else self.bodies[name]
            gone = salts_in(body)
            if (gone or stand_in) and not edits.spread(name, _without(gone, body)):
                found[name] = stand_in or StandIn("quotes", _without(gone, body))
        whole = orjson.dumps({"$text": [WITHHELD]}).decode()
        found.update((name, StandIn("quotes", body or whole)) for name, body in edits.parts())

    def _covered(self, name: str, node: Json) -> Json:
        use = self._use(name)
        if use.role == Role.FIELD:
            (section, *path), leaf = node
            # The keys below a personal key are personal too, so the path ends at that key.
            depth = next((n for n, key in enumerate(path, 1) if key in self.keys), None)
            cover = self._withhold if depth or name in self.marked else self.walk
            return [[section, *self.path(path[:depth])], cover(leaf)]
        return WITHHELD if name in self.marked else self.value(node, use)

    def _withhold(self, content: Json) -> str:
        self._note(content)
        return WITHHELD

    def personal(self, node: Json) -> Json:
        if node is None or tag_of(node) in ("$personal", "$drop"):
            return node
        return self._withhold(self.values.legible.read(node))

    def key(self, key: str) -> str:
        return self.cover(key)

    def scalar(self, value: Json) -> Json:
        if type(value) is float or (type(value) is int and abs(value) >= SMALLEST):
            return value if self.cover(str(value)) == str(value) else WITHHELD
        return self.cover(value) if type(value) is str else value

    def tagged(self, tag: str, inner: Json, role: Role) -> Json:
        if tag in ("$opaque", "$bytes"):
            text = _decoded(inner[1] if tag == "$opaque" else inner)
            # Nothing inside a pickle is marked as personal or secret, so it may hold either.
            unknown = tag == "$opaque" and (self.keys or "Secret" in text)
            changes = unknown or self.cover(self.within(text, role)) != text
            return WITHHELD if changes else {tag: inner}
        return {tag: inner if tag in (*REFERENCES, "$drop") else self.walk(inner, role)}


def _without(salts: set[str], body: str) -> str:
    covered = _HEX.sub(lambda token: WITHHELD if token[0] in salts else token[0], body)
    return orjson.dumps(json.loads(covered, object_pairs_hook=distinct)).decode()


def _decoded(data: str) -> str:
    return b64decode(data).decode(errors="replace")
