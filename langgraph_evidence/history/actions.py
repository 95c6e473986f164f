"""The actions of a thread, each once: those that met a gate, and the tool calls that met none.

Retries, and requests that replace one another for the same action, are one action. Rows and values
are read a page at a time, and only what `judge` makes of an action's fields is kept.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeAlias, TypeVar, cast

from langgraph_evidence.approval.case import Case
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
    asked: tuple[Match, ...] = ()
    """The rule of each of its requests, but for those that were replaced with no signature."""
    after_no: tuple[Recorded[T], ...] = ()
    """The earlier actions of its thread to which a person said a no that applies to this one."""


@dataclass
class _Gate:
    """An action's requests in one task, which stand for at most one tool call."""

    cases: list[Case] = field(default_factory=list)
    forms: list[Json] = field(default_factory=list)
    """The action as proposed, and as corrected."""

    def fit(self, row: kinds.Tool, args: Json) -> int:
        """How well the rows show that this call met this gate. 0 if they do not show it."""
        case, agrees = self.cases[-1], any(_agree(form, args) for form in self.forms)
        if case.opened.call is not None and row.call is not None:
            return 4 + agrees if case.opened.call == row.call else 0
        first, last = row.started or row.time, row.fields.get("finished", row.time)
        named, rows = case.header.name == row.name, [r for one in self.cases for r in one.rows]
        if any(first <= each.time <= last for each in rows) and (named or agrees):
            return 2 + agrees  # The gate stands in the tool.
        passed = any(isinstance(each, kinds.Pass) and each.time <= first for each in rows)
        inside = any(isinstance(each, kinds.Result) and last <= each.time for each in rows)
        return int(agrees and passed and (named or inside))


_Gates: TypeAlias = dict[str, dict[str, _Gate]]
"""By task, and by the key of the action."""


class _No(NamedTuple):
    """A request that a person rejected, asked changes to, or corrected."""

    case: Case
    forms: Sequence[Known]
    seq: int | None
    """That of the first receipt that did not approve."""

    def applies(self, case: Case, known: Known, turns: Sequence[Row]) -> bool:
        """The gate's rules, from "A rejection stands" in gates.md, for a new action."""
        start, end = self.case.opened.seq, case.opened.seq
        if self.seq is None or self.seq > end or self.case.header.name != case.header.name:
            return False
        if any(_may_be_same(form, known) for form in self.forms):
            return True
        outcomes = (row for row in self.case.rows if isinstance(row, kinds.Outcome))
        if any(row.ended == "finished" and self.seq < row.seq < end for row in outcomes):
            return False
        since = [row for row in turns if start < row.seq < end]
        return bool(since) and not any(row.fields.get("given") == "input" for row in since)


