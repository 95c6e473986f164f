"""Committing a step's last writes together with its checkpoint, which LangGraph saves just after.

That is one transaction for a step where there would be two. The writes wait in LangGraph's own
background work, and `put_writes` still returns only once they have committed.
"""

from __future__ import annotations

import asyncio
import concurrent.futures as futures
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

from langgraph_evidence.runs.plan import Plan, Wait

TO_BEGIN, TO_COMMIT = 0.005, 1.0
"""The seconds that writes wait for the save of the checkpoint to begin, and then to commit."""
Save: TypeAlias = "futures.Future[None]"


class Joining:
    """Of one run's root graph."""

    def __init__(self, pays: bool) -> None:
        self.pays = pays
        """False once writes have waited in vain, as behind a stream's slow reader."""
        self.running: set[str] = set()
        self._newest = ""
        self._next: Save = futures.Future()

    def save_after(self, checkpoint: str) -> Save | None:
        """The save that is about to begin, if the step after this checkpoint has ended."""
        save = self._next
        return save if self.pays and not self.running and self._newest <= checkpoint else None

    @contextmanager
    def saving(self, checkpoint: str) -> Iterator[None]:
        saved, self._next, self._newest = self._next, futures.Future(), checkpoint
        try:
            yield
        finally:
            with suppress(futures.InvalidStateError):  # Two saves at once can share it.
                saved.set_result(None)

    def wait(self, saved: Save) -> Plan[None]:
        """Until that save has ended, or seems not to come."""
        yield _until(saved, TO_BEGIN)
        if saved is self._next:
            self.pays = False
        elif not saved.done():
            yield _until(saved, TO_COMMIT)


def _until(done: Save, seconds: float) -> Wait:
    def wait() -> None:
        with suppress(TimeoutError):
            done.result(seconds)

    return Wait(wait, lambda: asyncio.wait([asyncio.wrap_future(done)], timeout=seconds))
