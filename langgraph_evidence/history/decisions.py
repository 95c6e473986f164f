"""Listing requests with their actions and outcomes. Indexes narrow the search, and rows decide."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from operator import itemgetter

from langgraph_evidence.approval.case import OBSERVED, Case, Entry
from langgraph_evidence.approval.outcome import outcome_of
from langgraph_evidence.approval.request import Path, assemble
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup, one_request, soundness
from langgraph_evidence.history.candidates import Query as Query
from langgraph_evidence.history.candidates import Walk
from langgraph_evidence.history.scopes import Sight
from langgraph_evidence.record.canonical import ERASED, Json, timestamp
from langgraph_evidence.record.decode import MISSING
from langgraph_evidence.record.unproven import Marking, Unproven, holds, separate
from langgraph_evidence.requests import fields, today
from langgraph_evidence.store import read, requests, search
from langgraph_evidence.store.cipher import NeedsKey
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify.report import MALFORMED

ENCRYPTED = "[encrypted]"
_PAGE, _TOOL_CALLS = 2000, 50
_PLACE = itemgetter("time", "request")
_FROM_INDEX = ("seq", "time", "name", "rule", "band", "status", "verdict", "decided", "expires")


def page(session: Session, query: Query, after: str | None, limit: int) -> Op[list[Json]]:
    size, found = lookup.page_size(limit), list[Json]()
    beyond = None if after is None else (yield from _cursor(after, query.sight))
    for part in query.parts(session.policy):
        # Once the page is full, another part can only add what is newer than its last line.
        floor = found[-1]["time"] if len(found) == size else None
        walk, added = Walk(session, part, beyond, size, floor), list[Json]()
        listed = {(item["request"], item["thread"]) for item in found}
        while len(added) < size and (likely := (yield from walk.next())) is not None:
            likely = [each for each in likely if (each.id, each.thread) not in listed]
            while likely and len(added) < size:
                some, likely = likely[: size - len(added)], likely[size - len(added) :]
                added += yield from _admitted(session, part, (yield from search.entries(some)))
        found = [*islice(heapq.merge(found, added, key=_PLACE, reverse=True), size)]
    return found


def _cursor(after: str, sight: Sight | None) -> Op[Entry]:
    """A visitor who does not see everything must give a whole id: a prefix could find out more."""
    if sight is None:
        return (yield from lookup.request(after))
    for entry in (yield from search.requests_starting(after, 1)):
        case = (yield from cases([entry])).get((entry.thread_id, entry.id))
        if entry.id == after and (yield from sight.request(entry, case)):
            return entry
    raise EvidenceError(f"there is no request {after[:80]!r}; start from the newest")


def every(session: Session, query: Query, after: str | None = None) -> Iterator[Json]:
    """All pages, each from a snapshot of its own."""
    while True:
        yield from (found := session.read(page(session, query, after, _PAGE)))
        if len(found) < _PAGE:
            return
        after = found[-1]["request"]


def _admitted(session: Session, query: Query, entries: Sequence[Entry]) -> Op[list[Json]]:
    """A request that does not verify stays listed, and its `problem` says what is wrong."""
    read_cases, found, now = (yield from cases(entries)), [], timestamp()
    values = yield from _values(session, query, read_cases.values())
    checker = soundness.Checker(session.policy)
    changed = yield from soundness.changed_rows(read_cases.values())
    for entry in entries:
        case, loaded = read_cases.get((entry.thread_id, entry.id)), values.get(entry.thread_id)
        if query.sight and not (yield from query.sight.request(entry, case)):
            continue
        item, leaves = _item(entry) | _UNREAD, list[tuple[Path, Json]]()
        if case:
            with suppress(EvidenceError), lookup.readable():
                counted = case
                with suppress(EvidenceError):
                    counted = yield from today.recount(session.cipher, session.policy, case)
                item, leaves = described(counted, loaded.marking if loaded else None, now)
        if not query.admits(item, leaves):
            continue
        unsigned = (yield from checker.signatures(case)) if case else soundness.UNREADABLE
        if query.counted and unsigned:
            continue
        lost = soundness.values(case, loaded) if case and loaded else None
        if problem := unsigned or lost or changed.get(entry.id):
            item["problem"] = problem
        if case and item["outcome"] == "ran" and not case.result:  # A result would tell.
            with suppress(EvidenceError):  # A damaged row of a tool must not spoil the list.
                if (yield from one_request.tool_failed(case, _TOOL_CALLS)):
                    item["tool_failed"] = True
        found.append(item)
    return found


def _values(session: Session, query: Query, found: Iterable[Case]) -> Op[dict[str, read.Values]]:
    """By thread, the requests' fields. A thread whose key is not at hand is left out."""
    digests: defaultdict[str, list[str]] = defaultdict(list)
    for case in found:
        with suppress(EvidenceError), lookup.readable():
            digests[case.opened.thread] += case.all_fields
    values = {}
    for thread, wanted in digests.items():
        try:
            values[thread] = yield from read.values(session.cipher, thread, wanted)
        except NeedsKey:
            if query.conditions and not query.lenient:
                raise
        except (EvidenceError, *MALFORMED):  # An encrypted value or an erasure's row is damaged.
            values[thread] = read.Values()
    return values


