"""`Ledger.pending`: its filters and its pages."""

from uuid import UUID

import pytest

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.store import waiting
from tests.support import remainders
from tests.support.backend import thread
from tests.support.shop import ESCALATING, LEAD_LOSES_ROLE, State, request_id

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
ORDER = ["context", "order"]


def threads(ledger, *args, **filters):
    return [payload["request"]["thread"] for payload in ledger.pending(*args, **filters)]


def test_a_role_is_listed_from_its_escalation_on(shop, let_pass):
    shop.change_policy(ESCALATING)
    graph = shop.refund_graph()
    shop.ask(graph, config=thread("old"))
    shop.ask(graph, 20_000, thread("other rule"))
    assert threads(shop.ledger, role="support") == threads(shop.ledger, role="fin") == []
    let_pass(hours=2)
    shop.ask(graph, config=thread("new"))
    shop.change_policy()  # The rule that a request was made under counts, as for its receipts.
    assert threads(shop.ledger, role="finance") == ["old", "other rule", "new"]
    assert threads(shop.ledger, role="support") == ["old"]
    assert threads(shop.ledger, approver="support-lead") == ["old"]
    assert threads(shop.ledger, approver="finance-lead", role="support") == ["old"]
    assert threads(shop.ledger, approver="support-lead", role="finance") == ["old"]


def test_a_role_is_not_listed_what_was_asked_before_the_rule_became_its_own(shop):
    shop.ask(graph := shop.refund_graph(), config=thread("old"))
    rule = 'name = "large-refund"\naction = "refund"\nband = "halt"\nroles = '
    shop.change_policy((f'{rule}["finance"]', f'{rule}["support"]'))
    shop.ask(graph, config=thread("new"))
    assert threads(shop.ledger, role="finance") == ["old"]
    assert threads(shop.ledger, role="support") == ["new"]


def test_an_approver_is_listed_what_they_can_still_sign(shop, backend):
    graph = shop.refund_graph()
    shop.ask(graph, config=thread("asked", actor="finance-lead"))
    shop.ledger.submit(shop.sign(shop.ask(graph, 20_000, thread("signed"))))
    shop.ledger.submit(shop.sign(shop.ask(graph, config=thread("no")), verdict="reject"))
    shop.ask(graph, config=thread("erased"))
    remainders.replace_field(shop.ledger, ORDER, [ORDER, "[erased]"], "erased")
    shop.ask(graph, config=thread("open"))
    for ledger in (shop.ledger, Ledger.open(backend.db)):
        assert threads(ledger) == ["asked", "signed", "erased", "open"]
        assert threads(ledger, approver="finance-lead", limit=1) == ["open"]
        assert threads(ledger, approver="finance-deputy") == ["asked", "signed", "open"]
        assert threads(ledger, approver="support-lead") == threads(ledger, approver="nobody") == []
    shop.change_policy(*LEAD_LOSES_ROLE)
    assert threads(shop.ledger, approver="finance-lead") == []
    backend.invoke(graph, None, thread("asked"))  # Only this thread logs the new policy.
    assert threads(Ledger.open(backend.db), approver="finance-lead") == ["open"]
    assert threads(Ledger.open(backend.db), approver="support-lead") == ["asked"]


def test_graph_and_scope_match_exactly(shop, backend):
    saver = backend.open(backend.policy, scope=("tenant", "region"))
    graph = backend.chain(State, shop.refund_node(), saver=saver)
    tenants = ["acme", "ACME", "a_me", 'é"\\%😀', 4, 42, True, UUID(int=1)]
    for number, tenant in enumerate(tenants):
        graph.name = f"graph-{number % 2}" + "_" * (number > 3)
        shop.ask(graph, config=thread(str(number), tenant=tenant, region="eu"))
    for number, tenant in enumerate(tenants):
        assert threads(shop.ledger, scope={"tenant": tenant}) == [str(number)]
    assert threads(shop.ledger, scope={"tenant": "42", "region": "eu"}) == ["5"]
    for other in ({"tenant": "%"}, {"tenant": 1}, {"tenant": 4, "region": "us"}, {"band": "halt"}):
        assert threads(shop.ledger, scope=other) == []
    first, second = shop.ledger.pending(graph="graph-1")
    assert shop.ledger.pending(graph="graph-1", limit=1) == [first]
    assert threads(shop.ledger, graph="graph-1", after=request_id(first)) == ["3"]
    shop.ledger.cancel(request_id(second), actor="clerk", reason="Twice.")
    graph.name = "graph-1"
    shop.ask(graph, config=thread("new", tenant=1, region="eu"))
    assert threads(shop.ledger, graph="graph-1") == ["1", "new"]
    assert threads(shop.ledger, graph="graph_1") == threads(shop.ledger, "0", graph="graph-1") == []


def test_pages_are_full_and_go_on_after_a_request_that_has_closed(shop, backend, monkeypatch):
    monkeypatch.setattr(waiting, "BATCH", 2)
    graph = shop.refund_graph()
    asked = [shop.ask(graph, config=thread(name)) for name in "gfedcba"]
    for payload in asked[1:4]:
        shop.ledger.submit(shop.sign(payload))
    backend.sql("UPDATE evidence_requests SET status = 'decided' WHERE thread_id = 'b'")
    assert shop.ledger.pending(limit=2) == [asked[0], asked[4]]
    shop.ledger.cancel(last := request_id(asked[4]), actor="clerk", reason="Twice.")
    assert threads(shop.ledger, after=last, limit=3) == ["b", "a"]
    assert threads(shop.ledger, after=request_id(asked[-1])) == []
    assert shop.ledger.rebuild().ok


def test_a_page_takes_as_many_queries_whatever_its_size(shop, backend, monkeypatch):
    graph, ledger, counts = shop.refund_graph(), Ledger.open(backend.db), []
    for name in "abcd":
        shop.ledger.submit(shop.sign(shop.ask(graph, 20_000, thread(name))))

    def counting(op, read=ledger._session.log.read):
        counts.append(0)
        op, rows = read(op), None
        try:
            while True:
                rows = yield op.send(rows)
                counts[-1] += 1
        except StopIteration as stop:
            return stop.value

    monkeypatch.setattr(ledger._session.log, "read", counting)
    assert [len(ledger.pending(approver="finance-deputy", limit=n)) for n in (1, 4)] == [1, 4]
    assert counts[0] == counts[1] > 0


def test_a_bad_filter_is_named(shop):
    bad = {"role": ["finance"], "graph": "\0", "scope": {"tenant": None}, "limit": 0}
    for name, value in bad.items():
        with pytest.raises(EvidenceError, match=name):
            shop.ledger.pending(**{name: value})
    with pytest.raises(EvidenceError, match="there is no request 'abc'"):
        shop.ledger.pending(after="abc")
