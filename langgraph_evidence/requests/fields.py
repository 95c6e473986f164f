"""A request, put together from the values that hold its fields."""

from __future__ import annotations

from collections import Counter
from itertools import dropwhile
from typing import NamedTuple

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.request import Path, Request, assemble, fitting, is_field, pointer
from langgraph_evidence.record.canonical import ERASED, Json, canonical
from langgraph_evidence.record.decode import MISSING, DamagedValue, parse_value
from langgraph_evidence.record.unproven import Marking, Unproven, holds, plain
from langgraph_evidence.store import read
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op

WITHHELD = "[withheld]"


class Disclosed(NamedTuple):
    leaves: list[tuple[Path, Json]]
    """In the request's own order. What was left in a field's place is `Unproven`."""
    proven: dict[str, Path]
    """By digest."""
    gone: Counter[str]
    """How many fields are gone together with their paths, by the mark that says why."""
    all_askers: bool
    """False if someone who asked may have been among the fields that are not proven."""
    lost_action: bool
    """A field that stood among the action's is gone, or now stands elsewhere."""


def disclosed(case: Case, values: Marking) -> Disclosed:
    """The request's fields, as far as they can still be read.

    Text that an erasure left for a field is not signed. So it counts only if it is a single leaf
    at a path that no other field has: otherwise it could hide a signed field.
    """
    digests = case.fields
    proven = {d: parse_value(d, values.bodies[d]) for d in digests if values.proves(d)}
    found = {d: proven[d] if d in proven else values.unmarked.top({"$ref": d}) for d in digests}
    for digest, field in proven.items():
        if not is_field(field, len(digests)):
            raise DamagedValue(digest, "it is not a field of a request")
    paths = {digest: tuple(field[0]) for digest, field in proven.items()}
    others = [digest for digest in found if digest not in proven]
    fits = fitting(paths.values(), [found[digest] for digest in others], len(digests))
    counted = dict(zip(others, fits, strict=True))
    leaves, gone = [], Counter[str]()
    for digest, field in found.items():
        if counted.get(digest, True):
            leaves.append((tuple(field[0]), field[1] if digest in proven else Unproven(field[1])))
        else:
            gone[_marker(digest, values)] += 1
    sections = [field[0][0] if counted.get(name, True) else None for name, field in found.items()]
    all_askers = _all_askers([paths.get(digest) for digest in digests])
    return Disclosed(leaves, paths, gone, all_askers, _lost_action(sections))


def _marker(digest: str, values: Marking) -> str:
    left = values.left_of(digest)
    if left in values.doubted:
        return WITHHELD
    return ERASED if left is None or (left != digest and left in values.bodies) else MISSING


def _lost_action(sections: list[str | None]) -> bool:
    """The row lists the action's fields first. None is a field of which nothing is left."""
    after = list(dropwhile(lambda section: section == "action", sections))
    return after[:1] == [None] or "action" in after


def _all_askers(paths: list[Path | None]) -> bool:
    """The row lists the askers in order, and the history next. None is a field without proof."""
    places = [n for n, path in enumerate(paths) if path and path[0] == "asked_by"]
    if not places or paths[places[0]] not in (("asked_by",), ("asked_by", 0)):
        return False
    return None not in paths[places[0] : places[-1] + 2]


def request_from(case: Case, values: read.Values) -> Request:
    """The request, with whatever is left of its fields. Only the proven ones have salts.

    A gate knows an incomplete action by `[erased]`, so that is put in if a remainder lacks it.
    """
    found = disclosed(case, values.marking)
    salts = {pointer(path): values.salts[digest] for digest, path in found.proven.items()}
    mark = WITHHELD if values.doubted else ERASED  # No gate reads an export.
    sections = assemble(
        (path, mark if holds(leaf) and not _says(f"{path}{leaf}", mark) else plain(leaf))
        for path, leaf in found.leaves
    )
    if found.lost_action and ERASED not in canonical(action := sections["action"]):
        if isinstance(action, dict):
            action[ERASED] = ERASED
        elif isinstance(action, list):
            action.append(ERASED)
    return Request(case.header, sections, salts)


def _says(text: str, mark: str) -> bool:
    return ERASED in text or mark in text


def load_request(cipher: Cipher, case: Case) -> Op[Request]:
    return request_from(case, (yield from read.values(cipher, case.opened.thread, case.fields)))
