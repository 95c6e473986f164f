"""The evidence tables.

`evidence_rows`, `evidence_values` and `evidence_policies` are the record. `evidence_requests` is an
index derived from the rows, and `evidence_threads` holds what writers share: a secret and a lease.
`limits.py` describes the tables for limits, which are derived too.
"""

from __future__ import annotations

from langgraph_evidence.approval.case import ANSWERABLE
from langgraph_evidence.record.canonical import FORMAT, NEWEST_FORMAT, new_id
from langgraph_evidence.record.rows import NewerFormat
from langgraph_evidence.store import scope_search
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.backends import BACKENDS
from langgraph_evidence.store.field_search import LONG_FIELD, SHORT_FIELD
from langgraph_evidence.store.ops import Op, Sql, ask

IS_ANSWERABLE = f"status IN {ANSWERABLE}"
"""A query can use the index of open requests only if it has these very words. A log that release
0.1.0 began lacks that index, so no query may name it."""

# A backend fills in `id` (text that sorts by its bytes), `clustered` (stores the table in the order
# of its key), and `searched` and `with_content` (more columns for the indexes that a search walks).
_TABLES = """
CREATE TABLE evidence_meta (format INTEGER NOT NULL, log TEXT PRIMARY KEY);
CREATE TABLE evidence_rows (
    thread_id {id} NOT NULL,
    seq BIGINT NOT NULL,
    kind TEXT NOT NULL,
    time {id} NOT NULL,
    node TEXT,
    request {id},
    body TEXT NOT NULL,
    PRIMARY KEY (thread_id, seq)
){clustered};
CREATE INDEX evidence_rows_request ON evidence_rows (request) WHERE request IS NOT NULL;
CREATE INDEX evidence_rows_kind ON evidence_rows (thread_id, kind, seq);
CREATE INDEX evidence_rows_scope ON evidence_rows ({scope}, request) WHERE {scoped};
CREATE TABLE evidence_values (
    thread_id {id} NOT NULL,
    digest {id} NOT NULL,
    salt TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (thread_id, digest)
);
CREATE INDEX evidence_values_field ON evidence_values (thread_id{with_content}) WHERE {short};
CREATE INDEX evidence_values_long_field ON evidence_values (thread_id) WHERE {long};
CREATE TABLE evidence_policies (digest {id} PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE evidence_seals (number BIGINT PRIMARY KEY, seal TEXT NOT NULL, leaves TEXT);
CREATE TABLE evidence_threads (
    thread_id {id} PRIMARY KEY,
    secret TEXT NOT NULL,
    erasures INTEGER NOT NULL DEFAULT 0,
    askers TEXT,
    lease TEXT,
    lease_until {id}
);
CREATE TABLE evidence_requests (
    id {id} NOT NULL,
    thread_id {id} NOT NULL,
    seq BIGINT NOT NULL,
    time {id} NOT NULL,
    name TEXT NOT NULL,
    rule TEXT,
    band TEXT NOT NULL,
    status TEXT NOT NULL,
    expires {id},
    verdict TEXT,
    approvers TEXT NOT NULL,
    decided {id},
    checkpoint {id} NOT NULL,
    place {id} NOT NULL,
    task {id} NOT NULL,
    fingerprint {id} NOT NULL,
    PRIMARY KEY (thread_id, id)
);
CREATE INDEX evidence_requests_id ON evidence_requests (id);
CREATE INDEX evidence_requests_time ON evidence_requests (time, id, thread_id{searched});
CREATE INDEX evidence_requests_thread ON evidence_requests (thread_id, time, id{searched});
CREATE INDEX evidence_requests_status ON evidence_requests (status, thread_id);
CREATE INDEX evidence_requests_open ON evidence_requests
    (status, (time || ''), seq, id, time, thread_id, expires, rule) WHERE {answerable};
CREATE INDEX evidence_requests_place ON evidence_requests (thread_id, checkpoint, place, task);
CREATE INDEX evidence_requests_name ON evidence_requests (thread_id, name, seq);
CREATE INDEX evidence_requests_action ON evidence_requests (thread_id, fingerprint, seq)
"""

