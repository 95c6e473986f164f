"""A policy run over recorded actions gives what the gate would have."""

import itertools
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, StateGraph
from pydantic import BaseModel, ValidationError

from langgraph_evidence import EvidenceError, Ledger, Policy, gated, gated_interrupt
from langgraph_evidence.history import actions
from tests.support import remainders
from tests.support.backend import payloads, thread
from tests.support.cli import run
from tests.support.models import ScriptedModel, calls
from tests.support.shop import EDITABLE, EXPIRING, LOOSER, Proposed, fail_once, limited
from tests.support.tooling import Desk, either_way

one_saver = pytest.mark.parametrize("kind", ["sqlite"])
both_databases = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
DAILY = limited('{ per = ["email"], sum = "amount", max = 100, window = "24h" }')
ADA = "ada@example.com"


@pytest.fixture
def refund(shop):
    """Refunds in a new thread each time, and returns the payload if that waits."""
    numbers = itertools.count(1)

    def refund(amount, email=ADA, graph=None):
        given = {"action": {"amount": amount, "email": email}}
        paused = shop.backend.invoke(graph or refund.graph, given, thread(f"t{next(numbers)}"))
        return next(iter(payloads(paused)), None)

    refund.graph = shop.action_graph()
    return refund


@pytest.fixture
def text(keys):
    def edited(*edits):
        text = keys.policy_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        return text

    return edited


@pytest.fixture
def backtest(backend, text):
    return lambda *edits, **period: backend.ledger.backtest(
        Policy.from_text(text(*edits)), **period
    )


def changes(result):
    return [(one["thread"], one["was"]["band"], one["now"]["band"]) for one in result["changed"]]


def bands(result):
    return {band: number for band, number in result["bands"].items() if number}


@both_databases
def test_bands_changes_and_signatures(shop, refund, backtest, let_pass):
    refund(40), refund(80), refund("lots"), refund(20_000)
    let_pass(days=2)
    refund(400)
    before = list(shop.ledger.rows())
    result = backtest(LOOSER)
    assert (bands(result), changes(result)) == (
        {"act": 2, "halt": 2, "deny": 1},
        [("t2", "halt", "act")],
    )
    used = [(one["rule"], one["band"], one["actions"]) for one in result["rules"] if one["actions"]]
    assert used == [
        ("small-refund", "act", 2),
        ("huge-refund", "halt", 1),
        ("large-refund", "halt", 1),
        ("small-refund", "deny", 1),
    ]
    assert [result["signatures"][key] for key in ("total", "per_day", "on_busiest_day")] == [
        3,
        1.0,
        2,
    ]
    assert result["recorded_signatures"]["total"] == 4
    assert changes(backtest(("quorum = 2", "quorum = 1"))) == [("t4", "halt", "halt")]
    assert backtest(until=datetime.now(UTC) + timedelta(1))["actions"] == 4
    assert list(shop.ledger.rows()) == before


@both_databases
def test_the_policy_in_force_changes_nothing(shop, refund, backtest, let_pass):
    """Each of these would fill the limit, or leave it room, if it were counted another way."""
    shop.change_policy(DAILY, EDITABLE)
    shop.backend.resume(refund.graph, shop.sign(refund(400), verdict="reject"))
    slow = refund(300)
    shop.backend.resume(refund.graph, shop.sign(refund(200), edit={"amount": 30}))
    assert (refund(50), bool(refund(21)), refund(20)) == (None, True, None)
    let_pass(hours=25)
    assert refund(50) is None
    shop.approve(refund.graph, slow)
    assert refund(1)
    result = backtest(DAILY, EDITABLE)
    assert (bands(result), changes(result)) == ({"act": 3, "halt": 5}, [])


@one_saver
def test_what_would_halt_counts_as_approved_and_what_is_denied_does_not(refund, backtest):
    refund(50), refund(40), refund(30), refund(10), refund(50, "bob@example.com")
    assert changes(backtest(DAILY)) == [("t3", "act", "halt"), ("t4", "act", "halt")]
    no_more = ('"large-refund"\naction = "refund"', '"large-refund"\naction = "other"')
    assert changes(backtest(DAILY, no_more)) == [("t3", "act", "deny")]


