"""Finding rows, requests and threads. A page starts from a key, never from an offset."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langgraph_evidence.approval.case import OPEN, Entry
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import archive, read, requests
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.field_search import Test
from langgraph_evidence.store.ops import Op, ask, column, marks

END = read.END
_OUTCOME = ("status", "verdict")
_ITS_ROWS = "FROM evidence_rows r WHERE r.request = id"
_MAX_PEOPLE = 20
_LAST = "\U0010ffff"
_LIKE = "LIKE ? ESCAPE '!'"


class Extent(NamedTuple):
    """A thread's size, the times of its first and last rows, and its waiting requests."""

    thread: str
    rows: int
    first: str
    last: str
    waiting: int
    archived: bool


class Candidate(NamedTuple):
    id: str
    thread: str
    time: str


def _literal(text: str) -> str:
    return re.sub(r"[!%_]", r"!\g<0>", text)


def storable(*texts: str | None) -> bool:
    """False for text that no database can hold: it matches nothing, and drivers refuse it."""
    return not any(re.search("[\0\ud800-\udfff]", text) for text in texts if text)


def before(thread: str, kind: str, seq: int, limit: int) -> Op[list[Row]]:
    """The last rows of a kind before `seq`, in order."""
    return read.newest(thread, kind, limit, before=seq)


def after(thread: str, kind: str, seq: int, limit: int) -> Op[list[Row]]:
    """The first rows of a kind after `seq`."""
    return read.select(thread, f"kind = ? AND seq > ? ORDER BY seq LIMIT {limit:d}", kind, seq)


def root_checkpoint(thread: str, seq: int) -> Op[list[Row]]:
    """The root graph's last checkpoint at or before `seq`."""
    condition = "kind = 'checkpoint' AND seq <= ? AND node IS NULL ORDER BY seq DESC LIMIT 1"
    return read.select(thread, condition, seq)


def checkpoints(
    thread: str, prefix: str, limit: int, upto: int = END, since: int = 0
) -> Op[list[Row]]:
    """The last checkpoints whose ids start like this."""
    condition = (
        f"kind = ? AND seq BETWEEN ? AND ? AND body {_LIKE} ORDER BY seq DESC LIMIT {limit:d}"
    )
    pattern = f'%"checkpoint":"{_literal(prefix)}%'
    if not storable(prefix):
        return []
    return (yield from read.select(thread, condition, "checkpoint", since, upto, pattern))


def writes(thread: str, first: int, last: int, checkpoint: str = "") -> Op[list[Row]]:
    """The rows in a range that hold task writes: all, or those made on one checkpoint."""
    found = yield from ask(
        "SELECT seq, body FROM evidence_rows WHERE thread_id = ? AND seq BETWEEN ? AND ? "
        f"AND kind IN ('write', 'error', 'pause', 'answer') AND body {_LIKE} ORDER BY seq",
        *(thread, first, last, f'%"checkpoint":"{_literal(checkpoint)}%'),
    )
    return [Row(thread, *item) for item in found]


def row_at(thread: str, time: str = _LAST) -> Op[Row | None]:
    """The last row written at or before a time. By default, the last of all."""
    query = "SELECT seq, body FROM evidence_rows WHERE thread_id = ? AND time <= ?"
    found = yield from ask(f"{query} ORDER BY seq DESC LIMIT 1", thread, time)
    return Row(thread, *found[0]) if found else None


def requests_starting(prefix: str, limit: int) -> Op[list[Entry]]:
    if not storable(prefix):
        return []
    condition = f"id >= ? AND id < ? ORDER BY id LIMIT {limit:d}"
    return (yield from requests.select(condition, prefix, prefix + _LAST))


def threads_starting(prefix: str, limit: int) -> Op[list[str]]:
    """In order, so a thread with exactly this id comes first."""
    query = "SELECT min(thread_id) FROM evidence_rows WHERE thread_id {} ?"
    found: list[str] = []
    while storable(prefix) and len(found) < limit:
        beyond, start = (">", found[-1]) if found else (">=", prefix)
        ((thread,),) = yield from ask(query.format(beyond), start)
        if thread is None or not thread.startswith(prefix):
            break
        found.append(thread)
    return found


def threads_between(since: str | None, until: str | None) -> Op[list[str]]:
    query = "SELECT DISTINCT thread_id FROM evidence_rows WHERE time >= ? AND time <= ?"
    return column(query, since or "", until or "~")


def threads_with_secrets() -> Op[set[str]]:
    """Includes every thread with an encrypted value (one without a salt), which may hold one."""
    query = "SELECT DISTINCT thread_id FROM evidence_values WHERE salt = '' OR body LIKE ?"
    return set((yield from column(query, '%{"$secret":%')))


