"""Checking one thread's chain of rows and its values. Every other check builds on this one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

import orjson

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import DamagedValue, parse_value, references
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import Row, broken_link
from langgraph_evidence.record.state import NewMap, Projection
from langgraph_evidence.requests.askers import Listed
from langgraph_evidence.store import archive, read, schema
from langgraph_evidence.store.cipher import NeedsKey
from langgraph_evidence.store.log import Log
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.scratch import maps_for
from langgraph_evidence.verify import archived, long_values, remainders
from langgraph_evidence.verify.order import OrderCheck
from langgraph_evidence.verify.report import MALFORMED, Broken, need

NO_ROWS = "every row of the thread is missing"
_COLUMNS_DIFFER = "its kind, time, node or request column differs from its body"
_ODD_REFERENCE = "it spells a reference in another way than a log does"

_SPELLING = re.compile(r'(?:[^"\s]++|"(?:[^"\\]++|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))*+")*+')
"""RFC 8785's spaces and escapes. Rows are searched as text, so none may have another spelling."""


@dataclass
class Checked:
    """What the check of a thread's chain and values has gathered, for the checks that follow."""

    values: read.Values
    projection: Projection
    order: OrderCheck
    encrypted: MutableMapping[str, None]
    """The values that could not be read, because no key was given."""
    faults: MutableMapping[str, str]
    """By digest, what is wrong with a value or with one that it refers to."""
    askers: Listed = field(default_factory=Listed)
    policies: dict[str, int] = field(default_factory=dict)
    """The first row to name each policy, by the policy's digest."""
    about_requests: dict[Row, str] = field(default_factory=dict)
    """Each row about a request, with the latest time of any row up to it."""
    last_step: kinds.Checkpoint | None = None
    """The root graph's last checkpoint."""

    def accounts_for(self, digest: str) -> bool:
        values = self.values
        return digest in values.bodies or digest in values.erased or digest in self.encrypted


@contextmanager
def blaming(seq: int | None) -> Iterator[None]:
    """Turns an error in the block into `Broken`, with row `seq` as the row at fault."""
    try:
        yield
    except NeedsKey:
        raise
    except EvidenceError as error:
        raise Broken(seq, str(error)) from error
    except MALFORMED as error:
        raise Broken(seq, f"it does not have the recorded form ({type(error).__name__})") from error


def check_record(log: Log, thread: str, counts: Counter[str]) -> Op[Checked]:
    """Raises `Broken` for the first row that is at fault, and `IsArchived` for such a thread."""
    format, log_id = yield from schema.meta()
    checked = yield from _check_values(log, thread, counts)
    previous, suspect, pages = None, None, read.row_pages(thread)
    was_deleted = False
    while page := (yield from pages.next()):
        for found in page:
            # `str`, because SQLite lets any column hold bytes. They then fail the checks.
            row, columns = Row(thread, found[0], str(found[1])), tuple(found[2:])
            if previous is None and type(row) is kinds.Archived:
                yield from _check_archived(log, row, columns, counts)
                raise kinds.IsArchived(row)
            if link := broken_link(row, previous, log_id, format):
                raise Broken(*link)
            # A row's fault is raised one row late. If the next link shows that the row was
            # changed, that is the more useful message.
            if suspect:
                raise suspect
            try:
                _check_row(row, columns, checked)
            except Broken as broken:
                suspect = broken
            was_deleted |= isinstance(row, kinds.Deleted)
            if isinstance(row, kinds.Adopted) and row.takes_over:
                counts["gaps"] += row.horizon is None or was_deleted
            previous = row
        counts["rows"] += len(page)
    if suspect:
        raise suspect
    if previous is None:
        raise Broken(1, NO_ROWS)
    if stray := (yield from read.row_count(thread)) - previous.seq:
        raise Broken(None, f"{stray:,} row(s) stand outside its chain, such as before row 1")
    for fault in checked.faults.values():
        raise Broken(None, fault)
    checked.order.finish()
    new_map = checked.projection.new_map
    remainders.check(checked.values, checked.encrypted, checked.order.erased_at, new_map)
    long_values.check(checked.values, new_map)
    return checked


