"""Which model call and which tool call a request is tied to, when tool-call ids repeat."""

import threading

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import after_model
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from langgraph_evidence import gated, gated_interrupt
from langgraph_evidence.middleware import EvidenceMiddleware
from langgraph_evidence.render import explanation
from tests.support import remainders
from tests.support.backend import thread
from tests.support.exports import lines
from tests.support.models import ScriptedModel, calls

pytestmark = pytest.mark.parametrize("durability", ["sync", "exit"])


@pytest.fixture
def kind():
    return "sqlite"


@tool
@gated
def refund(amount: int) -> str:
    """Pay a refund."""
    return f"paid {amount}"


@tool
def look(order: str) -> str:
    """Fetch an order."""
    return "found"


def wants(*amounts, text=""):
    return calls(*(("refund", {"amount": amount}, "call_0") for amount in amounts), text=text)


def agent(*replies, saver=None, middleware=()):
    model = ScriptedModel(replies=[*replies, "Done."])
    return create_agent(
        model, [refund], middleware=[EvidenceMiddleware(), *middleware], checkpointer=saver
    )


@pytest.fixture
def explained(backend, tmp_path):
    """Each request's explanation, oldest first. An export must tell the same."""

    def explain():
        backend.ledger.export(tmp_path / "out")
        found = []
        for decision in lines(tmp_path / "out", "decisions.jsonl"):
            found.append(told := backend.ledger.explain(decision["request"]))
            assert ties(decision) == ties(told)
        return found

    return explain


def ties(told):
    saw, happened = told["saw"], told["happened"]
    model = saw["link"], saw["model"] and saw["model"]["seq"], saw.get("candidates")
    return model, [one["seq"] for one in happened["tools"]], happened.get("candidates")


def brief(told):
    """The amount, the link, the text of the reply, and the results of the tool calls."""
    model, tools = told["saw"]["model"], told["happened"]["tools"]
    reply, results = model and model["reply"]["content"], [t["result"]["content"] for t in tools]
    return told["chose"]["action"]["amount"], told["saw"]["link"], reply, results


def right(amount, reply):
    return amount, "recorded", reply, [f"paid {amount}"]


def one_task(backend, reply):
    """All of a reply's calls run in one task, as in a hand-made graph."""
    model = ScriptedModel(replies=[reply])
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([refund, look]))
    builder.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
    return builder.add_edge(START, "think").add_edge("think", "tools").compile(backend.saver)


@pytest.mark.parametrize("shared_task", [False, True])
def test_calls_in_one_reply_are_told_apart_by_their_arguments(backend, explained, shared_task):
    reply = wants(1, 2, text="Both.")
    graph = one_task(backend, reply) if shared_task else agent(reply, saver=backend.saver)
    backend.invoke(graph, {"messages": "Go."})
    found = explained()
    assert sorted(map(brief, found)) == [right(1, "Both."), right(2, "Both.")]
    assert all(told["chose"]["proposed"]["args"] == told["chose"]["action"] for told in found)


def test_another_tools_call_with_the_same_id_is_not_taken(backend, explained):
    reply = calls(("look", {"order": "A"}, "x"), ("refund", {"amount": 1}, "x"), text="Two.")
    backend.invoke(one_task(backend, reply), {"messages": "Go."})
    [told] = explained()
    assert (brief(told), told["chose"]["proposed"]["name"]) == (right(1, "Two."), "refund")


def test_twin_tool_calls_are_not_guessed_at(backend, explained):
    backend.invoke(one_task(backend, wants(1, 1, text="Twice.")), {"messages": "Go."})
    first, _ = explained()
    assert brief(first) == (1, "recorded", "Twice.", [])
    assert len(first["happened"]["candidates"]) == 2
    assert "Which tool call was this action's is not known" in repr(explanation.sections(first))


