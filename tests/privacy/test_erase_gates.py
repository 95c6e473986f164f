"""What an erasure must not do to gates, to runs that are under way, and to `verify`."""

from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langgraph.types import Command, interrupt

from langgraph_evidence import EvidenceError, GateError, Ledger, ReceiptRefused, gated, sign
from langgraph_evidence.middleware import EvidenceMiddleware
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.store import erase
from tests.support.backend import payloads, thread
from tests.support.cli import run
from tests.support.erasing import EMAIL, places
from tests.support.exports import quickly
from tests.support.models import ScriptedModel, calls

both = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
one = pytest.mark.parametrize("kind", ["sqlite"])
AMOUNT, TO = [["action", "amount"], 400], [["action", "to"], "bob"]


class State(TypedDict, total=False):
    to: str
    note: str


def forget(backend, text=EMAIL):
    """From elsewhere, as an operator would."""
    with ThreadPoolExecutor(1) as elsewhere:
        ledger = Ledger.open(backend.db)
        return elsewhere.submit(ledger.erase, containing=text, reason="Asked.").result()


def shop(backend, paid):
    async def refund(state):
        if await backend.gate({"to": state["to"], "amount": 400}):
            paid.append(state["to"])

    return backend.chain(State, refund)


@both
@pytest.mark.parametrize("signed", [False, True])
def test_a_request_that_loses_a_field_is_withdrawn(backend, keys, signed):
    graph = shop(backend, paid := [])
    [payload] = payloads(backend.invoke(graph, {"to": f"Ada <{EMAIL}>"}))
    receipt = sign(payload, keys.lead, reason="Fine.")
    if signed:
        backend.ledger.submit(receipt)
    assert forget(backend).threads[0].withdrawn == (payload["request"]["id"],)
    assert backend.ledger.pending() == backend.ledger.ready() == []
    with pytest.raises(ReceiptRefused, match="withdrawn"):
        backend.resume(graph, receipt)
    with pytest.raises(EvidenceError, match="signed whole"):
        sign(backend.get_state(graph).interrupts[0].value, keys.lead, reason="Fine.")
    with pytest.raises(GateError, match="erased"):
        backend.invoke(graph, None)
    assert paid == []
    assert backend.ledger.verify().ok


@both
def test_a_request_that_loses_nothing_can_still_be_signed_and_runs_once(backend, keys):
    graph = shop(backend, paid := [])
    [payload] = payloads(backend.invoke(graph, {"to": "bob", "note": EMAIL}))
    assert forget(backend).threads[0].withdrawn == ()
    assert backend.get_state(graph).interrupts[0].value == payload
    backend.resume(graph, sign(payload, keys.lead, reason="Fine."))
    assert paid == ["bob"]
    assert backend.ledger.verify().ok


@one
def test_the_salt_of_a_refused_receipt_goes_with_its_reason(backend, keys):
    graph = shop(backend, [])
    [payload] = payloads(backend.invoke(graph, {"to": "bob"}))
    receipt = sign(payload, keys.stranger, reason=f"For {EMAIL}. " * 20)
    backend.invoke(graph, Command(resume={"approval": receipt}))  # Wrapped, so it is stored.
    assert places(backend.db, receipt["reason"]["salt"])
    forget(backend)
    assert places(backend.db, EMAIL, receipt["reason"]["salt"]) == []


@both
@pytest.mark.parametrize("in_action", [False, True])
def test_a_payment_is_not_repeated_after_an_erasure(backend, in_action):
    paid = []

    @gated
    def refund(amount, to):
        paid.append(amount)
        return f"Sent to {EMAIL}."

    async def pay(state):
        # The address is looked up anew, so the action holds no mark.
        note = refund(10, EMAIL if in_action else "account 7")
        interrupt("Anything else?")
        return {"note": note}

    graph = backend.chain(State, pay)
    backend.invoke(graph, {"to": "someone"})
    forget(backend)
    if in_action:
        with pytest.raises(GateError, match="may repeat it"):
            backend.invoke(graph, Command(resume="No."))
    else:
        assert backend.invoke(graph, Command(resume="No."))["note"] == "Sent to [erased]."
    assert paid == [10]
    assert backend.ledger.verify().ok


@one
def test_an_approver_who_asked_stays_barred(backend, keys):
    graph = shop(backend, [])
    backend.invoke(graph, {"to": "bob"}, thread(actor="finance-lead"))
    forget(backend, "finance-lead")
    [payload] = payloads(backend.invoke(graph, None))
    with pytest.raises(ReceiptRefused, match="self_approval"):
        backend.ledger.submit(sign(payload, keys.lead, reason="Mine."))


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_run_that_is_under_way_stops_and_brings_nothing_back(backend):
    async def work(state):
        if state["note"] == "now":
            assert forget(backend).threads
        return {"note": f"Wrote to {state['to']}."}

    graph = backend.chain(State, work)
    backend.invoke(graph, {"to": EMAIL, "note": "not yet"})
    with pytest.raises(ReceiptRefused, match="erased during this run"):
        backend.invoke(graph, {"note": "now"})
    assert places(backend.db, EMAIL) == []
    assert list(backend.ledger.rows())[-1].fields["ended"] == "refused"
    assert "erased during this run" in backend.ledger.log("t")[-1]["text"]
    assert backend.invoke(graph, {"note": "later"})["note"] == "Wrote to [erased]."
    assert backend.ledger.verify().ok


