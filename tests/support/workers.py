"""Other processes that work on the shop's database. They fork from a server that has LangGraph
loaded, so each costs milliseconds, and inherits no connection or lock from the test.
"""

import multiprocessing
import os
import signal
from contextlib import contextmanager

from langgraph_evidence import Policy, ReceiptRefused
from tests.support.backend import TIMEOUT, Backend, thread
from tests.support.shop import Effects, Shop

PRELOAD = [
    "pytest",
    "langgraph.graph",
    "langgraph_evidence.checkpoint.sqlite",
    "langgraph_evidence.checkpoint.postgres",
    "langgraph_evidence.gate.interrupt",
    "langgraph_evidence.gate.resuming",
    __name__,
]


def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    return context


def address(shop, policy_file):
    """All that another process needs to open the same shop."""
    backend = shop.backend
    return backend.kind, backend.db, policy_file, backend.durability, shop.effects.path


@contextmanager
def _open(kind, db, policy_file, durability, effects):
    with Backend(kind, db, Policy.from_file(policy_file), durability, setup=False) as backend:
        yield Shop(backend, None, Effects(effects))


class Workers:
    """Long-lived processes that deliver receipts at the same moment."""

    SIZE = 8

    def __enter__(self):
        context = _context()
        barriers = {count: context.Barrier(count) for count in (1, 2, self.SIZE)}
        self.pool = context.Pool(self.SIZE, _keep, [barriers])
        return self

    def __exit__(self, *error):
        self.pool.terminate()
        self.pool.join()

    def deliver(self, where, receipts, through="resume"):
        """One receipt per process. Each gives its run's last status, or its `ReceiptRefused`."""
        jobs = [(where, receipt, through, len(receipts)) for receipt in receipts]
        return self.pool.starmap_async(_deliver, jobs, chunksize=1).get(TIMEOUT)

    def race(self, where, orders):
        """Each process refunds its share of these actions, a thread for each, all at once."""
        jobs = [(where, list(enumerate(orders))[n :: self.SIZE]) for n in range(self.SIZE)]
        self.pool.starmap_async(_refund, jobs, chunksize=1).get(TIMEOUT)


_barriers = {}


def _keep(barriers):
    _barriers.update(barriers)


def _deliver(where, receipt, through, count):
    with _open(*where) as shop:
        graph = shop.refund_graph()
        _barriers[count].wait(TIMEOUT)
        try:
            send = shop.backend.resume if through == "resume" else shop.answer
            return send(graph, receipt)["status"]
        except ReceiptRefused as refused:
            return ReceiptRefused(refused.code, refused.message)


def _refund(where, orders):
    with _open(*where) as shop:
        graph = shop.action_graph()
        _barriers[Workers.SIZE].wait(TIMEOUT)
        for number, action in orders:
            shop.backend.invoke(graph, {"action": action}, thread(f"race-{number}"))


def die_after_paying(where, receipt, idempotent):
    """Deliver a receipt in a process that is killed between the payment and the node's end."""
    process = _context().Process(target=_die, args=[where, receipt, idempotent], daemon=True)
    process.start()
    process.join(TIMEOUT)
    assert process.exitcode == -signal.SIGKILL


def _die(where, receipt, idempotent):
    with _open(*where) as shop:
        graph = shop.refund_graph(
            lambda: os.kill(os.getpid(), signal.SIGKILL), idempotent=idempotent
        )
        shop.backend.resume(graph, receipt)
