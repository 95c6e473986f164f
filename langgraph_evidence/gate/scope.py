"""Whose request it is: the keys of a run's `configurable` or `context` that the saver signs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any
from uuid import UUID

from langgraph_evidence import compat
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Scope
from langgraph_evidence.errors import GateError
from langgraph_evidence.record.canonical import SAFE_INTEGER

MAX_CHARACTERS = 200


def of(configurable: Mapping[str, Any], keys: Collection[str]) -> Scope:
    """The value of each of these keys that the run has."""
    context, found = configurable[compat.RUNTIME].context, dict[str, str | int]()
    for key in keys:
        own = context.get(key) if isinstance(context, Mapping) else getattr(context, key, None)
        given = [_plain(key, value) for value in (configurable.get(key), own) if value is not None]
        if len({*map(repr, given)}) > 1:
            raise GateError(f"{key!r} differs between the run's config and its context; give one")
        if given:
            found[key] = given[0]
    return found


def _plain(key: str, value: object) -> str | int:
    if isinstance(value, UUID) or (type(value) is int and abs(value) > SAFE_INTEGER):
        value = str(value)
    if isinstance(value, str) and 0 < len(value) <= MAX_CHARACTERS and value.isprintable():
        return str.__str__(value)
    if type(value) is int or type(value) is bool:
        return value
    raise GateError(
        f"the scope's {key!r} must be an id: an integer, a UUID, or printable text of 1 to "
        f"{MAX_CHARACTERS} characters; this action did not run"
    )


def check(scope: Scope, keys: Collection[str], policy: Policy) -> None:
    """Raise unless a new request can be signed with this scope."""
    for key in keys:
        if key not in scope:
            raise GateError(
                f"the saver signs {key!r}, and this run has none; give it in "
                "config['configurable'] or in the context. This action did not run"
            )
        if key in policy.personal:
            raise GateError(
                f"the policy calls {key!r} personal, and a scope cannot be erased; sign an id "
                "instead. This action did not run"
            )
