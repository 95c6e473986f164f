"""Reading rows together with their contents."""

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_evidence.store import read


def _values(backend, rows):
    session = backend.ledger._session
    return session.read(read.values_of(session.cipher, rows))


def captured(backend, kind, thread="t"):
    """The rows of one kind as plain JSON, with each reference replaced by its content."""
    rows = [row for row in backend.ledger.rows(thread) if row.kind == kind]
    reader = rows and _values(backend, rows).legible
    return [reader.read(dict(row.fields)) for row in rows]


def restored(backend, found, field):
    """One field of a row from `captured`, as the objects that it was."""
    [row] = [row for row in backend.ledger.rows(found["thread"]) if row.seq == found["seq"]]
    return JsonPlusSerializer().loads_typed(_values(backend, [row]).exact.typed(row.fields[field]))
