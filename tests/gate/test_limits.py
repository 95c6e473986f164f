"""Sums and counts for each key, across threads, counted from the rows."""

import itertools
import json
from contextlib import suppress

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence import EvidenceError, Ledger, Policy
from langgraph_evidence.approval import totals
from langgraph_evidence.export import checking
from langgraph_evidence.record.canonical import later, timestamp
from langgraph_evidence.requests import meter
from langgraph_evidence.store import waiting
from langgraph_evidence.worker import Worker
from tests.support.backend import TIMEOUT, Backend, payloads, thread
from tests.support.cli import run
from tests.support.exports import resum
from tests.support.graphs import drop_triggers, stock_tables
from tests.support.keys import RULES
from tests.support.shop import Effects, Shop, State, append, fail_once, history, limited
from tests.support.waiting import eventually, started

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
DAILY = limited('{ per = ["email"], sum = "amount", max = 100, window = "24h" }')
ONCE = limited('{ per = ["order"], max = 1 }')
ADA = "ada@example.com"
TABLES = ("evidence_measures", "evidence_shares", "evidence_totals")


@pytest.fixture(params=[1, 50], ids=["running total", "few lines"])
def either_count(request, monkeypatch):
    monkeypatch.setattr(meter, "MANY", request.param)


@pytest.fixture
def refund(shop):
    """Refunds in a new thread each time, and returns the payload if that waits."""
    graph, numbers = shop.action_graph(), itertools.count(1)

    def refund(amount, email=ADA, graph=graph, **more):
        given = {"action": {"amount": amount, "email": email, **more}}
        paused = payloads(shop.backend.invoke(graph, given, thread(f"t{next(numbers)}")))
        return paused[0] if paused else None

    refund.graph = graph
    return refund


def test_a_sum_holds_for_each_key_and_leaves_with_its_window(shop, refund, let_pass, either_count):
    policy = shop.change_policy(DAILY)
    refund(50)
    let_pass(hours=12)
    refund(30.5)
    over = refund(19.6)
    assert "sum of amount per email, which stands at 80.5 of 100 in 24 hours" in over["description"]
    assert history(over) == ["counted", "counted", "over_limit"]
    refund(19.5), refund(50, "bob@example.com")
    assert shop.paid == [50, 30.5, 19.5, 50]
    let_pass(hours=25)
    assert (refund(50), bool(refund(1))) == (None, True)
    let_pass(days=30)
    assert (refund(50), refund(50), bool(refund(1))) == (None, None, True)
    assert shop.audit(policy) == []


def test_a_limit_without_a_window_holds_for_ever(shop, refund, let_pass):
    policy = shop.change_policy(ONCE)
    refund(5, order="A-1")
    let_pass(days=20 * 365)
    assert (bool(refund(5, order="A-1")), shop.paid, shop.audit(policy)) == (True, [5], [])


def test_a_gate_does_not_wait_for_one_with_another_key(shop, refund, kind, monkeypatch):
    if kind == "sqlite":
        pytest.skip("SQLite has one writer at a time")
    shop.change_policy(DAILY)
    refund(1)
    count = meter.Meter.count

    def with_its_key_locked(*given):
        monkeypatch.setattr(meter.Meter, "count", count)
        started(refund, 2, "bob@example.com").result(TIMEOUT)
        return count(*given)

    monkeypatch.setattr(meter.Meter, "count", with_its_key_locked)
    with Backend("postgres", shop.backend.db, shop.backend.saver.policy, setup=False) as other:
        graph = Shop(other, shop.keys, shop.effects).action_graph()
        other.invoke(graph, {"action": {"amount": 3, "email": ADA}})
    assert sorted(shop.paid) == [1, 2, 3]


