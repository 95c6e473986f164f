"""Which of two rules asks for more."""

import pytest

from langgraph_evidence.approval.rule import Match


def rule(band="halt", **terms):
    return Match(name="a rule", band=band, **{"roles": ("finance",), **terms})


@pytest.mark.parametrize(
    ("stricter", "looser"),
    [
        (rule("deny"), rule(quorum=9)),
        (rule(), rule("review", quorum=9)),
        (rule("review"), rule("act")),
        (rule(quorum=2), rule()),
        (rule(), rule(roles=("finance", "support"))),
        (rule(), rule(roles=())),
        (rule(expires=60), rule(expires=61)),
        (rule(expires=60), rule()),
        (rule("review", quorum=2), rule("review")),
    ],
)
def test_a_stricter_rule_covers_a_looser_one_and_not_the_reverse(stricter, looser):
    assert (stricter.covers(looser), looser.covers(stricter)) == (True, False)
    assert stricter.covers(stricter)


@pytest.mark.parametrize("other", [rule(roles=("support",)), rule(expires=60)])
def test_rules_that_each_ask_for_something_else_cannot_be_compared(other):
    assert not rule(quorum=2).covers(other)
    assert not other.covers(rule(quorum=2))
