"""What all four savers do, as plans: each stock write commits together with its row."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.errors import GraphBubbleUp, GraphDrained

from langgraph_evidence import compat
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.runs import state_rows
from langgraph_evidence.requests.delivery import (
    address_receipt,
    deliver,
    note_pauses,
    restore_receipt,
)
from langgraph_evidence.checkpoint.intercept_sql import Rehearsal
from langgraph_evidence.errors import EvidenceError, ReceiptRefused
from langgraph_evidence.privacy.erase import erase_thread
from langgraph_evidence.privacy.selection import Erasure, Selection
from langgraph_evidence.record import channels
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.requests import askers, inbox, lifecycle
from langgraph_evidence.requests.places import Places
from langgraph_evidence.runs import callbacks, replaying
from langgraph_evidence.runs.plan import Plan, Wait, sleep
from langgraph_evidence.runs.run import Run, describe, has_receipts
from langgraph_evidence.store import erase, lease, metrics, requests
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Database, Moved, Op, T
from langgraph_evidence.store.session import Session

BUSY_SECONDS = 2.0
_BUSY = "another run is at a gate in this thread, so this run stopped. Try again when it has ended"
_ERASED = "the thread was erased during this run, which was stopped; its last step was not saved"


class StandDown(ReceiptRefused, GraphBubbleUp):
    """Ends a run that must not go on. LangGraph neither stores nor retries a bubble-up."""


class _Outlived(ReceiptRefused):
    """The run holds what an erasure has removed. No bubble-up: a save would swallow that."""


class Recorder:
    """Shared by a saver and its shallow copies."""

    capture = True
    """Whether model and tool calls are recorded."""
    erase_on_delete = False

    def __init__(self, db: Database, serde: Any, policy: Policy | None) -> None:
        self.session = Session(db, Log(db.dialect, Cipher(serde)), policy)

    def ask(self, op: Op[T], thread: str | None = None) -> Plan[T]:
        if replaying.current.get():
            raise EvidenceError("a replay may not use a live evidence saver; nothing was written")
        db = self.session.db
        result: T = yield Wait(lambda: db.run(op, thread), lambda: db.arun(op, thread))
        return result

    def write(
        self, thread: str, run: Run | None, work: Callable[[Txn], Op[T]], repeatable: bool = False
    ) -> Plan[T]:
        """One transaction: whatever the log owes this thread, and then `work`.

        Work that is `repeatable` changes nothing outside the transaction until it commits.
        """
        log, policy = self.session.log, self.session.policy

        def whole(txn: Txn) -> Op[T]:
            if run is not None and (yield from run.was_erased(txn)):
                raise _Outlived("withdrawn", _ERASED)
            if run is None or not run.in_step:
                yield from state_rows.adopt(txn)
            if run is not None:
                yield from run.flush(txn)
            return (yield from work(txn))

        with metrics.writing():
            if repeatable and run is not None and run.in_step:
                with suppress(Moved):
                    return (yield from self.ask(log.write(thread, policy, whole, True), thread))
            return (yield from self.ask(log.write(thread, policy, whole), thread))

    def write_with_lease(self, run: Run, work: Callable[[Txn], Op[T]]) -> Plan[T]:
        """Like `write`, as the thread's only gated run from now until this run ends."""
        deadline, delay = time.monotonic() + BUSY_SECONDS, 0.01

        def leased(txn: Txn) -> Op[list[T] | None]:
            lost = run.leased and txn.lease != run.token
            if not lost and lease.take(txn, run.token, self.session.db):
                txn.on_commit.append(lambda: setattr(run, "leased", True))
                return [(yield from work(txn))]
            if not lost and time.monotonic() < deadline:
                return []
            inbox.refuse(txn, None, ReceiptRefused("busy", _BUSY), run=run.id)
            return None

        while (done := (yield from self.write(run.thread, run, leased))) == []:
            yield sleep(delay := min(delay * 2, 0.25))
        if done is None:
            raise StandDown("busy", _BUSY)
        return done[0]

    def load(self, config: RunnableConfig, serde: Any, get: Wait) -> Plan[CheckpointTuple | None]:
        run = callbacks.claim(config, lambda name, inputs: Run(self, serde, config, name, inputs))
        if within := run or callbacks.run_of(config):
            within.loaded.add(config["configurable"].get("checkpoint_ns", ""))
        refusal = None
        if run:
            run.generation = yield from self.ask(erase.generation(run.thread))
        if run and run.for_gates:
            refusal = yield from self.write_with_lease(run, lambda txn: deliver(txn, run))
        elif run and None not in run.answers:
            refusal = yield from self.write(run.thread, run, lambda txn: deliver(txn, run))
        if refusal:
            raise StandDown(refusal.code, refusal.message)
        saved: CheckpointTuple | None = yield get
        if saved is None:
            return None
        if run and not config["configurable"].get("checkpoint_id"):
            run.began_at = saved.checkpoint["id"]
            run.in_step |= self.session.log.wrote(run.thread, saved.checkpoint["id"])
        if run and (step := state_rows.step_of(saved.metadata)) is not None:
            run.step = step
        if within:
            note_pauses(within, saved, is_root=run is not None)
        if run:
            address_receipt(run, saved, config["configurable"])
        return (yield from self._without_gate_answers(saved))

    def _without_gate_answers(self, saved: CheckpointTuple) -> Plan[CheckpointTuple]:
        """LangGraph keeps a bare answer, and would hand one meant for a gate to an interrupt()."""
        writes = saved.pending_writes or []
        bare = [write for write in writes if write[:2] == (channels.NULL_TASK, channels.RESUME)]
        if bare and not has_receipts(bare[0][2]):
            thread = str(saved.config["configurable"]["thread_id"])
            found = yield from self.ask(Places(thread).all_at(saved.checkpoint["id"]))
            bare = bare if any(case.header.rule.band == "halt" for case in found) else []
        return (
            saved._replace(pending_writes=[w for w in writes if w is not bare[0]])
            if bare
            else saved
        )

    def _store(
        self, config: RunnableConfig, stored: Rehearsal, work: Callable[[Txn, Run | None], Op[None]]
    ) -> Plan[None]:
        run = callbacks.run_of(config)
        run = run if run and run.recorder is self else None

        def both(txn: Txn) -> Op[None]:
            if run and run.leased and txn.lease != run.token:
                raise ReceiptRefused("busy", "this run stalled, and another has taken its thread")
            yield from work(txn, run)
            txn.execute(*stored.statements)

        return self.write(str(config["configurable"]["thread_id"]), run, both, repeatable=True)

    def put(self, config: RunnableConfig, checkpoint: Checkpoint, stored: Rehearsal) -> Plan[None]:
        (item,), configurable = stored.checkpoints, config["configurable"]
        upcoming = channels.next_nodes(checkpoint)
        inline = {} if isinstance(item.checkpoint, Typed) else item.checkpoint["channel_values"]
        values = checkpoint["channel_values"]
        in_blobs = {name for name in values if inline.get(name, True) is True} - {
            name for name, value in values.items() if value is True
        }

        def work(txn: Txn, run: Run | None) -> Op[None]:
            fields: dict[str, Any] = {"run": run and run.id, "next": upcoming or None}
            source, root = item.metadata.get("source"), None
            if source == "update":
                stock = txn.tables
                root = yield from txn.query(stock.latest())
                latest = (yield from stock.latest(item.ns)) if item.ns else root
                fields["fork"] = latest != (item.parent or "") or None
            if run is None or source == "update":
                actor, reason = compat.actor(configurable), configurable.get("reason")
                fields["actor"] = txn.value(actor)
                fields["reason"] = txn.value(None if reason is None else str(reason))
                yield from askers.add(txn, actor)
            elif not item.ns and (step := state_rows.step_of(item.metadata)) is not None:
                fields["unsaved"] = max(step - run.step - 1, 0) or None
                txn.on_commit.append(partial(run.stepped, step, bool(upcoming)))
            txn.root = txn.root if item.ns else item.id
            row = yield from state_rows.add_checkpoint(txn, item, stored.blobs, in_blobs, **fields)
            if txn.has_open_requests or source == "update":
                yield from lifecycle.after_checkpoint(txn, row, root)

        return self._store(config, stored, work)

    def put_writes(self, config: RunnableConfig, stored: Rehearsal) -> Plan[None]:
        def work(txn: Txn, run: Run | None) -> Op[None]:
            task = stored.writes[0].task
            node = run.nodes.get(task) if run else None
            if run:
                txn.on_commit.append(partial(run.nodes.pop, task, None))
            row = state_rows.add_writes(txn, stored.writes, stored.conflict, node, run=run and run.id)
            if txn.has_open_requests and row.kind == "write" and task != channels.NULL_TASK:
                left = requests.open_under(txn.thread, task)
                yield from lifecycle.withdraw(txn, left, "its task ended without it")

        if stored.writes:
            yield from self._store(config, stored, work)

    def end(self, run: Run, error: BaseException | None) -> Plan[None]:
        ended = "paused" if run.interrupted or run.has_next else "finished"
        at_gates = error is None and run.interrupted and not run.asks_more
        if isinstance(error, GeneratorExit | GraphDrained):
            ended, error = "paused" if run.interrupted else "stopped", None
        elif error is not None:
            ended = "refused" if isinstance(error, ReceiptRefused) else "failed"

        def work(txn: Txn) -> Op[None]:
            if at_gates and txn.has_open_requests and txn.lease == run.token:
                yield from lifecycle.withdraw_left_behind(txn)
            txn.append("end", run=run.id, ended=ended, error=txn.value(error and describe(error)))
            lease.release(txn, run.token)

        def stopped(txn: Txn) -> Op[None]:
            yield from ()
            txn.append("end", run=run.id, ended="refused", error=txn.value(_ERASED))
            lease.release(txn, run.token)

        try:
            restore_receipt(run)
            yield Wait(lambda: None, run.calls_ended)  # Sync executors join their threads.
            yield from self.write(run.thread, run, work, repeatable=True)
        except _Outlived:
            yield from self.write(run.thread, None, stopped)
        finally:
            lease.forget(run.token)

    def delete(self, threads: Sequence[str]) -> Plan[None]:
        """Empty threads in the stock tables. Their evidence stays, unless it is to be erased."""
        if self.erase_on_delete:
            return (yield from self._erase(threads))

        def work(txn: Txn) -> Op[None]:
            txn.execute(*txn.tables.delete_all())
            waiting = requests.with_status(("waiting", "decided"), txn.thread)
            yield from lifecycle.withdraw(txn, waiting, "the thread was deleted")
            txn.append("deleted")

        for thread in map(str, threads):
            # Not through `write`: adopting would copy into the log what the caller wants gone.
            yield from self.ask(self.session.log.write(thread, self.session.policy, work), thread)

    def _erase(self, threads: Sequence[str]) -> Plan[None]:
        log, result = self.session.log, Erasure()
        for thread in map(str, threads):
            if (yield from self.ask(log.read(erase.knows(log.dialect, thread)))):
                work = partial(
                    erase_thread, log, Selection("The thread was deleted.", thread), result
                )
                yield from self.ask(log.write(thread, self.session.policy, work), thread)
        try:
            left = yield from self.ask(erase.clear_copies(log.dialect))
        except erase.errors(log.dialect) as error:
            left = erase.uncleared(log.dialect, error)
        if left:
            warnings.warn(left, RuntimeWarning, stacklevel=2)
        if result.blocked:
            raise EvidenceError(f"{result.blocked[0]}; it was neither deleted nor erased")
