"""The gate's contract. Every test of `shop` ends with a log that verifies.

The scenarios (`test_scenarios_*.py`) run once on each of the four savers, and between them in all
three durability modes. `--all-modes` runs every mode on all four. Other tests run on one pair.
"""

import pytest

from tests.support.workers import Workers

MODES = {"sqlite": "exit", "async-sqlite": "async", "postgres": "async", "async-postgres": "sync"}


def pytest_generate_tests(metafunc):
    if metafunc.definition.path.name.startswith("test_scenarios"):
        metafunc.parametrize("durability", ["sync", "async", "exit"])


def pytest_collection_modifyitems(config, items):
    def is_extra(item):
        chooses_savers = any(mark.args[0] == "kind" for mark in item.iter_markers("parametrize"))
        if chooses_savers or not item.path.name.startswith("test_scenarios"):
            return False
        given = item.callspec.params
        return MODES[given["kind"]] != given["durability"]

    if not config.getoption("--all-modes"):
        items[:] = [item for item in items if not is_extra(item)]


@pytest.fixture(scope="session")
def workers():
    with Workers() as started:
        yield started
