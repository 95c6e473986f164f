"""A bank's file against the record, both ways."""

import itertools
import json
from contextlib import suppress
from decimal import Decimal
from typing import TypedDict

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence import EvidenceError, Ledger, Policy, sign
from langgraph_evidence.history.comparison import DIFFERENCES
from langgraph_evidence.record.canonical import timestamp
from tests.support.backend import Backend, payloads, thread
from tests.support.cli import run
from tests.support.graphs import drop_triggers
from tests.support.keys import RULES
from tests.support.shop import EDITABLE

ALL_RULES = RULES.replace(*EDITABLE) + '[[rules]]\nname = "look"\naction = "lookup"\nband = "act"\n'


class State(TypedDict):
    gate: str
    action: dict


class Died(BaseException):
    """Ends a run as a lost process does."""


class Books:
    """An application that pays, and an auditor who has its bank's file."""

    def __init__(self, backend, keys, folder, saver=None):
        self.backend, self.keys, self.file = backend, keys, folder / "bank.csv"
        self.ledger, self.errors, self.handed_out = (saver or backend.saver).ledger, [], []
        self._threads = itertools.count()

        async def act(state):
            if decision := await backend.gate(state["action"], name=state["gate"]):
                self.handed_out.append(decision.idempotency_key)
                if self.errors:
                    raise self.errors.pop()

        self.graph = backend.chain(State, act, saver=saver)

    def ask(self, order, amount=None, gate="refund", **more):
        """Returns the payload, if the run pauses."""
        self.thread = f"t{next(self._threads)}"
        action = {"order": order} | ({} if amount is None else {"amount": amount}) | more
        return self.go({"gate": gate, "action": action})

    def go(self, given=None):
        with suppress(ConnectionError, Died):
            paused = payloads(self.backend.invoke(self.graph, given, thread(self.thread)))
            return paused[0] if paused else None

    def answer(self, payload, **options):
        with suppress(ConnectionError, Died):
            self.backend.resume(self.graph, sign(payload, self.keys.lead, reason="Ok.", **options))

    def write(self, *lines, header="order,amount"):
        self.file.write_text("\n".join([header, *lines]), encoding="utf-8")
        return self.file

    def check(self, *lines, on="order,amount", header="order,amount", **options):
        return self.ledger.reconcile(self.write(*lines, header=header), on=on, **options)

    def command(self, *options):
        return run("reconcile", self.file, "--db", self.backend.db, *options)

    def text(self):
        return self.command("--on", "order,amount").out


@pytest.fixture(scope="module")
def paying(keys):
    return Policy.from_text(keys.policy_text(ALL_RULES))


@pytest.fixture
def books(sqlite_path, paying, keys, tmp_path):
    with Backend("sqlite", sqlite_path, paying) as backend:
        yield Books(backend, keys, tmp_path)


def differences(found):
    """Each as its kind, its order, how many and the lines."""
    listed = [
        (kind, entry["fields"].get("order"), entry["count"], entry["lines"])
        for kind in DIFFERENCES
        for entry in found[kind]
    ]
    assert found["ok"] == (not listed)
    return listed


def test_differences_are_reported_both_ways_and_exit_with_1(db, paying, keys, tmp_path):
    with Backend("postgres" if "://" in db else "sqlite", db, paying) as backend:
        books = Books(backend, keys, tmp_path)
        books.answer(books.ask("A-1", 400))
        books.ask("A-2", 20)
        books.ask("A-3", 30)
        books.errors.append(ConnectionError())
        books.ask("A-4", 40)
        found = books.check("A-1,400.00", "A-3,30", "A-9,90", "A-3,30")
        done = books.command("--on", "order,amount")
        assert books.command("--on", "order", "--on", "amount", "--json").json == found
    assert differences(found) == [
        ("paid_without_pass", "A-9", 1, [4]),
        ("passed_not_paid", "A-2", 1, []),
        ("paid_twice", "A-3", 1, [3, 5]),
        ("in_doubt", "A-4", 1, []),
    ]
    assert (done.code, done.out.splitlines()[0]) == (1, "4 differences")
    assert "4 payments in the file, 4 actions let through, 2 matched." in done.out
    assert [key in done.out for key in books.handed_out] == [False, True, True, True]


