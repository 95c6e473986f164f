"""Checking a thread: its chain, its values, its approvals, and the stock tables against it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import salted
from langgraph_evidence.record.decode import DamagedValue, parse_value, references
from langgraph_evidence.record.rows import Row, broken_link
from langgraph_evidence.record.state import Projection
from langgraph_evidence.requests.askers import Listed
from langgraph_evidence.store import read, schema
from langgraph_evidence.store.cipher import NeedsKey
from langgraph_evidence.store.log import Log
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify import derived, remainders
from langgraph_evidence.verify.approvals import Approvals
from langgraph_evidence.verify.order import OrderCheck
from langgraph_evidence.verify.report import Broken, Finding, Problem, Report, some
from langgraph_evidence.verify.tables import compare

NOTES = {
    "encrypted threads": "{} thread(s) are encrypted and no key was given: their chains and "
    "signatures were checked, their values and state were not.",
    "unrecorded threads": "{} thread(s) in the stock tables have no rows: they are older than the "
    "log, and unrecorded.",
    "unrecorded checkpoints": "{} checkpoint(s) are from before their thread was adopted, and "
    "unrecorded.",
    "gaps": "{} time(s) a thread went on without the log and was adopted again: who wrote those "
    "checkpoints is unrecorded.",
    "other policy": "{} request(s) were made under a policy other than yours.",
    "erased values": "{} value(s) were erased, each listed by an erasure row.",
    "erased requests": "{} request(s) were erased with their whole thread: what they asked for, "
    "and so whether that met their rule's conditions, is no longer known.",
    "unknown askers": "For {} signature(s), who asked is erased or unread: it may be the signer.",
    "revoked keys": "{} signature(s) are by a key that you have revoked. That they are older than "
    "that is the log's word, unless a seal from before the revocation covers them.",
    "repeated passes": "{} time(s) an approved action, declared safe to repeat, passed again.",
}


@dataclass
class Checked:
    """A thread whose chain and values hold."""

    values: read.Values
    projection: Projection
    readable: bool
    order: OrderCheck = field(default_factory=OrderCheck)
    askers: Listed = field(default_factory=Listed)
    policies: dict[str, int] = field(default_factory=dict)
    """The first row to name each policy, by its digest."""
    about_requests: list[Row] = field(default_factory=list)
    latest: dict[int, str] = field(default_factory=dict)
    """For each of those rows, the latest time of any row up to it."""


@contextmanager
def blaming(seq: int | None) -> Iterator[None]:
    """Whatever cannot be understood in a row is that row's fault."""
    try:
        yield
    except NeedsKey:
        raise
    except EvidenceError as error:
        raise Broken(seq, str(error)) from error
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        raise Broken(seq, f"it does not have the recorded form ({type(error).__name__})") from error


def check_record(log: Log, thread: str, counts: Counter[str]) -> Op[Checked]:
    """The chain and the values. Raises `Broken` for the first row that is at fault."""
    log_id = yield from schema.log_id()
    values, faults, hidden = yield from _values(log, thread, counts)
    checked = Checked(values, Projection(values.exact), readable=not hidden)
    previous, suspect = None, None
    while page := (yield from read.rows_with_columns(thread, previous.seq if previous else 0)):
        for row, columns in page:
            if link := broken_link(row, previous, log_id):
                raise Broken(*link)
            if suspect:  # Raised a row late: if the row itself was changed, that is the news.
                raise suspect
            try:
                _check_row(row, columns, checked, faults, hidden)
            except Broken as broken:
                suspect = broken
            if columns[0] == "adopted" and "horizon" not in row.fields:
                counts["gaps"] += 1
            previous = row
        counts["rows"] += len(page)
    if suspect:
        raise suspect
    if previous is None:
        raise Broken(1, "every row of the thread is missing")
    if stray := (yield from read.row_count(thread)) - previous.seq:
        raise Broken(None, f"{stray:,} row(s) stand outside its chain, such as before row 1")
    for fault in faults.values():
        raise Broken(None, fault)
    checked.order.finish()
    remainders.check(values, hidden, checked.order.erased_at)
    return checked


def _check_row(
    row: Row,
    columns: tuple[object, ...],
    checked: Checked,
    faults: dict[str, str],
    hidden: set[str],
) -> None:
    fields = row.fields
    if columns != (fields["kind"], fields["time"], fields.get("node"), fields.get("request")):
        raise Broken(row.seq, "its kind, time, node or request column differs from its body")
    values = checked.values
    for digest in (named := references(row.body)):
        if digest in faults:
            raise Broken(row.seq, faults[digest])
        if not (digest in values.bodies or digest in values.erased or digest in hidden):
            raise Broken(row.seq, _missing(digest))
    try:
        checked.order.check(row, named)
        checked.askers.apply(row)
        if "policy" in fields:
            checked.policies.setdefault(fields["policy"], row.seq)
        if "request" in fields:
            checked.about_requests.append(row)
            checked.latest[row.seq] = checked.order.now
        else:
            checked.projection.apply(row)
    except Exception:
        with blaming(row.seq):  # Entered only now: this runs for every row.
            raise


