"""Which earlier request a call takes for its own."""

from types import SimpleNamespace

import pytest

from langgraph_evidence import GateError
from langgraph_evidence.approval import exact
from langgraph_evidence.approval.case import Case
from langgraph_evidence.requests import finding, today
from langgraph_evidence.store import requests
from tests.approval.paper import Paper
from tests.support.shop import State, append, fail_once, history, request_id


@pytest.mark.parametrize(
    ("kinds", "verdict", "taken"),
    [
        ("", None, True),
        ("decision", "approve", True),
        ("decision stopped", "reject", True),
        ("decision stopped", "request_changes", True),
        ("decision stopped", "deny", False),
        ("decision stopped replaced", "reject", False),
        ("decision pass", "approve", False),
        ("pass decision", "reject", False),
        ("withdrawn", None, False),
    ],
)
def test_only_an_open_request_or_a_standing_no_is_taken_over(keys, kinds, verdict, taken):
    paper = Paper(keys)
    for kind in kinds.split():
        paper.add(kind, verdict=verdict, approvers=[])
    assert finding._carries_on(paper.case) is taken


def interleaved(keys, story):
    """The cases of `a` and `b`, from words such as `a:request` in the order of the log."""
    papers, rows = {"a": Paper(keys), "b": Paper(keys)}, {"a": [], "b": []}
    for seq, word in enumerate(story.split(), 1):
        name, kind = word.split(":")
        if kind != "request":
            papers[name].add(kind, checkpoints={}, task="refund:2")
        row = papers[name].rows[-1]
        rows[name].append(type(row)(row.thread, seq, row.body))
    return Case.of(rows["a"]), Case.of(rows["b"])


@pytest.mark.parametrize(
    ("story", "met", "edits", "left"),
    [
        ("a:request b:request a:pass", True, False, True),
        ("b:request a:request a:stopped", True, False, True),
        ("a:request b:request a:pass", False, False, False),
        ("a:request b:request a:pass", True, True, False),
        ("a:request b:request", True, False, False),
        ("a:request a:pass b:request", True, False, False),
        ("a:request a:stopped b:request", True, False, False),
        ("b:request b:stopped a:request a:pass", True, False, False),
        ("a:request b:request b:refused a:pass b:bound", True, False, False),
        ("a:request b:request b:bound a:pass b:refused", True, False, True),
    ],
)
def test_a_request_is_left_to_a_sibling_only_if_both_waited_at_once(keys, story, met, edits, left):
    a, b = interleaved(keys, story)
    call = SimpleNamespace(edited=edits, met={a.id} if met else set())
    assert finding._belongs_to_another_call(b, [a, b], call) is left


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("by", ["itself", "nothing"])
def test_a_replacement_that_leads_nowhere_leaves_the_action_in_doubt(damaged_shop, by):
    shop = damaged_shop
    graph = shop.refund_graph(fail_once())
    with pytest.raises(ConnectionError):
        shop.approve(graph, first := shop.ask(graph))
    successor = request_id(first) if by == "itself" else "0" * 32
    append(shop, request_id(first), "replaced", by=successor, code="expired")
    assert (history(shop.pause(graph, None)), shop.paid) == (["in_doubt"], [400])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_an_action_in_doubt_that_was_partly_erased_is_not_taken_for_a_new_one(shop):
    fail = fail_once()

    async def refund(state):
        shop.pay(await shop.backend.gate({"amount": 40, "email": "ada@example.com"}))
        fail()

    graph = shop.backend.chain(State, refund)
    with pytest.raises(ConnectionError):
        shop.backend.invoke(graph, {})
    shop.ledger.erase(thread="t", personal=True, reason="Asked to be forgotten.")
    with pytest.raises(GateError, match="erased"):
        shop.backend.invoke(graph, None)
    assert shop.paid == [40]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_gate_takes_no_request_from_another_thread(shop, monkeypatch):
    """Anyone with INSERT can put a request with the same id there."""
    graph, threads, cases = shop.refund_graph(fail_once()), set(), requests.cases
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.ask(graph))
    shop.ledger.submit(shop.sign(shop.pause(graph, None), verdict="reject"))
    monkeypatch.setattr(requests, "cases", lambda one, ids: threads.add(one) or cases(one, ids))
    for amount in (500, 400):
        shop.edit(graph, {"amount": amount})
        shop.pause(graph, None)
    assert threads == {"t"}


def test_what_is_remembered_of_actions_hides_no_request_for_the_same_one(keys, monkeypatch):
    def given(value):
        yield from ()
        return value

    paper = Paper(keys, items=exact.Unordered([1, 2]))
    monkeypatch.setattr(requests, "cases", lambda _, ids: given(ids))
    monkeypatch.setattr(today, "facts_of", lambda _, ids: given([paper.facts for _ in ids]))
    too_many = dict.fromkeys(map(str, range(1000)), ("other", frozenset()))
    txn = SimpleNamespace(actions=too_many, thread="t", cipher=None)
    for items in ([1, 2], [2, 1]):  # A checkpoint gives a set back as a list, in any order.
        with pytest.raises(StopIteration) as done:
            next(finding._alike(txn, paper.ask({"items": items}), [paper.case.id]))
        assert done.value.value == [paper.facts]
    assert list(txn.actions) == [paper.case.id]
