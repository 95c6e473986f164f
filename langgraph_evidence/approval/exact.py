"""What JSON or a checkpoint cannot keep of an action, and how it is kept all the same.

JSON has no large integers, no half characters and no sets. A checkpoint turns half a character into
"?", a set of tuples into a list in any order, and some named tuples into lists. So `to_json`
gives each of these a type of its own, and a request's row has `marks` that say where they stood.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping

from langgraph_evidence.approval.request import walk
from langgraph_evidence.record.canonical import Json, canonical

Sections = Mapping[str, Json]
HALF = re.compile("[\ud800-\udfff]")
_DIGITS = re.compile("-?[0-9]{1,1000}")
_TO_SPELL = re.compile("[\ud800-\udfff\ufffd]")
_SPELLED = re.compile("\ufffd\\(U\\+(D[89A-F][0-9A-F]{2}|FFFD)\\)")


class Integer(str):
    """The digits of an integer too large for JSON. Rules compare such text as a number."""


class Spelled(str):
    """Text that held half a character, which now stands as U+FFFD and `(U+D83D)`."""

    @classmethod
    def of(cls, text: str) -> Spelled:
        return cls(_TO_SPELL.sub(lambda found: f"\ufffd(U+{ord(found[0]):04X})", text))


class Unordered(list[Json]):
    """The members of a set, sorted."""


class Named(dict[str, Json]):
    """The fields of a named tuple, in their order."""


_KINDS: dict[str, type] = {"integer": Integer, "spelled": Spelled, "set": Unordered, "named": Named}
_SECTIONS = ("action", "context", "alternatives")


def original(value: Json) -> Json:
    """A copy of what `to_json` gave, with each integer and each text as it was before."""
    if isinstance(value, dict):
        return {original(key): original(item) for key, item in value.items()}
    if isinstance(value, list):
        return [original(item) for item in value]
    if isinstance(value, Spelled):
        return _SPELLED.sub(lambda found: chr(int(found[1], 16)), value)
    return int(value) if isinstance(value, Integer) else value


def checkpointed(text: str) -> str:
    """The text as LangGraph gives it back."""
    return HALF.sub("?", text)


def without_types(sections: Sections) -> tuple[dict[str, Json], dict[str, list[int]] | None]:
    """The sections in JSON's own types, and for each other type the numbers of its nodes."""
    marks, numbers = defaultdict(list), itertools.count()
    names = {kind: name for name, kind in _KINDS.items()}

    def copy(value: Json) -> Json:
        number = next(numbers)
        if type(value) in names:
            marks[names[type(value)]].append(number)
        if isinstance(value, dict):
            return {str(key): copy(item) for key, item in value.items()}
        if isinstance(value, list):
            return [copy(item) for item in value]
        return str(value) if isinstance(value, str) else value

    return {name: copy(sections[name]) for name in _SECTIONS}, dict(marks) or None


def with_types(sections: Sections, marks: Json) -> dict[str, Json]:
    """The reverse of `without_types`. A mark that does not fit, as after an erasure, is void."""
    kinds = {
        number: kind
        for name, kind in _KINDS.items()
        if isinstance(marks, dict) and isinstance(marks.get(name), list)
        for number in marks[name]
        if type(number) is int
    }
    numbers = itertools.count()

    def copy(value: Json) -> Json:
        kind = kinds.get(next(numbers))
        if isinstance(value, dict):
            value = {key: copy(item) for key, item in value.items()}
        elif isinstance(value, list):
            value = [copy(item) for item in value]
        if kind is Integer and not (isinstance(value, str) and _DIGITS.fullmatch(value)):
            return value
        return kind(value) if kind and issubclass(kind, type(value)) else value

    return {name: copy(sections[name]) for name in _SECTIONS}


def as_signed(stored: Sections, marks: Json, now: Sections) -> Sections:
    """`now`, with the request's own form of whatever only a checkpoint has changed since."""
    if not marks:
        return now
    signed = with_types(stored, marks)
    return {name: _mended(signed[name], now[name]) for name in _SECTIONS}


def retyped(stored: Sections, marks: Json, now: Sections) -> list[tuple[str | int, ...]]:
    """The fields with the same signed form and another type, like a large integer and its text."""
    before = dict(walk(with_types(stored, marks)))
    return [
        path
        for path, value in walk(dict(now))
        if isinstance(value, str) and value == before.get(path) and not _same(before[path], value)
    ]


def in_order(signed: Json, now: Json) -> Json:
    """`now`, with each object's keys as the approver saw them. Code may act in their order."""
    if isinstance(signed, dict) and isinstance(now, dict) and signed.keys() == now.keys():
        own = {key: key for key in now}  # A key's type says whether it was spelled.
        return type(now)({own[key]: in_order(signed[key], now[key]) for key in signed})
    if isinstance(signed, list) and isinstance(now, list) and len(signed) == len(now):
        return type(now)(map(in_order, signed, now))
    return now


def reads_as(signed: Json, now: Json) -> bool:
    """Whether `now` is what was signed, in its order. A named tuple may have lost its names."""
    if isinstance(signed, dict) and isinstance(now, dict):
        return signed.keys() == now.keys() and all(reads_as(signed[key], now[key]) for key in now)
    if isinstance(signed, dict | list) and isinstance(now, list):
        members = signed.values() if isinstance(signed, dict) else signed
        return len(members) == len(now) and all(map(reads_as, members, now))
    return canonical(signed) == canonical(now)


def _mended(signed: Json, now: Json) -> Json:
    """`as_signed` for one value. It goes part by part, so a refusal names only real changes."""
    if isinstance(signed, Spelled) and type(now) is str:
        return signed if checkpointed(original(signed)) == now else now
    if isinstance(signed, Named) and type(now) is list and len(now) == len(signed):
        named = _mended(signed, Named(zip(signed, now, strict=True)))
        return named if _same(signed, named) else now
    if isinstance(signed, Unordered) and isinstance(now, list):
        return signed if _same_members(signed, now) else now
    if isinstance(signed, dict) and isinstance(now, dict):
        return type(now)({key: _mended(signed.get(key), item) for key, item in now.items()})
    if isinstance(signed, list) and isinstance(now, list) and len(signed) == len(now):
        return type(now)(map(_mended, signed, now))
    return now


def _same(one: Json, other: Json) -> bool:
    return canonical(one) == canonical(other) and original(one) == original(other)


def _same_members(signed: list[Json], now: list[Json]) -> bool:
    # Only members with the same leaves can match, which spares comparing each with every other.
    left = defaultdict(list)
    for item in now:
        left[contents(item)].append(item)
    for member in signed:
        alike = left[contents(member)]
        matches = (n for n, item in enumerate(alike) if _same(member, _mended(member, item)))
        if (match := next(matches, None)) is None:
            return False
        del alike[match]
    return len(signed) == len(now)


def contents(value: Json) -> tuple[str, ...]:
    """Its leaves, in a form that no checkpoint changes."""
    leaves = (leaf for _, leaf in walk(value) if not isinstance(leaf, dict | list))
    return tuple(sorted(map(_leaf_text, leaves)))


def _leaf_text(leaf: Json) -> str:
    return checkpointed(str(original(leaf))) if isinstance(leaf, str) else canonical(leaf)
