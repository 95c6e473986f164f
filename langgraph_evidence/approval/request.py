"""The request: what an approver sees and signs for.

Its header holds no user content. Everything else is cut into fields, one per leaf, and each field
is hashed with its path under a salt of its own. The digest covers the header and those hashes, so
one field can be erased for good while the others stay provable.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import rfc8785
from pydantic import (
    BaseModel,
    Field,
    SerializerFunctionWrapHandler,
    StrictBool,
    StrictInt,
    StrictStr,
    ValidationError,
    model_serializer,
)

from langgraph_evidence.approval.rule import Match, without_defaults
from langgraph_evidence.errors import EvidenceError, GateError
from langgraph_evidence.record.canonical import (
    ERASED,
    Json,
    canonical,
    later,
    new_id,
    salted,
    sha256,
)
from langgraph_evidence.record.unproven import Unproven, separate, wholly

PAYLOAD_TYPE = "gated_approval"
SECTIONS = ("action", "context", "alternatives", "asked_by", "history")
MAX_FIELD_BYTES = 8_000_000  # All fields with their paths; long keys above many leaves add up.
MAX_PATH = 64

Path = tuple[str | int, ...]
Scope = Mapping[str, StrictStr | StrictBool | StrictInt]
Hex32 = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class Deadline(NamedTuple):
    time: str | None
    denies: bool
    """Whether the action is then denied, and not asked for again."""


class Header(BaseModel, frozen=True, extra="forbid"):
    """The part of a request that stands in its row."""

    v: Literal[1] = 1
    id: Hex32
    log: Hex32
    thread: str
    name: str
    rule: Match
    created: str
    expires: str | None
    head: str
    """The hash of the thread's newest row: a signature also pins what led to the request."""
    scope: Scope | None = None
    """Whose request it is, such as a tenant's. It outlives an erasure, as the thread's id does."""
    corrects: str | None = None
    """If an approver has corrected the action, the digest that the request had before."""

    @model_serializer(mode="wrap")
    def _signed_form(self, dump: SerializerFunctionWrapHandler) -> Json:
        return without_defaults(dump(self), scope=None, corrects=None)

    def digest(self, fields: Iterable[str]) -> str:
        return sha256(canonical({**self.model_dump(mode="json"), "fields": sorted(fields)}))

    def deadline(self, also: Match | None = None) -> Deadline:
        """`also` is the rule of a corrected action, which may allow less time."""
        end = later(self.created, also.expires) if also and also.expires else None
        if also and end and end < (self.expires or "~"):
            return Deadline(end, also.on_expiry == "deny")
        return Deadline(self.expires, self.rule.on_expiry == "deny")


@dataclass(frozen=True)
class Leaf:
    """One field: a scalar or an empty container, and where it stands."""

    path: Path
    value: Json
    salt: str

    @cached_property
    def body(self) -> str:
        return canonical([list(self.path), self.value])

    @property
    def digest(self) -> str:
        return salted(self.salt, self.body)


@dataclass(frozen=True)
class Request:
    header: Header
    sections: Mapping[str, Json]
    salts: Mapping[str, str]
    """By the JSON Pointer of each field. An erased field has none."""

    @classmethod
    def new(cls, header: Header, sections: Mapping[str, Json]) -> Request:
        return cls(header, sections, {pointer(path): new_id() for path, _ in walk(sections)})

    @classmethod
    def from_payload(cls, payload: Json) -> Request:
        """Read an interrupt payload. Its `digest` is not read: `digest` here is recomputed."""
        if not is_payload(payload):
            raise EvidenceError(
                'this is not an approval request; pass the interrupt\'s value, with "type": '
                f'"{PAYLOAD_TYPE}"'
            )
        try:
            shown = dict(payload["request"])
            sections = {name: shown.pop(name) for name in SECTIONS}
            return cls(Header.model_validate(shown), sections, dict(payload["salts"]))
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{dotted(first['loc'])}: {first['msg']}"
        except KeyError as error:
            cause = f"{error} is missing"
        except (TypeError, ValueError):
            cause = "'request' and 'salts' must be objects"
        raise EvidenceError(f"the request is damaged ({cause}); ask for it again")

    @property
    def id(self) -> str:
        return self.header.id

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        """Every field with its salt. Raises unless all of them are disclosed."""
        found, size = [], 0
        for path, value in walk(self.sections):
            salt = self.salts.get(pointer(path))
            if not isinstance(salt, str) or len(salt) != 32:
                raise EvidenceError(
                    f"{dotted(path)} is not disclosed (erased, or its salt is missing), so it is "
                    "unproven; a request can only be signed whole"
                )
            found.append(leaf := Leaf(path, value, salt))
            try:
                size += len(leaf.body)
            except rfc8785.CanonicalizationError as error:
                raise EvidenceError(f"{dotted(path)} cannot be signed: {error}") from None
            if size > MAX_FIELD_BYTES:
                raise GateError(f"the request's fields exceed {MAX_FIELD_BYTES:,} characters")
        if len(found) != len(self.salts):
            raise EvidenceError("the request has a salt for a field that it does not disclose")
        return tuple(found)

    @cached_property
    def digest(self) -> str:
        return self.header.digest(leaf.digest for leaf in self.leaves)

    def document(self) -> dict[str, Json]:
        return {**self.header.model_dump(mode="json"), **self.sections}

    @cached_property
    def marked(self) -> Mapping[str, Json]:
        """The sections to show. A leaf without a salt is not a signed field, and is `Unproven`."""
        leaves = [(path, leaf, pointer(path) in self.salts) for path, leaf in walk(self.sections)]
        if all(signed for _, _, signed in leaves):
            return self.sections
        return assemble((path, leaf if signed else Unproven(leaf)) for path, leaf, signed in leaves)

    @property
    def unproven(self) -> list[str]:
        """The paths of those leaves in a payload."""
        if self.marked is self.sections:
            return []
        return list(separate({"request": self.marked})["unproven"])


