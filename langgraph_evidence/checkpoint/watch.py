"""Following runs and tasks through callbacks, with nothing for the user to set up.

LangChain adds the handlers here to every run in the process. A chain's start leaves a frame. When
an evidence saver is then asked for that run's checkpoint, it claims the frame, and the frames below
belong to its run. Unclaimed frames do nothing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphDrained, GraphInterrupt, ParentCommand

from langgraph_evidence.checkpoint import _langgraph as lg
from langgraph_evidence.checkpoint.plan import adrive, drive
from langgraph_evidence.checkpoint.run import Execution, Run
from langgraph_evidence.store.loop import OnLoop, running_loop


@dataclass(slots=True)
class Frame:
    """Where in a run a chain or a tool is."""

    run: Run | None = None
    execution: Execution | None = None
    call: str | None = None
    """The id of the tool call."""
    opens: Run | Execution | None = None
    """What began with this frame, and ends with it."""
    start: tuple[str, object, object] | None = None
    """Name, input and thread id, in case this is a root graph."""


_NOWHERE = Frame()
_frames: dict[UUID | None, Frame] = {}
_runs: dict[int, Run] = {}  # By the identity of the root graph's `Runtime`.
_latest: ContextVar[Frame] = ContextVar("evidence_latest", default=_NOWHERE)
_ending: ContextVar[asyncio.Task[None] | None] = ContextVar("evidence_ending", default=None)


def frame_of(config: Mapping[str, Any]) -> Frame:
    return _frames.get(getattr(config.get("callbacks"), "parent_run_id", None), _NOWHERE)


def run_of(config: Mapping[str, Any]) -> Run | None:
    """The run that a saver is called for. None for `update_state` and other direct calls."""
    configurable = config["configurable"]
    run = _runs.get(id(configurable.get(lg.RUNTIME))) or frame_of(config).run
    return run if run and run.thread == str(configurable["thread_id"]) else None


def claim(config: Mapping[str, Any], make: Callable[[str, object], Run]) -> Run | None:
    """Begin a run, if this is a root graph loading its checkpoint."""
    configurable, frame = config["configurable"], _latest.get()
    runtime = configurable.get(lg.RUNTIME)
    if runtime is None or id(runtime) in _runs or lg.TASK_ID in configurable or not frame.start:
        return None
    name, inputs, thread = frame.start
    if frame.opens or (thread and str(thread) != str(configurable["thread_id"])):
        return None
    frame.run = frame.opens = _runs[id(runtime)] = run = make(name, inputs)
    frame.execution = frame.call = frame.start = None
    return run


def _end(run_id: UUID, error: BaseException | None) -> None:
    frame = _frames.pop(run_id, _NOWHERE)
    opened, run = frame.opens, frame.run
    frame.start = frame.opens = frame.run = None
    if run and isinstance(opened, Execution):
        finished = error is None or isinstance(error, ParentCommand)
        paused = isinstance(error, GraphInterrupt | GraphDrained)
        run.task_ended(opened, "finished" if finished else "paused" if paused else "failed", error)
    elif run and opened:
        del _runs[id(run.runtime)]
        plan, db = run.recorder.end(run, error), run.recorder.session.db
        if isinstance(db, OnLoop) and db.loop is running_loop():
            _ending.set(db.loop.create_task(adrive(plan)))
        else:
            drive(plan)


class _Watcher(BaseCallbackHandler):
    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_retry = ignore_custom_event = True

    def on_chain_start(
        self,
        serialized: Any,
        inputs: Any,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        parent, metadata = _frames.get(parent_run_id, _NOWHERE), metadata or {}
        _frames[run_id] = frame = Frame(parent.run, parent.execution, parent.call)
        ns, outer = metadata.get("langgraph_checkpoint_ns"), parent.execution
        if parent.run and ns and (outer is None or outer.ns != ns):
            node = metadata["langgraph_node"]
            place = (
                f"{outer.place if outer else ''}|{parent.call}|{node}{metadata['langgraph_path']}"
            )
            frame.execution = frame.opens = Execution(ns, node, place)
            frame.call = None
            parent.run.nodes[ns.rpartition(":")[2]] = node
        else:
            frame.start = (kwargs.get("name") or "", inputs, metadata.get("thread_id"))
        _latest.set(frame)

    def on_tool_start(
        self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **kwargs: Any
    ) -> None:
        parent = _frames.get(parent_run_id, _NOWHERE)
        if parent.run:
            call = kwargs.get("tool_call_id") or parent.call
            _frames[run_id] = Frame(parent.run, parent.execution, call)

    on_retriever_start = on_tool_start

    def on_chain_end(self, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, error)

    on_tool_end = on_retriever_end = on_chain_end
    on_tool_error = on_retriever_error = on_chain_error


class _Waiter(BaseCallbackHandler):
    """Makes an async run wait for its last row, which the sync watcher could only start."""

    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_retry = ignore_custom_event = True
    ignore_agent = ignore_retriever = True

    @property
    def ignore_chain(self) -> bool:
        return _ending.get() is None

    async def on_chain_end(self, *_: Any, **kwargs: Any) -> None:
        if task := _ending.get():
            _ending.set(None)
            await asyncio.shield(task)

    on_chain_error = on_chain_end


for _handler in (_Watcher(), _Waiter()):
    register_configure_hook(ContextVar(type(_handler).__name__, default=_handler), inheritable=True)
