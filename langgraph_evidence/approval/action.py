"""Turning what a gate is given into plain JSON that a person can read and sign.

The result is the same in another process and, with the help of `exact`, after a trip through a
checkpoint. Whatever would hide a field, or could not be signed exactly, is refused with its path.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from inspect import ismemberdescriptor
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from types import MappingProxyType
from typing import Any, NoReturn
from uuid import UUID

from pydantic import AnyUrl, BaseModel, RootModel, Secret, SecretBytes, SecretStr, TypeAdapter

from langgraph_evidence.approval import exact
from langgraph_evidence.approval.request import Path, walk
from langgraph_evidence.approval.show import label
from langgraph_evidence.errors import GateError
from langgraph_evidence.record.canonical import ERASED, SAFE_INTEGER, Json, canonical

MAX_DEPTH = 32
MAX_LEAVES = 10_000
MAX_BYTES = 1_000_000  # Keys and text, as UTF-8.
MAX_EXPONENT = 1_000  # A decimal or a large integer is written out in full.

_NAMES = (UUID, PurePath, AnyUrl, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
_SCALARS = (str, int, float, Decimal, date, time, timedelta, UUID, PurePath)
_BUILT_IN = (*_SCALARS, list, tuple, deque, set, frozenset, dict)
_MAPPINGS = (ChainMap, Counter, MappingProxyType, OrderedDict, UserDict)
_UNREADABLE = (bytes, bytearray, memoryview, Secret, SecretStr, SecretBytes)
_DURATION = TypeAdapter(timedelta)


def to_json(value: object, where: str = "action") -> Json:
    """A fresh copy of `value` as plain JSON. `where` starts the path in a `GateError`."""
    return _Copier(where).copy(value, ())


def members_of(value: object) -> Iterable[tuple[object, object]] | None:
    """The keys and values of whatever `to_json` turns into an object."""
    return _Copier("action").members(value, ())


class _Copier:
    """Counts as it goes, so that it stops at a limit however large the input is."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.leaves = 0
        self.size = 0
        self.open: set[int] = set()

    def refuse(self, path: Path, problem: str) -> NoReturn:
        raise GateError(f"{label((*self.where.split('.'), *path))} {problem}")

    def copy(self, value: object, path: Path) -> Json:
        while isinstance(value, Enum | RootModel):
            if isinstance(value, RootModel) and len(list(self.members(value, path) or ())) > 1:
                self.refuse(path, "has an attribute beside its root; use a model with fields")
            value = value.value if isinstance(value, Enum) else value.root
        if isinstance(value, _BUILT_IN) and self.where.startswith("action"):
            self.check_subclass(value, path)
        members = self.members(value, path)
        if members is None and not isinstance(value, list | tuple | deque | Set):
            self.count_leaf()
            return self.scalar(value, path)
        if id(value) in self.open:
            self.refuse(path, "contains itself; pass data without cycles")
        if len(path) >= MAX_DEPTH:
            self.refuse(path, f"is nested deeper than {MAX_DEPTH} levels; flatten it")
        self.open.add(id(value))
        result = self.array(value, path) if members is None else self.mapping(members, path)
        self.open.remove(id(value))
        if not result:
            self.count_leaf()
        return exact.Named(result) if members is not None and isinstance(value, tuple) else result

    def check_subclass(self, value: Any, path: Path) -> None:
        """A list, a number and their like are signed as such, so nothing may stand beside that."""
        if type(value) in (str, int, float, bool, list, dict):
            return
        if dataclasses.is_dataclass(value):
            self.refuse(path, "is a dataclass and a built-in type at once; pass one or the other")
        for name, item in _attributes(value).items():
            is_item = isinstance(value, dict) and name in value and value[name] is item
            if not (str(name).startswith("_") or is_item) and is_data(item):
                self.refuse((*path, name), "is an attribute of a built-in type; use a dataclass")

    def members(self, value: Any, path: Path) -> Iterable[tuple[object, object]] | None:
        """The keys and values of whatever becomes an object. No custom serializer is asked."""
        if isinstance(value, Mapping):
            return value.items()
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return zip(value._fields, value, strict=True)
        if isinstance(value, BaseModel):
            names, extra = list(type(value).model_fields), value.model_extra or {}
        elif dataclasses.is_dataclass(type(value)):
            names, extra = [field.name for field in dataclasses.fields(value)], {}
        else:
            return None
        for name, field in getattr(type(value), "__pydantic_fields__", {}).items():
            if field.exclude or getattr(field, "exclude_if", None):
                self.refuse((*path, name), "is an excluded field; pass an object without it")
        present = [(name, getattr(value, name)) for name in names if hasattr(value, name)]
        if not self.where.startswith("action"):  # Context is only shown, and nothing acts on it.
            return [*present, *extra.items()]
        return [*present, *extra.items(), *self.undeclared(value, names, path)]

    def undeclared(self, value: Any, fields: list[str], path: Path) -> Iterator[tuple[str, object]]:
        """Data that an object holds beside its fields, such as a stored `InitVar`.

        What is not data, such as a client or a lock, is left out like an injected argument.
        """
        kind = type(value)
        for name, item in _attributes(value).items():
            derived = isinstance(getattr(kind, name, None), cached_property)
            if name in fields or name.startswith("__") or derived or not is_data(item):
                continue
            if not name.startswith("_"):
                yield name, item
            elif item != _default(value, name):
                self.refuse((*path, name), "is private, so an approver cannot see it; use a field")

    def mapping(self, members: Iterable[tuple[object, object]], path: Path) -> Json:
        result = {}
        for key, item in members:
            name = self.scalar(key.value if isinstance(key, Enum) else key, path, "has a key that ")
            if not isinstance(name, str) and type(name) is not int:
                self.refuse(path, f"has a key of type {type(key).__name__}; use text keys")
            name = name if isinstance(name, exact.Spelled) else str(name)
            if name in result:
                self.refuse((*path, name), "stands twice once keys are text; use text keys")
            result[name] = self.copy(item, (*path, name))
        return result

    def array(self, items: Any, path: Path) -> Json:
        result = [self.copy(item, (*path, index)) for index, item in enumerate(items)]
        return exact.Unordered(sorted(result, key=set_order)) if isinstance(items, Set) else result

    def scalar(self, value: object, path: Path, subject: str = "") -> Json:
        try:
            result = _scalar(value)
        except ValueError as error:
            self.refuse(path, f"{subject}{error}")
        if isinstance(result, str):
            if exact.HALF.search(result, 0, MAX_BYTES + 1):
                result = exact.Spelled.of(result[: MAX_BYTES + 1])
            self.size += len(result[: MAX_BYTES + 1].encode())
            if self.size > MAX_BYTES:
                self.refuse((), f"holds over {MAX_BYTES:,} bytes of text; pass a digest or an id")
            if self.where == "action" and ERASED in result:
                self.refuse(path, f"{subject}holds {ERASED}: its data was erased; supply it again")
        return result

    def count_leaf(self) -> None:
        self.leaves += 1
        if self.leaves > MAX_LEAVES:
            self.refuse((), f"has over {MAX_LEAVES:,} fields; pass what a person can read")