def test_a_banks_file_with_mapped_columns_agrees_and_exits_with_0(books):
    books.answer(books.ask("A-1", Decimal("1234.50")))
    books.ask("A-2", 0.1)
    books.file.write_text(
        "\ufeffStatement\r\n\r\nREFERENCE;Betrag\r\na-1;-1.234,5 €\r\n;\r\nA-2;-0,10 €\r\n"
        "Summe;-1.234,60 €\r\n",
        encoding="utf-8",
    )
    done = books.command("--on", "order=Reference,amount=betrag")
    assert (done.code, done.out.splitlines()[0]) == (0, "No differences")
    for said in ("signs reversed", "not compared: €", "Statement", "Summe | -1.234,60 €"):
        assert said in done.out
    assert books.ledger.reconcile(books.file, on={"Order": "Reference", "amount": "Betrag"})["ok"]


def test_the_commands_options_reach_the_comparison(books):
    books.answer(books.ask("Zoë", 1234))
    books.file.write_bytes("order;amount\nZoë;1.234\n".encode("cp1252"))
    options = ["--on", "order,amount", "--encoding", "cp1252"]
    assert "ambiguous" in books.command(*options).err
    options += ["--decimal", ","]
    more = [[], ["--since", "1h"], ["--until", "1h"], ["--since", "2999-01-01"], ["--name", "x"]]
    assert [books.command(*options, *each).code for each in more] == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--on", "order,"], "different fields"),
        (["--on", "order,order=amount"], "different fields"),
        (["--on", "order,amount=order"], "a column of its own"),
        (["--on", "items.*.price=amount"], "no *"),
        (["--on", "order,sum=amount"], "fields such as order, amount"),
        (["--on", "order", "--name", "refnd"], "no request has the name 'refnd'"),
        (["--on", "order", "--decimal", "x"], "decimal mark"),
        (["--on", "order", "--encoding", "x"], "no encoding"),
    ],
)
def test_wrong_use_exits_with_2_and_names_the_cause(books, options, message):
    books.ask("A-1", 40)
    books.write("A-1,40")
    done = books.command(*options)
    assert (done.code, done.out, message in done.err) == (2, "", True), done.err


def test_lookups_are_left_out_but_a_payment_without_an_amount_is_in_doubt(books):
    books.ask("A-1", gate="lookup")
    books.ask("A-1", 40)
    found = books.check("A-1,40")
    assert (differences(found), found["record"]["left_out"]) == ([], {"lookup": 1})
    books.answer(books.ask("A-2", 5, gate="payout"))
    books.answer(books.ask("A-3", gate="payout"))
    assert differences(books.check("A-1,40", "A-2,5", "A-3,7")) == [("in_doubt", "A-3", 1, [4])]


def test_a_lookups_pass_does_not_stand_in_for_a_payment(books):
    books.ask("A-1", 400, gate="lookup")
    books.answer(books.ask("A-1", 400), verdict="reject")
    assert books.check("A-1,400")["in_doubt"][0]["why"] == "several_gates"
    assert "--name" in books.text()
    books.answer(books.ask("A-2", 500, gate="payout"))
    found = books.check("A-1,400", "A-2,500", name="refund, payout")
    assert differences(found) == [("paid_without_pass", "A-1", 1, [2])]


@pytest.mark.parametrize("amount", [40, 400], ids=["retried", "asked again"])
def test_attempts_with_one_key_are_one_action(books, amount):
    books.errors.append(ConnectionError())
    for step in (lambda: books.ask("A-1", amount), books.go):
        if payload := step():
            books.answer(payload)
    assert len(books.handed_out) == 2
    line = f"A-1,{amount}"
    assert differences(books.check(line)) == []
    assert differences(books.check(line, line)) == [("paid_twice", "A-1", 1, [2, 3])]


def test_another_action_cannot_pose_as_a_retry_by_borrowing_a_key(record, tmp_path):
    for order in ("A-1", "A-2"):
        record.request({"order": order, "amount": 40}, key="k" * 32)
        record.note("pass", attempt=1).note("outcome", attempt=1, ended="finished")
    record.ledger.rebuild()
    (file := tmp_path / "bank.csv").write_text("order,amount\nA-2,40")
    found = record.ledger.reconcile(file, on="order,amount")
    assert differences(found) == [("passed_not_paid", "A-1", 1, [])]


