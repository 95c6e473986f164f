"""Appending to the log. One transaction writes to one thread, and holds that thread's lock."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError, GateError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import NEWEST_FORMAT, Json, sha256, timestamp
from langgraph_evidence.record.encode import Encoder, Typed, Value, pack, unpack
from langgraph_evidence.record.rows import GENESIS, NewerFormat, Row, row_body
from langgraph_evidence.store import collector, metrics
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.langgraph_tables import LangGraphTables
from langgraph_evidence.store.ops import COMMIT, Moved, Op, Sql, T, ask, column, marks, proceed
from langgraph_evidence.store.read import BY_KIND, PAGE

CACHED_THREADS, CACHED_BYTES = 256, 64_000_000

_HEAD = """
SELECT m.format, m.log, t.secret, t.askers, t.lease, t.lease_until, r.seq, r.body,
    EXISTS (SELECT 1 FROM evidence_requests
            WHERE status IN ('waiting', 'decided') AND thread_id = ?),
    (SELECT body FROM evidence_rows WHERE thread_id = ? AND seq = ?)
FROM evidence_meta m
LEFT JOIN evidence_threads t ON t.thread_id = ?
LEFT JOIN (SELECT seq, body FROM evidence_rows WHERE thread_id = ? ORDER BY seq DESC LIMIT 1) r
    ON TRUE
"""
# SQLite also stores a row numbered 2.5, which must not make up for a gap.
# Archiving leaves a gap for good: rows that are put back could lack a pass or a rejection.
_COUNT = f"""SELECT count(*) - (SELECT count(*) FROM {BY_KIND} AND kind = 'archived')
FROM evidence_rows WHERE thread_id = ? AND seq > ? AND seq <= ? AND seq = CAST(seq AS BIGINT)"""
_ROW = "INSERT INTO evidence_rows (thread_id, seq, kind, time, node, request, body) VALUES "
_VALUE = "INSERT INTO evidence_values (thread_id, digest, salt, body) VALUES "
_STORED = "SELECT digest FROM evidence_values WHERE thread_id = ? AND digest IN"
_SECRET = """
INSERT INTO evidence_threads (thread_id, secret) VALUES (?, ?)
ON CONFLICT (thread_id) DO UPDATE SET secret = excluded.secret
"""
UPGRADE = "UPDATE evidence_meta SET format = ? WHERE format < ?"
_POLICY = "INSERT INTO evidence_policies (digest, body) VALUES (?, ?) ON CONFLICT DO NOTHING"


class DamagedSecret(EvidenceError):
    def __init__(self, thread: str) -> None:
        super().__init__(
            f"the secret of thread {thread!r} in evidence_threads is damaged; restore it from a "
            "backup, or erase the thread"
        )


class Misnumbered(GateError):
    def __init__(self, thread: str) -> None:
        super().__init__(
            f"the rows of thread {thread!r} are not numbered one by one, so some were removed or "
            "forged. No gate or verdict goes through in it: run verify, and restore the thread "
            "from a backup or go on in a new one"
        )


class Head(NamedTuple):
    """A thread's newest row, and what its writers share in `evidence_threads`."""

    format: int
    log: str
    secret: str | None
    askers: str | None
    lease: str | None
    lease_until: str
    seq: int | None
    body: str
    has_open_requests: bool


class _Memory(NamedTuple):
    """What this process knew of a thread when it last committed to it."""

    head: Head
    encoder: Encoder
    policies: frozenset[str]
    root: str | None
    weight: int
    actions: dict[str, Any]
    unbroken: int


def thread_lock(thread: str) -> str:
    """The name of the lock that every write to this thread takes."""
    return f"thread {thread}"