def _attributes(value: object) -> dict[str, object]:
    """What an object holds in its dictionary and its slots, apart from a built-in type's own."""
    bases = (base for base in type(value).__mro__ if base not in _BUILT_IN)
    slots = [name for base in bases for name in vars(base) if _is_slot(base, name)]
    held = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return held | getattr(value, "__dict__", {}) | (held.get("__pydantic_private__") or {})


def _is_slot(base: type, name: str) -> bool:
    return "__slots__" in vars(base) and ismemberdescriptor(vars(base)[name])


def is_data(value: object) -> bool:
    plain = (*_SCALARS, Enum, *_NAMES, *_UNREADABLE)
    containers = (Mapping, list, tuple, deque, Set, BaseModel)
    return value is None or isinstance(value, plain + containers) or dataclasses.is_dataclass(value)


def _default(value: object, name: str) -> object:
    """What a new object has under a private name."""
    if (declared := getattr(type(value), "__private_attributes__", {}).get(name)) is None:
        return getattr(type(value), name, None)
    if getattr(declared, "default_factory_takes_validated_data", False):
        return declared.default_factory(_attributes(value))
    return declared.default_factory() if declared.default_factory else declared.default


def _scalar(value: object) -> Json:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # The text itself, whatever a subclass prints.
    if isinstance(value, int | float):
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("is not a finite number")
        if isinstance(value, int) and abs(value) > SAFE_INTEGER:
            if abs(value) >= 10**MAX_EXPONENT:
                raise ValueError(f"has over {MAX_EXPONENT:,} digits; pass a digest or an id")
            return exact.Integer(int(value))
        if abs(value) > SAFE_INTEGER:
            raise ValueError("is too large for a float to hold exactly; pass an integer or text")
        return int(value) if isinstance(value, int) else float(value) + 0.0  # -0.0 is signed as 0.
    if isinstance(value, Decimal):
        if not value.is_finite() or abs(value.adjusted()) > MAX_EXPONENT:
            raise ValueError(f"is not a finite decimal with an exponent within {MAX_EXPONENT:,}")
        return format(value, "f")
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return _DURATION.dump_python(value, mode="json")
    if isinstance(value, _NAMES):
        return str(value)
    if isinstance(value, Secret | SecretStr | SecretBytes):
        raise ValueError("is a secret, which an approver cannot see; look it up after the gate")
    if isinstance(value, bytes | bytearray | memoryview):
        raise ValueError("is bytes, which an approver cannot read; pass text or a digest")
    raise ValueError(f"is of type {type(value).__name__}; pass JSON, a model or a dataclass")


