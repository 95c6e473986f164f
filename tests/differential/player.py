"""Plays a program on one saver, LangGraph's or ours, and tells what an application would see."""

import asyncio
import itertools
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.errors import InvalidUpdateError
from langgraph.types import Command

from langgraph_evidence import sign
from tests.differential import graphs
from tests.differential.background import Garbage, Saves
from tests.differential.programs import GATED, ORDERED, RACED
from tests.support.backend import Backend, history, saver_class, thread
from tests.support.pools import pool, saver_on

LANGGRAPHS = {
    "sqlite": SqliteSaver,
    "async-sqlite": AsyncSqliteSaver,
    "postgres": PostgresSaver,
    "async-postgres": AsyncPostgresSaver,
}
SAVERS = [*LANGGRAPHS, "postgres-pool", "async-postgres-pool"]


class Side(Backend):
    """Our saver if there is a policy, and otherwise LangGraph's."""

    def __init__(self, saver, db, policy):
        super().__init__(saver.removesuffix("-pool"), db, policy)
        self.pooled = saver.endswith("-pool")

    def open(self, policy, setup):
        cls = saver_class(self.kind) if policy else LANGGRAPHS[self.kind]
        options = {"policy": policy, "history": history()} if policy else {}
        if self.pooled:
            saver = saver_on(self, pool(self, size=3), cls, **options)
        else:
            saver = self.enter(cls.from_conn_string(self.db, **options))
        self.wait(saver.setup())
        return saver


