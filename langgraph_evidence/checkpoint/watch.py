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
from weakref import WeakKeyDictionary, ref

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphDrained, GraphInterrupt, ParentCommand

from langgraph_evidence.checkpoint import _langgraph as lg
from langgraph_evidence.checkpoint import capture, replaying
from langgraph_evidence.checkpoint.capture import Capture, Site
from langgraph_evidence.checkpoint.execution import Execution
from langgraph_evidence.checkpoint.plan import Plan, Step, adrive, drive
from langgraph_evidence.checkpoint.run import Run
from langgraph_evidence.store.loop import OnLoop, running_loop


@dataclass(slots=True)
class Frame:
    """Where in a run a chain or a tool is."""

    run: Run | None = None
    execution: Execution | None = None
    call: str | None = None
    """The id of the tool call."""
    site: Site | None = None
    """Where its model and tool calls are recorded, if they are."""
    opens: Run | Execution | None = None
    """What began with this frame, and ends with it."""
    start: tuple[str, object] | None = None
    """Name and input, in case this is a root graph."""
    was: ref[Run] | None = None
    """The run of a frame that has ended. A `@task` can start after its caller has paused."""


_NOWHERE = Frame()
_frames: dict[UUID | None, Frame] = {}
# Background work holds the id of the frame that started it, and may call a model much later.
_left: WeakKeyDictionary[UUID, Frame] = WeakKeyDictionary()
_runs: dict[int, Run] = {}  # By the identity of the root graph's `Runtime`.
_latest: ContextVar[Frame] = ContextVar("evidence_latest", default=_NOWHERE)
_ending: ContextVar[asyncio.Task[None] | None] = ContextVar("evidence_ending", default=None)
screen: ContextVar[Callable[[object, object], None] | None] = ContextVar("screen", default=None)
"""Given the name and the call id of a tool that is about to start. It may raise."""


def frame_of(config: Mapping[str, Any]) -> Frame:
    return _frames.get(getattr(config.get("callbacks"), "parent_run_id", None), _NOWHERE)


def here() -> Frame:
    """The frame of the code that is running."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return _known(getattr(callbacks, "parent_run_id", None)) or _NOWHERE


def _known(id: UUID | None) -> Frame | None:
    return _frames.get(id) or (_left.get(id) if isinstance(id, UUID) else None)


def _parent(id: UUID | None) -> Frame:
    """A call that was given its own callbacks, or that a tracer adopted, names no frame of ours."""
    return _known(id) or here()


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
    name, inputs = frame.start
    frame.run = frame.opens = _runs[id(runtime)] = run = make(name, inputs)
    frame.execution = frame.call = frame.start = None
    frame.site = Site(Capture(run)) if run.recorder.capture else None
    return run


def _end(run_id: UUID, error: BaseException | None) -> None:
    frame = _frames.pop(run_id, _NOWHERE)
    opened, run = frame.opens, frame.run
    frame.start = frame.opens = frame.run = None
    if (run or frame.site) and isinstance(run_id, UUID):
        _left[run_id] = Frame(
            None, frame.execution, frame.call, frame.site, was=ref(run) if run else None
        )
    if run and isinstance(opened, Execution):
        finished = error is None or isinstance(error, ParentCommand)
        paused = isinstance(error, GraphInterrupt | GraphDrained)
        run.task_ended(opened, "finished" if finished else "paused" if paused else "failed", error)
    elif run and opened:
        del _runs[id(run.runtime)]
        plan, db = _close(run, frame.site, error), run.recorder.session.db
        if isinstance(db, OnLoop) and db.loop is running_loop():
            _ending.set(db.loop.create_task(adrive(plan)))
        else:
            drive(plan)


def _close(run: Run, site: Site | None, error: BaseException | None) -> Plan[None]:
    try:
        yield Step(lambda: None, run.calls_ended)
    finally:
        if site:
            site.capture.close()
    yield from run.recorder.end(run, error)


class _Watcher(BaseCallbackHandler):
    run_inline = raise_error = True
    ignore_retry = ignore_custom_event = True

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
        parent, metadata = _parent(parent_run_id), metadata or {}
        _frames[run_id] = frame = Frame(parent.run, parent.execution, parent.call, parent.site)
        ns, outer = metadata.get("langgraph_checkpoint_ns"), parent.execution
        run = parent.run or (parent.was and parent.was())
        if run and id(run.runtime) in _runs and ns and (outer is None or outer.ns != ns):
            node = metadata["langgraph_node"]
            place = (
                f"{outer.place if outer else ''}|{parent.call}|{node}{metadata['langgraph_path']}"
            )
            frame.run = run
            frame.execution = frame.opens = Execution(ns, node, place)
            frame.call, frame.site = None, parent.site and Site(parent.site.capture, node, ns)
            run.nodes[ns.rpartition(":")[2]] = node
        else:
            frame.start = (kwargs.get("name") or "", inputs)
        _latest.set(frame)

    def on_chain_end(self, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, error)

    def on_retriever_start(self, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        parent = _parent(kwargs.get("parent_run_id"))
        if parent.run or parent.site or replaying.current.get():
            call = kwargs.get("tool_call_id") or parent.call
            _frames[run_id] = Frame(parent.run, parent.execution, call, parent.site)

    on_retriever_end, on_retriever_error = on_chain_end, on_chain_error

    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        name, call = (serialized or {}).get("name"), kwargs.get("tool_call_id")
        if check := screen.get():
            check(name, call)
        self.on_retriever_start(run_id=run_id, **kwargs)
        if site := _frames.get(run_id, _NOWHERE).site:
            args = input_str if kwargs.get("inputs") is None else kwargs["inputs"]
            capture.tool_started(site, run_id, name, call, args)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, None)
        capture.tool_ended(run_id, output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, error)
        capture.tool_ended(run_id, None, error)

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if site := _parent(kwargs.get("parent_run_id")).site:
            capture.model_started(site, run_id, prompts, kwargs)

    def on_chat_model_start(self, serialized: Any, messages: Any, **kwargs: Any) -> None:
        self.on_llm_start(serialized, messages[0], **kwargs)  # A batch comes one prompt at a time.

    def on_llm_end(self, response: Any, *, run_id: UUID, **kwargs: Any) -> None:
        capture.model_ended(run_id, response)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        capture.model_ended(run_id, kwargs.get("response"), error)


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
