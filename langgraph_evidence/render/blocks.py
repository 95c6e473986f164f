"""What every front renders: sections of sentences, field lists and tables.

All of it is plain text in which nothing is invisible and nothing is cut short. Only a field's text
may hold line breaks, and a renderer keeps its lines inside the field. A renderer escapes every
text for its own medium, and adds no wording.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from langgraph_evidence.approval.request import Path
from langgraph_evidence.approval.request import walk as walk_request
from langgraph_evidence.approval.show import label, listed, quoted, visible
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import ERASED, Json, canonical
from langgraph_evidence.record.decode import MISSING, SECRET
from langgraph_evidence.record.unproven import MARK, holds, plain, wholly

MARKERS = (ERASED, MISSING, SECRET, "[withheld]")
"""What stands for content that cannot be shown."""
UNPROVEN = (
    f"Text marked {MARK}stands in the place of what was recorded, as after an erasure. "
    "No hash or signature proves it."
)


class Fields(NamedTuple):
    items: Sequence[tuple[str, str]]
    """Label and text."""


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


Block = str | Fields | Table


class Section(NamedTuple):
    heading: str
    blocks: Sequence[Block]


def lines(text: Json) -> str:
    """Text that was written in lines, such as a prompt. If it is unproven, each line says so."""
    if not isinstance(bare := plain(text), str):
        return literal(text)
    return "\n".join(MARK * holds(text) + visible(line) for line in bare.split("\n"))


def literal(value: Json) -> str:
    """A value as JSON on one line, so that text stands in quotes."""
    if wholly(value):
        return MARK + literal(plain(value))
    if isinstance(value, str):
        return value if value in MARKERS else quoted(value)
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{literal(key)}: {literal(item)}' for key, item in value.items())}}}"
    return json.dumps(value)


def leaves(value: Json, *path: str | int) -> list[tuple[str, str]]:
    """A field for each leaf, labelled with its path."""
    return [(label(place), literal(leaf)) for place, leaf in walk(value, path)]


def side_by_side(proposed: Json, signed: Json) -> Table:
    """The fields of an action that a correction has changed."""
    old, new = (dict(leaves(each, "action")) for each in (proposed, signed))
    both = ((name, old.get(name, ERASED), new.get(name, ERASED)) for name in old | new)
    return Table(("field", "proposed", "signed"), [row for row in both if row[1] != row[2]])


def signed_fields(value: Json, path: Path = ()) -> list[tuple[str, str]]:
    """A field for each leaf in part of `Request.marked`, spelt as the signature covers it."""
    fields = []
    for place, leaf in walk_request(value, path):
        text = quoted(bare) if isinstance(bare := plain(leaf), str) else canonical(bare)
        fields.append((label(place), MARK * holds(leaf) + text))
    return fields


def time_and_row(item: Json, time: str = "time") -> str:
    """`2026-03-31 14:05:00 UTC (row 7)`."""
    return f"{times.shown(item[time])} (row {item['seq']})"


def roles_of(rule: Json) -> str:
    return listed(rule["roles"] or ["nobody"], "or")


def legend(document: Json) -> list[Block]:
    """What the mark of unproven text means, if a result has such text."""
    return [UNPROVEN] if document.get("unproven") else []


def table_or(if_empty: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Block:
    return Table(columns, rows) if rows else if_empty


def nonempty(*sections: Section) -> list[Section]:
    return [section for section in sections if section.blocks]


def walk(value: Json, path: Path) -> Iterator[tuple[Path, Json]]:
    """The leaves of any value. Unlike a request, state has no limit on its nesting."""
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*path, key))
    else:
        yield path, value
