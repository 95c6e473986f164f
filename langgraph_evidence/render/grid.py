"""The grid of threads and stages, as a table with notes."""

from __future__ import annotations

from langgraph_evidence.approval.show import visible
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import marked
from langgraph_evidence.render.blocks import Section, Table, legend, nonempty


def sections(grid: dict[str, Json]) -> list[Section]:
    grid = marked(grid)
    columns = ["thread", *(visible(stage["label"]) for stage in grid["stages"])]
    rows, stale = [], []
    for thread in grid["threads"]:
        name, cells = visible(thread["thread"]), thread["cells"].values()
        rows.append([name, *(str(cell["status"]).replace("_", " ") for cell in cells)])
        stale += [f"{name}: {item['text']}" for item in thread["stale"]]
    unreadable = [f"{visible(thread['thread'])}: {thread['why']}" for thread in grid["unreadable"]]
    return nonempty(
        Section("Grid", [Table(columns, rows) if rows else "No threads to show.", *legend(grid)]),
        Section("Stale", stale),
        Section("Cannot be read", unreadable),
    )
