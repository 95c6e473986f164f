"""What a request tells its approver about the requests before it."""

from contextlib import suppress

import pytest
from langgraph.types import interrupt

from langgraph_evidence import gated
from langgraph_evidence.approval.request import SECTIONS, Request
from langgraph_evidence.record.rows import embed
from langgraph_evidence.requests import finding, opening
from tests.approval.paper import Paper
from tests.support.backend import thread
from tests.support.shop import State, append, fail_once, history, request_id

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


def events(payload):
    return [(event["request"], event["what"]) for event in payload["request"]["history"]]


def say_no(shop, graph, payload, verdict="request_changes"):
    shop.backend.resume(graph, shop.sign(payload, verdict=verdict))
    return request_id(payload), verdict


@pytest.mark.parametrize(
    ("guarded", "inside", "after", "told"),
    [
        (False, None, None, "ran"),
        (False, None, "pause", "ran"),
        (False, None, "fail", "in_doubt"),
        (True, None, "fail", "ran"),
        (True, "fail", None, "in_doubt"),
    ],
)
def test_an_action_is_said_to_have_run_only_if_that_is_known(shop, guarded, inside, after, told):
    then = {None: lambda: None, "pause": lambda: interrupt("More?"), "fail": fail_once()}

    async def refund(state):
        if guarded:
            with suppress(ConnectionError):
                gated(name="refund")(lambda amount: then[inside]())(400)
        else:
            await shop.backend.gate({"amount": 400})
        then[after]()

    graph = shop.backend.chain(State, refund)
    with suppress(ConnectionError):
        shop.approve(graph, first := shop.ask(graph))
    [event] = shop.ask(graph)["request"]["history"]
    assert (event["request"], event["what"]) == (request_id(first), told)
    assert event["time"] == shop.rows("pass")[0].time
    doubt = f"may have run; check under the idempotency key {shop.rows('request')[0].key}"
    assert (doubt if told == "in_doubt" else "already ran") in event["detail"]


def test_a_review_tells_of_the_last_three_times_and_an_act_rule_of_none(shop):
    for name, amount, count in (("notify", 400, 3), ("refund", 40, 0)):
        graph = shop.refund_graph(name=name)
        for _ in range(5):
            shop.backend.invoke(graph, {"amount": amount})
        *earlier, last = [decision.request_id for decision in shop.decisions[-5:]]
        shown = shop.ledger.explain(last)["could_stop"]["shown"]["history"]
        assert [event["request"] for event in shown] == earlier[4 - count :]


def test_the_last_ten_events_are_told_in_order_and_each_with_its_cause(shop):
    graph = shop.refund_graph()
    asked = [shop.ask(graph)]
    for amount in range(401, 412):
        shop.edit(graph, {"amount": amount})
        asked.append(shop.pause(graph, None))
    assert events(asked[-1]) == [(request_id(each), "action_changed") for each in asked[1:-1]]
    last = asked[-1]["request"]["history"][-1]
    assert (last["detail"], last["time"]) == (
        "amount changed (410 -> 411)",
        asked[-1]["request"]["created"],
    )


def test_events_from_every_source_are_sorted_by_time_and_a_doubt_is_told_once(shop):
    graph = shop.refund_graph(fail_once())
    with pytest.raises(ConnectionError):
        shop.approve(graph, first := shop.ask(graph))
    second = shop.pause(graph, None)
    assert events(second) == [(request_id(first), "in_doubt")]
    no = say_no(shop, graph, second, "reject")
    third = shop.ask(graph)
    assert events(third) == [(request_id(first), "in_doubt"), no]
    assert third["request"]["history"][1]["time"] == shop.rows("receipt")[-1].time


def test_only_the_round_just_before_at_a_gate_of_this_name_hands_on_its_history(shop):
    refund, payment = shop.refund_graph(), shop.refund_graph(name="payment")
    one = say_no(shop, refund, shop.ask(refund, 400))
    two = say_no(shop, refund, shop.ask(refund, 500))
    say_no(shop, payment, shop.ask(payment, 700))
    third = shop.ask(refund, 600)
    assert events(third) == [one, two]
    shop.approve(refund, third)
    assert events(shop.ask(refund, 800)) == []
    assert events(shop.ask(refund, 500)) == [two]


