"""A run: one call of `invoke` or `stream` on a root graph, from its first row to its last."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from langgraph.errors import GraphDrained, GraphInterrupt

from langgraph_evidence import compat
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import new_id
from langgraph_evidence.record.encode import Typed, storable
from langgraph_evidence.record.state import TableWrite
from langgraph_evidence.requests import delivery, inbox, lifecycle
from langgraph_evidence.requests.lookups import Lookups
from langgraph_evidence.requests.places import Places
from langgraph_evidence.requests.unanswered import Unanswered
from langgraph_evidence.runs.continuity import Continuity
from langgraph_evidence.runs.execution import Execution
from langgraph_evidence.runs.first_row import FirstRow
from langgraph_evidence.runs.head import Head
from langgraph_evidence.runs.joining import Joining, Save
from langgraph_evidence.runs.plan import Plan, sleep
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.runs.start import Given, Loaded, is_gate_pause
from langgraph_evidence.runs.state_rows import adopt
from langgraph_evidence.runs.stops import StandDown, Stops
from langgraph_evidence.runs.writer import Backlog, Rows, Work, Writer, as_work
from langgraph_evidence.store import archive, collector, metrics, read
from langgraph_evidence.store.lease import Lease
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Moved, Op, T

BUSY_SECONDS = 2.0
_BUSY = "another run is at a gate in this thread, so this run stopped. Try again when it has ended"
_LOST = "this run stalled, and another has taken its thread"
_WENT_BACK = "the database went back in time during this run, as after a failover; the run stopped"
_ENDED = "this gate's run has ended or was cancelled, so its action did not run"
_ERASED = "the thread was erased during this run, which was stopped; its last step was not saved"


class _ThreadErased(ReceiptRefused):
    """The run still holds erased state. Not a `GraphBubbleUp`, which a failed save would hide."""


@dataclass
class GateNotes:
    """What a run's gates keep from one call to the next."""

    places: Places
    lookups: Lookups = field(default_factory=Lookups)
    unanswered: Unanswered = field(default_factory=Unanswered)
    opened: set[str] = field(default_factory=set)
    """The requests that this run has opened."""
    askers: list[str] | None = None
    """Who asked for this run's work, once a gate has needed to know."""
    askers_at: int = 0
    """The last row that `askers` takes into account."""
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
    root_paused: bool = False
    """Whether a task of the root graph has paused, so that no further step follows."""
    asks_more: bool = False
    """Whether a task has paused on a plain `interrupt()`, behind which a gate may still wait."""
    nodes: dict[str, str] = field(default_factory=dict)
    """The node of each task by its id, until the task's writes are recorded."""
    unsaved: set[str] = field(default_factory=set)
    """The root graph's tasks that have started, until their writes are recorded."""

    def stepped(self, step: int, has_next: bool) -> None:
        self.step, self.has_next = step, has_next