def cases(entries: Sequence[Entry]) -> Op[dict[tuple[str, str], Case]]:
    """By thread and id, those of the requests whose rows can be read."""
    try:
        found = yield from requests.cases(None, [entry.id for entry in entries])
    except (EvidenceError, *MALFORMED):
        found = []
        for entry in entries:
            with suppress(EvidenceError, *MALFORMED):
                found.append((yield from requests.case_of(entry)))
    return {(case.opened.thread, case.id): case for case in found}


_UNREAD: dict[str, Json] = {
    "action": MISSING,
    "outcome": "in_doubt",
    "key": None,
    "passed": [],
    "signed_by": [],
    "unproven": [],
    "problem": soundness.UNREADABLE,
}


def _item(entry: Entry) -> dict[str, Json]:
    about = {"request": entry.id, "thread": entry.thread_id}
    about |= {key: getattr(entry, key) for key in _FROM_INDEX}
    return about | {"approvers": entry.approvers.split("\n")[1:-1]}


def described(
    case: Case, values: Marking | None, now: str
) -> tuple[dict[str, Json], list[tuple[Path, Json]]]:
    """An item of `Ledger.decisions`, and its action's leaves. With no key there are no `values`."""
    item, (action, leaves) = _item(case.entry()), _action(case, values)
    if case.band == OBSERVED:
        item |= {"band": "act", "observed": case.header.rule.observed}
    item |= {
        "action": action,
        "outcome": outcome_of(case, now),
        "key": case.opened.key,
        "passed": [row.time for row in case.passes],
        "signed_by": list(dict.fromkeys(row.approver for row in case.receipts)),
    }
    if case.changes_approvers:
        item["changes_approvers"] = True
    if case.corrections:
        item["before_correction"] = _action(case.as_proposed, values)[0]
    return separate(item) if holds(item) else item | {"unproven": []}, leaves


def _action(case: Case, values: Marking | None) -> tuple[Json, list[tuple[Path, Json]]]:
    """The action to show, and the leaves to search."""
    if values is None:
        return ENCRYPTED, []
    found = fields.disclosed(case, values)
    mark = " or ".join(sorted(found.gone)) or ERASED  # A field is gone with its name.
    if not (leaves := [(path, leaf) for path, leaf in found.leaves if path[0] == "action"]):
        return mark, []
    lost = found.lost_action and isinstance((leaves[0][0] + (0,))[1], str)
    return assemble(leaves + [(("action", mark), Unproven(mark))] * lost)["action"], leaves
