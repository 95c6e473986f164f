"""Personal fields inside a text: JSON or a Python repr, alone, in prose, or escaped in more of it.

Tool results, raw tool calls and prompts hold their data so. Such text is often cut short or is
only part of a string, where a parser would give up. So each key is looked for by itself, and only
the value after it is read.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from langgraph_evidence.privacy.escapes import origins_of, readings, unescaped
from langgraph_evidence.record.canonical import ERASED, Json

# A string ends with its line at the latest. A quote does not end it if a word goes on after it, or
# if an outer string has doubled the backslash before it. That is taken to be so if no next item
# follows, or if the next quote cannot be the start of another string.
_TOKEN = re.compile(
    r"""\s*+(?:
      [bu]?(?P<quote>["'])
        (?P<text>(?:
          \\\\(?P=quote)(?![}\])\n] | ,(?![ ]?[^\W\d]))
          | \\\\(?P=quote)(?=(?:(?!(?P=quote)).)++(?<![\s,:=(\[{])(?P=quote))
          | \\.? | (?P=quote)(?=\w) | (?!(?P=quote)).
        )*+)
        (?P=quote)? (?P<is_key>(?=\s*+:))?
    | (?P<number>[-+]?\d[^\s,;:&()\[\]{}"'\\]*+)
    | (?P<flag>(?:[Tt]rue|[Ff]alse)\b)
    | (?P<object><[-\w.]++[:( ][^<>\n]*+>)
    | (?P<open>[\w.]*+\( | [\[{])
    | (?P<close>[)\]}])
    | (?P<escape>\\["'\\nrt])
    | [-\w.]++(?![ ]\w) | [,:=]
    )""",
    re.VERBOSE,
)
_NEXT_PART = re.compile(r"""(?<=[ n]["'])\n +["']""")  # `pprint` splits a long string.
_SCHEMA_KEYS = {"type", "title", "description", "format", "pattern", "anyOf", "items", "default"}
_SCHEMA_KEYS |= {"enum", "minLength", "maxLength", "minimum", "maximum", "$ref"}
_SCHEMA_TYPES = {"string", "integer", "number", "boolean", "array", "object"}


class _Field(NamedTuple):
    start: int
    end: int
    quote: str
    """Goes round the mark, if the value has no quotes of its own that stay."""
    leaves: list[Json]


def may_hold(text: str, keys: frozenset[str]) -> bool:
    """A quick filter. Only a key that is a plain ASCII word is sure to be spelt as it is."""
    return any(key in text or not (key.isascii() and key.isidentifier()) for key in keys)


def cover(text: str, keys: frozenset[str], hide: Callable[[Json], Json], mark: str) -> str:
    """Puts `mark` for each value under one of the keys whose leaves `hide` changes.

    The mark stands as a string, so that JSON stays JSON.
    """
    if not may_hold(text, keys):
        return text
    parts: list[str] = []
    done = 0
    for start, end, quote, leaves in sorted(_fields(text, keys), key=lambda field: field.start):
        if start >= done and leaves and hide(leaves) != leaves:
            parts += text[done:start], quote, mark, quote
            done = end
    return "".join(parts) + text[done:]


@lru_cache(16)
def _key_pattern(keys: frozenset[str]) -> re.Pattern[str]:
    """`"key":`, `'key':`, or `key=` as in the repr of an object."""
    # JSON may escape a letter beyond ASCII. Such a key is still in the same layer as its value.
    escaped = (re.escape(json.dumps(key)[1:-1]).replace(r"\\", r"\\{1,32}+") for key in keys)
    names = "|".join({*map(re.escape, keys), *escaped})
    keyword = rf"""(?<![^\s(,"'])(?:{names})=(?!\s|["'][,}}\]])"""
    return re.compile(rf"""(["'])(?:{names})\1\s*:|{keyword}""")


def _fields(text: str, keys: frozenset[str]) -> Iterator[_Field]:
    """Each value is read in the first layer of escapes in which it and its key are plain."""
    read = set[int]()
    for layers, reading in enumerate(readings(text)):
        origins, at = None, 0
        while key := _key_pattern(keys).search(reading, at):
            origins, at = origins or origins_of(text, layers), key.end()
            tokens, is_plain = _value(reading, at)
            if not (tokens and is_plain) or origins[key.end() - 1] in read:
                at = tokens[-1].end() if tokens else at
                continue
            read.add(origins[key.end() - 1])
            first, at = tokens[0], tokens[-1].end()
            if first["quote"] and len(tokens) == 1:
                (start, end), quote = first.span("text"), ""
            else:
                start, end = first.end() - len(first[0].lstrip()), at
                quote = text[origins[key.start()] : origins[key.start() + 1]] if key[1] else "'"
            yield _Field(origins[start], origins[end], quote, _leaves(tokens))


def _value(text: str, at: int) -> tuple[list[re.Match[str]], bool]:
    """The tokens of one value, as far as it goes, and whether it came to no escape between them."""
    tokens, depth = list[re.Match[str]](), 0
    while token := _TOKEN.match(text, at):
        if token["escape"]:
            return tokens, False
        tokens.append(token)
        at, depth = token.end(), depth + bool(token["open"]) - bool(token["close"])
        if depth <= 0 and not _NEXT_PART.match(text, at):
            break
    return tokens, True


def _leaves(tokens: list[re.Match[str]]) -> list[Json]:
    keys, leaves = set[str](), list[Json]()
    for token in tokens:
        if token["is_key"] is not None and len(tokens) > 1:
            keys.add(token["text"])
        elif token["flag"]:
            leaves.append(token["flag"].lower() == "true")
        elif (leaf := token["text"] or token["number"] or token["object"]) and leaf != ERASED:
            leaves.append(unescaped(leaf))
    # In a JSON Schema, as a prompt may quote one, the key only names a parameter.
    like_schema = "type" in keys and (keys <= _SCHEMA_KEYS or "properties" in keys)
    return [] if like_schema and _SCHEMA_TYPES.intersection(leaves) else leaves
