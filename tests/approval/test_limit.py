"""What a limit counts, when it holds, and which rule then applies."""

from decimal import Decimal

import pytest

from langgraph_evidence.approval.limit import Limit
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.approval.totals import Totals, choose
from tests.approval.paper import at

SUM = Limit(per=("to",), sum="amount", max="200.10", window=600)
COUNT = Limit(max=2)
RULE = Match(name="r", action="pay", band="act", limits=(SUM, COUNT))
LARGE = 10**40 + 1  # More digits than `decimal` keeps by default.


def shares(to, amount=70):
    return {each: each.share({"to": to, "amount": amount}) for each in RULE.measures}


@pytest.mark.parametrize(
    ("to", "amount", "share"),
    [
        *((to, 0.1, ('["17"]', Decimal("0.1"))) for to in (17, 17.0, "17", "17.00")),
        ("Ada", "5.50", ('["Ada"]', Decimal("5.5"))),
        *(("ada", amount, ('["ada"]', 0)) for amount in (0, -5)),
        *((to, 5, None) for to in (None, ["ada"], {})),
        *(("ada", amount, None) for amount in (None, "five", True)),
    ],
)
def test_an_action_adds_its_amount_to_its_keys_total(to, amount, share):
    action = {"to": to, "amount": amount}
    assert SUM.measure("pay").share(action) == share
    assert COUNT.measure("pay").share(action) == ("[]", 1)


def test_a_limit_counts_the_gates_that_its_rule_names():
    counted = [COUNT.measure("pay*").counts(name) for name in ("pay", "payout", "Pay", "wire")]
    assert counted == [True, True, False, False]


@pytest.mark.parametrize(("amount", "holds"), [("0.1", True), (f"0.1{'0' * 40}1", False)])
def test_a_limit_holds_up_to_its_exact_maximum_with_this_action_included(amount, holds):
    assert SUM.holds(Decimal(200), Decimal(amount)) == holds
    assert not Limit(max="no number").holds(Decimal(0), Decimal(0))


def test_a_pass_counts_for_its_key_until_the_window_has_slid_past_it():
    (totals := Totals()).add(shares("ada"), "first", at(1))
    for to, minute, seen in [("ada", 10, [70, 1]), ("bob", 10, [0, 1]), ("ada", 11, [0, 1])]:
        assert totals.seen([RULE], shares(to), "second", at(minute)) == {"r": seen}


def test_a_retry_counts_once_at_the_time_of_its_last_pass():
    totals, seen = Totals(), []
    for own, minute in [("a", 1), ("a", 2), ("b", 3), ("a", 11), ("c", 12), ("b", 22), ("d", 23)]:
        seen += totals.seen([RULE], shares("ada", LARGE), own, at(minute))["r"][:1]
        totals.add(shares("ada", LARGE), own, at(minute))
    assert seen == [passes * LARGE for passes in (0, 0, 1, 1, 2, 0, 1)]


RULES = {"act": {"band": "act"}, "deny": {"band": "deny"}, "one": {"band": "halt"}}
RULES |= {"soon": {"band": "halt", "expires": 60}, "two": {"band": "halt", "quorum": 2}}


@pytest.mark.parametrize(
    ("rules", "full", "kept", "chosen"),
    [
        ("act one deny", "", None, "act"),
        ("act one deny", "act", None, "one"),
        ("act one deny", "act one", None, "deny"),
        ("act one", "", "act", "act"),
        # No change in a total lets through what is with people.
        ("act one two", "", "two", "two"),
        ("act one two", "", "soon", "one"),
        ("one act", "one", "one", "one"),
        ("act deny", "", "one", "deny"),
        ("act", "", "one", "act"),
        # Once its own limit is reached, a next rule that halts or denies applies.
        ("one two", "one", "one", "two"),
        ("two one", "two", "two", "one"),
        ("one deny", "one", "one", "deny"),
        # Otherwise it keeps its rule, unless the first that holds needs more signatures.
        ("soon one deny", "", "one", "one"),
        ("two one", "", "one", "two"),
    ],
)
def test_the_first_rule_with_room_applies_unless_people_have_the_request(rules, full, kept, chosen):
    *limited, last = rules.split()
    candidates = [Match(name=name, action="pay", limits=[COUNT], **RULES[name]) for name in limited]
    candidates.append(Match(name=last, **RULES[last]))
    seen = {name: [Decimal(2 if name in full.split() else 1)] for name in limited}
    kept = kept and Match(name=kept, **RULES[kept])
    assert choose(candidates, shares("ada"), seen, kept).name == chosen
