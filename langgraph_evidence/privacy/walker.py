"""The one walk through a stored value that erasure and `export --redact` both make.

The walker knows the structure that must survive: tags, references, class names and a checkpoint's
bookkeeping. A subclass says what becomes of the content in between.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

import orjson

from langgraph_evidence.privacy import embedded
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import LISTS, REFERENCE, tag_of
from langgraph_evidence.record.rows import Row
from langgraph_evidence.requests import description

BOOKKEEPING = {"v", "id", "ts", "channel_versions", "versions_seen", "updated_channels"}
# Objects of these modules cannot be made from a text with a gap in it.
INDIVISIBLE = ("datetime", "decimal", "uuid", "ipaddress", "zoneinfo", "re")


class Role(IntEnum):
    """What a value is. Only whatever refers to it can tell. Of several roles, the highest wins."""

    SCHEMA = 0  # A tool's description, where a personal key only names a parameter.
    DATA = 1
    PAIRS = 2  # The keys and items of a long map.
    SECRET = 3
    PERSONAL = 4
    WRITES = 5
    FIELD = 6  # A request's field: a path and a leaf.
    CHECKPOINT = 7


class Use(NamedTuple):
    role: Role
    personal: tuple[int, ...] = ()
    """The personal positions in a list of writes, or 1 for the leaf of a personal field."""


def uses(rows: Iterable[Row], keys: frozenset[str]) -> Iterator[tuple[str, Use]]:
    """Each value that the rows refer to directly. `keys` are the personal keys."""
    for row in rows:
        for name, part in row.fields.items():
            is_fields = isinstance(row, kinds.Request | kinds.Receipt) and name == "fields"
            if is_fields or type(part) is dict:
                for tag, digest in REFERENCE.findall(orjson.dumps(part).decode()):
                    field = Use(Role.FIELD, (1,) if tag == "personal" else ())
                    yield digest, field if is_fields else _use(row, name, keys)


def _use(row: Row, name: str, keys: frozenset[str]) -> Use:
    match row, name:
        case kinds.TaskWrites(writes=writes), "data":
            return Use(Role.WRITES, tuple(n for n, (_, to) in enumerate(writes) if to in keys))
        case kinds.Checkpoint(), "data":
            return Use(Role.CHECKPOINT)
        case kinds.Model(), "tools" | "params":
            return Use(Role.SCHEMA)
    return Use(Role.DATA)


def numbered(stem: str, taken: Container[str], count: Counter[str]) -> str:
    """`stem` or, if that is taken, `stem 2` and so on: keys must still differ once redacted."""
    key = stem
    while key in taken:
        count[stem] += 1
        key = f"{stem} {count[stem] + 1}"
    return key


def distinct(pairs: Iterable[tuple[str, Json]]) -> dict[str, Json]:
    """An object in which each member stays, even if its key has come to read like another."""
    found, count = dict[str, Json](), Counter[str]()
    for key, item in pairs:
        found[numbered(key, found, count)] = item
    return found


class Walker(ABC):
    """Each method returns a redacted copy of its node. References are never followed."""

    keys: frozenset[str]
    """The personal keys."""
    mark: str
    """Stands in the place of what is removed."""

    @abstractmethod
    def key(self, key: str) -> str: ...

    @abstractmethod
    def scalar(self, value: Json) -> Json: ...

    @abstractmethod
    def personal(self, node: Json) -> Json:
        """What stands under a personal key."""

    @abstractmethod
    def tagged(self, tag: str, inner: Json, role: Role) -> Json:
        """A reference, bytes, or any other tag that `walk` does not take apart itself."""

    def value(self, node: Json, use: Use) -> Json:
        """A whole value, as whatever refers to it uses it."""
        if use.role == Role.WRITES and type(node) is list:
            positions = set(use.personal)
            return [
                self.personal(item) if at in positions else self.walk(item)
                for at, item in enumerate(node)
            ]
        return self.checkpoint(node) if use.role == Role.CHECKPOINT else self.walk(node, use.role)

    def walk(self, node: Json, role: Role = Role.DATA) -> Json:
        if type(node) is list and role == Role.PAIRS:
            return [self.pair(*item) if type(item) is list else item for item in node]
        if type(node) is list:
            return [self.walk(item, role) for item in node]
        if type(node) is str:
            node = self.within(node, role)
        if type(node) is not dict:
            return node if node is None else self.scalar(node)
        if (tag := tag_of(node)) is None:
            return distinct((self.key(k), self.under(k, v, role)) for k, v in node.items())
        inner = node[tag]
        if tag == "$map" and type(inner) is list and all(type(pair) is list for pair in inner):
            return {tag: [self.pair(key, item, role) for key, item in inner]}
        if tag == "$map":
            return {tag: self.walk(inner, Role.PAIRS if role == Role.DATA else role)}
        if tag in (*LISTS, "$text") and type(inner) is list:
            return {tag: [self.walk(part, role) for part in inner]}
        # LangGraph packs most objects as module, class and arguments, under the codes 0 to 5.
        if tag == "$ext" and inner[0] <= 5 and type(inner[1]) is list and len(inner[1]) >= 3:
            return self.instance(inner[0], inner[1], role)
        return self.tagged(tag, inner, role)

    def within(self, text: str, role: Role) -> str:
        """The personal fields that a text spells out."""
        if role != Role.DATA:
            return text
        text = description.cover(text, self.keys, self.personal)
        return embedded.cover(text, self.keys, self.personal, self.mark)

    def under(self, key: Json, node: Json, role: Role = Role.DATA) -> Json:
        return self.personal(node) if self.is_personal(key, role) else self.walk(node, role)

    def is_personal(self, key: Json, role: Role) -> bool:
        return role == Role.DATA and type(key) is str and key in self.keys

    def pair(self, key: Json, item: Json, role: Role = Role.DATA) -> Json:
        return [self.key(key) if type(key) is str else self.walk(key), self.under(key, item, role)]

    def instance(self, code: int, parts: list[Json], role: Role) -> Json:
        """Only the arguments are content. Readers would not even show a mark in the other parts."""
        module, name, arguments, *method = parts
        if module in INDIVISIBLE:
            forms = [*_spelt(name, arguments), arguments]
            return {"$ext": [code, parts]} if self.walk(forms, role) == forms else self.mark
        return {"$ext": [code, [module, name, self.walk(arguments, role), *method]]}

    def path(self, steps: Iterable[Json]) -> list[Json]:
        return [self.key(step) if type(step) is str else step for step in steps]

    def checkpoint(self, node: Json) -> Json:
        """A whole checkpoint, or a patch to an earlier one."""
        if tag_of(node) == "$patch":
            base, changes = node["$patch"]
            return {"$patch": [self.walk(base, Role.CHECKPOINT), self.level(changes, self._part)]}
        return self.level(node, self._part)

    def level(
        self, node: Json, member: Callable[[str, Json], Json], key: Callable[[str], str] = str
    ) -> Json:
        """One level of a checkpoint. Its keys are not content, so by default they stay."""
        if (tag := tag_of(node)) == "$edit":
            return {tag: self.level(node[tag], member, key)}
        if tag or type(node) is not dict:
            return self.walk(node)
        return {key(name): member(name, item) for name, item in node.items()}

    def _part(self, part: str, node: Json) -> Json:
        if part == "metadata":
            return self.metadata(node)
        return self.level(node, self._blob if part == "blobs" else self.envelope)

    def metadata(self, node: Json) -> Json:
        return self.walk(node)

    def envelope(self, key: str, node: Json) -> Json:
        """A member of LangGraph's own checkpoint object."""
        if key == "channel_values":
            return self.level(node, self.under)
        return node if key in BOOKKEEPING else self.under(key, node)

    def _blob(self, channel: str, node: Json) -> Json:
        if type(node) is list:  # Its version and its value.
            return [node[0], self.under(channel, node[1])]
        return self.under(channel, node)


def _spelt(name: str, stored: Json) -> list[str]:
    """How people write an object that is stored in another way."""
    if name == "date" and type(stored) is list and len(stored) == 3:
        return ["{:04}-{:02}-{:02}".format(*stored)]
    if name == "UUID" and type(stored) is str:
        return ["-".join((stored[:8], stored[8:12], stored[12:16], stored[16:20], stored[20:]))]
    return []
