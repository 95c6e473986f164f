"""A thread goes on as whom it asked, and in the graph that asked."""

import warnings
from dataclasses import dataclass
from uuid import UUID

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.config import get_config
from langgraph.graph import StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import Command, interrupt

import langgraph_evidence as evidence
from langgraph_evidence import EvidenceError, GateError, ReceiptRefused, gated
from langgraph_evidence.worker import Worker
from tests.support.backend import payloads, thread
from tests.support.matrix import one_case_on_other_savers
from tests.support.models import ScriptedModel, calls
from tests.support.shop import EXPIRING, State, fail_once, request_id

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])


@dataclass
class Customer:
    tenant: str


def booking(shop, saver=None):
    async def refund(state):
        if await shop.backend.gate({"amount": state["amount"]}):
            given = get_config()["configurable"]
            context = get_runtime().context
            shop.effects.add(
                "for", [given.get("user"), given.get("actor"), context and context.tenant]
            )

    return shop.backend.chain(State, refund, saver=saver)


def test_each_thread_goes_on_with_its_own_keys_but_not_its_actor(shop, backend):
    graph = booking(shop)
    for user in ("ada", "bo"):
        shop.ledger.submit(
            shop.sign(shop.ask(graph, config=thread(user, user=user, actor="clerk")))
        )
    backend.call(evidence, "resume_ready", graph, {"configurable": {"user": "ada"}})
    assert sorted(shop.effects.of("for")) == [["ada", None, None], ["bo", None, None]]


def test_the_keys_outlast_an_edit(shop, backend):
    graph = booking(shop)
    shop.ask(graph, config=thread(user="ada"))
    shop.edit(graph, {"note": "seen"}, as_node="__start__")
    shop.approve(graph, shop.pause(graph, None))
    assert shop.effects.of("for") == [["ada", None, None]]


def test_the_keys_outlast_a_run_that_asks_again_and_brings_none(shop, let_pass):
    shop.change_policy(EXPIRING)
    first = shop.ask(graph := booking(shop), config=thread(user="ada", actor="clerk"))
    let_pass(hours=2)
    again = shop.pause(graph, None)
    assert request_id(again) != request_id(first)
    shop.approve(graph, again)
    assert shop.effects.of("for") == [["ada", None, None]]


@pytest.mark.parametrize("user", ["bo", UUID(int=7)])
def test_the_keys_are_those_of_the_run_that_asked_and_not_of_its_checkpoint(shop, backend, user):
    async def refund(state):
        interrupt("Sure?")
        if await backend.gate({"amount": 400}):
            seen.append(get_config()["configurable"]["user"])

    graph, seen = backend.chain(State, refund), []
    backend.invoke(graph, {"amount": 400}, thread(user="ada"))
    config = thread(user=user) | {"metadata": {"user": "a label"}}
    shop.approve(graph, shop.pause(graph, Command(resume="yes"), config))
    assert seen == [user]


def test_a_key_that_looks_like_a_librarys_own_is_restored(shop, backend):
    async def refund(state):
        if await backend.gate({"amount": 400}):
            seen.extend(map(get_config()["configurable"].get, ("source", "step", "lc_number")))

    graph, seen = backend.chain(State, refund), []
    asked = shop.ask(graph, config=thread(source="web", lc_number=7, _large=2**70))
    with warnings.catch_warnings(action="ignore"):
        shop.approve(graph, asked)
    assert seen == ["web", None, 7]


def test_a_key_that_cannot_be_restored_is_named(shop, backend):
    payload = shop.ask(graph := booking(shop), config=thread(user="ada-lovelace", bank=object()))
    shop.ledger.erase(thread="t", containing="ada-lovelace", reason="Asked to.")
    with pytest.warns(RuntimeWarning, match="'bank' in its config and 'user' in its config"):
        shop.approve(graph, payload)


def test_options_for_supplies_a_context_and_its_absence_warns(shop, backend):
    graph = booking(shop, backend.open(backend.policy, scope=("tenant",)))
    [payload] = payloads(backend.invoke(graph, {"amount": 400}, context=Customer("acme")))
    assert payload["scope"] == payload["request"]["scope"] == {"tenant": "acme"}
    receipt = shop.sign(payload)
    with pytest.warns(RuntimeWarning, match="had a context"):
        assert shop.refused(graph, receipt).code == "wrong_scope"
    with warnings.catch_warnings(action="error"):
        backend.resume(graph, receipt, options_for=lambda p: {"context": Customer(**p["scope"])})
    assert shop.effects.of("for") == [[None, None, "acme"]]


