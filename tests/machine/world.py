"""The real side: a graph with a gate, its saver, keys and clock. It reports and judges nothing."""

import asyncio
import functools
import logging
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, TypedDict
from unittest.mock import patch

from langgraph.errors import GraphInterrupt
from langgraph.types import RetryPolicy

import langgraph_evidence as evidence
from langgraph_evidence import Ledger, NotApproved, Policy, ReceiptRefused, gated, sign
from langgraph_evidence.record import canonical
from langgraph_evidence.requests import meter
from langgraph_evidence.store import lease
from langgraph_evidence.worker import Worker
from tests.machine.policy import NEW_KEYS, OWNERS
from tests.support import exports
from tests.support.backend import Backend, payloads, thread
from tests.support.keys import Key
from tests.support.postgres import fresh_schema
from tests.support.waiting import eventually

THREAD = "t"
RETRY = RetryPolicy(initial_interval=0, jitter=False, retry_on=ConnectionError)


def newest(old, new):
    """Without a reducer, LangGraph fails on a second `Command(update=)` at one pause."""
    return new


class State(TypedDict, total=False):
    amount: Annotated[int, newest]
    order: Annotated[str, newest]
    note: Annotated[str, newest]


class Death(Exception):
    """Raised in a worker that can write nothing any more."""


@dataclass(frozen=True)
class Setup:
    saver: str
    durability: str
    decorated: bool
    idempotent: bool
    retries: bool
    many: int
    """From how many passes on a limit keeps a running total."""


@dataclass
class Meeting:
    """One execution of the node."""

    amount: int
    order: str | None
    outcome: str = "error"
    """`paid`, `replayed` (a recorded result), `paused`, `stood down`, or a verdict."""
    paid: int | None = None
    decision: object = None
    payload: dict | None = field(default=None, repr=False)
    returned: bool = False
    """The `@gated` function came to its end."""
    finished: bool = False
    """The node came to its end."""


@dataclass
class Call:
    """What one call into the library did."""

    meetings: list[Meeting] = field(default_factory=list)
    refused: ReceiptRefused | None = None

    def code(self):
        """The refusal that the caller gets, as an error or in the pause."""
        if self.refused:
            return self.refused.code
        payload = self.meetings[-1].payload if self.meetings else None
        return payload and payload["refused"] and payload["refused"]["code"]

    def messages(self):
        pauses = [met.payload["refused"] for met in self.meetings if met.payload]
        return [each["message"] for each in pauses if each] + [str(self.refused or "")]


class Site:
    """What outlasts an example: keys, parsed policies, and the Postgres server if there is one."""

    def __init__(self, directory, postgres_server=None):
        self.directory, self.postgres_server = directory, postgres_server
        self.keys = {name: Key.create(directory / name) for name in (*OWNERS, *NEW_KEYS, "admin")}
        self.load = functools.lru_cache(1000)(self._load)

    def _load(self, policy):
        with warnings.catch_warnings(action="ignore"):
            return Policy.from_text(policy.toml({n: key.public for n, key in self.keys.items()}))