def _missing(digest: str) -> str:
    return f"value {digest[:12]} is missing, and no erasure lists it"


def _values(
    log: Log, thread: str, counts: Counter[str]
) -> Op[tuple[read.Values, dict[str, str], set[str]]]:
    """The values; what is wrong with each or with one it refers to; and those left encrypted."""
    values, faults, hidden, after = read.Values(), {}, set(), ""
    for row in (yield from read.all_rows(thread, ["erased"])):
        with blaming(row.seq):
            values.erased.update(read.erasures([row]))
    undecrypted = None
    while page := (yield from read.stored_values(thread, after)):
        for stored in page:
            if not (stored.salt or log.cipher.active):
                hidden.add(stored.digest)
                continue
            try:
                value = log.cipher.reveal_value(stored)
            except (NeedsKey, ValueError) as error:
                undecrypted = error
                value = stored
            if len(value.salt) == 32 and salted(value.salt, value.body) == value.digest:
                values.add(value)
            else:
                faults[value.digest] = f"value {value.digest[:12]} was changed"
        after = page[-1].digest
        counts["values"] += len(page)
    if undecrypted and not values.bodies:
        raise NeedsKey("cannot decrypt the record: the key is wrong")
    counts["erased values"] += len(values.erased)
    known = values.bodies.keys() | values.erased.keys() | hidden | faults.keys()
    for digest, body in values.bodies.items():
        try:
            parse_value(digest, body)
        except DamagedValue as error:
            faults[digest] = str(error)
        for inner in references(body):
            if inner not in known:
                faults[inner] = _missing(inner)
    if faults:
        _spread(faults, values)
    return values, faults, hidden


def _spread(faults: dict[str, str], values: read.Values) -> None:
    """Mark every value that leads to a faulty one."""
    users: dict[str, list[str]] = {}
    for digest, body in values.bodies.items():
        for inner in references(body):
            users.setdefault(inner, []).append(digest)
    todo = list(faults)
    while todo:
        for user in users.get(inner := todo.pop(), ()):
            if user not in faults:
                faults[user] = faults[inner]
                todo.append(user)


class Verification:
    """Fills a report, one thread at a time. `trusted` are the policies of whoever checks."""

    def __init__(self, log: Log, trusted: Sequence[Policy], report: Report) -> None:
        self.log, self.trusted, self.report = log, trusted, report
        self.unevaluated: list[str] = []
        self.runless: list[str] = []
        self.unread: list[str] = []

    def thread(self, thread: str, stock: bool) -> Op[None]:
        """With `stock`, the stock tables are compared too."""
        log, counts = self.log, self.report.counts
        counts["threads"] += 1
        try:
            checked = yield from check_record(log, thread, counts)
            logged = {}
            for digest, seq in checked.policies.items():
                with blaming(seq):
                    logged[digest] = yield from read.policy(digest)
            self.runless += [repr(thread)] * checked.order.runless
            approvals = Approvals(checked.values, checked.order, logged, self.trusted, counts)
            try:
                for row in checked.about_requests:
                    with blaming(row.seq):
                        approvals.check(row, checked.latest[row.seq])
            finally:
                self.report.findings += dict.fromkeys(approvals.findings)
                self.unevaluated += approvals.unevaluated
            counts["encrypted threads"] += not checked.readable
            self.unread += [repr(thread)] * (not checked.readable)
            with blaming(None):
                if checked.readable and stock:
                    tables = log.tables(thread)
                    yield from compare(tables, checked.projection, counts)
                values = checked.values if checked.readable else None
                cases = (asked.case for asked in approvals.requests.values())
                yield from derived.check(log.cipher, thread, cases, checked.askers, values)
        except Broken as broken:
            self.report.problems.append(Problem(thread, broken.seq, broken.message))

    def finish(self) -> None:
        report = self.report
        if not self.trusted:
            report.notes.append(
                "The approvers' keys came from the log itself. To trust only keys that you hold, "
                "give a policy file."
            )
        elif not any(policy.rules for policy in self.trusted):
            report.notes.append(
                "You gave keys but no rules: the rules and roles came from the log itself."
            )
        report.notes += [
            text.format(n) for name, text in NOTES.items() if (n := report.counts[name])
        ]
        if self.unread:  # Without the key, a destroyed value looks just like an encrypted one.
            message = (
                f"values of thread(s) {some(self.unread)} are stored as encrypted and were not "
                "read: verify with the key. If the application has none, they were tampered with"
            )
            report.findings.append(Finding("unread_values", None, None, message))
        if self.runless:
            report.notes.append(
                "Steps were saved outside any recorded run, so who ran them and their model and "
                f"tool calls are not on record, in thread(s) {some(self.runless)}."
            )
        if self.unevaluated:
            report.notes.append(
                f"For {len(self.unevaluated):,} request(s), a rule's condition could not be "
                f"evaluated, as its field is not disclosed: {some(self.unevaluated)}."
            )
        report.counts = +report.counts


def check_thread(
    log: Log, thread: str, trusted: Policy | None, stock: bool, report: Report
) -> Op[None]:
    """Adds one thread's first problem to the report."""
    return Verification(log, [trusted] if trusted else [], report).thread(thread, stock)
