"""Reading rows, values and policies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple, cast

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import salted, sha256
from langgraph_evidence.record.decode import Exact, Legible, references
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.kinds import Erased
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Marking
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op, ask, column, marks
from langgraph_evidence.store.pages import Pages

PAGE = 2000
END = 2**62
"""A number beyond that of every row."""
BY_KIND = "evidence_rows INDEXED BY evidence_rows_kind WHERE thread_id = ?"
"""Without the hint, SQLite walks the whole thread."""
_REQUESTS_PER_QUERY = 500
_ROWS = "SELECT seq, body FROM evidence_rows WHERE thread_id = ?"
_NAMES = '%"checkpoint":"{}"%'
_VALUES = "SELECT digest, salt, body FROM evidence_values WHERE thread_id = ?"
# A long list is stored as a chain of values, and each link costs a query. After this many rounds,
# reading all values is quicker, unless the thread has many more values than the chain has links.
_ROUNDS, _VALUES_PER_ROUND = 40, 50


class ThreadLine(NamedTuple):
    """A thread's line in `evidence_threads`. A thread that was never written to has no secret."""

    erasures: int = 0
    secret: str | None = None
    askers: str | None = None


def thread_line(thread: str) -> Op[ThreadLine]:
    query = "SELECT erasures, secret, askers FROM evidence_threads WHERE thread_id = ?"
    found = yield from ask(query, thread)
    return ThreadLine(*found[0]) if found else ThreadLine()


def any_encrypted() -> Op[bool]:
    return bool((yield from ask("SELECT 1 FROM evidence_values WHERE salt = '' LIMIT 1")))


def threads(after: str | None = None) -> Op[list[str]]:
    """A page of thread ids, skipping from one to the next along the index."""
    beyond = ">=" if after is None else ">"
    return column(
        f"""WITH RECURSIVE t (id) AS (
            SELECT min(thread_id) FROM evidence_rows WHERE thread_id {beyond} ?
            UNION ALL
            SELECT (SELECT min(thread_id) FROM evidence_rows WHERE thread_id > t.id)
            FROM t WHERE t.id IS NOT NULL
        ) SELECT id FROM t WHERE id IS NOT NULL LIMIT {PAGE}""",
        after or "",
    )


def threads_without_rows(table: str) -> Op[list[str]]:
    has_rows = f"SELECT 1 FROM evidence_rows r WHERE r.thread_id = {table}.thread_id"
    return column(f"SELECT DISTINCT thread_id FROM {table} WHERE NOT EXISTS ({has_rows})")


def select(thread: str, condition: str, *params: object) -> Op[list[Row]]:
    """The thread's rows that meet a condition, which names their kind, in order."""
    found = yield from ask(f"SELECT seq, body FROM {BY_KIND} AND {condition}", thread, *params)
    return [Row(thread, *item) for item in sorted(found)]


def newest(thread: str, kind: str, limit: int, after: int = 0, before: int = END) -> Op[list[Row]]:
    """The last rows of a kind between two others, in order."""
    condition = f"kind = ? AND seq > ? AND seq < ? ORDER BY seq DESC LIMIT {limit:d}"
    return select(thread, condition, kind, after, before)


def rows(
    thread: str, after: int = 0, kinds: Sequence[str] = (), limit: int = PAGE
) -> Op[list[Row]]:
    """A page of a thread's rows."""
    page = f"seq > ? ORDER BY seq LIMIT {limit:d}"
    if kinds:
        return (yield from select(thread, f"kind IN {marks(kinds)} AND {page}", *kinds, after))
    return [Row(thread, *item) for item in (yield from ask(f"{_ROWS} AND {page}", thread, after))]


def all_rows(thread: str, kinds: Sequence[str] = ()) -> Op[list[Row]]:
    found: list[Row] = []
    while True:
        page = yield from rows(thread, found[-1].seq if found else 0, kinds)
        found += page
        if len(page) < PAGE:
            return found


def in_threads(names: Sequence[str], kinds: Sequence[str]) -> Op[list[Row]]:
    """The rows of these kinds in these threads."""
    source = "evidence_rows INDEXED BY evidence_rows_kind"
    condition = f"thread_id IN {marks(names)} AND kind IN {marks(kinds)} AND seq > 0"
    query = f"SELECT thread_id, seq, body FROM {source} WHERE {condition}"
    found = (Row(*item) for item in (yield from ask(query, *names, *kinds)))
    return [row for row in found if row.kind in kinds]  # No hash covers the column.