def _check_archived(
    log: Log, row: kinds.Archived, columns: tuple[object, ...], counts: Counter[str]
) -> Op[None]:
    format, log_id = yield from schema.meta()
    counts["rows"] += 1
    with blaming(row.seq):
        archived.check_form(row, log_id, format)
        need(columns == (row.kind, row.time, None, None), _COLUMNS_DIFFER)
        alone = yield from archive.is_alone(log.backend, row.thread)
        need(alone, "the thread is archived, but the database holds more of it than this row")


def _check_row(row: Row, columns: tuple[object, ...], checked: Checked) -> None:
    if columns != tuple(map(row.fields.get, ("kind", "time", "node", "request"))):
        raise Broken(row.seq, _COLUMNS_DIFFER)
    for digest in (named := references(row.body)):
        if digest in checked.faults or not checked.accounts_for(digest):
            raise Broken(row.seq, checked.faults.get(digest) or _missing(digest))
    try:
        need(_is_canonical(row.body), "it is spaced or escaped in another way than a log is")
        checked.order.check(row, named)
        checked.askers.apply(row)
        if "policy" in row.fields:
            checked.policies.setdefault(cast(str, row.policy), row.seq)
        if row.request is None:
            checked.projection.apply(row)
            if type(row) is kinds.Checkpoint and not row.ns:
                checked.last_step = row
        else:
            checked.about_requests[row] = checked.order.now
    except Exception:
        with blaming(row.seq):  # Entering it for every row would slow the check down.
            raise


def _is_canonical(body: str) -> bool:
    could_differ = " " in body or "\\" in body or "\n" in body or "\t" in body or "\r" in body
    return not could_differ or bool(_SPELLING.fullmatch(body))


def _spelt_plainly(text: str, parsed: Json, named: list[str]) -> bool:
    """The checks find references in the text, and readers follow those in the parsed JSON."""
    try:
        plain = orjson.dumps(parsed).decode()
        return plain == text or references(plain) == named
    except orjson.JSONEncodeError:  # It is nested far deeper than any that a log has.
        return False


def _missing(digest: str) -> str:
    return f"value {digest[:12]} is missing, and no erasure lists it"


def _check_values(log: Log, thread: str, counts: Counter[str]) -> Op[Checked]:
    """A faulty value is only noted here, so that the first row that uses it can be blamed."""
    new_map = yield from maps_for(thread)
    values, faults = read.Values(new_map(), new_map(), new_map()), new_map()
    projection = Projection(values.exact, new_map=new_map)
    checked = Checked(values, projection, OrderCheck(new_map), new_map(), faults)
    pages = read.row_pages(thread, "erased")
    while page := (yield from pages.next()):
        for seq, body, *_ in page:
            with blaming(seq):
                values.erased.update(read.erasures([Row(thread, seq, str(body))]))
    decryption_failed, pages = False, read.value_pages(thread)
    while page := (yield from pages.next()):
        for stored in (Value(*map(str, found)) for found in page):
            if not (stored.salt or log.cipher.active):
                checked.encrypted[stored.digest] = None
                continue
            try:
                value = log.cipher.reveal_value(stored)
            except (NeedsKey, ValueError):
                decryption_failed, value = True, stored
            if read.is_sound(value):
                values.add(value)
            else:
                faults[value.digest] = f"value {value.digest[:12]} was changed"
        counts["values"] += len(page)
    if decryption_failed and not values.bodies:
        raise NeedsKey("cannot decrypt the record: the key is wrong")
    counts["erased values"] += len(values.erased)
    for digest, body in values.bodies.items():
        named = references(body)
        try:
            if not _spelt_plainly(body, parse_value(digest, body), named):
                raise DamagedValue(digest, _ODD_REFERENCE)
        except DamagedValue as error:
            faults[digest] = str(error)
        for inner in named:
            if not checked.accounts_for(inner):
                faults.setdefault(inner, _missing(inner))
    if faults:
        _spread(faults, values, new_map)
    return checked


def _spread(faults: MutableMapping[str, str], values: read.Values, new_map: NewMap) -> None:
    """Gives a value's fault to every value that refers to it, directly or through others."""
    users, number_of_users = new_map(), new_map()
    for digest, body in values.bodies.items():
        for inner in references(body):
            number_of_users[inner] = (number := number_of_users.get(inner, 0)) + 1
            users[inner, number] = digest
    todo = list(faults)
    while todo:
        for number in range(number_of_users.get(inner := todo.pop(), 0)):
            if (user := users[inner, number]) not in faults:
                faults[user] = faults[inner]
                todo.append(user)
