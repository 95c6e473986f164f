"""Replay a recorded thread on a scratch copy, and say what was restored and what really ran."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.checkpoint.plan import Plan, Step, adrive, drive
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.ledger.ledger import Ledger
from langgraph_evidence.ledger.reading.state import Point
from langgraph_evidence.replay import manifest as _manifest
from langgraph_evidence.replay import running
from langgraph_evidence.replay.recording import Recording
from langgraph_evidence.replay.result import Replay

__all__ = ["Replay", "areplay", "replay"]


def replay(graph: Any, thread: str, **options: Any) -> Replay:
    """Write the new file `manifest`, and then replay `thread` as it says.

    `mode` is `inspect` (for which `graph` may be None), `checkpoint_resume` (from `at`) or
    `fresh_run` (from the last input, or the last before `at`). `same` is the criterion:
    `"decisions"`, `"actions"` or a list of state keys. `models` is `"restored"` or `"fresh"`.
    `doubles` stand in for gated functions, by name. `ledger` and `policy` are the saver's unless
    given. `config` and `context` go to `invoke`. With `plan`, only the manifest is written.
    """
    return drive(_replay(graph, thread, **options))


async def areplay(graph: Any, thread: str, **options: Any) -> Replay:
    """`replay` for async graphs."""
    return await adrive(_replay(graph, thread, **options))


def _replay(
    graph: Any,
    thread: str,
    *,
    mode: str,
    manifest: str | os.PathLike[str],
    same: str | Sequence[str] | None = None,
    at: Point = None,
    models: str = "restored",
    doubles: Mapping[str, Callable[..., Any]] | None = None,
    ledger: Ledger | None = None,
    policy: Policy | None = None,
    config: RunnableConfig | None = None,
    context: Any = None,
    plan: bool = False,
) -> Plan[Replay]:
    saver = getattr(graph, "checkpointer", None)
    if (source := ledger or getattr(saver, "ledger", None)) is None:
        raise EvidenceError("the graph has no evidence saver; pass ledger=Ledger.open(...)")
    policy = policy or getattr(saver, "policy", None) or source._session.policy
    order = _manifest.Order(graph, mode, same, models, policy, doubles or {}, config or {}, context)
    if mode == "checkpoint_resume" and at is None:
        raise EvidenceError("checkpoint_resume needs the point to start at; `log` lists them")

    def read() -> Recording:
        return Recording(source, str(thread), at, from_input=mode == "fresh_run" or at is None)

    record: Recording = yield Step(read, lambda: asyncio.to_thread(read))
    if same and policy is None and (same == "decisions" or record.actions()):
        raise EvidenceError("give the policy to apply now; the logged one would prove nothing")
    manual = [row.seq for row in record.model_calls() if "manual" in row.fields]
    if manual and mode != "inspect" and models == "restored":
        raise EvidenceError(
            f"row {manual[0]} is a model call made outside LangChain, which cannot be restored "
            "and would be made again; to allow that, ask for fresh models"
        )
    document = _manifest.describe(order, record)
    _manifest.write(document, manifest)
    if plan:
        return Replay(document, None, "Only the manifest was written. Nothing ran.")
    if mode == "inspect":
        return running.inspect(order, record, document)
    return (yield from running.run(order, record, document))
