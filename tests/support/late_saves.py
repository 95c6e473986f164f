"""`--late-saves`: LangGraph saves in the background, so a busy machine changes the order of rows.

Delaying saves shows the tests that rely on the usual order, which would otherwise fail only rarely.
"""

import asyncio
import random
import time

from langgraph_evidence.checkpoint.recorder import Recorder
from langgraph_evidence.runs import callbacks
from langgraph_evidence.runs.plan import Wait


def install():
    Recorder.put, Recorder.put_writes = _late(Recorder.put), _late(Recorder.put_writes)


def _late(save):
    def late(self, stored, config, *rest):
        run = callbacks.run_of(config)
        if run and random.random() < (0.02 if run.backlog.has_committed else 0.4):
            # An event loop begins its tasks in order, however busy it is.
            yield Wait(lambda: time.sleep(0.02), lambda: asyncio.sleep(0))
        return (yield from save(self, stored, config, *rest))

    return late
