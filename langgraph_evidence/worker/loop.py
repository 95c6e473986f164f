"""`Worker`: polling, running threads side by side, and stopping."""

from __future__ import annotations

import asyncio
import os
import time
from concurrent.futures import Future
from typing import Any

from langchain_core.runnables.config import ContextThreadPoolExecutor

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.gate.waking import OptionsFor
from langgraph_evidence.runs.plan import Plan, adrive, drive
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.worker import signals
from langgraph_evidence.worker.agenda import Agenda
from langgraph_evidence.worker.graphs import Graphs
from langgraph_evidence.worker.notice import Notices, Notify
from langgraph_evidence.worker.policy_file import PolicyFile
from langgraph_evidence.worker.server import Server
from langgraph_evidence.worker.threads import (
    LONG_REST_SECONDS,
    NOT_RESUMED,
    Runner,
    Threads,
    logger,
)

POLL_SECONDS = 0.25
_CLOSED = (
    "the saver's connection is closed, so the worker has stopped. A saver on a connection pool "
    "lives through an outage"
)


class Worker:
    """Goes on with these graphs' threads when a request is decided, expires or is in doubt.

    Any number can run on one database. `options_for` gives the keywords for a thread's `invoke`,
    from its request's payload. With `policy_file`, the graphs' savers follow that file.
    `notify` maps a role, or "*", to the destinations that are told about its requests, with a link
    to `console_url`. With `server`, the Agent Server at that URL does the running, and a `Ledger`
    stands in for the graphs.
    """

    def __init__(
        self,
        *graphs: Any,
        policy_file: str | os.PathLike[str] | None = None,
        options_for: OptionsFor | None = None,
        notify: Notify | None = None,
        console_url: str | None = None,
        concurrency: int = 8,
        server: str | None = None,
    ) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise EvidenceError("concurrency must be a whole number from 1 up")
        if not (options_for is None or callable(options_for)):
            raise EvidenceError("options_for must be a function that takes a request's payload")
        runner: Runner = (
            Graphs(graphs, options_for) if server is None else Server(server, graphs, options_for)
        )
        self._policy_file = None if policy_file is None else PolicyFile(policy_file, runner.holders)
        self._runner, self._agenda = runner, Agenda(runner.writer)
        self._threads = Threads(runner.writer, runner)
        self._notices = Notices(runner.writer, notify, console_url)
        self._concurrency, self._stopping, self._error = concurrency, False, ""

    def run_once(self) -> dict[str, Any]:
        """Go on with every thread that is due, and return what `invoke` returned, by thread id.

        A thread that fails is left out, and is listed by `Ledger.attention()`.
        """
        results: dict[str, Any] = {}
        drive(self._runner.check())
        drive(self._refresh(afresh=True))
        with ContextThreadPoolExecutor(self._concurrency) as pool:
            jobs = [pool.submit(drive, plan) for plan in self._more_work(0, results)]
        for job in jobs:
            job.result()
        drive(self._notices.once())
        return results

    async def arun_once(self) -> dict[str, Any]:
        """`run_once` for async graphs. Cancelling it is like `stop()`."""
        results: dict[str, Any] = {}
        await adrive(self._runner.check())
        await adrive(self._refresh(afresh=True))
        await self._finish([asyncio.create_task(adrive(p)) for p in self._more_work(0, results)])
        await adrive(self._notices.once())
        return results

    def run(self) -> None:
        """Work until `stop()`, SIGTERM or Ctrl-C. The runs that have begun are then finished."""
        drive(self._runner.check())
        jobs: list[Future[None]] = []
        with (
            signals.stopping(self.stop),
            self._notices.running(),
            ContextThreadPoolExecutor(self._concurrency) as pool,
        ):
            try:
                while not self._stopping:
                    drive(self._poll())
                    jobs = [job for job in jobs if not job.done()]
                    jobs += [pool.submit(drive, plan) for plan in self._more_work(len(jobs))]
                    time.sleep(POLL_SECONDS)
            finally:
                self.stop()

    async def arun(self) -> None:
        """`run` for async graphs. Cancelling it is like `stop()`, and it handles no signal."""
        await adrive(self._runner.check())
        jobs: list[asyncio.Task[None]] = []
        async with self._notices.arunning():
            try:
                while not self._stopping:
                    await adrive(self._poll())
                    jobs = [job for job in jobs if not job.done()]
                    jobs += [asyncio.create_task(adrive(p)) for p in self._more_work(len(jobs))]
                    await asyncio.sleep(POLL_SECONDS)
            finally:
                self.stop()
                await self._finish(jobs)

    async def _finish(self, jobs: list[asyncio.Task[None]]) -> None:
        """A cancellation waits for the runs too, however often it comes, as anyio's does."""
        everything, cancelled = asyncio.gather(*jobs), None
        while not everything.done():
            try:
                await asyncio.wait([everything])
            except asyncio.CancelledError as error:
                cancelled = error
                self.stop()
        everything.result()
        if cancelled:
            raise cancelled

    def stop(self) -> None:
        """Begin no more runs, for good. Any thread, or a signal handler, may call this."""
        self._stopping = True

    def _refresh(self, afresh: bool = False) -> Plan[None]:
        if self._policy_file:
            self._policy_file.reload()
        yield from self._agenda.refresh(afresh)

    def _poll(self) -> Plan[None]:
        """An outage is logged once, and waited out, unless the connection is gone for good."""
        try:
            yield from self._refresh()
        except Exception as error:
            savers = self._runner.holders
            if any(getattr(getattr(saver, "conn", None), "closed", False) for saver in savers):
                raise EvidenceError(_CLOSED) from error
            if self._error != (why := describe(error)):
                logger.error("cannot look for work: %s", why)
            self._error = why
        else:
            if self._error:
                logger.info("the database answers again")
            self._error = ""

    def _more_work(self, running: int, results: dict[str, Any] | None = None) -> list[Plan[None]]:
        """A plan for each free place, as far as there are threads to look at."""
        places = min(self._concurrency - running, len(self._agenda))
        return [self._work(results) for _ in range(places)]

    def _work(self, results: dict[str, Any] | None) -> Plan[None]:
        while not self._stopping and (thread := self._agenda.take()) is not None:
            rest = LONG_REST_SECONDS
            try:
                result, rest = yield from self._threads.go_on(thread)
            finally:
                self._agenda.put_back(thread, rest)
            if results is not None and result is not NOT_RESUMED:
                results[thread] = result
