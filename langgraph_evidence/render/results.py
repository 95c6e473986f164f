"""The ledger's smaller results as sections, each by the name of its method."""

from __future__ import annotations

from collections.abc import Container, Iterator

from langgraph_evidence.approval.request import SECTIONS, Request
from langgraph_evidence.approval.show import count, label, listed, visible
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import marked
from langgraph_evidence.render import warnings
from langgraph_evidence.render.blocks import (
    Block,
    Fields,
    Section,
    leaves,
    legend,
    literal,
    table_or,
    time_and_row,
)
from langgraph_evidence.render.terms import corrections, deadline, progress, terms

_GAPS = {
    "adopted": "The log took this thread over at row {seq}. What came before is not recorded.",
    "altered": "At row {seq} the thread went on from state that the log does not have.",
    "unsaved": "{steps} before this state went unsaved, as the run kept only its last state.",
    "behind": "The state at row {seq} was never saved. This is the last one before it.",
    "no_checkpoint": "No state had been saved by row {seq}.",
    "deleted": "The thread was deleted at row {seq}. Ask for a row before that.",
    "removed": "At row {seq} this state was taken from the application's tables. It is in the "
    "log alone, so its config finds nothing.",
    "unproven_keys": "Part of the state at row {seq} was erased. That it had no other keys is "
    "unproven.",
    "incomplete": "The writes to {channel} go back beyond row {seq}, where the record starts.",
}


def request(payload: Json, edited: Container[str] | None = None) -> list[Section]:
    """An interrupt's payload, with its warnings if it still waits for a signature.

    For one that waits, `edited` has the ids of the requests whose threads were edited since.
    """
    parsed, signers = Request.from_payload(payload), payload["signed_by"]
    header, rule = parsed.header, parsed.header.rule
    about = {
        "gate": header.name,
        "thread": header.thread,
        "rule": f"{rule.name} ({rule.band})",
        "signed by": listed(signers or ["nobody"]),
        "asked": times.shown(header.created),
        **({} if deadline(payload).time else {"expires": "never"}),
    }
    fields = [item for name in SECTIONS for item in leaves(parsed.marked[name], name)]
    fields += [(name, visible(text)) for name, text in about.items()]
    fields += [("for", progress(payload)), *corrections(payload)]
    fields += [*terms(header, deadline(payload)), ("digest", visible(payload["digest"]))]
    cautions = [] if edited is None else warnings.lines(parsed, parsed.id in edited)
    return [Section(visible(f"Request {header.id}"), [*map(visible, cautions), Fields(fields)])]


def requests(payloads: Json, edited: Container[str] | None = None) -> list[Section]:
    sections = [section for payload in payloads for section in request(payload, edited)]
    return sections or [Section("No requests", [])]


def attention(items: Json) -> list[Section]:
    rows = [
        [visible(text) for text in (one["request"][:12], one["thread"], one["why"], one["message"])]
        for one in items
    ]
    columns = ("request", "thread", "why", "what happened")
    return [Section("Needs attention, oldest first", [table_or("Nothing.", columns, rows)])]


def threads(items: Json) -> list[Section]:
    rows = []
    for item in items:
        first, last = times.shown(item["first"]), times.shown(item["last"])
        size = "archived" if item["archived"] else f"{item['rows']:,}"
        rows += [(visible(item["thread"]), size, first, last, str(item["waiting"]))]
    columns = ("thread", "rows", "first", "last", "undecided")
    return [Section("Threads", [table_or("None.", columns, rows)])]


def gaps(point: Json) -> list[str]:
    """What the record lacks about a state, in sentences."""
    return [
        visible(_GAPS[gap["what"]].format(**gap | {"steps": count(gap.get("steps", 0), "step")}))
        for gap in point["gaps"]
    ]


def _point(point: Json) -> Iterator[Block]:
    if saved := point["checkpoint"]:
        about = {
            "checkpoint": saved["id"],
            "saved": time_and_row(saved),
            "inside": saved["ns"],
            "next": ", ".join(saved["next"]),
        }
        yield Fields([(name, visible(text)) for name, text in about.items() if text])
    yield from gaps(point)