def test_a_new_limit_waits_for_a_pass_that_is_under_way(shop, refund, kind, policy, monkeypatch):
    if kind == "sqlite":
        pytest.skip("SQLite has one writer at a time")
    shop.change_policy(ONCE)
    refund(5, "bob@example.com", order="A-1")  # So that the tables are there.
    shop.change_policy(DAILY)
    count, first = meter.Meter.count, []

    def before_it_commits(*given):
        monkeypatch.setattr(meter.Meter, "count", count)
        first.append(started(refund, 50))
        blocked = "SELECT 1 FROM pg_locks JOIN pg_database ON database = oid"
        blocked += " WHERE NOT granted AND datname = current_database()"
        eventually(lambda: first[0].done() or shop.backend.sql(blocked))
        return count(*given)

    monkeypatch.setattr(meter.Meter, "count", before_it_commits)
    with Backend("postgres", shop.backend.db, policy, setup=False) as other:
        graph = Shop(other, shop.keys, shop.effects).action_graph()
        other.invoke(graph, {"action": {"amount": 50, "email": ADA}})
    first[0].result(TIMEOUT)
    assert (bool(refund(1)), shop.paid) == (True, [5, 50, 50])


def test_what_passed_before_the_limit_or_by_signature_counts(shop, refund, monkeypatch):
    monkeypatch.setattr(waiting, "BATCH", 2)
    first = shop.change_policy()
    refund(10), refund(10), refund(10), refund(10, "bob@example.com")
    shop.approve(refund.graph, refund(60))
    shop.backend.resume(refund.graph, shop.sign(refund(70), verdict="reject"))
    refund(80)
    assert shop.backend.sql("SELECT format FROM evidence_meta") == [(1,)]
    second = shop.change_policy(DAILY)
    assert "90 of 100" in refund(11)["description"]
    assert (refund(10), shop.audit(first, second)) == (None, [])
    assert shop.backend.sql("SELECT format FROM evidence_meta") == [(2,)]


def test_a_worker_whose_policy_lacks_the_limit_still_adds_to_it(shop, refund, policy, either_count):
    shop.change_policy(DAILY)
    refund(10), refund(10)
    refund(50, graph=shop.action_graph(saver=shop.backend.open(policy)))
    assert "70 of 100" in refund(31)["description"]


def test_a_number_and_its_text_are_one_key(shop, refund):
    policy = shop.change_policy(ONCE)
    waits = [bool(refund(5, order=order)) for order in (17, "17", 17.0, "017", True, "true")]
    assert (waits, shop.audit(policy)) == ([False, True, True, False, False, False], [])


def test_a_negative_amount_takes_nothing_off(shop, refund):
    policy = shop.change_policy(DAILY, ("gt = 0, ", ""))
    refund(50), refund(-500), refund(50)
    assert ("100 of 100" in refund(1)["description"], shop.audit(policy)) == (True, [])


@pytest.mark.parametrize("order", [None, [1], {"id": 1}])
def test_an_action_that_a_limit_cannot_count_is_denied(shop, refund, order):
    policy = shop.change_policy(ONCE)
    refund(5, order=order)
    assert "small-refund cannot be evaluated: order is" in shop.decisions[-1].reason
    assert (shop.paid, shop.audit(policy)) == ([], [])


def test_a_retry_counts_once_and_an_action_in_doubt_counts(shop, refund, let_pass, either_count):
    policy = shop.change_policy(DAILY)
    refund(10)
    failing = shop.action_graph(fail_once())
    with suppress(ConnectionError):
        refund(50, graph=failing)
    assert "60 of 100" in refund(41)["description"]
    let_pass(hours=12)
    shop.backend.invoke(failing, None, thread("t2"))
    assert (shop.paid, "60 of 100" in refund(41)["description"]) == ([10, 50, 50], True)
    let_pass(hours=25)
    refund(50)
    assert ("100 of 100" in refund(1)["description"], shop.audit(policy)) == (True, [])


def test_a_request_stays_with_people_when_its_limit_has_room_again(shop, refund, let_pass):
    policy = shop.change_policy(DAILY)
    refund(50), refund(50)
    payload = refund(20)
    let_pass(days=2)
    shop.backend.call(Worker(refund.graph), "run_once")
    assert shop.pause(refund.graph, None, thread("t3"))["digest"] == payload["digest"]
    shop.approve(refund.graph, payload)
    assert (shop.paid, shop.decisions[-1].approvers) == ([50, 50, 20], ("finance-lead",))
    assert shop.audit(policy) == []


