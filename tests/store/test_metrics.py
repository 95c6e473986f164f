import json
import subprocess
import sys
from typing import TypedDict

import pytest
from opentelemetry import metrics as otel
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader

from langgraph_evidence import ReceiptRefused, sign
from tests.support.backend import payloads, thread
from tests.support.shop import DENYING, request_id


class Order(TypedDict):
    amount: int


@pytest.fixture(scope="session")
def reader():
    changes = dict.fromkeys((Counter, Histogram), AggregationTemporality.DELTA)
    reader = InMemoryMetricReader(changes)
    otel.set_meter_provider(MeterProvider([reader], shutdown_on_exit=False))
    return reader


def collect(reader):
    """What was counted since the last call, as {name: {attribute values: value or count}}."""
    data = reader.get_metrics_data()
    return {
        metric.name: {
            tuple(point.attributes.values()): point.value
            if hasattr(point, "value")
            else point.count
            for point in metric.data.data_points
        }
        for resource in (data.resource_metrics if data else ())
        for scope in resource.scope_metrics
        for metric in scope.metrics
    }


@pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
def test_metrics_count_what_the_record_says_and_hold_no_content(backend, keys, reader, caplog):
    async def refund(state):
        await backend.gate({"amount": state["amount"], "to": "private@example.com"})

    collect(reader)
    graph = backend.chain(Order, refund)
    backend.invoke(graph, {"amount": 5}, thread("small"))
    backend.invoke(graph, {"amount": 300}, thread("waits"))
    [payload] = payloads(backend.invoke(graph, {"amount": 400}, thread("large")))
    with pytest.raises(ReceiptRefused):
        backend.resume(graph, sign(payload, keys.stranger, reason="Private."))
    backend.resume(graph, sign(payload, keys.lead, verdict="reject", reason="Private."))

    found, log = collect(reader), payload["request"]["log"]
    assert sum(found["evidence.rows"].values()) == len(list(backend.ledger.rows()))
    assert found["evidence.write.duration"][()] > 0
    assert found["evidence.requests"] == {("act",): 1, ("halt",): 2}
    assert found["evidence.verdicts"] == {("act", "approve"): 1, ("halt", "reject"): 1}
    assert found["evidence.time_to_sign"] == {("halt", "reject"): 1}
    assert found["evidence.refusals"] == {("not_authorized",): 1}
    assert (found["evidence.pending"][log, "halt"], found["evidence.pending"][log, "review"]) == (
        1,
        0,
    )
    assert found["evidence.pending.age"][log, "halt"] > 0
    assert "evidence.write.failures" not in found
    assert (
        f"refused (not_authorized): thread 'large', request {payload['request']['id']}"
        in caplog.text
    )
    assert "private" not in (repr(found) + caplog.text).lower()

    backend.sql("DROP TABLE evidence_values")
    with pytest.raises(Exception, match="run setup"):
        backend.invoke(graph, {"amount": 5}, thread("broken"))
    assert collect(reader)["evidence.write.failures"][("EvidenceError",)] >= 1


@pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
def test_metrics_count_requests_that_end_unsigned(shop, reader, let_pass):
    shop.change_policy(DENYING)
    graph = shop.refund_graph()
    cancelled, expiring = (shop.ask(graph, config=thread(name)) for name in "ab")
    collect(reader)
    shop.ledger.cancel(request_id(cancelled), actor="clerk", reason="Twice.")
    let_pass(hours=2)
    found, log = collect(reader), expiring["request"]["log"]
    stuck = {why: n for (of, why), n in found["evidence.attention"].items() if of == log}
    assert stuck == {"expired": 1, "stranded": 1, "failing": 0, "in_doubt": 0}
    assert found["evidence.verdicts"] == {("halt", "cancelled"): 1}
    for name in "ab":
        shop.backend.invoke(graph, None, thread(name))
    assert collect(reader)["evidence.verdicts"] == {("halt", "expired"): 1}


ABSENT = "import sys; sys.modules['opentelemetry'] = None"
BEFORE_1_30 = """
from opentelemetry import metrics
meter = type(metrics.get_meter("any"))
create = meter.create_histogram
meter.create_histogram = lambda self, name, unit="", description="": create(self, name)
"""


@pytest.mark.parametrize("prelude", [ABSENT, BEFORE_1_30], ids=["absent", "old"])
def test_without_a_current_opentelemetry_the_saver_works_and_is_silent(prelude):
    program = """
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from tests.support.graphs import chat_graph
with EvidenceSqliteSaver.from_conn_string(":memory:") as saver:
    chat_graph(saver).invoke({"messages": ["hi"]}, {"configurable": {"thread_id": "t"}})
    print(saver.ledger.verify().counts["checkpoints"])
"""
    done = subprocess.run([sys.executable, "-c", prelude + program], capture_output=True, text=True)
    assert (done.stderr, json.loads(done.stdout)) == ("", 3)
