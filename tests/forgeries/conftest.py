"""One stage on each database for a whole file, so that each scene is played once."""

import pytest

from tests.forgeries.honest import Stage
from tests.support.postgres import fresh_schema


@pytest.fixture(scope="module")
def sqlite_stage(keys, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stage")
    with Stage("sqlite", str(directory / "app.db"), keys, directory) as stage:
        yield stage


@pytest.fixture(scope="module")
def postgres_stage(keys, tmp_path_factory, postgres_server):
    directory = tmp_path_factory.mktemp("stage")
    with fresh_schema(postgres_server) as url, Stage("postgres", url, keys, directory) as stage:
        yield stage


@pytest.fixture
def stage(request, kind):
    return request.getfixturevalue(f"{kind}_stage")
