"""What differs between two states of a thread."""

from __future__ import annotations

from collections.abc import Iterator

import orjson

from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import marked, separate


def between(before: dict[str, Json], after: dict[str, Json]) -> dict[str, Json]:
    """Compares two results of `state_at`. `changes` is null if either state is unknown."""
    known = all(isinstance(state["values"], dict) for state in (before, after))
    brief = ("seq", "time", "checkpoint", "gaps", "unproven")
    old, new = marked(before), marked(after)
    found = {
        "thread": before["thread"],
        "before": {key: before[key] for key in brief if key in before},
        "after": {key: after[key] for key in brief if key in after},
        "changes": list(changes(_content(old), _content(new), [])) if known else None,
        "unreduced": sorted(before["unreduced"].keys() | after["unreduced"].keys()),
    }
    return separate(found)


def _content(state: dict[str, Json]) -> Json:
    return state["values"] | {
        name: {
            "seed": channel["seed"] and channel["seed"]["value"],
            "writes": [write["value"] for write in channel["writes"]],
        }
        for name, channel in state["unreduced"].items()
    }


def _text(value: Json) -> bytes:
    """Values are compared as text, because Python takes 1 and true to be equal."""
    return orjson.dumps(value, lambda unproven: unproven.value, option=orjson.OPT_SORT_KEYS)


def changes(old: Json, new: Json, path: list[str | int]) -> Iterator[Json]:
    """A part that was added has no `before`, and one that was removed has no `after`."""
    if isinstance(old, list) and isinstance(new, list):
        # Skip the ends that both lists share, so that an inserted or removed item is one change.
        start, end, most = 0, 0, min(len(old), len(new))
        while start < most and _text(old[start]) == _text(new[start]):
            start += 1
        while start + end < most and _text(old[-1 - end]) == _text(new[-1 - end]):
            end += 1
        old, new = (dict(enumerate(items[start : len(items) - end], start)) for items in (old, new))
    elif not (isinstance(old, dict) and isinstance(new, dict)):
        if _text(old) != _text(new):
            yield {"path": path, "before": old, "after": new}
        return
    for key in old | new:
        if key in old and key in new:
            yield from changes(old[key], new[key], [*path, key])
        elif key in old:
            yield {"path": [*path, key], "before": old[key]}
        else:
            yield {"path": [*path, key], "after": new[key]}
