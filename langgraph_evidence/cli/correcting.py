"""`sign --set`: reading a correction as it is typed, and showing it before it is signed."""

from __future__ import annotations

import re
from collections.abc import Sequence

from langgraph_evidence.approval import correction
from langgraph_evidence.approval.conditions import number
from langgraph_evidence.approval.receipt import Edit
from langgraph_evidence.approval.request import Request
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render.blocks import side_by_side

_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30})?")


def edit_from(request: Request, pairs: Sequence[str]) -> Edit:
    wanted: dict[str, Json] = {}
    for path, equals, text in (pair.partition("=") for pair in pairs):
        if not equals or (path := path.strip()) in wanted:
            raise EvidenceError("give --set as PATH=VALUE, such as amount=300, once for each field")
        wanted[path] = _like(correction.leaf_at(request, path)[1], text)
    return correction.edit_of(request, wanted)


def _like(old: Json, text: str) -> Json:
    """A value of the old one's kind. What cannot be read as one stays text, and is refused."""
    word = text.strip().lower()
    if isinstance(old, bool):
        return {"true": True, "false": False}.get(word, text)
    if isinstance(old, int | float) and _NUMBER.fullmatch(word):
        value = float(word) if "." in word.rstrip("0").rstrip(".") else int(word.partition(".")[0])
        if "." in word and number(value) != number(word):
            raise EvidenceError(f"{word} cannot be signed exactly as a number; give fewer digits")
        return value
    return text


def preview(request: Request, edit: Edit | None) -> tuple[Request, list[tuple[str, str]]]:
    """The request that is to be signed, and a line for each change."""
    if edit is None:
        return request, []
    corrected = correction.corrected(request, edit)
    changed = side_by_side(request.sections["action"], corrected.sections["action"]).rows
    return corrected, [("You change", f"{name} from {old} to {new}") for name, old, new in changed]
