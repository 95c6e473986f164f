import copy
import json
import pickle

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command, RetryPolicy

from langgraph_evidence import EvidenceError, sign
from langgraph_evidence.history import explain
from langgraph_evidence.history.events import Rows
from langgraph_evidence.middleware import EvidenceMiddleware
from langgraph_evidence.record.unproven import Marking
from langgraph_evidence.render import explanation
from langgraph_evidence.store import read
from tests.support.backend import payloads, thread
from tests.support.models import ScriptedModel, calls
from tests.support.shop import Effects, Shop, State, fail_once, request_id

one_saver = pytest.mark.parametrize("kind", ["sqlite"])
both_databases = pytest.mark.parametrize("kind", ["sqlite", "postgres"])


@pytest.fixture
def shop(backend, keys, tmp_path):
    return Shop(backend, keys, Effects(tmp_path / "effects"))


@tool
def refund(amount: int) -> str:
    """Pay a refund."""
    return f"paid {amount}"


@tool
def notify(text: str) -> str:
    """Write to the customer."""
    return "sent"


def agent(backend, *replies, saver=None):
    return create_agent(
        ScriptedModel(replies=[*replies, "Done."]),
        [refund, notify],
        system_prompt="You handle refunds.",
        middleware=[EvidenceMiddleware()],
        checkpointer=saver or backend.saver,
    )


def asking(shop, *replies, saver=None):
    """A node asks the model if the note says so, and the next one has the gate."""
    model = ScriptedModel(replies=list(replies))

    async def think(state):
        if state["note"]:
            model.invoke(state["note"])

    return shop.backend.chain(State, think, shop.refund_node(), saver=saver)


def said(told):
    return repr(explanation.sections(told))


def latest(ledger):
    return ledger.explain(ledger.decisions(limit=1)[0]["request"])


def test_an_agents_action_has_all_five_answers(backend, keys, policy):
    graph = agent(backend, calls(("refund", {"amount": 400})))
    config = thread(actor="finance-deputy", app_version="1.4")
    [payload] = payloads(backend.invoke(graph, {"messages": "Refund A-1."}, config))
    backend.invoke(graph, Command(resume=True))
    backend.resume(graph, sign(payload, keys.lead, reason="Matches the return."))

    told = backend.ledger.explain(request_id(payload)[:8].upper())
    model = told["saw"]["model"]
    assert told["saw"]["link"] == "recorded"
    assert [m["content"] for m in model["system"]] == ["You handle refunds."]
    assert [m["content"] for m in model["messages"]] == ["Refund A-1."]
    assert told["chose"]["action"] == told["chose"]["proposed"]["args"] == {"amount": 400}
    assert told["chose"]["other_tools"] == ["notify"]
    assert (told["rule"]["name"], told["rule"]["policy"]) == ("large-refund", policy.digest)
    people = {one["id"]: one["barred"] for one in told["could_stop"]["people"]}
    assert people == {"finance-deputy": True, "finance-lead": False}
    assert told["could_stop"]["shown"] == payload["request"]
    [signer] = told["answered"]["signers"]
    assert (signer["name"], signer["verdict"]) == ("Finance lead", "approve")
    assert (signer["reason"], signer["counted"]) == ("Matches the return.", True)
    assert [item["code"] for item in told["answered"]["refused"]] == ["not_a_receipt"]
    [attempt] = told["happened"]["attempts"]
    assert attempt["outcome"]["ended"] == "finished"
    assert [item["result"]["content"] for item in told["happened"]["tools"]] == ["paid 400"]
    assert told["run"]["app_version"] == "1.4"
    assert json.loads(json.dumps(told)) == told
    for text in ("You handle refunds.", "Pay a refund.", "Matches the return.", "paid 400"):
        assert text in said(told)


@both_databases
def test_the_whole_thread_gives_the_same_answer_as_the_rows_within_reach(
    backend, policy, monkeypatch
):
    monkeypatch.setattr(explain, "REACH", 2)
    graph = agent(backend, *(calls(("refund", {"amount": n})) for n in range(1, 6)))
    backend.invoke(graph, {"messages": "Go."})
    ledger, session = backend.ledger, backend.ledger._session
    rows, values = Rows(ledger.rows("t")), session.read(read.all_values(session.cipher, "t"))
    found = ledger.decisions()[::-1]
    assert len(found) == 5
    # Each reply reuses the id `call-1`, and each action still finds its own call and result.
    for number, item in enumerate(found, 1):
        told = ledger.explain(item["request"])
        assert told == explain.explain(
            item["request"], rows, values.marking, {policy.digest: policy}
        )
        assert told["chose"]["proposed"]["args"] == {"amount": number}
        assert [t["result"]["content"] for t in told["happened"]["tools"]] == [f"paid {number}"]


