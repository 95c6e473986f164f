"""From LangGraph's saver to ours and back, and pruning as LangGraph's saver does it."""

import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.types import Command, interrupt

from langgraph_evidence import sign
from tests.support.backend import Backend, payloads, thread
from tests.support.pools import WAYS, open_saver
from tests.support.shop import State


class Chat(TypedDict):
    said: Annotated[list, operator.add]


async def greet(state):
    return {"said": ["hello"]}


async def ask(state):
    return {"said": [interrupt("name?")]}


def open_theirs(backend):
    cls = AsyncPostgresSaver if backend.is_async else PostgresSaver
    return backend.enter(cls.from_conn_string(backend.db))


def test_a_paused_thread_carries_on_under_ours_and_back_under_langgraphs_saver(
    kind, postgres_url, policy, keys
):
    with Backend(kind, postgres_url, policy, setup=False) as backend:
        theirs = open_theirs(backend)
        backend.wait(theirs.setup())
        before = backend.chain(Chat, greet, ask, saver=theirs)
        assert payloads(backend.invoke(before, {"said": ["hi"]})) == ["name?"]

        async def pay(state):
            return {"said": [(await backend.gate({"amount": 400})).verdict]}

        backend.wait(backend.saver.setup())
        ours = backend.chain(Chat, greet, ask, pay)
        [payload] = payloads(backend.invoke(ours, Command(resume="Ada")))
        said = backend.resume(ours, sign(payload, keys.lead, reason="Fine."))["said"]
        assert said == ["hi", "hello", "Ada", "approve"]
        assert next(backend.ledger.rows("t")).kind == "adopted"
        assert backend.ledger.verify().ok

        backend.wait(theirs.setup())
        assert backend.call(theirs, "list", thread()) == backend.call(
            backend.saver, "list", thread()
        )
        backend.invoke(before, {"said": ["again"]})
        assert backend.invoke(before, Command(resume="Bo"))["said"] == [
            *said,
            "again",
            "hello",
            "Bo",
        ]
        assert not backend.ledger.verify().ok, "its steps are not on record"


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_plain_answer_approves_nothing_where_a_gate_replaced_an_interrupt(shop, backend):
    async def refund(state):
        interrupt("Approve?")

    backend.invoke(backend.chain(State, refund, saver=open_theirs(backend)), {"amount": 400})
    graph = backend.chain(State, shop.refund_node())
    payload = shop.pause(graph, Command(resume=True))
    assert shop.paid == []
    assert shop.approve(graph, payload)["status"] == "paid"


@pytest.mark.parametrize("way", WAYS)
def test_prune_keeps_what_langgraphs_saver_keeps_and_all_of_the_evidence(backend, way):
    savers = {"ours": open_saver(backend, way), "theirs": open_theirs(backend)}
    graphs, left = {}, {}
    for name, saver in savers.items():
        graphs[name] = backend.chain(Chat, greet, ask, saver=saver)
        backend.invoke(graphs[name], {"said": ["hi"]}, thread(name))
        before = list(backend.ledger.rows("ours"))
        backend.call(saver, "prune", [name])
        left[name] = [
            backend.sql(f"SELECT count(*) FROM {table} WHERE thread_id = '{name}'")
            for table in ("checkpoints", "checkpoint_blobs", "checkpoint_writes")
        ]
        if name == "ours":
            *kept, last = backend.ledger.rows("ours")
            assert (kept, last.kind) == (before, "pruned")
    assert left["ours"] == left["theirs"]
    assert left["ours"][0] == [(1,)]
    said = backend.invoke(graphs["ours"], Command(resume="Ada"), thread("ours"))["said"]
    assert said == ["hi", "hello", "Ada"]
    assert backend.ledger.verify("ours").ok

    backend.call(savers["ours"], "prune", ["ours"], strategy="delete")
    assert backend.call(savers["ours"], "list", thread("ours")) == []
    assert backend.ledger.verify("ours").ok
