"""Listing decisions with their actions and outcomes, and searching the actions."""

import csv
import io
import random
import unicodedata

import pytest
from langchain_core.tools import ToolException
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command, interrupt

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.approval.request import walk
from langgraph_evidence.history import candidates, decisions
from langgraph_evidence.history.where import Containing, Where
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.render import decisions as rendering
from tests.benchmarks.fill import passed
from tests.support import cli
from tests.support.backend import thread
from tests.support.graphs import drop_triggers
from tests.support.shop import EDITABLE, EXPIRING, Effects, Shop, State, fail_once, request_id

on_both = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])
ACTIONS = {
    "a": {"order": "A-1", "amount": 400, "name": "J\u00fcrgen Stra\u00dfe", "rush": True},
    "b": {
        "order": "A-12",
        "amount": 500.5,
        "name": "\u0418\u0432\u0430\u043d",
        "due": "2026-03-01",
    },
    "c": {"order": "007", "amount": 4000, "items": [{"Price": "12.50"}, {"Price": 3}]},
    "d": {"order": "7", "amount": 60, "note": "x" * 700 + ' 100% "sure"_', "to": {"id": "Z"}},
}


def ask_all(shop, saver=None):
    graph = shop.action_graph(saver=saver)
    for name, action in ACTIONS.items():
        shop.backend.invoke(graph, {"action": action}, thread(name))


def found(ledger, **filters):
    return "".join(sorted(item["thread"] for item in ledger.decisions(**filters)))


SEARCHES = {
    "amount>500": "bc",
    "amount>400": "bc",
    "amount<400": "d",
    "amount >= 400": "abc",
    "amount<=400": "ad",
    "amount=400.00": "a",
    "amount!=400": "bcd",
    "ORDER=a-1": "a",
    "action.order==A-12": "b",
    "order=7": "cd",
    'order="007"': "c",
    "order>5": "cd",
    "name=J\u00dcRGEN STRASSE": "a",
    "name=ju\u0308rgen stra\u00dfe": "a",
    "name=\u0418\u0412\u0410\u041d": "b",
    "rush=True": "a",
    "due>2026-02-28": "b",
    "items.*.price>12": "c",
    "items[1].price>12": "",
    "to.id=z": "d",
    "id=z": "",
    "missing!=1": "",
}
TEXTS = {"a-1": "ab", "\u0438\u0432": "b", '0% "SURE"_': "d", "%": "d", "400": "ac", "order": ""}


@on_both
@pytest.mark.parametrize("encrypted", [False, True])
def test_actions_are_found_by_their_fields_in_any_case(
    backend, keys, tmp_path, monkeypatch, encrypted
):
    monkeypatch.setattr(candidates, "_AT_ONCE", 1)  # So that all but the newest need the index.
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16) if encrypted else None
    ask_all(Shop(backend, keys, Effects(tmp_path / "e")), backend.open(backend.policy, serde=serde))
    ledger = Ledger.open(backend.db, serde=serde)
    assert {each: found(ledger, where=[each]) for each in SEARCHES} == SEARCHES
    assert {each: found(ledger, containing=each) for each in TEXTS} == TEXTS
    assert found(ledger, where=["amount>100", "order=7"]) == "c"
    assert found(ledger, where=["amount>100"], containing="a-1") == "ab"
    assert ledger.decisions(thread="c")[0]["action"] == ACTIONS["c"]
    if encrypted:
        [listed] = backend.ledger.decisions(thread="a")
        assert (listed["action"], listed["outcome"]) == ("[encrypted]", "waiting")
        with pytest.raises(EvidenceError, match="encrypted"):
            backend.ledger.decisions(containing="A-1")
        assert backend.sql("SELECT 1 FROM evidence_values WHERE salt <> ''") == []


@on_sqlite
def test_the_command_applies_each_filter_to_its_list_and_its_spreadsheet(shop):
    ask_all(shop)
    graph = shop.refund_graph()
    shop.approve(graph, shop.ask(graph, 70, thread("e")))
    filters = {
        ("--where", "amount>100", "--where", "order=7"): "c",
        ("--containing", "a-1"): "ba",
        ("--outcome", "waiting"): "dcba",
        ("--signed-by", "finance-lead"): "e",
    }
    for options, threads in filters.items():
        command = "decisions", "--db", shop.backend.db, *options
        sheet = csv.DictReader(io.StringIO(cli.run(*command, "--csv").out))
        for items in (cli.run(*command, "--json").json, sheet):
            assert "".join(item["thread"] for item in items) == threads, options


