"""The transaction of an erasure or a hold, which goes ahead even if the thread's secret is damaged.

Only an erasure replaces such a secret, because only its row records the damage.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.privacy.contents import Contents, is_usable
from langgraph_evidence.store import erase
from langgraph_evidence.store.log import Head, Log, Txn
from langgraph_evidence.store.ops import Op, proceed
from langgraph_evidence.store.scratch import maps_for


def write(
    log: Log, thread: str, policy: Policy | None, work: Callable[[Txn], Op[None]]
) -> Op[None]:
    """`Log.write`, which is shown a stand-in for a secret that it could not start with."""
    stand_in = secrets.token_bytes(32)

    def keeping_damage(txn: Txn) -> Op[None]:
        yield from work(txn)
        if txn.encoder.secret == stand_in:
            erase.put_back_secret(txn, head.secret)

    op = log.write(thread, policy, keeping_damage)
    [(*found, last)] = yield next(op)
    if log.backend.long_write:
        yield log.backend.long_write
    shown = head = Head(*found)
    if not is_usable(log.cipher, head.secret):
        contents = Contents(thread, (yield from maps_for(thread)))
        yield from contents.load_values(log.cipher)  # Raises if it is the key that is at fault.
        cipher = log.cipher.encrypting() if contents.key_fits else log.cipher
        shown = head._replace(secret=cipher.hide(stand_in.hex()))
    yield from proceed(op, op.send([(*shown, last)]))
