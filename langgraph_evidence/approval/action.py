"""Turning what a gate is given into plain JSON that a person can read and sign.

The result is the same after a trip through a checkpoint and in another process. Whatever would
hide a field, or could not be signed exactly, is refused with its path.
"""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any, NoReturn
from uuid import UUID

from pydantic import AnyUrl, BaseModel, RootModel, Secret, SecretBytes, SecretStr, TypeAdapter

from langgraph_evidence.approval.request import Path
from langgraph_evidence.approval.show import label
from langgraph_evidence.errors import GateError
from langgraph_evidence.record.canonical import ERASED, SAFE_INTEGER, Json, canonical

MAX_DEPTH = 32
MAX_LEAVES = 10_000
MAX_BYTES = 1_000_000  # Keys and text, as UTF-8.
MAX_EXPONENT = 1_000  # A decimal is written out in full.

_NAMES = (UUID, PurePath, AnyUrl, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
_DURATION = TypeAdapter(timedelta)


def plain(value: object, where: str = "action") -> Json:
    """A fresh copy of `value` as plain JSON. `where` starts the path in a `GateError`."""
    return _Copier(where).copy(value, ())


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
            value = value.value if isinstance(value, Enum) else value.root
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
        return result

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
        return [*present, *extra.items()]

    def mapping(self, members: Iterable[tuple[object, object]], path: Path) -> Json:
        result = {}
        for key, item in members:
            name = self.scalar(key.value if isinstance(key, Enum) else key, path, "has a key that ")
            if type(name) not in (str, int):
                self.refuse(path, f"has a key of type {type(key).__name__}; use text keys")
            name = str(name)
            if name in result:
                self.refuse((*path, name), "stands twice once keys are text; use text keys")
            result[name] = self.copy(item, (*path, name))
        return result

    def array(self, items: Any, path: Path) -> Json:
        result = [self.copy(item, (*path, index)) for index, item in enumerate(items)]
        return sorted(result, key=_set_order) if isinstance(items, Set) else result

    def scalar(self, value: object, path: Path, subject: str = "") -> Json:
        try:
            result = _scalar(value)
        except ValueError as error:
            self.refuse(path, f"{subject}{error}")
        if isinstance(result, str):
            try:
                self.size += len(result[: MAX_BYTES + 1].encode())
            except UnicodeEncodeError:
                self.refuse(path, f"{subject}holds a lone surrogate; pass valid Unicode text")
            if self.size > MAX_BYTES:
                self.refuse((), f"holds over {MAX_BYTES:,} bytes of text; pass a digest or an id")
            if self.where == "action" and ERASED in result:
                self.refuse(path, f"{subject}holds {ERASED}: its data was erased; supply it again")
        return result

    def count_leaf(self) -> None:
        self.leaves += 1
        if self.leaves > MAX_LEAVES:
            self.refuse((), f"has over {MAX_LEAVES:,} fields; pass what a person can read")


def _scalar(value: object) -> Json:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # The text itself, whatever a subclass prints.
    if isinstance(value, int | float):
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("is not a finite number")
        if abs(value) > SAFE_INTEGER:
            raise ValueError("is too large for JSON to hold exactly; pass it as a string")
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


def _set_order(item: Json) -> tuple[float, str]:
    """Numbers by size, then all else by its signed form."""
    return (item if type(item) in (int, float) else math.inf, canonical(item))
