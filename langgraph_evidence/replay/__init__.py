"""Replay a recorded thread on a scratch copy, and say what was restored and what really ran."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig

from langgraph_evidence import compat
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.state import Point
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.replay import running
from langgraph_evidence.replay.manifest import Options, describe, write
from langgraph_evidence.replay.recording import Recording
from langgraph_evidence.replay.result import Replay
from langgraph_evidence.runs.plan import Plan, Wait, adrive, drive

__all__ = ["Replay", "areplay", "replay"]


def replay(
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
) -> Replay:
    """Write the new file `manifest`, and then replay `thread` as it says.

    `mode` is `inspect` (for which `graph` may be None), `checkpoint_resume` (from `at`) or
    `fresh_run` (from the last input, or the last before `at`). `same` is the criterion:
    `"decisions"`, `"actions"` or a list of state keys. `models` is `"restored"` or `"fresh"`.
    `doubles` stand in for gated functions, by name. `ledger` and `policy` are the saver's unless
    given. `config` and `context` go to `invoke`. With `plan`, only the manifest is written.
    """
    return drive(_replay(Options(**locals())))


async def areplay(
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
) -> Replay:
    """`replay` for async graphs."""
    return await adrive(_replay(Options(**locals())))


def _replay(options: Options) -> Plan[Replay]:
    def read() -> Recording:
        from_input = options.mode == "fresh_run" or options.at is None
        return Recording(options.ledger, str(options.thread), options.at, from_input)

    if options.mode != "inspect":
        compat.check_replay()  # A replay uses no evidence saver, which would make this check.
    recording: Recording = yield Wait(read, lambda: asyncio.to_thread(read))
    needs_policy = options.same == "decisions" or (options.same and recording.actions)
    if needs_policy and options.policy is None:
        raise EvidenceError("give the policy to apply now; the logged one would prove nothing")
    manual = [row.seq for row in recording.model_calls if row.manual]
    if manual and options.mode != "inspect" and options.models == "restored":
        raise EvidenceError(
            f"row {manual[0]} is a model call made outside LangChain, which cannot be restored "
            "and would be made again; to allow that, ask for fresh models"
        )
    document = describe(options, recording)
    write(document, options.manifest)
    if options.plan:
        return Replay(document, None, "Only the manifest was written. Nothing ran.")
    if options.mode == "inspect":
        return running.inspect(options, recording, document)
    return (yield from running.run(options, recording, document))
