"""An action's own objects, with the values that an approver has corrected."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from datetime import date, time, timedelta
from itertools import islice
from typing import Any

from pydantic import AliasChoices, BaseModel, RootModel, TypeAdapter

from langgraph_evidence.approval import exact
from langgraph_evidence.approval.action import members_of, rebuilt, to_json
from langgraph_evidence.approval.conditions import respelt
from langgraph_evidence.approval.correction import differences, name_of
from langgraph_evidence.approval.request import Path, walk
from langgraph_evidence.errors import GateError
from langgraph_evidence.record.canonical import Json, canonical


def with_corrections(value: Any, before: Json, after: Json) -> Any:
    """`value` reads as `before`. Only what changes is made anew, and checked by its own class.

    It raises whatever that class raises.
    """
    if canonical(before) == canonical(after):
        return value
    if isinstance(value, RootModel):
        return type(value)(with_corrections(value.root, before, after))
    if isinstance(value, Set):
        raise ValueError("a member of a set cannot be corrected")
    if (members := members_of(value)) is not None:
        old: dict[Any, Any] = dict(members)
        keys: Any = to_json(dict.fromkeys(old))
    elif isinstance(value, list | tuple | deque):
        old = dict(enumerate(value))
        keys = before if isinstance(before, dict) else old  # A named tuple that lost its names.
    else:
        return _leaf(type(value), after)
    new = {
        own: with_corrections(item, before[key], after[key])
        for (own, item), key in zip(old.items(), keys, strict=True)
    }
    if isinstance(value, BaseModel):
        model = type(value).model_validate({alias(type(value), name): new[name] for name in new})
        # A patch is often sent without the fields that nobody has set.
        unset = {name for name in new if new[name] is old[name]} - value.model_fields_set
        model.model_fields_set.difference_update(unset)
        return model
    if dataclasses.is_dataclass(type(value)):
        return dataclasses.replace(value, **{k: v for k, v in new.items() if v is not old[k]})
    return rebuilt(value, new)


def _leaf(kind: Any, signed: Json) -> Any:
    try:
        if issubclass(kind, date | time | timedelta):
            return TypeAdapter(kind).validate_python(signed)
        return kind(signed)
    except (ArithmeticError, ValueError):
        raise ValueError(f"the new value is no {kind.__name__}, as the old one was") from None


def alias(model: type[BaseModel], name: str) -> str:
    """The key under which the model reads this field."""
    field = model.model_fields.get(name)
    key = field and field.validation_alias
    key = key.choices[0] if isinstance(key, AliasChoices) else key
    return key if isinstance(key, str) else name


def check_signed(value: object, signed: Json) -> None:
    """Raises unless `value` reads exactly as signed: a class or a validator may have altered it."""
    if not exact.reads_as(signed, now := to_json(value)):
        raise altered([*(path for path, _, _ in differences(signed, now)), *_dropped(signed, now)])


def check_kept(given: object, validated: object) -> None:
    """Raises at a change that a validator made. Another type with the same value is none."""
    now = _made_of(signed := to_json(given), validated)
    changed = [path for path, old, new in differences(signed, now) if respelt(old) != respelt(new)]
    if paths := changed + _dropped(signed, now):
        raise altered(paths)


def _made_of(signed: Json, made: Any) -> Json:
    """`made` as JSON. A part that has no such form, like a secret, reads as it was signed."""
    if isinstance(made, Iterator) and isinstance(signed, list):
        made = [*islice(made, len(signed))]  # Pydantic checks an `Iterable` only as it is read.
        if isinstance(signed, exact.Unordered):  # It was read in another order.
            return signed
    with suppress(GateError):
        return to_json(made)
    if isinstance(made, list | tuple | deque) and isinstance(signed, list):
        return [*map(_made_of, signed, made)]
    with suppress(GateError):
        if (members := members_of(made)) is not None and isinstance(signed, dict):
            parts = dict(members)
            named = zip(to_json(dict.fromkeys(parts)), parts.values(), strict=True)
            return {name: _made_of(signed[name], part) for name, part in named if name in signed}
    return signed


def _dropped(signed: Json, now: Json) -> list[Path]:
    kept = {path[:end] for path, _ in walk(now) for end in range(len(path) + 1)}
    return [path for path, _ in walk(signed) if path not in kept]


def altered(paths: Iterable[Path]) -> ValueError:
    names = ", ".join(map(name_of, paths))
    return ValueError(f"{names or 'the action'} would not arrive as it was signed")
