"""Stopping cleanly on SIGTERM and Ctrl-C."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stopping(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal calls `stop`, and a second has its usual effect. Only in the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT) if is_main}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle(*_: object) -> None:
        stop()
        restore()

    for number in usual:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
