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


class Test(NamedTuple):
    """A condition in SQL."""

    text: str
    params: Sequence[Any] = ()


def all_of(tests: Sequence[Test]) -> Test:
    text = " AND ".join(test.text for test in tests) or "TRUE"
    return Test(text, [param for test in tests for param in test.params])


def holding(backend: Backend, texts: Sequence[str]) -> Test:
    """Bodies that may have these folded texts in this order, in any case and Unicode form.

    Databases agree only on the case of ASCII, so any other letter is looked for on its own.
    """
    spelt = [json.dumps(text, ensure_ascii=False)[1:-1] for text in texts]
    pattern = "%".join(["", *(re.sub("[!%_]", r"!\g<0>", text) for text in spelt), ""])
    pattern = re.sub(r"[a-z]?[^\0-\x7f]+|s{2,}", "%", pattern)  # "ss" may stand for a sharp s.
    tests = [Test(f"body {backend.like_ascii_case} ? ESCAPE '!'", [pattern])]
    letters = dict.fromkeys(re.findall(r"[^\W\0-\x7f]", "".join(texts)))
    for letter in list(letters)[:_LETTERS]:
        forms = {letter, letter.upper(), letter.title(), unicodedata.normalize("NFD", letter)[-1]}
        forms |= {"\u03c3": {"\u03c2"}, "\u03bc": {"\u00b5"}}.get(letter, set())
        either = " OR ".join(["body LIKE ?"] * len(forms))
        tests.append(Test(f"({either})", [f"%{form}%" for form in sorted(forms)]))
    return all_of(tests)


def near(backend: Backend, sign: str, number: float) -> Test:
    """Fields whose number may be `=`, `>` or `<` this one. The margin is for rounding."""
    margin, tests = abs(number) * 1e-9 + 1e-300, []
    if math.isfinite(number):
        tests += [Test(f"{backend.field_number} >= ?", [number - margin])] * (sign != "<")
        tests += [Test(f"{backend.field_number} <= ?", [number + margin])] * (sign != ">")
    found = all_of(tests)
    return Test(f"coalesce({found.text}, TRUE)", found.params)


def _fields(columns: str, test: Test) -> Test:
    each = (
        f"SELECT {columns} FROM evidence_values WHERE {size} AND {test.text}"
        for size in (SHORT_FIELD, LONG_FIELD)
    )
    return Test(" UNION ALL ".join(each), [*test.params, *test.params])


def in_its_thread(test: Test) -> Test:
    """Requests in whose thread some field passes the test, or none can be read."""
    found = _fields("thread_id", test)
    return Test(f"thread_id IN ({found.text} UNION ALL {_ENCRYPTED})", found.params)


def fields(threads: Sequence[str], test: Test) -> Op[list[tuple[str, str]]]:
    """The digest and body of each field in these threads that passes the test."""
    found = _fields("digest, body", all_of([Test(f"thread_id IN {marks(threads)}", threads), test]))
    return (yield from ask(found.text, *found.params))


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