@one_saver
def test_a_limit_on_a_halt_rule_is_also_counted_with_slow_approvals(
    backend, refund, text, let_pass, tmp_path
):
    refund(5), refund(6), refund(7)
    let_pass(hours=25)
    refund(8)
    first = '[[rules]]\nname = "new"\naction = "*"\nband = "halt"\nroles = ["finance"]\n'
    first += 'limits = [{ per = ["email"], max = 1 }]\n'
    (file := tmp_path / "new.toml").write_text(text().replace("[[rules]]", f"{first}[[rules]]", 1))
    result = backend.ledger.backtest(file)
    assert (result["signatures"]["total"], result["slow_signatures"]["total"]) == (1, 3)
    shown = run("backtest", file, "--db", backend.db).out
    assert "if each takes a day 3 1.5" in " ".join(shown.split())
    assert backend.ledger.backtest(Policy.from_text(text(DAILY)))["slow_signatures"] is None


@one_saver
def test_traffic_before_the_period_counts_while_it_is_in_a_window(refund, backtest, let_pass):
    refund(50), refund(50)
    for hours in (12, 30):
        let_pass(hours=hours)
        refund(10)
    since = datetime.now(UTC) + timedelta(hours=6)
    result = backtest(DAILY, since=since)
    assert (result["actions"], changes(result)) == (2, [("t3", "act", "halt")])
    assert bands(backtest(limited("{ max = 2 }"), since=since)) == {"halt": 2}


@one_saver
def test_one_action_counts_once(shop, refund, backtest, let_pass, monkeypatch):
    monkeypatch.setattr(actions, "PAGE", 1)
    shop.change_policy(EXPIRING)
    graph = shop.action_graph(fail_once())
    with suppress(ConnectionError):
        refund(40, graph=graph)
    shop.backend.invoke(graph, None, thread("t1"))
    refund(400), refund(500)
    let_pass(hours=2)
    shop.backend.invoke(graph, None, thread("t2"))
    shop.edit(graph, {"action": {"amount": 600, "email": ADA}}, thread("t3"))
    shop.backend.invoke(graph, None, thread("t3"))
    assert (shop.paid, len(shop.ledger.decisions())) == ([40, 40], 5)
    assert bands(backtest(DAILY)) == {"act": 1, "halt": 2}


@one_saver
def test_a_rejection_holds_the_same_action_if_the_rejected_one_would_halt(
    shop, refund, backtest, let_pass
):
    shop.change_policy(DAILY)
    refund(50), refund(40)
    shop.backend.resume(refund.graph, shop.sign(refund(30), verdict="reject"))
    let_pass(hours=25)
    for amount, halts in ((20, False), (30, True)):
        given = {"action": {"amount": amount, "email": ADA}}
        assert bool(payloads(shop.backend.invoke(refund.graph, given, thread("t3")))) == halts
    for since in (None, datetime.now(UTC) + timedelta(hours=12)):
        assert changes(backtest(DAILY, since=since)) == []
    assert bands(backtest()) == {"act": 5}


@one_saver
@pytest.mark.parametrize("edits", [(), [("lte = 50", "lte = 5")]], ids=["same", "stricter"])
@pytest.mark.parametrize("how", ["edit", "fork"])
def test_a_rejection_holds_what_an_edit_makes_of_it(shop, refund, backtest, edits, how):
    shop.change_policy(*edits)
    shop.ledger.submit(shop.sign(refund(400), verdict="reject"))
    smaller, where = {"action": {"amount": 40, "email": ADA}}, thread("t1")
    if how == "edit":
        shop.edit(refund.graph, smaller, where)
    else:
        first = [*refund.graph.get_state_history(where)][-1]
        where = refund.graph.update_state(first.config, smaller, as_node=START)
    assert payloads(shop.backend.invoke(refund.graph, None, where))
    assert bands(backtest()) == {"halt": 2}


