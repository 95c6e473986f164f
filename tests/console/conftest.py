"""A refund application with a console before it, and one Chromium for the whole session."""

import asyncio

import pytest

from tests.support import browser as chromium
from tests.support.office import kind, office  # noqa: F401


@pytest.fixture(scope="session")
def _chromium():
    with chromium.launched() as browser:
        # Playwright leaves its loop marked as running, which would break every later async test.
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        yield browser, loop
        asyncio._set_running_loop(loop)


@pytest.fixture
def tab(_chromium):
    """A page with a virtual authenticator. A script error or a CSP violation fails the test."""
    browser, loop = _chromium
    asyncio._set_running_loop(loop)
    try:
        with browser.new_context() as context:
            opened = chromium.Tab(context)
            yield opened
        assert opened.faults == []
    finally:
        asyncio._set_running_loop(None)
