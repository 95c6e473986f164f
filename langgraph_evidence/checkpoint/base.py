"""The methods that the savers share, around LangGraph's saver that each is mixed with."""

from __future__ import annotations

import warnings
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.policy_lint import OBSERVING
from langgraph_evidence.checkpoint.intercept_sql import Intercepted
from langgraph_evidence.checkpoint.recorder import Recorder, Writes, note_reader
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.requests import due
from langgraph_evidence.runs.plan import adrive, drive
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.store import metrics
from langgraph_evidence.store.backend import Database
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.log import Log
from langgraph_evidence.store.session import Session


class EvidenceSaver(BaseCheckpointSaver[str]):
    _evidence: Recorder
    _intercepted: type[Intercepted]
    """LangGraph's sync saver for this database, with `Intercepted` mixed in."""

    def _record_to(
        self,
        db: Database,
        sync_db: Database,
        policy: Policy | None,
        capture: bool,
        erase_on_delete: bool,
        scope: Sequence[str],
        background: Database | None = None,
    ) -> None:
        """`sync_db` is for the ledger, whose methods are sync wherever they are called."""
        if isinstance(scope, str) or not all(
            isinstance(k, str) and k.isidentifier() for k in scope
        ):
            raise EvidenceError('scope must be a tuple of names, such as ("tenant",)')
        log = Log(db.backend, Cipher(self.serde))
        writer = Writer(Session(db, log, None), capture, background or db, tuple(scope))
        self._evidence = Recorder(writer, erase_on_delete)
        self._ledger_session = Session(sync_db, log, None)
        self.policy = policy
        metrics.watch(background or sync_db, lambda: log.read(due.attention(log, None)))

    @property
    def policy(self) -> Policy | None:
        """The policy in force. Assign a new one at any time."""
        return self._evidence.writer.session.policy

    @policy.setter
    def policy(self, policy: Policy | None) -> None:
        if not (policy is None or isinstance(policy, Policy)):
            raise EvidenceError("policy must be a Policy; for a file, use Policy.from_file(path)")
        if policy and policy.observe:
            warnings.warn(OBSERVING, RuntimeWarning, stacklevel=2)
        self._evidence.writer.session.policy = self._ledger_session.policy = policy

    @property
    def ledger(self) -> Ledger:
        """The record of this saver's database."""
        return Ledger(self._ledger_session)


def _is_load(before: RunnableConfig | None, limit: int | None) -> bool:
    """In time travel, LangGraph loads a subgraph's checkpoint as a list of one."""
    return before is not None and limit == 1


class SyncRecording(EvidenceSaver):
    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return drive(self._evidence.load(config, self.serde, partial(super().get_tuple, config)))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        for saved in super().list(config, filter=filter, before=before, limit=limit):
            if _is_load(before, limit):
                self._evidence.compare_later(config, saved)
            yield saved

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        stored = self._intercepted(self.serde)
        return drive(self._evidence.put(stored, config, checkpoint, metadata, new_versions))

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        stored = self._intercepted(self.serde)
        drive(self._evidence.put_writes(stored, config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        drive(self._evidence.delete([thread_id]))


class AsyncRecording(EvidenceSaver):
    """The sync methods of LangGraph's async saver call these on its event loop."""

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        note_reader(config)  # `aget_tuple` will run in a copy of this context.
        return super().get_tuple(config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        get = partial(super().aget_tuple, config)
        return await adrive(self._evidence.load(config, self.serde, get))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found: Any = super().alist(config, filter=filter, before=before, limit=limit)
        async with aclosing(found):
            async for saved in found:
                if _is_load(before, limit):
                    self._evidence.compare_later(config, saved)
                yield saved

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        stored = self._intercepted(self.serde)
        return await adrive(self._evidence.put(stored, config, checkpoint, metadata, new_versions))

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        stored = self._intercepted(self.serde)
        await adrive(self._evidence.put_writes(stored, config, writes, task_id, task_path))

    async def adelete_thread(self, thread_id: str) -> None:
        await adrive(self._evidence.delete([thread_id]))
