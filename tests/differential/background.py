"""What goes on behind a program's back: LangGraph's saves, and the garbage collector.

Both classes change the whole process, which is why each program gets a process of its own.
"""

import asyncio
import concurrent.futures
import gc
import inspect
import sys
import threading

from langgraph.pregel._executor import AsyncBackgroundExecutor, BackgroundExecutor


class Saves:
    """Notes what LangGraph does in the background, so that a program can wait for its end."""

    def __init__(self, backend):
        self.backend, self.futures = backend, []
        executor = AsyncBackgroundExecutor if backend.is_async else BackgroundExecutor
        submit = executor.submit

        def noting(*args, **options):
            self.futures.append(future := submit(*args, **options))
            return future

        executor.submit = noting

    def settle(self):
        if self.backend.is_async:
            self.backend.wait(self._settle_loop())
        else:
            while self.futures:
                concurrent.futures.wait([self.futures.pop()])

    async def _settle_loop(self):
        await asyncio.sleep(0)
        # The loop closes a collected async generator in a task, which has no plain coroutine.
        self.futures += (t for t in asyncio.all_tasks() if not inspect.iscoroutine(t.get_coro()))
        while self.futures:
            await asyncio.wait([self.futures.pop()])


class Garbage:
    """Puts things in reference cycles, and chooses the collection that finds them."""

    def __init__(self):
        self.collections, self.fused, self.waiting = 0, [], []
        gc.set_threshold(20)
        gc.callbacks.append(self._collecting)

    def drop(self, holder, fuse, saves):
        """`holder` is a list with the only reference. It goes after `fuse` collections, or else
        at `collect`. If its finaliser `saves`, most collections deadlock LangGraph's own saver:
        one inside a call of the saver, and one that also finds the stream's thread pool.
        """
        if fuse is None or saves:
            self.waiting.append((0 if saves else 2, holder))
        else:
            self.fused.append((self.collections + fuse, holder))

    def collect(self, after_each):
        while self.waiting:
            generation, holder = self.waiting.pop(0)
            gc.collect(1)  # What the holder has is now in the oldest generation.
            _into_cycle(holder)
            gc.collect(generation)
            after_each()

    def defuse(self):
        gc.callbacks.remove(self._collecting)
        self.waiting += [(2, holder) for _, holder in self.fused]

    def _collecting(self, phase, info):
        # Inside `threading`, a finaliser that joins a thread can deadlock on any saver.
        caller = sys._getframe().f_back
        if phase == "start" and caller and caller.f_code.co_filename != threading.__file__:
            self.collections += 1
            for due, holder in self.fused:
                if holder and due <= self.collections:
                    _into_cycle(holder)


def _into_cycle(holder):
    cycle = [holder.copy()]
    cycle.append(cycle)
    holder.clear()
