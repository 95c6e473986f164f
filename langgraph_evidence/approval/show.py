"""Text for people: whole, and with nothing invisible in it.

The result is plain text. Whoever puts it into HTML or terminal markup still escapes it for that.
The command line loads this module for `--help`, so it imports only the standard library.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

# What `str.isprintable` lets through although it draws nothing: fillers, selectors and blanks.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    r"\U00016fe4\U0001d159\U000e0100-\U000e01ef]"
)
_NOT_PLAIN = re.compile(r"[^ -~]|\\")
_BARE_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")


def visible(text: str) -> str:
    """The text with a JSON escape for each character that cannot be seen.

    A backslash is doubled, so that no two texts give the same result.
    """
    return _NOT_PLAIN.sub(_escape, text)


def label(path: Iterable[str | int]) -> str:
    """`action.items[0].price`. A key that is no plain word is quoted: `action["a.b"]`."""
    return "".join(map(_step, path)).removeprefix(".")


def _step(key: str | int) -> str:
    if isinstance(key, int):
        return f"[{key}]"
    return f".{key}" if _BARE_KEY.fullmatch(key) else f"[{quoted(key)}]"


def quoted(text: str) -> str:
    return '"' + visible(text).replace('"', '\\"') + '"'


def _escape(found: re.Match[str]) -> str:
    character = found[0]
    if character != "\\" and character.isprintable() and not _BLANK.match(character):
        return character
    return json.dumps(character)[1:-1]


def listed(items: Iterable[object], joint: str = "and") -> str:
    """`a, b and c`."""
    *first, last = map(str, items)
    return f"{', '.join(first)} {joint} {last}" if first else last


def count(number: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
