"""Conditions on an action's fields as people type them, such as `amount>500`. Case is ignored."""

from __future__ import annotations

import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from langgraph_evidence.approval.request import Path
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import ERASED, Json, canonical
from langgraph_evidence.record.unproven import holds, plain
from langgraph_evidence.requests.fields import WITHHELD
from langgraph_evidence.store import field_search
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.field_search import Test

MAX_CHARACTERS, MAX_CONDITIONS = 1000, 20
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_CONDITION = re.compile(rf"([^<>=]*?)({'|'.join(_OPERATORS)})(?![<>=])(.*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d{1,99}(\.\d{0,99})?|\.\d{1,99})([eE][-+]?\d{1,3})?", re.ASCII)
_ANOTHER = re.compile(r"(,|\sand\s|\sor\s)\s*[^\s,<>=]+\s*[<>=]")
_DATE_OR_WORDS = re.compile(r"\d{4}-\d\d.*|\D+")
_WRITTEN_FOR_PEOPLE = re.compile(r"[$£€] ?[\d.,]+|[\d.,]+ ?[$£€]|-?[\d.]+,[\d.,]+")


def fold(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def text_of(leaf: Json) -> str:
    return leaf if isinstance(leaf, str) else canonical(leaf)


def without_marks(text: str) -> str:
    """With each mark for what is gone blanked out, so that `Held` does not find `[withheld]`."""
    for mark in (ERASED, WITHHELD):
        text = text.replace(mark, "\0" * len(mark))
    return text


def number(text: str) -> Decimal | None:
    """A decimal or a large integer is signed as text, so text can be a number too."""
    return Decimal(text) if _NUMBER.fullmatch(text) else None


class Where(NamedTuple):
    path: str
    """Folded, with dots between its steps. A step `*` stands for any item of a list."""
    sign: str
    text: str
    """Folded."""
    number: Decimal | None

    @classmethod
    def parse(cls, given: str) -> Where:
        if not isinstance(given, str) or len(given) > MAX_CHARACTERS:
            raise EvidenceError(f"a condition must be text of up to {MAX_CHARACTERS:,} characters")
        if not ((match := _CONDITION.fullmatch(given)) and (path := path_of(match[1]))):
            raise EvidenceError(
                f"{given[:60]!r} is no condition; write a field, one of = != > >= < <=, and a "
                "value, like 'amount>500'. In a shell, put it in quotes"
            )
        sign, text = match[2].replace("==", "="), fold(match[3].strip())
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
            return cls(path, sign, text[1:-1], None)
        if _ANOTHER.search(text):
            raise EvidenceError(
                f"{given[:60]!r} looks like two conditions; give each its own --where, or put the "
                "value in double quotes"
            )
        found = cls(path, sign, text, number(text))
        unordered = sign[0] in "<>" and not _DATE_OR_WORDS.fullmatch(text)
        if found.number is None and (unordered or _WRITTEN_FOR_PEOPLE.fullmatch(text)):
            raise EvidenceError(
                f"{match[3].strip()[:60]!r} is not a plain number; write it like 1234.50, or put "
                "it in double quotes to compare it as text"
            )
        return found

    def holds(self, leaves: Iterable[tuple[Path, Json]]) -> bool:
        """Whether a proven field meets it. A number is only above or below another number."""
        for leaf in fields_at(self.path, leaves):
            own = number(text := fold(text_of(leaf)))
            as_text = self.sign[0] not in "<>" or (self.number is None and isinstance(leaf, str))
            numbers = own is not None and self.number is not None
            pair = (own, self.number) if numbers else (text, self.text)
            if (numbers or as_text) and _OPERATORS[self.sign](*pair):
                return True
        return False

    def test(self, backend: Backend) -> Test:
        """Lets through every stored field that can meet it, and as few others as is easy."""
        tests = [field_search.at(backend, self.path)]
        if self.number is None and self.sign == "=":
            tests.append(field_search.being(backend, self.text))
        elif self.number is not None and self.sign != "!=" and "]" not in self.path:
            tests.append(field_search.near(backend, self.sign[0], float(self.number)))
        return field_search.all_of(tests)


def path_of(typed: str) -> str:
    """`Items[0].Price` is `items.0.price`."""
    return re.sub(r"\[(\d+|\*)\]", r".\1", fold(typed.strip())).lstrip(".")


def fields_at(path: str, leaves: Iterable[tuple[Path, Json]]) -> Iterator[Json]:
    """The proven leaves at a path, which may begin with `action.` as a spreadsheet's columns do."""
    for place, leaf in leaves:
        steps = [fold(str(step)) for step in place]
        if "*" in path:
            wanted = reversed(path.split("."))
            for at, step in zip(range(len(place) - 1, -1, -1), wanted, strict=False):
                steps[at] = "*" if step == "*" and isinstance(place[at], int) else steps[at]
        if path in (".".join(steps[1:]), ".".join(steps)) and not holds(leaf):
            yield leaf


class Containing(NamedTuple):
    text: str
    """Folded."""
    typed: str = ""

    @classmethod
    def parse(cls, given: str) -> Containing:
        if not 0 < len(text := given.strip()) <= MAX_CHARACTERS:
            raise EvidenceError(f"search for a text of 1 to {MAX_CHARACTERS:,} characters")
        return cls(fold(text), text)

    def holds(self, leaves: Iterable[tuple[Path, Json]]) -> bool:
        """Whether it stands in a value. Of an erased field, only what is left counts."""
        return any(self.text in fold(without_marks(text_of(plain(leaf)))) for _, leaf in leaves)

    def test(self, backend: Backend) -> Test:
        return field_search.holding(backend, self.text)
