"""Working out what an erasure takes from one thread, and what it cannot. Nothing here writes."""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import orjson

from langgraph_evidence.approval.request import SECTIONS, walk
from langgraph_evidence.privacy.binary import as_text
from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.pre_adoption import Older
from langgraph_evidence.privacy.scrub import DATA, FLAG, Kind, Role, Scrubber
from langgraph_evidence.record.decode import REFERENCE, references
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store.read import Values

# In bytes of UTF-8. A personal text shorter than a word is too common to say whose it is, and
# one shorter than a phrase is left alone inside a longer word.
WORD, NUMBER, PHRASE = 4, 5, 8
_PEOPLE = {"thread", "approver", "approvers", "app_version"}
_BASE64 = re.compile(r'\{"\$(?:bytes":|opaque":\["[^"]*",)"([^"]*)"')
_RESPELT = ('["uuid","UUID",', '["datetime","date",')
_HEX = r"""\\{0,32}["'][:,] ?\\*["']([0-9a-f]{32})\\*["']"""
_FIELD_SALT = re.compile(rf"""["']/(?:{"|".join(SECTIONS)})[^"']*?{_HEX}""")
_REASON_SALT, _REASON = re.compile(rf"""["']salt{_HEX}"""), re.compile(r"""["']text\\*["']:""")


@dataclass
class Cuts:
    """By digest, the body that is left of each value that goes, if any."""

    left: dict[str, str | None] = field(default_factory=dict)
    finder: Finder = field(default_factory=Finder)
    """Finds what was taken out."""
    remaining: list[str] = field(default_factory=list)


def everything(rows: Sequence[Row], values: Values) -> Cuts:
    """All but the reasons for earlier erasures."""
    kept = set()
    for row in rows:
        digest = row.fields["reason"]["$ref"] if row.kind == "erased" else None
        while digest and digest not in kept:
            kept.add(digest)
            digest = values.erased.get(digest)
    return Cuts(dict.fromkeys(values.bodies.keys() - kept))


def holds(finder: Finder, body: str) -> bool:
    """Whether the text is in a value, as content or as a name."""
    return finder.finds(REFERENCE.sub("", body)) or any(
        finder.finds(as_text(b64decode(data))) for data in _BASE64.findall(body)
    )


def texts(
    rows: Sequence[Row],
    values: Values,
    older: Older,
    containing: str | None,
    personal: frozenset[str] | None,
) -> Cuts:
    """`containing` alone, or the `personal` fields: all of them, or those that contain it."""
    bodies = values.bodies | older.bodies
    asked = Finder([containing] if containing else [])
    cuts = Cuts(finder=asked)
    if containing and not any(
        holds(asked, body) or any(form in body for form in _RESPELT) for body in bodies.values()
    ):
        return cuts
    keys = personal or frozenset()
    scrubber = Scrubber(bodies, values.erased, keys)
    scrubber.names = set(_names(rows))
    scrubber.survey([*_roots(rows, keys), *older.roots(keys)])
    scrubber.chosen = lambda found: not containing or any(map(asked.finds, found))
    anywhere, words, short = {containing} if containing else set(), set[str](), set[str]()
    if personal is not None:
        anywhere.clear()
        for text in {
            t.strip() for found in filter(scrubber.chosen, scrubber.fields) for t in found
        }:
            size = len(text.encode(errors="replace"))
            least = NUMBER if text.isdigit() else WORD
            (short if size < least else words if size < PHRASE else anywhere).add(text)
    cuts.finder = Finder(anywhere, words)

    # A salt beside its digest would let the erased text be guessed, and payloads and receipts
    # carry copies. So the only salts to stay are those of values that stay.
    salted, salts = _own_salts(rows, values), set(_salts_in(bodies.values()))
    for _ in range(len(salted) + 2):
        kept = {values.salts[digest] for digest in salted if digest not in cuts.left}
        gone = (salts | {values.salts[digest] for digest in salted}) - kept if cuts.left else set()
        scrubber.names = (scrubber.names | kept) - gone
        scrubber.finder = Finder(anywhere | gone, words)
        before = cuts.left
        cuts.left = {d: new for d in bodies if (new := scrubber.remainder(d)) != bodies[d]}
        if bool(before) == bool(cuts.left) and salted & before.keys() == salted & cuts.left.keys():
            break
    if named := sum(holds(cuts.finder, body or "") for body in (bodies | cuts.left).values()):
        cuts.remaining.append(
            f"{named} value(s) keep the text in the name of a class, field, channel, node or call"
        )
    if short := short - {FLAG, ""}:
        cuts.remaining.append(
            f"{len(short)} personal text(s) are too short to search for, and go only from their "
            "own fields"
        )
    return cuts


def _roots(rows: Sequence[Row], keys: frozenset[str]) -> Iterator[tuple[str, Role]]:
    for row in rows:
        for name, part in row.fields.items():
            if name == "fields" and row.kind == "request":
                for tag, digest in (pair for leaf in part for pair in leaf.items()):
                    yield digest, Role(Kind.FIELD, (1,) if tag == "$personal" else ())
            elif type(part) is dict:
                role = _role(row, name, keys)
                yield from ((digest, role) for digest in references(orjson.dumps(part).decode()))


def _role(row: Row, name: str, keys: frozenset[str]) -> Role:
    if name == "data" and "writes" in row.fields:
        channels = enumerate(row.fields["writes"])
        return Role(Kind.WRITES, tuple(at for at, (_, channel) in channels if channel in keys))
    return {
        ("checkpoint", "data"): Role(Kind.CHECKPOINT),
        ("model", "tools"): Role(Kind.SCHEMA),
        ("model", "params"): Role(Kind.SCHEMA),
    }.get((row.kind, name), DATA)


def _names(rows: Sequence[Row]) -> Iterator[str]:
    """What rows hold for good, and values must go on matching. People are not among it."""
    for row in rows:
        for path, value in walk(dict(row.fields)):
            if type(value) is str and _PEOPLE.isdisjoint(path):
                yield value


def _own_salts(rows: Sequence[Row], values: Values) -> set[str]:
    """The values whose salts are handed out: the fields of requests, and signed reasons."""
    handed_out = (row for row in rows if row.kind in ("request", "receipt"))
    return {digest for row in handed_out for digest in references(row.body)} & values.bodies.keys()


def _salts_in(bodies: Iterable[str]) -> Iterator[str]:
    """Also those of receipts that were refused, and of other threads' payloads."""
    for body in bodies:
        yield from _FIELD_SALT.findall(body)
        if _REASON.search(body):
            yield from _REASON_SALT.findall(body)


def in_rows(finder: Finder, thread: str, rows: Sequence[Row]) -> list[str]:
    """Where the text stands for good."""
    found = ["the thread's id holds the text"] * finder.finds(thread)
    fields: Mapping[str, None] = {
        f"{row.kind}.{path[0]}": None
        for row in rows
        if finder.finds(row.body)
        for path, value in walk(dict(row.fields))
        if path[-1] != "thread" and type(value) is str and finder.finds(value)
    }
    return found + [f"rows hold the text in {', '.join(fields)}"] * bool(fields)
