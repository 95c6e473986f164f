"""Every private LangGraph name that the gate relies on, and the checks that it still holds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from langgraph_evidence.compat import moved, private
from langgraph_evidence.runs._langgraph import RESUME, check_names

SEND = "__pregel_send"
CHECKPOINTER = "__pregel_checkpointer"
SCRATCHPAD = "__pregel_scratchpad"
REPLAY_STATE = "__pregel_replay_state"
_CALL = "__pregel_call"
_COUNTERS = {kind: f"{kind}_counter" for kind in ("interrupt", "call", "subgraph")}
_NAMES = {
    "CONFIG_KEY_SEND": SEND,
    "CONFIG_KEY_CHECKPOINTER": CHECKPOINTER,
    "CONFIG_KEY_SCRATCHPAD": SCRATCHPAD,
    "CONFIG_KEY_REPLAY_STATE": REPLAY_STATE,
    "CONFIG_KEY_CALL": _CALL,
    "CONFIG_KEY_CHECKPOINT_MAP": "checkpoint_map",
}


def in_task(configurable: Mapping[str, Any]) -> bool:
    """Also checks what the gate will need later, while nothing has been let through yet."""
    check_names(_NAMES)
    needed = (SCRATCHPAD, _CALL, SEND, CHECKPOINTER, "checkpoint_map")
    if SCRATCHPAD not in configurable and _CALL not in configurable:
        return False
    if missing := [key for key in needed if key not in configurable]:
        raise moved(f"{missing[0]!r} in a task's config")
    for name in ("get_null_resume", "resume", *_COUNTERS.values()):
        private(configurable[SCRATCHPAD], name)
    return True


class Task:
    """LangGraph's own object for a running task."""

    def __init__(self, task: Any, loop: Any) -> None:
        self._task, self._writes = task, private(task, "writes")
        self.name: str = private(task, "name")
        self.cached = bool(private(task, "cache_key")) and private(loop, "cache") is not None

    def keep_out_of_cache(self) -> None:
        object.__setattr__(self._task, "cache_key", None)  # It is frozen.

    def drop_writes(self) -> None:
        """LangGraph saves no output of a task that paused, but would show it to the caller."""
        answers = [write for write in self._writes if write[0] == RESUME]
        self._writes.clear()
        self._writes.extend(answers)


def tasks(configurable: Mapping[str, Any]) -> Iterator[Task]:
    """The task that has this config, and then those that it is nested in, outwards."""
    while _CALL in configurable:
        try:
            call = configurable[_CALL]
            while not isinstance(call, partial):  # A node's timeout wraps it.
                call = inspect.getclosurevars(call).nonlocals["call"]
            task, loop = call.args[0](), call.keywords["schedule_task"].__self__
            if task is None:  # It has ended, and left this code running.
                return
            # A `@task` has its caller's namespace before its own, and shares its caller's loop.
            parts = task.config["configurable"]["checkpoint_ns"].split("|")[-2::-1]
            callers = [loop.tasks.get(part.rpartition(":")[2]) for part in parts]
            configurable = loop.config["configurable"]
        except (AttributeError, LookupError, TypeError) as error:
            raise moved(f"the way from {_CALL!r} to its task") from error
        yield from (Task(one, loop) for one in (task, *callers) if one is not None)


def take_bare_answer(configurable: Mapping[str, Any]) -> object:
    """Use up the value of `Command(resume=value)`, so that no `interrupt()` gets it."""
    return configurable[SCRATCHPAD].get_null_resume(True)


def keep_answers(configurable: Mapping[str, Any], bare: object = None) -> None:
    """Store with the task the answers that its `interrupt()` calls have yet to be given."""
    answers = configurable[SCRATCHPAD].resume
    if bare is not None:
        answers.append(bare)
    if answers:
        configurable[SEND]([(RESUME, answers)])


def pass_over_answers(configurable: Mapping[str, Any], count: int) -> None:
    """Make sure that the task has this many answers. After `update_state` it has none."""
    answers = configurable[SCRATCHPAD].resume
    answers += [None] * (count - len(answers))
    configurable[SEND]([(RESUME, answers[:count])])


def counters(configurable: Mapping[str, Any]) -> dict[str, Callable[[], int]]:
    """What numbers a task's calls of `interrupt()`, of a `@task` and of a subgraph."""
    return {kind: getattr(configurable[SCRATCHPAD], name) for kind, name in _COUNTERS.items()}


def set_counter(configurable: Mapping[str, Any], kind: str, counter: Callable[[], int]) -> None:
    object.__setattr__(configurable[SCRATCHPAD], _COUNTERS[kind], counter)  # It is frozen.
