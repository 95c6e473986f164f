"""The grid in words. The console's page takes its notes and its empty page from here too."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from langgraph_evidence.approval.case import UNSIGNED
from langgraph_evidence.approval.show import count, visible
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import like, marked, plain
from langgraph_evidence.render.blocks import Block, Section, Table, legend, nonempty
from langgraph_evidence.render.decisions import brief
from langgraph_evidence.render.statuses import CELL_BADGES, OUTCOMES, Badge

_WHERE = {"other_branch": "on another branch", "earlier": "earlier"}
_HOW = {
    "update_state": "update_state went round",
    "goto": "Command(goto=) went round",
    "order": "a later step ran without",
}


class Note(NamedTuple):
    thread: str
    seq: int
    text: str


def sections(found: dict[str, Json]) -> list[Section]:
    """`found` is what `Ledger.grid` returned."""
    found = marked(found)
    columns = [visible(str(stage["label"])) for stage in found["stages"]] or ["status"]
    rows, stale = [], []
    for thread in found["threads"]:
        name, cells = visible(thread["thread"]), [*map(_cell, thread["cells"].values())]
        rows.append([name, *(cells or [without_stages(thread)])])
        stale += [f"{name}: {item['text']}" for item in thread["stale"]]
    table: Block = Table(["thread", *columns], rows) if rows else "No threads to show."
    told = [f"{visible(note.thread)}, row {note.seq}: {note.text}" for note in notes(found)]
    unreadable = [f"{visible(thread['thread'])}: {thread['why']}" for thread in found["unreadable"]]
    return nonempty(
        Section("Grid", [table, *left_out(found), *legend(found)]),
        Section("To look into", told),
        Section("Stale", stale),
        Section("Cannot be read", unreadable),
    )


def _cell(cell: Json) -> str:
    status = str(cell["status"]).replace("_", " ")
    if cell["detail"] in UNSIGNED:
        status = str(like(cell["status"], cell["detail"]))
    if cell["status"] == "other_branch":
        return ", ".join(hints(cell))
    return f"{status} ({', '.join(hints(cell))})" if hints(cell) else status


def without_stages(thread: Json) -> str:
    """What to say of a thread on a page where no thread has met any stage."""
    return "deleted" if thread["deleted"] else "no step has run"


def left_out(found: Json) -> list[str]:
    reasons = {"left_out": "{} of another graph than the contract's", "archived": "{}, archived"}
    return [
        f"Left out: {text.format(count(found[key], 'thread'))}."
        for key, text in reasons.items()
        if found[key]
    ]


def badges(found: Json) -> list[Badge]:
    """Those that the page uses, for its legend."""
    used = {plain(cell["status"]) for one in found["threads"] for cell in one["cells"].values()}
    return [badge for status, badge in CELL_BADGES.items() if status in used]


def hints(cell: Json) -> list[str]:
    """A few words for each kind of note on a cell."""
    found = [
        f"{OUTCOMES[note['outcome']].label} {_WHERE[note['what']]}"
        for note in cell["notes"]
        if note["what"] in _WHERE
    ]
    if cell["status"] != "bypassed" and len(found) < len(cell["notes"]):
        found.append("gate bypassed")
    return list(dict.fromkeys(found))


def notes(found: Json) -> Iterator[Note]:
    """Every note of a `marked` grid, as a sentence."""
    for thread in found["threads"]:
        own = [note for cell in thread["cells"].values() for note in cell["notes"]]
        for note in sorted(own, key=lambda note: note["seq"]):
            yield Note(thread["thread"], note["seq"], _sentence(note))


def _sentence(note: Json) -> str:
    what = visible(note["name"]) + (f" ({brief(note['action'])})" if note["request"] else "")
    if note["what"] == "bypassed":
        return f"{_HOW[note['how']]} the gate {what}."
    outcome = OUTCOMES[note["outcome"]].label
    said = f"{what} {'was left ' * (note['outcome'] == 'in_doubt')}{outcome}"
    said += (
        " on a branch that the thread has left" if note["what"] == "other_branch" else " earlier"
    )
    if note["outcome"] == "ran":
        return f"{said}."
    return f"{said}. It may have taken effect: check the idempotency key {visible(note['key'])}."
