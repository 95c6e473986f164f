"""The tables that let a gate find a limit's total at once. All three are derived from the rows.

`evidence_measures` has what is counted, `evidence_shares` a line for each counted action, and
`evidence_totals` a running total for each key that has many. A key is stored only as a keyed hash.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from langgraph_evidence.record.canonical import NEWEST_FORMAT, sha256
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import schema
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.log import UPGRADE
from langgraph_evidence.store.ops import COMMIT, Op, Sql, ask, marks

PASSING, COUNTING = "passing", "counting"
"""Locks. Each pass shares the first. The second is for changing shares in any other way."""
_MOST_LOCKS = 100
_LINE = "key, share, measure, thread_id, request, time, amount"


class Registered(NamedTuple):
    name: str
    secret: str
    thread_id: str
    seq: int
    """With `thread_id`, the last pass that was counted from the rows. -1 once all are."""

    @property
    def id(self) -> str:
        return sha256(self.name)[:16]

    @property
    def ready(self) -> bool:
        return self.seq < 0


class Line(NamedTuple):
    key: str
    share: str
    """The same for each attempt at one action."""
    measure: str
    thread_id: str
    request: str
    time: str
    amount: str


def registered(backend: Backend, locked: bool = False) -> Op[list[Registered]]:
    """If `locked`, no measure is added until this transaction ends."""
    [(format,)] = yield [*(backend.share(PASSING) if locked else ()), Sql(schema.FORMAT_QUERY)]
    if format < NEWEST_FORMAT or not (yield from schema.has_limit_tables(backend)):
        return []
    query = "SELECT name, secret, thread_id, seq FROM evidence_measures ORDER BY name"
    return [Registered(*item) for item in (yield from ask(query))]


def register(backend: Backend, secrets: dict[str, str]) -> Op[None]:
    """Transactions of its own. From the last on, every pass adds its share to these measures."""
    if not (yield from schema.has_limit_tables(backend)):
        yield from backend.setup(schema.create(backend, limits=True))
    # Apart, because a pass that this waits for may itself be waiting to raise the format.
    yield [*backend.lock(COUNTING), Sql(UPGRADE, (NEWEST_FORMAT, NEWEST_FORMAT)), COMMIT]
    yield backend.lock(COUNTING)
    yield from backend.take([PASSING])
    insert = "INSERT INTO evidence_measures VALUES (?, ?, '', 0) ON CONFLICT DO NOTHING"
    yield [Sql(insert, [*secrets.items()], many=True), COMMIT]


def set_secret(name: str, secret: str) -> Sql:
    return Sql("UPDATE evidence_measures SET secret = ? WHERE name = ?", (secret, name))


def passes_after(measure: Registered, limit: int) -> Op[list[Row]]:
    query = f"""SELECT thread_id, seq, body FROM evidence_rows
        WHERE (thread_id, seq) > (?, ?) AND kind = 'pass' ORDER BY thread_id, seq LIMIT {limit:d}"""
    return [Row(*item) for item in (yield from ask(query, measure.thread_id, measure.seq))]


def advance(measure: Registered, last: Row | None) -> Sql:
    place = (last.thread, last.seq) if last else ("", -1)
    update = "UPDATE evidence_measures SET thread_id = ?, seq = ? WHERE name = ?"
    return Sql(update, (*place, measure.name))


def lock_keys(backend: Backend, keys: Collection[str]) -> Op[None]:
    """In one order, so that two transactions cannot wait for each other."""
    return backend.take([f"limit {key}" for key in sorted(keys)])


def put(lines: Sequence[Line]) -> Sql:
    insert = f"""INSERT INTO evidence_shares ({_LINE}) VALUES (?,?,?,?,?,?,?)
        ON CONFLICT (key, share) DO UPDATE SET time = excluded.time, request = excluded.request
        WHERE excluded.time > evidence_shares.time"""
    return Sql(insert, lines, many=True)


def remove(backend: Backend, lines: Sequence[Line]) -> Op[None]:
    """Delete these lines, and the totals of their keys."""
    if not (keys := {line.key for line in lines}):
        return
    yield from lock_keys(backend, keys) if len(keys) <= _MOST_LOCKS else backend.take([PASSING])
    pairs, delete = [line[:2] for line in lines], "DELETE FROM evidence_{} WHERE key = ?".format
    shares = Sql(f"{delete('shares')} AND share = ?", pairs, many=True)
    yield [shares, Sql(delete("totals"), [(key,) for key in keys], many=True)]


def in_use(backend: Backend) -> Op[bool]:
    some = "SELECT 1 WHERE EXISTS (SELECT 1 FROM evidence_shares)"
    exist = yield from schema.has_limit_tables(backend)
    return exist and bool((yield from registered(backend)) or (yield from ask(some)))


def clear(backend: Backend) -> Op[None]:
    """A transaction of its own, which drops every total and the shares of no thread or measure."""
    yield backend.lock(COUNTING)
    yield from backend.take([PASSING])
    known = "SELECT 1 FROM evidence_rows r WHERE r.thread_id = evidence_shares.thread_id"
    ids = ["", *(entry.id for entry in (yield from registered(backend)))]
    stray = f"measure NOT IN {marks(ids)} OR NOT EXISTS ({known})"
    strays = Sql(f"DELETE FROM evidence_shares WHERE {stray}", tuple(ids))
    yield [strays, Sql("DELETE FROM evidence_totals"), COMMIT]


def _lines(condition: str, *params: object) -> Op[list[Line]]:
    found = yield from ask(f"SELECT {_LINE} FROM evidence_shares WHERE {condition}", *params)
    return [Line(*item) for item in found]


def of_thread(thread: str) -> Op[list[Line]]:
    return _lines("thread_id = ?", thread)


def newest(key: str, since: str, limit: int) -> Op[list[Line]]:
    return _lines(f"key = ? AND time > ? ORDER BY time DESC LIMIT {limit:d}", key, since)


def standing(shares: Sequence[tuple[str, str]]) -> Op[list[tuple[str, str | None, str | None]]]:
    """For each key and share: the share, the time of the key's newest line, and its own."""
    one = """SELECT CAST(? AS TEXT), (SELECT max(time) FROM evidence_shares WHERE key = ?),
        (SELECT time FROM evidence_shares WHERE key = ? AND share = ?)"""
    params = [part for key, share in shares for part in (share, key, key, share)]
    return ask(" UNION ALL ".join([one] * len(shares)), *params)


def amounts(key: str, after: str, upto: str = "~") -> Op[list[str]]:
    query = "SELECT amount FROM evidence_shares WHERE key = ? AND time > ? AND time <= ?"
    return [amount for (amount,) in (yield from ask(query, key, after, upto))]


def totals(keys: Sequence[str] | None = None) -> Op[list[tuple[str, int, str, str]]]:
    """The key, the window, and the sum of the key's lines that are later than `since`."""
    only = "" if keys is None else f"WHERE key IN {marks(keys)}"
    return ask(f"SELECT key, span, since, total FROM evidence_totals {only}", *keys or ())


def put_total(key: str, span: int, since: str, total: str) -> Sql:
    insert = """INSERT INTO evidence_totals VALUES (?, ?, ?, ?)
        ON CONFLICT (key, span) DO UPDATE SET since = excluded.since, total = excluded.total"""
    return Sql(insert, (key, span, since, total))