class Reader(Generic[T]):
    """`judge` takes a gate's name and an action. With `tools`, tool calls are read too."""

    def __init__(self, cipher: Cipher, judge: Callable[[str, Known], T], tools: bool) -> None:
        self._cipher, self._judge, self._tools = cipher, judge, tools
        self._rules: dict[str, Match] = {}

    def of_thread(self, thread: str) -> Op[list[Recorded[T]]]:
        gates: _Gates = defaultdict(lambda: defaultdict(_Gate))
        found = yield from self._gated(thread, gates)
        return found + (yield from self._ungated(thread, gates)) if self._tools else found

    def _gated(self, thread: str, gates: _Gates) -> Op[list[Recorded[T]]]:
        by_key: dict[str, Recorded[T]] = {}
        stands: set[str] = set()  # Not those that became another action before they were decided.
        noes: list[_No] = []
        inherited: dict[str | None, list[_No]] = {}  # What a request hands to its replacement.
        turns: list[Row] = []
        page = yield from read.rows(thread, 0, ["request"], PAGE)
        while page:
            ids = [row.request or "" for row in page if isinstance(row, kinds.Request)]
            cases = yield from requests.cases(thread, ids)
            if len(cases) != len(page):
                raise EvidenceError("one of its requests is not as the log writes it; run verify")
            digests = (digest for case in cases for digest in case.all_fields)
            values = yield from read.values(self._cipher, thread, digests, lambda _: [])
            for case in (case for case in cases if not case.changes_approvers):
                forms = [_known(case.as_proposed, values)]
                forms += [_known(case, values)] if case.corrections else []
                earlier = inherited.get(case.opened.replaces, [])
                if (one := by_key.get(key := case.opened.key)) is None:
                    one = by_key[key] = self._opened(case, forms[0])
                    held = [*earlier, *(no for no in noes if no.applies(case, forms[0], turns))]
                    one.after_no = tuple(by_key[no.case.opened.key] for no in held)
                if case.corrections and case.passes:
                    one.last = self._judge(one.name, forms[-1])
                one.passes += tuple(row.counted for row in case.passes)
                if case.status != "replaced" or case.receipts:
                    stands.add(key)
                    one.asked += (self._rule(case),)
                said = [row.seq for row in case.receipts if row.statement["verdict"] != "approve"]
                if said or case.corrections:
                    turns = turns if noes else (yield from _turns(case.opened))
                    noes.append(_No(case, forms, min(said, default=None)))
                    earlier = [*earlier, noes[-1]]
                if earlier:
                    inherited[case.id] = earlier
                for row in case.rows if self._tools else ():
                    if isinstance(row, kinds.Request | kinds.Bound):
                        gates[row.task][key].cases.append(case)
                        gates[row.task][key].forms += (form.action for form in forms)
            page = yield from _next(page, "request")
        return [one for key, one in by_key.items() if key in stands]

    def _rule(self, case: Case) -> Match:
        """Actions share one object."""
        return self._rules.setdefault(repr(case.opened.header["rule"]), case.header.rule)

    def _opened(self, case: Case, known: Known) -> Recorded[T]:
        row, name, rule = case.opened, case.header.name, self._rule(case)
        # A pass that needed nobody has its place among other workers' passes.
        time = case.passes[0].counted if case.passes and rule.band != "halt" else row.time
        judged = self._judge(name, known)
        return Recorded(row.thread, row.seq, time, name, case.id, rule, judged, judged, ())

    def _ungated(self, thread: str, gates: _Gates) -> Op[list[Recorded[T]]]:
        found: dict[object, Recorded[T]] = {}
        gated: set[object] = set()
        succeeded: Counter[object] = Counter()
        page = yield from read.rows(thread, 0, ["tool"], PAGE)
        while page:
            rows = cast(list[kinds.Tool], page)
            digests = references(canonical([[row.args, row.error] for row in rows]))
            values = yield from read.values(self._cipher, thread, digests)
            for row in rows:
                # Calls without an id are told apart as a gate does it: an identical call is a
                # second action if the first succeeded in the same run, and otherwise a retry.
                alike = row.task, row.call, row.name, repr(row.args)
                key = alike, succeeded[row.run, alike]
                if row.call is None and row.error is None:
                    succeeded[row.run, alike] += 1
                if key in gated or _was_invalid(row, values):
                    continue
                known, free = _arguments(values.marking.read(row.args)), gates[row.task or ""]
                fits = {action: gate.fit(row, known.action) for action, gate in free.items()}
                if any(fits.values()):
                    del free[max(fits, key=fits.__getitem__)]
                    gated.add(key)
                elif key not in found:
                    name, time = row.name or "", str(row.started or row.time)
                    place, judged = (thread, row.seq, time, name), self._judge(name, known)
                    found[key] = Recorded(*place, None, None, judged, judged, (time,))
            page = yield from _next(page, "tool")
        return [one for call, one in found.items() if call not in gated]


def _next(page: Sequence[Row], *names: str) -> Op[list[Row]]:
    last = page[-1]
    return (yield from read.rows(last.thread, last.seq, names, PAGE)) if len(page) == PAGE else []


def _turns(after: Row) -> Op[list[Row]]:
    """The later rows that show a new input, an edit or a fork."""
    found: list[Row] = []
    page = yield from read.rows(after.thread, after.seq, ["run", "checkpoint"], PAGE)
    while page:
        for row in page:
            turns = isinstance(row, kinds.Run) and (row.given == "input" or row.edits or row.forks)
            if turns or (isinstance(row, kinds.Checkpoint) and row.source == "update"):
                found.append(row)
        page = yield from _next(page, "run", "checkpoint")
    return found


def _was_invalid(row: kinds.Tool, values: read.Values) -> bool:
    """Whether the tool's own schema refused the arguments, so that no gate would have seen them.

    That schema has the tool's name. An error about another model may come from the tool's body.
    """
    refusal = rf"ValidationError: \d+ validation errors? for {re.escape(row.name or '')}\n"
    return bool(re.match(refusal, str(values.legible.read(row.error))))


def _agree(action: Json, args: Json) -> bool:
    """Whether they are equal, or have fields in common and differ in none of those."""
    if not (isinstance(action, dict) and isinstance(args, dict)):
        return False
    shared = [key for key in action if key in args and (action[key], args[key]) != (None, None)]
    return all(action[key] == args[key] for key in shared) if shared else not (action or args)


def _may_be_same(one: Known, other: Known) -> bool:
    """After an erasure, what is left of either action decides."""
    if one.proven is None and other.proven is None:
        return canonical(one.action) == canonical(other.action)
    leaves = (walk(k.action, ("action",)) if k.proven is None else k.proven for k in (one, other))
    fewer, more = sorted(({canonical([*leaf]) for leaf in each} for each in leaves), key=len)
    return bool(fewer) and fewer <= more


def _known(case: Case, values: read.Values) -> Known:
    found = disclosed(case, values.marking)
    leaves = [(path, leaf) for path, leaf in found.leaves if path[0] == "action"]
    proven = [(path, leaf) for path, leaf in leaves if not holds(leaf)]
    if len(proven) == len(leaves) and not found.lost_action:
        return Known(assemble(leaves)["action"])
    return Known(proven_action(case, values.proven), proven)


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
