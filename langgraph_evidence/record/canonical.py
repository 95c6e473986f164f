"""The one way in which the record's JSON is written, parsed and hashed."""

from __future__ import annotations

import hashlib
import json
import secrets
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

import orjson
import rfc8785

FORMAT = 1
"""Of a new log, and of every seal."""
NEWEST_FORMAT = 2
"""Of a log that holds something which release 0.1.0 would misread."""
ERASED = "[erased]"
SKEW = 300
"""The seconds by which two machines' clocks may differ."""
SAFE_INTEGER = 2**53 - 1

Json: TypeAlias = Any
"""Plain JSON whose shape belongs to the user: dict, list, str, int, float, bool or None."""


def canonical(document: Json) -> str:
    """The RFC 8785 form."""
    if _is_simple(document):
        with suppress(orjson.JSONEncodeError):  # Half a character, or very deep nesting.
            return orjson.dumps(document, option=orjson.OPT_SORT_KEYS).decode()
    return rfc8785.dumps(document).decode()


def _is_simple(node: Json) -> bool:
    """Whether the quicker orjson writes it alike. It differs in floats, and in sorting keys."""
    kind = type(node)
    if kind is dict:
        keys = all(type(key) is str and key.isascii() for key in node)
        return keys and all(map(_is_simple, node.values()))
    if kind is list:
        return all(map(_is_simple, node))
    return (
        kind is str or node is None or kind is bool or (kind is int and abs(node) <= SAFE_INTEGER)
    )


class RepeatedKey(ValueError):
    def __init__(self) -> None:
        super().__init__("an object has the same key twice")


def parse(text: str) -> Json:
    """Raises `ValueError` unless the text is JSON, and `RepeatedKey` if a key stands twice.

    Parsers disagree on which of two equal keys counts, so such a text could tell a check one thing
    and a reader another.
    """
    parsed = orjson.loads(text)
    # Nearly every text is just what orjson writes, and then it cannot have lost a key.
    try:
        if orjson.dumps(parsed) == text.encode():
            return parsed
    except orjson.JSONEncodeError:  # orjson reads deeper nesting than it writes.
        pass
    try:
        json.loads(text, object_pairs_hook=each_key_once)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return parsed


def each_key_once(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    """An `object_pairs_hook` for `json.loads`."""
    if len(found := dict(pairs)) < len(pairs):
        raise RepeatedKey
    return found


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


def later(time: str, seconds: float) -> str:
    return timestamp(datetime.fromisoformat(time) + timedelta(seconds=seconds))
