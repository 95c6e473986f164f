"""What each pass adds to the limits, as lines of an index that is derived from the rows.

Once a measure is registered, every pass adds its own share, whatever its worker's policy. Those
from before are counted from the rows, a page at a time.
"""

from __future__ import annotations

import hmac
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, localcontext

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.conditions import EXACT, spelt
from langgraph_evidence.approval.limit import Measure, Share
from langgraph_evidence.approval.request import assemble, is_field
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json, canonical
from langgraph_evidence.record.decode import parse_value
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import limits, read, requests, waiting
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.limits import Line, Registered
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import COMMIT, Op


def name_of(measure: Measure) -> str:
    return canonical([measure.action, list(measure.per), measure.sum])


def measure_of(entry: Registered) -> Measure:
    try:
        action, per, summed = json.loads(entry.name)
        return Measure(str(action), tuple(map(str, per)), summed and str(summed))
    except (TypeError, ValueError):
        raise EvidenceError("evidence_measures was changed; empty it, and run rebuild") from None


@dataclass(frozen=True)
class Series:
    """A registered measure, with what it takes to write its lines."""

    measure: Measure
    entry: Registered
    secret: bytes
    cipher: Cipher

    @classmethod
    def open(cls, entry: Registered, cipher: Cipher) -> Series:
        """Raises `NeedsKey` if its lines are encrypted, and there is no key."""
        cipher = cipher.encrypting() if ":" in entry.secret else cipher
        return cls(measure_of(entry), entry, revealed(cipher, entry.secret).encode(), cipher)

    def line(self, share: Share, thread: str, key: str, request: str, time: str) -> Line:
        """`key` is the request's idempotency key. The amount is as yet in the clear."""
        hashed, amount = self._hash(share.key), spelt(share.amount)
        own = self._hash(canonical([share.key, thread, key, amount]))
        return Line(hashed, own, self.entry.id, thread, request, time, amount)

    def stored(self, line: Line) -> Line:
        return line._replace(amount=self.cipher.hide(line.amount))

    def _hash(self, text: str) -> str:
        return hmac.digest(self.secret, text.encode(), "sha256")[:16].hex()


def revealed(cipher: Cipher, text: str) -> str:
    return cipher.reveal(text) if ":" in text else text


def amount_in(cipher: Cipher, text: str) -> Decimal:
    with suppress(ArithmeticError, ValueError):
        if (amount := Decimal(revealed(cipher, text))).is_finite() and amount >= 0:
            return amount
    raise EvidenceError("the index of limits is damaged; run rebuild")


def shares_of(measures: Iterable[Measure], name: str, action: Json) -> dict[Measure, Share]:
    named = (measure for measure in measures if measure.counts(name))
    return {measure: share for measure in named if (share := measure.share(action))}


def proven_action(case: Case, bodies: Mapping[str, str]) -> Json:
    """The action that ran, from its proven fields alone. No limit can count what was erased."""
    digests = case.fields
    found = (parse_value(digest, bodies[digest]) for digest in digests if digest in bodies)
    leaves = {tuple(one[0]): (one[1],) for one in found if is_field(one, len(digests))}
    return _unwrapped(assemble(leaves.items())["action"])


def _unwrapped(node: Json) -> Json:
    """Each leaf stands in a tuple, as the text that marks a gap must not pass for a key."""
    if isinstance(node, dict):
        return {key: _unwrapped(item) for key, item in node.items()}
    if isinstance(node, list):
        return [*map(_unwrapped, node)]
    return node[0] if isinstance(node, tuple) else None


def lines_of(series: Series, cases: Iterable[Case], bodies: Mapping[str, str]) -> list[Line]:
    """For requests of one thread: a line for each action, with the time of its last pass."""

    def each() -> Iterator[Line]:
        for case in (case for case in cases if case.passes):
            time, opened = max(row.counted for row in case.passes), case.opened
            action = proven_action(case, bodies)
            for share in shares_of([series.measure], case.header.name, action).values():
                yield series.line(share, opened.thread, opened.key, case.id, time)

    return [*{line.share: line for line in sorted(each(), key=lambda line: line.time)}.values()]


