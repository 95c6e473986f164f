"""A private name that the package relies on has moved. It stops, before it runs or records."""

import sys
from contextlib import suppress
from types import ModuleType, SimpleNamespace

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import base as tools
from langgraph._internal._scratchpad import PregelScratchpad
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres import base as postgres
from langgraph.checkpoint.sqlite import aio
from langgraph.graph import START, StateGraph
from langgraph.graph import state as graphs
from langgraph.prebuilt import ToolNode
from langgraph.pregel import _runner

import langgraph_evidence.replay as api
from langgraph_evidence import compat
from langgraph_evidence.contract.shape import shape_of
from tests.support.backend import thread
from tests.support.models import ScriptedModel
from tests.support.renaming import rename, rename_in_metadata, stops
from tests.support.shop import State

one_saver = pytest.mark.parametrize("kind", ["sqlite"])
both_ways = pytest.mark.parametrize("kind", ["sqlite", "async-sqlite"])


@pytest.fixture
def app(backend):
    """A model call, and then a refund that the policy allows."""
    app = SimpleNamespace(model=ScriptedModel(), paid=[])

    async def assess(state):
        with suppress(Exception):
            return {"note": (await backend.acall(app.model, "invoke", "How much?")).text}

    async def refund(state):
        app.paid.append((await backend.gate({"amount": 5})).action)

    app.graph = backend.chain(State, assess, refund)
    return app


def kinds(backend):
    return [row.kind for row in backend.ledger.rows()]


@both_ways
@pytest.mark.parametrize("only_where_used", [False, True])
def test_no_run_goes_unrecorded_without_its_runtime(backend, app, monkeypatch, only_where_used):
    with stops(rename(monkeypatch, "CONFIG_KEY_RUNTIME", only_where_used)):
        backend.invoke(app.graph, {})
    assert (app.model.seen, kinds(backend)) == ([], [])


@one_saver
def test_nothing_is_stored_under_a_name_that_the_log_would_misread(backend, app):
    for constant in compat.RUN_NAMES:
        with pytest.MonkeyPatch.context() as monkeypatch:
            name = rename(monkeypatch, constant)
            with stops(name):
                backend.invoke(app.graph, {})
            with stops(name):
                backend.update_state(app.graph, thread(), {"amount": 1})
    assert (app.model.seen, kinds(backend)) == ([], [])


@one_saver
def test_a_run_needs_the_names_of_routing_channels(backend, app, monkeypatch):
    monkeypatch.setattr(graphs, "_CHANNEL_BRANCH_TO", "goto:{}")
    compat.check_channels.cache_clear()
    with stops("branch:to:"):
        backend.invoke(app.graph, {})
    assert (app.model.seen, kinds(backend)) == ([], [])


@one_saver
def test_a_run_needs_the_channel_of_a_state_that_has_no_keys(backend, app, monkeypatch):
    monkeypatch.setattr(compat.channels, "ROOT", "__whole__")  # Older LangGraphs have no constant.
    compat.check_channels.cache_clear()
    with stops("__whole__"):
        backend.invoke(app.graph, {})
    assert (app.model.seen, kinds(backend)) == ([], [])


@both_ways
@pytest.mark.parametrize("key", ["langgraph_checkpoint_ns", "langgraph_node", "langgraph_path"])
def test_no_task_runs_that_cannot_be_placed(backend, app, monkeypatch, key):
    rename_in_metadata(monkeypatch, key)
    with stops(key):
        backend.invoke(app.graph, {})
    assert (app.model.seen, list(backend.ledger.rows())[-1].fields["ended"]) == ([], "failed")


@one_saver
@pytest.mark.parametrize("key", ["SEND", "CHECKPOINTER", "SCRATCHPAD", "REPLAY_STATE", "CALL"])
def test_a_gate_lets_nothing_through_without_its_names(backend, app, monkeypatch, key):
    with stops(rename(monkeypatch, f"CONFIG_KEY_{key}")):
        backend.invoke(app.graph, {})
    assert (app.paid, "request" in kinds(backend)) == ([], False)


@one_saver
@pytest.mark.parametrize("name", ["get_null_resume", "__pregel_call"])
def test_a_gate_lets_nothing_through_if_a_task_has_another_shape(backend, app, monkeypatch, name):
    if name == "get_null_resume":
        monkeypatch.setattr(PregelScratchpad, name, property(fset=lambda *_: None))
    else:
        monkeypatch.setattr(_runner, "partial", lambda f, *a, **k: lambda *b: f(*a, *b, **k))
    with stops(name):
        backend.invoke(app.graph, {})
    assert (app.paid, "request" in kinds(backend)) == ([], False)


