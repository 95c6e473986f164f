"""One signature pays once, among many processes and through failures."""

import sqlite3
from contextlib import contextmanager

import psycopg
import pytest
from langgraph.types import RetryPolicy

from langgraph_evidence import EvidenceError, ReceiptRefused
from tests.support.backend import payloads
from tests.support.shop import fail_once, history, request_id
from tests.support.workers import address, die_after_paying

RETRY = RetryPolicy(initial_interval=0.001, jitter=False, retry_on=ConnectionError)


def test_01_a_receipt_pays_once_in_another_process(shop, workers, policy_file):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    assert shop.paid == []
    assert workers.deliver(address(shop, policy_file), [receipt]) == ["paid"]
    assert shop.paid == [400]
    assert shop.backend.get_state(graph).next == ()


def test_08_eight_processes_resume_with_one_receipt_and_one_runs(shop, workers, policy_file):
    receipt = shop.sign(shop.ask(shop.refund_graph()))
    results = workers.deliver(address(shop, policy_file), [receipt] * 8)
    assert results.count("paid") == 1
    codes = [result.code for result in results if isinstance(result, ReceiptRefused)]
    assert len(codes) == 7
    assert set(codes) <= {"already_used", "busy"}
    assert (shop.paid, shop.effects.of("confirmed")) == ([400], ["paid"])
    assert shop.ledger.pending() == shop.ledger.ready() == []


def test_08_eight_processes_invoke_with_one_receipt_and_it_pays_once(shop, workers, policy_file):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    results = workers.deliver(address(shop, policy_file), [receipt] * 8, through="invoke")
    # A process that starts after the gate's node has ended meets no gate, and reads "paid".
    assert {result for result in results if not isinstance(result, ReceiptRefused)} == {"paid"}
    assert shop.paid == [400]
    assert shop.ledger.pending() == shop.ledger.ready() == []
    assert shop.backend.get_state(graph).next == ()


def test_09_approve_and_reject_at_once_make_one_decision(shop, workers, keys, policy_file):
    payload = shop.ask(shop.refund_graph())
    receipts = [shop.sign(payload), shop.sign(payload, keys.deputy, "reject")]
    results = workers.deliver(address(shop, policy_file), receipts)
    [status] = [result for result in results if not isinstance(result, ReceiptRefused)]
    assert shop.effects.of("confirmed") == [status]
    assert shop.paid == {"paid": [400], "reject": []}[status]
    assert len(shop.rows("decision")) == 1


def test_10_a_process_killed_after_the_gate_leaves_the_action_in_doubt(shop, policy_file):
    graph = shop.refund_graph()
    first = shop.ask(graph)
    receipt = shop.sign(first)
    die_after_paying(address(shop, policy_file), receipt, idempotent=False)
    assert shop.refused(graph, receipt).code == "in_doubt"
    _only_a_new_signature_pays_again(shop, graph, first, shop.waiting())


def test_10_an_idempotent_gate_passes_again_after_a_kill(shop, policy_file):
    graph = shop.refund_graph(idempotent=True)
    receipt = shop.sign(shop.ask(graph))
    die_after_paying(address(shop, policy_file), receipt, idempotent=True)
    assert shop.backend.resume(graph, receipt)["status"] == "paid"
    _was_repeated_under_one_key(shop)


@pytest.mark.parametrize("idempotent", [False, True], ids=["once", "idempotent"])
@pytest.mark.parametrize("retry", [RETRY, None], ids=["RetryPolicy", "invoke(None)"])
def test_11_a_node_that_fails_after_the_gate_repeats_only_if_idempotent(shop, retry, idempotent):
    graph = shop.refund_graph(fail_once(), retry=retry, idempotent=idempotent)
    first = shop.ask(graph)
    if retry:
        result = shop.answer(graph, shop.sign(first))
    else:
        with pytest.raises(ConnectionError):
            shop.approve(graph, first)
        result = shop.backend.invoke(graph, None)
    if idempotent:
        assert result["status"] == "paid"
        _was_repeated_under_one_key(shop)
    else:
        _only_a_new_signature_pays_again(shop, graph, first, *payloads(result))


def _only_a_new_signature_pays_again(shop, graph, first, second):
    assert request_id(second) != request_id(first)
    assert history(second) == ["in_doubt"]
    assert shop.paid == [400]
    assert shop.approve(graph, second)["status"] == "paid"
    assert shop.paid == [400, 400]
    assert len(set(shop.effects.of("key"))) == 1


def _was_repeated_under_one_key(shop):
    assert shop.effects.of("attempt") == [1, 2]
    assert len(set(shop.effects.of("key"))) == 1
    assert len(shop.rows("request")) == 1


@pytest.mark.parametrize("rows", ["true", "NEW.kind = 'pass'"], ids=["any row", "the pass row"])
def test_18_nothing_runs_while_the_log_cannot_be_written(shop, rows):
    graph = shop.refund_graph()
    receipt = shop.sign(shop.ask(graph))
    with _refusing(shop.backend, rows):
        shop.answer(graph, receipt)
    assert shop.paid == []
    shop.backend.resume(graph, receipt)
    assert shop.paid == [400]


def test_18_an_action_allowed_by_rule_does_not_run_unrecorded(shop):
    with _refusing(shop.backend, "NEW.kind = 'pass'"):
        shop.backend.invoke(shop.refund_graph(), {"amount": 20})
    assert shop.paid == []


@contextmanager
def _refusing(backend, condition):
    """The database refuses these rows, and the body must fail with the database's reason."""
    trigger = (
        f"CREATE TRIGGER broken BEFORE INSERT ON evidence_rows FOR EACH ROW WHEN ({condition})"
    )
    if backend.is_postgres:
        backend.sql(
            "CREATE FUNCTION broken() RETURNS trigger LANGUAGE plpgsql"
            " AS $$ BEGIN RAISE 'no room left'; END $$"
        )
        backend.sql(f"{trigger} EXECUTE FUNCTION broken()")
    else:
        backend.sql(f"{trigger} BEGIN SELECT RAISE(ABORT, 'no room left'); END")
    with pytest.raises((EvidenceError, sqlite3.Error, psycopg.Error), match="no room left"):
        yield
    backend.sql("DROP TRIGGER broken" + (" ON evidence_rows" if backend.is_postgres else ""))
