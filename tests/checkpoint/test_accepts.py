"""Whatever LangGraph's saver stores, ours stores, and gives back the same."""

from importlib import import_module
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph

from tests.support.backend import thread
from tests.support.shop import State

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
HALF = "cut \ud83d"


def nested(depth, wrap):
    value = "ada@example.com"
    for _ in range(depth):
        value = wrap(value)
    return value


METADATA = {
    "deep objects": {"notes": nested(400, lambda inner: {"a": inner})},
    "deep lists": {"notes": nested(400, lambda inner: [inner])},
    "deep and long lists": {"notes": nested(150, lambda inner: [inner, *range(9)])},
    "deep beside a tag": {"$ref": nested(150, lambda inner: [inner])},
    "large numbers": {"n": [2**70, *range(9)], "m": -(2**70), "x": 1e300},
    "a large number first": {"n": [[2**70], *range(9)]},
    "nul": {"note": "a\0b"},
    "keys that are no text": {"by": {1: "a", None: "b"}},
    "an odd source and step": {"source": ["loop"], "step": "one"},
}


@pytest.fixture
def theirs(backend):
    name = "PostgresSaver" if backend.is_postgres else "SqliteSaver"
    saver = getattr(import_module(f"langgraph.checkpoint.{backend.kind}"), name)
    return backend.enter(saver.from_conn_string(backend.db))


@pytest.mark.parametrize("name", METADATA)
def test_metadata_comes_back_as_from_langgraphs_saver(backend, theirs, name, tmp_path):
    def stored(saver, id):
        saver.put(thread(id, checkpoint_ns=""), empty_checkpoint(), METADATA[name], {})
        return saver.get_tuple(thread(id)).metadata

    expected, ledger = stored(theirs, "theirs"), backend.ledger
    assert stored(backend.saver, "ours") == expected
    assert stored(backend.saver, "theirs") == expected  # This adopts what their saver wrote.
    assert ledger.verify().problems == ledger.rebuild().problems == []
    assert theirs.get_tuple(thread("ours")).metadata == expected
    assert ledger.state_at("ours")["values"] == {}
    assert ledger.export(tmp_path / "export", redact=True).problems == []
    assert ledger.erase(containing="ada@example.com", reason="Asked.")
    assert "ada@" not in str(theirs.get_tuple(thread("ours")).metadata)
    assert ledger.verify().problems == []


@pytest.mark.parametrize("key", ["actor", "reason", "app_version", "name"])
def test_half_a_character_in_who_runs_a_graph_stops_nothing(shop, backend, key):
    builder = StateGraph(State).add_node(backend.node(shop.refund_node())).add_edge(START, "refund")
    graph = builder.compile(backend.saver, name=HALF if key == "name" else None)
    # LangGraph copies a config's text into metadata, and Postgres refuses half a character there.
    text = Text() if backend.is_postgres else HALF
    config = thread() if key == "name" else thread(**{key: text})
    shop.ask(graph, 300, config)
    graph.update_state(config, {"amount": 400})
    backend.resume(graph, shop.sign(shop.pause(graph, None, config)), config)
    assert shop.paid == [400]


class Text:
    def __str__(self):
        return HALF


def test_a_transcript_is_refused_as_by_langgraphs_saver(backend):
    """If LangGraph's savers come to store transcripts, the log must record them first."""
    transcript = pytest.importorskip("langgraph.channels.transcript")

    class Chat(TypedDict):
        messages: Annotated[list, transcript.TranscriptChannel]

    async def reply(state):
        return {"messages": [("ai", "Hello.")]}

    with pytest.raises(TypeError, match="does not store transcripts"):
        backend.invoke(backend.chain(Chat, reply), {"messages": [("user", "Hi.")]})
    assert backend.ledger.verify().ok
