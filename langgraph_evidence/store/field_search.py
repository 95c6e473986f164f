"""Narrowing a search of actions to the requests that may match. The caller checks each of them.

The database keeps two partial indexes of the values that are fields of actions. So there is no
table of ours to forge or to rebuild, an erased value leaves them, and an encrypted one is in
neither. A log that release 0.1.0 began lacks them, and is only slower.
"""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from langgraph_evidence.record.decode import references
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.ops import Op, ask, column, marks

_IS_FIELD = """substr(body, 1, 10) = '[["action"'"""
_FITS = "length(body) + length(thread_id)"  # Postgres allows an index entry 2,700 bytes.
SHORT_FIELD, LONG_FIELD = f"{_IS_FIELD} AND {_FITS} <= 600", f"{_IS_FIELD} AND {_FITS} > 600"
"""A query can use an index only if it has these very words."""
_ENCRYPTED = "SELECT thread_id FROM evidence_threads WHERE secret LIKE '%:%'"
_LETTERS = 8
_OTHER_FORMS = {"\u03c3": "\u03c2", "\u03bc": "\u00b5"}  # A final sigma, and the sign for micro.


class Test(NamedTuple):
    """A condition in SQL."""

    text: str
    params: Sequence[Any] = ()


def all_of(tests: Sequence[Test]) -> Test:
    text = " AND ".join(test.text for test in tests) or "TRUE"
    return Test(text, [param for test in tests for param in test.params])


def holding(backend: Backend, text: str) -> Test:
    """Fields that may have this folded text."""
    return all_of([*_digits(text), _like(backend, [f"%{_pattern(text)}%"], text)])


def _digits(text: str) -> list[Test]:
    """A test to make first, for the digits in a text. Postgres is slow to ignore letter case."""
    longest = max(re.findall("[-./0-9]{2,}", text), key=len, default=None)
    return [Test("body LIKE ?", [f"%{longest}%"])] if longest else []


def at(backend: Backend, path: str) -> Test:
    """Fields that may stand at this folded, dotted path."""
    first, *rest = path.split(".")
    steps = rest if first == "action" else [first, *rest]
    named = "%".join(_pattern(step) for step in steps if step != "*")
    # A known start lets most other fields fail at their first letter.
    start = '[["action","' if first[:1].isalpha() and first != "action" else "%"
    return _like(backend, [f"{start}{named}%"], path.removeprefix("action"))


def being(backend: Backend, text: str) -> Test:
    """Fields whose whole value may be this folded text, with or without quotes."""
    return _like(backend, [f'%],"{_pattern(text)}"]', f"%],{_pattern(text)}]"], text)


def _pattern(text: str) -> str:
    """Databases agree only on the case of ASCII. And "ss" can stand for a sharp s."""
    spelt = re.sub("[!%_]", r"!\g<0>", json.dumps(text, ensure_ascii=False)[1:-1])
    return re.sub(r"[a-z]?[^\0-\x7f]+|s{2,}", "%", spelt)


def _like(backend: Backend, patterns: Sequence[str], text: str) -> Test:
    """Any of the patterns and, in any of their forms, the letters that those leave out."""
    tests = [_any(f"body {backend.like_ascii_case} ? ESCAPE '!'", patterns)]
    for letter in list(dict.fromkeys(re.findall(r"[^\W\0-\x7f]", text)))[:_LETTERS]:
        forms = {letter, letter.upper(), letter.title(), unicodedata.normalize("NFD", letter)[-1]}
        forms.add(_OTHER_FORMS.get(letter, letter))
        tests.append(_any("body LIKE ?", [f"%{form}%" for form in sorted(forms)]))
    return all_of(tests)


def _any(condition: str, params: Sequence[str]) -> Test:
    return Test(f"({' OR '.join([condition] * len(params))})", params)


def near(backend: Backend, sign: str, number: float) -> Test:
    """Fields whose number may be `=`, `>` or `<` this one. The margin is for rounding."""
    if not math.isfinite(number):
        return Test("TRUE")
    gap = {"=": "abs({} - ?)", ">": "? - {}", "<": "{} - ?"}[sign].format(backend.field_number)
    return Test(f"coalesce({gap} <= ?, TRUE)", [number, abs(number) * 1e-9 + 1e-300])


def _fields(columns: str, test: Test) -> Test:
    each = (
        f"SELECT {columns} FROM evidence_values WHERE {size} AND {test.text}"
        for size in (SHORT_FIELD, LONG_FIELD)
    )
    return Test(" UNION ALL ".join(each), [*test.params, *test.params])


def in_its_thread(tests: Sequence[Test]) -> Test:
    """Requests in whose thread each test is passed by some field, or none can be read.

    A test is tried only in the threads that passed those before it, so give the strictest first.
    """
    steps, params, within = [], list[Any](), list[Test]()
    for number, test in enumerate(tests):
        found = _fields("thread_id", all_of([*within, test]))
        steps.append(f"t{number} AS ({found.text})")
        params += found.params
        within = [Test(f"thread_id IN (SELECT thread_id FROM t{number})")]
    last = f"SELECT thread_id FROM t{len(tests) - 1}"
    return Test(f"thread_id IN (WITH {', '.join(steps)} {last} UNION ALL {_ENCRYPTED})", params)


def fields(threads: Sequence[str], test: Test) -> Op[list[tuple[str, str, str]]]:
    """The thread, digest and body of each field in these threads that passes the test."""
    found = _fields(
        "thread_id, digest, body", all_of([Test(f"thread_id IN {marks(threads)}", threads), test])
    )
    return (yield from ask(found.text, *found.params))


def threads_with(test: Test) -> Op[set[str]]:
    """The threads in which a field passes the test, or none can be read."""
    found = _fields("thread_id", test)
    return set((yield from column(f"{found.text} UNION {_ENCRYPTED}", *found.params)))


def unindexed(threads: Sequence[str]) -> Op[list[str]]:
    """Those of the threads that are encrypted, or where an erasure may have replaced a field."""
    erased = (
        "SELECT thread_id FROM evidence_rows INDEXED BY evidence_rows_kind WHERE kind = 'erased'"
    )
    among = f"AND thread_id IN {marks(threads)}"
    return column(f"{_ENCRYPTED} {among} UNION {erased} {among}", *threads, *threads)


def named_values(requests: Sequence[str]) -> Op[dict[str, set[str]]]:
    """For each request, the values that it or a correction of it names."""
    found: dict[str, set[str]] = {id: set() for id in requests}
    query = f"SELECT request, body FROM evidence_rows WHERE request IN {marks(requests)}"
    for id, body in (yield from ask(f"{query} AND kind IN ('request', 'receipt')", *requests)):
        found[id].update(references(body))
    return found
