"""The harness with `--worker`: only a `Worker` resumes threads. Clerks start them, and sign."""

import asyncio
import time
from contextlib import contextmanager, suppress
from unittest import mock

from langgraph_evidence import EvidenceError, ReceiptRefused
from langgraph_evidence.requests import due
from langgraph_evidence.worker import Worker, agenda, loop, threads
from tests.faults import app
from tests.support.backend import TIMEOUT, thread
from tests.support.waiting import started


def hurry():
    """Shorten a worker's waits, as the lease is shortened."""
    loop.POLL_SECONDS, agenda.SWEEP_SECONDS = 0.05, 0.5
    threads.REST_SECONDS, threads.LONG_REST_SECONDS = 0.1, 0.3
    due.FIRST_DELAY, due.LONGEST_DELAY, due.QUIET = 0.1, 0.3, 0.3


def is_callers(ledger, name, state):
    """Whether it is up to the application to run the thread, because no request is involved.

    That is so until an input has led to a request for people, and after an edit that met no open
    request. A run can go on while its thread is deleted, and leave no state or only later steps.
    """
    last = None
    for row in ledger.rows(name) if state.values else ():
        asks = row.kind == "request" and row.header["rule"]["band"] == "halt"
        if row.kind == "deleted" or (row.kind == "run" and row.fields["given"] == "input"):
            last = None
        elif asks or (last and row.kind in ("request", "withdrawn")):
            last = row.kind
        elif last == "request" and row.kind == "end" and row.fields["ended"] == "finished":
            last = "finished"
    return last is None or (last == "finished" and state.metadata["source"] == "update")


class Clerk(app.Clerk):
    def advance(self, name):
        """True if the thread is finished, and None if there was nothing for a person to do."""
        backend, ledger, config = self.backend, self.backend.ledger, thread(name)
        backend.durability = self.rng.choice(["sync", "async", "exit"])
        if pending := ledger.pending(name):
            ledger.submit(self._sign(pending[0]))
            return False
        state = backend.get_state(self.graph, config)
        if state.values.get("done") and not state.tasks:
            return True
        if not ledger.ready(name):
            if "amount" not in state.values:
                self._begin(name)
                return False
            stranded = (item for item in ledger.attention() if item["why"] == "stranded")
            if name in (item["thread"] for item in stranded) or is_callers(ledger, name, state):
                backend.invoke(self.graph, None, config)  # As the list advises.
                return False
        time.sleep(0.05)
        return None

    def options_for(self, payload):
        return {"durability": self.rng.choice(["sync", "async", "exit"])}


@contextmanager
def serving(clerk, desk, failure):
    """Run a worker beside the clerk. The desk shows what it is on, so that faults aim for that."""
    worker = Worker(clerk.graph, options_for=clerk.options_for, concurrency=1)
    backend, resume = clerk.backend, worker._runner.resume

    def watched(cases):
        name = cases[0].opened.thread
        desk.thread, desk.since = int(name[1:]), time.monotonic()
        try:
            result = yield from resume(cases)
        except ReceiptRefused as refused:
            clerk.tell(("refused", refused.code))
            raise
        except Exception as error:
            clerk.tell(failure(error, name))
            raise
        finally:
            desk.since = 0
        clerk.tell(("step", name))
        return result

    worker._runner.resume = watched
    if backend.is_async:
        running = asyncio.run_coroutine_threadsafe(worker.arun(), backend.loop)
    else:
        running = started(worker.run)
    try:
        yield lambda: not running.done()
    finally:
        worker.stop()
        with suppress(EvidenceError):  # Its single connection was cut.
            running.result(TIMEOUT)


def left_alone(clerk, names, counts):
    """After the faults: run a new worker, and nothing else. Yields each thread that is lost."""
    ledger, worker = clerk.backend.ledger, Worker(clerk.graph)
    with mock.patch.object(due, "LONGEST_DELAY", 0):
        for _ in range(10):
            if not worker.run_once():
                break
    lists = {item["request"]["thread"]: "pending" for item in ledger.pending()}
    with mock.patch.object(due, "QUIET", 0):
        for item in ledger.attention():
            for_a_person = "no worker will take it" in item["message"]
            lists[item["thread"]] = "stranded" if for_a_person else item["why"]
    for name in names:
        state = clerk.backend.get_state(clerk.graph, thread(name))
        if name in lists:
            counts[f"left {lists[name]}"] += 1
            if lists[name] not in ("pending", "stranded"):
                yield f"{name} is {lists[name]} with no fault to blame, and the worker left it so"
        elif state.values.get("done") and not state.tasks:
            counts["finished by a worker"] += 1
        elif not is_callers(ledger, name, state):
            yield f"{name} is neither finished nor in a list"
