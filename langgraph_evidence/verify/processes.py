"""Sharing jobs between this process and further ones, with the results in the jobs' order.

The others are new interpreters that import only this package. Unlike `multiprocessing`, that asks
nothing of the caller: no `__main__` guard, and no right to have children as a daemon. A job that
one of them cannot do is done here, so a failure there changes neither a result nor an error.
"""

from __future__ import annotations

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from threading import Lock, Thread
from typing import IO, Any, Generic, TypeVar

J = TypeVar("J")
R = TypeVar("R")
# -P keeps a file in the current folder from posing as `pickle`.
_START = f"""import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from {__name__} import serve
serve()"""


def cores() -> int:
    """1 where `sys.executable` is an application that embeds Python, and must not be started."""
    if not os.path.basename(sys.executable or "").lower().startswith(("python", "pypy")):
        return 1
    usable = getattr(os, "sched_getaffinity", None)
    return len(usable(0)) if usable else os.cpu_count() or 1


class Shared(Generic[J, R]):
    """`others` processes take up `jobs` at once. Each calls `prepare` for its form of `work`."""

    def __init__(
        self, jobs: Sequence[J], others: int, prepare: Callable[[], Callable[[J], R]]
    ) -> None:
        self._jobs, self._others, self._prepare = jobs, others, prepare
        self._results = {number: Future[R | None]() for number in range(len(jobs))}
        self._untaken, self._guard = iter(range(len(jobs))), Lock()

    def __enter__(self) -> Shared[J, R]:
        pipe = subprocess.PIPE
        self._stack = ExitStack()
        with suppress(OSError):
            for _ in range(self._others):
                command = [sys.executable, "-P", "-c", _START]
                child = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
                )
                feeder = Thread(target=self._feed, args=[child], daemon=True)
                self._stack.callback(_stop, child, feeder)
                feeder.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _take(self) -> int | None:
        with self._guard:
            return next(self._untaken, None)

    def results(self, work: Callable[[J], R]) -> Iterator[R]:
        """While the next result is not there, this process takes a job too."""
        for number, job in enumerate(self._jobs):
            while not self._results[number].done() and (own := self._take()) is not None:
                self._results[own].set_result(work(self._jobs[own]))
            result = self._results[number].result()
            del self._results[number]
            yield work(job) if result is None else result

    def _feed(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdin is not None
        assert child.stdout is not None
        number = None
        with suppress(Exception):
            _send(child.stdin, sys.path)
            _send(child.stdin, self._prepare)
            pickle.load(child.stdout)  # It is ready. Until then, nobody has to wait for it.
            while (number := self._take()) is not None:
                _send(child.stdin, self._jobs[number])
                self._results[number].set_result(pickle.load(child.stdout))
        if number is not None:
            self._results[number].set_result(None)


def _stop(child: subprocess.Popen[bytes], feeder: Thread) -> None:
    with suppress(OSError), child:  # This closes its pipes, and waits for it.
        child.kill()  # It only reads.
        if feeder.is_alive():
            feeder.join()


def _send(pipe: IO[bytes], item: Any) -> None:
    pipe.write(pickle.dumps(item))
    pipe.flush()


def serve() -> None:
    """The other end. It stops when its input does, so it does not outlive a killed caller."""
    jobs, results, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    work = pickle.load(jobs)()
    gc.freeze()
    gc.set_threshold(20_000)  # A check makes many small objects, and few cycles.
    _send(results, None)
    while True:
        _send(results, work(pickle.load(jobs)))
