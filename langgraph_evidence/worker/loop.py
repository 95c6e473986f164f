"""`Worker`: polling, running threads side by side, and stopping."""

from __future__ import annotations

import asyncio
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables.config import ContextThreadPoolExecutor

from langgraph_evidence.approval.case import Entry
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.gate.waking import OptionsFor
from langgraph_evidence.runs.plan import Plan, adrive, drive
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.worker.graphs import Graphs
from langgraph_evidence.worker.notice import Notices, Notify
from langgraph_evidence.worker.policy_file import PolicyFile
from langgraph_evidence.worker.threads import NOT_RESUMED, Threads, logger

POLL_SECONDS = 0.25
Found = dict[str, frozenset[Entry]]


class Worker:
    """Goes on with these graphs' threads when a request is decided, expires or is in doubt.

    Any number can run on one database. `options_for` gives the keywords for a thread's `invoke`,
    from its request's payload. With `policy_file`, the graphs' savers follow that file.
    `notify` maps a role, or "*", to the destinations that are told about its requests, with a link
    to `console_url`.
    """

    def __init__(
        self,
        *graphs: Any,
        policy_file: str | os.PathLike[str] | None = None,
        options_for: OptionsFor | None = None,
        notify: Notify | None = None,
        console_url: str | None = None,
        concurrency: int = 8,
    ) -> None:
        if not (graphs and all(hasattr(graph, "checkpointer") for graph in graphs)):
            raise EvidenceError("give the worker one or more compiled graphs: Worker(graph)")
        if type(concurrency) is not int or concurrency < 1:
            raise EvidenceError("concurrency must be a whole number from 1 up")
        savers = [graph.checkpointer for graph in graphs if graph.checkpointer]
        self._policy_file = None if policy_file is None else PolicyFile(policy_file, savers)
        self._graphs = Graphs(graphs, options_for)
        self._threads = Threads(self._graphs.writers[0], self._graphs)
        self._notices = Notices(self._graphs.writers[0], notify, console_url)
        self._concurrency, self._stopping, self._error = concurrency, False, ""

    def run_once(self) -> dict[str, Any]:
        """Go on with every thread that is due, and return what `invoke` returned, by thread id.

        A thread that fails is left out, and is listed by `Ledger.attention()`.
        """
        found = drive(self._find_once())
        with ContextThreadPoolExecutor(self._concurrency) as pool:
            jobs = [pool.submit(drive, self._go_on(*each)) for each in found.items()]
        drive(self._notices.once())
        return _resumed(found, [job.result() for job in jobs])

    async def arun_once(self) -> dict[str, Any]:
        """`run_once` for async graphs."""
        found, places = await adrive(self._find_once()), asyncio.Semaphore(self._concurrency)
        jobs = (_in_turn(places, self._go_on(*each)) for each in found.items())
        results = await asyncio.gather(*jobs)
        await adrive(self._notices.once())
        return _resumed(found, results)

    def run(self) -> None:
        """Work until `stop()`, SIGTERM or Ctrl-C. The runs that have begun are then finished."""
        drive(self._graphs.check())
        jobs: dict[str, Future[Any]] = {}
        with (
            self._until_stopped(),
            self._notices.running(),
            ContextThreadPoolExecutor(self._concurrency) as pool,
        ):
            while not self._stopping:
                jobs = {thread: job for thread, job in jobs.items() if not job.done()}
                for thread, entries in drive(self._poll()).items():
                    if thread not in jobs:
                        jobs[thread] = pool.submit(drive, self._go_on(thread, entries))
                time.sleep(POLL_SECONDS)

    async def arun(self) -> None:
        """`run` for async graphs. Cancelling it is like `stop()`, and it handles no signal."""
        await adrive(self._graphs.check())
        jobs: dict[str, asyncio.Task[Any]] = {}
        places = asyncio.Semaphore(self._concurrency)
        async with self._notices.arunning():
            try:
                while not self._stopping:
                    jobs = {thread: job for thread, job in jobs.items() if not job.done()}
                    for thread, entries in (await adrive(self._poll())).items():
                        if thread not in jobs:
                            plan = self._go_on(thread, entries)
                            jobs[thread] = asyncio.create_task(_in_turn(places, plan))
                    await asyncio.sleep(POLL_SECONDS)
            finally:
                self.stop()
                await asyncio.gather(*jobs.values())

    def stop(self) -> None:
        """Begin no more runs, for good. Any thread, or a signal handler, may call this."""
        self._stopping = True

    @contextmanager
    def _until_stopped(self) -> Iterator[None]:
        """After the first signal, a second one has its usual effect."""
        numbers = (signal.SIGTERM, signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()
        usual = {number: signal.getsignal(number) for number in numbers if is_main}

        def stop(*_: object) -> None:
            self.stop()
            for number, handler in usual.items():
                signal.signal(number, handler)

        for number in usual:
            signal.signal(number, stop)
        try:
            yield
        finally:
            stop()

    def _find_once(self) -> Plan[Found]:
        yield from self._graphs.check()
        return (yield from self._find(afresh=True))

    def _find(self, afresh: bool) -> Plan[Found]:
        if self._policy_file:
            self._policy_file.reload()
        return (yield from self._threads.find(afresh))

    def _poll(self) -> Plan[Found]:
        """An outage is logged once, and waited out."""
        try:
            found, self._error = (yield from self._find(afresh=False)), ""
        except Exception as error:
            if self._error != (why := describe(error)):
                logger.error("cannot look for work: %s", why)
            found, self._error = {}, why
        return found

    def _go_on(self, thread: str, entries: frozenset[Entry]) -> Plan[Any]:
        return NOT_RESUMED if self._stopping else (yield from self._threads.go_on(thread, entries))


async def _in_turn(places: asyncio.Semaphore, plan: Plan[Any]) -> Any:
    async with places:
        return await adrive(plan)


def _resumed(found: Found, results: list[Any]) -> dict[str, Any]:
    pairs = zip(found, results, strict=True)
    return {thread: result for thread, result in pairs if result is not NOT_RESUMED}
