import pytest

from tests.support.shop import Effects, Shop


@pytest.fixture(params=["postgres", "async-postgres"])
def kind(request):
    return request.param


@pytest.fixture
def shop(backend, keys, tmp_path):
    return Shop(backend, keys, Effects(tmp_path / "effects"))
