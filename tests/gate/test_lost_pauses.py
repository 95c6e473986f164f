"""What may start after a pause was caught, what may run beside it, and what a catcher can read."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.errors import GraphInterrupt
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import CachePolicy, Command, RetryPolicy, interrupt

from langgraph_evidence import GateError, ReceiptRefused, gated, gated_interrupt
from langgraph_evidence.requests.delivery import WAKE
from tests.support.backend import payloads, thread
from tests.support.shop import State, amount, fail_once, prepare

sync = pytest.mark.parametrize("kind", ["sqlite"])
only_async = pytest.mark.parametrize("kind", ["async-sqlite"])
both = pytest.mark.parametrize("kind", ["sqlite", "async-sqlite"])
RETRY = RetryPolicy(initial_interval=0, jitter=False)


def alone(name, node, **options):
    return StateGraph(State).add_node(name, node, **options).add_edge(START, name)


def payment(shop):
    """A `@gated` function of the saver's kind, under the rules for refunds."""

    async def refund(amount: int) -> str:
        """Refund an amount."""
        shop.effects.add("paid", amount)
        return "paid"

    return gated(shop.backend.node(refund))


@both
@pytest.mark.parametrize(
    ("through", "instead"),
    [("function", "gate"), ("tool", "tool"), ("runnable", "gate"), ("subgraph", "model")],
)
@pytest.mark.filterwarnings("ignore:coroutine 'ahandle_event'")  # LangChain's, for other handlers.
def test_nothing_that_langchain_starts_takes_the_place_of_a_caught_pause(shop, through, instead):
    backend, pay, model = shop.backend, payment(shop), FakeListChatModel(responses=["a", "b"])
    inner = alone("refund", backend.node(shop.refund_node())).compile()

    @tool
    def by_cheque() -> None:
        """Pay another way."""
        shop.effects.add("paid", "cheque")

    first = {
        "function": lambda: backend.result(pay(400)),
        "tool": lambda: backend.acall(tool(pay), "invoke", {"amount": 400}),
        "runnable": lambda: backend.acall(RunnableLambda(pay), "invoke", 400),
        "subgraph": lambda: backend.acall(inner, "invoke", {"amount": 400}),
    }[through]
    second = {
        "gate": lambda: backend.result(pay(40)),
        "tool": lambda: backend.acall(by_cheque, "invoke", {}),
        "model": lambda: backend.acall(model, "invoke", "It failed."),
    }[instead]

    async def node(state):
        with suppress(Exception):
            await first()
            return
        await second()

    graph = backend.chain(State, node)
    shop.approve(graph, shop.ask(graph))
    assert (shop.paid, model.i) == ([400], 0)
    if backend.is_async and instead == "model":
        gc.collect()  # So that the warning comes here, and not in a later test.


@both
@pytest.mark.parametrize("method", ["invoke", "stream", "batch"])
def test_no_fallback_runs_however_the_runnable_is_called_or_named(shop, method):
    backend = shop.backend
    other_way = RunnableLambda(lambda amount: shop.effects.add("paid", "cheque"))
    paying = RunnableLambda(payment(shop)).with_fallbacks([other_way])

    async def node(state):
        if method == "batch":
            await backend.acall(paying, "batch", [400, 500])
        elif method == "invoke":
            await backend.acall(paying, "invoke", 400, {"run_name": "paying"})
        elif backend.is_async:
            [chunk async for chunk in paying.astream(400)]
        else:
            list(paying.stream(400))

    assert payloads(backend.invoke(backend.chain(State, node), {}))
    assert shop.paid == []


@both
def test_a_real_failure_still_falls_back(shop):
    def fail(amount):
        raise ConnectionError

    paying = RunnableLambda(fail).with_fallbacks([RunnableLambda(payment(shop))])

    async def node(state):
        await shop.backend.acall(paying, "invoke", 400)

    graph = shop.backend.chain(State, node)
    shop.approve(graph, shop.ask(graph))
    assert shop.paid == [400]


@both
def test_the_text_of_a_pause_leaves_the_payload_out(shop):
    backend, texts = shop.backend, []
    inner = alone("refund", backend.node(shop.refund_node())).add_node(backend.node(prepare))
    inner = inner.add_edge(START, "prepare").compile()

    async def direct(state):
        await shop.refund_node(name="refund")(state)

    async def nested(state):
        await backend.acall(inner, "invoke", state)

    for body in (direct, nested):

        async def node(state, body=body):
            try:
                await body(state)
            except GraphInterrupt as error:
                texts.append(f"{error} {error!r}")
                return {"why": texts[-1]}

        graph, config = backend.chain(State, node), thread(body.__name__)
        modes = ["values", "updates", "messages"]
        shown = backend.call(graph, "stream", {"amount": 400}, config, stream_mode=modes)
        assert "paused at a gate" not in str(shown)
    assert texts == ["paused at a gate GraphInterrupt('paused at a gate')"] * 2