class Log:
    """Opens transactions, and remembers the threads that it wrote to most recently."""

    def __init__(self, backend: Backend, cipher: Cipher) -> None:
        self.backend, self.cipher = backend, cipher
        self._memories: dict[str, _Memory] = {}
        self._weight = 0
        self._guard = threading.Lock()

    def read(self, op: Op[T]) -> Op[T]:
        """Run `op` on one snapshot."""
        yield [Sql(self.backend.begin_snapshot)]
        result = yield from op
        yield [COMMIT]
        return result

    def tables(self, thread: str) -> LangGraphTables:
        """A thread in LangGraph's own tables."""
        return LangGraphTables(self.backend, self.cipher, thread)

    def wrote(self, thread: str, root: str) -> bool:
        """Whether this root checkpoint is the last that we recorded, as far as we remember."""
        return (memory := self._memories.get(thread)) is not None and memory.root == root

    def write(
        self,
        thread: str,
        policy: Policy | None,
        work: Callable[[Txn], Op[T]],
        optimistic: bool = False,
    ) -> Op[T]:
        """Run `work` in one transaction under the thread's lock.

        An `optimistic` write works from the head that this process remembers, and does not read it
        first. If the head has changed, it raises `Moved`.
        """
        # The memory is taken out, so that what a failed transaction learnt is lost with it.
        memory = self._swap(thread, None)
        lock, seq = thread_lock(thread), memory.head.seq if memory else 0
        begin = [*self.backend.lock(lock), Sql(_HEAD, (thread, thread, seq, thread, thread))]
        optimistic &= self.backend.has_single_statement
        if optimistic and memory and not memory.head.has_open_requests:
            known = memory.head
            txn = Txn(self, thread, policy, known, memory)
            op = txn.run_and_commit(work)
            batch = next(op)
            if txn.ends_with_rows and (
                single := self.backend.single_statement(batch[:-1], lock, known.body)
            ):
                batch = [single]
            else:
                now = Head(*(yield begin)[0][:-1])
                moved = (now.seq, now.body) != (known.seq, known.body)
                if moved or now.has_open_requests or now.format > NEWEST_FORMAT:
                    raise Moved
            result = yield from proceed(op, batch)
        else:
            ((*head, ours),) = yield begin
            # Our last row is gone if the database was restored, and then our values may be too.
            memory = memory if memory and memory.head.body == ours else None
            txn = Txn(self, thread, policy, Head(*head), memory)
            result = yield from txn.run_and_commit(work)
        with suppress(collector.WouldBlock):  # It has committed, and the memory only saves time.
            self._swap(thread, txn.memory())
        for effect in txn.on_commit:
            effect()
        metrics.committed(txn.appended)
        return result

    def _swap(self, thread: str, new: _Memory | None) -> _Memory | None:
        """Replace the memory of a thread, and forget the oldest ones while there is too much."""
        with collector.holding(self._guard):
            if old := self._memories.pop(thread, None):
                self._weight -= old.weight
            if new:
                self._memories[thread] = new
                self._weight += new.weight
            while len(self._memories) > CACHED_THREADS or self._weight > CACHED_BYTES:
                self._weight -= self._memories.pop(next(iter(self._memories))).weight
        return old


