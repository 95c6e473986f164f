"""Who asked for a thread's current work: whoever started, forked or edited it, from the rows.

`evidence_threads.askers` repeats the list for workers of older releases. A gate reads it only after
an erasure, which takes an actor out of the rows and leaves an approver's id in that list.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.errors import EvidenceError, GateError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.encode import storable
from langgraph_evidence.record.rows import Row
from langgraph_evidence.requests import today
from langgraph_evidence.store import gate_rows, read, requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

_COPIES = ("input", "fork")
"""The sources of the checkpoints that have their parent's state."""


def current(txn: Txn, run: str | None = None, loaded: str | None = None) -> Op[list[str]]:
    """Who has asked in this turn. The last request names them so far, so no older row is read.

    `run` is the one that wants to know, and `loaded` the checkpoint from which it goes on.
    """
    thread, found = txn.thread, list[str]()
    last = yield from txn.query(read.newest(thread, "request", 1))
    floor = last[0].seq if last else 0
    if last and last[0].run != run and (yield from gate_rows.from_unsaved_input(last[0])):
        floor = 0  # That request names only those of a turn which never began.
    if (first := (yield from gate_rows.last_input(thread, floor, running=run))) is None:
        first = floor
        for case in (yield from requests.cases(thread, [row.request or "" for row in last])):
            found += yield from of_request(txn, (yield from today.facts(txn.cipher, case)))
    # The work of an earlier turn is still its askers' own, if the thread has gone back to it.
    while True:
        rows = yield from gate_rows.by_people(thread, first)
        forked = yield from _forked_turn(thread, rows, first)
        continued = yield from _continued_turn(thread, first, run, loaded)
        if (earlier := min(forked, continued)) >= first:
            break
        first = earlier
    return list(dict.fromkeys(found + (yield from _named_in(txn, rows))))


def since(txn: Txn, seq: int) -> Op[list[str]]:
    """Who has asked after this row. A run that is turned away can still have stored an edit."""
    return (yield from _named_in(txn, (yield from gate_rows.by_people(txn.thread, seq + 1))))


def _named_in(txn: Txn, rows: Iterable[Row]) -> Op[list[str]]:
    actors = [digest for row in rows if (digest := _asker(row))]
    values = yield from read.values(txn.cipher, txn.thread, actors)
    if not (values.bodies.keys() | values.erased.keys()).issuperset(actors):
        raise _unknown("an actor's name")
    found = [str(values.legible.read({"$ref": digest})) for digest in actors]
    if not values.bodies.keys() >= set(actors):
        found += yield from _listed(txn)
    return found


def nobody_yet(txn: Txn) -> Op[bool]:
    """Whether nobody has asked yet, so that whoever starts the work is its asker. True in doubt."""
    try:
        return not (yield from current(txn))
    except EvidenceError:
        return True


def of_request(txn: Txn, facts: Facts) -> Op[list[str]]:
    """Who had asked when a request opened, for a later one to take over."""
    if facts.damaged:
        raise _unknown(f"a field of request {facts.case.id}")
    whole = len(facts.request.salts) == len(facts.case.fields)
    return facts.asked_by + ([] if whole else (yield from _listed(txn)))


def _unknown(what: str) -> GateError:
    return GateError(
        f"{what} is missing or was changed, so it is not known who asked; this action did not run. "
        "Run verify"
    )


def _asker(row: Row) -> str | None:
    """The digest of the name of this row's actor, if they did more than resume."""
    if not isinstance(row, kinds.Run | kinds.Checkpoint) or row.actor is None:
        return None
    asks = True
    if isinstance(row, kinds.Run):
        # The first release wrote no `asks`. In doubt, its actor asked.
        older = row.given != "command" or row.edits or row.unsigned
        asks = older if row.asks is None else row.asks
    return row.actor["$ref"] if asks else None


def _forked_turn(thread: str, rows: Sequence[Row], first: int) -> Op[int]:
    """The row that began the earliest turn to which one of these rows forked."""
    parents = [
        row.parent
        for row in rows
        if isinstance(row, kinds.Checkpoint)
        and (row.fork or (row.source == "fork" and not row.run))
    ]
    if None in parents:  # A copy of the thread's very first checkpoint.
        return 0
    parents += [row.forks for row in rows if isinstance(row, kinds.Run)]
    if parent := min(filter(None, parents), default=None):  # Checkpoint ids sort by time.
        stored = yield from read.checkpoint_seq(thread, parent)
        return (yield from gate_rows.last_input(thread, 0, stored or first)) or 0
    return first


