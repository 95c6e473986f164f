import json
import operator
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.config import get_store
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, Send, interrupt

import langgraph_evidence.replay as api
from langgraph_evidence import (
    EvidenceError,
    NotApproved,
    Policy,
    gated,
    gated_interrupt,
    record_model_call,
    sign,
)
from langgraph_evidence.middleware import EvidenceMiddleware
from tests.support import remainders
from tests.support.backend import payloads, thread
from tests.support.cli import run
from tests.support.models import ScriptedModel, calls

one_saver = pytest.mark.parametrize("kind", ["sqlite"])
both_ways = pytest.mark.parametrize("kind", ["sqlite", "async-sqlite"])


class State(TypedDict, total=False):
    complaint: str
    amount: int
    status: str
    notes: Annotated[list, operator.add]


@pytest.fixture
def replay(backend, tmp_path):
    def call(graph, **options):
        manifest = tmp_path / f"manifest-{len(list(tmp_path.iterdir()))}.json"
        options = {"mode": "fresh_run", "same": "decisions", "manifest": manifest} | options
        return backend.call(api, "replay", graph, "t", **options)

    return call


def kinds(findings):
    return [finding.kind for finding in findings]


def chain(saver, *nodes, **options):
    builder = StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0].__name__)
    return builder.compile(checkpointer=saver, **options)


def desk(backend, keys, amount=400, verdict="approve", saver=None):
    """A recorded refund. `app.prompt` and `app.model` can be changed afterwards."""
    app = SimpleNamespace(paid=[], prompt="Be fair.", model=ScriptedModel(replies=[str(amount)]))

    @gated(name="refund")
    @backend.node
    async def send(amount):
        app.paid.append(amount)
        return f"paid {amount}"

    async def assess(state):
        prompt = [("system", app.prompt), ("user", state["complaint"])]
        return {"amount": int((await backend.acall(app.model, "invoke", prompt)).text)}

    async def pay(state):
        try:
            return {"status": await backend.result(send(state["amount"]))}
        except NotApproved as refusal:
            return {"status": str(refusal)}

    app.graph = backend.chain(State, assess, pay, saver=saver)
    for payload in payloads(backend.invoke(app.graph, {"complaint": "It broke."})):
        if verdict:
            backend.resume(app.graph, sign(payload, keys.lead, verdict=verdict, reason="Seen."))
    return app


def row_of(backend, **fields):
    rows = backend.ledger.rows("t")
    return [row.seq for row in rows if fields.items() <= row.fields.items()][-1]


def test_an_unchanged_graph_passes_and_touches_nothing(backend, keys, replay):
    app = desk(backend, keys)
    before = list(backend.ledger.rows())
    fresh = replay(app.graph)
    resumed = replay(
        app.graph, mode="checkpoint_resume", at=row_of(backend, next=["pay"]), same=["status"]
    )
    assert (fresh.passed, fresh.discrepancies) == (resumed.passed, resumed.discrepancies)
    assert (fresh.passed, fresh.discrepancies) == (True, [])
    assert kinds(fresh.restored) == ["input", "model", "verdict", "result"]
    assert kinds(resumed.restored) == ["state", "verdict", "result"]
    assert [one.place for one in fresh.ran] == ["assess", "pay", "pay [refund]"]
    assert [one.place for one in resumed.ran] == ["pay", "pay [refund]"]
    assert (app.paid, len(app.model.seen)) == ([400], 1)
    assert list(backend.ledger.rows()) == before
    assert backend.ledger.verify().ok


