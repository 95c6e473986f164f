"""`sign --set`."""

import pytest

from langgraph_evidence import Policy
from tests.support.cli import run
from tests.support.shop import EXPIRING

ACTION = {"amount": 400, "rate": 1.5, "note": "a", "rush": False, "to": "ada"}


@pytest.fixture
def asked(app, keys):
    editable = f'{EXPIRING[0]}\neditable = ["amount", "rate", "note", "rush"]'
    app.backend.saver.policy = Policy.from_text(keys.policy_text().replace(EXPIRING[0], editable))
    request = app.ask(**ACTION)

    def sign(*pairs, key=keys.lead, more=("--yes",), **options):
        sets = [word for pair in pairs for word in ("--set", pair)]
        given = ("--key", key, "--db", app.db, "--reason", "So.", *more)
        return run("sign", request, *sets, *given, **options)

    return sign


def test_each_value_is_read_as_the_kind_that_it_replaces(app, asked):
    done = asked("amount=300.00", " rate = 0.25", "note=7=x", "rush=True", more=(), typed="y\n")
    assert (done.code, "action.amount from 400 to 300" in done.err) == (0, True)
    assert ", as corrected?" in done.err
    app.resume()
    assert app.ran == [{"amount": 300, "rate": 0.25, "note": "7=x", "rush": True, "to": "ada"}]
    told = run("explain", app.backend.ledger.decisions()[0]["request"], "--db", app.db).out
    assert "was corrected, and then approved by finance-lead" in told
    assert ["action.amount", "400", "300"] in [line.split() for line in told.splitlines()]


@pytest.mark.parametrize(
    ("pair", "says"),
    [
        ("amount=300,50", "amount is a number, and cannot become text"),
        ("amount=1e3", "cannot become text"),
        ("amount=", "cannot become text"),
        ("amount=299.5", "whole number"),
        ("rate=0.12345678901234567891", "cannot be signed exactly"),
        ("rush=yes", "rush is a boolean"),
        ("to=bob", "rule 'large-refund': to is not editable"),
        ("amont=3", "no single value at 'amont'"),
        ("amount", "PATH=VALUE"),
    ],
)
def test_a_bad_correction_signs_nothing(app, asked, pair, says):
    done = asked(pair)
    assert (done.code > 0, says in done.err) == (True, True), done.err
    assert app.backend.ledger.pending()[0]["request"]["action"] == ACTION


def test_the_next_signer_sees_the_correction_and_who_is_still_needed(app, asked, keys):
    assert "1 more signature from finance" in asked("amount=20000").out
    listed = run("pending", "--db", app.db).out
    assert "finance; 1 of 1 signed. And for finance; 1 of 2 signed" in listed
    assert "action.amount from 400 to 20000, by finance-lead" in listed
    assert asked("amount=1", more=("--yes", "--verdict", "reject")).code == 2
    assert "An approver has corrected this action" in asked(key=keys.deputy).err
    app.resume()
    assert app.ran[0]["amount"] == 20_000
