"""Working out what an erasure takes from one thread, and what it cannot. Nothing here writes."""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

import orjson

from langgraph_evidence.approval.request import SECTIONS, is_field, walk
from langgraph_evidence.privacy import matches
from langgraph_evidence.privacy.contents import DAMAGE, Contents
from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.scrub import FLAG, Scrubber, as_text, is_searchable
from langgraph_evidence.privacy.selection import Selection
from langgraph_evidence.privacy.table_rows import TableRows
from langgraph_evidence.privacy.walker import Role, Use, uses
from langgraph_evidence.privacy.whole_texts import Edits, WholeTexts
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import ERASED
from langgraph_evidence.record.decode import REFERENCE, parse_value, references, tag_of
from langgraph_evidence.record.rows import Row

PHRASE = 8  # A personal text of fewer bytes is found only as a word of its own.
_PEOPLE = {"thread", "approver", "approvers", "app_version"}
_ACTOR = re.compile(r'"actor":\{"\$ref":"(\w+)"')
_ASKER = re.compile(r'\[\["asked_by",\d+\],(.*)\]')
_CLOSED = re.compile(r'\{"\$opaque":\["(?!empty")')
_BASE64 = re.compile(r'\{"\$(?:bytes":|opaque":\["[^"]*",)"([^"]*)"')
# People spell these objects differently from how they are stored, so a plain search misses them.
_RESPELT = ('["uuid","UUID",', '["datetime","date",')
_DOCUMENT = {"checkpoint", "metadata"}
_SALT = re.compile("[0-9a-f]{32}")
_HEX = r"""\\{0,32}["'][:,] ?\\*["']([0-9a-f]{32})\\*["']"""
_FIELD_SALT = re.compile(rf"""["']/(?:{"|".join(SECTIONS)})[^"']*?{_HEX}""")
_REASON_SALT, _REASON = re.compile(rf"""["']salt{_HEX}"""), re.compile(r"""["']text\\*["']:""")


@dataclass
class Removals:
    left: MutableMapping[str, str | None] = field(default_factory=dict)
    """By digest, each value that is removed, with the body of its remainder if it has one."""
    finder: Finder = field(default_factory=Finder)
    """Finds the removed texts."""
    remaining: list[str] = field(default_factory=list)
    """Messages about the places from which a text cannot be removed."""
    found: list[matches.Match] = field(default_factory=list)
    spared: list[matches.Match] = field(default_factory=list)
    """Where the text that was given goes, and where it stays."""


def everything(contents: Contents) -> Removals:
    """Removes every value except the reasons and actors of earlier erasures."""
    values, kept = contents.values, set()
    for first in contents.about_erasures:
        digest: str | None = first
        while digest and digest not in kept and digest not in contents.changed:
            kept.add(digest)
            digest = values.erased.get(digest)
    left = contents.new_map()
    left.update((d, None) for d in chain(values.bodies, contents.undecrypted) if d not in kept)
    return Removals(left)


def _contains(finder: Finder, body: str) -> bool:
    """Whether the text is in a value, as content or as a name."""
    return finder.finds(REFERENCE.sub("", body)) or any(map(finder.finds, _decoded(body)))


def _decoded(body: str) -> Iterator[str]:
    for data in _BASE64.findall(body):
        with suppress(ValueError):
            yield as_text(b64decode(data))


