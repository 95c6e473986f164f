"""The Postgres backend. It imports psycopg late, so that `schema` prints DDL without the extra."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store.backend import Backend, Database, Layout
from langgraph_evidence.store.backends.postgres import locks
from langgraph_evidence.store.backends.postgres.single_statement import as_one_statement
from langgraph_evidence.store.ops import COMMIT, Op, Sql, ask

# A URL, or libpq's `keyword=value` pairs.
_ADDRESS = re.compile(r"postgres(ql)?://|(.*\s)?(host|hostaddr|dbname|user|service)\s*=", re.DOTALL)
_SAMPLED = """
SELECT c.relname::text, a.attname::text, format_type(a.atttypid, a.atttypmod),
    pg_has_role(c.relowner, 'USAGE'), a.attstattarget IS NOT DISTINCT FROM 0,
    EXISTS (SELECT 1 FROM pg_stats s
            WHERE (s.schemaname, s.tablename, s.attname) = (n.nspname, c.relname, a.attname))
FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid IN (to_regclass('checkpoints'), to_regclass('checkpoint_writes'),
                to_regclass('checkpoint_blobs'))
    AND a.attname IN ('checkpoint', 'metadata', 'blob')
"""

_GUARD = "CREATE OR REPLACE FUNCTION evidence_refuse() RETURNS trigger LANGUAGE plpgsql AS\n"
_REFUSE = (
    f"{_GUARD}$$ BEGIN RAISE EXCEPTION USING MESSAGE = TG_TABLE_NAME || ' is append-only'; END $$"
)
_OWNS_GUARD = """SELECT 1 FROM pg_proc
WHERE oid = to_regproc('evidence_refuse') AND pg_has_role(proowner, 'USAGE')"""

_LEAF = """btrim(split_part(body COLLATE "C", '],', 2), '"]')"""


class Postgres(Backend):
    name = "postgres"
    label = "this Postgres database"
    layout = Layout(("checkpoints", "checkpoint_writes", "checkpoint_blobs"), "blob", "jsonb")
    begin_snapshot = locks.SNAPSHOT
    ddl = {  # noqa: RUF012
        "id": 'TEXT COLLATE "C"',
        "clustered": "",
        "searched": "",
        # Not as keys, of which a copy can stay in the index after an erasure.
        "with_content": ") INCLUDE (digest, body",
    }
    table_query = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = ?"
    index_query = "SELECT 1 FROM pg_indexes WHERE schemaname = current_schema() AND indexname = ?"
    position = "strpos"
    like_any_case, like_ascii_case = "ILIKE", 'COLLATE "C" ILIKE'
    # A cast of other text, or of a number that is too long, would raise.
    field_number = f"""CASE WHEN translate({_LEAF}, '0123456789', '') IN ('', '.')
        AND octet_length(body) < 300 THEN ('0' || {_LEAF})::float8 END"""
    copies = "pg_statistic"
    has_single_statement = True

    def accepts(self, where: str) -> bool:
        return bool(_ADDRESS.match(where)) and not os.path.isfile(where)

    def open(self, where: str, check: Op[None]) -> Database:
        try:
            from langgraph_evidence.store.backends.postgres import driver, pool
        except ImportError as error:
            raise EvidenceError("Postgres needs the extra langgraph-evidence[postgres]") from error
        db = driver.Driver(self, pool.LedgerPool(lambda: pool.connect(where)).connection)
        db.run(check)
        return db

    @property
    def error(self) -> type[Exception]:
        from psycopg import Error

        return Error

    def lock(self, name: str) -> list[Sql]:
        return locks.take(name)

    def share(self, name: str) -> list[Sql]:
        return [locks.share(name)]

    def take(self, names: Sequence[str]) -> Op[None]:
        return locks.take_more(names)

    def unsampled(self, table: str, columns: Sequence[str]) -> list[str]:
        # ANALYZE would copy samples into pg_statistic.
        changes = (f"ALTER {column} SET STATISTICS 0" for column in columns)
        return [f"ALTER TABLE {table} {', '.join(changes)}"]

    def single_statement(self, inserts: Sequence[Sql], lock: str, last_row: str) -> Sql | None:
        return as_one_statement(inserts, locks.key(lock), last_row)

    def guards(self, refused: Mapping[str, Sequence[str]]) -> list[str]:
        return [
            _REFUSE,
            *(
                f"CREATE TRIGGER {table}_append_only BEFORE {' OR '.join(events)} OR TRUNCATE\n"
                f"    ON {table} FOR EACH STATEMENT EXECUTE FUNCTION evidence_refuse()"
                for table, events in refused.items()
            ),
            *self.unsampled("evidence_values", ("body", "salt")),
            *self.unsampled("evidence_threads", ("secret",)),
        ]

    def allow_deleting_rows(self) -> tuple[Sql, Sql]:
        # No other transaction ever sees the empty function. Disabling the trigger instead would
        # lock the table against every writer.
        return Sql(f"{_GUARD}$$ BEGIN RETURN NULL; END $$", once=True), Sql(_REFUSE, once=True)

    def may_delete_rows(self) -> Op[bool]:
        return bool((yield from ask(_OWNS_GUARD)))

    def restore_langgraph_tables(self, db: Database) -> None:
        from langgraph.checkpoint.postgres import PostgresSaver

        db.run(self.setup(self.migrate(PostgresSaver.MIGRATIONS, redo=True)))

    def setup(self, *steps: Op[None]) -> Op[None]:
        """Its lock also holds behind a pooler."""
        yield [sql._replace(once=True) for sql in self.lock("setup")]
        for step in steps:
            # After an ALTER, psycopg drops its prepared statements. In a pipeline it does so late,
            # and also drops those that it has prepared meanwhile. So nothing here is prepared.
            with suppress(StopIteration):
                batch = next(step)
                while True:
                    batch = step.send((yield [sql._replace(once=True) for sql in batch]))
        yield [COMMIT._replace(once=True)]

    def migrate(self, migrations: Sequence[str], redo: bool = False) -> Op[None]:
        """Bring LangGraph's tables up to date. `redo` also runs the migrations that ran before."""
        if not (yield from ask(self.table_query, "checkpoint_migrations")):
            yield [Sql(migrations[0])]
        ((done,),) = yield from ask("SELECT coalesce(max(v), -1) FROM checkpoint_migrations")
        record = "INSERT INTO checkpoint_migrations VALUES (?) ON CONFLICT DO NOTHING"
        for version in range(0 if redo else done + 1, len(migrations)):
            # An index built CONCURRENTLY would deadlock with the workers that wait for the lock.
            yield [Sql(migrations[version].replace(" CONCURRENTLY", "")), Sql(record, (version,))]
        yield from _stop_sampling()

    def return_space(self) -> Op[None]:
        raise self.error("only VACUUM FULL, which stops all workers meanwhile, shrinks its tables")

    def clear_copies(self) -> Op[None]:
        wait = f"SET LOCAL lock_timeout = {self.busy_milliseconds}"
        yield [Sql("BEGIN", once=True), Sql(wait, once=True)]
        left = yield from _stop_sampling(forget=True)
        yield [COMMIT._replace(once=True)]
        if left:
            raise self.error(f"this role does not own {left[0]}")


