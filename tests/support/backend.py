"""One plain test body for all four savers.

A node is written once, as `async def`. On an async saver it runs on a real event loop and uses the
async API. On a sync saver nothing it awaits ever suspends, so it is run as a plain function and
uses the sync API.
"""

import asyncio
import functools
import inspect
import os
import sqlite3
import threading
from contextlib import ExitStack, closing
from importlib import import_module

import langgraph_evidence as evidence
from langgraph_evidence.record import pointers
from tests.support import postgres

SAVERS = {
    "sqlite": ("sqlite", "EvidenceSqliteSaver"),
    "async-sqlite": ("sqlite", "AsyncEvidenceSqliteSaver"),
    "postgres": ("postgres", "EvidencePostgresSaver"),
    "async-postgres": ("postgres", "AsyncEvidencePostgresSaver"),
}
TIMEOUT = 60
HISTORY = "LANGGRAPH_EVIDENCE_TEST_HISTORY"
"""With this set to "log", savers are in that mode, and even the smallest content is a pointer."""


def history():
    return os.environ.get(HISTORY, "tables")


if history() == "log":
    pointers.LARGE = 0


def saver_class(kind):
    module, name = SAVERS[kind]
    return getattr(import_module(f"langgraph_evidence.checkpoint.{module}"), name)


def sql(db, statement):
    """Run one statement on a connection of its own, behind the saver's back."""
    if "://" in db:
        return postgres.execute(db, statement)
    with closing(sqlite3.connect(db, timeout=TIMEOUT)) as connection, connection:
        return connection.execute(statement).fetchall()


def thread(name="t", **configurable):
    return {"configurable": {"thread_id": name, **configurable}}


def payloads(result):
    """The values of the interrupts that a run paused on."""
    return [interrupt.value for interrupt in result.get("__interrupt__", ())]


class Backend:
    """`with Backend(kind, db, policy) as backend:` opens `backend.saver`, also in a subprocess."""

    def __init__(self, kind, db, policy=None, durability=None, *, setup=True):
        self.kind, self.db, self.policy, self.durability = kind, db, policy, durability
        self.is_async = kind.startswith("async")
        self.is_postgres = kind.endswith("postgres")
        self._setup = setup

    def __enter__(self):
        with ExitStack() as self._stack:
            if self.is_async:
                self._start_loop()
            self.saver = self.open(self.policy, setup=self._setup)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def _start_loop(self):
        started = threading.Event()

        async def serve():
            self.loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            started.set()
            await self._stop.wait()

        runner = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        runner.start()
        started.wait()
        self._stack.callback(runner.join, TIMEOUT)
        self._stack.callback(self.loop.call_soon_threadsafe, self._stop.set)

    def open(self, policy=None, *, db=None, setup=False, **options):
        """One more saver, as another worker has. It is closed with the backend."""
        options.setdefault("history", history())
        opening = saver_class(self.kind).from_conn_string(db or self.db, policy=policy, **options)
        saver = self.enter(opening)
        if setup:
            self.wait(saver.setup())
        return saver

    def enter(self, manager):
        """Enter a sync or async context manager until the backend closes."""
        if not hasattr(manager, "__aenter__"):
            return self._stack.enter_context(manager)
        entered = self.wait(manager.__aenter__())
        self._stack.callback(lambda: self.wait(manager.__aexit__(None, None, None)))
        return entered

    @property
    def ledger(self):
        return self.saver.ledger

    def sql(self, statement):
        return sql(self.db, statement)

    # From the test's body.

    def wait(self, result):
        """The result; a coroutine is first run on the saver's loop."""
        if not inspect.iscoroutine(result):
            return result
        return asyncio.run_coroutine_threadsafe(result, self.loop).result(TIMEOUT)

    def call(self, owner, name, /, *args, **options):
        """Call `owner.name`, or its `a`-prefixed twin. A stream comes back as a list."""
        result = self._twin(owner, name)(*args, **options)
        if inspect.isasyncgen(result):
            return self.wait(_collect(result))
        return list(result) if inspect.isgenerator(result) else self.wait(result)

    def invoke(self, graph, given, config=None, **options):
        options.setdefault("durability", self.durability)
        return self.call(graph, "invoke", given, config or thread(), **options)

    def resume(self, graph, receipt, config=None, **options):
        options.setdefault("durability", self.durability)
        return self.call(evidence, "resume", graph, receipt, config, **options)

    def resume_ready(self, graph):
        return self.call(evidence, "resume_ready", graph)

    def get_state(self, graph, config=None, **options):
        return self.call(graph, "get_state", config or thread(), **options)

    def update_state(self, graph, config, values, **options):
        return self.call(graph, "update_state", config, values, **options)

    def node(self, body):
        """An `async def` as this saver's kind of function."""
        if self.is_async:
            return body

        @functools.wraps(body)
        def plain(*args, **options):
            try:
                body(*args, **options).send(None)
            except StopIteration as done:
                return done.value
            raise AssertionError("a node awaited something that only an event loop can finish")

        return plain

    def chain(self, schema, *bodies, saver=None, **node_options):
        """A compiled graph that runs these `async def` nodes in order."""
        from langgraph.graph import START, StateGraph

        builder, before = StateGraph(schema), START
        for body in bodies:
            builder.add_node(body.__name__, self.node(body), **node_options)
            builder.add_edge(before, body.__name__)
            before = body.__name__
        return builder.compile(checkpointer=saver or self.saver)

    # From inside a node.

    async def gate(self, action, **options):
        """`gated_interrupt` or `agated_interrupt`."""
        return await self.acall(evidence, "gated_interrupt", action, **options)

    async def acall(self, owner, name, /, *args, **options):
        """Call `owner.name`, or await its `a`-prefixed twin."""
        return await self.result(self._twin(owner, name)(*args, **options))

    async def result(self, returned):
        """What a function made by `node` returned."""
        return await returned if self.is_async else returned

    def _twin(self, owner, name):
        return getattr(owner, f"a{name}" if self.is_async else name)


async def _collect(stream):
    return [item async for item in stream]