@on_sqlite
def test_the_json_keeps_the_fields_of_the_first_release(shop):
    graph = shop.refund_graph()
    shop.approve(graph, shop.ask(graph))
    [item] = cli.run("decisions", "--json", "--db", shop.backend.db).json
    assert item.keys() >= {"request", "thread", "seq", "time", "rule", "decided", "expires"}
    told = [item[key] for key in ("name", "band", "status", "verdict", "approvers")]
    assert told == ["refund", "halt", "used", "approve", ["finance-lead"]]


@on_both
def test_the_index_lets_through_whatever_a_condition_holds_for(backend, monkeypatch):
    monkeypatch.setattr(candidates, "_CANDIDATES", 7)
    monkeypatch.setattr(candidates, "_AT_ONCE", 3)
    chance, session = random.Random(1), backend.ledger._session
    letters = "aAsS\u00df\u00e9E\u0301\u03a3\u03c2\u0416\u0436\u4e2d\ud55c%_!\\\"'1.],\n "
    numbers = [
        0,
        -1,
        0.1,
        1e-7,
        1e21,
        400,
        "400.00",
        "-1.5",
        "1e3",
        "+4",
        ".5",
        2**53 - 1,
        "",
        ".",
        "9" * 400,
    ]

    def text():
        return "".join(chance.choices(letters, k=chance.randint(1, 4)))

    actions = [{"amount": 1, "n": chance.choice(numbers), f"k{text()}": text()} for _ in range(60)]

    def write(txn, some):
        yield from ()
        for action in some:
            passed(txn, "refund", action)

    for at in range(0, len(actions), 20):
        session.write(f"t{at}", lambda txn, at=at: write(txn, actions[at : at + 20]))
    tried = [{"where": f"n{sign}{n}"} for n in numbers[:-3] for sign in ("=", ">", "<=")]
    for key, value in ([*action.items()][2] for action in actions[:30]):
        other = unicodedata.normalize(chance.choice(["NFC", "NFD"]), value.upper())
        tried += [{"where": f'{key.upper()}="{other}"'}, {"containing": other.strip() or "1"}]
    hits = 0
    for filters in tried:
        [(how, typed)] = filters.items()
        condition = (Where if how == "where" else Containing).parse(typed)
        expected = [each for each in actions if condition.holds([*walk(each, ("action",))])]
        listed = [item["action"] for item in backend.ledger.decisions(**filters, limit=100)]
        assert sorted(map(canonical, listed)) == sorted(map(canonical, expected)), filters
        hits += bool(expected)
    assert hits > 0.8 * len(tried)


@pytest.mark.parametrize(
    "typed", ["amount", ">5", "amount=>5", "amount<>5", "amount>", "amount>1,000", "amount>$5", 5]
)
def test_a_condition_that_could_be_misread_is_refused(typed):
    with pytest.raises(EvidenceError, match=r"condition|plain number"):
        Where.parse(typed)


@on_both
def test_nothing_erased_is_found_and_what_is_left_is_marked(shop, monkeypatch):
    monkeypatch.setattr(candidates, "_AT_ONCE", 1)
    ask_all(shop)
    shop.ledger.erase(containing="J\u00fcrgen", reason="Asked.")
    assert found(shop.ledger, containing="rgen") == found(shop.ledger, containing="erased") == ""
    assert found(shop.ledger, where="name!=x") == "b"
    [left] = shop.ledger.decisions(containing="stra")
    assert (left["action"]["name"], left["unproven"]) == ("[erased] Stra\u00dfe", ["action.name"])
    for form in ([], ["--csv"]):
        assert "(unproven) " in cli.run("decisions", "a", "--db", shop.backend.db, *form).out
    shop.ledger.erase(thread="a", reason="Asked.")
    assert found(shop.ledger, where="order=A-1") == ""
    assert shop.ledger.decisions(thread="a")[0]["action"] == "[erased]"


@on_sqlite
def test_a_corrected_action_is_listed_and_found_as_signed(shop):
    shop.change_policy(EDITABLE)
    graph = shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), edit={"amount": 300}))
    [item] = shop.ledger.decisions(where="amount=300")
    assert (item["before_correction"], found(shop.ledger, where="amount=400")) == (
        {"amount": 400},
        "",
    )
    assert "amount=300 (corrected)" in cli.run("decisions", "--db", shop.backend.db).out