def is_payload(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") == PAYLOAD_TYPE


def walk(value: Json, path: Path = ()) -> Iterator[tuple[Path, Json]]:
    """The leaves of a document, in its own order."""
    if len(path) > MAX_PATH:
        raise EvidenceError(f"{dotted(path[:4])}... is nested deeper than {MAX_PATH} levels")
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*path, key))
    else:
        yield path, value


def is_field(body: Json, fields: int) -> bool:
    """Whether this is `[path, leaf]`, as a request with so many fields can have."""
    if type(body) is not list or len(body) != 2 or type(path := body[0]) is not list:
        return False
    steps = all(type(key) is str or (type(key) is int and 0 <= key < fields) for key in path)
    leaf = not (isinstance(body[1], dict | list) and body[1])
    return steps and leaf and 0 < len(path) <= MAX_PATH and path[0] in SECTIONS


def fitting(proven: Iterable[Path], others: Sequence[Json], fields: int) -> list[bool]:
    """Which of `others` are fields that hide neither a proven one nor one before them."""

    def steps(path: Sequence[str | int]) -> Iterator[tuple[Path, type]]:
        """Each start of a path, and whether an object, an array or the leaf stands there."""
        return ((tuple(path[:end]), type(key)) for end, key in enumerate([*path, None]))

    shape, fits = dict(step for path in proven if others for step in steps(path)), []
    for body in others:
        free = is_field(body, fields) and tuple(body[0]) not in shape
        fits.append(free and all(shape.get(start, kind) is kind for start, kind in steps(body[0])))
        shape.update(steps(body[0]) if fits[-1] else ())
    return fits


def assemble(leaves: Iterable[tuple[Path, Json]]) -> dict[str, Json]:
    """The sections that these leaves came from. What none of them covers shows as erased."""
    root: dict[str | int, Json] = {}
    for path, value in leaves:
        parent = root
        for key in path[:-1]:
            if not isinstance(parent.get(key), _Branch):
                parent[key] = _Branch()
            parent = parent[key]
        parent[path[-1]] = value
    return {name: _grow(root.get(name, ERASED)) for name in SECTIONS}


class _Branch(dict[str | int, Json]):
    """An object or, where its keys are numbers, an array."""


def _grow(node: Json) -> Json:
    if not isinstance(node, _Branch):
        return node
    if indexes := [key for key in node if isinstance(key, int)]:
        items = {index: _grow(node[index]) for index in indexes}
        # A key counts as unproven only if all beneath it is, and so must the gaps be.
        gap = Unproven(ERASED) if wholly(items) else ERASED
        return [items.get(index, gap) for index in range(max(indexes) + 1)]
    return {key: _grow(item) for key, item in node.items()}


def pointer(path: Path) -> str:
    """RFC 6901."""
    return "".join(["/" + str(key).replace("~", "~0").replace("/", "~1") for key in path])


def dotted(path: Path) -> str:
    """A path for a message: `action.items[0].price`. To display a field, use `show.label`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")
