"""A gate's work does not grow with the rows of its thread that are about something else."""

import pytest

from tests.support.backend import thread


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_gate_takes_no_more_database_steps_in_a_long_thread(shop):
    graph, steps = shop.refund_graph(), []

    def pad(txn):
        yield from ()
        for _ in range(5000):
            txn.append("end", run="0", ended="finished")

    shop.ledger._session.write("long", pad)
    for name in ("short", "long"):
        shop.approve(graph, shop.ask(graph, 300, thread(name)))
        counted = []
        shop.backend.saver.conn.set_progress_handler(lambda c=counted: c.append(1), 10)
        shop.approve(graph, shop.ask(graph, 400, thread(name)))
        shop.backend.saver.conn.set_progress_handler(None, 0)
        steps.append(len(counted))
    assert steps[1] < 1.5 * steps[0]
