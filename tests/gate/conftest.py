"""The gate's contract. Every test of `shop` ends with a log that verifies.

The scenarios (`test_scenarios_*.py`) run in each of the three durability modes on two savers, which
between them cover both databases, sync and async: in the default mode on one such pair, and in the
other modes on the other. `--all-modes` runs every mode on all four. Other tests run on one pair.
"""

import pytest

from tests.support.workers import Workers


def pytest_generate_tests(metafunc):
    if metafunc.definition.path.name.startswith("test_scenarios"):
        metafunc.parametrize("durability", ["sync", "async", "exit"])


def pytest_collection_modifyitems(config, items):
    def is_extra(item):
        chooses_savers = any(mark.args[0] == "kind" for mark in item.iter_markers("parametrize"))
        if chooses_savers or not item.path.name.startswith("test_scenarios"):
            return False
        given = item.callspec.params
        return (given["kind"] in ("sqlite", "async-postgres")) == (given["durability"] == "async")

    if not config.getoption("--all-modes"):
        items[:] = [item for item in items if not is_extra(item)]


@pytest.fixture(scope="session")
def workers():
    with Workers() as started:
        yield started
