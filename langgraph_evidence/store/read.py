"""Reading rows, values and policies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import salted, sha256
from langgraph_evidence.record.decode import Exact, Legible, references
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Marking
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op, ask, marks

PAGE = 2000
_ROWS = "SELECT seq, body FROM evidence_rows WHERE thread_id = ?"
# Asked for bodies, SQLite walks the whole thread. Asked for `seq` alone, it takes an index.
_INDEXED = f"{_ROWS} AND seq IN (SELECT seq FROM evidence_rows WHERE thread_id = ?"
_VALUES = "SELECT digest, salt, body FROM evidence_values WHERE thread_id = ?"
# A long list is a long chain, with a query for each link. One query for everything is quicker,
# unless the thread has many more values than the chain has links.
_ROUNDS, _VALUES_PER_ROUND = 40, 50


def any_encrypted() -> Op[bool]:
    return bool((yield from ask("SELECT 1 FROM evidence_values WHERE salt = '' LIMIT 1")))


def threads(after: str | None = None) -> Op[list[str]]:
    """A page of thread ids, skipping from one to the next along the index."""
    beyond = ">=" if after is None else ">"
    found = yield from ask(
        f"""WITH RECURSIVE t (id) AS (
            SELECT min(thread_id) FROM evidence_rows WHERE thread_id {beyond} ?
            UNION ALL
            SELECT (SELECT min(thread_id) FROM evidence_rows WHERE thread_id > t.id)
            FROM t WHERE t.id IS NOT NULL
        ) SELECT id FROM t WHERE id IS NOT NULL LIMIT {PAGE}""",
        after or "",
    )
    return [thread for (thread,) in found]


def threads_without_rows(table: str) -> Op[list[str]]:
    has_rows = f"SELECT 1 FROM evidence_rows r WHERE r.thread_id = {table}.thread_id"
    found = yield from ask(f"SELECT DISTINCT thread_id FROM {table} WHERE NOT EXISTS ({has_rows})")
    return [thread for (thread,) in found]


def rows(
    thread: str, after: int = 0, kinds: Sequence[str] = (), limit: int = PAGE
) -> Op[list[Row]]:
    """A page of a thread's rows."""
    page = f"AND seq > ? ORDER BY seq LIMIT {limit:d}"
    if kinds:
        query = f"{_INDEXED} AND kind IN {marks(kinds)} {page}) ORDER BY seq"
        found = yield from ask(query, thread, thread, *kinds, after)
    else:
        found = yield from ask(f"{_ROWS} {page}", thread, after)
    return [Row(thread, *item) for item in found]


def all_rows(thread: str, kinds: Sequence[str] = ()) -> Op[list[Row]]:
    found: list[Row] = []
    while True:
        page = yield from rows(thread, found[-1].seq if found else 0, kinds)
        found += page
        if len(page) < PAGE:
            return found


def rows_with_columns(thread: str, after: int) -> Op[list[tuple[Row, tuple[object, ...]]]]:
    """A page of rows, each with the columns that repeat its kind, time, node and request."""
    query = _ROWS.replace("body", "body, kind, time, node, request")
    found = yield from ask(f"{query} AND seq > ? ORDER BY seq LIMIT {PAGE}", thread, after)
    return [(Row(thread, item[0], item[1]), tuple(item[2:])) for item in found]


def row_count(thread: str) -> Op[int]:
    [(count,)] = yield from ask("SELECT count(*) FROM evidence_rows WHERE thread_id = ?", thread)
    return int(count)


def row(thread: str, seq: int) -> Op[Row | None]:
    found = yield from ask(f"{_ROWS} AND seq = ?", thread, seq)
    return Row(thread, *found[0]) if found else None


def request_rows(thread: str, request: str) -> Op[list[Row]]:
    # Given the thread too, a planner that takes it for a short one would walk all of its rows.
    query = "SELECT thread_id, seq, body FROM evidence_rows WHERE request = ? AND seq > 0"
    return [Row(*item) for item in sorted((yield from ask(query, request))) if item[0] == thread]