def test_other_traffic_voids_a_signature_only_once_the_limit_is_reached(shop, refund):
    budget = (
        'name = "large-refund"',
        'name = "large-refund"\nlimits = [{ sum = "amount", max = 1000 }]',
    )
    policy = shop.change_policy(budget)
    first, second, third = refund(400), refund(400), refund(400)
    shop.approve(refund.graph, second), shop.approve(refund.graph, first)
    assert "now denies" in shop.refused(refund.graph, shop.sign(third)).message
    assert "Near misses: rule 'large-refund' limits" in shop.decisions[-1].reason
    assert (shop.paid, shop.audit(policy)) == ([400, 400], [])


def test_only_the_first_payment_to_a_payee_can_be_made_to_wait(shop, refund):
    first = '[[rules]]\nname = "new"\naction = "*"\nband = "halt"\nroles = ["finance"]\n'
    policy = shop.change_policy(rules=first + 'limits = [{ per = ["email"], max = 1 }]\n' + RULES)
    shop.approve(refund.graph, refund(5))
    assert (refund(6), shop.paid, shop.audit(policy)) == (None, [5, 6], [])


def test_a_slow_clock_sees_what_a_fast_one_let_through(shop, refund, let_pass, either_count):
    policy = shop.change_policy(DAILY)
    let_pass(minutes=3)
    refund(50)
    let_pass(minutes=0)
    refund(40)
    assert "90 of 100" in refund(20)["description"]
    assert "counted" in shop.rows("pass", "t2")[0].fields
    assert shop.audit(policy) == []


def test_an_erased_key_leaves_no_trace_and_no_longer_counts(shop, refund, either_count):
    policy = shop.change_policy(DAILY)
    refund(50), refund(30), refund(5, "bob@example.com"), refund(20)
    shop.ledger.erase(thread="t1", reason="Too old.")
    assert refund(50) is None
    assert shop.audit(policy) == []
    shop.ledger.erase(containing=ADA, personal=True, reason="Asked.")
    assert shop.backend.sql("SELECT thread_id FROM evidence_shares") == [("t3",)]
    assert shop.backend.sql("SELECT * FROM evidence_totals") == []
    assert (refund(50), shop.audit(policy)) == (None, [])
    assert any("recounted only in part" in note for note in shop.ledger.verify().notes)


def test_erasing_another_field_or_deleting_a_thread_frees_nothing(shop, refund):
    policy = shop.change_policy(ONCE)
    refund(5, order="A-1")
    shop.ledger.erase(thread="t1", personal=True, reason="Asked.")
    shop.backend.call(shop.backend.saver, "delete_thread", "t1")
    assert (bool(refund(5, order="A-1")), shop.audit(policy)) == (True, [])


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM evidence_shares WHERE thread_id = 't1'",
        "UPDATE evidence_shares SET amount = '1'",
        "UPDATE evidence_shares SET amount = 'x'",
        "UPDATE evidence_shares SET time = '2000'",
        "UPDATE evidence_shares SET thread_id = 'nobody'",
        "UPDATE evidence_totals SET total = '0'",
        "UPDATE evidence_measures SET secret = 'abc'",
    ],
)
def test_an_edited_index_is_reported_and_rebuilt(shop, refund, monkeypatch, edit):
    monkeypatch.setattr(meter, "MANY", 1)
    shop.change_policy(DAILY)
    refund(50), refund(40)
    shop.backend.sql(edit)
    assert "index of limits differs" in shop.ledger.verify().problems[0].message
    assert shop.ledger.rebuild().ok
    assert "90 of 100" in refund(11)["description"]


def test_rebuild_also_mends_the_lines_of_a_count_that_was_interrupted(shop, refund):
    shop.change_policy(DAILY)
    refund(50), refund(40)
    shop.change_policy()
    shop.backend.sql("UPDATE evidence_measures SET seq = 0")
    shop.backend.sql("UPDATE evidence_shares SET amount = '1'")
    assert shop.ledger.rebuild().ok
    shop.change_policy(DAILY)
    assert "90 of 100" in refund(11)["description"]