_LIMIT_TABLES = """
CREATE TABLE evidence_measures (
    name {id} PRIMARY KEY,
    secret TEXT NOT NULL,
    thread_id {id} NOT NULL,
    seq BIGINT NOT NULL
);
CREATE TABLE evidence_shares (
    key {id} NOT NULL,
    share {id} NOT NULL,
    measure {id} NOT NULL,
    thread_id {id} NOT NULL,
    request {id} NOT NULL,
    time {id} NOT NULL,
    amount TEXT NOT NULL,
    PRIMARY KEY (key, share)
){clustered};
CREATE INDEX evidence_shares_time ON evidence_shares (key, time);
CREATE INDEX evidence_shares_thread ON evidence_shares (thread_id);
CREATE TABLE evidence_totals (
    key {id} NOT NULL,
    span BIGINT NOT NULL,
    since {id} NOT NULL,
    total TEXT NOT NULL,
    PRIMARY KEY (key, span)
)
"""
LIMIT_TABLES = ("evidence_measures", "evidence_shares", "evidence_totals")
FORMAT_QUERY = "SELECT format FROM evidence_meta"

# Values may be deleted, which is erasure, but never changed.
_REFUSED = {
    "evidence_rows": ("UPDATE", "DELETE"),
    "evidence_policies": ("UPDATE", "DELETE"),
    "evidence_values": ("UPDATE",),
}


def statements(backend_name: str) -> list[str]:
    """The DDL of the evidence tables, down to the row that gives a new log its id."""
    backend = BACKENDS[backend_name]
    tables = [*_split(_TABLES, backend), *_limit_statements(backend)]
    meta = f"INSERT INTO evidence_meta (format, log) VALUES ({FORMAT}, '{new_id()}')"
    return [*tables, *backend.guards(_REFUSED), meta]


def _split(text: str, backend: Backend) -> list[str]:
    filled = text.format(
        answerable=IS_ANSWERABLE,
        short=SHORT_FIELD,
        long=LONG_FIELD,
        scope=scope_search.scope_text(backend),
        scoped=scope_search.INDEXED,
        **backend.ddl,
    )
    return [statement.strip() for statement in filled.split(";")]


def _limit_statements(backend: Backend) -> list[str]:
    return [
        *_split(_LIMIT_TABLES, backend),
        *backend.unsampled("evidence_shares", ("key", "share", "amount")),
        *backend.unsampled("evidence_totals", ("key", "total")),
    ]


def damage(backend: Backend) -> Op[list[str]]:
    """What is wrong with the evidence tables themselves, as far as this database can tell."""
    made = (
        each
        for each in statements(backend.name)
        if each.startswith(("CREATE TABLE", "CREATE INDEX"))
    )
    return backend.damage({statement.split()[2]: statement for statement in made})


def meta() -> Op[tuple[int, str]]:
    """The log's format and id, provided that this release can read the log."""
    ((version, log),) = yield from ask("SELECT format, log FROM evidence_meta")
    if version > NEWEST_FORMAT:
        raise NewerFormat(version)
    return version, log


def log_id() -> Op[str]:
    return (yield from meta())[1]


def exists(backend: Backend) -> Op[bool]:
    """Whether there is a log. Raises if there is one in a newer format."""
    found = yield from ask(backend.table_query, "evidence_meta")
    return bool(found and (yield from log_id()))


def has_limit_tables(backend: Backend) -> Op[bool]:
    """A log that release 0.1.0 began gets them when a policy first has limits."""
    return bool((yield from ask(backend.table_query, "evidence_measures")))


def missing_limit_tables(backend: Backend, wanted: bool = False) -> Op[list[str]]:
    """Unless they are `wanted`, a log may lack all three."""
    missing = []
    for table in LIMIT_TABLES:
        missing += [] if (yield from ask(backend.table_query, table)) else [table]
    return missing if wanted or len(missing) < len(LIMIT_TABLES) else []


def create(backend: Backend, limits: bool = False) -> Op[None]:
    """Create the tables if they are not there. The caller holds the lock named "setup"."""
    if not (yield from exists(backend)):
        yield [Sql(statement) for statement in statements(backend.name)]
    elif missing := (yield from missing_limit_tables(backend, limits)):
        made = (each for each in _limit_statements(backend) if any(t in each for t in missing))
        # What is left would lift a limit. Without it, the next gate counts from the rows.
        yield [*map(Sql, made), *(Sql(f"DELETE FROM {table}") for table in LIMIT_TABLES)]


def setup(backend: Backend) -> Op[None]:
    """Create the tables in a transaction of their own. If they are there, no lock is taken."""
    if not (yield from exists(backend)) or (yield from missing_limit_tables(backend)):
        yield from backend.setup(create(backend))
