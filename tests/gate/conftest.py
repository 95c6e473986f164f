"""The gate's contract. Every test of `shop` ends with a log that verifies.

Each case of the scenarios (`test_scenarios_*.py`) runs in all three durability modes, on both
databases, and sync and async. One of those runs of each scenario is repeated with `history="log"`.
`--all-modes` runs every mode on all four savers.
"""

import zlib
from collections import defaultdict

import pytest

from tests.support.workers import Workers

DURABILITIES = ["sync", "async", "exit"]
MODES = {"sqlite": "exit", "async-sqlite": "async", "postgres": "async", "async-postgres": "sync"}
"""For faults, which each saver meets in its own way."""
TURNS = [
    {"sqlite": "exit", "async-sqlite": "async", "async-postgres": "sync"},
    {"sqlite": "exit", "async-sqlite": "sync", "postgres": "async"},
]
"""Each of the other scenarios has one of these."""


def pytest_generate_tests(metafunc):
    if metafunc.definition.path.name.startswith("test_scenarios"):
        metafunc.parametrize("durability", DURABILITIES)
        if "history" in metafunc.fixturenames:
            metafunc.parametrize("history", [None, "log"], ids=["tables", "log"])


def pytest_collection_modifyitems(config, items):
    def is_extra(item):
        if not item.path.name.startswith("test_scenarios"):
            return False
        kind, durability = (item.callspec.params[name] for name in ("kind", "durability"))
        turn = zlib.crc32(item.originalname.encode())  # A new scenario changes no other's turn.
        if any(mark.args[0] == "kind" for mark in item.iter_markers("parametrize")):
            return kind.endswith("postgres") and durability != DURABILITIES[turn % 3]
        modes = MODES if item.path.name == "test_scenarios_faults.py" else TURNS[turn % 2]
        return modes.get(kind) != durability

    if not config.getoption("--all-modes"):
        items[:] = _once_in_log([item for item in items if not is_extra(item)])


def _once_in_log(items):
    in_log = defaultdict(list)
    for item in items:
        if item.path.name.startswith("test_scenarios") and item.callspec.params.get("history"):
            in_log[item.originalname].append(item)
    extra = set()
    for name, runs in in_log.items():
        extra |= {*runs} - {runs[zlib.crc32(name.encode()) % len(runs)]}
    return [item for item in items if item not in extra]


@pytest.fixture(scope="session")
def workers():
    with Workers() as started:
        yield started
