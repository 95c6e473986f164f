"""Reading a text through its layers of escapes, and finding the way back to the text itself."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator, Sequence

MAX_ESCAPES = 5  # JSON text inside JSON text, and so on.
_ESCAPE = re.compile(
    r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"
    r"|\\u([0-9a-fA-F]{4})|\\x([0-9a-fA-F]{2})"
    r"|(%[0-7][0-9a-fA-F]|%[c-fC-F][0-9a-fA-F](?:%[89abAB][0-9a-fA-F]){1,3})"
    r"""|\\[\\"'/nrtbf]|~[01]"""
)
_SHORT = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\b": "\b", r"\f": "\f", "~0": "~", "~1": "/"}


def _character(match: re.Match[str]) -> str:
    """The one character behind an escape of JSON, Python, a URL or a JSON Pointer."""
    high, low, unit, byte, percent = match.groups()
    if high:
        return bytes.fromhex(high + low).decode("utf-16-be")
    if percent:
        return bytes.fromhex(percent.replace("%", "")).decode(errors="replace")[0]
    return chr(int(unit or byte, 16)) if unit or byte else _SHORT.get(match[0], match[0][1])


def readings(text: str) -> Iterator[str]:
    """The text itself, and then the text with one layer of escapes after another removed."""
    for _ in range(MAX_ESCAPES + 1):
        yield text
        text, escapes = _ESCAPE.subn(_character, text)
        if not escapes:
            return


def unescaped(text: str) -> str:
    *_, last = readings(text)
    return last


def origins_of(text: str, layers: int) -> Sequence[int]:
    """Where in `text` each character of a reading begins, and where the last one ends."""
    origins = array("I", range(len(text) + 1))  # A list would take ten times the memory.
    for _ in range(layers):
        outer, origins, done = origins, array("I"), 0
        for match in _ESCAPE.finditer(text):
            origins += outer[done : match.start() + 1]
            done = match.end()
        origins += outer[done:]
        text = _ESCAPE.sub(_character, text)
    return origins