def test_sub_agents_keep_their_own_calls_even_if_those_are_equal(backend, explained):
    barrier, builder = threading.Barrier(2), StateGraph(MessagesState)
    wait = after_model(lambda state, runtime: barrier.wait(10) * 0 or None, name="wait")
    for name in "ab":
        inner = agent(wants(1, text=name), middleware=[wait])
        builder.add_node(name, lambda state, inner=inner: inner.invoke(state) and None)
        builder.add_edge(START, name)
    backend.invoke(builder.compile(backend.saver), {"messages": "Go."})
    found = explained()
    assert sorted(map(brief, found)) == [right(1, "a"), right(1, "b")]
    for told in found:
        assert told["happened"]["tools"][0]["task"][0] == told["saw"]["model"]["reply"]["content"]


def branches(backend, **amounts):
    """Each branch asks a model in one step, and runs the tool in the next."""
    builder, replies = StateGraph(MessagesState), {}
    for name, amount in amounts.items():
        model = ScriptedModel(replies=[wants(amount, text=name)])

        def think(state, name=name, model=model):
            replies[name] = model.invoke("Go.")

        builder.add_node(name, think).add_edge(START, name)
        builder.add_node(
            f"{name}2", lambda _, n=name: refund.invoke(replies[n].tool_calls[0]) and {}
        )
        builder.add_edge(name, f"{name}2")
    backend.invoke(builder.compile(backend.saver), {"messages": "Go."})


def test_parallel_branches_are_told_apart_by_their_arguments(backend, explained):
    branches(backend, a=1, b=2)
    assert sorted(map(brief, explained())) == [right(1, "a"), right(2, "b")]


def test_where_the_record_cannot_tell_the_link_says_so(backend, explained):
    branches(backend, a=1, b=1)
    models = [row.seq for row in backend.ledger.rows("t") if row.kind == "model"]
    for told in explained():
        assert told["saw"] == {"link": "ambiguous", "model": None, "candidates": models}
        assert told["chose"]["proposed"] is None
        assert "See rows {} and {}.".format(*models) in repr(explanation.sections(told))


@pytest.mark.parametrize(
    "swapped",
    [
        {'{"amount":1}': '{"amount":2}', '{"amount":2}': '{"amount":1}'},
        {'{"amount":1}': '{"amount":[0]}', '{"amount":2}': '{"amount":1}'},
        {'{"amount":1}': "[]", '{"amount":2}': '{"amount":1}'},
    ],
)
def test_an_erasure_cannot_choose_the_link(backend, explained, swapped):
    branches(backend, a=1, b=2)

    def swap(body):
        found = [old for old in swapped if old in body and "AIMessage" in body]
        return body.replace(found[0], swapped[found[0]]) if found else body

    remainders.replace(backend.ledger, swap)
    assert [told["saw"]["link"] for told in explained()] == ["ambiguous"] * 2


def test_a_call_that_fits_only_because_it_is_unproven_is_not_taken(backend, explained):
    branches(backend, a=1, b=2)
    remainders.replace(
        backend.ledger,
        lambda body: body.replace('{"amount":1}', '"[erased]"') if "AIMessage" in body else body,
    )
    assert [told["saw"]["link"] for told in explained()] == ["ambiguous"] * 2


def test_an_erasure_cannot_hide_that_other_tools_were_on_offer(backend, explained):
    model = ScriptedModel(replies=[wants(1), "Done."])
    graph = create_agent(model, [refund, look], checkpointer=backend.saver)
    backend.invoke(graph, {"messages": "Go."})
    remainders.replace(
        backend.ledger,
        lambda body: body.replace('"look"', '"refund"') if "Fetch an order" in body else body,
    )
    [told] = explained()
    assert "chose.other_tools[0]" in told["unproven"]


