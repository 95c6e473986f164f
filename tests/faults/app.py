"""The application that the faults strike: three gated payments a thread, and workers that race."""

import logging
import random
import time
from typing import NamedTuple, TypedDict

from langgraph.types import Command

from langgraph_evidence import NotApproved, Policy, ReceiptRefused, gated, sign
from tests.support.backend import Backend, thread

GATES = ONCE, WRAPPED, REPEATABLE = "pay_once", "pay_wrapped", "pay_repeatable"


class Payment(NamedTuple):
    thread: str
    gate: str
    amount: int
    request: str | None = None
    """Unknown inside a `@gated` function, like the two below."""
    attempt: int | None = None
    key: str | None = None


class Signature(NamedTuple):
    thread: str
    gate: str
    amount: int
    request: str
    verdict: str


class Setting(NamedTuple):
    db: str
    policy: str
    key: str
    seed: int


class State(TypedDict, total=False):
    thread: str
    amount: int
    done: bool


def verdict_for(seed, name, gate):
    return "reject" if random.Random(f"{seed} {name} {gate}").random() < 0.15 else "approve"


class Clerk:
    """Moves threads on, as application and as approver. `tell` reaches the world outside."""

    def __init__(self, backend, setting, tell, rng):
        self.backend, self.setting, self.tell, self.rng = backend, setting, tell, rng
        self.graph = self._graph()

    def _pay(self, payment):
        # The bank takes a while, so that faults also fall between a gate and its node's end.
        time.sleep(self.rng.uniform(0, 0.01))
        self.tell(payment)
        time.sleep(self.rng.uniform(0, 0.02))

    def _graph(self):
        backend = self.backend

        async def bare(state, gate):
            action = {"amount": state["amount"]}
            decision = await backend.gate(action, idempotent=gate == REPEATABLE)
            if decision.approved:
                ids = decision.request_id, decision.attempt, decision.idempotency_key
                self._pay(Payment(state["thread"], gate, decision.action["amount"], *ids))

        async def transfer(name: str, amount: int) -> str:
            self._pay(Payment(name, WRAPPED, amount))
            return "sent"

        guarded = gated(name=WRAPPED)(backend.node(transfer))

        async def pay_once(state):
            await bare(state, ONCE)

        async def pay_wrapped(state):
            try:
                await backend.result(guarded(state["thread"], state["amount"]))
            except NotApproved:
                return

        async def pay_repeatable(state):
            await bare(state, REPEATABLE)

        async def close(state):
            return {"done": True}

        return backend.chain(State, pay_once, pay_wrapped, pay_repeatable, close)

    def advance(self, name):
        """Do the one thing that a thread needs next. True if it is finished."""
        backend, graph, config = self.backend, self.graph, thread(name)
        backend.durability = self.rng.choice(["sync", "async", "exit"])
        if pending := backend.ledger.pending(name):
            self._deliver(self._sign(pending[0]), config)
        elif backend.ledger.ready(name):
            backend.resume_ready(graph)
        elif (state := backend.get_state(graph, config)).created_at is None:
            backend.invoke(graph, {"thread": name, "amount": self.rng.randrange(100, 999)}, config)
        elif state.tasks:
            backend.invoke(graph, None, config)
        else:
            return state.values["done"]
        return False

    def _sign(self, payload):
        request = payload["request"]
        where = request["thread"], request["name"]
        verdict = verdict_for(self.setting.seed, *where)
        self.tell(Signature(*where, request["action"]["amount"], request["id"], verdict))
        return sign(payload, self.setting.key, verdict=verdict, reason="Checked.")

    def _deliver(self, receipt, config):
        way = self.rng.randrange(4)
        if way == 0:
            self.backend.ledger.submit(receipt)
        elif way == 1:
            self.backend.invoke(self.graph, Command(resume=receipt), config)
        else:
            self.backend.resume(self.graph, receipt)
        if self.rng.random() < 0.2:  # A client that retries.
            self.backend.resume(self.graph, receipt)


def work(setting, number, life, slots, outside):
    """A worker process. It takes any thread in `slots`, whoever else is on it, until killed."""
    logging.disable()
    rng, policy = random.Random(f"{setting.seed} {life}"), Policy.from_file(setting.policy)
    postgres = "://" in setting.db
    kind = ("async-" if number % 2 else "") + ("postgres" if postgres else "sqlite")
    # A pool lives through faults. A single connection is opened anew after any error.
    pooled = postgres and number % 4 != 2

    def complain(error):
        outside.send(("error", type(error).__module__, type(error).__name__, str(error)[:300]))

    while True:
        try:
            with Backend(kind, setting.db, policy, setup=False) as backend:
                if pooled:
                    from tests.support.pools import open_saver

                    backend.saver = open_saver(backend, "pool", size=2, prepare_threshold=None)
                clerk = Clerk(backend, setting, outside.send, rng)
                while True:
                    name = f"t{rng.choice(slots)}"
                    try:
                        outside.send(("finished" if clerk.advance(name) else "step", name))
                    except ReceiptRefused as refused:
                        outside.send(("refused", refused.code))
                    except Exception as error:
                        if postgres and not pooled:
                            raise
                        complain(error)
                        time.sleep(0.02)
        except Exception as error:
            complain(error)
            time.sleep(0.05)
