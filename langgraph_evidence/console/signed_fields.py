"""A request's signed fields, in the forms in which `digest.js` reads them back from the page."""

from __future__ import annotations

import re
from typing import NamedTuple

from langgraph_evidence.approval import correction
from langgraph_evidence.approval.request import SECTIONS, Request, pointer, walk
from langgraph_evidence.approval.show import quoted
from langgraph_evidence.history.queues import Shown
from langgraph_evidence.render import blocks

EVENTS = {
    "action_changed": "The action changed",
    "rule_changed": "The rule changed",
    "expired": "A request ran out of time",
    "ran": "The same action ran",
    "in_doubt": "The same action may have run",
    "corrected": "An approver corrected the action",
    "not_editable": "A correction could not be used",
    "not_authorized": "A signature no longer counted",
    "reject": "A request was rejected",
    "request_changes": "A request was sent back for changes",
    "counted": "A request counts toward a limit",
    "over_limit": "This action is over a limit",
}
"""The words for a history's `what`. `digest.js` has the same table, and reads them back by it."""
_FORMS = {
    "request": re.compile("[0-9a-f]{32}"),
    "what": re.compile("|".join(EVENTS)),
    "time": re.compile(r"[0-9]{4}(-[0-9]{2}){2}T([0-9]{2}:){2}[0-9]{2}\.[0-9]{6}Z"),
    "detail": re.compile(".*", re.DOTALL),
}


class ShownField(NamedTuple):
    label: str
    value: str
    salt: str


class Editable(NamedTuple):
    """A field of the action that the rule lets an approver correct."""

    label: str
    kind: str
    """`text`, `boolean`, `number`, or `whole` for a number that must stay a whole one."""


def sections(request: Request) -> dict[str, list[ShownField]]:
    return {name: _fields(request, name) for name in SECTIONS}


def _fields(request: Request, section: str) -> list[ShownField]:
    content = request.marked[section]
    shown = zip(walk(content), blocks.signed_fields(content), strict=True)
    return [
        ShownField(_numbered(label), value, request.salts.get(pointer((section, *path)), ""))
        for (path, _), (label, value) in shown
    ]


def _numbered(label: str) -> str:
    """A section that is a list counts from one: `[0].what` reads `#1 what`."""
    return re.sub(r"^\[(\d+)\]\.?", lambda item: f"#{int(item[1]) + 1} ", label).rstrip()


def history(request: Request) -> list[dict[str, ShownField]]:
    """Each event's four fields, to be told in words. Empty unless all of them can be."""
    events = request.marked["history"]
    if not (isinstance(events, list) and all(map(_is_event, events))):
        return []
    told = []
    for number, event in enumerate(events):
        texts = event | {"what": EVENTS[event["what"]], "detail": quoted(event["detail"])}
        salts = {key: request.salts[pointer(("history", number, key))] for key in event}
        told.append({key: ShownField(key, texts[key], salts[key]) for key in event})
    return told


def _is_event(event: object) -> bool:
    if not (isinstance(event, dict) and event.keys() == _FORMS.keys()):
        return False
    return all(isinstance(text, str) and _FORMS[key].fullmatch(text) for key, text in event.items())


def editable(item: Shown) -> list[Editable]:
    """Only for a request that is whole."""
    case, found = item.case, []
    if not case.can_be_corrected:
        return []
    labels = (field.label for field in _fields(item.request, "action"))
    # The action's fields come first, in the row as on the page.
    for at, (label, leaf) in enumerate(zip(labels, item.request.leaves, strict=False)):
        if not correction.fault_of(case.header.rule, leaf.path[1:], leaf.value, leaf.value):
            number = "whole" if at in case.opened.whole else "number"
            kind = {str: "text", bool: "boolean"}.get(type(leaf.value), number)
            found.append(Editable(label, kind))
    return found
