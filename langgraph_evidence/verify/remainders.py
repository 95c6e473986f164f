"""Checking remainders: the values that an erasure puts in the place of those that it removes.

No signature covers a remainder, so it must show a visible mark, and must not pose as another field.
"""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Container, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import orjson

from langgraph_evidence.approval.request import SECTIONS, Path, assemble, fitting, walk
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import REFERENCES, Legible, parse_value, references, tag_of
from langgraph_evidence.record.state import NewMap
from langgraph_evidence.store.read import Values
from langgraph_evidence.verify.report import MALFORMED, Broken, need

_MARKED = re.compile(r"\[(erased|withheld)]")
_DROPS_MARKED_KEY = re.compile(r'\[erased][^"]*":\{"\$drop":1}')
_MISPLACED = "a field is out of its place, or stands in the place of another field"


def check(
    values: Values, encrypted: Container[str], erased_at: Mapping[str, int], new_map: NewMap
) -> None:
    """Raises `Broken` for the erasure that is at fault."""
    if not erased_at:
        return
    for digest, seq in erased_at.items():
        if digest in values.bodies or digest in encrypted:
            raise Broken(seq, f"value {digest[:12]} is listed as erased, but is still there")
    if circle := _circle(values, new_map):
        last = max(erased_at.get(digest, 0) for digest in circle)
        raise Broken(last, "values refer to each other in a circle")
    reader = _OwnText(values)
    for digest, seq in erased_at.items():
        if (left := values.erased[digest] or "") in values.bodies and not reader.shows_gap(left):
            raise Broken(seq, f"value {left[:12]} replaces another, but marks no gap")


def _circle(values: Values, new_map: NewMap) -> list[str]:
    """Values that lead back to themselves, if there are any. It searches depth first."""

    def onward(digest: str) -> list[str]:
        body = values.bodies.get(digest)
        return references(body) if body else list(filter(None, [values.erased.get(digest)]))

    done = new_map()
    for start in chain(values.erased, values.bodies):
        path = {} if start in done else {start: onward(start)}
        while path:
            if not (todo := path[next(reversed(path))]):
                done[path.popitem()[0]] = None
            elif (digest := todo.pop()) in path:
                return [*path][[*path].index(digest) :]
            elif digest not in done:
                path[digest] = onward(digest)
    return []


class _OwnText(Legible):
    """Shows a value as every reader does, but without the values that it only refers to."""

    def __init__(self, values: Values) -> None:
        super().__init__(values.bodies, values.erased)
        self._whole_text = values.legible

    def shows_gap(self, digest: str) -> bool:
        try:
            node = parse_value(digest, self.bodies[digest])
            if ERASED in orjson.dumps(shown := self.read(node)).decode():
                return True
            # A checkpoint's patch can drop a key that held the text, and then nothing shows it.
            is_checkpoint = tag_of(node) == "$patch" and {"checkpoint", "metadata"} <= {*shown}
            return is_checkpoint and bool(_DROPS_MARKED_KEY.search(orjson.dumps(node).decode()))
        except (EvidenceError, *MALFORMED):
            return False

    def read(self, node: Json) -> Json:
        match tag := tag_of(node):
            case "$patch":
                return self.read(self._patched(node))
            case "$join":
                return [self.read(node[tag][0]), *map(self.read, node[tag][1])]
            case "$cat":
                return self.read(node[tag]) if type(node[tag]) is list else None
            case "$text":
                return [piece for piece in node[tag] if type(piece) is str]
            case "$ext" if type(node[tag][1]) is not list:
                return self._whole_text.read(node)  # Its parts are needed to read the object.
            case "$bytes":
                return b64decode(node[tag]).decode("latin-1")
            case "$opaque":  # Where a length must stay, a short gap is filled with stars.
                return b64decode(node[tag][1]).decode("latin-1").replace("*", ERASED)
        return None if tag in REFERENCES else super().read(node)


class Field(NamedTuple):
    """One field of a request. Unless it is `proven`, its path and leaf could be forged."""

    proven: bool
    erased: bool
    personal: bool
    path: Path = ()
    """Empty if nothing of it can be read."""
    leaf: Json = None


def fields_of(
    row: kinds.Request | kinds.Receipt, values: Values, personal: frozenset[str]
) -> list[Field]:
    """A request's fields. Raises unless those that are left fit one document, in its order."""
    fields = []
    for tag, digest in (item for each in row.leaves for item in each.items()):
        left = values.legible.left_of(digest)
        field = Field(digest in values.bodies, digest in values.erased, tag == "$personal")
        if left is not None and left in values.bodies:
            field = _with_content(field, parse_value(left, values.bodies[left]), personal)
        elif left is not None:  # It is encrypted, and nothing can be said about it.
            field = field._replace(erased=False)
        fields.append(field)
    _check_places(fields)
    return fields


def _with_content(field: Field, body: Json, personal: frozenset[str]) -> Field:
    pair = type(body) is list and len(body) == 2 and type(body[0]) is list and body[0]
    need(pair, "a field holds something besides its path and leaf, such as another field")
    path, leaf = body
    need(not (isinstance(leaf, dict | list) and leaf), "a field is not a leaf")
    if field.erased and not any(_MARKED.search(str(key)) for key in path):
        need(field.personal == any(key in personal for key in map(str, path[1:])), _MISPLACED)
    return Field(field.proven, field.erased, field.personal, tuple(path), leaf)


def _check_places(fields: Sequence[Field]) -> None:
    """Puts each field's number at its path, and reads the numbers back in the document's order."""
    marked = [[[*f.path], None] for f in fields if f.proven and _MARKED.search(str(f.path))]
    # A proven key that looks like a mark is ordinary text, so its path must fit as it is.
    need(all(fitting((), marked, len(fields))), _MISPLACED)
    numbered = []
    for number, (section, *keys) in ((n, f.path) for n, f in enumerate(fields) if f.path):
        steps = (type(key) is str or (type(key) is int and 0 <= key < len(fields)) for key in keys)
        need(section in SECTIONS and all(steps), _MISPLACED)
        # Keys with a gap in them may look alike and yet differ, so each counts as one of its own.
        if gaps := [n for n, key in enumerate(keys) if _MARKED.search(str(key))]:
            keys[gaps[0] :] = [f"{ERASED} {number}"]
        numbered.append(((section, *keys), number))
    read_back, next_number = [], 0
    for _, number in walk(assemble(numbered)):
        if number == ERASED:  # No field fills this item or section, so an erased one stood here.
            next_number += 1
        else:
            need(number >= next_number, _MISPLACED)
            read_back.append(number)
            next_number = number + 1
    need(next_number <= len(fields) and len(read_back) == len(numbered), _MISPLACED)