@one_saver
def test_signatures_on_retries_are_recorded_and_each_date_is_a_day(
    shop, refund, backtest, let_pass
):
    graph = shop.action_graph(fail_once())
    with suppress(ConnectionError):
        shop.approve(graph, refund(400, graph=graph))
    shop.approve(graph, *payloads(shop.backend.invoke(graph, None, thread("t1"))))
    let_pass(days=1)
    refund(400)
    result = backtest()
    assert (result["days"], result["recorded_signatures"]["total"]) == (2, 3)
    assert (result["signatures"]["total"], result["signatures"]["per_day"]) == (2, 1)


@one_saver
def test_observe_is_looked_through_on_both_sides(shop, refund, text):
    with pytest.warns(RuntimeWarning, match="observe is on"):
        shop.backend.saver.policy = observing = Policy.from_text("observe = true\n" + text())
    refund(400), refund("lots")
    result = shop.ledger.backtest(observing)
    assert (bands(result), changes(result)) == ({"halt": 1, "deny": 1}, [])
    assert (result["recorded"]["halt"], result["observe_ignored"]) == (1, True)


@one_saver
def test_an_erased_field_matters_only_to_a_rule_that_reads_it(shop, refund, backtest):
    refund(40), refund(40, "bob@example.com"), refund(40)
    shop.ledger.erase(thread="t1", containing=ADA, reason="Asked.")
    shop.ledger.erase(thread="t3", reason="Asked.")
    for edits, needs in (
        ((), {"t3": "amount"}),
        ([DAILY], {"t1": "email", "t3": "amount and email"}),
    ):
        result = backtest(*edits)
        assert {one["thread"]: one["needs"] for one in result["not_judged"]} == needs
        assert (bands(result), changes(result)) == ({"act": 3 - len(needs)}, [])


@one_saver
def test_unproven_text_is_not_judged_though_it_does_not_say_erased(backend, backtest):
    async def refund(state):
        await backend.gate(state["action"])

    backend.invoke(backend.chain(Proposed, refund), {"action": {"amount": 47}})
    remainders.replace(backend.ledger, lambda body: body.replace('"amount"],47]', '"amount"],900]'))
    result = backtest()
    assert (bands(result), len(result["not_judged"])) == ({}, 1)


@both_databases
def test_the_tool_calls_of_an_application_without_gates(backend, backtest):
    fail = fail_once()

    @tool
    def refund(amount: int, email: str):
        """Refund."""
        fail()

    @tool("Notify")
    def notify():
        """Notify."""

    wanted = [("refund", {"amount": amount, "email": ADA}) for amount in (40, 400, "lots")]
    model = ScriptedModel(replies=[calls(*wanted, ("Notify", {})), "Done."])
    retry = ToolRetryMiddleware(initial_delay=0, jitter=False)
    agent = create_agent(model, [refund, notify], middleware=[retry], checkpointer=backend.open())
    backend.invoke(agent, {"messages": [("user", "Go.")]})
    assert backtest()["actions"] == 0
    result = backtest(since="1d")
    assert (bands(result), result["tool_calls"]) == ({"act": 1, "halt": 1, "deny": 1}, 3)
    assert sorted(changes(result)) == [("t", "ungated", "deny"), ("t", "ungated", "halt")]
    assert "does not apply to" in result["warnings"][0]
    backend.ledger.erase(thread="t", containing=ADA, reason="Asked.")
    assert bands(backtest(since="1d")) == {"deny": 1}


@one_saver
@either_way
def test_a_tool_call_that_met_a_gate_counts_once(backend, keys, way, backtest):
    async def refund(amount: int):
        return "Paid."

    desk = Desk(backend, keys, way)
    desk.start([desk.tool(refund)], ("refund", {"amount": 40}), ("refund", {"amount": 400}))
    desk.answer()
    result = backtest(since="1d")
    assert (bands(result), result["tool_calls"]) == ({"act": 1, "halt": 1}, 0)


