"""What a saver can be given, and what it says when that will not do."""

import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.checkpoint.postgres import EvidencePostgresSaver
from langgraph_evidence.store import schema
from tests.support.backend import Backend, thread
from tests.support.pools import WAYS, open_saver, pool, saver_on
from tests.support.postgres import execute, free_port, fresh_schema
from tests.support.proxy import Proxy


def connect(backend, url, **options):
    cls = psycopg.AsyncConnection if backend.is_async else psycopg.Connection
    return backend.enter(backend.wait(cls.connect(url, **options)))


def on_the_loop(backend, call):
    async def there():
        return call()

    return backend.wait(there()) if backend.is_async else call()


@pytest.mark.parametrize("way", WAYS)
def test_a_signed_refund_is_paid_and_verifies(shop, backend, way):
    saver = open_saver(backend, way)
    backend.wait(saver.setup())
    graph = shop.refund_graph(saver=saver)
    payload = shop.ask(graph)
    assert on_the_loop(backend, saver.ledger.pending) == [payload]
    assert shop.approve(graph, payload)["status"] == "paid"
    assert shop.paid == [400]
    assert len(backend.call(graph, "get_state_history", thread())) == 5
    assert saver.ledger.verify().ok


@pytest.mark.parametrize("way", WAYS)
def test_missing_tables_say_to_run_setup_and_the_saver_lives_on(
    shop, backend, way, postgres_server
):
    with fresh_schema(postgres_server) as url:
        saver = open_saver(backend, way, url)
        graph = shop.refund_graph(saver=saver)
        for attempt in (
            lambda: shop.ask(graph),
            lambda: backend.get_state(graph),
            lambda: backend.call(saver, "list", None),
            lambda: backend.call(saver, "delete_thread", "t"),
            lambda: backend.call(saver, "prune", ["t"]),
            saver.ledger.pending,
            lambda: Ledger.open(url),
        ):
            with pytest.raises(EvidenceError, match=r"run setup\(\)"):
                attempt()
        backend.wait(saver.setup())
        assert shop.approve(graph, shop.ask(graph))["status"] == "paid"


@pytest.mark.parametrize("pooled", [False, True])
def test_a_connection_without_autocommit_is_refused(shop, backend, pooled):
    conn = pool(backend, autocommit=False) if pooled else connect(backend, backend.db)
    with pytest.raises(EvidenceError, match="autocommit=True"):
        shop.ask(shop.refund_graph(saver=saver_on(backend, conn)), 10)
    assert shop.paid == []


def test_the_applications_open_transaction_is_left_alone(shop, backend):
    conn = connect(backend, backend.db, autocommit=True)
    backend.wait(conn.execute("BEGIN; CREATE TABLE draft ()"))
    with pytest.raises(EvidenceError, match="inside a transaction"):
        shop.ask(shop.refund_graph(saver=saver_on(backend, conn)))
    assert backend.sql("SELECT to_regclass('draft')") == [(None,)]
    backend.wait(conn.commit())
    assert backend.sql("SELECT to_regclass('draft')") == [("draft",)]


@pytest.mark.parametrize("kind", ["async-postgres"])  # Its ledger has connections of its own.
@pytest.mark.parametrize("way", ["set", "set-pipeline", "configure"])
@pytest.mark.parametrize("first", ["ledger", "ledger-on-loop", "graph"])
def test_a_search_path_set_after_connecting_is_followed(shop, backend, postgres_server, way, first):
    payload = shop.ask(shop.refund_graph())
    choose = f"SET search_path = {backend.sql('SELECT current_schema()')[0][0]}"
    if way == "configure":
        saver = saver_on(backend, pool(backend, postgres_server, configure=choose))
    else:
        saver = backend.open(backend.policy, db=postgres_server, pipeline=way != "set")
        backend.wait(saver.conn.execute(choose))
        if saver.pipe:
            backend.wait(saver.pipe.sync())
    graph = shop.refund_graph(saver=saver)
    if first == "graph":
        assert backend.get_state(graph).next == ("refund",)
    pending = saver.ledger.pending
    assert (pending() if first == "ledger" else on_the_loop(backend, pending)) == [payload]
    assert shop.approve(graph, payload)["status"] == "paid"


@pytest.mark.parametrize("theirs_first", [False, True])
def test_many_workers_run_setup_at_once(postgres_url, theirs_first):
    if theirs_first:
        with PostgresSaver.from_conn_string(postgres_url) as theirs:
            theirs.setup()

    def start(_):
        with EvidencePostgresSaver.from_conn_string(postgres_url) as saver:
            saver.setup()

    with ThreadPoolExecutor(8) as workers:
        list(workers.map(start, range(8)))
    assert execute(postgres_url, "SELECT count(*) FROM evidence_meta") == [(1,)]
    versions = execute(postgres_url, "SELECT v FROM checkpoint_migrations ORDER BY v")
    assert [v for (v,) in versions] == list(range(len(PostgresSaver.MIGRATIONS)))


def test_setup_accepts_tables_that_a_dba_made_from_the_ddl(kind, postgres_url):
    execute(postgres_url, ";\n".join(schema.statements("postgres")))
    log = execute(postgres_url, "SELECT log FROM evidence_meta")
    with Backend(kind, postgres_url) as backend:
        assert backend.sql("SELECT log FROM evidence_meta") == log
        assert backend.call(backend.saver, "get_tuple", thread()) is None


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_ledger_outlives_its_idle_connections(shop, backend):
    payload = shop.ask(shop.refund_graph())
    with Proxy(backend.db) as proxy:
        ledger = Ledger.open(proxy.url)
        assert proxy.cut() == 1
        assert ledger.pending() == [payload]


@pytest.mark.parametrize(
    "password",
    ["hunter2", "hun@ter2", "hun/ter2", "hun%ter2", "hun ter2", "hun?ter2", "hun@x/ter2"],
)
def test_no_error_shows_the_password(password):
    # The user is named like the host, since a stray character makes libpq take one for the other.
    url = f"postgresql://127.0.0.1:{password}@127.0.0.1:{free_port()}/app"
    with pytest.raises(EvidenceError) as caught:
        Ledger.open(url)
    shown = "".join(traceback.format_exception(caught.value))
    assert "ter2" not in shown
    assert "hun" not in str(caught.value)


@pytest.mark.parametrize("kind", ["async-postgres"])
def test_an_async_saver_closes_its_ledgers_connection_too(backend):
    count = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'closing'"
    with Backend(backend.kind, f"{backend.db}&application_name=closing") as other:
        other.ledger.pending()
        assert backend.sql(count) == [(2,)]
    deadline = time.monotonic() + 30  # The server ends a session a moment after its client.
    while backend.sql(count) != [(0,)]:
        assert time.monotonic() < deadline
