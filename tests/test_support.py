"""No test inherits anything from an earlier one's Postgres schema, and no cluster stays behind."""

import psycopg
import pytest

from tests.support.backend import Backend
from tests.support.graphs import chat_graph, stock_content
from tests.support.postgres import Cluster, execute
from tests.support.schemas import Schemas
from tests.support.waiting import eventually

CHANGES = [
    "DROP TABLE checkpoints",
    "DROP INDEX evidence_rows_kind",
    "CREATE TABLE more ()",
    "ALTER TABLE evidence_rows DISABLE TRIGGER USER",
    "ALTER TABLE evidence_values ALTER body SET STATISTICS 5",
    "ALTER TABLE evidence_rows ADD CHECK (seq < 3)",
    "CREATE POLICY nobody ON evidence_rows USING (false)",
    "CREATE OR REPLACE FUNCTION evidence_refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END'",
    "GRANT SELECT ON evidence_rows TO PUBLIC",
    "ANALYZE evidence_rows",
]


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as started:
        yield started


def identity(url):
    return execute(url, "SELECT current_schema()::regnamespace::oid")


def test_a_schema_is_lent_again_as_another_empty_log(cluster):
    with Schemas(cluster.url) as schemas:
        with schemas.borrow() as old, Backend("postgres", old) as backend:
            chat_graph(backend.saver).invoke({"messages": ["hi"]}, {"thread_id": "t"})
            first, log = identity(old), backend.sql("SELECT log FROM evidence_meta")
        with schemas.borrow() as new, Backend("postgres", new) as backend:
            assert identity(new) == first
            assert backend.sql("SELECT log FROM evidence_meta") != log
            assert not any([*stock_content(backend).values(), list(backend.ledger.rows())])
            with pytest.raises(psycopg.errors.UndefinedTable):
                execute(old, "SELECT FROM evidence_rows")


@pytest.mark.parametrize("change", CHANGES)
def test_a_schema_that_was_changed_is_not_lent_again(cluster, change):
    with Schemas(cluster.url) as schemas:
        with schemas.borrow() as url:
            execute(url, change)
        assert schemas.spare == []


def test_a_cluster_goes_when_its_owner_dies():
    with Cluster() as cluster:
        cluster._cleaner.stdin.close()  # As the owner's death does.
        cluster._cleaner.stdin = None
        eventually(lambda: not cluster.directory.exists())
        with pytest.raises(psycopg.OperationalError):
            execute(cluster.url, "SELECT 1")
