"""Checking one request by itself: its rows, its values, its digest and its signatures.

The cost does not grow with the thread, and damage elsewhere in the thread does not count. What
takes other requests to judge, such as a limit's total, is left to the check of the whole thread.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Request, is_payload
from langgraph_evidence.approval.show import label
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, parse
from langgraph_evidence.record.decode import references
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import Row, broken_link
from langgraph_evidence.store import read, roster, schema
from langgraph_evidence.store.cipher import WRONG_KEY, Cipher, NeedsKey
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify.approvals import Approvals
from langgraph_evidence.verify.findings import Asked
from langgraph_evidence.verify.limits import Recount
from langgraph_evidence.verify.one_thread import blaming
from langgraph_evidence.verify.order import OrderCheck
from langgraph_evidence.verify.policies import Policies
from langgraph_evidence.verify.report import MALFORMED, Broken, Problem

_PAUSES = 50  # A request's pause follows it, among those of tasks that ran in parallel.


def check(cipher: Cipher, thread: str, id: str, trusted: Sequence[Policy]) -> Op[list[Problem]]:
    """What is wrong with a request. A signature's key must be in one of `trusted`, if given."""
    rows = yield from read.request_rows(thread, id)
    noting = _Noting(cipher)
    values = yield from read.values_of(noting, rows)
    if noting.undecrypted and not values.bodies:
        raise NeedsKey(WRONG_KEY)
    problems = []
    try:
        yield from _check_links(id, rows)
        if not any(_lost(digest, values) for row in rows for digest in references(row.body)):
            yield from _check_approvals(rows, values, trusted)
            return []
    except Broken as broken:
        problems.append(Problem(thread, broken.seq, broken.message))
    with suppress(EvidenceError, *MALFORMED):
        names = yield from _field_names(noting, rows)
        problems[:0] = _value_problems(rows, values, noting, names)
    return problems or [Problem(thread, None, "one of its values was changed, or is missing")]


class _Noting(Cipher):
    """Keeps what is stored for each value, since `read.values` drops one that was changed."""

    def __init__(self, cipher: Cipher) -> None:
        super().__init__()
        self.cipher, self.undecrypted = cipher, False
        self.stored: dict[str, str] = {}

    def reveal_value(self, value: Value) -> Value:
        try:
            value = self.cipher.reveal_value(Value(*map(str, value)))
        except (NeedsKey, ValueError):
            if not self.cipher.active:
                raise
            self.undecrypted = True
        self.stored[value.digest] = value.body
        return value

    def stands_in(self, value: Value) -> bool:
        return self.cipher.stands_in(value)


def _check_links(id: str, rows: Sequence[Row]) -> Op[None]:
    """Each row must stand in its place, and have the hash that the next row holds."""
    if not rows:
        raise Broken(None, "its rows are missing")
    format, log = yield from schema.meta()
    for row in rows:
        with blaming(row.seq):
            if row.request != id:
                raise Broken(row.seq, "the row was written for another request")
            before = yield from read.row(row.thread, row.seq - 1)
            if before is None and row.seq > 1:
                raise Broken(row.seq, "the row before it is missing")
            links = [broken_link(row, before, log, format)]
            for after in (yield from read.rows(row.thread, row.seq, limit=1)):
                if after.seq > row.seq + 1:
                    raise Broken(row.seq, "the row after it is missing")
                links.append(broken_link(after, row, log, format))
        for seq, fault in filter(None, links):
            if seq == row.seq:  # A neighbour's own fault is its thread's to report.
                raise Broken(seq, fault)


def _field_names(cipher: Cipher, rows: Sequence[Row]) -> Op[dict[str, str]]:
    """By digest, the name of each field in the copy of the request that its gate paused with.

    A field that is gone cannot say what it was called. The copy counts if it gives the digest.
    """
    for opened in (row for row in rows[:1] if isinstance(row, kinds.Request)):
        for pause in (yield from read.rows(opened.thread, opened.seq, ["pause"], _PAUSES)):
            with suppress(EvidenceError, *MALFORMED):
                values = yield from read.values_of(cipher, [pause])
                for payload in _payloads(values.legible.read(pause.fields["data"])):
                    if (copy := Request.from_payload(payload)).digest == opened.digest:
                        return {leaf.digest: label(leaf.path) for leaf in copy.leaves}
    return {}


def _payloads(value: Json) -> Iterator[Json]:
    if is_payload(value):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _payloads(item)


def _value_problems(
    rows: Sequence[Row], values: read.Values, noting: _Noting, names: dict[str, str]
) -> Iterator[Problem]:
    faults: dict[str, int] = {}
    for row in rows:
        fields = [digest for tag in row.fields.get("fields", ()) for digest in tag.values()]
        for digest in references(row.body):
            for lost in _lost(digest, values):
                what = f"a value that it holds ({lost[:12]})"
                if digest in fields:
                    name = names.get(digest) or _claimed_name(noting.stored.get(digest))
                    what = f"the field {name or f'number {fields.index(digest) + 1}'}"
                elif isinstance(row, kinds.Receipt):
                    what = f"the reason that {row.approver} gave"
                how = "was changed" if lost in noting.stored else "is missing"
                faults.setdefault(f"{what} {how}", row.seq)
        if isinstance(row, kinds.Request):
            for digest in names.keys() - {*fields}:
                faults.setdefault(f"the field {names[digest]} was replaced or removed", row.seq)
    return (Problem(rows[0].thread, seq, fault) for fault, seq in faults.items())


def _lost(digest: str, values: read.Values) -> list[str]:
    """This value and those within it, if they lack their hash or are gone with no erasure."""
    todo, seen, lost = [digest], set(), []
    while todo:
        if (digest := todo.pop()) in seen:
            continue
        seen.add(digest)
        if digest in values.bodies:
            todo += references(values.bodies[digest])
        elif digest in values.erased:
            todo += filter(None, [values.erased[digest]])
        else:
            lost.append(digest)
    return lost


def _claimed_name(body: str | None) -> str | None:
    """What a changed field calls itself."""
    with suppress(*MALFORMED, EvidenceError):
        return label(parse(body or "")[0])[:200]
    return None


class _Alone(Approvals):
    """Takes on trust what only earlier requests could show. It can only make a rule stricter."""

    def _request(self, row: kinds.Request) -> None:
        if row.replaces:
            self.requests[row.replaces] = Asked(Case.of([row]), [], None)
        super()._request(row)

    def _holders(self, asked: Asked) -> Iterator[Asked]:
        yield Asked(asked.case, asked.fields, None)  # Not itself: holders are followed to an end.


def _check_approvals(
    rows: Sequence[Row], values: read.Values, trusted: Sequence[Policy]
) -> Op[None]:
    logged: dict[str, Policy] = {}
    people = yield from roster.now()
    trusted = [people.under(policy, trusted) for policy in trusted]
    proven = read.Values(dict(values.proven), values.salts, values.erased)
    policies, now = Policies(logged, trusted, ()), ""
    approvals = _Alone(proven, OrderCheck(), policies, Counter(), Recount())
    for row in rows:
        with blaming(row.seq):
            if row.policy and row.policy not in logged:
                logged[row.policy] = yield from roster.logged(row.policy)
            if isinstance(row, kinds.Request) != (row is rows[0]):
                raise Broken(row.seq, "the request must be opened once, by the first of its rows")
            approvals.check(row, now := max(now, row.time))
