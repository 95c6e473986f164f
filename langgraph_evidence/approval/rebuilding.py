"""An action's own objects, with the values that an approver has corrected."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Set
from datetime import date, time, timedelta
from typing import Any

from pydantic import AliasChoices, BaseModel, RootModel, TypeAdapter

from langgraph_evidence.approval import exact
from langgraph_evidence.approval.action import members_of, rebuilt, to_json
from langgraph_evidence.approval.correction import differences, name_of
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
        return type(value).model_validate({_alias(value, name): new[name] for name in new})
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


def _alias(model: BaseModel, name: str) -> str:
    field = type(model).model_fields.get(name)
    alias = field and field.validation_alias
    alias = alias.choices[0] if isinstance(alias, AliasChoices) else alias
    return alias if isinstance(alias, str) else name


def check_signed(value: object, signed: Json) -> None:
    """Raises unless `value` reads exactly as signed: a class or a validator may have altered it."""
    if not exact.reads_as(signed, now := to_json(value)):
        names = [name_of(path) for path, _, _ in differences(signed, now)]
        raise ValueError(f"{', '.join(names) or 'the action'} would not arrive as it was signed")