def texts(
    contents: Contents,
    tables: TableRows,
    selection: Selection,
    personal: frozenset[str] | None,
    approvers: Collection[str],
) -> Removals:
    """Removes the selection's text or, given `personal` keys, their fields that contain it.

    With keys and no text, all of their fields are removed. Where one of the `approvers` asked,
    that stays: they would otherwise be free to sign their own request.
    """
    values = contents.values
    bodies = WholeTexts(values.bodies, values.erased, contents.new_map)
    containing, whole_words = selection.containing, selection.whole_words
    loose = Finder([containing] if containing else [])
    asked = Finder.of(containing, whole_words) if containing else loose
    removals, thread = Removals(finder=asked), contents.thread
    if not asked.finds(thread):  # Otherwise `in_rows` says so.
        removals.spared = [*matches.in_text(loose, thread, thread)]
    if containing and not any(
        _contains(loose, body) or any(form in body for form in _RESPELT) for body in bodies.values()
    ):
        return removals
    scrubber = _surveyed(contents, bodies, tables, personal or frozenset())
    scrubber.chosen = lambda found: not containing or any(map(asked.finds, found))
    anywhere, words, short = {containing} if containing else set(), set[str](), set[str]()
    if personal is not None:
        anywhere.clear()
        every = {text for found in scrubber.fields for text in found}
        scrubber.names |= every.intersection(_names(contents, lambda body: True))
        fields = ([*set(found) - scrubber.names] for found in scrubber.fields)
        for text in {text.strip() for found in filter(scrubber.chosen, fields) for text in found}:
            size = len(text.encode(errors="replace"))
            (short if not is_searchable(text) else words if size < PHRASE else anywhere).add(text)
    whole = set[str]()
    if whole_words:  # Also for the copies of a field, or they would hit what the text spares.
        whole, anywhere, words = anywhere | words, set(), set()
    removals.finder = finder = Finder(anywhere, words, whole)
    scrubber.names.update(filter(finder.finds, _names(contents, finder.finds)))

    # With its salt and digest, an erased text could be guessed. Payloads and receipts hold copies
    # of salts, so those go too. That can change more salted values, hence the loop.
    salted = _with_shared_salts(contents)
    salts = {*_salts_in(bodies.values()), *(values.salts[digest] for digest in salted)}
    gone, barring = set[str](), _askers_among(approvers, contents)
    for _ in range(len(salted) + 2):
        scrubber.names = (scrubber.names | {values.salts[digest] for digest in salted}) - gone
        scrubber.finder = Finder(anywhere | gone, words, whole)
        removals.left, edits = contents.new_map(), Edits(bodies, ERASED)
        for digest, body in bodies.items():
            changed, use = digest in contents.changed, scrubber.uses.get(digest)
            if digest in barring:
                continue
            if changed and not containing and use and use.role == Role.PERSONAL:
                new = None
            elif (new := _remainder(scrubber, digest, changed)) == body:
                continue
            if not edits.spread(digest, new):
                removals.left[digest] = new
        removals.left.update(edits.parts())
        kept = {values.salts[digest] for digest in salted if digest not in removals.left}
        if not removals.left or gone == salts - kept:
            break
        gone = salts - kept
    left, roles = removals.left, scrubber.uses
    after = WholeTexts(values.bodies, values.erased, contents.new_map, left)
    if containing:
        going = Finder(anywhere, words, whole.union(filter(asked.finds, short)))
        changing = ((d, bodies[d]) for d in chain(left, edits.texts) if d in bodies)
        removals.found = matches.merged(matches.in_values(going, thread, changing, roles))
    if whole_words or (containing and personal is not None):
        inside = Finder([containing] if containing else (), whole)
        removals.spared += matches.merged(matches.in_values(inside, thread, after.items(), roles))
    if named := sum(_contains(finder, body) for d, body in after.items() if d not in barring):
        removals.remaining.append(
            f"{named} value(s) keep the text in the name of a class, field, channel, node or call"
        )
    if any(_contains(finder, bodies[digest]) for digest in barring):
        removals.remaining.append(
            "an approver's id stays where they asked, so that they cannot sign their own request"
        )
    damaged = contents.changed or len(contents.bodies) != max(contents.bodies, default=0)
    if personal is not None and (scrubber.met_gap or bodies.has_gap or damaged):
        removals.remaining.append(
            "the thread is damaged, so some personal fields may not be known as such; erase them "
            "by their text, or erase the whole thread"
        )
    if personal and (closed := sum(bool(_CLOSED.search(body)) for body in bodies.values())):
        removals.remaining.append(
            f"{closed} value(s) are pickles or other bytes, in which no field can be found by its "
            "key; erase personal data in them by its text, or erase the whole thread"
        )
    if short := short - {FLAG, ""}:
        removals.remaining.append(
            f"{len(short)} personal text(s) are too short to search for, and go only from their "
            "own fields"
        )
    return removals