def extents(start: str | None, limit: int) -> Op[list[Extent]]:
    """The threads after `start`, in the order of their ids."""
    found: list[Extent] = []
    while len(found) < limit and (page := (yield from read.threads(start))[: limit - len(found)]):
        found += yield from extents_of(page)
        start = page[-1]
    return found


def extents_of(threads: Sequence[str]) -> Op[list[Extent]]:
    """For threads that exist, in the same order."""
    if not threads:
        return []
    ends = "(SELECT {} FROM evidence_rows WHERE thread_id = t.id ORDER BY seq {} LIMIT 1)"
    waiting = "SELECT count(*) FROM evidence_requests WHERE status = 'waiting' AND thread_id = t.id"
    listed = yield from ask(
        f"WITH t (id) AS (VALUES {','.join(['(?)'] * len(threads))}) "
        f"SELECT t.id, {ends.format('seq', 'DESC')}, {ends.format('time', 'ASC')}, "
        f"{ends.format('time', 'DESC')}, ({waiting}), {ends.format('kind', 'ASC')} FROM t",
        *threads,
    )
    found = {item[0]: Extent._make((*item[:-1], item[-1] == "archived")) for item in listed}
    return [found[thread] for thread in threads]


def last_active() -> Op[list[tuple[str, str]]]:
    """Every thread after the time of its last row."""
    last = "SELECT time FROM evidence_rows WHERE thread_id = t.id ORDER BY seq DESC LIMIT 1"
    found = yield from ask(
        f"""WITH RECURSIVE t (id) AS (
            SELECT min(thread_id) FROM evidence_rows UNION ALL
            SELECT (SELECT min(thread_id) FROM evidence_rows WHERE thread_id > t.id)
            FROM t WHERE t.id IS NOT NULL
        ) SELECT ({last}), id FROM t WHERE id IS NOT NULL"""
    )
    return [(str(time), thread) for time, thread in found if isinstance(thread, str)]


def _how_decided(
    equal: Mapping[str, str], approver: str | None, restated: Sequence[Entry]
) -> list[tuple[Any, ...]]:
    """The conditions on how a request was decided, each with its parameters."""
    tests: list[tuple[Any, ...]] = [(f"{key} = ?", value) for key, value in equal.items()]
    if approver is not None:
        # LIKE is quick, but ignores case on SQLite.
        exact = f"approvers {_LIKE} AND replace(approvers, ?, '') <> approvers"
        tests.append((exact, f"%{_literal(approver)}%", f"\n{approver}\n"))
    if not (tests and restated):
        return tests
    others = [entry.id for entry in restated]
    wanted = [
        entry.id
        for entry in restated
        if all(getattr(entry, key) == value for key, value in equal.items())
        if approver is None or f"\n{approver}\n" in entry.approvers
    ]
    listed = " AND ".join([*(test[0] for test in tests), f"id NOT IN {marks(others)}"])
    either = f"({listed} OR id IN {marks(wanted)})" if wanted else listed
    return [(either, *(param for test in tests for param in test[1:]), *others, *wanted)]


def decisions(
    backend: Backend,
    equal: Mapping[str, str | None],
    approver: str | None,
    text: str | None,
    period: tuple[str | None, str | None],
    beyond: Entry | Candidate | None,
    limit: int,
    restated: Sequence[Entry],
    more: Sequence[Test],
) -> Op[list[Candidate]]:
    """Requests, newest first. The keys of `equal` are columns, and are never a user's.

    `restated` has the requests that today's policy decides otherwise than the index says. They are
    matched by the status, verdict and approvers that they have there.
    """
    if not storable(*equal.values(), approver, text):
        return []
    tests: list[tuple[Any, ...]] = [(f"{k} = ?", v) for k, v in equal.items() if k not in _OUTCOME]
    tests += [("time >= ?", period[0]), ("time <= ?", period[1])]
    tests += _how_decided({key: v for key in _OUTCOME if (v := equal[key])}, approver, restated)
    if text:
        # Searching one joined text is quicker than searching four columns.
        any_case = backend.like_ascii_case if text.isascii() else backend.like_any_case
        like, word = f"{any_case} ? ESCAPE '!'", _literal(text)
        names = "thread_id || '\n' || name || '\n' || coalesce(rule, '') || approvers"
        tests.append((f"(id {_LIKE} OR ({names}) {like})", f"{word.lower()}%", f"%{word}%"))
    if beyond:
        tests.append(("(time, id) < (?, ?)", beyond.time, beyond.id))
    tests = [test for test in tests if test[1] is not None]
    tests += [(test.text, *test.params) for test in more]
    condition = " AND ".join(test[0] for test in tests) or "TRUE"
    params = [param for test in tests for param in test[1:]]
    # Without statistics, SQLite would take the index of a status, and sort all that have it.
    index = "time" if equal["thread_id"] is None else "thread"
    hint = f"INDEXED BY evidence_requests_{index}"
    order = f"ORDER BY time DESC, id DESC LIMIT {limit:d}"
    page = f"SELECT id, thread_id, time FROM evidence_requests {hint} WHERE {condition} {order}"
    return [Candidate(*item) for item in (yield from ask(page, *params))]


