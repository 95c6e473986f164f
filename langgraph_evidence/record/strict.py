"""The one way in which the record's JSON is parsed: an object may hold each key only once.

Parsers disagree on which of two equal keys counts, so such a text could tell a check one thing and
a reader another.
"""

from __future__ import annotations

import json

import orjson

from langgraph_evidence.record.canonical import Json


class RepeatedKey(ValueError):
    def __init__(self) -> None:
        super().__init__("an object has the same key twice")


def parse(text: str) -> Json:
    """Raises `ValueError` unless the text is JSON, and `RepeatedKey` if a key stands twice."""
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
