"""What the two async drivers share: ops run on the saver's event loop, and run to their end."""

from __future__ import annotations

import asyncio
from typing import Any

from langgraph_evidence.errors import EvidenceError, GateError
from langgraph_evidence.store.ops import Op, T


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class OnLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._tasks: set[asyncio.Task[Any]] = set()

    async def _run(self, op: Op[T], thread: str | None) -> T:
        raise NotImplementedError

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
