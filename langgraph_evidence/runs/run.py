"""A run: one call of `invoke` or `stream` on a root graph, from its first row to its last."""

from __future__ import annotations

import platform
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Any

from langgraph.errors import GraphDrained, GraphInterrupt

from langgraph_evidence import compat
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record.canonical import new_id
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.requests import askers, delivery, inbox, lifecycle
from langgraph_evidence.requests.places import Places
from langgraph_evidence.runs.execution import Execution
from langgraph_evidence.runs.plan import Plan, sleep
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.runs.start import Given, Loaded, is_gate_pause
from langgraph_evidence.runs.state_rows import adopt
from langgraph_evidence.runs.stops import StandDown, Stops
from langgraph_evidence.runs.writer import Backlog, Rows, Work, Writer, as_work
from langgraph_evidence.store import lease, metrics, read, requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Moved, Op, T

BUSY_SECONDS = 2.0
_BUSY = "another run is at a gate in this thread, so this run stopped. Try again when it has ended"
_ERASED = "the thread was erased during this run, which was stopped; its last step was not saved"


class _ThreadErased(ReceiptRefused):
    """The run still holds erased state. Not a `GraphBubbleUp`, which a failed save would hide."""


@cache
def versions() -> dict[str, str]:
    packages = ("langgraph", "langchain-core", "langgraph-evidence")
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}


@dataclass
class GateNotes:
    """What a run's gates keep from one call to the next."""

    places: Places
    opened: set[str] = field(default_factory=set)
    """The requests that this run has opened."""
    askers: list[str] | None = None
    """Who asked for this run's work, once a gate has needed to know."""
    refusals: dict[str, ReceiptRefused] = field(default_factory=dict)
    """What to tell each request's approver in this run's pause."""
    acting: set[object] = field(default_factory=set)
    """The calls of guarded functions that are under way."""


@dataclass
class Progress:
    """How far a run has got."""

    step: int = -2
    """The step of the last root checkpoint. A thread's first is -1."""
    has_next: bool = False
    """Whether that checkpoint has nodes left to run."""
    paused: bool = False
    asks_more: bool = False
    """Whether a task has paused on a plain `interrupt()`, behind which a gate may still wait."""
    nodes: dict[str, str] = field(default_factory=dict)
    """The node of each task by its id, until the task's writes are recorded."""

    def stepped(self, step: int, has_next: bool) -> None:
        self.step, self.has_next = step, has_next


