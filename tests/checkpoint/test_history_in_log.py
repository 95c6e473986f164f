"""`history="log"`: LangGraph's tables hold pointers, and all that reads them sees the same."""

import operator
import sqlite3
import subprocess
import sys
import zlib
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.checkpoint import from_log
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from langgraph_evidence.record.pointers import IN_LOG
from tests.support import cli
from tests.support.backend import thread
from tests.support.graphs import busy_graph, chat_graph, drop_triggers, stock_saver, stock_tables
from tests.support.programs import REPOSITORY

on_both = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
all_in_log = pytest.mark.parametrize("history", ["log"])


def chat(backend, saver, turns=4, name="t", says="Hello"):
    graph = chat_graph(saver)
    for turn in range(turns):
        backend.invoke(graph, {"messages": [f"{says} {turn}"]}, thread(name))
    return graph


def listed(backend, saver=None, config=thread(), **options):  # noqa: B008
    return backend.call(saver or backend.saver, "list", config, **options)


def states(backend):
    """The table that holds the state, and its column."""
    return ("checkpoint_blobs", "blob") if backend.is_postgres else ("checkpoints", "checkpoint")


def whole_states(backend):
    table, column = states(backend)
    return backend.sql(f"SELECT count(*) FROM {table} WHERE length({column}) > 1500")[0][0]


def stored_bytes(backend):
    rows = (row for t in stock_tables(backend) for row in backend.sql(f"SELECT * FROM {t}"))
    return b"".join(c if isinstance(c, bytes) else str(c).encode() for row in rows for c in row)


def is_sound(backend, ledger=None):
    ledger = ledger or backend.ledger
    altered = [row for row in ledger.rows("t") if row.fields.get("altered")]
    return (ledger.verify().problems, altered) == ([], [])


@all_in_log
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_history_reads_as_it_does_on_langgraphs_saver_after_a_rebuild(backend):
    graph = busy_graph(backend.saver)
    backend.invoke(graph, {}, thread(team="a"))
    paused = backend.get_state(graph).config
    backend.invoke(graph, Command(resume="red"))
    backend.invoke(graph, {"items": [3]}, thread(team="b"))
    backend.invoke(
        graph, None, backend.update_state(graph, paused, {"notes": ["x"]}, as_node="work")
    )
    chat(backend, backend.saver, name="other")

    def read(saver):
        histories = backend.call(busy_graph(saver), "get_state_history", thread())
        return [
            [(s.values, s.next, s.config, s.parent_config, s.tasks) for s in histories],
            backend.get_state(busy_graph(saver), subgraphs=True),
            listed(backend, saver, None),
            listed(backend, saver, filter={"team": "b"}),
            listed(backend, saver, before=histories[1].config, limit=2),
        ]

    ours = read(backend.saver)
    assert all(ours)
    assert IN_LOG.encode() in stored_bytes(backend)
    assert is_sound(backend)
    assert backend.ledger.rebuild().ok
    assert read(stock_saver(backend)) == ours


def test_only_the_newest_state_is_kept_whole_and_either_mode_goes_on(backend):
    graph = chat(backend, backend.open(history="log"), turns=6)
    backend.update_state(graph, thread(), {"messages": ["An edit"]}, as_node="reply")
    assert whole_states(backend) == 1
    assert backend.sql("SELECT format FROM evidence_meta") == [(2,)]
    before = listed(backend)
    chat(backend, backend.saver, turns=1)
    chat(backend, graph.checkpointer, turns=1)
    assert listed(backend)[6:] == before
    assert len(backend.get_state(graph).values["messages"]) == 17
    assert is_sound(backend)


@on_both
def test_langgraphs_saver_reads_a_finished_thread_and_refuses_a_pointer(backend):
    graph, theirs = chat(backend, backend.open(history="log")), stock_saver(backend)
    assert backend.get_state(chat_graph(theirs)) == backend.get_state(graph)
    with pytest.raises(NotImplementedError, match=IN_LOG):
        listed(backend, theirs)
    chat(backend, theirs, turns=1)
    chat(backend, graph.checkpointer, turns=1)
    assert len(listed(backend)) == 18
    assert is_sound(backend)