@pytest.mark.parametrize("junk", ["decision", "request"])
def test_a_row_that_spoils_a_used_request_does_not_hide_its_pass_from_a_new_limit(
    damaged_shop, junk
):
    shop, given = damaged_shop, {"action": {"amount": 5, "order": 1}}
    shop.backend.invoke(shop.action_graph(), given)
    [opened] = shop.rows("request")
    append(shop, opened.request, junk, header=opened.header)
    shop.change_policy(ONCE)
    assert payloads(shop.backend.invoke(shop.action_graph(), given, thread("again")))
    assert shop.paid == [5]


def test_a_pass_over_an_emptied_index_is_a_problem_for_good(damaged_shop):
    shop = damaged_shop
    shop.change_policy(ONCE)
    for name in "ab":
        shop.backend.sql("DELETE FROM evidence_shares")
        given = {"action": {"amount": 5, "order": 1}}
        shop.backend.invoke(shop.action_graph(), given, thread(name))
    shop.ledger.rebuild()
    for report in (shop.ledger.verify(), shop.ledger.export(shop.effects.path.parent / "out")):
        [problem] = report.problems
        assert (problem.thread, "lower total" in problem.message) == ("b", True)


@pytest.mark.parametrize("ignored", [False, True])
def test_a_limit_is_recounted_though_another_of_its_rule_is_no_longer_known(
    backend, keys, tmp_path, monkeypatch, ignored
):
    shop = Shop(backend, keys, Effects(tmp_path / "effects"))
    shop.change_policy(limited('{ per = ["email"], max = 9 }, { sum = "amount", max = 100 }'))
    with monkeypatch.context() as patched:
        if ignored:
            patched.setattr(totals, "exceeded", lambda *_: [])
        for name in "abc":
            given = {"action": {"amount": 50, "email": ADA}}
            backend.invoke(shop.action_graph(), given, thread(name))
    redacted = shop.ledger.export(tmp_path / "out", redact=True)
    assert shop.ledger.erase(containing=ADA, personal=True, reason="Asked.")
    for report in (redacted, shop.ledger.verify(), shop.ledger.export(tmp_path / "erased")):
        assert [problem.thread for problem in report.problems] == ["c"] * ignored


def test_an_export_cannot_date_itself_back_to_hide_that_passes_are_missing(shop, refund, tmp_path):
    shop.change_policy(DAILY)
    refund(40), refund(40)
    drop_triggers(shop.backend)
    own = (f"evidence_{name}" for name in ("rows", "values", "threads", "requests", "shares"))
    for table in (*stock_tables(shop.backend), *own):
        shop.backend.sql(f"DELETE FROM {table} WHERE thread_id = 't1'")
    shop.ledger.seal(shop.keys.stranger, seal := tmp_path / "seal")
    shop.ledger.export(out := tmp_path / "out")
    manifest = json.loads((out / "manifest.json").read_text())
    (out / "manifest.json").write_text(json.dumps(manifest | {"time": later(timestamp(), -3600)}))
    resum(out)
    assert [each.code for each in checking.check(out, (), [str(seal)]).findings] == ["limit_total"]


def test_your_limits_are_held_against_a_log_that_had_none(shop, refund):
    logged = shop.change_policy()
    for _ in range(4):
        refund(40)
    yours = logged.replace(*DAILY)
    assert (shop.audit(yours), shop.audit(yours, logged)) == (["outside_policy"] * 2, [])


def test_part_of_a_log_is_checked_without_an_alarm(shop, refund):
    policy = shop.change_policy(DAILY)
    refund(50), refund(40)
    shop.ledger.export(out := shop.effects.path.parent / "t2", threads="t2")
    for report in (shop.ledger.verify("t2"), checking.check(out)):
        assert (report.problems, report.findings) == ([], [])
        assert any("recounted only in part" in note for note in report.notes)
    assert shop.audit(policy, redact=True) == []


def test_a_log_without_the_tables_gets_them_when_a_policy_first_has_limits(shop, refund, tmp_path):
    refund(50)
    for table in TABLES:
        shop.backend.sql(f"DROP TABLE {table}")
    shop.ledger.cancel(refund(400)["request"]["id"], actor="clerk", reason="Format 2.")
    refund(40)
    assert shop.ledger.erase(thread="t2", reason="Asked.")
    assert shop.ledger.verify().ok
    (file := tmp_path / "limits.toml").write_text(shop.change_policy(DAILY))
    assert run("rebuild", "--limits", file, "--db", shop.backend.db).code == 0
    assert len(shop.backend.sql("SELECT * FROM evidence_shares")) == 2
    assert "90 of 100" in refund(11)["description"]


