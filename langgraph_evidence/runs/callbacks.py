"""Following runs and tasks through callbacks, with nothing for the user to set up.

LangChain adds the handlers here to every run in the process, and each chain that starts gets a
`Frame`. When a root graph then asks an evidence saver for its checkpoint, the saver claims that
graph's frame for a new `Run`, and the frames inside it belong to that run. Other frames do nothing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary, ref

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from langgraph_evidence import compat
from langgraph_evidence.runs import capture, replaying
from langgraph_evidence.runs.capture import CallSite, Capture
from langgraph_evidence.runs.continuity import Continuity
from langgraph_evidence.runs.execution import Execution
from langgraph_evidence.runs.plan import Plan, Wait, adrive, drive, setting
from langgraph_evidence.runs.run import Run
from langgraph_evidence.runs.stops import Stops, caught_by_fallbacks
from langgraph_evidence.store import collector


@dataclass(slots=True)
class Frame:
    """Where in a run a chain or a tool is."""

    run: Run | None = None
    execution: Execution | None = None
    call: str | None = None
    """The id of the tool call."""
    site: CallSite | None = None
    """Where its model and tool calls are recorded, if they are."""
    opens: Run | Execution | None = None
    """What began with this frame, and ends with it."""
    start: tuple[str, object] | None = None
    """The chain's name and input, kept in case it turns out to be a root graph."""
    former_run: ref[Run] | None = None
    """The run of a frame that has ended. A `@task` can start after its caller has paused."""
    mark: object = None
    """The `Stop.mark` of the stop that ended this frame."""
    received: BaseException | None = None
    """A stop that came out of something which this frame started."""


_NOWHERE = Frame()
_frames: dict[UUID | None, Frame] = {}
# Background work holds the id of the frame that started it, and may call a model much later.
_ended_frames: WeakKeyDictionary[UUID, Frame] = WeakKeyDictionary()
_runs: dict[int, Run] = {}  # By the identity of the root graph's `Runtime`.
_last_started: ContextVar[Frame] = ContextVar("evidence_latest", default=_NOWHERE)
_mark: ContextVar[object] = ContextVar("evidence_mark", default=None)
"""The mark of the last stop raised in this context. Concurrent work has contexts of its own."""
_awaited: ContextVar[asyncio.Task[None] | None] = ContextVar("evidence_awaited", default=None)
tool_check: ContextVar[Callable[[object, object, Execution | None], None] | None] = ContextVar(
    "tool_check", default=None
)
"""Is called with the name, call id and task of each tool that is about to start, and may raise."""


def frame_of(config: Mapping[str, Any]) -> Frame:
    return _frames.get(getattr(config.get("callbacks"), "parent_run_id", None), _NOWHERE)


def here() -> Frame:
    """The frame of the code that is running."""
    callbacks = (compat.running_config.get() or {}).get("callbacks")
    return _known(getattr(callbacks, "parent_run_id", None)) or _NOWHERE


def _known(id: UUID | None) -> Frame | None:
    return _frames.get(id) or (_ended_frames.get(id) if isinstance(id, UUID) else None)


def _parent(id: UUID | None) -> Frame:
    """A call that was given its own callbacks, or that a tracer adopted, names no frame of ours."""
    return _known(id) or here()


def _caller(id: UUID | None) -> Frame:
    """As `_parent`, but a call belongs to its `@task` even if it has the config of one further out.

    Otherwise identical calls of sibling tasks would be told apart only by which came first.
    """
    parent, current = _parent(id), here()
    task = current.execution
    if task and task.outer and compat.is_task_call(task.path):
        return current if parent.execution in [*task.outer.outwards()] else parent
    return parent


def run_of(config: Mapping[str, Any]) -> Run | None:
    """The run that a saver is called for. None for `update_state` and other direct calls."""
    configurable = config["configurable"]
    run = _runs.get(id(configurable.get(compat.RUNTIME))) or frame_of(config).run
    return run if run and run.thread == str(configurable["thread_id"]) else None


def continuity_of(config: Mapping[str, Any]) -> Continuity | None:
    """For a subgraph that has outlived its run, what that run had read."""
    if (
        not config["configurable"].get("checkpoint_ns")
        or compat.TASK_ID not in config["configurable"]
    ):
        return None
    execution = _parent(getattr(config.get("callbacks"), "parent_run_id", None)).execution
    return execution.continuity if execution else None


def stops_of(run: Run) -> Stops:
    """A run that has ended gets an empty set of stops, which is not kept."""
    return run.stops or Stops()


def stopped(mark: object) -> None:
    """Whatever the running code starts from now on comes after this stop."""
    _mark.set(mark)


