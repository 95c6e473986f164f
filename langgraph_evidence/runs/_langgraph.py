"""Every private LangGraph name that the savers rely on, and the checks that it still holds."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any, TypedDict, get_args, get_type_hints

from langchain_core.runnables import RunnablePassthrough
from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.runtime import Runtime

from langgraph_evidence.compat import moved, private

RUNTIME = "__pregel_runtime"
TASK_ID = "__pregel_task_id"
DURABILITY = "__pregel_durability"
STRICT_RESUME = "__pregel_strict_resume"
NULL_TASK = "00000000-0000-0000-0000-000000000000"
ERROR, INTERRUPT, RESUME = "__error__", "__interrupt__", "__resume__"
_ERROR_SOURCE = "__error_source_node__"
CONTROL = frozenset((ERROR, INTERRUPT, RESUME, _ERROR_SOURCE))
"""Channels that say what happened to a task, and not what it produced."""
SENDS = "__pregel_tasks"
DELTA_COUNTERS = "counters_since_delta_snapshot"
SOURCES = ("input", "loop", "update", "fork")
TASK_NS, NODE, _PATH = "langgraph_checkpoint_ns", "langgraph_node", "langgraph_path"
_INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")
_CONSTANTS = "langgraph._internal._constants"
_SERVER = "langgraph_api.utils"

# By LangGraph's name for each. The readers of the log know the stored ones by these values too.
_NAMES = {
    "CONFIG_KEY_RUNTIME": RUNTIME,
    "CONFIG_KEY_TASK_ID": TASK_ID,
    "CONFIG_KEY_DURABILITY": DURABILITY,
    "CONFIG_KEY_STRICT_RESUME": STRICT_RESUME,
    "NULL_TASK_ID": NULL_TASK,
    "ERROR": ERROR,
    "ERROR_SOURCE_NODE": _ERROR_SOURCE,
    "INTERRUPT": INTERRUPT,
    "RESUME": RESUME,
    "TASKS": SENDS,
    "PULL": "__pregel_pull",
    "PUSH": "__pregel_push",
    "RETURN": "__return__",
    "NO_WRITES": "__no_writes__",
    "ROOT": "__root__",
    "NS_SEP": "|",
    "NS_END": ":",
}


def check_names(names: Mapping[str, str] = _NAMES) -> None:
    """A key that is missing from a config, or a write that never comes, would show nothing."""
    theirs = getattr(sys.modules.get(_CONSTANTS), "__dict__", {})
    if not names.items() <= theirs.items():
        name = next(name for name in names if theirs.get(name) != names[name])
        raise moved(f"{names[name]!r} ({_CONSTANTS}.{name})")


@cache
def check_channels() -> None:
    """The stored names for which LangGraph has no constant, from a graph that is never run."""
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        value: int

    builder = StateGraph(State)
    for node in "abc":
        builder.add_node(node, RunnablePassthrough())  # LangGraph would read a function's source.
    channels = builder.add_edge(START, "a").add_edge(["a", "b"], "c").compile().channels
    for channel in ("__start__", "branch:to:a", "join:a+b:c"):
        if channel not in channels:
            raise moved(f"channel names like {channel!r}")
    if private("langgraph.pregel._task_status", "CONTROL_WRITES") != CONTROL:
        raise moved("the set of writes that are not a task's output")
    hints = get_type_hints(CheckpointMetadata)
    if DELTA_COUNTERS not in hints or not set(SOURCES) <= set(get_args(hints.get("source"))):
        raise moved(f"{DELTA_COUNTERS!r} and the sources in a checkpoint's metadata")


def runtime_of(configurable: Mapping[str, Any]) -> object:
    """None for `get_state`, `update_state` and direct calls of a saver."""
    check_names()
    runtime = configurable.get(RUNTIME)
    if runtime is None and any(
        type(value) is Runtime and str(key).startswith("__") for key, value in configurable.items()
    ):
        raise moved(repr(RUNTIME))
    return runtime


def task_of(metadata: Mapping[str, Any]) -> tuple[str, str, tuple[object, ...]]:
    """A task's namespace, node and path."""
    try:
        return metadata[TASK_NS], metadata[NODE], metadata[_PATH]
    except KeyError as error:
        raise moved(f"{error} in a task's metadata") from None


def is_call(path: tuple[object, ...]) -> bool:
    """Whether this is the path of a `@task`."""
    return path[-1] is True


def handled_path(path: tuple[object, ...]) -> tuple[object, ...] | None:
    """For the path of an error handler, that of the node which failed."""
    return path[:-2] if path[-2:] == ("node_error_handler", False) else None


def is_resume_map(resume: object) -> bool:
    return isinstance(resume, dict) and all(
        isinstance(key, str) and _INTERRUPT_ID.fullmatch(key) for key in resume
    )


def actor(configurable: Mapping[str, Any]) -> str | None:
    """Who is calling. A user whom the Agent Server authenticated outranks what the client says."""
    user = configurable.get("langgraph_auth_user")
    if _is_served():
        user = user or _server_user()
        who = None if user is None else private(user, "identity")
    else:
        who = getattr(user, "identity", None)
    who = who or configurable.get("actor")
    return None if who is None else str(who)


def _is_served() -> bool:
    """The server's package may be imported and no more. If it serves, this module is loaded."""
    if _SERVER not in sys.modules and "langgraph_api" in sys.modules and not find_spec(_SERVER):
        raise moved(_SERVER)
    return _SERVER in sys.modules


def _server_user() -> object:
    """For `update_state` the server puts no user in the config, only in its request's context."""
    context = private(_SERVER, "get_auth_ctx")()
    user = None if context is None else private(context, "user")
    return user if user is not None and private(user, "is_authenticated") else None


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