@one_saver
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_guess_is_called_one_and_never_reaches_into_an_earlier_turn(shop):
    graph = asking(shop, "Refund it.")
    shop.pause(graph, {"amount": 400, "note": "What now?"})
    told = latest(shop.ledger)
    assert told["saw"]["link"] == "inferred"
    assert told["saw"]["model"]["reply"]["content"] == "Refund it."
    assert "Inferred, not recorded" in said(told)

    shop.pause(graph, {"amount": 500, "note": ""})
    told = latest(shop.ledger)
    assert told["saw"] == {"link": "none", "model": None}
    assert told["chose"]["other_tools"] is None


@one_saver
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_fork_is_not_explained_by_the_branch_that_it_left(shop):
    graph = asking(shop, "First.", "Second.", "Third.")
    first = shop.pause(graph, {"amount": 400, "note": "One?"})
    shop.pause(graph, {"amount": 500, "note": "Two?"})
    then = shop.ledger.state_at("t", shop.ledger.explain(request_id(first))["seq"])
    shop.pause(graph, None, shop.edit(graph, {"amount": 600}, then["config"], as_node="think"))
    assert latest(shop.ledger)["saw"]["model"]["reply"]["content"] == "First."


@one_saver
def test_capture_that_was_off_is_said(shop, backend):
    shop.pause(asking(shop, "Seen."), {"amount": 400, "note": "One?"})
    blind = backend.open(backend.policy, capture=False)
    shop.pause(asking(shop, "Unseen.", saver=blind), {"amount": 500, "note": "Two?"})
    told = latest(shop.ledger)
    assert told["saw"] == {"link": "capture_off", "model": None}
    assert "capture of model calls was off" in said(told)

    for saver in (None, blind):  # The same call id twice: the captured one is not this one.
        graph = agent(backend, calls(("refund", {"amount": 5})), saver=saver)
        backend.invoke(graph, {"messages": "Go."}, thread("agent"))
    assert latest(shop.ledger)["saw"]["link"] == "capture_off"


@one_saver
def test_rounds_signers_and_retries_are_all_shown(shop, keys):
    retry = RetryPolicy(initial_interval=0, jitter=False)
    graph = shop.refund_graph(fail_once(), retry=retry, idempotent=True, alternatives=["credit"])
    first = shop.ask(graph, 30_000)
    shop.ledger.submit(shop.sign(first, keys.lead))
    shop.backend.resume(graph, shop.sign(first, keys.deputy, "request_changes", "Too much."))
    second = shop.ask(graph, 400)
    shop.approve(graph, second)

    told = shop.ledger.explain(request_id(first))
    assert [signer["counted"] for signer in told["answered"]["signers"]] == [False, True]
    assert (
        explanation.headline(told)
        == "The action refund was sent back for changes by finance-deputy."
    )
    assert "has not let the action through" in said(told)

    told = shop.ledger.explain(request_id(second))
    assert told["chose"]["alternatives"] == ["credit"]
    outcomes = [attempt["outcome"] for attempt in told["happened"]["attempts"]]
    assert [outcome["ended"] for outcome in outcomes] == ["failed", "finished"]
    assert "(sent back for changes): Too much." in said(told)
    assert "ConnectionError: the line dropped" in said(told)


@one_saver
@pytest.mark.parametrize(
    ("name", "amount", "headline", "also"),
    [
        ("refund", 5, "was allowed by rule", "No signature was needed"),
        ("refund", 400, "is not decided", "Nobody has signed"),
        ("notify", 5, "was let through, and has not been reviewed", "Nobody could stop it"),
        ("unheard-of", 5, "was denied by the policy", "no rule in the policy matches"),
    ],
)
def test_each_band_has_its_own_words(shop, name, amount, headline, also):
    shop.backend.invoke(shop.refund_graph(name=name), {"amount": amount})
    told = latest(shop.ledger)
    assert explanation.headline(told) == f"The action {name} {headline}."
    assert also in said(told)


