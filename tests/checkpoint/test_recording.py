import asyncio
import collections
import decimal
import sqlite3
from typing import TypedDict

import psycopg
import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Command

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.checkpoint.sqlite import AsyncEvidenceSqliteSaver, EvidenceSqliteSaver
from langgraph_evidence.runs import callbacks
from langgraph_evidence.store import read
from tests.support.backend import thread
from tests.support.graphs import busy_graph, chat_graph, stock_content, stock_saver

DatabaseError = (sqlite3.DatabaseError, psycopg.DatabaseError)


class Anything(TypedDict, total=False):
    value: object
    count: int


def rows(backend, kind, name="t"):
    return [row for row in backend.ledger.rows(name) if row.kind == kind]


def value(backend, row, field):
    session = backend.ledger._session
    return session.read(read.values_of(session.cipher, [row])).legible.read(row.fields[field])


def passing(saver):
    builder = StateGraph(Anything).add_node("step", lambda state: {"value": state["value"]})
    return builder.add_edge(START, "step").compile(checkpointer=saver)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_every_kind_of_event_is_a_row_and_the_log_rebuilds_the_state(backend):
    earlier = {*callbacks._frames, *callbacks._runs}  # Of streams that other tests left unread.
    graph = busy_graph(backend.saver)
    with pytest.raises(RuntimeError, match="no stock"):
        backend.invoke(graph, {"fail": True}, thread(actor="clerk", app_version="7"))
    backend.update_state(
        graph, thread(actor="editor", reason="Restocked."), {"fail": False}, as_node="work"
    )
    backend.invoke(graph, None)
    paused = backend.get_state(graph).config
    backend.invoke(graph, Command(resume="red"))
    backend.update_state(graph, paused, {"items": [9]}, as_node="work")
    backend.invoke(graph, None, paused)

    first = rows(backend, "run")[0]
    assert (value(backend, first, "actor"), first.fields["app_version"]) == ("clerk", "7")
    assert first.fields["durability"] == backend.durability
    assert first.fields["policy"] == backend.policy.digest
    assert "langgraph" in first.fields["versions"]
    ends = rows(backend, "end")
    assert [end.fields["ended"] for end in ends] == ["failed", "paused", "finished", "paused"]
    assert value(backend, ends[0], "error") == "RuntimeError: no stock"
    assert {row.node for row in rows(backend, "error")} == {"ask", "inner"}
    assert {row.node for row in rows(backend, "pause")} == {"ask", "inner"}
    [answered] = [row for row in rows(backend, "run") if row.fields.get("unsigned")]
    assert value(backend, answered, "answer") == "red"
    checkpoints = rows(backend, "checkpoint")
    edit, fork = [row for row in checkpoints if row.fields.get("source") == "update"]
    assert [value(backend, edit, field) for field in ("actor", "reason")] == [
        "editor",
        "Restocked.",
    ]
    assert (edit.fields.get("fork"), fork.fields["fork"]) == (None, True)
    assert any(row.fields.get("source") == "fork" for row in checkpoints)
    assert any("unsaved" in row.fields for row in checkpoints) == (backend.durability == "exit")
    if backend.durability != "exit":
        assert [row.node for row in rows(backend, "write") if "unsigned" in row.fields] == ["ask"]
    text = "".join(row.body for row in backend.ledger.rows())
    assert not any(word in text for word in ("no stock", "clerk", "Restocked", "colour", '"red"'))

    assert backend.ledger.verify().problems == []
    before = stock_content(backend)
    for table in before:
        backend.sql(f"DROP TABLE {table}")
    assert "run rebuild" in backend.ledger.verify().problems[0].message
    assert Ledger.open(backend.db).rebuild().ok
    assert stock_content(backend) == before
    assert {*callbacks._frames, *callbacks._runs} <= earlier


