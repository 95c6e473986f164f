"""Waiting for another thread, without a test that can hang."""

import threading
import time
from concurrent.futures import Future

from tests.support.backend import TIMEOUT


def eventually(holds):
    deadline = time.monotonic() + TIMEOUT
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def started(function, *args, **options):
    """A future for a call in a daemon thread, which pytest does not wait for if it hangs."""
    future = Future()

    def call():
        try:
            future.set_result(function(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
