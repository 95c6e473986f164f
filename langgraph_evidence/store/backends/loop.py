"""What the async drivers share: an op runs on the saver's event loop, and is never cancelled."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from langgraph_evidence.errors import EvidenceError, GateError
from langgraph_evidence.store.backend import Backend, Database
from langgraph_evidence.store.ops import Op, T


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def run_on_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """In another thread, because this one may be running an event loop already."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, coroutine).result()


class OnLoop(Database):
    def __init__(self, backend: Backend, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(backend)
        self.loop = loop
        self._tasks: set[asyncio.Task[Any]] = set()

    @abstractmethod
    async def _run(self, op: Op[T], thread: str | None) -> T: ...

    def run(self, op: Op[T], thread: str | None = None) -> T:
        if running_loop() is self.loop:
            raise GateError(
                "a sync call would block the event loop of this async saver; in async code use "
                "agated_interrupt, aresume or aresume_ready, or put @gated on an async function"
            )
        if self.loop.is_closed():
            raise EvidenceError("the event loop of this async saver has been closed")
        return asyncio.run_coroutine_threadsafe(self._run(op, thread), self.loop).result()

    async def arun(self, op: Op[T], thread: str | None = None) -> T:
        if running_loop() is not self.loop:
            elsewhere = asyncio.run_coroutine_threadsafe(self.arun(op, thread), self.loop)
            return await asyncio.wrap_future(elsewhere)
        # Shielded: a cancelled caller must not leave the connection inside a transaction.
        task = self.loop.create_task(self._run(op, thread))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)
