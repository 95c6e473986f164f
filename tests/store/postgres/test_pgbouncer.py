"""Behind PgBouncer in transaction mode, where clients take turns on two server connections."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import psycopg
import pytest

from langgraph_evidence import EvidenceError, Ledger
from tests.support import docs
from tests.support.backend import Backend, thread
from tests.support.pools import WAYS, open_saver
from tests.support.postgres import Cluster, execute, free_port
from tests.support.programs import REPOSITORY, need

CONFIG = """
[databases]
postgres = host=127.0.0.1 port={server} user=postgres
app = host=127.0.0.1 port={server} dbname=postgres user=agent_app
approver = host=127.0.0.1 port={server} dbname=postgres user=agent_approver

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
query_wait_timeout = 20
"""


@pytest.fixture(scope="module")
def bouncer():
    program, port = need("pgbouncer"), free_port()
    url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
    with Cluster() as cluster:
        config = cluster.directory / "pgbouncer.ini"
        config.write_text(CONFIG.format(server=cluster.port, port=port))
        process = subprocess.Popen([program, "--quiet", config], user=cluster.user)
        try:
            while not _answers(url):
                assert process.poll() is None, "pgbouncer did not start"
                time.sleep(0.02)
            yield url
        finally:
            process.kill()
            process.wait()


def _answers(url):
    with suppress(psycopg.OperationalError):
        return execute(url, "SELECT 1")


@pytest.fixture
def backend(kind, bouncer, policy):
    execute(bouncer, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    with Backend(kind, bouncer, policy) as opened:
        yield opened


def servers_held(bouncer):
    """How many server connections PgBouncer is keeping for one client."""
    console = urlsplit(bouncer)._replace(path="/pgbouncer").geturl()
    with psycopg.connect(console, autocommit=True, cursor_factory=psycopg.ClientCursor) as conn:
        return sum("active" in server for server in conn.execute("SHOW SERVERS"))


@pytest.mark.parametrize("way", WAYS)
def test_more_workers_than_server_connections_pay_once_each(shop, backend, bouncer, way):
    savers = [open_saver(backend, way, prepare_threshold=None) for _ in range(4)]
    graphs = [shop.refund_graph(saver=saver) for saver in savers]

    def run(number):
        backend.wait(savers[number].setup())
        payload = shop.ask(graphs[number], 100 + number, thread(str(number)))
        savers[number].ledger.submit(shop.sign(payload))

    with ThreadPoolExecutor(4) as workers:
        list(workers.map(run, range(4)))
        list(workers.map(backend.resume_ready, graphs))
    assert sorted(shop.paid) == [100, 101, 102, 103]
    backend.call(savers[0], "prune", ["0"])
    assert Ledger.open(bouncer).verify().ok
    with psycopg.connect(bouncer) as in_transaction:
        in_transaction.execute("SELECT 1")
        assert servers_held(bouncer) == 1
    assert execute(bouncer, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == [(0,)]


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_pool_that_prepares_statements_is_told_what_to_set(shop, backend):
    savers = [open_saver(backend, "pool", prepare_threshold=0) for _ in range(3)]

    def use_all():
        for saver in savers:
            saver.get_tuple(thread())

    with pytest.raises(EvidenceError, match="prepare_threshold=None"):
        use_all()


@pytest.mark.parametrize("kind", ["postgres"])
def test_the_documented_roles_keep_their_rights_and_limits(shop, backend, bouncer, policy):
    page = docs.blocks(REPOSITORY / "docs" / "reference" / "production.md")
    [roles] = [block.text for block in page if block.info == "sql roles"]
    execute(bouncer, re.sub(r"\bagent\b", "public", roles))
    app, approver = (urlsplit(bouncer)._replace(path=role).geturl() for role in ("app", "approver"))
    graph, ledger = shop.refund_graph(saver=backend.open(policy, db=app)), Ledger.open(approver)
    ledger.submit(shop.sign(shop.ask(graph)))
    with pytest.raises(EvidenceError, match="row-level security"):
        ledger.hold("t", reason="Mine.")
    backend.resume_ready(graph)
    assert shop.paid == [400]


def test_from_conn_string_prepares_statements_only_with_no_pooler(backend, postgres_url):
    assert backend.saver.conn.prepare_threshold is None
    assert backend.open(db=postgres_url).conn.prepare_threshold == 0