class Run:
    def __init__(
        self, writer: Writer, serde: Any, config: Mapping[str, Any], name: str, inputs: object
    ) -> None:
        configurable = config["configurable"]
        self.writer, self.serde = writer, serde
        self.id, self.thread = new_id()[:16], str(configurable["thread_id"])
        self.graph = None if config.get("run_name") else storable(name)
        self.root_graph = compat.running_graph()
        self.runtime = configurable[compat.RUNTIME]
        self.given, self.loaded = Given(inputs), Loaded()
        self.gates, self.progress = GateNotes(Places(self.thread)), Progress()
        answer = None
        if self.given.unsigned:
            answer = self.serialise(self.given.resume) or self.serialise(repr(self.given.resume))
        self.first_row = FirstRow(
            self.id,
            self.graph,
            dict(configurable),
            self.given,
            self.loaded,
            answer,
            writer.capture,
            writer.scope,
        )
        self.backlog = Backlog(self.first_row.append)
        self.stops: Stops | None = Stops()
        self.outer_configurable: Mapping[str, Any] = {}
        """If a task of another thread's run started this run, that task's `configurable`."""
        self.durability = configurable.get(compat.DURABILITY, "async")
        self.lease = Lease(writer.background, self.thread, self.id)
        self.continuity = Continuity(self.thread)
        self.joining = Joining(pays=self.durability != "exit")
        self.head = Head() if writer.history_in_log else None
        writer.open_runs.add(self.lease)
        collector.start()

    def begin(self) -> Plan[None]:
        """Before the checkpoint is loaded: note the thread's erasures, and file the receipts."""
        self.continuity.line = yield from self.writer.ask(read.thread_line(self.thread))
        if self.continuity.line.secret == archive.SECRET:  # Before any node runs.
            yield from self.writer.ask(archive.refuse(self.thread))

        def deliver(txn: Txn) -> Op[ReceiptRefused | None]:
            given, gates = self.given, self.gates
            refusal = yield from delivery.deliver(txn, self.id, given.answers, gates.refusals)
            if given.for_gates and not (refusal or given.unsigned or given.edits):
                yield from gates.unanswered.read(txn, given.answers)
            return refusal

        if self.given.for_gates or None not in self.given.answers:
            write = self.write_with_lease if self.given.for_gates else self.write
            if refusal := (yield from write(deliver)):
                raise StandDown(refusal.code, refusal.message)

    def write(self, work: Work[T], repeatable: bool = False) -> Plan[T]:
        """One transaction: any state that the log is missing, then the backlog, then `work`.

        Work that is `repeatable` changes nothing outside the transaction until it commits.
        """

        def whole(txn: Txn) -> Op[T]:
            if (yield from self.continuity.was_erased(txn)):
                raise _ThreadErased("withdrawn", _ERASED)
            if (lost := (yield from self.continuity.lost_rows(txn))) or not self._log_has_state():
                yield from adopt(txn)
            if lost:
                yield from self.continuity.report_lost_passes(txn)
            txn.on_commit.append(partial(self.continuity.wrote, txn))
            yield from self.backlog.flush(txn)
            return (yield from work(txn))

        with metrics.writing(), self.lease.working():
            if repeatable and self._log_has_state():
                with suppress(Moved):
                    return (yield from self.writer.commit(self.thread, whole, optimistic=True))
            return (yield from self.writer.commit(self.thread, whole))

    def save_to_join(self, writes: Sequence[TableWrite]) -> Save | None:
        """The save of a checkpoint for which these writes may wait. After a gate, none waits."""
        if not writes or writes[0].ns or writes[0].task == channels.NULL_TASK or self.lease.taken:
            return None
        if self.given.kind == "command" and writes[0].checkpoint == self.loaded.root:
            return None  # They would overtake the writes of the command itself.
        return self.joining.save_after(writes[0].checkpoint)

    def write_with(self, save: Save, rows: Rows) -> Plan[None]:
        """Commit these rows with that save, or else without it."""
        state = "waiting"

        def committed() -> None:
            nonlocal state
            state = "committed"

        def append(txn: Txn) -> Op[None] | None:
            txn.on_commit.append(committed)
            return None if state == "failed" else rows(txn)

        self.backlog.waiting.append(append)
        yield from self.joining.wait(save)
        try:
            if state != "committed":
                yield from self.write(as_work())
        except collector.WouldBlock:
            raise
        except Exception:
            state = "failed"  # The caller is told, and the run's last row must not fail with it.
            raise

    def write_with_lease(self, work: Work[T]) -> Plan[T]:
        """Like `write`, as the thread's only gated run from now until this run ends."""
        deadline, delay = time.monotonic() + BUSY_SECONDS, 0.01

        def attempt(txn: Txn) -> Op[list[T] | StandDown]:
            """The work's result in a list, or an empty list to try again."""
            refusal = StandDown("withdrawn", _ENDED) if self.lease.closed else self.must_stop(txn)
            if refusal is None and self.lease.take(txn):
                return [(yield from work(txn))]
            if refusal is None and time.monotonic() < deadline:
                return []
            refusal = refusal or ReceiptRefused("busy", _BUSY)
            inbox.refuse(txn, None, refusal, run=self.id)
            return StandDown(refusal.code, refusal.message)

        while (done := (yield from self.write(attempt))) == []:
            yield sleep(delay := min(delay * 2, 0.25))
        if isinstance(done, StandDown):
            raise done
        return done[0]

    def must_stop(self, txn: Txn) -> ReceiptRefused | None:
        """Why a run that has met a gate may store nothing more."""
        if self.lease.taken and self.continuity.went_back:
            return ReceiptRefused("busy", _WENT_BACK)
        return ReceiptRefused("busy", _LOST) if self.lease.is_lost(txn) else None

    def task_starts(self, execution: Execution) -> Plan[None] | None:
        """Returns a plan that must succeed before the task runs, if the lease is in doubt."""
        self.progress.nodes[execution.task_id] = execution.node
        if execution.outer is None:
            self.progress.unsaved.add(execution.task_id)
            self.joining.running.add(execution.task_id)
        execution.continuity = self.continuity
        self.lease.begins(execution)
        in_doubt = self.lease.is_in_doubt() or (self.lease.taken and self.continuity.went_back)
        return self.write_with_lease(as_work()) if in_doubt else None

    def task_saved(self, task: str) -> None:
        self.progress.nodes.pop(task, None)
        self.progress.unsaved.discard(task)
        self.lease.paused = self.progress.root_paused and not self.progress.unsaved

    def has_stored(self, writes: Sequence[TableWrite]) -> bool:
        """Whether these writes are a gate's pause that is stored already, and can be left out.

        Not after an edit, whose tasks the log must show.
        """
        if same := self.loaded.pauses.repeated_by(writes, self.serialise) and not self.given.edits:
            self.task_saved(writes[0].task)
        return same

    def serialise(self, value: object) -> Typed | None:
        """The bytes that a checkpoint would hold for `value`, unencrypted. None if it has none."""
        try:
            return self.writer.session.cipher.reveal_typed(*self.serde.dumps_typed(value))
        except TypeError:
            return None

    def task_ended(self, execution: Execution, error: BaseException | None) -> None:
        ended = execution.ended
        self.lease.ends(execution)
        if ended == "finished":  # Otherwise no checkpoint follows.
            self.joining.running.discard(execution.task_id)
        self.progress.root_paused |= ended == "paused" and execution.outer is None
        self.progress.paused |= ended == "paused"
        if isinstance(error, GraphInterrupt):
            self.progress.asks_more |= not all(map(is_gate_pause, error.args[0]))
        text = describe(error) if error and ended == "failed" else None

        def outcomes(txn: Txn) -> Op[None]:
            for request, attempt in execution.attempts:
                if not (yield from self.continuity.has_attempt(txn, self.id, request, attempt)):
                    continue
                drew = execution.drew.get(request) or None
                fields = {"attempt": attempt, "ended": ended, "error": txn.value(text)}
                txn.append("outcome", execution.node, request, run=self.id, drew=drew, **fields)

        if execution.attempts:
            self.backlog.waiting.append(outcomes)

    def end(self, error: BaseException | None) -> Plan[None]:
        """Write the last row and give up the lease."""
        progress, self.lease.closed = self.progress, True
        ended = "paused" if progress.paused or progress.has_next else "finished"
        at_gates = error is None and progress.paused and not progress.asks_more
        if isinstance(error, GeneratorExit | GraphDrained):
            ended, error = "paused" if progress.paused else "stopped", None
        elif error is not None:
            ended = "refused" if isinstance(error, ReceiptRefused) else "failed"

        def last_row(txn: Txn, ended: str = "refused", why: str | None = _ERASED) -> None:
            txn.append("end", run=self.id, ended=ended, error=txn.value(why))
            self.lease.release(txn)

        def work(txn: Txn) -> Op[None]:
            if at_gates and txn.has_open_requests and txn.lease == self.lease.token:
                yield from lifecycle.withdraw_left_behind(txn)
            if self.head:
                self.head.move(txn)
            last_row(txn, ended, describe(error) if error else None)

        try:
            self.given.restore_command()
            yield from self.write(work, repeatable=True)
        except _ThreadErased:  # Leave out the backlog, which may repeat what was erased.
            yield from self.writer.write(self.thread, as_work(last_row))
        except kinds.IsArchived:  # No row may follow, and the run has failed for the same reason.
            if not isinstance(error, kinds.IsArchived):
                raise
        finally:
            self.lease.abandon()
            self.writer.open_runs.discard(self.lease)
            self.head = None  # It holds two states, and a traceback can hold the run for long.

    def _log_has_state(self) -> bool:
        """Whether the log is known to have the state that this run began with."""
        return self.loaded.in_log or self.backlog.has_committed
