"""The methods that the savers share, around LangGraph's saver that each is mixed with."""

from __future__ import annotations

import warnings
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, cast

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
from langgraph_evidence.checkpoint.from_log import FromLog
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
        history: str,
        background: Database | None = None,
    ) -> None:
        """`sync_db` is for the ledger, whose methods are sync wherever they are called."""
        if isinstance(scope, str) or not all(
            isinstance(k, str) and k.isidentifier() for k in scope
        ):
            raise EvidenceError('scope must be a tuple of names, such as ("tenant",)')
        if history not in ("tables", "log"):
            raise EvidenceError(f'history must be "tables" or "log", not {history!r}')
        log = Log(db.backend, Cipher(self.serde))
        session, in_log = Session(db, log, None), history == "log"
        writer = Writer(session, capture, background or db, tuple(scope), in_log)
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

    def _reading(self) -> tuple[FromLog, BaseCheckpointSaver[str]]:
        """LangGraph's saver for one call. In either mode, it follows the pointers that it meets."""
        log = FromLog(self._evidence.writer, self.serde)
        return log, cast(BaseCheckpointSaver[str], super(EvidenceSaver, log.reader(self)))


class SyncRecording(EvidenceSaver):
    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        log, theirs = self._reading()
        get = log.get(config, theirs.get_tuple)
        return drive(self._evidence.load(config, self.serde, get))

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        log, theirs = self._reading()
        get = partial(theirs.get_delta_channel_history, config=config, channels=channels)
        return drive(log.read(config, get))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        log, theirs = self._reading()
        for saved in theirs.list(config, filter=filter, before=before, limit=limit):
            if not log.defers(saved):
                yield self._evidence.listed(config, saved, before, limit)
        for plan in log.deferred(theirs.get_tuple):
            if later := drive(plan):
                yield self._evidence.listed(config, later, before, limit)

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
        log, theirs = self._reading()
        get = log.get(config, theirs.aget_tuple)
        return await adrive(self._evidence.load(config, self.serde, get))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Any:
        log, theirs = self._reading()
        get = partial(theirs.aget_delta_channel_history, config=config, channels=channels)
        return await adrive(log.read(config, get))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        log, theirs = self._reading()
        listed: Any = theirs.alist(config, filter=filter, before=before, limit=limit)
        async with aclosing(listed):
            async for saved in listed:
                if not log.defers(saved):
                    yield self._evidence.listed(config, saved, before, limit)
        for plan in log.deferred(theirs.aget_tuple):
            if saved := await adrive(plan):
                yield self._evidence.listed(config, saved, before, limit)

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
