"""The saver and the store that a replay writes to. Both are in memory, and keep no log."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.base import BaseStore, GetOp, Op, PutOp, Result, SearchOp
from langgraph.store.memory import InMemoryStore

from langgraph_evidence import compat
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.replay.recording import Recording
from langgraph_evidence.runs.plan import Plan, Wait, adrive, drive


class ScratchSaver(InMemorySaver):
    """A copy of a thread up to `last`, without what its next tasks wrote, and without receipts."""

    def __init__(
        self, recording: Recording, last: kinds.Checkpoint | None, before: str, serde: Any
    ) -> None:
        super().__init__(serde=serde)
        self.written: set[str] = set()
        """The channels that nodes of the root graph have written in the replay."""
        self.supersteps: list[str] = []
        logged = recording.projection
        keys = [("", row.checkpoint) for row in (recording.tree.path_to(last) if last else ())]
        # A subgraph that keeps its state between calls has no task's id in its namespace.
        kept = [(ns, id) for ns, id in logged.checkpoints if ns and ":" not in ns and id < before]
        for key in keys + kept:
            view = logged.view(key)
            checkpoint = view.load(self.serde.loads_typed)
            config = config_at(recording.thread, logged.checkpoints[key].parent, key[0])
            super().put(config, checkpoint, view.metadata(), checkpoint["channel_versions"])
        applied = set(keys[:-1] + kept)  # A DeltaChannel's value is made of these writes.
        for place, entry in logged.writes.items():
            if place[:2] in applied and entry.channel not in channels.CONTROL:
                write = logged.write(place)
                stored = write.task, write.idx, write.channel, write.value, write.path
                compat.put_stored_write(self, recording.thread, write.ns, write.checkpoint, stored)

    def put(self, config: RunnableConfig, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        if _is_root(config) and metadata.get("source") == "loop":
            self.supersteps.append(checkpoint["id"])
        return super().put(config, checkpoint, metadata, new_versions)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        if _is_root(config) and channels.node_of(task_path) != channels.START:
            self.written.update(channel for channel, _ in writes)
        super().put_writes(config, writes, task_id, task_path)


def _is_root(config: RunnableConfig) -> bool:
    return not config["configurable"].get("checkpoint_ns")


def config_at(thread: str, checkpoint: str | None, ns: str = "") -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": ns, "checkpoint_id": checkpoint}}


class OverlayStore(BaseStore):
    """Reads the application's store, and keeps writes to itself. Only `get` sees them."""

    def __init__(self, live: BaseStore) -> None:
        self._live, self._own = live, InMemoryStore()
        self._changed: set[tuple[tuple[str, ...], str]] = set()
        self.supports_ttl = live.supports_ttl

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return drive(self._batch(ops))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await adrive(self._batch(ops))

    def _batch(self, ops: Iterable[Op]) -> Plan[list[Result]]:
        results: list[Result] = []
        for op in ops:
            if isinstance(op, PutOp):
                self._changed.add((op.namespace, op.key))
            if isinstance(op, PutOp | GetOp) and (op.namespace, op.key) in self._changed:
                results += self._own.batch([op])
            else:
                results += copy.deepcopy((yield self._read(op)))  # A node may change the item.
        return results

    def _read(self, op: Op) -> Wait:
        if isinstance(op, GetOp | SearchOp):
            op = op._replace(refresh_ttl=False)  # Refreshing would write to the real store.
        return Wait.method(self._live, "batch", [op])