def count_earlier(log: Log, measures: Iterable[Measure]) -> Op[bool]:
    """One step towards having these measures ready, in transactions of its own. True once done."""
    names = sorted(map(name_of, measures))
    known = yield from log.read(limits.registered(log.backend))
    if new := set(names) - {entry.name for entry in known}:
        made = {name: log.cipher.hide(secrets.token_hex(32)) for name in new}
        yield from limits.register(log.backend, made)
    yield log.backend.lock(limits.COUNTING)
    known = yield from limits.registered(log.backend)
    todo = [entry for entry in known if entry.name in names and not entry.ready]
    for entry in todo[:1]:
        page = yield from limits.passes_after(entry, waiting.BATCH)
        yield from _count(Series.open(entry, log.cipher), page)
        yield [limits.advance(entry, page[-1] if len(page) == waiting.BATCH else None)]
    yield [COMMIT]
    return not todo


def _count(series: Series, passes: Sequence[Row]) -> Op[None]:
    """A request that cannot be read up to its pass is left out: no gate can have let it through."""
    ids, cases, lines = list({row.request or "" for row in passes}), list[Case](), list[Line]()
    try:
        cases = yield from requests.cases(None, ids)
    except EvidenceError:
        for row in passes:
            with suppress(EvidenceError):
                cases += yield from requests.cases(row.thread, [row.request or ""], upto=row.seq)
    cases = [case for case in cases if series.measure.counts(case.header.name)]
    loaded = yield from waiting.fields(series.cipher, cases)
    for case in cases:
        thread = case.opened.thread
        bodies = {d: loaded[thread, d].body for d in case.fields if (thread, d) in loaded}
        if len(case.fields) > waiting.MAX_FIELDS:
            bodies = dict((yield from read.values(series.cipher, thread, case.fields)).bodies)
        lines += lines_of(series, [case], bodies)
    if lines:
        yield [limits.put([*map(series.stored, lines)])]


def drop_erased(txn: Txn, cases: Mapping[str, Case], bodies: Mapping[str, str]) -> Op[None]:
    """Delete the thread's lines whose key or amount is no longer in `bodies`.

    It needs no key, and damage does not stop it.
    """
    yield from txn.query(txn.backend.take([limits.COUNTING]))
    if not (known := (yield from txn.query(limits.registered(txn.backend)))):
        return
    measures = {}
    for entry in known:
        with suppress(EvidenceError):
            measures[entry.id] = measure_of(entry)

    def still_counts(line: Line) -> bool:
        with suppress(EvidenceError, LookupError, TypeError, ValueError):
            action = proven_action(cases[line.request], bodies)
            return measures[line.measure].share(action) is not None
        return False

    lines = yield from limits.of_thread(txn.thread)
    yield from limits.remove(txn.backend, [line for line in lines if not still_counts(line)])


def differences(
    log: Log, thread: str, cases: Iterable[Case], bodies: Mapping[str, str], unready: bool = False
) -> Op[tuple[list[Line], list[Line]]]:
    """The thread's lines that the rows do not give, and those that are lacking, ready to store.

    A measure that is still being counted lacks lines, so it is compared only with `unready`.
    """
    if not (known := (yield from limits.registered(log.backend))):
        return [], []
    cases, found, lacking = list(cases), {}, []
    counting = {entry.id for entry in known if not (entry.ready or unready)}
    for line in (yield from limits.of_thread(thread)):
        if line.measure not in counting:
            amount = line.amount
            with suppress(ValueError):
                amount = revealed(log.cipher, amount)
            found[line._replace(amount=amount)] = line
    for series in (Series.open(entry, log.cipher) for entry in known if entry.id not in counting):
        lines = lines_of(series, cases, bodies)
        lacking += [series.stored(line) for line in lines if not found.pop(line, None)]
    return [*found.values()], lacking


def restore(log: Log, txn: Txn, cases: Iterable[Case], bodies: Mapping[str, str]) -> Op[None]:
    if (yield from txn.query(limits.registered(txn.backend))):
        yield from txn.backend.take([limits.COUNTING])
        wrong, lacking = yield from differences(log, txn.thread, cases, bodies, unready=True)
        yield from limits.remove(txn.backend, [*wrong, *lacking])
        txn.execute(*[limits.put(lacking)] * bool(lacking))


def is_damaged(log: Log) -> Op[bool]:
    """Whether a running total is not the sum of its lines, or a line is of no thread."""
    if not (yield from limits.registered(log.backend)):
        return (yield from limits.in_use(log.backend))
    for key, _, since, total in (yield from limits.totals()):
        texts = yield from limits.amounts(key, since)
        with localcontext(EXACT):
            if sum(amount_in(log.cipher, text) for text in texts) != amount_in(log.cipher, total):
                return True
    return bool((yield from read.threads_without_rows("evidence_shares")))
