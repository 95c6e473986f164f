"""What docs/production.md tells a DBA to do: roles, partitions and backups."""

import re
import subprocess
import uuid
from urllib.parse import urlsplit

import psycopg
import pytest

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.store import schema
from tests.support import docs
from tests.support.backend import Backend, thread
from tests.support.postgres import execute
from tests.support.programs import REPOSITORY, need
from tests.support.shop import Effects, Shop

RECORD = ("evidence_rows", "evidence_values", "evidence_policies")


@pytest.fixture
def roles(backend, postgres_server):
    """A URL for each role of the page. Roles belong to the server, so each gets a new name."""
    page = docs.blocks(REPOSITORY / "docs" / "production.md")
    [grants] = [block.text for block in page if block.info == "sql roles"]
    [(name,)], password = backend.sql("SELECT current_schema()"), uuid.uuid4().hex
    backend.sql(re.sub(r"\bagent", name, grants))
    parts, urls = urlsplit(postgres_server), {}
    for role in ("app", "approver", "auditor"):
        backend.sql(f"ALTER ROLE {name}_{role} PASSWORD '{password}'")
        netloc = f"{name}_{role}:{password}@{parts.netloc.rpartition('@')[2]}"
        urls[role] = parts._replace(netloc=netloc).geturl()
    yield urls
    everyone = ", ".join(f"{name}_{role}" for role in urls)
    backend.sql(f"DROP OWNED BY {everyone}; DROP ROLE {everyone}")


def test_each_role_can_do_its_work(shop, backend, roles, policy, keys, tmp_path):
    saver = backend.open(policy, db=roles["app"], setup=True)
    graph = shop.refund_graph(saver=saver)
    shop.ask(graph)
    shop.edit(graph, {"note": "edited"}, thread(actor="support-lead"))

    approver = Ledger.open(roles["approver"], policy)
    [payload] = approver.pending()
    with pytest.raises(EvidenceError) as refused:
        approver.submit(shop.sign(payload, keys.stranger))
    assert refused.value.code == "not_authorized"
    approver.submit(shop.sign(payload))
    assert backend.resume_ready(graph)["t"]["status"] == "paid"
    backend.call(saver, "prune", ["t"])

    auditor = Ledger.open(roles["auditor"], policy)
    assert auditor.verify().counts["signatures"] == 1
    assert auditor.explain(payload["request"]["id"])
    auditor.export(tmp_path / "export")
    assert (tmp_path / "export").exists()
    backend.call(saver, "delete_thread", "t")
    assert auditor.verify().ok


@pytest.mark.parametrize("kind", ["postgres"])
def test_no_role_can_do_more(shop, backend, roles, policy):
    payload = shop.ask(shop.refund_graph())
    for url in roles.values():
        with psycopg.connect(url, autocommit=True) as conn:
            for table in RECORD:
                for statement in (
                    f"UPDATE {table} SET body = ''",
                    f"DELETE FROM {table}",
                    f"TRUNCATE {table}",
                    f"ALTER TABLE {table} DISABLE TRIGGER USER",
                ):
                    with pytest.raises(psycopg.errors.InsufficientPrivilege):
                        conn.execute(statement)
    with pytest.raises(EvidenceError, match="permission denied"):
        Ledger.open(roles["auditor"], policy).submit(shop.sign(payload))
    with pytest.raises(EvidenceError, match="permission denied"):
        shop.approve(shop.refund_graph(saver=backend.open(policy, db=roles["approver"])), payload)
    assert shop.paid == []
    assert backend.ledger.verify().ok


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