@both
def test_an_earlier_answer_is_kept_when_a_caught_pause_is_raised_again(shop):
    async def refund(state):
        note = interrupt("Why?")
        with suppress(Exception):
            await shop.refund_node()(state)
        return {"note": note}

    graph = shop.backend.chain(State, refund)
    shop.ask(graph)
    [payload] = payloads(shop.answer(graph, "Broken."))
    assert (shop.approve(graph, payload)["note"], shop.paid) == ("Broken.", [400])


@both
def test_a_gate_that_is_tried_again_in_its_node_goes_on_once_it_is_signed(shop):
    async def refund(state):
        try:
            return await shop.refund_node()(state)
        except GraphInterrupt as pause:
            receipt = shop.sign(pause.args[0][0].value)
        signing = threading.Thread(target=shop.ledger.submit, args=[receipt])
        signing.start()
        await asyncio.to_thread(signing.join) if shop.backend.is_async else signing.join()
        return await shop.refund_node()(state)

    result = shop.backend.invoke(shop.backend.chain(State, refund), {"amount": 400})
    assert (result, shop.paid) == ({"amount": 400, "status": "paid"}, [400])


@only_async
@pytest.mark.parametrize("timeout", [None, 60])
def test_gather_that_returns_exceptions_loses_no_pause(shop, timeout):
    pay = payment(shop)

    async def node(state):
        results = await asyncio.gather(pay(100), pay(5), pay(200), return_exceptions=True)
        return {"status": " ".join(map(str, results))}

    graph = shop.backend.chain(State, node, timeout=timeout)
    paused = shop.backend.invoke(graph, {})
    first, second = sorted(payloads(paused), key=amount)
    assert (shop.paid, paused.get("status")) == ([5], None)
    assert list(map(amount, payloads(shop.approve(graph, second)))) == [100]
    assert (shop.approve(graph, first)["status"], shop.paid) == ("paid paid paid", [5, 200, 100])


@only_async
def test_a_task_groups_pause_survives(shop):
    pay = payment(shop)

    async def node(state):
        async with asyncio.TaskGroup() as group:
            group.create_task(pay(400))

    graph = shop.backend.chain(State, node, retry_policy=RETRY)
    shop.approve(graph, shop.ask(graph))
    assert (shop.paid, shop.rows("error")) == ([400], [])


@sync
def test_calls_that_share_a_pools_thread_each_get_their_request(shop):
    refund = tool(payment(shop))

    def node(state, config):
        with ThreadPoolExecutor(1) as pool:
            calls = [pool.submit(refund.invoke, {"amount": n}, config) for n in (100, 5, 200)]
        calls[0].result()

    shop.ask(alone("node", node).compile(shop.backend.saver))
    assert (sorted(map(amount, shop.ledger.pending())), shop.paid) == ([100, 200], [5])


def failing_beside_a_gate(shop, fail, **options):
    pay = payment(shop)

    async def node(state):
        await asyncio.gather(pay(400), return_exceptions=True)
        fail()
        return {"status": "done"}

    return shop.backend.chain(State, node, **options)


@only_async
def test_a_failure_beside_a_pause_is_not_hidden_and_the_request_still_waits(shop):
    graph = failing_beside_a_gate(shop, fail_once())
    with pytest.raises(ConnectionError):
        shop.ask(graph)
    assert (shop.approve(graph, shop.waiting())["status"], shop.paid) == ("done", [400])


@only_async
@pytest.mark.parametrize(
    ("answer", "refused"), [({"0" * 32: WAKE}, None), (True, "not_a_receipt")], ids=["none", "junk"]
)
def test_a_request_whose_pause_was_never_stored_is_answered_as_any_other(shop, answer, refused):
    graph = failing_beside_a_gate(shop, fail_once())
    with pytest.raises(ConnectionError):
        shop.ask(graph)
    first, payload = shop.waiting(), shop.pause(graph, Command(resume=answer))
    assert payload["request"] == first["request"]
    assert (payload["refused"] or {}).get("code") == refused


@only_async
def test_an_error_handler_does_not_go_on_without_a_gate_that_paused(shop):
    async def handler(state):
        shop.effects.add("paid", "cheque")

    graph = failing_beside_a_gate(shop, fail_once(), error_handler=handler)
    with pytest.raises(GateError, match="error handler would go on without it"):
        shop.ask(graph)
    assert (shop.paid, shop.rows("end")[-1].fields["ended"]) == ([], "failed")


