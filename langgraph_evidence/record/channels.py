"""The names that LangGraph gives to its own channels, tasks and nodes in a stored checkpoint.

They are part of what the log holds, so readers need them without LangGraph. Before a run writes
anything, `compat.py` checks that the installed LangGraph still uses them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

START, END, ROOT = "__start__", "__end__", "__root__"
ERROR, INTERRUPT, RESUME = "__error__", "__interrupt__", "__resume__"
ERROR_SOURCE, RETURN, NO_WRITES = "__error_source_node__", "__return__", "__no_writes__"
CONTROL = frozenset((ERROR, INTERRUPT, RESUME, ERROR_SOURCE))
"""Channels that say what happened to a task, and not what it produced."""
SENDS, PULL, PUSH = "__pregel_tasks", "__pregel_pull", "__pregel_push"
GOTO, JOIN = "branch:to:", "join:"
NULL_TASK = "00000000-0000-0000-0000-000000000000"
"""Stands for the caller, in the writes that a `Command` brings."""
DELTA_COUNTERS = "counters_since_delta_snapshot"
CHECKPOINT_MAP = "checkpoint_map"
"""In a config, the id of the checkpoint of each namespace down to a task."""
SOURCES = ("input", "loop", "update", "fork")
_PREGEL = "__pregel_"


def is_internal(name: str) -> bool:
    """Whether this node or channel is LangGraph's own, like `__start__`."""
    return name.startswith("__")


def is_routing(channel: str) -> bool:
    """Whether this channel only tells LangGraph what to run next."""
    return channel.startswith((GOTO, JOIN, _PREGEL, NO_WRITES))


def is_langgraphs(channel: str) -> bool:
    """Whether LangGraph named this channel, and not the application."""
    return is_internal(channel) or is_routing(channel)


def is_state_key(channel: str) -> bool:
    return channel == ROOT or not is_langgraphs(channel)


def target_of(channel: str) -> str | None:
    """The node that a write to this channel leads to."""
    return channel.rpartition(":")[2] if channel.startswith((GOTO, JOIN)) else None


def node_of(task_path: str) -> str | None:
    """The node of a task that an edge started."""
    prefix = f"~{PULL}, "
    return task_path.removeprefix(prefix) if task_path.startswith(prefix) else None


def is_step_task(task_path: str) -> bool:
    """Whether an edge or a `Send` started this task, and not a `@task` call inside another."""
    return task_path.count(_PREGEL) == 1


def root_task(namespace: str) -> tuple[str, str]:
    """The node and the id of the root graph's task, from a namespace like `node:id|inner:id`."""
    node, _, id = namespace.partition("|")[0].rpartition(":")
    return node, id


def nodes_in(namespace: str) -> list[str]:
    """The nodes that a namespace leads through, from the root graph inwards."""
    return [part.partition(":")[0] for part in namespace.split("|")]


def at_snapshot(metadata: Mapping[str, Any]) -> set[str]:
    """Each `DeltaChannel` with no update since its snapshot, which Postgres therefore loads."""
    counters = metadata.get(DELTA_COUNTERS)
    if not isinstance(counters, dict):
        return set()
    return {
        name for name, count in counters.items() if isinstance(count, list) and count[:1] == [0]
    }


def without_value(checkpoint: Mapping[str, Any]) -> set[str]:
    """Channels that have only a version. If the graph has dropped one, Postgres still loads it."""
    named = checkpoint["channel_versions"].keys() - checkpoint["channel_values"].keys()
    return {name for name in named if not str(name).startswith((GOTO, START))}


def next_nodes(checkpoint: Mapping[str, Any]) -> list[str]:
    """The nodes that a live checkpoint's routing channels point to."""
    nodes = []
    for channel, value in checkpoint.get("channel_values", {}).items():
        if channel == SENDS and isinstance(value, list):
            nodes += [send.node for send in value if hasattr(send, "node")]
        elif str(channel).startswith(GOTO):
            nodes.append(channel.removeprefix(GOTO))
        elif str(channel).startswith(JOIN):
            sources, _, node = channel.removeprefix(JOIN).rpartition(":")
            seen = value[0] if isinstance(value, tuple | list) and value else value
            if isinstance(seen, set) and _is_complete(seen, sources):
                nodes.append(node)
    return list(dict.fromkeys(nodes))


def _is_complete(seen: set[str], sources: str) -> bool:
    """A join's name has its sources with `+` between them, and a node's name may have one too."""
    return sorted("+".join(map(str, seen)).split("+")) == sorted(sources.split("+"))
