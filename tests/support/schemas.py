"""Postgres schemas that are set up already. Making the tables costs more than most tests do."""

import uuid
from contextlib import contextmanager

import psycopg

from langgraph_evidence.record.canonical import FORMAT, new_id
from tests.support.backend import Backend
from tests.support.postgres import in_schema

# Any DDL on the schema or on something in it changes this, and so does ANALYZE.
_DEFINITION = """
WITH here AS (SELECT %s::regnamespace::oid),
    own AS (SELECT oid, xmin, reltuples FROM pg_class WHERE relnamespace = (TABLE here)),
    ids AS (SELECT ARRAY(SELECT oid FROM own UNION ALL TABLE here) AS list)
SELECT string_agg(part, ' ' ORDER BY part) FROM (
    SELECT concat(xmin, ':', reltuples) FROM own
    UNION ALL SELECT xmin::text FROM pg_namespace WHERE oid = (TABLE here)
    UNION ALL SELECT xmin::text FROM pg_proc WHERE oid IN (
        SELECT objid FROM pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND refobjid = (TABLE here))
    UNION ALL SELECT xmin::text FROM pg_attribute WHERE attrelid = ANY ((TABLE ids)::oid[])
    UNION ALL SELECT xmin::text FROM pg_trigger WHERE tgrelid = ANY ((TABLE ids)::oid[])
    UNION ALL SELECT xmin::text FROM pg_depend
        WHERE refclassid IN ('pg_class'::regclass, 'pg_namespace'::regclass)
        AND refobjid = ANY ((TABLE ids)::oid[])
) AS parts (part)
"""
_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = %s"


class Schemas:
    """Lends one schema to test after test. `server` is a superuser's URL of a throwaway cluster."""

    def __init__(self, server):
        self.server, self.spare = server, []

    def __enter__(self):
        # As a replica, it fires no trigger.
        options = "-clock_timeout=20s -csession_replication_role=replica"
        self.conn = psycopg.connect(self.server, autocommit=True, options=options)
        return self

    def __exit__(self, *error):
        self.conn.close()

    @contextmanager
    def borrow(self):
        """The URL of a new, empty log. A schema whose definition a test changes is not kept."""
        name = self.spare.pop() if self.spare else self._create()
        before = self._definition(name)
        try:
            yield in_schema(self.server, name)
        finally:
            if self._definition(name) == before:
                self.spare.append(self._empty(name))
            else:
                self.conn.execute(f"DROP SCHEMA {name} CASCADE")

    def _create(self):
        self.conn.execute(f"CREATE SCHEMA {(name := _new_name())}")
        with Backend("postgres", in_schema(self.server, name)):
            return name

    def _definition(self, name):
        return self.conn.execute(_DEFINITION, [name]).fetchone()

    def _empty(self, old):
        """It gets a new name, so that a connection which a test left open finds nothing."""
        name, found = _new_name(), self.conn.execute(_TABLES, [old])
        tables = [f"{name}.{table}" for (table,) in found if table != "checkpoint_migrations"]
        self.conn.execute(
            f"ALTER SCHEMA {old} RENAME TO {name}; TRUNCATE {', '.join(tables)};"
            f"INSERT INTO {name}.evidence_meta (format, log) VALUES ({FORMAT}, '{new_id()}')"
        )
        return name


def _new_name():
    return f"test_{uuid.uuid4().hex}"
