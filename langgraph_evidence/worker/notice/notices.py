"""`Notices`: what a worker calls, once or for as long as it runs.

The work is done outside the event loop and the threads that resume, so it holds up neither.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from math import inf

from langgraph_evidence.requests.notices import Notice
from langgraph_evidence.runs.plan import Plan, Wait
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.worker.notice import message, senders
from langgraph_evidence.worker.notice.destinations import EVERY_ROLE, Notify, Send, destinations
from langgraph_evidence.worker.notice.lookout import Lookout, logger
from langgraph_evidence.worker.notice.outbox import Outbox

POLL_SECONDS = 0.5
ONCE_SECONDS = 10.0
"""How long `once` may spend on sending. It begins no message in the last third of that."""
GRACE_SECONDS = 1.0
"""How long stopping waits for messages that are on their way, so that they are not sent again."""


@dataclass
class _Shift:
    """One call of `once`, or one stretch of running."""

    console_url: str | None
    loop: asyncio.AbstractEventLoop | None = None
    stopped: bool = False
    wake: threading.Event = field(default_factory=threading.Event)

    def stop(self) -> None:
        self.stopped = True
        self.wake.set()

    def wait(self, seconds: float) -> None:
        self.wake.wait(max(seconds, 0))
        self.wake.clear()

    def start(self, send: Send, notice: Notice) -> Future[object]:
        answer = _in_thread(lambda: self._send(send, message.event(notice, self.console_url)))
        answer.add_done_callback(lambda _: self.wake.set())
        return answer

    def _send(self, send: Send, event: message.Event) -> None:
        if inspect.isawaitable(result := send(event)):
            if self.loop:
                result = asyncio.run_coroutine_threadsafe(_in_time(result), self.loop).result()
            else:
                result = asyncio.run(_in_time(result))
        if result is False:
            raise senders.NotAccepted("it returned False")


class Notices:
    def __init__(self, writer: Writer, notify: Notify | None, console_url: str | None) -> None:
        self._console_url, self._lookout = message.console(console_url), Lookout(writer)
        found = destinations({} if notify is None else notify)
        self._outboxes = [Outbox(writer, destination) for destination in found]
        self._lock, self._error = threading.RLock(), ""
        if policy := writer.session.policy:
            for role in (
                {role for each in found for role in each.names} - policy.roles - {EVERY_ROLE}
            ):
                logger.warning("role %r has a destination, but nobody in the policy has it", role)

    def once(self) -> Plan[None]:
        """Try each notice that is owed, within `ONCE_SECONDS`. Failures are logged."""
        if self._outboxes:
            yield Wait(lambda: self._once(_Shift(self._console_url)), self._aonce)

    async def _aonce(self) -> None:
        async with self._beside_loop(self._once) as done:
            await asyncio.shield(done)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Send notices until the block ends."""
        shift = _Shift(self._console_url)
        done = _in_thread(lambda: self._run(shift))
        try:
            yield
        finally:
            shift.stop()
            done.result()

    @asynccontextmanager
    async def arunning(self) -> AsyncIterator[None]:
        async with self._beside_loop(self._run):
            yield

    @asynccontextmanager
    async def _beside_loop(
        self, work: Callable[[_Shift], None]
    ) -> AsyncIterator[asyncio.Future[object]]:
        shift = _Shift(self._console_url, asyncio.get_running_loop())
        done = asyncio.wrap_future(_in_thread(lambda: work(shift)))
        try:
            yield done
        finally:
            shift.stop()
            await asyncio.shield(done)

    def _once(self, shift: _Shift) -> None:
        began = time.monotonic()
        self._look(shift, began)
        end = time.monotonic() + ONCE_SECONDS
        while not shift.stopped and time.monotonic() < end - ONCE_SECONDS / 3:
            if not self._advance(shift, began):
                if not any(outbox.is_sending for outbox in self._outboxes):
                    break
                shift.wait(POLL_SECONDS)
        self._finish(shift, end)

    def _run(self, shift: _Shift) -> None:
        polled = -inf
        while self._outboxes and not shift.stopped:
            if time.monotonic() >= polled + POLL_SECONDS:
                self._look(shift, None)
                polled = time.monotonic()
            if not self._advance(shift, None):
                shift.wait(polled + POLL_SECONDS - time.monotonic())
        self._finish(shift, inf)

    def _look(self, shift: _Shift, once_since: float | None) -> None:
        """An outage is logged once, and waited out."""
        with self._lock:
            try:
                for found in self._lookout.look(thorough=once_since is not None):
                    for outbox in self._outboxes:
                        for notice in found:
                            outbox.add(notice)
                    if shift.stopped:
                        break
                    self._advance(shift, once_since)
                self._error = ""
            except Exception as error:
                if self._error != (why := describe(error)):
                    logger.error("cannot look for notices: %s", why)
                self._error = why

    def _advance(self, shift: _Shift, once_since: float | None) -> bool:
        """Whether any outbox took up a notice."""
        begun = False
        with self._lock:
            for outbox in self._outboxes:
                outbox.collect()
                begun |= not shift.stopped and outbox.begin(shift.start, once_since)
        return begun

    def _finish(self, shift: _Shift, end: float) -> None:
        """Wait until `end` for the messages that are on their way."""
        while True:
            with self._lock:
                for outbox in self._outboxes:
                    outbox.collect()
            now = time.monotonic()
            end = min(end, now + GRACE_SECONDS) if shift.stopped else end
            if now >= end or not any(outbox.is_sending for outbox in self._outboxes):
                return
            shift.wait(min(end - now, POLL_SECONDS))


async def _in_time(result: Awaitable[object]) -> object:
    return await asyncio.wait_for(result, senders.SECONDS)


def _in_thread(call: Callable[[], object]) -> Future[object]:
    """Not in a pool, whose threads the interpreter would wait for when it exits."""
    future = Future[object]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(None, copy_context().run, "evidence-notice", [run], daemon=True).start()
    return future
