"""A request in plain text, for a chat interface. No signature covers it, so nothing that signs may
show it or trust it.

It is stored with its payload, and an erasure finds only whole texts. So a field is quoted whole or
not at all, and a personal field is left out together with its path.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.request import Deadline, Header, Request, pointer, walk
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.approval.show import count, label, listed, quoted, visible
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json, canonical, later, timestamp

MAX_CHARACTERS = 2000
_FOR_NOTES = 200
_HEADING = re.compile(r".* \(request [0-9a-f]{8}, rule .*\)\.")
_CUT = "Cut short: {} left out. The console and `sign` show the whole request."


def terms(header: Header, deadline: Deadline) -> list[tuple[str, str]]:
    """Whose request it is, and what happens as time passes: each a label and a text."""
    scope = sorted((header.scope or {}).items())
    found = [(label(("scope", key)), _spelt(value)) for key, value in scope]
    if header.rule.editable:
        found.append(("editable", visible(listed(header.rule.editable))))
    if more := header.rule.escalate:
        start = times.shown(later(header.created, more.after))
        found.append(("escalates", f"{visible(listed(more.roles, 'or'))} may sign from {start}"))
    if end := deadline.time:
        found += [("expires", times.shown(end)), ("on expiry", on_expiry(header, deadline))]
    return found


def roles_now(header: Header, also: Match | None = None) -> list[str]:
    """The rule's own roles, and then any that an escalation or a correction has added."""
    rules = filter(None, [header.rule, also])
    roles = {role for rule in rules for role in rule.roles_at(header.created, timestamp())}
    return [*header.rule.roles, *sorted(roles.difference(header.rule.roles))]


def on_expiry(header: Header, deadline: Deadline) -> str:
    if header.rule.band == "review":
        return "it stays unreviewed"
    return "the action does not run" if deadline.denies else "it is asked again"


def describe(case: Case, request: Request) -> str:
    """At most `MAX_CHARACTERS`. It says what was asked, and not where the request stands now."""
    lines, room, cut, hidden = [], MAX_CHARACTERS - _FOR_NOTES, 0, 0
    for line in (*_heading(case), *_warning(request), *_fields(case, request)):
        if line is None:
            hidden += 1
        elif len(line) >= room:
            cut += 1
        else:
            lines.append(line)
            room -= len(line) + 1
    if hidden:
        lines.append(f"Left out as personal, or after an erasure: {count(hidden, 'field')}.")
    return "\n".join([*lines, _CUT.format(count(cut, "line"))] if cut else lines)


def cover(text: str, keys: Iterable[str], hide: Callable[[str], str]) -> str:
    """If this is a description, `hide` each line under a key that has become personal since."""
    if " (request " not in text[:MAX_CHARACTERS] or len(text) > MAX_CHARACTERS:
        return text
    first, *lines = text.split("\n")
    steps = [label(("_", key))[1:] + end for key in keys for end in ".[:"]
    if not _HEADING.fullmatch(first):
        return text
    return "\n".join([first, *(hide(x) if any(s in x for s in steps) else x for x in lines)])


def needed(rule: Match) -> str:
    return f"{count(rule.quorum, 'signature')} from {listed(rule.roles or ['nobody'], 'or')}"


def _heading(case: Case) -> Sequence[str]:
    header, rule, needs = case.header, case.header.rule, ", and ".join(map(needed, case.rules))
    asks = "went ahead, and its review needs" if rule.band == "review" else "needs"
    first = f"{header.name} {asks} {needs} (request {header.id[:8]}, rule {rule.name})."
    return [visible(first), *(f"{name}: {text}" for name, text in terms(header, case.deadline))]


def _warning(request: Request) -> Sequence[str]:
    history = request.sections["history"]
    events = [e for e in history if isinstance(e, dict)] if isinstance(history, list) else []
    ran = any(event.get("what") in ("ran", "in_doubt") for event in events)
    over = (event.get("detail") for event in events if event.get("what") == "over_limit")
    return [
        *["The same action was let through before, and may have taken effect."] * ran,
        *["An approver has corrected this action."] * bool(request.header.corrects),
        *(visible(f"Over a limit: {detail}.") for detail in over),
    ]


def _fields(case: Case, request: Request) -> Iterator[str | None]:
    """A line for each field of the action and its context, or None if it must not be shown."""
    tags, shown = case.leaves, set[str]()
    if len(request.salts) == len(tags):  # Then both are in the request's own order.
        shown = {at for at, tag in zip(request.salts, tags, strict=True) if "$personal" not in tag}
    for section in ("action", "context"):
        for path, value in walk(request.sections[section], (section,)):
            if pointer(path) not in shown:
                yield None
            elif path != ("context",) or value not in (None, {}, []):
                yield f"{label(path)}: {_spelt(value)}"


def _spelt(value: Json) -> str:
    return quoted(value) if isinstance(value, str) else canonical(value)
