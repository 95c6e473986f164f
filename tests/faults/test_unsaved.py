"""A gate commits its request at once, so a crash can leave a request whose checkpoint is lost."""

import pytest

from langgraph_evidence import ReceiptRefused
from tests.support.shop import Effects, Shop


@pytest.mark.parametrize("durability", ["exit"])
@pytest.mark.parametrize("through", ["resume", "command"])
def test_a_receipt_does_not_start_an_unsaved_thread_with_no_input(
    backend, keys, tmp_path, monkeypatch, through
):
    def full(*_):
        raise OSError("no space left")

    shop = Shop(backend, keys, Effects(tmp_path / "effects"))
    graph = shop.refund_graph()
    with monkeypatch.context() as patch:
        patch.setattr(backend.saver, "_intercepted", full)
        with pytest.raises(OSError, match="no space"):
            shop.ask(graph)
    receipt = shop.sign(shop.waiting())

    with pytest.raises(ReceiptRefused) as refused:
        (backend.resume if through == "resume" else shop.answer)(graph, receipt)
    assert refused.value.code == "withdrawn"
    assert backend.get_state(graph).created_at is None
    assert backend.ledger.pending() == backend.ledger.ready() == []

    assert shop.approve(graph, shop.ask(graph))["status"] == "paid"
    assert shop.paid == [400]
    assert backend.ledger.verify().ok
