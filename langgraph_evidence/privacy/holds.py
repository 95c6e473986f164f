"""Legal holds. A thread is held from its `hold` row until an `unhold` row follows."""

from __future__ import annotations

from contextlib import suppress

from langgraph_evidence.approval.receipt import Reason
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.privacy import transaction
from langgraph_evidence.privacy.contents import DAMAGE
from langgraph_evidence.privacy.selection import checked_actor
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import MISSING
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import separate
from langgraph_evidence.store import erase, read
from langgraph_evidence.store.cipher import NO_KEY, Cipher, NeedsKey
from langgraph_evidence.store.langgraph_tables import has_thread
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session


def in_force(thread: str) -> Op[int | None]:
    """The row that set the hold. A damaged row counts if its body or its column says so."""
    for seq, column, body in (yield from erase.about_holds(thread)):
        kind = column
        with suppress(*DAMAGE):
            kind = Row(thread, seq, body).kind
        if "hold" in (kind, column):
            return int(seq)
        if kind == "unhold":
            return None
    return None


def change(session: Session, thread: str, kind: str, reason: str, actor: str | None = None) -> None:
    why, who = Reason.new(reason).text, checked_actor(actor)

    def work(txn: Txn) -> Op[None]:
        held = (yield from in_force(thread)) is not None
        if held == (kind == "hold"):
            state = "is under a legal hold already" if held else "is not under a legal hold"
            raise EvidenceError(f"thread {thread!r} {state}")
        yield from match_encryption(session.log, txn)
        txn.append(
            kind, reason=txn.value(why), actor=txn.value(who), unrecorded=not txn.seq or None
        )

    session.read(require_thread(session.log, thread))
    session.db.run(transaction.write(session.log, thread, session.policy, work), thread)


def listed(cipher: Cipher) -> Op[list[dict[str, Json]]]:
    """A damaged hold still blocks, so it is listed, with its reason and actor as missing."""
    found = []
    for thread, seq, time, body in (yield from erase.holds()):
        reason = actor = MISSING
        try:
            if isinstance(row := Row(thread, seq, body), kinds.Hold):
                values = (yield from read.values_of(cipher, [row])).marking
                reason, actor = values.read(row.reason), values.read(row.actor)
        except NeedsKey:
            raise
        except DAMAGE:
            pass
        found.append(separate({"thread": thread, "time": time, "reason": reason, "actor": actor}))
    return found


# A hold or an erasure can be the first row of a thread that only LangGraph's saver has written to.


def require_thread(log: Log, thread: str) -> Op[None]:
    if not (yield from erase.knows(log.backend, thread)):
        raise EvidenceError(f"the database has no thread {thread!r}")


def is_encrypted(log: Log, thread: str) -> Op[bool]:
    """Whether the application encrypts this thread. Raises if it does and there is no key."""
    found = yield from has_thread(log.backend, thread, encrypted=True)
    found = found and not log.cipher.writes_plus_in_clear()
    if found and not log.cipher.active:
        raise NeedsKey(NO_KEY)
    return found


def match_encryption(log: Log, txn: Txn) -> Op[None]:
    """Makes this transaction encrypt what it writes, if the application does."""
    if not txn.cipher.encrypts and (yield from is_encrypted(log, txn.thread)):
        txn.cipher = txn.cipher.encrypting()
        txn.set_secret(txn.encoder.secret)