@both_ways
def test_a_changed_prompt_is_caught_and_not_served_the_old_reply(backend, keys, replay):
    app = desk(backend, keys)
    app.prompt = "Be generous."
    result = replay(app.graph)
    assert not result
    changed = 'system[0].content was "Be fair.", and is now "Be generous."'
    assert result.discrepancies[0] == ("prompt", "assess", changed)
    assert (kinds(result.restored), len(app.model.seen)) == (["input"], 1)

    harmless = replay(app.graph, models="fresh")
    assert (harmless.passed, kinds(harmless.discrepancies)) == (True, ["prompt"])
    assert "model" in kinds(harmless.ran)
    app.model.replies = ["900"]
    result = replay(app.graph, models="fresh", doubles={"refund": lambda amount: "paid"})
    assert not result
    assert "action.amount was 400, and is now 900" in str(result.discrepancies)
    assert (app.paid, "verdict" in kinds(result.restored)) == ([400], False)


@one_saver
def test_another_temperature_is_another_prompt(backend, keys, replay):
    app = desk(backend, keys)
    app.model.temperature = 1.0
    assert "params.temperature was 0.0" in replay(app.graph).discrepancies[0].detail


@one_saver
@pytest.mark.parametrize("mode", ["inspect", "fresh_run"])
def test_a_changed_rule_is_caught(backend, keys, replay, mode):
    app = desk(backend, keys, amount=40)

    def limit(to):
        return Policy.from_text(keys.policy_text().replace("lte = 50", f"lte = {to}"))

    tighter = replay(app.graph, mode=mode, policy=limit(20))
    assert not tighter
    assert tighter.discrepancies[0].detail == (
        'was act by rule "small-refund", and is now halt for 1 of ["finance"] '
        'by rule "large-refund"'
    )
    looser = replay(app.graph, mode=mode, policy=limit(60))
    assert (looser.passed, kinds(looser.discrepancies)) == (True, ["rule"])
    assert app.paid == [40]


@one_saver
def test_a_rejection_is_restored_and_a_rule_that_would_skip_it_fails(backend, keys, replay):
    app = desk(backend, keys, verdict="reject")
    assert replay(app.graph, same=["status"])
    loose = Policy.from_text(keys.policy_text().replace("lte = 50", "lte = 500"))
    result = replay(app.graph, same="actions", policy=loose, doubles={"refund": lambda amount: "x"})
    assert not result
    assert "did not run, and would run now" in str(result.discrepancies)
    assert ("double" in kinds(result.ran), app.paid) == (True, [])


@one_saver
def test_a_request_that_waits_is_left_waiting(backend, keys, replay):
    app = desk(backend, keys, verdict=None)
    waiting = backend.ledger.pending()
    result = replay(app.graph)
    assert (result.passed, result.discrepancies, app.paid) == (True, [], [])
    assert backend.ledger.pending() == waiting


@one_saver
def test_a_bare_gate_approves_nothing_even_if_its_pause_is_caught(backend, replay):
    paid, amount = [], [20]

    def refund(state):
        try:
            paid.append(gated_interrupt({"amount": amount[0]}).action)
        except Exception:
            return {"status": "caught"}
        return {"status": "paid"}

    graph = chain(backend.saver, refund)
    graph.invoke({"complaint": "x"}, thread())
    assert "a bare gate approves nothing" in replay(graph, same="actions").summary
    assert replay(graph, same="actions")
    amount[0] = 30
    assert not replay(graph, same="actions")
    assert paid == [{"amount": 20}]


@both_ways
def test_no_tool_of_an_agent_runs(backend, keys, replay):
    ran = []

    @tool
    def refund(amount: int) -> str:
        """Refund."""
        ran.append(amount)
        return "paid"

    @tool
    @gated
    def notify(text: str) -> str:
        """Notify."""
        ran.append(text)
        return "sent"

    script = [calls(("refund", {"amount": 400}), ("notify", {"text": "hi"})), "Done."]
    model = ScriptedModel(replies=script, by_turn=True)
    graph = create_agent(
        model, [refund, notify], middleware=[EvidenceMiddleware()], checkpointer=backend.saver
    )
    [payload] = payloads(backend.invoke(graph, {"messages": ["Help."]}))
    backend.resume(graph, sign(payload, keys.lead, reason="Fine."))
    result = replay(graph, same=["messages"])
    assert (result.passed, result.discrepancies, len(model.seen)) == (True, [], 2)
    doubled = replay(graph, models="fresh", doubles={"refund": lambda amount: "paid"})
    assert (doubled.passed, doubled.discrepancies) == (True, [])
    assert ran == ["hi", 400]