class Run:
    def __init__(
        self, writer: Writer, serde: Any, config: Mapping[str, Any], name: str, inputs: object
    ) -> None:
        configurable = config["configurable"]
        self.writer, self.serde = writer, serde
        self.id, self.thread = new_id()[:16], str(configurable["thread_id"])
        self.graph = None if config.get("run_name") else name
        self.runtime = configurable[compat.RUNTIME]
        self.given, self.loaded = Given(inputs), Loaded()
        self.gates, self.progress = GateNotes(Places(self.thread)), Progress()
        self.backlog = Backlog(self._first_row(configurable))
        self.stops: Stops | None = Stops()
        self.outer_configurable: Mapping[str, Any] = {}
        """If a task of another thread's run started this run, that task's `configurable`."""
        self.asker: str | None = None
        """The run's actor, if they do more than resume. Known once the first row is written."""
        self._token, self._leased = lease.token(self.id), False
        self._thread_line: read.ThreadLine | None = None

    def begin(self) -> Plan[None]:
        """Before the checkpoint is loaded: note the thread's erasures, and file the receipts."""
        self._thread_line = yield from self.writer.ask(read.thread_line(self.thread))

        def deliver(txn: Txn) -> Op[ReceiptRefused | None]:
            return delivery.deliver(txn, self.id, self.given.answers, self.gates.refusals)

        if self.given.for_gates or None not in self.given.answers:
            write = self.write_with_lease if self.given.for_gates else self.write
            if refusal := (yield from write(deliver)):
                raise StandDown(refusal.code, refusal.message)

    def write(self, work: Work[T], repeatable: bool = False) -> Plan[T]:
        """One transaction: any state that the log is missing, then the backlog, then `work`.

        Work that is `repeatable` changes nothing outside the transaction until it commits.
        """

        def whole(txn: Txn) -> Op[T]:
            yield from self._check_not_erased(txn)
            if not self._log_has_state():
                yield from adopt(txn)
            yield from self.backlog.flush(txn)
            return (yield from work(txn))

        with metrics.writing():
            if repeatable and self._log_has_state():
                with suppress(Moved):
                    return (yield from self.writer.commit(self.thread, whole, optimistic=True))
            return (yield from self.writer.commit(self.thread, whole))

    def write_with_lease(self, work: Work[T]) -> Plan[T]:
        """Like `write`, as the thread's only gated run from now until this run ends."""
        deadline, delay = time.monotonic() + BUSY_SECONDS, 0.01

        def attempt(txn: Txn) -> Op[list[T] | None]:
            """The work's result in a list; an empty list to try again; None to give up."""
            lost = self.lost_lease(txn)
            if not lost and lease.take(txn, self._token, self.writer.session.db):
                txn.on_commit.append(lambda: setattr(self, "_leased", True))
                return [(yield from work(txn))]
            if not lost and time.monotonic() < deadline:
                return []
            inbox.refuse(txn, None, ReceiptRefused("busy", _BUSY), run=self.id)
            return None

        while (done := (yield from self.write(attempt))) == []:
            yield sleep(delay := min(delay * 2, 0.25))
        if done is None:
            raise StandDown("busy", _BUSY)
        return done[0]

    def lost_lease(self, txn: Txn) -> bool:
        return self._leased and txn.lease != self._token

    def serialise(self, value: object) -> Typed | None:
        """The bytes that a checkpoint would hold for `value`, unencrypted. None if it has none."""
        try:
            return self.writer.session.cipher.reveal_typed(*self.serde.dumps_typed(value))
        except TypeError:
            return None

    def task_ended(self, execution: Execution, error: BaseException | None) -> None:
        ended = execution.ended
        self.progress.paused |= ended == "paused"
        if isinstance(error, GraphInterrupt):
            self.progress.asks_more |= not all(map(is_gate_pause, error.args[0]))
        text = describe(error) if error and ended == "failed" else None

        def outcomes(txn: Txn) -> None:
            for request, attempt in execution.attempts:
                drew = execution.drew.get(request) or None
                fields = {"attempt": attempt, "ended": ended, "error": txn.value(text)}
                txn.append("outcome", execution.node, request, run=self.id, drew=drew, **fields)

        if execution.attempts:
            self.backlog.waiting.append(outcomes)

    def end(self, error: BaseException | None) -> Plan[None]:
        """Write the last row and give up the lease."""
        progress = self.progress
        ended = "paused" if progress.paused or progress.has_next else "finished"
        at_gates = error is None and progress.paused and not progress.asks_more
        if isinstance(error, GeneratorExit | GraphDrained):
            ended, error = "paused" if progress.paused else "stopped", None
        elif error is not None:
            ended = "refused" if isinstance(error, ReceiptRefused) else "failed"

        def last_row(txn: Txn, ended: str = "refused", why: str | None = _ERASED) -> None:
            txn.append("end", run=self.id, ended=ended, error=txn.value(why))
            lease.release(txn, self._token)

        def work(txn: Txn) -> Op[None]:
            if at_gates and txn.has_open_requests and txn.lease == self._token:
                yield from lifecycle.withdraw_left_behind(txn)
            last_row(txn, ended, describe(error) if error else None)

        try:
            self.given.restore_receipt()
            yield from self.write(work, repeatable=True)
        except _ThreadErased:  # Leave out the backlog, which may repeat what was erased.
            yield from self.writer.write(self.thread, as_work(last_row))
        finally:
            lease.forget(self._token)

    def _log_has_state(self) -> bool:
        """Whether the log is known to have the state that this run began with."""
        return self.loaded.in_log or self.backlog.has_committed

    def _check_not_erased(self, txn: Txn) -> Op[None]:
        """Every erasure replaces the thread's secret, so the same secret means no erasure.

        The secret also changes when it is first made or encrypted, so the count has the last word.
        """
        if self._thread_line is not None and self._thread_line.secret != txn.secret:
            now = yield from txn.query(read.thread_line(self.thread))
            if now.erasures != self._thread_line.erasures:
                raise _ThreadErased("withdrawn", _ERASED)
            self._thread_line = now

    def _first_row(self, configurable: Mapping[str, Any]) -> Rows:
        given, actor = self.given, compat.actor(configurable)
        app, reason = configurable.get("app_version"), configurable.get("reason")
        # With durability="exit", LangGraph never stores an answer that was used, so the row does.
        answer = None
        if given.unsigned:
            answer = self.serialise(given.resume) or self.serialise(repr(given.resume))

        def append(txn: Txn) -> Op[None]:
            starts = new_input = given.kind == "input"
            forks = None if new_input else (yield from self._forks_from(txn, configurable))
            if given.kind == "none" and actor is not None and not self.loaded.resumes:
                starts = yield from askers.nobody_yet(txn)
            asks = starts or given.edits or bool(forks) or (yield from self._answers_question(txn))
            if asks:
                self.asker = actor
                yield from askers.add(txn, actor, anew=new_input)
            txn.append(
                "run",
                run=self.id,
                graph=self.graph,
                given=given.kind,
                edits=given.edits or None,
                forks=forks,
                asks=None if actor is None else asks,
                actor=txn.value(actor),
                reason=txn.value(None if reason is None else str(reason)),
                answer=txn.value(answer),
                unsigned=given.unsigned or None,
                app_version=None if app is None else str(app),
                versions=versions(),
                capture=None if self.writer.capture else False,
                policy=txn.policy_digest(),
                durability=configurable.get(compat.DURABILITY, "async"),
            )

        return append

    def _forks_from(self, txn: Txn, configurable: Mapping[str, Any]) -> Op[str | None]:
        """The checkpoint from which this run starts a branch, if it does."""
        if not (chosen := configurable.get("checkpoint_id")):
            return None
        latest = yield from txn.query(txn.tables.latest(configurable.get("checkpoint_ns", "")))
        # With no answer to deliver, LangGraph forks even at the newest checkpoint.
        forks = str(chosen) != latest or (self.given.resume is None and not self.loaded.on_branch)
        return str(chosen) if forks else None

    def _answers_question(self, txn: Txn) -> Op[bool]:
        """An answer to a plain `interrupt()` is input, and can shape the action like any other."""
        for address, answer in self.given.answers.items():
            if answer is None or delivery.is_for_gate(answer):
                continue
            if address is None:
                return not self.loaded.only_gates
            if not (yield from txn.query(requests.case(self.thread, address))):
                return True
        return False
