"""A correction or a limit on record is no difference in a replay."""

import itertools

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool

import langgraph_evidence.replay as api
from langgraph_evidence import Policy, gated
from langgraph_evidence.middleware import EvidenceMiddleware
from tests.support.backend import payloads, thread
from tests.support.models import ScriptedModel, calls
from tests.support.shop import EDITABLE, limited
from tests.support.tooling import either_way, sync_and_async

DAILY = limited('{ sum = "amount", max = 60, window = "24h" }')
NO_LARGE = ('"large-refund"\naction = "refund"', '"large-refund"\naction = "other"')


@pytest.fixture
def agent(shop, way):
    """It refunds the amount that it is told, and then asks the model again."""

    def refund(amount: int):
        """Refund."""
        shop.effects.add("paid", amount)
        return f"Paid {amount}."

    replies = [lambda messages: calls(("refund", {"amount": int(messages[0].text)})), "Done."]
    return create_agent(
        ScriptedModel(replies=replies, by_turn=True),
        [tool(gated(refund) if way == "decorator" else refund)],
        middleware=[EvidenceMiddleware()] * (way == "middleware"),
        checkpointer=shop.backend.saver,
    )


@pytest.fixture
def replay(backend, agent, tmp_path):
    paths = (tmp_path / f"{number}.json" for number in itertools.count())

    def call(name, **options):
        options = {"mode": "fresh_run", "same": "decisions", "manifest": next(paths)} | options
        return backend.call(api, "replay", agent, name, **options)

    return call


def ask(shop, agent, amount, name):
    return shop.backend.invoke(agent, {"messages": [("user", str(amount))]}, thread(name))


@sync_and_async
@either_way
def test_a_corrected_call(shop, agent, replay):
    shop.change_policy(EDITABLE)
    [payload] = payloads(ask(shop, agent, 400, "t"))
    shop.backend.resume(agent, shop.sign(payload, edit={"amount": 300}))
    for doubles in ({}, {"refund": lambda amount: f"Paid {amount}."}):
        result = replay("t", doubles=doubles)
        assert (result.passed, result.discrepancies) == (True, [])
    assert shop.paid == [300]


@pytest.mark.parametrize("kind", ["sqlite"])
@either_way
def test_calls_within_a_limit_over_it_and_denied_by_it(shop, agent, replay):
    shop.change_policy(DAILY)
    ask(shop, agent, 40, "within")
    [payload] = payloads(ask(shop, agent, 30, "over"))
    shop.approve(agent, payload)
    results = [
        replay(name, mode=m) for name in ("within", "over") for m in ("fresh_run", "inspect")
    ]
    shop.change_policy(DAILY, NO_LARGE)
    assert "70 of 60" in ask(shop, agent, 20, "denied")["messages"][-2].text
    assert "it needs amount lte 50" in ask(shop, agent, 90, "large")["messages"][-2].text
    results += [replay("denied"), replay("large")]
    assert [(one.passed, one.discrepancies) for one in results] == [(True, [])] * 6
    assert shop.paid == [40, 30]


@pytest.mark.parametrize(("kind", "way"), [("sqlite", "decorator")])
def test_a_limited_rule_that_has_come_to_match_is_a_difference(shop, agent, replay):
    text = shop.change_policy(DAILY)
    shop.approve(agent, *payloads(ask(shop, agent, 55, "t")))
    result = replay("t", policy=Policy.from_text(text.replace("lte = 50", "lte = 60")))
    assert (result.passed, "is now act" in result.discrepancies[0].detail) == (False, True)
