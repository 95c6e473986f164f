"""The actions of a thread, each once: those that met a gate, and the tool calls that met none.

Retries, and requests that replace one another for the same action, are one action. Rows and values
are read a page at a time, and only what `judge` makes of an action's fields is kept.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, cast

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Path, assemble, walk
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import ERASED, Json, canonical
from langgraph_evidence.record.decode import MISSING, SECRET, references
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import holds
from langgraph_evidence.requests.fields import disclosed
from langgraph_evidence.requests.shares import proven_action
from langgraph_evidence.store import read, requests
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op

T = TypeVar("T")
PAGE = 500
_GAPS = (ERASED, MISSING, SECRET, "[unrecorded: ")


class Known(NamedTuple):
    """What the record still proves of an action."""

    action: Json
    """With None in the place of what is not proven."""
    proven: Sequence[tuple[Path, Json]] | None = None
    """The proven leaves, unless all are."""


@dataclass(slots=True)
class Recorded(Generic[T]):
    thread: str
    seq: int
    time: str
    name: str
    request: str | None
    rule: Match | None
    """That of its first request. None for a tool call that met no gate."""
    proposed: T
    last: T
    """As an approver corrected it, if one did."""
    passes: tuple[str, ...]
    """When it was let through, once for each attempt."""
    held: bool = False
    """It halted because of what a person had said in its thread, and not by its policy."""


class _Gate(NamedTuple):
    """Enough of a request to tell which tool call it stood in."""

    call: str | None
    name: str
    times: tuple[str, ...]

    def met_by(self, row: kinds.Tool) -> bool:
        if self.call is not None and row.call is not None:
            return self.call == row.call
        first, last = row.started or row.time, row.fields.get("finished", row.time)
        return self.name == row.name or any(first <= time <= last for time in self.times)


class Reader(Generic[T]):
    """`judge` takes a gate's name and an action. With `tools`, tool calls are read too."""

    def __init__(self, cipher: Cipher, judge: Callable[[str, Known], T], tools: bool) -> None:
        self._cipher, self._judge, self._tools = cipher, judge, tools
        self._policies: dict[str, Policy] = {}
        self._rules: dict[str, Match] = {}

    def of_thread(self, thread: str) -> Op[list[Recorded[T]]]:
        gates: dict[str, list[_Gate]] = defaultdict(list)
        found = yield from self._gated(thread, gates)
        return found + (yield from self._ungated(thread, gates)) if self._tools else found

    def _gated(self, thread: str, gates: dict[str, list[_Gate]]) -> Op[list[Recorded[T]]]:
        by_key: dict[str, Recorded[T]] = {}
        stands: set[str] = set()  # Not those that became another action before they were decided.
        page, answered = (yield from read.rows(thread, 0, ["request"], PAGE)), False
        while page:
            ids = [row.request or "" for row in page if isinstance(row, kinds.Request)]
            cases = yield from requests.cases(thread, ids)
            if len(cases) != len(page):
                raise EvidenceError("one of its requests is not as the log writes it; run verify")
            digests = (digest for case in cases for digest in case.all_fields)
            values = yield from read.values(self._cipher, thread, digests, lambda _: [])
            for case in cases:
                known = _known(case.as_proposed, values)
                if (one := by_key.get(key := case.opened.key)) is None:
                    one = by_key[key] = self._opened(case, known)
                    one.held = answered and (yield from self._is_held(case, known))
                if case.corrections and case.passes:
                    one.last = self._judge(one.name, _known(case, values))
                one.passes += tuple(row.counted for row in case.passes)
                if case.status != "replaced":
                    stands.add(key)
                said = (row.statement["verdict"] for row in case.receipts)
                answered |= bool(case.corrections) or any(each != "approve" for each in said)
                if self._tools:
                    gate = _Gate(case.opened.call, one.name, tuple(row.time for row in case.rows))
                    for row in case.rows:
                        if isinstance(row, kinds.Request | kinds.Bound):
                            gates[row.task].append(gate)
            page = yield from _next(page, "request")
        return [one for key, one in by_key.items() if key in stands]

    def _opened(self, case: Case, known: Known) -> Recorded[T]:
        row, name, rule = case.opened, case.header.name, case.header.rule
        rule = self._rules.setdefault(repr(row.header["rule"]), rule)  # Actions share one object.
        # A pass that needed nobody has its place among other workers' passes.
        time = case.passes[0].counted if case.passes and rule.band != "halt" else row.time
        judged = self._judge(name, known)
        return Recorded(row.thread, row.seq, time, name, case.id, rule, judged, judged, ())

    def _is_held(self, case: Case, known: Known) -> Op[bool]:
        header, digest = case.header, case.opened.policy
        if header.rule.band != "halt" or known.proven is not None:
            return False
        if digest not in self._policies:
            self._policies[digest] = yield from read.policy(digest)
        candidates = self._policies[digest].candidates(header.name, known.action)
        return all(rule.name != header.rule.name for rule in candidates)

    def _ungated(self, thread: str, gates: dict[str, list[_Gate]]) -> Op[list[Recorded[T]]]:
        found: dict[object, Recorded[T]] = {}
        gated: set[object] = set()
        succeeded: Counter[object] = Counter()
        page = yield from read.rows(thread, 0, ["tool"], PAGE)
        while page:
            first: dict[object, kinds.Tool] = {}
            for row in cast(list[kinds.Tool], page):
                # Calls without an id are told apart as a gate does it: an identical call is a
                # second action if the first succeeded in the same run, and otherwise a retry.
                alike = row.task, row.call, row.name, repr(row.args)
                key = alike, succeeded[row.run, alike]
                if row.call is None and row.error is None:
                    succeeded[row.run, alike] += 1
                if any(gate.met_by(row) for gate in gates.get(row.task or "", ())):
                    gated.add(key)
                elif key not in found:
                    first.setdefault(key, row)
            digests = references(canonical([[row.args, row.error] for row in first.values()]))
            values = yield from read.values(self._cipher, thread, digests)
            for call, row in first.items():
                # A gate stands behind a tool's validation, so such a call would never reach one.
                if not str(values.legible.read(row.error)).startswith("ValidationError: "):
                    name, time = row.name or "", row.started or row.time
                    judged = self._judge(name, _arguments(values.marking.read(row.args)))
                    place = thread, row.seq, str(time), name
                    found[call] = Recorded(*place, None, None, judged, judged, (str(time),))
            page = yield from _next(page, "tool")
        return [one for call, one in found.items() if call not in gated]


