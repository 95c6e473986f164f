"""Archiving removes the row that says a signature was used. The signature must stay spent."""

import pytest

from langgraph_evidence import EvidenceError, GateError
from langgraph_evidence.record.canonical import timestamp
from tests.support.graphs import stock_tables

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


def copy_of(backend, tables):
    return {table: backend.sql(f"SELECT * FROM {table}") for table in tables}


def insert(backend, copy):
    for table, lines in copy.items():
        for line in lines:
            backend.saver.conn.execute(
                f"INSERT INTO {table} VALUES ({','.join('?' * len(line))})", line
            )
    backend.saver.conn.commit()


@pytest.mark.parametrize("verdict", ["approve", "reject"])
def test_rows_that_are_put_back_around_the_archived_row_open_no_gate(
    damaged_shop, tmp_path, verdict
):
    shop, backend = damaged_shop, damaged_shop.backend
    payload = shop.ask(graph := shop.refund_graph())
    tables = ["evidence_rows", "evidence_values", "evidence_requests", *stock_tables(backend)]
    waiting, approval = copy_of(backend, tables), shop.sign(payload)
    [(secret,)] = backend.sql("SELECT secret FROM evidence_threads")
    backend.resume(graph, approval if verdict == "approve" else shop.sign(payload, verdict=verdict))
    paid = shop.paid
    assert shop.ledger.archive(tmp_path / "archive", before=timestamp()).threads == ["t"]
    with pytest.raises(EvidenceError):
        backend.resume(graph, approval)

    [archived], rows = shop.ledger.rows("t"), waiting["evidence_rows"]
    padding = {*range(len(rows) + 1, archived.seq), archived.seq + 1}
    rows += [("t", seq, *rows[-1][2:]) for seq in padding]
    insert(backend, waiting)
    backend.sql(f"UPDATE evidence_threads SET secret = '{secret}'")
    with pytest.raises(GateError, match="removed or forged"):
        backend.resume(shop.refund_graph(saver=backend.open(backend.policy)), approval)
    assert shop.paid == paid