def row_pages(thread: str, only: str = "", strays: bool = False) -> Pages:
    """Each row's seq and body, and the columns that repeat its kind, time, node and request.

    `only` is a kind. `strays` are rows that stand before row 1.
    """
    source = f"{BY_KIND} AND kind = ?" if only else "evidence_rows WHERE thread_id = ?"
    source += "" if strays else " AND seq > 0"
    params = (thread, only) if only else (thread,)
    return Pages(source, params, ["seq"], "body, kind, time, node, request", "length(body)")


def row_count(thread: str) -> Op[int]:
    [(count,)] = yield from ask("SELECT count(*) FROM evidence_rows WHERE thread_id = ?", thread)
    return int(count)


def row(thread: str, seq: int) -> Op[Row | None]:
    found = yield from ask(f"{_ROWS} AND seq = ?", thread, seq)
    return Row(thread, *found[0]) if found else None


def about(requests: Sequence[str]) -> Op[list[Row]]:
    """The rows about these requests, in whichever threads they stand."""
    # Given a thread too, a planner that takes it for a short one would walk all of its rows.
    query, found = "SELECT thread_id, seq, body FROM evidence_rows WHERE request IN", []
    for start in range(0, len(requests), _REQUESTS_PER_QUERY):
        part = requests[start : start + _REQUESTS_PER_QUERY]
        found += yield from ask(f"{query} {marks(part)}", *part)
    return [Row(*item) for item in sorted(found)]


def request_rows(thread: str, request: str) -> Op[list[Row]]:
    return [row for row in (yield from about([request])) if row.thread == thread and row.seq > 0]


def last_root_checkpoint(thread: str) -> Op[Row | None]:
    """The newest row that says where the root graph stands."""
    last = "SELECT max(seq) FROM evidence_rows WHERE thread_id = ? AND kind ="
    either = f"({last} 'checkpoint' AND node IS NULL), ({last} 'deleted')"
    found = yield from ask(f"{_ROWS} AND seq IN ({either})", thread, thread, thread)
    return Row(thread, *max(found)) if found else None


def checkpoint_seq(thread: str, checkpoint: str) -> Op[int | None]:
    """The number of the row that stored a checkpoint."""
    condition = "kind = 'checkpoint' AND body LIKE ? ORDER BY seq DESC LIMIT 1"
    found = yield from select(thread, condition, _NAMES.format(checkpoint))
    return found[0].seq if found else None


def about_checkpoint(thread: str, checkpoint: str, after: int, last: int) -> Op[list[Row]]:
    """The rows in a range that name a checkpoint or may have removed it, in order."""
    within, span = f"{_ROWS} AND seq > ? AND seq <= ?", (thread, after, last)
    query = f"{within} AND body LIKE ? UNION ALL {within} AND kind IN ('deleted', 'pruned')"
    found = yield from ask(query, *span, _NAMES.format(checkpoint), *span)
    return [Row(thread, *item) for item in sorted(found)]


def value_pages(thread: str) -> Pages:
    """Each value's digest, salt and body as they are stored, which may be encrypted."""
    source = "evidence_values WHERE thread_id = ?"
    return Pages(source, [thread], ["digest"], "salt, body", "length(body)")


def erasures(found: Iterable[Row]) -> dict[str, str | None]:
    """Each erased digest, with the value that holds what was left of it."""
    return {
        digest: remainder and remainder["$ref"]
        for item in found
        if item.kind == Erased.KIND  # Unlike isinstance, this raises for a row that is unreadable.
        for digest, remainder in cast(Erased, item).values
    }


def is_sound(value: Value) -> bool:
    """Whether a value has its hash. Whoever may insert can put any body under a free digest."""
    return len(value.salt) == 32 and salted(value.salt, value.body) == value.digest