def test_the_index_finds_what_is_no_longer_recent(shop, monkeypatch):
    monkeypatch.setattr(finding, "RECENT", 1)
    graph, other = shop.refund_graph(), shop.refund_graph(name="hire")
    shop.approve(graph, first := shop.ask(graph, 400))
    no = say_no(shop, graph, shop.ask(graph, 500))
    shop.backend.invoke(other, {"amount": 1})
    assert events(shop.ask(graph, 400)) == [(request_id(first), "ran"), no]


def test_the_rows_find_what_is_recent_when_the_index_is_edited(damaged_shop):
    shop = damaged_shop
    graph = shop.refund_graph()
    say_no(shop, graph, shop.ask(graph, 400))
    shop.backend.sql("UPDATE evidence_requests SET name = 'other'")
    assert history(shop.ask(graph, 500)) == ["request_changes"]


@pytest.mark.parametrize("items", [[1], {(1, 2), (3, 4)}], ids=["plain", "a set"])
def test_a_run_that_meets_many_actions_still_knows_one_that_comes_back(shop, monkeypatch, items):
    monkeypatch.setattr(finding, "RECENT", 2)

    async def notify(state):
        for amount in [*range(16), 14]:
            shop.decisions.append(await shop.backend.gate({"amount": amount, "items": items}))

    shop.backend.invoke(shop.backend.chain(State, notify), {})
    *_, same, _, last = (decision.request_id for decision in shop.decisions)
    shown = shop.ledger.explain(last)["could_stop"]["shown"]["history"]
    assert [event["request"] for event in shown] == [same]


def test_a_reason_that_was_erased_is_handed_on_as_unproven(shop):
    graph = shop.refund_graph()
    first = shop.ask(graph, 400)
    shop.backend.resume(graph, shop.sign(first, verdict="request_changes", reason="Ask Ada Byron."))
    two = say_no(shop, graph, shop.ask(graph, 500))
    shop.ledger.erase(thread="t", containing="Ada Byron", reason="Asked.")
    third = shop.ask(graph, 600)
    assert events(third) == [(request_id(first), "request_changes"), two]
    assert third["request"]["history"][0]["detail"] == "(unproven) Ask [erased]."


def test_an_event_that_lost_more_than_its_detail_is_not_handed_on(kind, keys):
    whole = {"request": "r", "what": "reject", "time": "t", "detail": "No."}
    events = [whole, whole | {"what": "ran"}, {"detail": "No."}, "[erased]"]
    header = Paper(keys).request.header
    request = Request.new(header, dict.fromkeys(SECTIONS) | {"history": events})
    del request.salts["/history/1/what"]
    assert opening._history(request) == [whole]
    assert opening._history(Request.new(header, dict.fromkeys(SECTIONS))) == []


def test_an_older_no_to_this_action_is_told_beside_the_round_just_before(shop):
    graph = shop.refund_graph()
    older = say_no(shop, graph, shop.ask(graph, 400))
    shop.approve(graph, shop.ask(graph, 500))
    last = say_no(shop, graph, shop.ask(graph, 600))
    assert events(shop.ask(graph, 400)) == [older, last]


def test_a_planted_no_and_a_copied_request_are_not_told_and_stop_nothing(damaged_shop, keys):
    shop = damaged_shop
    graph = shop.refund_graph()
    first = shop.ask(graph)
    no = shop.sign(first, keys.stranger, "reject")
    parts = {part: embed(no[part]) for part in ("statement", "signature")}
    append(shop, request_id(first), "receipt", approver="finance-lead", **parts)
    foreign = request_id(shop.ask(graph, config=thread("other")))
    [row] = shop.rows("request", "other")
    copied = {name: embed(row.fields[name]) for name in ("header", "checkpoints", "task", "place")}
    append(shop, foreign, "request", **copied)
    assert events(shop.ask(graph)) == []