def test_whatever_the_stock_saver_stores_ours_stores(backend):
    deep = []
    for _ in range(150):
        deep = [deep]
    odd = [
        [float("nan"), float("-inf"), -0.0, 2**64 - 1, b"\xff\x00", "nul \x00", "\ud800"],
        {1: "one", (2, 3): None, None: {"$ref": "x"}},
        {decimal.Decimal("1.10"), frozenset([1])},
        deep,
        b"bytes",
        bytearray(b"array"),
        1e300,
        2**62,
        True,
        None,
        collections.Counter,  # Only pickle takes it.
    ]
    saver = backend.open(serde=JsonPlusSerializer(pickle_fallback=True))
    graph, stock = passing(saver), stock_saver(backend)
    stock.serde = saver.serde
    for number, item in enumerate(odd):
        backend.invoke(graph, {"value": item}, thread(f"ours {number}", big=10**30, real=1.0))
        backend.invoke(passing(stock), {"value": item}, thread(f"stock {number}"))
    before = stock_content(backend)
    assert saver.ledger.verify().problems == []
    assert saver.ledger.rebuild().ok
    assert stock_content(backend) == before
    for number in range(len(odd)):
        ours, theirs = (
            backend.get_state(graph, thread(f"{side} {number}")) for side in ("ours", "stock")
        )
        assert repr(ours.values) == repr(theirs.values)


def test_a_list_changed_in_place_is_recorded_as_it_is_stored(backend):
    def grow(state):
        state["value"][0]["n"] += 1
        state["value"].append("x" * 300)
        return {"value": state["value"], "count": state["count"] + 1}

    builder = StateGraph(Anything).add_node(grow).add_edge(START, "grow")
    builder.add_conditional_edges("grow", lambda state: "grow" if state["count"] < 40 else [])
    backend.invoke(builder.compile(checkpointer=backend.saver), {"value": [{"n": 0}], "count": 0})
    assert backend.ledger.verify().problems == []
    last = value(backend, rows(backend, "checkpoint")[-1], "data")
    stored = last["blobs"]["value"][1] if "blobs" in last else None
    assert (stored or last["checkpoint"]["channel_values"]["value"])[0] == {"n": 40}


@pytest.mark.parametrize("table", ["evidence_rows", "checkpoints"])
def test_a_checkpoint_and_its_row_commit_together_or_not_at_all(backend, table):
    graph = chat_graph(backend.saver)
    backend.invoke(graph, {"messages": ["one"]})
    before = stock_content(backend)["checkpoints"], len(rows(backend, "checkpoint"))
    if backend.is_postgres:
        backend.sql(f"ALTER TABLE {table} ADD CONSTRAINT broken CHECK (false) NOT VALID")
    else:
        fail = "BEGIN SELECT RAISE(ABORT, 'broken'); END"
        backend.sql(f"CREATE TRIGGER broken BEFORE INSERT ON {table} {fail}")
    with pytest.raises(DatabaseError, match="broken"):
        backend.invoke(graph, {"messages": ["two " * 100]}, durability="sync")
    assert (stock_content(backend)["checkpoints"], len(rows(backend, "checkpoint"))) == before
    mend = f"ALTER TABLE {table} DROP CONSTRAINT" if backend.is_postgres else "DROP TRIGGER"
    backend.sql(f"{mend} broken")
    backend.invoke(graph, {"messages": ["two " * 100]})
    assert backend.ledger.verify().problems == []


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_rows_cannot_be_changed_through_sql(backend):
    backend.invoke(chat_graph(backend.saver), {"messages": ["hello"]})
    for statement in (
        "UPDATE evidence_rows SET body = '{}'",
        "DELETE FROM evidence_rows",
        "UPDATE evidence_values SET body = '1'",
        "DELETE FROM evidence_policies",
        "TRUNCATE evidence_rows"
        if backend.is_postgres
        else "INSERT OR REPLACE INTO evidence_rows SELECT * FROM evidence_rows",
    ):
        with pytest.raises(DatabaseError, match="append-only"):
            backend.sql(statement)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.parametrize("fresh_workers", [False, True])
def test_ten_times_the_turns_make_at_most_twelve_times_the_log(backend, fresh_workers):
    def log_size(turns):
        for turn in range(turns):
            saver = type(backend.saver)(backend.saver.conn) if fresh_workers else backend.saver
            backend.invoke(chat_graph(saver), {"messages": [f"{turn:<300}"]}, thread(f"{turns:02}"))
        where = f"WHERE thread_id = '{turns:02}'"
        return sum(
            backend.sql(f"SELECT sum(length(body) + 100) FROM {table} {where}")[0][0]
            for table in ("evidence_rows", "evidence_values")
        )

    assert log_size(60) <= 12 * log_size(6)
    stored = backend.sql("SELECT body FROM evidence_values WHERE thread_id = '60'")
    assert sum(f"{1:<1000}" in body for (body,) in stored) == 1
    assert backend.ledger.verify().problems == []