def test_two_real_payments_with_equal_fields_need_two_lines(books):
    books.ask("A-1", 40)
    books.ask("A-1", 40)
    assert differences(books.check(*["A-1,40"] * 2)) == []
    assert differences(books.check(*["A-1,40"] * 3)) == [("paid_twice", "A-1", 1, [2, 3, 4])]
    assert differences(books.check("A-1,40")) == [("passed_not_paid", "A-1", 1, [2])]
    assert all(key in books.text() for key in books.handed_out)


@pytest.mark.parametrize("error", [ConnectionError, Died])
def test_an_action_that_did_not_end_well_is_in_doubt_whether_paid_or_not(books, error):
    books.errors.append(error())
    books.answer(books.ask("A-1", 400))
    assert differences(books.check()) == [("in_doubt", "A-1", 1, [])]
    assert differences(books.check("A-1,400")) == [("in_doubt", "A-1", 1, [2])]
    assert f"idempotency key {books.handed_out[0]}" in books.text()


def test_the_corrected_amount_is_what_should_be_paid(books):
    books.answer(books.ask("A-1", 400), edit={"amount": 300})
    assert differences(books.check("A-1,300")) == []
    found = books.check("A-1,400")
    assert [kind for kind, *_ in differences(found)] == ["paid_without_pass", "passed_not_paid"]
    assert 'corrected from order="A-1" amount="400"' in books.text()
    assert "Compare line 2." in books.text()


def test_attempts_that_differ_by_a_correction_are_still_one_action(books):
    books.errors.append(ConnectionError())
    books.answer(books.ask("A-1", 400), edit={"amount": 300})
    books.answer(books.go())
    assert differences(books.check("A-1,400")) == []
    assert differences(books.check("A-1,300")) == [("in_doubt", "A-1", 1, [2])]
    assert differences(books.check("A-1,300", "A-1,400")) == [("paid_twice", "A-1", 1, [2, 3])]


def test_a_payment_that_a_review_rejected_ran_and_is_pointed_out(books):
    books.ask("A-1", 400, gate="notify")
    [payload] = books.ledger.pending()
    books.ledger.submit(sign(payload, books.keys.support, verdict="reject", reason="Too much."))
    assert differences(books.check()) == [("passed_not_paid", "A-1", 1, [])]
    found = books.check("A-1,400")
    assert (differences(found), found["counts"]["ran_without_consent"]) == ([], 1)
    assert "ran, rejected in review by support-lead" in books.text()


@pytest.mark.filterwarnings("ignore:observe is on")
def test_a_payment_that_only_observe_let_through_is_pointed_out(books, keys):
    books.ask("A-1", 40)
    books.backend.saver.policy = Policy.from_text("observe = true\n" + keys.policy_text())
    books.ask("A-2", 400)
    found = books.check("A-1,40", "A-2,400")
    assert (found["ok"], [one["lines"] for one in found["ran_without_consent"]]) == (True, [[3]])


def test_a_payment_with_no_pass_points_to_its_rejected_or_waiting_request(books):
    books.answer(rejected := books.ask("A-1", 400), verdict="reject")
    waiting = books.ask("A-2", 500)
    assert differences(books.check()) == []
    found = books.check("A-1,400", "A-2,500", "A-3,600")["paid_without_pass"]
    assert [[(one["request"], one["outcome"]) for one in each["related"]] for each in found] == [
        [(rejected["request"]["id"], "not_run")],
        [(waiting["request"]["id"], "waiting")],
        [],
    ]
    assert "did not run, rejected by finance-lead" in books.text()


def test_a_period_goes_by_the_pass_and_not_by_the_request(books):
    books.ask("A-1", 40)
    payload, start = books.ask("A-2", 400), timestamp()
    books.answer(payload)
    assert differences(books.check("A-2,400", since=start)) == []
    [entry] = books.check("A-1,40", "A-2,400", until=start)["paid_without_pass"]
    assert (entry["lines"], entry["related"][0]["outcome"]) == ([3], "ran")
    assert "outside the period" in books.command("--on", "order,amount", "--until", start).out


@pytest.mark.parametrize("field", ["order", "ticket"])
def test_an_orders_number_is_not_an_amount(books, field):
    books.ask("007", 40, ticket="007")
    books.ask(1042, 40, ticket=1042)
    on = f"{field}=order,amount"
    assert differences(books.check("007,040", "1042,40.0", on=on)) == []
    found = books.check("7,40", "1042.0,40", "fee,1", on=on)
    assert [len(entry["related"]) for entry in found["paid_without_pass"]] == [1, 0, 0]


