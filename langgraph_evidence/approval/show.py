"""Text for people: whole, and with nothing invisible in it.

The result is plain text. Whoever puts it into HTML or terminal markup still escapes it for that.
The command line loads this module for `--help`, so it imports only the standard library.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable

# What `str.isprintable` lets through although it draws nothing: fillers, selectors and blanks.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    r"\U00016fe4\U0001d159\U000e0100-\U000e01ef]"
)
_NOT_PLAIN = re.compile(r"[^ -~]|\\")
_BARE_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_EMOJI = (
    r"[\u00a9\u00ae\u203c\u2049\u2122\u2139\u2190-\u27bf\u2934\u2935"
    r"\u2b00-\u2bff\u3030\u303d\u3297\u3299\U0001f000-\U0001faff]"
)
_ORDINARY = re.compile(
    # Emoji with their selectors and joiners, keycaps, the three flags that are spelt in tags, and
    # the spaces of French and Chinese typography.
    rf"{_EMOJI}[\ufe0e\ufe0f]?(?:\u200d{_EMOJI}\ufe0f?)*(?![\U000e0020-\U000e007f])"
    r"|[0-9#*]\ufe0f\u20e3|\U0001f3f4\U000e0067\U000e0062[\U000e0061-\U000e007a]{3}\U000e007f"
    r"|[\\\n\t\u00a0\u202f\u3000]"
)
_JOINERS, _DIRECTION_MARKS = "\u200c\u200d", "\u200e\u200f\u061c"
_JOINING_SCRIPTS = re.compile(r"[\u0590-\u109f\u1780-\u18af\ufb1d-\ufdff\ufe70-\ufefc]")


def visible(text: str) -> str:
    """The text with a JSON escape for each character that cannot be seen.

    A backslash is doubled, so that no two texts give the same result.
    """
    return _NOT_PLAIN.sub(_escape, text)


def readable(text: str) -> str:
    """As `visible`, for prose such as a reason: what ordinary writing needs stays as it is.

    That is emoji, and the joiners and direction marks of scripts such as Persian. Overrides of the
    direction are still escaped. Never use it for a signed field: two texts can give one result.
    """
    ordinary = {at for found in _ORDINARY.finditer(text) for at in range(*found.span())}
    right_to_left = any(unicodedata.bidirectional(c) in ("R", "AL") for c in text if c.isalpha())

    def escape(found: re.Match[str]) -> str:
        at, character = found.start(), found[0]
        joins = character in _JOINERS and _JOINING_SCRIPTS.search(text, max(at - 1, 0), at + 2)
        marks = character in _DIRECTION_MARKS and right_to_left
        return character if at in ordinary or joins or marks else _escape(found)

    return _NOT_PLAIN.sub(escape, text)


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