def check_not_stopped(parent: Frame, occurrence: object = None) -> None:
    """Raise a gate's stop again if it was caught, and something is starting in the gate's place."""
    stops = parent.run.stops if parent.run else None
    if not (stops and parent.execution and stops.holds(parent.execution)):
        return
    falls_back = any(map(_falls_back, (parent, here())))
    stops.check(parent.execution, (_mark.get(), _last_started.get().mark), falls_back, occurrence)


def _falls_back(frame: Frame) -> bool:
    """Whether `with_fallbacks` caught a stop here. A fallback's fresh context carries no mark."""
    # In a batch, other code catches the error on its behalf, so the chain's name must tell.
    named = frame.start is not None and frame.start[0] == compat.FALLBACKS_NAME
    return frame.received is not None and (named or caught_by_fallbacks(frame.received))


def claim(config: Mapping[str, Any], make: Callable[[str, object], Run]) -> Run | None:
    """Begin a run, if this is a root graph loading its checkpoint."""
    configurable, frame = config["configurable"], _last_started.get()
    runtime = compat.runtime_of(configurable)
    if runtime is None or id(runtime) in _runs or compat.TASK_ID in configurable or not frame.start:
        return None
    compat.check_channels()
    name, inputs = frame.start
    frame.run = frame.opens = _runs[id(runtime)] = run = make(name, inputs)
    run.outer_configurable = (compat.running_config.get() or {}).get("configurable", {})
    frame.execution = frame.call = frame.start = None
    frame.site = CallSite(Capture(run)) if run.writer.capture else None
    return run


def _chain_ends(run_id: UUID, error: BaseException | None, parent_id: UUID | None = None) -> None:
    """End a task once its gates have decided: `gather` returns at the first error, without them."""
    frame = _frames.get(run_id, _NOWHERE)
    execution, goes_on = frame.opens, error is None or isinstance(error, Exception)
    deciding = execution.deciding if isinstance(execution, Execution) else set()
    if frame.run and deciding and goes_on and (loop := frame.run.writer.loop_here()):

        async def when_decided() -> None:
            await _until_empty(deciding)
            _end(run_id, error, parent_id)

        _awaited.set(loop.create_task(when_decided()))
    else:
        _end(run_id, error, parent_id)


async def _until_empty(calls: set[object]) -> None:
    while calls:
        await asyncio.sleep(0.005)


def _end(run_id: UUID, error: BaseException | None, parent_id: UUID | None = None) -> None:
    """End a frame, and raise any stop that its task or run would otherwise lose."""
    frame = _frames.get(run_id, _NOWHERE)
    ending = error
    if frame.run and frame.opens is frame.run:
        if error is None and (lost := stops_of(frame.run).lost):
            raise lost  # LangGraph then ends the frame again, with this error.
    elif frame.run and (frame.opens or error):
        stops = stops_of(frame.run)
        if isinstance(frame.opens, Execution):
            ending = stops.task_ends(frame.opens, error)
        if ending and (mark := stops.carried(frame.execution, ending)):
            _mark_callers(frame, _frames.get(parent_id, _NOWHERE), mark, ending)
    _remove_frame(run_id, ending)
    if ending is not None and ending is not error:
        raise ending


def _mark_callers(frame: Frame, parent: Frame, mark: object, stop: BaseException) -> None:
    """Note a stop in the context and the frames of the code that it is about to reach."""
    current = here()
    if current.execution:  # Otherwise this is a plain pool's thread; its next job is unrelated.
        stopped(mark)
        frame.mark = mark  # An async chain ends in a copy of the context, but shares this frame.
    for caller in (parent, current):
        if caller.run:
            caller.received = stop


def _remove_frame(run_id: UUID, error: BaseException | None) -> None:
    frame = _frames.pop(run_id, _NOWHERE)
    opened, run = frame.opens, frame.run
    frame.start = frame.opens = frame.run = frame.received = None
    if (run or frame.site) and isinstance(run_id, UUID):
        _ended_frames[run_id] = Frame(
            None, frame.execution, frame.call, frame.site, former_run=ref(run) if run else None
        )
    if run and isinstance(opened, Execution):
        run.task_ended(opened, error)
    elif run and opened:
        del _runs[id(run.runtime)]
        run.stops, run.outer_configurable = None, {}
        if isinstance(error, GeneratorExit):
            _close_abandoned(run, frame.site)
        else:
            _carry_out(run, _close(run, frame.site, error))


def _carry_out(run: Run, plan: Plan[None]) -> None:
    """On the saver's event loop this only starts the plan, and `_AwaitsPlan` waits for it."""
    if loop := run.writer.loop_here():
        _awaited.set(loop.create_task(adrive(plan)))
    else:
        drive(plan)