@one_saver
def test_threads_subgraphs_and_other_graphs_cannot_act_and_a_live_run_can(backend, replay):
    paid, during = [], []

    @gated
    def refund(amount):
        paid.append(amount)
        return amount

    def inner(state, config):
        step = RunnableLambda(refund)
        with ThreadPoolExecutor() as pool:
            amount = pool.submit(step.invoke, state["amount"], config).result()
        return {"notes": [amount, *(attempt() for attempt in during)]}

    builder = StateGraph(State).add_node("sub", chain(None, inner))
    builder.add_conditional_edges(START, lambda _: [Send("sub", {"amount": 10})])
    graph = builder.compile(checkpointer=backend.saver)
    graph.invoke({"notes": []}, thread())

    def other(state):
        return {"amount": refund(30)}

    live = chain(backend.saver, other)

    def beside():
        worker = threading.Thread(target=live.invoke, args=[{}, thread("live")])
        worker.start()
        worker.join()

    during[:] = [beside]
    assert replay(graph)
    assert paid == [10, 30]
    during[:] = [lambda: ThreadPoolExecutor().submit(refund, 20).result()]
    assert "only inside a running graph" in str(replay(graph).discrepancies)
    during[:] = [lambda: live.invoke({}, thread("inside"))]
    assert not replay(graph)
    assert paid == [10, 30]
    assert {row.thread for row in backend.ledger.rows()} == {"t", "live"}


@one_saver
def test_a_stream_is_restored_and_an_unrecorded_call_reaches_no_model(backend, replay):
    model, more = ScriptedModel(replies=["one two", "three"]), []

    def write(state):
        for call in more:
            call()
        return {"status": "".join(chunk.text for chunk in model.stream("Count."))}

    graph = chain(backend.saver, write)
    graph.invoke({}, thread())
    assert replay(graph, same=["status"])
    for call in (
        lambda: model.invoke("New.", {"callbacks": []}),
        lambda: list(model.stream_events("Count.", version="v3")),
    ):
        more[:] = [call]
        assert "stop" in kinds(replay(graph, same=["status"]).discrepancies)
    assert len(model.seen) == 1


@one_saver
def test_answers_are_given_again_to_the_same_question_only(backend, replay):
    model, question = ScriptedModel(replies=["a", "b", "c"]), ["Colour?"]

    def ask(state):
        said = model.invoke("Pick.").text
        return {"status": f"{said} {interrupt(question[0])} {interrupt('Size?')}"}

    def close(state):
        return {"notes": [state["status"]]}

    graph = chain(backend.saver, ask, close, interrupt_before=["close"])
    for given in ({}, Command(resume="red"), Command(resume="large"), None):
        graph.invoke(given, thread())
    result = replay(graph, same=["notes"])
    assert (result.passed, result.discrepancies) == (True, [])
    assert kinds(result.restored) == ["input", "model", "answer", "answer"]
    question[0] = "Delete everything?"
    result = replay(graph, same=["notes"])
    assert (result.passed, "answer" in kinds(result.restored)) == (False, False)


