"""What all four savers do, as plans. Each write to LangGraph's tables commits with its row."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from langgraph_evidence import compat
from langgraph_evidence.approval import roster
from langgraph_evidence.approval.case import OPEN
from langgraph_evidence.checkpoint.intercept_sql import Intercepted
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.privacy.erase import erase_thread, noting_uncleared
from langgraph_evidence.privacy.selection import Erasure, Selection
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.requests import askers, lifecycle
from langgraph_evidence.requests.delivery import has_receipts
from langgraph_evidence.requests.places import Places
from langgraph_evidence.runs import altered, callbacks, redact, state_rows
from langgraph_evidence.runs.continuity import Continuity
from langgraph_evidence.runs.head import Head
from langgraph_evidence.runs.plan import Plan, setting
from langgraph_evidence.runs.run import Run
from langgraph_evidence.runs.stops import StandDown
from langgraph_evidence.runs.writer import Writer, as_work
from langgraph_evidence.store import collector, erase, read, requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

Writes = Sequence[tuple[str, Any]]
_Rows = Callable[[Txn, Run | None], Op[kinds.Checkpoint | kinds.TaskWrites]]
"""Appends the row that repeats a save, and what follows from it."""
_STRADDLED = (
    "the thread was erased after it was read for this write; nothing was written. Try again"
)


@dataclass
class _Reading:
    """The last read of a checkpoint in a context. `update_state` reads, and then saves."""

    config: RunnableConfig | None
    """Until the read has begun."""
    caller: dict[str, Any]
    """`update_state(as_node="__copy__")` reads with its caller's config, and saves without it."""
    writer: Writer | None = None
    continuity: Continuity | None = None
    """Of the thread that was read, unless a run read it."""
    unchecked: altered.Origin | None = None
    """What was read, until it has been compared with the log."""
    head: Head | None = None

    def is_of(self, writer: Writer, thread: str) -> bool:
        return self.writer is writer and bool(self.continuity and self.continuity.thread == thread)


_reading: ContextVar[_Reading | None] = ContextVar("evidence_reading", default=None)


def note_reader(config: RunnableConfig) -> _Reading:
    if (reading := _reading.get()) is None or reading.config is not config:
        given, keys = config["configurable"], ("actor", "reason", compat.AUTH_USER)
        _reading.set(reading := _Reading(config, {key: given[key] for key in keys if key in given}))
    return reading


def _thread(id: object) -> str:
    if str(id) == roster.THREAD:
        raise EvidenceError(f"the thread {id!r} holds the log's approvers; use another thread_id")
    return str(id)


def _origin(saved: CheckpointTuple, root: str | None) -> altered.Origin:
    place = saved.config["configurable"]
    ns, id = place.get("checkpoint_ns", ""), place["checkpoint_id"]
    return altered.Origin(ns, id, root or id)