class World:
    """prepare -> refund, on a database of its own."""

    def __init__(self, site, setup, policy):
        self.site, self.setup, self.policy = site, setup, site.load(policy)
        self.ahead, self.mishap, self.dead, self.call = timedelta(), None, False, Call()
        self.stack, self.neighbours, self.threads = ExitStack(), [], 0

    def open(self):
        enter = self.stack.enter_context
        # A dead worker's lease is released in the background, which can make SQLite's files again.
        made = tempfile.TemporaryDirectory(dir=self.site.directory, ignore_cleanup_errors=True)
        self.directory = Path(enter(made))
        db = str(self.directory / "app.db")
        if self.setup.saver.endswith("postgres"):
            db = enter(fresh_schema(self.site.postgres_server))
        for module in (canonical, lease):
            enter(patch.object(module, "datetime", self._clock()))
        enter(patch.object(meter, "MANY", self.setup.many))
        enter(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "observe is on")
        self.backend = enter(Backend(self.setup.saver, db, self.policy, self.setup.durability))
        self._start_worker(self.backend.saver)

    def _clock(world):
        class Clock(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.now(tz) + world.ahead

        return Clock

    # The application.

    def _start_worker(self, saver):
        backend, setup = self.backend, self.setup

        async def pay(amount: int) -> str:
            await self._pay(amount)
            self.call.meetings[-1].returned = True
            return "paid"

        guarded = gated(name="refund", idempotent=setup.idempotent)(backend.node(pay))

        async def through_the_decorator(met):
            try:
                await backend.result(guarded(met.amount))
                met.outcome = "paid" if met.paid else "replayed"
            except NotApproved as stopped:
                met.decision, met.outcome = stopped.decision, stopped.decision.verdict

        async def through_a_bare_gate(met):
            met.decision = await backend.gate(
                {"amount": met.amount}, context={"order": met.order}, idempotent=setup.idempotent
            )
            met.outcome = met.decision.verdict
            if met.decision:
                await self._pay(met.decision.action["amount"])

        async def prepare(state):
            return {}

        async def refund(state):
            met = Meeting(state["amount"], None if setup.decorated else state["order"])
            self.call.meetings.append(met)
            try:
                await (through_the_decorator if setup.decorated else through_a_bare_gate)(met)
            except GraphInterrupt as pause:
                met.outcome, met.payload = "paused", pause.args[0][0].value
                raise
            except ReceiptRefused:
                met.outcome = "stood down"
                raise
            await self._suffer("afterwards")
            met.finished = True

        self.saver, retry = saver, RETRY if setup.retries else None
        self.graph = backend.chain(State, prepare, refund, saver=saver, retry_policy=retry)

    async def _pay(self, amount):
        met = self.call.meetings[-1]
        met.outcome, met.paid = "paid", amount
        await self._suffer("while paying")

    async def _suffer(self, moment):
        mishap = self.mishap or ""
        if not mishap.endswith(moment):
            return
        self.mishap = None
        if mishap.startswith("fails"):
            raise ConnectionError("the line dropped")
        # On the loop, this would wait for a write that only the loop can finish.
        await asyncio.to_thread(self._cut_off) if self.backend.is_async else self._cut_off()
        raise Death

    def _cut_off(self):
        """Every write commits with a row, so with no rows the worker is as good as killed."""
        self.dead = True
        logging.disable(logging.WARNING)  # Each write that now fails would log a warning.
        trigger = "CREATE TRIGGER dead BEFORE INSERT ON evidence_rows FOR EACH ROW"
        if self.backend.is_postgres:
            self.backend.sql(
                "CREATE FUNCTION dead() RETURNS trigger LANGUAGE plpgsql"
                f" AS $$ BEGIN RAISE 'dead'; END $$; {trigger} EXECUTE FUNCTION dead()"
            )
        else:
            self.backend.sql(f"{trigger} BEGIN SELECT RAISE(ABORT, 'dead'); END")

    # What is done to it.

    def observe(self, act, mishap=None):
        self.call, self.mishap = Call(), mishap
        try:
            act()
        except ReceiptRefused as refused:
            self.call.refused = refused
        except Exception as error:
            if not (self.dead or (mishap and isinstance(error, ConnectionError))):
                raise
        if self.dead:
            logging.disable(logging.NOTSET)
            self.dead, postgres = False, self.backend.is_postgres
            self.backend.sql("DROP FUNCTION dead CASCADE" if postgres else "DROP TRIGGER dead")
            self.restart()
        return self.call

    def restart(self):
        self._start_worker(self.backend.open(self.policy))

    def set_policy(self, policy):
        self.policy = self.saver.policy = self.site.load(policy)

    def invoke(self, given, actor, checkpoint=None):
        self.backend.invoke(self.graph, given, _config(actor, checkpoint))

    def refund_elsewhere(self, amount, racers):
        """In new threads, all at once and each on its own saver, which are then deleted.

        Returns for each the name of its rule, and whether it paid.
        """
        backend = self.backend

        def refund(saver, name):
            decisions, saver.policy = [], self.policy

            async def elsewhere(state):
                decisions.append(await backend.gate({"amount": amount}, name="refund"))

            graph = backend.chain(State, elsewhere, saver=saver)
            paused = payloads(backend.invoke(graph, {"amount": amount}, thread(name)))
            backend.call(saver, "delete_thread", name)
            if paused:
                return paused[0]["request"]["rule"]["name"], False
            return decisions[0].rule, decisions[0].approved

        self.neighbours += [backend.open(self.policy) for _ in range(len(self.neighbours), racers)]
        names = [f"other-{self.threads + n}" for n in range(racers)]
        self.threads += racers
        with ThreadPoolExecutor(racers) as pool:
            return list(pool.map(refund, self.neighbours, names))

    def can_leave_a_stream(self):
        """Under "exit", nothing is saved until the stream is closed."""
        return not self.backend.is_async and self.setup.durability != "exit"

    def stream_to_the_pause(self, given, actor):
        """The stream stays open until the game ends."""
        stream = self.graph.stream(given, _config(actor), durability=self.setup.durability)
        self.stack.callback(stream.close)
        if any("__interrupt__" in chunk for chunk in stream):
            runs = self.saver._evidence.writer.open_runs
            eventually(lambda: all(run.is_let_go() for run in runs.copy()))

    def resume(self, receipt, actor):
        self.backend.resume(self.graph, receipt, _config(actor))

    def resume_ready(self):
        self.backend.call(evidence, "resume_ready", self.graph, durability=self.setup.durability)

    def run_the_worker(self):
        worker = Worker(self.graph, options_for=lambda _: {"durability": self.setup.durability})
        self.backend.call(worker, "run_once")

    def cancel(self, request):
        try:
            return bool(self.ledger.cancel(request, actor="clerk", reason="Not needed."))
        except evidence.EvidenceError as error:
            if "nothing was cancelled" not in str(error):
                raise
            return False

    def change_approvers(self, person, key, roles):
        """Enrol the key or, with no roles, revoke it. False if that cannot be asked for."""
        line = key and self.site.keys[key].public
        try:
            ledger = self.ledger
            asked = (
                ledger.enrol(person, line, roles=roles) if roles else ledger.revoke(person, line)
            )
        except evidence.EvidenceError:
            return False
        return bool(ledger.submit(self.sign(asked, "admin", "approve")))

    def update_state(self, values, actor, as_node, checkpoint=None):
        self.backend.update_state(self.graph, _config(actor, checkpoint), values, as_node=as_node)

    def sign(self, payload, key, verdict, amount=None):
        edit = amount and {"amount": amount}
        return sign(payload, self.site.keys[key], verdict=verdict, reason="Checked.", edit=edit)

    # What can be seen of it.

    @property
    def ledger(self):
        return self.saver.ledger

    def checkpoints(self, limit):
        """The newest first, each as its id and its source."""
        found = self.backend.call(self.saver, "list", thread(THREAD), limit=limit)
        return [(each.checkpoint["id"], each.metadata["source"]) for each in found]

    def next_nodes(self, checkpoint=None):
        state = self.backend.get_state(self.graph, _config(None, checkpoint))
        return [task.name for task in state.tasks]

    def shows_a_pause(self):
        return bool(self.backend.get_state(self.graph, _config(None)).interrupts)

    def problems(self, with_export=False):
        """What an auditor finds. Today's policy may lack keys that signed, so it is not given."""
        ledger = Ledger.open(self.backend.db)
        found = list(map(str, ledger.verify().problems))
        if with_export and not found:
            ledger.export(self.directory / "export")
            found = exports.quickly(self.directory / "export")
        return found


def _config(actor, checkpoint=None):
    given = {"actor": actor, "checkpoint_id": checkpoint}
    return thread(THREAD, checkpoint_ns="", **{key: given[key] for key in given if given[key]})
