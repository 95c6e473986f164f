"""The versions of a list of messages as a conversation, in which each message is said once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from langgraph_evidence.approval.show import listed, visible
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import MARK, like, plain
from langgraph_evidence.render.blocks import MARKERS, Fields, Section, literal
from langgraph_evidence.render.explanation import message_field

Line = tuple[str, str]
"""Who speaks, and what they say."""
_ROLES = ("human", "user", "ai", "assistant", "system", "tool")
_OPENINGS = {
    "new_input": "New input",
    "manual_update": "Edited by hand",
    "fork": "A new branch",
    "unrecorded": "Steps that are not on record one by one",
}


def is_one(found: Json) -> bool:
    """Whether any version of the key is a list with a message in it."""
    lists = (version for version in found["versions"] if isinstance(version["value"], list))
    said = (one for version in lists for one in _messages(version) if _is_message(one))
    return any(one.get("role", one.get("type")) in _ROLES for one in said)


def sections(found: Json) -> Iterator[Section]:
    """A section for each input, edit and change of branch, with all that was said after it."""
    lines: dict[int, list[Line]] = {}
    by_number = {version["number"]: version for version in found["versions"]}
    parts: list[tuple[str, list[Line]]] = []
    last = None
    for number, version in by_number.items():
        lines[number] = new = [line for message in _messages(version) for line in _lines(message)]
        if version["form"] == "whole":
            before = _lines_up_to(version["replaces"], by_number, lines)
            removed = like(version["value"], "removed")
            gone = [(f"{removed}: {who}", text) for who, text in _without(before, new)]
            new = gone + _without(new, before)
        left = version["status"] == "abandoned"
        goes_on = last == (version["replaces"], left)
        if version["reason"] in _OPENINGS or not goes_on:
            parts.append((_heading(version, by_number, last and last[0]), []))
            if version["words"] is not None:
                parts[-1][1].append(("reason given", literal(version["words"])))
        parts[-1][1].extend((f"row {version['seq']}: {who}", text) for who, text in new)
        last = number, left
    for heading, said in parts:
        yield Section(heading, [Fields(said) if said else "Nothing that was said changed."])


def _heading(version: Json, by_number: dict[int, Json], previous: int | None) -> str:
    text = _OPENINGS.get(version["reason"]) or f"From {listed(version['nodes'] or ['a step'])}"
    if version["reason"] in _OPENINGS and version["actor"]:
        text += f", by {version['actor']}"
    if version["replaces"] and version["replaces"] != previous:
        text += f", going back to row {by_number[version['replaces']]['seq']}"
    left = " (on a branch that the thread has left)" * (version["status"] == "abandoned")
    return visible(f"{times.shown(version['time'])}: {text}{left}")


def _lines_up_to(
    number: int | None, by_number: dict[int, Json], lines: dict[int, list[Line]]
) -> list[Line]:
    """All that a version holds: its own lines, after those of the versions that it adds to."""
    chain = []
    while number:
        chain.append(lines[number])
        version = by_number[number]
        number = None if version["form"] == "whole" else version["replaces"]
    return [line for own in reversed(chain) for line in own]


def _without(lines: list[Line], others: list[Line]) -> list[Line]:
    """Each of `others` takes away one line, so a message that is really repeated stays."""
    spare, kept = Counter(map(_unmarked, others)), []
    for line in lines:
        spare[said := _unmarked(line)] -= 1
        if spare[said] < 0:
            kept.append(line)
    return kept


def _unmarked(line: Line) -> tuple[str, ...]:
    """After an erasure, one message can be proven in one version and unproven in the next."""
    return tuple(part.replace(MARK, "") for part in line)


def _is_message(value: Json) -> bool:
    return isinstance(value, dict) and "content" in value and bool({"type", "role"} & value.keys())


def _messages(version: Json) -> Iterator[Json]:
    """A write can be one message or several."""
    for value in version["value"] if version["form"] == "written" else [version["value"]]:
        yield from value if isinstance(value, list) and not _is_pair(value) else [value]


def _is_pair(value: Json) -> bool:
    return isinstance(value, list) and len(value) == 2 and value[0] in _ROLES


def _lines(message: Json) -> Iterator[Line]:
    """What a message says, and a line of its own for each tool that it calls."""
    if _is_pair(message):  # LangGraph takes a pair or a bare text for a message.
        message = {"role": message[0], "content": message[1]}
    elif isinstance(message, str) and message not in MARKERS:
        message = {"role": "user", "content": message}
    if not _is_message(message):
        yield message_field(message)
        return
    rest = dict(message, content=_text(message["content"]))
    calls = rest.pop("tool_calls") if isinstance(rest.get("tool_calls"), list) else []
    if plain(rest.get("type")) == "remove":
        yield "removed", f"the message with the id {literal(rest.get('id'))}"
    elif plain(rest.get("type")) == "tool":
        name, status, _ = (rest.pop(key, None) for key in ("name", "status", "tool_call_id"))
        did = like(status, "error") if status == "error" else "result"
        yield visible(f"{name if plain(name) else 'tool'} {did}"), message_field(rest)[1]
    else:
        who, text = message_field(rest)
        who = "model" if who == "assistant" else who
        if not calls or text != str(like(rest, "(no text)")):
            yield who, text
        for call in calls:
            yield f"{who} calls", _call(call)


def _text(content: Json) -> Json:
    """Content blocks as one text, if they are only text and calls, which have their own lines."""
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        return content
    blocks = [block for block in plain(content) if block.get("type") != "tool_use"]
    if not all(block.get("type") == "text" and type(block.get("text")) is str for block in blocks):
        return content
    return like(content, "\n".join(block["text"] for block in blocks))


def _call(call: Json) -> str:
    if not (isinstance(call, dict) and isinstance(args := call.get("args"), dict)):
        return literal(call)
    given = ", ".join(f"{visible(key)}={literal(value)}" for key, value in args.items())
    return f"{visible(str(call.get('name')))}({given})"
