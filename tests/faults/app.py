"""The application that the faults strike: four gated payments a thread, and their upkeep."""

import random
import time
from typing import Annotated, NamedTuple, TypedDict

from langgraph.types import Command

from langgraph_evidence import NotApproved, gated, sign
from langgraph_evidence.privacy.selection import Blocked
from tests.support.backend import thread
from tests.support.keys import RULES

GATES = "pay_once", "pay_limited", "pay_wrapped", "pay_repeatable"
ONCE, LIMITED, WRAPPED, REPEATABLE = GATES
LIMIT = 1200
"""What one customer may be paid at `LIMITED` with no signature: about two payments."""
_LIMITED_RULE = f"""
[[rules]]
name = "within-limit"
action = "{LIMITED}"
band = "act"
limits = [{{ per = ["customer"], sum = "amount", max = {LIMIT}, window = "24h" }}]
"""
NOTE = rb"note-[0-9a-f]{16}"
"""Each input has a text of its own in this form, which is what gets deleted and erased."""


class Payment(NamedTuple):
    thread: str
    gate: str
    amount: int
    request: str | None = None
    """Unknown inside a `@gated` function, like those below."""
    attempt: int | None = None
    key: str | None = None
    by_rule: bool = False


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
    served: bool = False
    """Whether threads are resumed by a `Worker` alone."""


def _slowly(old, new):
    """So that an erasure can fall between the read and the write of `update_state`."""
    time.sleep(0.03)
    return old + new


class State(TypedDict, total=False):
    thread: str
    amount: int
    notes: list[str]  # Postgres keeps a list apart from the checkpoints that share it.
    edits: Annotated[int, _slowly]
    done: bool


def verdict_for(seed, name, gate):
    return "reject" if random.Random(f"{seed} {name} {gate}").random() < 0.15 else "approve"


def discount_for(seed, name, gate):
    """What the approver takes off. Where that is not 0, nobody signs the proposed amount."""
    return 50 if random.Random(f"{seed} {name} {gate} correct").random() < 0.3 else 0


def customer_of(name):
    """Threads that are open together share a customer, and so race for one limit."""
    return int(name[1:]) // 5


def policy_text(keys):
    editable = RULES.replace('"pay*"', '"pay*"\neditable = ["amount"]')
    return keys.policy_text(_LIMITED_RULE + editable)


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

        async def bare(state, gate, **more):
            action, context = {"amount": state["amount"], **more}, {"notes": state.get("notes")}
            decision = await backend.gate(action, context=context, idempotent=gate == REPEATABLE)
            if decision.approved:
                ids = decision.request_id, decision.attempt, decision.idempotency_key
                amount, by_rule = decision.action["amount"], not decision.approvers
                self._pay(Payment(state["thread"], gate, amount, *ids, by_rule))

        async def transfer(name: str, amount: int) -> str:
            self._pay(Payment(name, WRAPPED, amount))
            return "sent"

        guarded = gated(name=WRAPPED)(backend.node(transfer))

        async def pay_once(state):
            await bare(state, ONCE)

        async def pay_limited(state):
            await bare(state, LIMITED, customer=customer_of(state["thread"]))

        async def pay_wrapped(state):
            try:
                await backend.result(guarded(state["thread"], state["amount"]))
            except NotApproved:
                return

        async def pay_repeatable(state):
            await bare(state, REPEATABLE)

        async def close(state):
            return {"done": True}

        graph = backend.chain(State, pay_once, pay_limited, pay_wrapped, pay_repeatable, close)
        graph.name = "payments"  # Or its sync and its async form would count as two graphs.
        return graph

    def advance(self, name):
        """Do the one thing that a thread needs next. True if it is finished."""
        backend, graph, config = self.backend, self.graph, thread(name)
        backend.durability = self.rng.choice(["sync", "async", "exit"])
        if pending := backend.ledger.pending(name):
            self._deliver(self._sign(pending[0]), config)
        elif backend.ledger.ready(name):
            backend.resume_ready(graph)
        elif "amount" not in (state := backend.get_state(graph, config)).values:
            self._begin(name)
        elif state.tasks:
            backend.invoke(graph, None, config)
        else:
            return state.values["done"]
        return False

    def _begin(self, name):
        given = {"thread": name, "amount": self.rng.randrange(100, 999)}
        notes = [f"note-{self.rng.getrandbits(64):016x}"]
        self.backend.invoke(self.graph, {**given, "notes": notes}, thread(name))

    # Upkeep. Each is true if it was done.

    def edit(self, name):
        # On any saver, LangGraph drops the input if a thread is edited before its first step.
        state = self.backend.get_state(self.graph, thread(name))
        if found := state.values.get("notes") and state.metadata["source"] != "input":
            self.backend.update_state(self.graph, thread(name), {"edits": 1})
        return bool(found)

    def delete(self, name):
        if found := self._notes(name):
            self.tell(("removing", name))
            self.backend.call(self.backend.saver, "delete_thread", name)
        return bool(found)

    def prune(self, name):
        if found := self._notes(name):
            self.backend.call(self.backend.saver, "prune", [name])
        return bool(found)

    def erase_text(self, name):
        return any(self._erase(name, note, containing=note) for note in self._notes(name))

    def erase_thread(self, name):
        return any(self._erase(name, note) for note in self._notes(name))

    def _notes(self, name):
        """Only a text that is stored can be erased: an input on its way in is new data."""
        notes = self.backend.get_state(self.graph, thread(name)).values.get("notes", ())
        return [note for note in notes if note.startswith("note-")]

    def _erase(self, name, note, **selector):
        self.tell(("removing" if selector else "emptying", name))
        try:
            erasure = self.backend.ledger.erase(thread=name, reason="Asked for.", **selector)
        except Blocked as blocked:
            if "a run is at a gate" in str(blocked):
                return False
            raise
        self.tell(("erased", note))
        return bool(erasure.threads)

    def _sign(self, payload):
        request = payload["request"]
        where = request["thread"], request["name"]
        verdict = verdict_for(self.setting.seed, *where)
        discount = discount_for(self.setting.seed, *where) if verdict == "approve" else 0
        amount = request["action"]["amount"] - discount
        self.tell(Signature(*where, amount, request["id"], verdict))
        edit = {"amount": amount} if discount else None
        return sign(payload, self.setting.key, verdict=verdict, reason="Checked.", edit=edit)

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
