"""The bytes that are hashed and signed, and the one way each of them is hashed."""

from __future__ import annotations

import hashlib
import secrets
from datetime import UTC, datetime
from typing import Any, TypeAlias

import rfc8785

FORMAT = 1
ERASED = "[erased]"
SAFE_INTEGER = 2**53 - 1

Json: TypeAlias = Any
"""Plain JSON whose shape belongs to the user: dict, list, str, int, float, bool or None."""


def canonical(document: Json) -> str:
    """The RFC 8785 form."""
    return rfc8785.dumps(document).decode()


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def salted(salt: str, body: str) -> str:
    """The digest that names a value: SHA-256 of its 32 hex digits of salt, then its body."""
    return sha256(salt + body)


def new_id() -> str:
    """128 random bits as hex: an id or a salt."""
    return secrets.token_hex(16)


def timestamp(moment: datetime | None = None) -> str:
    """A UTC time of fixed width, so that text order is time order. By default, now."""
    moment = datetime.now(UTC) if moment is None else moment.astimezone(UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")