class Player:
    """Each kind of step is a method. `tell(what, seen)` gets all that is to be compared."""

    def __init__(self, backend, key, tell):
        self.backend, self.key, self.tell, self.ours = backend, key, tell, bool(backend.policy)
        self.plain, self.gated = graphs.plain(backend), graphs.gated(backend, self.ours)
        self.saves, self.garbage = Saves(backend), Garbage()
        self.kept, self.inputs = [], itertools.count()

    def play(self, steps, prefix=""):
        for number, step in enumerate(steps, 1):
            self.label = label = f"{prefix}{number}"
            action = getattr(self, step.kind)
            self.tell(f"step {label}, {step.kind}", _outcome(action, step, **step.options))
            self.saves.settle()
            if step.thread != RACED:
                state = self.backend.get_state(self._graph(step.thread), thread(step.thread))
                self.tell(f"the state after step {label}", _snapshot(state))

    def end(self):
        """Let go of every stream, and tell each thread's history."""
        while self.kept:
            self.tell("closing a kept stream", _outcome(self.pick_up, None, "close"))
        self.garbage.defuse()
        self.collect(None)
        for name in (*ORDERED, GATED):
            self.tell(f"the history of {name}", self.history(name))

    def history(self, name):
        states = self._states(name)
        places = {_id(state.config): place for place, state in enumerate(states)}
        return [{**_snapshot(s), "parent": places.get(_id(s.parent_config))} for s in states]

    def _graph(self, name):
        return self.gated if name == GATED else self.plain

    def _states(self, name):
        return self.backend.call(self._graph(name), "get_state_history", thread(name))

    def _earlier(self, name, back):
        states = self._states(name) if back else []
        return states[back % len(states)].config if states else thread(name)

    def _input(self, given):
        if given in ("none", "answer"):
            return Command(resume="This one.") if given == "answer" else None
        return {"plan": given, "log": ["input"], "profile": {"number": next(self.inputs)}}

    def _run(self, step, given, config):
        return _values(self.backend.invoke(self.plain, given, config, durability=step.durability))

    # Steps that end before the next begins.

    def invoke(self, step, given):
        return self._run(step, self._input(given), thread(step.thread))

    def resume(self, step):
        return self.invoke(step, "answer")

    def go_on(self, step):
        return self.invoke(step, "none")

    def fork(self, step, back):
        return self._run(step, None, self._earlier(step.thread, back))

    def update(self, step, back=0, as_node=None):
        values = None if as_node == "__copy__" else {"log": ["edit"]}
        config = self._earlier(step.thread, back)
        self.backend.update_state(self.plain, config, values, as_node=as_node)

    def delete(self, step):
        before = step.thread == RACED or self.history(step.thread)
        self.backend.call(self.backend.saver, "delete_thread", step.thread)
        return before

    def prune(self, step, strategy="keep_latest"):
        if self.backend.is_postgres:  # LangGraph's SQLite savers cannot.
            self.backend.call(self.backend.saver, "prune", [step.thread], strategy=strategy)

    def collect(self, step):
        self.garbage.collect(self.saves.settle)

    # Streams. Each is passed around in a list, so that no variable keeps it alive.

    def stream(self, step, given, at, leave, fuse):
        """Break at the nth state, or at a node's update. Then no other node is running."""
        mode = "values" if isinstance(at, int) else "updates"
        holder = self._open(step, self.plain, self._input(given), mode)
        chunks = self._read(holder, lambda read: len(read) == at or at in read[-1])
        self._leave(step, holder, leave, fuse)
        return sorted(map(repr, map(_values, chunks)))  # Parallel nodes end in any order.

    def pick_up(self, step, how):
        """Go back to the stream that has been kept longest."""
        if self.kept and how == "close":
            self._close(self.kept.pop(0))
        elif self.kept:
            return sorted(map(repr, map(_values, self._read(self.kept.pop(0), lambda _: False))))

    def _open(self, step, graph, given, mode):
        start = graph.astream if self.backend.is_async else graph.stream
        return [start(given, thread(step.thread), stream_mode=mode, durability=step.durability)]

    def _read(self, holder, enough):
        chunks = []

        async def read():
            async for chunk in holder[0]:
                chunks.append(chunk)
                if enough(chunks):
                    break

        if self.backend.is_async:
            self.backend.wait(read())
        else:
            for chunk in holder[0]:
                chunks.append(chunk)
                if enough(chunks):
                    break
        return chunks

    def _close(self, holder):
        async def close():
            await holder[0].aclose()

        self.backend.wait(close()) if self.backend.is_async else holder[0].close()

    def _leave(self, step, holder, leave, fuse):
        self.saves.settle()
        if leave == "close":
            self._close(holder)
        elif leave == "keep":
            self.kept.append(holder)
        else:
            self.garbage.drop(holder, fuse, saves=step.durability == "exit")

    # Runs that overlap with something else.

    def _start(self, step, graph, given, hold=None):
        """A run in the background: its future, and a function that cancels it if it is async."""
        config = thread(step.thread, hold=hold)
        if not self.backend.is_async:
            runner = ThreadPoolExecutor(1)
            future = runner.submit(graph.invoke, given, config, durability=step.durability)
            runner.shutdown(wait=False)
            return future, lambda: None

        async def create():
            return asyncio.create_task(graph.ainvoke(given, config, durability=step.durability))

        async def result():
            return await task

        task, loop = self.backend.wait(create()), self.backend.loop

        def cancel():
            loop.call_soon_threadsafe(task.cancel)
            with suppress(Exception):
                future.result()

        future = asyncio.run_coroutine_threadsafe(result(), loop)
        return future, cancel

    def _start_held(self, step, graph, given, hold):
        """Returns when the run is inside its node, or has ended without coming there."""
        future, cancel = self._start(step, graph, self._input(given), hold)
        future.add_done_callback(lambda _: hold.inside.set())
        hold.inside.wait()
        self.saves.settle()
        return future, cancel

    def hold(self, step, given, node, then):
        """Keep a run inside a node while other steps are played."""
        hold = graphs.Hold(node)
        future, cancel = self._start_held(step, self.plain, given, hold)
        self.play(step.meanwhile, f"{self.label}.")
        if then == "cancel":
            cancel()
        hold.error = {"go": None, "fail": OSError("no"), "cancel": KeyboardInterrupt()}[then]
        hold.release.set()
        return _values(future.result())

    def race(self, step, rivals):
        """Each rival starts after its milliseconds. Only how they end can be compared."""

        def rival(what, milliseconds):
            given = self._input("plain")
            if what == "cancel":
                future, cancel = self._start(step, self.plain, given)
            time.sleep(milliseconds / 1000)
            if what == "cancel":
                cancel()
                with suppress(CancelledError):
                    future.result()
            elif what == "break":
                holder = self._open(step, self.plain, given, "updates")
                self._read(holder, lambda read: len(read) > milliseconds % 4)
                self._close(holder)
            elif what == "run":
                self._run(step, given, thread(RACED))
            else:
                with suppress(InvalidUpdateError):  # Which node wrote last may be ambiguous.
                    getattr(self, what)(step)

        with ThreadPoolExecutor(len(rivals)) as runner:
            return list(runner.map(lambda each: _outcome(rival, *each), rivals))

    # Gates, where LangGraph's saver has an `interrupt()`.

    def approve(self, step, leave="close", fuse=None):
        """Break at the pause, and resume."""
        holder = self._open(step, self.gated, self._input("plain"), "updates")
        pause = self._read(holder, lambda read: "__interrupt__" in read[-1])[-1]
        # Under "exit", there is nothing to resume until the stream has ended.
        self._leave(step, holder, "close" if step.durability == "exit" else leave, fuse)
        [asked] = pause["__interrupt__"]
        answer = sign(asked.value, self.key, reason="Checked.") if self.ours else True
        given, config = Command(resume=answer), thread(GATED)
        return _values(self.backend.invoke(self.gated, given, config, durability=step.durability))

    def cancel_at_gate(self, step, behind_another):
        """A sync node goes through its gate after its run was cancelled. The next run must get by.

        If it is `behind_another` run, it is already waiting at the gate by then. Only our saver
        makes it wait, so the thread is deleted before anything is compared.
        """
        holds, futures = [graphs.Hold("refunded")] * behind_another + [graphs.Hold("refund")], []
        for hold in holds:
            future, cancel = self._start_held(step, self.gated, "plain", hold)
            futures.append(future)
        if behind_another:
            hold.release.set()
            time.sleep(0.05)
        cancel()
        for hold, future in zip(holds, futures, strict=True):
            hold.release.set()
            _outcome(future.result)
        hold.left.wait()
        if behind_another:
            self.backend.call(self.backend.saver, "delete_thread", GATED)
        return self.approve(step)


def _outcome(function, *args, **options):
    try:
        return function(*args, **options)
    except (Exception, KeyboardInterrupt) as error:
        return f"raised {type(error).__name__}: {error}"


def _id(config):
    return config and config["configurable"]["checkpoint_id"]


def _asked(interrupts):
    """Without ids, which are random, and with a gate's request as a plain question."""
    return ["Sign." if isinstance(each.value, dict) else each.value for each in interrupts]


def _values(values):
    if not isinstance(values, dict):
        return values
    return {key: _asked(v) if key == "__interrupt__" else v for key, v in sorted(values.items())}


def _snapshot(state):
    tasks = [(t.name, _values(t.result), repr(t.error), _asked(t.interrupts)) for t in state.tasks]
    metadata = {key: value for key, value in (state.metadata or {}).items() if key != "parents"}
    return {"values": _values(state.values), "next": state.next, "tasks": tasks, **metadata}