def last_root_checkpoint(thread: str) -> Op[Row | None]:
    """The newest row that says where the root graph stands."""
    last = "SELECT max(seq) FROM evidence_rows WHERE thread_id = ? AND kind ="
    either = f"({last} 'checkpoint' AND node IS NULL), ({last} 'deleted')"
    found = yield from ask(f"{_ROWS} AND seq IN ({either})", thread, thread, thread)
    return Row(thread, *max(found)) if found else None


def has_checkpoint(thread: str, checkpoint: str) -> Op[bool]:
    query = f"{_ROWS} AND kind = 'checkpoint' AND body LIKE ? LIMIT 1"
    return bool((yield from ask(query, thread, f'%"checkpoint":"{checkpoint}"%')))


def stored_values(thread: str, after: str = "") -> Op[list[Value]]:
    """A page of a thread's values as they are stored, which may be encrypted."""
    query = f"{_VALUES} AND digest > ? ORDER BY digest LIMIT {PAGE}"
    return [Value(*found) for found in (yield from ask(query, thread, after))]


def erasures(found: Iterable[Row]) -> dict[str, str | None]:
    """Each erased digest, with the value that holds what was left of it."""
    return {
        digest: remainder and remainder["$ref"]
        for item in found
        if item.kind == "erased"
        for digest, remainder in item.fields["values"]
    }


def is_sound(value: Value) -> bool:
    """Whoever may insert a value can put any body under a digest that has none."""
    return len(value.salt) == 32 and salted(value.salt, value.body) == value.digest


@dataclass
class Values:
    """Some of a thread's values, and the ways to read them."""

    bodies: dict[str, str] = field(default_factory=dict)
    salts: dict[str, str] = field(default_factory=dict)
    erased: dict[str, str | None] = field(default_factory=dict)

    @cached_property
    def exact(self) -> Exact:
        return Exact(self.bodies, self.erased)

    @cached_property
    def legible(self) -> Legible:
        return Legible(self.bodies, self.erased)

    @cached_property
    def marking(self) -> Marking:
        """For whatever a person is shown."""
        return Marking(self.bodies, self.erased)

    def add(self, value: Value) -> None:
        self.salts[value.digest], self.bodies[value.digest] = value.salt, value.body


def all_values(cipher: Cipher, thread: str, known: Iterable[Row] | None = None) -> Op[Values]:
    """As they are stored. Rows that are `known` must include the erasures, and save a query."""
    known = (yield from all_rows(thread, ["erased"])) if known is None else known
    loaded, after = Values(erased=erasures(known)), ""
    while True:
        for value in (page := (yield from stored_values(thread, after))):
            loaded.add(cipher.reveal_value(value))
        if len(page) < PAGE:
            return loaded
        after = page[-1].digest


def sound_values(cipher: Cipher, thread: str) -> Op[Values]:
    """All of a thread's values. One that does not have its hash is left out, as if it were gone."""
    found = yield from all_values(cipher, thread)
    for digest, body in list(found.bodies.items()):
        if not is_sound(Value(digest, found.salts[digest], body)):
            del found.bodies[digest], found.salts[digest]
    return found


def values(cipher: Cipher, thread: str, digests: Iterable[str]) -> Op[Values]:
    """These values, and all that they refer to, as far as they have their hashes."""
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
                if is_sound(value := cipher.reveal_value(Value(*found))):
                    loaded.add(value)
        gone = wanted - loaded.bodies.keys()
        if gone and not loaded.erased:
            loaded.erased.update(erasures((yield from all_rows(thread, ["erased"]))))
        wanted = {inner for digest in wanted - gone for inner in references(loaded.bodies[digest])}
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


def policy(digest: str) -> Op[Policy]:
    found = yield from ask("SELECT body FROM evidence_policies WHERE digest = ?", digest)
    if not found or sha256(found[0][0]) != digest:
        raise EvidenceError(f"policy {digest[:12]} is missing from the log, or was changed")
    return parse_policy(found[0][0])