def test_an_encrypted_log_gains_no_plaintext(backend, keys, shop, monkeypatch):
    monkeypatch.setattr(meter, "MANY", 1)
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)
    policy = Policy.from_text(keys.policy_text().replace(*DAILY))
    backend.saver = saver = backend.open(policy, serde=serde)
    graph = shop.action_graph(saver=saver)
    for name in "abc":
        paused = backend.invoke(graph, {"action": {"amount": 43.21, "email": ADA}}, thread(name))
    assert "86.42 of 100" in payloads(paused)[0]["description"]
    for table in (*TABLES, "evidence_rows", "evidence_values"):
        stored = str(backend.sql(f"SELECT * FROM {table}"))
        assert not any(text in stored for text in ("'43.21", "86.42'", '"43.21', ADA))
    assert Ledger.open(backend.db).verify().ok
    assert Ledger.open(backend.db, serde=serde).erase(thread="a", reason="Asked.")
    assert len(backend.sql("SELECT * FROM evidence_shares")) == 1
    assert Ledger.open(backend.db, serde=serde).rebuild().ok
    assert shop.audit() == []


@pytest.mark.parametrize("edit", ['name = "large-refund"\nquorum = 2', 'name = "renamed"'])
def test_an_edit_of_its_rule_lets_no_waiting_request_through(shop, refund, let_pass, edit):
    before = shop.change_policy(DAILY)
    refund(50), refund(50), refund(20)
    let_pass(hours=25)
    after = shop.change_policy(DAILY, ('name = "large-refund"', edit))
    shop.backend.call(Worker(refund.graph), "run_once")
    assert "rule_changed" in history(shop.waiting())
    assert (shop.paid, shop.audit(before, after)) == ([50, 50], [])


def test_a_request_that_waited_while_a_review_rule_was_full_needs_no_review(shop, refund, let_pass):
    policy = shop.change_policy(DAILY, ('band = "act"', 'band = "review"\nroles = ["support"]'))
    refund(50), refund(50)
    let_pass(hours=23.5)
    waiting = refund(20)
    let_pass(hours=24.1)
    shop.approve(refund.graph, waiting)
    assert (shop.paid, shop.audit(policy)) == ([50, 50, 20], [])


def test_one_signed_first_payment_does_not_set_off_another_that_waits(shop, refund, let_pass):
    first = '[[rules]]\nname = "new"\naction = "*"\nband = "halt"\nroles = ["finance"]\n'
    first += 'expires = "1h"\nlimits = [{ per = ["email"], max = 1 }]\n'
    policy = shop.change_policy(rules=first + RULES)
    refund(50)
    shop.approve(refund.graph, refund(5))
    let_pass(hours=2)
    shop.backend.call(Worker(refund.graph), "run_once")
    assert shop.paid == [5]
    shop.approve(refund.graph, shop.waiting())
    assert (shop.paid, shop.audit(policy)) == ([5, 50], [])


@pytest.mark.parametrize("table", TABLES)
def test_a_dropped_table_comes_back_and_lifts_no_limit(shop, refund, table):
    policy = shop.change_policy(DAILY)
    refund(50), refund(40)
    for mend in (shop.ledger.rebuild, lambda: shop.backend.open(setup=True)):
        shop.backend.sql(f"DROP TABLE {table}")
        mend()
        assert "90 of 100" in refund(11)["description"]
    assert shop.audit(policy) == []


def test_one_rebuild_mends_an_emptied_list_of_measures(shop, refund):
    shop.change_policy(DAILY)
    refund(50)
    shop.backend.sql("DELETE FROM evidence_measures")
    assert (shop.ledger.rebuild().ok, refund(50), shop.ledger.verify().ok) == (True, None, True)


def test_the_sum_of_a_personal_field_is_refused(shop):
    with pytest.raises(EvidenceError, match=r"small-refund.*sum.*is personal"):
        shop.change_policy(limited('{ sum = "payee.iban", max = 1 }'))