@on_both
def test_each_request_says_what_became_of_its_action(shop, keys, let_pass):
    backend, plain = shop.backend, shop.refund_graph()
    shop.change_policy(EXPIRING)

    async def notify(state):
        await backend.gate({"amount": 1})

    async def refund(state):
        await shop.gated_payment(fail_once(ToolException), name="refund")(5)

    shop.approve(plain, shop.ask(plain, config=thread("paid")))
    backend.resume(plain, shop.sign(shop.ask(plain, config=thread("blocked")), verdict="reject"))
    backend.invoke(backend.chain(State, notify), {}, thread("reviewed"))
    shop.ledger.submit(shop.sign(shop.waiting(), keys.support, "reject"))
    with pytest.raises(ToolException):
        backend.invoke(backend.chain(State, refund), {}, thread("tool error"))
    with pytest.raises(ConnectionError):
        backend.invoke(shop.refund_graph(fail_once()), {"amount": 5}, thread("node error"))
    seen = []
    watching = shop.refund_graph(lambda: seen.extend(shop.ledger.decisions(outcome="in doubt")))
    backend.invoke(watching, {"amount": 5}, thread("running"))
    assert [item["thread"] for item in seen] == ["running"]
    shop.ask(plain, config=thread("expired"))
    let_pass(hours=2)
    shop.ledger.submit(shop.sign(shop.ask(plain, 20_000, thread("half signed"))))
    expected = {
        "ran": {"paid", "reviewed", "running"},
        "failed": {"tool error", "node error"},
        "not_run": {"blocked", "expired"},
        "waiting": {"half signed"},
        "in_doubt": set(),
    }
    for outcome, threads in expected.items():
        listed = shop.ledger.decisions(outcome=outcome)
        assert {item["thread"] for item in listed} == threads
        assert all(shop.ledger.explain(item["request"])["outcome"] == outcome for item in listed)
    lines = cli.run("decisions", "--db", backend.db).out.splitlines()
    said = {line.split("  ")[3]: " ".join(line.split()) for line in lines[1:] if line}
    assert "amount=1 ran rejected in review" in said["reviewed"]
    assert "amount=400 did not run rejected" in said["blocked"]
    signed = shop.ledger.decisions(signed_by="finance-lead")
    assert {item["thread"] for item in signed} == {"paid", "blocked", "half signed"}
    assert shop.ledger.decisions(signed_by="Finance-Lead") == []
    assert shop.ledger.decisions(signed_by="\udc80") == []


@on_sqlite
def test_whoever_is_told_to_check_a_payment_is_given_its_key(shop):
    graph = shop.refund_graph(fail_once())
    with pytest.raises(ConnectionError):
        shop.approve(graph, first := shop.ask(graph))
    again, [key] = shop.pause(graph, None), shop.effects.of("key")
    assert key in again["refused"]["message"]
    warning = next(
        x for x in cli.run("pending", "--db", shop.backend.db).out.splitlines() if "WARN" in x
    )
    assert key in warning
    assert shop.ledger.explain(request_id(first))["key"] == key
    next_turn = shop.ask(graph)["request"]["history"]
    assert [key in event["detail"] for event in next_turn if event["what"] == "in_doubt"] == [True]


@on_sqlite
def test_an_action_that_may_have_run_is_called_so_and_explained_with_its_key(shop):
    said = {}

    def read(outcome):
        [item] = shop.ledger.decisions()
        commands = ["decisions"], ["explain", item["request"]], ["pending", "--attention"]
        outs = (cli.run(*command, "--db", shop.backend.db).out for command in commands)
        said[outcome] = [" ".join(out.split()) for out in outs]

    def crash():
        read("in doubt")
        raise ConnectionError

    graph = shop.refund_graph(crash)
    with pytest.raises(ConnectionError):
        shop.approve(graph, shop.ask(graph))
    read("failed")
    [key] = shop.effects.of("key")
    for outcome in ("in doubt", "failed"):
        listed, explained, _ = said[outcome]
        assert f"amount=400 {outcome} approved" in listed
        assert f"for the idempotency key {key}" in explained
    assert f"Check under the idempotency key {key}" in said["failed"][2]


@on_sqlite
def test_a_resumed_run_keeps_its_app_version_unless_it_names_one(shop):
    graph = shop.refund_graph()
    shop.approve(graph, shop.ask(graph, config=thread(app_version="7")))
    payload = shop.ask(graph, 401, thread(app_version="8"))
    shop.backend.invoke(graph, Command(resume=shop.sign(payload)), thread(app_version="9"))
    shop.ask(graph, 402)
    assert [row.app_version for row in shop.rows("run")] == ["7", "7", "8", "9", None]


