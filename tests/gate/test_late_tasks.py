import threading
from contextlib import suppress

import pytest
from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.func import entrypoint, task

from langgraph_evidence import compat, gated, gated_interrupt
from tests.support.backend import thread


class HoldBack(BaseCallbackHandler):
    """Lets the task for 200 start only when its caller has paused, as a busy machine might."""

    def __init__(self):
        self.release, self.names = threading.Event(), {}

    def on_chain_start(self, serialized, inputs, *, run_id, name, **kwargs):
        self.names[run_id] = name
        if name == "pay" and "200" in str(inputs):
            self.release.wait(10)

    def on_chain_error(self, error, *, run_id, **kwargs):
        if self.names[run_id] == "settle":
            threading.Timer(0.1, self.release.set).start()


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("capture", [True, False])
def test_a_task_that_starts_after_its_caller_paused_still_has_its_gate(shop, capture):
    @task
    def pay(amount):
        shop.pay(gated_interrupt({"amount": amount}))

    @entrypoint(checkpointer=shop.backend.open(shop.backend.policy, capture=capture))
    def settle(_):
        first, _second = pay(100), pay(200)
        first.result()

    settle.invoke("go", {**thread(), "callbacks": [HoldBack()]})
    _, late = shop.ledger.pending()
    shop.backend.resume(settle, shop.sign(late), {"callbacks": [HoldBack()]})
    assert shop.paid == [200]


def start_together(monkeypatch):
    """Has two tasks write to the callback manager that they share before either reads from it."""
    both, add, seen = threading.Barrier(2), CallbackManager.add_metadata, set()

    def add_and_wait(manager, metadata, *more, **named):
        add(manager, metadata, *more, **named)
        ns = metadata.get("langgraph_checkpoint_ns")
        if metadata.get("langgraph_node") == "pay" and ns not in seen:
            seen.add(ns)
            both.wait(10)

    monkeypatch.setattr(CallbackManager, "add_metadata", add_and_wait)


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("amounts", [(100, 200), (100, 100)])
@pytest.mark.parametrize("chosen", [0, 1])
def test_tasks_that_start_together_each_have_their_own_gate(shop, monkeypatch, amounts, chosen):
    @task
    def pay(position):
        gated_interrupt({"amount": amounts[position]}, context=position)
        shop.effects.add("paid", position)

    @entrypoint(checkpointer=shop.backend.open(shop.backend.policy))
    def settle(_):
        return [each.result() for each in [pay(0), pay(1)]]

    start_together(monkeypatch)
    settle.invoke("go", thread())
    asked = {each["request"]["context"]: each for each in shop.ledger.pending()}
    shop.backend.resume(settle, shop.sign(asked[chosen]))
    assert shop.paid == [chosen]
    assert [each["digest"] for each in shop.ledger.pending()] == [asked[1 - chosen]["digest"]]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_gate_stops_if_its_task_cannot_be_told_from_another(shop, monkeypatch):
    """The task that wrote last is known, and pauses. The run ends as its first task does."""
    monkeypatch.setattr(compat, "_RUNNABLES", "moved")
    stopped = {}

    @task
    def pay(amount):
        try:
            shop.pay(gated_interrupt({"amount": amount}))
        except compat.Unsupported as error:
            stopped[amount] = str(error)
            raise

    @entrypoint(checkpointer=shop.backend.open(shop.backend.policy))
    def settle(_):
        return [each.result() for each in [pay(10), pay(20)]]

    start_together(monkeypatch)
    with suppress(compat.Unsupported):
        settle.invoke("go", thread())
    [(amount, message)] = stopped.items()
    assert "which task is starting" in message
    assert amount not in [each["request"]["action"]["amount"] for each in shop.ledger.pending()]
    assert shop.paid == []


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_gate_may_be_given_the_metadata_of_a_task_around_it(shop):
    refund = RunnableLambda(lambda amount: shop.pay(gated_interrupt({"amount": amount})))

    @task
    def pay(metadata):
        refund.invoke(100, {"metadata": metadata})

    @entrypoint(checkpointer=shop.backend.open(shop.backend.policy))
    def settle(_, config):
        pay(config["metadata"]).result()

    settle.invoke("go", thread())
    shop.approve(settle, shop.waiting())
    assert shop.paid == [100]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_tasks_that_give_a_tool_their_callers_config_each_get_their_own_result(shop):
    @tool
    @gated
    def refund(amount: int) -> str:
        """Pay."""
        shop.effects.add("paid", amount)
        return "paid"

    @task
    def pay(outer):
        return refund.invoke({"amount": 400}, outer)

    @entrypoint(checkpointer=shop.backend.open(shop.backend.policy))
    def settle(_, config):
        return sorted(each.result() for each in [pay(config) for _ in range(3)])

    settle.invoke("go", thread())
    for verdict in ("approve", "reject", "reject"):
        result = shop.backend.resume(settle, shop.sign(shop.ledger.pending()[0], verdict=verdict))
    assert (result.count("paid"), len(result), shop.paid) == (1, 3, [400])
