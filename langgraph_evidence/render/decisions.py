"""A list of decisions, as a table to read and as a file for a spreadsheet."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Sequence
from tempfile import TemporaryFile
from typing import TextIO

import orjson

from langgraph_evidence.approval.case import UNSIGNED
from langgraph_evidence.approval.show import label, listed, visible
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import MARK, holds, marked, plain
from langgraph_evidence.render.blocks import Section, legend, literal, table_or, walk
from langgraph_evidence.render.statuses import UNDECIDED, VERDICTS, WOULD_HAVE, Badge, outcome_badge

BRIEF = 100
"""How many characters of an action a list shows."""
MAX_COLUMNS = 1000
"""Fields beyond this many share the last column of a spreadsheet."""
_OWN = ("request", "thread", "asked", "name", "outcome", "verdict", "by", "rule", "key")
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?", re.ASCII)
_FORMULA = re.compile(r"(?:^|(?<=[;\t]))(?=[\s\"]*[-+=@\uff0b\uff0d\uff1d\uff20])")


def brief(action: Json) -> str:
    """An action on one line. If it is long, numbers and short fields come first and the rest is
    counted: no field is cut off."""
    fields = [
        (f"{label(path)}={literal(leaf)}" if path else literal(leaf), plain(leaf))
        for path, leaf in walk(action, ())
    ]
    shown, room = set(), BRIEF
    for at in sorted(range(len(fields)), key=lambda at: _weight(*fields[at])):
        if (room := room - len(fields[at][0]) - 1) < -1:
            break
        shown.add(at)
    more = [f"(+{len(fields) - len(shown)} not shown)"] * (len(shown) < len(fields))
    return " ".join([*(fields[at][0] for at in sorted(shown)), *more])


def _weight(text: str, leaf: Json) -> tuple[bool, int]:
    return not _NUMBER.fullmatch(str(leaf)), len(text)


def verdict_and_by(item: Json) -> tuple[str, str]:
    if "problem" in item:
        return f"does not verify: {item['problem']}", "-"
    if observed := item.get("observed"):
        return f"let through; would have {WOULD_HAVE[observed]}", "observe"
    by = listed(item["approvers"] or ["-" if item["verdict"] in (None, *UNSIGNED) else "rule"])
    verdict = VERDICTS.get(item["verdict"], UNDECIDED)
    if item["status"] in ("replaced", "withdrawn"):
        return f"{verdict}, then {item['status']}" if item["verdict"] else item["status"], by
    return f"{verdict} in review" if item["band"] == "review" and item["verdict"] else verdict, by


def outcome(item: Json) -> Badge:
    """What became of the action. It is green only if nothing speaks against that."""
    badge = outcome_badge(item)
    if "tool_failed" in item:
        return Badge("ran, and its tool failed", "bad")
    return badge._replace(tone="") if "problem" in item and badge.tone == "good" else badge


def sections(items: Json) -> list[Section]:
    """`items` is what `Ledger.decisions` returned."""
    rows = []
    for item in map(marked, items):
        action = brief(item["action"]) + " (corrected)" * ("before_correction" in item)
        about = map(visible, (*verdict_and_by(item), item["rule"] or "(none)"))
        start = item["request"][:12], times.shown(item["time"]), visible(item["thread"])
        rows.append((*start, visible(item["name"]), action, outcome(item).label, *about))
    columns = ("request", "asked", "thread", "name", "action", "outcome", "verdict", "by", "rule")
    table = table_or("No request matches.", columns, rows)
    unproven = next(filter(None, map(legend, items)), [])
    return [Section("Decisions, newest first", [table, *unproven])]


def cell(text: str) -> str:
    """Text that no spreadsheet takes for a formula, also if it splits lines at semicolons."""
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub("'", text)


def write_csv(items: Iterable[Json], out: TextIO) -> None:
    """A line for each item of `Ledger.decisions`, with a column for each field of any action.

    `out` must leave line ends alone. The columns are known last, so the lines wait in a file.
    """
    columns: dict[str, None] = {}
    with TemporaryFile() as waiting:
        for item in map(marked, items):
            fields = {label(path): _text(leaf) for path, leaf in walk(item["action"], ("action",))}
            for name in fields:
                if len(columns) < MAX_COLUMNS:
                    columns.setdefault(name)
            waiting.write(orjson.dumps([_own(item), fields], option=orjson.OPT_APPEND_NEWLINE))
        waiting.seek(0)
        out.write("\ufeff")  # Without it, Excel does not read UTF-8.
        writer, full = csv.writer(out), len(columns) == MAX_COLUMNS
        writer.writerow(map(cell, [*_OWN, *columns, *["other fields"] * full]))
        for own, fields in map(orjson.loads, waiting):
            line = [*own, *(fields.pop(name, "") for name in columns)]
            rest = ", ".join(f"{name}={text}" for name, text in fields.items())
            writer.writerow(map(cell, line + [rest] * full))


def _own(item: Json) -> Sequence[str]:
    about = item["request"], item["thread"], item["time"], item["name"]
    became = outcome(item).label, *verdict_and_by(item)
    return [visible(str(text or "")) for text in (*about, *became, item["rule"], item["key"])]


def _text(leaf: Json) -> str:
    bare = plain(leaf)
    return MARK * holds(leaf) + (visible(bare) if isinstance(bare, str) else literal(bare))