@one_saver
def test_a_replay_ends_at_a_manual_edit_and_can_start_after_it(backend, keys, replay):
    app = desk(backend, keys, verdict=None)
    app.graph.update_state(thread(), {"amount": 300})
    [payload] = payloads(app.graph.invoke(None, thread()))
    backend.resume(app.graph, sign(payload, keys.lead, reason="Less."))
    edit = row_of(backend, source="update")
    before = replay(app.graph)
    assert (before.passed, before.discrepancies) == (True, [])
    assert f"a manual edit at row {edit}" in before.manifest["until"]["why"]
    after = replay(app.graph, mode="checkpoint_resume", at=edit, same=["status"])
    assert (after.passed, after.discrepancies, app.paid) == (True, [], [300])


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_one_turn_of_several_is_replayed_on_what_came_before(backend, replay):
    class Talk(TypedDict):
        said: Annotated[list, DeltaChannel(lambda old, new: [*old, *(x for n in new for x in n)])]

    builder = StateGraph(Talk).add_node("count", lambda state: {"said": [len(state["said"])]})
    graph = builder.add_edge(START, "count").compile(checkpointer=backend.saver)
    graph.invoke({"said": ["a"]}, thread())
    first = row_of(backend, kind="end")
    graph.invoke({"said": ["b"]}, thread())
    for at, said in ((None, "b"), (first, "a")):
        result = replay(graph, same=["said"], at=at)
        assert (result.passed, result.discrepancies) == (True, [])
        assert result.manifest["input"] == {"said": [said]}


@one_saver
def test_a_fork_is_held_against_its_own_branch(backend, keys, replay):
    app = desk(backend, keys, amount=40)
    first, app.model.replies = row_of(backend, kind="end"), ["30"]
    app.graph.invoke(None, backend.ledger.state_at("t", row_of(backend, next=["assess"]))["config"])
    for at, amount in ((None, 30), (first, 40)):
        result = replay(app.graph, at=at)
        assert (result.passed, result.discrepancies) == (True, [])
        assert str(amount) in result.ran[-1].detail


@one_saver
def test_a_subgraph_that_keeps_its_state_has_it_as_it_was(backend, replay):
    class Visits(TypedDict):
        amount: int
        seen: Annotated[list, operator.add]

    def count(state):
        return {"seen": [1], "amount": len(state["seen"])}

    inner = StateGraph(Visits).add_node(count).add_edge(START, "count").compile(checkpointer=True)
    builder = StateGraph(State).add_node("sub", inner).add_edge(START, "sub")
    graph = builder.compile(checkpointer=backend.saver)
    assert [graph.invoke({"amount": 9}, thread())["amount"] for _ in range(3)] == [0, 1, 2]
    at = row_of(backend, next=["sub"])
    for mode in ("fresh_run", "checkpoint_resume"):
        result = replay(graph, mode=mode, at=at, same=["amount"])
        assert (result.passed, result.discrepancies) == (True, [])


@one_saver
def test_the_functional_api(backend, replay):
    paid = []

    @task
    @gated
    def refund(amount):
        paid.append(amount)
        return "paid"

    @entrypoint(checkpointer=backend.saver)
    def flow(amount):
        return refund(amount).result()

    flow.invoke(20, thread())
    result = replay(flow, same=["__end__"])
    assert (result.passed, result.discrepancies, paid) == (True, [], [20])


@one_saver
def test_the_manifest_comes_first_and_store_and_caches_stay_as_they_are(backend, replay, tmp_path):
    store, cache, path, seen = InMemoryStore(), InMemoryCache(), tmp_path / "m.json", []

    def remember(state):
        seen.append(path.exists())
        get_store().put(("n",), "visits", {"n": len(seen)})
        return {"amount": get_store().get(("n",), "visits").value["n"]}

    inner = StateGraph(State).add_node(remember, cache_policy=CachePolicy())
    inner = inner.add_edge(START, "remember").compile(cache=cache, store=store)
    outer = StateGraph(State).add_node("sub", inner).add_edge(START, "sub")
    graph = outer.compile(checkpointer=backend.saver, store=store)
    graph.invoke({"complaint": "x"}, thread(app_version="1.0"))
    assert replay(graph, plan=True).passed is None
    result = replay(graph, same=["amount"], manifest=path)
    assert (seen, store.get(("n",), "visits").value) == ([False, True], {"n": 1})
    assert result.discrepancies == [("value", "amount", "amount was 1, and is now 2")]
    assert json.loads(path.read_text()) == result.manifest
    assert result.manifest["application"] == {"then": ["1.0"], "now": "unknown"}
    with pytest.raises(EvidenceError, match="exists already"):
        replay(graph, manifest=path)
    assert len(seen) == 2