def _close_abandoned(run: Run, site: CallSite | None) -> None:
    """End a stream that was left early. This may be a finaliser, in a thread that holds a lock."""
    if run.writer.loop_here() or not collector.is_running():
        with suppress(collector.WouldBlock), setting(collector.gives_way, lambda s: s > 1):
            return _carry_out(run, _close(run, site, GeneratorExit()))
    run.writer.later(_close(run, site, GeneratorExit()))


def _close(run: Run, site: CallSite | None, error: BaseException | None) -> Plan[None]:
    try:
        # When one of several gathered calls pauses, its task ends while the others still act.
        # A sync run need not wait for them, because its executors join their threads.
        yield Wait(lambda: None, lambda: _until_empty(run.gates.acting))
    finally:
        if site:
            site.capture.close()
    yield from run.end(error)


def _before_task(check: Plan[None], run_id: UUID) -> Plan[None]:
    try:
        yield from check
    except BaseException as error:
        _end(run_id, error)  # LangGraph ends no chain whose start has failed.
        raise


class _Follower(BaseCallbackHandler):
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
        parent = _parent(parent_run_id)
        frame = Frame(parent.run, parent.execution, parent.call, parent.site)
        run = parent.run or (parent.former_run and parent.former_run())
        about = compat.chain_metadata(metadata or {}) if run else {}
        ns, outer = about.get(compat.TASK_NS), parent.execution
        in_root = isinstance(_frames.get(parent_run_id, _NOWHERE).opens, Run)
        around = (each.ns for each in outer.outwards()) if outer else ()
        is_task = in_root or (ns and ns not in around)
        if run and id(run.runtime) in _runs and is_task:
            ns, node, path = compat.task_of(about)
            place = f"{outer.place if outer else ''}|{parent.call}|{node}{path}"
            frame.run = run
            frame.execution = frame.opens = Execution(ns, node, place, path, outer)
            stops_of(run).task_starts(frame.execution)
            frame.call, frame.site = None, parent.site and CallSite(parent.site.capture, node, ns)
        else:
            frame.start = (kwargs.get("name") or "", inputs)
        check_not_stopped(parent)
        _frames[run_id] = frame
        _last_started.set(frame)
        if run and isinstance(frame.opens, Execution) and (check := run.task_starts(frame.opens)):
            _carry_out(run, _before_task(check, run_id))

    def on_chain_end(self, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        _chain_ends(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        _chain_ends(run_id, error, kwargs.get("parent_run_id"))

    def on_retriever_start(self, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        parent = _caller(kwargs.get("parent_run_id"))
        check_not_stopped(parent)
        if parent.run or parent.site or replaying.current.get():
            call = kwargs.get("tool_call_id") or parent.call
            _frames[run_id] = Frame(parent.run, parent.execution, call, parent.site)

    on_retriever_end, on_retriever_error = on_chain_end, on_chain_error

    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        name, call = (serialized or {}).get("name"), kwargs.get("tool_call_id")
        if check := tool_check.get():
            check(name, call, _parent(kwargs.get("parent_run_id")).execution)
        self.on_retriever_start(run_id=run_id, **kwargs)
        if site := _frames.get(run_id, _NOWHERE).site:
            args = input_str if kwargs.get("inputs") is None else kwargs["inputs"]
            capture.tool_started(site, run_id, name, call, args)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, None)
        capture.tool_ended(run_id, output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, error, kwargs.get("parent_run_id"))
        capture.tool_ended(run_id, None, error)

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **kwargs: Any) -> None:
        check_not_stopped(parent := _parent(kwargs.get("parent_run_id")))
        if site := parent.site:
            capture.model_started(site, run_id, prompts, kwargs)

    def on_chat_model_start(self, serialized: Any, messages: Any, **kwargs: Any) -> None:
        self.on_llm_start(serialized, messages[0], **kwargs)  # A batch comes one prompt at a time.

    def on_llm_end(self, response: Any, *, run_id: UUID, **kwargs: Any) -> None:
        capture.model_ended(run_id, response)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        capture.model_ended(run_id, kwargs.get("response"), error)


class _AwaitsPlan(BaseCallbackHandler):
    """Makes an async run or task wait for the work that `_Follower` can only start."""

    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_retry = ignore_custom_event = True
    ignore_agent = ignore_retriever = True

    @property
    def ignore_chain(self) -> bool:
        return _awaited.get() is None

    async def on_chain_end(self, *_: Any, **kwargs: Any) -> None:
        if task := _awaited.get():
            _awaited.set(None)
            await asyncio.shield(task)

    on_chain_start = on_chain_error = on_chain_end


for _handler in (_Follower(), _AwaitsPlan()):
    register_configure_hook(ContextVar(type(_handler).__name__, default=_handler), inheritable=True)
