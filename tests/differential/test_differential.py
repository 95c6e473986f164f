"""Whatever ends on LangGraph's saver ends on ours, with the same state and history."""

import pytest

from tests.differential.compare import Site, judge, watched
from tests.differential.programs import RACED, Step


@pytest.fixture
def site(keys, policy_file):
    return Site(None, policy_file, keys.lead.path)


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