def _next(page: Sequence[Row], kind: str) -> Op[list[Row]]:
    last = page[-1]
    return (yield from read.rows(last.thread, last.seq, [kind], PAGE)) if len(page) == PAGE else []


def _known(case: Case, values: read.Values) -> Known:
    found = disclosed(case, values.marking)
    leaves = [(path, leaf) for path, leaf in found.leaves if path[0] == "action"]
    proven = [(path, leaf) for path, leaf in leaves if not holds(leaf)]
    if len(proven) == len(leaves) and not found.lost_action:
        return Known(assemble(leaves)["action"])
    return Known(proven_action(case, values.bodies), proven)


def _arguments(args: Json) -> Known:
    """A tool that was given bare text has it under a name which the row does not hold."""
    if not isinstance(args, dict):
        return Known(None, [])
    leaves = list(walk(args, ("action",)))
    proven = list(_without_gaps(leaves))
    if len(proven) == len(leaves):
        return Known(args)
    return Known(assemble([*((path, None) for path, _ in leaves), *proven])["action"], proven)


def _without_gaps(leaves: Sequence[tuple[Path, Json]]) -> Iterator[tuple[Path, Json]]:
    """A key like `$bytes` stands for a value that JSON cannot hold."""
    for path, leaf in leaves:
        tagged = path[-1] in ("$bytes", "$float", "$int") or "$opaque" in path
        if not (tagged or holds(leaf) or (isinstance(leaf, str) and leaf.startswith(_GAPS))):
            yield path, leaf