@pytest.mark.parametrize("through", ["resume_ready", "worker"])
def test_options_for_gives_each_thread_its_own_config_and_context(shop, backend, through):
    def options_for(payload):
        name = payload["request"]["thread"]
        return {"config": {"configurable": {"user": f"of {name}"}}, "context": Customer(name)}

    graph = booking(shop)
    for name in ("acme", "bolt"):
        shop.ledger.submit(shop.sign(shop.ask(graph, config=thread(name, user="ada"))))
    if through == "worker":
        backend.call(Worker(graph, options_for=options_for), "run_once")
    else:
        backend.call(evidence, "resume_ready", graph, options_for=options_for)
    assert sorted(shop.effects.of("for")) == [["of acme", None, "acme"], ["of bolt", None, "bolt"]]


def test_resume_ready_gives_every_thread_its_turn_before_it_raises(shop, backend):
    graph = shop.refund_graph(fail_once())
    for name in "abc":
        shop.ledger.submit(shop.sign(shop.ask(graph, config=thread(name))))
    with pytest.raises(ConnectionError, match="While resuming thread"):
        backend.resume_ready(graph)
    assert (shop.effects.of("confirmed"), shop.ledger.ready()) == (["paid", "paid"], [])


@pytest.mark.parametrize("other", [{"user": "bo"}, {"user": "7"}, {}])
@one_case_on_other_savers
def test_a_resume_in_another_scope_is_refused_and_spoils_nothing(shop, backend, tmp_path, other):
    graph = booking(shop, backend.open(backend.policy, scope=("user",)))
    receipt = shop.sign(shop.ask(graph, config=thread(user=7)))
    with pytest.raises(ReceiptRefused, match="wrong_scope"):
        backend.invoke(graph, Command(resume=receipt), thread(**other))
    assert (shop.effects.of("for"), len(shop.ledger.ready())) == ([], 1)
    backend.resume_ready(graph)
    assert shop.effects.of("for") == [[7, None, None]]
    assert shop.ledger.export(tmp_path / "export").ok


def test_a_signature_covers_the_scope(shop, backend):
    graph = booking(shop, backend.open(backend.policy, scope=("user",)))
    payload = shop.ask(graph, config=thread(user=UUID(int=1)))
    payload["request"]["scope"]["user"] = "bo"
    with pytest.raises(EvidenceError, match="digest"):
        shop.sign(payload)


def test_a_request_from_before_the_scope_is_asked_again(shop, backend):
    receipt = shop.sign(shop.ask(booking(shop), config=thread(user="ada")))
    graph = booking(shop, backend.open(backend.policy, scope=("user",)))
    assert shop.refused(graph, receipt).code == "action_changed"
    assert shop.waiting()["scope"] == {"user": "ada"}


@pytest.mark.parametrize(
    ("given", "said"),
    [({}, "has none"), ({"user": ["a"]}, "must be an id"), ({"email": "a@b.c"}, "personal")],
)
def test_a_scope_that_cannot_be_signed_stops_the_action(shop, backend, given, said):
    graph = booking(shop, backend.open(backend.policy, scope=tuple(given or ["user"])))
    with pytest.raises(GateError, match=said):
        backend.invoke(graph, {"amount": 1}, thread(**given))
    assert not shop.effects.of("for")


def agent(shop, *others, prompt="Help.", **options):
    """An agent with the gated tool `pay`, and tools of these names."""

    @tool
    @gated
    def pay(amount: int) -> str:
        """Pay."""
        shop.effects.add("paid by", [prompt, *others])
        return "paid"

    tools = [pay, *(tool(name, description="Look.")(lambda: "") for name in others)]
    model = ScriptedModel(replies=[calls(("pay", {"amount": 400})), "Done."], by_turn=True)
    saver = shop.backend.saver
    return create_agent(model, tools, system_prompt=prompt, checkpointer=saver, **options)


def signed(shop, graph, name="t"):
    payload = shop.pause(graph, {"messages": ["Pay."]}, thread(name))
    shop.ledger.submit(shop.sign(payload))
    return payload


def work(shop, *graphs):
    return sorted(shop.backend.call(Worker(*graphs), "run_once"))


