"""The methods that the savers share, around LangGraph's saver that each is mixed with."""

from __future__ import annotations

from collections.abc import Sequence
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
from langgraph_evidence.checkpoint.recorder import Recorder
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.record.channels import ERROR
from langgraph_evidence.runs import redact
from langgraph_evidence.runs.plan import Plan, Wait, adrive, drive
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.store import metrics
from langgraph_evidence.store.backend import Database
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.log import Log
from langgraph_evidence.store.session import Session

Writes = Sequence[tuple[str, Any]]


class EvidenceSaver(BaseCheckpointSaver[str]):
    _evidence: Recorder
    _intercepted: Any
    """LangGraph's sync saver for this database, with `Intercepted` mixed in."""

    def _record_to(
        self,
        db: Database,
        sync_db: Database,
        policy: Policy | None,
        capture: bool = True,
        erase_on_delete: bool = False,
    ) -> None:
        """`sync_db` is for the ledger, whose methods are sync wherever they are called."""
        log = Log(db.backend, Cipher(self.serde))
        self._evidence = Recorder(Writer(Session(db, log, None), capture), erase_on_delete)
        self._ledger_session = Session(sync_db, log, None)
        self.policy = policy
        metrics.watch(sync_db)

    @property
    def policy(self) -> Policy | None:
        """The policy in force. Assign a new one at any time."""
        return self._evidence.writer.session.policy

    @policy.setter
    def policy(self, policy: Policy | None) -> None:
        if not (policy is None or isinstance(policy, Policy)):
            raise EvidenceError("policy must be a Policy; for a file, use Policy.from_file(path)")
        self._evidence.writer.session.policy = self._ledger_session.policy = policy

    @property
    def ledger(self) -> Ledger:
        """The record of this saver's database."""
        return Ledger(self._ledger_session)

    def _prepare(self) -> Plan[None]:
        """What must happen before the database is used."""
        yield from ()

    def _get(self, config: RunnableConfig, get: Wait) -> Plan[CheckpointTuple | None]:
        yield from self._prepare()
        return (yield from self._evidence.load(config, self.serde, get))

    def _put(
        self, config: RunnableConfig, checkpoint: Checkpoint, *rest: Any
    ) -> Plan[RunnableConfig]:
        stored = self._intercepted(self.serde)
        result: RunnableConfig = stored.put(config, checkpoint, *rest)
        yield from self._prepare()
        yield from self._evidence.put(config, checkpoint, stored)
        return result

    def _put_writes(self, config: RunnableConfig, writes: Writes, *rest: Any) -> Plan[None]:
        stored = self._intercepted(self.serde)
        writes = [(to, redact.stored(value) if to == ERROR else value) for to, value in writes]
        stored.put_writes(config, writes, *rest)
        yield from self._prepare()
        yield from self._evidence.put_writes(config, stored)

    def _delete(self, thread_id: str) -> Plan[None]:
        yield from self._prepare()
        yield from self._evidence.delete([thread_id])


class SyncRecording(EvidenceSaver):
    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return drive(self._get(config, Wait.of(partial(super().get_tuple, config))))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return drive(self._put(config, checkpoint, metadata, new_versions))

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        drive(self._put_writes(config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        drive(self._delete(thread_id))


class AsyncRecording(EvidenceSaver):
    """The sync methods of LangGraph's async saver call these on its event loop."""

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await adrive(self._get(config, Wait.of(partial(super().aget_tuple, config))))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await adrive(self._put(config, checkpoint, metadata, new_versions))

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        await adrive(self._put_writes(config, writes, task_id, task_path))

    async def adelete_thread(self, thread_id: str) -> None:
        await adrive(self._delete(thread_id))