@one_saver
def test_nothing_to_compare_does_not_pass(backend, replay):
    def note(state):
        return {"status": "noted"}

    graph = chain(backend.saver, note)
    graph.invoke({"complaint": "x"}, thread())
    assert replay(graph, same=["status"])
    for same in ("decisions", "actions", ["amount"], ["complaint"]):
        assert replay(graph, same=same).passed is False
    end = row_of(backend, kind="end")
    assert replay(graph, mode="checkpoint_resume", at=end, same=["status"]).passed is False
    for same in (None, [], "status"):
        with pytest.raises(EvidenceError, match="choose beforehand"):
            replay(graph, same=same)


@one_saver
def test_an_erased_input_is_named_and_nothing_runs(backend, keys, replay):
    app = desk(backend, keys, amount=40)
    backend.ledger.erase(thread="t", containing="It broke.", reason="Asked.")
    result = replay(app.graph)
    assert (result.passed, result.ran) == (False, [])
    assert result.discrepancies[0].place == result.manifest["erased"][0] == "input.complaint"
    backend.ledger.erase(thread="t", reason="Asked.")
    with pytest.raises(EvidenceError, match="was erased"):
        replay(app.graph)


@one_saver
def test_unproven_input_is_not_restored_though_it_does_not_say_erased(backend, keys, replay):
    def forge(body):
        if '"__input__":{}' not in body:
            return body
        return body.replace("It broke.", "It is fine.").replace("__input__", "[erased]")

    app = desk(backend, keys, amount=40)
    remainders.replace(backend.ledger, forge)
    result = replay(app.graph, same="actions")
    assert (result.passed, result.ran, result.restored) == (False, [], [])
    assert "input.complaint" in result.manifest["erased"]


@one_saver
def test_an_encrypted_record(backend, keys, policy, replay):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    app = desk(backend, keys, saver=backend.open(policy, serde=serde))
    assert replay(app.graph, same=["status"])


@one_saver
@pytest.mark.parametrize("durability", ["exit"])
def test_a_run_that_saved_only_its_end_is_resumed_from_there(backend, keys, replay):
    app = desk(backend, keys)
    with pytest.raises(EvidenceError, match="not on record"):
        replay(app.graph)
    result = replay(app.graph, mode="checkpoint_resume", at=row_of(backend, next=["pay"]))
    assert (result.passed, result.discrepancies) == (True, [])


@one_saver
def test_a_model_outside_langchain_needs_fresh_models(backend, replay):
    def ask(state):
        record_model_call(model="sdk", messages=["Hi."], reply="Hello.")
        return {"status": "asked"}

    graph = chain(backend.saver, ask)
    graph.invoke({}, thread())
    with pytest.raises(EvidenceError, match="outside LangChain"):
        replay(graph, same=["status"])
    assert replay(graph, same=["status"], models="fresh")


@one_saver
def test_the_command(backend, keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "desk", app := desk(backend, keys))
    words = ["replay", "t", "desk:graph", "--db", backend.db, "--mode", "fresh_run"]
    assert run(*words, "--key", "status", "--async", "--json").json["passed"] is True
    app.prompt = "Be \x1b[2Jgenerous."
    failed = run(*words, "--same", "decisions")
    assert (failed.code, 'is now "Be \\u001b[2Jgenerous."' in failed.out) == (1, True)
    assert run(*words, "--same", "decisions", "--plan").code == 0
    assert "refund" in run("replay", "t", "--db", backend.db).out
    assert run(*words).code == 2
    assert len(list(tmp_path.glob("replay-*.json"))) == 4
