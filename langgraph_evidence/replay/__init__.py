"""Replay a recorded thread on a scratch copy, and say what was restored and what really ran."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.history.state import Point
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.record import times
from langgraph_evidence.replay import many, running
from langgraph_evidence.replay.manifest import Options
from langgraph_evidence.replay.many import Replays
from langgraph_evidence.replay.result import Replay
from langgraph_evidence.runs.plan import Plan, adrive, drive

__all__ = ["Replay", "Replays", "areplay", "areplay_many", "replay", "replay_many"]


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
    return drive(running.replay(Options(**locals())))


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
    return await adrive(running.replay(Options(**locals())))


def replay_many(
    graph: Any,
    *,
    since: times.When,
    manifests: str | os.PathLike[str],
    until: times.When | None = None,
    threads: Collection[str] | None = None,
    same: str | Sequence[str] = "decisions",
    models: str = "restored",
    doubles: Mapping[str, Callable[..., Any]] | None = None,
    ledger: Ledger | None = None,
    policy: Policy | None = None,
    config: RunnableConfig | None = None,
    context: Any = None,
    plan: bool = False,
    progress: many.Progress | None = None,
) -> Replays:
    """Replay what `graph` ran in a period, from each input and after each manual edit.

    With None for `graph`, inspect that of every graph. `threads` chooses the threads, and says that
    they are this graph's. `manifests` is a new folder. `progress` is called with the replays done
    and their total. The other options are those of `replay`.
    """
    return drive(_many(**locals()))


async def areplay_many(
    graph: Any,
    *,
    since: times.When,
    manifests: str | os.PathLike[str],
    until: times.When | None = None,
    threads: Collection[str] | None = None,
    same: str | Sequence[str] = "decisions",
    models: str = "restored",
    doubles: Mapping[str, Callable[..., Any]] | None = None,
    ledger: Ledger | None = None,
    policy: Policy | None = None,
    config: RunnableConfig | None = None,
    context: Any = None,
    plan: bool = False,
    progress: many.Progress | None = None,
) -> Replays:
    """`replay_many` for async graphs."""
    return await adrive(_many(**locals()))


def _many(
    since: times.When,
    until: times.When | None,
    threads: Collection[str] | None,
    manifests: str | os.PathLike[str],
    progress: many.Progress | None,
    **shared: Any,
) -> Plan[Replays]:
    mode = "inspect" if shared["graph"] is None else "fresh_run"
    options = Options(thread="", at=None, mode=mode, manifest=manifests, **shared)
    return many.run(options, times.span(since, until), threads, progress)
