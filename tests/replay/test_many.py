"""Replaying all that ran in a period."""

import itertools
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

import langgraph_evidence.replay as api
from langgraph_evidence import EvidenceError, Policy, gated
from langgraph_evidence.middleware import EvidenceMiddleware
from tests.support.backend import thread
from tests.support.cli import run
from tests.support.models import ScriptedModel, calls
from tests.support.shop import limited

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

    app.assess, app.pay, app.refund = assess, pay, refund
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
    backend.invoke(
        backend.chain(TypedDict("Other", {"n": int}), other), {"n": 1}, thread("unnamed")
    )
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
    assert result.left_out == {
        "other_graph": ["named", "unnamed"],
        "erased": ["erased"],
        "idle": ["old"],
    }


@one_saver
def test_a_rule_is_tried_without_a_graph_and_nothing_does_not_pass(backend, app, replay, keys):
    assert replay().passed is False
    app.claim("a", 10), app.claim("b", 40)
    tight = Policy.from_text(keys.policy_text().replace("lte = 50", "lte = 20"))
    result = replay(None, ledger=backend.ledger, policy=tight)
    assert statuses(result) == [("a", "same"), ("b", "changed")]
    with pytest.raises(EvidenceError, match="exists already"):
        replay(manifests=".")


@pytest.fixture
def rules(keys):
    def edited(*edits, top=""):
        text = keys.policy_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        return Policy.from_text(top + text)

    return edited


TIGHT = ("lte = 50", "lte = 20")


@one_saver
def test_a_thread_is_not_left_out_because_the_graph_lost_its_node(backend, app, replay):
    builder = StateGraph(State).add_node(app.pay).add_edge(START, "pay")
    now = builder.compile(checkpointer=backend.saver)
    backend.invoke(now, {"amount": 10}, thread("short"))
    app.claim("long", 10)
    alone = StateGraph(State).add_node(app.assess).add_edge(START, "assess")
    app.claim("apart", 10, alone.compile(checkpointer=backend.saver))
    result = replay(now)
    assert statuses(result) == [("apart", "failed"), ("long", "failed"), ("short", "same")]
    assert "has no node assess" in result.outcomes[1].notes[0].detail
    assert replay(now, threads=["short"])
    assert statuses(replay(now, threads=["long", "typo"])) == [
        ("typo", "failed"),
        ("long", "failed"),
    ]


@one_saver
def test_an_agent_replays_only_threads_that_had_its_tools(backend, replay):
    ran = []

    def agent(*names, calling=None, gates=True, **options):
        def reply(messages):
            return calls((calling or messages[0].text, {"amount": 1}))

        return create_agent(
            ScriptedModel(replies=[reply, "Done."], by_turn=True),
            [tool(name, description="A tool.")(lambda amount: ran.append(1)) for name in names],
            middleware=[EvidenceMiddleware()] * gates,
            checkpointer=backend.saver,
            **options,
        )

    for name in ("notify", "refund"):
        backend.invoke(agent("notify", "refund"), {"messages": name}, thread(name))
    faq = create_agent(ScriptedModel(), [], checkpointer=backend.saver)
    backend.invoke(faq, {"messages": "Hello."}, thread("faq"))
    ran.clear()
    named = replay(agent("notify", "refund", name="desk"), models="fresh")
    assert statuses(named) == [("faq", "failed"), ("notify", "same"), ("refund", "same")]
    lost = replay(agent("notify"), models="fresh")
    assert statuses(lost) == [("faq", "failed"), ("notify", "failed"), ("refund", "failed")]
    other = replay(agent("notify", "refund", "mail", calling="mail", gates=False), models="fresh")
    assert ({one.status for one in other.outcomes}, ran) == ({"failed"}, [])


@one_saver
def test_an_entrypoint_knows_its_threads(backend, app, replay):
    pay = task(app.pay)

    @entrypoint(checkpointer=backend.saver)
    def flow(state):
        return pay(state).result()

    flow.invoke({"amount": 10}, thread("a"))
    assert replay(flow)


@pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
def test_what_follows_update_state_is_replayed(backend, app, replay, rules):
    graph = app.builder.compile(checkpointer=backend.saver, interrupt_before=["pay"])
    app.claim("edited", 5, graph)
    backend.call(graph, "update_state", thread("edited"), {"amount": 40})
    backend.invoke(graph, None, thread("edited"))
    backend.call(graph, "update_state", thread("edited"), {"complaint": "Closed."})
    assert statuses(replay(graph)) == [("edited", "empty"), ("edited", "same")]
    assert statuses(replay(graph, same=["amount"])) == [("edited", "same"), ("edited", "empty")]
    for given in (graph, None):
        result = replay(given, ledger=backend.ledger, policy=rules(TIGHT))
        assert statuses(result) == [("edited", "empty"), ("edited", "changed")]
    assert app.paid == [40]


@one_saver
def test_an_edit_at_a_waiting_gate_gives_two_stretches(backend, app, replay):
    app.claim("a", 400)
    app.graph.update_state(thread("a"), {"amount": 40}, as_node="assess")
    app.graph.invoke(None, thread("a"))
    assert (app.paid, statuses(replay())) == ([40], [("a", "same"), ("a", "same")])


@one_saver
def test_a_command_that_edits_is_replayed_from_the_next_step(backend, app, replay, rules):
    def ask(state):
        then = interrupt("How much?")
        return getattr(app, then)(state) if hasattr(app, then) else {}

    builder = StateGraph(State).add_sequence([ask, app.pay]).add_edge(START, "ask")
    graph = builder.compile(checkpointer=backend.saver)
    for name in ("nothing", "pay", "assess"):
        app.claim(name, 10, graph)
        graph.invoke(Command(resume=name, update={"amount": 40}), thread(name))
    assert replay(graph, threads=["nothing"])
    changed = replay(graph, threads=["nothing"], policy=rules(TIGHT))
    assert [one.status for one in changed.outcomes] == ["empty", "changed"]
    failed = [one for one in replay(graph).outcomes if one.status == "failed"]
    assert [one.thread for one in failed] == ["pay", "assess"]
    assert all("Command edited" in one.notes[0].detail for one in failed)


@one_saver
def test_a_request_on_an_abandoned_branch_does_not_pass(app, replay):
    app.claim("a", 10)
    [before] = [one for one in app.graph.get_state_history(thread("a")) if one.next == ("assess",)]
    app.graph.invoke(None, before.config)
    assert (app.paid, statuses(replay())) == ([10, 10], [("a", "same"), ("a", "failed")])


@one_saver
def test_an_earlier_input_is_replayed_if_it_went_on_in_the_period(backend, app, replay, let_pass):
    graph = app.builder.compile(checkpointer=backend.saver, interrupt_before=["pay"])
    app.claim("a", 10, graph)
    let_pass(days=2)
    graph.invoke(None, thread("a"))
    assert statuses(replay(graph, since=datetime.now(UTC) + timedelta(1))) == [("a", "same")]


@one_saver
@pytest.mark.filterwarnings("ignore:.*observe is on")
def test_observe_is_looked_through_and_signs_nothing(backend, app, replay, rules):
    backend.saver.policy = rules(top="observe = true\n")
    app.claim("a", 40), app.claim("b", 400)
    assert replay()
    none = ('"large-refund"\naction = "refund"', '"large-refund"\naction = "other"')
    result = replay(policy=rules(TIGHT, none, top="observe = true\n"))
    assert statuses(result) == [("a", "changed"), ("b", "changed")]
    assert "is now deny by no rule (observed only)" in result.outcomes[0].notes[0].detail
    assert statuses(replay(policy=rules())) == [("a", "same"), ("b", "failed")]


