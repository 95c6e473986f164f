"""The readers say of an open request what its gate would find under today's policy."""

from functools import reduce

import pytest

from langgraph_evidence.render import explanation
from tests.support.backend import thread
from tests.support.office import client_of, path
from tests.support.shop import LEAD_LOSES_ROLE, Effects, Shop, request_id


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_every_reader_follows_a_change_of_policy(backend, keys, make_policy, policy_file, tmp_path):
    shop = Shop(backend, keys, Effects(tmp_path / "effects"))
    graph = shop.refund_graph()
    huge, large = shop.ask(graph, 20_000, thread("huge")), shop.ask(graph, 400, thread("large"))

    def under(*edits):
        text = reduce(lambda text, edit: text.replace(*edit), edits, keys.policy_text())
        policy_file.write_text(text)
        backend.saver.policy = make_policy(text)
        return backend.ledger

    def listed(ledger, **filters):
        return [item["thread"] for item in ledger.decisions(**filters)]

    # The rows say that `large` is decided and `huge` is not. Each is wrong under one policy.
    for payload in (huge, large):
        under().submit(shop.sign(payload))
    ledger = under(*LEAD_LOSES_ROLE)
    ledger.submit(shop.sign(huge, keys.deputy))
    told = ledger.explain(request_id(large))
    assert (told["status"], told["verdict"]) == ("waiting", None)
    assert explanation.headline(told) == "The action refund is not decided."
    assert listed(ledger, status="waiting") == ["large", "huge"]
    assert listed(ledger, verdict="approve") == listed(ledger, approver="finance-lead") == []
    assert [one["waiting"] for one in ledger.threads()] == [1, 1]
    assert "Your decision" in client_of(backend.db, policy_file).get(path(large)).text

    ledger = under()
    told = ledger.explain(request_id(huge))
    assert (told["status"], told["answered"]["decision"]) == ("decided", None)
    assert "approved by finance-lead and finance-deputy" in explanation.headline(told)
    assert [item["status"] for item in ledger.decisions()] == ["decided"] * 2
    assert listed(ledger, status="decided", approver="finance-deputy") == ["huge"]
    assert listed(ledger, status="waiting") == []
    assert [one["waiting"] for one in ledger.threads()] == [0, 0]
    page = client_of(backend.db, policy_file).get(path(huge)).text
    assert "has yet to pick this up" in page
    assert "Your decision" not in page