@pytest.mark.parametrize("other", [{"others": ["book"]}, {"prompt": "Sell."}, {"name": "sales"}])
@one_case_on_other_savers
def test_an_agent_leaves_the_thread_of_another_alone(shop, backend, other):
    other = dict(other)
    ours, theirs = agent(shop, "find"), agent(shop, *other.pop("others", ["find"]), **other)
    signed(shop, ours, "ours"), signed(shop, theirs, "theirs")
    assert work(shop, ours) == ["ours"]
    assert backend.resume_ready(ours) == {}
    assert work(shop, ours, theirs) == ["theirs"]
    assert (len(shop.effects.of("paid by")), shop.ledger.attention()) == (2, [])


@pytest.mark.parametrize("name", [None, "desk"])
def test_a_thread_goes_on_after_an_ordinary_deploy(shop, name):
    signed(shop, agent(shop, "find", name=name))
    assert work(shop, agent(shop, "find", "book", prompt="Be kind.", name=name)) == ["t"]
    assert shop.effects.of("paid by") == [["Be kind.", "find", "book"]]


@pytest.mark.parametrize("now", [{}, {"name": "desk"}])
@one_case_on_other_savers
def test_a_graph_may_lose_another_tool_or_get_a_name(shop, now):
    signed(shop, agent(shop, "find"))
    assert work(shop, agent(shop, *["find"] * bool(now), **now)) == ["t"]


@pytest.mark.parametrize("deployed", [{"others": ["seek"]}, {"prompt": "Be kind.", "name": "ours"}])
def test_a_deploy_does_not_hand_a_thread_to_a_similar_agent(shop, deployed):
    signed(shop, agent(shop, "find"))
    options = dict(deployed)
    changed = agent(shop, *options.pop("others", ["find"]), **options)
    assert work(shop, changed, agent(shop, "find", "book", prompt="Sell.")) == []
    assert [item["why"] for item in shop.ledger.attention()] == ["stranded"]
    assert shop.effects.of("paid by") == []


def test_a_graph_that_is_named_beside_a_similar_one_keeps_its_requests(shop):
    signed(shop, agent(shop, "find"), "first"), signed(shop, agent(shop, "find"), "second")
    similar = agent(shop, "find", "book", prompt="Sell.")
    assert work(shop, agent(shop, "find", name="ours"), agent(shop, "find")) == []
    assert work(shop, agent(shop, "find", name="ours"), similar) == ["first", "second"]
    assert shop.effects.of("paid by") == [["Help.", "find"]] * 2


def test_a_rollback_does_not_hand_a_thread_to_a_similar_agent(shop):
    shop.pause(old := agent(shop, "find"), {"messages": ["Pay."]}, thread("earlier"))
    signed(shop, agent(shop, "find", prompt="Be kind."))
    assert work(shop, old, agent(shop, "find", "book", prompt="Sell.")) == []
    assert [item["why"] for item in shop.ledger.attention()] == ["stranded"]


def test_twins_run_nothing_and_the_advice_works(shop, backend):
    one, twin = agent(shop), agent(shop)
    payload = signed(shop, one)
    assert work(shop, one, twin) == work(shop, one, twin) == []
    [item] = shop.ledger.attention()
    assert (item["request"], item["why"], len(shop.rows("refused"))) == (
        request_id(payload),
        "stranded",
        1,
    )
    assert "invoke(None, config)" in item["message"]
    backend.invoke(one, None)
    assert (len(shop.effects.of("paid by")), shop.ledger.attention()) == (1, [])


@pytest.mark.parametrize("nested", [False, True])
def test_a_renamed_node_strands_its_request_until_the_name_is_back(shop, backend, nested):
    def build(first, *spare):
        builder = StateGraph(State).set_entry_point(first)
        for name in (first, *spare):
            builder.add_node(name, backend.node(shop.refund_node(name="refund")))
        if nested:
            builder = StateGraph(State).add_node("desk", builder.compile()).set_entry_point("desk")
        return builder.compile(backend.saver)

    receipt = shop.sign(shop.ask(build("refund")))
    shop.ledger.submit(receipt)
    assert work(shop, build("repay")) == []
    with pytest.raises(GateError, match="no longer has the node"):
        backend.resume(build("repay"), receipt)
    [item] = shop.ledger.attention()
    assert (item["why"], "old name" in item["message"]) == ("stranded", True)
    assert (work(shop, build("repay", "refund")), shop.paid) == (["t"], [400])


def test_a_request_with_a_scope_moves_the_log_to_the_format_that_knows_it(shop, backend):
    graph = booking(shop, backend.open(backend.policy, scope=("user",)))
    assert backend.sql("SELECT format FROM evidence_meta") == [(1,)]
    shop.ask(graph, config=thread(user="ada"))
    assert backend.sql("SELECT format FROM evidence_meta") == [(2,)]