def set_order(item: Json) -> tuple[float, str]:
    """Numbers by size, then all else by its signed form."""
    return (item if type(item) in (int, float) else math.inf, canonical(item))


def with_signed_text(value: Any, signed: Json) -> Any:
    """`value` with the half characters and the order that a checkpoint took, as `signed` has them.

    `signed` is a decision's action. Only what changes is copied. No signature covers the marks that
    let `value` differ from it, so what cannot be put back is refused.
    """
    shown, now = to_json(signed), to_json(value)
    if exact.reads_as(shown, now) and [*walk(now)] == [*walk(exact.in_order(shown, now))]:
        return value
    texts = [leaf for _, leaf in walk(signed) if isinstance(leaf, str)]
    # A set's members have no place to be looked up by, so those are found by how they now read.
    lost = {exact.checkpointed(text): text for text in texts} | {text: text for text in texts}

    def mend(value: Any, there: Json) -> Any:
        if type(value) is str:
            fits = isinstance(there, str) and value in (there, exact.checkpointed(there))
            text = there if fits else lost.get(value, value)
            return value if text == value else text
        if isinstance(value, RootModel):
            return value.model_copy(update={"root": mend(value.root, there)})
        members = members_of(value)
        if members is None and not isinstance(value, list | tuple | deque | Set):
            return value
        old = dict(enumerate(value) if members is None else members)
        if members is not None and isinstance(there, dict):
            names = exact.original(to_json(dict.fromkeys(old)))
            new = dict(zip(old, map(mend, old.values(), map(there.get, names)), strict=True))
            if isinstance(value, Mapping) and [*names] != [*there] and {*names} == {*there}:
                own = dict(zip(names, old, strict=True))
                return rebuilt(value, {own[name]: new[own[name]] for name in there})
        elif isinstance(value, list | tuple | deque) and isinstance(there, list | dict):
            new = dict(zip(old, arranged(value, there), strict=False))
        else:
            new = {key: mend(item, None) for key, item in old.items()}
        return value if all(new.get(key) is old[key] for key in old) else rebuilt(value, new)

    def arranged(items: Iterable[Any], there: Json) -> Iterator[Any]:
        left = defaultdict(list)
        for item in items:
            left[exact.contents(to_json(item))].append(item)
        for member in there.values() if isinstance(there, dict) else there:
            alike = left[exact.contents(wanted := to_json(member))]
            for n, item in enumerate(alike):
                if exact.reads_as(wanted, to_json(mended := mend(item, member))):
                    del alike[n]
                    yield mended
                    break

    if not exact.reads_as(shown, to_json(result := mend(value, signed))):
        raise GateError(
            "the arguments cannot be put back as they were signed, so the action did not run; "
            "pass lists in place of sets"
        )
    return result


def rebuilt(value: Any, members: dict[Any, Any]) -> Any:
    if type(value) is defaultdict:
        return defaultdict(value.default_factory, members)
    if isinstance(value, Mapping):  # Nothing says what another class's constructor would do.
        kind: Any = type(value)
        return kind(members) if kind in _MAPPINGS else members
    if isinstance(value, BaseModel):
        return value.model_copy(update=members)
    if dataclasses.is_dataclass(type(value)):
        changed = copy.copy(value)
        for name, item in members.items():
            object.__setattr__(changed, name, item)  # It may be frozen.
        return changed
    return getattr(value, "_make", type(value))(members.values())
