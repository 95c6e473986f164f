"""Appending to the log. One transaction writes to one thread, and holds that thread's lock."""

from __future__ import annotations

import hashlib
import secrets
import threading
from collections.abc import Callable
from typing import Any

import orjson

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.record.canonical import FORMAT, Json, sha256, timestamp
from langgraph_evidence.record.encode import Encoder, Value, pack, unpack
from langgraph_evidence.record.rows import GENESIS, NewerFormat, Row, row_body
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import COMMIT, Dialect, Op, Sql, T

CACHED_THREADS, CACHED_BYTES = 256, 64_000_000

_HEAD = """
SELECT m.format, m.log, t.secret, t.askers, t.lease, t.lease_until, r.seq, r.body,
    EXISTS (SELECT 1 FROM evidence_requests
            WHERE status IN ('waiting', 'decided') AND thread_id = ?)
FROM evidence_meta m
LEFT JOIN evidence_threads t ON t.thread_id = ?
LEFT JOIN (SELECT seq, body FROM evidence_rows WHERE thread_id = ? ORDER BY seq DESC LIMIT 1) r
    ON TRUE
"""
_ROW = "INSERT INTO evidence_rows (thread_id, seq, kind, time, node, request, body) VALUES "
_VALUE = "INSERT INTO evidence_values (thread_id, digest, salt, body) VALUES "
_SECRET = """
INSERT INTO evidence_threads (thread_id, secret) VALUES (?, ?)
ON CONFLICT (thread_id) DO UPDATE SET secret = excluded.secret
"""
_POLICY = "INSERT INTO evidence_policies (digest, body) VALUES (?, ?) ON CONFLICT DO NOTHING"


def lock(dialect: Dialect, name: str) -> list[Sql]:
    """Begin a transaction that no other with this name overlaps."""
    if dialect == "sqlite":
        return [Sql("BEGIN IMMEDIATE")]
    key = int.from_bytes(hashlib.sha256(f"evidence {name}".encode()).digest()[:8], signed=True)
    # At this level the next statement sees what the last holder of the lock committed.
    return [
        Sql("BEGIN ISOLATION LEVEL READ COMMITTED"),
        Sql("SELECT pg_advisory_xact_lock(?::bigint)", (key,)),
    ]


class Log:
    """Opens transactions, and remembers encoders for the threads written to most recently."""

    def __init__(self, dialect: Dialect, cipher: Cipher) -> None:
        self.dialect, self.cipher = dialect, cipher
        self._encoders: dict[str, tuple[Encoder, int, int]] = {}
        self._weight = 0
        self._guard = threading.Lock()

    def read(self, op: Op[T]) -> Op[T]:
        """Run `op` on one snapshot."""
        snapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        yield [Sql("BEGIN" if self.dialect == "sqlite" else snapshot)]
        result = yield from op
        yield [COMMIT]
        return result

    def write(self, thread: str, policy: Policy | None, work: Callable[[Txn], Op[T]]) -> Op[T]:
        (head,) = yield [*lock(self.dialect, f"thread {thread}"), Sql(_HEAD, (thread,) * 3)]
        # The encoder is taken out, so what it learns in a transaction that fails is lost with it.
        with self._guard:
            encoder, seq, weight = self._encoders.pop(thread, (None, 0, 0))
            self._weight -= weight
        # A thread shorter than we left it was restored from a backup, and may lack our values.
        txn = Txn(self, thread, policy, head, encoder if seq <= (head[6] or 0) else None)
        result = yield from work(txn)
        yield [*txn.take(), COMMIT]
        weight = txn.encoder.weight
        with self._guard:
            self._weight += weight - self._encoders.pop(thread, (None, 0, 0))[2]
            self._encoders[thread] = (txn.encoder, txn.seq, weight)
            while len(self._encoders) > CACHED_THREADS or self._weight > CACHED_BYTES:
                self._weight -= self._encoders.pop(next(iter(self._encoders)))[2]
        for effect in txn.on_commit:
            effect()
        return result


