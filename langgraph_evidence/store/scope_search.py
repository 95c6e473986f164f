"""Narrowing a list to the requests and threads of some scopes. The caller checks each of them.

The database keeps an index of the scope's text as it stands in a row, so there is no table of ours
to forge or to rebuild. A log that release 0.1.0 began lacks it, and is only slower.
"""

from __future__ import annotations

from collections.abc import Sequence

from langgraph_evidence.record.rows import Row
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.field_search import Test
from langgraph_evidence.store.ops import Op, ask, column, marks

INDEXED = "(kind IN ('run', 'request') OR seq = 1)"
"""With its first row, every thread is in the index. A query needs these very words to use it."""
_SOURCE = f"evidence_rows INDEXED BY evidence_rows_scope WHERE {INDEXED}"
MAX_TEXTS = 20_000


def scope_text(backend: Backend) -> str:
    """A row's scope as JSON: `{}` if it has none, and no JSON if it cannot be cut out this way."""
    start = f"""{backend.position}(body, '"scope":{{')"""
    rest = f"substr(body, {start} + 8, 500)"  # Postgres allows an index entry 2,700 bytes.
    follows = """CASE kind WHEN 'run' THEN '},"seq":' ELSE '},"thread":"' END"""
    cut = f"substr({rest}, 1, {backend.position}({rest}, {follows}))"
    return f"(CASE {start} WHEN 0 THEN '{{}}' ELSE {cut} END)"


def texts(backend: Backend) -> Op[list[str] | None]:
    """Every scope's text. None if the log lacks the index, or has too many scopes to ask about."""
    if not (yield from ask(backend.index_query, "evidence_rows_scope")):
        return None
    text = scope_text(backend)
    first = f"SELECT {text} FROM {_SOURCE} AND {text} %s ORDER BY {text} LIMIT 1"
    found = yield from column(
        f"""WITH RECURSIVE s (t) AS (
            SELECT ({first % ">= ''"})
            UNION ALL SELECT ({first % "> s.t"}) FROM s WHERE s.t IS NOT NULL
        ) SELECT t FROM s WHERE t IS NOT NULL LIMIT {MAX_TEXTS}"""
    )
    return found if len(found) < MAX_TEXTS else None


def opening(ids: Sequence[str]) -> Op[list[tuple[str, Row]]]:
    """Each request's id with its first row."""
    source = f"evidence_rows INDEXED BY evidence_rows_request WHERE request IN {marks(ids)}"
    query = f"SELECT request, thread_id, seq, body FROM {source} AND kind = 'request'"
    return [(id, Row(*row)) for id, *row in (yield from ask(query, *ids))] if ids else []


def _having(backend: Backend, columns: str, wanted: Sequence[str]) -> str:
    among = f"{scope_text(backend)} IN {marks(wanted)}" if wanted else f"{scope_text(backend)} = ''"
    return f"SELECT {columns} FROM {_SOURCE} AND {among}"


def requests_with(backend: Backend, wanted: Sequence[str], or_in: str) -> Test:
    """The requests whose scope has one of these texts, and all those in one thread."""
    others = "SELECT id FROM evidence_requests WHERE thread_id = ?"
    found = f"{_having(backend, 'request', wanted)} UNION ALL {others}"
    return Test(f"id IN ({found})", [*wanted, or_in])


def threads_with(backend: Backend, wanted: Sequence[str]) -> Op[set[str]]:
    """The threads in which a scope has one of these texts."""
    return set((yield from column(_having(backend, "DISTINCT thread_id", wanted), *wanted)))


def runs_and_requests(threads: Sequence[str]) -> Op[list[Row]]:
    """The rows that can record a scope. One that cannot be read is among them."""
    found = yield from ask(
        "SELECT thread_id, seq, body FROM evidence_rows INDEXED BY evidence_rows_kind "
        f"WHERE thread_id IN {marks(threads)} AND kind IN ('run', 'request')",
        *threads,
    )
    return [Row(*item) for item in found]
