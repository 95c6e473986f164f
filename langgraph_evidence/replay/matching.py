"""Pairing what happens now with what is on record, by place and by content."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from langchain_core.messages import BaseMessage, message_chunk_to_message
from pydantic import BaseModel

from langgraph_evidence.approval.show import label
from langgraph_evidence.history import diff
from langgraph_evidence.record.canonical import ERASED, SAFE_INTEGER, Json, new_id, sha256
from langgraph_evidence.render.blocks import literal

T = TypeVar("T")
UNREACHED = "the replay stopped without reaching it"
_SALT = new_id()


def comparable(value: Any) -> Json:
    """A value as JSON to compare and to show. Messages lose their ids, which differ in each run."""
    if isinstance(value, BaseMessage):
        calls = [{"name": c["name"], "args": c["args"]} for c in getattr(value, "tool_calls", ())]
        kind = getattr(value, "role", message_chunk_to_message(value).type)
        parts = {"type": kind, "content": value.content, "name": value.name, "tool_calls": calls}
        return comparable({key: part for key, part in parts.items() if part})
    if hasattr(value, "get_secret_value"):
        return f"[secret {sha256(_SALT + repr(value.get_secret_value()))[:16]}]"
    if isinstance(value, BaseModel):
        return comparable(dict(iter(value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {
            field.name: comparable(getattr(value, field.name))
            for field in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return {k if type(k) is str else f"<{k!r}>": comparable(item) for k, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return list(map(comparable, value))
    if isinstance(value, set | frozenset):
        return sorted(map(comparable, value), key=text)
    if value is None or type(value) in (str, bool):
        return value
    if type(value) in (int, float) and abs(value) <= SAFE_INTEGER and math.isfinite(value):
        return value
    return comparable(value.tolist()) if hasattr(value, "tolist") else f"<{value!r}>"


def text(content: Json) -> str:
    return json.dumps(content, sort_keys=True)


def changes(then: Json, now: Json, *path: str) -> Iterator[str]:
    for change in diff.changes(then, now, list(path)):
        old, new = (literal(change[k]) if k in change else "absent" for k in ("before", "after"))
        where = label(tuple(change["path"]))
        if ERASED in str(
            change.get("before")
        ):  # The new value may be the very one that was erased.
            yield f"{where} was {ERASED}, and cannot be compared"
        else:
            yield f"{where} was {old}, and is now {new}"


class RecordedItems(Generic[T]):
    """Recorded items of one kind. Each is handed out once, and only for equal content."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._left: dict[tuple[str, str], deque[tuple[Json, T]]] = defaultdict(deque)
        self._unmatched: list[tuple[str, Json]] = []

    def add(self, place: str, content: Json, item: T) -> None:
        self._left[place, text(content)].append((content, item))

    def take(self, place: str, content: Json) -> T | None:
        if same := self._left.get((place, text(content))):
            return same.popleft()[1]
        self._unmatched.append((place, content))
        return None

    def differences(self, stopped: bool, quote: Callable[[Json], str]) -> Iterator[tuple[str, str]]:
        """Unequal items are paired only now, or a changed call could take its sibling's record."""
        left: dict[str, deque[Json]] = defaultdict(deque)
        for (place, _), items in self._left.items():
            left[place] += (content for content, _ in items)
        for place, now in self._unmatched:
            if left[place]:
                yield from ((place, change) for change in changes(left[place].popleft(), now))
            else:
                yield place, f"is not on record: {quote(now)}"
        fate = UNREACHED if stopped else "did not happen now"
        for place, contents in left.items():
            yield from ((place, f"is on record, and {fate}") for _ in contents)