@pytest.fixture
def server(monkeypatch):
    """Stands for the Agent Server's modules, whose import changes the whole process."""
    package, utils = ModuleType("langgraph_api"), ModuleType("langgraph_api.utils")
    package.__path__ = []
    user = SimpleNamespace(identity="support-lead", is_authenticated=True)
    context = SimpleNamespace(user=user)
    utils.get_auth_ctx = lambda: context
    for module in (package, utils):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return {"get_auth_ctx": utils, "user": context, "identity": user, "is_authenticated": user}


@one_saver
@pytest.mark.parametrize("name", ["get_auth_ctx", "user", "identity", "is_authenticated", "utils"])
def test_the_clients_actor_is_not_believed_in_the_servers_place(backend, app, server, name):
    config = thread(actor="someone-else")
    assert compat.actor(config["configurable"]) == "support-lead"
    if name == "utils":
        del sys.modules["langgraph_api.utils"]
    else:
        delattr(server[name], name)
    with stops(f".{name}"):
        backend.invoke(app.graph, {}, config)
    with stops(f".{name}"):
        backend.update_state(app.graph, config, {"amount": 1}, as_node="assess")
    assert (app.model.seen, kinds(backend)) == ([], [])


@pytest.fixture
def replay(backend, app, tmp_path):
    """Replays a run that was recorded while every name was in its place."""
    backend.invoke(app.graph, {"amount": 5})
    app.model.seen.clear()
    options = {"mode": "fresh_run", "same": "actions", "manifest": tmp_path / "manifest.json"}
    return lambda: backend.call(api, "replay", app.graph, "t", **options)


@one_saver
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (BaseChatModel, "_generate_with_cache"),
        (BaseChatModel, "_agenerate_with_cache"),
        (BaseChatModel, "_should_stream"),
        (tools, "_format_output"),
        (None, "__pregel_cache"),
        (None, "langgraph_checkpoint_ns"),
    ],
)
def test_a_replay_calls_no_model_without_its_names(app, replay, monkeypatch, owner, name):
    if owner:
        monkeypatch.delattr(owner, name)
    elif name == "__pregel_cache":
        rename(monkeypatch, "CONFIG_KEY_CACHE")
    else:
        rename_in_metadata(monkeypatch, name)
    with stops(name):
        replay()
    assert app.model.seen == []


@both_ways
def test_a_replay_calls_no_model_if_the_old_name_is_left_unused(backend, app, replay, monkeypatch):
    def past_the_old_name(model, name):
        """As if LangChain called the method by a new name, and kept the old one as an alias."""
        if name.endswith("generate_with_cache"):
            return getattr(BaseChatModel, name).__get__(model)
        return object.__getattribute__(model, name)

    monkeypatch.setattr(ScriptedModel, "__getattribute__", past_the_old_name)
    with stops("_generate_with_cache"):
        replay()
    assert app.model.seen == []


@pytest.mark.parametrize("kind", ["postgres"])
def test_nothing_is_pruned_without_the_stock_statements(backend, app):
    backend.invoke(app.graph, {})
    before = kinds(backend), backend.sql("SELECT count(*) FROM checkpoints")
    deltas = (
        "_refuse_delta_threads" if compat.Pruning().refuse_delta_threads else "PRUNE_COUNTERS_SQL"
    )
    for name in ("_keep_latest", "PRUNE_SNAPSHOT_SQL", "PRUNE_PARENTS_SQL", deltas):
        with pytest.MonkeyPatch.context() as monkeypatch, stops(name):
            monkeypatch.delattr(postgres, name)
            backend.saver.prune(["t"])

    def and_edits(thread, keep_latest=postgres._keep_latest):
        yield from keep_latest(thread)
        yield "UPDATE checkpoints SET metadata = '{}'", (), False

    with pytest.MonkeyPatch.context() as monkeypatch, stops("the statements of prune"):
        monkeypatch.setattr(postgres, "_keep_latest", and_edits)
        backend.saver.prune(["t"])
    assert (kinds(backend), backend.sql("SELECT count(*) FROM checkpoints")) == before


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [("postgres", PostgresSaver, "_cursor"), ("async-sqlite", aio, "_ensure_connected")],
)
def test_a_saver_does_not_start_without_the_stock_methods(backend, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with stops(name):
        backend.open(setup=True)


@pytest.mark.parametrize("name", ["builder", "waiting_edges", "func", "tools_by_name"])
def test_a_contract_does_not_guess_a_graphs_shape(monkeypatch, name):
    builder = StateGraph(State).add_node("a", lambda state: state).add_node("tools", ToolNode([]))
    graph = builder.add_edge(START, "a").compile()
    owners = {"builder": graph, "waiting_edges": builder, "func": builder.nodes["a"].runnable}
    monkeypatch.delattr(owners.get(name, ToolNode), name)
    with stops(name):
        shape_of(graph)
