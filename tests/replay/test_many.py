"""Replaying every input of a period."""

import itertools
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph

import langgraph_evidence.replay as api
from langgraph_evidence import EvidenceError, Policy, gated
from tests.support.backend import thread
from tests.support.cli import run
from tests.support.models import ScriptedModel

one_saver = pytest.mark.parametrize("kind", ["sqlite"])


class State(TypedDict, total=False):
    complaint: str
    amount: int


@pytest.fixture
def app(backend):
    """The model refunds what is claimed, unless `answers` has another reply to that."""
    app = SimpleNamespace(paid=[], prompt="Be fair.", answers={})
    model = ScriptedModel(replies=[lambda said: app.answers.get(said[-1].text, said[-1].text)])

    @gated
    def refund(amount):
        app.paid.append(amount)
        return "paid"

    def assess(state):
        reply = model.invoke([("system", app.prompt), ("user", state["complaint"])])
        return {"amount": int(reply.text)}

    def pay(state):
        if state["amount"]:
            refund(state["amount"])

    app.builder = StateGraph(State).add_sequence([assess, pay]).add_edge(START, "assess")
    app.graph = app.builder.compile(checkpointer=backend.saver)
    app.claim = lambda name, amount, graph=app.graph, **options: backend.invoke(
        graph, {"complaint": str(amount)}, thread(name), **options
    )
    return app


@pytest.fixture
def replay(backend, app, tmp_path):
    folders = (tmp_path / f"replays-{number}" for number in itertools.count())

    def call(graph=app.graph, **options):
        options = {"since": "1d", "manifests": next(folders)} | options
        return backend.call(api, "replay_many", graph, **options)

    return call


def statuses(result):
    return [(one.thread, one.status) for one in result.outcomes]


@pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
def test_each_input_is_judged_alone(backend, app, replay):
    for name, amount in (("a", 10), ("b", 20), ("a", 30), ("c", 0), ("d", 400)):
        app.claim(name, amount)
    before, steps = list(backend.ledger.rows()), []
    assert replay(progress=lambda *step: steps.append(step))
    assert steps == [(done, 5) for done in range(6)]
    app.prompt, app.answers = "Be generous.", {"20": ConnectionError("down"), "30": "35"}
    result = replay(models="fresh")
    assert not result
    assert [one.status for one in result.outcomes] == ["same", "failed", "changed", "empty", "same"]
    assert result.outcomes[1].notes[0].detail == "ConnectionError: down"
    assert result.outcomes[2].notes == [
        ("action", "pay [refund]", "action.amount was 30, and is now 35")
    ]
    assert (app.paid, list(backend.ledger.rows())) == ([10, 20, 30], before)


@one_saver
def test_an_action_that_comes_or_goes_is_a_change(app, replay):
    app.claim("a", 10), app.claim("b", 0)
    app.answers = {"10": "0", "0": "10"}
    for same in ("decisions", ["amount"]):
        result = replay(models="fresh", same=same, doubles={"refund": lambda amount: "paid"})
        assert statuses(result) == [("a", "changed"), ("b", "changed")]


@one_saver
def test_what_cannot_be_replayed_is_counted(backend, app, replay, let_pass):
    async def other(state):
        return {}

    app.claim("old", 10)
    let_pass(days=2)
    app.claim("named", 10, app.builder.compile(checkpointer=backend.saver, name="returns"))
    app.claim("unnamed", 10, backend.chain(State, other))
    app.claim("unsaved", 10, durability="exit")
    for name in ("erased", "damaged", "fine"):
        app.claim(name, 10)
    backend.ledger.erase(thread="erased", reason="Asked.")
    backend.ledger.hold("old", reason="Disputed.")
    for (name,) in backend.sql("SELECT name FROM sqlite_master WHERE type = 'trigger'"):
        backend.sql(f"DROP TRIGGER {name}")
    backend.sql("UPDATE evidence_rows SET body = '{' WHERE thread_id = 'damaged' AND seq = 1")
    result = replay(since=datetime.now(UTC) + timedelta(1))
    assert statuses(result) == [("damaged", "failed"), ("unsaved", "failed"), ("fine", "same")]
    assert result.left_out == {"other_graph": 2, "erased": 1, "no_input": 1}


@one_saver
def test_a_rule_is_tried_without_a_graph_and_nothing_does_not_pass(backend, app, replay, keys):
    assert replay().passed is False
    app.claim("a", 10), app.claim("b", 40)
    tight = Policy.from_text(keys.policy_text().replace("lte = 50", "lte = 20"))
    result = replay(None, ledger=backend.ledger, policy=tight)
    assert statuses(result) == [("a", "same"), ("b", "changed")]
    with pytest.raises(EvidenceError, match="exists already"):
        replay(manifests=".")


@one_saver
def test_the_command(backend, app, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "desk", app)
    app.claim("a\x1b[2J", 10), app.claim("b", 20)
    words = ["replay", "--since", "90d", "desk:graph", "--db", backend.db]
    assert run(*words, "--async", "--manifest", "first").code == 0
    assert sorted(path.name for path in (tmp_path / "first").iterdir()) == ["1.json", "2.json"]
    app.prompt, app.answers = "Be generous.", {"10": "15"}
    stopped = run(*words, "--json")
    assert (stopped.code, "--models fresh" in stopped.err) == (1, True)
    assert [one["status"] for one in stopped.json["outcomes"]] == ["failed", "failed"]
    changed = run(*words, "--models", "fresh")
    assert (changed.code, "a\\u001b[2J" in changed.out) == (1, True)
    assert "2 inputs in 2 threads: 1 the same, 1 changed." in changed.out
    assert "2 planned" in run(*words, "--plan").out
    for wrong in (["b"], ["--at", "3"], ["--mode", "checkpoint_resume"], ["--models", "new"]):
        assert run(*words, *wrong).code == 2
    for wrong in ([], ["b", "--since", "1d"], ["b", "--until", "1d"], ["--since", "1d"]):
        assert run("replay", "--db", backend.db, *wrong).code == 2
