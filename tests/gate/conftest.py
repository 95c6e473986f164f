"""The gate's contract. Every test of `shop` ends with a log that verifies.

The scenarios (`test_scenarios_*.py`) run in each of the three durability modes on two savers, which
between them cover both databases, sync and async. On the other two they run in the default mode
only, unless `--all-modes` is given. The other tests run on the first two savers.
"""

import pytest

from tests.support.workers import Workers


def pytest_generate_tests(metafunc):
    if metafunc.definition.path.name.startswith("test_scenarios"):
        metafunc.parametrize("durability", ["sync", "async", "exit"])


def pytest_collection_modifyitems(config, items):
    def is_extra(item):
        given = item.callspec.params if item.path.name.startswith("test_scenarios") else {}
        return given.get("kind") in ("async-sqlite", "postgres") and given["durability"] != "async"

    if not config.getoption("--all-modes"):
        items[:] = [item for item in items if not is_extra(item)]


@pytest.fixture(scope="session")
def workers():
    with Workers() as started:
        yield started