def test_a_waiting_request_whose_rule_now_denies_does_not_pass_under_a_limit(
    shop, refund, let_pass
):
    before = shop.change_policy(DAILY)
    refund(50), refund(50), refund(20)
    let_pass(hours=25)
    after = shop.change_policy(
        DAILY,
        ('name = "large-refund"\naction = "refund"', 'name = "large-refund"\naction = "other"'),
    )
    shop.backend.call(Worker(refund.graph), "run_once")
    assert (shop.paid, shop.decisions[-1].verdict) == ([50, 50], "deny")
    assert shop.audit(before, after) == []


def test_an_erasure_takes_no_request_from_people(shop, refund, let_pass):
    policy = shop.change_policy(DAILY)
    refund(50), refund(50)
    refund(20, graph=(graph := shop.action_graph(context={"note": "Call Zed."})))
    shop.ledger.erase(containing="Call Zed.", reason="Asked.")
    let_pass(hours=25)
    shop.approve(graph, shop.pause(graph, None, thread("t3")))
    assert (shop.decisions[-1].approvers, shop.audit(policy)) == (
        ("finance-lead",),
        ["erased_field"],
    )


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_what_an_erasure_cut_off_holds_no_later_turn(shop, refund, let_pass):
    shop.change_policy(DAILY)
    refund(50), refund(50)
    refund(20, graph=(graph := shop.action_graph(context={"note": "Call Zed."})))
    shop.ledger.erase(containing="Call Zed.", reason="Asked.")
    let_pass(hours=25)
    shop.backend.invoke(graph, {"action": {"amount": 20, "email": ADA}}, thread("t3"))
    assert shop.paid == [50, 50, 20]


ONLY_SMALL = '[[rules]]\nname = "small"\naction = "*"\nband = "act"\nlimits = [{ max = 2 }]\n'


def test_the_denial_of_what_was_with_people_outlasts_a_retry(shop):
    async def refund(state):
        shop.decisions.append(await shop.backend.gate({"amount": 80}))
        fail()

    fail, graph = fail_once(), shop.backend.chain(State, refund)
    shop.pause(graph, {})
    shop.change_policy(rules=ONLY_SMALL)
    with pytest.raises(ConnectionError):
        shop.backend.invoke(graph, None)
    shop.backend.invoke(graph, None)
    assert [each.verdict for each in shop.decisions] == ["deny", "deny"]


def test_what_a_no_holds_can_be_signed_though_its_rule_is_gone(shop):
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), verdict="reject"))
    shop.change_policy(rules=ONLY_SMALL)
    shop.approve(graph, shop.ask(graph))
    assert shop.paid == [400]


def test_another_action_under_one_idempotency_key_is_a_finding(shop, monkeypatch):
    monkeypatch.setattr("langgraph_evidence.gate.choosing.new_id", lambda: "a" * 32)
    policy, graph = shop.change_policy(rules=ONLY_SMALL), shop.action_graph()
    for more in ({"order": 1}, {"order": 1}, {"order": 2}, {"order": 1, "note": ""}):
        shop.backend.invoke(graph, {"action": {"amount": 5, **more}})
    assert shop.audit(policy) == ["borrowed_key"] * 2


def test_a_pass_that_is_counted_long_after_its_time_is_a_finding(shop, refund, let_pass):
    policy = shop.change_policy(DAILY)
    let_pass(minutes=10)
    refund(50)
    let_pass(minutes=0)
    refund(40)
    assert shop.audit(policy) == ["limit_total"]


def test_an_erasure_of_a_keys_first_action_hides_no_later_difference(shop, monkeypatch):
    monkeypatch.setattr("langgraph_evidence.gate.choosing.new_id", lambda: "a" * 32)
    policy, graph = shop.change_policy(rules=ONLY_SMALL), shop.action_graph()
    for email in (ADA, "bob@example.com", "eve@example.com"):
        shop.backend.invoke(graph, {"action": {"amount": 5, "email": email}})
    shop.ledger.erase(containing=ADA, reason="Asked.")
    assert shop.audit(policy) == ["borrowed_key"]
