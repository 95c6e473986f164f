"""The classes in an action, which its JSON does not show.

`Refund(amount=5)` and `Charge(amount=5)` are signed alike, so a request's row notes which one was
asked for. Only one class in another's place is a change: a checkpoint can turn a class into plain
data, and plain data inside a model into a class.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from enum import Enum
from typing import Any

from pydantic import BaseModel, RootModel

from langgraph_evidence.approval import exact
from langgraph_evidence.approval.action import members_of, set_order, to_json, with_signed_text
from langgraph_evidence.errors import GateError
from langgraph_evidence.record.canonical import Json

Classes = Mapping[str, Sequence[int]]
"""By a class's name, the numbers of the nodes that are of that class."""


def classes_in(action: object) -> Classes:
    """`action` is one that `to_json` accepts."""
    found = defaultdict(list)
    for number, name in enumerate(_names(action)):
        if name:
            found[name].append(number)
    return dict(found)


def classes_as_signed(action: object, signed: Json) -> Classes:
    """`classes_in` the action, once each former set has its members in the signed order."""
    with suppress(GateError):  # Then a guarded function does not run either.
        action = with_signed_text(action, exact.original(signed))
    return classes_in(action)


def swapped(asked: Json, now: Classes) -> str | None:
    """Which class has taken another's place, in two actions of equal JSON."""
    try:
        before = {number: name for name, numbers in (asked or {}).items() for number in numbers}
    except (AttributeError, TypeError):
        return "the request's classes cannot be read"
    pairs = ((before.get(n, name), name) for name, numbers in now.items() for n in numbers)
    return next((f"class {old} became {new}" for old, new in pairs if old != new), None)


def _names(value: Any) -> Iterator[str]:
    """Each node's class, or "" for plain data. Parents come first, and keys and sets are sorted."""
    own = []
    while isinstance(value, Enum | RootModel):
        own.append(type(value).__name__)
        value = value.value if isinstance(value, Enum) else value.root
    members = members_of(value)
    named = isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))
    if named or (members is not None and isinstance(value, tuple)):
        own.append(type(value).__name__)
    yield "/".join(own)
    children: Any = ()
    if isinstance(value, list | tuple | deque):
        children = value
    elif members is not None:
        pairs = sorted(members, key=lambda pair: _key_order(pair[0]))
        children = [part for pair in pairs for part in pair]  # A key can be an enum's member.
    elif isinstance(value, Set):
        children = sorted(value, key=lambda item: (set_order(to_json(item)), [*_names(item)]))
    for child in children:
        yield from _names(child)


def _key_order(key: object) -> str:
    return key if type(key) is str else str(exact.original(to_json(key)))
