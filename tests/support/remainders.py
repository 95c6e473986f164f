"""Putting other text in a value's place, in the way of an erasure, as the database's owner can."""

import json

from langgraph_evidence.record.canonical import new_id, salted
from langgraph_evidence.record.encode import Value
from langgraph_evidence.store import erase, read


def replace(ledger, change, thread="t"):
    """`change` gets each value's body, and returns the same or the remainder to put there."""
    session = ledger._session
    bodies = session.read(read.all_values(session.cipher, thread)).bodies
    changed = {digest: new for digest, body in bodies.items() if (new := change(body)) != body}
    assert changed

    def work(txn):
        yield from ()
        listed = []
        for digest, body in changed.items():
            salt = new_id()
            listed.append([digest, txn.salted(Value(salted(salt, body), salt, body))])
        erase.delete_values(txn, list(changed))
        txn.append("erased", values=listed, reason=txn.value("A request."), scope="text")

    session.write(thread, work)


def replace_field(ledger, path, remainder, thread="t"):
    start = json.dumps([path], separators=(",", ":"))[:-1] + ","
    replace(ledger, lambda body: json.dumps(remainder) if body.startswith(start) else body, thread)
