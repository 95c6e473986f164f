"""The gate's contract. Every test of `shop` ends with a log that verifies.

The scenarios (`test_scenarios_*.py`) run on all four savers, in each of the three durability modes.
The other tests run on two savers, which between them cover both databases, sync and async.
"""

import pytest

from tests.support.workers import Workers


def pytest_generate_tests(metafunc):
    if metafunc.definition.path.name.startswith("test_scenarios"):
        metafunc.parametrize("durability", ["sync", "async", "exit"])


@pytest.fixture(scope="session")
def workers():
    with Workers() as started:
        yield started
