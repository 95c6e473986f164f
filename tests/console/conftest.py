"""A refund application with a console before it, and one Chromium for the whole session."""

import asyncio

import pytest

from tests.support import browser as chromium
from tests.support import openid
from tests.support.office import kind, office  # noqa: F401


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    """Where a console keeps sign-ins that its database does not take."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture(scope="session")
def _provider(tmp_path_factory):
    with openid.running(tmp_path_factory.mktemp("provider")) as provider:
        yield provider


@pytest.fixture
def provider(_provider):
    yield _provider
    _provider.behave()


@pytest.fixture(scope="session")
def _chromium():
    with chromium.launched() as browser:
        # Playwright leaves its loop marked as running, which would break every later async test.
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        yield browser, loop
        asyncio._set_running_loop(loop)


@pytest.fixture
def context_options():
    """A module overrides this to give its tabs another size, zone or the like."""
    return {}


@pytest.fixture
def tab(_chromium, context_options):
    """A page with a virtual authenticator. A script error or a CSP violation fails the test."""
    browser, loop = _chromium
    asyncio._set_running_loop(loop)
    try:
        with browser.new_context(**context_options) as context:
            opened = chromium.Tab(context)
            yield opened
        assert opened.faults == []
    finally:
        asyncio._set_running_loop(None)