@one_saver
@pytest.mark.parametrize("marker", ["[erased]", "[missing]"])
def test_what_is_gone_is_marked_and_never_shown_as_empty(backend, keys, marker):
    graph = agent(backend, calls(("refund", {"amount": 400})))
    [payload] = payloads(backend.invoke(graph, {"messages": "Go."}))
    backend.resume(graph, sign(payload, keys.lead, reason="Fine."))
    digests = [digest for (digest,) in backend.sql("SELECT digest FROM evidence_values")]
    values = Marking({}, dict.fromkeys(digests) if marker == "[erased]" else {})

    told = explain.explain(request_id(payload), Rows(backend.ledger.rows("t")), values, {})
    assert told["saw"]["link"] == "recorded"
    assert told["saw"]["model"]["messages"] == told["chose"]["action"] == marker
    assert told["answered"]["signers"][0]["reason"] == told["chose"]["alternatives"] == marker
    assert told["chose"]["other_tools"] is told["could_stop"]["people"] is None
    assert told["could_stop"]["undisclosed"] == {marker: 5}
    assert f"Its messages: {marker}." in said(told)
    assert "given no" not in said(told)
    assert "declared no" not in said(told)


@both_databases
def test_a_thread_can_still_be_read_after_an_erasure(shop):
    graph = asking(shop, "Refund pat@example.com.")
    payload = shop.pause(
        graph, {"amount": 400, "note": "pat@example.com", "order": "pat@example.com"}
    )
    shop.approve(graph, payload)
    shop.ledger.erase(containing="pat@example.com", reason="Asked to be forgotten.")
    told = shop.ledger.explain(request_id(payload))
    assert told["chose"]["action"] == {"amount": 400}
    assert told["saw"]["model"]["reply"]["content"] == "Refund [erased]."
    assert "pat@example.com" not in json.dumps([told, shop.ledger.log("t")])
    assert shop.ledger.state_at("t", told["seq"])["values"]["order"] == "[erased]"
    assert "Asked to be forgotten." in shop.ledger.log("t", kinds=["erased"])[0]["text"]


@both_databases
def test_a_prefix_must_name_exactly_one_request(shop):
    payment = shop.gated_payment()

    async def pay_many(state):
        for _ in range(17):  # One more than there are first digits.
            await shop.backend.gate({"amount": 5}, name="refund")
        await payment(5)

    shop.pause(shop.backend.chain(State, pay_many), {"amount": 0})
    firsts = [item["request"][0] for item in shop.ledger.decisions()]
    with pytest.raises(EvidenceError, match="more than one request"):
        shop.ledger.explain(max(firsts, key=firsts.count))
    for prefix in ("", "%", "_", "zz", "\0", "\ud800"):
        with pytest.raises(EvidenceError, match="there is no request"):
            shop.ledger.explain(prefix)


@one_saver
def test_results_are_escaped_in_jupyter_and_plain_everywhere_else(shop):
    text, ledger = "<script>alert(1)</script>\u202e", shop.ledger
    graph = asking(shop, text)
    payload = shop.pause(
        graph, {"amount": 400, "note": text, "order": text}, thread(text, actor=text)
    )
    [pending] = ledger.pending()
    results = [pending, ledger.pending(), ledger.explain(request_id(payload)), ledger.log(text)]
    results += [ledger.decisions(), ledger.threads(), ledger.state_at(text)]
    results += [ledger.diff(text, ledger.log(text, kinds=["checkpoint"])[0]["seq"])]
    serde = JsonPlusSerializer()
    for result in results:
        html, plain = result._repr_html_(), json.loads(json.dumps(result))
        assert "&lt;script&gt;alert(1)&lt;/script&gt;\\u202e" in html
        assert "<script" not in html
        assert "\u202e" not in html
        assert result == plain == serde.loads_typed(serde.dumps_typed(result))
        assert repr(result) == repr(plain)
        assert (
            type(pickle.loads(pickle.dumps(result))) is type(copy.deepcopy(result)) is type(plain)
        )
    assert shop.approve(graph, pending)["status"] == "paid"