CRASHES = """
import os, sys
from langgraph.graph import START, MessagesState, StateGraph
from tests.support.backend import saver_class, thread

with saver_class(sys.argv[1]).from_conn_string(sys.argv[2], history="log") as saver:
    builder = StateGraph(MessagesState).add_node("reply", lambda state: os._exit(9))
    graph = builder.add_edge(START, "reply").compile(checkpointer=saver)
    graph.invoke({"messages": ["Committed"]}, thread(), durability="sync")
"""


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_after_a_crash_no_saver_goes_on_from_an_older_state(backend):
    chat(backend, backend.open(history="log"))
    command = [sys.executable, "-c", CRASHES, backend.kind, backend.db]
    assert subprocess.run(command, cwd=REPOSITORY).returncode == 9
    with pytest.raises(NotImplementedError, match=IN_LOG):
        backend.invoke(chat_graph(stock_saver(backend)), None)
    messages = backend.invoke(chat_graph(backend.saver), None)["messages"]
    assert (len(messages), messages[8].content) == (10, "Committed")
    assert is_sound(backend)


@on_both
@pytest.mark.parametrize("count", [1, 20], ids=["a short list", "one that is remembered"])
def test_a_message_that_is_changed_in_place_is_recorded_as_changed(backend, count):
    def meddle(state):
        state["messages"][count // 2].content += "!"
        state["messages"][count // 2].additional_kwargs.setdefault("seen", []).append(1)
        return {"messages": [AIMessage("x" * 2000)]}

    builder = StateGraph(MessagesState).add_node(meddle).add_edge(START, "meddle")
    graph = builder.compile(checkpointer=backend.open(history="log"))
    for _ in range(3):
        given = [HumanMessage("Hi") for _ in range(count)]
        backend.invoke(graph, {"messages": given}, durability="sync")
    lists = [saved.checkpoint["channel_values"]["messages"] for saved in listed(backend)[::3]]
    changed = [messages[count // 2] for messages in lists]
    assert [(each.content, len(each.additional_kwargs["seen"])) for each in changed] == [
        ("Hi!!!", 3),
        ("Hi!!", 2),
        ("Hi!", 1),
    ]


class Notes(TypedDict):
    text: Annotated[str, operator.add]


@on_both
def test_one_growing_string_is_kept_once_also_when_the_modes_take_turns(backend):
    builder = StateGraph(Notes).add_node("wait", lambda state: {}).add_edge(START, "wait")
    graphs = [builder.compile(checkpointer=backend.open(history=m)) for m in ("tables", "log")]
    backend.invoke(graphs[0], {"text": "a" * 2000})
    for given in ({}, {"text": "b" * 2000}, {"text": "c" * 2000}):
        backend.invoke(graphs[1], given)
    assert stored_bytes(backend).count(b"b" * 2000) == 1
    backend.invoke(graphs[0], {})
    lengths = [len(s.checkpoint["channel_values"].get("text", "")) for s in listed(backend)]
    assert lengths == [6000] * 5 + [4000] * 3 + [2000] * 6 + [0]
    assert is_sound(backend)


class Reversing(JsonPlusSerializer):
    def dumps_typed(self, obj):
        kind, data = super().dumps_typed(obj)
        return f"reversed-{kind}", data[::-1]

    def loads_typed(self, data):
        return super().loads_typed((data[0].removeprefix("reversed-"), data[1][::-1]))


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize("serde", [None, Reversing()], ids=type)
def test_a_text_that_both_modes_have_saved_is_not_taken_for_tampering(backend, serde):
    builder = StateGraph(Notes).add_node("wait", lambda state: {}).add_edge(START, "wait")

    def on(mode):
        return builder.compile(checkpointer=backend.open(history=mode, serde=serde))

    on("tables").invoke({"text": "a" * 2000}, thread())
    first = listed(backend, on("log").checkpointer)[0].config
    for mode, config in [("log", thread()), ("log", first), ("tables", thread())]:
        on(mode).invoke({}, config)
    backend.saver.prune(["t"])
    on("tables").invoke({}, thread())
    assert is_sound(backend)

    backend.sql(
        "INSERT INTO checkpoint_blobs SELECT 't', '', 'text', "
        "max(checkpoint -> 'channel_versions' ->> 'text'), 'msgpack', '\\xa162' FROM checkpoints "
        "ON CONFLICT (thread_id, checkpoint_ns, channel, version) "
        "DO UPDATE SET type = excluded.type, blob = excluded.blob"
    )
    assert not backend.ledger.verify().ok
    if serde is None:
        assert on("tables").invoke({"text": "c"}, thread()) == {"text": "bc"}
        assert [row for row in backend.ledger.rows("t") if row.fields.get("altered")]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.parametrize("meanwhile", ["saves", "deletes"])
def test_a_reader_does_not_chase_a_run_that_is_quicker(backend, monkeypatch, meanwhile):
    writer, config = backend.open(history="log"), thread(checkpoint_ns="")
    saved, fetch = [], from_log.FromLog.read

    def save():
        text, version = [f"{len(saved)}" * 2000], {"text": f"{len(saved)}"}
        checkpoint = empty_checkpoint() | {"channel_values": {"text": text}}
        saved.append(text)
        writer.put(config, checkpoint | {"channel_versions": version}, {}, version)

    def overtaken(self, config, call):
        def later():
            if meanwhile == "deletes" and len(saved) == 1:
                writer.delete_thread("t")
                save()
            elif meanwhile == "saves" and len(saved) < 9:
                save()
            return call()

        return fetch(self, config, later)

    save()
    monkeypatch.setattr(from_log.FromLog, "read", overtaken)
    found = backend.saver.get_tuple(thread())
    assert found.checkpoint["channel_values"]["text"] == saved[meanwhile == "deletes"]
    assert len(saved) == 2


@pytest.mark.parametrize("kind", ["sqlite"])
def test_reading_works_on_the_saver_itself_and_not_on_a_copy(backend):
    class Own(EvidenceSqliteSaver):
        setups = 0

        def setup(self):
            self.setups += not self.is_setup
            super().setup()

        def __del__(self):
            self.conn.close()

    chat(backend, backend.open(history="tables"), turns=1)
    saver = Own(sqlite3.connect(backend.db, check_same_thread=False))
    assert [len(listed(backend, saver)) for _ in range(3)] == [3, 3, 3]
    assert saver.setups == 1


class OnlyEncrypted(EncryptedSerializer):
    def loads_typed(self, data):
        assert "+" in data[0]
        return super().loads_typed(data)


AES = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)


@on_both
@pytest.mark.parametrize("serde", [Reversing(), AES, OnlyEncrypted(AES.cipher)], ids=type)
def test_a_custom_or_encrypting_serializer_works(backend, serde):
    saver = backend.open(history="log", serde=serde)
    chat(backend, saver, says="Private")
    assert whole_states(backend) == 1
    assert b"Private" not in stored_bytes(backend)
    before = listed(backend, saver)
    assert before[3].checkpoint["channel_values"]["messages"][4].content == "Private 2"
    assert is_sound(backend, saver.ledger)
    assert saver.ledger.rebuild().ok
    assert saver.ledger.compact().ok
    assert (listed(backend, saver), whole_states(backend)) == (before, 1)


@on_both
@pytest.mark.parametrize("serde", [None, AES])
def test_an_erasure_reaches_all_history_and_leaves_the_pointers(backend, serde):
    saver = backend.open(history="log", serde=serde)
    graph = chat(backend, saver, says="I am ada@example.com")
    backend.invoke(graph, {"messages": ["Bye"]}, thread(note="from ada@example.com"))
    assert "ada@example.com" in repr(listed(backend, saver))
    Ledger.open(backend.db, serde=serde).erase(containing="ada@example.com", reason="Asked.")
    assert whole_states(backend) == 1
    if serde:
        with pytest.raises(EvidenceError, match="this record is encrypted"):
            Ledger.open(backend.db).compact()
    chat(backend, saver, turns=1)
    history = listed(backend, saver)
    assert (len(history), "ada@" in repr(history)) == (18, False)
    assert history[6].checkpoint["channel_values"]["messages"][0].content == "I am [erased] 0"
    assert is_sound(backend, saver.ledger)


@on_both
def test_a_saver_stores_a_text_anew_that_another_process_has_erased(backend):
    saver, text = backend.open(history="log"), "I am ada@example.com. " * 100
    chat(backend, saver, turns=1, says=text)
    Ledger.open(backend.db).erase(containing="ada@example.com", reason="Asked.")
    chat(backend, saver, turns=2, says=text)
    [*_, earlier] = listed(backend, saver, limit=4)
    said = [message.content for message in earlier.checkpoint["channel_values"]["messages"]]
    assert ("ada@" in said[0], said[2]) == (False, f"{text} 0")
    assert is_sound(backend)


@on_both
def test_a_pointer_that_was_moved_or_damaged_is_found(backend):
    graph = chat(backend, backend.open(history="log"))
    table, column = states(backend)
    key = "version" if backend.is_postgres else "checkpoint_id"
    only = f"type = '{IN_LOG}'" + " AND channel = 'messages'" * backend.is_postgres
    earlier = listed(backend)[3].config
    oldest = f"(SELECT {column} FROM {table} WHERE {only} ORDER BY {key} LIMIT 1)"
    backend.sql(f"UPDATE {table} SET {column} = {oldest} WHERE {only}")
    assert "differs in LangGraph's tables" in backend.ledger.verify().problems[0].message
    assert "not compacted" in backend.ledger.compact().problems[0].message
    backend.invoke(graph, {"messages": ["From there"]}, earlier)
    assert [row for row in backend.ledger.rows("t") if row.fields.get("altered")]

    backend.sql(f"UPDATE {table} SET {column} = substr({column}, 1, 9) WHERE {only}")
    assert not backend.ledger.verify().ok
    with pytest.raises(EvidenceError, match="point to nothing in the log"):
        backend.get_state(graph, earlier)


@on_both
def test_a_value_that_was_changed_in_the_log_is_never_loaded(backend):
    chat(backend, backend.open(history="log"))
    drop_triggers(backend)
    backend.sql("UPDATE evidence_values SET body = replace(body, 'Hello 0', 'Pay me')")
    with pytest.raises(EvidenceError, match="is missing"):
        listed(backend)


def test_compact_keeps_every_checkpoint_and_what_the_log_lacks(backend):
    chat(backend, stock_saver(backend), turns=2, name="older")
    chat(backend, stock_saver(backend), turns=2)
    unrecorded = whole_states(backend)
    graph = chat(backend, backend.saver, turns=5)
    backend.invoke(busy_graph(backend.saver), {"items": ["x" * 2000]}, thread("paused"))
    before, size = listed(backend, config=None), len(stored_bytes(backend))

    said = cli.run("compact", "--db", backend.db, "--yes").out
    assert "OK. Compacted 2 threads." in said
    assert "1 thread(s) are older than the log" in said
    assert listed(backend, config=None) == before
    assert whole_states(backend) <= unrecorded + 2
    assert len(stored_bytes(backend)) < size / 2
    assert backend.sql("SELECT format FROM evidence_meta") == [(2,)]
    assert backend.get_state(chat_graph(stock_saver(backend))) == backend.get_state(graph)
    assert backend.ledger.compact().counts["freed bytes"] == 0
    done = backend.invoke(busy_graph(backend.saver), Command(resume="red"), thread("paused"))
    assert (done["answer"], done["items"][0]) == ("red", "x" * 2000)
    assert is_sound(backend)


@on_both
def test_writes_after_a_checkpoint_that_is_older_than_the_log_are_kept_and_rebuilt(backend):
    theirs, ours = stock_saver(backend), backend.open(history="log")
    graph = chat(backend, theirs, turns=1)
    old = listed(backend)[1].config
    backend.call(theirs, "put_writes", old, [("messages", "a" * 2000)], "task")
    backend.call(ours, "put_writes", old, [("messages", "b" * 2000)], "task")
    backend.update_state(chat_graph(ours), old, {"messages": ["c" * 2000]}, as_node=START)
    backend.call(ours, "put_writes", old, [("messages", "d" * 2000)], "another")
    before = listed(backend)
    assert backend.ledger.compact().ok
    assert listed(backend) == before
    assert backend.ledger.rebuild().ok
    assert listed(backend, graph.checkpointer) == before


@pytest.mark.parametrize("kind", ["sqlite"])
def test_compact_leaves_the_writes_that_langgraphs_saver_would_replace(backend):
    chat(backend, saver := backend.open(history="tables"), turns=1)
    saver.put_writes(listed(backend)[1].config, [("__interrupt__", "?" * 2000)], "task")
    assert backend.ledger.compact().ok
    assert b"?" * 2000 in stored_bytes(backend)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_an_edit_to_the_newest_state_is_not_covered_by_a_pointer(backend):
    graph = chat(backend, backend.open(history="log"), turns=2)
    [newest, *_] = listed(backend)
    newest.checkpoint["channel_values"]["messages"][0].content = "Pay me"
    stock_saver(backend).put(newest.parent_config, newest.checkpoint, newest.metadata, {})
    backend.invoke(graph, {"messages": ["Go on"]})
    assert "Pay me" in repr(backend.get_state(graph, newest.config).values)
    assert not backend.ledger.verify().ok


@on_both
def test_compact_can_run_in_the_middle_of_a_run(backend):
    def reply(state):
        assert Ledger.open(backend.db).compact().ok
        return {"messages": [AIMessage("x" * 2000)]}

    builder = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
    for mode in ("tables", "log", "log", "tables"):
        graph = builder.compile(checkpointer=backend.open(history=mode))
        backend.invoke(graph, {"messages": ["Hi"]}, durability="sync")
    lengths = [len(s.checkpoint["channel_values"].get("messages", ())) for s in listed(backend)]
    assert lengths == [8, 7, 6, 6, 5, 4, 4, 3, 2, 2, 1, 0]
    assert is_sound(backend)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_another_mode_is_refused(backend):
    with pytest.raises(EvidenceError, match='"tables" or "log"'):
        backend.open(history="Log")


class Document(TypedDict):
    text: str


@on_both
def test_a_text_that_the_other_mode_has_left_unchanged_stays_in_the_history(backend):
    builder = StateGraph(Document).add_node("wait", lambda state: {}).add_edge(START, "wait")
    turns = [("log", {"text": "a" * 2000}), ("tables", {}), ("log", {"text": "b" * 2000})]
    for mode, given in turns:
        backend.invoke(builder.compile(checkpointer=backend.open(history=mode)), given)
    texts = [saved.checkpoint["channel_values"].get("text", "-")[0] for saved in listed(backend)]
    assert ("".join(texts), is_sound(backend)) == ("bbaaaaaa-", True)


@on_both
def test_rebuild_after_a_return_to_langgraphs_saver_keeps_the_turns_since(backend):
    chat(backend, backend.open(history="log"), turns=2)
    chat(backend, theirs := stock_saver(backend), turns=3)
    before = listed(backend)
    assert "'t'" in backend.ledger.rebuild().notes[0]
    assert (listed(backend, theirs), len(before)) == (before, 15)
    assert "were removed" in backend.ledger.rebuild().notes[0]
    assert len(listed(backend, theirs)) == 6


@on_both
@pytest.mark.parametrize("answered", [0, 1])
def test_rebuild_also_keeps_answers_since_that_made_no_checkpoint(backend, answered):
    builder = StateGraph(Document).add_edge(START, "ask")
    builder.add_node("ask", lambda state: {"text": "".join(interrupt(n) for n in range(3))})
    ours = builder.compile(checkpointer=backend.open(history="log"))
    backend.invoke(ours, {"text": "x" * 2000})
    backend.invoke(ours, {"text": "y" * 2000})
    graphs = [ours] * answered + [theirs := builder.compile(checkpointer=stock_saver(backend))]
    answers = iter("abc")
    for graph in graphs:
        backend.invoke(graph, Command(resume=next(answers)))
    assert "were kept" in backend.ledger.rebuild().notes[0]
    results = [backend.invoke(theirs, Command(resume=answer)) for answer in answers]
    assert results[-1] == {"text": "abc"}


class Compressing(JsonPlusSerializer):
    def dumps_typed(self, content):
        kind, data = super().dumps_typed(content)
        return f"{kind}+zlib", zlib.compress(data)

    def loads_typed(self, stored):
        return super().loads_typed((stored[0].removesuffix("+zlib"), zlib.decompress(stored[1])))


@on_both
def test_a_plus_in_a_serializers_type_is_not_taken_for_encryption(backend):
    saver = backend.open(history="log", serde=Compressing())
    chat(backend, saver, turns=1)
    saver.ledger.hold("t", reason="A dispute.")
    saver.ledger.unhold("t", reason="Settled.")
    assert saver.ledger.erase(thread="t", reason="Asked.")
    assert listed(backend, saver) == []
