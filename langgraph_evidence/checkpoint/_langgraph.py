"""Every private LangGraph name that the savers rely on. A test fails when one of them moves."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any

RUNTIME = "__pregel_runtime"
TASK_ID = "__pregel_task_id"
DURABILITY = "__pregel_durability"
NULL_TASK = "00000000-0000-0000-0000-000000000000"
ERROR, INTERRUPT, RESUME = "__error__", "__interrupt__", "__resume__"
CONTROL = frozenset((ERROR, INTERRUPT, RESUME, "__error_source_node__"))
"""Channels that say what happened to a task, and not what it produced."""
SENDS = "__pregel_tasks"
DELTA_COUNTERS = "counters_since_delta_snapshot"
SOURCES = ("input", "loop", "update", "fork")
_INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")


def is_resume_map(resume: object) -> bool:
    return isinstance(resume, dict) and all(
        isinstance(key, str) and _INTERRUPT_ID.fullmatch(key) for key in resume
    )


def actor(configurable: Mapping[str, Any]) -> str | None:
    """Who is calling. A user whom the Agent Server authenticated outranks what the client says."""
    user = configurable.get("langgraph_auth_user") or _server_user()
    who = getattr(user, "identity", None)
    who = who or configurable.get("actor")
    return None if who is None else str(who)


def _server_user() -> object:
    """For `update_state` the server puts no user in the config, only in its request's context."""
    context = getattr(sys.modules.get("langgraph_api.utils"), "get_auth_ctx", lambda: None)()
    user = getattr(context, "user", None)
    return user if getattr(user, "is_authenticated", False) else None


def node_of(task_path: str) -> str | None:
    prefix = "~__pregel_pull, "
    return task_path.removeprefix(prefix) if task_path.startswith(prefix) else None


def next_nodes(checkpoint: Mapping[str, Any]) -> list[str]:
    """The nodes that a checkpoint's trigger channels point to."""
    nodes = []
    for channel, value in checkpoint.get("channel_values", {}).items():
        if channel == SENDS and isinstance(value, list):
            nodes += [send.node for send in value if hasattr(send, "node")]
        elif str(channel).startswith("branch:to:"):
            nodes.append(channel.removeprefix("branch:to:"))
        elif str(channel).startswith("join:"):
            sources, _, node = channel.removeprefix("join:").rpartition(":")
            seen = value[0] if isinstance(value, tuple | list) and value else value
            if isinstance(seen, set) and seen == set(sources.split("+")):
                nodes.append(node)
    return list(dict.fromkeys(nodes))
