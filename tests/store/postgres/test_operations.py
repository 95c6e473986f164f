"""What docs/reference/production.md tells a DBA to do: partitions and backups."""

import re
import subprocess

import pytest

from langgraph_evidence.store import schema
from tests.support.backend import Backend, thread
from tests.support.postgres import execute
from tests.support.programs import need
from tests.support.shop import Effects, Shop


def test_the_record_can_be_partitioned_by_thread(postgres_url, policy, keys, tmp_path):
    ddl = []
    for statement in schema.statements("postgres"):
        ddl.append(statement)
        if found := re.match(r"CREATE TABLE (evidence_rows|evidence_values) ", statement):
            ddl[-1] += " PARTITION BY HASH (thread_id)"
            ddl += [
                f"CREATE TABLE {found[1]}_{n} PARTITION OF {found[1]} "
                f"FOR VALUES WITH (MODULUS 2, REMAINDER {n})"
                for n in range(2)
            ]
    execute(postgres_url, ";".join(ddl))
    with Backend("postgres", postgres_url, policy) as backend:
        shop = Shop(backend, keys, Effects(tmp_path / "effects"))
        graph = shop.refund_graph()
        for name in "1234":
            shop.approve(graph, shop.ask(graph, config=thread(name)))
        assert shop.paid == [400] * 4
        assert backend.sql("SELECT count(DISTINCT tableoid) FROM evidence_rows") == [(2,)]
        assert backend.ledger.verify().ok


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_restored_dump_verifies_and_pays_under_the_same_key(shop, backend):
    graph = shop.refund_graph()
    payload = shop.ask(graph)
    [(name,)] = backend.sql("SELECT current_schema()")
    dump = subprocess.check_output([need("pg_dump"), "--format=custom", "-n", name, backend.db])
    shop.approve(graph, payload)

    backend.sql(f"DROP SCHEMA {name} CASCADE")
    subprocess.run([need("pg_restore"), "--dbname", backend.db], input=dump, check=True)
    assert backend.ledger.verify().ok
    shop.approve(graph, payload)
    first, second = shop.effects.of("key")
    assert first == second
    assert backend.ledger.verify().ok
