"""Whatever ends on LangGraph's saver ends on ours, with the same state and history."""

import pytest

from tests.differential.compare import Site, differences, judge, watched
from tests.differential.player import SAVERS
from tests.differential.programs import GATED, RACED, Step, make, text

_DROPPED = {"given": "plain", "at": 1, "leave": "drop"}
_DELETION = Step("delete", "b", "sync", {})
HARD = [
    Step("cancel_at_gate", GATED, "sync", {"behind_another": True}),
    Step("approve", GATED, "async", {"leave": "keep"}),
    *(Step("stream", "b", "sync", {**_DROPPED, "fuse": fuse}) for fuse in (15, 40, 65, 90)),
    Step("hold", "b", "sync", {"given": "plain", "node": "last", "then": "go"}, (_DELETION,)),
]
"""A short seeded program would seldom have these, so each ends with them."""


@pytest.fixture
def site(keys, policy_file):
    return Site(None, policy_file, keys.lead.path)


@pytest.mark.parametrize(("seed", "saver"), list(enumerate(SAVERS, 1)))
def test_a_program_does_the_same_on_both_savers(request, site, seed, saver):
    server = request.getfixturevalue("postgres_server") if "postgres" in saver else None
    steps = make(seed, 6) + HARD
    found = differences(site._replace(server=server), saver, steps)
    assert not found, "\n".join([text(steps), *found])


def test_the_watchdog_ends_a_hang_and_shows_where_it_is(site):
    sleeps_for_a_day = Step("race", RACED, "sync", {"rivals": [("run", 86_400_000)]})
    played = watched(site._replace(patience=1), "sqlite", [sleeps_for_a_day], ours=True)
    assert "it hangs after the start" in played.broke_off
    assert "in race" in played.broke_off


def test_another_state_is_a_difference(site):
    theirs, ours = (
        watched(site, "sqlite", [Step("invoke", "a", "sync", {"given": given})], ours)
        for given, ours in [("plain", False), ("asks", True)]
    )
    [difference] = judge(theirs, ours)
    assert difference.startswith("step 1, invoke differs")