@one_saver
def test_an_erasure_is_no_change_and_its_value_is_not_shown(backend, replay, tmp_path):
    @gated
    def refund(amount, email):
        return "paid"

    def pay(state):
        refund(10, "ada@example.com")
        return {"complaint": "From ada@example.com."}

    graph = StateGraph(State).add_node(pay).add_edge(START, "pay").compile(backend.saver)
    graph.invoke({"amount": 10}, thread("a"))
    backend.ledger.erase(thread="a", containing="ada@example.com", reason="Asked.")
    for same in ("decisions", ["complaint"]):
        result = replay(graph, same=same, doubles={"refund": lambda **_: "paid"})
        assert (statuses(result), "ada@" in repr(result)) == ([("a", "failed")], False)
    alone = api.replay(graph, "a", mode="fresh_run", same="actions", manifest=tmp_path / "1.json")
    assert "ada@" not in repr(alone)
    again = StateGraph(State).add_node("moved", pay).add_edge(START, "moved").compile(backend.saver)
    moved = api.replay(again, "a", mode="fresh_run", same="actions", manifest=tmp_path / "2.json")
    assert ("is not on record" in repr(moved), "ada@" in repr(moved)) == (True, False)


@one_saver
def test_a_limit_is_known_by_its_terms_and_not_guessed(backend, app, replay, rules):
    def most(amount):
        return limited(f'{{ sum = "amount", max = {amount} }}')

    backend.saver.policy = rules(most(60))
    app.claim("within", 40), app.claim("over", 30)
    for edits, expected in (
        ([most(60), ('"small-refund"', '"little"')], ["same", "same"]),
        ([most(100)], ["same", "failed"]),
        ([most(50)], ["failed", "same"]),
        ([most(5)], ["changed", "same"]),
    ):
        assert [one.status for one in replay(policy=rules(*edits)).outcomes] == expected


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
    assert "pay [refund] action.amount was 10, and is now 15" in " ".join(changed.out.split())
    assert "2 replays in 2 threads: 1 the same, 1 changed." in changed.out
    assert "1 planned" in run(*words, "--plan", "--only", "b").out
    assert "2 planned" in run(*words, "--plan").out
    for wrong in (["b"], ["--at", "3"], ["--mode", "checkpoint_resume"], ["--models", "new"]):
        assert run(*words, *wrong).code == 2
    for wrong in ([], ["b", "--since", "1d"], ["b", "--until", "1d"], ["--since", "1d"]):
        assert run("replay", "--db", backend.db, *wrong).code == 2


@one_saver
def test_the_command_shows_its_progress_only_in_a_terminal(
    backend, app, policy_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    app.claim("a", 10), app.claim("b", 20)
    words = ["replay", "--since", "90d", "--policy", policy_file, "--db", backend.db]
    assert "Replaying" not in run(*words).err
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "2/2" in run(*words).err


@one_saver
def test_a_compared_key_that_an_edited_step_wrote_does_not_pass(backend, replay):
    builder = StateGraph(State).add_node("double", lambda state: {"amount": 2 * state["amount"]})
    graph = builder.add_edge(START, "double").compile(checkpointer=backend.saver)
    graph.invoke({"amount": 10}, thread("a"))
    assert replay(graph, same=["amount"])
    graph.invoke(Command(update={"amount": 90}, goto="double"), thread("a"))
    assert ("a", "failed") in statuses(replay(graph, same=["amount"]))


@one_saver
def test_a_graph_with_the_same_node_and_another_state_runs_nothing(backend, replay):
    def graph(schema):
        builder = StateGraph(schema).add_node("run", lambda state: ran.append(state))
        return builder.add_edge(START, "run").compile(checkpointer=backend.saver)

    ran = []
    graph(MessagesState).invoke({"messages": []}, thread("a"))
    assert (statuses(replay(graph(State))), len(ran)) == ([("a", "failed")], 1)
