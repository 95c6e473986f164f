"""The evidence tables.

`evidence_rows`, `evidence_values` and `evidence_policies` are the record. `evidence_requests` is an
index derived from the rows, and `evidence_threads` holds what writers share: a secret and a lease.
"""

from __future__ import annotations

from langgraph_evidence.record.canonical import FORMAT, new_id
from langgraph_evidence.record.rows import NewerFormat
from langgraph_evidence.store.ops import COMMIT, Dialect, Op, Sql, ask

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
CREATE TABLE evidence_values (
    thread_id {id} NOT NULL,
    digest {id} NOT NULL,
    salt TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (thread_id, digest)
);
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
CREATE INDEX evidence_requests_place ON evidence_requests (thread_id, checkpoint, place, task);
CREATE INDEX evidence_requests_name ON evidence_requests (thread_id, name, seq);
CREATE INDEX evidence_requests_action ON evidence_requests (thread_id, fingerprint, seq)
"""

# Values may be deleted, which is erasure, but never changed.
_REFUSED = {
    "evidence_rows": ("UPDATE", "DELETE"),
    "evidence_policies": ("UPDATE", "DELETE"),
    "evidence_values": ("UPDATE",),
}


def statements(dialect: Dialect) -> list[str]:
    """The DDL of the evidence tables, down to the row that gives a new log its id."""
    if dialect == "sqlite":
        # With these in the index, a search that finds nothing never touches the table.
        searched = ", name, rule, verdict, status, approvers"
        tables = _TABLES.format(id="TEXT", clustered=" WITHOUT ROWID", searched=searched)
        guards = _sqlite_guards()
    else:
        tables = _TABLES.format(id='TEXT COLLATE "C"', clustered="", searched="")
        guards = _postgres_guards()
    meta = f"INSERT INTO evidence_meta (format, log) VALUES ({FORMAT}, '{new_id()}')"
    return [*(statement.strip() for statement in tables.split(";")), *guards, meta]


def _sqlite_guards() -> list[str]:
    def refuse(table: str, name: str, event: str, condition: str = "") -> str:
        return (
            f"CREATE TRIGGER {table}_no_{name} BEFORE {event} ON {table} {condition}"
            f"BEGIN SELECT RAISE(ABORT, '{table} is append-only'); END"
        )

    # INSERT OR REPLACE deletes without firing a delete trigger.
    taken = "SELECT 1 FROM evidence_rows WHERE thread_id = NEW.thread_id AND seq = NEW.seq"
    return [
        *(refuse(t, event.lower(), event) for t, events in _REFUSED.items() for event in events),
        refuse("evidence_rows", "replace", "INSERT", f"WHEN EXISTS ({taken}) "),
    ]


def _postgres_guards() -> list[str]:
    return [
        "CREATE OR REPLACE FUNCTION evidence_refuse() RETURNS trigger LANGUAGE plpgsql AS\n"
        "$$ BEGIN RAISE EXCEPTION USING MESSAGE = TG_TABLE_NAME || ' is append-only'; END $$",
        *(
            f"CREATE TRIGGER {table}_append_only BEFORE {' OR '.join(events)} OR TRUNCATE\n"
            f"    ON {table} FOR EACH STATEMENT EXECUTE FUNCTION evidence_refuse()"
            for table, events in _REFUSED.items()
        ),
        # ANALYZE would copy samples into pg_statistic, where no erasure reaches.
        "ALTER TABLE evidence_values ALTER body SET STATISTICS 0, ALTER salt SET STATISTICS 0",
        "ALTER TABLE evidence_threads ALTER secret SET STATISTICS 0",
    ]


def has_table(dialect: Dialect, name: str) -> Op[bool]:
    if dialect == "sqlite":
        return bool((yield from ask("SELECT 1 FROM sqlite_master WHERE name = ?", name)))
    query = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = ?"
    return bool((yield from ask(query, name)))


def log_id() -> Op[str]:
    """The log's id, provided that this release can read the log."""
    ((version, log),) = yield from ask("SELECT format, log FROM evidence_meta")
    if version > FORMAT:
        raise NewerFormat(version)
    return str(log)


def exists(dialect: Dialect) -> Op[bool]:
    """Whether there is a log. Raises if there is one in a newer format."""
    return (yield from has_table(dialect, "evidence_meta")) and bool((yield from log_id()))


def create(dialect: Dialect) -> Op[None]:
    """Create the tables if they are not there. The caller holds the lock for that."""
    if not (yield from exists(dialect)):
        yield [Sql(statement) for statement in statements(dialect)]


def setup_sqlite() -> Op[None]:
    yield [Sql("BEGIN IMMEDIATE")]
    yield from create("sqlite")
    yield [COMMIT]
