"""Whose run it is: the keys of its `configurable` or `context` that the saver calls its scope."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from langgraph_evidence import compat
from langgraph_evidence.record.canonical import SAFE_INTEGER

MAX_CHARACTERS = 200


def given(configurable: Mapping[str, Any], key: str) -> list[object]:
    """What the run's config and its context say for this key."""
    context = configurable[compat.RUNTIME].context
    own = context.get(key) if isinstance(context, Mapping) else getattr(context, key, None)
    return [value for value in (configurable.get(key), own) if value is not None]


def as_id(value: object) -> str | int | None:
    """The value as a scope holds it, or None if it is no id."""
    if isinstance(value, UUID) or (type(value) is int and abs(value) > SAFE_INTEGER):
        value = str(value)
    if isinstance(value, str) and 0 < len(value) <= MAX_CHARACTERS and value.isprintable():
        return str.__str__(value)
    return value if type(value) is int or type(value) is bool else None


def recorded(
    configurable: Mapping[str, Any], keys: Collection[str], personal: Collection[str]
) -> dict[str, str | int] | None:
    """The scope for the run's row, or None if the run gives none of the keys.

    It leaves out each key that a gate would refuse. A run that meets no gate must not fail for
    its scope, and a row cannot be erased.
    """
    found, gives_any = dict[str, str | int](), False
    for key in keys:
        with suppress(Exception):  # The context is the application's, and its attributes can raise.
            ids = [as_id(value) for value in given(configurable, key)]
            gives_any |= bool(ids)
            if len({*map(repr, ids)}) == 1 and ids[0] is not None and key not in personal:
                found[key] = ids[0]
    return found if gives_any else None