@on_sqlite
def test_a_spreadsheet_has_every_page_a_column_for_each_field_and_no_formula(shop, monkeypatch):
    monkeypatch.setattr(decisions, "_PAGE", 2)
    monkeypatch.setattr(candidates, "_CANDIDATES", 2)
    ask_all(shop)
    risky = ["=1+1", " +A1", "-2+3", "@SUM(A1)", "\t=A1", "a;=A1", 'a";"=A1', "\uff1dA1"]
    action = {"amount": 5, "fee": -1.5, "=key": 1, "cells": risky}
    shop.backend.invoke(shop.action_graph(), {"action": action}, thread("=t"))
    out = cli.run("decisions", "--csv", "--db", shop.backend.db).out
    assert out.startswith("\ufeffrequest,")
    by_thread = {line["thread"]: line for line in csv.DictReader(io.StringIO(out[1:]))}
    assert [*by_thread] == ["'=t", *"dcba"]
    assert (by_thread["c"]["action.items[0].Price"], by_thread["a"]["action.fee"]) == ("12.50", "")
    assert (by_thread["'=t"]["action.fee"], by_thread["'=t"]["outcome"]) == ("-1.5", "ran")
    for delimiter in ",;\t":
        cells = [
            cell for line in csv.reader(io.StringIO(out), delimiter=delimiter) for cell in line
        ]
        assert [c for c in cells if c.lstrip(' "').startswith((*"=+-@\uff1d",))] in ([], ["-1.5"])
    assert (
        len(cli.run("decisions", "--csv", "--limit", 2, "--db", shop.backend.db).out.split("\r\n"))
        == 4
    )


def test_a_long_action_keeps_its_amount_in_a_list_and_says_what_it_leaves_out():
    action = {"note": "x" * 90, "customer": "y" * 60, "email": "z" * 40, "amount": 4000}
    assert rendering.brief(action) == f'email="{"z" * 40}" amount=4000 (+2 not shown)'


@on_sqlite
def test_a_damaged_request_stays_listed_beside_the_others(damaged_shop):
    ask_all(shop := damaged_shop)
    shop.backend.sql("DROP TRIGGER evidence_rows_no_update")
    shop.backend.sql(
        "UPDATE evidence_rows SET body = '{' WHERE kind = 'request' AND thread_id = 'a'"
    )
    listed = {item["thread"]: (item["outcome"], item["action"]) for item in shop.ledger.decisions()}
    assert (listed["a"], listed["b"]) == (("in_doubt", "[missing]"), ("waiting", ACTIONS["b"]))


@on_both
def test_a_function_that_paused_before_it_returned_has_not_run(shop):
    async def asks_inside(state):
        await shop.gated_payment(lambda: 1 / interrupt("Which account?"), name="refund")(5)

    async def asks_afterwards(state):
        await shop.backend.gate({"amount": 5}, name="refund")
        interrupt("Anything else?")

    graph = shop.backend.chain(State, asks_inside)
    shop.backend.invoke(graph, {}, thread("i"))
    shop.backend.invoke(shop.backend.chain(State, asks_afterwards), {}, thread("a"))
    assert [found(shop.ledger, outcome=each) for each in ("ran", "in_doubt")] == ["a", "i"]
    with pytest.raises(ZeroDivisionError):
        shop.backend.invoke(graph, Command(resume=0), thread("i"))
    assert [found(shop.ledger, outcome=each) for each in ("ran", "in_doubt")] == ["a", "i"]


@pytest.mark.parametrize(
    "typed",
    [
        *("amount>500,order=A-1", "order=A-1 AND amount>5", "amount>EUR 100", "amount>9 dollars"),
        *("amount=12,50", "amount=1,234.50", "amount!=$40"),
    ],
)
def test_a_condition_that_would_quietly_match_nothing_needs_quotes(typed):
    with pytest.raises(EvidenceError, match="double quotes"):
        Where.parse(typed)
    text = typed.partition("=")[2] or "x"
    assert Where.parse(f'note="{text}"').holds([(("action", "note"), text)])


@on_sqlite
def test_a_damaged_value_is_called_missing_and_stops_no_list(damaged_shop):
    ask_all(shop := damaged_shop)
    drop_triggers(shop.backend)
    shop.backend.sql("UPDATE evidence_values SET salt = '', body = 'x' WHERE thread_id = 'a'")
    shop.backend.sql("DELETE FROM evidence_values WHERE thread_id = 'b'")
    shop.backend.sql("DELETE FROM evidence_values WHERE thread_id = 'c' AND body LIKE '%007%'")
    listed = {item["thread"]: item["action"] for item in shop.ledger.decisions()}
    assert (listed["a"], listed["b"], listed["d"]) == ("[missing]", "[missing]", ACTIONS["d"])
    assert listed["c"]["[missing]"] == "[missing]"
