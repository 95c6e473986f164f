"""The gate's contract. Every test of `shop` ends with a log that verifies.

The scenarios (`test_scenarios_*.py`) run on all four savers, in each of the three durability modes.
The other tests run on two savers, which between them cover both databases, sync and async.
"""

from datetime import datetime, timedelta

import pytest

from langgraph_evidence.record import canonical
from langgraph_evidence.store import lease
from tests.support.shop import Effects, Shop
from tests.support.workers import Workers


def pytest_generate_tests(metafunc):
    if metafunc.definition.path.name.startswith("test_scenarios"):
        metafunc.parametrize("durability", ["sync", "async", "exit"])


@pytest.fixture
def shop(backend, keys, tmp_path):
    held = set(lease._held)
    yield (shop := Shop(backend, keys, Effects(tmp_path / "effects")))
    if shop.policy_changed:  # The last policy alone would disown the keys of the earlier ones.
        backend.saver.policy = None
    assert set(lease._held) <= held, "a run ended, and its lease is still being renewed"
    report = backend.ledger.verify()
    assert report.ok, report.problems


@pytest.fixture
def damaged_shop(backend, keys, tmp_path):
    """For a test that tampers with the log, which must then fail to verify."""
    yield Shop(backend, keys, Effects(tmp_path / "effects"))
    assert not backend.ledger.verify().ok


@pytest.fixture(scope="session")
def workers():
    with Workers() as started:
        yield started


@pytest.fixture
def let_pass(monkeypatch):
    """`let_pass(hours=2)` sets the package's clock ahead."""

    def shift(**span):
        class Later(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.now(tz) + timedelta(**span)

        monkeypatch.setattr(canonical, "datetime", Later)

    return shift
