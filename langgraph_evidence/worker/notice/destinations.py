"""Reading `notify=`: the destinations, the roles that each serves, and their names in the log."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.requests.notices import Notice, Told
from langgraph_evidence.worker.notice.message import Event
from langgraph_evidence.worker.notice.senders import Service, Webhook

Send: TypeAlias = Callable[[Event], object]
Notify: TypeAlias = Mapping[str, Sequence[str | Send]]
EVERY_ROLE = "*"


@dataclass
class Destination:
    send: Send
    kind: str
    names: dict[str, str] = field(default_factory=dict)
    """By role: its kind, and from the second of that kind a number. Nothing of a secret goes into
    a name, not even a digest, so a new token does not make it a new destination."""

    def serves(self, notice: Notice) -> set[Told]:
        return {told for told in self.names.items() if told[0] in (EVERY_ROLE, *notice.roles)}

    def is_owed(self, notice: Notice) -> bool:
        return bool(serves := self.serves(notice)) and serves.isdisjoint(notice.told)

    def __str__(self) -> str:
        role, name = next(iter(self.names.items()))
        return f"{name} of role {role}"


@contextmanager
def naming(source: str, role: object, number: int) -> Iterator[None]:
    """Says in an error which destination it is about."""
    # Someone may have put the URL where the role belongs.
    if not (isinstance(role, str) and re.fullmatch(r"\S(.*\S)?", role) and "://" not in role):
        raise EvidenceError(f'{source}: each key must be a role or "*", with no space around it')
    try:
        yield
    except EvidenceError as error:
        raise EvidenceError(f"{source}: destination {number} of role {role!r}: {error}") from None


def listed(given: object) -> list[object]:
    return list(given) if isinstance(given, list | tuple) else [given]


def destinations(notify: object, source: str = "notify") -> list[Destination]:
    """One that several roles share is listed once, and so gets each notice once."""
    if not isinstance(notify, Mapping):
        raise EvidenceError(f'{source} must map roles to lists, as in {{"finance": [url]}}')
    seen: list[object] = []
    found: list[Destination] = []
    for role, given in notify.items():
        kinds = Counter[str]()
        for number, item in enumerate(listed(given), 1):
            with naming(source, role, number):
                if item not in seen:
                    found.append(_destination(item))
                    seen.append(item)
            destination = found[seen.index(item)]
            kinds[kind := destination.kind] += 1
            destination.names.setdefault(role, f"{kind} {kinds[kind]}" if kinds[kind] > 1 else kind)
    return found


def _destination(item: object) -> Destination:
    if isinstance(item, str):
        return Destination(service := Service(item.strip()), service.scheme)
    if isinstance(item, Webhook):
        return Destination(item, "webhook")
    if callable(item):
        return Destination(item, f"function {getattr(item, '__name__', type(item).__name__)}")
    raise EvidenceError("it must be an Apprise URL, a webhook or a function")
