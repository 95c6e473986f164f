import threading

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.func import entrypoint, task

from langgraph_evidence import gated_interrupt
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