def test_an_order_that_looks_like_a_decimal_is_text(books):
    books.ask("2026.10", 40)
    assert not books.check("2026.1,40")["ok"]


@pytest.mark.parametrize(("recorded", "paid"), [(40, "40.00"), (Decimal("40.00"), "40")])
def test_an_amount_under_another_name_compares_as_a_decimal(books, recorded, paid):
    books.ask("A-1", 1, betrag=recorded)
    assert differences(books.check(f"A-1,{paid}", on="order,betrag=amount")) == []


def test_money_that_came_back_is_no_payment(books):
    for order in ("A-1", "A-2", "A-3"):
        books.ask(order, 40)
    assert differences(books.check("A-1,-40", "A-2,-40", "A-3,40")) == [
        ("paid_without_pass", "A-3", 1, [4]),
        ("passed_not_paid", "A-3", 1, []),
    ]


def test_an_erased_field_leaves_its_payment_in_doubt(books):
    books.ask("A-1", 40, email="ada@example.com")
    books.ask("A-1", gate="lookup", email="ada@example.com")
    books.ledger.erase(before="now", personal=True, reason="Asked.")
    assert differences(books.check("A-1,40")) == []
    books.ledger.erase(containing="A-1", reason="Asked.")
    found = books.check("A-1,40", "A-2,41")
    assert differences(found) == [("paid_without_pass", "A-2", 1, [3]), ("in_doubt", None, 1, [2])]
    assert "A-1" not in json.dumps(found).upper()
    assert books.handed_out[0] in books.text()
    crowded = books.check("A-1,40", "A-2,40")["paid_without_pass"]
    assert [entry["maybe_erased"] for entry in crowded] == [True, True]


def test_what_an_erasure_left_of_a_field_matches_nothing(books):
    books.ask("A-1 for Ada", 40)
    books.ledger.erase(containing="Ada", reason="Asked.")
    assert differences(books.check("A-1 for [erased],40")) == [("in_doubt", None, 1, [2])]


def test_an_erased_thread_vouches_for_no_line(books):
    books.ask("A-1", 40)
    books.ledger.erase(thread=books.thread, reason="Asked.")
    found = books.check("A-1,40")
    assert differences(found) == [("paid_without_pass", "A-1", 1, [2]), ("in_doubt", None, 1, [])]
    assert found["paid_without_pass"][0]["maybe_erased"]


def test_a_damaged_request_is_in_doubt(books):
    books.ask("A-1", 40)
    drop_triggers(books.backend)
    books.backend.sql("DELETE FROM evidence_rows WHERE kind = 'request'")
    assert differences(books.check()) == [("in_doubt", None, 1, [])]
    assert "idempotency key unknown" in books.text()


def test_an_encrypted_log_needs_its_key(books, paying, keys, tmp_path):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    books = Books(books.backend, keys, tmp_path, books.backend.open(paying, serde=serde))
    books.ask("A-1", 40)
    assert differences(books.check("A-1,40")) == []
    with pytest.raises(EvidenceError, match="LANGGRAPH_AES_KEY"):
        Ledger.open(books.backend.db).reconcile(books.file, on="order,amount")


def test_lines_that_quotes_join_are_named_and_the_files_text_stays_text(books):
    books.ask("A-1", 40)
    found = books.check('A-1,40,"Bob', 'A-2,50,Eve"', "<b>\x1b[2J,1", header="order,amount,payee")
    assert "join these lines into one: 2 to 3" in books.text()
    assert "\x1b" not in books.text()
    assert "&lt;b&gt;" in found._repr_html_()


def test_a_payment_made_once_in_each_of_two_periods_matches_in_neither(books):
    books.errors.append(ConnectionError())
    books.ask("A-1", 40)
    between = timestamp()
    books.go()
    for end in ("since", "until"):
        found = books.check("A-1,40", **{end: between})
        assert [entry["why"] for entry in found["in_doubt"]] == ["other_period"]
    assert "in another period" in books.command("--on", "order,amount", "--since", between).out


def test_a_last_payment_that_equals_the_others_together_is_no_total(books):
    books.ask("A-1", 10)
    books.ask("A-2", 30)
    found = books.check("Ann,10", "Bob,30", "Eve,40", header="payee,amount", on="amount")
    assert differences(found) == [("paid_without_pass", None, 1, [4])]
    assert books.check("Ann,10", "Bob,30", "Total,40", header="payee,amount", on="amount")["ok"]
