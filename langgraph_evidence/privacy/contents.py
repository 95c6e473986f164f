"""A thread's rows and values as an erasure reads them: all that is there, however damaged.

Nothing here judges the thread. `verify` does, and the erasure records what it said.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress

from langgraph_evidence.approval.case import Case
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.state import NewMap
from langgraph_evidence.store import read
from langgraph_evidence.store.cipher import NO_KEY, WRONG_KEY, Cipher, NeedsKey
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify.report import MALFORMED

DAMAGE = (EvidenceError, *MALFORMED)
"""What reading a damaged row or value raises."""
# Rows that do not count as activity when threads are erased by age.
_NOT_ACTIVITY = ("erased", "hold", "unhold", "deleted", "withdrawn", "notified")
_CIPHERTEXT = re.compile(r"[^\s\"]*:[A-Za-z0-9+/]+=*")
_ENCRYPTED_SECRET = re.compile(r".*:[A-Za-z0-9+/=]{40,}")


class Contents:
    def __init__(self, thread: str, new_map: NewMap) -> None:
        self.thread, self.new_map = thread, new_map
        self.bodies: MutableMapping[int, str] = new_map()
        """The text of each row, by its number."""
        self.last_activity = ""
        self.policies: set[str] = set()
        self.about_erasures: set[str] = set()
        """The values that say why there were erasures, and who made them."""
        self.cases: dict[str, Case] = {}
        self.values = read.Values(new_map(), new_map(), new_map())
        self.changed: MutableMapping[str, None] = new_map()
        """The values that do not have their hash. They are in `values` all the same."""
        self.undecrypted: MutableMapping[str, None] = new_map()
        """The values that the key does not open, although it opens others."""
        self.key_fits = False
        """Whether the key has decrypted anything."""
        self.secret_is_damaged = False

    def rows(self, wanted: Callable[[str], bool] = bool) -> Iterator[Row]:
        """The rows with a `wanted` text that is still JSON. A field may be absent or malformed."""
        for seq, body in self.bodies.items():
            with suppress(EvidenceError):
                if wanted(body) and (row := Row(self.thread, seq, body)).fields:
                    yield row

    def has_checkpoint(self, id: str) -> bool:
        rows = self.rows(lambda body: f'"checkpoint":"{id}"' in body)
        return any(row.kind == "checkpoint" for row in rows)

    def load_rows(self) -> Op[None]:
        pages = read.row_pages(self.thread, strays=True)
        while page := (yield from pages.next()):
            for seq, body, kind, time, *_ in page:
                self.bodies[seq] = body = _text(body)
                with suppress(*DAMAGE):
                    row = Row(self.thread, seq, body)
                    kind, time = row.kind, row.time
                    self._note(row)
                if kind not in _NOT_ACTIVITY:
                    self.last_activity = max(self.last_activity, _text(time))

    def _note(self, row: Row) -> None:
        if "policy" in row.fields:
            self.policies.add(str(row.policy))
        if isinstance(row, kinds.Erased):
            self.values.erased.update(read.erasures([row]))
            self.about_erasures.update(ref["$ref"] for ref in (row.reason, row.actor) if ref)
        elif isinstance(row, kinds.Request):
            if (case := Case.of([row])).entry() and set(case.fields):  # Raises if malformed.
                self.cases[row.request] = case
        elif row.request in self.cases:
            self.cases[row.request].apply(row)

    def load_values(self, cipher: Cipher) -> Op[None]:
        """Raises `NeedsKey` if the thread is encrypted, and the key is absent or opens nothing."""
        secret = (yield from read.thread_line(self.thread)).secret
        encrypted = secret is None or ":" in _text(secret)
        self.secret_is_damaged = not is_usable(cipher, secret)
        self.key_fits = encrypted and secret is not None and not self.secret_is_damaged
        pages = read.value_pages(self.thread)
        while page := (yield from pages.next()):
            for digest, salt, body in page:
                self._add(cipher, Value(digest, _text(salt), _text(body)))
        if (encrypted and self.undecrypted) or _ENCRYPTED_SECRET.fullmatch(str(secret)):
            self.require_key(cipher)

    def _add(self, cipher: Cipher, stored: Value) -> None:
        try:
            value = cipher.reveal_value(stored)
            self.key_fits |= not stored.salt
        except DAMAGE:
            if _CIPHERTEXT.fullmatch((value := stored).body):
                self.undecrypted[stored.digest] = None
                return
        self.values.add(value)
        if not read.is_sound(value):
            self.changed[value.digest] = None

    def require_key(self, cipher: Cipher) -> None:
        """Something could not be decrypted. That is damage only if the key opens something else."""
        if not self.key_fits:
            raise NeedsKey(WRONG_KEY if cipher.active else NO_KEY)


def is_usable(cipher: Cipher, secret: str | None) -> bool:
    """Whether a transaction can start with this stored secret of a thread."""
    try:
        if secret is not None:
            bytes.fromhex(cipher.reveal(secret) if ":" in secret else secret)
    except DAMAGE:
        return False
    return True


def _text(column: object) -> str:
    """SQLite lets any column hold bytes or a number."""
    return column.decode(errors="replace") if isinstance(column, bytes) else str(column)
