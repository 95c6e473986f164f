import gc
from typing import TypedDict

import pytest

from langgraph_evidence import EvidenceError, ReceiptRefused
from langgraph_evidence.testing import ThrowawayApprover
from tests.support.backend import thread

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


class State(TypedDict, total=False):
    amount: int
    outcome: tuple


@pytest.fixture
def graph(backend):
    async def refund(state):
        decision = await backend.gate({"amount": state["amount"]})
        return {"outcome": (decision.verdict, decision.approvers)}

    return backend.chain(State, refund)


@pytest.mark.parametrize("verdict", ["approve", "reject", "request_changes"])
def test_by_default_everything_halts_for_one_approver(backend, graph, verdict):
    approver = ThrowawayApprover()
    backend.saver.policy = approver.policy
    receipt = approver.sign(graph.invoke({"amount": 1}, thread()), verdict=verdict)
    assert backend.resume(graph, receipt)["outcome"] == (verdict, ("test-approver",))


def test_a_real_policy_keeps_its_rules_and_people(backend, graph, policy_file):
    approver = ThrowawayApprover(policy_file)
    backend.saver.policy = approver.policy
    with pytest.raises(EvidenceError, match="did not pause"):
        approver.sign(graph.invoke({"amount": 5}, thread()))
    paused = graph.invoke({"amount": 20_000}, thread())
    with pytest.raises(ReceiptRefused, match="lacks the role"):
        backend.resume(graph, approver.sign(paused, by="support-lead"))
    with pytest.raises(EvidenceError, match="not one of the approvers"):
        approver.sign(paused, by="finance")
    done = backend.resume(graph, approver.sign(backend.resume(graph, approver.sign(paused))))
    assert set(done["outcome"][1]) == {"finance-lead", "finance-deputy"}


def test_whoever_asked_is_not_chosen(backend, graph, policy):
    approver = ThrowawayApprover(policy)
    backend.saver.policy = approver.policy
    for asker, signer in [("finance-lead", "finance-deputy"), ("finance-deputy", "finance-lead")]:
        paused = graph.invoke({"amount": 400}, thread(actor=asker))
        assert backend.resume(graph, approver.sign(paused))["outcome"][1] == (signer,)


def test_every_form_of_a_pause_can_be_signed_and_counts_nowhere_else(backend, graph, policy):
    approver = ThrowawayApprover(policy)
    output = graph.invoke({"amount": 400}, thread(), version="v2")
    [interrupt] = output.interrupts
    for paused in (output, graph.get_state(thread()), interrupt, *backend.ledger.pending()):
        receipt = approver.sign(paused)
        assert receipt["statement"]["request"] == interrupt.id
    with pytest.raises(ReceiptRefused, match="not in the policy"):
        backend.resume(graph, receipt)
    with pytest.raises(EvidenceError, match="paused in 2 places"):
        approver.sign({"__interrupt__": [interrupt, interrupt]})


def test_the_keys_go_with_the_approver(kind):
    approver = ThrowawayApprover()
    [key] = approver._keys.values()
    assert key.exists()
    del approver
    gc.collect(0)
    assert not key.parent.exists()