def state(found: Json) -> list[Section]:
    found = marked(found)
    heading = visible(f"Thread {found['thread']} at row {found['seq']}")
    parts, values = [Section(heading, [*_point(found), *legend(found)])], found["values"]
    if values:
        path = () if isinstance(values, dict) and "$opaque" not in values else ("state",)
        parts.append(Section("State", [Fields(leaves(_brief(values), *path))]))
    elif values is not None and not found["unreduced"]:
        parts.append(Section("State", ["No key had a value yet."]))
    if found["input"] is not None:
        parts.append(Section("Input, not yet applied", [Fields(leaves(found["input"], "input"))]))
    for name, channel in found["unreduced"].items():
        seed = channel["seed"]
        start = leaves(seed["value"], "seed") if seed else [("seed", "none on record")]
        said = (
            "This key is a DeltaChannel. Its value is the seed with these writes applied by the "
            "application's reducer, which the log does not hold."
        )
        blocks: list[Block] = [said, Fields(start + _writes(channel["writes"]))]
        parts.append(Section(f"{visible(name)}, unreduced", blocks))
    if found["pending"]:
        parts.append(Section("Written since, not yet applied", [Fields(_writes(found["pending"]))]))
    return parts


def _brief(value: Json) -> Json:
    """The value without the empty fields that LangChain gives every message."""
    if isinstance(value, list):
        return [_brief(item) for item in value]
    if not isinstance(value, dict):
        return value
    if {"type", "content", "additional_kwargs", "response_metadata"} <= value.keys():
        kept = {key: part for key, part in value.items() if part not in (None, [], {})}
        return {"type": value["type"], "content": value["content"]} | kept
    return {key: _brief(item) for key, item in value.items()}


def _writes(writes: Json) -> list[tuple[str, str]]:
    return [
        (f"row {write['seq']}: {name}", text)
        for write in writes
        for name, text in leaves(write["value"], write["channel"])
    ]


def diff(found: Json) -> list[Section]:
    found = marked(found)
    parts = [
        Section(f"{side.title()}: row {found[side]['seq']}", list(_point(found[side])))
        for side in ("before", "after")
    ]
    items = [
        (f"{sign} {label(tuple(change['path']))}", literal(change[side]))
        for change in found["changes"] or ()
        for sign, side in (("-", "before"), ("+", "after"))
        if side in change
    ]
    unknown = "Not known: one of the two points has no readable state."
    blocks: list[Block] = [
        unknown if found["changes"] is None else Fields(items) if items else "Nothing differs."
    ]
    if found["unreduced"]:
        names = visible(listed(found["unreduced"]))
        blocks.append(f"Compared unreduced, as seed and writes: {names}.")
    if any("unproven" in found[side] for side in ("before", "after")):
        blocks.append("Part of the state is unproven, so a change to that part may not show.")
    return [*parts, Section("Changes", [*blocks, *legend(found)])]


def cost(found: Json) -> list[Section]:
    def money(line: Json) -> str:
        known = f"{line['known']} {found['currency']}"
        if line["cost"] is not None:
            return known
        priced = line["calls"] - line["unknown"]
        return f"unknown; {known} for {count(priced, 'priced call')}" if priced else "unknown"

    def used(line: Json, key: str) -> str:
        if line["uncounted"] == line["calls"]:
            return "unknown"
        return f"{'at least ' * bool(line['uncounted'])}{line[key]:,}"

    rows = []
    for line in found["models"]:
        tokens = used(line, "input_tokens"), used(line, "output_tokens")
        model = visible(line["model"] or "(unnamed)")
        rows.append((model, f"{line['calls']:,}", *tokens, money(line)))
    columns = ("model", "calls", "tokens in", "tokens out", "cost")
    blocks = [table_or("No model call is on record.", columns, rows)]
    if found["uncaptured"]:
        blocks.append(f"Capture was off in {count(found['uncaptured'], 'run')}.")
    if found["unknown"]:
        blocks.append(
            "A cost is unknown if the model has no price, or its tokens were not recorded."
        )
    return [Section("Cost", [*blocks, f"Total: {money(found)}"])]
