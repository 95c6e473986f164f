"""What a run's gates remember of the log lasts only until the thread has another row."""

import pytest

from langgraph_evidence.requests.lookups import Lookups
from langgraph_evidence.store import gate_rows
from tests.support.shop import request_id


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_rejection_that_someone_else_files_is_found_at_the_next_look(shop):
    lookups, payload = Lookups(), shop.ask(shop.refund_graph())

    def look():
        return shop.ledger._session.write("t", lambda txn: lookups.ids(txn, gate_rows.objected_to))

    assert look() == []
    shop.ledger.submit(shop.sign(payload, verdict="reject"))
    assert look() == look() == [request_id(payload)]
