"""Each commit of a gated payment is lost in turn: before the server has it, and after."""

import itertools
from collections import Counter

import psycopg
import pytest

from tests.support.backend import thread
from tests.support.pools import open_saver
from tests.support.proxy import Proxy


@pytest.mark.parametrize("durability", ["sync"])
@pytest.mark.parametrize(("kind", "what"), [("postgres", "commit"), ("async-postgres", "answer")])
def test_no_row_is_doubled_or_skipped_and_no_signature_pays_twice(shop, backend, what):
    proxy = backend.enter(Proxy(backend.db))
    graph = shop.refund_graph(saver=open_saver(backend, "pool", proxy.url, prepare_threshold=None))

    def step(name, amount):
        state = backend.get_state(graph, thread(name))
        if pending := backend.ledger.pending(name):
            shop.approve(graph, pending[0])
        elif backend.ledger.ready(name):
            backend.resume_ready(graph)
        elif state.tasks or not state.created_at:
            backend.invoke(graph, None if state.tasks else {"amount": amount}, thread(name))
        else:
            return state.values["status"]

    for nth in itertools.count():
        name, amount, status, failures = str(nth), 100 + nth, None, 0
        proxy.lose(what, after=nth)
        for _ in range(8):
            try:
                status = status or step(name, amount)
            except psycopg.OperationalError:
                failures += 1
        assert status == "paid"
        if proxy.lost == nth:
            break
        assert failures == 1, "the caller must hear of a commit that may have failed"

        rows = list(backend.ledger.rows(name))
        passes = Counter(row.request for row in rows if row.kind == "pass")
        assert set(passes.values()) == {1}
        assert 1 <= shop.paid.count(amount) <= len(passes)
        started = Counter(row.fields["run"] for row in rows if row.kind == "run")
        assert set(started.values()) == {1}
        assert {row.fields["run"] for row in rows if row.fields.get("run")} == set(started)
        outcomes = Counter(row.request for row in rows if row.kind == "outcome")
        assert set(outcomes.values()) == {1}
        assert outcomes.total() == shop.paid.count(amount)
    assert nth > 10
    assert backend.ledger.verify().ok
