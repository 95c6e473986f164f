"""Living with the garbage collector, which closes an abandoned stream wherever it happens to run.

That may be in a thread that holds a saver's lock. So a finaliser takes no lock, and hands its work
to `later`. LangGraph's own finaliser also waits for the stream's last saves, so those give way.
"""

from __future__ import annotations

import atexit
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from queue import SimpleQueue

from langgraph_evidence.errors import EvidenceError

Job = Callable[[], object]
_POLL_SECONDS, _STUCK_SECONDS, FINISH_SECONDS = 0.1, 30.0, 5.0
_logger = logging.getLogger("langgraph_evidence")

# This keeps the collector's last phase in `args`. A callback in Python would swallow Ctrl-C.
_phase = Exception("stop")
gc.callbacks.append(_phase.__init__)  # type: ignore[misc]


def is_running() -> bool:
    return bool(_phase.args[0] == "start")


class WouldBlock(EvidenceError):
    def __init__(self) -> None:
        super().__init__(
            "the saver's lock is held by a thread that is closing an abandoned stream; nothing was "
            "written. Close each stream that you leave early"
        )


gives_way: ContextVar[Callable[[float], bool] | None] = ContextVar("evidence_way", default=None)
"""Set by a caller that has another way to write. Is asked with the seconds waited so far."""


class holding:  # Not a generator, as every write enters several.
    """Like `with lock`, but raises `WouldBlock` if its holder may be waiting for this caller."""

    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        waited = stuck = 0.0
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            waited, stuck = waited + _POLL_SECONDS, (stuck + _POLL_SECONDS) * is_running()
            impatient = gives_way.get()
            # While the interpreter exits, a daemon thread that holds the lock never runs again.
            if stuck > _STUCK_SECONDS or sys.is_finalizing() or (impatient and impatient(waited)):
                raise WouldBlock

    def __exit__(self, *_: object) -> None:
        self._lock.release()


# Its `put` is safe in a finaliser. Starting a thread is not.
_jobs: SimpleQueue[Job] = SimpleQueue()
_unfinished: set[Job] = set()
_started: dict[int, object] = {}  # By process.


def start() -> None:
    """Call this outside a finaliser, before one may need `later`."""
    if _started.setdefault(os.getpid(), mine := object()) is mine:
        threading.Thread(target=_hand_out, name="evidence-later", daemon=True).start()


def later(job: Job) -> None:
    """Run `job` in a thread of its own, and log it if that fails."""
    _unfinished.add(job)
    _jobs.put(job)


def finish() -> None:
    """Give the jobs that are under way a few seconds, before their connection closes."""
    deadline = time.monotonic() + FINISH_SECONDS
    while _unfinished and time.monotonic() < deadline:
        time.sleep(0.005)


def _hand_out() -> None:
    while True:
        job = _jobs.get()
        try:
            threading.Thread(target=_do, args=[job], daemon=True).start()
        except RuntimeError:  # No thread can start while the interpreter exits.
            _do(job)
        del job


def _do(job: Job) -> None:
    try:
        job()
    except Exception:
        _logger.exception("what an abandoned stream left behind could not be recorded")
    finally:
        _unfinished.discard(job)


def _forget_after_fork() -> None:
    global _jobs
    _jobs = SimpleQueue()
    _unfinished.clear()


atexit.register(finish)
if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