@both
def test_a_thread_is_not_erased_between_a_pass_and_its_result(backend):
    async def refund(state):
        await backend.gate({"amount": 10})
        return {"note": forget(backend).blocked[0].message}

    assert "at a gate" in backend.invoke(backend.chain(State, refund), {"to": EMAIL})["note"]
    assert forget(backend).ok


@both
def test_a_text_that_is_given_again_is_stored_again(backend):
    async def keep(state):
        return {}

    graph, text = backend.chain(State, keep), f"{EMAIL} " * 20
    backend.invoke(graph, {"note": text})
    forget(backend)
    backend.invoke(graph, {"note": text})
    assert backend.ledger.state_at("t")["values"]["note"] == text
    assert backend.ledger.verify().ok


@one
@pytest.mark.parametrize(
    ("gone", "left", "message"),
    [
        (AMOUNT, [["action", "amount"], 40], "marks no gap"),
        (AMOUNT, [["action", "amount"], 40, "[erased]"], "another field"),
        (AMOUNT, None, "was changed"),
        (TO, [["action", "amount"], "40 [erased]"], "another field"),
        (TO, [["action", "amount", "[erased]"], 40], "another field"),
        (TO, [["action"], "[erased]"], "another field"),
        (TO, [["action", 0], "[erased]"], "another field"),
    ],
)
def test_an_erasure_row_cannot_cover_an_alteration(backend, tmp_path, gone, left, message):
    backend.invoke(shop(backend, []), {"to": "bob"})
    field = f"body = '{canonical(gone)}'"
    [(digest, salt)] = backend.sql(f"SELECT digest, salt FROM evidence_values WHERE {field}")

    def alter(txn):
        yield from ()
        erase.delete_values(txn, [digest])
        remainder = left and txn.refer(canonical(left))
        txn.append("erased", values=[[digest, remainder]], reason=txn.value("Asked."))

    backend.ledger._session.write("t", alter)
    if left is None:
        body = '[["action","amount"],40]'
        backend.sql(f"INSERT INTO evidence_values VALUES ('t', '{digest}', '{salt}', '{body}')")
    [problem] = backend.ledger.verify().problems
    assert message in problem.message
    if left:
        backend.ledger.export(tmp_path / "out")
        [found] = quickly(tmp_path / "out")
        assert found.endswith(problem.message)


@one
def test_both_verifiers_accept_what_real_erasures_leave_of_a_request(backend, tmp_path):
    action = {
        "amount": 400,
        "email": {"home": EMAIL, "work": "desk@example.org", "old": ["first@example.org", "x"]},
        "by": {EMAIL: 1, "desk@example.org": {"n": 2}, "other": 3},
    }

    async def refund(state):
        await backend.gate(action)

    backend.invoke(backend.chain(State, refund), {"to": "bob"})
    orders = [{"containing": EMAIL, "personal": True}, {"containing": "desk@example.org"}]
    orders += [{"containing": "first@"}, {"thread": "t", "personal": True}]
    for number, order in enumerate(orders):
        assert backend.ledger.erase(reason="Asked.", **order).ok
        assert backend.ledger.verify().problems == []
        for redact in (False, True):
            backend.ledger.export(out := tmp_path / f"{number}-{redact}", redact=redact)
            assert quickly(out) == []
    [decision] = backend.ledger.decisions()
    assert backend.ledger.explain(decision["request"])["chose"]["action"]["amount"] == 400


@one
def test_an_agent_is_told_that_its_withdrawn_call_did_not_run(backend):
    paid = []

    def refund(amount: int, email: str) -> None:
        """Pay someone back."""
        paid.append(amount)

    model = ScriptedModel(replies=[calls(("refund", {"amount": 400, "email": EMAIL})), "Sorry."])
    middleware = [EvidenceMiddleware()]
    agent = create_agent(model, [refund], middleware=middleware, checkpointer=backend.saver)
    assert payloads(agent.invoke({"messages": f"I am {EMAIL}."}, thread("t")))
    forget(backend)

    *_, told, reply = agent.invoke(None, thread("t"))["messages"]

    assert (paid, told.tool_call_id, reply.content) == ([], "call-1", "Sorry.")
    assert "action.email holds [erased]" in told.content
    shown = run("state", "t", "--db", backend.db).out
    assert '"I am [erased]."' in shown
    assert "messages[1].content" in shown
    assert "additional_kwargs" not in shown
