"""Working out what an erasure takes from one thread, and what it cannot. Nothing here writes."""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from langgraph_evidence.approval.request import SECTIONS, walk
from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.pre_adoption import PreAdoption
from langgraph_evidence.privacy.scrub import FLAG, Scrubber, as_text, is_searchable
from langgraph_evidence.privacy.walker import uses
from langgraph_evidence.record import kinds
from langgraph_evidence.record.decode import REFERENCE, references
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store.read import Values

PHRASE = 8  # A personal text of fewer bytes is found only as a word of its own.
_PEOPLE = {"thread", "approver", "approvers", "app_version"}
_BASE64 = re.compile(r'\{"\$(?:bytes":|opaque":\["[^"]*",)"([^"]*)"')
# People spell these objects differently from how they are stored, so a plain search misses them.
_RESPELT = ('["uuid","UUID",', '["datetime","date",')
_HEX = r"""\\{0,32}["'][:,] ?\\*["']([0-9a-f]{32})\\*["']"""
_FIELD_SALT = re.compile(rf"""["']/(?:{"|".join(SECTIONS)})[^"']*?{_HEX}""")
_REASON_SALT, _REASON = re.compile(rf"""["']salt{_HEX}"""), re.compile(r"""["']text\\*["']:""")


@dataclass
class Removals:
    left: dict[str, str | None] = field(default_factory=dict)
    """By digest, each value that is removed, with the body of its remainder if it has one."""
    finder: Finder = field(default_factory=Finder)
    """Finds the removed texts."""
    remaining: list[str] = field(default_factory=list)
    """Messages about the places from which a text cannot be removed."""


def everything(rows: Sequence[Row], values: Values) -> Removals:
    """Removes every value except the reasons for earlier erasures."""
    kept = set()
    for row in rows:
        digest = row.reason["$ref"] if isinstance(row, kinds.Erased) else None
        while digest and digest not in kept:
            kept.add(digest)
            digest = values.erased.get(digest)
    return Removals(dict.fromkeys(values.bodies.keys() - kept))


def _contains(finder: Finder, body: str) -> bool:
    """Whether the text is in a value, as content or as a name."""
    return finder.finds(REFERENCE.sub("", body)) or any(
        finder.finds(as_text(b64decode(data))) for data in _BASE64.findall(body)
    )


def texts(
    rows: Sequence[Row],
    values: Values,
    older: PreAdoption,
    containing: str | None,
    personal: frozenset[str] | None,
) -> Removals:
    """Removes the text `containing` or, given `personal` keys, their fields that contain it.

    With keys and no text, all of their fields are removed.
    """
    bodies = values.bodies | older.bodies
    asked = Finder([containing] if containing else [])
    removals = Removals(finder=asked)
    if containing and not any(
        _contains(asked, body) or any(form in body for form in _RESPELT) for body in bodies.values()
    ):
        return removals
    keys = personal or frozenset()
    scrubber = Scrubber(bodies, values.erased, keys)
    scrubber.names = set(_names(rows))
    scrubber.survey([*uses(rows, keys), *older.uses(keys)])
    scrubber.chosen = lambda found: not containing or any(map(asked.finds, found))
    anywhere, words, short = {containing} if containing else set(), set[str](), set[str]()
    if personal is not None:
        anywhere.clear()
        chosen = filter(scrubber.chosen, scrubber.fields)
        for text in {text.strip() for found in chosen for text in found}:
            size = len(text.encode(errors="replace"))
            (short if not is_searchable(text) else words if size < PHRASE else anywhere).add(text)
    removals.finder = Finder(anywhere, words)

    # With its salt and digest, an erased text could be guessed. Payloads and receipts hold copies
    # of salts, so those go too. That can change more salted values, hence the loop.
    salted = _with_shared_salts(rows, values)
    salts = {*_salts_in(bodies.values()), *(values.salts[digest] for digest in salted)}
    for _ in range(len(salted) + 2):
        kept = {values.salts[digest] for digest in salted if digest not in removals.left}
        gone = salts - kept if removals.left else set()
        scrubber.names = (scrubber.names | kept) - gone
        scrubber.finder = Finder(anywhere | gone, words)
        before = removals.left
        removals.left = {d: new for d in bodies if (new := scrubber.remainder(d)) != bodies[d]}
        if (
            bool(before) == bool(removals.left)
            and salted & before.keys() == salted & removals.left.keys()
        ):
            break
    if named := sum(
        _contains(removals.finder, body or "") for body in (bodies | removals.left).values()
    ):
        removals.remaining.append(
            f"{named} value(s) keep the text in the name of a class, field, channel, node or call"
        )
    if short := short - {FLAG, ""}:
        removals.remaining.append(
            f"{len(short)} personal text(s) are too short to search for, and go only from their "
            "own fields"
        )
    return removals


def _names(rows: Sequence[Row]) -> Iterator[str]:
    """The names and ids in rows, except people's. Rows never change, so values must keep these."""
    for row in rows:
        for path, value in walk(dict(row.fields)):
            if type(value) is str and _PEOPLE.isdisjoint(path):
                yield value


def _with_shared_salts(rows: Sequence[Row], values: Values) -> set[str]:
    """The values whose salts are handed out: the fields of requests, and signed reasons."""
    handed_out = (row for row in rows if row.kind in ("request", "receipt"))
    return {digest for row in handed_out for digest in references(row.body)} & values.bodies.keys()


def _salts_in(bodies: Iterable[str]) -> Iterator[str]:
    """Every salt that a value quotes, also from refused receipts or another thread's payloads."""
    for body in bodies:
        yield from _FIELD_SALT.findall(body)
        if _REASON.search(body):
            yield from _REASON_SALT.findall(body)


def in_rows(finder: Finder, thread: str, rows: Sequence[Row]) -> list[str]:
    """Messages about the rows that hold the text. A row can never be changed."""
    found = ["the thread's id holds the text"] * finder.finds(thread)
    fields = {
        f"{row.kind}.{path[0]}": None
        for row in rows
        if finder.finds(row.body)
        for path, value in walk(dict(row.fields))
        if path[-1] != "thread" and type(value) is str and finder.finds(value)
    }
    return found + [f"rows hold the text in {', '.join(fields)}"] * bool(fields)