class Txn:
    """What is known of a thread under its lock. Writes wait for the next read or the commit."""

    def __init__(
        self, log: Log, thread: str, policy: Policy | None, head: Head, memory: _Memory | None
    ) -> None:
        if head.format > NEWEST_FORMAT:
            raise NewerFormat(head.format)
        self.backend, self.cipher = log.backend, log.cipher
        self.thread, self.policy, self.now = thread, policy, timestamp()
        self.format, self.log_id, self.secret, self.askers, self.lease, self.lease_until = head[:6]
        if isinstance(head.seq, str | bytes):  # SQLite stores anything, and sorts these last.
            raise Misnumbered(thread)
        self.seq, self._last = head.seq or 0, head.body
        if isinstance(self._last, bytes):  # Damage in SQLite, which must not stop an erasure.
            self._last = bytes(self._last).decode(errors="replace")
        if '"kind":"archived"' in (self._last or ""):
            last = Row(thread, self.seq, self._last)
            if type(last) is kinds.Archived:
                raise kinds.IsArchived(last)
        self.has_open_requests = bool(head.has_open_requests)
        self.root = memory.root if memory and memory.head.seq == head.seq else None
        """The id of the root graph's last recorded checkpoint, if this process knows it."""
        self._unbroken = memory.unbroken if memory else 0
        """Up to this row, the rows' numbers are known to have no gap."""
        self.ends_with_rows = False
        self.on_commit: list[Callable[[], object]] = []
        self.appended: list[tuple[str, Row]] = []
        self._statements: list[Sql] = []
        self._rows: list[tuple[Any, ...]] = []
        self.actions: dict[str, Any] = {}
        """Hashes of some requests' actions, kept for the next transaction until an erasure."""
        self._personal = personal = policy.personal if policy else frozenset()
        self._policies = memory.policies if memory else frozenset()
        # An erasure replaces the secret. An older encoder would refer to values that are gone.
        if memory and memory.head.secret == head.secret and memory.encoder.personal == personal:
            self.encoder, self.actions = memory.encoder, memory.actions
            if memory.head.seq != head.seq:  # Another writer may have deleted or pruned blobs.
                self.encoder.previous.clear()
        elif head.secret is None:
            self.set_secret(secrets.token_bytes(32))
        elif ":" in head.secret:  # It is encrypted.
            self.encoder = Encoder(self._secret(self.cipher.reveal(head.secret)), personal)
        elif self.cipher.encrypts:
            self.set_secret(self._secret(head.secret))
        else:
            self.encoder = Encoder(self._secret(head.secret), personal)
        if ":" in (head.secret or ""):
            self.cipher = self.cipher.encrypting()
        self.encoder.use_format(self.format)

    def _secret(self, digits: str) -> bytes:
        try:
            return bytes.fromhex(digits)
        except ValueError:
            raise DamagedSecret(self.thread) from None

    @property
    def tables(self) -> LangGraphTables:
        """Made anew each time, because an erasure can make `cipher` start to encrypt."""
        return LangGraphTables(self.backend, self.cipher, self.thread)

    @property
    def head(self) -> str:
        """The hash of the thread's newest row."""
        return sha256(self._last) if self.seq else GENESIS

    def run_and_commit(self, work: Callable[[Txn], Op[T]]) -> Op[T]:
        result = yield from work(self)
        self.ends_with_rows = bool(self._rows)
        yield [*self.take(), COMMIT]
        return result

    def memory(self) -> _Memory:
        shared = (self.secret, self.askers, self.lease, self.lease_until)
        head = Head(self.format, self.log_id, *shared, self.seq, self._last, self.has_open_requests)
        known = (self.encoder, self._policies, self.root, self.encoder.weight, self.actions)
        return _Memory(head, *known, self._unbroken)

    def require_no_gap(self) -> Op[None]:
        """Call before reading a request in order to add to it.

        A row that was put into a gap later would stand before ours, and could change their meaning:
        a correction before a rejection, say, or a pass before a cancellation.
        """
        if self._unbroken != self.seq:
            counting = ask(_COUNT, self.thread, self.thread, self._unbroken, self.seq)
            [(count,)] = yield from self.query(counting)
            if self._unbroken + count != self.seq:
                raise Misnumbered(self.thread)
            self._unbroken = self.seq

    def set_secret(self, secret: bytes) -> None:
        self.secret = self.cipher.hide(secret.hex())
        self.execute(Sql(_SECRET, (self.thread, self.secret)))
        self.encoder, self.actions = Encoder(secret, self._personal, self.format), {}

    def use_newest_format(self) -> None:
        """Call before writing what an older release would misread. It then refuses the log."""
        if self.format < NEWEST_FORMAT:
            self.format = NEWEST_FORMAT
            self.execute(Sql(UPGRADE, (NEWEST_FORMAT, NEWEST_FORMAT)))

    def drop_encoded(self) -> None:
        """Forget what was encoded since the last query, because no row will refer to it."""
        self.encoder = Encoder(self.encoder.secret, self._personal, self.format)

    def skip_stored_values(self) -> Op[None]:
        """Call after encoding what is likely to be stored: asking is quicker than inserting."""
        new, self.encoder.new = self.encoder.new, []
        for start in range(0, len(new), PAGE):
            part = {value.digest: value for value in new[start : start + PAGE]}
            found = set((yield from column(f"{_STORED} {marks([*part])}", self.thread, *part)))
            self.encoder.new += (value for value in part.values() if value.digest not in found)

    def execute(self, *statements: Sql) -> None:
        self._statements += statements

    def take(self) -> list[Sql]:
        """Hand over the writes that are waiting, for the caller to run."""
        values = [(self.thread, *self.cipher.hide_value(value)) for value in self.encoder.new]
        batch = self._statements
        if values:
            batch.append(Sql(f"{_VALUE}(?,?,?,?) ON CONFLICT DO NOTHING", values, many=True))
        if self._rows:
            batch.append(Sql(f"{_ROW}(?,?,?,?,?,?,?)", self._rows, many=True))
        self._statements, self._rows, self.encoder.new = [], [], []
        return batch

    def query(self, op: Op[T]) -> Op[T]:
        """Run a reading op so that it sees this transaction's writes."""
        try:
            batch = next(op)
        except StopIteration as stop:
            result: T = stop.value
            return result
        return (yield from proceed(op, [*self.take(), *batch]))

    def append(
        self, kind: str, node: str | None = None, request: str | None = None, **fields: Json
    ) -> Row:
        if kind in kinds.SINCE_FORMAT_2:
            self.use_newest_format()
        self._unbroken += self._unbroken == self.seq
        prev, self.seq = self.head, self.seq + 1
        fields.update(v=self.format, log=self.log_id, thread=self.thread, seq=self.seq, prev=prev)
        fields.update(time=self.now, kind=kind, node=node, request=request)
        row = Row.KINDS.get(kind, Row)(self.thread, self.seq, row_body(fields))  # Not parsed yet.
        self._rows.append((self.thread, self.seq, kind, self.now, node, request, row.body))
        self._last = row.body
        self.appended.append((kind, row))
        if kind in ("deleted", "pruned"):  # The last checkpoints may name blobs that are gone.
            self.encoder.previous.clear()
        return row

    def value(self, data: Json) -> orjson.Fragment | None:
        """Store plain or serialised data as a value, and return the reference to put in a row."""
        if isinstance(data, Typed):
            return self.refer(self.encoder.typed(data))
        return None if data is None else self.refer(self.encoder.text(unpack(pack(data))))

    def refer(self, text: str) -> orjson.Fragment:
        """Store text from the encoder as a value, and return its reference."""
        return orjson.Fragment(self.encoder.store(text))

    def salted(self, value: Value, personal: bool = False) -> dict[str, str]:
        """Store a value that has a salt of its own, and return its reference."""
        self.encoder.new.append(value)
        return {"$personal" if personal else "$ref": value.digest}

    def policy_digest(self, policy: Policy | None = None) -> str | None:
        """Log a policy, by default the one in force, and return its name for a row."""
        if (policy := policy or self.policy) is None:
            return None
        if policy.digest not in self._policies:
            if policy.needs_format_2:
                self.use_newest_format()
            self.execute(Sql(_POLICY, (policy.digest, policy.document)))
            self._policies = frozenset([policy.digest])
        return policy.digest

    def under(self, policy: Policy) -> dict[str, Json]:
        """The fields with which a row about a request says who could sign when it was written."""
        return {"policy": self.policy_digest(policy), "roster": policy.roster}

    def set_askers(self, digest: str | None) -> None:
        if digest != self.askers:
            self.askers = digest
            update = "UPDATE evidence_threads SET askers = ? WHERE thread_id = ?"
            self.execute(Sql(update, (digest, self.thread)))