@dataclass
class Values:
    """Some of a thread's values, and the ways to read them."""

    bodies: MutableMapping[str, str] = field(default_factory=dict)
    salts: MutableMapping[str, str] = field(default_factory=dict)
    erased: MutableMapping[str, str | None] = field(default_factory=dict)
    doubted: set[str] = field(default_factory=set)
    """The digests whose bodies are an export's stand-ins. For a salt, each has why it is one."""

    @cached_property
    def proven(self) -> Mapping[str, str]:
        """The bodies, without the stand-ins."""
        if not self.doubted:
            return self.bodies
        return {digest: body for digest, body in self.bodies.items() if digest not in self.doubted}

    @cached_property
    def exact(self) -> Exact:
        return Exact(self.bodies, self.erased)

    @cached_property
    def legible(self) -> Legible:
        return Legible(self.bodies, self.erased)

    @cached_property
    def marking(self) -> Marking:
        """Marks what is not proven. Use it for whatever a person is shown."""
        return Marking(self.bodies, self.erased, self.doubted)

    def add(self, value: Value, stands_in: bool = False) -> None:
        self.salts[value.digest], self.bodies[value.digest] = value.salt, value.body
        if stands_in:
            self.doubted.add(value.digest)


def all_values(cipher: Cipher, thread: str, known: Iterable[Row] | None = None) -> Op[Values]:
    """A thread's values, unchecked. Passing `known` rows, with the erasures, saves a query."""
    known = (yield from all_rows(thread, ["erased"])) if known is None else known
    loaded, pages = Values(erased=erasures(known)), value_pages(thread)
    while page := (yield from pages.next()):
        for stored in page:
            value = cipher.reveal_value(Value(*stored))
            loaded.add(value, cipher.stands_in(value))
    return loaded


def sound_values(cipher: Cipher, thread: str) -> Op[Values]:
    """All of a thread's values. One that does not have its hash is left out, as if it were gone."""
    found = yield from all_values(cipher, thread)
    for digest, body in list(found.bodies.items()):
        if not (digest in found.doubted or is_sound(Value(digest, found.salts[digest], body))):
            del found.bodies[digest], found.salts[digest]
    return found


def values(
    cipher: Cipher,
    thread: str,
    digests: Iterable[str],
    follow: Callable[[str], list[str]] = references,
) -> Op[Values]:
    """These values, and all that they refer to, leaving out any that lacks its hash."""
    loaded, wanted = Values(), set(digests)
    asked: set[str] = set()
    rounds, check = 0, _ROUNDS
    while wanted:
        if (rounds := rounds + 1) == check:
            beyond = "SELECT 1 FROM evidence_values WHERE thread_id = ? LIMIT 1 OFFSET ?"
            if not (yield from ask(beyond, thread, rounds * _VALUES_PER_ROUND)):
                return (yield from sound_values(cipher, thread))
            check *= 2
        batch = list(wanted)
        asked |= wanted
        for start in range(0, len(batch), PAGE):
            part = batch[start : start + PAGE]
            for found in (yield from ask(f"{_VALUES} AND digest IN {marks(part)}", thread, *part)):
                value = cipher.reveal_value(Value(*found))
                if (stands_in := cipher.stands_in(value)) or is_sound(value):
                    loaded.add(value, stands_in)
        gone = wanted - loaded.bodies.keys()
        if gone and not loaded.erased:
            loaded.erased.update(erasures((yield from all_rows(thread, ["erased"]))))
        wanted = {inner for digest in wanted - gone for inner in follow(loaded.bodies[digest])}
        wanted |= {remainder for digest in gone if (remainder := loaded.erased.get(digest))}
        wanted -= asked
    return loaded


def values_of(cipher: Cipher, found: Sequence[Row]) -> Op[Values]:
    """The values that these rows of one thread refer to."""
    digests = [digest for item in found for digest in references(item.body)]
    return (yield from values(cipher, found[0].thread, digests)) if digests else Values()


parse_policy = lru_cache(32)(Policy.from_document)


def policies() -> Op[dict[str, str]]:
    """The text of every logged policy, by its digest."""
    return dict((yield from ask("SELECT digest, body FROM evidence_policies")))


def readable_policies() -> Op[list[Policy]]:
    """Every logged policy that is not damaged."""
    found = []
    for text in (yield from policies()).values():
        with suppress(EvidenceError, LookupError, TypeError, ValueError, AttributeError):
            found.append(parse_policy(text))
    return found


def policy(digest: str) -> Op[Policy]:
    found = yield from ask("SELECT body FROM evidence_policies WHERE digest = ?", digest)
    if not found or sha256(found[0][0]) != digest:
        raise EvidenceError(f"policy {digest[:12]} is missing from the log, or was changed")
    return parse_policy(found[0][0])