POSTGRES = Postgres()


def check_encoding() -> Op[None]:
    """Refuse to begin a log that could not hold every text. SQL_ASCII stores any bytes."""
    query = "SELECT current_setting('server_encoding'), current_setting('client_encoding')"
    (found,) = yield [Sql(query)]
    # Without a client encoding, psycopg gives text as bytes.
    server, client = (name if isinstance(name, str) else name.decode() for name in found)
    if server not in ("UTF8", "SQL_ASCII"):
        raise EvidenceError(
            f"this database's encoding is {server}, and the log stores every text as Unicode; "
            "use a database that was created with ENCODING 'UTF8'. Nothing was changed"
        )
    if client != "UTF8":
        raise EvidenceError(
            f"this connection's encoding is {client}, and the log stores every text as Unicode; "
            "connect with client_encoding=utf8. Nothing was changed"
        )


def _stop_sampling(forget: bool = False) -> Op[list[str]]:
    """Keep ANALYZE from copying LangGraph's content. Returns the tables that still have samples.

    To `forget` samples that were taken already, the table is locked for an instant.
    """
    left = []
    for table, column, kind, owned, stopped, sampled in (yield [Sql(_SAMPLED, once=True)]):
        alter = f"ALTER TABLE {table} ALTER {column}"
        if owned and not stopped:
            yield [Sql(f"{alter} SET STATISTICS 0", once=True)]
        if sampled and owned and forget:  # Giving a column its own type drops only its samples.
            yield [Sql(f"{alter} TYPE {kind}", once=True)]
        elif sampled:
            left.append(table)
    return left