@dataclass(frozen=True)
class Recorder:
    writer: Writer
    erase_on_delete: bool

    def load(
        self, config: RunnableConfig, serde: Any, get: Plan[CheckpointTuple | None]
    ) -> Plan[CheckpointTuple | None]:
        """Get a checkpoint. When a root graph asks for one, that begins a run."""
        configurable = config["configurable"]
        thread, reading = _thread(configurable["thread_id"]), note_reader(config)
        reading.config = None
        new = callbacks.claim(config, partial(Run, self.writer, serde, config))
        if run := new or callbacks.run_of(config):
            run.loaded.namespaces.add(configurable.get("checkpoint_ns", ""))
        if new:
            yield from new.begin()
        elif not run:
            found = Continuity(thread)
            found.line = yield from self.writer.ask(read.thread_line(found.thread))
            reading.writer, reading.continuity = self.writer, found
            reading.head = Head() if self.writer.history_in_log else None
        if (saved := (yield from get)) is None:
            if new and new.given.for_gates and not new.given.edits:
                # LangGraph would start the graph with no input.
                raise StandDown(
                    "withdrawn", "the thread was deleted, so there is nothing to resume"
                )
            return None
        if run:
            run.loaded.note(saved, is_root=run is new)
            self._compare_later(config, saved)
        else:
            reading.unchecked = _origin(
                saved, (configurable.get(channels.CHECKPOINT_MAP) or {}).get("")
            )
        if new:
            if not configurable.get("checkpoint_id"):
                new.loaded.newest = newest = saved.checkpoint["id"]
                new.loaded.in_log = self.writer.session.log.wrote(new.thread, newest)
            if (step := state_rows.step_of(saved.metadata)) is not None:
                new.progress.step = step
            if new.given.kind == "input" and compat.ignores_input(config, saved):
                new.given.kind, new.given.ignored = "none", True
            strict = bool(configurable.get(compat.STRICT_RESUME))
            new.given.keep_from_questions(saved, new.loaded.only_gates, strict)
        return (yield from self._without_gate_answers(saved))

    def listed(
        self, config: RunnableConfig | None, saved: CheckpointTuple, before: object, limit: object
    ) -> CheckpointTuple:
        """In time travel, LangGraph loads a subgraph's checkpoint as a list of one."""
        if before is not None and limit == 1:
            self._compare_later(config, saved)
        return saved

    def _compare_later(self, config: RunnableConfig | None, saved: CheckpointTuple) -> None:
        """If a run has loaded this checkpoint, its next transaction compares it with the log."""
        if config and (run := callbacks.run_of(config)) and run.writer is self.writer:
            origin = _origin(saved, run.loaded.root)
            run.backlog.waiting.append(lambda txn: altered.note(txn, origin, run.head, run.id))

    def _without_gate_answers(self, saved: CheckpointTuple) -> Plan[CheckpointTuple]:
        """LangGraph keeps a bare answer, and would hand one meant for a gate to an interrupt()."""
        writes = saved.pending_writes or []
        bare = next((w for w in writes if w[:2] == (channels.NULL_TASK, channels.RESUME)), None)
        if bare is None:
            return saved
        if not has_receipts(bare[2]):
            thread = str(saved.config["configurable"]["thread_id"])
            found = yield from self.writer.ask(Places(thread).all_at(saved.checkpoint["id"]))
            if not any(case.header.rule.band == "halt" for case in found):
                return saved
        return saved._replace(pending_writes=[write for write in writes if write is not bare])

    def _store(self, config: RunnableConfig, stored: Intercepted, rows: _Rows) -> Plan[None]:
        """Commit the statements of LangGraph's saver together with their rows."""
        if (run := callbacks.run_of(config)) and run.writer is self.writer:
            return self._store_in_run(run, stored, rows)
        thread, reading = _thread(config["configurable"]["thread_id"]), _reading.get()
        outlived = None if run else callbacks.continuity_of(config)
        own = reading if reading and reading.is_of(self.writer, thread) else None

        def outside_run(txn: Txn) -> Op[None]:
            before = outlived or (own and own.continuity)
            if before and before.thread == thread and (yield from before.was_erased(txn)):
                if reading:
                    reading.continuity = None
                raise EvidenceError(_STRADDLED)
            head = own.head if own else None
            if own and own.unchecked:
                yield from altered.note(txn, own.unchecked, head)
                txn.on_commit.append(partial(setattr, own, "unchecked", None))
            logged = self._execute(txn, stored, (yield from rows(txn, None)))
            if head and stored.checkpoints:
                moved = copy.deepcopy(head)  # The context that holds `head` may last for long.
                moved.saved(stored.checkpoints[0], stored.blobs, logged)
                moved.move(txn)

        return self.writer.write(thread, outside_run)

    def _execute(
        self, txn: Txn, stored: Intercepted, row: kinds.Checkpoint | kinds.TaskWrites
    ) -> Json:
        """Add the statements of LangGraph's saver. Returns what their pointers lead to, if any."""
        logged = row.data if self.writer.history_in_log else None
        txn.execute(*stored.statements(logged))
        return logged

    def _store_in_run(self, run: Run, stored: Intercepted, rows: _Rows) -> Plan[None]:
        def in_run(txn: Txn) -> Op[None]:
            if refusal := run.must_stop(txn):
                raise refusal
            logged = self._execute(txn, stored, (yield from rows(txn, run)))
            if (head := run.head) and stored.checkpoints:
                txn.on_commit.append(
                    partial(head.saved, stored.checkpoints[0], stored.blobs, logged)
                )

        def unless_stopped(txn: Txn) -> Op[None] | None:
            return None if run.must_stop(txn) else in_run(txn)

        # The collector may be waiting for this save while it holds the lock. Unless the next step
        # waits for it too, it can go with the run's next transaction.
        can_wait = run.durability != "sync" or not stored.checkpoints
        joins = run.save_to_join(stored.writes)
        try:
            with setting(collector.gives_way, lambda _: can_wait and collector.is_running()):
                if joins:
                    yield from run.write_with(joins, unless_stopped)
                else:
                    yield from run.write(in_run, repeatable=True)
        except collector.WouldBlock:
            if not can_wait:
                raise
            if not joins:
                run.backlog.waiting.append(unless_stopped)
            self.writer.later(run.write(as_work()))

    def put(
        self,
        stored: Intercepted,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        versions: ChannelVersions,
    ) -> Plan[RunnableConfig]:
        run = None if config["configurable"].get("checkpoint_ns") else callbacks.run_of(config)
        with run.joining.saving(checkpoint["id"]) if run else nullcontext():
            if run and channels.DELTA_COUNTERS in metadata:
                run.joining.pays = False  # LangGraph saves such a checkpoint only after the writes.
            return (yield from self._put(stored, config, checkpoint, metadata, versions))

    def _put(
        self,
        stored: Intercepted,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        versions: ChannelVersions,
    ) -> Plan[RunnableConfig]:
        if self.writer.history_in_log:
            checkpoint, versions = stored.set_apart(checkpoint, versions)
        result = stored.put(config, checkpoint, metadata, versions)
        (item,), configurable = stored.checkpoints, config["configurable"]
        if item.metadata.get("source") == "fork" and (reading := _reading.get()):
            configurable = {**reading.caller, **configurable}
        upcoming = channels.next_nodes(checkpoint)
        inline = {} if isinstance(item.checkpoint, Typed) else item.checkpoint["channel_values"]
        values = checkpoint["channel_values"]
        # A value that went into a blob is left out of the stored checkpoint, or stands as `True`.
        in_blobs = {n for n in values if inline.get(n, True) is True and values[n] is not True}
        in_blobs |= channels.at_snapshot(item.metadata)

        def rows(txn: Txn, run: Run | None) -> Op[kinds.Checkpoint]:
            fields: dict[str, Any] = {"run": run and run.id, "next": upcoming or None}
            source, root = item.metadata.get("source"), None
            by_hand = source == "update" or (source in ("input", "fork") and run is None)
            if by_hand:
                fields["rolled_back"] = yield from state_rows.rolled_back_to(txn)
            if by_hand and source != "fork":
                root = yield from txn.query(txn.tables.latest())
                latest = (yield from txn.tables.latest(item.ns)) if item.ns else root
                fields["fork"] = (
                    bool(fields["rolled_back"] or latest != (item.parent or "")) or None
                )
            if run is None or source == "update":
                actor, reason = compat.actor(configurable), configurable.get("reason")
                fields["actor"] = txn.value(actor)
                fields["reason"] = txn.value(None if reason is None else str(reason))
                yield from askers.add(txn, actor)
            elif not item.ns and (step := state_rows.step_of(item.metadata)) is not None:
                fields["unsaved"] = max(step - run.progress.step - 1, 0) or None
                txn.on_commit.append(partial(run.progress.stepped, step, bool(upcoming)))
            txn.root = txn.root if item.ns else item.id
            row = yield from state_rows.add_checkpoint(txn, item, stored.blobs, in_blobs, **fields)
            if txn.has_open_requests or source == "update":
                yield from lifecycle.after_checkpoint(txn, row, root)
            return row

        yield from self._store(config, stored, rows)
        return result

    def put_writes(
        self, stored: Intercepted, config: RunnableConfig, writes: Writes, *rest: Any
    ) -> Plan[None]:
        writes = [(to, redact.stored(v) if to == channels.ERROR else v) for to, v in writes]
        stored.put_writes(config, writes, *rest)

        def rows(txn: Txn, run: Run | None) -> Op[kinds.TaskWrites]:
            task, node, id = stored.writes[0].task, None, None
            if run:
                node, id = run.progress.nodes.get(task), run.id
                txn.on_commit.append(partial(run.task_saved, task))
            row = state_rows.add_writes(txn, stored.writes, stored.conflict, node, run=id)
            if txn.has_open_requests and row.kind == "write" and task != channels.NULL_TASK:
                left = requests.open_under(txn.thread, task)
                yield from lifecycle.withdraw(txn, left, "its task ended without it")
            return row

        run = callbacks.run_of(config)
        own = run if run and run.writer is self.writer else None
        if not stored.writes:
            return
        if not (own and own.has_stored(stored.writes)):
            yield from self._store(config, stored, rows)
        elif own.backlog.waiting:
            # The collector may be waiting for this call. The rows then go with the run's end.
            gives_way = setting(collector.gives_way, lambda _: collector.is_running())
            with suppress(collector.WouldBlock), gives_way:
                yield from own.write(as_work())

    def delete(self, threads: Sequence[str]) -> Plan[None]:
        """Empty threads in LangGraph's tables. Their evidence stays, unless it is to be erased."""
        if self.erase_on_delete:
            return (yield from self._erase(threads))

        def work(txn: Txn) -> Op[None]:
            txn.execute(*txn.tables.delete_all())
            waiting = requests.with_status(OPEN, txn.thread)
            yield from lifecycle.withdraw(txn, waiting, "the thread was deleted")
            txn.append("deleted")

        for thread in map(_thread, threads):
            # Not through `write`: adopting would copy into the log what the caller wants gone.
            with suppress(kinds.IsArchived):  # It has left LangGraph's tables already.
                yield from self.writer.commit(thread, work)

    def _erase(self, threads: Sequence[str]) -> Plan[None]:
        log, result = self.writer.session.log, Erasure()
        for thread in map(_thread, threads):
            if (yield from self.writer.ask(log.read(erase.knows(log.backend, thread)))):
                whole = Selection("The thread was deleted.", thread)
                write = erase_thread(log, self.writer.session.policy, whole, result, thread)
                yield from self.writer.ask(write, thread)
        with noting_uncleared(log.backend, result):
            yield from self.writer.ask(log.backend.clear_copies())
        for problem in result.unverified:
            warnings.warn(f"{problem}; it was erased all the same", RuntimeWarning, stacklevel=2)
        if result.uncleared:
            warnings.warn(result.uncleared, RuntimeWarning, stacklevel=2)
        if result.blocked:
            raise EvidenceError(f"{result.blocked[0]}; it was neither deleted nor erased")