class Txn:
    """What is known of a thread under its lock. Writes wait for the next read or the commit."""

    def __init__(
        self, log: Log, thread: str, policy: Policy | None, head: Any, encoder: Encoder | None
    ) -> None:
        version, self.log_id, secret, self.askers, self.lease, self.lease_until = head[:6]
        if version > FORMAT:
            raise NewerFormat(version)
        self.dialect, self.cipher = log.dialect, log.cipher
        self.thread, self.policy, self.now = thread, policy, timestamp()
        self.seq: int = head[6] or 0
        self.head = sha256(head[7]) if self.seq else GENESIS
        self.has_open_requests = bool(head[8])
        self.on_commit: list[Callable[[], object]] = []
        self._statements: list[Sql] = []
        self._rows: list[tuple[Any, ...]] = []
        self._personal = policy.personal if policy else frozenset()
        self._policy_stored = False
        if secret is None:
            self.set_secret(secrets.token_bytes(32))
            return
        key = bytes.fromhex(self.cipher.reveal(secret) if ":" in secret else secret)
        if self.cipher.active and ":" not in secret:
            self.set_secret(key)
        # An erasure replaces the secret. An encoder from before it believes in values now gone.
        elif encoder and (encoder.secret, encoder.personal) == (key, self._personal):
            self.encoder = encoder
        else:
            self.encoder = Encoder(key, self._personal)

    def set_secret(self, secret: bytes) -> None:
        self.execute(Sql(_SECRET, (self.thread, self.cipher.hide(secret.hex()))))
        self.encoder = Encoder(secret, self._personal)

    def execute(self, *statements: Sql) -> None:
        self._statements += statements

    def take(self) -> list[Sql]:
        """The writes so far."""
        values = [(self.thread, *self.cipher.hide_value(value)) for value in self.encoder.new]
        batch = self._statements
        if values:
            batch.append(Sql(f"{_VALUE}(?,?,?,?) ON CONFLICT DO NOTHING", values, many=True))
        if self._rows:
            batch.append(Sql(f"{_ROW}(?,?,?,?,?,?,?)", self._rows, many=True))
        self._statements, self._rows, self.encoder.new = [], [], []
        return batch

    def see(self, op: Op[T]) -> Op[T]:
        """Run a reading op so that it sees this transaction's writes."""
        try:
            batch = list(next(op))
            batch[:0] = self.take()
            while True:
                batch = list(op.send((yield batch)))
        except StopIteration as stop:
            result: T = stop.value
            return result

    def append(
        self, kind: str, node: str | None = None, request: str | None = None, **fields: Json
    ) -> Row:
        self.seq += 1
        fields.update(v=FORMAT, log=self.log_id, thread=self.thread, seq=self.seq, prev=self.head)
        fields.update(time=self.now, kind=kind, node=node, request=request)
        row = Row(self.thread, self.seq, row_body(fields))
        self._rows.append((self.thread, self.seq, kind, self.now, node, request, row.body))
        self.head = row.hash
        return row

    def value(self, data: Json) -> orjson.Fragment | None:
        """Store plain data as a value, and return the reference to put in a row."""
        return None if data is None else self.refer(self.encoder.text(unpack(pack(data))))

    def refer(self, text: str) -> orjson.Fragment:
        """The same for text from the encoder."""
        return orjson.Fragment(self.encoder.store(text))

    def salted(self, value: Value, personal: bool = False) -> dict[str, str]:
        """The same for a value with a salt of its own."""
        self.encoder.new.append(value)
        return {"$personal" if personal else "$ref": value.digest}

    def policy_digest(self, policy: Policy | None = None) -> str | None:
        """Log a policy, by default the one in force, and return its name for a row."""
        if (policy := policy or self.policy) is None:
            return None
        if not (self._policy_stored and policy is self.policy):
            self.execute(Sql(_POLICY, (policy.digest, policy.document)))
            self._policy_stored |= policy is self.policy
        return policy.digest

    def set_askers(self, digest: str | None) -> None:
        if digest != self.askers:
            self.askers = digest
            update = "UPDATE evidence_threads SET askers = ? WHERE thread_id = ?"
            self.execute(Sql(update, (digest, self.thread)))
