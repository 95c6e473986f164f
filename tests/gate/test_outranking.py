"""Appended rows can move an approval to a gate. A later no to its action still outranks it."""

import pytest

from tests.support.shop import EDITABLE, State, append, request_id

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


def assert_asks_again(shop, graph, no):
    """Once the first request has been put where the last one stands."""
    first, *_, last = shop.rows("request")
    append(shop, last.request, "withdrawn", why="new input")
    append(shop, first.request, "carried", ns="", checkpoint=last.checkpoints[""])
    append(shop, first.request, "bound", task=last.task, checkpoints=last.checkpoints)
    shop.ledger.rebuild()
    before, refusal = shop.paid, shop.pause(graph, None)["refused"]
    assert f"since said no to this action, in request {request_id(no)}" in refusal["message"]
    assert shop.paid == before


@pytest.mark.parametrize(("edit", "rejected"), [(None, 400), (300, 400), (300, 300)])
def test_a_no_to_another_call_in_a_later_step_outranks_an_approval(shop, edit, rejected):
    async def elsewhere(state):
        await shop.backend.gate({"amount": rejected}, name="refund")

    shop.change_policy(EDITABLE)
    graph, other = shop.refund_graph(idempotent=True), shop.backend.chain(State, elsewhere)
    shop.backend.resume(graph, shop.sign(shop.ask(graph), edit=edit and {"amount": edit}))
    shop.backend.resume(other, shop.sign(no := shop.ask(other), verdict="reject"))
    shop.ask(graph)
    assert_asks_again(shop, graph, no)


def test_a_no_to_the_same_call_outranks_its_approval(shop):
    shop.ledger.submit(shop.sign(shop.ask(graph := shop.refund_graph())))
    [row] = shop.rows("request")
    append(shop, row.request, "bound", task="refund:0", checkpoints=row.checkpoints)
    shop.ledger.rebuild()
    shop.ledger.submit(shop.sign(no := shop.pause(graph, None), verdict="reject"))
    assert_asks_again(shop, graph, no)