def entries(found: Sequence[Candidate]) -> Op[list[Entry]]:
    ids = [each.id for each in found]
    listed = (yield from requests.select(f"id IN {marks(ids)}", *ids)) if ids else []
    by_place = {(entry.id, entry.thread_id): entry for entry in listed}
    return [by_place[each.id, each.thread] for each in found]


def rows_at(places: Sequence[tuple[str, int]]) -> Op[list[Row]]:
    """The rows with these threads and numbers."""
    found: list[Row] = []
    for start in range(0, len(places), read.PAGE):
        part = places[start : start + read.PAGE]
        listed = yield from ask(
            f"WITH t (id, seq) AS (VALUES {','.join(['(?, ?)'] * len(part))}) "
            "SELECT r.thread_id, r.seq, r.body FROM t "
            "CROSS JOIN evidence_rows r WHERE r.thread_id = t.id AND r.seq = t.seq",
            *(each for place in part for each in place),
        )
        found += [Row(*item) for item in listed]
    return found


def request_texts(found: Sequence[Candidate]) -> Op[dict[str, str]]:
    """By request, all its rows as one text, which changes if any of them does."""
    texts = dict.fromkeys((each.id for each in found), "")
    query = "SELECT request, thread_id, seq, body FROM evidence_rows WHERE request IN"
    listed = (yield from ask(f"{query} {marks([*texts])}", *texts)) if texts else []
    for id, thread, seq, body in sorted(listed):
        texts[id] += f"\n{thread}\n{seq}\n{body}"
    return texts


DECIDED = Test("decided IS NOT NULL")


def maybe_among_signers(people: Sequence[str]) -> Test:
    """Requests that one of these people decided, or signed without that deciding them."""
    if len(people) > _MAX_PEOPLE:
        return Test("(approvers <> '\n' OR status <> 'used')")
    decided = " OR ".join([f"approvers {_LIKE}"] * len(people))
    named = " OR ".join([f"r.body {_LIKE}"] * len(people))
    signed = f"(SELECT count(*) {_ITS_ROWS} AND r.kind = 'receipt' AND ({named})) > 0"
    params = [*(f"%\n{_literal(person)}\n%" for person in people), *map(_names_signer, people)]
    return Test(f"({decided} OR ((status <> 'used' OR verdict <> 'approve') AND {signed}))", params)


def _names_signer(person: str) -> str:
    return f'%"approver":{_literal(json.dumps(person, ensure_ascii=False))}%'


def maybe_signed_by(person: str) -> Test:
    # As a count, so that Postgres looks at each request's rows, and does not scan all receipts.
    signed = f"(SELECT count(*) {_ITS_ROWS} AND r.kind = 'receipt' AND r.body {_LIKE}) > 0"
    return Test(f"band IN ('halt', 'review') AND {signed}", [_names_signer(person)])


def maybe_ended(outcome: str) -> Test:
    """The requests that may have this outcome."""
    if outcome == "waiting":
        return Test(f"status IN {OPEN}")
    how_far = f"""SELECT max(CASE r.kind WHEN 'pass' THEN 1
        WHEN 'outcome' THEN CASE WHEN r.body LIKE '%"ended":"failed"%'
            OR r.body LIKE '%"drew":%"ended":"paused"%' THEN 0 ELSE 2 END
        WHEN 'result' THEN CASE WHEN r.body LIKE '%"returned":%' THEN 4 ELSE 3 END
        ELSE 0 END) {_ITS_ROWS}"""
    wanted = {"not_run": "(0, 2)", "ran": "(2, 3, 4)"}.get(outcome, "(1, 3)")
    return Test(f"({how_far}) IN {wanted}")


def existing(name: str, or_archived: bool = False) -> Op[None]:
    """Raise unless a thread has exactly this id. In a program, `order-1` is never `order-12`."""
    if (yield from threads_starting(name, 1)) != [name]:
        raise EvidenceError(f"there is no thread {name[:80]!r}; `threads` lists them")
    if not or_archived:
        yield from archive.refuse(name)
