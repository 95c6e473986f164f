"""`rebuild` through a saver's own ledger, after LangGraph's tables were dropped."""

import pytest

from tests.privacy.test_erase_threads import chat, shop
from tests.support.graphs import stock_content, stock_tables


def test_dropped_tables_come_back(backend):
    chat(backend, "t")
    before = stock_content(backend)
    for table in stock_tables(backend):
        backend.sql(f"DROP TABLE {table}")
    assert backend.ledger.rebuild().ok
    assert stock_content(backend) == before


@pytest.mark.parametrize("kind", ["async-sqlite"])
def test_also_in_a_database_in_memory(backend):
    saver = backend.open(db=":memory:")
    chat(backend, "t", "Kept.", saver)

    async def drop():
        await saver.conn.executescript("DROP TABLE checkpoints")

    backend.wait(drop())
    assert saver.ledger.rebuild().ok
    assert backend.get_state(shop(backend, saver)).values["note"] == "Kept."