@only_async
def test_a_fallback_for_a_call_that_failed_first_loses_no_pause_beside_it(shop):
    pay = payment(shop)

    async def fail():
        raise ConnectionError

    async def both_calls(state):
        await asyncio.gather(pay(400), fail())

    async def node(state):
        async with shop.backend.saver.lock:  # Holds the gate back until the node has its result.
            return await RunnableLambda(both_calls).with_fallbacks([fallback]).ainvoke(state)

    fallback = RunnableLambda(lambda state: {"status": "failed"})
    paused = shop.backend.invoke(shop.backend.chain(State, node), {"amount": 400})
    assert (payloads(paused), paused.get("status")) == ([shop.waiting()], None)


@only_async
def test_a_retry_that_needs_no_gate_is_not_paused_by_the_attempt_before(shop):
    pay, amounts = payment(shop), [5, 400]

    async def node(state):
        await asyncio.gather(pay(amounts.pop()), return_exceptions=True)
        if amounts:
            raise ConnectionError

    inner = alone("node", node, retry_policy=RETRY).compile()
    graph = alone("in", inner).compile(shop.backend.saver)
    assert shop.backend.invoke(graph, {"note": "Hello."}) == {"note": "Hello."}
    assert shop.paid == [5]


@sync
def test_a_pause_after_its_caller_has_finished_fails_the_run(shop):
    finished = threading.Event()

    class Finished(BaseCallbackHandler):
        def on_chain_end(self, outputs, **kwargs):
            if outputs == "done":
                threading.Timer(0.1, finished.set).start()

    @task
    def pay(amount):
        finished.wait(10)
        shop.pay(gated_interrupt({"amount": amount}))

    @entrypoint(shop.backend.saver)
    def settle(_):
        pay(400)
        return "done"

    with pytest.raises(GateError, match="'settle' had finished without waiting"):
        settle.invoke("go", {**thread(), "callbacks": [Finished()]})
    assert (shop.paid, shop.rows("end")[-1].fields["ended"]) == ([], "failed")


@both
def test_a_stale_run_stands_down_though_its_node_catches_that(shop):
    async def refund(state):
        with suppress(Exception):
            return await shop.refund_node()(state)
        return {"status": "failed"}

    graph = shop.backend.chain(State, refund, prepare)
    receipt = shop.sign(shop.ask(graph))
    paused = shop.backend.get_state(graph).config
    shop.backend.resume(graph, receipt)
    written = len(shop.rows("write")), len(shop.rows("checkpoint"))
    with pytest.raises(ReceiptRefused, match="already_used"):
        shop.answer(graph, "yes", paused)
    assert (len(shop.rows("write")), len(shop.rows("checkpoint"))) == written
    assert (shop.paid, shop.rows("end")[-1].fields["ended"]) == ([400], "refused")


@sync
def test_a_cached_task_is_not_cached_once_it_meets_a_gate_and_others_still_are(shop):
    @task(cache_policy=CachePolicy())
    def look_up(amount):
        shop.effects.add("looked", amount)
        return amount

    pay = task(cache_policy=CachePolicy())(payment(shop))

    @entrypoint(shop.backend.saver, cache=InMemoryCache())
    def settle(amount):
        return pay(look_up(amount).result()).result()

    assert [settle.invoke(5, thread(name)) for name in "ab"] == ["paid", "paid"]
    assert (shop.paid, shop.effects.of("looked")) == ([5, 5], [5])


@sync
@pytest.mark.parametrize("inside", ["task", "subgraph with memory", "graph on another thread"])
def test_a_cache_further_out_is_found_and_a_policy_without_a_cache_is_harmless(shop, inside):
    saver, refund = shop.backend.saver, alone("refund", shop.backend.node(shop.refund_node()))
    remembering, apart = refund.compile(checkpointer=True), refund.compile(saver)
    node = {
        "task": lambda state: {"status": task(payment(shop))(5).result()},
        "subgraph with memory": lambda state: remembering.invoke(state),
        "graph on another thread": lambda state: apart.invoke(state, thread("inner")),
    }[inside]
    builder = alone("outer", node, cache_policy=CachePolicy())
    with pytest.raises(GateError, match="inside 'outer'"):
        builder.compile(saver, cache=InMemoryCache()).invoke({"amount": 5}, thread())
    assert shop.paid == []
    builder.compile(saver).invoke({"amount": 5}, thread("other"))
    assert shop.paid == [5]