def test_deleting_a_thread_keeps_its_evidence(backend):
    graph = chat_graph(backend.saver)
    backend.invoke(graph, {"messages": ["one"]})
    backend.call(backend.saver, "delete_thread", "t")
    assert backend.ledger.rebuild().ok
    assert not any(stock_content(backend).values())
    assert len(rows(backend, "checkpoint")) == 3
    assert len(backend.invoke(graph, {"messages": ["two"]})["messages"]) == 2
    assert backend.ledger.verify().problems == []


@pytest.mark.parametrize("delta", [False, True])
def test_an_older_thread_is_adopted_and_what_came_before_stays(backend, delta):
    make, given = (busy_graph, {"items": []}) if delta else (chat_graph, {"messages": ["hi"]})
    stock = make(stock_saver(backend))
    for name in ("t", "t", "untouched"):
        backend.invoke(stock, given, thread(name))
    older = stock_content(backend)["checkpoints"]
    graph = make(backend.saver)
    result = backend.invoke(graph, Command(resume="red") if delta else given)

    assert next(backend.ledger.rows("t")).kind == "adopted"
    report = backend.ledger.verify()
    assert report.problems == []
    assert report.counts["unrecorded threads"] == 1
    assert report.counts["unrecorded checkpoints"] == (0 if delta else 5)
    assert backend.ledger.rebuild().ok
    assert set(older) <= set(stock_content(backend)["checkpoints"])
    for table in stock_content(backend):
        backend.sql(f"DELETE FROM {table}")
    assert backend.ledger.rebuild().ok
    assert backend.get_state(graph).values == result


def test_going_back_to_the_stock_saver_and_returning_leaves_a_noted_gap(backend):
    ours, stock = chat_graph(backend.saver), chat_graph(stock_saver(backend))
    backend.invoke(ours, {"messages": ["one"]})
    backend.invoke(stock, {"messages": ["two"]})
    assert "the log has not" in backend.ledger.verify().problems[0].message
    assert len(backend.invoke(ours, {"messages": ["three"]})["messages"]) == 6
    report = backend.ledger.verify()
    assert (report.problems, report.counts["gaps"]) == ([], 1)


def test_a_newer_format_is_refused_and_left_untouched(backend):
    graph = chat_graph(backend.saver)
    backend.invoke(graph, {"messages": ["one"]})
    backend.sql("UPDATE evidence_meta SET format = 3")
    before = stock_content(backend), backend.sql("SELECT count(*) FROM evidence_rows")
    for use in (
        lambda: backend.invoke(graph, {"messages": ["two"]}),
        lambda: backend.open(setup=True),
        lambda: Ledger.open(backend.db),
        backend.ledger.verify,
        backend.ledger.rebuild,
    ):
        with pytest.raises(EvidenceError, match="format 3"):
            use()
    assert (stock_content(backend), backend.sql("SELECT count(*) FROM evidence_rows")) == before


def test_interleaved_streams_keep_their_own_runs():
    with EvidenceSqliteSaver.from_conn_string(":memory:") as saver:
        graph = chat_graph(saver)
        streams = [graph.stream({"messages": ["hi"]}, thread(name)) for name in (0, "b")]
        for stream in streams:
            next(stream)
        list(streams[0])
        streams[1].close()
        for name, ended in (("0", "finished"), ("b", "stopped")):
            recorded = list(saver.ledger.rows(name))
            assert len({row.fields["run"] for row in recorded}) == 1
            assert recorded[-1].fields["ended"] == ended


async def test_a_cancelled_run_leaves_no_transaction_open(sqlite_path):
    async with AsyncEvidenceSqliteSaver.from_conn_string(sqlite_path) as saver:
        graph = chat_graph(saver)
        for turn in range(30):
            task = asyncio.create_task(graph.ainvoke({"messages": ["hi"]}, thread()))
            await asyncio.sleep(turn / 5000)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        await graph.ainvoke({"messages": ["hi"]}, thread())
        assert not saver.conn.in_transaction
        assert saver.ledger.verify().problems == []