def test_equal_calls_in_a_loop_and_in_later_turns_each_find_their_own(backend, explained):
    replies = wants(1, text="First."), wants(1, text="Second."), "Done.", wants(1, text="Third.")
    graph = agent(*replies, saver=backend.saver)
    for _ in range(2):
        backend.invoke(graph, {"messages": "Go."})
    assert [*map(brief, explained())] == [right(1, t) for t in ("First.", "Second.", "Third.")]


@pytest.mark.parametrize(("new_turn", "link"), [(True, "none"), (False, "ambiguous")])
def test_a_call_that_code_made_is_not_put_down_to_an_old_reply(backend, explained, new_turn, link):
    graph = one_task(backend, wants(1, text="Mine."))
    backend.invoke(graph, {"messages": "Go."})
    if new_turn:
        builder = StateGraph(MessagesState).add_node("tools", ToolNode([refund]))
        direct = builder.add_edge(START, "tools").compile(backend.saver)
        backend.invoke(direct, {"messages": [wants(1)]})
    else:
        backend.update_state(graph, thread(), {"messages": [wants(2)]}, as_node="think")
        backend.invoke(graph, None)
    assert [told["saw"]["link"] for told in explained()] == ["recorded", link]


def first_step(backend, inner=False):
    """The config of the checkpoint between the first reply and its tool call."""
    for row in backend.ledger.rows("t"):
        if row.fields.get("step") == 1 and ("ns" in row.fields) == inner:
            return backend.ledger.state_at("t", row.seq)["config"]


def test_a_fork_is_not_tied_to_the_branch_that_it_left(backend, explained):
    meanwhile = []

    def look_meanwhile(messages):
        meanwhile.append(backend.ledger.explain(backend.ledger.decisions()[0]["request"]))
        return "Done."

    replies = wants(1, text="First."), wants(1, text="Second."), "Done.", look_meanwhile
    graph = agent(*replies, saver=backend.saver)
    backend.invoke(graph, {"messages": "Go."}, durability="sync")
    backend.invoke(graph, None, first_step(backend))
    assert brief(explained()[2]) == right(1, "First.")
    assert brief(meanwhile[0])[:3] == (1, "recorded", "First.")


@pytest.mark.parametrize(
    ("second", "tied"), [(2, ("recorded", "First.")), (1, ("ambiguous", None))]
)
def test_nor_is_a_fork_inside_a_subgraph(backend, explained, second, tied):
    def stop(messages):
        interrupt("Go on?")

    inner = agent(wants(1, text="First."), wants(second, text="Second."), stop)
    builder = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    graph = builder.compile(backend.saver)
    backend.invoke(graph, {"messages": "Go."}, durability="sync")
    backend.update_state(graph, first_step(backend, inner=True), None, as_node="model")
    backend.invoke(graph, None)
    assert brief(explained()[2])[1:3] == tied


def test_arguments_that_validation_respells_still_match(backend, explained):
    large = [2**60, 2**60 + 1]
    replies = wants("1", text="A"), wants("2", text="B"), wants(*large, text="C")
    backend.invoke(agent(*replies, saver=backend.saver), {"messages": "Go."})
    found = explained()
    assert [brief(told)[1:3] for told in found] == [("recorded", text) for text in "ABCC"]
    proposed = [told["chose"]["proposed"]["args"]["amount"] for told in found[2:]]
    assert proposed == [{"$int": told["chose"]["action"]["amount"]} for told in found[2:]]


def test_a_gate_inside_a_tool_may_have_its_own_name_and_action(backend, explained):
    @tool
    def settle(order: str) -> str:
        """Settle an order."""
        return f"paid {gated_interrupt({'amount': len(order)}, name='refund').action['amount']}"

    replies = [calls(("settle", {"order": order}), text=order) for order in ("A", "BB")]
    graph = create_agent(
        ScriptedModel(replies=[*replies, "Done."]), [settle], checkpointer=backend.saver
    )
    backend.invoke(graph, {"messages": "Go."})
    assert [*map(brief, explained())] == [right(1, "A"), right(2, "BB")]