@one_saver
def test_tools_that_code_calls_have_no_id_and_count_once_all_the_same(shop, backtest):
    @tool
    @gated(name="payment")
    def send(amount: int):
        """Send."""
        shop.effects.add("paid", amount)

    @tool
    def notify():
        """Notify."""

    async def work(state):
        notify.invoke({}), notify.invoke({})
        send.invoke({"amount": 400})

    graph = shop.backend.chain(Proposed, work)
    shop.approve(graph, shop.pause(graph, {}))
    assert (shop.paid, bands(backtest(since="1d"))) == ([400], {"review": 2, "halt": 1})


@one_saver
def test_no_tool_call_hides_behind_an_error_or_another_call(backend, backtest):
    class Reply(BaseModel):
        id: int

    @tool
    def refund(amount: int):
        """Refund."""
        return Reply(id="unreadable" if amount == 400 else 1)

    @gated(name="payment")
    def pay(amount):
        refund.invoke({"amount": amount})

    def fails_after_paying(state):
        with suppress(ValidationError):
            refund.invoke({"amount": 400})

    def asks_once(state):
        gated_interrupt({"amount": 10}, name="refund")
        for amount in (4000, 10, 10):
            refund.invoke({"amount": amount})

    def wraps(state):
        pay(10)

    backend.saver.policy = Policy.from_text('[[rules]]\nname = "all"\naction = "*"\nband = "act"')
    counts = []
    for node in (fails_after_paying, asks_once, wraps):
        graph = StateGraph(dict).add_node("n", node).add_edge(START, "n").compile(backend.saver)
        graph.invoke({}, thread(node.__name__))
        result = backtest(since="1d")
        counts.append((result["tool_calls"], result["bands"]["halt"]))
    assert counts[:2] == [(1, 1), (3, 2)]
    assert counts[2][0] == 3


@one_saver
def test_an_encrypted_log_needs_its_key(backend, policy):
    async def refund(state):
        await backend.gate(state["action"])

    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    graph = backend.chain(Proposed, refund, saver=backend.open(policy, serde=serde))
    backend.invoke(graph, {"action": {"amount": 40}})
    with pytest.raises(EvidenceError, match="encrypted"):
        backend.ledger.backtest(policy)
    assert bands(Ledger.open(backend.db, serde=serde).backtest(policy)) == {"act": 1}


@one_saver
def test_the_command(damaged_shop, text, tmp_path):
    backend, file = damaged_shop.backend, tmp_path / "new.toml"
    file.write_text("observe = true\n" + text(LOOSER))
    words = ["backtest", file, "--db", backend.db]
    assert "With --since" in run(*words).out
    for name, gate in (("a", "refund"), ("b", "refund")):
        graph = damaged_shop.action_graph(name=gate)
        backend.invoke(graph, {"action": {"amount": 80}}, thread(name))
    odd = tool("re\x1b[2Jfund", description="Odd.")(lambda: None)

    async def call(state):
        odd.invoke({})

    backend.invoke(backend.chain(Proposed, call), {}, thread("c\x1b"))
    done = run(*words, "--since", "1d")
    assert "re\\u001b[2Jfund" in done.out
    assert (done.code, done.err, "\x1b" in done.out) == (0, "", False)
    assert "2 refund halt for 1 of finance (large-refund) act (small-refund) request" in " ".join(
        done.out.split()
    )
    assert "Signatures in all a day busiest day recorded 2 2 2 on" in " ".join(done.out.split())
    for (name,) in backend.sql("SELECT name FROM sqlite_master WHERE type = 'trigger'"):
        backend.sql(f"DROP TRIGGER {name}")
    backend.sql("UPDATE evidence_rows SET body = '{' WHERE thread_id = 'a' AND kind = 'request'")
    done = run(*words, "--json")
    assert (done.code, done.json["damaged"][0]["thread"]) == (1, "a")
    assert changes(done.json) == [("b", "halt", "act")]
    assert run("backtest", tmp_path / "none.toml", "--db", backend.db).code == 2
    assert "is not a time" in run(*words, "--since", "lately").err
