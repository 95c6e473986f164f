"""A short run of the harness, the checks that it relies on, and a disk that fills at each page."""

import sqlite3

import pytest

from tests.faults import harness, judge
from tests.faults.app import LIMIT, LIMITED, ONCE, REPEATABLE, WRAPPED, Payment, Signature
from tests.support.shop import Effects, Shop


@pytest.mark.parametrize("database", harness.MIX)
def test_the_books_balance_after_faults(database, tmp_path):
    mix = harness.MIX[database]
    outcome = harness.run(database, len(mix), seed=1, directory=tmp_path)
    assert outcome.problems == []
    assert set(outcome.faults) == set(mix)
    assert outcome.counts["errors"]
    assert outcome.counts["paid within a limit"]
    assert outcome.counts["payments"]


def test_after_faults_a_worker_leaves_each_thread_finished_or_in_a_list(tmp_path):
    outcome = harness.run("sqlite", 8, 1, tmp_path, without=["stall"], with_worker=True)
    assert outcome.problems == []
    assert outcome.faults["kill"]
    assert outcome.counts["payments"]


def paid(gate, attempt=1, key="k", amount=400):
    return Payment("t", gate, amount, *(() if gate == WRAPPED else ("r", attempt, key)))


@pytest.mark.parametrize(
    ("payments", "verdict", "problem"),
    [
        ([paid(ONCE)], "approve", None),
        ([paid(REPEATABLE), paid(REPEATABLE, 2)], "approve", None),
        ([paid(ONCE), paid(ONCE, 2)], "approve", "paid twice"),
        ([paid(ONCE), paid(ONCE)], "approve", "paid twice"),
        ([paid(REPEATABLE), paid(REPEATABLE, 2, "other")], "approve", "paid twice"),
        ([paid(WRAPPED), paid(WRAPPED)], "approve", "2 times on 1 signatures"),
        ([paid(WRAPPED)], "reject", "on 0 signatures"),
        ([paid(ONCE)], "reject", "lacks its signature"),
        ([paid(ONCE, amount=4000)], "approve", "lacks its signature"),
        ([paid(ONCE, 3)], "approve", "not on record"),
    ],
)
def test_the_judge_finds_what_it_is_there_for(payments, verdict, problem):
    signatures = [Signature("t", payments[0].gate, 400, "r", verdict)]
    passes = {("t", "r", 1), ("t", "r", 2)}
    found = list(judge.payments_and_signatures(payments, signatures, passes))
    assert [problem in text for text in found] == ([True] if problem else [])


def test_the_judge_finds_a_sum_over_the_limit():
    def by_rule(name, key):
        return Payment(name, LIMITED, LIMIT // 2, "r", 1, key, True)

    full = [by_rule("t0", "a"), by_rule("t0", "a"), by_rule("t1", "b"), by_rule("t5", "c")]
    assert not list(judge.within_the_limit(full, set()))
    assert list(judge.within_the_limit([*full, by_rule("t2", "d")], set()))
    assert not list(judge.within_the_limit([*full, by_rule("t2", "d")], {"t1"}))


def test_the_judge_finds_a_text_that_has_come_back():
    note = "note-0123456789abcdef"
    clean, back = {"checkpoints": b"[erased]"}, {"checkpoints": b"\x91" + note.encode()}
    assert not list(judge.erased_stays_erased({note}, clean))
    assert list(judge.erased_stays_erased({note}, back))
    assert not list(judge.rebuild_brings_nothing_back(back, back))
    assert list(judge.rebuild_brings_nothing_back(clean, back))


@pytest.mark.parametrize("kind", ["sqlite", "async-sqlite"])
def test_on_a_full_disk_nothing_is_paid_off_the_record(backend, keys, tmp_path):
    shop = Shop(backend, keys, Effects(tmp_path / "effects"))
    graph, failures = shop.refund_graph(), []
    for room in range(12):
        [(pages,)] = backend.sql("PRAGMA page_count")
        backend.wait(_pragma(backend, pages + room))
        config = {"configurable": {"thread_id": str(room)}}
        try:
            shop.approve(graph, shop.ask(graph, 100 + room, config))
        except sqlite3.OperationalError as error:
            failures.append(str(error))
        assert shop.paid.count(100 + room) <= len(shop.rows("pass", str(room))) <= 1
    assert set(failures) == {"database or disk is full"}
    assert shop.paid
    assert backend.ledger.verify().ok


def _pragma(backend, pages):
    async def limit():
        await backend.result(backend.saver.conn.execute(f"PRAGMA max_page_count = {pages}"))

    return backend.node(limit)()