def _askers_among(approvers: Collection[str], contents: Contents) -> set[str]:
    """The values that name one of these people as an actor, or as a request's asker."""
    bodies, ids = contents.values.bodies, {orjson.dumps(id).decode() for id in approvers}
    rows = contents.rows(lambda body: '"actor":' in body and '"asks":false' not in body)
    asking = (row for row in rows if not isinstance(row, kinds.Upkeep))
    actors = (digest for row in asking for digest in _ACTOR.findall(row.body))
    found = {digest for digest in actors if bodies.get(digest) in ids}
    for digest in (digest for case in contents.cases.values() for digest in case.all_fields):
        if (asker := _ASKER.fullmatch(bodies.get(digest, ""))) and asker[1] in ids:
            found.add(digest)
    return found


def _surveyed(
    contents: Contents, bodies: WholeTexts, tables: TableRows, keys: frozenset[str]
) -> Scrubber:
    scrubber = Scrubber(bodies, contents.values.erased, keys, contents.new_map)
    for row in contents.rows():
        with suppress(*DAMAGE):
            scrubber.survey(uses([row], keys))
    scrubber.survey(tables.uses(keys))
    # If rows are lost, only a value's shape can tell what it is.
    for digest in (digest for digest in bodies if digest not in scrubber.uses):
        with suppress(*DAMAGE):
            node, role = parse_value(digest, bodies[digest]), Role.DATA
            if tag_of(node) == "$patch" or (type(node) is dict and node.keys() >= _DOCUMENT):
                role = Role.CHECKPOINT
            elif is_field(node, len(bodies)):
                role = Role.FIELD
            scrubber.survey([(digest, Use(role))])
    return scrubber


def _remainder(scrubber: Scrubber, digest: str, changed: bool) -> str | None:
    """A damaged value goes whole if the text cannot be cut out of it."""
    try:
        new = scrubber.remainder(digest)
    except DAMAGE:
        new, changed = scrubber.bodies[digest], True
    return None if changed and _contains(scrubber.finder, new or "") else new


def _names(contents: Contents, wanted: Callable[[str], bool]) -> Iterator[str]:
    """The names and ids in rows, except people's. Rows never change, so values must keep these."""
    for row in contents.rows(wanted):
        with suppress(*DAMAGE):
            for path, value in walk(dict(row.fields)):
                if type(value) is str and _PEOPLE.isdisjoint(path):
                    yield value


def _with_shared_salts(contents: Contents) -> set[str]:
    """The values whose salts are handed out: the fields of requests, and signed reasons."""
    rows = contents.rows(lambda body: '"request"' in body)
    handed_out = (row for row in rows if row.kind in ("request", "receipt"))
    named = (digest for row in handed_out for digest in references(row.body))
    salts = contents.values.salts  # A damaged salt may be any text, and must not be searched for.
    return {digest for digest in named if _SALT.fullmatch(salts.get(digest, ""))}


def _salts_in(bodies: Iterable[str]) -> Iterator[str]:
    """Every salt that a value quotes, also from refused receipts or another thread's payloads."""
    for body in bodies:
        yield from _FIELD_SALT.findall(body)
        if _REASON.search(body):
            yield from _REASON_SALT.findall(body)


def in_rows(finder: Finder, contents: Contents) -> list[str]:
    """Messages about the rows that hold the text. A row can never be changed."""
    found = ["the thread's id holds the text"] * finder.finds(contents.thread)
    places: dict[str, None] = {}
    for seq, body in contents.bodies.items():
        if not finder.finds(body):
            continue
        try:
            row = Row(contents.thread, seq, body)
            for path, value in walk(dict(row.fields)):
                if path[-1] != "thread" and type(value) is str and finder.finds(value):
                    places[f"{row.kind}.{path[0]}"] = None
        except DAMAGE:
            places[f"the unreadable row {seq}"] = None
    return found + [f"rows hold the text in {', '.join(places)}"] * bool(places)
