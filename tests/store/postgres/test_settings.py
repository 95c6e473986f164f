"""Settings of a database or a connection that LangGraph's saver puts up with."""

import asyncio
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import psycopg
import pytest
from langgraph.graph import START, StateGraph
from langgraph.store.postgres import AsyncPostgresStore, PostgresStore
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import dict_row

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.store.ops import ask
from tests.support.backend import TIMEOUT, Backend, thread
from tests.support.pools import pool, saver_on
from tests.support.postgres import execute
from tests.support.shop import State, prepare
from tests.support.waiting import started


class Count(TypedDict):
    n: int


def counting(backend, node, saver, **options):
    builder = StateGraph(Count).add_node("count", backend.node(node)).add_edge(START, "count")
    builder.add_conditional_edges("count", lambda state: "count" if state["n"] < 8 else "__end__")
    return builder.compile(saver, **options)


def test_runs_in_different_threads_do_not_fail_each_other_under_serializable(backend):
    async def count(state):
        return {"n": state["n"] + 1}

    strict = pool(backend, size=6, configure="SET default_transaction_isolation = serializable")
    graph = counting(backend, count, saver_on(backend, strict))
    with ThreadPoolExecutor(6) as threads:
        runs = threads.map(lambda n: backend.invoke(graph, {"n": 0}, thread(str(n))), range(12))
        assert list(runs) == [{"n": 8}] * 12
    assert backend.ledger.verify().problems == []


def test_work_between_statements_outlasts_a_short_limit_on_idling(backend):
    def slow(txn=None):
        yield from ask("SELECT 1")
        time.sleep(0.2)
        return (yield from ask("SELECT 2"))

    impatient = backend.db.replace(
        "options=", "options=-cidle_in_transaction_session_timeout%3D100%20"
    )
    session = backend.open(db=impatient).ledger._session
    assert session.write("t", slow) == session.read(slow()) == [(2,)]


@pytest.fixture
def database(postgres_server):
    name = f"test_{uuid.uuid4().hex}"

    def create(encoding):
        execute(postgres_server, f"CREATE DATABASE {name} ENCODING {encoding} TEMPLATE template0")
        return f"{postgres_server.rpartition('/')[0]}/{name}"

    yield create
    execute(postgres_server, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.mark.parametrize(
    ("encoding", "advice"), [("LATIN1", "ENCODING 'UTF8'"), ("SQL_ASCII", "client_encoding=utf8")]
)
def test_setup_refuses_an_encoding_that_cannot_hold_every_text(kind, database, encoding, advice):
    url = database(encoding)
    with pytest.raises(EvidenceError, match=f"{encoding}.*{advice}"), Backend(kind, url):
        pass
    assert execute(url, "SELECT 1 FROM pg_tables WHERE schemaname = 'public'") == []


def test_a_database_without_an_encoding_works_over_utf8(kind, database):
    with Backend(kind, database("SQL_ASCII") + "?client_encoding=utf8") as backend:
        graph = backend.chain(State, prepare)
        backend.invoke(graph, {"note": ["退款 🙂"]})
        assert backend.ledger.state_at("t")["values"]["note"] == ["退款 🙂"]
        assert backend.ledger.verify().problems == []


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize("client", [None, "LATIN1"])
def test_a_ledger_reads_utf8_whatever_its_address_says(kind, database, client):
    url = database("SQL_ASCII")
    with Backend(kind, f"{url}?client_encoding=utf8") as backend:
        backend.invoke(backend.chain(State, prepare), {"note": ["退款"]})
    assert Ledger.open(make_conninfo(url, client_encoding=client)).verify().problems == []


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_ledger_opens_with_keywords_for_an_address(backend):
    backend.invoke(backend.chain(State, prepare), {})
    address = make_conninfo(**conninfo_to_dict(backend.db), password="p@ss word")
    assert "://" not in address
    assert [one["thread"] for one in Ledger.open(address).threads()] == ["t"]
    with pytest.raises(EvidenceError, match="cannot be read") as caught:
        Ledger.open("host=127.0.0.1 password=p@ss word")
    assert "ss word" not in str(caught.value)


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_ledger_that_was_opened_before_a_fork_shares_no_session(backend):
    ledger = Ledger.open(backend.db)
    before = ledger._session.read(ask("SELECT pg_backend_pid()"))
    if (child := os.fork()) == 0:
        own = False
        try:
            inherited = ledger._session.db.connect.__self__._open
            own = ledger._session.read(ask("SELECT pg_backend_pid()")) != before
            inherited.close()  # As when the child exits.
        finally:
            os._exit(not own)
    assert started(os.waitpid, child, 0).result(TIMEOUT)[1] == 0
    assert ledger._session.read(ask("SELECT pg_backend_pid()")) == before


@pytest.mark.parametrize("kind", ["async-postgres"])
@pytest.mark.parametrize("on", ["a pool", "a connection"])
def test_savers_that_are_made_per_request_share_their_ledgers_connections(backend, on):
    conn = pool(backend) if on == "a pool" else backend.saver.conn
    savers = [saver_on(backend, conn) for _ in range(8)]  # As if the collector were slow.
    sessions = {saver.ledger._session.read(ask("SELECT pg_backend_pid()"))[0] for saver in savers}
    assert len(sessions) == 1


def test_a_store_on_the_savers_connection_takes_turns_with_it(backend):
    async def open_store():
        options = {"autocommit": True, "row_factory": dict_row}
        if not backend.is_async:
            return PostgresStore(psycopg.connect(backend.db, **options))
        return AsyncPostgresStore(await psycopg.AsyncConnection.connect(backend.db, **options))

    async def count(state):
        await backend.acall(store, "put", ("notes",), "n", state)
        return {"n": (await backend.acall(store, "get", ("notes",), "n")).value["n"] + 1}

    store = backend.wait(open_store()) if backend.is_async else asyncio.run(open_store())
    backend.enter(store.conn)
    backend.wait(store.setup())
    for name in "abc":
        graph = counting(backend, count, saver_on(backend, store.conn), store=store)
        assert started(backend.invoke, graph, {"n": 0}, thread(name)).result(TIMEOUT) == {"n": 8}
    history = graph.checkpointer.list(thread("a"))
    assert started(lambda: [store.get(("notes",), "n") for _ in history]).result(TIMEOUT)
    assert backend.ledger.verify().problems == []


def test_savers_on_one_connection_take_turns(backend):
    async def count(state):
        return {"n": state["n"] + 1}

    def request(name):
        graph = counting(backend, count, saver_on(backend, backend.saver.conn))
        return backend.invoke(graph, {"n": 0}, thread(name))

    request("a")
    half_read = backend.saver.list(thread("a"))
    next(half_read)
    assert [run.result(TIMEOUT) for run in [started(request, n) for n in "bcd"]] == [{"n": 8}] * 3
    assert backend.ledger.verify().problems == []
