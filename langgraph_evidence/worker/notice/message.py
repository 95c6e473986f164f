"""What a destination is sent: an event for programs, or a few lines for people."""

from __future__ import annotations

import re
from typing import Any, TypeAlias
from urllib.parse import quote

from langgraph_evidence.approval.show import visible
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.requests.notices import Notice

Event: TypeAlias = dict[str, Any]
MAX_CHARACTERS = 200
_HEADLINES = {
    "waiting": "{} waits for a signature",
    "reminder": "Reminder: {} still waits for a signature",
    "escalated": "Escalated: {} still waits for a signature",
    "decided": "{} has its verdict",
    "expired": "{} has expired",
    "attention": "{} needs attention",
}
_WHY = {
    "in_doubt": "Its action was let through, and nobody knows whether it took effect.",
    "expired": "It has expired, and no worker has taken up its thread.",
    "failing": "Its thread fails to go on.",
    "stranded": "No worker can go on with its thread.",
}
# All but letters, digits, spaces, hyphens, and underscores inside a word. Even a dot makes a link.
_MAY_BE_MARKUP = re.compile(r"[^\w -]|(?<![^\W_])_|_(?![^\W_])")
_CONSOLE = re.compile(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?")


def console(url: object) -> str | None:
    if url is not None and not (isinstance(url, str) and _CONSOLE.fullmatch(url)):
        raise EvidenceError(
            'the console\'s URL must be like "https://approvals.example.com", with no password '
            "or query"
        )
    return url and url.rstrip("/")


def event(notice: Notice, console_url: str | None) -> Event:
    return {
        "id": notice.id,
        "type": notice.type,
        "request": notice.request,
        "name": notice.name,
        "thread": notice.thread,
        "roles": list(notice.roles),
        "url": console_url and f"{console_url}/requests/{quote(notice.request, safe='')}",
        **({"why": notice.why} if notice.why else {}),
    }


def title_and_body(event: Event) -> tuple[str, str]:
    title = _HEADLINES[event["type"]].format(f"Request {_inert(event['request'][:8])}")
    lines = [
        _WHY.get(event.get("why", "")),
        f"Name: {_inert(event['name'])}",
        f"Thread: {_inert(event['thread'])}",
        f"Request: {_inert(event['request'])}",
        f"Roles: {', '.join(map(_inert, event['roles'])) or 'any'}",
        f"Notice: {_inert(event['id'])}",
        event["url"],
    ]
    return f"{title} ({_inert(event['name'])})", "\n".join(filter(None, lines))


def _inert(text: str) -> str:
    """Services differ in what they take for markup, a mention or a link, and in how to escape it.

    None of them reads anything into a character that is written as in a URL: `%3C` for `<`.
    """
    shown = visible(text[:MAX_CHARACTERS])
    coded = _MAY_BE_MARKUP.sub(lambda found: "".join(f"%{n:02X}" for n in found[0].encode()), shown)
    return coded + "…" * (len(text) > MAX_CHARACTERS)
