from contextlib import ExitStack

import pytest

from tests.support.office import Office


@pytest.fixture
def kind():
    return "sqlite"


@pytest.fixture
def office(backend, tmp_path):
    with ExitStack() as stack:
        yield Office(backend, tmp_path / "policy.toml", stack)