def _continued_turn(thread: str, first: int, run: str | None, loaded: str | None) -> Op[int]:
    """The row that began the earliest turn whose state was taken further after row `first`.

    Runs can overlap, and each writes its first row late, so the order of rows does not tell. The
    parents of the checkpoints do.
    """
    if not (first and (start := (yield from read.row(thread, first)))):
        return first
    rows = yield from gate_rows.saved_by_others(thread, first, [*filter(None, {start.run, run})])
    saved = [row for row in rows if isinstance(row, kinds.Checkpoint)]
    if any(row.run and not row.parent for row in saved):  # The thread's very first.
        return 0
    parents = {row.parent for row in saved} | {None if run == start.run else loaded}
    parents -= {row.checkpoint for row in saved}
    parents -= {start.checkpoints[""]} if isinstance(start, kinds.Request) else set()
    earliest = first
    for parent in filter(None, parents):
        earliest = min(earliest, (yield from read.checkpoint_seq(thread, parent)) or first)
    editors = {row.run for row in (yield from gate_rows.editing_runs(thread, first))}
    edited = {row.parent for row in saved if row.source == "update" or row.run in editors}
    for parent in filter(None, edited | {loaded if run in editors else None}):
        earliest = min(earliest, (yield from _before_input(thread, parent)))
    if earliest == first:
        return first
    return (yield from gate_rows.last_input(thread, 0, earliest)) or 0


def _before_input(thread: str, checkpoint: str | None) -> Op[int]:
    """The row whose state an edit at this checkpoint keeps: it drops input that is not applied."""
    below = read.END
    while checkpoint:
        seq = yield from read.checkpoint_seq(thread, checkpoint)
        row = (yield from read.row(thread, seq)) if seq and seq < below else None
        if not (isinstance(row, kinds.Checkpoint) and row.source in _COPIES):
            return row.seq if row else below
        checkpoint, below = row.parent, row.seq
    return 0


def _listed(txn: Txn) -> Op[list[str]]:
    if txn.askers is None:
        return []
    return _names(
        txn.askers, (yield from txn.query(read.values(txn.cipher, txn.thread, [txn.askers])))
    )


def _names(digest: str | None, values: read.Values) -> list[str]:
    found = digest and values.legible.read({"$ref": digest})
    return list(map(str, found)) if isinstance(found, list) else []


def add(txn: Txn, actor: str | None, anew: bool = False) -> Op[None]:
    """Keep `evidence_threads.askers` in step with a row that names an asker."""
    actor = actor and storable(actor)
    known = [] if anew or actor is None else (yield from _listed(txn))
    if actor is not None and actor not in known:
        txn.set_askers(txn.encoder.digest(txn.encoder.text([*known, actor], flat=True)))
    elif anew:
        txn.set_askers(None)


def _actors(digests: Iterable[str], values: read.Values) -> set[str]:
    return {str(values.legible.read({"$ref": each})) for each in digests if each in values.bodies}


class Listed:
    """Follows a thread's rows, to tell whether `evidence_threads.askers` is what they make it."""

    def __init__(self) -> None:
        self._sure: set[str] = set()
        self._possible: set[str] = set()

    def apply(self, row: Row) -> None:
        starts = isinstance(row, kinds.Run) and row.given == "input"
        if starts or (isinstance(row, kinds.Erased) and row.scope == "thread"):
            self._sure, self._possible = set(), set()
        if digest := _asker(row):
            self._possible.add(digest)
            if starts or not isinstance(row, kinds.Run) or row.asks or row.edits:
                self._sure.add(digest)

    def restore(self, txn: Txn, values: read.Values) -> None:
        if not self.agrees(txn.askers, values):
            names = sorted(_actors(self._possible, values))
            txn.set_askers(
                txn.encoder.digest(txn.encoder.text(names, flat=True)) if names else None
            )

    def agrees(self, column: str | None, values: read.Values) -> bool:
        if column is not None and column not in values.bodies:
            return False
        listed, erased = set(_names(column, values)), self._possible - values.bodies.keys()
        unknown = listed - _actors(self._possible, values)
        return _actors(self._sure, values) <= listed and len(unknown) <= len(erased)
